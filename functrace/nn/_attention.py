"""Scaled dot-product attention.

Axes are named B (batch), T (queries), S (keys), N (query heads), K (key heads), G = N / K, and H.
"""

import functools
import math
import operator
from typing import Any

import ml_dtypes

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.core.types import Shape
from functrace.nn._arrays import softmax
from functrace.primitives.movement import positions, reshaped
from functrace.scipy.special._logarithms import logsumexp


def _with_four_axes(x: ArrayLike, name: str) -> Array:
    x = as_array(x, f"The argument `{name}`")
    if x.ndim > 4:
        raise ShapeError(located(f"The argument `{name}` has more than 4 axes: {x.type}."))
    return reshaped(x, (1,) * (4 - x.ndim) + x.shape)


def _check_operands(query: Array, key: Array, value: Array) -> None:
    (batch, _, heads, width), key_heads = query.shape, key.shape[2]
    if value.shape != key.shape or key.shape[::3] != (batch, width) or heads % key_heads:
        problem = f"Attention got `query` {query.type}, `key` {key.type} and `value` {value.type}."
        remedy = "Their shapes must be (B, T, N, H) and twice (B, S, K, H), where K divides N."
        raise ShapeError(located(problem, remedy))
    if not query.dtype == key.dtype == value.dtype:
        problem = f"`query`, `key` and `value` are {query.dtype}, {key.dtype} and {value.dtype}."
        raise TypeError(located(problem, "Convert them to one type with .astype(...)."))


def _per_score(x: ArrayLike, name: str, scores: Shape) -> Array:
    """A bias or mask, which must broadcast to the (B, N, T, S) scores."""
    x = _with_four_axes(x, name)
    if any(length not in (1, full) for length, full in zip(x.shape, scores)):
        problem = f"The argument `{name}` ({x.type}) does not broadcast to (B, N, T, S) = {scores}."
        raise ShapeError(located(problem))
    if name == "mask" and x.dtype != dtypes.bool_:
        problem = f"The argument `mask` must be boolean, not {x.dtype}."
        raise TypeError(located(problem, "Pass numbers to be added to the scores as `bias`."))
    return x


def _per_sequence(lengths: ArrayLike, name: str, batch: int) -> Array:
    x = as_array(lengths, f"The argument `{name}`")
    if x.shape != (batch,) or x.dtype not in dtypes.INTEGER:
        raise ShapeError(located(f"The argument `{name}` must be {batch} integers, not {x.type}."))
    return reshaped(x, (batch, 1, 1, 1))


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """softmax(scale * query @ key.T + bias) @ value for each head. `scale` defaults to H**-0.5.

    `query` is (B, T, N, H) and `key` and `value` are (B, S, K, H); B may be left out. Each key head
    serves N / K query heads. `bias` and `mask` broadcast to (B, N, T, S). Query t sees key s only
    where `mask` is true, s <= t if `is_causal`, s is within the key length, and t - left <= s <=
    t + right for a `local_window_size` of (left, right). Queries past their length give 0.

    Every `implementation` means the same function. With `return_residual`, the logsumexp of each
    query's scores comes too, as (B, T, N), with no gradient.
    """
    if implementation not in (None, "xla", "cudnn"):
        problem = f"`implementation` must be None, 'xla' or 'cudnn', not {implementation!r}."
        raise ValueError(located(problem))
    shape = jnp.shape(query)
    q, k, v = map(_with_four_axes, (query, key, value), ("query", "key", "value"))
    _check_operands(q, k, v)
    (B, T, N, H), (_, S, K, _) = q.shape, k.shape

    row, column = positions((T, 1), 0), positions((S,), 0)
    conditions = [] if mask is None else [_per_score(mask, "mask", (B, N, T, S))]
    if is_causal:
        conditions.append(column <= row)
    if local_window_size is not None:
        window = local_window_size
        left, right = (window, window) if isinstance(window, int) else window
        conditions.append((row - left <= column) & (column <= row + right))
    if key_value_seq_lengths is not None:
        conditions.append(column < _per_sequence(key_value_seq_lengths, "key_value_seq_lengths", B))
    if query_seq_lengths is not None:
        live = row < _per_sequence(query_seq_lengths, "query_seq_lengths", B)
        conditions.append(live)

    wide = jnp.promote_types(q.dtype, dtypes.float32)
    grouped = q.reshape(B, T, K, N // K, H)
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, k, preferred_element_type=wide)
    scores = scores.reshape(B, N, T, S) * (1 / math.sqrt(H) if scale is None else scale)
    if bias is not None:
        scores = scores + _per_score(bias, "bias", scores.shape).astype(wide)
    if conditions:
        # Finite, so that a query that sees no key averages the values rather than giving NaN.
        hidden = -0.7 * float(ml_dtypes.finfo(wide).max)
        scores = jnp.where(functools.reduce(operator.and_, conditions), scores, hidden)

    weights = softmax(scores).astype(v.dtype).reshape(B, K, N // K, T, S)
    result = jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(B, T, N, H)
    if query_seq_lengths is not None:
        result = jnp.where(live.reshape(B, T, 1, 1), result, 0)
    if not return_residual:
        return result.reshape(shape)
    residual = logsumexp(lax.stop_gradient(scores), -1).swapaxes(1, 2).astype(v.dtype)
    return result.reshape(shape), residual.reshape(shape[:-1])

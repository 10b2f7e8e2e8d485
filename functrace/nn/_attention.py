"""Scaled dot-product attention.

Axes are named B (batch), T (queries), S (keys), N (query heads), K (key heads) and H (head size).
"""

import math
import numbers
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.core.narrow_floats import finfo
from functrace.core.types import Shape
from functrace.primitives.attention import applied, attention
from functrace.primitives.attention_blocks import Options
from functrace.primitives.matmul import resolve_precision
from functrace.primitives.movement import positions, reshaped

__all__ = ["dot_product_attention", "flash_attention"]


def _with_four_axes(x: ArrayLike, name: str) -> Array:
    x = as_array(x, f"The argument `{name}`")
    if x.ndim > 4:
        raise ShapeError(located(f"The argument `{name}` has more than 4 axes: {x.type}."))
    return reshaped(x, (1,) * (4 - x.ndim) + x.shape)


def _check_operands(query: Array, key: Array, value: Array) -> None:
    (batch, _, heads, width), key_heads = query.shape, key.shape[2]
    divides = key_heads > 0 and heads % key_heads == 0
    if value.shape != key.shape or key.shape[::3] != (batch, width) or not divides:
        problem = f"Attention got `query` {query.type}, `key` {key.type} and `value` {value.type}."
        remedy = "Their shapes must be (B, T, N, H) and twice (B, S, K, H), where K divides N."
        raise ShapeError(located(problem, remedy))
    if not query.dtype == key.dtype == value.dtype or query.dtype not in dtypes.FLOATING:
        problem = f"`query`, `key` and `value` are {query.dtype}, {key.dtype} and {value.dtype}."
        raise TypeError(located(problem, "Convert them to one floating type with .astype(...)."))


def _per_score(x: ArrayLike, name: str, scores: Shape) -> Array:
    """A bias or mask, which must broadcast to the (B, N, T, S) scores."""
    x = _with_four_axes(x, name)
    if any(length not in (1, full) for length, full in zip(x.shape, scores)):
        problem = f"The argument `{name}` ({x.type}) does not broadcast to (B, N, T, S) = {scores}."
        raise ShapeError(located(problem))
    if name == "mask" and x.dtype != dtypes.bool_:
        problem = f"The argument `mask` must be boolean, not {x.dtype}."
        raise TypeError(located(problem, "Pass numbers to be added to the scores as `bias`."))
    return x if name == "mask" or x.dtype in dtypes.FLOATING else x.astype(float)


def _per_sequence(lengths: ArrayLike, name: str, batch: int, longest: int) -> Array:
    x = as_array(lengths, f"The argument `{name}`")
    if x.shape != (batch,) or x.dtype not in dtypes.INTEGER:
        raise ShapeError(located(f"The argument `{name}` must be {batch} integers, not {x.type}."))
    x = x if x.dtype.itemsize >= 4 else x.astype(dtypes.int32)
    return jnp.clip(x, 0, longest).astype(dtypes.int32)


def _window(size: Any, is_causal: bool, queries: int, keys: int) -> tuple[int | None, int | None]:
    """How far a query sees to its left and right, or None where that hides nothing."""
    if size is None:
        return None, 0 if is_causal and keys not in (0, 1) else None
    pair = size if isinstance(size, (tuple, list)) else [size] * 2
    if len(pair) != 2 or not all(isinstance(reach, numbers.Integral) for reach in pair):
        problem = f"`local_window_size` must be an integer or a pair of them, not {size!r}."
        raise TypeError(located(problem))
    left, right = max(int(pair[0]), -keys), max(int(pair[1]), -queries)
    right = min(right, 0) if is_causal else right
    return left if left < queries - 1 else None, right if right < keys - 1 else None


def _may_see_nothing(options: Options, queries: int, keys: int) -> bool:
    if (options.right or 0) < 0 or not keys:
        return True
    return options.left is not None and (options.left < 0 or queries - options.left > keys)


def _with_blind_queries(output: Array, value: Array, blind: Array) -> Array:
    """A query that sees no key averages the values, as if its scores were all equally low."""
    wide = jnp.promote_types(value.dtype, dtypes.float32)
    mean = (value.sum(1, dtype=wide, keepdims=True) / max(value.shape[1], 1)).astype(value.dtype)
    return jnp.where(
        blind[..., None], jnp.repeat(mean, output.shape[2] // mean.shape[2], 2), output
    )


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
    query's scores comes too, as (B, T, N), with no gradient. `query_seq_lengths` and
    `key_value_seq_lengths` give those lengths, for each batch element.
    """
    if implementation not in (None, "xla", "cudnn"):
        problem = f"`implementation` must be None, 'xla' or 'cudnn', not {implementation!r}."
        raise ValueError(located(problem))
    return flash_attention(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        return_residual=return_residual,
    )


def flash_attention(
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
    return_residual: bool = False,
    block_size: int | None = None,
) -> Any:
    """`dot_product_attention`, in blocks of at most `block_size` queries by as many keys.

    Both functions keep a running softmax over blocks, so memory is linear in the length, forward
    and backward. The size changes only the rounding. A back end's own kernels choose theirs.
    """
    if block_size is not None and not (isinstance(block_size, numbers.Integral) and block_size > 0):
        raise ValueError(located(f"`block_size` must be a positive integer, not {block_size!r}."))
    shape = jnp.shape(query)
    q, k, v = map(_with_four_axes, (query, key, value), ("query", "key", "value"))
    _check_operands(q, k, v)
    (B, T, N, H), S = q.shape, k.shape[1]
    if scale is None:
        scale = 1 / math.sqrt(max(H, 1))
    elif not isinstance(scale, numbers.Real):  # an array, which may be traced
        q, scale = (q * scale).astype(q.dtype), 1.0
    options = Options(
        float(scale), *_window(local_window_size, is_causal, T, S), resolve_precision(), block_size
    )
    optional = {"bias": bias, "mask": mask}
    extras = {n: _per_score(x, n, (B, N, T, S)) for n, x in optional.items() if x is not None}
    if key_value_seq_lengths is not None:
        extras["lengths"] = _per_sequence(key_value_seq_lengths, "key_value_seq_lengths", B, S)

    output, shift, logsum = applied(attention, options, {"query": q, "key": k, "value": v} | extras)
    blind = (logsum == math.inf).swapaxes(1, 2)
    if extras or _may_see_nothing(options, T, S):
        output = _with_blind_queries(output, v, blind)
    if query_seq_lengths is not None:
        lengths = _per_sequence(query_seq_lengths, "query_seq_lengths", B, T)
        past = positions((T, 1), 0) >= lengths.reshape(B, 1, 1)
        output, blind = jnp.where(past[..., None], 0, output), blind | past
    if not return_residual:
        return output.reshape(shape)
    lowest = -0.7 * float(finfo(logsum.dtype).max)  # what JAX gives a hidden score
    residual = jnp.where(blind, lowest, lax.stop_gradient(shift + logsum).swapaxes(1, 2))
    return output.reshape(shape), residual.astype(v.dtype).reshape(shape[:-1])

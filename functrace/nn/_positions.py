"""Ways to tell a model where each token is: learned, rotary, and as a bias on attention."""

import math
from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.lax._arguments import integer_array
from functrace.nn._arguments import Axes, check_number, count, widened
from functrace.nn._layers import embedding
from functrace.primitives.movement import require_shapes
from functrace.primitives.pointwise import converted

__all__ = ["absolute_position", "alibi_bias", "rope"]


def absolute_position(x: ArrayLike, table: ArrayLike, offset: ArrayLike = 0) -> Array:
    """x[..., t, :] + table[offset + t], for a learned `table` with a row for each position.

    Running past the table raises, or gives NaN if `offset` is traced.
    """
    axes = Axes()
    tokens = axes.check(x, "x", "... time features")
    rows = axes.check(table, "table", "positions features")
    start = check_number(offset, "offset", lambda n: n >= 0, "at least 0")
    first, time = integer_array(offset, "`offset`"), axes["time"]
    require_shapes(
        (start or 0) + time <= len(rows),
        f"`x` has {time} tokens from position {start or 0}, but `table` has {len(rows)} rows.",
    )
    found = embedding(rows, first + jnp.arange(time)) if start is None else rows[start:][:time]
    return tokens + jnp.broadcast_to(found, tokens.shape)


def _angles(positions: Array, pairs: int, base: float, dtype: Any) -> Array:
    """position * base**(-k / pairs), less its whole turns.

    The product is taken in double precision: in float32 the angle at position 100,000 would be
    wrong by 0.004, and scores would no longer depend on distances alone.
    """
    rates = jnp.asarray(base ** -(np.arange(pairs) / pairs) / math.tau, dtypes.float64)
    turns = jnp.tensordot(converted(positions, dtypes.float64), rates, axes=0)
    return converted((turns - jnp.round(turns)) * math.tau, dtype)


def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    base: float = 10_000.0,
    interleaved: bool = False,
) -> Array:
    """Rotate pair k of each head's d features by the angle position * base**(-2k / d).

    `x` is (..., time, heads, d), as attention takes it. `positions` broadcasts to (..., time), and
    defaults to 0, 1, 2 and so on. Pair k is the features (k, k + d/2), or (2k, 2k + 1) if
    `interleaved`.
    """
    (values,), dtype = widened("rope", Axes().check(x, "x", "... time heads features"))
    *tokens, heads, width = values.shape
    require_shapes(width % 2 == 0, f"rope needs an even number of features in `x`, not {width}.")
    if not base > 0:
        raise ValueError(located(f"`base` must be positive, not {base}."))
    at = jnp.arange(tokens[-1]) if positions is None else as_array(positions, "`positions`")
    require_shapes(
        at.ndim <= len(tokens) and all(n in (1, m) for n, m in zip(at.shape[::-1], tokens[::-1])),
        f"`positions` ({at.type}) does not broadcast to (..., time) = {tuple(tokens)}.",
    )
    at = at.reshape((1,) * (len(tokens) - at.ndim) + at.shape + (1,))
    angles = _angles(at, width // 2, float(base), values.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    layout, axis = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    first, second = jnp.unstack(values.reshape(*tokens, heads, *layout), axis=axis)
    turned = jnp.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return converted(turned.reshape(values.shape), dtype)


def _alibi_slopes(heads: int) -> np.ndarray:
    """The series for the power of two below, then every other term of the series for the next."""
    power = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * steps / power)


def alibi_bias(
    num_heads: int,
    query_length: int,
    key_length: int | None = None,
    *,
    offset: ArrayLike = 0,
    dtype: Any = float,
) -> Array:
    """bias[h, i, j] = -slope[h] * |offset + i - j|, to pass to attention (Press et al., 2022).

    `key_length` defaults to `query_length`, and `offset` is the position of the first query.
    """
    queries = count(query_length, "query_length", 0)
    keys = queries if key_length is None else count(key_length, "key_length", 0)
    dtype = dtypes.resolve(dtype)
    if dtype not in dtypes.FLOATING:
        raise TypeError(located(f"`dtype` must be a floating type, not {dtype}."))
    wide = dtypes.widened(dtype)
    slopes = jnp.asarray(_alibi_slopes(count(num_heads, "num_heads")), wide)
    rows = Axes().check(offset, "offset", "") + jnp.arange(queries)
    distances = abs(rows[None, :, None] - jnp.arange(keys)[None, None, :])
    return converted(slopes[:, None, None] * converted(-distances, wide), dtype)

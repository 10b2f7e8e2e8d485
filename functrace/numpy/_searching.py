"""Finding positions: in a sorted array, and of the nonzero elements. Also counting values."""

from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness
from functrace.core.errors import located
from functrace.numpy._arguments import require_choice, static_int
from functrace.numpy._shapes import ravel
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import (
    broadcast_to,
    full,
    iota,
    require_shapes,
    reshaped,
    stacked,
)
from functrace.primitives.operators import cast, promote, to_number
from functrace.primitives.pointwise import converted, div, like, maximum, rem, select
from functrace.primitives.reductions import cumulative, reduced, sum_over

__all__ = ["argwhere", "bincount", "digitize", "flatnonzero", "nonzero", "searchsorted"]

# Up to this length, comparing with every element vectorizes better than a binary search.
_MAX_COUNTED_SEARCH = 16


def counting(size: int) -> Array:
    """0, 1, ..., size - 1."""
    return iota(size=size, dtype=dtypes.default_int())


def _sorts_before(x: Array, y: Array) -> Array:
    return (x < y) | ((y != y) & (x == x)) if x.dtype in dtypes.INEXACT else x < y


def comparable(x: ArrayLike, y: ArrayLike) -> list[Array]:
    """Both in their common type, or in a wider one if an integer would wrap round in that."""
    types = [dtype_and_weakness(z)[0] for z in (x, y)]
    if not dtypes.INTEGER.issuperset(types):
        return promote(x, y)
    ranges = [(z, z) if isinstance(z, int) else dtypes.limits(own) for z, own in zip((x, y), types)]

    def holds_both(dtype: dtypes.DType) -> bool:
        least, greatest = dtypes.limits(dtype)
        return dtype in dtypes.INTEGER and all(least <= a and b <= greatest for a, b in ranges)

    wider = dtypes.int32, dtypes.int64
    return promote(x, y, to=lambda own: next(filter(holds_both, (own, *wider)), dtypes.float64))


def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> Array:
    """Where to insert each of `v` to keep `a` sorted: before equal elements, or to their right.

    `a` is an ascending vector, or `sorter` holds the indices that make it one. `side` is "left" or
    "right". The result has the shape of `v`. Every `method` gives the same result, by a branch-free
    binary search.

    >>> jnp.searchsorted(jnp.array([1, 3, 3, 7]), jnp.array([3, 8]), side="right")
    Array([3, 4], dtype=int32)
    """
    require_choice(side, "side", "left", "right")
    require_choice(method, "method", "scan", "scan_unrolled", "sort", "compare_all")
    table, values = comparable(a, v)
    require_shapes(table.ndim == 1, f"searchsorted needs `a` of one axis, not {table.shape}.")
    table = table if sorter is None else table[as_array(sorter, "`sorter`")]

    def passes(element: Array, value: Array) -> Array:
        return _sorts_before(element, value) if side == "left" else ~_sorts_before(value, element)

    dtype = dtypes.int32 if table.size < 2**31 else dtypes.int64
    if table.size <= _MAX_COUNTED_SEARCH:
        column = reshaped(table, (table.size, *[1] * values.ndim))
        return sum_over(converted(passes(column, values), dtype), [0])
    low, candidates = full((), 0, dtype), table.size + 1
    while candidates > 1:
        half = candidates // 2
        low = select(passes(gather(table, low + (half - 1)), values), low + half, low)
        candidates -= half
    return low


def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: Any = None) -> Array:
    """The bin of each element, for edges that ascend or descend. `right` closes the upper edge.

    For ascending `bins`, the result is the i with `bins[i - 1] <= x < bins[i]`: 0 below the first
    edge, and `len(bins)` from the last one on.

    >>> jnp.digitize(jnp.array([-1, 0, 5, 10]), jnp.array([0, 10]))
    Array([0, 1, 1, 2], dtype=int32)
    """
    bins = as_array(bins, "`bins`")
    require_shapes(bins.ndim == 1, f"digitize needs `bins` of one axis, not shape {bins.shape}.")
    ascends = bins[-1] >= bins[0] if bins.size else as_array(True)
    ascending = select(ascends, bins, bins[::-1])
    found = searchsorted(ascending, x, "left" if right else "right", method=method or "scan")
    return select(ascends, found, bins.size - found)


def count_true(mask: Array) -> Array:
    return sum_over(converted(mask, dtypes.default_int()), range(mask.ndim))


def result_length(mask: Array, size: int | None, name: str) -> int:
    """`size` if it is given, or else the number of true elements, which must then be known."""
    if size is None:
        return int(count_true(mask).host_value(f"{name} without `size=`", discrete=True))
    size = static_int(size, "size")
    if size < 0:
        raise ValueError(located(f"{name}'s size cannot be negative, but is {size}."))
    return size


def ranks(mask: Array) -> Array:
    """For each element of a vector, the number of true ones up to and including it, less one."""
    return cumulative(converted(mask, dtypes.default_int()), op="add", axis=0, reverse=False) - 1


def true_positions(mask: Array, size: int) -> Array:
    """The first `size` positions at which a vector is true, followed by zeros."""
    rank = ranks(mask)
    slots, blank = select(mask, rank, like(rank, -1)), full((size,), 0, rank.dtype)
    return scatter(blank, counting(mask.size), slots, combine="set", unique=True)


def filled_beyond(x: Array, mask: Array, fill_value: Any) -> Array:
    """`x`, which has a row for each true element of `mask`, with `fill_value` in any others."""
    if fill_value is None:
        return x
    used = reshaped(counting(len(x)) < count_true(mask), (len(x), *[1] * (x.ndim - 1)))
    return select(used, x, broadcast_to(cast(fill_value, x.dtype), x.shape))


def coordinates(position: Array, shape: Sequence[int]) -> tuple[Array, ...]:
    """The index along each axis, for row-major positions that lie inside `shape`."""
    indices = []
    for length in reversed(shape[1:]):
        divisor = like(position, max(length, 1))
        indices.append(rem(position, divisor))
        position = div(position, divisor)
    return (position, *reversed(indices)) if shape else ()


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """The indices of the nonzero elements: an array for each axis.

    Their number depends on the values, so under `jit` give a `size`. Any beyond it are dropped, and
    spare places hold `fill_value` (by default 0), or one such for each axis.

    >>> jnp.nonzero(jnp.array([0, 5, 0, 7]), size=3, fill_value=-1)
    (Array([ 1,  3, -1], dtype=int32),)
    """
    x = as_array(a, "`a`")
    require_shapes(x.ndim > 0, "nonzero needs at least one axis.", "Use atleast_1d(a).")
    fills = fill_value if isinstance(fill_value, tuple) else (fill_value,) * x.ndim
    require_shapes(len(fills) == x.ndim, f"fill_value {fill_value} does not suit shape {x.shape}.")
    mask = ravel(converted(x, dtypes.bool_))
    found = coordinates(true_positions(mask, result_length(mask, size, "nonzero")), x.shape)
    return tuple(filled_beyond(index, mask, fill) for index, fill in zip(found, fills))


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The indices of the nonzero elements of the flattened array. See `nonzero`.

    Under `jit`, give their number as `size`. Spare places hold `fill_value`.
    """
    return nonzero(ravel(a), size=size, fill_value=fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The index of each nonzero element, as the rows of a matrix. See `nonzero`.

    Under `jit`, give the number of rows as `size`. Spare rows hold `fill_value`.
    """
    x = as_array(a, "`a`")
    rows = stacked(nonzero(x if x.ndim else ravel(x), size=size, fill_value=fill_value), 1)
    return rows[:, : x.ndim]


def tally(shape: Sequence[int], indices: Sequence[Array], weights: Any = None) -> Array:
    """The total weight that falls at each index. Indices outside `shape` are left out."""
    if weights is None:
        weights = full(indices[0].shape, 1, dtypes.default_int())
    (weights,) = promote(weights, to=to_number)
    problem = f"`weights` has shape {weights.shape}, but the data has shape {indices[0].shape}."
    require_shapes(weights.shape == indices[0].shape, problem)
    return scatter(full(shape, 0, weights.dtype), weights, *indices, combine="add", unique=False)


def bincount(
    x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """How often each integer occurs, or its total weight. Negative values count as 0.

    `x` is a vector, and `weights` has its shape. The result reaches to the greatest value, and has
    at least `minlength` entries. Under `jit` give the result's `length`; greater values are then
    left out. NumPy raises for negative values.

    >>> jnp.bincount(jnp.array([0, 2, 2, 9]), length=4)
    Array([1, 0, 2, 0], dtype=int32)
    """
    (values,) = promote(x, to=to_number)
    if values.dtype not in dtypes.INTEGER:
        raise TypeError(located(f"bincount needs integers, not {values.dtype}."))
    require_shapes(values.ndim == 1, f"bincount needs `x` of one axis, not shape {values.shape}.")
    values = maximum(values, like(values, 0))
    if length is None:
        greatest = reduced(values, "max", [0]).host_value("bincount without `length=`")
        length = max(minlength, int(greatest) + 1 if values.size else 0)
    return tally((static_int(length, "length"),), [values], weights)

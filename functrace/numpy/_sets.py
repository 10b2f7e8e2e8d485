"""Arrays as sets. A result's length depends on the values, so under `jit` it needs `size=`."""

import math
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.numpy._arguments import require_choice
from functrace.numpy._dtypes import result_type
from functrace.numpy._searching import (
    comparable,
    counting,
    filled_beyond,
    ranks,
    result_length,
    searchsorted,
    tally,
    true_positions,
)
from functrace.numpy._shapes import ravel
from functrace.numpy._sorting import along_axis, sort, sorting_order
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import concatenated, move_axis, reshaped, zeros
from functrace.primitives.pointwise import converted, like
from functrace.primitives.reductions import reduced

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip

_MAX_COMPARED = 16  # larger sets are sorted and searched


def _sorted_runs(x: Array, equal_nan: bool) -> tuple[Array, Array]:
    """The order that sorts the items of `x`, and where in it each run of equal ones starts."""
    rows, place = reshaped(x, (len(x), math.prod(x.shape[1:]))), counting(len(x))
    order = sorting_order(rows.T[::-1], 0) if rows.shape[1] else place
    rows = gather(rows, order)
    previous = gather(rows, place - 1)
    differs = rows != previous
    if equal_nan and x.dtype in dtypes.INEXACT:
        differs = differs & ((rows == rows) | (previous == previous))
    return order, reduced(differs, "or", [1]) | (place == 0)


def _kept(x: Array, mask: Array, size: int | None, fill_value: Any, name: str) -> Array:
    """The elements where `mask` is true. Spare places hold `fill_value`, or else the first."""
    kept = gather(x, true_positions(mask, result_length(mask, size, name)))
    return filled_beyond(kept, mask, kept[:1] if fill_value is None else fill_value)


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: Any = None,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or the distinct slices along `axis`, in ascending order.

    `return_index` adds where each first occurs, `return_inverse` the indices that rebuild `ar` from
    them, and `return_counts` how often each occurs, in that order. `equal_nan` counts all NaNs as
    one value. `sorted` has no effect.

    Their number depends on the values, so under `jit` give a `size`. Any beyond it are dropped, and
    spare places hold `fill_value`, or else the least element.

    >>> jnp.unique(jnp.array([3, 1, 3]), return_counts=True)
    (Array([1, 3], dtype=int32), Array([1, 2], dtype=int32))
    """
    ar = as_array(ar, "`ar`")
    x, along = along_axis(ar, axis)
    x = move_axis(x, along, 0)
    order, starts = _sorted_runs(x, equal_nan)
    length, run = result_length(starts, size, "unique"), ranks(starts)
    first = gather(order, true_positions(starts, length))
    results = [move_axis(filled_beyond(gather(x, first), starts, fill_value), 0, along)]
    if return_index:
        results.append(first)
    if return_inverse:
        inverse = scatter(zeros(run.type), run, order, combine="set", unique=True)
        results.append(reshaped(inverse, ar.shape) if axis is None else inverse)
    if return_counts:
        results.append(tally((length,), [run]))
    return tuple(results) if len(results) > 1 else results[0]


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> UniqueAll:
    """All four results of `unique`, with every NaN distinct.

    They are the distinct elements, where each first occurs, the indices that rebuild `x`, and the
    counts. `size`, which `jit` needs, and `fill_value` are as in `unique`.
    """
    return UniqueAll(
        *unique(x, True, True, True, equal_nan=False, size=size, fill_value=fill_value)
    )


def unique_counts(
    x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None
) -> UniqueCounts:
    """The distinct elements and how often each occurs, with every NaN distinct.

    `size`, which `jit` needs, and `fill_value` are as in `unique`.
    """
    found = unique(x, return_counts=True, equal_nan=False, size=size, fill_value=fill_value)
    return UniqueCounts(*found)


def unique_inverse(
    x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None
) -> UniqueInverse:
    """The distinct elements and the indices that rebuild `x`, with every NaN distinct.

    `size`, which `jit` needs, and `fill_value` are as in `unique`.
    """
    found = unique(x, return_inverse=True, equal_nan=False, size=size, fill_value=fill_value)
    return UniqueInverse(*found)


def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: Any = None) -> Array:
    """The distinct elements, with every NaN distinct.

    They are sorted. `size`, which `jit` needs, and `fill_value` are as in `unique`.
    """
    return unique(x, equal_nan=False, size=size, fill_value=fill_value)


def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    method: str = "auto",
) -> Array:
    """Whether each of `element` equals one of `test_elements`. Every `method` gives the same.

    The result has the shape of `element`, and `invert` negates it. `assume_unique` has no effect.
    """
    require_choice(method, "method", "auto", "compare_all", "binary_search", "sort")
    x, members = comparable(element, test_elements)
    if min(x.size, members.size) <= _MAX_COMPARED:
        found = reduced(reshaped(members, (members.size, *[1] * x.ndim)) == x, "or", [0])
    else:
        members = sort(members, None)
        place = searchsorted(members, x)
        found = (gather(members, place) == x) & (place < members.size)
    return ~found if invert else found


def _flat_pair(ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [ravel(x) for x in comparable(ar1, ar2)]


def union1d(
    ar1: ArrayLike, ar2: ArrayLike, *, size: int | None = None, fill_value: Any = None
) -> Array:
    """The sorted distinct elements that are in either array.

    `size`, which `jit` needs, and `fill_value` are as in `unique`.
    """
    return unique(concatenated(_flat_pair(ar1, ar2), 0), size=size, fill_value=fill_value)


def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """The sorted distinct elements that are in both arrays, and on request where they first are.

    `return_indices` adds their indices in each flattened array. Under `jit` give the result's
    `size`; spare places hold `fill_value`. `assume_unique` has no effect.
    """
    x, y = map(ravel, comparable(ar1, ar2))
    order, starts = _sorted_runs(x, equal_nan=True)
    ascending = gather(x, order)
    shared = starts & isin(ascending, y)
    values = _kept(ascending, shared, size, fill_value, "intersect1d")
    result = values if x.dtype == (own := result_type(ar1, ar2)) else converted(values, own)
    if not return_indices:
        return result
    y_order = sorting_order([y], 0)
    in_x = _kept(order, shared, len(values), x.size, "intersect1d")
    in_y = gather(y_order, searchsorted(y, values, sorter=y_order))
    return result, in_x, filled_beyond(in_y, shared, y.size)


def setdiff1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`: sorted, unless `assume_unique`.

    Under `jit` give the result's `size`; spare places hold `fill_value`, by default 0.
    """
    x, starts = ravel(ar1), as_array(True)
    if not assume_unique:
        order, starts = _sorted_runs(x, equal_nan=True)
        x = gather(x, order)
    fill_value = like(x, 0) if fill_value is None else fill_value
    return _kept(x, starts & ~isin(x, ar2), size, fill_value, "setdiff1d")


def setxor1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Array:
    """The sorted distinct elements that are in just one of the arrays.

    Under `jit` give the result's `size`; spare places hold `fill_value`. `assume_unique` has no
    effect.
    """
    x, y = _flat_pair(ar1, ar2)
    both = concatenated([x, y], 0)
    order, starts = _sorted_runs(both, equal_nan=True)
    alone = gather(~concatenated([isin(x, y), isin(y, x)], 0), order)
    return _kept(gather(both, order), starts & alone, size, fill_value, "setxor1d")

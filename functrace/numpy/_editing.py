"""Copies of an array with elements added or taken away."""

from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.numpy._arguments import normalize_axes
from functrace.numpy._indexing import signed_index
from functrace.numpy._joining import gather_along
from functrace.numpy._searching import counting, result_length, true_positions
from functrace.numpy._shapes import ravel
from functrace.numpy._sorting import along_axis, sorting_order
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    full,
    move_axis,
    replaced,
    require_shapes,
    reshaped,
    slice_axis,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import converted, select
from functrace.primitives.reductions import reduced

__all__ = ["append", "delete", "insert", "trim_zeros"]

_TRACED_DELETE = "delete without `assume_unique_indices=True`"


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` followed by `values` along `axis`. With no axis, both are flattened first."""
    x, y = promote(arr, values)
    x, along = along_axis(x, axis)
    return concatenated([x, ravel(y) if axis is None else y], along)


def _index_array(obj: Any, length: int) -> Array:
    if isinstance(obj, slice):
        obj = np.arange(length)[obj]
    elif isinstance(obj, (list, tuple)):
        obj = np.array(obj, None if len(obj) else int)
    return as_array(obj, "`obj`")


def _from_start(indices: Array, length: int, name: str) -> Array:
    if indices.size and indices.dtype not in dtypes.INTEGER:
        raise ValueError(located(f"{name} needs integer indices in `obj`, not {indices.dtype}."))
    indices = signed_index(ravel(indices), length)
    return select(indices < 0, indices + length, indices)


def _unmarked(length: int, marked: Array) -> Array:
    """A mask that is false at the given indices."""
    marks = full(marked.shape, False, dtypes.bool_)
    return scatter(full((length,), True, dtypes.bool_), marks, marked, combine="set", unique=False)


def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Array:
    """`arr` with `values` put in before the indices `obj`, which are clipped to the axis."""
    x, axis = along_axis(arr, axis)
    length, new = x.shape[axis], cast(values, x.dtype)
    indices = _index_array(obj, length)
    require_shapes(indices.ndim <= 1, f"insert needs `obj` of at most one axis: {indices.shape}.")
    new = reshaped(new, (1,) * (x.ndim - new.ndim) + new.shape)
    new = move_axis(new, 0, axis) if not indices.ndim else new
    count = new.shape[axis] if indices.size == 1 else indices.size
    before = broadcast_to(_from_start(indices, length, "insert").clip(0, length), (count,))
    new = broadcast_to(new, replaced(x.shape, axis, count))
    order = sorting_order([before], 0)
    slots = gather(before, order) + counting(count)
    old_slots = true_positions(_unmarked(length + count, slots), length)
    result = full((length + count, *replaced(x.shape, axis)), 0, x.dtype)
    result = scatter(result, move_axis(x, axis, 0), old_slots, combine="set", unique=True)
    new = gather(move_axis(new, axis, 0), order)
    return move_axis(scatter(result, new, slots, combine="set", unique=True), 0, axis)


def delete(
    arr: ArrayLike, obj: Any, axis: int | None = None, *, assume_unique_indices: bool = False
) -> Array:
    """`arr` without the slices that `obj` selects: an index, indices, a slice or a mask.

    Several traced indices need `assume_unique_indices`, which fixes the length of the result.
    """
    x, axis = along_axis(arr, axis)
    length = x.shape[axis]
    if isinstance(obj, (int, np.integer)) and -length <= obj < length:
        cut = int(obj) % length
        return concatenated(
            [slice_axis(x, axis, 0, cut), slice_axis(x, axis, cut + 1, length)], axis
        )
    indices, size = _index_array(obj, length), None
    if indices.dtype in dtypes.BOOL:
        problem = f"delete needs a mask of shape {(length,)}, not {indices.shape}."
        require_shapes(indices.shape == (length,), problem)
        keep = ~indices
    else:
        marked = _from_start(indices, length, "delete")
        if assume_unique_indices:
            marked, size = marked.clip(0, length - 1), length - marked.size
        elif ((marked < 0) | (marked >= length)).any().host_value(_TRACED_DELETE):
            raise IndexError(located(f"delete's `obj` leaves an axis of length {length}."))
        keep = _unmarked(length, marked)
    kept = true_positions(keep, result_length(keep, size, "delete"))
    return gather_along(x, axis, kept)


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Any = None) -> Array:
    """`filt` without the all-zero slices at the front ("f") or back ("b") of the axes.

    `trim` has the letters of the ends to trim. The result's shape depends on the values, so it
    fails under `jit`.
    """
    x, trim = as_array(filt, "`filt`"), trim.lower()
    if not trim or set(trim) - set("fb"):
        raise ValueError(located(f"trim_zeros's trim must be 'f', 'b' or 'fb', not {trim!r}."))
    nonzero = converted(x, dtypes.bool_)
    for along in normalize_axes(axis, x.ndim):
        used = reduced(nonzero, "or", replaced(range(x.ndim), along))
        (found,) = used.host_value("trim_zeros").nonzero()
        start, stop = (int(found[0]), int(found[-1]) + 1) if found.size else (0, 0)
        stop = stop if "b" in trim or not found.size else used.size
        x = slice_axis(x, along, start if "f" in trim else 0, stop)
    return x

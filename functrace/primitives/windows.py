"""Sliding windows along one axis. `unfold` and `fold` are each other's transpose."""

import functools
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dimensions import max_dim
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import (
    full,
    move_axis,
    pad_axis,
    permuted,
    positions,
    replaced,
    reshaped,
    slice_axis,
    view,
)
from functrace.primitives.pointwise import add

_MAX_SUMMED_WINDOW = 16


def window_count(length: int, size: int, stride: int, dilation: int) -> int:
    return max_dim(0, (length - (size - 1) * dilation - 1) // stride + 1)


def _unfold_type(x: ArrayType, *, axis: int, size: int, stride: int, dilation: int) -> ArrayType:
    count = window_count(x.shape[axis], size, stride, dilation)
    return x.with_shape(replaced(x.shape, axis, count, size))


def _unfold_impl(xp: Any, x: Any, *, axis: int, size: int, stride: int, dilation: int) -> Any:
    shape = replaced(x.shape, axis, window_count(x.shape[axis], size, stride, dilation), size)
    strides = replaced(x.strides, axis, x.strides[axis] * stride, x.strides[axis] * dilation)
    bits = x.view(dtypes.uint16) if x.dtype in dtypes.HALF else x  # as_strided loses bfloat16
    return xp.lib.stride_tricks.as_strided(bits, shape, strides).view(x.dtype)


# out[..., i, j, ...] = x[..., i * stride + j * dilation, ...]: one axis becomes two.
unfold: Primitive = view(
    "unfold",
    lambda indices, point, x, *, axis, size, stride, dilation: (
        *point[:axis],
        indices.combine(zip(point[axis:], (stride, dilation))),
        *point[axis + 2 :],
    ),
    infer=_unfold_type,
    impl=_unfold_impl,
    transpose=lambda t, x, *, axis, size, **steps: [
        fold(t, axis=axis, length=x.type.shape[axis], **steps)
    ],
    batch=lambda batched, x, *, axis, **params: unfold(x, axis=axis + 1, **params),
)


def _fold_type(x: ArrayType, *, axis: int, length: int, stride: int, dilation: int) -> ArrayType:
    return x.with_shape((*x.shape[:axis], length, *x.shape[axis + 2 :]))


def _fold_impl(xp: Any, x: Any, *, axis: int, length: int, stride: int, dilation: int) -> Any:
    (count, size), before = x.shape[axis : axis + 2], (slice(None),) * axis
    x = x.astype(dtypes.float32) if x.dtype in dtypes.HALF else x
    result = xp.zeros((*x.shape[:axis], length, *x.shape[axis + 2 :]), x.dtype)
    for j in range(size if count else 0):
        places = slice(j * dilation, j * dilation + (count - 1) * stride + 1, stride)
        result[(*before, places)] += x[(*before, slice(None), j)]
    return result


def _fold_by_padding(x: Array, *, axis: int, length: int, stride: int, dilation: int) -> Array:
    count, size = x.shape[axis : axis + 2]
    if not count:
        return full((*x.shape[:axis], length, *x.shape[axis + 2 :]), 0, x.dtype)
    if dilation == 1 and (size <= stride or count == 1):  # the windows do not overlap
        pitch = max(size, stride)
        spaced = pad_axis(x, axis + 1, 0, pitch - size)
        line = reshaped(spaced, (*x.shape[:axis], count * pitch, *x.shape[axis + 2 :]))
        line = slice_axis(line, axis, 0, min(length, count * pitch))
        return pad_axis(line, axis, 0, length - line.shape[axis])
    if size > _MAX_SUMMED_WINDOW:
        rest = [i for i in range(x.ndim) if i not in (axis, axis + 1)]
        places = positions((count, size), 0) * stride + positions((count, size), 1) * dilation
        blank = full((length, *(x.shape[i] for i in rest)), 0, x.dtype)
        updates = permuted(x, (axis, axis + 1, *rest))
        return move_axis(scatter(blank, updates, places, combine="add", unique=False), 0, axis)

    def spread(j: int) -> Array:
        taps = reshaped(slice_axis(x, axis + 1, j, j + 1), replaced(x.shape, axis + 1))
        after = length - j * dilation - (count - 1) * stride - 1
        return pad_axis(taps, axis, j * dilation, after, stride - 1)

    return functools.reduce(add, map(spread, range(size)))


fold: Primitive = Primitive(
    "fold",
    infer=_fold_type,
    impl=_fold_impl,
    linear=True,
    transpose=lambda t, x, *, axis, length, **steps: [
        unfold(t, axis=axis, size=x.type.shape[axis + 1], **steps)
    ],
    batch=lambda batched, x, *, axis, **params: fold(x, axis=axis + 1, **params),
    decompose=_fold_by_padding,
)

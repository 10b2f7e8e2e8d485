"""Primitives that move elements without changing them, and shorthands that skip no-ops."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.dimensions import is_surely_at_least, is_surely_below, max_dim, range_length
from functrace.core.dtypes import DType
from functrace.core.eager import ByType
from functrace.core.errors import ShapeError, located
from functrace.core.primitive import Linear, Primitive, Rule
from functrace.core.program import Equation
from functrace.core.types import ArrayType, Shape
from functrace.primitives.index_maps import Bound, Indices, Point, Read, broadcast_reads

Axes = tuple[int, ...]
Padding = tuple[tuple[int, int, int], ...]  # for each axis: before, after, between elements


def require_shapes(condition: bool, problem: str, *advice: str) -> None:
    if not condition:
        raise ShapeError(located(problem, *advice))


def shifted(axes: Sequence[int]) -> Axes:
    """The same axes once a batch axis stands before them."""
    return tuple(axis + 1 for axis in axes)


def replaced(shape: Sequence[Any], axis: int, *lengths: Any) -> tuple[Any, ...]:
    """`shape` with `lengths` in place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def view(name: str, source: Rule, **rules: Any) -> Primitive:
    """Declare a view: its element at `point` is at `source(indices, point, x, **params)` in `x`."""

    def index_map(indices: Indices, equation: Equation, point: Point) -> list[Read]:
        (x,) = equation.operands
        return [(x, source(indices, point, x.type, **equation.params), ())]

    return Primitive(name, index_map=index_map, view=True, cost=0, linear=True, **rules)


iota = Primitive(
    "iota",
    infer=lambda *, size, dtype: ArrayType((size,), dtype),
    impl=lambda xp, *, size, dtype: xp.arange(size).astype(dtype),
    cost=0,
)


def _broadcast_type(x: ArrayType, *, shape: Shape) -> ArrayType:
    fits = x.ndim <= len(shape) and all(a in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))
    require_shapes(fits, f"An array of shape {x.shape} cannot be broadcast to shape {shape}.")
    return x.with_shape(shape)


broadcast = Primitive(
    "broadcast",
    infer=_broadcast_type,
    impl=lambda xp, x, *, shape: xp.broadcast_to(x, shape),
    index_map=broadcast_reads,
    view=True,
    cost=0,
    linear=True,
    # The transpose pass sums every cotangent down to its operand's shape.
    transpose=lambda cotangent, x, *, shape: [cotangent],
    batch=lambda batched, x, *, shape: broadcast_to(
        align_batched(x, len(shape)), (x.shape[0], *shape)
    ),
)


def _reshape_type(x: ArrayType, *, shape: Shape) -> ArrayType:
    if math.prod(shape) != x.size:
        problem = f"An array of shape {x.shape} cannot be reshaped to {shape}."
        raise ShapeError(located(problem, f"The new lengths must multiply to {x.size}."))
    return x.with_shape(shape)


@functools.lru_cache(1024)
def _reshape_axes(old: Shape, new: Shape) -> tuple[list[int], Shape, list[int]]:
    """Only the axes between those that both shapes share at their ends need any division.

    Gives those of `new`, the lengths of those of `old`, and where each index of `old` is among a
    point of `new`, the divided indices and a zero.
    """
    axes, lengths = [a for a, n in enumerate(new) if n > 1], [n for n in old if n > 1]
    head, tail = [], []
    while axes and new[axes[0]] == lengths[0]:
        head.append(axes.pop(0))
        lengths.pop(0)
    while axes and new[axes[-1]] == lengths[-1]:
        tail.append(axes.pop())
        lengths.pop()
    found = iter([*head, *range(len(new), len(new) + len(lengths)), *tail[::-1]])
    return axes, tuple(lengths), [next(found) if n > 1 else -1 for n in old]


def _reshape_source(indices: Indices, point: Point, x: ArrayType, *, shape: Shape) -> Point:
    axes, lengths, places = _reshape_axes(x.shape, shape)
    if axes:
        flat = indices.flatten([point[a] for a in axes], [shape[a] for a in axes])
        point = (*point, *indices.unflatten(flat, lengths))
    return tuple(map((*point, indices.zero).__getitem__, places))


reshape = view(
    "reshape",
    _reshape_source,
    infer=_reshape_type,
    impl=ByType(lambda xp, x, *, shape: operator.methodcaller("reshape", shape)),
    transpose=lambda cotangent, x, *, shape: [reshaped(cotangent, x.type.shape)],
    batch=lambda batched, x, *, shape: reshaped(x, (x.shape[0], *shape)),
)


def inverse_permutation(axes: Sequence[int]) -> Axes:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def _transpose_type(x: ArrayType, *, axes: Axes) -> ArrayType:
    valid = sorted(axes) == list(range(x.ndim))
    require_shapes(valid, f"{axes} is not a permutation of the axes of a {x} array.")
    return x.with_shape([x.shape[axis] for axis in axes])


transpose = view(
    "transpose",
    lambda indices, point, x, *, axes: tuple(point[axis] for axis in inverse_permutation(axes)),
    infer=_transpose_type,
    impl=ByType(lambda xp, x, *, axes: operator.methodcaller("transpose", axes)),
    transpose=lambda cotangent, x, *, axes: [permuted(cotangent, inverse_permutation(axes))],
    batch=lambda batched, x, *, axes: permuted(x, (0, *shifted(axes))),
)

flip: Primitive = view(
    "flip",
    lambda indices, point, x, *, axes: tuple(
        indices.combine([(i, -1)], x.shape[a] - 1) if a in axes else i for a, i in enumerate(point)
    ),
    infer=lambda x, *, axes: x,
    impl=lambda xp, x, *, axes: xp.flip(x, axes) if axes else x,
    transpose=lambda cotangent, x, *, axes: [flip(cotangent, axes=axes)],
    batch=lambda batched, x, *, axes: flip(x, axes=shifted(axes)),
)


def _slice_type(x: ArrayType, *, starts: Axes, steps: Axes, shape: Shape) -> ArrayType:
    inside = len(starts) == len(steps) == len(shape) == x.ndim and all(
        count == 0
        or step > 0
        and not is_surely_below(start, 0)
        and not is_surely_at_least(start + (count - 1) * step, length)
        for start, step, count, length in zip(starts, steps, shape, x.shape)
    )
    if not inside:
        problem = f"A slice of shape {shape} from {starts} by {steps} leaves a {x} array."
        raise ShapeError(located(problem))
    return x.with_shape(shape)


def _strided(starts: Sequence[int], steps: Sequence[int], shape: Shape) -> tuple[Any, ...]:
    return (*(np.s_[a : a + n * s : s] for a, s, n in zip(starts, steps, shape)), ...)


def slice_transpose(
    cotangent: Array, x: Linear, *, starts: Axes, steps: Axes, shape: Shape
) -> list[Array | None]:
    if 0 in shape:
        return [None]
    padding = tuple(
        (start, length - start - (count - 1) * step - 1, step - 1)
        for start, step, count, length in zip(starts, steps, shape, x.type.shape)
    )
    return [padded(cotangent, padding)]


slice_: Primitive = view(
    "slice",
    lambda indices, point, x, *, starts, steps, shape: tuple(
        indices.combine([(i, step)], start) for i, start, step in zip(point, starts, steps)
    ),
    infer=_slice_type,
    impl=ByType(lambda xp, x, **params: operator.itemgetter(_strided(**params))),
    transpose=slice_transpose,
    batch=lambda batched, x, *, starts, steps, shape: slice_(
        x, starts=(0, *starts), steps=(1, *steps), shape=(x.shape[0], *shape)
    ),
)


def _pad_type(x: ArrayType, *, padding: Padding) -> ArrayType:
    valid = len(padding) == x.ndim and not any(
        is_surely_below(width, 0) for widths in padding for width in widths
    )
    require_shapes(valid, f"The padding {padding} does not suit a {x} array.")
    pairs = zip(x.shape, padding)
    return x.with_shape([a + b + n + max_dim(n - 1, 0) * gap for n, (a, b, gap) in pairs])


def _unpadding(padding: Padding) -> tuple[Axes, Axes]:
    return tuple(widths[0] for widths in padding), tuple(widths[2] + 1 for widths in padding)


def _padder(xp: Any, x: ArrayType, *, padding: Padding) -> Callable[[Any], Any]:
    shape = _pad_type(ArrayType(x.shape, x.dtype), padding=padding).shape
    inside = _strided(*_unpadding(padding), x.shape)

    def with_zeros(buffer: Any) -> Any:
        result = xp.zeros(shape, buffer.dtype)
        result[inside] = buffer
        return result

    return with_zeros


def _pad_transpose(cotangent: Array, x: Linear, *, padding: Padding) -> list[Array]:
    starts, steps = _unpadding(padding)
    return [slice_(cotangent, starts=starts, steps=steps, shape=x.type.shape)]


def _pad_reads(indices: Indices, equation: Equation, point: Point) -> list[Read]:
    (x,), source = equation.operands, []
    bounds: list[Bound] = []
    for i, length, (before, after, between) in zip(point, x.type.shape, equation.params["padding"]):
        i = i.shifted(-before)
        if between:
            bounds.append((0, indices.remainder(i, between + 1), 1))
            i = indices.quotient(i, between + 1)
        if before or after or between:
            bounds.append((0, i, length))
        source.append(i if length > 1 else indices.zero)
    is_possible = all(i.high >= 0 and i.low < stop for _, i, stop in bounds)
    return [(x, tuple(source), bounds)] if is_possible else []


# Pads with zeros, so that it is linear. Other fill values come from a select.
pad = Primitive(
    "pad",
    infer=_pad_type,
    impl=ByType(_padder),
    index_map=_pad_reads,
    linear=True,
    transpose=_pad_transpose,
    batch=lambda batched, x, *, padding: padded(x, ((0, 0, 0), *padding)),
)


def _concat_type(*parts: ArrayType, axis: int) -> ArrayType:
    outlines = {(part.ndim, replaced(part.shape, axis), part.dtype) for part in parts}
    if len(outlines) != 1 or not 0 <= axis < parts[0].ndim:
        problem = f"Cannot concatenate {', '.join(map(str, parts))} along axis {axis}."
        raise ShapeError(located(problem, "All other axes, and the types, must be equal."))
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return ArrayType(shape, parts[0].dtype, all(part.weak_type for part in parts))


def _concat_transpose(cotangent: Array, *parts: Any, axis: int) -> list[Array | None]:
    pieces = split(cotangent, axis=axis, sizes=tuple(part.type.shape[axis] for part in parts))
    return [piece if isinstance(part, Linear) else None for piece, part in zip(pieces, parts)]


def _concat_reads(indices: Indices, equation: Equation, point: Point) -> list[Read]:
    """The parts that the point may lie in. The last of them needs no test."""
    axis, start = equation.params["axis"], 0
    found: list[Read] = []
    for part in equation.operands:
        length, i = part.type.shape[axis], point[axis].shifted(-start)
        if i.high >= 0 and i.low < length:
            source = replaced(point, axis, i if length > 1 else indices.zero)
            found.append((part, source, [(None, i, length)]))
        start += length
    return found[:-1] + [(part, source, ()) for part, source, _ in found[-1:]]


concat: Primitive = Primitive(
    "concat",
    infer=_concat_type,
    impl=lambda xp, *parts, axis: xp.concatenate(parts, axis),
    index_map=_concat_reads,
    jvp=lambda tangents, out, *parts, axis: concat(*dense(tangents, parts), axis=axis),
    transpose=_concat_transpose,
    batch=lambda batched, *parts, axis: concatenated(batch_all(batched, parts), axis + 1),
)


def _split_type(x: ArrayType, *, axis: int, sizes: Axes) -> list[ArrayType]:
    valid = sum(sizes) == x.shape[axis]
    require_shapes(valid, f"Pieces of lengths {sizes} do not make up axis {axis} of a {x} array.")
    return [x.with_shape(replaced(x.shape, axis, size)) for size in sizes]


def _split_transpose(
    cotangents: list[Array | None], x: Linear, *, axis: int, sizes: Axes
) -> list[Array]:
    pieces = map(or_zeros, cotangents, _split_type(x.type, axis=axis, sizes=sizes))
    return [concatenated(list(pieces), axis)]


def _split_to_slices(x: Array, *, axis: int, sizes: Axes) -> list[Array]:
    ends = itertools.accumulate(sizes)
    return [slice_axis(x, axis, end - size, end) for end, size in zip(ends, sizes)]


# Slices would do, but their transpose is a sum of padded arrays, and this one's is one concat.
split: Primitive = Primitive(
    "split",
    infer=_split_type,
    impl=lambda xp, x, *, axis, sizes: xp.split(x, list(itertools.accumulate(sizes))[:-1], axis),
    linear=True,
    transpose=_split_transpose,
    batch=lambda batched, x, *, axis, sizes: split(x, axis=axis + 1, sizes=sizes),
    decompose=_split_to_slices,
    cost=0,
    multiple_results=True,
)


def broadcast_to(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else broadcast(x, shape=tuple(shape))


def reshaped(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else reshape(x, shape=tuple(shape))


def permuted(x: Array, axes: Sequence[int]) -> Array:
    return x if tuple(axes) == tuple(range(x.ndim)) else transpose(x, axes=tuple(axes))


def padded(x: Array, padding: Sequence[tuple[int, int, int]]) -> Array:
    return pad(x, padding=tuple(padding)) if any(map(any, padding)) else x


def concatenated(parts: Sequence[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 and parts[0].ndim else concat(*parts, axis=axis)


def stacked(parts: Sequence[Array], axis: int = 0) -> Array:
    return concatenated([with_unit_axes(part, [axis]) for part in parts], axis)


def move_axis(x: Array, source: int, destination: int) -> Array:
    axes = list(range(x.ndim))
    axes.insert(destination % x.ndim, axes.pop(source))
    return permuted(x, axes)


def swap_last(x: Array) -> Array:
    """The transpose of each matrix."""
    return move_axis(x, -1, -2)


def with_unit_axes(x: Array, axes: Sequence[int]) -> Array:
    """`x` with new axes of length 1, at these positions of the result."""
    lengths = iter(x.shape)
    return reshaped(x, [1 if i in axes else next(lengths) for i in range(x.ndim + len(axes))])


def slice_axis(x: Array, axis: int, start: int, stop: int, step: int = 1) -> Array:
    """`x[start:stop:step]` along one axis, for bounds that lie inside it."""
    count = range_length(start, stop, step)
    if count == x.shape[axis]:
        return x
    starts, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return slice_(x, starts=starts, steps=steps, shape=replaced(x.shape, axis, count))


def pad_axis(x: Array, axis: int, before: int, after: int, between: int = 0) -> Array:
    return padded(x, replaced([(0, 0, 0)] * x.ndim, axis, (before, after, between)))


def full(shape: Sequence[int], value: Any, dtype: DType, weak: bool = False) -> Array:
    return broadcast_to(scalar(value, dtype, weak), shape)


def zeros(type: ArrayType) -> Array:
    return full(type.shape, 0, type.dtype, type.weak_type)


def or_zeros(x: Array | None, type: ArrayType) -> Array:
    """A tangent or cotangent, with None made into real zeros."""
    return zeros(type) if x is None else x


def dense(tangents: Sequence[Array | None], primals: Sequence[Array]) -> list[Array]:
    """The tangents, with each symbolic zero materialized."""
    return [or_zeros(tangent, x.type) for tangent, x in zip(tangents, primals)]


def positions(shape: Sequence[int], axis: int, dtype: DType = None) -> Array:
    """An array of this shape whose every element is its own index along `axis`."""
    if dtype is None:
        dtype = dtypes.int32 if shape[axis] < 2**31 else dtypes.int64
    line = iota(size=shape[axis], dtype=dtype)
    return broadcast_to(reshaped(line, [shape[axis]] + [1] * (len(shape) - axis - 1)), shape)


def align_batched(x: Array, rank: int) -> Array:
    """Give each item of a batched array `rank` axes, so that it broadcasts as the item would."""
    return reshaped(x, (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]))


def batch_size(batched: Sequence[bool], operands: Sequence[Array]) -> int:
    return next(x.shape[0] for x, flag in zip(operands, batched) if flag)


def batch_all(batched: Sequence[bool], operands: Sequence[Array]) -> list[Array]:
    """The operands of a batch rule, with the unbatched ones repeated along the batch axis."""
    size = batch_size(batched, operands)
    return [x if flag else broadcast_to(x, (size, *x.shape)) for x, flag in zip(operands, batched)]

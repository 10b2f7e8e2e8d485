"""Primitives that work along axes: reductions, running reductions, argmax and argsort."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import BOOL, FLOATING, HALF, INEXACT, INTEGER, NUMBER, REAL, DType
from functrace.core.eager import ByType
from functrace.core.errors import NotLinearError, located
from functrace.core.primitive import Linear, Primitive, tangent_rule
from functrace.core.types import ArrayType, Shape
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import widened
from functrace.primitives.movement import (
    Axes,
    broadcast_to,
    concatenated,
    flip,
    full,
    permuted,
    positions,
    replaced,
    require_shapes,
    reshaped,
    shifted,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.pointwise import converted, like, select, unnarrowed

# A reduction is named by the pointwise primitive that it repeats.
COMBINERS = {p.name: p for p in (ops.add, ops.mul, ops.maximum, ops.minimum)}
COMBINERS |= {p.name: p for p in (ops.and_, ops.or_, ops.xor)}
_ACCEPTS = {"add": NUMBER, "mul": NUMBER, "max": REAL | BOOL, "min": REAL | BOOL}
UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
UFUNCS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}


def identity(op: str, dtype: DType) -> Any:
    """The value that `op` leaves every other unchanged with."""
    if op in ("max", "min"):
        return dtypes.limits(dtype)[op == "min"]
    if op == "and":
        return True if dtype in BOOL else -1 if dtype.kind == "i" else dtypes.limits(dtype)[1]
    return 1 if op == "mul" else 0


def _check(x: ArrayType, op: str, axes: Axes) -> None:
    if x.dtype not in _ACCEPTS.get(op, INTEGER | BOOL):
        raise TypeError(located(f"A reduction by {op} does not accept {x.dtype}."))
    valid = list(axes) == sorted(set(axes)) and all(0 <= axis < x.ndim for axis in axes)
    require_shapes(valid, f"Cannot reduce a {x} array over the axes {axes}.")


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def _reduce_type(x: ArrayType, *, op: str, axes: Axes) -> ArrayType:
    _check(x, op, axes)
    return x.with_shape(_kept(x.shape, axes))


def accumulator(dtype: DType) -> DType:
    """NumPy adds pairwise only along a contiguous axis, so eager sums accumulate wider."""
    if dtype in INEXACT:
        return dtypes.float64 if dtype in FLOATING else dtypes.complex128
    return dtype


def _reducer(xp: Any, x: ArrayType, *, op: str, axes: Axes) -> Callable[[Any], Any]:
    dtype = x.dtype
    if not x.size:
        return lambda buffer: xp.full(_kept(buffer.shape, axes), identity(op, dtype), dtype)
    if dtype in HALF:
        widened = _reducer(xp, ArrayType(x.shape, dtypes.float32), op=op, axes=axes)
        return lambda buffer: widened(buffer.astype(np.float32))
    over, wide = getattr(np, UFUNCS[op]).reduce, accumulator(dtype)
    if op != "add":
        return lambda buffer: over(buffer, axes)
    if_packed = dtype if axes == tuple(range(x.ndim - len(axes), x.ndim)) else wide
    return lambda buffer: over(buffer, axes, if_packed if buffer.flags.c_contiguous else wide)


Dual = tuple[Array, Array]  # a value and its tangent


def _combine_duals(op: str, a: Dual, b: Dual) -> Dual:
    primitive = COMBINERS[op]
    out = primitive(a[0], b[0])
    return out, tangent_rule(primitive)([a[1], b[1]], out, a[0], b[0])


def _each(function: Callable[..., Array], dual: Dual, *arguments: Any) -> Dual:
    return function(dual[0], *arguments), function(dual[1], *arguments)


def _joined(a: Dual, b: Dual, axis: int) -> Dual:
    return concatenated([a[0], b[0]], axis), concatenated([a[1], b[1]], axis)


def _reduce_jvp(tangents: list[Array], out: Array, x: Array, *, op: str, axes: Axes) -> Any:
    (t,) = tangents
    count = math.prod(x.shape[axis] for axis in axes)
    if op == "add" or count <= 1:
        return sum_over(t, axes)
    if op != "mul":  # ties share the tangent evenly
        chosen = x == with_unit_axes(out, axes)
        ties = sum_over(converted(chosen, x.dtype), axes)
        return sum_over(select(chosen, t, like(t, 0)), axes) / ties
    # A tree of products of neighbours: dividing the result by each factor would fail at zeros.
    order = (*axes, *(axis for axis in range(x.ndim) if axis not in axes))
    dual = _each(reshaped, _each(permuted, (x, t), order), (count, *out.shape))
    while count > 1:
        half = count // 2
        parts = [_each(slice_axis, dual, 0, start, 2 * half, 2) for start in (0, 1)]
        odd_one, dual = _each(slice_axis, dual, 0, 2 * half, count), _combine_duals(op, *parts)
        dual, count = _joined(dual, odd_one, 0) if count % 2 else dual, count - half
    return reshaped(dual[1], out.shape)


def _require_sum(op: str) -> None:
    if op != "add":
        raise NotLinearError(located(f"Cannot transpose a reduction by {op}: it is not linear."))


def _reduce_transpose(cotangent: Array, x: Linear, *, op: str, axes: Axes) -> list[Array]:
    _require_sum(op)
    return [broadcast_to(with_unit_axes(cotangent, axes), x.type.shape)]


reduce: Primitive = Primitive(
    "reduce",
    infer=_reduce_type,
    impl=ByType(_reducer),
    jvp=_reduce_jvp,
    transpose=_reduce_transpose,
    batch=lambda batched, x, *, op, axes: reduce(x, op=op, axes=shifted(axes)),
)


def reduced(x: Array, op: str, axes: Sequence[int]) -> Array:
    return reduce(x, op=op, axes=tuple(sorted(axes))) if axes else x


def reduced_keepdims(x: Array, op: str, axes: Sequence[int]) -> Array:
    return with_unit_axes(reduced(x, op, axes), axes)


def sum_over(x: Array, axes: Sequence[int]) -> Array:
    return reduced(x, "add", axes)


def sum_to_shape(x: Array, shape: Shape) -> Array:
    """The transpose of broadcasting from `shape`."""
    if x.shape == shape:
        return x
    aligned = (1,) * (x.ndim - len(shape)) + shape
    return reshaped(sum_over(x, [i for i, n in enumerate(aligned) if n != x.shape[i]]), shape)


def _cumulative_type(x: ArrayType, *, op: str, axis: int, reverse: bool) -> ArrayType:
    _check(x, op, (axis,))
    return x


def _running_reducer(
    xp: Any, x: ArrayType, *, op: str, axis: int, reverse: bool
) -> Callable[[Any], Any]:
    if not x.size:
        return lambda buffer: buffer
    if reverse or x.dtype in HALF:
        dtype = dtypes.widened(x.dtype)
        forward = _running_reducer(xp, ArrayType(x.shape, dtype), op=op, axis=axis, reverse=False)
        turn = (lambda buffer: xp.flip(buffer, axis)) if reverse else (lambda buffer: buffer)
        return lambda buffer: turn(forward(turn(buffer.astype(dtype, copy=False))))
    wide = accumulator(x.dtype) if op == "add" else x.dtype
    return functools.partial(getattr(np, UFUNCS[op]).accumulate, axis=axis, dtype=wide)


def _cumulative_jvp(
    tangents: list[Array], out: Array, x: Array, *, op: str, axis: int, reverse: bool
) -> Array:
    if op == "add":
        return cumulative(tangents[0], op=op, axis=axis, reverse=reverse)
    turn = (lambda x: flip(x, axes=(axis,))) if reverse else (lambda x: x)
    dual, length, distance = _each(turn, (x, tangents[0])), x.shape[axis], 1
    while distance < length:
        earlier = _each(slice_axis, dual, axis, 0, length - distance)
        combined = _combine_duals(op, earlier, _each(slice_axis, dual, axis, distance, length))
        dual = _joined(_each(slice_axis, dual, axis, 0, distance), combined, axis)
        distance *= 2
    return turn(dual[1])


def _cumulative_transpose(t: Array, x: Linear, *, op: str, axis: int, reverse: bool) -> list[Array]:
    _require_sum(op)
    return [cumulative(t, op=op, axis=axis, reverse=not reverse)]


cumulative: Primitive = Primitive(
    "cumulative",
    infer=_cumulative_type,
    impl=ByType(_running_reducer),
    jvp=_cumulative_jvp,
    transpose=_cumulative_transpose,
    batch=lambda batched, x, *, axis, **params: cumulative(x, axis=axis + 1, **params),
    native=True,
)


def ordered_bits(x: Array, *, nan_first: bool = False) -> Array:
    """Unsigned integers that sort as `x` does. NaN is greatest or least; the zeros are equal."""
    if x.dtype in BOOL:
        return converted(x, dtypes.uint8)
    x = unnarrowed(x)
    unsigned = dtypes.unsigned_like(x.dtype)
    top = 1 << 8 * x.dtype.itemsize - 1
    if x.dtype in INTEGER:
        return x if x.dtype == unsigned else ops.bitcast(x, dtype=unsigned) ^ top
    bits = ops.bitcast(x, dtype=unsigned)
    ordered = select(x < 0, ~bits, bits | top)
    return select(x != x, like(bits, 0 if nan_first else 2 * top - 1), ordered)


def _arg_reduce_type(x: ArrayType, *, op: str, axis: int, dtype: DType) -> ArrayType:
    _check(x, op, (axis,))
    require_shapes(x.shape[axis] > 0, f"arg{op} of an empty axis of a {x} array has no answer.")
    return ArrayType(replaced(x.shape, axis), dtype)


def _arg_reduce_as_reductions(x: Array, *, op: str, axis: int, dtype: DType) -> Array:
    """The first extreme element, NaN winning, has the least (rank, position)."""
    x = widened(x)  # NVIDIA's Vulkan driver reverses the order of 16-bit floats' keys in int64
    rank = ordered_bits(x, nan_first=True) if op == "min" else ~ordered_bits(x)
    if rank.dtype.itemsize <= 4 and x.shape[axis] < 2**31:
        place = positions(x.shape, axis, dtypes.int64)
        packed = converted(rank, dtypes.int64) << 31 | place
        return converted(reduced(packed, "min", [axis]) & 2**31 - 1, dtype)
    best = reduced_keepdims(rank, "min", [axis])
    place = positions(x.shape, axis)
    return converted(
        reduced(select(rank == best, place, like(place, x.shape[axis])), "min", [axis]), dtype
    )


def _comparable(x: Any) -> Any:
    return x.astype(np.float32) if x.dtype in HALF else x


arg_reduce: Primitive = Primitive(
    "arg_reduce",
    infer=_arg_reduce_type,
    impl=lambda xp, x, *, op, axis, dtype: getattr(_comparable(x), f"arg{op}")(axis),
    batch=lambda batched, x, *, axis, **params: arg_reduce(x, axis=axis + 1, **params),
    decompose=_arg_reduce_as_reductions,
)

MAX_COUNTED_SORT = 32
_MIN_PACKED_SORT = 256
_MAX_PASSES = 16  # so few winners are found by a fused pass each, which is cheaper than a sort


def _argsort_type(x: ArrayType, *, axis: int, dtype: DType) -> ArrayType:
    _check(x, "max", (axis,))
    return ArrayType(x.shape, dtype)


def _argsort_by_counting(x: Array, *, axis: int, dtype: DType) -> Array | None:
    """A short axis is sorted by comparing all pairs, which fuses and needs no library call."""
    if x.shape[axis] > MAX_COUNTED_SORT:
        return None
    keys, pairs = ordered_bits(x), replaced(x.shape, axis, x.shape[axis], x.shape[axis])
    mine, other = with_unit_axes(keys, [axis + 1]), with_unit_axes(keys, [axis])
    row, column = positions(pairs, axis, dtype), positions(pairs, axis + 1, dtype)
    before = (other < mine) | ((other == mine) & (column < row))
    rank = with_unit_axes(sum_over(converted(before, dtype), [axis + 1]), [axis])
    return sum_over(select(rank == row, column, full((), 0, dtype)), [axis + 1])


def _argsort(xp: Any, x: Any, *, axis: int, dtype: DType) -> Any:
    x, length = _comparable(x), x.shape[axis]
    if not (xp is np and x.dtype.itemsize == 4 and _MIN_PACKED_SORT <= length < 2**32):
        return xp.argsort(x, axis, kind="stable")
    # NumPy's vectorized sort is several times as fast, and stable once no two keys are equal.
    keys = x = np.moveaxis(x, axis, -1)
    if x.dtype.kind == "f":
        bits = np.where(x != x, np.float32(np.nan), x + np.float32(0)).view(np.int32)
        keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
    packed = keys.astype(np.uint64 if x.dtype.kind == "u" else np.int64, order="C") << 32
    packed |= np.arange(length, dtype=packed.dtype)
    packed.sort()
    return np.moveaxis(packed.astype(np.uint32), -1, axis)


# Stable and ascending, with NaN last.
argsort: Primitive = Primitive(
    "argsort",
    infer=_argsort_type,
    impl=_argsort,
    batch=lambda batched, x, *, axis, dtype: argsort(x, axis=axis + 1, dtype=dtype),
    decompose=_argsort_by_counting,
    composite=True,
)


def _least_by_passes(x: Array, *, axis: int, count: int) -> Array:
    if not 0 < count <= _MAX_PASSES or x.dtype.itemsize > 4:
        return slice_axis(argsort(x, axis=axis, dtype=dtypes.int32), axis, 0, count)
    keys = converted(ordered_bits(widened(x)), dtypes.int64)  # as for `arg_reduce`
    packed = keys << 31 | positions(x.shape, axis, dtypes.int64)
    winners: list[Array] = []
    beaten = like(packed, dtypes.limits(dtypes.int64)[1])
    for _ in range(count):
        left = select(packed > winners[-1], packed, beaten) if winners else packed
        winners.append(reduced_keepdims(left, "min", [axis]))
    return converted(concatenated(winners, axis) & 2**31 - 1, dtypes.int32)


# The first `count` of `argsort`.
arg_least: Primitive = Primitive(
    "arg_least",
    infer=lambda x, *, axis, count: ArrayType(replaced(x.shape, axis, count), dtypes.int32),
    impl=lambda xp, x, *, axis, count: _argsort(xp, x, axis=axis, dtype=dtypes.int32)[
        (slice(None),) * axis + (slice(count),)
    ],
    batch=lambda batched, x, *, axis, count: arg_least(x, axis=axis + 1, count=count),
    decompose=_least_by_passes,
    composite=True,
)

"""Rules that simplify array expressions. None changes a value, save for the order within sums."""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX, HALF, INTEGER, DType
from functrace.core.rewriting import (
    RuleSet,
    already_recorded,
    fact_about,
    has_one_reader,
    is_same,
    literal_value,
    produced_by,
)
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives import pointwise as ops
from functrace.primitives.convolution import conv
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matching import counts_along, is_filled_with, range_along, unbroadcast
from functrace.primitives.matmul import matmul, matmul_shared_rhs, summed_matmul
from functrace.primitives.movement import (
    Axes,
    broadcast_to,
    concatenated,
    full,
    permuted,
    positions,
    replaced,
    reshaped,
    zeros,
)
from functrace.primitives.reductions import COMBINERS, identity, reduce, reduced
from functrace.transforms.sparse_sums import SparseSums

rules = RuleSet()


def _aligned_source(x: Array) -> Array | None:
    """The array that `x` repeats, with as many axes as `x`."""
    source = unbroadcast(x)
    if source is x:
        return None
    return reshaped(source, (1,) * (x.ndim - source.ndim) + source.shape)


@rules(movement.broadcast)
def merge_broadcasts(x: Array, *, shape: Shape) -> Array | None:
    if x.shape == shape or x.ndim and x.size == math.prod(shape) and unbroadcast(x) is x:
        return reshaped(x, shape)
    return None if (source := unbroadcast(x)) is x else movement.broadcast(source, shape=shape)


@rules(movement.reshape)
def merge_reshapes(x: Array, *, shape: Shape) -> Array | None:
    if x.shape == shape:
        return x
    if made := produced_by(x, movement.reshape):
        return reshaped(made.operands[0], shape)
    return broadcast_to(source, shape) if not (source := unbroadcast(x)).ndim else None


@rules(movement.reshape)
def reshape_before_broadcast(x: Array, *, shape: Shape) -> Array | None:
    """Possible when no new axis spans both repeated and real ones."""
    source = _aligned_source(x)
    if source is None:
        return None
    runs: list[list[Any]] = []  # [is repeated, length]
    for own, length in zip(source.shape, x.shape):
        if runs and runs[-1][0] == (own == 1) or length == 1 and runs:
            runs[-1][1] *= length
        elif length > 1:
            runs.append([own == 1, length])
    lengths = []
    for length in shape:
        if length > 1 and runs[0][1] % length:
            return None
        lengths.append(1 if length == 1 or runs[0][0] else length)
        if length > 1:
            runs[0][1] //= length
            runs = runs[runs[0][1] == 1 :]
    return broadcast_to(reshaped(source, lengths), shape)


@rules(movement.transpose)
def merge_transposes(x: Array, *, axes: Axes) -> Array | None:
    shape, moved = [x.shape[a] for a in axes], [a for a in axes if x.shape[a] > 1]
    if moved == sorted(moved):
        return reshaped(x, shape)
    if made := produced_by(x, movement.transpose):
        return permuted(made.operands[0], [made.params["axes"][axis] for axis in axes])
    source = _aligned_source(x)
    return None if source is None else broadcast_to(permuted(source, axes), shape)


@rules(movement.slice_)
def slice_before_broadcast(x: Array, *, starts: Axes, steps: Axes, shape: Shape) -> Array | None:
    if shape == x.shape:
        return x
    source = _aligned_source(x)
    if source is None:
        return None
    kept = [
        (a, s, n) if own > 1 else (0, 1, 1)
        for a, s, n, own in zip(starts, steps, shape, source.shape)
    ]
    starts, steps, lengths = zip(*kept)
    return broadcast_to(movement.slice_(source, starts=starts, steps=steps, shape=lengths), shape)


def _concatenated_parts(x: Array) -> tuple[int, list[Array], list[int]] | None:
    """The axis, the parts, and where each starts."""
    made = produced_by(x, movement.concat)
    if not made:
        return None
    axis, parts = made.params["axis"], made.operands
    return axis, parts, [0, *itertools.accumulate(part.shape[axis] for part in parts[:-1])]


@rules(movement.slice_)
def slice_within_concat(x: Array, *, starts: Axes, steps: Axes, shape: Shape) -> Array | None:
    if not (found := fact_about(x, _concatenated_parts)):
        return None
    axis, parts, offsets = found
    number = bisect.bisect(offsets, starts[axis]) - 1
    part, first = parts[number], starts[axis] - offsets[number]
    if first + (shape[axis] - 1) * steps[axis] >= part.shape[axis]:
        return None
    return movement.slice_(part, starts=replaced(starts, axis, first), steps=steps, shape=shape)


@rules(movement.slice_)
def slice_convolution_padding(x: Array, *, starts: Axes, steps: Axes, shape: Shape) -> Array | None:
    """An input gradient pads its operand widely, and is then cut to size. Less padding will do."""
    made = produced_by(x, conv)
    padded = made and has_one_reader(x) and produced_by(made.operands[0], movement.pad)
    if not made or not padded or {*steps, *made.params["strides"]} != {1}:
        return None
    cuts = [(start, whole - start - length) for start, whole, length in zip(starts, x.shape, shape)]
    padding = [
        (before - head, after - tail, between)
        for (before, after, between), (head, tail) in zip(padded.params["padding"], cuts)
    ]
    widths = list(itertools.chain(*padding))
    if cuts[-1] != (0, 0) or not all(type(width) is int and width >= 0 for width in widths):
        return None
    return conv(movement.padded(padded.operands[0], padding), made.operands[1], **made.params)


@rules(movement.concat)
def drop_empty_parts(*parts: Array, axis: int) -> Array | None:
    kept = [part for part in parts if part.size]
    return concatenated(kept, axis) if len(kept) < max(len(parts), 2) else None


@rules(movement.concat)
def rejoin_slices(*parts: Array, axis: int) -> Array | None:
    """Consecutive slices that make up the whole of one array."""
    first, start = produced_by(parts[0], movement.slice_), 0
    if not first:
        return None
    whole = first.operands[0]
    for part in parts:
        made = produced_by(part, movement.slice_)
        if not made or not is_same(made.operands[0], whole) or max(made.params["steps"]) > 1:
            return None
        if made.params["starts"] != replaced([0] * whole.ndim, axis, start):
            return None
        start += part.shape[axis]
    return whole if replaced(parts[0].shape, axis, start) == whole.shape else None


@rules(movement.pad)
def pad_zeros(x: Array, *, padding: Any) -> Array | None:
    is_zero = not x.size or is_filled_with(x, 0)
    return zeros(movement.pad.infer(x.type, padding=padding)) if is_zero else None


@rules(ops.convert)
def drop_conversion(x: Array, *, dtype: DType, weak: bool) -> Array | None:
    """Weak types no longer matter after promotion, and would only keep equal conversions apart."""
    return x if x.dtype == dtype else ops.convert(x, dtype=dtype, weak=False) if weak else None


@rules(ops.mul)
def multiply_by_one(x: Array, y: Array) -> Array | None:
    return x if is_filled_with(y, 1) else y if is_filled_with(x, 1) else None


@rules(ops.div)
def divide_by_one(x: Array, y: Array) -> Array | None:
    return x if is_filled_with(y, 1) else None


@rules(ops.add)
def add_zero(x: Array, y: Array) -> Array | None:
    zero = 0 if x.dtype in INTEGER else -0.0  # -0.0 + 0.0 is 0.0
    return x if is_filled_with(y, zero) else y if is_filled_with(x, zero) else None


@rules(ops.accumulate)
def accumulate_zero(x: Array, y: Array) -> Array | None:
    return x if is_filled_with(y, 0) else y if is_filled_with(x, 0) else None


rules(ops.add, ops.accumulate)(SparseSums(has_one_reader))


@rules(ops.mul)
def commute_product(x: Array, y: Array) -> Array | None:
    return already_recorded(ops.mul, y, x)


@rules(ops.neg)
def negate_twice(x: Array) -> Array | None:
    return made.operands[0] if (made := produced_by(x, ops.neg)) else None


@rules(ops.select)
def decided_select(condition: Array, x: Array, y: Array) -> Array | None:
    if x is y:
        return x
    return None if (flag := literal_value(condition)) is None else x if flag else y


@rules(reduce)
def reduce_nothing(x: Array, *, op: str, axes: Axes) -> Array | None:
    shape = [length for axis, length in enumerate(x.shape) if axis not in axes]
    if not x.size:
        return full(shape, identity(op, x.dtype), x.dtype)
    return reshaped(x, shape) if math.prod(shape) == x.size else None


@rules(reduce)
def reduce_before_transpose(x: Array, *, op: str, axes: Axes) -> Array | None:
    made = produced_by(x, movement.transpose)
    if not made:
        return None
    order = made.params["axes"]
    kept = [source for axis, source in enumerate(order) if axis not in axes]
    result = reduced(made.operands[0], op, [order[axis] for axis in axes])
    return permuted(result, [sorted(kept).index(source) for source in kept])


@rules(reduce)
def reduce_before_broadcast(x: Array, *, op: str, axes: Axes) -> Array | None:
    source = _aligned_source(x)
    if source is None or x.dtype in HALF | COMPLEX:
        return None
    repeats = math.prod(x.shape[axis] for axis in axes if source.shape[axis] == 1)
    if repeats > 1 and (op in ("mul", "xor") or repeats >= 2**31):
        return None
    result = reduce(source, op=op, axes=axes)
    result = result * repeats if op == "add" else result
    return broadcast_to(result, [n for axis, n in enumerate(x.shape) if axis not in axes])


@rules(reduce)
def sum_of_matmuls(x: Array, *, op: str, axes: Axes) -> Array | None:
    made = produced_by(x, matmul)
    if not made or op != "add" or axes[-1] >= x.ndim - 2 or not has_one_reader(x):
        return None
    a, b = made.operands
    return summed_matmul(a, b, axes, **made.params)


@rules(matmul)
def empty_contraction(a: Array, b: Array, *, precision: str) -> Array | None:
    return None if a.shape[-1] else full((*a.shape[:-1], b.shape[-1]), 0, a.dtype)


@rules(matmul)
def matmul_by_broadcast(a: Array, b: Array, *, precision: str) -> Array | None:
    """Drop a batch axis along which the right operand only repeats."""
    source = _aligned_source(b)
    shared = [i for i in range(b.ndim - 2) if source is not None and source.shape[i] < b.shape[i]]
    if source is None or not shared:
        return None
    axis = shared[-1]
    b = broadcast_to(reshaped(source, replaced(source.shape, axis)), replaced(b.shape, axis))
    return matmul_shared_rhs(a, b, axis, precision=precision)


@rules(gather)
def gather_from_nothing(x: Array, *indices: Array) -> Array | None:
    return None if x.size else zeros(gather.infer(x.type, *(index.type for index in indices)))


@rules(scatter)
def scatter_nothing(x: Array, updates: Array, *indices: Array, **params: Any) -> Array | None:
    return None if updates.size else x


_SHORT_ROW = 16


@rules(scatter)
def scatter_by_selecting(
    x: Array, updates: Array, *indices: Array, combine: str, unique: bool
) -> Array | None:
    """One update to each row is a select, which fuses. It rewrites whole rows, so they must be
    short or have no contents yet."""
    shape, rows = indices[0].shape, 0
    while rows < min(len(indices) - 1, len(shape)):
        if shape[rows] != x.shape[rows] or not counts_along(indices[rows], rows):
            break
        rows += 1
    addressed = x.shape[rows : len(indices)]
    blank = rows > 0 and literal_value(unbroadcast(x)) is not None
    if math.prod(shape[rows:]) != 1 or math.prod(addressed) > _SHORT_ROW and not blank:
        return None
    if not blank and math.prod(x.shape[rows:]) > 4 * _SHORT_ROW:
        return None
    hit, padding = full((), True, dtypes.bool_), (1,) * (x.ndim - rows)
    for axis, index in enumerate(indices[rows:], rows):
        wide = index if index.dtype.itemsize >= 4 else ops.converted(index, dtypes.int32)
        hit = hit & (positions(x.shape, axis, wide.dtype) == reshaped(wide, shape[:rows] + padding))
    spread = reshaped(updates, shape[:rows] + (1,) * len(addressed) + x.shape[len(indices) :])
    return ops.select(hit, spread if combine == "set" else COMBINERS[combine](x, spread), x)


@rules(scatter)
def update_most_by_selecting(
    x: Array, updates: Array, *indices: Array, combine: str, unique: bool
) -> Array | None:
    """A box that fills most of an array is best written in one pass with the rest, which fuses."""
    if indices[0].ndim != len(indices) or 2 * updates.size < x.size:
        return None
    inside, padding = full((), True, dtypes.bool_), [(0, 0, 0)] * x.ndim
    for axis, index in enumerate(indices):
        start, length = range_along(index, axis), index.shape[axis]
        if start is None or not 0 <= start <= x.shape[axis] - length:
            return None
        padding[axis] = (start, x.shape[axis] - length - start, 0)
        place = positions((x.shape[axis], *[1] * (x.ndim - axis - 1)), 0, dtypes.int64)
        inside = inside & (place >= start) & (place < start + length)
    spread = movement.padded(updates, padding)
    return ops.select(inside, spread if combine == "set" else COMBINERS[combine](x, spread), x)


_LONG_ROW = 1024  # elements; a select over fewer costs little, and fuses


@rules(ops.select)
def update_selected_rows(condition: Array, new: Array, old: Array) -> Array | None:
    """Choosing row by row between an array and an update of it is an update of the chosen rows,
    which can be made in place. The others' indices are moved out of range."""
    made = produced_by(new, scatter)
    if not made or not condition.ndim or not has_one_reader(new):
        return None
    x, updates, *indices = made.operands
    shape = (1,) * (x.ndim - condition.ndim) + condition.shape
    if not is_same(x, old) or condition.ndim > x.ndim or math.prod(shape[len(indices) :]) != 1:
        return None
    if any(length not in (1, own) for length, own in zip(shape, x.shape)):
        return None
    if x.size < max(_LONG_ROW * condition.size, 8 * updates.size):
        return None
    axes = [axis for axis, length in enumerate(shape) if length != 1]
    chosen = reshaped(condition, [shape[axis] for axis in axes])
    chosen = gather(chosen, *(indices[axis] for axis in axes)) if axes else chosen
    *others, last = indices
    last = last if last.dtype.kind == "i" else ops.converted(last, dtypes.int64)
    return scatter(x, updates, *others, ops.select(chosen, last, ops.like(last, -1)), **made.params)


def folded(primitive: Any, operands: Sequence[Array], params: Any) -> np.ndarray | None:
    """The value of a pointwise operation on literals."""
    values = [literal_value(x) for x in operands]
    if any(value is None for value in values):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(primitive.impl(np, *map(np.asarray, values), **params))

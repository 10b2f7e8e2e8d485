"""Split long reductions and scans in two stages, for parallelism and for accuracy."""

import math

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.tracing import trace_closed
from functrace.core.types import ceil_div
from functrace.kernels.backend import Target
from functrace.kernels.ir.primitives import partial_reduce
from functrace.primitives.control import scan
from functrace.primitives.movement import (
    Axes,
    flip,
    full,
    move_axis,
    pad_axis,
    positions,
    replaced,
    reshaped,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import COMBINERS, cumulative, identity, reduced

_MAX_RUN = 4096  # terms that one accumulator may add serially
_MIN_ACCUMULATORS = 16  # that every target has along the last axis


def _padded_with_identity(x: Array, op: str, axis: int, before: int, after: int) -> Array:
    if not before and not after:
        return x
    length, x = x.shape[axis], pad_axis(x, axis, before, after)
    if identity(op, x.dtype) == 0:
        return x
    place = positions(x.shape[axis:][:1] + (1,) * (x.ndim - axis - 1), 0)
    return select((place >= before) & (place < before + length), x, like(x, identity(op, x.dtype)))


def _in_blocks(x: Array, op: str, axis: int, size: int) -> Array:
    """Tile an axis as (blocks, about `size`). A nearby divisor of its length saves the padding."""
    length = x.shape[axis]
    exact = [n for n in range(size, size // 2, -1) if length % n == 0]
    size = max(exact, key=lambda n: math.gcd(n, 64), default=size)
    count = ceil_div(length, size)
    x = _padded_with_identity(x, op, axis, 0, count * size - length)
    return reshaped(x, replaced(x.shape, axis, count, size))


def split_reduction(target: Target, x: Array, *, op: str, axes: Axes) -> Array | None:
    shape = [length for axis, length in enumerate(x.shape) if axis not in axes]
    results = math.prod(shape)
    count, first = x.size // results, min((a for a in axes if x.shape[a] > 1), default=0)
    end = next((a for a in range(first, x.ndim) if a not in axes and x.shape[a] > 1), x.ndim)
    before, after = math.prod(x.shape[:first]), math.prod(x.shape[end:])
    few = results < target.enough_rows and count > target.max_row_length
    if before * after != results:  # kept axes lie between the reduced ones
        if not few and count <= _MAX_RUN:
            return None
        return reduced(
            reduced(x, op, [a for a in axes if a >= end]), op, [a for a in axes if a < end]
        )
    if before == 1 and (chunks := target.chunk_count(count, after)):
        partial = partial_reduce(x, op=op, leading=end, chunks=chunks)
        return reshaped(reduced(partial, op, [0]), shape)
    if not few and count <= _MAX_RUN * (_MIN_ACCUMULATORS if after == 1 else 1):
        return None
    size = min(_MAX_RUN if after == 1 else 256, target.max_row_length, count // 2)
    blocks = _in_blocks(reshaped(x, (before, count, *x.shape[end:])), op, 1, max(size, 2))
    return reshaped(reduced(reduced(blocks, op, [2]), op, [1]), shape)


_MAX_SCAN = 256


def cumulative_by_scan(x: Array, *, op: str, axis: int, reverse: bool) -> Array:
    """A long axis runs as many short scans, each then offset by the totals of those before it."""
    if x.dtype in dtypes.HALF:
        wide = cumulative(converted(x, dtypes.float32), op=op, axis=axis, reverse=reverse)
        return converted(wide, x.dtype)
    if x.shape[axis] <= _MAX_SCAN:
        steps, combine = move_axis(x, axis, 0), COMBINERS[op]
        item = steps.type.with_shape((x.size // x.shape[axis],))
        body = trace_closed(lambda total, value: [combine(total, value)] * 2, [item, item])
        # Only -0.0 leaves every float as it is when added.
        start = -0.0 if op == "add" and x.dtype in dtypes.FLOATING else identity(op, x.dtype)
        operands = full(item.shape, start, x.dtype), reshaped(steps, (len(steps), item.size))
        _, totals = scan(
            *operands, body=body, fixed=0, carries=1, length=len(steps), reverse=reverse
        )
        return move_axis(reshaped(totals, steps.shape), 0, axis)
    if reverse:
        return flip(
            cumulative(flip(x, axes=(axis,)), op=op, axis=axis, reverse=False), axes=(axis,)
        )
    within = cumulative(
        _in_blocks(x, op, axis, _MAX_SCAN // 4), op=op, axis=axis + 1, reverse=False
    )
    count, size = within.shape[axis : axis + 2]
    totals = reshaped(slice_axis(within, axis + 1, size - 1, size), replaced(x.shape, axis, count))
    earlier = cumulative(slice_axis(totals, axis, 0, count - 1), op=op, axis=axis, reverse=False)
    offsets = with_unit_axes(_padded_with_identity(earlier, op, axis, 1, 0), [axis + 1])
    whole = reshaped(COMBINERS[op](offsets, within), replaced(x.shape, axis, count * size))
    return slice_axis(whole, axis, 0, x.shape[axis])

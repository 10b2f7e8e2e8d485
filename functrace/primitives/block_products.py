"""A sum of chosen matmuls of blocks: the core of masked, gathered and segmented matmuls.

    result[out[t]] += a[lhs[t]] @ b[rhs[t]]    for each task t

A task with any index out of range is skipped, and costs nothing. Both transposes are the same
operation with the three index vectors in other roles, so the backward pass skips as much.
"""

from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Linear, Primitive
from functrace.core.tracing import trace_closed
from functrace.core.types import ArrayType, ceil_div
from functrace.primitives.composites import bilinear
from functrace.primitives.control import while_
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    batch_size,
    broadcast_to,
    full,
    positions,
    require_shapes,
    reshaped,
    swap_last,
)
from functrace.primitives.pointwise import converted, like, require_known, select
from functrace.primitives.reductions import cumulative, sum_over

# The tasks run in steps, each one batched matmul. Their sizes, in elements read and written:
_MIN_STEP, _MAX_STEP = 2**16, 2**22
_MIN_STEPS = 16  # the last step may be mostly idle, so no step is a large part of the whole


def _products_type(
    a: ArrayType, b: ArrayType, *indices: ArrayType, count: int, precision: str
) -> ArrayType:
    vector = ArrayType((indices[0].size,), dtypes.int32)
    if not (a.ndim == b.ndim == len(indices) == 3 and all(map(vector.matches, indices))):
        require_shapes(False, f"The tasks {list(indices)} do not suit the stacks {a} and {b}.")
    one = matmul.infer(a.with_shape(a.shape[1:]), b.with_shape(b.shape[1:]), precision=precision)
    return one.with_shape((count, *one.shape))


def _in_range(index: Array, length: int) -> Array:
    return (index >= 0) & (index < length)


def _products_in_steps(
    a: Array, b: Array, lhs: Array, rhs: Array, out: Array, *, count: int, precision: str
) -> Array:
    dtype = dtypes.widened(a.dtype)
    (_, height, depth), width = a.shape, b.shape[2]
    blank = full((count, height, width), 0, dtype)
    if not (out.size and blank.size and depth):
        return blank

    def accumulate(total: Array, a: Array, b: Array, lhs: Array, rhs: Array, out: Array) -> Array:
        blocks = converted(gather(a, lhs), dtype), converted(gather(b, rhs), dtype)
        return scatter(
            total, matmul(*blocks, precision=precision), out, combine="add", unique=False
        )

    active = _in_range(lhs, len(a)) & _in_range(rhs, len(b)) & _in_range(out, count)
    each = height * depth + depth * width + height * width
    elements = min(max(each * out.size // _MIN_STEPS, _MIN_STEP), _MAX_STEP)
    per_step = max(elements // each, 1)
    if per_step >= out.size:
        return accumulate(blank, a, b, lhs, rhs, select(active, out, like(out, -1)))

    # The active tasks move to the front of a queue, and the loop stops where they end.
    flags, steps = converted(active, dtypes.int32), ceil_div(out.size, per_step)
    places = select(active, cumulative(flags, op="add", axis=0, reverse=False) - 1, like(flags, -1))
    idle = full((steps * per_step,), -1, dtypes.int32)
    queues = [
        reshaped(scatter(idle, index, places, combine="set", unique=True), (steps, per_step))
        for index in (lhs, rhs, out)
    ]

    def test(needed: Array, *rest: Array) -> list[Array]:
        return [rest[-2] * per_step < needed]

    def body(needed: Array, a: Array, b: Array, *rest: Array) -> list[Array]:
        *queues, step, total = rest
        return [step + 1, accumulate(total, a, b, *(gather(queue, step) for queue in queues))]

    operands = [sum_over(flags, [0]), a, b, *queues, like(flags, 0), blank]
    types = [x.type for x in operands]
    loop = {"test": trace_closed(test, types), "body": trace_closed(body, types)}
    return while_(*operands, **loop, fixed=len(operands) - 2)[1]


def _products_transpose(
    t: Array, a: Any, b: Any, lhs: Array, rhs: Array, out: Array, *, count: int, precision: str
) -> list[Array | None]:
    results: list[Array | None] = [None] * 5
    if isinstance(a, Linear):
        require_known("block_products", b)
        operands, count = (t, swap_last(b), out, rhs, lhs), a.type.shape[0]
    else:
        operands, count = (swap_last(a), t, lhs, out, rhs), b.type.shape[0]
    results[not isinstance(a, Linear)] = block_products(*operands, count=count, precision=precision)
    return results


def merge_batch(x: Array) -> Array:
    """The stacks of all batch elements, as one stack."""
    return reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def batch_indices(index: Array, size: int, length: int, *, merged: bool) -> Array:
    """The indices of all batch elements as one vector, into a stack that is shared or `merged`."""
    index = broadcast_to(index, (size, index.shape[-1]))
    if merged:
        moved = index + positions(index.shape, 0) * length
        index = select(_in_range(index, length), moved, like(index, -1))
    return merge_batch(index)


def _products_batch(batched: Sequence[bool], *operands: Array, count: int, precision: str) -> Array:
    size, stacks, indices = batch_size(batched, operands), [], []
    for x, index, merged in zip(operands[:2], operands[2:4], batched):
        stacks.append(merge_batch(x) if merged else x)
        indices.append(batch_indices(index, size, x.shape[-3], merged=merged))
    indices.append(batch_indices(operands[4], size, count, merged=True))
    result = block_products(*stacks, *indices, count=size * count, precision=precision)
    return reshaped(result, (size, count, *result.shape[1:]))


# block_products(a, b, lhs, rhs, out) is a stack of `count` matrices. Indices are int32 vectors.
block_products: Primitive = bilinear(
    "block_products",
    _products_type,
    _products_in_steps,
    transpose=_products_transpose,
    batch=_products_batch,
)

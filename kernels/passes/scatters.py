"""Lowering a scatter: resolving its write conflicts, and choosing its accumulator type."""

import functools
import math
from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import HALF
from functrace.core.rewriting import literal_value, produced_by, producer_of
from functrace.core.tracing import trace_closed
from functrace.core.types import ceil_div
from functrace.kernels.backend import Target
from functrace.kernels.ir.primitives import copy, own_copy, uncrowded_copy
from functrace.primitives import pointwise as ops
from functrace.primitives.control import cond
from functrace.primitives.indexed import (
    MAX_FLOAT32_TERMS,
    gather,
    last_writers,
    scatter,
    scatter_accumulator,
)
from functrace.primitives.matching import range_along, unbroadcast
from functrace.primitives.movement import full, iota, pad_axis, positions, reshaped, slice_axis
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import (
    COMBINERS,
    cumulative,
    identity,
    reduce,
    reduced,
    sum_over,
)

_SPARSE = 8  # a destination this many times as large as its updates is not worth copying
_MAX_TABLES = 8
LONG_SLICE = 32  # elements, from which threads can share an ordered scatter by its rows
_MIN_COUNTED_SLICE = 16  # elements
_CROWD = MAX_FLOAT32_TERMS // 2


def _max_conflicts(indices: Sequence[Array]) -> int:
    """How many updates can hit one element. Two batch elements of a `vmap` never conflict."""
    axes = range(indices[0].ndim)
    shared = [axis for axis in axes if all(range_along(index, axis) is None for index in indices)]
    return math.prod(indices[0].shape[axis] for axis in shared)


def _combined_beforehand(x: Array, updates: Array, indices: Sequence[Array], combine: str) -> Array:
    """Combine the updates in float64 first, in time that does not depend on the size of `x`.

    Conflicting updates need a common number. Each writes its own over its place in the float32
    `x`, and all read back the one that stayed.
    """
    shape, count, old = indices[0].shape, indices[0].size, gather(x, *indices)
    corner = [*indices, *[full(shape, 0, dtypes.int32)] * (x.ndim - len(indices))]
    numbers = reshaped(iota(size=count, dtype=dtypes.int32), shape) + 1  # out of range reads 0
    x = scatter(x, ops.bitcast(numbers, dtype=x.dtype), *corner, combine="set", unique=True)
    numbers = ops.bitcast(gather(x, *corner), dtype=dtypes.int32) - 1
    wide = dtypes.float64
    blank = full((count, *x.shape[len(indices) :]), identity(combine, wide), wide)
    totals = scatter(blank, converted(updates, wide), numbers, combine=combine, unique=False)
    new = COMBINERS[combine](converted(old, wide), gather(totals, numbers))
    return scatter(x, converted(new, x.dtype), *indices, combine="set", unique=True)


def _spreading_pays(target: Target, x: Array, updates: Array, indices: Sequence[Array]) -> bool:
    """Whether float32 atomics save more than counting the updates costs: a dozen launches, and an
    atomic for each slice. If most slices are crowded, privatization does better."""
    count, rows = indices[0].size, math.prod(x.shape[: len(indices)])
    is_large = updates.size >= 8 * max(target.launch_cost, count)
    return not target.ordered_scatter and is_large and count // _CROWD < rows < 2**31 - count


def _added_with_crowds_spread(x: Array, updates: Array, indices: Sequence[Array]) -> Array:
    """Add in float32, with the updates of each crowded slice dealt out among spare slices.

    A slice gets a spare for every `_CROWD` updates, so no total has too many terms.
    """
    leading, window, int32 = x.shape[: len(indices)], x.shape[len(indices) :], dtypes.int32
    shape, rows = indices[0].shape, math.prod(leading)
    running = {"axis": 0, "reverse": False}
    add = {"combine": "add", "unique": False}
    counts = scatter(full(leading, 0, int32), full(shape, 1, int32), *indices, **add)
    shares = ops.div(reshaped(counts, (rows,)), full((), _CROWD, int32))
    numbers, starts = iota(size=rows, dtype=int32), cumulative(shares, op="add", **running) - shares
    look_up = lambda table: gather(reshaped(table, leading), *indices)  # out of range reads 0
    first = look_up(select(shares > 0, starts + rows, numbers) + 1) - 1
    # By a multiplicative hash, as a crowd's updates may come at regular intervals.
    order = reshaped(iota(size=math.prod(shape), dtype=dtypes.uint32), shape)
    hashed = converted(order * like(order, 2654435769) >> 8, int32)
    places = first + ops.rem(hashed, ops.maximum(look_up(shares), like(first, 1)))
    spares = math.prod(shape) // _CROWD
    blank = uncrowded_copy(full((rows + spares, *window), -0.0, x.dtype))
    totals = scatter(blank, updates, places, **add)
    marked = select(shares > 0, starts, like(starts, -1))
    marks = scatter(full((spares,), 0, int32), numbers, marked, combine="max", unique=False)
    owners = cumulative(marks, op="max", **running)
    totals = scatter(totals, copy(slice_axis(totals, 0, rows, rows + spares)), owners, **add)
    return x + reshaped(slice_axis(totals, 0, 0, rows), x.shape)


def _counting_pays(target: Target, x: Array, updates: Array, indices: Sequence[Array]) -> bool:
    """Whether a float64 table costs an ordered scatter more than counting its updates does. Those
    must then be materialized, which is free only if they would be anyway."""
    made = producer_of(updates)
    is_stored = made is None or not (made.pointwise or made.index_map or made in (gather, reduce))
    has_slices = updates.size >= _MIN_COUNTED_SLICE * indices[0].size and indices[0].size < 2**31
    return target.ordered_scatter and has_slices and (is_stored or 2 * x.size >= updates.size)


def _added_by_count(x: Array, updates: Array, indices: Sequence[Array]) -> Array:
    """Add in float32, unless some slice turns out to get too many updates for that."""
    add, int32 = {"combine": "add", "unique": False}, dtypes.int32
    ones = full(indices[0].shape, 1, int32)
    counts = scatter(full(x.shape[: len(indices)], 0, int32), ones, *indices, **add)
    is_crowded = reduced(counts, "max", range(counts.ndim)) > MAX_FLOAT32_TERMS
    blank = literal_value(unbroadcast(x))  # if so, each branch fills its own
    operands = [updates, *indices] + [x] * (blank is None)

    def branch(dtype: dtypes.DType, updates: Array, *rest: Array) -> list[Array]:
        base = converted(rest[-1], dtype) if blank is None else full(x.shape, blank, dtype)
        totals = scatter(
            uncrowded_copy(base), converted(updates, dtype), *rest[: len(indices)], **add
        )
        return [converted(totals, x.dtype)]

    types = [y.type for y in operands]
    branches = (
        trace_closed(functools.partial(branch, t), types) for t in (x.dtype, dtypes.float64)
    )
    return cond(converted(is_crowded, int32), *operands, branches=tuple(branches))[0]


def _table_count(target: Target, x: Array, updates: Array, indices: Sequence[Array]) -> int:
    """Where the order of a scatter keeps it on one thread: for how many runs of the updates a
    table of their own is worth filling and adding up."""
    is_batched = any(range_along(index, 0) is not None for index in indices)
    if not target.ordered_scatter or is_batched or updates.size < 64 * target.launch_cost:
        return 1
    affordable = min(updates.size // (_SPARSE * x.size), len(updates) // _SPARSE, _MAX_TABLES)
    if affordable < _MAX_TABLES and updates.size >= LONG_SLICE * indices[0].size:
        return 1
    return 1 << max(affordable, 1).bit_length() - 1


def _added_in_tables(x: Array, updates: Array, indices: Sequence[Array], count: int) -> Array:
    """Privatization. The padding adds zeros to the first slice."""
    length = ceil_div(len(updates), count)
    whole = lambda y: pad_axis(y, 0, 0, count * length - len(y))
    updates, *indices = (
        reshaped(whole(y), (count, length, *y.shape[1:])) for y in (updates, *indices)
    )
    blank = full((count, *x.shape), 0, x.dtype)
    tables = scatter(
        blank, updates, positions(indices[0].shape, 0), *indices, combine="add", unique=False
    )
    return x + sum_over(tables, [0])


def lower_scatter(
    target: Target, x: Array, updates: Array, *indices: Array, combine: str, unique: bool
) -> Array | None:
    if produced_by(x, uncrowded_copy):
        return None
    conflict_free = unique or indices[0].size == 1
    is_blank = x.size > 1 and literal_value(unbroadcast(x)) is not None
    if combine == "set":
        if conflict_free or target.ordered_scatter:
            return None
        return scatter(x, updates, *last_writers(x.shape, indices), combine=combine, unique=True)
    wide = scatter_accumulator(x.dtype, combine, 1 if conflict_free else _max_conflicts(indices))
    is_sum = combine == "add" and not conflict_free and x.size
    spreads = (x.dtype, combine) == (dtypes.float32, "add") and _spreading_pays(
        target, x, updates, indices
    )
    if (
        is_sum
        and not spreads
        and x.dtype not in HALF
        and (count := _table_count(target, x, updates, indices)) > 1
    ):
        wide_x, wide_updates = converted(x, wide), converted(updates, wide)
        return converted(_added_in_tables(wide_x, wide_updates, indices, count), x.dtype)
    if wide == x.dtype and not is_blank:
        return None
    if wide == x.dtype:
        return scatter(own_copy(x), updates, *indices, combine=combine, unique=unique)
    if conflict_free:  # a store cannot do arithmetic in half precision
        combined = COMBINERS[combine](gather(x, *indices), updates)
        return scatter(x, combined, *indices, combine="set", unique=True)
    if x.dtype not in HALF and x.size > _SPARSE * updates.size and indices[0].size < 2**31:
        return _combined_beforehand(x, updates, indices, combine)
    if (x.dtype, combine) == (dtypes.float32, "add") and _counting_pays(
        target, x, updates, indices
    ):
        return _added_by_count(x, updates, indices)
    if spreads:
        return _added_with_crowds_spread(x, updates, indices)
    base = own_copy(converted(x, wide))
    totals = scatter(base, converted(updates, wide), *indices, combine=combine, unique=False)
    return converted(totals, x.dtype)

"""Lowering a scatter: resolving its write conflicts, and choosing its accumulator type."""

import math
from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import HALF
from functrace.core.rewriting import literal_value
from functrace.kernels.backend import Target
from functrace.kernels.ir.primitives import own_copy
from functrace.primitives import pointwise as ops
from functrace.primitives.indexed import gather, last_writers, scatter, scatter_accumulator
from functrace.primitives.matching import range_along, unbroadcast
from functrace.primitives.movement import full, iota, reshaped
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import COMBINERS, identity

_SPARSE = 8  # a destination this many times as large as its updates is not worth copying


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


def lower_scatter(
    target: Target, x: Array, updates: Array, *indices: Array, combine: str, unique: bool
) -> Array | None:
    conflict_free = unique or indices[0].size == 1
    is_blank = x.size > 1 and literal_value(unbroadcast(x)) is not None
    if combine == "set":
        if conflict_free or target.ordered_scatter:
            return None
        return scatter(x, updates, *last_writers(x.shape, indices), combine=combine, unique=True)
    wide = scatter_accumulator(x.dtype, combine, 1 if conflict_free else _max_conflicts(indices))
    if wide == x.dtype and not is_blank:
        return None
    if wide == x.dtype:
        return scatter(own_copy(x), updates, *indices, combine=combine, unique=unique)
    if conflict_free:  # a store cannot do arithmetic in half precision
        combined = COMBINERS[combine](gather(x, *indices), updates)
        return scatter(x, combined, *indices, combine="set", unique=True)
    if x.dtype not in HALF and x.size > _SPARSE * updates.size and indices[0].size < 2**31:
        return _combined_beforehand(x, updates, indices, combine)
    base = own_copy(converted(x, wide))
    totals = scatter(base, converted(updates, wide), *indices, combine=combine, unique=False)
    return converted(totals, x.dtype)

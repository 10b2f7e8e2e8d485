"""The eager scatter on CuPy, by atomic operations."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.primitives.indexed import in_bounds, scatter_accumulator
from functrace.primitives.reductions import UFUNCS


def _combine_atomically(xp: Any, rows: Any, places: Any, values: Any, combine: str) -> Any:
    """`ufunc.at`, within what CuPy has: int32, uint32, uint64 and the two wide floats."""
    dtype, at = rows.dtype, getattr(xp, UFUNCS[combine]).at
    if dtype in dtypes.COMPLEX:
        parts = rows.view(dtypes.to_real(dtype))
        at(parts, places, xp.ascontiguousarray(values).view(parts.dtype))
    elif dtype in dtypes.FLOATING and combine != "add":
        # CuPy's atomic extremes lose NaNs and round to float32, so compare the floats as integers.
        unsigned = dtypes.unsigned_like(dtype).type
        top, nan = unsigned(1 << 8 * dtype.itemsize - 1), ~unsigned(0) * unsigned(combine == "max")

        def rank(x: Any) -> Any:
            bits = x.view(unsigned)
            return xp.where(x != x, nan, xp.where(bits < top, bits | top, ~bits))

        at(ranks := rank(rows), places, rank(values))
        return xp.where(ranks < top, ~ranks, ranks ^ top).view(dtype)
    elif dtype == dtypes.int64:  # flipping the top bit keeps the order among unsigned integers
        top = np.uint64(0 if combine == "add" else 1 << 63)
        rows = rows.view(np.uint64) ^ top
        at(rows, places, values.astype(np.uint64) ^ top)
        return (rows ^ top).view(dtype)
    else:
        rows = rows.astype(np.int32) if dtype.itemsize < 4 else rows
        at(rows, places, values.astype(rows.dtype, copy=False))
    return rows.astype(dtype, copy=False)


def scatter_in_parallel(
    xp: Any, x: Any, updates: Any, indices: Sequence[Any], combine: str, unique: bool
) -> Any:
    """A scatter that never waits for the device, nor relies on the order of its writes."""
    if not x.size or not updates.size:
        return x
    dtype, count, places = x.dtype, math.prod(x.shape[: len(indices)]), 0
    if dtype in dtypes.HALF and combine == "set":
        x, updates = x.view(np.uint16), updates.view(np.uint16)
    else:  # however few the updates, as atomic float32 sums flush subnormal numbers
        wide = scatter_accumulator(dtype, combine, 1 if unique else sys.maxsize)
        x, updates = x.astype(wide, copy=False), updates.astype(wide, copy=False)
    for index, length in zip(indices, x.shape):
        places = places * length + index.astype(np.int64)
    # Writes out of range land in a spare row.
    places = xp.where(in_bounds(indices, x.shape), places, np.int64(count)).reshape(-1)
    rows = xp.zeros((count + 1, x.size // count), x.dtype)
    rows[:count], values = x.reshape(count, -1), updates.reshape(places.size, -1)
    if combine == "set":
        if not unique:
            order, last = xp.arange(places.size, dtype=np.uint64), xp.zeros(count + 1, np.uint64)
            xp.maximum.at(last, places, order)
            places = xp.where(last[places] == order, places, np.int64(count))
        rows[places] = values
        rows = rows.view(dtype)
    elif unique:
        rows[places] = getattr(xp, UFUNCS[combine])(rows[places], values)
    else:
        rows = _combine_atomically(xp, rows, places, values, combine)
    return rows[:count].reshape(x.shape)

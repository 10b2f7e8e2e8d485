"""The custom lowerings of `argsort` and `arg_least`: radix sorts and selections along rows, which,
unlike CuPy's, can be in a graph. See `sources/sorting.cu`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.indexed import gather
from functrace.primitives.movement import move_axis, positions
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import MAX_COUNTED_SORT, argsort, ordered_bits

_WARP, _MAX_WARPS, _MAX_ITEMS, _DIGITS = 32, 32, 16, 256
_MAX_ROW = 1 << 30
# Up to this many winners, or in rows this short, a fused pass for each is quicker than selection.
_MAX_PASSES, _MIN_SELECTED_ROW = 8, 256


class _Tile(NamedTuple):
    warps: int
    items: int  # the keys of one thread

    @property
    def size(self) -> int:
        return _WARP * self.warps * self.items

    @property
    def shared_bytes(self) -> int:
        return 4 * _DIGITS * (self.warps + 2) + 6 * self.size


_PART = _Tile(8, _MAX_ITEMS)  # of a row that is too long for one block
_LARGEST = _Tile(_MAX_WARPS, _MAX_ITEMS)


def _whole_row(rows: int, length: int) -> _Tile:
    """Few rows need many threads each. Otherwise, the fewer warps, the fewer counts to add up."""
    items = 4 if rows < 2 * driver.limits().processors else _MAX_ITEMS
    warps = min(ceil_div(length, _WARP * items), _MAX_WARPS)
    return _Tile(warps, ceil_div(length, _WARP * warps))


@dataclass(frozen=True)
class _RadixKernel(CudaKernel):
    rows: int
    length: int
    bits: int
    tile: _Tile

    @property
    def tiles(self) -> int:
        """Those of one row."""
        return ceil_div(self.length, self.tile.size)

    def launch(self, name: str, *arguments: int | np.generic, count: int = 0) -> SourceLaunch:
        macros = {"LENGTH": self.length, "BITS": self.bits, name.upper(): True, "COUNT": count}
        macros |= {"WARPS": self.tile.warps, "ITEMS": self.tile.items}
        source = defining(macros) + source_file("sorting.cu")
        geometry = (self.rows * self.tiles,), (_WARP * self.tile.warps,)
        shared = self.tile.shared_bytes * (name in ("sort_rows", "move_by_digit"))
        return SourceLaunch(source, name, *geometry, arguments, shared, indirect=True)


@dataclass(frozen=True)
class _Sort(_RadixKernel):
    """From keys to their order. With several tiles, it also needs the tallies, a second array for
    places, and two for keys."""

    summary = "argsort"

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        if self.tiles == 1:
            return [self.launch("sort_rows", 0, 1)]
        launches, keys, places, tallies = [], 0, 0, 2
        summing = self.launch("sum_tallies", tallies)
        summing = summing._replace(grid=(self.rows * _DIGITS // 4,), block=(4 * _WARP,))
        for shift in map(np.int64, range(0, self.bits, 8)):
            # The arrays take turns, so that the last pass writes the first result.
            moved = (4, 1) if (self.bits - shift) % 16 else (5, 3)
            launches += [self.launch("count_digits", keys, tallies, shift), summing]
            launches.append(self.launch("move_by_digit", keys, places, *moved, tallies, shift))
            keys, places = moved
        return launches


@dataclass(frozen=True)
class _Selection(_RadixKernel):
    count: int
    summary = "top_k"

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        return [self.launch("select_least", 0, 1, 2, count=self.count)]


def _taken(x: Array, places: Array) -> Array:
    return gather(x, *(positions(places.shape, axis) for axis in range(x.ndim - 1)), places)


def _order_by_low_bits(keys: Array) -> Array:
    rows, length = keys.size // keys.shape[-1], keys.shape[-1]
    tile, order = _whole_row(rows, length), ArrayType(keys.shape, dtypes.int32)
    is_few = keys.size < driver.limits().processors * _PART.size
    if length > _LARGEST.size // (1 + is_few) or tile.shared_bytes > driver.limits().shared_bytes:
        tile = _PART._replace(items=4) if is_few else _PART
    kernel = _Sort(rows, length, min(8 * keys.dtype.itemsize, 32), tile)
    tallies = order.with_shape((rows, _DIGITS, kernel.tiles + 1))
    types = (order,) if kernel.tiles == 1 else (order, tallies, order, order, order)
    return library_call(converted(keys, dtypes.uint32), kernel=kernel, types=types)[0]


def lower_argsort(x: Array, *, axis: int, dtype: DType) -> Array | None:
    if not x.size or not MAX_COUNTED_SORT < x.shape[axis] <= _MAX_ROW:
        return None
    keys = ordered_bits(move_axis(x, axis, -1))
    order = _order_by_low_bits(keys)
    if x.dtype.itemsize > 4:  # a stable sort by the high halves keeps the order of the low ones
        order = _taken(order, _order_by_low_bits(_taken(keys, order) >> 32))
    return move_axis(converted(order, dtype), -1, axis)


def _least(keys: Array, count: int) -> Array:
    """Each tile gives its own least keys, until those of a row fit in one."""
    rows, length = keys.size // keys.shape[-1], keys.shape[-1]
    if length == count:
        return argsort(keys, axis=keys.ndim - 1, dtype=dtypes.int32)
    if (tile := _whole_row(rows, length)).items > _MAX_ITEMS:
        tile = _PART if 8 * count <= _PART.size else _LARGEST
    kernel = _Selection(rows, length, 8 * keys.dtype.itemsize, tile, count)
    shape = (*keys.shape[:-1], kernel.tiles * count)
    types = ArrayType(shape, dtypes.uint32), ArrayType(shape, dtypes.int32)
    least, places = library_call(converted(keys, dtypes.uint32), kernel=kernel, types=types)
    return _taken(places, _least(converted(least, keys.dtype), count))


def lower_arg_least(x: Array, *, axis: int, count: int) -> Array | None:
    length = x.shape[axis]
    suits = _MAX_PASSES < count <= min(length, _LARGEST.size) // 4 and x.dtype.itemsize <= 4
    if not x.size or not suits or not _MIN_SELECTED_ROW <= length <= _MAX_ROW:
        return None
    return move_axis(_least(ordered_bits(move_axis(x, axis, -1)), count), -1, axis)

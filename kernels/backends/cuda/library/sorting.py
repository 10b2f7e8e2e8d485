"""The custom lowering of `argsort`: a segmented sort that, unlike CuPy's, can be in a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda.driver import WARP
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.indexed import gather
from functrace.primitives.movement import move_axis, positions
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import MAX_COUNTED_SORT, ordered_bits

_MAX_RUN = 4096  # 32 KiB of shared memory
_MAX_ROW = 1 << 30


@dataclass(frozen=True)
class _RowSort(CudaKernel):
    """From keys to sorted items (see sorting.cu). A second result is scratch for merges."""

    size: int
    length: int

    @property
    def merges(self) -> int:
        return (ceil_div(self.length, _MAX_RUN) - 1).bit_length()

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        run = min(1 << (self.length - 1).bit_length(), _MAX_RUN)
        threads = max(run // 4, WARP)
        macros = {"LENGTH": self.length, "RUN": run, "THREADS": threads}
        source = defining(macros) + source_file("sorting.cu")
        runs = self.size // self.length * ceil_div(self.length, run)

        def launch(name: str, *arguments: int | np.generic) -> SourceLaunch:
            return SourceLaunch(source, name, (runs,), (threads,), arguments, indirect=True)

        # The two results are ping-pong buffers, arranged so that the last merge writes the first.
        targets = [1 + (self.merges - number) % 2 for number in range(self.merges + 1)]
        return [launch("sort_runs", 0, targets[0])] + [
            launch("merge_runs", *targets[k : k + 2], np.int64(run << k))
            for k in range(self.merges)
        ]


def _order_by_low_bits(keys: Array) -> Array:
    kernel, items = _RowSort(keys.size, keys.shape[-1]), ArrayType(keys.shape, dtypes.uint64)
    types = (items, items) if kernel.merges else (items,)
    ordered = library_call(converted(keys, dtypes.uint32), kernel=kernel, types=types)[0]
    return converted(ordered, dtypes.int32)


def lower_argsort(x: Array, *, axis: int, dtype: DType) -> Array | None:
    if not x.size or not MAX_COUNTED_SORT < x.shape[axis] <= _MAX_ROW:
        return None
    keys = ordered_bits(move_axis(x, axis, -1))
    order = _order_by_low_bits(keys)
    if x.dtype.itemsize > 4:  # a stable sort by the high halves keeps the order of the low ones
        rows = [positions(keys.shape, k) for k in range(keys.ndim - 1)]
        order = gather(order, *rows, _order_by_low_bits(gather(keys, *rows, order) >> 32))
    return move_axis(converted(order, dtype), -1, axis)

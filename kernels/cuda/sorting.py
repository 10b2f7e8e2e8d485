"""The CUDA form of `argsort`. Unlike CuPy's, it keeps rows apart, and it can be part of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType
from functrace.kernels.cuda.mapping import WARP, ceil_div
from functrace.kernels.cuda.routines import SourceLaunch, defining, source_file
from functrace.kernels.internal import routine_call
from functrace.kernels.plan import Layout
from functrace.primitives.movement import move_axis
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import ordered_bits

_LONGEST_RUN = 4096  # 32 KiB of shared memory
_LONGEST_ROW = 1 << 18  # beyond it, a radix sort is quicker than merging


@dataclass(frozen=True)
class _RowSort:
    """From keys to sorted items (see sorting.cu). A second result is working memory for merges."""

    size: int
    length: int

    @property
    def merges(self) -> int:
        return (ceil_div(self.length, _LONGEST_RUN) - 1).bit_length()

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return False

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        run = min(1 << (self.length - 1).bit_length(), _LONGEST_RUN)
        threads = max(run // 4, WARP)
        macros = {"SIZE": self.size, "LENGTH": self.length, "RUN": run, "THREADS": threads}
        source = defining(macros) + source_file("sorting.cu")

        def launch(name: str, blocks: int, *arguments: int | np.generic) -> SourceLaunch:
            return SourceLaunch(source, name, (blocks,), (threads,), arguments, indirect=True)

        # The two results take turns, so that the last pass writes the first.
        turns = [1 + (self.merges - number) % 2 for number in range(self.merges + 1)]
        runs = self.size // self.length * ceil_div(self.length, run)
        blocks = ceil_div(self.size, threads)
        return [launch("sort_runs", runs, 0, turns[0])] + [
            launch("merge_runs", blocks, *turns[k : k + 2], np.int64(run << k))
            for k in range(self.merges)
        ]


def argsort_form(x: Array, *, axis: int, dtype: DType) -> Array | None:
    if x.dtype.itemsize > 4 or not x.size or not WARP < x.shape[axis] <= _LONGEST_ROW:
        return None
    keys = converted(ordered_bits(move_axis(x, axis, -1)), dtypes.uint32)
    routine, items = _RowSort(x.size, x.shape[axis]), ArrayType(keys.shape, dtypes.uint64)
    types = (items, items) if routine.merges else (items,)
    places = converted(routine_call(keys, routine=routine, types=types)[0], dtypes.uint32)
    return move_axis(converted(places, dtype), -1, axis)

"""The custom lowering of `argsort`: sorted runs, and then rounds of merges."""

import functools
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core.array import Array
from functrace.core.dtypes import DType, uint32
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.wgpu.codegen.linker import source_file
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable, launchable
from functrace.kernels.backends.wgpu.codegen.storage import Storage
from functrace.kernels.backends.wgpu.parts import Generated, Use, WgslKernel
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.indexed import gather
from functrace.primitives.movement import move_axis, positions, reshaped, slice_axis
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import MAX_COUNTED_SORT, ordered_bits

_MAX_RUN = 2048  # 16 KiB of workgroup memory, which every adapter has
_MAX_ROW = 1 << 30
_THREADS, _EACH = 256, 4
_PRECEDES = (
    "fn precedes(a: vec2u, b: vec2u) -> bool { return a.y < b.y || (a.y == b.y && a.x < b.x); }"
)


@dataclass(frozen=True)
class _RowSort(WgslKernel):
    """From keys to sorted pairs of a place and a key. A second result is scratch for merges."""

    rows: int
    length: int

    summary = "sort"

    @property
    def merges(self) -> int:
        return (ceil_div(self.length, _MAX_RUN) - 1).bit_length()

    def _text(self, name: str, storage: Storage, width: int, **numbers: int) -> str:
        return string.Template(source_file(name)).substitute(
            {key.upper(): value for key, value in numbers.items()},
            ROWS=self.rows,
            LENGTH=self.length,
            INDEX=storage.index_type(1),
            KEY_INDEX=storage.index_type(0),
            load=storage.function(0, "load", width),
            store=storage.function(1, "store", 2),
        )

    def _sort_runs(self, storage: Storage) -> Launchable:
        run = min(1 << (self.length - 1).bit_length(), _MAX_RUN)
        runs, threads = ceil_div(self.length, run), min(run // 2, _THREADS)
        body = self._text("sort_runs.wgsl", storage, 1, run=run, runs=runs, threads=threads)
        head = f"var<workgroup> items: array<vec2u, {run}>;\n{_PRECEDES}"
        return launchable(storage, body, self.rows * runs, threads, head)

    def _merge_runs(self, run: int, storage: Storage) -> Launchable:
        shares = ceil_div(self.length, _EACH)
        body = self._text(
            "merge_runs.wgsl", storage, 2, run=run, each=_EACH, shares=shares, threads=_THREADS
        )
        return launchable(
            storage, body, ceil_div(self.rows * shares, _THREADS), _THREADS, _PRECEDES
        )

    def parts(self, layouts: Sequence[Layout | None]) -> list[Generated]:
        # The two results take turns, so that the last merge writes the first.
        places = [0] + [1 + (self.merges - k) % 2 for k in range(self.merges + 1)]
        passes: list[Any] = [
            functools.partial(self._merge_runs, _MAX_RUN << k) for k in range(self.merges)
        ]
        return [
            Generated((Use(places[k], uint32), Use(places[k + 1], uint32, True)), generate)
            for k, generate in enumerate([self._sort_runs, *passes])
        ]


def _order_by_low_bits(keys: Array) -> Array:
    kernel = _RowSort(keys.size // keys.shape[-1], keys.shape[-1])
    types = (ArrayType((keys.size, 2), uint32),) * (1 + bool(kernel.merges))
    items = library_call(converted(keys, uint32), kernel=kernel, types=types)[0]
    return reshaped(slice_axis(items, 1, 0, 1), keys.shape)


def lower_argsort(x: Array, *, axis: int, dtype: DType) -> Array | None:
    if not x.size or not MAX_COUNTED_SORT < x.shape[axis] <= _MAX_ROW:
        return None
    keys = ordered_bits(move_axis(x, axis, -1))
    order = converted(_order_by_low_bits(keys), dtype)
    if x.dtype.itemsize > 4:  # a stable sort by the high halves keeps the order of the low ones
        rows = [positions(keys.shape, k, dtype) for k in range(keys.ndim - 1)]
        again = _order_by_low_bits(gather(keys, *rows, order) >> 32)
        order = gather(order, *rows, converted(again, dtype))
    return move_axis(order, -1, axis)

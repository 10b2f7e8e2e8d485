"""The custom lowering of `cumulative`: one pass over memory, or two if there are few lines.

See `sources/scan.cu`. Decomposed, a long axis takes a dozen launches, and transposes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.driver import WARP
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.reductions import identity

_COMBINATIONS = {"add": "(a + b)", "mul": "(a * b)", "max": "maximum(a, b)", "min": "minimum(a, b)"}
# Smaller or shorter ones are decomposed, so that a loop around them can still be one kernel.
_MIN_SIZE, _MIN_LENGTH = 1 << 14, 32
_WARPS, _MAX_ITEMS = 8, 16
_MAX_TILES = 1024  # of one chunk, whose totals are added in turn
_MIN_TILES = 5  # with fewer, one block is done before a second launch would be


@dataclass(frozen=True)
class _Scan(CudaKernel):
    dtype: DType
    op: str
    reverse: bool
    outer: int
    length: int
    inner: int
    processors: int
    summary = "running totals"

    @property
    def total_type(self) -> DType:
        return dtypes.float32 if self.dtype in dtypes.HALF else self.dtype

    @property
    def blocking(self) -> dict[str, int]:
        columns = min(1 << (self.inner - 1).bit_length(), WARP)
        strips, loads = (
            self.outer * ceil_div(self.inner, columns),
            ceil_div(self.length * columns, WARP),
        )
        items = min(loads, _MAX_ITEMS * 4 // self.total_type.itemsize)
        warps = 1 if strips >= 24 * self.processors else min(ceil_div(loads, items), _WARPS)
        tiles = ceil_div(loads, items * warps)
        is_enough = strips * warps >= _WARPS * self.processors or tiles < _MIN_TILES
        chunks = 1 if is_enough else min(4 * self.processors // strips, tiles)
        each = min(ceil_div(tiles, chunks), _MAX_TILES)
        counts = {
            "COLUMNS": columns,
            "ITEMS": items,
            "WARPS": warps,
            "STRIPS": 4 if warps == 1 else 1,
        }
        counts |= {"CHUNKS": ceil_div(tiles, each), "CHUNK": each * warps * items * WARP // columns}
        return counts | {"BLOCKS": ceil_div(strips * counts["CHUNKS"], counts["STRIPS"])}

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        counts, half, total = self.blocking, self.dtype in dtypes.HALF, self.total_type
        # Only -0.0 leaves every float as it is when added.
        start = -0.0 if self.op == "add" and total.kind == "f" else identity(self.op, total)
        bits = np.array(start, total).view(dtypes.unsigned_like(total))
        macros = {
            **counts,
            "OUTER": self.outer,
            "LENGTH": self.length,
            "INNER": self.inner,
            "REVERSE": self.reverse,
            "Element": c_type(self.dtype),
            "Total": c_type(total),
            "WIDEN": f"from_{self.dtype.name}" * half,
            "NARROW": f"to_{self.dtype.name}" * half,
            "IDENTITY": f"bitcast<Total>({int(bits)}ull)",
            "COMBINE(a, b)": _COMBINATIONS[self.op],
        }
        geometry = (counts["BLOCKS"],), (WARP * counts["WARPS"] * counts["STRIPS"],)
        stages = (True, False) if counts["CHUNKS"] > 1 else (False,)
        sources = (defining({**macros, "FINDS_TOTALS": x}) + source_file("scan.cu") for x in stages)
        return [
            SourceLaunch(x, "running_totals", *geometry, range(3), indirect=True) for x in sources
        ]


def lower_cumulative(x: Array, *, op: str, axis: int, reverse: bool) -> Array | None:
    is_plain = x.dtype in dtypes.HALF or x.dtype.kind in "iuf" and x.dtype.itemsize >= 4
    fits = _MIN_SIZE <= x.size < 1 << 30 and x.shape[axis] >= _MIN_LENGTH
    if op not in _COMBINATIONS or not is_plain or not fits:
        return None
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    kernel = _Scan(x.dtype, op, reverse, outer, x.shape[axis], inner, driver.limits().processors)
    totals = ArrayType((outer * kernel.blocking["CHUNKS"] * inner,), kernel.total_type)
    return library_call(x, kernel=kernel, types=(x.type, totals))[0]

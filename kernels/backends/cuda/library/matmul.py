"""Small matmuls as kernels of our own, with the pointwise work that follows as a fused epilogue.

cuBLAS is hard to beat on a large matmul. A small one takes it two launches, its result another,
and its moving operands a copy each; all of which take longer than the arithmetic.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.types import ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.codegen.printer import emit_point, pointer
from functrace.kernels.backends.cuda.codegen.schedule import WARP, Digit, Mapping
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.ir.loop import Kernel, Slot, work_of
from functrace.kernels.ir.plan import Layout, Matmul

_STEP = 16  # as in matmul.cu
_MAX_SHARED_BYTES = 48 << 10
# The most multiplications that one SM may get, by the kind of arithmetic.
_MAX_WORK = {"tensorfloat32": 1 << 20, "float32": 300_000, "half": 1 << 19}
_THIN = 64  # if two lengths are this short, tensor cores wait for memory at any size
_MAX_K = 2048  # beyond it, cuBLAS does better by split-K over blocks


class Tiling(NamedTuple):
    """See matmul.cu."""

    rows: int
    columns: int
    row_warps: int
    column_warps: int
    split_k: int

    @property
    def height(self) -> int:
        return 8 * self.rows * self.row_warps

    @property
    def breadth(self) -> int:
        return 8 * self.columns * self.column_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps * self.split_k

    def blocks(self, step: Matmul) -> int:
        tiles = ceil_div(step.m, self.height) * ceil_div(step.n, self.breadth)
        return math.prod(step.batch) * tiles


def _arithmetic(step: Matmul) -> str:
    if not driver.limits().has_tensor_cores:
        return "float32"
    return "half" if step.dtype in dtypes.HALF else step.precision


def is_small(step: Matmul) -> bool:
    arithmetic, work = _arithmetic(step), math.prod(step.batch) * step.m * step.n * step.k
    is_thin = arithmetic == "tensorfloat32" and sorted([step.m, step.n, step.k])[1] <= _THIN
    return (
        step.dtype != dtypes.float64
        and step.k <= _MAX_K
        and (is_thin or work <= _MAX_WORK[arithmetic] * driver.limits().processors)
        and all(buffer.size < 2**31 for buffer in step.buffers)
    )


def tilings(step: Matmul) -> Iterator[Tiling]:
    for shape in itertools.product((2, 4), (1, 2, 4), (1, 2, 4), (1, 2), (1, 2, 4, 8, 16)):
        tiling = Tiling(*shape)
        shared = 4 * tiling.split_k * tiling.height * (tiling.breadth + 4)
        if step.k <= 2 * _STEP:  # the operands may be staged
            shared += 4 * (tiling.height + tiling.breadth) * (2 * _STEP + 4)
        idle = tiling.split_k // 2 * _STEP >= step.k
        if 4 <= tiling.warps <= 16 and shared <= _MAX_SHARED_BYTES and not idle:
            yield tiling


def _cycles(step: Matmul, finishing: int, tiling: Tiling) -> float:
    """A rough model of one SM's time, where each element needs `finishing` operations."""
    blocks = ceil_div(tiling.blocks(step), driver.limits().processors)
    iterations, area = ceil_div(step.k, _STEP * tiling.split_k), tiling.height * tiling.breadth
    from_l2 = (min(tiling.height, step.m) + min(tiling.breadth, step.n)) * step.k / 12
    loading, latency = 8 * (tiling.rows + tiling.columns), 250
    if _arithmetic(step) == "float32":
        loading, latency = 16 * (tiling.rows + 2 * tiling.columns), 1000
    busy = max(from_l2, tiling.warps * iterations * loading) + tiling.split_k * area / 8
    waiting = 600 + latency * iterations + 4 * finishing * area / (WARP * tiling.warps)
    registers = 32 + 4 * tiling.rows * tiling.columns + 4 * (tiling.rows + tiling.columns)
    at_once = max(driver.limits().registers // (WARP * tiling.warps * registers), 1)
    return blocks * busy + ceil_div(blocks, at_once) * waiting


def best_tiling(step: Matmul, finishing: int) -> Tiling:
    return min(tilings(step), key=functools.partial(_cycles, step, finishing))


class Epilogue(NamedTuple):
    """A kernel with a grid point for each element of a matmul, which it loads from slot `given`.
    `places` has the position of each slot's buffer, and `overwritten` is as for `emit`."""

    kernel: Kernel
    given: int
    places: Sequence[int]
    overwritten: frozenset[int]


@dataclass(frozen=True, eq=False)
class SmallMatmul(CudaKernel):
    """Its first buffers are the matmul's operands. It writes the matmul's own result only
    if `result` gives that buffer's position."""

    step: Matmul
    buffer_count: int
    result: int | None
    epilogue: Epilogue | None = None

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return True

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        finishing = work_of(self.epilogue.kernel.statements) if self.epilogue else 0
        step, tiling = self.step, best_tiling(self.step, finishing)
        last = self.epilogue.kernel.grid[-1].extent if self.epilogue else step.n
        width = math.gcd(step.n, last, 4)
        source = [defining(_macros(step, tiling) | {"WIDTH": width}), source_file("matmul.cu")]
        source += self._entry(width)
        geometry = (tiling.blocks(step),), (WARP * tiling.warps,)
        arguments, options = range(self.buffer_count), ("--fmad=false",)
        return [SourceLaunch("\n".join(source), "matmul", *geometry, arguments, 0, True, options)]

    def _entry(self, width: int) -> list[str]:
        dtype, pointers, finish = self.step.dtype, [], []
        for name, place, buffer in zip(("a", "b", "out"), (0, 1, self.result), self.step.buffers):
            if place is not None:
                slot = Slot(dtype, buffer.size // dtype.itemsize, name == "out")
                pointers.append(pointer(name, slot, str(place), False))
        if self.result is not None:
            finish.append("  store<WIDTH>(out + place, values);")
        if self.epilogue:
            kernel, given, places, overwritten = self.epilogue
            pointers += [
                pointer(f"s{number}", slot, str(place), number in overwritten)
                for number, (slot, place) in enumerate(zip(kernel.slots, places))
                if number != given
            ]
            fastest, *rest = reversed(kernel.grid)
            digits = [Digit(fastest, fastest.extent // width, width)]
            digits += [Digit(variable, variable.extent, 1) for variable in rest]
            mapping = Mapping(kernel.statements, digits, width, block=1)
            finish.append("  const uint32 point = place / WIDTH;")
            finish += emit_point(kernel, mapping, given, f"values[{'l' if width > 1 else 0}]")
        body = [
            *pointers,
            "multiply(a, b, [=](uint32 place, const Element* values) {",
            *finish,
            "});",
        ]
        header = f"KERNEL(matmul, THREADS, {self.buffer_count}) {{"
        return [header, *(f"  {line}" for line in body), "}\n"]


def _macros(step: Matmul, tiling: Tiling) -> dict[str, object]:
    on_tensor_cores, half = _arithmetic(step) != "float32", step.dtype in dtypes.HALF
    names = "ROWS", "COLUMNS", "ROW_WARPS", "COLUMN_WARPS", "DEPTH_WARPS"
    macros: dict[str, object] = dict(zip(names, tiling, strict=True))
    macros |= {
        "Element": c_type(step.dtype),
        "M": step.m,
        "N": step.n,
        "K": step.k,
        "TENSOR_CORES": int(on_tensor_cores),
        "UNROLLED": 4 if on_tensor_cores else 1,
        "WIDEN": f"from_{step.dtype.name}" * half,
        "NARROW": f"to_{step.dtype.name}" * half,
    }
    a, b = step.a_layout, step.b_layout
    columns = tiling.columns * (1 if on_tensor_cores else 2)
    sides = {
        "A": (a, step.m, tiling.rows, a.row_stride, a.column_stride),
        "B": (b, step.n, columns, b.column_stride, b.row_stride),
    }
    for side, (layout, length, count, stride, term_stride) in sides.items():
        batch_stride = cublas.batch_stride(step.batch, layout) or 0
        aligned = math.gcd(layout.offset, batch_stride, 4)
        along = math.gcd(aligned, stride, step.k) if term_stride == 1 else 1
        across = math.gcd(aligned, term_stride, length, count) if stride == 1 else 1
        own = {"OFFSET": layout.offset, "BATCH_STRIDE": batch_stride, "STRIDE": stride}
        own |= {"TERM_STRIDE": term_stride, "ACROSS": across, "ALONG": along}
        # Short, unaligned rows would take each thread many loads, and each load many cache lines.
        own["STAGED"] = int(term_stride == 1 and along == 1 and _STEP // 2 < step.k <= 2 * _STEP)
        macros |= {f"{side}_{name}": x for name, x in own.items()}
    return macros

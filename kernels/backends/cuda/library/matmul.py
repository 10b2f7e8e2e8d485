"""Small matmuls as kernels of our own, with the pointwise work that follows as a fused epilogue.

cuBLAS is hard to beat on a large matmul. A small one takes it two launches, its result another,
and its moving operands a copy each; all of which take longer than the arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.codegen.printer import pointer, print_statements
from functrace.kernels.backends.cuda.driver import WARP, limits
from functrace.kernels.backends.cuda.library.matmul_tiling import (
    Problem,
    Tiling,
    beats_cublas,
    best_tiling,
)
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.backends.gpu.lower import lower_epilogue
from functrace.kernels.ir.loop import Kernel, Slot, work_of
from functrace.kernels.ir.plan import Layout, Matmul

_MMA_FORMS = {
    "float32": "m16n8k8.row.col.f32.tf32.tf32",
    "float16": "m16n8k16.row.col.f32.f16.f16",
    "bfloat16": "m16n8k16.row.col.f32.bf16.bf16",
}


def is_small(step: Matmul, finishing: int | None) -> bool:
    """Whether it runs here, and not in cuBLAS, if it has an epilogue of so many operations."""
    return step.parts > 1 or beats_cublas(Problem.of(step), finishing)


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
    if `result` gives that buffer's position. The operands of a float32 one may be `stored` in
    narrower types. The right one `is_settled` if no kernel nearby writes it."""

    step: Matmul
    buffer_count: int
    result: int | None
    epilogue: Epilogue | None = None
    stored: tuple[DType, DType] | None = None
    is_settled: bool = False

    @property
    def types(self) -> tuple[DType, ...]:
        """Those of the operands and the result."""
        dtype = self.step.dtype
        return *(self.stored or (dtype, dtype)), dtypes.float32 if self.step.parts > 1 else dtype

    def reads_layout(self, position: int, layout: Layout) -> bool:
        return True

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        finishing = work_of(self.epilogue.kernel.statements) if self.epilogue else 0
        return [self.launch(best_tiling(Problem.of(self.step), finishing))]

    def launch(self, tiling: Tiling) -> SourceLaunch:
        step = self.step
        last = self.epilogue.kernel.grid[-1].extent if self.epilogue else step.n
        width = math.gcd(step.n, last, 4)
        macros = _macros(step, self.types, tiling) | {"WIDTH": width}
        is_staged = macros["A_STAGED"] or macros["B_STAGED"]
        macros["B_IS_EARLY"] = self.is_settled and macros["TENSOR_CORES"] and not is_staged
        source = [defining(macros), source_file("matmul.cu"), *self._entry(width)]
        geometry = (tiling.blocks(Problem.of(step)),), (WARP * tiling.warps,)
        arguments, options = range(self.buffer_count), ("--fmad=false",)
        return SourceLaunch("\n".join(source), "matmul", *geometry, arguments, 0, True, options)

    def _entry(self, width: int) -> list[str]:
        pointers, finish = [], []
        for name, place, dtype, buffer in zip(
            ("a", "b", "out"), (0, 1, self.result), self.types, self.step.buffers
        ):
            if place is not None:
                slot = Slot(dtype, buffer.size // dtype.itemsize, name == "out")
                pointers.append(pointer(name, slot, str(place), False))
        if self.result is not None:
            finish.append("  store<WIDTH>(out + place, values);")
        if self.epilogue:
            kernel, given, places, overwritten = self.epilogue
            for k, (slot, place) in enumerate(zip(kernel.slots, places)):
                if k != given:
                    pointers.append(pointer(f"start{k}", slot, str(place), k in overwritten))
                    finish.append(
                        f"  const auto s{k} = start{k}{'' if slot.written else ' + after'};"
                    )
            statements, tile, values = lower_epilogue(kernel, limits().scheduling, given, width)
            names = {x: f"values[{k}]" for k, x in enumerate(values)}
            finish += print_statements(statements, {tile: "(int32)(place / WIDTH)", **names})
        body = [
            *pointers,
            "multiply(a, b, outputs, [=](uint32 place, const Result* values, uint32 after) {",
            *finish,
            "});",
        ]
        header = f"EARLY_KERNEL(matmul, LAUNCH_BOUNDS(THREADS, RESIDENT), {self.buffer_count}) {{"
        return [header, *(f"  {line}" for line in body), "}\n"]


def _macros(step: Matmul, types: Sequence[DType], tiling: Tiling) -> dict[str, object]:
    problem, half = Problem.of(step), step.dtype in dtypes.HALF
    on_tensor_cores, terms = problem.arithmetic != "float32", problem.step // 4
    names = "ROWS", "COLUMNS", "ROW_WARPS", "COLUMN_WARPS", "DEPTH_WARPS", "AHEAD"
    macros: dict[str, object] = dict(zip(names, tiling, strict=True))
    macros |= {
        **dict(zip(("LeftElement", "RightElement", "Result"), map(c_type, types))),
        "IS_PACKED": half,
        "Register": "uint32" if half else "float",
        "Index": "int" if all(buffer.size < 2**31 for buffer in step.buffers) else "int64",
        "BATCHES": problem.batches,
        "M": step.m,
        "N": step.n,
        "K": step.k,
        "PARTS": step.parts,
        "TENSOR_CORES": on_tensor_cores,
        "MMA_FORM": f'"{_MMA_FORMS[step.dtype.name]}"',
        # Only if told the occupancy to aim for does the compiler spend registers on early loads.
        "RESIDENT": tiling.resident(problem),
        "WIDEN": next((f"from_{x.name}" for x in types if x in dtypes.HALF), ""),
        "NARROW": f"to_{step.dtype.name}" * (types[2] in dtypes.HALF),
    }
    a, b = step.a_layout, step.b_layout
    columns = tiling.columns * (1 if on_tensor_cores else 2)
    sides = {
        "A": (a, step.m, tiling.rows, a.row_stride, a.column_stride),
        "B": (b, step.n, columns, b.column_stride, b.row_stride),
    }
    for dtype, (side, (layout, length, count, stride, term_stride)) in zip(types, sides.items()):
        batch_stride = cublas.batch_stride(step.batch, layout) or 0
        aligned = math.gcd(layout.offset, batch_stride, 16 // dtype.itemsize)
        along = math.gcd(aligned, stride, step.k, terms) if term_stride == 1 else 1
        across = math.gcd(aligned, term_stride, length, count) if stride == 1 and along == 1 else 1
        own = {"OFFSET": layout.offset, "BATCH_STRIDE": batch_stride, "STRIDE": stride}
        own |= {"TERM_STRIDE": term_stride, "ACROSS": across, "ALONG": along}
        # Short, unaligned rows would take each thread many loads, and each load many cache lines.
        own["STAGED"] = term_stride == 1 and along == 1 and problem.may_stage
        macros |= {f"{side}_{name}": x for name, x in own.items()}
    return macros

"""Library kernels made of the tensor-core code in `sources`, which is specialized by macros."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, row_major_strides
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.parts import (
    CudaKernel,
    SourceLaunch,
    defining,
    source_file,
    zeroing,
)
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives.movement import pad_axis

TILE = 64  # the rows of a tile, and the side of a square of accumulators
_WARPGROUP_THREADS = 128
_VECTOR_BYTES = 16
_RESERVED_SHARED_BYTES = 1024  # what the driver takes for each block
_ELEMENT_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}

Macros = Mapping[str, object]


def has_tensor_cores(dtype: DType) -> bool:
    return dtype.name in _ELEMENT_NAMES and driver.limits().has_tensor_cores


def _splits_floats(dtype: DType, precision: str) -> bool:
    return dtype == dtypes.float32 and precision == "float32"


def has_wgmma(dtype: DType, precision: str) -> bool:
    """Only this one architecture has the `wgmma` instructions."""
    return driver.limits().architecture == 90 and not _splits_floats(dtype, precision)


def padded_to_vectors(x: Array) -> Array:
    """`x`, with zeros that make its last axis a multiple of 16 bytes."""
    return pad_axis(x, x.ndim - 1, 0, -x.shape[-1] % (_VECTOR_BYTES // x.dtype.itemsize))


def is_vectorizable(type: ArrayType, layout: Layout) -> bool:
    """Whether each row is contiguous, and starts on a multiple of 16 bytes."""
    starts = (layout.offset, *layout.strides[:-1])
    aligned = all(start * type.dtype.itemsize % _VECTOR_BYTES == 0 for start in starts)
    return aligned and layout.column_stride == 1


def widening(dtype: DType) -> str:
    """The name of the C function that makes a float of this type."""
    return f"from_{dtype.name}" if dtype in dtypes.HALF else "float"


class Tiling(NamedTuple):
    warpgroups: int  # in a block; each is four warps
    stages: int  # of the pipeline that fetches tiles
    squares: int  # of accumulators, side by side in each of a warpgroup's results
    shared_bytes: int
    registers: int  # about how many a thread needs

    @property
    def resident(self) -> int:
        """The occupancy to aim for, in blocks on one SM. This caps their registers."""
        limits = driver.limits()
        room = limits.shared_bytes + _RESERVED_SHARED_BYTES
        by_registers = limits.registers // (self.warpgroups * _WARPGROUP_THREADS * self.registers)
        return min(by_registers, room // (self.shared_bytes + _RESERVED_SHARED_BYTES))


def best_fit(tilings: Sequence[Tiling]) -> Tiling | None:
    """The first of those that keep the most warpgroups on an SM; None if none fits at all."""
    best = max(tilings, key=lambda tiling: tiling.warpgroups * tiling.resident)
    return best if best.resident else None


class TiledKernel(NamedTuple):
    name: str  # also that of its file, whose first word names its family's header
    blocks: int
    threads: int
    shared_bytes: int
    header: str
    options: tuple[str, ...]


def tiled_kernel(
    name: str, blocks: int, tiling: Tiling, dtype: DType, precision: str, macros: Macros
) -> TiledKernel:
    uses_wgmma = has_wgmma(dtype, precision)
    common = {
        "Element": c_type(dtype),
        "ELEMENT_NAME": f'"{_ELEMENT_NAMES[dtype.name]}"',
        "WIDE": widening(dtype),
        "IS_HALF": dtype in dtypes.HALF,
        "SPLITS_FLOATS": _splits_floats(dtype, precision),
        "HAS_WGMMA": uses_wgmma,
        "COPIES_ARE_SCATTERED": False,
        "WARPGROUPS": tiling.warpgroups,
        "STAGES": tiling.stages,
        "SQUARES": tiling.squares,
        "BOUNDS": f"THREADS, {tiling.resident}",
    }
    header = defining({**common, **macros})
    options = ("-default-device", *["-arch=sm_90a"] * uses_wgmma)
    threads = tiling.warpgroups * _WARPGROUP_THREADS
    return TiledKernel(name, blocks, threads, tiling.shared_bytes, header, options)


def _declaration(name: str, number: int, type: ArrayType, layout: Layout | None) -> str:
    """Declares the buffer `d_output` as `DOutput`. An axis of length 1 is broadcast."""
    strides = layout.strides if layout else row_major_strides(type.shape)
    strides = [stride if length > 1 else 0 for stride, length in zip(strides, type.shape)]
    numbers = [number, layout.offset if layout else 0, *[0] * (4 - type.ndim), *strides]
    element = "uint8" if type.dtype in dtypes.BOOL else c_type(type.dtype)
    arguments = ", ".join([element, *map(str, numbers)])
    return f"typedef Strided<{arguments}> {name.title().replace('_', '')};\n"


class View(NamedTuple):
    """An array that the kernels know as `name`, and that is part of the result `within`."""

    name: str
    type: ArrayType
    within: str
    layout: Layout


@dataclass(frozen=True)
class _TensorCoreKernels(CudaKernel):
    kernels: tuple[TiledKernel, ...]
    buffers: tuple[tuple[str, ArrayType], ...]
    by_element: frozenset[str]
    views: tuple[View, ...]

    def __repr__(self) -> str:
        return " + ".join(kernel.name for kernel in self.kernels)

    def reads_layout(self, position: int, layout: Layout) -> bool:
        name, type = self.buffers[position]
        return name in self.by_element or is_vectorizable(type, layout)

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        count = len(self.buffers)
        declarations = [f"#define BUFFERS {count}\n"]
        for number, (name, type) in enumerate(self.buffers):
            layout = layouts[number] if number < len(layouts) else None
            declarations.append(_declaration(name, number, type, layout))
        names = [name for name, _ in self.buffers]
        for view in self.views:
            number = names.index(view.within)
            declarations.append(_declaration(view.name, number, view.type, view.layout))
        absent = sorted(self.by_element - set(names))  # and never read
        declarations += [_declaration(x, 0, ArrayType((), dtypes.int32), None) for x in absent]

        def launch(kernel: TiledKernel) -> SourceLaunch:
            library = map(source_file, ["instructions.cuh", "tiles.cuh"])
            own = map(source_file, [f"{kernel.name.split('_')[0]}.cuh", f"{kernel.name}.cu"])
            source = "".join([kernel.header, *library, *declarations, *own])
            geometry = (kernel.blocks,), (kernel.threads,), range(count), kernel.shared_bytes
            return SourceLaunch(source, kernel.name, *geometry, True, kernel.options)

        summed = [n for n in range(len(layouts), count) if names[n] in self.by_element]
        cleared = [zeroing(number, self.buffers[number][1].nbytes) for number in summed]
        return [*cleared, *map(launch, self.kernels)]


def run_tiled(
    kernels: Sequence[TiledKernel],
    operands: Mapping[str, Array],
    results: Mapping[str, ArrayType],
    by_element: frozenset[str] = frozenset(),
    views: Sequence[View] = (),
) -> list[Array]:
    """Buffers named in `by_element` may be absent. Such an operand may have any strides, and such
    a result starts as zeros, to be added to."""
    buffers = (*((name, x.type) for name, x in operands.items()), *results.items())
    kernel = _TensorCoreKernels(tuple(kernels), buffers, by_element, tuple(views))
    return library_call(*operands.values(), kernel=kernel, types=tuple(results.values()))

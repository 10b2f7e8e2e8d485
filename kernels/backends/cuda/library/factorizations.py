"""Custom lowerings of factorizations and triangular solves, all of which can be part of a graph.

The smallest matrices decompose, and so fuse. Others get a thread block each, unless they are so
large and so few that a vendor library, which spreads one matrix over the device, would be quicker.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.expressions import c_type
from functrace.kernels.backends.cuda.driver import WARP
from functrace.kernels.backends.cuda.parts import CudaKernel, SourceLaunch, defining, source_file
from functrace.kernels.backends.cuda.vendor import cusolver
from functrace.kernels.backends.gpu.spectral import svd_by
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives import linalg, matrices, small_matrices, spectral
from functrace.primitives.movement import swap_last
from functrace.primitives.phases import settled_eigh

_MAX_FUSED_ELEMENTS = 32
_SPARE_SHARED_BYTES = 12 << 10  # for the kernels' own small arrays
_MAX_STEPS = 1024  # of a kernel, which keeps a number for each in shared memory
_MAX_SUBSTITUTION = 512
# Beyond these sizes cuSOLVER is quicker, its wait for the device included.
_MAX_JACOBI_ALONE, _MAX_JACOBI_OF_MANY, _MANY = 64, 128, 4

# Nanoseconds. A library's time is nearly all latency: so much for each column, and for each call.
_LIBRARY_COLUMN = {"cholesky": 350, "lu": 1500, "qr": 1600, "substitution": 300}
_LIBRARY_CALL = 15_000
_UPDATE_ON_CHIP, _UPDATE_OFF_CHIP = 0.03, 0.09


def _shared_bytes(shape: Sequence[int], dtype: DType) -> int:
    """What a matrix of this shape takes in shared memory, or 0 if it does not fit."""
    size = shape[-2] * (shape[-1] | 1) * dtype.itemsize
    return size if size <= driver.limits().shared_bytes - _SPARE_SHARED_BYTES else 0


@dataclass(frozen=True)
class _ByBlocks(CudaKernel):
    """The kernel `name`, whose blocks each work on a matrix of `shape` (see matrices.cuh)."""

    name: str
    dtype: DType
    shape: tuple[int, int]
    blocks: int
    warps: int
    buffer_count: int
    macros: tuple[tuple[str, int], ...]

    def parts(self, layouts: Sequence[Layout | None]) -> list[SourceLaunch]:
        shared = _shared_bytes(self.shape, self.dtype)
        macros = {
            "REAL": c_type(dtypes.to_real(self.dtype)),
            "NUMBER": "Complex" if self.dtype in dtypes.COMPLEX else "Real",
            "HEIGHT": self.shape[0],
            "WIDTH": self.shape[1],
            "WARPS": self.warps,
            "ON_CHIP": shared > 0,
            **dict(self.macros),
        }
        source = defining(macros) + source_file("matrices.cuh") + source_file(f"{self.name}.cu")
        geometry = (self.blocks,), (WARP * self.warps,)
        return [
            SourceLaunch(
                source, self.name, *geometry, range(self.buffer_count), shared, indirect=True
            )
        ]


def _count(a: Array) -> int:
    return math.prod(a.shape[:-2])


def _warps(a: Array, rows: int) -> int:
    """A warp to a row is quickest for one matrix. With many, fewer warps raise occupancy."""
    crowded = _count(a) > 4 * driver.limits().processors
    return min(1 << (ceil_div(rows, 8 if crowded else 1) - 1).bit_length(), 32)


def _by_blocks(
    name: str,
    operands: Sequence[Array],
    types: Sequence[ArrayType],
    shape: tuple[int, int] | None = None,
    warps: int = 0,
    shares: int = 1,
    **macros: int,
) -> list[Array]:
    """`shares` is the number of blocks for each matrix."""
    a, buffer_count = operands[0], len(operands) + len(types)
    shape, warps = shape or (a.shape[-2], a.shape[-1]), warps or _warps(a, a.shape[-2])
    numbers = tuple((key.upper(), value) for key, value in macros.items())
    kernel = _ByBlocks(name, a.dtype, shape, _count(a) * shares, warps, buffer_count, numbers)
    return library_call(*operands, kernel=kernel, types=tuple(types))


def _suits_blocks(name: str, a: Array, updates: int, shares: int = 1) -> bool:
    """Whether blocks that make so many `updates` each would be quicker than the library."""
    steps, waves = min(a.shape[-2:]), ceil_div(_count(a) * shares, driver.limits().processors)
    cost = _UPDATE_ON_CHIP if _shared_bytes(a.shape, a.dtype) else _UPDATE_OFF_CHIP
    library = _count(a) * (_LIBRARY_CALL + steps * _LIBRARY_COLUMN[name])
    return steps <= _MAX_STEPS and waves * updates * cost < library


def _fuses(a: Array) -> bool:
    return math.prod(a.shape[-2:]) <= _MAX_FUSED_ELEMENTS or not a.size


def _lower_cholesky(a: Array) -> Array | None:
    if _fuses(a):
        return None
    if not _suits_blocks("cholesky", a, a.shape[-1] ** 3):
        return cusolver.cholesky(a)
    return _by_blocks("cholesky", [a], [ArrayType(a.shape, a.dtype)])[0]


def _lower_lu(a: Array) -> list[Array] | None:
    if _fuses(a):
        return None
    if not _suits_blocks("lu", a, math.prod(a.shape[-2:]) * min(a.shape[-2:])):
        return cusolver.lu(a)
    return _by_blocks("lu", [a], linalg.lu.result_types([a.type], {}))


def _lower_qr(a: Array, *, full: bool) -> list[Array] | None:
    if _fuses(a):
        return None
    height, width = a.shape[-2:]
    inner, columns = height if full else min(height, width), swap_last(a)
    basis = linalg.matrix_type(a.type, inner, height)
    if _suits_blocks("qr", columns, 2 * min(height, width) * height * (width + inner)):
        types = [ArrayType(columns.shape, a.dtype), basis]
        factors, q = _by_blocks("qr", [columns], types, inner=inner)
    else:
        factors, q = cusolver.qr(columns, basis)
    return [swap_last(q), matrices.upper_part(matrices.corner(swap_last(factors), inner, width))]


def _lower_triangular_solve(a: Array, b: Array, **params: bool) -> Array | None:
    if not b.size:
        return None
    if _fuses(a) and (x := small_matrices.triangular_solve(a, b, **params)) is not None:
        return x
    size, columns = b.shape[-2:]
    warps = min(_warps(a, size), 16)
    shares, updates = ceil_div(columns, warps), 4 * size * max(size, WARP) * warps
    if size > _MAX_SUBSTITUTION or not _suits_blocks("substitution", a, updates, shares):
        return cusolver.triangular_solve(a, b, **params)
    types = [ArrayType(b.shape, b.dtype)]
    return _by_blocks(
        "substitution", [a, b], types, None, warps, shares, columns=columns, **params
    )[0]


def _jacobi_shape(a: Array, vectors: bool) -> tuple[int, int] | None:
    """The room that the matrix and its vectors take in shared memory, if they suit the method."""
    size = min(a.shape[-2:])
    width = size + size % 2
    shape = (1 + vectors) * width, width
    longest = _MAX_JACOBI_OF_MANY if _count(a) >= _MANY else _MAX_JACOBI_ALONE
    return shape if a.size and size <= longest and _shared_bytes(shape, a.dtype) else None


def _jacobi(a: Array, *, vectors: bool, one_sided: bool) -> list[Array]:
    size, types = a.shape[-1], spectral.eigh.result_types([a.type], {"vectors": vectors})
    shape, warps = _jacobi_shape(a, vectors), _warps(a, ceil_div(size, 2))
    return _by_blocks(
        "jacobi", [a], types, shape, warps, size=size, vectors=vectors, one_sided=one_sided
    )


def _lower_eigh(a: Array, *, vectors: bool) -> list[Array] | None:
    if not _jacobi_shape(a, vectors):
        return None
    return settled_eigh(_jacobi(a, vectors=vectors, one_sided=False))


def _lower_svd(a: Array, *, vectors: bool, full: bool) -> list[Array] | None:
    return svd_by(_jacobi, a, vectors=vectors, full=full) if _jacobi_shape(a, vectors) else None


LOWERINGS: dict[Any, Any] = {
    linalg.cholesky: _lower_cholesky,
    linalg.lu: _lower_lu,
    linalg.qr: _lower_qr,
    linalg.triangular_solve: _lower_triangular_solve,
    spectral.eigh: _lower_eigh,
    spectral.svd: _lower_svd,
}

"""The custom lowerings of `eigh` and `svd` for small real matrices. See `sources/jacobi.wgsl`."""

import math
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.kernels.backends.gpu.spectral import svd_by
from functrace.kernels.backends.wgpu.capabilities import capabilities
from functrace.kernels.backends.wgpu.codegen.expressions import type_of
from functrace.kernels.backends.wgpu.codegen.linker import facts_of, source_file
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable, launchable
from functrace.kernels.backends.wgpu.codegen.storage import Storage
from functrace.kernels.backends.wgpu.parts import Generated, Use, WgslKernel
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.primitives import library_call
from functrace.primitives import spectral
from functrace.primitives.phases import settled_eigh

_MAX_ORDER = 32
_MAX_VALUES = 1 << 31


@dataclass(frozen=True)
class _Jacobi(WgslKernel):
    dtype: DType
    count: int
    size: int
    one_sided: bool

    summary = "Jacobi rotations"

    def _shader(self, storage: Storage) -> Launchable:
        threads = min(max(1 << (self.size**2 // 2).bit_length(), 32), 128)
        head = string.Template(source_file("jacobi.wgsl")).substitute(
            facts_of(type_of(self.dtype)),
            SIZE=self.size,
            ONE_SIDED=str(self.one_sided).lower(),
            THREADS=threads,
            TOLERANCE=float(np.finfo(self.dtype).eps) * (2 + math.sqrt(self.size)),
            INDEX=storage.index_type(0),
            load=storage.function(0, "load"),
            store_value=storage.function(1, "store"),
            store_vector=storage.function(2, "store"),
        )
        return launchable(storage, "jacobi(group, thread);", self.count, threads, head)

    def parts(self, layouts: Sequence[Layout | None]) -> list[Generated]:
        return [Generated([Use(k, self.dtype, k > 0) for k in range(3)], self._shader)]


def _suits(a: Array) -> bool:
    size, found = min(a.shape[-2:]), capabilities()
    has_type = a.dtype == dtypes.float32 or a.dtype == dtypes.float64 and found.has_float64
    fits = 2 * (size + 3) ** 2 * a.dtype.itemsize <= found.shared_bytes
    return has_type and fits and 0 < size <= _MAX_ORDER and 0 < a.size // size < _MAX_VALUES


def _jacobi(a: Array, *, vectors: bool, one_sided: bool) -> list[Array]:
    kernel = _Jacobi(a.dtype, math.prod(a.shape[:-2]), a.shape[-1], one_sided)
    types = tuple(spectral.eigh.result_types([a.type], {"vectors": True}))
    return library_call(a, kernel=kernel, types=types)[: 1 + vectors]


def lower_eigh(a: Array, *, vectors: bool) -> list[Array] | None:
    return settled_eigh(_jacobi(a, vectors=vectors, one_sided=False)) if _suits(a) else None


def lower_svd(a: Array, *, vectors: bool, full: bool) -> list[Array] | None:
    return svd_by(_jacobi, a, vectors=vectors, full=full) if _suits(a) else None

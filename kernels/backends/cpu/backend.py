"""The choice between the CPU's two back ends."""

import functools
import warnings

from functrace.core.devices import Device, load
from functrace.core.settings import config
from functrace.kernels.backend import Backend
from functrace.kernels.backends.cpu import machine


def backend(device: Device) -> Backend:
    emitter = "simd" if config.cpu_code == "simd" and _has_simd() else "scalar"
    return load(f"functrace.kernels.backends.cpu.{emitter}.backend:BACKEND")


@functools.cache
def _has_simd() -> bool:
    processor = machine.processor()
    if not processor.vector_bytes:
        warnings.warn(
            f"This processor ({processor.name}) has neither AVX2 nor NEON, so functrace compiles "
            "slower, scalar code through Numba. Set FUNCTRACE_CPU_CODE=numba to choose that.",
            stacklevel=2,
        )
    return bool(processor.vector_bytes)

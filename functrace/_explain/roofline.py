"""The roofline model: work takes at least as long as its memory traffic, and as its arithmetic."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import to_device
from functrace.core.devices import Device
from functrace.core.dtypes import DType
from functrace.core.primitive import require_concrete
from functrace.core.settings import config
from functrace.kernels.ir.plan import Matmul, Step
from functrace.kernels.runtime.profiler import Stepper
from functrace.transforms.jit.api import jit

_LONG_ENOUGH = 5e-3  # in seconds; a GPU this slow, such as a software driver, gets no larger test


class Roofline(NamedTuple):
    """A device's measured speed at a large copy, and at a large matmul, for each second."""

    bytes: float
    operations: float


def _seconds(
    function: Callable[[Any], Any], shape: tuple[int, ...], dtype: DType, device: Device
) -> float:
    x = to_device(require_concrete(jnp.ones(shape, dtype)), device)
    compiled = jit(function).lower(x).compile()
    return Stepper(compiled.executable.plan, device).measure([x], each_step=False)


# The last parameter of these two stands for the settings that change a device's speed.
@functools.cache
def _bandwidth(device: Device, _: object) -> float:
    for count in [1 << 24] if device.is_host else [1 << 22, 1 << 26]:  # beyond any cache
        if (seconds := _seconds(lambda x: -x, (count,), dtypes.float32, device)) > _LONG_ENOUGH:
            break
    return 8 * count / seconds


@functools.cache
def _matmul_speed(device: Device, dtype: DType, precision: str, _: object) -> float:
    # Large enough to reach full speed, yet brief, so that some run is not interrupted.
    sizes = [512 if config.num_threads <= 4 else 1024] if device.is_host else [256, 1024, 4096]
    square = lambda x: jnp.matmul(x, x, precision=precision)
    for n in sizes:
        if (seconds := _seconds(square, (n, n), dtype, device)) > _LONG_ENOUGH:
            break
    return 2 * n**3 / seconds


def roofline_for(device: Device, step: Step | None = None) -> Roofline:
    """A matmul is held to the speed of its own type and precision, and all else to float32's."""
    kind = (step.dtype, step.precision) if isinstance(step, Matmul) else (dtypes.float32, "float32")
    settings = config.cpu_code, config.num_threads
    return Roofline(_bandwidth(device, settings), _matmul_speed(device, *kind, settings))

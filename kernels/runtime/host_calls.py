"""Running a `HostCall` step: a primitive's eager form, on the buffers of a compiled program."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import cuda_view, host_view
from functrace.core.devices import CUDA, Device
from functrace.core.eager import specialized
from functrace.core.errors import origin
from functrace.core.tracing import suspended
from functrace.core.types import ArrayType
from functrace.kernels.ir.plan import HostCall


@functools.lru_cache(maxsize=1024)
def _view(address: int, type: ArrayType, device: Device) -> Any:
    """It owns nothing, and a loop asks for the same few again and again."""
    return (cuda_view if device is CUDA else host_view)(None, address, type)


def run_library_call(step: HostCall, addresses: Sequence[int], device: Device) -> None:
    """`addresses` are those of `step.buffers`. On a GPU, call it `on_gpu`."""
    types, count = (*step.operand_types, *step.result_types), len(step.operand_types)
    views = [_view(address, type, device) for address, type in zip(addresses, types)]
    function = specialized(step.primitive.impl, device.xp, step.operand_types, step.params)
    if not step.primitive.has_effects:
        function = device.retry_on_oom(function)
    outer, origin.source = origin.source, step.source
    try:
        with np.errstate(all="ignore"), suspended():
            results = step.primitive.listed(function(*views[:count]))
            for target, result, type in zip(views[count:], results, step.result_types, strict=True):
                target[...] = device.xp.asarray(result, dtypes.storage(type.dtype))
    finally:
        origin.source = outer

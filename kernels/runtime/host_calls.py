"""Running a `HostCall` step: a primitive's `impl`, on the memory of a compiled program."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import CPU, Device, Handle
from functrace.core.eager import specialized
from functrace.core.errors import origin
from functrace.core.tracing import suspended
from functrace.core.types import ArrayType
from functrace.kernels.ir.plan import HostCall


@functools.lru_cache(maxsize=1024)
def _view(handle: Handle, type: ArrayType, device: Device) -> Any:
    """It owns nothing, and a loop asks for the same few again and again."""
    return device.view(None, handle, type)


def run_host_call(step: HostCall, handles: Sequence[Handle], device: Device) -> None:
    """`handles` are those of `step.buffers`. The device must be `entered`."""
    types, count = (*step.operand_types, *step.result_types), len(step.operand_types)
    if not device.has_buffers_for(types):  # the CPU does the work, on copies
        copies = [CPU.row_major(device.download(*pair)) for pair in zip(handles, types)]
        run_host_call(step, [address for address, _ in copies], CPU)
        for handle, (_, values) in zip(handles[count:], copies[count:]):
            device.upload(handle, values)
        return
    views = [_view(handle, type, device) for handle, type in zip(handles, types)]
    impl = device.eager_impl(step.primitive)
    function = specialized(impl, device.xp, step.operand_types, step.params)
    if not step.primitive.has_effects:
        function = device.retry_on_oom(function)
    outer, origin.source = origin.source, step.source
    try:
        with np.errstate(all="ignore"), suspended():
            if fill := step.primitive.fill:
                return fill(device.xp, views[count:], *views[:count], **step.params)
            results = step.primitive.listed(function(*views[:count]))
            for target, result, type in zip(views[count:], results, step.result_types, strict=True):
                target[...] = device.xp.asarray(result, dtypes.storage(type.dtype))
    finally:
        origin.source = outer

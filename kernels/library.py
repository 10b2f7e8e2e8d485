"""Running a `LibraryCall` step: a primitive's eager form, on the buffers of a compiled program."""

from collections.abc import Sequence

import numpy as np

from functrace.core import dtypes
from functrace.core.array import cuda_view, host_view
from functrace.core.devices import CUDA, Device
from functrace.core.errors import origin
from functrace.core.tracing import suspended
from functrace.kernels.plan import LibraryCall


def run_library_call(step: LibraryCall, addresses: Sequence[int], device: Device) -> None:
    """`addresses` are those of `step.buffers`."""
    view, count = cuda_view if device is CUDA else host_view, len(step.operand_types)
    views = [
        view(None, address, type)
        for address, type in zip(addresses, [*step.operand_types, *step.result_types])
    ]
    outer, origin.source = origin.source, step.source
    try:
        with np.errstate(all="ignore"), suspended():
            results = step.primitive.impl(device.xp, *views[:count], **step.params)
            results = results if step.primitive.multiple_results else [results]
            for target, result, type in zip(views[count:], results, step.result_types, strict=True):
                target[...] = device.xp.asarray(result, dtypes.storage(type.dtype))
    finally:
        origin.source = outer

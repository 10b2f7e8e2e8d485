"""Running a kernel on the CPU, on copies of its arrays, when the adapter cannot."""

from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.devices import CPU, Device, Handle
from functrace.core.types import ArrayType
from functrace.kernels.backend import backend_for
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.ir.plan import Buffer, Launch, Plan


class KernelOnCpu:
    """Each slot gets a copy of its own, so two may share the device's memory."""

    def __init__(self, kernel: Kernel, device: Device) -> None:
        self._slots, self._device = kernel.slots, device
        self._types = [ArrayType((x.size * x.dtype.itemsize,), dtypes.uint8) for x in kernel.slots]
        buffers = [Buffer(type.nbytes, entry) for entry, type in enumerate(self._types)]
        plan = Plan([Launch(kernel, buffers)], (), (), self._types, {}, 0)
        self._code = backend_for(CPU).compile(plan)

    def __call__(self, handles: Sequence[Handle]) -> None:
        """A kernel may write just a part of a slot, so those are copied both ways."""
        copies = [CPU.row_major(self._device.download(*pair)) for pair in zip(handles, self._types)]
        self._code.run([address for address, _ in copies])
        for handle, slot, (_, values) in zip(handles, self._slots, copies):
            if slot.written:
                self._device.upload(handle, values)

"""The wgpu device: any GPU with a Vulkan, Metal or DirectX 12 driver. wgpu loads on first use."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.devices import Block, Device, Handle
from functrace.core.types import ArrayType
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.capabilities import Shader

_SUBGROUP_SIZE = """@group(0) @binding(0) var<storage, read_write> found: u32;
@compute @workgroup_size(64) fn main(@builtin(subgroup_size) size: u32) { found = size; }
"""


def _module(name: str) -> Any:
    probe.chosen_adapter()  # raises if there is none
    return importlib.import_module(f"{__package__}.{name}")


class WgpuDevice(Device):
    """The best adapter. Handles are `memory.Memory`s. It has no array module."""

    name = platform = "wgpu"
    backend = "functrace.kernels.backends.wgpu.backend:backend"

    def why_unusable(self) -> str | None:
        return probe.why_wgpu_is_unusable()

    def is_candidate(self) -> bool:
        """A software driver is far slower than the CPU's own back end."""
        return probe.has_hardware()

    def is_started(self) -> bool:
        return probe.is_loaded()

    @property
    def device_kind(self) -> str:
        adapter = probe.chosen_adapter()
        return f"{adapter.name} ({adapter.api})"

    @functools.cached_property
    def warp_size(self) -> int:  # type: ignore[override]
        """The subgroup size that a small shader gets."""
        if probe.chosen_adapter().capabilities.subgroup_size == 1:
            return 1
        shader, commands = Shader(_SUBGROUP_SIZE, "w"), _module("runtime.commands")
        script = commands.Script([commands.Dispatch(shader, (1, 1, 1), [(0, 0, 0)])], [])
        handle, _lease = self.allocate(4)
        _module("runtime.runner").WgpuCode(script).run([handle])
        return int(self.download(handle, ArrayType((), dtypes.uint32)))

    @functools.cached_property
    def _queue(self) -> Any:
        return _module("queue").queue()

    @functools.cached_property
    def _pool(self) -> Any:
        return _module("memory").pool()

    @functools.cached_property
    def _transfers(self) -> Any:
        return _module("transfers").transfers()

    def allocate(self, size: int) -> Block:
        lease = self._pool.bin(size).lease()
        return lease.block[0], lease

    def upload(self, handle: Handle, values: np.ndarray) -> None:
        self._transfers.upload(handle, values)

    def download(self, handle: Handle, type: ArrayType) -> np.ndarray:
        values = np.empty(type.shape, dtypes.storage(type.dtype))
        self._transfers.download(handle, values)
        return values

    def synchronize(self) -> None:
        self._queue.synchronize()

    def is_idle(self) -> bool:
        return self.marker()()

    def marker(self) -> Callable[[], bool]:
        return self._queue.marker()

    def memory_stats(self) -> dict[str, int]:
        idle, reserved = self._pool.idle_bytes, self._pool.reserved_bytes
        counts = {"bytes_in_use": reserved - idle, "bytes_idle": idle, "bytes_reserved": reserved}
        return counts | self._transfers.statistics()

    def release_memory(self) -> None:
        self._transfers.release()
        self._pool.release()


WGPU = WgpuDevice()

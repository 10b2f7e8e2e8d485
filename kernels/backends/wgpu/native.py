"""Adapters and the open device, through wgpu's C API, which is several times as quick as its
Python classes.

That API reports errors to a callback, and ends the process if an invalid object is submitted. So
`Connection.check` follows each call that makes an object.
"""

import functools
import os
import threading
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

from functrace.core.errors import DeviceError, located
from functrace.core.resources import usable_cores
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.aborts import ABORTED, guard
from functrace.kernels.backends.wgpu.capabilities import Capabilities

NULL = ffi.NULL
_PRIMARY_APIS = 0b1101  # as WGPUInstanceBackend flags: DirectX 12, Metal and Vulkan
_NO_MEMORY = "Not enough memory"  # which wgpu reports as a fault of validation
_MAX_PAGE = 1 << 30
_MAX_BINDINGS = 128  # drivers that allow more compile such shaders slowly
_FEATURES = "Immediates ShaderF64 ShaderInt64 ShaderInt64AtomicAllOps ShaderFloat32Atomic"
_FEATURES += " Subgroup SubgroupBarrier"
# By kind of adapter, in order of preference: how many workgroups are taken to run side by side.
_PROCESSORS = {
    lib.WGPUAdapterType_DiscreteGPU: 128,
    lib.WGPUAdapterType_IntegratedGPU: 32,
    lib.WGPUAdapterType_Unknown: 32,
    lib.WGPUAdapterType_CPU: min(usable_cores(), 8),
}
_NVIDIA, _AMD, _APPLE, _INTEL = 0x10DE, 0x1002, 0x106B, 0x8086
# wgpu does not tell these, and a driver may choose a size for each shader.
_LEAST_SUBGROUPS = {_NVIDIA: 32, _AMD: 32, _APPLE: 32, _INTEL: 8}
_APIS = {lib.WGPUBackendType_Metal: "Metal", lib.WGPUBackendType_D3D12: "DirectX 12"}


def text_of(view: Any) -> str:
    return ffi.string(view.data, view.length).decode(errors="replace") if view.data else ""


class Adapter:
    """A GPU and a driver for it, or a software driver."""

    def __init__(self, handle: Any) -> None:
        self.handle, info, self.limits = handle, ffi.new("WGPUAdapterInfo*"), ffi.new("WGPULimits*")
        lib.wgpuAdapterGetInfo(handle, info)
        lib.wgpuAdapterGetLimits(handle, self.limits)
        self.name, self.api = text_of(info.device), _APIS.get(info.backendType, "Vulkan")
        self.rank = list(_PROCESSORS).index(info.adapterType), self.api != "Vulkan"
        self.is_software = info.adapterType == lib.WGPUAdapterType_CPU
        numbers = {name: getattr(lib, f"WGPUNativeFeature_{name}") for name in _FEATURES.split()}
        self.features = {k: n for k, n in numbers.items() if lib.wgpuAdapterHasFeature(handle, n)}
        limits, has = self.limits, self.features.__contains__
        page = min(limits.maxStorageBufferBindingSize, limits.maxBufferSize, _MAX_PAGE)
        vendor = _APPLE if self.name.startswith("Apple") else info.vendorID
        least_subgroup = _LEAST_SUBGROUPS.get(vendor, 4)
        has_subgroups = has("Subgroup") and (vendor != _NVIDIA or has("SubgroupBarrier"))
        self.capabilities = Capabilities(
            is_software=self.is_software,
            processors=_PROCESSORS[info.adapterType],
            subgroup_size=least_subgroup if has_subgroups else 1,
            runs_in_lockstep=vendor != _NVIDIA,
            keeps_fma=vendor == _NVIDIA,
            max_threads=min(
                limits.maxComputeInvocationsPerWorkgroup, limits.maxComputeWorkgroupSizeX
            ),
            shared_bytes=limits.maxComputeWorkgroupStorageSize,
            max_bindings=min(limits.maxStorageBuffersPerShaderStage, _MAX_BINDINGS),
            page_bytes=1 << page.bit_length() - 1,
            has_float64=has("ShaderF64") and has("ShaderInt64"),  # its bits are those of a u64
            has_int64=has("ShaderInt64"),
            has_int64_atomics=has("ShaderInt64") and has("ShaderInt64AtomicAllOps"),
            has_float32_atomics=has("ShaderFloat32Atomic"),
        )


def best_adapter() -> Adapter | None:
    """OpenGL is left out: wgpu would fall back to it, though it lacks much.

    wgpu gets no memory budget. It would hold every buffer to that of the smallest heap, which has
    256 MB on many cards, and give up the device on reaching it.
    """
    chain = {"sType": lib.WGPUSType_InstanceExtras}
    options = {"chain": chain, "backends": _PRIMARY_APIS}
    extras = ffi.new("WGPUInstanceExtras*", options)
    instance = lib.wgpuCreateInstance(
        ffi.new("WGPUInstanceDescriptor*", [ffi.addressof(extras, "chain")])
    )
    handles = ffi.new("WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, NULL, NULL))
    lib.wgpuInstanceEnumerateAdapters(instance, NULL, handles)
    wanted = os.environ.get("WGPU_ADAPTER_NAME", "").lower()
    found = [
        adapter
        for adapter in map(Adapter, handles)
        if wanted in adapter.name.lower() and "Immediates" in adapter.features
    ]
    return min(found, key=lambda adapter: adapter.rank, default=None)


class WgpuError(RuntimeError):
    """wgpu refused a call."""


class _Reports(threading.local):
    """wgpu reports an error on the thread whose call caused it."""

    first: tuple[int, str] | None = None


class Connection:
    """The open device. It lives as long as the process."""

    def __init__(self, adapter: Adapter) -> None:
        self._name, self._reports, self.lost = adapter.name, _Reports(), ""
        self._on_lost = ffi.callback("WGPUDeviceLostCallback", self._note_loss)
        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", self._note_error)
        features = ffi.new("WGPUFeatureName[]", list(adapter.features.values()))
        spontaneous = {"mode": lib.WGPUCallbackMode_AllowSpontaneous}
        request = {
            "requiredFeatureCount": len(features),
            "requiredFeatures": features,
            "requiredLimits": adapter.limits,
            "deviceLostCallbackInfo": {**spontaneous, "callback": self._on_lost},
            "uncapturedErrorCallbackInfo": {"callback": self._on_error},
        }
        answers = []
        opened = ffi.callback(
            "WGPURequestDeviceCallback",
            lambda status, device, message, *_: answers.append((device, text_of(message))),
        )
        descriptor = ffi.new("WGPUDeviceDescriptor*", request)
        lib.wgpuAdapterRequestDevice(
            adapter.handle, descriptor, {**spontaneous, "callback": opened}
        )
        ((self.device, refusal),) = answers
        if not self.device:
            raise DeviceError(located(f"wgpu cannot open {adapter.name}: {refusal}"))
        self.queue = lib.wgpuDeviceGetQueue(self.device)

    def _note_loss(self, device: Any, reason: int, message: Any, *unused: Any) -> None:
        self.lose(text_of(message))

    def lose(self, reason: str) -> None:
        self.lost = self.lost or reason.strip() or "the driver gave no reason"

    def _note_error(self, device: Any, kind: int, message: Any, *unused: Any) -> None:
        self._reports.first = self._reports.first or (kind, text_of(message))

    def check(self) -> None:
        """Raise if the device cannot be used, or for this thread's calls since the last check."""
        if probe.is_forked:
            probe.chosen_adapter()
        if self.lost:
            problem = f"The GPU ({self._name}) was lost, with its arrays: {self.lost}"
            remedy = "A driver resets a GPU that faults or is busy too long. Start a new process."
            raise DeviceError(located(problem, remedy))
        if self._reports.first:
            (kind, message), self._reports.first = self._reports.first, None
            is_full = kind == lib.WGPUErrorType_OutOfMemory or _NO_MEMORY in message
            raise (MemoryError if is_full else WgpuError)(message)

    def guarded(
        self,
        function: Any,
        object: Any,
        number: int,
        pointer: Any,
        results: list[Any] | None = None,
    ) -> int:
        """For a call that aborts if it finds the device lost. No interrupt can come before its
        result has joined the `results`."""
        self.check()
        results = [] if results is None else results
        results.extend(map(guard(), [function], [object], [number], [pointer]))
        if results[-1] == ABORTED:
            self.lose("a submission or a wait failed, and wgpu has printed why")
            self.check()
        return results[-1]

    def made(self, kind: str, fields: Any) -> Any:
        """A new object of the C API, such as a "Buffer", released when it is collected."""
        self.check()
        descriptor = ffi.new(f"WGPU{kind}Descriptor*", fields)
        return self.owned(kind, getattr(lib, f"wgpuDeviceCreate{kind}")(self.device, descriptor))

    def owned(self, kind: str, handle: Any) -> Any:
        handle = ffi.gc(handle, _releaser(self, kind))
        self.check()
        return handle


@functools.cache
def _releaser(opened: Connection, kind: str) -> Any:
    """After a fork or a loss, wgpu's locks may be held for ever."""
    release, state = getattr(lib, f"wgpu{kind}Release"), probe
    return lambda handle: state.is_forked or opened.lost or release(handle)


_opening = threading.Lock()


@functools.cache
def _opened() -> Connection:
    return Connection(probe.chosen_adapter())


def connection() -> Connection:
    with _opening:
        return _opened()

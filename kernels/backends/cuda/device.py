"""The CUDA device: memory, transfers and eager arrays, through CuPy, which loads on first use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np

from functrace.core import dtypes
from functrace.core.array import ConcreteArray
from functrace.core.axes import HOST_LINK, NCCL_LINK, World
from functrace.core.devices import Block, Device, load
from functrace.core.types import ArrayType
from functrace.kernels.backend import Backend
from functrace.kernels.backends.cuda import probe
from functrace.kernels.backends.cuda.scope import (
    LEGACY_STREAM,
    gpu_scope,
    is_out_of_memory,
    on_gpu,
    selecting,
    selection,
)
from functrace.kernels.backends.cuda.transfers import Transfers

_Method = TypeVar("_Method", bound=Callable[..., Any])
_EAGER = "functrace.kernels.backends.cuda.eager.impls"


def _on_own_gpu(method: _Method) -> _Method:
    inside = on_gpu(method)

    @functools.wraps(method)
    def call(self: Device, *args: Any) -> Any:
        if selection.gpu == self.index:
            return gpu_scope().inside(method, self, *args)
        return selecting(self.index, inside)(self, *args)

    return cast(_Method, call)


class CudaDevice(Device):
    """A visible GPU and its default stream. Handles are addresses, and buffers CuPy's."""

    name, platform = "cuda", "gpu"
    backend = "functrace.kernels.backends.cuda.device:backend_of"
    array_module, array_interface, stream = "cupy", "__cuda_array_interface__", LEGACY_STREAM
    dlpack_types = 2, 13  # kDLCUDA, kDLCUDAManaged

    def __init__(self, index: int = 0, ordinal: int = 0) -> None:
        super().__init__()
        self.index, self.ordinal = index, ordinal

    def siblings(self) -> list[Device]:
        return [_gpu_at(index) for index in range(len(probe.gpu_ordinals()))]

    def current(self) -> Device:
        return selected_gpu()

    def why_unusable(self) -> str | None:
        return probe.why_cuda_is_unusable()

    def is_present(self) -> bool:
        return probe.driver_status() != probe.CUDA_ERROR_NO_DEVICE

    def link_among(self, devices: Sequence[Device], processes: World | None) -> str:
        if processes:
            return processes.link
        can_join = load("functrace.kernels.backends.cuda.vendor.nccl:can_join")
        return NCCL_LINK if can_join([device.ordinal for device in devices], None) else HOST_LINK

    @property
    def device_kind(self) -> str:
        return self.xp.cuda.runtime.getDeviceProperties(self.ordinal)["name"].decode()

    @property
    def warp_size(self) -> int:
        return self.xp.cuda.Device(self.ordinal).attributes["WarpSize"]

    @functools.cached_property
    def _transfers(self) -> Transfers:
        cuda, context = self.xp.cuda, self.entered(gpu_scope)().context
        enter = functools.partial(cuda.driver.ctxSetCurrent, context)
        return Transfers(cuda.runtime, probe.cuda_driver(), enter)

    @_on_own_gpu
    def allocate(self, size: int) -> Block:
        """From CuPy's pool, so eager and compiled code share what either frees."""
        try:
            pointer = self.retry_on_oom(self.xp.cuda.alloc)(max(size, 8))  # an upload writes a word
            return pointer.ptr, pointer
        except (MemoryError, OverflowError, RuntimeError) as error:
            if not isinstance(error, OverflowError) and not is_out_of_memory(error):
                raise
        raise MemoryError(f"Cannot allocate {size:,} bytes on the GPU: {gpu_scope().held()}.")

    @_on_own_gpu
    def upload(self, handle: int, values: np.ndarray) -> None:
        self._transfers.upload(handle, values)

    @_on_own_gpu
    def download(self, handle: int, type: ArrayType) -> np.ndarray:
        values = np.empty(type.shape, dtypes.storage(type.dtype))
        self._transfers.download(values.ctypes.data, handle, values.nbytes)
        return values

    @_on_own_gpu
    def synchronize(self) -> None:
        self.xp.cuda.Stream.null.synchronize()

    @_on_own_gpu
    def is_idle(self) -> bool:
        return bool(self.xp.cuda.Stream.null.done)

    @_on_own_gpu
    def marker(self) -> Callable[[], bool]:
        event = self.xp.cuda.Event(disable_timing=True)
        event.record(self.xp.cuda.Stream.null)
        return lambda: bool(event.done)

    @_on_own_gpu
    def memory_stats(self) -> dict[str, int]:
        pool, idle = self.xp.get_default_memory_pool(), super().memory_stats()["bytes_idle"]
        in_use = max(pool.used_bytes() - idle, 0)  # the program may have replaced CuPy's pool
        return {
            "bytes_in_use": in_use,
            "bytes_idle": pool.free_bytes() + idle,
            "bytes_reserved": in_use + pool.free_bytes() + idle,
            "bytes_limit": pool.get_limit() or self.xp.cuda.Device().mem_info[1],
            **self._transfers.statistics(),
        }

    @_on_own_gpu
    def release_memory(self) -> None:
        super().release_memory()
        self.xp.get_default_memory_pool().free_all_blocks()
        self._transfers.release()

    def entered(self, function: _Method) -> _Method:
        index, selected = self.index, selecting(self.index, on_gpu(function))

        def call(*args: Any, **kwargs: Any) -> Any:
            if selection.gpu == index:
                return gpu_scope().inside(function, *args, **kwargs)
            return selected(*args, **kwargs)

        return cast(_Method, call)

    def left(self, function: Any) -> Any:
        return functools.partial(gpu_scope().outside, function)

    def retry_on_oom(self, function: Any) -> Any:
        """CuPy counts the reserves as in use, so it would fail with much of the device idle."""

        def attempt(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self.release_memory()
            return function(*arguments)  # out here, the failed call's temporaries are gone too

        return attempt

    def eager_impl(self, primitive: Any) -> Callable[..., Any]:
        return load(f"{_EAGER}:IMPLS").get(primitive, primitive.impl)

    def special_function(self, name: str) -> Callable[..., Any]:
        return load(f"{_EAGER}:special_function")(self.xp, name)

    def view(self, owner: Any, handle: int, type: ArrayType) -> Any:
        if not self.has_buffers_for([type]):
            return None
        cuda, ordinal = self.xp.cuda, probe.gpu_ordinals()[self.index]
        pointer = cuda.MemoryPointer(cuda.UnownedMemory(handle, type.nbytes, owner, ordinal), 0)
        return self.xp.ndarray(type.shape, dtypes.storage(type.dtype), pointer)

    @_on_own_gpu
    def view_by_interface(self, x: Any) -> Any:
        interface = dict(x.__cuda_array_interface__)
        if is_bfloat16 := interface["typestr"] == "<V2":  # it shows as two little-endian bytes
            interface.update(typestr="<u2", descr=[("", "<u2")])
        data = self.xp.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=x))
        return data.view(dtypes.bfloat16) if is_bfloat16 else data

    def row_major(self, buffer: Any) -> Block:
        if not buffer.flags.c_contiguous or buffer.data.ptr % 16:  # kernels use 16-byte accesses
            buffer = self.entered(self.retry_on_oom(buffer.copy))()
        return buffer.data.ptr, buffer

    def to_numpy(self, buffer: Any) -> np.ndarray:
        if self.id_of(buffer) != self.ordinal:
            with buffer.device, self.xp.cuda.Stream.null:
                return buffer.get()
        packed = (
            buffer if buffer.flags.c_contiguous else self.entered(self.xp.ascontiguousarray)(buffer)
        )
        return self.download(packed.data.ptr, ArrayType(buffer.shape, buffer.dtype))

    def id_of(self, buffer: Any) -> int:
        return buffer.device.id

    def through_host(self, source: Any, target: Any, work: Callable[[Any, Any], None]) -> None:
        self._transfers.through_host(source, target, work)


CUDA = CudaDevice()


@functools.cache
def _gpu_at(index: int) -> CudaDevice:
    return CudaDevice(index, probe.gpu_ordinals()[index]) if index else CUDA


@functools.cache
def backend_of(device: Device) -> Backend:
    """The back end, with its code and its memory tied to one GPU."""
    shared = load("functrace.kernels.backends.cuda.backend:backend")(device)
    own = functools.partial(selecting, device.index)
    return dataclasses.replace(shared, compile=own(shared.compile), pool=own(shared.pool))


def selected_gpu() -> CudaDevice:
    return _gpu_at(selection.gpu)


def _array_interface(x: ConcreteArray) -> dict[str, Any]:
    if not isinstance(x.device, CudaDevice):
        raise AttributeError(f"An array on {x.device} has no __cuda_array_interface__.")
    return x.device.entered(lambda: x.shared_buffer().__cuda_array_interface__)()


ConcreteArray.__cuda_array_interface__ = property(_array_interface)  # type: ignore[attr-defined]

"""The devices, and the choice of a default one."""

import ctypes
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeVar, cast

import numpy as np

from functrace.core.axes import process_index
from functrace.core.errors import DeviceError
from functrace.core.gpu_scope import GpuScope, is_out_of_memory
from functrace.core.settings import config
from functrace.core.transfers import Transfers

_NO_DEVICE = 100  # the driver's status where there is no GPU, or all are hidden
_OLDEST_DRIVER = 12_030  # earlier ones cannot capture a library's work into a graph
_OLDEST_ARCHITECTURE = 70  # earlier ones cannot index a kernel's parameters where they lie
_CAPABILITY_ATTRIBUTES = 75, 76

_Function = TypeVar("_Function", bound=Callable[..., Any])


def on_gpu(function: _Function) -> _Function:
    """`function`, run in the `GpuScope`. All that uses CuPy or the CUDA driver must be."""
    return cast(_Function, lambda *args, **kwargs: gpu_scope().inside(function, *args, **kwargs))


class Reserve(Protocol):
    """Memory that no array uses, kept so that later work need not allocate."""

    @property
    def idle_bytes(self) -> int: ...

    def release(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Device:
    """A place where arrays live and computations run: the CPU, or the process's CUDA device."""

    name: str
    reserves: list[Reserve] = field(default_factory=list, init=False)  # back ends add theirs
    id: ClassVar[int] = 0

    @property
    def process_index(self) -> int:
        return process_index()

    @property
    def platform(self) -> str:
        return "gpu" if self.name == "cuda" else "cpu"

    @property
    def device_kind(self) -> str:
        """The model of a GPU, or the word cpu."""
        if self.name == "cpu":
            return "cpu"
        return self.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()

    @property
    def warp_size(self) -> int:
        """How many threads run in lockstep: 1 on the CPU."""
        return 1 if self.name == "cpu" else self.xp.cuda.Device(0).attributes["WarpSize"]

    def memory_stats(self) -> dict[str, int]:
        """Counts of bytes. `bytes_idle` is what `release_memory` would give back.

        A GPU also has `bytes_in_use` by arrays, `bytes_reserved` from the driver, its
        `bytes_limit`, and the size and use of the pinned host buffers through which data travels.
        """
        idle = sum(reserve.idle_bytes for reserve in self.reserves)
        return {"bytes_idle": idle} if self.name == "cpu" else self._gpu_memory_stats(idle)

    @on_gpu
    def _gpu_memory_stats(self, idle: int) -> dict[str, int]:
        pool = self.xp.get_default_memory_pool()
        in_use = max(pool.used_bytes() - idle, 0)  # the program may have replaced CuPy's pool
        return {
            "bytes_in_use": in_use,
            "bytes_idle": pool.free_bytes() + idle,
            "bytes_reserved": in_use + pool.free_bytes() + idle,
            "bytes_limit": pool.get_limit() or self.xp.cuda.Device(0).mem_info[1],
            **gpu_transfers().statistics(),
        }

    def release_memory(self) -> None:
        """Give back the memory that is kept for reuse. Arrays and compiled functions stay valid."""
        for reserve in self.reserves:
            reserve.release()
        if self.name == "cuda":
            on_gpu(self.xp.get_default_memory_pool().free_all_blocks)()
            on_gpu(gpu_transfers().release)()

    def entered(self, function: _Function) -> _Function:
        """`function`, made fit to work on this device's buffers."""
        return function if self.name == "cpu" else on_gpu(function)

    def left(self, function: _Function) -> _Function:
        """The program's own `function`, made fit to call from one that is `entered`."""
        if self.name == "cpu":
            return function
        return cast(_Function, functools.partial(gpu_scope().outside, function))

    def retry_on_oom(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, tried again without the reserves if the GPU's memory runs out.

        CuPy counts them as in use, so it would fail with much of the device idle.
        """
        if self.name == "cpu":
            return function

        def attempt(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                self.release_memory()
            return function(*arguments)  # out here, the failed call's temporaries are gone too

        return attempt

    @functools.cached_property
    def xp(self) -> Any:
        """The array module that runs eager operations here."""
        return importlib.import_module("cupy") if self.name == "cuda" else np

    def __reduce__(self) -> str:
        return self.name.upper()

    def __repr__(self) -> str:
        return f"{self.name}:0"


CPU, CUDA = Device("cpu"), Device("cuda")


@functools.cache
def cuda_driver() -> ctypes.CDLL | None:
    """NVIDIA's driver library, if it is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


@functools.cache
def gpu_transfers() -> Transfers:
    return Transfers(CUDA.xp.cuda.runtime, cuda_driver())


_opened: list[GpuScope] = []
_opening = threading.Lock()


@functools.cache
def gpu_scope() -> GpuScope:
    with _opening:  # the cache alone would let two threads make one each
        if not _opened:
            _opened.append(GpuScope(device_named("cuda").xp, cuda_driver()))
    return _opened[0]


@on_gpu
def allocate_on_gpu(size: int) -> Any:
    """A CuPy pointer to `size` bytes. Idle memory is given up before this fails."""
    try:
        return CUDA.retry_on_oom(CUDA.xp.cuda.alloc)(size)
    except (MemoryError, OverflowError, RuntimeError) as error:
        if not isinstance(error, OverflowError) and not is_out_of_memory(error):
            raise
    raise MemoryError(f"Cannot allocate {size:,} bytes on the GPU: {gpu_scope().held()}.")


@functools.cache
def _driver_status() -> int:
    """0 if the driver starts and finds a GPU."""
    if (driver := cuda_driver()) is None:
        return _NO_DEVICE
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return status or (0 if count.value else _NO_DEVICE)


def has_started_cuda() -> bool:
    """Once it has, a change to CUDA_VISIBLE_DEVICES has no effect."""
    return bool(_driver_status.cache_info().currsize) and not _driver_status()


def _missing_gpu() -> str | None:
    if cuda_driver() is None:
        return "no NVIDIA driver is installed"
    if (status := _driver_status()) == _NO_DEVICE:
        return "the NVIDIA driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES"
    return f"the NVIDIA driver does not start (status {status}); see nvidia-smi" if status else None


def _driver_integer(function: str, *arguments: int) -> int:
    getattr(cuda_driver(), function)(ctypes.byref(value := ctypes.c_int()), *arguments)
    return value.value


def driver_version() -> int:
    """The newest CUDA that the driver supports: 12030 for 12.3."""
    return _driver_integer("cuDriverGetVersion")


def gpu_attribute(number: int) -> int:
    """One of the driver's `CUdevice_attribute`s."""
    return _driver_integer("cuDeviceGetAttribute", number, 0)


def gpu_architecture() -> int:
    """90 for compute capability 9.0."""
    major, minor = map(gpu_attribute, _CAPABILITY_ATTRIBUTES)
    return 10 * major + minor


def _old_hardware() -> str | None:
    if (architecture := gpu_architecture()) < _OLDEST_ARCHITECTURE:
        return (
            f"the GPU's compute capability is {architecture / 10}, and functrace needs 7.0 or later"
        )
    if (version := driver_version()) < _OLDEST_DRIVER:
        found = f"the NVIDIA driver is for CUDA {version // 1000}.{version % 1000 // 10}"
        return f"{found}, and functrace needs one for 12.3 (release 545) or later"
    return None


def _unknown_architecture() -> str | None:
    nvrtc, architecture = importlib.import_module("cuda.bindings.nvrtc"), gpu_architecture()
    if architecture >= min(nvrtc.nvrtcGetSupportedArchs()[1]):
        return None
    problem = f"this NVRTC is too new for compute capability {architecture / 10}"
    return f"{problem}; install functrace with the extra cuda12"


# What CUDA needs beyond the driver: each part's module, and a call that fails if it is broken.
_SOFTWARE: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "CuPy": ("cupy", lambda cupy: cupy.cuda.runtime.getDeviceCount()),
    "cuda-bindings": ("cuda.bindings.nvrtc", lambda nvrtc: None),
    "NVRTC": ("cuda.bindings.nvrtc", lambda nvrtc: nvrtc.nvrtcVersion()),
}


def _missing_software() -> str | None:
    for part, (module, probe) in _SOFTWARE.items():
        try:
            probe(importlib.import_module(module))
        except (ImportError, RuntimeError, OSError) as error:
            remedy = "install functrace with the extra that suits the driver, cuda12 or cuda13"
            return f"{part} does not load ({str(error).strip()}); {remedy}"
    return None


@functools.cache
def why_cuda_is_unusable() -> str | None:
    """The missing part, or None if CUDA works."""
    return _missing_gpu() or _old_hardware() or _missing_software() or _unknown_architecture()


@functools.cache
def _best_device() -> Device:
    if (reason := why_cuda_is_unusable()) is None:
        return CUDA
    if _driver_status() != _NO_DEVICE:
        quiet = "FUNCTRACE_DEVICE=cpu chooses it without this warning."
        warnings.warn(f"A GPU is present, but {reason}. Using the CPU; {quiet}", stacklevel=2)
    return CPU


def device_named(name: str) -> Device:
    if name == "cpu":
        return CPU
    if name not in ("cuda", "gpu"):
        raise DeviceError(f"Unknown device {name!r}. The devices are 'cpu' and 'cuda'.")
    if reason := why_cuda_is_unusable():
        raise DeviceError(f"CUDA was asked for, but {reason}.")
    return CUDA


def current_device() -> Device:
    """Where new arrays go."""
    name = config.device
    return _best_device() if name is None else device_named(name)

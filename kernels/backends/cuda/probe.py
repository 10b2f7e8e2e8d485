"""Whether CUDA is usable, and on which GPU.

The driver is asked through ctypes: that is quick, and works where cuda-bindings is missing.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

from functrace.core.errors import DeviceError, located
from functrace.core.settings import config

CUDA_ERROR_NO_DEVICE = 100  # there is no GPU, or all are hidden
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
_MIN_DRIVER = 12_030  # earlier ones cannot capture a library's work into a graph
_MIN_ARCHITECTURE = 70  # earlier ones cannot index a kernel's parameters in place


@functools.cache
def cuda_driver() -> ctypes.CDLL | None:
    """NVIDIA's driver library, if it is installed."""
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None


@functools.cache
def driver_status() -> int:
    """0 if the driver starts and finds a GPU."""
    if (driver := cuda_driver()) is None:
        return CUDA_ERROR_NO_DEVICE
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return status or (0 if count.value else CUDA_ERROR_NO_DEVICE)


def _missing_gpu() -> str | None:
    if cuda_driver() is None:
        return "no NVIDIA driver is installed"
    if (status := driver_status()) == CUDA_ERROR_NO_DEVICE:
        return "the NVIDIA driver finds no GPU; see nvidia-smi and CUDA_VISIBLE_DEVICES"
    return f"the NVIDIA driver does not start (status {status}); see nvidia-smi" if status else None


def _driver_integer(function: str, *arguments: int) -> int:
    getattr(cuda_driver(), function)(ctypes.byref(value := ctypes.c_int()), *arguments)
    return value.value


def driver_version() -> int:
    """The newest CUDA that the driver supports: 12030 for 12.3."""
    return _driver_integer("cuDriverGetVersion")


def gpu_attribute(number: int, ordinal: int = 0) -> int:
    """One of the driver's `CUdevice_attribute`s."""
    return _driver_integer("cuDeviceGetAttribute", number, ordinal)


@functools.cache
def gpu_ordinals() -> list[int]:
    """The driver's number for each of our devices. Without a GPU, code is compiled for one."""
    return [0] if driver_status() else list(range(_driver_integer("cuDeviceGetCount")))


def gpu_identity(ordinal: int) -> str:
    """What tells this card from all others."""
    getattr(cuda_driver(), "cuDeviceGetUuid_v2")(uuid := ctypes.create_string_buffer(16), ordinal)  # noqa: B009
    return uuid.raw.hex()


def gpu_architecture(ordinal: int = 0) -> int:
    """90 for compute capability 9.0."""
    major = gpu_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
    return 10 * major + gpu_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)


def _old_hardware() -> str | None:
    if (architecture := gpu_architecture()) < _MIN_ARCHITECTURE:
        return (
            f"the GPU's compute capability is {architecture / 10}, and functrace needs 7.0 or later"
        )
    if (version := driver_version()) < _MIN_DRIVER:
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


def _start_together() -> None:
    """The driver takes as long to start as CuPy does to load. Failures are found again later."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if cuda_driver() is not None and not is_hidden:
        (starting := threading.Thread(target=driver_status)).start()
        with contextlib.suppress(ImportError, RuntimeError, OSError):
            importlib.import_module("cupy")
        starting.join()


@functools.cache
def why_cuda_is_unusable() -> str | None:
    """The missing part, or None if CUDA works."""
    _start_together()
    return _missing_gpu() or _old_hardware() or _missing_software() or _unknown_architecture()


def _installed_gpus() -> int:
    """Asked of NVIDIA's management library, since starting CUDA would fix the choice of GPU."""
    try:
        library = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint()
    if library.nvmlInit_v2() == 0:
        library.nvmlDeviceGetCount_v2(ctypes.byref(count))
        library.nvmlShutdown()
    return count.value


def take_gpu(number: int) -> None:
    """Hide all GPUs but that one. With more processes than GPUs, they go round."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = list(map(str, range(_installed_gpus()))) if listed is None else listed.split(",")
    if len(gpus) < 2 or config.device == "cpu":
        return
    if driver_status.cache_info().currsize and not driver_status():  # CUDA has read the variable
        problem = "distributed.initialize() cannot choose this process's GPU, as one is in use."
        raise DeviceError(located(problem, "Call it before making any array."))
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]

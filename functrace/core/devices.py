"""The devices, and the choice of a default one."""

import ctypes
import functools
import importlib
import importlib.util
import os
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from functrace.core.errors import DeviceError
from functrace.core.settings import config


@dataclass(frozen=True, eq=False)
class Device:
    """A place where arrays live and computations run: the CPU, or the process's CUDA device."""

    name: str
    id: ClassVar[int] = 0
    process_index: ClassVar[int] = 0

    @property
    def platform(self) -> str:
        return "gpu" if self.name == "cuda" else "cpu"

    @property
    def device_kind(self) -> str:
        """The model of a GPU, or the word cpu."""
        if self.name == "cpu":
            return "cpu"
        return self.xp.cuda.runtime.getDeviceProperties(self.xp.cuda.Device().id)["name"].decode()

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
def _missing_gpu() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return f"the driver finds no device (status {status})" if status or not count.value else None


@functools.cache
def _missing_software() -> str | None:
    try:
        importlib.import_module("cupy")
        importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        return (
            f"CuPy, cuda-bindings or NVRTC does not load ({error}); "
            "install functrace with its cuda12 or cuda13 extra"
        )
    return None


def why_cuda_is_unusable() -> str | None:
    """The missing part, or None if CUDA works."""
    return _missing_gpu() or _missing_software()


@functools.cache
def _best_device() -> Device:
    if _missing_gpu():
        return CPU
    if reason := _missing_software():
        warnings.warn(f"A GPU is present, but {reason}. Using the CPU.", stacklevel=2)
        return CPU
    return CUDA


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

"""Whether wgpu is usable, asked so that a machine without a GPU need not load it."""

import functools
import glob
import importlib.util
import os
import sys
from typing import Any

from functrace.core.devices import load
from functrace.core.errors import DeviceError, located

_NATIVE = "functrace.kernels.backends.wgpu.native"
_DEVICE_FILES = "/dev/dri/renderD*", "/dev/nvidia[0-9]*", "/dev/dxg"
_FORKED = (
    "this process was forked from one that had loaded its driver, which does not survive a fork; "
    'start processes with the "spawn" method'
)

is_forked = False  # from a process that had loaded the driver, any call into which would hang


def _after_fork() -> None:
    global is_forked
    is_forked = is_loaded()


def is_loaded() -> bool:
    return _NATIVE in sys.modules


def is_installed() -> bool:
    found = importlib.util.find_spec("wgpu")
    return bool(found and found.origin)  # any folder of that name is a namespace package


@functools.cache
def _best_adapter() -> Any:
    return load(f"{_NATIVE}:best_adapter")() if is_installed() else None


def why_wgpu_is_unusable() -> str | None:
    if is_forked:
        return _FORKED
    if _best_adapter() is not None:
        return None
    if not is_installed():
        return "it is not installed; install functrace with the extra `wgpu`"
    wanted = os.environ.get("WGPU_ADAPTER_NAME")
    which = f" whose name has WGPU_ADAPTER_NAME={wanted!r}" if wanted else ""
    return f"it finds no Vulkan, Metal or DirectX 12 adapter{which}; is a driver installed?"


@functools.cache
def has_hardware() -> bool:
    """Whether there is an adapter that is not a software driver."""
    if is_forked or sys.platform == "linux" and not any(map(glob.glob, _DEVICE_FILES)):
        return False
    return _best_adapter() is not None and not _best_adapter().is_software


def chosen_adapter() -> Any:
    if reason := why_wgpu_is_unusable():
        raise DeviceError(located(f"wgpu cannot be used, as {reason}."))
    return _best_adapter()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

"""Sharing a host's cores and GPUs among the processes that run on it."""

import ctypes
import importlib
import math
import os
from collections.abc import Sequence

from functrace.core.devices import has_started_cuda
from functrace.core.errors import DeviceError, located
from functrace.core.settings import SETTINGS, config

# What libraries that have not been loaded yet will read.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def share_of_cores(mine: set[int], on_host: Sequence[set[int]], quota: float = math.inf) -> int:
    """Each core is divided among the processes that may use it, which a launcher may have bound."""
    share = sum(1 / sum(core in cores for cores in on_host) for core in mine)
    return max(int(min(share, quota / len(on_host)) + 1e-6), 1)


def limit_threads(count: int) -> None:
    """For our kernels and for BLAS, unless the user has chosen a number."""
    is_default = config.num_threads == SETTINGS["num_threads"].default
    if is_default and "FUNCTRACE_NUM_THREADS" not in os.environ:
        config.update("num_threads", count)
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(config.num_threads)))
        importlib.import_module("threadpoolctl").threadpool_limits(config.num_threads)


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
    if has_started_cuda():
        problem = "distributed.initialize() cannot choose this process's GPU, as one is in use."
        raise DeviceError(located(problem, "Call it before making any array."))
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]

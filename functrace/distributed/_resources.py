"""Sharing a host's cores among the processes that run on it."""

import importlib
import math
import os
from collections.abc import Sequence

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

"""Sharing a host's cores among the processes that run on it."""

import importlib
import math
import os
from collections.abc import Sequence
from typing import Any

from functrace.core.resources import allowed_cores, processor_quota
from functrace.core.settings import SETTINGS, config
from functrace.distributed._waiting import Waiter

# What libraries that have not been loaded yet will read.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def share_of_cores(mine: set[int], on_host: Sequence[set[int]], quota: float = math.inf) -> int:
    """Each core is divided among the processes that may use it, which a launcher may have bound."""
    share = sum(1 / sum(core in cores for cores in on_host) for core in mine)
    return max(int(min(share, quota / len(on_host)) + 1e-6), 1)


def divide_cores(mpi: Any, host: Any, lends: bool) -> Waiter:
    """Limit our kernels and BLAS to this process's share, unless the user has chosen a number.

    `host` has the processes of this machine. If all `lends`, those that wait lend their shares.
    """
    cores, quota, waiter = allowed_cores(), processor_quota(), Waiter()
    share = share_of_cores(cores, on_host := host.allgather(cores), quota)
    is_default = config.num_threads == SETTINGS["num_threads"].default
    if is_ours := is_default and "FUNCTRACE_NUM_THREADS" not in os.environ:
        config.update("num_threads", share)
    if not any(name in os.environ for name in _THREAD_VARIABLES):
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(config.num_threads)))
        importlib.import_module("threadpoolctl").threadpool_limits(config.num_threads)
    has_own_cores = host.size <= min(len(set().union(*on_host)), quota)
    if all(host.allgather(lends and is_ours and has_own_cores)):
        waiter.pool_cores(mpi, host.Split(on_host.index(cores)), share)
    return waiter

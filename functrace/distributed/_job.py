"""Joining an MPI job and leaving it. A fault in one process must end the rest, not hang them."""

import atexit
import faulthandler
import importlib
import os
import sys
import time
from typing import Any, NoReturn

import numpy as np

from functrace.core.axes import HOST_LINK, NCCL_LINK, Pattern, bindings, set_world
from functrace.core.devices import load
from functrace.core.errors import ShapeError, located
from functrace.core.settings import config
from functrace.distributed import _resources
from functrace.distributed._heartbeat import Heartbeat
from functrace.distributed._store import Store
from functrace.distributed._watchdog import Watchdog
from functrace.distributed._world import MpiWorld
from functrace.kernels.backends.cuda.probe import take_gpu, why_cuda_is_unusable

# What launchers put in the environment. MPI's own come first, as they may run inside Slurm's.
_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PALS_RANKID")
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS_ON_HOST = (
    "MPI_LOCALRANKID",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
_CAN_USE_NCCL = "functrace.kernels.backends.cuda.vendor.nccl:can_join"
_STANDARD_ERROR = 2
_TIME_TO_FORWARD_OUTPUT = 0.3  # an abort drops what the launcher has not yet passed on


class _Threads:
    """What a job of several processes does in the background, if its MPI library allows threads."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        hosts = mpi.COMM_WORLD.allgather(mpi.Get_processor_name())
        silent = lambda k: _abort(mpi, f"had no sign of process {k} on {hosts[k]} for {timeout} s")
        self.heartbeat = Heartbeat(mpi, mpi.COMM_WORLD.Dup(), timeout, silent)
        self.store = Store(mpi, mpi.COMM_WORLD.Dup())


_background: list[_Threads] = []
_watchdogs: list[Watchdog] = []


def shared_store() -> Store | None:
    """None in a job of one process, or if its MPI library allows only one thread."""
    return _background[0].store.opened() if _background else None


class _Alone:
    """The world of a script that no launcher started."""

    rank, size, link = 0, 1, HOST_LINK

    def among(self, ranks: tuple[int, ...]) -> "_Alone":
        return self

    def require_agreement(self, pattern: Pattern | None, what: str) -> None:
        pass

    def exchange(self, pattern: Pattern, what: str, sent: np.ndarray, received: np.ndarray) -> None:
        raise AssertionError("the collectives of one process are array operations")


def _from_launcher(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if name in os.environ), None)


def _is_launched() -> bool:
    has_peers = (_from_launcher(_SIZES) or 1) > 1
    return has_peers or _from_launcher(_RANKS) is not None or "mpi4py.MPI" in sys.modules


def _wait_for_all_processes(seconds: float) -> Any:
    """Start MPI, and return mpi4py's module."""
    # Some launchers let MPI wait for ever for a process that failed before it came this far. MPI
    # holds the interpreter meanwhile, so only this watchdog, which prints the stack, can end it.
    faulthandler.dump_traceback_later(seconds, file=_STANDARD_ERROR, exit=True)
    try:
        importlib.import_module("threadpoolctl")
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            located(
                f"This process was launched as part of an MPI job, but: {error}.",
                "Install functrace with its mpi extra, which brings mpi4py. That needs an MPI "
                "library: the cluster's own, or `pip install mpich`.",
            )
        ) from None
    finally:
        faulthandler.cancel_dump_traceback_later()


def _dismiss_watchdog() -> None:
    while _watchdogs:
        _watchdogs.pop().dismiss()


def _abort(mpi: Any, reason: str) -> NoReturn:
    sys.stdout.flush()
    rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    print(f"functrace: process {rank} of {size} {reason}; ending the job.", file=sys.stderr)
    sys.stderr.flush()
    _dismiss_watchdog()
    time.sleep(_TIME_TO_FORWARD_OUTPUT)
    mpi.COMM_WORLD.Abort(1)
    os._exit(1)


def _end_job_on_faults(mpi: Any) -> None:
    report, owner = sys.excepthook, os.getpid()

    def on_error(kind: type[BaseException], *details: Any) -> None:
        try:
            report(kind, *details)
        finally:
            if os.getpid() == owner and not mpi.Is_finalized():
                _abort(mpi, f"raised {kind.__name__}")

    def on_exit() -> None:
        if os.getpid() == owner and not mpi.Is_finalized():
            try:
                shutdown()
            except ShapeError:
                _abort(mpi, "ended while others wait for it in a collective")
        _dismiss_watchdog()

    world = mpi.COMM_WORLD
    name = f"process {world.rank} of {world.size} (pid {owner} on {mpi.Get_processor_name()})"
    _watchdogs.append(Watchdog(f"functrace: {name} was killed or has crashed; ending the job."))
    sys.excepthook = on_error
    atexit.register(on_exit)


def _join(gpu: int | None, seconds: float, heartbeat_seconds: float) -> MpiWorld:
    # An MPI library that knows of CUDA may start it, so the GPU is chosen first if possible.
    gpu = _from_launcher(_RANKS_ON_HOST) if gpu is None else gpu
    if gpu is not None:
        take_gpu(gpu)
    mpi = _wait_for_all_processes(seconds)
    if mpi.COMM_WORLD.size == 1 and (launched := _from_launcher(_SIZES) or 1) > 1:
        problem = f"The launcher started {launched} processes, but MPI sees each one as alone."
        remedy = "Use the mpiexec of the library that mpi4py loads, or srun --mpi=pmi2 or pmix."
        raise RuntimeError(located(problem, remedy))
    if mpi.COMM_WORLD.size > 1:
        _end_job_on_faults(mpi)
    host = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED)
    if gpu is None:
        take_gpu(host.rank)
    is_alone = mpi.COMM_WORLD.size == 1
    has_gpu = not is_alone and config.device in (None, "cuda") and not why_cuda_is_unusable()
    waiter = _resources.divide_cores(mpi, host, lends=not has_gpu)
    host.Free()
    # A communicator of our own keeps these messages apart from the script's.
    world = MpiWorld(mpi, mpi.COMM_WORLD.Dup(), HOST_LINK, waiter)
    if not is_alone and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
        _background.append(_Threads(mpi, heartbeat_seconds))
    if all(mpi.COMM_WORLD.allgather(has_gpu)) and load(_CAN_USE_NCCL)([0], world):
        world.link = NCCL_LINK
    return world


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Any = None,
    *,
    initialization_timeout: float = 300,
    heartbeat_timeout_seconds: float = 300,
) -> None:
    """Join the MPI job: `devices()` then spans it, as does the axis name "processes".

    Call it before making any array. Each process takes its share of its host's cores, and one GPU:
    the next in turn, or the one numbered in `local_device_ids`. From then on, an unhandled error in
    any process ends the job. So does one that has not called this within `initialization_timeout`
    seconds, or that is silent for `heartbeat_timeout_seconds`. A second call does nothing.

    The launcher connects the processes, so `coordinator_address` has no use, and `num_processes`
    and `process_id` are only checked against it.
    """
    if not is_initialized():
        gpus = [] if local_device_ids is None else np.ravel(local_device_ids).tolist()
        if len(gpus) > 1:
            problem = f"local_device_ids={local_device_ids}, but a process uses one GPU."
            raise ValueError(located(problem, "Launch one process for each."))
        if gpus and not _is_launched():
            take_gpu(gpus[0])
        gpu = gpus[0] if gpus else None
        timeouts = initialization_timeout, heartbeat_timeout_seconds
        set_world(_join(gpu, *timeouts) if _is_launched() else _Alone())
    world = bindings.world
    assert world
    if num_processes not in (None, world.size) or process_id not in (None, world.rank):
        problem = (
            f"num_processes={num_processes} and process_id={process_id} were given, "
            f"but this is process {world.rank} of {world.size}."
        )
        raise ValueError(located(problem, "Start the job with `mpiexec -n N python script.py`."))


def is_initialized() -> bool:
    """Whether `initialize` has been called, and `shutdown` has not."""
    return bindings.world is not None


def shutdown() -> None:
    """Wait for the other processes, and unbind "processes". This also happens at exit."""
    world = bindings.world
    set_world(None)
    if isinstance(world, MpiWorld):
        world.require_agreement(None, "has ended")
    while _background:
        threads = _background.pop()
        threads.heartbeat.close()
        threads.store.close()

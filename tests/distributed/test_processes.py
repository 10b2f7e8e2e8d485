"""Jobs under a real mpiexec, on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

import functrace as ft
from functrace.core.devices import why_cuda_is_unusable
from functrace.distributed import _resources

from ..test_top_level import ROOT, run_python
from . import member

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
needs_gpu = pytest.mark.skipif(bool(why_cuda_is_unusable()), reason="not run, as there is no GPU")


def launch(count, *arguments, device="cpu"):
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, "FUNCTRACE_DEVICE": device}
    environment.pop("FUNCTRACE_NUM_THREADS", None)
    command = [MPIEXEC, "-n", str(count), sys.executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment, cwd=ROOT, text=True, **pipes)


def finish(job):
    try:
        return job.communicate(timeout=300)[0]
    finally:
        job.terminate()  # the launcher passes this on


def assert_members_pass(count, *names, device="cpu"):
    output = finish(job := launch(count, "-m", member.__name__, *names, device=device))
    assert job.returncode == 0 and output.count(f"of {count} is done") == count, output


@needs_mpi
@pytest.mark.parametrize(("count", "cases"), [(2, "compiled"), (3, "eager")])
def test_processes_match_one_process(count, cases, pytestconfig):
    every = ["eager", "compiled"] if pytestconfig.getoption("thorough") else [cases]
    others = "training", "special_values", "order", "disagreements", "resources"
    assert_members_pass(count, *every, *others)


@needs_mpi
@needs_gpu
def test_two_processes_share_a_gpu():
    names = "training", "special_values", "order", "on_the_gpu", "compiled"
    assert_members_pass(2, *names, device="cuda")


@needs_mpi
@pytest.mark.parametrize(
    ("fault", "messages"),
    [
        ("one_raises", ["ZeroDivisionError: division", "process 1 of 2 raised ZeroDivisionError"]),
        ("one_leaves", ["ending the job"]),
        ("one_dies", ["9"]),
    ],
)
def test_a_fault_in_one_process_ends_the_job(fault, messages):
    output = finish(job := launch(2, "-m", member.__name__, fault))
    assert job.returncode and "is done" not in output
    assert all(message in output for message in messages), output


def test_with_no_launcher_the_world_has_one_member():
    ft.distributed.initialize()
    try:
        assert (ft.distributed.process_index(), ft.distributed.process_count()) == (0, 1)
        member.eager()
        member.special_values()
        with pytest.raises(ValueError, match="this is process 0 of 1"):
            ft.distributed.initialize(num_processes=2)
    finally:
        ft.distributed.shutdown()
    assert not ft.distributed.is_initialized()


def test_under_a_launcher_mpi4py_is_required(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    monkeypatch.setenv("PMI_RANK", "0")
    with pytest.raises(ImportError, match="mpi extra"):
        ft.distributed.initialize()


@needs_mpi
def test_a_launcher_that_mpi_does_not_know(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    result = run_python("-c", "import functrace; functrace.distributed.initialize()")
    assert result.returncode and "started 2 processes" in result.stderr


def test_cores_are_shared_among_those_that_may_use_them():
    first, second = set(range(8)), set(range(8, 16))
    assert _resources.share_of_cores(first, [first] * 3) == 2
    assert _resources.share_of_cores(first, [first, second, first, second]) == 4
    assert _resources.share_of_cores({0}, [{0}] * 2) == 1


@pytest.mark.parametrize(("listed", "expected"), [(None, "1"), ("4,6,7", "7"), ("3", "3")])
def test_gpus_are_dealt_in_turn(monkeypatch, listed, expected):
    environment = {"CUDA_VISIBLE_DEVICES": listed} if listed else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(_resources, "_installed_gpus", lambda: 4)
    monkeypatch.setattr(_resources, "has_started_cuda", lambda: False)
    with ft.default_device(None):
        _resources.take_gpu(5)
        assert environment == {"CUDA_VISIBLE_DEVICES": expected}
        environment.clear()
        monkeypatch.setattr(_resources, "has_started_cuda", lambda: True)
        with pytest.raises(ft.errors.DeviceError, match="before making any array"):
            _resources.take_gpu(5)

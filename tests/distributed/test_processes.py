"""Jobs under a real mpiexec, on this machine."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest

import functrace as ft
from functrace.distributed import _resources
from functrace.kernels.backends.cuda import probe
from functrace.kernels.backends.cuda.vendor import nccl
from tests.distributed import cases, kill_and_resume, member
from tests.support.backends import needs_gpu
from tests.support.processes import ROOT, run_python

MPIEXEC = shutil.which("mpiexec", path=os.path.dirname(sys.executable)) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)
QUICK_CHECKS = {
    2: ["control_flow", "order", "disagreements", "resources", "short_integers", "lending"],
    3: ["each_kind", "in_pieces", "through_a_window", "special_values", "higher_derivatives"],
}
ON_A_MESH = ["training_on_a_mesh", "pmap_over_all_devices", "checkpoint_on_another_mesh"]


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
    assert "functrace: process" not in output


@needs_mpi
@pytest.mark.parametrize("count", QUICK_CHECKS)
def test_processes_match_one_process(count, pytestconfig):
    every = ["eager", "compiled", *QUICK_CHECKS[2], *QUICK_CHECKS[3]]
    names = every if pytestconfig.getoption("thorough") else QUICK_CHECKS[count]
    assert_members_pass(count, "training", *names)


@needs_mpi
def test_a_mesh_spans_processes(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("CHECKPOINT", str(tmp_path / "run"))
    more = ["collectives_on_a_mesh", "control_flow_on_a_mesh"] * pytestconfig.getoption("thorough")
    assert_members_pass(
        2, *ON_A_MESH, *more, "missed_collectives", "shared_keys", "two_devices_each", *ON_A_MESH
    )


@needs_mpi
@needs_gpu
def test_two_nccl_ranks_share_a_gpu(tmp_path, monkeypatch):
    """With a host name each, NCCL lets them use one card, and connects them over loopback."""
    if not nccl.can_join([0], None):
        pytest.skip("needs NCCL")
    for name, value in {"CHECKPOINT": tmp_path / "run", "NCCL_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    names = "over_nccl", "order", "collectives_on_a_mesh", "control_flow_on_a_mesh", *ON_A_MESH
    names += ("missed_collectives",)
    assert_members_pass(2, "--as-hosts", *names, device="cuda")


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
        ("one_leaves", ["Process 1 has ended", "ending the job"]),
        ("one_freezes", ["no sign of process 1 on", "ending the job"]),
    ],
)
def test_a_fault_in_one_process_ends_the_job(fault, messages):
    output = finish(job := launch(2, "-m", member.__name__, fault))
    assert job.returncode and "is done" not in output
    assert all(message in output for message in messages), output


@needs_mpi
def test_nobody_waits_for_ever_for_a_process_that_never_joins():
    script = "import functrace; functrace.distributed.initialize(initialization_timeout=1)"
    output = finish(job := launch(1, "-c", script, ":", "-n", 1, sys.executable, "-c", "1 / 0"))
    assert job.returncode and "ZeroDivisionError" in output


@needs_mpi
def test_a_killed_job_ends_at_once_and_its_checkpoint_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", path := str(tmp_path / "run.safetensors"))
    output = finish(job := launch(2, "-m", member.__name__, "with_checkpoints"))
    assert time.time() - float(re.search(r"killed at (\S+)", output)[1]) < 10
    assert job.returncode and "signal 9" in output and ft.load(path)["step"] == 4
    # Open MPI's launcher gives the rank itself.
    assert set(re.findall(r"(?:functrace: process|process rank) (\d)", output)) == {"1"}, output
    assert_members_pass(2, "with_checkpoints")
    params, xs, ys = member.small_problem()
    for x, y in zip(xs, ys):
        params = member.descend(params, ft.grad(member.loss_of_batch)(params, x, y))
    cases.assert_same(
        ft, ft.load(path, like={"params": params, "step": np.int32(0)})["params"], params
    )


@needs_mpi
@pytest.mark.parametrize("count", [2, 3])
def test_the_example_matches_training_on_whole_batches(count, tmp_path, monkeypatch, thorough):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example, path = importlib.import_module("data_parallel"), tmp_path / "run.safetensors"
    options = "--steps", 3, "--batch", 2, "--checkpoint", path
    output = finish(job := launch(count, example.__file__, *options))
    assert job.returncode == 0, output

    model, optimizer = example.model, example.model.make_optimizer(3)
    text = model.read_text()
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    cuts = [rank * len(text) // count for rank in range(1, count)]
    run = example.starting_point(len(alphabet), optimizer)
    params, state, gradient = run["params"], run["state"], ft.jit(ft.grad(model.loss_fn))
    for step in range(3):
        key = ft.random.fold_in(run["key"], step)
        batches = [
            model.random_batch(ft.random.fold_in(key, rank), ft.device_put(shard), 2)
            for rank, shard in enumerate(np.split(tokens, cuts))
        ]
        updates, state = optimizer.update(gradient(params, np.concatenate(batches)), state, params)
        params = ft.optim.apply_updates(params, updates)
    saved = ft.load(path, like=run)
    # Adam's moments are the gradients' own. Its steps magnify the rounding of tiny ones.
    cases.assert_same(ft, saved["state"], state)
    for found, expected in zip(*map(ft.tree.leaves, (saved["params"], params))):
        assert abs(found - expected).mean() < 1e-6


@needs_mpi
def test_the_mesh_example_resumes_on_another_mesh_after_a_kill(tmp_path, monkeypatch, thorough):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    kill_and_resume.check([MPIEXEC, "-n", 2], tmp_path)


def test_with_no_launcher_the_world_has_one_member():
    ft.distributed.initialize()
    try:
        assert (ft.distributed.process_index(), ft.distributed.process_count()) == (0, 1)
        member.each_kind()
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
    assert _resources.share_of_cores(first, [first] * 2, quota=4.5) == 2


@pytest.mark.parametrize(("listed", "expected"), [(None, "1"), ("4,6,7", "7"), ("3", "3")])
def test_gpus_are_dealt_in_turn(monkeypatch, listed, expected):
    environment = {"CUDA_VISIBLE_DEVICES": listed} if listed else {}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(probe, "_installed_gpus", lambda: 4)
    monkeypatch.setattr(probe, "driver_status", status := functools.cache(lambda: 0))
    with ft.default_device(None):
        probe.take_gpu(5)
        assert environment == {"CUDA_VISIBLE_DEVICES": expected}
        environment.clear()
        status()  # CUDA starts
        with pytest.raises(ft.errors.DeviceError, match="before making any array"):
            probe.take_gpu(5)

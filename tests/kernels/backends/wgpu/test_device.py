"""Choosing the device, moving data, queueing work, and what happens when something fails."""

import gc
import os
import pickle
import signal
import threading
import time
import types
from unittest import mock

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core import devices
from functrace.kernels.backends.wgpu import probe
from functrace.kernels.backends.wgpu.device import WGPU
from tests.support.processes import posix, run_python

X = np.arange(4000, dtype=np.float32).reshape(40, 100)
scale = ft.jit(lambda x, rate: x * rate)


def submissions(function, *arguments):
    WGPU.synchronize()
    before = WGPU._queue.submissions
    ft.block_until_ready(function(*arguments))
    return WGPU._queue.submissions - before


def test_its_names():
    for name in "wgpu", "vulkan", "metal":
        with ft.config.override("device", name):
            assert ft.devices() == ft.devices(name) == [WGPU] and jnp.ones(2).device is WGPU
    assert ft.default_backend() == WGPU.platform == "wgpu" and WGPU.warp_size in 2 ** np.arange(8)
    assert probe.chosen_adapter().name in WGPU.device_kind
    assert pickle.loads(pickle.dumps(WGPU)) is WGPU
    by_device = ft.jit(lambda x: lax.platform_dependent(x, wgpu=jnp.negative, default=jnp.abs))
    assert [by_device(ft.device_put(2, place)).item() for place in ("wgpu", "cpu")] == [-2, 2]


@pytest.mark.parametrize("is_software", [False, True])
def test_only_hardware_is_chosen_unasked(is_software, monkeypatch):
    monkeypatch.setattr(probe.chosen_adapter(), "is_software", is_software)
    monkeypatch.setattr(probe, "_DEVICE_FILES", [os.devnull])
    monkeypatch.setattr(probe, "has_hardware", probe.has_hardware.__wrapped__)
    with mock.patch.object(type(devices.listed_device("cuda")), "is_candidate", lambda _: False):
        assert devices._best_device.__wrapped__() is (devices.CPU if is_software else WGPU)


def test_transfers_reuse_their_staging_buffers():
    data = np.random.default_rng(0).integers(0, 256, (1 << 23) + 1001, np.uint8)
    samples = data, data[:17], data[:3], data[:0], X.T[::-1], X.astype(jnp.bfloat16)
    counts = []
    for _ in range(5):
        for x in samples:
            np.testing.assert_array_equal(ft.device_get(ft.device_put(x)), x, strict=True)
        counts.append(WGPU.memory_stats()["pinned_allocations"])
    assert counts[-2] == counts[-1]


def test_an_upload_has_read_its_source_when_it_returns():
    batch, results = np.zeros(5000, np.float32), []
    for number in range(8):
        batch[:] = number
        results.append(scale(batch, float(number)))
    assert [np.unique(x).tolist() for x in results] == [[number**2] for number in range(8)]


def test_a_call_with_a_new_scalar_is_one_submission_and_no_transfer():
    x, layers = jnp.array(X), ft.jit(lambda x, rate: ((x * rate) @ x.T).sum(0) + rate)
    layers(x, 1.0)
    uses = WGPU.memory_stats()["pinned_uses"]
    assert submissions(layers, x, 2.0) == 1 and WGPU.memory_stats()["pinned_uses"] == uses


def test_a_burst_of_short_calls_shares_submissions_and_starts_unasked(monkeypatch):
    def calls(x):
        for _ in range(20):
            x = scale(x, 2.0)
        return x

    one, queue = jnp.ones(()), WGPU._queue
    assert calls(one) == 2**20
    monkeypatch.setattr("functrace.kernels.backends.wgpu.queue._BURST", 0.2)  # for a busy host
    monkeypatch.setattr(queue, "_burst", (0.0, 0))
    assert submissions(calls, one) < 5
    result, deadline = calls(one), time.monotonic() + 60
    while queue._encoder is not None or queue._unsent:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert result == 2**20


def test_an_interrupted_submission_loses_no_earlier_result(monkeypatch):
    x = jnp.array(X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WGPU._queue.connection, "guarded", mock.Mock(side_effect=KeyboardInterrupt))
        patch.setattr(WGPU._queue, "end_call", lambda: None)
        doubled = scale(x, 2.0)
        doubled.block_until_ready()
    np.testing.assert_array_equal(doubled, 2 * X)


def test_a_long_loop_is_several_submissions(monkeypatch):
    monkeypatch.setattr("functrace.kernels.backends.gpu.persistent._MAX_STEPS", 0)
    step = lambda k, x: jnp.roll(x, 1) + k
    x, loop = jnp.array(X.ravel()), ft.jit(lambda x: lax.fori_loop(0, 400, step, x))
    np.testing.assert_array_equal(loop(x), np.roll(X.ravel(), 400) + sum(range(400)))
    assert 2 < submissions(loop, x) < 20


def test_a_scans_stacked_results_keep_their_memory_through_the_loop():
    step = lambda _, x: (None, jnp.sort(x + 1)[-6:])
    found = ft.jit(lambda x: lax.scan(step, None, x)[1].T)(X[:3, :40])
    np.testing.assert_array_equal(found, X[:3, 34:40].T + 1)


def test_an_array_is_ready_before_later_work_is():
    spin = ft.jit(lambda x: lax.fori_loop(0, 500_000, lambda _, y: y * y * 0.5 + 0.25, x))
    ft.block_until_ready(spin(scale(jnp.ones(()), 0.5)))

    def is_overtaken():
        late = spin(early := scale(jnp.ones(()), 0.5))
        while not early.is_ready():
            pass
        was_ready = late.is_ready()
        assert late.block_until_ready().is_ready()
        return not was_ready

    assert any(is_overtaken() for _ in range(5))  # a busy host may miss the moment


def test_memory_is_counted_and_given_back():
    gc.collect()
    WGPU.release_memory()
    before, x = WGPU.memory_stats(), ft.device_put(np.ones(1 << 20, np.float32))
    assert WGPU.memory_stats()["bytes_in_use"] == before["bytes_in_use"] + x.nbytes
    cycle = [x]
    cycle.append(cycle)
    del x, cycle
    gc.collect()
    assert WGPU.memory_stats()["bytes_idle"] == 1 << 22
    assert ft.device_get(ft.device_put(np.full(1 << 20, 2, np.float32))).sum() == 2 << 20
    WGPU.release_memory()
    assert WGPU.memory_stats()["bytes_reserved"] == before["bytes_reserved"]


def test_threads_and_callbacks_share_the_queue():
    sorting = lambda x: np.sort(ft.device_get(scale(x, -1.0)))
    function, results = ft.jit(lambda x: ft.pure_callback(sorting, x, x + 1) * 2), {}

    def work(number):
        with ft.default_device("wgpu"):
            results[number] = [np.asarray(function(X + number)) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    for number in range(3):
        np.testing.assert_array_equal(results[number], [-2 * (X + number + 1)[:, ::-1]] * 5)


def test_the_disk_cache_skips_the_passes(tmp_path):
    def fresh():
        step = lambda k, x: lax.cond(x.sum() > 0, lambda: -jnp.roll(x, 1), lambda: x + k)
        return ft.jit(lambda x: lax.fori_loop(0, 3, step, x))(X)

    with ft.config.override("cache_dir", tmp_path):
        first = fresh()
        with mock.patch("functrace.kernels.runtime.executable.compile_to_plan", None):
            np.testing.assert_array_equal(fresh(), first)
    np.testing.assert_array_equal(first, 3 - np.roll(X, 1))


def test_it_agrees_with_the_other_back_ends():
    names = ["cpu-eager", "wgpu-eager", "wgpu"]
    gradient = ft.grad(lambda x: jnp.tanh(x / 4000).sum())
    assert ft.testing.assert_backends_agree(gradient, X, backends=names) == names


def test_running_out_of_memory_is_an_error_to_go_on_from():
    with pytest.raises(MemoryError, match=r"Cannot allocate .* on the GPU"):
        ft.jit(lambda: jnp.zeros(1 << 40))()
    assert scale(2.0, 3.0) == 6


def test_the_drivers_refusal_of_memory_is_a_memory_error(monkeypatch):
    from functrace.kernels.backends.wgpu import native

    def refusing(device, descriptor):
        text = native.ffi.new("char[]", b"Validation Error: Not enough memory left.")
        message = types.SimpleNamespace(data=text, length=len(text) - 1)
        native.connection()._note_error(device, native.lib.WGPUErrorType_Validation, message)
        return create(device, descriptor)

    create = native.lib.wgpuDeviceCreateBuffer
    with monkeypatch.context() as patch:
        patch.setattr(native, "lib", mock.Mock(wraps=native.lib, wgpuDeviceCreateBuffer=refusing))
        with pytest.raises(MemoryError, match="Cannot allocate"):
            WGPU.allocate(7_654_321)
    assert scale(2.0, 3.0) == 6


def test_a_shader_that_does_not_compile(monkeypatch):
    monkeypatch.setattr("functrace.kernels.backends.wgpu.codegen.linker._ZERO", "")
    error = pytest.raises(ft.errors.DeviceError, match=r"(?s)does not compile.*zero")
    with ft.config.override("cache_dir", None), error:
        ft.jit(lambda x: x - 17)(X)
    assert scale(2.0, 3.0) == 6


@posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error():
    x = scale(X, 2.0)
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            uses = x.tolist, x.is_ready, x.block_until_ready, lambda: scale(x, 2.0), ft.devices
            for use in *uses, lambda: x + x, WGPU.release_memory:
                with pytest.raises(ft.errors.DeviceError, match="forked"):
                    use()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and x[1, 0] == 200


def test_no_adapter(monkeypatch):
    monkeypatch.setenv("WGPU_ADAPTER_NAME", "no such card")
    monkeypatch.setattr(probe, "_best_adapter", probe._best_adapter.__wrapped__)
    with pytest.raises(ft.errors.DeviceError, match=r"finds no Vulkan.*no such card"):
        ft.devices("wgpu")


LOSING = """
import functrace as ft, numpy as np
from functrace.kernels.backends.wgpu.native import Connection, connection, lib
{}
double = ft.jit(lambda x: x * 2)
x = double(ft.device_put(np.ones(99, np.float32), "wgpu")).block_until_ready()
lib.wgpuDeviceDestroy(connection().device)
for use in lambda: double(x).tolist(), x.tolist, x.block_until_ready, lambda: x + 1, x.is_ready:
    try:
        use()
    except ft.errors.DeviceError as error:
        print("was lost" in str(error))
"""
DEAF = "Connection._note_loss = Connection._note_error = lambda *_: None"


@pytest.mark.parametrize(
    "setup",
    [pytest.param("", marks=pytest.mark.rotating(2)), pytest.param(DEAF, marks=posix)],
    ids=["known beforehand", "found by a submission"],
)
def test_a_lost_device(setup):
    result = run_python("-c", LOSING.format(setup), timeout=120)
    assert (result.returncode, result.stdout.split()) == (0, ["True"] * 5), result.stderr
    assert ("wgpuQueueSubmit" in result.stderr) == bool(setup)

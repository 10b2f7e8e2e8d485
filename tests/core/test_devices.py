"""Choosing a device, moving data to and from it, its memory, and comparing and timing."""

import concurrent.futures
import functools
import sys
import time
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import testing
from functrace.core import devices
from functrace.kernels.backends.cuda import probe
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.backends.cuda.scope import GpuScope
from tests.support.backends import needs_gpu, on_each_device, slowly
from tests.support.gpu_interpreter import simulating
from tests.support.processes import run_python


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


@on_each_device
@pytest.mark.parametrize("size", [0, 1, 3, 5, 8, 9, 4097, 20_001, (1 << 18) + 1, (9 << 20) + 3])
def test_every_size_makes_the_round_trip(device, size):
    values = random_bytes(size)
    x = ft.device_put(values, device)
    assert x.device.name == device
    np.testing.assert_array_equal(ft.device_get(x), values)
    np.testing.assert_array_equal(ft.device_put(x[::-2], "cpu"), values[::-2])
    strided = ft.device_put(values, "cpu")[1::3]
    np.testing.assert_array_equal(ft.device_put(strided, device), values[1::3])


@on_each_device
def test_scalars_of_every_type_arrive_whole(device):
    kinds = [bool, np.int8, np.float16, ml_dtypes.bfloat16, np.int64, np.float64, np.complex128]
    with ft.default_device(device), ft.enable_x64():
        for kind in kinds:
            value = np.array(-77.1).astype(kind)
            assert np.asarray(ft.jit(lambda x: x)(value)).tobytes() == value.tobytes()
        key = ft.device_put(ft.random.key(-5), "cpu")
        assert ft.device_put(ft.device_put(key, device), "cpu") == key


@on_each_device
@pytest.mark.parametrize("size", [2, 1000, 50_000, 3 << 20])
def test_a_batch_may_be_overwritten_as_soon_as_the_call_returns(device, size):
    batch, results = np.zeros(size, np.float32), []
    increment = ft.jit(lambda x: x + 1)
    with ft.default_device(device):
        increment(batch)
        if device == "cuda":
            slowly(jnp.zeros(1))  # the GPU is now behind the host
        for number in range(6):
            batch[:] = number
            results.append(increment(batch if number % 2 else ft.device_put(batch)))
    assert [np.unique(x).tolist() for x in results] == [[number + 1] for number in range(6)]


@needs_gpu
def test_an_array_is_ready_before_later_work_is():
    ft.block_until_ready(slowly(early := jnp.ones(3) * 2))
    late = slowly(early)
    while not early.is_ready():
        pass
    assert not late.is_ready() and late.block_until_ready().is_ready()


@needs_gpu
def test_calls_and_uploads_do_not_wait_for_the_gpu():
    batch = np.zeros(1 << 18, np.float32)
    scale = ft.jit(lambda x, rate, small: x * rate + small.sum())
    for _ in range(2):
        first = slowly(batch)
        second = scale(batch + 1, 3.0, batch[:64])
        was_ready = first.is_ready()
        assert second.block_until_ready() is second and first.is_ready() and second.is_ready()
    assert not was_ready
    assert first[5] == 1 and second[5] == 3


@needs_gpu
def test_pinned_buffers_are_reused_and_scalars_need_none():
    (gpu,) = ft.devices("cuda")
    batch, scale = random_bytes(100_000), ft.jit(lambda x, rate, count: x * rate + count)
    x = ft.device_put(batch).block_until_ready()
    before = gpu.memory_stats()
    for number in range(5):
        ft.device_put(batch).block_until_ready()
        assert scale(x, number / 2, number)[7] == batch[7] * (number / 2) + number
    after = gpu.memory_stats()
    assert after["pinned_uses"] == before["pinned_uses"] + 5
    assert after["pinned_allocations"] == before["pinned_allocations"]
    assert after["pinned_bytes"] >= batch.nbytes and gpu.warp_size == 32


@on_each_device
def test_transfers_from_several_threads(device):
    def round_trips(seed):
        for size in 4, 5000, 1 << 20, 5 << 20:
            values = random_bytes(size, seed)
            np.testing.assert_array_equal(ft.device_put(values, device), values)

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(round_trips, range(8)))


@on_each_device
def test_idle_memory_is_counted_and_released(device):
    (place,) = ft.devices(device)
    function, size = ft.jit(lambda x: jnp.cumsum(jnp.full(1 << 21, x))[::-1]), 8 << 20
    with ft.default_device(device):
        kept = function(1.0)
        function(2.0)
        before = place.memory_stats()
        place.release_memory()
        after = place.memory_stats()
        assert before["bytes_idle"] - after["bytes_idle"] >= size
        assert kept[0] == 1 << 21 and function(2.0)[0] == 1 << 22
    if device == "cuda":
        assert size <= after["bytes_in_use"] <= after["bytes_reserved"] < before["bytes_reserved"]
        assert after["pinned_bytes"] == 0 and after["bytes_limit"] > 1 << 30
    else:
        assert place.warp_size == 1 and kept.is_ready()


@needs_gpu
def test_an_upload_that_does_not_fit_raises_and_the_process_goes_on():
    vast = jnp.broadcast_to(ft.device_put(np.float32(1), "cpu"), (1 << 42,))
    with pytest.raises(MemoryError, match=r"17,592,186,044,416 bytes .* are held"):
        ft.device_put(vast, "cuda")
    assert ft.device_put(np.arange(5), "cuda").sum() == 10


@needs_gpu
@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
@pytest.mark.parametrize("name", ["negative", "flip", "cumsum"])
def test_eager_work_can_use_the_memory_that_compiled_code_left_idle(name, earlier_calls):
    size, (device,) = (4 << 20) + earlier_calls, ft.devices("cuda")
    work = lambda xp, x: abs(getattr(xp, name)(x))
    x = ft.device_put(values := np.arange(size, dtype=np.int32) % 3, device)
    for _ in range(earlier_calls):  # a repeated call takes a shorter path
        work(jnp, x)
    device.release_memory()
    ft.jit(lambda x: jnp.tile(x, 16))(x)
    pool, ballast = device.xp.get_default_memory_pool(), []
    pool.set_limit(pool.total_bytes())
    try:
        with pytest.raises(MemoryError):
            while True:  # until no gap in CuPy's pool would hold the result
                ballast.append(device.xp.empty(size, np.int32))
        result = work(jnp, x)
        with pytest.raises(MemoryError, match=r"allocating [\d,]+ bytes .*so far: [\d,]+ bytes"):
            jnp.outer(x, x[:1000])
    finally:
        pool.set_limit(0)
    np.testing.assert_array_equal(result, work(np, values))


@needs_gpu
def test_a_large_array_can_be_read_as_python_exits():
    script = "import atexit, functrace.numpy as j; x = j.ones(1 << 22)"
    result = run_python("-c", script + "; atexit.register(lambda: print(int(x.__array__().sum())))")
    assert result.stdout == "4194304\n", result.stderr


@needs_gpu
def test_arrays_on_different_devices():
    here, there = ft.device_put(np.ones(2), "cpu"), ft.device_put(np.ones(2), "cuda")
    for function in jnp.add, ft.jit(jnp.add), lambda *xs: jnp.concatenate(xs), jnp.dot:
        with pytest.raises(
            ft.errors.DeviceError, match=r"(?s)on cpu:0 and .* on cuda:0.*device_put"
        ):
            function(here, there)
    assert (here + np.ones(2)).device.name == ft.jit(jnp.add)(here, 1).device.name == "cpu"
    with ft.default_device("cpu"):
        assert (there + 1).device.name == "cuda" and jnp.ones(2).device.name == "cpu"


class MockDriver(NamedTuple):
    status: int
    version: int = 13_000
    capability: tuple[int, int] = (9, 0)

    def cuInit(self, flags):
        return self.status

    def cuDeviceGetCount(self, count):
        count._obj.value = 1
        return 0

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuDeviceGetAttribute(self, value, number, device):
        value._obj.value = self.capability[number - 75]


@pytest.mark.parametrize(
    ("driver", "missing", "warnings"),
    [
        (None, "no NVIDIA driver", 0),
        (MockDriver(100), "finds no GPU", 0),
        (MockDriver(803), "does not start", 1),
        (MockDriver(0), "CuPy does not load", 1),
        (MockDriver(0, version=12_020), "driver is for CUDA 12.2", 1),
        (MockDriver(0, capability=(6, 1)), "capability is 6.1", 1),
        (MockDriver(0, 12_030, (7, 0)), "too new for compute capability 7.0", 1),
    ],
)
def test_unusable_cuda_names_the_missing_part(driver, missing, warnings, monkeypatch, recwarn):
    cached = (probe, "driver_status"), (probe, "why_cuda_is_unusable"), (devices, "_best_device")
    for module, name in cached:  # forget this machine
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    monkeypatch.setattr(probe, "cuda_driver", lambda: driver)
    nvrtc = mock.Mock(nvrtcGetSupportedArchs=lambda: (0, [75, 90]))
    monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", nvrtc)
    monkeypatch.setitem(sys.modules, "cupy", None if "CuPy" in missing else mock.Mock())
    with ft.default_device(None):
        assert ft.default_backend() == "cpu" and ft.devices()[0].name == "cpu"
    with pytest.raises(ft.errors.DeviceError, match=f"CUDA was asked for, but .*{missing}"):
        ft.device_put(1.0, "cuda")
    assert [missing in str(warning.message) for warning in recwarn] == [True] * warnings


def test_the_gpu_scope_puts_back_the_programs_context_and_stream(monkeypatch):
    current, cupy, driver = {}, mock.MagicMock(), mock.Mock()
    ours, theirs = cupy.cuda.Stream.null, mock.Mock()
    for stream in ours, theirs:
        stream.use = functools.partial(current.update, stream=stream)
    cupy.cuda.get_current_stream = lambda device: current["stream"]
    cupy.cuda.driver.ctxGetCurrent = lambda: current["context"]
    cupy.cuda.driver.ctxSetCurrent = lambda context: current.update(context=context)
    driver.cuDevicePrimaryCtxRetain = lambda context, device: setattr(context._obj, "value", 1)
    monkeypatch.setitem(
        sys.modules, "functrace.kernels.backends.cuda.eager.subnormals", mock.Mock()
    )
    scope, look = GpuScope(cupy, driver), lambda: (current["context"], current["stream"])

    current.update(context=2, stream=theirs)
    seen = scope.inside(lambda: [scope.inside(look), scope.outside(look), look()])
    assert seen == [(1, ours), (2, theirs), (1, ours)]
    with pytest.raises(ZeroDivisionError):
        scope.inside(scope.outside, lambda: 1 / 0)
    assert look() == (2, theirs) and scope.inside(look) == (1, ours)


def test_benchmark_keeps_the_first_call_apart():
    pauses = [0.05]

    def function(x, *, pause):
        time.sleep(pauses.pop() if pauses else pause)
        return x

    timing = testing.benchmark(function, jnp.ones(2), seconds=0.02, pause=0.001)
    assert timing.first_call >= 0.05 and timing.queued >= 0.001 and timing.calls >= 3
    assert 0.001 <= timing.best <= timing.median <= timing.worst and timing.best < 0.05
    assert "first call" in str(timing)


@needs_gpu
def test_benchmark_waits_for_the_gpu():
    timing = testing.benchmark(slowly, jnp.ones(1), seconds=0)
    assert min(timing.best, timing.queued) > 1e-3


def test_backends_agree():
    def function(x, rate):
        return {"norm": jnp.log(x * rate).astype(jnp.bfloat16), "places": jnp.argmax(x)}

    ran = testing.assert_backends_agree(function, np.float32([2, -1, 0, 7]), 0.5)
    assert ran[:3] == ["cpu-eager", "cpu-simd", "cpu-numba"]
    assert ("cuda" in ran) == (not why_cuda_is_unusable())


@pytest.mark.parametrize(
    "change",
    [lambda x: x * 1.001, lambda x: x.astype(int), lambda x: [x], lambda x: x * np.nan],
)
def test_backends_that_disagree_are_caught(change):
    function = lambda x: {"y": x if ft.config.disable_jit else change(x)}
    with pytest.raises(AssertionError, match="cpu-simd and cpu-eager differ in result"):
        testing.assert_backends_agree(function, jnp.ones(2), backends=["cpu-eager", "cpu-simd"])
    with pytest.raises(ValueError, match="two or more"):
        testing.assert_backends_agree(function, jnp.ones(2), backends=["cpu-eager", "tpu"])


def test_a_gradient_is_computed_where_its_argument_lies():
    x = ft.device_put(np.float32([1, 2]), cpu := ft.devices("cpu")[0])
    with simulating(), ft.config.override("device", "simulated"):
        for f in (lambda x: jnp.sin(x).sum()), (lambda x: ft.jit(jnp.sin)(x).sum()):
            gradient = ft.grad(f)(x)
            assert gradient.device is cpu
            np.testing.assert_allclose(gradient, np.cos([1, 2]), 1e-6)

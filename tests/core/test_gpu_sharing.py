"""Sharing a GPU with a program that has streams, contexts, allocators and arrays of its own."""

import concurrent.futures
import contextlib
import ctypes

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.probe import cuda_driver
from tests.support.backends import needs_gpu, slowly
from tests.support.processes import run_python

pytestmark = needs_gpu
VALUES = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture
def cupy():
    return CUDA.xp


def delay(cupy):
    """Keep CuPy's current stream busy for about 50 ms."""
    source = "for (long long start = clock64(); clock64() - start < 100000000;); y = 0"
    cupy.ElementwiseKernel("", "int32 y", source, "delay")(cupy.empty(1, "int32"))


def work(xp, jit, x):
    """Eager calls, copies, kernels, graphs and library calls, each reading the last result."""
    y = jit(lambda x: x * 2)((x + 1).T)
    y = jit(lambda y: xp.sort(y @ y, 0) + 1)(xp.array(xp.cumsum(y, 1) % 7))
    y = jit(lambda y: y + abs(xp.linalg.eigvals(xp.diag(y[0]))).max())(y - 2)
    return jit(lambda y: y + VALUES)(xp.fft.fft(y[:, :1] + 1j)).real


def check_work():
    expected = work(np, lambda function: function, VALUES)
    for _ in range(3):  # a repeated call takes a shorter path
        np.testing.assert_allclose(work(jnp, ft.jit, ft.device_put(VALUES)), expected, 1e-5)


def test_work_does_not_follow_the_current_stream(cupy):
    check_work()
    double, x = ft.jit(lambda x: 2 * x), jnp.full(1000, 5.0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for step in range(4):
            delay(cupy)
            assert double(x + step).tolist() == [10 + 2 * step] * 1000
            assert (slowly(x) + step).tolist() == [6 + step] * 1000
        delay(cupy)
        check_work()
        assert cupy.cuda.get_current_stream() is stream


def test_arrays_cross_between_streams(cupy):
    with cupy.cuda.Stream(non_blocking=True):
        for step in range(2):  # the first also compiles, which hides any race
            for take in jnp.asarray, lambda x: jnp.from_dlpack(x, copy=True):
                source = cupy.zeros(1000, np.float32)
                delay(cupy)
                source += 1
                taken = take(source)
                slowly(taken)
                again = take(source)
                source += 1
                assert taken.tolist() == again.tolist() == [1] * 1000
            for give in cupy.asarray, cupy.from_dlpack:
                given = give(slowly(taken + step)[::2])
                assert (given + 1).tolist() == [3 + step] * 500


def test_per_thread_default_streams(monkeypatch):
    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    script = """if True:
        import cupy, functrace as ft, functrace.numpy as jnp
        x = ft.jit(lambda x: x * 2)(jnp.ones(3) + 1)
        print(x.sum(), x.__cuda_array_interface__["stream"], cupy.cuda.get_current_stream().ptr)"""
    result = run_python("-c", script)
    assert result.stdout == "12.0 1 2\n", result.stderr


@contextlib.contextmanager
def another_context():
    """As when the program has made another GPU current."""
    driver, context = cuda_driver(), ctypes.c_void_p()
    assert not driver.cuCtxCreate_v2(ctypes.byref(context), 0, 0)
    try:
        yield context.value
    finally:
        driver.cuCtxDestroy_v2(context)


def test_work_does_not_follow_the_current_context(cupy):
    current, seen = cupy.cuda.driver.ctxGetCurrent, []
    note = ft.jit(lambda x: ft.debug.callback(lambda x: seen.append(current()), x))
    x = jnp.ones(1000)
    with another_context() as context:
        check_work()
        kept = ft.jit(lambda x: x - 3)(jnp.tile(x, 1 << 12)).block_until_ready()
        note(x)
        assert CUDA.memory_stats()["bytes_in_use"] >= kept.nbytes
        assert seen == [context] and current() == context
    assert kept.max() == -2
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # which has no context at all
        assert thread.submit(ft.jit(lambda x: x + 1), x).result()[0] == 2


def test_the_programs_own_kernels_still_flush_subnormals():
    script = """if True:
        import cupy, numpy as np, functrace as ft, functrace.numpy as jnp
        tiny = np.float32([[0, 0], [1e-40, 1e-40]])
        calls = [lambda x: x + x, lambda x: x.argmax(0), lambda x: x * 2, lambda x: -x - x]
        kept = lambda xp, n: [int(np.any(call(xp.asarray(tiny)).tolist())) for call in calls[:n]]
        module = cupy.RawModule(code="__device__ int n;")
        variable = lambda: cupy.ndarray(1, "int32", module.get_global("n"))
        variable()[0] = 7
        print(*kept(cupy, 2), *kept(jnp, 3), *kept(cupy, 4), *kept(jnp, 4), variable()[0])
        ft.debug.callback(lambda: print(*kept(cupy, 1)))"""
    result = run_python("-c", script)
    assert result.stdout == "0 0 1 1 1 0 0 0 0 1 1 1 1 7\n0\n", result.stderr


@pytest.mark.parametrize("transform", [lambda function: function, ft.jit])
def test_running_out_of_memory_without_cupys_pool(cupy, transform):
    with cupy.cuda.using_allocator(cupy.cuda.memory._malloc):
        x = jnp.ones(1 << 20)
        with pytest.raises(MemoryError, match=r"[\d,]+ of its [\d,]+ bytes are held"):
            transform(jnp.outer)(x, x)
        assert x.sum() == 1 << 20
        assert min(CUDA.memory_stats().values()) >= 0


class Described:
    """An array that has only the CUDA array interface."""

    def __init__(self, data, **changes):
        self.data, self.__cuda_array_interface__ = data, data.__cuda_array_interface__ | changes


def test_bfloat16_by_either_protocol(cupy):
    values = VALUES.astype(ml_dtypes.bfloat16)
    bits = cupy.asarray(values.view(np.uint16)).T
    ours = jnp.asarray(values).T
    for source in Described(bits, typestr="<V2"), Described(ours), bits.view(values.dtype):
        x = jnp.asarray(source)
        assert x.dtype == values.dtype and x.tolist() == VALUES.T.tolist()
    assert jnp.asarray([Described(ours)] * 2, np.float32).sum() == 2 * VALUES.sum()


def test_an_array_on_another_gpu_is_copied(cupy, monkeypatch):
    source = cupy.asarray(VALUES).T
    monkeypatch.setattr(CUDA, "ordinal", 1)  # so that the only GPU is another
    copies = jnp.from_dlpack(source), jnp.asarray(source)
    with pytest.raises(ValueError, match=r"from cuda:0 .* needs a copy"):
        jnp.from_dlpack(source, copy=False)
    source += 1
    for x in copies:
        np.testing.assert_array_equal(ft.jit(jnp.negative)(x), -VALUES.T)

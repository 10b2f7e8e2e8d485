"""A device and back end defined from outside, with opaque handles and no array module."""

import dataclasses
import functools
import pickle

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.devices import CPU, Device
from functrace.core.settings import DEVICES
from functrace.kernels.allocator import Pool
from functrace.kernels.backend import Backend, backend_for
from functrace.kernels.ir.plan import HostCall
from functrace.kernels.runtime.host_calls import run_host_call


class Opaque:
    """A handle. Only the device and its back end look inside."""

    def __init__(self, size):
        self.address, self.owner = CPU.allocate(size)


class ToyDevice(Device):
    name = platform = "toy"
    backend = f"{__name__}:toy_backend"
    downloads = 0

    def allocate(self, size):
        return Opaque(size), object()

    def upload(self, handle, values):
        CPU.upload(handle.address, values)

    def download(self, handle, type):
        self.downloads += 1
        return CPU.download(handle.address, type)


TOY = ToyDevice()


class ToyCode:
    """It borrows the CPU's code generator, but makes a lone host call through the device."""

    source = ""

    def __init__(self, plan):
        self.steps, self.native = plan.steps, backend_for(CPU).compile(plan)

    def run(self, handles):
        if len(self.steps) == 1 and isinstance(step := self.steps[0], HostCall):
            run_host_call(step, [handles[buffer.entry] for buffer in step.buffers], TOY)
        else:
            self.native.run([handle.address for handle in handles])


@functools.cache
def toy_backend(device):
    element_types = dtypes.NUMERIC - {dtypes.float16}
    target = dataclasses.replace(backend_for(CPU).target(), element_types=element_types)
    pool = Pool(device.allocate, 1 << 20)
    return Backend(lambda: target, ToyCode, lambda: pool)


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    monkeypatch.setitem(DEVICES, "toy", f"{__name__}:TOY")


VALUES = np.float32([[0.5, -1, 2], [3, 0.25, -4]])


def check(x, expected):
    assert x.device is TOY and x.buffer is None
    np.testing.assert_allclose(x, expected, 1e-5)


def test_eager_operations_compile_one_equation():
    x, before = ft.device_put(VALUES, "toy"), TOY.downloads
    for _ in range(3):  # a library function is replayed from its third call
        results = jnp.tanh(x) * 2, x @ x.T, x[1, ::2], jnp.sum(x, 0), jnp.array(x)
    assert TOY.downloads == before
    expected = np.tanh(VALUES) * 2, VALUES @ VALUES.T, VALUES[1, ::2], VALUES.sum(0), VALUES
    for result, wanted in zip(results, expected, strict=True):
        check(result, wanted)


def test_it_can_be_the_default_device():
    with ft.default_device("toy"):
        assert ft.devices() == [TOY] and pickle.loads(pickle.dumps(TOY)) is TOY
        check(jnp.arange(3) + 1j, np.arange(3) + 1j)
        drawn = ft.random.uniform(ft.random.key(0), (4,))
    check(drawn, ft.random.uniform(ft.random.key(0), (4,)))


def test_jit_grad_and_a_loop():
    x = ft.device_put(VALUES, "toy")
    cubes = lambda x: lax.fori_loop(0, 2, lambda _, y: y * x, x).sum()
    check(cubes(x), (VALUES**3).sum())
    with ft.default_device(TOY):  # where the first cotangent is made
        check(ft.grad(cubes)(x), 3 * VALUES**2)
    check(ft.jit(ft.grad(cubes))(x), 3 * VALUES**2)
    check(ft.jit(lambda x, y: x + y * VALUES)(x, 2.0), 3 * VALUES)


def test_donation_reuses_a_handle_unless_it_is_shared():
    double = ft.jit(lambda x: x * 2, donate_argnums=0)
    x = double(ft.device_put(VALUES, "toy"))
    handle, y = x.handle, double(x)
    assert x.is_deleted() and y.handle is handle
    kept = jnp.array(y)
    check(double(y), 8 * VALUES)
    check(kept, 4 * VALUES)


def test_narrow_types_and_wide_keys_need_no_array_module():
    x = ft.device_put(VALUES, "toy")
    check((x.astype(jnp.float8_e5m2) * 2).astype(jnp.float32), 2 * VALUES)
    key = ft.random.key(3, impl="rbg")
    check(ft.random.key_data(ft.device_put(key, "toy")), ft.random.key_data(key))


def test_a_host_call_runs_on_the_cpu():
    x = ft.device_put(VALUES, "toy")
    check(ft.pure_callback(np.sort, x, x), np.sort(VALUES))


def test_errors_name_the_device():
    x = ft.device_put(VALUES, "toy")
    with pytest.raises(ft.errors.DeviceError, match="toy:0 has no float16"):
        x.astype("float16")
    with pytest.raises(ft.errors.DeviceError, match=r"on cpu:0 and .* on toy:0"):
        x + ft.device_put(VALUES, "cpu")
    with pytest.raises(BufferError, match="toy:0"):
        np.from_dlpack(x)
    with ft.config.override("debug_nans", True), pytest.raises(FloatingPointError, match="log"):
        jnp.log(x)

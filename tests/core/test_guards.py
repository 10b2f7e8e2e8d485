"""Errors in callbacks, debug_infs, the leak checker and the transfer guards."""

import pickle

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import debug, errors, lax


@pytest.mark.parametrize(
    "original", [KeyError("k"), FileNotFoundError(2, "gone"), Exception("e"), StopIteration()]
)
def test_a_callbacks_exception_keeps_its_class_and_is_a_runtime_error(original):
    def fail(x):
        raise original

    for call in ft.jit(lambda x: ft.pure_callback(fail, x, x)), lambda x: debug.callback(fail, x):
        with pytest.raises(errors.JaxRuntimeError) as caught:
            call(jnp.ones(2))
        for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
            assert isinstance(error, type(original)) and error.args == original.args
            assert getattr(error, "errno", None) == getattr(original, "errno", None)
            assert str(error) == f"{type(original).__name__}: {original}"


def test_debug_infs_blames_an_infinity_and_lets_a_nan_pass():
    inverse = lambda x: 2 * (1 / x)
    with ft.debug_infs():
        assert np.isnan(jnp.log(-jnp.ones(())))
        for f in inverse, ft.jit(inverse):
            with pytest.raises(FloatingPointError, match="div made an infinity"):
                f(jnp.zeros(2))
    with ft.debug_nans():
        assert np.isinf(inverse(jnp.zeros(())))


@pytest.mark.parametrize(
    "transform",
    [
        ft.jit,
        lambda f: lambda x: ft.grad(lambda x: (f(x), -x), has_aux=True)(x)[0],
        ft.checkpoint,
        lambda f: lambda x: lax.map(f, x[None])[0],
    ],
)
def test_a_leak_is_found_as_the_transform_ends(transform):
    kept = []

    def closing_over(x):
        scaled = ft.custom_jvp(lambda y: y * x)
        scaled.defjvp(lambda ys, ts: (scaled(*ys), ts[0] * x))
        return scaled(x)

    with ft.checking_leaks():
        assert transform(closing_over)(jnp.array(2.0)) == 4
        with pytest.raises(errors.LeakedTracerError, match="outlived"):
            transform(lambda x: kept.append(2 * x) or x)(jnp.array(2.0))


def test_the_guard_refuses_implicit_uploads_even_of_a_warm_call(caplog):
    host, double = np.ones(3, np.float32), ft.jit(lambda x: 2 * x)
    uses = [lambda: double(host), lambda: jnp.asarray(host), lambda: jnp.add(host, host)]
    for use in uses * 3:
        use()
        with ft.transfer_guard("disallow"), pytest.raises(errors.DeviceError, match="host-to-dev"):
            use()
    with ft.transfer_guard("disallow"):
        assert ft.device_get(double(ft.device_put(host))).tolist() == [2, 2, 2]
    with ft.transfer_guard_host_to_device("disallow_explicit"), pytest.raises(errors.DeviceError):
        ft.device_put(host)
    with ft.transfer_guard("log"):
        double(host)
    assert caplog.text.count("host-to-device transfer of a float32[3]") == 1


def test_the_guard_refuses_reading_only_what_is_not_on_the_host():
    x = jnp.ones(3)
    with ft.transfer_guard_device_to_host("disallow"):
        assert ft.device_get(x).sum() == 3
        if x.device.is_host:
            assert np.asarray(x).sum() == 3
        else:
            with pytest.raises(errors.DeviceError, match="device-to-host"):
                np.asarray(x)

"""CUDA's table of eager implementations, run on NumPy so that no GPU is needed."""

import pickle

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cuda.device import CUDA
from functrace.primitives.fft import fft
from functrace.primitives.linalg import cholesky
from functrace.primitives.pointwise import div
from functrace.primitives.reductions import cumulative, reduce

X = np.random.default_rng(0).normal(size=(5, 6))
BITS = np.arange(30).reshape(5, 6) * 37
IRFFT = {"kind": "irfft", "axes": (0, 1), "length": 10, "norm": "backward"}
RUNNING_MAX = {"op": "max", "axis": 1, "reverse": True}


@pytest.mark.parametrize(
    ("primitive", "x", "params", "expected"),
    [
        (reduce, BITS, {"op": "xor", "axes": (0, 1)}, np.bitwise_xor.reduce(BITS, None)),
        (reduce, np.ones(3000, np.float16), {"op": "add", "axes": (0,)}, 3000),
        (reduce, X[:0], {"op": "max", "axes": (0,)}, [-np.inf] * 6),
        (cumulative, X, RUNNING_MAX, np.maximum.accumulate(X[:, ::-1], 1)[:, ::-1]),
        (fft, X + 1j * X**2, IRFFT, np.fft.irfft2(X + 1j * X**2, (5, 10))),
        (cholesky, X @ X.T, {}, np.linalg.cholesky(X @ X.T)),
    ],
)
def test_it_agrees_with_numpy(primitive, x, params, expected):
    impl = CUDA.eager_impl(primitive)
    assert impl is not primitive.impl
    np.testing.assert_allclose(impl(np, x, **params), expected, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_complex_quotient_is_right_at_both_ends_of_the_range(dtype):
    info = np.finfo(dtype)
    y = np.array([0.9 * info.max, info.smallest_normal / 64, 3], dtype) * dtype(1 + 1j)
    with np.errstate(all="ignore"):
        quotients = CUDA.eager_impl(div)(np, y.conj(), y)
    assert quotients.dtype == dtype
    np.testing.assert_allclose(quotients, -1j, rtol=4 * info.eps)


def test_saved_devices_open():
    assert pickle.loads(b"cfunctrace.core.devices\nCUDA\n.") is CUDA
    assert pickle.loads(b"cfunctrace.core.devices\nCPU\n.") is ft.devices("cpu")[0]
    assert pickle.loads(pickle.dumps(CUDA)) is CUDA


def test_only_an_array_on_the_gpu_has_the_cuda_array_interface():
    assert not hasattr(ft.device_put(jnp.ones(2), "cpu"), "__cuda_array_interface__")

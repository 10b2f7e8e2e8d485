"""The parts of `lax` that address a compiler or a device, and its rarer arithmetic."""

import numpy as np
import pytest
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core.devices import listed_device
from tests.support.backends import emitting

X = np.float32([0.5, 1.0, 2.0])


def test_a_composite_is_its_decomposition():
    scale = lax.composite(lambda x, *, factor: x * x * factor, "example.scale")
    slopes = ft.jit(ft.vmap(ft.grad(lambda x: scale(x, factor=3))))(X)
    np.testing.assert_allclose(slopes, 6 * X)


def test_a_branch_for_an_absent_platform_is_never_called():
    function = lambda x: lax.platform_dependent(x, tpu=lambda x: 1 / 0, default=jnp.sin)
    for result in function(X), ft.jit(function)(X):
        np.testing.assert_allclose(result, np.sin(X), rtol=1e-6)
    with pytest.raises(NotImplementedError, match="no branch"):
        lax.platform_dependent(X, tpu=jnp.sin)


@pytest.mark.parametrize("emitter", ["simd", "numba"])
def test_one_traced_program_serves_each_device(emitter, monkeypatch):
    function = ft.jit(lambda x: lax.platform_dependent(x, cpu=jnp.sin, cuda=jnp.tanh))
    with emitting(emitter):
        with monkeypatch.context() as patch:
            for name in "cuda", "wgpu":  # the second has no branch, which must not matter
                patch.setattr(listed_device(name), "why_unusable", lambda: None)
                patch.setattr(listed_device(name), "is_started", lambda: True)
            lowered = function.lower(X)
        np.testing.assert_allclose(lowered.compile()(X), np.sin(X), rtol=1e-6)
    pytest.importorskip("cuda.bindings.nvrtc")
    (kernel,) = lowered.compile(device="cuda").executable.plan.kernels
    assert "tanh" in kernel.text and "sin" not in kernel.text


def test_a_device_without_a_branch_is_refused(monkeypatch):
    function = ft.jit(lambda x: lax.platform_dependent(x, cuda=jnp.tanh))
    with emitting("simd"):
        with monkeypatch.context() as patch:
            patch.setattr(listed_device("cuda"), "why_unusable", lambda: None)
            lowered = function.lower(X)
        with pytest.raises(NotImplementedError, match="no branch for cpu"):
            lowered.compile()
    pytest.importorskip("cuda.bindings.nvrtc")
    (kernel,) = lowered.compile(device="cuda").executable.plan.kernels
    assert "tanh" in kernel.text


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "uint64"])
def test_mulhi(dtype):
    info = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 50), dtype, endpoint=True)
    expected = [int(a) * int(b) >> info.bits for a, b in zip(x, y)]
    assert lax.mulhi(jnp.asarray(x, dtype), jnp.asarray(y, dtype)).tolist() == expected


def test_derivatives_in_the_shape_of_a_gamma_distribution():
    a, x, step = np.array([0.25, 1.5, 40.0]), np.array([0.125, 3.0, 37.0]), 1e-6
    slope = lambda f, y: (f(a + step, y) - f(a - step, y)) / (2 * step)
    np.testing.assert_allclose(lax.igamma_grad_a(a, x), slope(scipy.special.gammainc, x), 1e-5)
    moved = slope(scipy.special.gammaincinv, scipy.special.gammainc(a, x))
    np.testing.assert_allclose(lax.random_gamma_grad(a, x), moved, 1e-5)


def test_ragged_free_and_summed_axes():
    rng, sizes = np.random.default_rng(0), np.array([[1, 3], [0, 5]], np.int32)
    a, b = rng.normal(size=(2, 5, 3)).astype("f4"), rng.normal(size=(2, 2, 3, 4)).astype("f4")
    owner = (np.arange(5)[:, None] >= sizes.cumsum(1)[:, None]).sum(-1)
    inside = owner == np.arange(2)[:, None, None]
    numbers = lax.RaggedDotDimensionNumbers((([2], [2]), ([0], [1])), [1], [0])
    product = lax.ragged_dot_general(a, b, sizes, numbers)
    np.testing.assert_allclose(product, np.einsum("gbm,bmk,gbkn->bmn", inside, a, b), atol=1e-5)
    numbers = lax.RaggedDotDimensionNumbers((([1], [1]), ([0], [0])), [1], [])
    squares = lax.ragged_dot_general(a, a, sizes, numbers)
    np.testing.assert_allclose(squares, np.einsum("gbm,bmk,bmn->gbkn", inside, a, a), atol=1e-5)


def test_a_dot_algorithm_chooses_a_precision():
    def text(precision):
        return ft.jit(lambda x: lax.dot(x, x, precision=precision)).lower(np.eye(2)).as_text()

    assert "tensorfloat32" in text(lax.DotAlgorithmPreset.TF32_TF32_F32)
    assert "tensorfloat32" not in text("F32_F32_F32")

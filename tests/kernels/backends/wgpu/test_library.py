"""The matmul, sorting, Fourier transforms, spectra, convolution and attention, against NumPy."""

import numpy as np
import pytest
import scipy.signal
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.wgpu.library import matmul
from functrace.kernels.ir.plan import Matmul
from tests.support.backends import plan_of


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def on_device(function, *arguments):
    """The results, of which the CPU has computed no part."""
    compiled = ft.jit(function).lower(*arguments).compile()
    assert not compiled.executable.code.on_cpu
    return compiled(*arguments)


def assert_near(found, expected, tolerance=1e-5):
    np.testing.assert_allclose(found, expected, 0, tolerance * abs(expected).max())


@pytest.mark.parametrize(
    "a, b, view",
    [
        ((36, 32), (32, 68), lambda a, b: (a, b)),
        ((50, 33), (41, 50), lambda a, b: (a.T, b.T)),
        ((2, 3, 20, 40), (3, 24, 32), lambda a, b: (a[..., 4:36], b.swapaxes(1, 2))),
        ((20_000, 8), (20_000, 7), lambda a, b: (a.T, b)),
    ],
    ids=["aligned", "odd and transposed", "batched slices", "deep"],
)
def test_matmul_reads_any_layout(a, b, view, tiled):
    a, b, product = normal(*a), normal(*b), lambda a, b: jnp.matmul(*view(a, b))
    assert isinstance(plan_of(product, a, b).steps[0], Matmul)
    assert_near(on_device(product, a, b), np.matmul(*view(np.float64(a), b)))


@pytest.mark.rotating(8)
@pytest.mark.parametrize("tiling", matmul.TILINGS[1:], ids=lambda x: "x".join(map(str, x[:4])))
def test_the_tilings_of_real_gpus(tiling, monkeypatch, tiled):
    monkeypatch.setattr(matmul, "best_tiling", lambda *given: tiling)
    a, b = normal(40, 132), normal(140, 40)
    assert_near(on_device(lambda a, b: a.T @ b.T, a, b), np.float64(a).T @ b.T)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 4e-3), ("float64", 1e-14)])
def test_matmul_of_other_types(dtype, tolerance, tiled):
    a, b = jnp.array(normal(17, 300), dtype), jnp.array(normal(300, 19), dtype)
    found = on_device(jnp.matmul, a, b)
    assert found.dtype == a.dtype
    assert_near(np.float64(found), np.float64(a) @ np.float64(b), tolerance)


def test_convolution():
    x, w = normal(2, 9, 8, 4), normal(3, 3, 4, 6)
    layouts = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
    found = on_device(lambda x, w: lax.conv_general_dilated(x, w, (2, 1), "VALID", **layouts), x, w)
    planes = [scipy.signal.correlate(np.float64(x), w[None, ..., k], "valid") for k in range(6)]
    assert_near(found, np.concatenate(planes, -1)[:, ::2])


def test_attention_is_right_and_takes_linear_memory():
    attend = lambda q: ft.nn.dot_product_attention(q, q, q, is_causal=True)
    q = np.float64(normal(1, 40, 1, 16))
    scores = np.where(np.tri(40), q[0, :, 0] @ q[0, :, 0].T / 4, -np.inf)
    assert_near(on_device(attend, q)[0, :, 0], scipy.special.softmax(scores, 1) @ q[0, :, 0])
    long = ft.ShapeDtypeStruct((1, 1 << 15, 1, 16), np.float32)
    assert plan_of(attend, long).scratch_size < (1 << 15) ** 2 * 4 / 50


@pytest.mark.parametrize("shape, dtype", [((3, 70), np.float64), ((2, 9001), np.float32)])
def test_sorting_is_stable(shape, dtype):
    x = np.round(normal(*shape).astype(dtype), 1)
    x[:, 5], x[:, 6] = np.nan, -np.inf
    found = on_device(jnp.argsort, jnp.array(x, dtype))
    np.testing.assert_array_equal(found, np.argsort(x, kind="stable"))


@pytest.mark.parametrize(
    "name, shape",
    [
        ("rfft2", (3, 20)),
        ("irfft", (2, 8)),
        pytest.param("ifft", (53,), marks=pytest.mark.rotating(3)),
    ],
)
def test_fourier_transforms(name, shape):
    x = normal(*shape) if name == "rfft2" else normal(*shape) + 1j * normal(2, *shape)[0]
    assert_near(on_device(getattr(jnp.fft, name), x), getattr(np.fft, name)(x))


def test_eigh_of_graded_repeated_and_broken_matrices():
    a = normal(5, 7, 7)
    a += a.mT
    a[1], a[2], a[3], a[4, 3, 1] = a[1] * 1e30, np.eye(7), 0, np.nan
    values, vectors = map(np.float64, on_device(jnp.linalg.eigh, a))
    for k in range(4):
        assert_near(values[k], np.linalg.eigvalsh(np.float64(a[k])))
        assert_near(vectors[k] * values[k] @ vectors[k].T, a[k])
        assert_near(vectors[k] @ vectors[k].T, np.eye(7))
    assert np.isnan(values[4]).all()


def test_svd_and_solve():
    a = normal(2, 3, 4)
    a[1, 2] = a[1, 0]
    u, values, vh = on_device(lambda a: jnp.linalg.svd(a, full_matrices=False), a)
    assert_near(values, np.linalg.svd(np.float64(a), compute_uv=False))
    assert_near(np.float64(u) * np.float64(values)[:, None] @ np.float64(vh), a)
    square, b = normal(6, 6) + 3 * np.eye(6, dtype=np.float32), normal(6)
    assert_near(on_device(jnp.linalg.solve, square, b), np.linalg.solve(np.float64(square), b))

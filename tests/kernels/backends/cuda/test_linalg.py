"""Factorizations and Fourier transforms inside CUDA loops, against NumPy and SciPy.

Each loop must be free of library calls, which the host would run. Without a GPU a few cases are
compiled, and none is run.
"""

import numpy as np
import pytest
import scipy.linalg

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.cuda.probe import why_cuda_is_unusable
from functrace.kernels.ir.plan import HostCall, all_steps

pytest.importorskip("cuda.bindings.nvrtc")

from functrace.kernels.backends.cuda.runtime import runner
from tests.support.arrays import adjoint

TYPES = [np.float32, np.complex128, np.float64, np.complex64]


def cases(name, values):
    """Compiling is all that can be checked without a GPU, and the first two cover the sources."""
    return pytest.mark.parametrize(name, values[:2] if why_cuda_is_unusable() else values)


def random(shape, dtype):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def widened(a):
    return a.astype(np.result_type(a, np.float64))


def close(got, expected, dtype, roundings=100):
    """Within so many roundings of the largest element."""
    assert got.shape == np.shape(expected)
    bound = roundings * np.finfo(dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(got, expected, rtol=0, atol=bound, equal_nan=False)


def assert_orthonormal(q):
    identity = np.broadcast_to(np.eye(q.shape[-1]), (*q.shape[:-2], q.shape[-1], q.shape[-1]))
    close(adjoint(widened(q)) @ q, identity, q.dtype)


@pytest.fixture
def in_loop(monkeypatch):
    """Calls a function in the body of a loop whose length only the device knows."""
    build = runner.CudaCode.__init__

    def checked(self, plan, **options):
        assert not any(isinstance(step, HostCall) for step in all_steps(plan.steps))
        build(self, plan, **options)

    monkeypatch.setattr(runner.CudaCode, "__init__", checked)

    def call(function, *arguments):
        def loop(count, *arguments):
            blanks = ft.tree.map(jnp.zeros_like, ft.eval_shape(function, *arguments))
            step = lambda k, _: function(*(jnp.where(k == count - 1, x, 1) for x in arguments))
            return lax.fori_loop(0, count, step, blanks)

        with ft.config.override("enable_x64", True):
            if reason := why_cuda_is_unusable():
                ft.jit(loop).lower(2, *arguments).compile(device="cuda")
                pytest.skip(f"compiled but not run, as {reason}")
            with ft.config.override("device", "cuda"):
                return ft.tree.map(np.asarray, ft.jit(loop)(2, *arguments))

    return call


def typed(shapes):
    return [(shape, TYPES[k % 4]) for k, shape in enumerate(shapes)]


# For a block in shared memory, for the library, and for many blocks in global memory.
SQUARES = [(7, 7), (2, 260, 260), (3, 33, 33), (600, 6, 6), (300, 300), (2, 40, 40), (400, 400)]
SQUARES += [(2, 1, 290, 290), (40, 250, 250), (40, 130, 130), (70, 70), (90, 90)]
OBLONGS = [(50, 3), (700, 300), (2, 9, 70), (300, 700), (20_000, 4), (1, 40), (40, 1), (3, 70, 9)]


@cases("shape, dtype", typed(SQUARES))
def test_cholesky(in_loop, shape, dtype):
    a = random(shape, dtype)
    a = a @ adjoint(a) + dtype(shape[-1]) * np.eye(shape[-1], dtype=dtype)
    factor = lambda a: lax.linalg.cholesky(a, symmetrize_input=False)
    got = in_loop(factor, np.where(np.tri(shape[-1]), a, np.nan))
    close(got, np.linalg.cholesky(widened(a)), dtype)


@cases("size", [20, 300])
def test_only_a_matrix_that_is_not_definite_gives_nan(in_loop, size):
    a = np.stack([np.eye(size, dtype=np.float32)] * 4)
    a[1, -1, -1], a[2, 5, 2], a[3, 0, 0] = -1, np.nan, 0
    got = in_loop(jnp.linalg.cholesky, a)
    np.testing.assert_array_equal(got, [a[0], *[np.tril(a[0] + np.nan)] * 3])


@cases("shape, dtype", typed(SQUARES + OBLONGS))
def test_lu(in_loop, shape, dtype):
    a, size = random(shape, dtype), min(shape[-2:])
    a[..., size // 2] *= size == 1  # a zero pivot is no failure
    factors, pivots, order = in_loop(lax.linalg.lu, a)
    lower = np.tril(widened(factors), -1)[..., :size] + np.eye(shape[-2], size)
    assert abs(lower).max() <= (2**0.5 if a.dtype.kind == "c" else 1)
    close(
        lower @ np.triu(factors)[..., :size, :],
        np.take_along_axis(a, order[..., None], -2),
        dtype,
        400,
    )
    rows = list(range(shape[-2]))
    for i, j in enumerate(pivots.reshape(-1, size)[-1]):
        rows[i], rows[j] = rows[j], rows[i]
    assert rows == order.reshape(-1, shape[-2])[-1].tolist()


@cases("shape, dtype", typed(SQUARES + OBLONGS))
def test_qr_has_lapacks_signs(in_loop, shape, dtype):
    a, modes = random(shape, dtype), ["reduced", "complete"][: 1 + (shape[-2] < 1000)]
    for mode, (q, r) in zip(modes, in_loop(lambda a: [jnp.linalg.qr(a, m) for m in modes], a)):
        assert_orthonormal(q)
        close(widened(q) @ r, a, dtype)
        close(r, np.linalg.qr(widened(a), mode)[1], dtype, 2000)


@cases("shape, dtype", typed(SQUARES))
@pytest.mark.parametrize("columns", [1, 37])
def test_triangular_solves(in_loop, shape, dtype, columns):
    a = random(shape, dtype) / dtype(shape[-1]) + 2 * np.eye(shape[-1], dtype=dtype)
    b = random((*shape[:-1], columns), dtype)
    ways = [("N", True, False), ("T", True, True), ("C", False, False), ("N", False, True)]
    solve = lambda a, b: [ft.scipy.linalg.solve_triangular(a, b, *way) for way in ways]
    for way, got in zip(ways, in_loop(solve, a, b)):
        for k in (0,) * (a.ndim - 2), (-1,) * (a.ndim - 2):
            close(got[k], scipy.linalg.solve_triangular(widened(a[k]), b[k], *way), dtype)


def awkward(shape, dtype):
    """Matrices that are plain, of low rank, of repeated values, graded, zero, huge and tiny."""
    a, most = random(shape, dtype), float(np.finfo(dtype).max) ** 0.9
    grades = np.logspace(0, -12, shape[-1])
    kinds = [a, a[:, :1] * a[:1], np.ones(shape), np.eye(*shape), a * grades, 0 * a]
    return np.stack([*kinds, a * most, a / most]).astype(dtype)


@cases("shape, dtype", typed([(9, 9), (2, 2), (1, 1), (64, 64), (128, 128), (31, 31), (100, 100)]))
def test_eigh(in_loop, shape, dtype):
    stack = awkward(shape, dtype)
    stack = stack + adjoint(stack)
    solve = lambda a: (jnp.linalg.eigvalsh(a), *lax.linalg.eigh(a, symmetrize_input=False))
    for a, alone, vectors, values in zip(stack, *in_loop(solve, stack)):
        close(values, np.linalg.eigvalsh(widened(a)), dtype)
        close(alone, values, dtype)
        assert_orthonormal(vectors)
        close(widened(a) @ vectors, widened(vectors) * values, dtype, 100 * len(a) ** 0.5)


@cases("shape, dtype", typed([(9, 9), (3, 20), (1, 1), (64, 64), (128, 128), (300, 31), (90, 700)]))
def test_svd(in_loop, shape, dtype):
    stack, size = awkward(shape, dtype), min(shape)
    solve = lambda a: (jnp.linalg.svdvals(a), *jnp.linalg.svd(a), *jnp.linalg.svd(a, False))
    for a, alone, *results in zip(stack, *in_loop(solve, stack)):
        close(alone, np.linalg.svd(widened(a), compute_uv=False), dtype)
        for u, values, vh in results[:3], results[3:]:
            assert_orthonormal(u)
            assert_orthonormal(adjoint(vh))
            close(values, alone, dtype)
            close(widened(u)[:, :size] * values @ vh[:size], a, dtype, 100 * size**0.5)


@cases("value", [np.nan, np.inf])
def test_a_matrix_that_is_not_finite_has_no_spectrum(in_loop, value):
    a = np.stack([np.eye(5, dtype=np.float32)] * 2)
    a[0, 3, 1] = value
    for x in ft.tree.leaves(in_loop(lambda a: (jnp.linalg.eigh(a), jnp.linalg.svd(a)), a)):
        assert np.isnan(x[0]).all() and np.isfinite(x[1]).all()


TRANSFORMS = [
    ("irfftn", (6, 5, 9), {}),
    ("rfftn", (3, 2, 4, 5, 6), {"norm": "ortho"}),
    ("irfftn", (3, 2, 4, 5, 6), {"s": (3, 2, 4, 5, 11), "axes": range(5), "norm": "forward"}),
    ("fft", (3, 1009), {}),
    ("ifft", (300, 4), {"axis": 0}),
    ("rfft", (3, 7), {"norm": "forward"}),
    ("irfft", (3, 8), {"n": 15}),
    ("irfft", (3, 2), {}),
    ("rfft", (3, 1), {}),
    ("irfft", (3, 1), {"n": 1}),
    ("fftn", (4, 1, 5), {"axes": (2, 1)}),
    ("rfftn", (4, 3, 1), {}),
    ("irfftn", (1, 3, 6), {"axes": (2, 0, 1), "s": (6, 1, 4)}),
    ("ifft2", (2, 256, 192), {}),
    ("fft", (1 << 20,), {}),
]


@cases("dtype", TYPES[1::2])
@cases("name, shape, options", TRANSFORMS)
def test_fourier_transforms(in_loop, name, shape, options, dtype):
    x = random(shape, dtype)
    x = x.real if name.startswith("r") else x
    both = lambda x: [getattr(jnp.fft, name)(y, **options) for y in (x, 2 * x)]
    expected = getattr(np.fft, name)(widened(x), **options)
    close(np.stack(in_loop(both, x)), [expected, 2 * expected], dtype)

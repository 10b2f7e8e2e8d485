"""Compiled calls of LAPACK, against the eager ones, which go through SciPy and NumPy."""

import threading

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cpu.library import lapack_calls
from functrace.primitives import linalg, spectral
from tests.support.arrays import normal
from tests.support.backends import calls_back, emitting

SELDOM = pytest.mark.rotating(4)
each_type = pytest.mark.parametrize(
    "dtype", ["float32", "complex128", *(pytest.param(x, marks=SELDOM) for x in ("d", "F"))]
)


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"), ft.enable_x64(), np.errstate(all="ignore"):
        yield


def awkward(shape, dtype):
    """A stack of a plain matrix, and of ones that are not finite, singular or badly scaled."""
    re, im = normal(2, 9, *shape).astype(float)
    a, limits = (re + 1j * im if np.dtype(dtype).kind == "c" else re), np.finfo(dtype)
    a += 2 * max(shape) * np.eye(*shape)
    a[1, 0, -1], a[2, -1, 0], a[3], a[4], a[5, :, 0] = np.nan, np.inf, np.nan, 0, 0
    a[6] *= limits.max / (8 * max(shape))
    a[7] *= limits.tiny
    a[8] *= np.logspace(-12, 12, shape[1])
    return a.astype(dtype)


def check(function, a):
    compiled = ft.jit(function).lower(a := jnp.asarray(a)).compile()
    assert not calls_back(compiled)
    for found, expected in zip(*map(ft.tree.leaves, (compiled(a), function(a))), strict=True):
        assert found.type == expected.type
        for x, y in zip(np.asarray(found), np.asarray(expected)):
            scale = np.abs(y[np.isfinite(y)]).max(initial=0)
            np.testing.assert_allclose(x, y, rtol=0, atol=100 * np.finfo(a.dtype).eps * scale)


@each_type
@pytest.mark.parametrize("size", [4, 19])
def test_eigenvalues(size, dtype):
    def function(a):
        found = [spectral.eigh(a, vectors=vectors) for vectors in (False, True)]
        return found, spectral.eig(a, left=size > 4, right=True), spectral.schur(a)

    check(function, awkward((size, size), dtype))


@each_type
@pytest.mark.parametrize("shape, full", [((3, 5), False), ((20, 6), True)])
def test_singular_values(shape, full, dtype):
    def function(a):
        found = [spectral.svd(a, vectors=vectors, full=full) for vectors in (False, True)]
        return found, linalg.column_pivots(a)

    check(function, awkward(shape, dtype))


@each_type
def test_direct_factorizations(dtype):
    def function(a):
        tall, wide = a[:, :, :30], a[:, :30]
        qr = linalg.qr(tall, full=False), linalg.qr(tall, full=True), linalg.qr(wide, full=False)
        return linalg.cholesky(a), linalg.lu(tall), linalg.lu(wide), qr

    check(function, awkward((100, 100), dtype))


@each_type
def test_triangular_solves(dtype):
    def function(a):
        forms = [(1, True, False, False), (1, False, True, True), (5, False, False, False)]
        return [
            linalg.triangular_solve(a, a[:, :, :k], lower=low, transposed=t, unit_diagonal=unit)
            for k, low, t, unit in [*forms, (5, True, True, True)]
        ]

    check(function, awkward((183, 183), dtype)[[0, 1, 4, 5, 8]] / 400)


@pytest.mark.parametrize("shape", [(2, 3, 0), (0, 3, 3)])
def test_empty_matrices(shape):
    function = lambda a: (
        linalg.lu(a),
        linalg.qr(a, full=True),
        spectral.svd(a, vectors=True, full=True),
    )
    check(function, np.zeros(shape, np.float32))


def test_matrices_too_large_for_the_workspace_give_the_same_bits_on_any_threads():
    a, results = normal(3, 220, 220).astype(float), []
    for threads in 1, 3:
        with ft.config.override("num_threads", threads):
            results.append(ft.jit(lambda a: spectral.eigh(a, vectors=True))(a))
    np.testing.assert_array_equal(results[0][1], results[1][1])
    np.testing.assert_allclose(results[0][0], np.linalg.eigvalsh(a), atol=1e-11)


def test_other_threads_stay_out_of_lapack_during_a_fork():
    function, a = ft.jit(jnp.linalg.eigvalsh), np.eye(3)
    function(a)
    other = threading.Thread(target=function, args=[a.astype(np.float32)])
    function(a.astype(np.float32))
    with lapack_calls._gate():
        other.start()
        other.join(0.05)
        assert other.is_alive()
        np.testing.assert_array_equal(function(a), 1)
    other.join()

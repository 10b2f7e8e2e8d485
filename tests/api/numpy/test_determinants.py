"""Determinants at singular matrices and at extreme scales."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from tests.support.arrays import slopes

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("size, rank", [(3, 1), (4, 4), (4, 3), (4, 2), (4, 1), (5, 1), (4, 0)])
def test_higher_derivatives_at_every_rank(size, rank):
    a = RNG.integers(-3, 4, (size, rank)) @ RNG.integers(-3, 4, (rank, size)) * 1.0
    t = RNG.normal(size=a.shape)
    # A determinant is linear in each element, so these differences are exact.
    exact = lambda a: slopes(lambda a: slopes(np.linalg.det, a, 1), a, 1)
    hessian = ft.hessian(jnp.linalg.det)
    with ft.enable_x64():
        found, third = ft.jvp(hessian, (a,), (t,))
    np.testing.assert_allclose(found, exact(a), atol=1e-9)
    np.testing.assert_allclose(third, (exact(a + 1e-4 * t) - exact(a - 1e-4 * t)) / 2e-4, atol=1e-5)


@pytest.mark.parametrize("dtype, offset", [("float32", 2e4), ("complex64", 2e4), ("float64", 1e12)])
def test_a_small_determinant_does_not_cancel(dtype, offset):
    a = jnp.asarray(offset + np.diag([3, 5, 4]), dtype)
    for det in jnp.linalg.det, ft.jit(jnp.linalg.det):
        np.testing.assert_allclose(det(a), 60 + 47 * offset, rtol=1e-3)


@pytest.mark.parametrize("size, span", [(4, 30), (150, 2)])
def test_graded_rows_and_columns(size, span):
    a = np.logspace(span, -span, size)[:, None] * np.linalg.qr(RNG.normal(size=(size, size)))[0]
    stack, sign = np.stack([a, a.T]), np.linalg.slogdet(a)[0]
    both = lambda a: (*ft.value_and_grad(jnp.linalg.det)(a), *jnp.linalg.slogdet(a))
    for form in ft.vmap(both), ft.jit(ft.vmap(both)):
        det, slope, found_sign, logarithm = form(stack)
        np.testing.assert_allclose([det, found_sign], np.full((2, 2), sign), rtol=1e-4)
        np.testing.assert_allclose(logarithm, 0, atol=1e-4)
        np.testing.assert_allclose((slope * stack).sum(-1), sign, rtol=1e-3)

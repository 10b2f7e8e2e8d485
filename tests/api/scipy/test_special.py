"""Special functions: derivatives of those that loop, and relative accuracy far in the tails."""

import functools
import math

import mpmath
import numpy as np
import pytest
import scipy.special as sp

import functrace as ft
import functrace.numpy as jnp
from functrace.scipy import special

LOOPING = {
    # At a whole `a` the continued fraction ends early, and its derivative does not.
    "gammainc": ([0.3, 1.0, 2.0, 2.0, 50.0], [0.1, 2.5, 3.5, 1.0, 55.0]),
    "gammaincc": ([0.3, 1.0, 3.0], [0.1, 2.5, 40.0]),
    "hyp1f1": ([0.7, -2.0], [1.5, 2.0], [-1.5, 1.0]),
    "hyp2f1": ([0.7, 1.5], [1.2, 0.4], [2.0, 1.1], [-0.2, 0.1]),
}


@pytest.mark.parametrize("name", LOOPING)
def test_slopes_of_functions_that_loop(name):
    point = np.array(LOOPING[name])
    steps = 1e-6 * np.eye(len(point))[:, :, None]
    reference = getattr(sp, name)
    expected = [(reference(*point + step) - reference(*point - step)) / 2e-6 for step in steps]
    with ft.config.override("enable_x64", True):
        found = ft.jit(ft.grad(lambda xs: getattr(special, name)(*xs).sum()))(point)
    np.testing.assert_allclose(found, expected, 1e-6)


def test_betainc_refuses_a_derivative_in_its_parameters():
    with pytest.raises(ValueError, match="in x only"):
        ft.grad(special.betainc)(2.0, 3.0, 0.5)


TAILS = {
    "log_ndtr": ([-1e4, -20, 3, 8], lambda x: np.exp(-x * x / 2 - sp.log_ndtr(x)) / math.tau**0.5),
    "ndtri": ([1e-30, 1e-8, 0.5000001], lambda p: np.exp(sp.ndtri(p) ** 2 / 2) * math.tau**0.5),
    "erfcx": ([5, 30, 1e3], lambda x: 2 * x * sp.erfcx(x) - 2 / math.sqrt(math.pi)),
    "digamma": ([1e-8, -40.001, 1e8], lambda x: sp.polygamma(1, x)),
    "logit": ([1e-30, 0.500001], lambda p: 1 / (p * (1 - p))),
    "i1e": ([0, 1e-20, 1e-3], lambda x: (sp.ive(0, x) + sp.ive(2, x)) / 2 - sp.i1e(x)),
}


@pytest.mark.parametrize("name", TAILS)
def test_relative_accuracy_in_float32(name):
    points, slope = TAILS[name]
    x = np.array(points, np.float32)
    both = ft.vmap(ft.value_and_grad(getattr(special, name)))
    for value, derivative in both(x), ft.jit(both)(x):
        np.testing.assert_allclose(value, getattr(sp, name)(x.astype(float)), 2e-5)
        np.testing.assert_allclose(derivative, slope(x.astype(float)), 5e-5)


def test_a_zero_weight_has_a_finite_gradient():
    assert ft.grad(special.xlogy, 1)(0.0, 0.0) == 0
    np.testing.assert_allclose(ft.grad(special.xlogy)(0.0, 3.0), math.log(3), 1e-6)


def test_bernoulli_numbers():
    np.testing.assert_allclose(special.bernoulli(12), sp.bernoulli(12), 1e-6)


def test_derivatives_at_zero():
    both = lambda f: [ft.grad(f)(0.0), ft.grad(ft.grad(f))(0.0)]
    assert both(special.i0) == [0, 0.5] and both(special.i1) == [0.5, 0]
    np.testing.assert_allclose(both(lambda x: special.expn(4, x)), [-0.5, 1], 1e-6)
    np.testing.assert_allclose(ft.grad(special.i0)(1e-5), 5e-6, 1e-6)


def test_values_at_the_ends_of_domains():
    assert special.hyp2f1(12.0, -2.5, 1.0, 1.0) == sp.hyp2f1(12, -2.5, 1, 1) == -np.inf
    assert np.isnan(special.expn(1.5, 0.5))


def test_bessel_functions_of_large_arguments():
    z = np.array([20.0, 49.9, 50.1, 80, -700, 3e7, -1e15, 1e300])
    with ft.enable_x64(), mpmath.workdps(330):
        values, slopes = ft.jvp(functools.partial(special.bessel_jn, v=50), (z,), (np.ones(8),))
        for found, order in (values, 0), (slopes, 1):
            expected = [[float(mpmath.besselj(v, x, order)) for x in z] for v in (0, 1, 7, 50)]
            np.testing.assert_allclose(np.asarray(found)[[0, 1, 7, 50]], expected, 1e-11)


def test_limits_of_zeta_and_polygamma():
    np.testing.assert_array_equal(special.zeta(1e30, np.array([0.5, 1, 2])), [np.inf, 1, 0])
    assert ft.grad(special.digamma)(-np.inf) == sp.polygamma(1, -np.inf)
    np.testing.assert_allclose(special.polygamma(40, 30.0), sp.polygamma(40, 30), 3e-5)


SLOPES = {
    "i0": (jnp.i0, lambda x: mpmath.besseli(0, x), [1e-20, -1e-6, 1e-3, 0.5]),
    "i0e": (special.i0e, lambda x: mpmath.besseli(0, x) / mpmath.exp(x), [1e-9, 20, 1e5]),
    "i1e": (special.i1e, lambda x: mpmath.besseli(1, x) / mpmath.exp(x), [1e-9, 1e-4, 20, 1e5]),
    "boxcox": (lambda p: special.boxcox(3.0, p), lambda p: (3**p - 1) / p, [1e-3, -2e-3, 0.5]),
    "kl_div": (lambda p: special.kl_div(p, 1.0), lambda p: p * mpmath.log(p) - p + 1, [1.0001, 9]),
}


@pytest.mark.parametrize("name", SLOPES)
def test_two_derivatives_where_a_formula_would_cancel(name):
    function, reference, points = SLOPES[name]
    x = np.array(points, np.float32)
    for order in range(3):
        with mpmath.workdps(50):
            expected = [float(mpmath.diff(reference, mpmath.mpf(v), order)) for v in x.tolist()]
        np.testing.assert_allclose(ft.vmap(function)(x), expected, 2e-5)
        function = ft.grad(function)


def test_a_zero_weight_does_not_hide_nan():
    assert np.isnan([special.xlogy(0.0, np.nan), special.xlog1py(0.0, np.nan)]).all()


@pytest.mark.parametrize(
    "rows",
    [
        lambda x: special.logsumexp(x, 1),
        lambda x: special.logsumexp(x, 1, b=np.ones(2), return_sign=True)[0],
        lambda x: ft.nn.logmeanexp(x, 1),
        lambda x: jnp.logaddexp.reduce(x, 1),
        lambda x: jnp.logaddexp(x[:, 0], x[:, 1]),
        lambda x: ft.lax.cumlogsumexp(x, 1)[:, 1],
    ],
)
def test_an_impossible_row_adds_nothing_to_derivatives(rows):
    x = np.array([[-np.inf, -np.inf], [0, math.log(3)]], np.float32)
    total = lambda x: special.logsumexp(rows(x))
    np.testing.assert_allclose(ft.grad(total)(x), [[0, 0], [0.25, 0.75]], 1e-6)
    expected = np.zeros((4, 4))
    expected[2:, 2:] = np.array([[1, -1], [-1, 1]]) * 3 / 16
    np.testing.assert_allclose(ft.hessian(total)(x).reshape(4, 4), expected, 1e-5)

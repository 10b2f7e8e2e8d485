"""Special functions: derivatives of those that loop, and relative accuracy far in the tails."""

import math

import numpy as np
import pytest
import scipy.special as sp

import functrace as ft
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


def test_a_series_that_cancels_is_nan_but_a_root_is_zero():
    found = special.hyp1f1(np.array([-60.0, -1, -20]), 1.0, np.array([30.0, 1, 10]))
    np.testing.assert_allclose(found, [np.nan, 0, sp.hyp1f1(-20, 1, 10)], 1e-5)
    assert special.hyp2f1(12.0, -2.5, 1.0, 1.0) == sp.hyp2f1(12, -2.5, 1, 1) == -np.inf


def test_orders_out_of_reach_are_nan():
    found = special.bessel_jn(np.array([20.0, 80]), v=50)
    np.testing.assert_allclose(found[:, 0], sp.jv(np.arange(51), 20), 1e-6)
    assert np.isnan(found[:, 1]).all() and np.isnan(special.expn(1.5, 0.5))

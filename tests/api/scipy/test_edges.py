"""Distributions and grids at their edges, and the arguments that they refuse."""

import math

import numpy as np
import pytest
import scipy.interpolate
import scipy.special
import scipy.stats

import functrace as ft
import functrace.numpy as jnp
from functrace.scipy import interpolate, ndimage, signal, special, stats


def test_loc_plus_scale_is_inside_the_support():
    loc, scale = jnp.linspace(-3, 3, 50), jnp.linspace(0.1, 2, 50)
    for law, shapes in (stats.uniform, ()), (stats.beta, (1, 1)), (stats.pareto, (1,)):
        np.testing.assert_allclose(law.pdf(loc + scale, *shapes, loc, scale), 1 / scale, 1e-5)
    assert ft.grad(stats.pareto.logpdf)(3.0, 1.0, 1.0, 2.0) == -1


def test_slopes_at_zero():
    np.testing.assert_allclose(ft.grad(stats.vonmises.logpdf, 1)(1.0, 0.0), math.cos(1), 1e-6)
    np.testing.assert_allclose(ft.grad(stats.gennorm.cdf)(0.0, 2.0), math.pi**-0.5, 1e-6)


def test_betabinom_rounds_down():
    expected = scipy.stats.betabinom.pmf([1, 3], 3, 0.5, 2)
    found = stats.betabinom.pmf(jnp.array([1.5, 3.5]), 3, 0.5, 2)
    np.testing.assert_allclose(found, expected, 1e-5)


def test_a_density_estimate_refuses_what_would_broadcast():
    data = jnp.array([[0.0, 1, 3], [2, 0, 1]])
    for mean, cov in (data[:, 0], 1.0), (data, jnp.eye(2)):
        with pytest.raises(ValueError, match="2 dimensions"):
            stats.gaussian_kde(data).integrate_gaussian(mean, cov)
    with pytest.raises(NotImplementedError, match="complex"):
        stats.gaussian_kde(1j * data)


def test_sampling_rounds_exactly():
    values = jnp.array([2**23 + 1, 3])
    assert ndimage.map_coordinates(values, [jnp.array([0.49999997])], 0) == 2**23 + 1
    assert ndimage.map_coordinates(values, [jnp.array([0.0])], 1) == 2**23 + 1


def test_a_convolution_along_no_axes_is_a_product():
    assert signal.fftconvolve(2.0, 3.0) == 6


@pytest.mark.parametrize("method", ["linear", "nearest"])
@pytest.mark.parametrize("fill", [None, 7.0])
def test_a_grid_may_descend_or_have_one_point(method, fill):
    grid = np.array([3.0, 1, 0]), np.array([2.0]), np.array([0.0, 4])
    values = np.arange(6.0).reshape(3, 1, 2) ** 2
    points = np.array([[0.5, 2, 1], [2.5, 2, 3], [4, 2, 0], [1, 3, 0], [np.nan, 2, 1]])
    options = {"method": method, "bounds_error": False, "fill_value": fill}
    expected = scipy.interpolate.RegularGridInterpolator(grid, values, **options)(points)
    found = interpolate.RegularGridInterpolator(grid, values, **options)(points)
    np.testing.assert_allclose(found, expected, 1e-6)


SHARES = np.array([0.125, 0.5, 0.375])
LARGE = {
    "poisson": (1e6, 1000900.0),
    "binom": (250300.0, 1e6, 0.25),
    "nbinom": (3001000.0, 1e6, 0.25),
    "betabinom": (250300.0, 1e6, 1e5, 3e5),
    "multinomial": (np.array([125200.0, 499700, 375100]), 1e6, SHARES),
    "gamma": (1000900.0, 1e6),
    "chi2": (1000900.0, 1e6),
    "beta": (0.25, 1000900.0, 3e6),
    "dirichlet": (SHARES, np.array([125200.0, 499700, 375100])),
}


@pytest.mark.parametrize("name", LARGE)
def test_log_densities_do_not_cancel_at_large_parameters(name):
    ours, theirs = (
        getattr(law, "logpmf", None) or law.logpdf
        for law in (getattr(stats, name), getattr(scipy.stats, name))
    )
    np.testing.assert_allclose(ours(*LARGE[name]), theirs(*LARGE[name]), atol=5e-4)


@pytest.mark.parametrize("a", [0.5, 1.0, 10.0, 40.0, 1e6])
def test_slopes_of_the_gamma_log_density(a):
    x = np.float32(a * np.array([1e-20, 0.125, 0.5, 1, 1.01, 8, 1e6]))
    slopes = ft.jit(ft.vmap(ft.grad(stats.gamma.logpdf, (0, 1)), (0, None)))(x, a)
    x = x.astype(float)
    np.testing.assert_allclose(
        slopes, [(a - 1) / x - 1, np.log(x) - scipy.special.psi(a)], 1e-5, 1e-6
    )


def test_a_nearly_certain_count_keeps_its_digits():
    for name, *arguments in (
        ("binom", 0, 9, 1e-9),
        ("binom", 9, 9, 1.0),
        ("nbinom", 0, 3, 1 - 2**-20),
    ):
        expected = getattr(scipy.stats, name).logpmf(*arguments)
        np.testing.assert_allclose(getattr(stats, name).logpmf(*arguments), expected, 1e-6)
    np.testing.assert_allclose(ft.grad(stats.binom.logpmf, 2)(0, 9, 0.0), -9)


def test_a_distribution_function_has_its_slope_at_the_ends():
    cases = ("gamma", 0.0, 1), ("chi2", 0.0, 2), ("beta", 0.0, 1, 3), ("beta", 1.0, 2, 1)
    for name, *arguments in cases:
        law, density = getattr(stats, name), getattr(scipy.stats, name).pdf(*arguments)
        slopes = [ft.grad(function)(*arguments) for function in (law.cdf, law.sf)]
        np.testing.assert_allclose(slopes, [density, -density], 1e-6)
        assert ft.jit(law.cdf)(*arguments) == law.cdf(*arguments) == arguments[0]
    assert ft.grad(stats.gamma.cdf, 3)(0.0, 0.5, 0.0, 2.0) == 0


@pytest.mark.parametrize(
    "name, x, y", [("poch", 0, 2), ("poch", -3, 0.5), ("beta", 0.5, -0.5), ("beta", -1.25, -1.75)]
)
def test_slopes_where_a_ratio_of_gammas_is_zero(name, x, y):
    f, h = getattr(scipy.special, name), 1e-6
    expected = np.array([f(x + h, y) - f(x - h, y), f(x, y + h) - f(x, y - h)]) / (2 * h)
    found, slopes = ft.value_and_grad(getattr(special, name), (0, 1))(float(x), float(y))
    np.testing.assert_allclose([found, *slopes], [0, *expected], 1e-5)


def test_logsumexp_has_a_slope_in_a_weight_of_zero():
    a, b = np.array([1, 3, -2, 500, np.inf, np.nan]), np.array([2.0, 0, 0, 0, 0, 0])
    function = ft.value_and_grad(lambda a, b: special.logsumexp(a, b=b), (0, 1))
    value, (in_a, in_b) = function(a, b)
    np.testing.assert_allclose(value, 1 + math.log(2), 1e-6)
    np.testing.assert_allclose(in_b, [*np.exp(a[:3] - 1) / 2, 0, 0, 0], 1e-6)
    assert in_a.tolist() == [1, 0, 0, 0, 0, 0] and not function(a, 0 * b)[1][0].any()

"""Distributions and grids at their edges, and the arguments that they refuse."""

import math

import numpy as np
import pytest
import scipy.interpolate
import scipy.stats

import functrace as ft
import functrace.numpy as jnp
from functrace.scipy import interpolate, ndimage, signal, stats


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

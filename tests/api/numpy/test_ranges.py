"""Results that are in range, although the sums, squares or products on the way to them are not."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.primitives.moments import euclidean_norm

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 3, (4, 5)).astype(np.float32)


def check(function, expected, *arguments, rtol=1e-5):
    """Eagerly and compiled, for a list of results."""
    for form in function, ft.jit(function):
        for found, wanted in zip(form(*arguments), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=rtol)


def norms(xp, x):
    vectors = [xp.linalg.norm(x, order, axis=1) for order in (None, 3, -2.5)]
    return [*vectors, xp.linalg.matrix_norm(x), xp.linalg.norm(x * (1 + 2j)), xp.std(x, 0, ddof=1)]


@pytest.mark.parametrize("scale", [1e-36, 1e-21, 1e19, 1e37])
def test_norms_and_their_slopes(scale):
    x = X * np.float32(scale)
    check(lambda x: norms(jnp, x), norms(np, x.astype(float)), x)
    slopes = ft.grad(lambda x: sum(y.sum() for y in norms(jnp, x)))
    check(lambda x: [slopes(x)], [slopes(X)], x, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-300, 1e-160, 1, 1e160, 1e300])
def test_norms_in_double_precision(scale):
    x = jnp.asarray(X.astype(float) * scale, jnp.float64)
    expected = [y * scale for y in norms(np, X.astype(float))]
    check(lambda x: norms(jnp, x), expected, x, rtol=1e-13)


def test_norm_of_zeros_infinities_and_nans():
    x = np.float32([[0, 0], [np.inf, 1], [np.nan, 1], [1e-45, 0]])
    for dtype in jnp.float32, jnp.float64:
        orders = lambda x: [jnp.linalg.norm(x, order, axis=1) for order in (2, 3)]
        check(orders, [abs(x[:, 0])] * 2, jnp.asarray(x, dtype))


def test_norm_of_several_arrays_is_smooth_where_one_is_zero():
    joint = lambda x, y: euclidean_norm([x, y], [0])
    slopes = ft.grad(joint, (0, 1))
    check(slopes, [[0.6, 0.8], [0, 0, 0]], jnp.array([3e30, 4e30]), jnp.zeros(3))


def test_means_and_variances():
    def moments(xp, x, spike):
        masked = xp.mean(x, 1, where=X > 1.5), xp.nanmean(x), xp.mean(x * 1j)
        return [xp.mean(x), xp.mean(x, 0), xp.std(x), *masked, xp.var(spike), xp.nanvar(spike)]

    x, spike = X * np.float32(1e38), np.float32([1e20] + [0] * 99)
    check(lambda *a: moments(jnp, *a), moments(np, x.astype(float), spike.astype(float)), x, spike)
    check(lambda x: [x.mean()], [np.float32(1e-44)], np.full(1000, 1e-44, np.float32))


@pytest.mark.parametrize("scale", [1e-30, 1e18, 1e38])
def test_weighted_means_and_correlations(scale):
    def statistics(xp, x):
        found = [xp.average(x, 1, x), xp.corrcoef(x)]
        return found + [xp.cov(x * 10, aweights=x[0] * 1e20)] if scale == 1e18 else found

    x = X * np.float32(scale)
    check(lambda x: statistics(jnp, x), statistics(np, x.astype(float)), x, rtol=1e-4)


def test_spans_wider_than_the_greatest_number():
    def spans(xp, ends):
        points, step = xp.linspace(ends[0], ends[1], 4, retstep=True)
        middles = xp.median(abs(ends)), xp.quantile(ends, 0.25), xp.trapezoid(abs(ends))
        return [points, step, xp.interp(ends / 3, ends, ends), *middles]

    ends = np.float32([-3e38, 3e38])
    check(lambda x: spans(jnp, x), spans(np, ends.astype(float)), ends)
    wide = (
        jnp.linspace(-1e308, 1e308, 3, dtype="float64"),
        jnp.geomspace(1e-300, 1e300, 3, dtype="f8"),
    )
    np.testing.assert_allclose(wide, [[-1e308, 0, 1e308], [1e-300, 1, 1e300]], rtol=1e-12)


def test_fitting_and_conditioning_at_extreme_scales():
    x = np.float32([1, 2, 4, 7])
    check(lambda x, y: [jnp.polyfit(x, y, 1)], [[2e-25, 1]], x * np.float32(1e25), 2 * x + 1)
    conditions = lambda xp, a: [xp.linalg.cond(a, order) for order in (2, 1, "fro")]
    a = X[:, :4] * np.float32(1e38)
    check(lambda a: conditions(jnp, a), conditions(np, a.astype(float)), a, rtol=1e-4)

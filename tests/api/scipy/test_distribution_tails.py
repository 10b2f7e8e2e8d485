"""Distributions at extreme parameters, far in their tails and at the edges of their supports."""

import math

import mpmath as mp
import numpy as np
import pytest
import scipy.stats

import functrace as ft
from functrace.scipy import special, stats


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(60):
        yield


def columns(points, dtype=np.float32):
    """The points as arrays, and as the exact numbers that float32 holds."""
    rounded = np.array(points, np.float32)
    return list(rounded.astype(dtype).T), [list(map(mp.mpf, row)) for row in rounded.tolist()]


def tails(log_density, x, peak, width):
    """Both tails of a narrow density, from the integral over the smaller."""
    step = (1 if x > peak else -1) * width / (1 + abs(x - peak) / width)
    ratio = lambda u: mp.exp(log_density(x + step * u) - log_density(x))
    integral = mp.quad(ratio, [0, 3, 7, 16, 50], method="gauss-legendre", maxdegree=3)
    small = abs(step) * mp.exp(log_density(x)) * integral
    return [mp.log(small), mp.log1p(-small)][:: -1 if x > peak else 1]


def gamma_density(x, a):
    return (a - 1) * mp.log(x) - x - mp.loggamma(a)


def beta_density(x, a, b):
    return (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b))


def gamma_tails(x, a):
    if a > 1e3:
        return tails(lambda t: gamma_density(t, a), x, a, mp.sqrt(a))
    lower, upper = mp.gammainc(a, 0, x, True), mp.gammainc(a, x, mp.inf, True)
    return [mp.log(p) if p < 0.5 else mp.log1p(-q) for p, q in ((lower, upper), (upper, lower))]


def beta_tails(x, a, b):
    if min(a, b) > 1e3:
        width = mp.sqrt(a * b / (a + b) ** 3)
        return tails(lambda t: beta_density(t, a, b), x, a / (a + b), width)
    lower = mp.betainc(a, b, 0, x, True)
    return [mp.log(lower), mp.log1p(-lower)]


GAMMA = [(160, 3), (2000, 3), (1e-30, 30), (0.5, 1e-20), (3, 1e-20), (0.9, 0.009), (52, 50)]
GAMMA += [(1e15, 1e15), (1e10 - 5e5, 1e10), (1e7 + 9e4, 1e7)]
BETA = [(1e-30, 30, 2), (0.9, 3, 1e-20), (0.3, 0.009, 2), (0.45, 60, 70), (5e-15, 2, 1e15)]
BETA += [(0.5, 1e15, 1e15), (0.2501, 1e9, 3e9), (1e-20, 0.01, 2)]


@pytest.mark.parametrize(
    "law, points, oracle", [(stats.gamma, GAMMA, gamma_tails), (stats.beta, BETA, beta_tails)]
)
def test_incomplete_functions_and_their_logarithms(law, points, oracle):
    operands, exact = columns(points, np.float64)
    expected = np.array([oracle(*point) for point in exact], float).T
    all_four = lambda *xs: [f(*xs) for f in (law.logcdf, law.logsf, law.cdf, law.sf)]
    with ft.enable_x64():
        for function in all_four, ft.jit(all_four):
            np.testing.assert_allclose(function(*operands), [*expected, *np.exp(expected)], 1e-10)


def test_slopes_of_a_log_tail():
    operands, exact = columns(GAMMA)
    found = ft.jit(ft.vmap(ft.grad(stats.gamma.logsf, (0, 1))))(*operands)
    in_x = [-mp.exp(gamma_density(x, a) - gamma_tails(x, a)[1]) for x, a in exact]
    steps = [1e-5 * min(a, mp.sqrt(a)) for _, a in exact]
    in_a = [
        (gamma_tails(x, a + h)[1] - gamma_tails(x, a - h)[1]) / (2 * h)
        for (x, a), h in zip(exact, steps)
    ]
    np.testing.assert_allclose(found, np.array([in_x, in_a], float), 1e-6, 1e-38)


def test_second_derivatives_of_the_incomplete_gamma_function():
    operands, exact = columns([(0.005, 0.5), (3, 5), (80, 75)], np.float64)
    with ft.enable_x64():
        found = ft.jit(ft.vmap(ft.jacfwd(ft.jacfwd(special.gammainc))))(*operands)
    expected = [mp.diff(lambda a, x=x: mp.gammainc(a, 0, x, True), a, 2) for a, x in exact]
    np.testing.assert_allclose(found, np.array(expected, float), 1e-9)


def binomial(k, n, p):
    return beta_density(p, k + 1, n - k + 1) - mp.log(n + 1)


LARGE_COUNTS = {
    stats.poisson.logpmf: (lambda k, mu: gamma_density(mu, k + 1), (1e9 + 4e4, 1e9)),
    stats.gamma.logpdf: (gamma_density, (1e12 - 3e6, 1e12)),
    stats.beta.logpdf: (beta_density, (0.30002, 3e8, 7e8)),
    stats.binom.logpmf: (binomial, (3e8 + 2e4, 1e9, 0.3)),
    stats.nbinom.logpmf: (
        lambda k, n, p: binomial(n, n + k, p) + mp.log(n / (n + k)),
        (7e8 + 5e4, 3e8, 0.3),
    ),
    lambda x, a, b: stats.dirichlet.logpdf(x, ft.numpy.concatenate([a, b])): (
        beta_density,
        (0.75002, 3e8, 1e8),
    ),
}


@pytest.mark.parametrize("function", LARGE_COUNTS)
def test_log_densities_keep_their_digits_at_large_counts(function):
    oracle, point = LARGE_COUNTS[function]
    operands, (exact,) = columns([point])
    for form in function, ft.jit(function):
        np.testing.assert_allclose(form(*operands), float(oracle(*exact)), 1e-6)


def test_truncated_normals_that_are_narrow_or_far_out():
    points = [(5e-10, 0, 1e-9), (0, -1e-6, 1e-6), (3.0001, 3, 3.0003), (1000.001, 1000, np.inf)]
    operands, exact = columns([*points, (-20.1, -21, -20), (0.2, -0.1, 0.5), (6, -np.inf, 7)])
    mass = lambda a, b: mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)
    expected = [[mp.npdf(x), mass(a, x), mass(x, b)] for x, a, b in exact]
    expected = [[mp.log(p / mass(a, b)) for p in row] for row, (_, a, b) in zip(expected, exact)]
    law = stats.truncnorm
    three = lambda *xs: [f(*xs) for f in (law.logpdf, law.logcdf, law.logsf)]
    for function in three, ft.jit(three):
        np.testing.assert_allclose(function(*operands), np.array(expected, float).T, 1e-5)


def test_a_distribution_function_has_the_density_for_its_slope_at_a_bound():
    x = np.array([-1, 1.5], np.float32)
    slopes = ft.vmap(ft.grad(lambda x: stats.truncnorm.cdf(x, -1.0, 1.5)))(x)
    np.testing.assert_allclose(slopes, scipy.stats.truncnorm.pdf(x, -1, 1.5), 1e-5)


@pytest.mark.parametrize(
    "name, function, point",
    [
        ("cauchy", "logcdf", (1e10,)),
        ("cauchy", "logpdf", (1e30,)),
        ("pareto", "logcdf", (1e6, 2)),
        ("t", "logpdf", (1e30, 3)),
        ("t", "logpdf", (2, np.inf)),
        ("gennorm", "cdf", (0.3, 100)),
        ("gamma", "logpdf", (0, 1)),
    ],
)
def test_values_whose_intermediates_are_out_of_range(name, function, point):
    found, expected = (getattr(getattr(m, name), function)(*point) for m in (stats, scipy.stats))
    np.testing.assert_allclose(found, expected, 2e-6)


def test_the_dirichlet_density_on_a_face():
    on_face = lambda a: stats.dirichlet.logpdf(np.array([0, 0.25, 0.75]), np.array([a, 2, 2]))
    expected = [np.inf, math.log(24 * 0.25 * 0.75), -np.inf]
    np.testing.assert_allclose([on_face(a) for a in (0.25, 1, 2)], expected, 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda s: stats.norm.cdf(np.inf, s, s),
        lambda s: stats.pareto.cdf(np.inf, s),
        lambda s: stats.gamma.logcdf(-1.0, s, 0, s),
        lambda s: stats.gamma.pdf(0.0, s),
        lambda s: stats.gumbel_r.cdf(-300.0, s),
        lambda s: stats.gennorm.pdf(1e30, s),
    ],
)
def test_a_constant_limit_has_no_slope(function):
    assert ft.grad(function)(2.0) == 0 and ft.jacfwd(function)(2.0) == 0


def test_debug_nans_minds_only_the_result():
    with ft.debug_nans():
        assert special.gammainc(1e15, 1e15) == 0.5 and np.isfinite(stats.gamma.logsf(2000.0, 3.0))
        with pytest.raises(FloatingPointError, match="igamma"):
            special.gammainc(-1.0, 1.0)

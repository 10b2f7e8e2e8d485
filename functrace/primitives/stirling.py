"""Logarithms of gamma and beta densities that stay accurate when their parameters are large.

Near the peak, terms of size a * log(a) cancel to about log(a). The gamma density is therefore
taken relative to its value at x = a, which Stirling's series gives directly, as a function of the
gap x - a. The beta density is a ratio of gamma densities.
"""

import math

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.primitives.elementary import log, log1p
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, like, maximum, stop_gradient
from functrace.primitives.special import (
    bernoulli_number,
    by_precision,
    either,
    lgamma,
    polynomial,
    xlogy,
)

STIRLING_FROM = 10
_STIRLING_SERIES = [float(bernoulli_number(n) / (n * (n - 1))) for n in range(2, 16, 2)]
_NEAR = 0.3


def doubled(x: Array) -> Array:
    return converted(x, dtypes.float64)


def stirling_remainder(z: Array) -> Array:
    """lgamma(z) - ((z - 1/2) * log(z) - z + log(2 * pi) / 2), for |z| >= 10."""
    inverse, terms = 1 / z, 3 if z.dtype == dtypes.float32 else 7
    return polynomial(inverse * inverse, _STIRLING_SERIES[:terms]) * inverse


def _log1pmx_series(x: Array) -> Array:
    ratio = x / (2 + x)  # log1p(x) is 2 * atanh(ratio)
    odd = [2 / (2 * k + 3) for k in range(by_precision(x, 4, 10))]
    return ratio * (ratio * ratio * polynomial(ratio * ratio, odd) - x)


def log1pmx(x: Array) -> Array:
    """log(1 + x) - x, accurate near 0."""
    return either(abs(x) < _NEAR, x, _log1pmx_series, lambda x: log1p(x) - x, 0)


def log_gamma_density(x: Array, a: Array, gap: Array | None = None, drop: int = 1) -> Array:
    """The logarithm of x**(a - drop) * exp(-x) / gamma(a), for a finite x.

    `gap` is the value of x - a, from a caller who knows it better than the rounded x and a do.
    """
    rough = x - a
    if gap is not None:
        gap = stop_gradient(converted(gap, x.dtype, x.weak_type)) + (rough - stop_gradient(rough))
    scaled = (a >= STIRLING_FROM) & (x > by_precision(x, 1e-36, 1e-306) * a)
    centre, gap = where(scaled, a, 1), where(scaled, rough if gap is None else gap, x)
    near = scaled & (abs(gap) < _NEAR * a)
    step = where(near, gap / centre, 0)
    close = (a - drop) * _log1pmx_series(step) - drop * step
    varying = where(near, close, xlogy(a - drop, x / centre) - gap)
    at_a = (0.5 - drop) * log(centre) - math.log(math.tau) / 2 - stirling_remainder(centre)
    return varying + where(scaled, at_a, -lgamma(a))


def common_scale(total: Array) -> Array:
    """Any factor cancels in a ratio of gamma densities. This one puts each near its peak."""
    return stop_gradient(maximum(total, like(total, 1)))


def beta_gap(x: Array, a: Array, b: Array) -> Array:
    """(a + b) * x - a, in float64."""
    x, a, b = map(doubled, (x, a, b))
    return b * x - a * (1 - x)


def log_beta_density(x: Array, a: Array, b: Array, drop: int = 1) -> Array:
    """The logarithm of (x * (1 - x))**-drop * x**a * (1 - x)**b / beta(a, b).

    `a` and `b` may be float64 when `x` is not, so that sums of large counts are not rounded.
    """
    gap = beta_gap(x, a, b)
    a, b = (converted(p, x.dtype, p.weak_type) for p in (a, b))
    scale = common_scale(a + b)
    first = log_gamma_density(scale * x, a, gap, drop)
    second = log_gamma_density(scale * (1 - x), b, -gap, drop)
    whole = log_gamma_density(scale, a + b, like(x, 0), drop)
    return first + second + (drop * log(scale) - whole)

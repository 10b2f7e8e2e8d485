"""The Cauchy distribution, of density 1 / (pi * (1 + x**2))."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy.stats._family import exp_of, log_density, log_of, probability, quantile

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _upper_quantile(q: Array) -> Array:
    # The tangent is taken of an angle near 0, where it keeps its digits.
    tails = lambda q: 1 / jnp.tan(math.pi * jnp.where(q < 0.5, q, -(1 - q)))
    return either(abs(q - 0.5) > 0.25, q, tails, lambda q: jnp.tan(math.pi * (0.5 - q)), 0.25)


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return -jnp.log1p(x * x) - math.log(math.pi)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return jnp.arctan2(1, -x) / math.pi


@probability
def sf(x: Array) -> Array:
    """P(X > x)."""
    return jnp.arctan2(1, x) / math.pi


@quantile
def ppf(q: Array) -> Array:
    """The inverse of `cdf`."""
    return -_upper_quantile(q)


@quantile
def isf(q: Array) -> Array:
    """The inverse of `sf`."""
    return _upper_quantile(q)


pdf = exp_of(logpdf)
logcdf = log_of(cdf)
logsf = log_of(sf)

"""The Cauchy distribution, of density 1 / (pi * (1 + x**2))."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy.stats._family import (
    exp_of,
    log1p_square,
    log_density,
    log_probability,
    probability,
    quantile,
)

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _upper_quantile(q: Array) -> Array:
    # The tangent is taken of an angle near 0, where it keeps its digits.
    tails = lambda q: 1 / jnp.tan(math.pi * jnp.where(q < 0.5, q, -(1 - q)))
    return either(abs(q - 0.5) > 0.25, q, tails, lambda q: jnp.tan(math.pi * (0.5 - q)), 0.25)


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return -log1p_square(x) - math.log(math.pi)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return sf(-x)


@probability
def sf(x: Array) -> Array:
    """P(X > x)."""
    infinite = jnp.isinf(x)
    return jnp.where(
        infinite, (x < 0).astype(x.dtype), jnp.arctan2(1, jnp.where(infinite, 0, x)) / math.pi
    )


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return log_probability(cdf(x), sf(x))


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return logcdf(-x)


@quantile
def ppf(q: Array) -> Array:
    """The inverse of `cdf`."""
    return -_upper_quantile(q)


@quantile
def isf(q: Array) -> Array:
    """The inverse of `sf`."""
    return _upper_quantile(q)


pdf = exp_of(logpdf)

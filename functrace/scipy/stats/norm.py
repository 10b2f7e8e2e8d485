"""The normal distribution."""

import math

from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log_density, probability, quantile

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return -0.5 * (x * x + math.log(2 * math.pi))


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return special.ndtr(x)


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return special.log_ndtr(x)


@probability
def sf(x: Array) -> Array:
    """P(X > x)."""
    return special.ndtr(-x)


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return special.log_ndtr(-x)


@quantile
def ppf(q: Array) -> Array:
    """The inverse of `cdf`."""
    return special.ndtri(q)


@quantile
def isf(q: Array) -> Array:
    """The inverse of `sf`."""
    return -special.ndtri(q)


pdf = exp_of(logpdf)

"""The chi-squared distribution: the gamma distribution of shape df / 2 and scale 2."""

from functrace.core.array import Array
from functrace.scipy.stats import gamma
from functrace.scipy.stats._family import exp_of, log_density, probability

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


@log_density
def logpdf(x: Array, df: Array) -> Array:
    """The logarithm of the density."""
    return gamma.logpdf(x, df / 2, scale=2)


@probability
def cdf(x: Array, df: Array) -> Array:
    """P(X <= x)."""
    return gamma.cdf(x, df / 2, scale=2)


@probability
def sf(x: Array, df: Array) -> Array:
    """P(X > x)."""
    return gamma.sf(x, df / 2, scale=2)


@probability
def logcdf(x: Array, df: Array) -> Array:
    """log P(X <= x)."""
    return gamma.logcdf(x, df / 2, scale=2)


@probability
def logsf(x: Array, df: Array) -> Array:
    """log P(X > x)."""
    return gamma.logsf(x, df / 2, scale=2)


pdf = exp_of(logpdf)

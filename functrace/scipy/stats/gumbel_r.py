"""The Gumbel distribution of maxima, of density exp(-x - exp(-x))."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats import gumbel_l
from functrace.scipy.stats._family import exp_of, log_density, probability, quantile

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return gumbel_l.logpdf(-x)


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return gumbel_l.logsf(-x)


@probability
def sf(x: Array) -> Array:
    """P(X > x)."""
    return gumbel_l.cdf(-x)


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return gumbel_l.logcdf(-x)


@quantile
def ppf(p: Array) -> Array:
    """The inverse of `cdf`."""
    return -jnp.log(-jnp.log(p))


pdf = exp_of(logpdf)
cdf = exp_of(logcdf)

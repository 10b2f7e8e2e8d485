"""The exponential distribution, of density exp(-x) on x >= 0."""

import math

import functrace.numpy as jnp
from functrace import nn
from functrace.core.array import Array
from functrace.scipy.stats._family import at_least, exp_of, log_density, probability, quantile

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return jnp.where(x < 0, -math.inf, -x)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return -jnp.expm1(-at_least(x, 0))


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return nn.log1mexp(at_least(x, 0))


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return -at_least(x, 0)


@quantile
def ppf(q: Array) -> Array:
    """The inverse of `cdf`."""
    return -jnp.log1p(-q)


pdf = exp_of(logpdf)
sf = exp_of(logsf)

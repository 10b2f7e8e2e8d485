"""The Gumbel distribution of minima, of density exp(x - exp(x))."""

import math

import functrace.numpy as jnp
from functrace import nn
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy.stats._family import exp_of, log_density, probability, quantile, restricted

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _overflows(x: Array) -> Array:
    """There the slope of exp(x) would turn a gradient of zero into NaN."""
    return x > math.log(jnp.finfo(x.dtype).max) - 1e-5


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return restricted(lambda x: x - jnp.exp(x), x, _overflows(x), 0)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return -jnp.expm1(logsf(x))


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return either(x < -40, x, jnp.positive, lambda x: nn.log1mexp(-logsf(x)), -40)


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return restricted(lambda x: -jnp.exp(x), x, _overflows(x), 0)


@quantile
def ppf(p: Array) -> Array:
    """The inverse of `cdf`."""
    return jnp.log(-jnp.log1p(-p))


pdf = exp_of(logpdf)
sf = exp_of(logsf)

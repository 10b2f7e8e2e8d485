"""The Gumbel distribution of minima, of density exp(x - exp(x))."""

import functrace.numpy as jnp
from functrace import nn
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy.stats._family import exp_of, log_density, probability, quantile

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return x - jnp.exp(x)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return -jnp.expm1(-jnp.exp(x))


@probability
def logcdf(x: Array) -> Array:
    """log P(X <= x)."""
    return either(x < -40, x, jnp.positive, lambda x: nn.log1mexp(jnp.exp(x)), -40)


@probability
def logsf(x: Array) -> Array:
    """log P(X > x)."""
    return -jnp.exp(x)


@quantile
def ppf(p: Array) -> Array:
    """The inverse of `cdf`."""
    return jnp.log(-jnp.log1p(-p))


pdf = exp_of(logpdf)
sf = exp_of(logsf)

"""The Pareto distribution, of density b / x**(b + 1) on x >= 1."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import (
    at_least,
    exp_of,
    log_density_with_edge,
    log_probability,
    probability,
    quantile,
    restricted,
)

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density_with_edge
def logpdf(x: Array, b: Array) -> Array:
    """The logarithm of the density."""
    return restricted(lambda x: jnp.log(b) - (b + 1) * jnp.log(x), x, (x < 1) | (x == math.inf), 1)


@probability
def cdf(x: Array, b: Array) -> Array:
    """P(X <= x)."""
    return -jnp.expm1(logsf(x, b))


@probability
def logcdf(x: Array, b: Array) -> Array:
    """log P(X <= x)."""
    return log_probability(cdf(x, b), sf(x, b))


@probability
def logsf(x: Array, b: Array) -> Array:
    """log P(X > x)."""
    return restricted(lambda x: -b * jnp.log(at_least(x, 1)), x, x == math.inf, 1)


@quantile
def ppf(q: Array, b: Array) -> Array:
    """The inverse of `cdf`."""
    return jnp.exp(-jnp.log1p(-q) / b)


pdf = exp_of(logpdf)
sf = exp_of(logsf)

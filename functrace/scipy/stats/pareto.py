"""The Pareto distribution, of density b / x**(b + 1) on x >= 1."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import (
    at_least,
    exp_of,
    log_density_with_edge,
    log_of,
    probability,
    quantile,
    restricted,
)

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


@log_density_with_edge
def logpdf(x: Array, b: Array) -> Array:
    """The logarithm of the density."""
    return restricted(lambda x: jnp.log(b) - (b + 1) * jnp.log(x), x, x < 1, 1)


@probability
def cdf(x: Array, b: Array) -> Array:
    """P(X <= x)."""
    return -jnp.expm1(-b * jnp.log(at_least(x, 1)))


@probability
def logsf(x: Array, b: Array) -> Array:
    """log P(X > x)."""
    return -b * jnp.log(at_least(x, 1))


@quantile
def ppf(q: Array, b: Array) -> Array:
    """The inverse of `cdf`."""
    return jnp.exp(-jnp.log1p(-q) / b)


pdf = exp_of(logpdf)
sf = exp_of(logsf)
logcdf = log_of(cdf)

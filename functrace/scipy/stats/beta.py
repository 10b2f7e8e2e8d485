"""The beta distribution, of density x**(a - 1) * (1 - x)**(b - 1) / beta(a, b) on [0, 1]."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import (
    exp_of,
    log_density_with_edge,
    log_of,
    only,
    probability,
    restricted,
)
from functrace.scipy.stats._saddle_point import log_beta_density

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _below(x: Array, a: Array, b: Array) -> Array:
    # An end is left in where its parameter is 1, for only then is its slope finite and not zero.
    outside = jnp.where(a == 1, x < 0, x <= 0) | jnp.where(b == 1, x > 1, x >= 1)
    return jnp.where(outside, x >= 1, special.betainc(a, b, jnp.where(outside, 0.5, x)))


@log_density_with_edge
def logpdf(x: Array, a: Array, b: Array) -> Array:
    """The logarithm of the density."""
    form = lambda x: log_beta_density(x, a, b)
    return only(restricted(form, x, (x < 0) | (x > 1), 0.5), (a > 0) & (b > 0))


@probability
def cdf(x: Array, a: Array, b: Array) -> Array:
    """P(X <= x)."""
    return _below(x, a, b)


@probability
def sf(x: Array, a: Array, b: Array) -> Array:
    """P(X > x)."""
    return _below(1 - x, b, a)


pdf = exp_of(logpdf)
logcdf = log_of(cdf)
logsf = log_of(sf)

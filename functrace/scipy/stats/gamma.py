"""The gamma distribution, of density x**(a - 1) * exp(-x) / gamma(a) on x >= 0."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log_density, log_of, probability, restricted
from functrace.scipy.stats._saddle_point import log_gamma_density

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _before_support(x: Array, a: Array) -> Array:
    """0 itself is left in where a is 1, for only then is the slope there finite and not zero."""
    return jnp.where(a == 1, x < 0, x <= 0)


@log_density
def logpdf(x: Array, a: Array) -> Array:
    """The logarithm of the density."""
    return restricted(lambda x: log_gamma_density(x, a), x, x < 0, 1)


@probability
def cdf(x: Array, a: Array) -> Array:
    """P(X <= x)."""
    return either(_before_support(x, a), x, jnp.zeros_like, lambda x: special.gammainc(a, x), 1)


@probability
def sf(x: Array, a: Array) -> Array:
    """P(X > x)."""
    return either(_before_support(x, a), x, jnp.ones_like, lambda x: special.gammaincc(a, x), 1)


pdf = exp_of(logpdf)
logcdf = log_of(cdf)
logsf = log_of(sf)

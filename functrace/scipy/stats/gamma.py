"""The gamma distribution, of density x**(a - 1) * exp(-x) / gamma(a) on x >= 0."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.incomplete import igamma
from functrace.scipy.stats._family import certainty, exp_of, log_density, restricted, tails
from functrace.scipy.stats._saddle_point import log_gamma_density

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def tail(x: Array, a: Array, complement: bool, logarithm: bool) -> Array:
    # 0 itself has a slope where a is 1, for only then is that finite and not zero.
    before = x <= 0 if logarithm and not complement else jnp.where(a == 1, x < 0, x <= 0)
    inside = igamma(a, jnp.where(before, 1, x), complement=complement, logarithm=logarithm)
    return jnp.where(before, certainty(complement, logarithm), inside)


@log_density
def logpdf(x: Array, a: Array) -> Array:
    """The logarithm of the density."""
    outside = jnp.where(a > 1, x <= 0, x < 0) | (x == math.inf)
    return restricted(lambda x: log_gamma_density(x, a), x, outside, 1)


cdf, sf, logcdf, logsf = tails(tail)
pdf = exp_of(logpdf)

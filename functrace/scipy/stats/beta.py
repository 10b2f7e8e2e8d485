"""The beta distribution, of density x**(a - 1) * (1 - x)**(b - 1) / beta(a, b) on [0, 1]."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.incomplete import betainc
from functrace.scipy.stats._family import (
    certainty,
    exp_of,
    log_density_with_edge,
    only,
    restricted,
    tails,
)
from functrace.scipy.stats._saddle_point import log_beta_density

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _tail(x: Array, a: Array, b: Array, complement: bool, logarithm: bool) -> Array:
    # An end has a slope where its parameter is 1, for only then is that finite and not zero.
    before = x <= 0 if logarithm and not complement else jnp.where(a == 1, x < 0, x <= 0)
    after = x >= 1 if logarithm and complement else jnp.where(b == 1, x > 1, x >= 1)
    x = jnp.where(before | after, 0.5, x)
    inside = betainc(a, b, x, complement=complement, logarithm=logarithm)
    inside = jnp.where(after, certainty(not complement, logarithm), inside)
    return jnp.where(before, certainty(complement, logarithm), inside)


@log_density_with_edge
def logpdf(x: Array, a: Array, b: Array) -> Array:
    """The logarithm of the density."""
    form = lambda x: log_beta_density(x, a, b)
    outside = jnp.where(a > 1, x <= 0, x < 0) | jnp.where(b > 1, x >= 1, x > 1)
    return only(restricted(form, x, outside, 0.5), (a > 0) & (b > 0))


cdf, sf, logcdf, logsf = tails(_tail)
pdf = exp_of(logpdf)

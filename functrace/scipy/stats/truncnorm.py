"""The normal distribution cut to [a, b], which are in standard deviations from `loc`."""

import math

import functrace.numpy as jnp
from functrace import nn
from functrace.core.array import Array
from functrace.primitives.special import either
from functrace.scipy import special
from functrace.scipy.stats import norm
from functrace.scipy.stats._family import exp_of, log_density, only, probability, restricted

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]


def _log_mass(low: Array, high: Array) -> Array:
    """log(ndtr(high) - ndtr(low)), worked in the lower tail, where ndtr keeps its digits."""
    start, end = jnp.where(low > 0, -high, low), jnp.where(low > 0, -low, high)
    # An infinite bound is a constant: its own slope would be 0 * inf.
    top = either(end == math.inf, end, jnp.zeros_like, special.log_ndtr, 0)
    unbounded = start == -math.inf
    gap = top - special.log_ndtr(jnp.where(unbounded, 0, start))
    return top + nn.log1mexp(jnp.where(unbounded, math.inf, gap))


def _log_below(x: Array, a: Array, b: Array) -> Array:
    outside = (x <= a) | (x >= b)
    part = _log_mass(a, jnp.where(outside, b, x)) - _log_mass(a, b)
    return only(jnp.where(x <= a, -math.inf, part), a < b)


@log_density
def logpdf(x: Array, a: Array, b: Array) -> Array:
    """The logarithm of the density."""
    return only(restricted(norm.logpdf, x, (x < a) | (x > b), 0) - _log_mass(a, b), a < b)


@probability
def logcdf(x: Array, a: Array, b: Array) -> Array:
    """log P(X <= x)."""
    return _log_below(x, a, b)


@probability
def logsf(x: Array, a: Array, b: Array) -> Array:
    """log P(X > x)."""
    return _log_below(-x, -b, -a)


pdf = exp_of(logpdf)
cdf = exp_of(logcdf)
sf = exp_of(logsf)

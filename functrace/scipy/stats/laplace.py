"""The Laplace distribution, of density exp(-|x|) / 2."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import exp_of, log_density, probability

__all__ = ["cdf", "logpdf", "pdf"]


@log_density
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return -abs(x) - math.log(2)


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    tail = 0.5 * jnp.exp(jnp.where(x < 0, x, -x))
    return jnp.where(x < 0, tail, 1 - tail)


pdf = exp_of(logpdf)

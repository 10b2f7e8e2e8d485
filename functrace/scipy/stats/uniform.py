"""The uniform distribution on [loc, loc + scale]."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import (
    at_least,
    exp_of,
    log_density_with_edge,
    probability,
    quantile,
)

__all__ = ["cdf", "logpdf", "pdf", "ppf"]


@log_density_with_edge
def logpdf(x: Array) -> Array:
    """The logarithm of the density."""
    return jnp.where((x < 0) | (x > 1), -math.inf, 0 * jnp.sign(x))


@probability
def cdf(x: Array) -> Array:
    """P(X <= x)."""
    return jnp.where(x > 1, 1, at_least(x, 0))


@quantile
def ppf(q: Array) -> Array:
    """The inverse of `cdf`."""
    return q


pdf = exp_of(logpdf)

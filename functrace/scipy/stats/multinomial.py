"""How often each outcome comes up in n trials, given their probabilities p."""

import math

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.primitives.operators import promote
from functrace.scipy.special._support import as_count
from functrace.scipy.stats._family import exp_of
from functrace.scipy.stats._saddle_point import log_multinomial_mass

__all__ = ["logpmf", "pmf"]


def logpmf(x: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of the counts along the last axis of x."""
    x, n, p = promote(as_count(x), as_count(n), p, to=dtypes.to_inexact)
    outside = (x.astype(dtypes.float64).sum(-1).astype(x.dtype) != n) | (x < 0).any(-1)
    x = jnp.where(outside[..., None], 0, x)
    return jnp.where(outside, -math.inf, log_multinomial_mass(x, jnp.where(outside, 0, n), p))


pmf = exp_of(logpmf)

"""How often each outcome comes up in n trials, given their probabilities p."""

import math

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.primitives.operators import promote
from functrace.scipy.special._support import as_count
from functrace.scipy.stats._family import vanishing
from functrace.scipy.stats._saddle_point import log_multinomial_mass

__all__ = ["logpmf", "pmf"]


def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The logarithm of the probability of the counts along the last axis of x.

    There are `n` draws, and `p` has the probability of each category along its last axis.
    """
    x, n, p = promote(as_count(x), as_count(n), p, to=dtypes.to_inexact)
    outside = (x.astype(dtypes.float64).sum(-1).astype(x.dtype) != n) | (x < 0).any(-1)
    x = jnp.where(outside[..., None], 0, x)
    return jnp.where(outside, -math.inf, log_multinomial_mass(x, jnp.where(outside, 0, n), p))


def pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """The probability of the counts along the last axis of x."""
    counts, p = promote(as_count(x), p, to=dtypes.to_inexact)
    absent = (p == 0) & (counts > 0)
    powers = (jnp.where(absent, p, 1) ** jnp.where(absent, counts, 1)).prod(-1)
    return vanishing(logpmf(x, n, jnp.where(absent, 1, p)), absent.any(-1), powers, 1)

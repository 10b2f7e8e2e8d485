"""How often each outcome comes up in n trials, given their probabilities p."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import exp_of, promoted
from functrace.scipy.stats._saddle_point import log_multinomial_mass

__all__ = ["logpmf", "pmf"]


@promoted
def logpmf(x: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of the counts along the last axis of x."""
    return jnp.where(x.sum(-1) == n, log_multinomial_mass(x, n, p), -math.inf)


pmf = exp_of(logpmf)

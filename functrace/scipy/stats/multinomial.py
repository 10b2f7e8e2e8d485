"""How often each outcome comes up in n trials, given their probabilities p."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, promoted

__all__ = ["logpmf", "pmf"]


@promoted
def logpmf(x: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of the counts along the last axis of x."""
    terms = special.xlogy(x, p) - special.gammaln(x + 1)
    return jnp.where(x.sum(-1) == n, special.gammaln(n + 1) + terms.sum(-1), -math.inf)


pmf = exp_of(logpmf)

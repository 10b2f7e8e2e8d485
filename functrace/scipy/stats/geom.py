"""The number of trials of probability p up to and including the first success."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import mass_of_trials, restricted, shifted

__all__ = ["logpmf", "pmf"]


@shifted
def logpmf(k: Array, p: Array) -> Array:
    """The logarithm of the probability of k."""
    return restricted(lambda k: special.xlog1py(k - 1, -p) + jnp.log(p), k, k <= 0, 1)


@shifted
def pmf(k: Array, p: Array) -> Array:
    """The probability of k."""
    return mass_of_trials(lambda p: logpmf(k, p), p, 1, k - 1)

"""The number of failures before success number n, in trials of probability p."""

import math

from functrace.core.array import Array
from functrace.scipy.stats._family import mass_of_trials, restricted, shifted
from functrace.scipy.stats._saddle_point import log_negative_binomial_mass

__all__ = ["logpmf", "pmf"]


@shifted
def logpmf(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k."""
    return restricted(
        lambda k: log_negative_binomial_mass(k, n, p), k, (k < 0) | (k == math.inf), 0
    )


@shifted
def pmf(k: Array, n: Array, p: Array) -> Array:
    """The probability of k."""
    return mass_of_trials(lambda p: logpmf(k, n, p), p, n, k)

"""The binomial distribution whose probability is drawn from beta(a, b)."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy.stats._family import exp_of, only, restricted, shifted
from functrace.scipy.stats._saddle_point import log_beta_binomial_mass

__all__ = ["logpmf", "pmf"]


@shifted
def logpmf(k: Array, n: Array, a: Array, b: Array) -> Array:
    """The logarithm of the probability of k, rounded down."""
    k = jnp.floor(k)
    form = lambda k: log_beta_binomial_mass(k, n, a, b)
    return only(restricted(form, k, (k < 0) | (k > n), 0), (n >= 0) & (a > 0) & (b > 0))


pmf = exp_of(logpmf)

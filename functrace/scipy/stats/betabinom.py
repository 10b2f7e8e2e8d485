"""The binomial distribution whose probability is drawn from beta(a, b)."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, only, restricted, shifted

__all__ = ["logpmf", "pmf"]


@shifted
def logpmf(k: Array, n: Array, a: Array, b: Array) -> Array:
    """The logarithm of the probability of k, rounded down."""
    k = jnp.floor(k)

    def form(k: Array) -> Array:
        ways = -special.betaln(n - k + 1, k + 1) - jnp.log1p(n)
        return ways + special.betaln(k + a, n - k + b) - special.betaln(a, b)

    return only(restricted(form, k, (k < 0) | (k > n), 0), (n >= 0) & (a > 0) & (b > 0))


pmf = exp_of(logpmf)

"""The number of failures before success number n, in trials of probability p."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, restricted, shifted

__all__ = ["logpmf", "pmf"]


@shifted
def logpmf(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k."""

    def form(k: Array) -> Array:
        ways = -special.betaln(n, k + 1) - jnp.log(n + k)
        return ways + special.xlogy(n, p) + special.xlog1py(k, -p)

    return restricted(form, k, k < 0, 0)


pmf = exp_of(logpmf)

"""One trial, which gives 1 with probability p and otherwise 0."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import mass_of_trials, only, promoted, restricted, shifted

__all__ = ["cdf", "logpmf", "pmf", "ppf"]


@shifted
def logpmf(k: Array, p: Array) -> Array:
    """The logarithm of the probability of k."""
    form = lambda k: special.xlogy(k, p) + special.xlog1py(1 - k, -p)
    return restricted(form, k, (k < 0) | (k > 1), (p > 0.5).astype(k.dtype))


@promoted
def cdf(k: Array, p: Array) -> Array:
    """P(X <= k)."""
    return only(jnp.where(k < 0, 0, jnp.where(k < 1, 1 - p, 1)), (k == k) & (p >= 0) & (p <= 1))


@promoted
def ppf(q: Array, p: Array) -> Array:
    """The inverse of `cdf`."""
    return only((q > 1 - p).astype(q.dtype), (q >= 0) & (q <= 1) & (p >= 0) & (p <= 1))


@shifted
def pmf(k: Array, p: Array) -> Array:
    """The probability of k."""
    return mass_of_trials(lambda p: logpmf(k, p), p, k, 1 - k)

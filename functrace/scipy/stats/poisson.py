"""The Poisson distribution of mean mu."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._elementwise import inexact
from functrace.primitives.special import either
from functrace.scipy import special
from functrace.scipy.stats._family import at_least, is_not_count, restricted, shifted, vanishing
from functrace.scipy.stats._saddle_point import log_poisson_mass

__all__ = ["cdf", "entropy", "logpmf", "pmf"]


@shifted
def logpmf(k: Array, mu: Array) -> Array:
    """The logarithm of the probability of k."""
    return restricted(lambda k: log_poisson_mass(k, mu), k, is_not_count(k), 0)


@shifted
def cdf(k: Array, mu: Array) -> Array:
    """P(X <= k)."""
    return jnp.where(k < 0, 0, special.gammaincc(jnp.floor(at_least(k, 0)) + 1, mu))


def entropy(mu: Array, loc: ArrayLike = 0) -> Array:
    """The entropy in nats, which `loc` does not change."""
    mu, _ = jnp.broadcast_arrays(*inexact(mu, loc))

    def summed(mu: Array) -> Array:
        log_mass = logpmf(jnp.arange(400, dtype=mu.dtype), mu[..., None])
        return -(jnp.exp(log_mass) * log_mass).sum(-1)

    def asymptotic(mu: Array) -> Array:
        series = 1 / 12 + (1 / 24 + (19 / 360 + (9 / 80 + 863 / 2520 / mu) / mu) / mu) / mu
        return 0.5 * jnp.log(2 * math.pi * math.e * mu) - series / mu

    wide = jnp.where(mu == 0, 1, mu).astype(jnp.float64)
    return jnp.where(mu == 0, 0, either(wide < 200, wide, summed, asymptotic, 200).astype(mu.dtype))


@shifted
def pmf(k: Array, mu: Array) -> Array:
    """The probability of k."""
    vanishes = (mu == 0) & (k > 0) & (k < math.inf)
    log_rest = logpmf(k, jnp.where(vanishes, 1, mu)) + jnp.where(vanishes, 1 - mu, 0)
    return vanishing(log_rest, vanishes, mu, k)

"""Log densities that stay accurate when their counts or shape parameters are large.

Near the peak, terms of size a * log(a) cancel to about log(a). The gamma density is therefore
taken relative to its value at x = a, which Stirling's series gives directly, and the others are
ratios of gamma densities. What error remains is that of rounding the arguments once.
"""

import math

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.replay import replayed
from functrace.primitives.elementary import widening_halves
from functrace.scipy import special
from functrace.scipy.special._gamma import STIRLING_FROM, stirling_remainder


@replayed
@widening_halves
def log_gamma_density(x: Array, a: Array) -> Array:
    """The logarithm of x**(a - 1) * exp(-x) / gamma(a)."""
    large = jnp.where(a < STIRLING_FROM, STIRLING_FROM, a)
    at_a = -0.5 * jnp.log(math.tau * large) - stirling_remainder(large)
    near = (a == large) & (x > 0.125 * a) & (x < 8 * a)
    # Both large terms use the same rounded ratio, so that its error cancels with them.
    centre = jnp.where(near, a, 1)
    ratio = x / centre
    varying = special.xlogy(a - 1, ratio) - centre * (ratio - near)
    return varying + jnp.where(near, at_a, -special.gammaln(a))


def _sharpened(general: Array, where: Array, exact: Array) -> Array:
    """`general`, with the value `exact` in places: a log mass near 0 needs relative accuracy."""
    slopes = general - lax.stop_gradient(general)
    return jnp.where(where & (slopes == 0), slopes + lax.stop_gradient(exact), general)


def _scale(total: Array) -> Array:
    """Any factor cancels in a ratio of gamma densities. This one puts each near its peak."""
    return lax.stop_gradient(jnp.maximum(total, 1))


@replayed
@widening_halves
def log_beta_density(x: Array, a: Array, b: Array) -> Array:
    """The logarithm of x**(a - 1) * (1 - x)**(b - 1) / beta(a, b)."""
    scale = _scale(a + b)
    parts = log_gamma_density(scale * x, a) + log_gamma_density(scale * (1 - x), b)
    return parts + (jnp.log(scale) - log_gamma_density(scale, a + b))


@replayed
@widening_halves
def log_binomial_mass(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k successes in n trials."""
    general = log_beta_density(p, k + 1, n - k + 1) - jnp.log1p(n)
    powers = special.xlogy(k, p) + special.xlog1py(n - k, -p)
    return _sharpened(general, (k == 0) | (k == n), powers)


@replayed
@widening_halves
def log_negative_binomial_mass(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k failures before success number n."""
    general = log_beta_density(p, n + 1, k + 1) + jnp.log(n / (n + k)) - jnp.log1p(n + k)
    return _sharpened(general, k == 0, special.xlogy(n, p))


@replayed
@widening_halves
def log_beta_binomial_mass(k: Array, n: Array, a: Array, b: Array) -> Array:
    """By Bayes' rule, likelihood * prior / posterior at any p. The posterior's middle suits it."""
    mirrored = k + a > n - k + b  # then p would be near 1, where floats are coarse
    k, a, b = jnp.where(mirrored, n - k, k), jnp.where(mirrored, b, a), jnp.where(mirrored, a, b)
    after = k + a, n - k + b
    p = lax.stop_gradient((after[0] + 1) / (n + a + b + 2))
    likelihood = log_beta_density(p, k + 1, n - k + 1) - jnp.log1p(n)
    return likelihood + (log_beta_density(p, a, b) - log_beta_density(p, *after))


def _log_shares(p: Array, alpha: Array, total: Array, surplus: Array | int) -> Array:
    """The logarithm of gamma(total) * prod(p**(alpha - 1) / gamma(alpha)), along the last axis.

    `surplus` is total - 1 - sum(alpha - 1), which the caller knows without rounding.
    """
    p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, alpha.shape[-1:]))
    # A sum that misses 1 only by rounding counts as 1, or `total` would magnify the difference.
    excess = p.sum(-1) - 1
    rounding = abs(excess) <= 8 * float(jnp.finfo(p.dtype).eps)
    excess = excess - lax.stop_gradient(jnp.where(rounding, excess, 0))
    scale = _scale(total)
    parts = log_gamma_density(scale[..., None] * p, alpha).sum(-1)
    return parts - log_gamma_density(scale, total) + surplus * jnp.log(scale) + scale * excess


@replayed
@widening_halves
def log_dirichlet_density(x: Array, alpha: Array) -> Array:
    """The logarithm of the density, where the last axis of `x` runs over the parts."""
    return _log_shares(x, alpha, alpha.sum(), len(alpha) - 1)


@replayed
@widening_halves
def log_multinomial_mass(x: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of the counts `x`, whose last axis sums to `n`."""
    return _log_shares(p, x + 1, n + 1, n - x.sum(-1))

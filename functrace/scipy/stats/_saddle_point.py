"""Log densities that stay accurate when their counts or shape parameters are large.

Each is a ratio of gamma densities. Sums of counts are formed in float64, where they do not round.
"""

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.replay import replayed
from functrace.primitives import stirling
from functrace.primitives.elementary import widening_halves
from functrace.primitives.stirling import common_scale, doubled
from functrace.scipy import special

log_gamma_density = replayed(widening_halves(stirling.log_gamma_density))
log_beta_density = replayed(widening_halves(stirling.log_beta_density))


@replayed
@widening_halves
def log_poisson_mass(k: Array, mu: Array) -> Array:
    """The logarithm of mu**k * exp(-mu) / k!."""
    return stirling.log_gamma_density(mu, k + 1, (mu - k) - 1)


def _sharpened(general: Array, where: Array, exact: Array) -> Array:
    """`general`, with the value `exact` in places: a log mass near 0 needs relative accuracy."""
    slopes = general - lax.stop_gradient(general)
    return jnp.where(where & (slopes == 0), slopes + lax.stop_gradient(exact), general)


def _log_binomial(k: Array, n: Array, p: Array) -> Array:
    successes, failures = doubled(k), doubled(n) - doubled(k)
    return stirling.log_beta_density(p, successes + 1, failures + 1) - jnp.log1p(n)


@replayed
@widening_halves
def log_binomial_mass(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k successes in n trials."""
    general = _log_binomial(k, n, p)
    powers = special.xlogy(k, p) + special.xlog1py(n - k, -p)
    return _sharpened(general, (k == 0) | (k == n), powers)


@replayed
@widening_halves
def log_negative_binomial_mass(k: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of k failures before success number n."""
    general = stirling.log_beta_density(p, doubled(n) + 1, doubled(k) + 1)
    general = general + jnp.log(n / (n + k)) - jnp.log1p(n + k)
    return _sharpened(general, k == 0, special.xlogy(n, p))


@replayed
@widening_halves
def log_beta_binomial_mass(k: Array, n: Array, a: Array, b: Array) -> Array:
    """By Bayes' rule, likelihood * prior / posterior at any p. The posterior's middle suits it."""
    mirrored = k + a > n - k + b  # then p would be near 1, where floats are coarse
    k = jnp.where(mirrored, doubled(n) - doubled(k), doubled(k))
    a, b = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b)
    after = k + a, n - k + b
    p = lax.stop_gradient((after[0] + 1) / (n + a + b + 2)).astype(n.dtype)
    prior, posterior = (stirling.log_beta_density(p, *shapes) for shapes in ((a, b), after))
    return _log_binomial(k, n, p) + (prior - posterior)


def _log_shares(p: Array, alpha: Array, total: Array, surplus: int) -> Array:
    """The logarithm of gamma(total) * prod(p**(alpha - 1) / gamma(alpha)), along the last axis.

    `alpha` and `total` are float64. `surplus` is total - 1 - sum(alpha - 1).
    """
    p = jnp.broadcast_to(p, jnp.broadcast_shapes(p.shape, alpha.shape[-1:]))
    # A sum that misses 1 only by rounding counts as 1, or `total` would magnify the difference.
    excess = p.sum(-1) - 1
    rounding = abs(excess) <= 8 * float(jnp.finfo(p.dtype).eps)
    excess = excess - lax.stop_gradient(jnp.where(rounding, excess, 0))
    scale = common_scale(total.astype(p.dtype))

    def density(share: Array | int, scale: Array, a: Array) -> Array:
        gap = doubled(scale) * share - a
        return stirling.log_gamma_density(scale * share, a.astype(p.dtype), gap)

    parts = density(p, scale[..., None], alpha).sum(-1) - density(1, scale, total)
    return parts + surplus * jnp.log(scale) + scale * excess


@replayed
@widening_halves
def log_dirichlet_density(x: Array, alpha: Array) -> Array:
    """The logarithm of the density, where the last axis of `x` runs over the parts."""
    return _log_shares(x, doubled(alpha), doubled(alpha).sum(), len(alpha) - 1)


@replayed
@widening_halves
def log_multinomial_mass(x: Array, n: Array, p: Array) -> Array:
    """The logarithm of the probability of the counts `x`, whose last axis sums to `n`."""
    return _log_shares(p, doubled(x) + 1, doubled(n) + 1, 0)

"""The generalized normal distribution, of density proportional to exp(-|x|**beta)."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, promoted, restricted

__all__ = ["cdf", "logpdf", "pdf"]


def _exponent(x: Array, beta: Array) -> Array:
    return restricted(lambda x: -(abs(x) ** beta), x, jnp.isinf(abs(x) ** beta), 1)


@promoted
def logpdf(x: Array, beta: Array) -> Array:
    """The logarithm of the density."""
    return jnp.log(beta / 2) - special.gammaln(1 / beta) + _exponent(x, beta)


@promoted
def cdf(x: Array, beta: Array) -> Array:
    """P(X <= x)."""
    # Near 0 the power underflows, though the distribution function is still rising in a line.
    flat = abs(x) ** beta <= 1e-20
    tail = 0.5 * special.gammaincc(1 / beta, -_exponent(jnp.where(flat, 1, x), beta))
    tangent = 0.5 + jnp.where(flat, x, 0) * pdf(0, beta)
    return jnp.where(flat, tangent, jnp.where(x < 0, tail, 1 - tail))


pdf = exp_of(logpdf)

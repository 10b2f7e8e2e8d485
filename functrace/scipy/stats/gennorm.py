"""The generalized normal distribution, of density proportional to exp(-|x|**beta)."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, promoted

__all__ = ["cdf", "logpdf", "pdf"]


@promoted
def logpdf(x: Array, beta: Array) -> Array:
    """The logarithm of the density."""
    return jnp.log(beta / 2) - special.gammaln(1 / beta) - abs(x) ** beta


@promoted
def cdf(x: Array, beta: Array) -> Array:
    """P(X <= x)."""
    tail = 0.5 * special.gammaincc(1 / beta, abs(jnp.where(x == 0, 1, x)) ** beta)
    # At 0 the chain rule would multiply zero by infinity, so the tangent stands in.
    tangent = 0.5 + jnp.where(x == 0, x, 0) * pdf(0, beta)
    return jnp.where(x == 0, tangent, jnp.where(x < 0, tail, 1 - tail))


pdf = exp_of(logpdf)

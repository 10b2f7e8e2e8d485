"""Student's t distribution."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log_density

__all__ = ["logpdf", "pdf"]


@log_density
def logpdf(x: Array, df: Array) -> Array:
    """The logarithm of the density."""
    return -(df + 1) / 2 * jnp.log1p(x * x / df) - special.betaln(df / 2, 0.5) - jnp.log(df) / 2


pdf = exp_of(logpdf)

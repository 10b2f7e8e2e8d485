"""Student's t distribution."""

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log1p_square, log_density

__all__ = ["logpdf", "pdf"]


@log_density
def logpdf(x: Array, df: Array) -> Array:
    """The logarithm of the density."""
    most = min(1e25, float(jnp.finfo(df.dtype).max))  # as normal as infinity
    df = jnp.minimum(df, most)
    constant = special.betaln(df / 2, 0.5) + jnp.log(df) / 2
    return -(df + 1) / 2 * log1p_square(x / jnp.sqrt(df)) - constant


pdf = exp_of(logpdf)

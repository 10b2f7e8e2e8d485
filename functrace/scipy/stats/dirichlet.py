"""The Dirichlet distribution. The first axis of `x` runs over the parts."""

import math

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.scipy.stats._family import exp_of, promoted
from functrace.scipy.stats._saddle_point import log_dirichlet_density

__all__ = ["logpdf", "pdf"]


@promoted
def logpdf(x: Array, alpha: Array) -> Array:
    """The logarithm of the density."""
    if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
        problem = f"dirichlet got an `x` of {x.type} and an `alpha` of {alpha.type}."
        raise ShapeError(located(problem, "For n concentrations, x has n or n - 1 rows."))
    if len(x) < len(alpha):
        x = jnp.concatenate([x, 1 - x.sum(0, keepdims=True)])
    slack = max(1e-6, len(alpha) * float(jnp.finfo(x.dtype).eps))
    on_simplex = (x > 0).all(0) & (abs(x.sum(0) - 1) < slack)
    return jnp.where(on_simplex, log_dirichlet_density(jnp.moveaxis(x, 0, -1), alpha), -math.inf)


pdf = exp_of(logpdf)

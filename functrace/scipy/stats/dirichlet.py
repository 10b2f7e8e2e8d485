"""The Dirichlet distribution. The first axis of `x` runs over the parts."""

import math

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import ShapeError, located
from functrace.primitives.operators import promote
from functrace.scipy.stats._family import at_least, exp_of, only
from functrace.scipy.stats._saddle_point import log_dirichlet_density

__all__ = ["logpdf", "pdf"]


def logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """The logarithm of the density."""
    x, alpha = promote(x, alpha, to=dtypes.to_inexact)
    if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
        problem = f"dirichlet got an `x` of {x.type} and an `alpha` of {alpha.type}."
        raise ShapeError(located(problem, "For n concentrations, x has n or n - 1 rows."))
    if len(x) < len(alpha):
        last = 1 - x.sum(0, keepdims=True)  # on a face, rounding may take it below 0
        x = jnp.concatenate([x, at_least(last, 0)])
    slack = max(1e-6, len(alpha) * float(jnp.finfo(x.dtype).eps))
    x = jnp.moveaxis(x, 0, -1)
    outside = jnp.where(alpha > 1, x <= 0, x < 0).any(-1) | (abs(x.sum(-1) - 1) >= slack)
    parts = jnp.where(outside[..., None], 1 / len(alpha), x)
    density = jnp.where(outside, -math.inf, log_dirichlet_density(parts, alpha))
    return only(density, (alpha > 0).all())


pdf = exp_of(logpdf)

"""The normal distribution of vectors, which lie along the last axis."""

import math

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import ShapeError, located
from functrace.primitives.operators import promote
from functrace.scipy import linalg
from functrace.scipy.stats._family import exp_of

__all__ = ["logpdf", "pdf"]


def logpdf(
    x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: bool | None = None
) -> Array:
    """The logarithm of the density. A scalar `cov` is a multiple of the identity.

    The last axis of `x` and of `mean`, and the last two of `cov`, are the variables. Other axes
    broadcast. SciPy's `allow_singular=True` is refused.
    """
    if allow_singular:
        raise NotImplementedError(located("allow_singular=True is not supported."))
    x, mean, cov = promote(x, mean, cov, to=dtypes.to_inexact)
    offset = x - mean
    if not cov.ndim or not mean.ndim:
        terms = -0.5 * (offset * offset / cov + jnp.log(2 * math.pi * cov))
        return terms.sum(-1) if mean.ndim else terms
    size = mean.shape[-1]
    if cov.shape[-2:] != (size, size):
        problem = f"multivariate_normal got a `mean` of {mean.type} and a `cov` of {cov.type}."
        raise ShapeError(located(problem, "Their shapes must be (..., n) and (..., n, n)."))
    root = jnp.linalg.cholesky(cov)
    if cov.ndim == 2:  # one solve serves every point
        columns = offset.reshape(math.prod(offset.shape[:-1]), size).T
        white = linalg.solve_triangular(root, columns, lower=True).T.reshape(offset.shape)
    else:
        white = linalg.solve_triangular(root, offset[..., None], lower=True)[..., 0]
    log_root = jnp.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1)
    return -0.5 * ((white * white).sum(-1) + size * math.log(2 * math.pi)) - log_root


pdf = exp_of(logpdf)

"""Vector quantization, under the name of `jax.scipy.cluster.vq`."""

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._factorizations import strongly_inexact
from functrace.primitives.movement import require_shapes

__all__ = ["vq"]


def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """For each row of `obs`, the index of the nearest row of `code_book`, and its distance.

    In vectors, each number is a row. As in JAX, `check_finite` has no effect.
    """
    points, codes = strongly_inexact(obs, code_book)
    fits = points.ndim == codes.ndim in (1, 2) and points.shape[1:] == codes.shape[1:]
    problem = f"vq needs two vectors, or matrices of one width, not {points.type} and {codes.type}."
    require_shapes(fits, problem)
    points, codes = (x[:, None] if x.ndim == 1 else x for x in (points, codes))
    nearest = jnp.linalg.norm(points[:, None] - codes[None], axis=-1).argmin(-1)
    return nearest, jnp.linalg.norm(points - codes[nearest], axis=-1)

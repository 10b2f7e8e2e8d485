"""Iterative solvers, under the names of `jax.scipy.sparse.linalg`."""

from functrace._numerics.krylov import bicgstab, cg, gmres

__all__ = ["bicgstab", "cg", "gmres"]

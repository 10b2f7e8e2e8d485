"""Solvers that need a matrix only through its products."""

from functrace.scipy.sparse import linalg

__all__ = ["linalg"]

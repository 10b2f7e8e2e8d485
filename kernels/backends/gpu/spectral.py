"""The singular value decomposition, from a back end's kernel for square matrices."""

import math
from collections.abc import Callable

from functrace.core.array import Array
from functrace.primitives import linalg, matrices
from functrace.primitives.movement import pad_axis
from functrace.primitives.operators import where
from functrace.primitives.phases import settled_svd

# jacobi(a, vectors=, one_sided=True) gives the singular values, and then any right vectors.
Jacobi = Callable[..., list[Array]]


def _of_tall(jacobi: Jacobi, a: Array, vectors: bool, full: bool) -> list[Array]:
    height, width = a.shape[-2:]
    square = linalg.qr(a, full=False)[1] if height > width else a
    if not vectors:
        return jacobi(square, vectors=False, one_sided=True)
    values, v = jacobi(square, vectors=True, one_sided=True)
    # Dividing a v by the values would fail where they are small, and give no more columns.
    q, r = linalg.qr(matrices.product(a, v), full=full)
    signs = pad_axis(matrices.real_part(matrices.diagonal(r)), a.ndim - 2, 0, q.shape[-1] - width)
    u = where(matrices.as_row(signs) < 0, -q, q)
    return [values, where(matrices.as_row(values[..., :1]) >= 0, u, math.nan), matrices.adjoint(v)]


def svd_by(jacobi: Jacobi, a: Array, *, vectors: bool, full: bool) -> list[Array]:
    if a.shape[-2] >= a.shape[-1]:
        return settled_svd(_of_tall(jacobi, a, vectors, full))
    values, *bases = _of_tall(jacobi, matrices.adjoint(a), vectors, full)
    return settled_svd([values, *map(matrices.adjoint, bases[::-1])])

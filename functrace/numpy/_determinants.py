"""Determinants. Powers of two are kept apart as integers, so that no partial product leaves the
range of its type."""

import itertools
import math
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.numpy._arguments import require_choice
from functrace.numpy._factorizations import as_matrices
from functrace.numpy._linear_systems import SlogdetResult, inv
from functrace.primitives import linalg, spectral
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import exp, log
from functrace.primitives.exponents import scaled, split_exponent
from functrace.primitives.matrices import (
    as_column,
    as_row,
    as_vector,
    diagonal,
    grid,
    identity,
    masked,
    place_rows,
    product,
    real_part,
    upper_part,
)
from functrace.primitives.movement import positions, reshaped, split, swap_last
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import reduced, sum_over
from functrace.primitives.scaled_products import split_product
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["det", "slogdet"]

_MAX_BY_MINORS = 3
_LIFTED = 3  # derivatives up to this order hold at every rank
_NO_EXPONENT = -(2**20)


def _along_last(x: Array, op: str) -> Array:
    return reduced(x, op, [x.ndim - 1])


def _inner(x: Array, y: Array) -> Array:
    return sum_over(x * y, [x.ndim - 2, x.ndim - 1])


def _equilibrated(a: Array) -> tuple[Array, Array, Array]:
    """`a` with a greatest element near 1 in each row and column; the exponent that each element
    gave up; and the one that the determinant did."""

    def greatest(exponents: Array) -> Array:
        found = _along_last(exponents, "max")
        return masked(found > _NO_EXPONENT // 2, found)

    exponents = where(a == 0, _NO_EXPONENT, split_exponent(a)[1])
    rows = greatest(exponents)
    columns = greatest(swap_last(exponents - as_column(rows)))
    shifts = as_column(rows) + as_row(columns)
    return scaled(a, -shifts), shifts, _along_last(rows + columns, "add")


def _pivot_product(pivots: Array, swaps: Array) -> tuple[Array, Array]:
    """The determinant that these give, as a mantissa and an exponent."""
    partial, exponent = split_product(pivots)
    mantissa, more = split_exponent(partial)
    return _parity(swaps, pivots.dtype) * mantissa, exponent + more


def _parity(swaps: Array, dtype: dtypes.DType) -> Array:
    """The determinant of the row swaps."""
    swapped = swaps != positions(swaps.shape, swaps.ndim - 1)
    return converted(1 - 2 * (_along_last(converted(swapped, dtypes.int32), "add") & 1), dtype)


def _triangular_adjugate(u: Array) -> Array:
    """det(u) u^-1 without any division, so that it holds at every rank.

    Diagonal blocks are merged in pairs: adj [[A, B], [0, C]] has the blocks det(C) adj(A),
    -adj(A) B adj(C) and det(A) adj(C).
    """
    (row, column), pivots = grid(u.shape), as_row(diagonal(u))
    adjugate = identity(u.shape, u.dtype)
    for level in range(max(u.shape[-1] - 1, 0).bit_length()):
        partners = (row >> level) ^ 1 == column >> level
        scale = as_column(_along_last(where(partners, pivots, 1), "mul"))
        link = masked(partners, u)
        adjugate = scale * adjugate - (product(adjugate, link, adjugate) if level else link)
    return adjugate


@custom_jvp
def _cofactors(a: Array) -> Array:
    b, shifts, total = _equilibrated(a)
    factors, swaps, permutation = linalg.lu(b)
    pivots = where(diagonal(factors) == 0, 1, diagonal(factors))
    mantissa, exponent = _pivot_product(pivots, swaps)
    adjugate = _triangular_adjugate(upper_part(factors) / as_column(pivots)) / as_row(pivots)
    adjugate = linalg.divide_right(adjugate, factors, lower=True, unit_diagonal=True)
    shifts = (exponent + total)[..., None, None] - shifts
    return scaled(mantissa[..., None, None] * place_rows(swap_last(adjugate), permutation), shifts)


def _regular_neighbours(a: Array) -> tuple[Array, Array]:
    """Invertible matrices along a new first axis, and whether the rank is high enough for any.

    A determinant is linear along a change of rank one, so it is the mean of its values at opposite
    changes. These move the least singular values away from zero, with every choice of signs.
    """
    values, u, vh = spectral.svd(ops.stop_gradient(a), vectors=True, full=False)
    choices = np.array(list(itertools.product((2, -2), repeat=_LIFTED)))
    signs = from_numpy(choices.reshape(-1, *[1] * (a.ndim - 1), _LIFTED), a.dtype)
    step = converted(values[..., -_LIFTED - 1, None, None], a.dtype)
    lifted = a + product(u[..., -_LIFTED:] * signs, vh[..., -_LIFTED:, :]) * step
    signs = _slogdet(ops.stop_gradient(lifted))[0]
    found = reduced(signs != 0, "and", [0])[..., None, None]
    return where(found, lifted, identity(a.shape, a.dtype)), found


@_cofactors.defjvp
def _cofactors_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    b, shifts, total = _equilibrated(*primals)
    neighbours, found = _regular_neighbours(b)
    (sign, logarithm), inverse = _slogdet(neighbours), inv(neighbours)
    exponent = ops.floor(reduced(logarithm, "max", [0]) / math.log(2))
    weight = sign * converted(exp(logarithm - exponent * math.log(2)), b.dtype) / len(neighbours)
    ratio = product(inverse, scaled(tangents[0], -shifts))
    change = _along_last(diagonal(ratio), "add")[..., None, None] * inverse - product(
        ratio, inverse
    )
    change = masked(found, swap_last(sum_over(weight[..., None, None] * change, [0])))
    # Below that rank the lifted orders are 0. This power of 0 makes the later ones not finite.
    moved = where(found, 1, b - ops.stop_gradient(b))
    change = change + masked(~found, moved ** (_LIFTED - 1.5) * tangents[0])
    shifts = (converted(exponent, dtypes.int32) + total)[..., None, None] - shifts
    return _cofactors(*primals), scaled(change, shifts)


def _expanded(rows: list[list[Array]]) -> Array:
    total = None
    for j, entry in enumerate(rows[0]):
        minor = [row[:j] + row[j + 1 :] for row in rows[1:]]
        term = entry * _expanded(minor) if minor else entry
        total = term if total is None else total - term if j % 2 else total + term
    assert total is not None
    return total


def _by_minors(a: Array) -> Array:
    stack, size = a.shape[:-2], a.shape[-1]
    entries = split(reshaped(a, (*stack, size**2)), axis=len(stack), sizes=(1,) * size**2)
    return as_vector(_expanded([entries[i * size : (i + 1) * size] for i in range(size)]))


@custom_jvp
def _by_elimination(a: Array) -> Array:
    b, _, total = _equilibrated(a)
    factors, swaps, _ = linalg.lu(b)
    mantissa, exponent = _pivot_product(diagonal(factors), swaps)
    return scaled(mantissa, exponent + total)


@_by_elimination.defjvp
def _by_elimination_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    if primals[0].shape[-1] <= _MAX_BY_MINORS:  # minors of two rows are as good as elimination
        return _by_elimination(*primals), jvp(_by_minors, primals, tangents)[1]
    return _by_elimination(*primals), _inner(_cofactors(*primals), *tangents)


def det(a: Any) -> Array:
    """The determinant. Its first three derivatives are right at singular matrices too.

    Higher ones are right down to rank n - 3, and not finite below it.
    """
    a = as_matrices("det", a, square=True)
    size, wide = a.shape[-1], dtypes.complex128 if a.dtype in dtypes.COMPLEX else dtypes.float64
    if not size:
        return _along_last(diagonal(a), "mul")
    # Products of three elements cancel worse than elimination does, unless they are held wider.
    if size <= (_MAX_BY_MINORS - 1 if a.dtype == wide else _MAX_BY_MINORS):
        return converted(_by_minors(converted(a, wide)), a.dtype)
    return _by_elimination(a)


@custom_jvp
def _slogdet(a: Array) -> tuple[Array, Array]:
    factors, swaps, _ = linalg.lu(a)
    entries = diagonal(factors)
    sizes = abs(entries)
    sign = _parity(swaps, a.dtype) * _along_last(entries / where(sizes == 0, 1, sizes), "mul")
    return where(sign == 0, 0, sign), _along_last(log(sizes), "add")


@_slogdet.defjvp
def _slogdet_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    sign, logarithm = _slogdet(*primals)
    slope = _inner(swap_last(inv(*primals)), *tangents)
    turn = sign * (slope - real_part(slope)) if sign.dtype in dtypes.COMPLEX else None
    return (sign, logarithm), (turn, real_part(slope))


def slogdet(a: Any, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size; (0, -inf) if it is zero.

    `method` names the factorization: "lu", the default, or "qr".
    """
    require_choice(method, "method", None, "lu", "qr")
    a, _, exponent = _equilibrated(as_matrices("slogdet", a, square=True))
    if method == "qr":
        q, a = linalg.qr(a, full=False)
    sign, logarithm = _slogdet(a)
    logarithm = logarithm + converted(exponent, logarithm.dtype) * math.log(2)
    return SlogdetResult(sign * _slogdet(q)[0] if method == "qr" else sign, logarithm)

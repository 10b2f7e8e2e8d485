"""Solves, inverses and determinants, all from the LU factorization."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import normalize_axes, require_choice, static_int
from functrace.numpy._factorizations import as_matrices, strongly_inexact
from functrace.numpy._matmul import matmul
from functrace.primitives import linalg
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import log
from functrace.primitives.matrices import (
    apart,
    as_column,
    as_row,
    as_vector,
    diagonal,
    grid,
    identity,
    masked,
    product,
    real_part,
    side_by_side,
    take_rows,
    upper_part,
)
from functrace.primitives.movement import (
    broadcast_to,
    inverse_permutation,
    permuted,
    positions,
    require_shapes,
    reshaped,
    split,
    swap_last,
)
from functrace.primitives.operators import where
from functrace.primitives.reductions import reduced, sum_over
from functrace.transforms.custom import custom_jvp
from functrace.transforms.implicit import custom_linear_solve


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def solve_stacks(
    name: str, solver: Callable[[Array, Array], Array], a: Any, b: Any, *, vectors: bool
) -> Array:
    """Call `solver` on equal stacks of square matrices and of right-hand sides.

    With `vectors`, the last axis of `b` holds one side. A matrix is not repeated for leading axes
    along which `b` alone varies: they become more columns.
    """
    a, given = strongly_inexact(a, b)
    linalg.require_matrices(name, a.type, square=True)
    b = as_column(given) if vectors else given
    fits = b.ndim >= 2 and b.shape[-2] == a.shape[-1]
    require_shapes(fits, f"{name}: `a` of shape {a.shape} does not suit `b` of {given.shape}.")
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2], name="A stack of matrices")
    b = broadcast_to(b, (*stack, *b.shape[-2:]))
    lengths = (1,) * (b.ndim - a.ndim) + a.shape[:-2]
    shared = [axis for axis, length in enumerate(lengths) if length != b.shape[axis]]
    order = [*shared, *(axis for axis in range(b.ndim) if axis not in shared)]
    b = permuted(b, order)
    a = reshaped(a, (*b.shape[len(shared) : -2], *a.shape[-2:]))
    x = apart(solver(a, side_by_side(b, len(shared))), b.shape)
    x = permuted(x, inverse_permutation(order))
    return as_vector(x) if vectors else x


def solve_general(a: Array, b: Array) -> Array:
    """Every derivative reuses the one factorization."""
    factors, _, permutation = linalg.lu(ops.stop_gradient(a))
    solver = functools.partial(linalg.lu_solve, factors, permutation)
    return custom_linear_solve(
        lambda x: product(a, x), b, lambda _, b: solver(b), lambda _, b: solver(b, transposed=True)
    )


def solve(a: Any, b: Any) -> Array:
    """The x with a x = b, for a vector or for matrices `b`. Not finite if `a` is singular."""
    return solve_stacks("solve", solve_general, a, b, vectors=as_array(b, "`b`").ndim == 1)


def inv(a: Any) -> Array:
    """The inverse of a square matrix. Not finite if it is singular."""
    a = as_matrices("inv", a, square=True)
    return solve_general(a, identity(a.shape, a.dtype))


def tensorsolve(a: Any, b: Any, axes: Sequence[int] | None = None) -> Array:
    """The x with tensordot(a, x, x.ndim) = b, once the `axes` of `a` are moved to its end."""
    a, b = strongly_inexact(a, b)
    moved = normalize_axes(() if axes is None else axes, a.ndim, "axes")
    a = permuted(a, [*(axis for axis in range(a.ndim) if axis not in moved), *moved])
    fits = a.shape[: b.ndim] == b.shape and a.size == b.size**2
    require_shapes(fits, f"tensorsolve: `a` of shape {a.shape} does not suit `b` of {b.shape}.")
    return reshaped(solve(reshaped(a, (b.size, b.size)), reshaped(b, (b.size,))), a.shape[b.ndim :])


def tensorinv(a: Any, ind: int = 2) -> Array:
    """The inverse of `a` under tensordot, with its first `ind` axes as the rows."""
    a = as_array(a, "`a`")
    size = math.prod(a.shape[:ind])
    fits = ind > 0 and a.size == size**2
    require_shapes(fits, f"tensorinv: the shape {a.shape} is not square when split at ind={ind}.")
    return reshaped(inv(reshaped(a, (size, size))), a.shape[ind:] + a.shape[:ind])


def matrix_power(a: Any, n: int) -> Array:
    """A square matrix multiplied by itself `n` times; a negative `n` inverts it first."""
    a, n = as_array(a, "`a`"), static_int(n, "n")
    square = a.ndim >= 2 and a.shape[-1] == a.shape[-2]
    require_shapes(square, f"matrix_power needs an array of shape (..., n, n), not {a.shape}.")
    if not n:
        return identity(a.shape, a.dtype)
    result = a = inv(a) if n < 0 else a
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, a) if bit == "1" else result
    return result


def _product_along_last(x: Array) -> Array:
    return reduced(x, "mul", [x.ndim - 1])


def _parity(pivots: Array, dtype: dtypes.DType) -> Array:
    """The determinant of the row swaps."""
    swapped = pivots != positions(pivots.shape, pivots.ndim - 1)
    return _product_along_last(1 - 2 * ops.converted(swapped, dtype))


def _trace_of_product(x: Array, y: Array) -> Array:
    return sum_over(swap_last(x) * y, [x.ndim - 2, x.ndim - 1])


def _triangular_adjugate(u: Array) -> Array:
    """det(u) u^-1 without any division, so that it holds at every rank.

    Diagonal blocks are merged in pairs: adj [[A, B], [0, C]] has the blocks det(C) adj(A),
    -adj(A) B adj(C) and det(A) adj(C).
    """
    (row, column), pivots = grid(u.shape), as_row(diagonal(u))
    adjugate = identity(u.shape, u.dtype)
    for level in range(max(u.shape[-1] - 1, 0).bit_length()):
        partners = (row >> level) ^ 1 == column >> level
        scale = as_column(_product_along_last(where(partners, pivots, 1)))
        link = masked(partners, u)
        adjugate = scale * adjugate - (product(adjugate, link, adjugate) if level else link)
    return adjugate


@custom_jvp
def _det(a: Array) -> Array:
    factors, pivots, _ = linalg.lu(a)
    return _parity(pivots, a.dtype) * _product_along_last(diagonal(factors))


@_det.defjvp
def _det_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    factors, pivots, permutation = linalg.lu(*primals)
    sign, adjugate = _parity(pivots, factors.dtype), _triangular_adjugate(upper_part(factors))
    adjugate = linalg.divide_right(adjugate, factors, lower=True, unit_diagonal=True)
    slope = _trace_of_product(adjugate, take_rows(tangents[0], permutation))
    return sign * _product_along_last(diagonal(factors)), sign * slope


def _by_minors(rows: list[list[Array]]) -> Array:
    total = None
    for j, entry in enumerate(rows[0]):
        minor = [row[:j] + row[j + 1 :] for row in rows[1:]]
        term = entry * _by_minors(minor) if minor else entry
        total = term if total is None else total - term if j % 2 else total + term
    assert total is not None
    return total


def det(a: Any) -> Array:
    """The determinant. Its first derivative is right at singular matrices too."""
    a = as_matrices("det", a, square=True)
    stack, size = a.shape[:-2], a.shape[-1]
    if not 0 < size <= 3:
        return _det(a)
    entries = split(reshaped(a, (*stack, size**2)), axis=len(stack), sizes=(1,) * size**2)
    return as_vector(_by_minors([entries[i * size : (i + 1) * size] for i in range(size)]))


@custom_jvp
def _slogdet(a: Array) -> tuple[Array, Array]:
    factors, pivots, _ = linalg.lu(a)
    entries = diagonal(factors)
    sizes = abs(entries)
    sign = _parity(pivots, a.dtype) * _product_along_last(entries / where(sizes == 0, 1, sizes))
    return where(sign == 0, 0, sign), sum_over(log(sizes), [sizes.ndim - 1])


@_slogdet.defjvp
def _slogdet_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    sign, logarithm = _slogdet(*primals)
    slope = _trace_of_product(inv(*primals), *tangents)
    turn = sign * (slope - real_part(slope)) if sign.dtype in dtypes.COMPLEX else None
    return (sign, logarithm), (turn, real_part(slope))


def slogdet(a: Any, *, method: str | None = None) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its size; (0, -inf) if it is zero."""
    require_choice(method, "method", None, "lu", "qr")
    a = as_matrices("slogdet", a, square=True)
    if method != "qr":
        return SlogdetResult(*_slogdet(a))
    q, r = linalg.qr(a, full=False)
    sign, logarithm = _slogdet(r)
    return SlogdetResult(sign * _slogdet(q)[0], logarithm)

"""Primitives that factor and solve stacks of matrices in a fixed number of steps."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.primitives import lapack, small_matrices
from functrace.primitives.matrices import (
    adjoint,
    apart,
    corner,
    grid,
    identity,
    lower_part,
    place_rows,
    product,
    side_by_side,
    take_rows,
    upper_part,
)
from functrace.primitives.movement import (
    batch_all,
    concatenated,
    pad_axis,
    require_shapes,
    split,
    swap_last,
)
from functrace.primitives.pointwise import conj, require_known, select

LIBRARY_TYPES = dtypes.INEXACT - dtypes.HALF


def require_matrices(name: str, a: ArrayType, *, square: bool) -> None:
    """Raise unless `a` is a stack of matrices that LAPACK can take."""
    if a.ndim < 2 or square and a.shape[-1] != a.shape[-2]:
        shape = "(..., n, n)" if square else "(..., m, n)"
        require_shapes(False, f"{name} needs an array of shape {shape}, not {a.shape}.")
    if a.dtype not in LIBRARY_TYPES:
        problem = f"{name} does not accept {a.dtype}."
        raise TypeError(located(problem, "Convert it with .astype(float32)."))


def factorization(
    name: str,
    results: Callable[..., Any],
    impl: Callable[..., Any],
    *,
    square: bool,
    multiple_results: bool = True,
    **rules: Any,
) -> Primitive:
    """Declare a function of each matrix in a stack. `results(type, **params)` gives its types."""

    def infer(a: ArrayType, **params: Any) -> Any:
        require_matrices(name, a, square=square)
        return results(ArrayType(a.shape, a.dtype), **params)

    def evaluate(xp: Any, a: Any, **params: Any) -> Any:
        if a.size:
            return impl(xp, a, **params)
        # The factors of an empty matrix are identities, and its rows stay in order.
        trivial = [
            xp.broadcast_to(
                xp.eye(*type.shape[-2:]) if type.ndim == a.ndim else xp.arange(type.shape[-1]),
                type.shape,
            ).astype(type.dtype)
            for type in primitive.result_types([ArrayType(a.shape, a.dtype)], params)
        ]
        return trivial if multiple_results else trivial[0]

    batch = lambda batched, a, **params: primitive(a, **params)
    primitive: Primitive = Primitive(
        name, infer, evaluate, batch=batch, multiple_results=multiple_results, **rules
    )
    return primitive


def matrix_type(a: ArrayType, *lengths: int, dtype: dtypes.DType = None) -> ArrayType:
    """The type of a result that has these lengths for each matrix of `a`."""
    return ArrayType((*a.shape[:-2], *lengths), a.dtype if dtype is None else dtype)


def _solve_type(a: ArrayType, b: ArrayType, **params: bool) -> ArrayType:
    require_matrices("triangular_solve", a, square=True)
    fits = a.shape[:-1] == b.shape[:-1] and a.dtype == b.dtype
    require_shapes(fits, f"A {a} matrix does not suit the right-hand side {b}.")
    return ArrayType(b.shape, b.dtype)


def _solve_jvp(tangents: list[Any], x: Array, a: Array, b: Array, **params: bool) -> Array:
    a_dot, b_dot = tangents
    if a_dot is not None:
        part = lower_part if params["lower"] else upper_part
        a_dot = part(a_dot, strict=params["unit_diagonal"])
        change = product(swap_last(a_dot) if params["transposed"] else a_dot, x)
        b_dot = -change if b_dot is None else b_dot - change
    return triangular_solve(a, b_dot, **params)


def _solve_transpose(t: Array, a: Any, b: Any, *, transposed: bool, **params: bool) -> list[Any]:
    require_known("triangular_solve", a)
    return [None, triangular_solve(a, t, transposed=not transposed, **params)]


def _solve_batch(batched: Sequence[bool], a: Array, b: Array, **params: bool) -> Array:
    if batched[0]:
        return triangular_solve(*batch_all(batched, (a, b)), **params)
    return apart(triangular_solve(a, side_by_side(b, 1), **params), b.shape)


# Solves a x = b, or its `transposed` form, reading only one triangle of a.
triangular_solve: Primitive = Primitive(
    "triangular_solve",
    infer=_solve_type,
    impl=lambda xp, a, b, **params: lapack.triangular_solve(xp, a, b, **params) if b.size else b,
    jvp=_solve_jvp,
    transpose=_solve_transpose,
    batch=_solve_batch,
    decompose=small_matrices.triangular_solve,
    composite=True,
)


def divide_left(
    a: Array, b: Array, *, lower: bool, transposed: bool = False, unit_diagonal: bool = False
) -> Array:
    """a^-1 b, for a triangular a."""
    return triangular_solve(a, b, lower=lower, transposed=transposed, unit_diagonal=unit_diagonal)


def divide_right(b: Array, a: Array, *, transposed: bool = False, **shape: bool) -> Array:
    """b a^-1, for a triangular a."""
    return swap_last(divide_left(a, swap_last(b), transposed=not transposed, **shape))


def _halved_lower_part(x: Array) -> Array:
    """The lower triangle, with half of the diagonal."""
    row, column = grid(x.shape)
    return select(row == column, 0.5 * x, lower_part(x))


def _cholesky_jvp(tangents: list[Array], factor: Array, a: Array) -> Array:
    inner = divide_left(factor, tangents[0], lower=True)
    inner = divide_right(inner, conj(factor), lower=True, transposed=True)
    return lower_part(product(factor, _halved_lower_part(inner)))


# The lower factor, from the lower triangle. Its derivative assumes a Hermitian tangent.
cholesky = factorization(
    "cholesky",
    lambda a: a,
    lapack.cholesky,
    square=True,
    multiple_results=False,
    jvp=_cholesky_jvp,
    decompose=small_matrices.cholesky,
    composite=True,
)


def _lu_types(a: ArrayType) -> list[ArrayType]:
    lengths = min(a.shape[-2:]), a.shape[-2]
    return [a, *(matrix_type(a, length, dtype=dtypes.int32) for length in lengths)]


def _lu_jvp(tangents: list[Array], results: list[Array], a: Array) -> list[Array | None]:
    (factors, _, permutation), (height, width) = results, a.shape[-2:]
    size, t = min(height, width), take_rows(tangents[0], permutation)
    square, unit = corner(factors, size, size), {"lower": True, "unit_diagonal": True}
    left = lower_part(corner(factors, height, size), strict=True)
    left, right = left + identity(left.shape, a.dtype), upper_part(corner(factors, size, width))
    if height > width:
        spread = divide_right(t, square, lower=False)
        above = upper_part(divide_left(square, corner(spread, size, size), **unit))
        left_dot, right_dot = spread - product(left, above), product(above, right)
    else:
        spread = divide_left(square, t, **unit)
        inner = divide_right(corner(spread, size, size), square, lower=False)
        below = lower_part(inner, strict=True)
        left_dot, right_dot = product(left, below), spread - product(below, right)
    left_dot = pad_axis(left_dot, a.ndim - 1, 0, width - size)
    right_dot = pad_axis(right_dot, a.ndim - 2, 0, height - size)
    row, column = grid(a.shape)
    return [select(row > column, left_dot, right_dot), None, None]


# Gives L and U in one matrix, LAPACK's row swaps, and the permutation: a[permutation] = L U.
lu = factorization(
    "lu",
    _lu_types,
    lapack.lu,
    square=False,
    jvp=_lu_jvp,
    decompose=small_matrices.lu,
    composite=True,
)


def lu_solve(factors: Array, permutation: Array, b: Array, *, transposed: bool = False) -> Array:
    """Solve a x = b, or its `transposed` form, from the results of `lu(a)`."""
    if transposed:
        b = divide_left(factors, b, lower=False, transposed=True)
        b = divide_left(factors, b, lower=True, transposed=True, unit_diagonal=True)
        return place_rows(b, permutation)
    b = divide_left(factors, take_rows(b, permutation), lower=True, unit_diagonal=True)
    return divide_left(factors, b, lower=False)


def _qr_types(a: ArrayType, *, full: bool) -> list[ArrayType]:
    height, width = a.shape[-2:]
    inner = height if full else min(height, width)
    return [matrix_type(a, height, inner), matrix_type(a, inner, width)]


def _complement_tangent(q: Array, q_dot: Array) -> Array:
    """The tangent of the columns that Householder's method adds to a reduced Q.

    With A = Q - 1 split into a square top and the rest, they are 1 + A (rest top^-1)^H.
    """
    axis, (height, width) = q.ndim - 2, q.shape[-2:]
    shifted = q - identity(q.shape, q.dtype)
    halves = lambda x: map(adjoint, split(x, axis=axis, sizes=(width, height - width)))
    (top, rest), (top_dot, rest_dot) = halves(shifted), halves(q_dot)
    factors, _, permutation = lu(top)
    ratio = lu_solve(factors, permutation, rest)
    ratio_dot = lu_solve(factors, permutation, rest_dot - product(top_dot, ratio))
    return product(q_dot, ratio) + product(shifted, ratio_dot)


def _qr_jvp(tangents: list[Array], results: list[Array], a: Array, *, full: bool) -> list[Array]:
    (t,), (height, width), size = tangents, a.shape[-2:], min(a.shape[-2:])
    q, r = corner(results[0], height, size), corner(results[1], size, width)
    spread = divide_right(corner(t, height, size), corner(r, size, size), lower=False)
    inner = product(adjoint(q), spread)
    half = _halved_lower_part(inner)
    turn = half - adjoint(half)  # Q^H dQ, which is skew
    q_dot = spread + product(q, turn - inner) if height > width else product(q, turn)
    r_dot = upper_part(product(adjoint(q), t) - product(turn, r))
    if full and height > width:
        q_dot = concatenated([q_dot, _complement_tangent(q, q_dot)], a.ndim - 1)
        r_dot = pad_axis(r_dot, a.ndim - 2, 0, height - width)
    return [q_dot, r_dot]


qr = factorization(
    "qr",
    _qr_types,
    lapack.qr,
    square=False,
    jvp=_qr_jvp,
    decompose=small_matrices.qr,
    composite=True,
)

# The order in which a rank-revealing QR factorization takes the columns.
column_pivots = factorization(
    "column_pivots",
    lambda a: matrix_type(a, a.shape[-1], dtype=dtypes.int32),
    lapack.column_pivots,
    square=False,
    multiple_results=False,
)

"""The factorizations and solves of `scipy.linalg`.

Arrays are immutable and failure gives NaN, so `overwrite_*` and `check_finite` change nothing.
"""

import functools
from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.lax import linalg as lax_linalg
from functrace.numpy import linalg as numpy_linalg
from functrace.numpy._arguments import require_choice
from functrace.numpy._factorizations import as_matrices, polar_isometry, strongly_inexact
from functrace.numpy._linear_systems import solve_stacks
from functrace.primitives import linalg
from functrace.primitives.matrices import (
    adjoint,
    corner,
    grid,
    hermitian_part,
    identity,
    lower_part,
    masked,
    place_rows,
    product,
    upper_part,
)
from functrace.primitives.movement import broadcast_to, require_shapes, swap_last
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted, stop_gradient
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = [
    "cho_factor",
    "cho_solve",
    "cholesky",
    "det",
    "eigh",
    "eigh_tridiagonal",
    "hessenberg",
    "inv",
    "lu",
    "lu_factor",
    "lu_solve",
    "polar",
    "qr",
    "qr_multiply",
    "schur",
    "solve",
    "solve_triangular",
    "svd",
]

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


def _transposition(trans: int | str) -> int:
    require_choice(trans, "trans", *_TRANSPOSITIONS)
    return _TRANSPOSITIONS[trans]


def _solve(name: str, solver: Any, a: Any, b: Any) -> Array:
    """Here a stack of vectors is allowed too, with one for each matrix."""
    a, b = as_array(a, "`a`"), as_array(b, "`b`")
    vectors = b.ndim == 1 or b.ndim == a.ndim - 1 and b.shape[-1] == a.shape[-1]
    return solve_stacks(name, solver, a, b, vectors=vectors)


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def _mirrored(a: Array, lower: bool, hermitian: bool) -> Array:
    """The symmetric or Hermitian matrix that one triangle of `a` stands for."""
    row, column = grid(a.shape)
    kept = row >= column if lower else row <= column
    whole = where(kept, a, adjoint(a) if hermitian else swap_last(a))
    return where(row == column, a.real, whole) if hermitian and a.dtype in dtypes.COMPLEX else whole


@_mirrored.defjvp
def _mirrored_jvp(lower: bool, hermitian: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """As in JAX, a derivative is with respect to the whole matrix, and not to the triangle."""
    return _mirrored(*primals, lower, hermitian), tangents[0]


def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Array:
    """The upper U with a = U^H U, or the `lower` factor, from the same triangle of `a`."""
    a = as_matrices("cholesky", a, square=True)
    return linalg.cholesky(a) if lower else adjoint(linalg.cholesky(adjoint(a)))


def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """The Cholesky factor and `lower`, for `cho_solve`.

    `a` is Hermitian and positive definite, and only its upper or `lower` triangle is read.
    """
    return cholesky(a, lower), lower


def _solve_factored(factor: Array, b: Array, *, lower: bool) -> Array:
    factor = factor if lower else adjoint(factor)
    b = linalg.divide_left(factor, b, lower=True)
    return linalg.divide_left(conj(factor), b, lower=True, transposed=True)


def cho_solve(
    c_and_lower: tuple[Any, bool], b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """The x with a x = b, from the result of `cho_factor(a)`."""
    factor, lower = c_and_lower
    return _solve("cho_solve", functools.partial(_solve_factored, lower=lower), factor, b)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """The x with a x = b, for a triangular a. `trans` takes its transpose "T" or adjoint "C".

    Only the upper triangle of `a` is read, or with `lower` the lower one. `unit_diagonal` takes the
    diagonal to be ones. `overwrite_b`, `debug` and `check_finite` have no effect, and a singular
    `a` gives values that are not finite, where SciPy raises.

    >>> from functrace.scipy.linalg import solve_triangular
    >>> solve_triangular(jnp.array([[2.0, 0.0], [1.0, 4.0]]), jnp.array([2.0, 9.0]), lower=True)
    Array([1., 2.], dtype=float32)
    """
    trans = _transposition(trans)
    shape = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    solver = lambda a, b: linalg.divide_left(
        conj(a) if trans == 2 else a, b, transposed=trans != 0, **shape
    )
    return _solve("solve_triangular", solver, a, b)


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """The x with a x = b. Unless assume_a is "gen", only the upper or `lower` triangle is read."""
    require_choice(assume_a, "assume_a", "gen", "sym", "her", "pos")
    if assume_a in ("sym", "her"):
        a, b = strongly_inexact(a, b)
        a = _mirrored(as_matrices("solve", a, square=True), bool(lower), assume_a == "her")

    def definite(a: Array, b: Array) -> Array:
        solver = functools.partial(_solve_factored, cholesky(stop_gradient(a), lower), lower=lower)
        transposed = lambda _, b: conj(solver(conj(b)))
        return custom_linear_solve(lambda x: product(a, x), b, lambda _, b: solver(b), transposed)

    return _solve("solve", definite, a, b) if assume_a == "pos" else numpy_linalg.solve(a, b)


def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The inverse of a square matrix."""
    return numpy_linalg.inv(a)


def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """The determinant of a square matrix."""
    return numpy_linalg.det(a)


def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, ...]:
    """L and U in one matrix, and the row swaps, for `lu_solve`."""
    return lax_linalg.lu(a)[:2]


def lu_solve(
    lu_and_piv: Sequence[Any],
    b: Any,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """The x with a x = b, from `lu_factor(a)`; `trans` is as in `solve_triangular`."""
    (factors, pivots), trans = lu_and_piv, _transposition(trans)

    def solver(factors: Array, b: Array) -> Array:
        permutation = lax_linalg.lu_pivots_to_permutation(pivots, factors.shape[-1])
        permutation = broadcast_to(permutation, factors.shape[:-1])
        factors = conj(factors) if trans == 2 else factors
        return linalg.lu_solve(factors, permutation, b, transposed=trans != 0)

    return _solve("lu_solve", solver, factors, b)


def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """P, L and U with a = P L U; with `permute_l`, the product P L and U."""
    factors, _, permutation = lax_linalg.lu(a)
    *stack, height, width = factors.shape
    size = min(height, width)
    left = lower_part(corner(factors, height, size), strict=True)
    left, right = left + identity(left.shape, left.dtype), upper_part(corner(factors, size, width))
    if permute_l:
        return place_rows(left, permutation), right
    rows = identity((*stack, height, height), dtypes.to_real(left.dtype))
    return place_rows(rows, permutation), left, right


def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """Q (unless the mode is "r") and R, then with `pivoting` the order of the columns.

    `mode="full"` gives a square Q, and "economic" only as many columns as R needs.
    """
    require_choice(mode, "mode", "full", "r", "economic")
    results = lax_linalg.qr(a, pivoting=pivoting, full_matrices=mode != "economic")
    return results[1:] if mode == "r" else results


def qr_multiply(
    a: Any,
    c: Any,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """c Q, or Q c in the mode "left", then the other results of the economic `qr`.

    With `conjugate`, Q is conjugated first.
    """
    require_choice(mode, "mode", "left", "right")
    a, c = strongly_inexact(a, c)
    q, *others = qr(a, mode="economic", pivoting=pivoting)
    q = conj(q) if conjugate else q
    return q @ c if mode == "left" else c @ q, *others


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """U, the singular values and the adjoint of V; or the values alone.

    `full_matrices` and `compute_uv` are as in `numpy.linalg.svd`. The other options have no effect.
    """
    require_choice(lapack_driver, "lapack_driver", "gesdd", "gesvd")
    return lax_linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv)


def eigh(
    a: Any,
    b: Any = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: tuple[int, int] | None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """The ascending w and the v with a v = w b v, for a Hermitian `a` and a positive definite `b`.

    Only their `lower` or upper triangles are read. `eigvals` gives the first and last to keep. With
    `eigvals_only` the result is w alone. A `type` other than 1 is refused.
    """
    require_choice(type, "type", 1)
    whole = lambda x: _mirrored(as_matrices("eigh", x, square=True), bool(lower), True)
    if b is None:
        a = whole(a)
    else:
        a, b = map(whole, strongly_inexact(a, b))
        factor = numpy_linalg.cholesky(b)
        for _ in range(2):
            a = adjoint(solve_triangular(factor, a, lower=True))
    size = a.shape[-1]
    if eigvals is not None and not 0 <= eigvals[0] <= eigvals[1] < size:
        raise ValueError(located(f"{eigvals} is not a range among {size} eigenvalues."))
    kept = slice(None) if eigvals is None else slice(eigvals[0], eigvals[1] + 1)
    if eigvals_only:
        return numpy_linalg.eigvalsh(a)[..., kept]
    values, vectors = numpy_linalg.eigh(a)
    vectors = vectors if b is None else solve_triangular(factor, vectors, "C", lower=True)
    return values[..., kept], vectors[..., kept]


def eigh_tridiagonal(
    d: Any,
    e: Any,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[int, int] | None = None,
    tol: float | None = None,
    key: Any = None,
) -> Any:
    """`eigh` of the matrix with `d` on its diagonal and `e` above it, built densely.

    The result has full precision, so it needs neither `tol` nor `key`.

    `eigvals_only` leaves out the vectors. `select="i"` keeps the eigenvalues whose indices lie in
    `select_range`, both ends included; SciPy's selection by value is refused.
    """
    require_choice(select, "select", "a", "i")
    d, e = strongly_inexact(d, e)
    fits = d.ndim == 1 and e.shape == (len(d) - 1,)
    require_shapes(fits, f"`d` and `e` need shapes (n,) and (n - 1,), not {d.shape} and {e.shape}.")
    if select == "i" and select_range is None:
        raise ValueError(located('select="i" needs `select_range`.'))
    row, column = grid((len(d), len(d)))
    band = masked(row == column, d).at[:-1, 1:].add(masked((row == column)[1:, 1:], 2 * e))
    kept = select_range if select == "i" else None
    return eigh(hermitian_part(band), eigvals_only=eigvals_only, eigvals=kept)


def schur(a: Any, output: str = "real") -> tuple[Array, ...]:
    """T and Z with a = Z T Z^H. In the "real" form T may have blocks of 2 on its diagonal.

    With `output="complex"` T is triangular.
    """
    require_choice(output, "output", "real", "complex")
    a = as_matrices("schur", a, square=True)
    return lax_linalg.schur(a if output == "real" else converted(a, dtypes.to_complex(a.dtype)))


def hessenberg(
    a: Any, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """H, which is zero below its first subdiagonal, and with `calc_q` the Q with a = Q H Q^H."""
    packed, taus = lax_linalg.hessenberg(a)
    row, column = grid(packed.shape)
    h, q = masked(row <= column + 1, packed), identity(packed.shape, packed.dtype)
    if not calc_q:
        return h
    return h, q.at[..., 1:, 1:].set(lax_linalg.householder_product(packed[..., 1:, :-1], taus))


def polar(
    a: Any,
    side: str = "right",
    *,
    method: str = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
) -> tuple[Array, Array]:
    """An isometry U and a positive P with a = U P, or a = P U for the side "left".

    Both methods use the SVD, which has full precision and needs no `eps` or `max_iterations`.
    """
    require_choice(side, "side", "right", "left")
    require_choice(method, "method", "qdwh", "svd")
    a = as_matrices("polar", a, square=False)
    u = polar_isometry(a)
    return u, hermitian_part(product(adjoint(u), a) if side == "right" else product(a, adjoint(u)))

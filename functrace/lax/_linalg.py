"""The functions of `lax.linalg`."""

import enum
from collections.abc import Sequence
from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.lax._control_flow import scan
from functrace.numpy import _factorizations as factorizations
from functrace.numpy._factorizations import as_matrices, strongly_inexact, subset
from functrace.numpy._linear_systems import solve_stacks
from functrace.primitives import linalg, spectral
from functrace.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    diagonal,
    grid,
    hermitian_part,
    identity,
    masked,
    product,
    real_part,
    take_rows,
    upper_part,
)
from functrace.primitives.movement import (
    concatenated,
    move_axis,
    pad_axis,
    positions,
    require_shapes,
    slice_axis,
    swap_last,
)
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted, like
from functrace.primitives.small_matrices import permutation_of, reflect, reflector
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = [
    "EigImplementation",
    "EighImplementation",
    "SvdAlgorithm",
    "cholesky",
    "cholesky_update",
    "eig",
    "eigh",
    "hessenberg",
    "householder_product",
    "lu",
    "lu_pivots_to_permutation",
    "ormqr",
    "qdwh",
    "qr",
    "schur",
    "svd",
    "symmetric_product",
    "triangular_solve",
    "tridiagonal",
    "tridiagonal_solve",
]


# These name other routes to the same factorization. Each device has one route, and takes it.
class EigImplementation(enum.Enum):
    """JAX's choice of a library routine. It is accepted, and has no effect."""

    CUSOLVER, MAGMA, LAPACK = "cusolver", "magma", "lapack"


class EighImplementation(enum.Enum):
    """JAX's choice of a library routine. It is accepted, and has no effect."""

    QR, JACOBI, QDWH = "qr", "jacobi", "qdwh"


class SvdAlgorithm(enum.Enum):
    """JAX's choice of a library routine. It is accepted, and has no effect."""

    DEFAULT, QR, JACOBI, POLAR = "default", "QR", "Jacobi", "polar"
    DIVIDE_AND_CONQUER = "divide_and_conquer"


def cholesky(x: Any, *, symmetrize_input: bool = True) -> Array:
    """The lower L with x = L L^H; NaN unless x is positive definite.

    It factors the mean of x and its adjoint. Without `symmetrize_input` it reads only the lower
    triangle.
    """
    return factorizations.cholesky(x, symmetrize_input=symmetrize_input)


def cholesky_update(r_matrix: Any, w_vector: Any) -> Array:
    """The upper Cholesky factor of R^T R + w w^T."""
    r, w = strongly_inexact(r_matrix, w_vector)
    _, r = linalg.qr(concatenated([upper_part(r), as_row(w)], r.ndim - 2), full=False)
    return upper_part(where(as_column(diagonal(r)) < 0, -r, r))


def eig(
    x: Any,
    *,
    compute_left_eigenvectors: bool = True,
    compute_right_eigenvectors: bool = True,
    enable_eigvec_derivs: bool = False,
    implementation: EigImplementation | None = None,
    use_magma: bool | None = None,
) -> list[Array]:
    """The eigenvalues, then any left and right eigenvectors. The right ones have derivatives.

    The result is a list. `compute_left_eigenvectors` and `compute_right_eigenvectors` each add a
    matrix with the vectors as columns. The other keywords have no effect.
    """
    left, right = bool(compute_left_eigenvectors), bool(compute_right_eigenvectors)
    return spectral.eig(as_matrices("eig", x, square=True), left=left, right=right)


def eigh(
    x: Any,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    implementation: EighImplementation | None = None,
) -> tuple[Array, Array]:
    """The eigenvectors of a Hermitian matrix, then its eigenvalues, which always ascend.

    That is the reverse of the order in `numpy.linalg.eigh`. `x` is averaged with its adjoint, or
    with `symmetrize_input=False` only the triangle that `lower` picks is read. `subset_by_index` is
    a (start, stop) range of the eigenvalues to return. `sort_eigenvalues` and `implementation` have
    no effect.
    """
    values, vectors = factorizations.eigh(x, "L" if lower else "U", symmetrize_input)
    count = values.shape[-1]
    return subset(vectors, -1, subset_by_index, count), subset(values, -1, subset_by_index, count)


def lu(x: Any) -> tuple[Array, ...]:
    """L and U in one matrix, the row swaps, and the permutation with x[permutation] = L U."""
    return tuple(linalg.lu(as_matrices("lu", x, square=False)))


def lu_pivots_to_permutation(pivots: Any, permutation_size: int) -> Array:
    """The order of the rows once row i has been swapped with row pivots[i], for each i in turn."""
    pivots = converted(as_array(pivots, "`pivots`"), dtypes.int32)
    return permutation_of(pivots, permutation_size)


def qr(
    x: Any, *, pivoting: bool = False, full_matrices: bool = True, use_magma: bool | None = None
) -> tuple[Array, ...]:
    """Q and R with x = Q R. With `pivoting`, also the order P of the columns: x[:, P] = Q R.

    Q is square unless `full_matrices` is False, which gives the reduced factors that are the
    default of `numpy.linalg.qr`. `use_magma` has no effect.
    """
    x = as_matrices("qr", x, square=False)
    if not pivoting:
        return tuple(linalg.qr(x, full=bool(full_matrices)))
    order = linalg.column_pivots(x)
    return *qr(swap_last(take_rows(swap_last(x), order)), full_matrices=full_matrices), order


def svd(
    x: Any,
    *,
    full_matrices: bool = True,
    compute_uv: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    algorithm: SvdAlgorithm | None = None,
) -> Any:
    """U, the singular values and the adjoint of V; or the values alone.

    The options are those of `numpy.linalg.svd`, and `algorithm` has no effect.
    """
    result = factorizations.svd(x, full_matrices, compute_uv, subset_by_index=subset_by_index)
    return tuple(result) if compute_uv else result


def schur(
    x: Any,
    *,
    compute_schur_vectors: bool = True,
    sort_eig_vals: bool = False,
    select_callable: Any = None,
) -> tuple[Array, ...]:
    """T and Z with x = Z T Z^H. T is triangular, but for blocks of 2 if x is real.

    Without `compute_schur_vectors` the tuple has T alone. Sorting the eigenvalues is refused.
    """
    if sort_eig_vals or select_callable is not None:
        raise NotImplementedError(located("schur cannot sort or select its eigenvalues."))
    return tuple(spectral.schur(as_matrices("schur", x, square=True))[: 1 + compute_schur_vectors])


def triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """The x with x a = b, or with a x = b on the `left_side`, for a triangular a.

    Only the upper triangle of `a` is read, or with `lower` the lower one. `transpose_a` and
    `conjugate_a` then apply to it, and `unit_diagonal` takes its diagonal to be ones. Leading axes
    are a batch.
    """
    a, b = strongly_inexact(a, b)
    vectors = b.ndim == a.ndim - 1
    turn = (lambda x: x) if left_side or vectors else swap_last
    shape = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    solver = lambda a, b: linalg.divide_left(
        a, b, transposed=bool(transpose_a) == bool(left_side), **shape
    )
    a = conj(a) if conjugate_a else a
    return turn(solve_stacks("triangular_solve", solver, a, turn(b), vectors=vectors))


def symmetric_product(
    a_matrix: Any,
    c_matrix: Any,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    symmetrize_output: bool = False,
) -> Array:
    """alpha A A^T + beta C. With `symmetrize_output`, its lower triangle is mirrored."""
    a, c = strongly_inexact(a_matrix, c_matrix)
    result = alpha * product(a, swap_last(a)) + beta * c
    row, column = grid(result.shape)
    return where(row >= column, result, swap_last(result)) if symmetrize_output else result


def ormqr(a: Any, taus: Any, c: Any, *, left: bool = True, transpose: bool = False) -> Array:
    """Q c or c Q, or the same with the adjoint of Q, for the Q of `householder_product`.

    `a` and `taus` hold Q's reflections. It goes on the `left` of `c`, or else on the right, and
    `transpose` takes its adjoint.
    """
    a, taus, c = strongly_inexact(a, taus, c)
    if not left:
        return adjoint(ormqr(a, taus, adjoint(c), transpose=not transpose))
    row, column = grid(a.shape)
    vectors = where(row == column, 1, masked(row > column, a))
    steps = move_axis(vectors, -1, 0)[: taus.shape[-1]], move_axis(taus, -1, 0)

    def apply(c: Array, step: Sequence[Array]) -> tuple[Array, None]:
        vector, tau = as_column(step[0]), as_column(as_column(step[1]))
        return reflect(c, vector, conj(tau) if transpose else tau), None

    return scan(apply, c, steps, reverse=not transpose)[0]


def householder_product(a: Any, taus: Any) -> Array:
    """The product of the reflections 1 - tau v v^H, where each v lies below the diagonal of `a`."""
    a = as_matrices("householder_product", a, square=False)
    return ormqr(a, taus, identity(a.shape, a.dtype))


def hessenberg(a: Any) -> tuple[Array, Array]:
    """The Hessenberg form, with its reflections' vectors below the subdiagonal; and their taus."""
    a = as_matrices("hessenberg", a, square=True)
    size, (row, column) = a.shape[-1], grid(a.shape)

    def clear_column(state: Sequence[Array], j: Array) -> tuple[Any, Array]:
        h, vectors = state
        vector, tau = reflector(as_column(h[..., j]), j + 1)
        for _ in range(2):
            h = adjoint(reflect(h, vector, conj(tau)))
        return (h, where(column == j, vector, vectors)), tau[..., 0, 0]

    (h, vectors), taus = scan(clear_column, (a, a), positions((max(size - 1, 0),), 0))
    return where(row > column + 1, vectors, h), move_axis(taus, 0, -1)


def tridiagonal(a: Any, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Reduce a Hermitian matrix, given by one triangle. The results are `a` with that triangle
    replaced by the bands and the reflections' vectors, the two real bands, and the taus.

    It reads the `lower` triangle, or else the upper.
    """
    a = as_matrices("tridiagonal", a, square=True)
    if not lower:  # the same steps, from the opposite corner
        packed, *lines = tridiagonal(a[..., ::-1, ::-1])
        middle, beside, taus = (line[..., ::-1] for line in lines)
        return packed[..., ::-1, ::-1], middle, beside, taus
    row, column = grid(a.shape)
    packed, taus = hessenberg(
        where(row == column, real_part(a), where(row > column, a, adjoint(a)))
    )
    middle, beside = (real_part(diagonal(x)) for x in (packed, packed[..., 1:, :]))
    return where(row >= column, packed, a), middle, beside, taus


def qdwh(
    x: Any,
    *,
    is_hermitian: bool = False,
    max_iterations: int | None = None,
    eps: float | None = None,
    dynamic_shape: None = None,
) -> tuple[Array, Array, Array, Array]:
    """U and H with x = U H, no iterations, and True: it is computed directly, from the SVD.

    This is the polar decomposition. `dynamic_shape` is refused, and the other options have no
    effect.
    """
    if dynamic_shape is not None:
        raise NotImplementedError(located("qdwh does not support `dynamic_shape`."))
    x = as_matrices("qdwh", x, square=False)
    u = factorizations.polar_isometry(x)
    return u, hermitian_part(product(adjoint(u), x)), as_array(0), as_array(True)


def _shifted(x: Array, distance: int) -> Array:
    """out[i] = x[i + distance] along the first axis, or zero."""
    ahead, behind = max(distance, 0), max(-distance, 0)
    return slice_axis(pad_axis(x, 0, behind, ahead), 0, ahead, ahead + len(x))


def _eliminate_bands(below: Array, middle: Array, above: Array, b: Array, perturb: bool) -> Array:
    """Gaussian elimination with row swaps along the first axis. A swap fills one more band."""

    def forwards(held: Sequence[Array], new: Sequence[Array]) -> tuple[Any, Any]:
        old = held[0], held[1], like(b, 0), held[2]
        swap = abs(new[0]) > abs(old[0])
        top, other = (
            [where(swap, p, q) for p, q in zip(*rows)] for rows in [(new, old), (old, new)]
        )
        factor = where(other[0] == 0, 0, other[0] / top[0])
        return tuple(x - factor * y for x, y in zip(other[1:], top[1:])), top

    def backwards(later: Sequence[Array], row: Sequence[Array]) -> tuple[Any, Array]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    following = [_shifted(x, 1) for x in (below, middle, above, b)]
    _, rows = scan(forwards, (middle[0], above[0], b[0]), following)
    if perturb:
        greatest = jnp.stack([abs(band) for band in rows[:3]]).max((0, 1), keepdims=True)[0]
        least = where(greatest == 0, 1, greatest) * float(jnp.finfo(b.dtype).eps)
        direction = where(rows[0] == 0, 1, jnp.sign(rows[0]))
        rows = [where(abs(rows[0]) < least, direction * least.astype(b.dtype), rows[0]), *rows[1:]]
    return scan(backwards, (following[3][-1],) * 2, rows, reverse=True)[1]


def tridiagonal_solve(dl: Any, d: Any, du: Any, b: Any, *, perturb_singular: bool = False) -> Array:
    """The x with dl[i] x[i - 1] + d[i] x[i] + du[i] x[i + 1] = b[i], for a matrix b.

    With `perturb_singular`, a pivot that is lost in rounding is enlarged, so that x is finite.
    """
    *bands, b = strongly_inexact(dl, d, du, b)
    fits = b.ndim >= 2 and all(band.shape == b.shape[:-1] for band in bands)
    require_shapes(fits, f"Bands of shapes {[x.shape for x in bands]} do not suit b of {b.shape}.")
    if not b.size:
        return b
    below, middle, above = (move_axis(as_column(band), -2, 0) for band in bands)
    mirrored = _shifted(above, -1), middle, _shifted(below, 1)
    below, above = _shifted(mirrored[2], -1), _shifted(mirrored[0], 1)  # the corners are unused
    x = custom_linear_solve(
        lambda x: below * _shifted(x, -1) + middle * x + above * _shifted(x, 1),
        move_axis(b, -2, 0),
        lambda _, b: _eliminate_bands(below, middle, above, b, perturb_singular),
        lambda _, b: _eliminate_bands(*mirrored, b, perturb_singular),
    )
    return move_axis(x, 0, -2)

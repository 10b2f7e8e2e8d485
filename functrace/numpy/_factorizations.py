"""The matrix factorizations of `numpy.linalg`, and what follows from singular values."""

from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.narrow_floats import finfo
from functrace.numpy._arguments import require_choice
from functrace.primitives import linalg, spectral
from functrace.primitives.indexed import take_along
from functrace.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    as_vector,
    hermitian_part,
    identity,
    masked,
    product,
    squared_magnitude,
    take_rows,
)
from functrace.primitives.moments import binary_scale
from functrace.primitives.movement import flip, require_shapes, slice_axis, swap_last
from functrace.primitives.operators import cast, promote, where
from functrace.primitives.pointwise import conj, converted, stop_gradient
from functrace.primitives.reductions import argsort, reduced, sum_over
from functrace.primitives.small_matrices import packed_qr
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = [
    "cholesky",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "lstsq",
    "matrix_rank",
    "pinv",
    "qr",
    "svd",
    "svdvals",
]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def strongly_inexact(*operands: Any) -> list[Array]:
    """The operands in their common floating or complex type, which is not weak."""
    return [converted(x, x.dtype) for x in promote(*operands, to=dtypes.to_inexact)]


def as_matrices(name: str, a: Any, *, square: bool) -> Array:
    (a,) = strongly_inexact(a)
    linalg.require_matrices(name, a.type, square=square)
    return a


def cholesky(a: Any, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower L with a = L L^H, or its adjoint; NaN unless `a` is positive definite.

    Leading axes are a batch, and `upper` asks for the adjoint. NumPy reads one triangle, and raises
    on failure; here `a` is first averaged with its adjoint, unless `symmetrize_input` is False.

    >>> jnp.linalg.cholesky(jnp.array([[4.0, 2.0], [2.0, 5.0]])).tolist()
    [[2.0, 0.0], [1.0, 2.0]]
    """
    a = as_matrices("cholesky", a, square=True)
    factor = linalg.cholesky(hermitian_part(a) if symmetrize_input else a)
    return adjoint(factor) if upper else factor


def qr(a: Any, mode: str = "reduced") -> Any:
    """An orthonormal Q and an upper triangular R with a = Q R; R alone for mode "r".

    For `a` of shape (..., m, n) and k = min(m, n), mode "reduced" gives Q of m by k and R of k by
    n, and "complete" gives m by m and m by n. Mode "raw" gives LAPACK's packed reflections,
    transposed, and their taus, as `ormqr` takes.
    """
    require_choice(mode, "mode", "reduced", "complete", "full", "r", "raw")
    if mode == "raw":
        packed, taus = packed_qr(as_matrices("qr", a, square=False))
        return QRResult(swap_last(packed), taus)
    q, r = linalg.qr(as_matrices("qr", a, square=False), full=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


def eig(a: Any) -> EigResult:
    """The complex eigenvalues of a square matrix, and its right eigenvectors as columns."""
    return EigResult(*spectral.eig(as_matrices("eig", a, square=True), left=False, right=True))


def eigvals(a: Any) -> Array:
    """The complex eigenvalues of a square matrix."""
    return spectral.eig(as_matrices("eigvals", a, square=True), left=False, right=False)[0]


def _hermitian(name: str, a: Any, triangle: str | None, symmetrize: bool) -> Array:
    require_choice(triangle, "UPLO", None, "L", "U")
    a = as_matrices(name, a, square=True)
    return hermitian_part(a) if symmetrize else adjoint(a) if triangle == "U" else a


def eigh(a: Any, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    Leading axes are a batch. Unlike in NumPy, `a` is first averaged with its adjoint; only with
    `symmetrize_input=False` does `UPLO` choose one triangle to read, "L" (the default) or "U". The
    sign or phase of each vector is arbitrary.
    """
    return EighResult(*spectral.eigh(_hermitian("eigh", a, UPLO, symmetrize_input), vectors=True))


def eigvalsh(a: Any, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """The ascending eigenvalues of a Hermitian matrix.

    `UPLO` and `symmetrize_input` say which elements are read, as in `eigh`.
    """
    return spectral.eigh(_hermitian("eigvalsh", a, UPLO, symmetrize_input), vectors=False)[0]


def subset(x: Array, axis: int, bounds: tuple[int, int] | None, count: int) -> Array:
    """The part of an axis of `count` values or vectors that `subset_by_index` asks for."""
    if bounds is None:
        return x
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= count:
        problem = f"`subset_by_index` must be a range within (0, {count}), not {bounds}."
        raise ValueError(located(problem))
    return slice_axis(x, axis % x.ndim, *bounds) if bounds[1] - bounds[0] < count else x


def _svd_from_eigenvalues(a: Array, vectors: bool) -> list[Array]:
    values, *basis = spectral.eigh(hermitian_part(a), vectors=vectors)
    last = values.ndim - 1
    order = flip(argsort(abs(values), axis=last, dtype=dtypes.int32), axes=(last,))
    values = take_along(values, order, last)
    if not vectors:
        return [abs(values)]
    u = swap_last(take_rows(swap_last(basis[0]), order))
    return [abs(values), u, adjoint(where(as_row(values) < 0, -u, u))]


def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """U, the descending singular values S, and Vh, with a = (U * S) @ Vh; or S alone.

    For `a` of shape (..., m, n), S has k = min(m, n) values. U is m by m and Vh is n by n, of which
    that formula uses k columns and rows; `full_matrices=False` returns just those.
    `compute_uv=False` gives S alone. `hermitian` promises that `a` is, and uses `eigh`.
    `subset_by_index` is a (start, stop) range of the values to return.
    """
    a, vectors = as_matrices("svd", a, square=hermitian), bool(compute_uv)
    if hermitian:
        values, *bases = _svd_from_eigenvalues(a, vectors)
    else:
        values, *bases = spectral.svd(a, vectors=vectors, full=vectors and bool(full_matrices))
    part = lambda x, axis: subset(x, axis, subset_by_index, values.shape[-1])
    if not vectors:
        return part(values, -1)
    return SVDResult(part(bases[0], -1), part(values, -1), part(bases[1], -2))


def svdvals(x: Any, /) -> Array:
    """The singular values, in descending order."""
    return svd(x, compute_uv=False)


def _cutoff(values: Array, ratio: Any) -> Array:
    largest = reduced(values, "max", [values.ndim - 1])
    return as_column(largest * cast(ratio, values.dtype))


def epsilon(a: Array) -> float:
    return float(finfo(a.dtype).eps)


def matrix_rank(M: Any, rtol: Any = None, *, hermitian: bool = False, tol: Any = None) -> Array:
    """How many singular values exceed `rtol` times the largest, or else exceed `tol`.

    `rtol` defaults to the longer side of the matrix times the type's epsilon. It is relative as in
    NumPy, whereas JAX takes it as absolute. `hermitian` is as in `svd`.
    """
    (a,) = strongly_inexact(M)
    if a.ndim < 2:
        return converted(reduced(a != 0, "or", range(a.ndim)), dtypes.int32)
    if rtol is not None and tol is not None:
        raise ValueError(located("matrix_rank takes `rtol` or `tol`, not both."))
    values = svd(a, compute_uv=False, hermitian=hermitian)
    ratio = max(a.shape[-2:]) * epsilon(a) if rtol is None else rtol
    cutoff = _cutoff(values, ratio) if tol is None else as_column(cast(tol, values.dtype))
    above = converted(values > cutoff, dtypes.default_int())
    return sum_over(above, [above.ndim - 1])


def _reciprocals(values: Array, kept: Array) -> Array:
    return as_column(masked(kept, 1 / where(kept, values, 1)))


@custom_jvp
def _pinv(a: Array, p: Array) -> Array:
    """`p`, which is the pseudo-inverse of `a`, with the derivatives of one."""
    return p


@_pinv.defjvp
def _pinv_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Golub and Pereyra's formula holds at constant rank, even with repeated singular values."""
    result = _pinv(*primals)
    # For a tall matrix, every product below has its short side.
    turn = adjoint if result.shape[-2] > result.shape[-1] else lambda x: x
    a, t, p = map(turn, (primals[0], tangents[0], result))
    unit = converted(binary_scale(p, [p.ndim - 2, p.ndim - 1]), p.dtype)  # p p^H may overflow
    left, right = (
        product(p, adjoint(p / unit), adjoint(t) * unit),
        product(adjoint(t), adjoint(p), p),
    )
    change = left + right - product(product(p, t) + product(left, a), p) - product(p, a, right)
    return result, turn(change)


@custom_jvp
def _least_squares(a: Array, b: Array, uh: Array, reciprocals: Array, v: Array) -> Array:
    """pinv(a) b, from the factors of that inverse. Applying them in turn is more accurate."""
    return product(v, reciprocals * product(uh, b))


@_least_squares.defjvp
def _least_squares_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The formula of `_pinv_jvp`, applied to `b`."""
    (a, b, uh, reciprocals, v), (ta, tb, *_) = primals, tangents
    x, p = _least_squares(*primals), _pinv(a, product(v, reciprocals * uh))
    tilt = product(adjoint(p), product(adjoint(ta), b - product(a, x)))
    turn = product(adjoint(ta), product(adjoint(p), x))
    return x, turn + product(p, tb - product(ta, x) + tilt - product(a, turn))


@custom_jvp
def _isometry(a: Array, u: Array, values: Array, vh: Array) -> Array:
    """The isometry in the polar form of `a`, from its SVD."""
    return product(u, vh)


@_isometry.defjvp
def _isometry_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """It divides by sums of singular values and never by their gaps, so it holds at ties."""
    (a, u, values, vh), t = primals, tangents[0]
    if a.shape[-2] < a.shape[-1]:
        mirrored = adjoint(a), adjoint(vh), values, adjoint(u)
        q, change = _isometry_jvp(mirrored, [adjoint(t)])
        return adjoint(q), adjoint(change)
    q, v = _isometry(*primals), adjoint(vh)
    stretch, inner = hermitian_part(product(adjoint(q), a)), product(adjoint(q), t)

    def solved(equation: Any, b: Array, divisors: Array) -> Array:
        """For an equation that multiplies each element by its divisor, in the basis `v`."""
        weights = converted(masked(divisors > 0, 1 / where(divisors > 0, divisors, 1)), b.dtype)
        solve = lambda _, b: product(v, product(vh, b, v) * weights, vh)
        return custom_linear_solve(equation, b, solve, lambda _, b: conj(solve(_, conj(b))))

    both_sides = lambda x: product(stretch, x) + product(x, stretch)
    change = product(
        q, solved(both_sides, inner - adjoint(inner), as_row(values) + as_column(values))
    )
    if a.shape[-2] > a.shape[-1]:
        inverse = solved(
            lambda x: product(x, stretch), identity(inner.shape, a.dtype), as_row(values)
        )
        change = change + product(t - product(q, inner), inverse)
    return q, change


def polar_isometry(a: Array) -> Array:
    """The U of a = U H, where U has orthonormal columns or rows and H is positive semidefinite."""
    return _isometry(a, *svd(stop_gradient(a), full_matrices=False))


def pinv(a: Any, rtol: Any = None, hermitian: bool = False, *, rcond: Any = None) -> Array:
    """The pseudo-inverse, ignoring singular values up to `rtol` times the largest.

    `rtol`, or its other name `rcond`, defaults to 10 times the longer side of the matrix times the
    type's epsilon. `hermitian` is as in `svd`.
    """
    a = as_matrices("pinv", a, square=hermitian)
    if rtol is not None and rcond is not None:
        raise ValueError(located("pinv takes `rtol` or `rcond`, not both."))
    ratio = next(x for x in (rtol, rcond, 10 * max(a.shape[-2:]) * epsilon(a)) if x is not None)
    u, values, vh = svd(stop_gradient(a), full_matrices=False, hermitian=hermitian)
    p = product(adjoint(vh), _reciprocals(values, values > _cutoff(values, ratio)) * adjoint(u))
    return _pinv(hermitian_part(a) if hermitian else a, p)


def lstsq(
    a: Any, b: Any, rcond: Any = None, *, numpy_resid: bool = False
) -> tuple[Array, Array, Array, Array]:
    """The shortest x that minimizes |b - a x|, the squared residuals, the rank of `a` and its
    singular values.

    `a` has shape (m, n), and `b` (m,) or (m, k). Singular values below `rcond` times the largest
    count as 0; it defaults to max(m, n) times the type's epsilon. The residuals are always
    computed, unless `numpy_resid` asks for NumPy's, which are empty unless `a` is tall and of full
    rank.
    """
    a, b = strongly_inexact(a, b)
    fits = a.ndim == 2 and b.ndim in (1, 2) and len(a) == len(b)
    require_shapes(
        fits, f"lstsq needs shapes (m, n) and (m,) or (m, k), not {a.shape} and {b.shape}."
    )
    ratio = max(a.shape) * epsilon(a) if rcond is None else where(rcond < 0, epsilon(a), rcond)
    u, values, vh = svd(a, full_matrices=False)
    kept = (values > 0) & (values >= _cutoff(values, ratio))
    sides = as_column(b) if b.ndim == 1 else b
    factors = adjoint(u), _reciprocals(values, kept), adjoint(vh)
    x = _least_squares(a, sides, *map(stop_gradient, factors))
    rank = sum_over(converted(kept, dtypes.default_int()), [0])
    residuals = sum_over(squared_magnitude(sides - product(a, x)), [0])
    if numpy_resid and (a.shape[0] <= a.shape[1] or rank < a.shape[1]):
        residuals = slice_axis(residuals, 0, 0, 0)
    return as_vector(x) if b.ndim == 1 else x, residuals, rank, values

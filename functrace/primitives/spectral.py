"""Primitives for eigenvalues and singular values. Each gives the values first, then any vectors.

`perturbation` says what becomes of derivatives where a value is repeated.
"""

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.primitives import lapack
from functrace.primitives import pointwise as ops
from functrace.primitives.linalg import factorization, lu, lu_solve, matrix_type
from functrace.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    diagonal,
    grid,
    hermitian_part,
    masked,
    product,
    real_part,
)
from functrace.primitives.movement import pad_axis
from functrace.primitives.operators import where
from functrace.primitives.perturbation import over_gaps
from functrace.primitives.pointwise import conj, converted
from functrace.primitives.reductions import arg_reduce, sum_over


def _column_sums(x: Array) -> Array:
    return sum_over(x, [x.ndim - 2])


def _projected_diagonal(left: Array, t: Array, right: Array) -> Array:
    """The real diagonal of left^H t right, with one matrix product."""
    return real_part(_column_sums(conj(left) * product(t, right)))


def _perturbed(values: Array, inner: Array, *, hermitian: bool) -> list[Array]:
    """How the values change and the vectors turn, for a change that is `inner` in their basis."""
    rates = real_part(diagonal(inner)) if hermitian else diagonal(inner)
    return over_gaps(values, rates, inner, hermitian=hermitian, transposed=False)


def _values_type(a: ArrayType) -> ArrayType:
    return matrix_type(a, min(a.shape[-2:]), dtype=dtypes.to_real(a.dtype))


def _eigh_jvp(
    tangents: list[Array], results: list[Array], a: Array, *, vectors: bool
) -> list[Array]:
    values, basis = results if vectors else eigh(a, vectors=True)
    if not vectors:
        return [_projected_diagonal(basis, tangents[0], basis)]
    inner = product(adjoint(basis), tangents[0], basis)
    rates, turn = _perturbed(values, inner, hermitian=True)
    return [rates, product(basis, turn)]


# Ascending eigenvalues, from the lower triangle. Its derivative assumes a Hermitian tangent.
eigh: Primitive = factorization(
    "eigh",
    lambda a, *, vectors: [_values_type(a), a][: 1 + vectors],
    lapack.eigh,
    square=True,
    jvp=_eigh_jvp,
)


def _svd_types(a: ArrayType, *, vectors: bool, full: bool) -> list[ArrayType]:
    height, width = a.shape[-2:]
    left, right = (height, width) if full else [min(height, width)] * 2
    bases = [matrix_type(a, height, left), matrix_type(a, right, width)]
    return [_values_type(a), *(bases if vectors else [])]


def _reciprocal(x: Array) -> Array:
    return masked(x != 0, 1 / where(x != 0, x, 1))


def _out_of_span(values: Array, rates: Array, outside: Array) -> tuple[Array, Array]:
    """The rates, and how the longer vectors leave their span: by `outside` over the values.

    A value of 0 ties with the null space, so `over_gaps` judges each as one of a pair with 0.
    """
    paired = lambda x: pad_axis(x[..., None], x.ndim, 0, 1)
    coupling = pad_axis(as_row(paired(_column_sums(outside))), values.ndim, 1, 0)
    rates, turn = over_gaps(
        paired(values), paired(rates), coupling, hermitian=True, transposed=False
    )
    tied = masked(values == 0, turn[..., 1, 0])
    return rates[..., 0], outside * as_row(_reciprocal(values)) + as_row(tied)


def _svd_jvp(
    tangents: list[Array], results: list[Array], a: Array, *, vectors: bool, full: bool
) -> list[Array]:
    (t,), (height, width) = tangents, a.shape[-2:]
    values, u, vh = results if vectors else svd(a, vectors=True, full=False)
    v = adjoint(vh)
    if not vectors:
        return [_projected_diagonal(u, t, v)]
    if full and height != width:
        problem = f"The full SVD of a {a.type} matrix is not unique, so it has no derivative."
        raise NotImplementedError(located(problem, "Pass full_matrices=False."))
    t_v = product(t, v)
    inner = product(adjoint(u), t_v)
    # The Hermitian part turns U and V together, and the skew part turns them oppositely.
    rates, together = _perturbed(values, hermitian_part(inner), hermitian=True)
    opposite = (inner - adjoint(inner)) * (0.5 * _reciprocal(as_row(values) + as_column(values)))
    phase = masked(ops.eq(*grid(inner.shape)), opposite)  # free to go to either; U takes it all
    u_dot, v_dot = product(u, together + opposite + phase), product(v, together - opposite + phase)
    if height > width:
        rates, outward = _out_of_span(values, rates, t_v - product(u, inner))
        u_dot = u_dot + outward
    if width > height:
        outside = product(adjoint(t), u) - product(v, adjoint(inner))
        rates, outward = _out_of_span(values, rates, outside)
        v_dot = v_dot + outward
    return [rates, u_dot, adjoint(v_dot)]


# Descending singular values, then U and the adjoint of V.
svd: Primitive = factorization("svd", _svd_types, lapack.svd, square=False, jvp=_svd_jvp)


def _eig_types(a: ArrayType, *, left: bool, right: bool) -> list[ArrayType]:
    dtype = dtypes.to_complex(a.dtype)
    return [matrix_type(a, a.shape[-1], dtype=dtype), *[ArrayType(a.shape, dtype)] * (left + right)]


def _normalized_tangent(basis: Array, tangent: Array) -> Array:
    """Remove the change in each vector's length, and in the phase of its largest element."""
    largest = arg_reduce(abs(basis), op="max", axis=basis.ndim - 2, dtype=dtypes.int32)
    pick = lambda x: _column_sums(masked(grid(basis.shape)[0] == as_row(largest), x))
    stretch = ops.real(_column_sums(conj(basis) * tangent))
    return tangent - basis * as_row(ops.complex_(stretch, ops.imag(pick(tangent) / pick(basis))))


def _eig_jvp(
    tangents: list[Array], results: list[Array], a: Array, *, left: bool, right: bool
) -> list[Array]:
    if left:
        problem = "Left eigenvectors have no derivative rule."
        raise NotImplementedError(located(problem, "Pass compute_left_eigenvectors=False."))
    values, basis = results if right else eig(a, left=False, right=True)
    factors, _, permutation = lu(basis)
    inner = lu_solve(factors, permutation, product(converted(tangents[0], basis.dtype), basis))
    if not right:
        return [diagonal(inner)]
    rates, turn = _perturbed(values, inner, hermitian=False)
    return [rates, _normalized_tangent(basis, product(basis, turn))]


# Eigenvalues, then the `left` and `right` eigenvectors: of length 1, with the largest element real.
eig: Primitive = factorization("eig", _eig_types, lapack.eig, square=True, jvp=_eig_jvp)

# Gives T and Z with a = Z T Z^H. For real matrices T may have blocks of 2 on its diagonal.
schur = factorization("schur", lambda a: [a, a], lapack.schur, square=True)

# The principal square root of a complex matrix.
matrix_root = factorization("matrix_root", lambda a: [a], lapack.matrix_root, square=True)

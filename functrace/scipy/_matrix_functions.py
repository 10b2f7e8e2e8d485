"""The exponential and the square root of a matrix, and Sylvester's equation."""

import functools
import math
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.lax._control_flow import cond, fori_loop
from functrace.numpy import linalg as numpy_linalg
from functrace.numpy._arguments import require_choice
from functrace.numpy._factorizations import as_matrices, strongly_inexact
from functrace.primitives import linalg, spectral
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import exp2, log2
from functrace.primitives.matrices import adjoint, as_column, identity, product, real_part
from functrace.primitives.movement import require_shapes, swap_last, zeros
from functrace.primitives.operators import where
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = ["expm", "expm_frechet", "solve_sylvester", "sqrtm"]

# A Pade approximant's degree, and the 1-norm up to which it is exact to rounding (Higham, 2005).
_PADE = {dtypes.float32: (7, 3.9257), dtypes.float64: (13, 5.3719)}


def _pade_halves(a: Array, degree: int) -> tuple[Array, Array]:
    """The even and the odd terms of the numerator. The denominator is their difference."""
    powers = [identity(a.shape, a.dtype), product(a, a)]
    while len(powers) <= degree // 2:
        powers.append(product(powers[-1], powers[1]))
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    even, odd = (
        functools.reduce(ops.add, (w * x for w, x in zip(weights[parity::2], powers)))
        for parity in (0, 1)
    )
    return even, product(a, odd)


def expm(A: Any, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """The matrix exponential, by scaling and squaring; NaN if it exceeds `max_squarings`."""
    a = as_matrices("expm", A, square=True)
    degree, reach = _PADE[dtypes.to_real(a.dtype)]
    excess = log2(numpy_linalg.matrix_norm(ops.stop_gradient(a), ord=1, keepdims=True) / reach)
    squarings = ops.minimum(where(excess > 0, ops.ceil(excess), 0), ops.like(excess, max_squarings))
    even, odd = _pade_halves(a * exp2(-squarings), degree)
    if upper_triangular:
        result = linalg.divide_left(even - odd, even + odd, lower=False)
    else:
        result = numpy_linalg.solve(even - odd, even + odd)

    def square(step: Array, x: Array) -> Array:
        due = step < squarings
        needed = reduced(due, "or", range(due.ndim))
        return cond(needed, lambda x: where(due, product(x, x), x), lambda x: x, x)

    result = fori_loop(0, max_squarings, square, result)
    return where(excess < max_squarings + 1, result, math.nan)


def expm_frechet(A: Any, E: Any, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """expm(A), unless `compute_expm` is false, and its derivative in the direction E."""
    require_choice(method, "method", None, "SPS", "blockEnlarge")
    a, e = strongly_inexact(A, E)
    require_shapes(a.shape == e.shape, f"`A` and `E` differ in shape: {a.shape} and {e.shape}.")
    value, derivative = jvp(expm, (a,), (e,))
    return (value, derivative) if compute_expm else derivative


def _as_complex(x: Array) -> Array:
    return ops.converted(x, dtypes.to_complex(x.dtype))


def _bartels_stewart(a: Array, b: Array, c: Array) -> Array:
    """In the Schur bases of a and b, each column is a triangular solve from the earlier ones."""
    (r, u), (s, v) = (spectral.schur(_as_complex(x)) for x in (a, b))
    f = product(adjoint(u), _as_complex(c), v)

    def next_column(j: Array, y: Array) -> Array:
        shifted = r + as_column(as_column(s[..., j, j])) * identity(r.shape, r.dtype)
        side = as_column(f[..., j]) - product(y, as_column(s[..., j]))
        return y.at[..., j].set(linalg.divide_left(shifted, side, lower=False)[..., 0])

    x = product(u, fori_loop(0, b.shape[-1], next_column, zeros(f.type)), adjoint(v))
    return x if c.dtype in dtypes.COMPLEX else real_part(x)


def solve_sylvester(A: Any, B: Any, C: Any, *, method: str = "schur", tol: float = 1e-8) -> Array:
    """The X with A X + X B = C; NaN if an eigenvalue of A is within `tol` of one of -B."""
    require_choice(method, "method", "schur", "eigen")
    a, b, c = strongly_inexact(A, B, C)
    a, b = (as_matrices("solve_sylvester", x, square=True) for x in (a, b))
    fits = a.shape[:-2] == b.shape[:-2] and c.shape == (*a.shape[:-1], b.shape[-1])
    require_shapes(
        fits, f"The shapes {a.shape}, {b.shape} and {c.shape} do not suit A X + X B = C."
    )
    first, second = (numpy_linalg.eigvals(ops.stop_gradient(x)) for x in (a, b))
    clashes = abs(as_column(first) + swap_last(as_column(second))) < tol
    singular = as_column(as_column(reduced(clashes, "or", [c.ndim - 2, c.ndim - 1])))
    return where(singular, math.nan, _sylvester(a, b, c))


def _sylvester(a: Array, b: Array, c: Array) -> Array:
    return custom_linear_solve(
        lambda x: product(a, x) + product(x, b),
        c,
        lambda _, c: _bartels_stewart(a, b, c),
        lambda _, c: _bartels_stewart(swap_last(a), swap_last(b), c),
    )


@custom_jvp
def _root(a: Array) -> Array:
    return spectral.matrix_root(a)[0]


_root.defjvps(lambda t, root, a: _sylvester(root, root, t))


def sqrtm(A: Any, blocksize: int = 1) -> Array:
    """The principal square root of a matrix, which is always of a complex type."""
    return _root(_as_complex(as_matrices("sqrtm", A, square=True)))

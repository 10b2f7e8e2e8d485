"""Functions of a matrix, such as its exponential, and Sylvester's equation."""

import functools
import math
from collections.abc import Callable
from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.lax._control_flow import fori_loop, while_loop
from functrace.numpy import linalg as numpy_linalg
from functrace.numpy._arguments import require_choice
from functrace.numpy._factorizations import as_matrices, strongly_inexact
from functrace.primitives import linalg, spectral
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import exp2, log2
from functrace.primitives.matrices import (
    adjoint,
    as_column,
    common_stack,
    grid,
    identity,
    masked,
    product,
    real_part,
)
from functrace.primitives.movement import require_shapes, swap_last, zeros
from functrace.primitives.operators import where
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = ["expm", "expm_frechet", "funm", "rsf2csf", "solve_sylvester", "sqrtm"]

# A Pade approximant's degree, and the 1-norm up to which it is exact to rounding (Higham, 2005).
_PADE = {dtypes.float32: (7, 3.9257), dtypes.float64: (13, 5.3719)}
_LEAST_BITS = 6  # that the squarings must leave, as each doubles the error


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


def _squared(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    """One squaring, where any are left, of x plus 1 on the diagonal in the columns `apart`.

    A diagonal element near 1 would round away the slow rates of a stiff matrix, so its 1 is kept
    apart until it has moved.
    """
    left, x, apart = state
    ones = ops.converted(apart, x.dtype)
    square = product(x, x) + x * (ones + swap_last(ones))
    stays = apart & (abs(jnp.diagonal(square, 0, -2, -1)[..., None, :]) < 0.5)
    square = square + where(apart & ~stays, identity(x.shape, x.dtype), 0)
    return left - 1, where(left > 0, square, x), where(left > 0, stays, apart)


def expm(A: Any, *, upper_triangular: bool = False, max_squarings: int | None = None) -> Array:
    """The matrix exponential, by scaling and squaring.

    It squares as often as `A` needs, or gives NaN if that exceeds a given `max_squarings`.
    `upper_triangular` promises that `A` is so, which saves work. Rounding a dense `A` can alone
    change the result by its norm times the type's precision, so the result is NaN where hardly a
    digit would be right: in float32, from a norm of 5e5.
    """
    a = as_matrices("expm", A, square=True)
    degree, reach = _PADE[dtypes.to_real(a.dtype)]
    shrunk = ops.stop_gradient(a) * 2.0**-16  # so that the norm is in range
    excess = log2(numpy_linalg.matrix_norm(shrunk, ord=1, keepdims=True) / reach) + 16
    possible = excess < (math.inf if max_squarings is None else max_squarings + 1)
    squarings = where(possible & (excess > 0), ops.ceil(excess), 0)
    a = a * exp2(-squarings)
    even, odd = _pade_halves(a, degree)
    apart = abs(jnp.diagonal(a, 0, -2, -1)[..., None, :]) < 0.5
    numerator = odd + where(apart, odd, even)
    if upper_triangular:
        x = linalg.divide_left(even - odd, numerator, lower=False)
    else:
        x = numpy_linalg.solve(even - odd, numerator)
    _, x, apart = while_loop(lambda state: (state[0] > 0).any(), _squared, (squarings, x, apart))
    x = x + where(apart, identity(x.shape, x.dtype), 0)
    holds_any = lambda y: (y != 0).any((-2, -1), keepdims=True)
    is_dense = holds_any(jnp.tril(a, -1)) & holds_any(jnp.triu(a, 1))
    is_noise = is_dense & (excess >= jnp.finfo(a.dtype).nmant - _LEAST_BITS) & holds_any(x)
    return where(possible & ~is_noise, x, math.nan)


def expm_frechet(A: Any, E: Any, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """expm(A), unless `compute_expm` is false, and its derivative in the direction E.

    Every `method` gives the same result.
    """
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


def solve_sylvester(
    A: Any, B: Any, C: Any, *, method: str = "schur", tol: float | None = None
) -> Array:
    """The X with A X + X B = C; NaN if an eigenvalue of A is within `tol` of one of -B.

    By default that means equal to within rounding, at any scale. A given `tol` is absolute.
    `method` is "schur" or "eigen", and both give the same result.
    """
    require_choice(method, "method", "schur", "eigen")
    a, b, c = strongly_inexact(A, B, C)
    a, b = (as_matrices("solve_sylvester", x, square=True) for x in (a, b))
    fits = c.shape[-2:] == (a.shape[-1], b.shape[-1])
    require_shapes(
        fits, f"The shapes {a.shape}, {b.shape} and {c.shape} do not suit A X + X B = C."
    )
    a, b, c = common_stack(a, b, c)
    first, second = (numpy_linalg.eigvals(ops.stop_gradient(x)) for x in (a, b))
    first, second = as_column(first), swap_last(as_column(second))
    gaps = abs(first + second)
    if tol is None:
        # The norms' share catches zeros that rounding moved, and is small enough for stiff systems.
        norm = lambda x: numpy_linalg.matrix_norm(2.0**-48 * x, ord=1, keepdims=True)
        rounding = 8 * float(jnp.finfo(a.dtype).eps)
        clashes = gaps <= rounding * abs(first) + rounding * abs(second) + norm(a) + norm(b)
    else:
        clashes = gaps < tol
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


def rsf2csf(T: Any, Z: Any, check_finite: bool = True) -> tuple[Array, Array]:
    """The complex Schur form and its vectors, from the real ones."""
    t, z = (as_matrices("rsf2csf", x, square=True) for x in strongly_inexact(T, Z))
    require_shapes(t.shape[-1] == z.shape[-1], f"`T` is {t.shape}, but `Z` is {z.shape}.")
    (t, z), size = common_stack(_as_complex(t), _as_complex(z)), t.shape[-1]
    rounding = float(jnp.finfo(t.dtype).eps)

    def triangular(step: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        """A rotation that clears one element below the diagonal, from the bottom up."""
        (t, z), m = pair, size - 1 - step
        both = jnp.stack([m - 1, m])
        block = t[..., both, :][..., both]
        below, corner = block[..., 1, 0], block[..., 1, 1]
        needed = abs(below) > rounding * (abs(block[..., 0, 0]) + abs(corner))
        shift = numpy_linalg.eigvals(block)[..., 0] - corner
        length = where(needed, jnp.hypot(abs(shift), abs(below)), 1).astype(t.dtype)
        c, s = where(needed, shift / length, 1), where(needed, below / length, 0)
        turn = jnp.stack([jnp.stack([c.conj(), s], -1), jnp.stack([-s, c], -1)], -2)
        row, column = grid(t.shape)  # what lies further below the diagonal is left alone
        t = where(column >= m - 1, t.at[..., both, :].set(product(turn, t[..., both, :])), t)
        turned, z = (x.at[..., both].set(product(x[..., both], adjoint(turn))) for x in (t, z))
        t = where(row <= m, turned, t)
        return t.at[..., m, m - 1].set(0), z

    return fori_loop(0, size - 1, triangular, (t, z)) if size > 1 else (t, z)


def funm(A: Any, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """A function of one matrix, given that function of numbers; without `disp`, an error bound too.

    Parlett's recurrence divides by the gaps between eigenvalues, so needs them well apart. The
    result is always of a complex type.
    """
    a = as_matrices("funm", A, square=True)
    require_shapes(a.ndim == 2, f"funm needs one matrix, not {a.type}.", "Map it with vmap.")
    t, z = spectral.schur(a)
    t, z = (t, z) if a.dtype in dtypes.COMPLEX else rsf2csf(t, z)
    (row, column), values = grid(t.shape), t.diagonal()
    gaps, upper = values[None] - values[:, None], masked(row < column, t)

    def next_diagonal(distance: Array, f: Array) -> Array:
        # As F T = T F, each diagonal of F follows from those below it.
        known = product(upper, f) - product(f, upper)
        return where(column - row == distance, known / where(gaps == 0, 1, gaps), f)

    f = fori_loop(1, len(t), next_diagonal, jnp.diag(jnp.asarray(func(values), t.dtype)))
    result = product(z, f, adjoint(z))
    if disp:
        return result
    rounding = float(jnp.finfo(t.dtype).eps)
    least = jnp.min(abs(gaps), where=row < column, initial=abs(values[0]))
    error = rounding / where(least == 0, rounding, least) * numpy_linalg.matrix_norm(upper, ord=1)
    return result, where(jnp.isfinite(result).any(), error.clip(rounding, 1), math.inf)

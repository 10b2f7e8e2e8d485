"""Solves and inverses, from the LU factorization."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import normalize_axes, static_int
from functrace.numpy._factorizations import as_matrices, strongly_inexact
from functrace.numpy._matmul import matmul
from functrace.primitives import linalg
from functrace.primitives import pointwise as ops
from functrace.primitives.exponents import magnitude
from functrace.primitives.matrices import (
    apart,
    as_column,
    as_vector,
    identity,
    product,
    side_by_side,
)
from functrace.primitives.movement import (
    broadcast_to,
    inverse_permutation,
    permuted,
    require_shapes,
    reshaped,
)
from functrace.primitives.operators import where
from functrace.primitives.pointwise import like
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.implicit import custom_linear_solve

__all__ = ["inv", "matrix_power", "solve", "tensorinv", "tensorsolve"]


class SlogdetResult(NamedTuple):  # pickles name this module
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


def _row_scales(a: Array) -> Array:
    """Powers of two that bring each row near 1, short of making its least element underflow."""
    info, sizes, axes = np.finfo(a.dtype), magnitude(ops.stop_gradient(a)), [a.ndim - 1]
    bias, exponents = info.maxexp - 1, ops.bitcast(sizes, dtype=dtypes.signed_like(sizes.dtype))
    exponents = exponents >> info.nmant
    least = reduced(where(sizes == 0, 2 * bias, exponents), "min", axes)
    most = ops.minimum(ops.maximum(least + bias // 2, like(least, bias)), like(least, 2 * bias - 1))
    exponent = 2 * bias - ops.minimum(reduced(exponents, "max", axes), most)
    return ops.converted(as_column(ops.bitcast(exponent << info.nmant, dtype=sizes.dtype)), a.dtype)


def solve_general(a: Array, b: Array) -> Array:
    """Every derivative reuses the one factorization.

    Rows are brought to one size first, or a large row would win the pivots and swamp the others.
    """
    scales = _row_scales(a)
    factors, _, permutation = linalg.lu(ops.stop_gradient(a) * scales)
    solver = functools.partial(linalg.lu_solve, factors, permutation)
    return custom_linear_solve(
        lambda x: product(a, x),
        b,
        lambda _, b: solver(b * scales),
        lambda _, b: solver(b, transposed=True) * scales,
    )


def solve(a: Any, b: Any) -> Array:
    """The x with a x = b, for a vector or for matrices `b`. Not finite if `a` is singular.

    `a` has shape (..., n, n), and `b` (n,) or (..., n, k); leading axes broadcast. For a batch of
    vectors pass `b[..., None]`. NumPy raises for a singular matrix, but this does not.

    >>> jnp.linalg.solve(jnp.array([[2.0, 1.0], [0.0, 4.0]]), jnp.array([4.0, 8.0]))
    Array([1., 2.], dtype=float32)
    """
    return solve_stacks("solve", solve_general, a, b, vectors=as_array(b, "`b`").ndim == 1)


def inv(a: Any) -> Array:
    """The inverse of a square matrix. Not finite if it is singular.

    Leading axes are a batch. NumPy raises for a singular matrix, but this does not. To apply the
    inverse, `solve` is faster and more accurate.

    >>> jnp.linalg.inv(jnp.array([[2.0, 1.0], [2.0, 2.0]])).tolist()
    [[1.0, -0.5], [-1.0, 1.0]]
    """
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

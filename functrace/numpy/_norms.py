"""Norms of vectors and matrices, and condition numbers."""

import math
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import located
from functrace.numpy._arguments import Axis, normalize_axes, require_choice
from functrace.numpy._factorizations import as_matrices, polar_isometry, strongly_inexact, svdvals
from functrace.numpy._linear_systems import inv
from functrace.numpy._reductions import sum as total
from functrace.primitives.elementary import widening_halves
from functrace.primitives.matrices import as_vector, real_part
from functrace.primitives.moments import binary_scale, euclidean_norm
from functrace.primitives.movement import permuted, require_shapes, slice_axis, with_unit_axes
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted, like, maximum, stop_gradient
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["cond", "matrix_norm", "norm", "vector_norm"]

Order = int | float | str | None


def _extreme(sizes: Array, largest: bool, axes: tuple[int, ...]) -> Array:
    if largest:
        return maximum(reduced(sizes, "max", axes), like(sizes, 0))  # zero for an empty axis
    empty = any(sizes.shape[axis] == 0 for axis in axes)
    require_shapes(not empty, f"A {sizes.type} array is empty, so it has no least element.")
    return reduced(sizes, "min", axes)


@widening_halves
def _of_vectors(x: Array, *, order: Order, axes: tuple[int, ...]) -> Array:
    if isinstance(order, str):
        problem = f"Invalid order {order!r} for a vector norm."
        raise ValueError(located(problem, "`ord` must be a number, such as 2 or inf."))
    if order is None or order == 2:
        return euclidean_norm([x], axes)
    sizes = abs(x)
    if abs(order) == math.inf:
        return _extreme(sizes, order > 0, axes)
    if order in (0, 1):
        return total(sizes if order else converted(x != 0, sizes.dtype), axes)
    if abs(order) < 1:  # such a power is nearer 1 than its base
        return total(sizes**order, axes) ** (1 / order)
    unit = stop_gradient(reduced(sizes, "max" if order > 0 else "min", axes))
    unit = where((unit > 0) & (unit < math.inf), unit, 1)
    return unit * total((sizes / with_unit_axes(unit, axes)) ** order, axes) ** (1 / order)


@custom_jvp
def _nuclear(x: Array) -> Array:
    return total(svdvals(x), -1)


# Through the polar factor, which unlike the singular vectors is smooth where their values tie.
_nuclear.defjvps(lambda t, _, x: total(real_part(conj(polar_isometry(x)) * t), (-2, -1)))


def _of_matrices(x: Array, order: Any, axes: tuple[int, ...]) -> Array:
    require_choice(order, "ord", None, "fro", "f", "nuc", 1, -1, 2, -2, math.inf, -math.inf)
    if order in (None, "fro", "f"):
        return _of_vectors(x, order=2, axes=axes)
    x = permuted(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    if order == "nuc":
        return _nuclear(x)
    sizes = svdvals(x) if order in (2, -2) else total(abs(x), -2 if order in (1, -1) else -1)
    return _extreme(sizes, order > 0, (sizes.ndim - 1,))


def norm(x: Any, ord: Order = None, axis: Axis = None, keepdims: bool = False) -> Array:
    """A vector norm over one axis, or a matrix norm over two; by default the 2-norm of all of x.

    For vectors, `ord=p` gives `sum(abs(x)**p)**(1/p)`, inf and -inf give the greatest and least
    magnitude, and 0 counts the nonzero elements. For matrices, "fro" (the default) is the 2-norm of
    the elements, "nuc" the sum of the singular values, 2 the greatest of them, 1 the greatest sum
    of magnitudes in a column, and inf that in a row; -2, -1 and -inf take the least instead.
    `keepdims` leaves the axes with length 1. Unlike in JAX, a norm that is in range is right even
    if the squares are not.

    >>> x = jnp.array([3.0, -4.0])
    >>> print(f"{jnp.linalg.norm(x):.1f} {jnp.linalg.norm(x, ord=1):.1f}")
    5.0 7.0
    """
    (x,) = strongly_inexact(x)
    axes = normalize_axes(axis, x.ndim)
    if len(axes) == 1 or axis is None and ord is None:
        result = _of_vectors(x, order=ord, axes=axes)
    else:
        require_shapes(
            len(axes) == 2, f"norm needs one axis or two, not {axes} of a {x.type} array."
        )
        result = _of_matrices(x, ord, axes)
    return with_unit_axes(result, axes) if keepdims else result


def vector_norm(x: Any, /, *, axis: Axis = None, keepdims: bool = False, ord: Order = 2) -> Array:
    """The norm of the elements along any axes, taken as one vector.

    It is sum(|x| ** ord) ** (1 / ord). An `ord` of infinity gives the greatest |x|, minus infinity
    the least, and 0 the number of nonzero elements.
    """
    (x,) = strongly_inexact(x)
    axes = normalize_axes(axis, x.ndim)
    result = _of_vectors(x, order=ord, axes=axes)
    return with_unit_axes(result, axes) if keepdims else result


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    """The norm of each matrix in a stack.

    `ord` is "fro", "nuc", or plus or minus 1, 2 or infinity, as in `norm`.
    """
    return norm(x, ord, (-2, -1), keepdims)


def cond(x: Any, p: Order = None) -> Array:
    """The condition number in the norm `p`, by default the 2-norm; infinite if x is singular."""
    by_singular_values = p in (None, 2, -2)
    x = as_matrices("cond", x, square=not by_singular_values)
    require_shapes(0 not in x.shape[-2:], f"An empty {x.type} matrix has no condition number.")
    x = x / converted(binary_scale(x, [x.ndim - 2, x.ndim - 1]), x.dtype)
    if by_singular_values:
        values, last = svdvals(x), min(x.shape[-2:]) - 1
        most, least = (as_vector(slice_axis(values, x.ndim - 2, i, i + 1)) for i in (0, last))
        ratio = least / most if p == -2 else most / least
    else:
        ratio = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    had_nan = reduced(x != x, "or", [x.ndim - 2, x.ndim - 1])
    return where((ratio != ratio) & ~had_nan, math.inf, ratio)

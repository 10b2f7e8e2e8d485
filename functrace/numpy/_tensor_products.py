"""Products of vectors and tensors, other than `matmul`, `dot` and `einsum`."""

import functools
from typing import Any

from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import normalize_axes, normalize_axis, refuse_out
from functrace.numpy._matmul import in_preferred_type
from functrace.primitives.matmul import contract
from functrace.primitives.movement import (
    broadcast_to,
    move_axis,
    require_shapes,
    reshaped,
    slice_axis,
    stacked,
)
from functrace.primitives.operators import multiply, promote
from functrace.primitives.pointwise import conj, like

__all__ = ["cross", "inner", "kron", "matvec", "outer", "tensordot", "vdot", "vecdot", "vecmat"]


def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: Any = 2,
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """Sum products over `axes`: a pair of axis lists, or a count of a's last and b's first.

    The result has the other axes of `a`, then those of `b`. So `axes=1` is the matrix product, and
    `axes=0` the outer product. The keywords are as in `matmul`.

    >>> jnp.tensordot(jnp.ones((2, 3, 4)), jnp.ones((3, 5)), axes=([1], [0])).shape
    (2, 4, 5)
    """
    a, b = promote(a, b)
    if not isinstance(axes, (tuple, list)):
        problem = f"tensordot cannot sum over {axes} axes of shapes {a.shape} and {b.shape}."
        require_shapes(0 <= axes <= min(a.ndim, b.ndim), problem)
        axes = (range(a.ndim - axes, a.ndim), range(axes))
    if len(axes) != 2:
        raise TypeError(located(f"tensordot's `axes` must be a count or a pair, not {axes}."))
    a_axes, b_axes = (normalize_axes(own, x.ndim, "axes") for own, x in zip(axes, (a, b)))
    product = functools.partial(contract, summed=(a_axes, b_axes), precision=precision)
    return in_preferred_type(product, a, b, preferred_element_type)


def inner(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """Sum products over the last axis of each. A scalar just multiplies."""
    a, b = promote(a, b)
    axes = (-1, -1) if a.ndim and b.ndim else 0
    return tensordot(a, b, axes, precision=precision, preferred_element_type=preferred_element_type)


def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """The matrix of the products of every element of `a` with every element of `b`.

    Both are flattened first.

    >>> jnp.outer(jnp.array([1, 2]), jnp.array([1, 10])).tolist()
    [[1, 10], [2, 20]]
    """
    refuse_out(out, "outer")
    a, b = promote(a, b)
    return multiply(reshaped(a, (a.size, 1)), reshaped(b, (1, b.size)))


def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: Any = None
) -> Array:
    """The sum of `conj(a) * b` over the flattened arrays."""
    a, b = (reshaped(x, (x.size,)) for x in promote(a, b))
    return inner(conj(a), b, precision=precision, preferred_element_type=preferred_element_type)


def _over_batches(name: str, a: Array, b: Array, ranks: tuple[int, int], precision: Any) -> Array:
    """Sum over the last axis of items of these `ranks`. The axes before the items broadcast."""
    problem = f"{name} needs at least {ranks} axes, but got shapes {a.shape} and {b.shape}."
    require_shapes(a.ndim >= ranks[0] and b.ndim >= ranks[1], problem)
    batch = broadcast_shapes(a.shape[: -ranks[0]], b.shape[: -ranks[1]], name=name)
    if b.ndim == 1:
        return contract(a, b, ([a.ndim - 1], [0]), precision=precision)
    if a.ndim == ranks[0]:
        return contract(b, a, ([b.ndim - 1], [a.ndim - 1]), precision=precision)
    a, b = (broadcast_to(x, batch + x.shape[-rank:]) for x, rank in zip((a, b), ranks))
    leading = range(len(batch))
    return contract(a, b, ([a.ndim - 1], [b.ndim - 1]), (leading, leading), precision)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """The sum of `conj(x1) * x2` along `axis`. The other axes broadcast."""
    a, b = (move_axis(x, normalize_axis(axis, x.ndim), -1) for x in promote(x1, x2))
    product = functools.partial(_over_batches, "vecdot", ranks=(1, 1), precision=precision)
    return in_preferred_type(product, conj(a), b, preferred_element_type)


def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Matrices (..., m, n) times vectors (..., n)."""
    matrix, vector = promote(x1, x2)
    return _over_batches("matvec", matrix, vector, (2, 1), None)


def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Conjugated vectors (..., n) times matrices (..., n, m)."""
    vector, matrix = promote(x1, x2)
    transposed = move_axis(matrix, -1, -2) if matrix.ndim > 1 else matrix
    return _over_batches("vecmat", transposed, conj(vector), (2, 1), None)


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block `a[i, j, ...] * b` for each element of `a`."""
    a, b = promote(a, b)
    rank = max(a.ndim, b.ndim)
    a_shape, b_shape = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = multiply(
        reshaped(a, [n for length in a_shape for n in (length, 1)]),
        reshaped(b, [n for length in b_shape for n in (1, length)]),
    )
    return reshaped(blocks, [m * n for m, n in zip(a_shape, b_shape)])


def _components(x: Array, axis: int) -> list[Array]:
    x = move_axis(x, normalize_axis(axis, x.ndim), 0)
    problem = f"cross needs vectors of 2 or 3 components, not {len(x)}."
    require_shapes(len(x) in (2, 3), problem)
    return [reshaped(slice_axis(x, 0, i, i + 1), x.shape[1:]) for i in range(len(x))]


def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross product of vectors. Of two plane vectors, just its third component.

    The components, 2 or 3 of them, lie along `axisa` of `a`, `axisb` of `b` and `axisc` of the
    result; `axis` sets all three. The other axes broadcast.

    >>> jnp.cross(jnp.array([1, 0, 0]), jnp.array([0, 1, 0]))
    Array([0, 0, 1], dtype=int32)
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = map(_components, promote(as_array(a, "`a`"), as_array(b, "`b`")), (axisa, axisb))
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = ([*w, like(w[0], 0)][:3] for w in (u, v))
    parts = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stacked(parts, normalize_axis(axisc, parts[0].ndim + 1))

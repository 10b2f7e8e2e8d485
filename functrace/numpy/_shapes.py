"""Rearranging the elements of one array."""

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from functrace.core import types
from functrace.core.array import Array
from functrace.core.conversion import as_array, is_python_scalar
from functrace.core.errors import ShapeError, located
from functrace.core.types import Shape
from functrace.numpy._arguments import (
    Axis,
    normalize_axes,
    normalize_axis,
    require_choice,
    static_int,
    static_ints,
    static_shape,
)
from functrace.primitives import movement
from functrace.primitives.movement import permuted, require_shapes, reshaped

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes",
    "broadcast_to", "expand_dims", "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis",
    "ndim", "permute_dims", "ravel", "reshape", "rollaxis", "rot90", "shape", "size", "squeeze",
    "swapaxes", "transpose",
]  # fmt: skip


def shape(a: Any) -> Shape:
    """The lengths of the axes of an array, a scalar or nested sequences.

    >>> jnp.shape([[1, 2, 3], [4, 5, 6]])
    (2, 3)
    """
    if isinstance(a, (list, tuple)):
        if len(inner := set(map(shape, a))) > 1:
            raise ValueError(located(f"The nested sequences differ in shape: {sorted(inner)}."))
        return (len(a), *next(iter(inner), ()))
    if is_python_scalar(a) or a is None:
        return ()
    if hasattr(a, "shape"):
        return tuple(a.shape)
    return as_array(a).shape if hasattr(a, "__jax_array__") else np.shape(a)


def ndim(a: Any) -> int:
    """The number of axes of an array, a scalar or nested sequences.

    >>> jnp.ndim(3.0), jnp.ndim([[1, 2]])
    (0, 2)
    """
    return len(shape(a))


def size(a: Any, axis: Axis = None) -> int:
    """The number of elements, in all or along `axis`.

    >>> jnp.size(jnp.ones((2, 3))), jnp.size(jnp.ones((2, 3)), axis=1)
    (6, 3)
    """
    lengths = shape(a)
    return math.prod(lengths[i] for i in normalize_axes(axis, len(lengths)))


def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in a new shape, one of whose lengths may be -1 to be inferred.

    Elements are read and placed with the last index changing fastest, or the first with
    `order="F"`. NumPy's order "A" is refused. `copy` has no effect, as arrays are immutable.

    >>> jnp.reshape(jnp.arange(6), (2, -1)).tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    a, lengths = as_array(a, "`a`"), static_shape(shape)
    if -1 in lengths:
        known = -math.prod(lengths)
        if lengths.count(-1) > 1 or known <= 0 or a.size % known:
            problem = f"An array of shape {a.shape} cannot be reshaped to {lengths}."
            advice = f"One length may be -1, and the others must divide {a.size}."
            raise ShapeError(located(problem, advice))
        lengths = movement.replaced(lengths, lengths.index(-1), a.size // known)
    if order == "C":
        return reshaped(a, lengths)
    require_choice(order, "order", "C", "F")
    return transpose(reshaped(transpose(a), lengths[::-1]))


def ravel(a: Any, order: str = "C") -> Array:
    """The elements along one axis. The last index varies fastest, or the first with `order="F"`."""
    return reshape(a, (size(a),), order)


def transpose(a: Any, axes: Sequence[int] | None = None) -> Array:
    """`a` with its axes in the order `axes`, or reversed.

    Axis i of the result is axis `axes[i]` of `a`. To transpose each matrix of a stack, use `a.mT`.

    >>> jnp.transpose(jnp.zeros((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    a = as_array(a, "`a`")
    order = range(a.ndim)[::-1] if axes is None else normalize_axes(axes, a.ndim, "axes")
    return permuted(a, order)


def permute_dims(a: Any, /, axes: Sequence[int]) -> Array:
    """`a` with its axes in the order `axes`."""
    return transpose(a, axes)


def matrix_transpose(x: Any, /) -> Array:
    """`x` with its last two axes exchanged."""
    x = as_array(x, "`x`")
    require_shapes(x.ndim >= 2, f"A matrix transpose needs two axes, but got a {x.type} array.")
    return movement.swap_last(x)


def swapaxes(a: Any, axis1: int, axis2: int) -> Array:
    """`a` with two axes exchanged.

    >>> jnp.swapaxes(jnp.zeros((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    a = as_array(a, "`a`")
    i, j = normalize_axis(axis1, a.ndim, "axis1"), normalize_axis(axis2, a.ndim, "axis2")
    return permuted(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


def moveaxis(a: Any, source: Axis, destination: Axis) -> Array:
    """`a` with the axes `source` moved to `destination`. The others keep their order.

    Each is one axis or a sequence of them, and `destination` counts in the result.

    >>> jnp.moveaxis(jnp.zeros((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    a = as_array(a, "`a`")
    moved = normalize_axes(source, a.ndim, "source")
    places = normalize_axes(destination, a.ndim, "destination")
    if len(moved) != len(places):
        raise ValueError(
            located(f"`source` {source} and `destination` {destination} differ in length.")
        )
    origins, others = dict(zip(places, moved)), (i for i in range(a.ndim) if i not in moved)
    return permuted(a, [origins[i] if i in origins else next(others) for i in range(a.ndim)])


def rollaxis(a: Any, axis: int, start: int = 0) -> Array:
    """`a` with `axis` moved to stand before the axis `start`."""
    a = as_array(a, "`a`")
    axis = normalize_axis(axis, a.ndim)
    start = start if start == a.ndim else normalize_axis(start, a.ndim, "start")
    return movement.move_axis(a, axis, start - (start > axis))


def squeeze(a: Any, axis: Axis = None) -> Array:
    """`a` without these axes of length 1, or without all such axes.

    Naming an axis of another length is an error.

    >>> x = jnp.zeros((1, 3, 1))
    >>> jnp.squeeze(x).shape, x.squeeze(0).shape
    ((3,), (3, 1))
    """
    a = as_array(a, "`a`")
    units = [i for i, length in enumerate(a.shape) if length == 1]
    dropped = units if axis is None else normalize_axes(axis, a.ndim)
    if not set(dropped) <= set(units):
        raise ShapeError(
            located(f"Cannot squeeze axis {axis} of shape {a.shape}: its length is not 1.")
        )
    return reshaped(a, [length for i, length in enumerate(a.shape) if i not in dropped])


def expand_dims(a: Any, axis: int | Sequence[int]) -> Array:
    """`a` with new axes of length 1 at these positions of the result.

    >>> jnp.expand_dims(jnp.zeros(3), (0, -1)).shape
    (1, 3, 1)
    """
    a, axes = as_array(a, "`a`"), static_ints(axis, "axis")
    return movement.with_unit_axes(a, normalize_axes(axes, a.ndim + len(axes)))


def with_rank(x: Any, rank: int) -> Array:
    """`x` with leading axes of length 1 added, until it has at least `rank` axes."""
    x = as_array(x)
    return reshaped(x, (1,) * (rank - x.ndim) + x.shape)


def _one_or_list(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else arrays


@overload
def atleast_1d(x: Any, /) -> Array: ...
@overload
def atleast_1d(*arys: Any) -> Any: ...
def atleast_1d(*arys: Any) -> Any:
    """Each argument with at least one axis."""
    return _one_or_list([with_rank(x, 1) for x in arys])


@overload
def atleast_2d(x: Any, /) -> Array: ...
@overload
def atleast_2d(*arys: Any) -> Any: ...
def atleast_2d(*arys: Any) -> Any:
    """Each argument with at least two axes. A vector becomes a row.

    One argument gives an array, and several give a list.

    >>> jnp.atleast_2d(jnp.zeros(3)).shape
    (1, 3)
    """
    return _one_or_list([with_rank(x, 2) for x in arys])


@overload
def atleast_3d(x: Any, /) -> Array: ...
@overload
def atleast_3d(*arys: Any) -> Any: ...
def atleast_3d(*arys: Any) -> Any:
    """Each argument with at least three axes: (n,) becomes (1, n, 1), and (m, n) (m, n, 1)."""
    matrices = [with_rank(x, 2) for x in arys]
    return _one_or_list([expand_dims(x, 2) if x.ndim == 2 else x for x in matrices])


def broadcast_shapes(*shapes: Any) -> Shape:
    """The shape to which these shapes broadcast."""
    return types.broadcast_shapes(*map(static_shape, shapes))


def broadcast_to(array: Any, shape: Any) -> Array:
    """`array` repeated along new axes, and along its axes of length 1, to fill `shape`.

    The axes of `array` line up with the last axes of `shape`.

    >>> jnp.broadcast_to(jnp.array([1, 2]), (2, 2)).tolist()
    [[1, 2], [1, 2]]
    """
    return movement.broadcast_to(as_array(array, "`array`"), static_shape(shape))


def broadcast_arrays(*args: Any) -> list[Array]:
    """The arguments, broadcast to their common shape."""
    arrays = [as_array(x) for x in args]
    common = types.broadcast_shapes(*(x.shape for x in arrays))
    return [movement.broadcast_to(x, common) for x in arrays]


def flip(m: Any, axis: Axis = None) -> Array:
    """`m` in reverse order along these axes, or along all."""
    m = as_array(m, "`m`")
    axes = tuple(sorted(i for i in normalize_axes(axis, m.ndim) if m.shape[i] > 1))
    return movement.flip(m, axes=axes) if axes else m


def fliplr(m: Any) -> Array:
    """`m` reversed along its second axis."""
    return flip(m, 1)


def flipud(m: Any) -> Array:
    """`m` reversed along its first axis."""
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """`m` after `k` quarter turns, from the first of `axes` towards the second."""
    m, turns = as_array(m, "`m`"), static_int(k, "k") % 4
    first, second = normalize_axes(axes, m.ndim, "axes")
    flipped = flip(m, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped

"""Sorting. Values are gathered by their sorted indices, which supplies the derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, is_array_like
from functrace.core.errors import located
from functrace.numpy._arguments import normalize_axis
from functrace.numpy._folds import fold
from functrace.primitives import reductions
from functrace.primitives.indexed import take_along
from functrace.primitives.movement import (
    concatenated,
    flip,
    full,
    require_shapes,
    reshaped,
    slice_axis,
)
from functrace.primitives.pointwise import converted, imag, real

__all__ = ["argpartition", "argsort", "lexsort", "partition", "sort", "sort_complex"]


def sorting_order(keys: Sequence[Array] | Array, axis: int) -> Array:
    """The indices that sort stably by keys, listed or stacked. The last key matters most."""

    def refined(order: Array | None, key: Array) -> Array:
        for part in (imag(key), real(key)) if key.dtype in dtypes.COMPLEX else (key,):
            part = part if order is None else take_along(part, order, axis)
            step = reductions.argsort(part, axis=axis, dtype=dtypes.default_int())
            order = step if order is None else take_along(order, step, axis)
        assert order is not None
        return order

    order = refined(None, keys[0])
    if isinstance(keys, Array):
        return fold(refined, order, keys[1:])
    return functools.reduce(refined, keys[1:], order)


def along_axis(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    """An array and a valid axis of it. With no axis, that is the one axis of its flat form."""
    x = as_array(a)
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


def _refuse_numpy_options(kind: Any, order: Any) -> None:
    if kind is not None or order is not None:
        problem = "The `kind` and `order` of a sort are not supported."
        raise TypeError(located(problem, "Leave them out: every sort is stable."))


def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """The elements in order along `axis`. NaN counts as the greatest value.

    `axis=None` sorts the flattened array. The sort is always stable, and NumPy's `kind` and `order`
    are refused. `x.sort()` also returns a new array, where NumPy's works in place.

    >>> jnp.sort(jnp.array([2, 3, 1]), descending=True)
    Array([3, 2, 1], dtype=int32)
    """
    _refuse_numpy_options(kind, order)
    x, axis = along_axis(a, axis)
    ascending = take_along(x, sorting_order([x], axis), axis)
    return flip(ascending, axes=(axis,)) if descending else ascending


def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: Any = None,
) -> Array:
    """The indices that sort along `axis`. Equal elements keep their order, in either direction.

    `axis=None` sorts the flattened array, and `dtype` is the type of the indices. NaN counts as the
    greatest value. NumPy's `kind` and `order` are refused, and `stable` has no effect.

    >>> jnp.argsort(jnp.array([30, 10, 20]))
    Array([1, 2, 0], dtype=int32)
    """
    _refuse_numpy_options(kind, order)
    x, axis = along_axis(a, axis)
    dtype = dtypes.resolve(int if dtype is None else dtype)
    if dtype not in dtypes.INTEGER or x.shape[axis] - 1 > dtypes.limits(dtype)[1]:
        raise ValueError(located(f"argsort's dtype {dtype} cannot index {x.shape[axis]} elements."))
    if not descending:
        return converted(sorting_order([x], axis), dtype)
    backwards = sorting_order([flip(x, axes=(axis,))], axis)
    return converted(x.shape[axis] - 1 - flip(backwards, axes=(axis,)), dtype)


def lexsort(keys: Any, axis: int = -1) -> Array:
    """The indices that sort by the last key, with ties broken by the key before it, and so on."""
    arrays = as_array(keys) if is_array_like(keys) else [as_array(key, "A key") for key in keys]
    shapes = [key.shape for key in (arrays[:1] if isinstance(arrays, Array) else arrays)]
    require_shapes(len(set(shapes)) == 1, f"lexsort needs keys of one shape, but got {shapes}.")
    if not arrays[0].ndim:
        return full((), 0, dtypes.default_int())
    return sorting_order(arrays, normalize_axis(axis, arrays[0].ndim))


def sort_complex(a: ArrayLike) -> Array:
    """Complex numbers, sorted by real and then imaginary part along the last axis."""
    x = sort(a)
    return converted(x, dtypes.to_complex(x.dtype))


def _pivot(kth: int, length: int) -> int:
    if not -length <= kth < length:
        raise ValueError(located(f"kth={kth} is outside an axis of length {length}."))
    return int(kth) % length


def partition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """The `kth + 1` least elements in ascending order, then the others in descending order."""
    x, axis = along_axis(a, axis)
    x, cut = sort(x, axis), _pivot(kth, x.shape[axis]) + 1
    rest = flip(slice_axis(x, axis, cut, x.shape[axis]), axes=(axis,))
    return concatenated([slice_axis(x, axis, 0, cut), rest], axis)


def argpartition(a: ArrayLike, kth: int, axis: int = -1) -> Array:
    """Indices that put element `kth` in its sorted place, with no greater one before it."""
    x, axis = along_axis(a, axis)
    _pivot(kth, x.shape[axis])
    return sorting_order([x], axis)

"""Making arrays, and rearranging their elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes, types
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import is_surely_below, max_dim, min_dim
from functrace.core.errors import located
from functrace.lax._arguments import (
    distinct_axes,
    integers,
    one_axis,
    other_axes,
    per_axis,
    same_type,
    static_scalar,
)
from functrace.numpy import _joining, array, result_type
from functrace.numpy._arguments import is_plain_zero
from functrace.primitives import movement
from functrace.primitives.indexed import gather
from functrace.primitives.movement import (
    broadcast_to,
    padded,
    permuted,
    positions,
    replaced,
    require_shapes,
    reshaped,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, select
from functrace.primitives.replicas import varying_like

__all__ = [
    "as_strided",
    "broadcast",
    "broadcast_in_dim",
    "broadcast_like",
    "broadcast_shapes",
    "broadcast_to_rank",
    "broadcasted_iota",
    "collapse",
    "concatenate",
    "empty",
    "expand_dims",
    "full",
    "full_like",
    "iota",
    "number_of_elements",
    "pad",
    "reshape",
    "rev",
    "shape_as_value",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unstack",
]


def full(shape: Sequence[int], fill_value: ArrayLike, dtype: Any = None) -> Array:
    """An array whose every element is the scalar `fill_value`."""
    value = as_array(fill_value) if dtype is None else cast(fill_value, dtypes.resolve(dtype))
    require_shapes(not value.ndim, f"fill_value must be a scalar, not a {value.type} array.")
    return broadcast_to(value, integers(shape))


def full_like(
    x: ArrayLike, fill_value: ArrayLike, dtype: Any = None, shape: Sequence[int] | None = None
) -> Array:
    """`full` with the shape and type of `x`, unless they are given."""
    element = (
        result_type(x, return_weak_type_flag=True)
        if dtype is None
        else (dtypes.resolve(dtype), False)
    )
    filled = full(getattr(x, "shape", ()) if shape is None else shape, cast(fill_value, *element))
    return varying_like(filled, x)


def empty(shape: Sequence[int], dtype: Any) -> Array:
    """An array whose values are not promised."""
    return full(shape, 0, dtype)


def iota(dtype: Any, size: int) -> Array:
    """The vector 0, 1, ..., size - 1."""
    return broadcasted_iota(dtype, (size,), 0)


def broadcasted_iota(dtype: Any, shape: Sequence[int], dimension: int) -> Array:
    """An array of this `shape` whose elements are their own indices along `dimension`."""
    shape = integers(shape)
    return positions(shape, one_axis(dimension, len(shape)), dtypes.resolve(dtype))


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape that NumPy's broadcasting gives.

    The shapes line up at their last axes, and a length of 1, or a missing axis, takes the others'
    length. Any other mismatch is an error.

    >>> ft.lax.broadcast_shapes((4, 1), (3,))
    (4, 3)
    """
    return types.broadcast_shapes(*map(integers, shapes))


def broadcast(operand: ArrayLike, sizes: Sequence[int]) -> Array:
    """`operand`, repeated along new leading axes whose lengths are `sizes`."""
    x = as_array(operand)
    return broadcast_to(x, (*integers(sizes), *x.shape))


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """`arr` repeated to the shape of `like_arr`."""
    return broadcast_to(as_array(arr), as_array(like_arr).shape)


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """`x` with leading axes of length 1, up to this rank."""
    x = as_array(x)
    return broadcast(x, (1,) * (rank - x.ndim))


def broadcast_in_dim(
    operand: ArrayLike, shape: Sequence[int], broadcast_dimensions: Sequence[int]
) -> Array:
    """Broadcast to `shape`, with axis i of `operand` as axis `broadcast_dimensions[i]`.

    Each of those axes has length 1 or the length that `shape` gives it. The array is repeated along
    the other axes.

    >>> ft.lax.broadcast_in_dim(jnp.array([1, 2]), (2, 3), (0,)).tolist()
    [[1, 1, 1], [2, 2, 2]]
    """
    x, shape = as_array(operand), integers(shape)
    axes = distinct_axes(broadcast_dimensions, len(shape))
    require_shapes(
        len(axes) == x.ndim, f"broadcast_dimensions {axes} do not suit a {x.type} array."
    )
    x = permuted(x, movement.inverse_permutation(axes))
    return broadcast_to(with_unit_axes(x, other_axes(len(shape), axes)), shape)


def reshape(
    operand: ArrayLike, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None
) -> Array:
    """The elements in the shape `new_sizes`, after any transpose by `dimensions`."""
    x = as_array(operand) if dimensions is None else transpose(operand, dimensions)
    return reshaped(x, integers(new_sizes))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """Axis i of the result is axis `permutation[i]` of `operand`."""
    return permuted(as_array(operand), integers(permutation))


def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """`operand`, reversed along each axis in `dimensions`."""
    x = as_array(operand)
    axes = tuple(sorted(distinct_axes(dimensions, x.ndim)))
    return movement.flip(x, axes=axes) if axes else x


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Remove these axes, which must have length 1."""
    x = as_array(array)
    axes = distinct_axes(dimensions, x.ndim)
    problem = f"Cannot squeeze the axes {axes} of a {x.type} array: their lengths must be 1."
    require_shapes(all(x.shape[axis] == 1 for axis in axes), problem)
    return reshaped(x, [x.shape[axis] for axis in other_axes(x.ndim, axes)])


def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Insert axes of length 1, at these positions of the result."""
    x, axes = as_array(array), integers(dimensions)
    return with_unit_axes(x, distinct_axes(axes, x.ndim + len(axes)))


def collapse(operand: ArrayLike, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """Merge the axes from `start_dimension` up to `stop_dimension` into one."""
    x = as_array(operand)
    start, stop, _ = slice(start_dimension, stop_dimension).indices(x.ndim)
    require_shapes(
        not is_surely_below(stop, start), f"Cannot collapse the axes from {start} back to {stop}."
    )
    return reshaped(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Join arrays of one element type along their axis `dimension`."""
    if not len(operands):
        raise ValueError(located("lax.concatenate needs at least one array."))
    parts = same_type("concatenate", *operands)
    return movement.concatenated(parts, one_axis(dimension, parts[0].ndim))


def stack(operands: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Join arrays along a new axis."""
    return concatenate([expand_dims(x, [axis]) for x in operands], axis)


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    """Cut `operand` along `axis` into consecutive pieces, whose lengths are `sizes`."""
    x = as_array(operand)
    return movement.split(x, axis=one_axis(axis, x.ndim), sizes=integers(sizes))


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along an axis, each without that axis."""
    x = as_array(x)
    return _joining.unstack(x, axis=one_axis(axis, x.ndim))


def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """`operand` repeated whole, `reps[i]` times along axis i."""
    x = as_array(operand)
    return _joining.tile(x, per_axis(reps, x.ndim, "reps"))


def pad(
    operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[Sequence[int]]
) -> Array:
    """Pad each axis by (before, after, between). A negative width at an edge removes elements.

    `padding_config` has that triple for each axis: `between` counts the copies of the scalar
    `padding_value` that go between neighbours.

    >>> ft.lax.pad(jnp.array([1, 2, 3]), 0, [(2, -1, 1)])
    Array([0, 0, 1, 0, 2, 0], dtype=int32)
    """
    x, fill = same_type("pad", operand, padding_value)
    config = [integers(widths) for widths in padding_config]
    require_shapes(not fill.ndim, f"padding_value must be a scalar, not a {fill.type} array.")
    require_shapes(
        len(config) == x.ndim and all(len(widths) == 3 and widths[2] >= 0 for widths in config),
        f"padding_config {config} does not suit a {x.type} array.",
        "Give (before, after, between) for each axis; only the first two may be negative.",
    )
    growth = [(max_dim(before, 0), max_dim(after, 0), between) for before, after, between in config]
    result = padded(x, growth)
    if result is not x and not is_plain_zero(static_scalar(padding_value)):
        result = select(padded(movement.full(x.shape, True, dtypes.bool_), growth), result, fill)
    for axis, (before, after, _) in enumerate(config):
        start, stop = max_dim(-before, 0), result.shape[axis] + min_dim(after, 0)
        require_shapes(start <= stop, f"padding_config {config} removes more than {x.type} holds.")
        result = slice_axis(result, axis, start, stop)
    return result


def as_strided(
    x: ArrayLike,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    offset: int = 0,
) -> Array:
    """out[i] = ravel(x)[offset + sum(i * strides)], counted in elements.

    Strides may be zero or negative, and default to row-major ones. Reading outside `x` raises.
    """
    x, offset = as_array(x), operator.index(offset)
    shape = x.shape if shape is None else integers(shape)
    strides = integers(types.row_major_strides(shape) if strides is None else strides)
    require_shapes(len(strides) == len(shape), f"strides {strides} do not suit the shape {shape}.")
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    first, last = (offset + sum(pick(reach, 0) for reach in reaches) for pick in (min, max))
    if 0 not in shape and not 0 <= first <= last < x.size:
        problem = f"as_strided would read elements {first} to {last} of a {x.type} array."
        raise IndexError(located(problem, "Check shape, strides and offset."))
    dtype = dtypes.int32 if x.size < 2**31 else dtypes.int64
    places = movement.full(shape, offset, dtype)
    for axis, stride in enumerate(strides):
        line = replaced([1] * len(shape), axis, shape[axis])
        places = places + positions(line, axis, dtype) * (stride if shape[axis] > 1 else 0)
    return gather(reshaped(x, (x.size,)), places)


def number_of_elements(
    x: ArrayLike, axes: Sequence[int] | None = None, inverted: bool = False, dtype: Any = "int32"
) -> Array:
    """The product of the lengths of `axes` (by default all), or if `inverted` its reciprocal."""
    x, dtype = as_array(x), dtypes.resolve(dtype)
    chosen = range(x.ndim) if axes is None else distinct_axes(axes, x.ndim)
    count = math.prod(x.shape[axis] for axis in chosen)
    if not inverted:
        return converted(cast(count, dtypes.int64), dtype)
    if dtype not in dtypes.INEXACT:
        raise TypeError(located(f"inverted=True needs a floating dtype, not {dtype}."))
    return converted(1 / cast(count, dtypes.float64), dtype)


def shape_as_value(shape: Sequence[int]) -> Array:
    """The lengths in `shape`, as a vector of integers."""
    return array(list(shape), int)

"""Reading and replacing rectangular blocks, at static or computed positions."""

import builtins
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import as_dimension, max_dim, min_dim, range_length
from functrace.core.errors import located
from functrace.lax._arguments import (
    integer_array,
    one_axis,
    other_axes,
    per_axis,
    same_type,
)
from functrace.lax._shapes import expand_dims, squeeze, unstack
from functrace.numpy._indexing import signed_index
from functrace.primitives.index_checks import check_index
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import (
    broadcast_to,
    inverse_permutation,
    permuted,
    positions,
    replaced,
    require_shapes,
    slice_,
    slice_axis,
)
from functrace.primitives.pointwise import like, maximum, minimum, select

__all__ = [
    "dynamic_index_in_dim",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_update_index_in_dim",
    "dynamic_update_slice",
    "dynamic_update_slice_in_dim",
    "index_in_dim",
    "slice",
    "slice_in_dim",
]

Starts = ArrayLike | Sequence[ArrayLike]


def slice(
    operand: ArrayLike,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> Array:
    """`operand[start:limit:stride, ...]`, for static bounds that lie inside it.

    `start_indices`, `limit_indices` and `strides` have an entry for each axis. Bounds cannot be
    negative, and strides are positive. For a traced position, use `dynamic_slice`.
    """
    x = as_array(operand)
    starts = per_axis(start_indices, x.ndim, "start_indices")
    limits = per_axis(limit_indices, x.ndim, "limit_indices")
    steps = per_axis(strides, x.ndim, "strides", least=1)
    inside = all(start <= limit <= length for start, limit, length in zip(starts, limits, x.shape))
    require_shapes(inside, f"A slice from {starts} to {limits} does not fit a {x.type} array.")
    shape = tuple(range_length(*bounds) for bounds in zip(starts, limits, steps))
    return x if shape == x.shape else slice_(x, starts=starts, steps=steps, shape=shape)


def slice_in_dim(
    operand: ArrayLike,
    start_index: int | None,
    limit_index: int | None,
    stride: int = 1,
    axis: int = 0,
) -> Array:
    """Every `stride`-th element along `axis`, from `start_index` up to but without `limit_index`.

    The bounds are static. A negative one counts from the end, and None is the end of the axis.
    """
    x = as_array(operand)
    axis = one_axis(axis, x.ndim)

    def bound(index: int | None, default: int) -> int:
        index = default if index is None else as_dimension(index)
        return index + x.shape[axis] if index < 0 else index

    starts = replaced([0] * x.ndim, axis, bound(start_index, 0))
    limits = replaced(x.shape, axis, bound(limit_index, x.shape[axis]))
    return slice(x, starts, limits, replaced([1] * x.ndim, axis, stride))


def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """The slice at one static index along an axis."""
    x, index = as_array(operand), as_dimension(index)
    length = x.shape[one_axis(axis, x.ndim)]
    if not -length <= index < length:
        raise IndexError(located(f"Index {index} is outside axis {axis} of a {x.type} array."))
    row = slice_in_dim(x, index % length, index % length + 1, axis=axis)
    return row if keepdims else squeeze(row, [axis])


def clamped(index: Array, last: int) -> Array:
    return minimum(maximum(index, like(index, 0)), like(index, last))


def _block_starts(
    x: Array, start_indices: Any, sizes: Sequence[int], wrap: bool | Sequence[bool]
) -> list[int | Array]:
    """Where a block starts along each axis, once moved to lie inside `x`."""
    if isinstance(start_indices, Array):
        start_indices = unstack(start_indices)
    wraps = list(wrap) if isinstance(wrap, Sequence) else [wrap] * x.ndim
    require_shapes(
        len(start_indices) == len(wraps) == len(sizes) == x.ndim
        and all(map(operator.le, sizes, x.shape)),
        f"A block of shape {tuple(sizes)} with {len(start_indices)} start indices does not fit a "
        f"{x.type} array.",
    )
    starts: list[int | Array] = []
    for axis, (start, size, length, wrapped) in enumerate(
        zip(start_indices, sizes, x.shape, wraps)
    ):
        check_index(start, x.shape, axis, size, wrap=wrapped)
        if isinstance(start, (int, np.integer)):
            start = int(start) + (length if wrapped and start < 0 else 0)
            starts.append(min_dim(max_dim(start, 0), length - size))
            continue
        start = integer_array(start, "A start index")
        require_shapes(not start.ndim, f"A start index must be a scalar, not {start.type}.")
        if size == length:
            starts.append(0)
            continue
        start = signed_index(start, length)
        start = select(start < 0, start + length, start) if wrapped else start
        starts.append(clamped(start, length - size))
    return starts


def _block_indices(starts: Sequence[int | Array], sizes: Sequence[int]) -> list[Array]:
    indices = []
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        line = positions(replaced([1] * len(sizes), axis, size), axis)
        if isinstance(start, Array):
            line = start if size == 1 else start + line
        elif start:
            line = start + line
        indices.append(broadcast_to(line, sizes))
    return indices


def dynamic_slice(
    operand: ArrayLike,
    start_indices: Starts,
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """A block of static shape at a computed position, moved as needed to lie inside `operand`.

    `start_indices` has an integer for each axis, which may be traced, and `slice_sizes` is the
    block's shape. A negative start counts from the end, unless `allow_negative_indices` (one flag,
    or one for each axis) is False. Use it where `x[i:i + n]` has a traced `i`; unlike that, it
    never returns a shorter block.

    >>> ft.lax.dynamic_slice(jnp.arange(5), (4,), (2,))
    Array([3, 4], dtype=int32)
    """
    x = as_array(operand)
    sizes = per_axis(slice_sizes, x.ndim, "slice_sizes")
    starts = _block_starts(x, start_indices, sizes, allow_negative_indices)
    for axis, start in enumerate(starts):
        if not isinstance(start, Array):
            x = slice_axis(x, axis, start, start + sizes[axis])
    moving = [axis for axis, start in enumerate(starts) if isinstance(start, Array)]
    if not moving:
        return x
    order = [*moving, *other_axes(x.ndim, moving)]
    indices = _block_indices([starts[axis] for axis in moving], [sizes[axis] for axis in moving])
    return permuted(gather(permuted(x, order), *indices), inverse_permutation(order))


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: Starts,
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """`operand` with a block replaced by `update`, moved as needed to lie inside it.

    `update` has the type and number of axes of `operand`. `start_indices` gives its corner, as in
    `dynamic_slice`.

    >>> ft.lax.dynamic_update_slice(jnp.zeros(4, int), jnp.array([7, 8]), (1,))
    Array([0, 7, 8, 0], dtype=int32)
    """
    x, block = same_type("dynamic_update_slice", operand, update)
    starts = _block_starts(x, start_indices, block.shape, allow_negative_indices)
    partial = [axis for axis in range(x.ndim) if block.shape[axis] != x.shape[axis]]
    if not partial:
        return block
    # Whole axes in front are counted through. Transposing them away would stop an update in place.
    addressed = builtins.slice(partial[-1] + 1)
    indices = _block_indices(starts[addressed], block.shape[addressed])
    return scatter(x, block, *indices, combine="set", unique=True)


def dynamic_slice_in_dim(
    operand: ArrayLike,
    start_index: ArrayLike,
    slice_size: int,
    axis: int = 0,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_slice` along one axis.

    It takes `slice_size` elements from `start_index`, which may be traced, and all of the other
    axes.
    """
    x = as_array(operand)
    axis = one_axis(axis, x.ndim)
    starts, sizes = replaced([0] * x.ndim, axis, start_index), replaced(x.shape, axis, slice_size)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike,
    index: ArrayLike,
    axis: int = 0,
    keepdims: bool = True,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """The slice at one computed index along an axis.

    The axis stays, with length 1, unless `keepdims` is False. An index out of range is clamped. A
    negative index counts from the end, unless `allow_negative_indices` is False.
    """
    wrap = allow_negative_indices
    row = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=wrap)
    return row if keepdims else squeeze(row, [axis])


def dynamic_update_slice_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    start_index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """`dynamic_update_slice` along one axis.

    The result is a copy of `operand` with `update` written from `start_index`, which may be traced.
    It is moved so that the update fits.
    """
    x = as_array(operand)
    starts = replaced([0] * x.ndim, one_axis(axis, x.ndim), start_index)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike,
    update: ArrayLike,
    index: ArrayLike,
    axis: int,
    *,
    allow_negative_indices: bool = True,
) -> Array:
    """Replace the slice at one computed index. `update` may lack the axis.

    The result is a changed copy. A negative `index` counts from the end, unless
    `allow_negative_indices` is False, and one out of range is clamped.
    """
    x, row = same_type("dynamic_update_index_in_dim", operand, update)
    row = row if row.ndim == x.ndim else expand_dims(row, [axis])
    wrap = allow_negative_indices
    return dynamic_update_slice_in_dim(x, row, index, axis, allow_negative_indices=wrap)

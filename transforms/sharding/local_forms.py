"""What one device computes of an equation, once its operands are laid out as its nest asks."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.types import Shape
from functrace.primitives import movement
from functrace.primitives.convolution import conv, conv_kernel_gradient
from functrace.primitives.indexed import gather, in_bounds, scatter
from functrace.primitives.movement import positions, reshaped
from functrace.primitives.pointwise import converted, like, select
from functrace.transforms.sharding.graph import Node
from functrace.transforms.sharding.halos import Sliding
from functrace.transforms.sharding.layouts import Grid, Split, index_type, neutral
from functrace.transforms.sharding.rules import GROUPS


def computed(grid: Grid, node: Node, operands: Sequence[Array]) -> list[Array]:
    assert node.equation
    primitive, params = node.equation.primitive, node.equation.params
    if not any(node.choices):
        return primitive.apply(operands, params)
    for axis, choice in enumerate(node.choices):
        if type(choice) is Split and choice.ragged:
            sliding = Sliding(grid, axis, node.nest, choice)
            operands, params = sliding.applied(primitive, operands, params)
    if form := _FORMS.get(primitive):
        return [form(grid, node, *operands, **params)]
    return primitive.apply(operands, params)


def _shape(grid: Grid, node: Node) -> Shape:
    return grid.local_shape(node.results[0].type.shape, node.results[0].made)


def _pieces(grid: Grid, node: Node, loop: int) -> int:
    return math.prod(grid.sizes[axis] for axis, _ in grid.splits(node.choices, loop))


def _iota(grid: Grid, node: Node, *, size: int, dtype: dtypes.DType) -> Array:
    """So random bits, which are hashes of an iota, are those of the whole array."""
    return converted(grid.global_positions((size,), node.results[0].made, 0), dtype)


def _slice(grid: Grid, node: Node, x: Array, *, starts: Shape, steps: Shape, shape: Shape) -> Array:
    def local(dim: int, start: int) -> int:
        for axis, split in grid.splits(node.operands[0].layout, dim):
            start = start // (split.stride * grid.sizes[axis]) * split.stride + start % split.stride
        return start

    starts = tuple(local(dim, start) for dim, start in enumerate(starts))
    return movement.slice_(x, starts=starts, steps=steps, shape=_shape(grid, node))


def _pad(grid: Grid, node: Node, x: Array, *, padding: movement.Padding) -> Array:
    counts = (_pieces(grid, node, loop) for loop in range(x.ndim))
    return movement.padded(x, [(a // n, b // n, gap) for (a, b, gap), n in zip(padding, counts)])


def _convolution(grid: Grid, node: Node, *operands: Array, groups: int, **params: Any) -> Array:
    assert node.equation
    groups //= _pieces(grid, node, GROUPS)
    return node.equation.primitive(*operands, groups=groups, **params)


def _local_indices(
    grid: Grid, node: Node, block: Shape, indices: Sequence[Array]
) -> tuple[list[Array], list[Array]]:
    """Indices into this device's part, and flags for those that lie on other devices.

    `block` is the shape of what this device reads or writes.
    """
    layout = node.operands[0].layout
    shape, found, elsewhere = node.operands[0].value.type.shape, [], []
    for dim, index in enumerate(indices):
        if dim in node.counting:
            index = positions(block[: index.ndim], node.counting[dim])
        elif grid.splits(layout, dim):
            inside = in_bounds([index], [shape[dim]])
            index, tests = grid.local_positions(
                converted(index, index_type(shape[dim])), layout, dim
            )
            is_here = functools.reduce(operator.and_, tests)
            index = select(inside & is_here, index, like(index, -1))
            elsewhere.append(inside & ~is_here)
        found.append(index)
    return found, elsewhere


def _gather(grid: Grid, node: Node, x: Array, *indices: Array) -> Array:
    local, elsewhere = _local_indices(grid, node, _shape(grid, node), indices)
    found = gather(x, *local)
    if not elsewhere or x.dtype not in dtypes.INEXACT:
        return found
    missing = functools.reduce(operator.or_, elsewhere)
    missing = reshaped(missing, missing.shape + (1,) * (found.ndim - missing.ndim))
    return select(missing, neutral(x, "add"), found)


def _scatter(
    grid: Grid, node: Node, x: Array, updates: Array, *indices: Array, **params: Any
) -> Array:
    local, _ = _local_indices(grid, node, updates.shape, indices)
    return scatter(x, updates, *local, **params)


_FORMS: dict[Primitive, Callable[..., Array]] = {
    movement.iota: _iota,
    movement.reshape: lambda grid, node, x, *, shape: reshaped(x, _shape(grid, node)),
    movement.broadcast: lambda grid, node, x, *, shape: movement.broadcast_to(
        x, _shape(grid, node)
    ),
    movement.slice_: _slice,
    movement.pad: _pad,
    conv: _convolution,
    conv_kernel_gradient: _convolution,
    gather: _gather,
    scatter: _scatter,
}

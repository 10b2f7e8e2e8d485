"""Contractions in which one axis of the left operand is divided into groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.lax._arguments import integer_array, integers, one_axis, other_axes
from functrace.lax._products import DotDimensionNumbers, PrecisionLike, dot_general
from functrace.lax._sparse_products import ragged_dot
from functrace.primitives.movement import move_axis, positions, require_shapes

__all__ = ["RaggedDotDimensionNumbers", "ragged_dot_general"]


@dataclass(frozen=True)
class RaggedDotDimensionNumbers:
    """The axes of `dot_general`, the one ragged axis of `lhs`, and the group axis of `rhs`."""

    dot_dimension_numbers: DotDimensionNumbers
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]

    def __post_init__(self) -> None:
        pairs = tuple(tuple(map(integers, pair)) for pair in self.dot_dimension_numbers)
        object.__setattr__(self, "dot_dimension_numbers", pairs)
        for name in "lhs_ragged_dimensions", "rhs_group_dimensions":
            object.__setattr__(self, name, integers(getattr(self, name)))


_PLAIN = RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))


def _membership(sizes: Array, lhs: Array, axes: Sequence[int]) -> Array:
    """Whether each element of `lhs` is in each group, which is a new first axis.

    `axes` are those that `sizes` may vary along, and then the ragged one.
    """
    expected = (*(lhs.shape[axis] for axis in axes[:-1]), *sizes.shape[-1:])
    problem = f"`group_sizes` must be a vector or have shape {expected}, not {sizes.shape}."
    require_shapes(sizes.ndim == 1 or sizes.ndim > 1 and sizes.shape == expected, problem)
    sizes = move_axis(jnp.broadcast_to(sizes.astype(dtypes.int32), expected), len(axes) - 1, 0)
    ends = jnp.cumsum(sizes, 0, dtypes.int32)[..., None]
    place = positions((*[1] * len(axes), lhs.shape[axes[-1]]), len(axes))
    inside = (ends - sizes[..., None] <= place) & (place < ends)
    inside = inside.reshape(*inside.shape, *[1] * (lhs.ndim - len(axes)))
    return jnp.moveaxis(inside, range(1, len(axes) + 1), [axis + 1 for axis in axes])


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: RaggedDotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
) -> Array:
    """`dot_general`, with one axis of `lhs` cut into consecutive groups of `group_sizes`.

    If that axis is free, each group meets its own slice of `rhs`. If it is summed, each group has
    its own sum, along a new first axis. If it is a batch axis, the groups make no difference.
    Except with the axes of `ragged_dot`, the work is that of a whole product for each group.
    """
    if group_offset is not None:
        raise NotImplementedError(located("ragged_dot_general does not support `group_offset`."))
    a, b, sizes = as_array(lhs), as_array(rhs), integer_array(group_sizes, "group_sizes")
    numbers, options = ragged_dot_dimension_numbers, (precision, preferred_element_type)
    if numbers == _PLAIN and (a.ndim, b.ndim, sizes.ndim) == (2, 3, 1):
        return ragged_dot(a, b, sizes, *options)
    (summed, b_summed), (batch, b_batch) = numbers.dot_dimension_numbers
    require_shapes(len(numbers.lhs_ragged_dimensions) == 1, "`lhs` must have one ragged axis.")
    ragged = one_axis(numbers.lhs_ragged_dimensions[0], a.ndim)
    free, groups = other_axes(a.ndim, summed, batch), numbers.rhs_group_dimensions
    problem = "`rhs` must have one group axis if the ragged axis is free, and otherwise none."
    require_shapes(len(groups) == (ragged in free), problem)
    order = [*batch, *(free if ragged in free else summed)]
    inside = _membership(sizes, a, order[: order.index(ragged) + 1])
    if ragged in batch:
        return dot_general(a, b, numbers.dot_dimension_numbers, *options)
    parts = jnp.where(inside, a[None], 0)
    summed, batch = ([axis + 1 for axis in axes] for axes in (summed, batch))
    if not groups:
        product = dot_general(parts, b, ((summed, b_summed), (batch, b_batch)), *options)
        return move_axis(product, len(batch), 0)
    return dot_general(parts, b, (([0, *summed], [*groups, *b_summed]), (batch, b_batch)), *options)

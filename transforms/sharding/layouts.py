"""Layouts: what each axis of a mesh does to an array.

They say more than a `PartitionSpec`, which cuts only blocks. Merging a split axis into the one
before it deals the elements out in turn, and a layout can say so: that reshape then moves nothing.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import NamedAxis
from functrace.core.dtypes import DType
from functrace.core.partition_spec import PartitionSpec
from functrace.core.types import ArrayType, Shape
from functrace.primitives.collectives import member_index
from functrace.primitives.movement import iota, replaced
from functrace.primitives.pointwise import converted, div, like, rem
from functrace.primitives.reductions import identity


class Split(NamedTuple):
    """Element i along `dim` lies on member `i // stride % size` of the mesh axis.

    If it is `ragged`, the length is not `stride * size`. Each member then holds a window that
    starts at its multiple of the stride, as long as the last one needs. What lies beyond the end
    of the array is arbitrary.
    """

    dim: int
    stride: int
    ragged: bool = False


class Partial(NamedTuple):
    """The value is the reduction by `op` of what the members of the mesh axis hold."""

    op: str


SUM = Partial("add")
Placement = Split | Partial | None  # None: every member holds the same
Layout = tuple[Placement, ...]  # for each axis of a `Grid`


def placed(layout: Layout, axes: Iterable[int], placements: Iterable[Placement]) -> Layout:
    """`layout`, with other placements on some axes."""
    changes = dict(zip(axes, placements))
    return tuple(changes.get(axis, old) for axis, old in enumerate(layout))


def neutral(x: Array, op: str) -> Array:
    """What changes no value under `op`. Adding 0.0 would change -0.0."""
    if op == "add" and x.dtype in dtypes.INEXACT:
        return like(x, complex(-0.0, -0.0) if x.dtype in dtypes.COMPLEX else -0.0)
    return like(x, identity(op, x.dtype))


def index_type(length: int) -> DType:
    return dtypes.int32 if length < 2**30 else dtypes.int64


class Grid(NamedTuple):
    """The axes of a mesh that have several members."""

    names: tuple[Hashable, ...]
    sizes: tuple[int, ...]

    @property
    def whole(self) -> Layout:
        return (None,) * len(self.sizes)

    def named(self, axes: Sequence[int]) -> NamedAxis:
        """Some axes as one, for a collective. The first counts slowest."""
        names = tuple(self.names[axis] for axis in axes)
        size = math.prod(self.sizes[axis] for axis in axes)
        return NamedAxis(names if len(names) > 1 else names[0], size, of_devices=True)

    def member(self, axes: Sequence[int], dtype: DType = dtypes.int32) -> Array:
        """This device's number along some axes."""
        first, *others = axes
        number = member_index(self.named([first]))
        for axis in others:
            number = number * self.sizes[axis] + member_index(self.named([axis]))
        return converted(number, dtype)

    def splits(self, layout: Layout, dim: int) -> list[tuple[int, Split]]:
        """The mesh axes that split `dim`, from the longest stride to the shortest."""
        found = [(a, x) for a, x in enumerate(layout) if type(x) is Split and x.dim == dim]
        return sorted(found, key=lambda pair: -pair[1].stride)

    def pieces(self, layout: Layout) -> int:
        return math.prod(size for size, x in zip(self.sizes, layout) if type(x) is Split)

    def is_consistent(self, layout: Layout) -> bool:
        """Whether the splits of each dimension are digits of one mixed-radix index."""
        found = [(x, size) for x, size in zip(layout, self.sizes) if type(x) is Split]
        return len(found) < 2 or all(
            a.dim != b.dim or not (a.ragged or b.ragged or b.stride % (a.stride * size))
            for (a, size), (b, _) in itertools.pairwise(sorted(found))
        )

    def local_shape(self, shape: Shape, layout: Layout) -> Shape:
        for x, size in zip(layout, self.sizes):
            if type(x) is Split:
                whole = shape[x.dim]
                window = min(whole, max(x.stride, whole - (size - 1) * x.stride))
                shape = replaced(shape, x.dim, window if x.ragged else whole // size)
        return shape

    def local_type(self, type: ArrayType, layout: Layout) -> ArrayType:
        return type.with_shape(self.local_shape(type.shape, layout))

    def global_positions(self, shape: Shape, layout: Layout, dim: int) -> Array:
        """Where this device's elements along `dim` lie in the whole array."""
        dtype = index_type(shape[dim])
        index = iota(size=self.local_shape(shape, layout)[dim], dtype=dtype)
        span = index.size
        for axis, split in reversed(self.splits(layout, dim)):
            if span > split.stride and not split.ragged:
                runs = div(index, like(index, split.stride))
                index = index + runs * (split.stride * (self.sizes[axis] - 1))
            index, span = index + self.member([axis], dtype) * split.stride, span * self.sizes[axis]
        return index

    def local_positions(self, index: Array, layout: Layout, dim: int) -> tuple[Array, list[Array]]:
        """The inverse, for signed indices in range, and the conditions that they lie here."""
        conditions = []
        for axis, split in self.splits(layout, dim):
            stride, size = like(index, split.stride), like(index, self.sizes[axis])
            run = div(index, stride)
            conditions.append(rem(run, size) == self.member([axis], index.dtype))
            index = div(run, size) * stride + rem(index, stride)
        return index, conditions

    def blocks(self, shape: Shape, axes_by_dim: Iterable[Sequence[int]]) -> Layout:
        """Cut each dimension into blocks by its mesh axes, as far as they divide it."""
        layout = list(self.whole)
        for dim, (stride, axes) in enumerate(zip(shape, axes_by_dim)):
            for axis in axes:
                if stride and not stride % self.sizes[axis]:
                    stride //= self.sizes[axis]
                    layout[axis] = Split(dim, stride)
        return tuple(layout)

    def axes_by_dim(self, spec: PartitionSpec) -> list[list[int]]:
        known = self.names
        return [[known.index(x) for x in names if x in known] for names in spec.names_by_axis()]

    def layout_of(self, spec: PartitionSpec, shape: Shape) -> Layout:
        return self.blocks(shape, self.axes_by_dim(spec))

    def in_blocks(self, layout: Layout, shape: Shape) -> Layout:
        """The nearest layout that a `PartitionSpec` can describe."""
        dims = range(len(shape))
        return self.blocks(shape, ([axis for axis, _ in self.splits(layout, dim)] for dim in dims))

    def spec_of(self, layout: Layout) -> PartitionSpec:
        """For a layout that is in blocks."""
        rank = max((x.dim + 1 for x in layout if type(x) is Split), default=0)
        names = ([self.names[axis] for axis, _ in self.splits(layout, dim)] for dim in range(rank))
        return PartitionSpec(*names)

"""A fusion group, the equations that run as one kernel, and its lowering to the loop IR."""

import math
from collections.abc import Hashable, MutableMapping
from dataclasses import dataclass, field
from typing import NamedTuple

from functrace.core.program import Atom, Equation, Var
from functrace.core.structural_keys import Numbering
from functrace.kernels.backend import Target
from functrace.kernels.ir.affine import Point, combine
from functrace.kernels.ir.loop import Kernel, Store
from functrace.kernels.ir.primitives import partial_reduce
from functrace.kernels.ir.scalar import Index, Op
from functrace.kernels.lowering.expressions import (
    MAX_UNROLLED_COPIES,
    SHORT_AXIS,
    Frame,
    LoopKey,
    Lowering,
)
from functrace.kernels.lowering.loop_nest import NestedStore, build_kernel
from functrace.kernels.lowering.pointwise import reduction_op
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import concat, replaced

# By the structure of a group: its kernel, and which of its arrays each slot has.
Lowered = MutableMapping[Hashable, tuple[Kernel, list[int]]]

_MAX_SPLITTING_ROUNDS = 4
_LONG_ROW = 128
_MAX_TINY_AXES = 3


class Write(NamedTuple):
    """Every element of `source` goes into `target`: at its own place if there is no `equation`,
    or else as that scatter, partial reduction, or concat (from `offset` on) directs."""

    target: Var
    source: Atom
    equation: Equation | None = None
    offset: int = 0
    reason: str = ""  # why it is materialized, for `explain`

    def is_for(self, primitive: object) -> bool:
        return self.equation is not None and self.equation.primitive is primitive


@dataclass(eq=False)
class Group:
    """The kernel's grid has `rows` points, and each handles one of that many equal, consecutive
    parts of each write's source. It runs at `position` among the program's equations."""

    position: int
    writes: list[Write]
    rows: int
    work: int  # the most elements that any of its loops visits
    members: dict[Var, Equation] = field(default_factory=dict)  # inlined wherever they are read
    loads: set[Var] = field(default_factory=set)
    # For members and loads: whether every read visits each element once, in row-major order.
    in_order: dict[Var, bool] = field(default_factory=dict)
    rows_are_fixed: bool = False  # a split reduction dictates them
    chunks: int = 0  # the number of partial results, in the first stage of a split reduction
    has_write_conflicts: bool = False
    # For arrays that it writes: why it was not merged with a group that reads them.
    refusals: dict[Var, str] = field(default_factory=dict)

    @property
    def bases(self) -> list[Atom]:
        """The destination operands of its scatters, which it may update in place."""
        return [w.equation.operands[0] for w in self.writes if w.equation and w.is_for(scatter)]

    def structure(self) -> tuple[Hashable, list[Var]]:
        """A key that is equal for groups that differ only in their arrays, and a list of those."""
        numbers = Numbering()
        writes = [(numbers.atom(w.target), numbers.atom(w.source), w.offset) for w in self.writes]
        # Each equation of a write defines its target, which tells whose it is.
        directing = numbers.equations(
            # A concat's other parts are no concern of this group, and there may be thousands.
            w.equation._replace(operands=()) if w.is_for(concat) else w.equation
            for w in self.writes
            if w.equation
        )
        members = numbers.equations(self.members.values())
        types = tuple(var.type for var in numbers)
        key = self.rows, self.chunks, self.has_write_conflicts, *writes, directing, members, types
        return key, list(numbers)

    def why_materialized(self, write: Write) -> str:
        """Why a kernel that reads what `write` stores is not part of this one."""
        own = "it is written in pieces" if write.equation else write.reason
        return "; ".join(filter(None, [own, self.refusals.get(write.target)]))


class _GroupLowering(Lowering):
    def __init__(
        self, group: Group, target: Target, splits: dict[LoopKey, int], most_copies: int
    ) -> None:
        super().__init__(target, splits)
        self.group, self.frame = group, Frame(group.members)
        # Unrolling would change the order of conflicting stores, and make partial stores meet.
        # A few long rows would only repeat their code, and leave a GPU too few blocks.
        few = SHORT_AXIS * (2 * target.enough_rows if target.kernel_seconds else 1)
        few_long_rows = group.rows <= few and group.work > _LONG_ROW * group.rows
        self.unrolled = (
            0 if group.has_write_conflicts or group.chunks or few_long_rows else SHORT_AXIS
        )
        self.grid = self.range(0, group.rows, self.unrolled, most_copies)

    def stores(self, write: Write) -> list[NestedStore]:
        shape, stores = write.source.type.shape, []
        length = math.prod(shape) // self.group.rows
        variables, indices = self.range(
            1, length, 0 if self.group.has_write_conflicts else SHORT_AXIS
        )
        slot = self.slot(write.target, written=True)
        for row in self.grid.indices:
            points = [
                self.graph.unflatten(combine([(row, length), (i, 1)]), shape) for i in indices
            ]
            if write.is_for(partial_reduce):
                stores += self._partial_stores(write, slot, variables, indices, points)
            else:
                stores += [NestedStore(self._store(write, slot, p), variables) for p in points]
        return stores

    def _store(self, write: Write, slot: int, point: Point) -> Store:
        value, equation = self.value(self.frame, write.source, point), write.equation
        if equation is None:
            return Store(slot, self.flat_index(point, write.target), value)
        if equation.primitive is concat:
            axis = equation.params["axis"]
            point = replaced(point, axis, point[axis].shifted(write.offset))
            return Store(slot, self.flat_index(point, write.target), value)
        rank, op = equation.operands[2].type.ndim, equation.params["combine"]
        indices = [self.value(self.frame, index, point[:rank]) for index in equation.operands[2:]]
        clamped, valid = self.clamp_indices(indices, write.target.type.shape)
        position = self.flat_index(clamped + point[rank:], write.target)
        combiner = None if op == "set" else Op(op)
        return Store(slot, position, value, combiner, None if valid.is_const(True) else valid)

    def _partial_stores(
        self, write: Write, slot: int, variables: tuple, indices: list[Index], points: list[Point]
    ) -> list[NestedStore]:
        assert write.equation
        values = [self.value(self.frame, write.source, point) for point in points]
        op = reduction_op(write.equation.params["op"], values[0].dtype)
        if write.target.type.shape[1] == 1:
            values, indices, variables = [self.reduction(op, variables, values)], [Index()], ()
        return [
            NestedStore(Store(slot, self.graph.as_node(index), value, op, partial=True), variables)
            for index, value in zip(indices, values)
        ]


def lower_group(group: Group, target: Target) -> tuple[Kernel, list[Var]]:
    """The kernel, and the array in each of its slots."""
    splits: dict[LoopKey, int] = {}
    most_copies = MAX_UNROLLED_COPIES
    lowering = None
    for _ in range(_MAX_SPLITTING_ROUNDS):
        if lowering:
            lowering.graph.forget(nodes=True)
        lowering = _GroupLowering(group, target, splits, most_copies)
        stores = [store for write in group.writes for store in lowering.stores(write)]
        if not lowering.split_divided_loops(x for s in stores for x in s.store.operands):
            break
        # An array with many tiny axes, like a quantum state, is better walked by one flat index.
        extents = [extent for _, _, extent in lowering.subloops((0, (), group.rows))]
        if sum(extent <= SHORT_AXIS for extent in extents) > _MAX_TINY_AXES:
            # But where dividing costs, a long last axis repays loops around it, if they stay loops.
            if not target.irregular_read_cost or max(extents[-2:]) <= 2 * SHORT_AXIS:
                break
            most_copies = extents[-1] if extents[-1] <= SHORT_AXIS else 1
    assert lowering
    lowering.graph.forget()
    slots, grid = lowering.slot_types(), lowering.grid.variables
    kernel = build_kernel(
        slots, grid, stores, chunks=group.chunks, has_write_conflicts=group.has_write_conflicts
    )
    return kernel, [var for var, _ in lowering.slots]


def lowered(group: Group, target: Target, kernels: Lowered) -> tuple[Kernel, list[Var]]:
    """As `lower_group`, but once for all groups of equal structure, as in a stack of layers."""
    key, variables = group.structure()
    if not (found := kernels.get(key)):
        kernel, slots = lower_group(group, target)
        found = kernel, list(map(variables.index, slots))
    kernel, positions = kernels[key] = found
    return kernel, [variables[position] for position in positions]

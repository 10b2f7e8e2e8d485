"""Producer-consumer fusion: decide which values are materialized, and inline all the others.

One sweep runs from the last equation to the first, and builds groups, each of which becomes a
kernel. A group runs at the position of its last equation. A materialized value is one more output
of its earliest consumer's group, or starts a new one, so groups never depend on later ones.

The sweep tracks the symbolic indices (points) at which each group reads each value, and so knows
how much recomputation inlining would cause. Costs are in scalar operations for each element.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from functrace.core.dtypes import INTEGER
from functrace.core.program import Atom, Equation, Program, Var
from functrace.kernels.backend import Target
from functrace.kernels.fusion.group import Group, Write
from functrace.kernels.ir import primitives
from functrace.kernels.ir.affine import IndexGraph, Point, index_of, variables_of
from functrace.kernels.ir.index_maps import nested_source, reduced_point, strided_source, viewed
from functrace.kernels.ir.plan import Layout
from functrace.kernels.ir.scalar import INDEX, Index, LoopVar, Node, Op
from functrace.kernels.lowering.expressions import SHORT_AXIS, can_inline
from functrace.kernels.passes.in_place import in_place_operands, same_memory
from functrace.kernels.passes.scatters import LONG_SLICE
from functrace.primitives import movement
from functrace.primitives.index_maps import Read, operand_reads
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.pointwise import add, convert
from functrace.primitives.reductions import reduce
from functrace.primitives.windows import unfold

MATMULS = frozenset([matmul, primitives.panel_matmul, primitives.split_k_matmul])
MAX_MEMBERS = 1000  # equations in one group
_MAX_POINTS = 32  # distinct indices at which a value is inlined; bounds the sweep's time too
_MAX_RECOMPUTE_LOADS = 8  # materialized arrays that the recomputation of one value may load
_MAX_CONCAT_COST = 14  # the highest cost at which a concat is inlined
_TABLE_REUSE = 4  # reads of each element, from which a gather's operand is taken to be stored
_COPY_COST = 24  # of an element, with the bounds that it is tested against
_CACHED_BYTES = 1 << 17  # an array up to this size stays in cache

Nest = tuple[LoopVar, ...]  # the loops around a read, outermost first
Reads = dict[Group, dict[Point, Nest]]  # where each group reads one value


class UnfusedOp(NamedTuple):
    """An equation that never fuses, such as a matmul or a loop, and the arrays that it loads."""

    position: int
    equation: Equation
    loads: Sequence[Var]
    layouts: Sequence[Layout | None] = ()  # of `loads`, for a matmul or a library kernel


def rows_suffice(rows: int, group: Group, target: Target) -> bool:
    """Whether the group keeps enough parallelism if its parallel loop has only `rows` points."""
    if rows == group.rows or group.rows_are_fixed:
        return rows == group.rows
    is_nest = group.work > group.rows >= target.enough_rows  # parallel, with inner loops
    longest = min(target.max_row_length, target.max_nest_length if is_nest else math.inf)
    # A cost model can split the group again, so it is worth a try on half the processors.
    return (
        rows * (2 if target.kernel_seconds else 1) >= target.enough_rows
        or group.work // rows <= longest
    )


def _reduced_count(equation: Equation) -> int:
    return equation.operands[0].type.size // equation.results[0].type.size


def is_long_reduction(equation: Equation) -> bool:
    return equation.primitive is reduce and _reduced_count(equation) > SHORT_AXIS


def _widens(equation: Equation) -> bool:
    """Whether it is a conversion whose operand is the smaller thing to store."""
    is_conversion = equation.primitive is convert
    return is_conversion and equation.operands[0].type.nbytes < equation.results[0].type.nbytes


def _gathers_long_slices(equation: Equation) -> bool:
    is_gather = equation.primitive is gather
    return is_gather and 16 * equation.operands[1].type.size <= equation.results[0].type.size


def _scatters_short_slices(group: Group) -> bool:
    scattering = group.writes[0].equation
    if not group.has_write_conflicts or not scattering:
        return False
    return scattering.operands[1].type.size < LONG_SLICE * scattering.operands[2].type.size


def _variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if type(atom) is Var]


def _enclosing(point: Point, nest: Nest) -> Nest:
    """The loops in which a value read at `point` is computed. It is hoisted out of the others."""
    used, depth = variables_of(point), len(nest)
    while depth and nest[depth - 1] not in used:
        depth -= 1
    return nest[:depth]


def _repeats(point: Point, nest: Nest) -> Nest:
    """The loops that recompute a value read at `point`. In a short, unrolled one, CSE shares it."""
    used = variables_of(point)
    return tuple(v for v in _enclosing(point, nest) if v in used or v.extent > SHORT_AXIS)


def _extent(nest: Nest) -> int:
    return math.prod([variable.extent for variable in nest])


def _runs(point: Point, nest: Nest) -> int:
    """How often a value that is read at `point` is computed."""
    return _extent(_repeats(point, nest))


class _Fuser:
    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target, self.graph = program, target, IndexGraph()
        self.producers = program.producers()
        self.reads: dict[Var, Reads] = {}  # of the values that the sweep has yet to reach
        # For each value that must be materialized, the position of the first step that loads it.
        self.needed: dict[Var, int] = {}
        self.overwritten: dict[Var, int] = {}  # the position of its last in-place update
        self.groups: list[Group] = []
        self.operations: dict[int, UnfusedOp] = {}
        self.costs: dict[Var, int] = {}  # to recompute; only inlinable values have one
        self.cheap: set[Var] = set()
        self.windowed: set[Atom] = set()  # the values that an `unfold` reads
        self.runs = functools.cache(_runs)  # a chain of equations is read at one point
        for var in _variables(program.outputs):
            self._need(var, len(program.equations))
        for position, equation in enumerate(program.equations):
            if equation.primitive is scatter:
                self._need(equation.operands[0], position)
            elif equation.primitive is unfold:
                self.windowed.update(viewed(self.producers, equation.operands[0]))
            elif not can_inline(equation) and equation.primitive is not primitives.partial_reduce:
                self.operations[position] = self._unfused_op(position, equation)
        self._estimate_costs()
        self.updated_views = self._updated_views()

    def _updated_views(self) -> set[Atom]:
        """The arrays that are updated in place, and their views."""
        updates = (e for e in self.program.equations if e.primitive is scatter or e.bodies())
        bases = (base for e in updates for base in in_place_operands(e))
        found: set[Atom] = {x for base in bases for x in same_memory(self.producers, base)}
        for e in self.program.equations if found else ():
            if e.primitive.is_view and e.operands[0] in found:
                found.add(e.results[0])
        return found

    def _need(self, var: Atom, position: int) -> None:
        for same in same_memory(self.producers, var):
            self.needed[same] = min(position, self.needed.get(same, position))

    def _unfused_op(self, position: int, equation: Equation) -> UnfusedOp:
        loads, layouts = _variables(equation.operands), []
        if equation.primitive in MATMULS or equation.primitive is primitives.library_call:
            for number, operand in enumerate(list(loads)):
                loads[number], layout = self._operand_layout(equation, number, operand)
                layouts.append(layout)
        for var in loads:
            self._need(var, position)
        return UnfusedOp(position, equation, loads, layouts)

    def _operand_layout(
        self, equation: Equation, number: int, operand: Var
    ) -> tuple[Var, Layout | None]:
        if operand.type.ndim < 2 or not operand.type.size:
            return operand, None
        source, layout = strided_source(self.producers, operand)
        if equation.primitive is primitives.library_call:
            readable = equation.params["kernel"].reads_layout(number, layout)
        else:
            *batch, rows, columns = operand.type.shape
            nested = None if number else nested_source(self.producers, operand)
            if nested and self.target.reads_nested(columns, nested[1]):
                return nested
            readable = self.target.reads_layout(tuple(batch), rows, columns, layout)
        return (source, layout) if readable else strided_source({}, operand)

    def _is_inlinable(self, equation: Equation) -> bool:
        if equation.primitive is not movement.concat:
            return can_inline(equation)
        # Inlined, a concat computes every part for each element, unless its axis is unrolled.
        (var,), parts = equation.results, equation.operands
        if var.type.shape[equation.params["axis"]] <= SHORT_AXIS or var.type.size <= 4 * SHORT_AXIS:
            return True
        cost = sum(self.costs.get(x, 0) + 2 for x in _variables(parts))
        return var not in self.needed and cost <= _MAX_CONCAT_COST

    def _estimate_costs(self) -> None:
        """Find each value's cost to recompute, and the `cheap` ones, where that beats a load."""
        equations, costs = self.program.equations, self.costs
        inputs = [{x for x in e.operands if type(x) is Var} for e in equations]
        readers = Counter(itertools.chain(*inputs))
        leaves: dict[Var, set[Var]] = {}  # what each value likely to be inlined would load
        for position, (equation, operands) in enumerate(zip(equations, inputs)):
            if position in self.operations or not self._is_inlinable(equation):
                continue
            (var,), primitive = equation.results, equation.primitive
            cost, read = 0, set()
            for x in operands:
                if x in leaves:
                    is_hoisted = self.target.hoists_scalars and x.type.size == 1 < var.type.size
                    cost += 0 if is_hoisted else costs[x]
                    read |= leaves[x]
                else:
                    read.add(x)
            if primitive is reduce:
                cost = (cost + 1) * _reduced_count(equation)
            else:
                cost += primitive.cost
            if primitive is movement.pad and var.type.ndim and equation.params["padding"][-1][2]:
                cost += 2 * self.target.irregular_read_cost  # its last index divides, and gathers
            if _gathers_long_slices(equation) and self._is_table(equation, leaves):
                table: Any = equation.operands[0]
                cost -= costs[table] if table in leaves else 0
                read = {var}  # no more memory traffic than if it were materialized
            costs[var] = cost
            if cost <= self.target.storage_cost(var.type) and self._loads_little(var, read):
                self.cheap.add(var)
            inlined = var in self.cheap or readers[var] == 1 or not primitive.cost
            materialized = var in self.needed and primitive.cost > 0
            materialized |= primitive is primitives.copy
            is_small = len(read) <= _MAX_RECOMPUTE_LOADS and not is_long_reduction(equation)
            if inlined and not materialized and is_small:
                leaves[var] = read

    def _is_table(self, gathering: Equation, leaves: dict[Var, set[Var]]) -> bool:
        """Whether a gather will read a materialized array, as computing its rows would not pay."""
        table, size = gathering.operands[0], gathering.results[0].type.size
        return table not in leaves or (
            bool(self.target.irregular_read_cost) and size >= _TABLE_REUSE * table.type.size
        )

    def _loads_little(self, var: Var, read: set[Var]) -> bool:
        most, traffic = 4 * var.type.size, 0
        for x in read:
            traffic += (x.type.size if x.type.size < most else most) * x.type.dtype.itemsize
        return traffic <= 1.5 * var.type.nbytes + self.target.negligible_bytes

    def run(self) -> None:
        for position in reversed(range(len(self.program.equations))):
            equation = self.program.equations[position]
            for base in in_place_operands(equation) if self.updated_views else ():
                for same in same_memory(self.producers, base):
                    self.overwritten.setdefault(same, position)
            if position not in self.operations and self._is_live(equation.results[0]):
                if equation.results[0] in self.costs:
                    self._inline_or_materialize(position, equation)
                    continue
                self._start_write_groups(position, equation)
            for var in equation.results:
                self._load_in_readers(var)
        for var in self.program.inputs:
            self._load_in_readers(var)

    def _is_live(self, var: Var) -> bool:
        return var in self.reads or var in self.needed

    def _record_order(self, group: Group, var: Var, points: dict[Point, Nest]) -> None:
        in_order = True
        for point, nest in points.items():
            in_order = in_order and self._is_in_order(var, point, nest)
        group.in_order[var] = in_order

    def _is_in_order(self, var: Var, point: Point, nest: Nest) -> bool:
        """Whether this read visits each element once, in row-major order."""
        key = _Fuser._is_in_order, var.type.shape, point, nest
        if (known := self.graph.remembered.get(key)) is None:
            loops = _repeats(point, nest)
            known = _extent(loops) == var.type.size and loops == nest[: len(loops)]
            if known:
                own = self.graph.flatten(list(map(index_of, loops)), [v.extent for v in loops])
                known = self.graph.flatten(point, var.type.shape) == own
            self.graph.remembered[key] = known
        return known

    def _load_in_readers(self, var: Var) -> None:
        for group, points in self.reads.pop(var, {}).items():
            group.loads.add(var)
            self._record_order(group, var, points)

    def _read(self, group: Group, atom: Atom, point: Point, nest: Nest) -> None:
        if type(atom) is not Var:
            return
        if (reads := self.reads.get(atom)) is None:
            self.reads[atom] = {group: {point: nest}}
        else:
            reads.setdefault(group, {}).setdefault(point, nest)

    def _loops(self, nest: Nest, shape: Sequence[int]) -> tuple[Point, Nest]:
        """A point that ranges over `shape`, in new loops inside `nest`."""
        point = []
        for length in shape:
            if length > 1:
                nest = (*nest, self.graph.variable(len(nest), (), length))
            point.append(index_of(nest[-1]) if length > 1 else Index())
        return tuple(point), nest

    def _start_group(self, position: int, write: Write) -> tuple[Group, Point, Nest]:
        size = write.source.type.size
        self.groups.append(Group(position, [write], rows=size, work=size))
        return self.groups[-1], *self._loops((), write.source.type.shape)

    def _start_write_groups(self, position: int, equation: Equation) -> None:
        (result,), params = equation.results, equation.params
        if equation.primitive is scatter:
            self._start_scatter(position, equation)
            return
        offset = 0
        for source in equation.operands:
            group, point, nest = self._start_group(
                position, Write(result, source, equation, offset)
            )
            self._read(group, source, point, nest)
            if equation.primitive is movement.concat:
                offset += source.type.shape[params["axis"]]
            else:  # a partial_reduce
                group.chunks, width = result.type.shape
                group.rows, group.rows_are_fixed = source.type.size // width, width > 1

    def _start_scatter(self, position: int, equation: Equation) -> None:
        _, updates, *indices = equation.operands
        group, point, nest = self._start_group(
            position, Write(equation.results[0], updates, equation)
        )
        group.has_write_conflicts = not equation.params["unique"] and indices[0].type.size > 1
        self._read(group, updates, point, nest)
        for index in indices:
            self._read(group, index, point[: index.type.ndim], nest)

    def _inline_or_materialize(self, position: int, equation: Equation) -> None:
        """Inline a value, or materialize it as an output of a consumer's group or of a new one."""
        (var,), primitive = equation.results, equation.primitive
        reads = self.reads.get(var, {})
        materialized = var in self.needed and primitive is not movement.reshape
        materialized |= primitive is primitives.copy
        obstacle = self._obstacle_to_inlining(equation, reads)
        if not obstacle and (not materialized or not primitive.cost):
            for group, points in self.reads.pop(var, {}).items():
                self._inline(equation, group, points)
            if not materialized:
                return
        elif primitive is movement.reshape:  # its readers read its operand's memory
            self._need(var, min(group.position for group in reads))
            self._load_in_readers(var)
            return
        first = min(self.reads.get(var, {}), key=lambda group: group.position, default=None)
        # The parts of a concat share a position, so none of them comes before the others.
        alone = first and sum(group.position == first.position for group in reads) == 1
        if first and alone and self._may_add_output(first, equation, reads[first]):
            first.writes.append(Write(var, var, reason=obstacle))
            first.rows = math.gcd(first.rows, var.type.size)
            self._inline(equation, first, reads.pop(first))
        else:
            group, point, nest = self._start_group(position, Write(var, var, reason=obstacle))
            self._inline(equation, group, {point: nest})
        self._load_in_readers(var)

    def _outlives_operand(self, equation: Equation, groups: Iterable[Group]) -> bool:
        """Whether inlining would delay the read of part of an array past its in-place update."""
        if self.updated_views.isdisjoint(equation.operands):
            return False
        limits = [
            self.overwritten[x]
            for operand in equation.operands
            for x in viewed(self.producers, operand)
            if x in self.overwritten and equation.results[0].type.size < x.type.size
        ]
        return any(group.position >= limit for limit in limits for group in groups)

    def _obstacle_to_inlining(self, equation: Equation, reads: Reads) -> str:
        """Why the value's readers should not compute it themselves, or "" if they should."""
        (var,) = equation.results
        count = sum(map(len, reads.values()))
        if self._outlives_operand(equation, reads):
            return "its operand is updated in place before it is read"
        for group in reads:
            if len(group.members) >= MAX_MEMBERS:
                return "its reader is as large as a kernel may be"
        if count > _MAX_POINTS * (1 if equation.primitive.cost else 8):
            return "it is read in too many places"
        feeds_scatters = _widens(equation) and all(g.has_write_conflicts for g in reads)
        if var in self.windowed and self._is_worth_copying(equation, reads):
            return "its reader's windows overlap, and would compute each element many times"
        if not equation.primitive.cost or feeds_scatters or self._shifts_a_range(equation):
            return ""
        if len(reads) > 1 and var not in self.cheap and not self._is_at_hand(equation, reads):
            return "several kernels read it, and it is cheaper to load than to compute again"
        # An ordered scatter of short slices is not parallel, so little work should move into it.
        is_costly = self.target.ordered_scatter and self.costs[var] > 8
        if is_costly and any(map(_scatters_short_slices, reads)):
            return "its reader is a scatter that runs on one thread"
        work = sum([self.runs(*x) for points in reads.values() for x in points.items()])
        if is_long_reduction(equation):
            # Small results are materialized for now. Sibling fusion may yet merge their kernels.
            large = var.type.nbytes > _CACHED_BYTES or work < var.type.size
            fits = all(self._rows_after(group, points) for group, points in reads.items())
            inlined = large and fits and work <= var.type.size and count == 1
            return "" if inlined else "it is a reduction"
        recomputing = self.costs[var] * (work - var.type.size)
        traffic = self.target.storage_cost(var.type) * var.type.size + 2 * work
        storing = traffic + self.target.launch_cost
        return "" if recomputing <= storing else "its reader would compute each element many times"

    def _is_worth_copying(self, equation: Equation, reads: Reads) -> bool:
        """Windows read an array plainly and from the nearest cache, so its copy costs little."""
        size = equation.results[0].type.size
        work = sum([self.runs(*x) for points in reads.values() for x in points.items()])
        is_plain = not equation.primitive.cost and equation.primitive is not movement.pad
        saved = self.target.irregular_read_cost * (work - size)
        return not is_plain and saved > _COPY_COST * size + self.target.launch_cost

    def _shifts_a_range(self, equation: Equation) -> bool:
        """Whether it adds an integer to an iota. Inlined, that keeps a mapped slice contiguous."""
        if equation.primitive is not add or equation.results[0].type.dtype not in INTEGER:
            return False
        sources = (x for operand in equation.operands for x in viewed(self.producers, operand))
        return any(
            x in self.producers and self.producers[x].primitive is movement.iota for x in sources
        )

    def _is_at_hand(self, equation: Equation, reads: Reads) -> bool:
        """Whether it is one operation on values that each of its readers has there anyway."""
        return (equation.primitive.pointwise and equation.primitive.cost == 1) and all(
            points.keys() <= self.reads.get(x, {}).get(group, {}).keys()
            for x in _variables(equation.operands)
            for group, points in reads.items()
        )

    def _rows_after(self, group: Group, points: dict[Point, Nest]) -> int:
        """The group's rows once a reduction is computed at these points, or 0 if too few."""
        rows = math.gcd(group.rows, *(self.runs(*read) for read in points.items()))
        return rows if rows_suffice(rows, group, self.target) else 0

    def _may_add_output(self, group: Group, equation: Equation, points: dict[Point, Nest]) -> bool:
        (var,) = equation.results
        return (
            group.position < self.needed.get(var, math.inf)
            and len(points) == 1
            and len(group.members) < MAX_MEMBERS
            and not group.has_write_conflicts
            and not is_long_reduction(equation)
            and not self._outlives_operand(equation, [group])
            and self._is_in_order(var, *next(iter(points.items())))
            and rows_suffice(math.gcd(group.rows, var.type.size), group, self.target)
        )

    def _inline(self, equation: Equation, group: Group, points: dict[Point, Nest]) -> None:
        group.members[equation.results[0]] = equation
        self._record_order(group, equation.results[0], points)
        if equation.primitive.pointwise and self._reads_alike(equation, group, points):
            return
        if is_long_reduction(equation):
            group.rows = self._rows_after(group, points)
        for point, nest in points.items():
            if equation.primitive is reduce:
                (x,), axes = equation.operands, equation.params["axes"]
                along, nest = self._loops(_enclosing(point, nest), [x.type.shape[a] for a in axes])
                group.work = max(group.work, _extent(nest))
                self._read(group, x, reduced_point(point, axes, along), nest)
            else:
                for operand, source, _ in self._operand_reads(equation, point):
                    self._read(group, operand, source, nest)

    def _reads_alike(self, equation: Equation, group: Group, points: dict[Point, Nest]) -> bool:
        """The usual case, made quick: each operand is read at the very points of the result."""
        shape, operands = equation.results[0].type.shape, _variables(equation.operands)
        for x in operands:
            if x.type.shape != shape:
                return False
        for x in operands:
            reads = self.reads.setdefault(x, {})
            # `|` keeps the left one's order, and the right one's values.
            reads[group] = reads[group] | points | reads[group] if group in reads else points.copy()
        return True

    def _operand_reads(self, equation: Equation, point: Point) -> list[Read]:
        if equation.primitive is not gather:
            return operand_reads(self.graph, equation, point)
        x, *indices = equation.operands
        outer = point[: indices[0].type.ndim]
        gathered = [self._gathered_index(i, outer, n) for i, n in zip(indices, x.type.shape)]
        return [(x, (*gathered, *point[len(outer) :]), ()), *((i, outer, ()) for i in indices)]

    def _gathered_index(self, index: Atom, point: Point, length: int) -> Index:
        """Exact for an iota. Otherwise unknown, save for the loops that it depends on."""
        while equation := self.producers.get(index):  # type: ignore[arg-type]
            if equation.primitive is movement.iota and index.type.size <= length:
                return point[0]
            if not equation.primitive.is_view:
                break
            ((index, point, _),) = self._operand_reads(equation, point)
        unknown = self.graph.node(
            Node, Op.UNKNOWN, INDEX, tuple(variables_of(point)), (index, point, length)
        )
        unknown.low, unknown.high = 0, length - 1
        return index_of(unknown)


def fuse(program: Program, target: Target) -> tuple[list[Group], list[UnfusedOp]]:
    """The groups, and the rest. No output, nor operand of an unfused op, may be a literal."""
    sweep = _Fuser(program, target)
    sweep.run()
    sweep.graph.forget(nodes=True)
    return sweep.groups[::-1], list(sweep.operations.values())

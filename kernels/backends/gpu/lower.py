"""Lowering a kernel of the loop IR, under a schedule, to the GPU IR.

Each statement is evaluated for all of the thread's elements, in a new graph whose variables are
the thread's indices and counters. Hash-consing then shares whatever the elements have in common.
Threads beyond the end of the grid or of a loop repeat its last tile and discard their results, so
that every thread reaches every barrier.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from functrace.core.dtypes import FLOATING, float32
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu import accesses, ir
from functrace.kernels.backends.gpu.accesses import Update
from functrace.kernels.backends.gpu.builder import Builder
from functrace.kernels.backends.gpu.ir import Barrier, Memory, Space
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Digit, Path, Schedule, Split
from functrace.kernels.ir.affine import ZERO, combine, index_of
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, stores_in
from functrace.kernels.ir.scalar import (
    INDEX,
    Call,
    Const,
    Index,
    Load,
    LoopVar,
    Node,
    Op,
    reachable,
)
from functrace.primitives.reductions import identity

_QUOTIENTS = 8  # that share one test of their range

T = TypeVar("T")


class _Element(NamedTuple):
    """One of the points, of the grid and of the enclosing loops, that a thread handles together."""

    at: Mapping[LoopVar, Index]
    inside: Node  # that it is no repetition, in any of the loops
    live: Node  # nor in the grid
    place: Index = ZERO  # among the thread's accumulators for a partial store


class _Scope(NamedTuple):
    elements: Sequence[_Element]
    # For each element; or for each of an enclosing scope, which covers several consecutive ones.
    values: dict[Node, Sequence[Node]]
    path: Path = ()
    idle: int = 0  # the bits of the thread's index in which threads that do the same differ


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    return items if len(items) == count else [x for x in items for _ in range(count // len(items))]


def is_affine(node: Node) -> bool:
    """Whether it is index arithmetic, which is done only where an address or a test needs it."""
    return node.dtype == INDEX and node.affine.terms != ((node, 1),)


class Lowering:
    """`memories` has one for each slot. A slot in `given` has that value, for each element."""

    def __init__(
        self,
        builder: Builder,
        kernel: Kernel,
        schedule: Schedule,
        memories: Sequence[Memory],
        overwrites: bool,
        given: Mapping[int, Sequence[Node]] = {},
    ) -> None:
        self.builder, self.graph, self.kernel, self.schedule = (
            builder,
            builder.graph,
            kernel,
            schedule,
        )
        self.memories, self.given = list(memories), given
        self.accumulators: dict[tuple[Store, Path], Memory] = {}
        self.totals: dict[object, Node] = {}  # of reductions, by `_keys`
        self.is_finishing = False
        stored = [s.slot for s in stores_in(schedule.statements) if not s.partial]
        # One thread of a group must not overwrite what another has yet to read or write.
        self.has_hazards = overwrites or len(set(stored)) < len(stored)

    def indices(self, node: Node, scope: _Scope) -> Sequence[Index]:
        parts = [(self._atom(atom, scope), k) for atom, k in node.affine.terms if k]
        points = list(zip(*(indices for indices, _ in parts))) or [()] * len(scope.elements)
        factors, constant = [k for _, k in parts], node.affine.constant
        known = {point: combine(zip(point, factors), constant) for point in set(points)}
        return [known[point] for point in points]

    def _atom(self, atom: Node, scope: _Scope) -> Sequence[Index]:
        if isinstance(atom, LoopVar):
            return [element.at[atom] for element in scope.elements]
        return _spread(list(map(self.graph.as_index, scope.values[atom])), len(scope.elements))

    def values(self, node: Node, scope: _Scope) -> Sequence[Node]:
        if isinstance(node, Const):
            return [self.graph.const(node.value, node.dtype)] * len(scope.elements)
        if node not in scope.values:
            scope.values[node] = list(map(self.graph.as_node, self.indices(node, scope)))
        return _spread(scope.values[node], len(scope.elements))

    def run(self, statements: Sequence[Statement], scope: _Scope) -> None:
        alike: dict[object, list[Load]] = {}  # loads that may share vectors
        for s in statements:
            if isinstance(s, Load):
                alike.setdefault((s.slot, s.index.affine.terms), []).append(s)
        for is_store, run in itertools.groupby(statements, lambda s: isinstance(s, Store)):
            if is_store:
                self._stores(list(run), scope)  # type: ignore[arg-type]
            for s in () if is_store else run:
                if isinstance(s, Loop):
                    self._sequential(s, scope) if s.sequential else self._loop(s, scope)
                elif isinstance(s, Load):
                    self._load(alike.pop((s.slot, s.index.affine.terms), []), scope)
                elif isinstance(s, Node) and not is_affine(s):
                    scope.values[s] = self._compute(s, scope)
                    if len(scope.elements) == 1:  # a long body's own order keeps fewer values live
                        self.builder.emit(scope.values[s])

    def _compute(self, node: Node, scope: _Scope) -> Sequence[Node]:
        graph, op, (first, *rest) = self.graph, node.op, node.operands
        is_division = op in (Op.QUOT, Op.REM) and node.dtype == INDEX and first.low >= 0
        if is_division and isinstance(divisor := rest[0], Const) and divisor.value > 0:
            divide = graph.quotient if op == Op.QUOT else graph.remainder
            return [graph.as_node(divide(x, divisor.value)) for x in self.indices(first, scope)]
        rows = list(zip(*(self.values(x, scope) for x in node.operands)))
        distinct = list(dict.fromkeys(rows))
        build: Callable[..., Node] = functools.partial(graph.apply, op)
        if isinstance(node, Call):
            build = functools.partial(graph.call, node.name, op=op)
        elif op in (Op.CONVERT, Op.BITCAST):
            build = lambda x: x.to(node.dtype) if op == Op.CONVERT else x.bits_as(node.dtype)
        elif op == Op.SELECT:
            build = Node.choose
        if op == Op.DIV and node.dtype == float32 and self._share_reciprocals(distinct):
            results = self._quotients(distinct)
        else:
            results = list(itertools.starmap(build, distinct))
        return (
            results
            if len(rows) == len(results)
            else list(map(dict(zip(distinct, results)).__getitem__, rows))
        )

    def _share_reciprocals(self, pairs: Sequence[tuple[Node, ...]]) -> bool:
        (dividend, divisor), depth = pairs[0], self.builder.depth
        if isinstance(divisor, Const) and (
            divisor.value <= 0 or math.frexp(divisor.value)[0] == 0.5
        ):
            return False
        is_shared = len({d for _, d in pairs}) < len(pairs) or depth(divisor) < depth(dividend)
        return self.builder.limits.has_exact_fma and len(pairs) > 1 and is_shared

    def _quotients(self, pairs: Sequence[tuple[Node, ...]]) -> list[Node]:
        results = []
        for start in range(0, len(pairs), _QUOTIENTS):
            dividends, divisors = zip(*pairs[start : start + _QUOTIENTS])
            reciprocals = [self.graph.call("reciprocal", divisor) for divisor in divisors]
            operands = (*dividends, *divisors, *reciprocals)
            node = self.graph.node(ir.Quotients, Op.UNKNOWN, float32, operands, ir.Quotients)
            results += self.builder.elements(node, len(dividends))
        return results

    def _load(self, loads: Sequence[Load], scope: _Scope) -> None:
        if not loads:
            return
        slot, count = loads[0].slot, len(scope.elements)
        if slot in self.given:
            scope.values.update(dict.fromkeys(loads, self.given[slot]))
            return
        memory, first = self.memories[slot], self.indices(loads[0].index, scope)
        shifts = [s.index.affine.constant - loads[0].index.affine.constant for s in loads]
        indices = [index.shifted(shift) for shift in shifts for index in first]
        values = accesses.load(self.builder, memory, indices, (self, slot))
        for k, (index, value) in enumerate(zip(indices, values)):
            vector = value.operands[0] if isinstance(value, ir.Element) else None
            is_ragged = isinstance(vector, ir.Read) and memory.size % vector.width
            if is_ragged and len(loads[k // count].operands) > 1:  # a masked load must give 0
                values[k] = (self.graph.as_node(index) < memory.size).choose(value, 0)
        scope.values.update((s, values[k * count : (k + 1) * count]) for k, s in enumerate(loads))

    def _barrier(self, scope: _Scope) -> None:
        if self.has_hazards and scope.idle:
            is_near = scope.idle < self.builder.limits.subgroup
            self.builder.add(Barrier.SUBGROUP if is_near else Barrier.BLOCK)

    def _updates(self, store: Store, scope: _Scope) -> list[Update]:
        masks = (
            self.values(store.mask, scope) if store.mask else itertools.repeat(self.builder.true)
        )
        owner, dtype = self.builder.is_first(scope.idle), self.memories[store.slot].dtype
        columns = self.indices(store.index, scope), self.values(store.value, scope), masks
        return [
            Update(index, value.to(dtype), element.live & owner & element.inside & mask)
            for element, index, value, mask in zip(scope.elements, *columns)
        ]

    def _stores(self, stores: Sequence[Store], scope: _Scope) -> None:
        by_slot: dict[int, list[Store]] = {}
        for store in stores:
            if store.partial:
                self._finish_partial(store, scope) if self.is_finishing else self._accumulate(
                    store, scope
                )
            else:
                by_slot.setdefault(store.slot, []).append(store)
        for slot, some in by_slot.items():
            # Stores that differ only by an offset cannot meet, so they may share vectors.
            kinds = {(s.index.affine.terms, s.combine) for s in some}
            is_apart = len(kinds) == 1 and len({s.index.affine.constant for s in some}) == len(some)
            for batch in [some] if is_apart else [[s] for s in some]:
                self._barrier(scope)
                columns = [self._updates(store, scope) for store in batch]
                self._store(slot, [x for row in zip(*columns) for x in row], batch[0], scope)

    def _store(self, slot: int, updates: list[Update], first: Store, scope: _Scope) -> None:
        schedule, memory = self.schedule, self.memories[slot]
        if not (first.combine and self.kernel.has_write_conflicts) or schedule.in_order:
            return accesses.store(self.builder, memory, updates, first.combine)
        # Neighbours along a variable on which only loaded indices depend may hit one element.
        apart, direct = len(updates), {atom for atom, _ in first.index.affine.terms}
        apart //= schedule.unroll
        for variable, size in schedule.tile.items():
            apart //= size
            if variable not in direct:
                break
        else:
            apart = 0
        distance = schedule.merge_distance
        accesses.store_atomically(self.builder, memory, updates, first.combine, apart, distance)

    def _split(self, path: Path) -> Split:
        return self.schedule.splits.get(path, Split())

    def _accumulate(self, store: Store, scope: _Scope) -> None:
        assert store.combine and not store.mask
        builder, memory = self.builder, self.accumulators[store, scope.path]
        terms: dict[Index, list[tuple[Node, Node]]] = {}
        for element, value in zip(scope.elements, self.values(store.value, scope)):
            terms.setdefault(element.place, []).append((element.live, value))
        for place, pairs in terms.items():
            (total,) = builder.read(memory, index := self.graph.as_node(place))
            for live, value in pairs:
                total = live.choose(builder.combined(store.combine, total, value), total)
            builder.write(memory, index, [total])

    def _finish_partial(self, store: Store, scope: _Scope) -> None:
        """Give this block's row of a partial slot the sum of its groups' accumulators."""
        assert store.combine
        builder, s, memory = self.builder, self.schedule, self.accumulators[store, scope.path]
        totals = [builder.read(memory, self.graph.as_node(x.place))[0] for x in scope.elements]
        totals = builder.all_reduce(store.combine, totals, 1, s.lanes)
        far = s.lanes * s.group_size
        totals = builder.all_reduce(store.combine, totals, far, s.block // far)
        owner = builder.is_first(scope.idle | s.block - 1 & ~((s.group_size - 1) * s.lanes))
        row = index_of(builder.block), self.kernel.slots[store.slot].size // self.kernel.chunks
        updates = [
            Update(combine([row, (index, 1)]), total, owner & element.inside)
            for element, index, total in zip(
                scope.elements, self.indices(store.index, scope), totals
            )
        ]
        accesses.store(builder, self.memories[store.slot], updates, None)

    def _keys(self, node: Node, scope: _Scope) -> list[object]:
        """For each element, what determines the node's value."""
        free = sorted(node.free, key=lambda variable: variable.number)
        return [(node, *(element.at[v] for v in free)) for element in scope.elements]

    def _tiles(self, number: Index, extent: int, size: int) -> list[tuple[Index, Node]]:
        """The values of a variable in its tile of that number, and whether each exists."""
        graph, count = self.graph, ceil_div(extent, size)
        inside = self.builder.true
        if number.high >= count:
            inside = graph.as_node(number) < count
            number = graph.as_index(graph.as_node(number).at_most(count - 1))
        values = [combine([(number, size)], k) for k in range(size)]
        return [
            (x, inside & (graph.as_node(x) < extent) if x.high >= extent else inside)
            for x in values
        ]

    def _loop(self, loop: Loop, scope: _Scope) -> None:
        builder, variable, path = self.builder, loop.variable, (*scope.path, loop.variable)
        threads, step, width, unroll = split = self._split(path)
        keys = {node: self._keys(node, scope) for node in loop.reductions}
        # Each new total, with the first element that needs it. An earlier loop may have found some.
        wanted: dict[object, tuple[Node, int]] = {}
        for node, own in keys.items():
            for number, key in enumerate(own):
                if key not in self.totals:
                    wanted.setdefault(key, (node, number))
        trips, idle = split.trips(variable.extent), scope.idle & ~((threads - 1) * step)

        def run(first: Index, count: int, totals: Sequence[Node]) -> list[Node]:
            own = []
            for trip in (first.shifted(k) for k in range(count)):
                number = combine([(trip, threads), (builder.rank(step, threads), 1)])
                tiles = self._tiles(number, variable.extent, width)
                own += [
                    (x, inside, combine([(trip, width)], k)) for k, (x, inside) in enumerate(tiles)
                ]
            elements = [
                _Element(
                    {**e.at, variable: x},
                    e.inside & inside,
                    e.live,
                    combine([(e.place, trips * width), (place, 1)]),
                )
                for e in scope.elements
                for x, inside, place in own
            ]
            inner = _Scope(elements, dict(scope.values), path, idle)
            self.run(loop.body, inner)
            terms = {
                node: list(zip(*(self.values(x, inner) for x in node.operands))) for node in keys
            }
            following = []
            for total, (node, number) in zip(totals, wanted.values()):
                for (_, inside, _), factors in zip(own, terms[node][number * len(own) :]):
                    if len(factors) == 2:
                        more = self.graph.apply(Op.FMA, *factors, total)
                    else:
                        more = builder.combined(node.combine, total, *factors)  # type: ignore[attr-defined]
                    total = inside.choose(more, total)
                following.append(total)
            return following

        has_stores = bool(stores_in(loop.body))
        if wanted or has_stores:
            if has_stores and threads > 1:
                self._barrier(scope)
            nodes = [node for node, _ in wanted.values()]
            totals = [self.graph.const(identity(x.combine, x.dtype), x.dtype) for x in nodes]  # type: ignore[attr-defined]
            iterations = trips // unroll if trips >= 2 * unroll else 0
            if iterations:
                known = dict(self.totals)
                totals = builder.loop(
                    iterations, totals, lambda k, x: run(combine([(k, unroll)]), unroll, x)
                )
                self.totals = known
            for first in range(iterations * unroll, trips, unroll):
                totals = run(Index(first), min(unroll, trips - first), totals)
            kinds = [(x.combine, x.dtype) for x in nodes]  # type: ignore[attr-defined]
            for kind in dict.fromkeys(kinds):
                own = {key: x for key, x, other in zip(wanted, totals, kinds) if other == kind}
                self.totals.update(
                    zip(own, builder.all_reduce(kind[0], list(own.values()), step, threads))
                )
            for key in wanted:  # here, since all threads must take part in the shuffles
                builder.emit([self.totals[key]])
        scope.values.update((node, [self.totals[key] for key in own]) for node, own in keys.items())

    def _sequential(self, loop: Loop, scope: _Scope) -> None:
        count, path, known = len(scope.elements), (*scope.path, loop.variable), dict(self.totals)
        apart = lambda nodes: [nodes[k : k + count] for k in range(0, len(nodes), count)]

        def step(number: Index, states: Sequence[Node]) -> list[Node]:
            elements = [e._replace(at={**e.at, loop.variable: number}) for e in scope.elements]
            inner = _Scope(elements, dict(scope.values), path, scope.idle)
            inner.values.update(zip((carry.state for carry in loop.carries), apart(states)))
            self.run(loop.body, inner)
            return [x for carry in loop.carries for x in self.values(carry.next, inner)]

        initial = [x for carry in loop.carries for x in self.values(carry.initial, scope)]
        extent = None if loop.is_while else loop.variable.extent
        results = self.builder.loop(extent, initial, step, self._split(path).unroll)
        scope.values.update(zip((carry.result for carry in loop.carries), apart(results)))
        self.totals = known

    def points(self, groups: Sequence[tuple[Index, Node]]) -> None:
        """Run the statements for the groups with these numbers, and whether each is live."""
        schedule, elements = self.schedule, []
        for number, live in groups:
            tiles: dict[LoopVar, Index] = dict.fromkeys(schedule.tile, ZERO)
            below = 1
            for variable, extent, stride in schedule.digits:
                digit = self.builder.digit(number, below, extent)
                tiles[variable] = combine([(tiles.get(variable, ZERO), 1), (digit, stride)])
                below *= extent
            choices = [self._tiles(x, v.extent, schedule.tile.get(v, 1)) for v, x in tiles.items()]
            for point in itertools.product(*choices):
                exists = functools.reduce(Node.__and__, (inside for _, inside in point), live)
                elements.append(
                    _Element(dict(zip(tiles, (x for x, _ in point))), self.builder.true, exists)
                )
        self.run(schedule.statements, _Scope(elements, {}, (), self._rank_bits))

    @property
    def _rank_bits(self) -> int:
        return (self.schedule.group_size - 1) * self.schedule.lanes

    def _grid(self) -> None:
        builder, graph, s = self.builder, self.graph, self.schedule
        per_block, far = s.groups_per_block, s.lanes * s.group_size
        local = combine(
            [(builder.rank(1, s.lanes), 1), (builder.rank(far, s.block // far), s.lanes)]
        )
        span = per_block * s.unroll
        start = combine([(index_of(builder.block), s.share or span)])
        stride = span if s.share else span * s.blocks
        # Threads that exchange nothing may leave early, and others by whole subgroups or blocks.
        together, leader = 1, local
        if s.group_size > 1 or s.merge_distance:
            together = builder.limits.subgroup if far <= builder.limits.subgroup else s.block
            leader = combine(
                [(builder.rank(together, s.block // together), together // s.group_size)]
            )
        left = s.groups - graph.as_node(start)
        left = left.at_most(s.share) if s.share else left

        def run(round: Index, _: object = ()) -> list[Node]:
            groups = []
            for k in range(s.unroll):
                offset = combine([(round, stride), (local, 1)], k * per_block)
                number, live = combine([(start, 1), (offset, 1)]), builder.true
                if number.high >= s.groups or s.share and offset.high >= s.share:
                    if k or together > 1:
                        live = graph.as_node(offset) < left
                    number = graph.as_index(graph.as_node(number).at_most(s.groups - 1))
                groups.append((number, live))
            self.points(groups)
            return []

        mine = left - graph.as_node(leader)
        if s.rounds > 1:
            count = graph.apply(
                Op.QUOT, (mine + (stride - 1)).at_least(0), graph.const(stride, INDEX)
            )
            builder.loop(count.at_most(s.rounds), [], run)
        else:
            with builder.only_if(mine > 0):
                run(ZERO)

    def _each_shared(self, memory: Memory, act: Callable[[Node, Node], None]) -> None:
        """Share out the elements of an array among the block's threads: `act(index, inside)`."""

        def step(trip: Index, _: object) -> list[Node]:
            number = combine([(trip, self.schedule.block), (index_of(self.builder.thread), 1)])
            ((index, inside),) = self._tiles(number, memory.size, 1)
            act(self.graph.as_node(index), inside)
            return []

        self.builder.loop(ceil_div(memory.size, self.schedule.block), [], step)

    def _start_accumulators(self, statements: Sequence[Statement], path: Path, count: int) -> None:
        for s in statements:
            if isinstance(s, Loop):
                split = self._split((*path, s.variable))
                own = split.trips(s.variable.extent) * split.width
                self._start_accumulators(s.body, (*path, s.variable), count * own)
            elif isinstance(s, Store) and s.partial and s.combine:
                memory = self.accumulators[s, path] = self.builder.allocate(
                    Space.PRIVATE, s.value.dtype, count
                )
                start = self.graph.const(identity(s.combine, memory.dtype), memory.dtype)
                for k in range(count):
                    self.builder.write(memory, self.graph.const(k, INDEX), [start])

    def lower(self) -> None:
        builder, outputs = self.builder, list(self.memories)
        self._start_accumulators(self.schedule.statements, (), 1)
        # Privatization: a block's conflicting stores combine in shared memory, then in global.
        for slot, (op, dtype) in self.schedule.private.items():
            copy = self.memories[slot] = builder.allocate(Space.SHARED, dtype, outputs[slot].size)
            start = self.graph.const(
                -0.0 if op == Op.ADD and dtype in FLOATING else identity(op, dtype), dtype
            )
            self._each_shared(copy, lambda k, inside: builder.write(copy, k, [start], inside))  # noqa: B023
            builder.add(Barrier.BLOCK)
        self._grid()
        for slot, (op, _) in self.schedule.private.items():
            builder.add(Barrier.BLOCK)
            self._each_shared(
                self.memories[slot],
                functools.partial(self._flush, self.memories[slot], outputs[slot], op),
            )
        self.is_finishing, self.has_hazards = True, False
        for store, path in self.accumulators:
            needed = reachable([store.index])
            body: list[Statement] = [x for x in needed if x.op not in (Op.CONST, Op.VARIABLE)]
            body.append(store)
            for variable in reversed(path):
                body = [Loop(variable, body)]
            self.run(
                body, _Scope([_Element({}, builder.true, builder.true)], {}, (), self._rank_bits)
            )

    def _flush(self, copy: Memory, output: Memory, op: Op, index: Node, inside: Node) -> None:
        (value,) = self.builder.read(copy, index)
        self.builder.write(output, index, [value.to(output.dtype)], inside, op)


def slot_memories(kernel: Kernel) -> list[Memory]:
    return [Memory(Space.GLOBAL, k, slot.dtype, slot.size) for k, slot in enumerate(kernel.slots)]


def lower(kernel: Kernel, schedule: Schedule, limits: Limits, overwrites: bool) -> ir.GpuKernel:
    """`overwrites` says whether a launch may give a stored slot the memory of a loaded one."""
    builder = Builder(limits, schedule.blocks, schedule.block)
    Lowering(builder, kernel, schedule, slot_memories(kernel), overwrites).lower()
    return builder.finish(kernel.slots, schedule.min_blocks)


def lower_epilogue(
    kernel: Kernel, limits: Limits, given: int, width: int
) -> tuple[Sequence[ir.Statement], Node, Sequence[Node]]:
    """What a pointwise kernel does at `width` adjacent points, with its loads from the slot `given`
    replaced. Returns the statements, the number of that tile, and the replacements."""
    builder, last = Builder(limits, 1, 1), kernel.grid[-1]
    digits = [Digit(v, v.extent // (width if v is last else 1)) for v in reversed(kernel.grid)]
    schedule = Schedule(kernel.statements, digits, 1, 1, {last: width})
    number = builder.given(INDEX)
    number.low, number.high = 0, schedule.groups - 1
    values = [builder.given(kernel.slots[given].dtype) for _ in range(width)]
    lowering = Lowering(builder, kernel, schedule, slot_memories(kernel), False, {given: values})
    lowering.points([(index_of(number), builder.true)])
    return builder.finish(kernel.slots).body, number, values

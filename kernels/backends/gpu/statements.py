"""Lowering the statements of the loop IR, under a schedule, to the GPU IR.

Each statement is evaluated for all of the thread's elements, in a new graph whose variables are
the thread's indices and counters. Hash-consing then shares whatever the elements have in common.
Threads beyond the end of the grid or of a loop repeat its last tile and discard their results, so
that every thread reaches every barrier.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from functrace.core.dtypes import float32
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu import accesses, ir
from functrace.kernels.backends.gpu.accesses import Update
from functrace.kernels.backends.gpu.builder import Builder
from functrace.kernels.backends.gpu.ir import Barrier, Memory
from functrace.kernels.backends.gpu.schedule import Path, Schedule, Split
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
    Reduce,
)
from functrace.primitives.reductions import identity

_QUOTIENTS = 8  # that share one test of their range

T = TypeVar("T")
Total = tuple[Reduce, int]  # a reduction, and the first element that needs this value of it


class Point(NamedTuple):
    """One of the points, of the grid and of the enclosing loops, that a thread handles together."""

    at: Mapping[LoopVar, Index]
    inside: Node  # that it is no repetition, in any of the loops
    live: Node  # nor in the grid
    place: Index = ZERO  # among the thread's accumulators for a partial store


class Scope(NamedTuple):
    elements: Sequence[Point]
    # For each element; or for each of an enclosing scope, which covers several consecutive ones.
    values: dict[Node, Sequence[Node]]
    path: Path = ()
    idle: int = 0  # the bits of the thread's index in which threads that do the same differ


def _spread(items: Sequence[T], count: int) -> Sequence[T]:
    return items if len(items) == count else [x for x in items for _ in range(count // len(items))]


def is_affine(node: Node) -> bool:
    """Whether it is index arithmetic, which is done only where an address or a test needs it."""
    return node.dtype == INDEX and node.affine.terms != ((node, 1),)


class Binding(NamedTuple):
    """Where a slot lies: its element k is at `k - origin`."""

    memory: Memory
    origin: Index = ZERO

    def locate(self, index: Index) -> Index:
        return index if self.origin is ZERO else combine([(index, 1), (self.origin, -1)])


def tile_of(builder: Builder, number: Index, extent: int, size: int) -> list[tuple[Index, Node]]:
    """The values of a variable in its tile of that number, and whether each exists."""
    graph, count, inside = builder.graph, ceil_div(extent, size), builder.true
    if number.high >= count:
        inside = graph.as_node(number) < count
        number = graph.as_index(graph.as_node(number).at_most(count - 1))
    values = [combine([(number, size)], k) for k in range(size)]
    within = lambda x: graph.as_index(graph.as_node(x).at_most(extent - 1)) if builder.clamps else x
    return [
        (within(x), inside & (graph.as_node(x) < extent)) if x.high >= extent else (x, inside)
        for x in values
    ]


class Lowering:
    """`overwrites` says whether a stored slot may have the memory of a loaded one. A slot in
    `given` has no memory, but those values, for the elements in turn."""

    def __init__(
        self,
        builder: Builder,
        kernel: Kernel,
        schedule: Schedule,
        bindings: Mapping[int, Binding],
        overwrites: bool,
        given: Mapping[int, Sequence[Node]],
    ) -> None:
        self.builder, self.graph = builder, builder.graph
        self.kernel, self.schedule = kernel, schedule
        self.bindings, self.given = dict(bindings), given
        self.accumulators: dict[tuple[Store, Path], Memory] = {}
        self.totals: dict[object, Node] = {}  # of reductions, by `_keys`
        self.is_finishing = False
        stored = [s.slot for s in stores_in(schedule.statements) if not s.partial]
        # One thread of a group must not overwrite what another has yet to read or write.
        self.has_hazards = overwrites or len(set(stored)) < len(stored)

    def indices(self, node: Node, scope: Scope) -> Sequence[Index]:
        parts = [(self._atom(atom, scope), k) for atom, k in node.affine.terms if k]
        points = list(zip(*(indices for indices, _ in parts))) or [()] * len(scope.elements)
        factors, constant = [k for _, k in parts], node.affine.constant
        known = {point: combine(zip(point, factors), constant) for point in set(points)}
        return [known[point] for point in points]

    def _atom(self, atom: Node, scope: Scope) -> Sequence[Index]:
        if isinstance(atom, LoopVar):
            return [element.at[atom] for element in scope.elements]
        return _spread(list(map(self.graph.as_index, scope.values[atom])), len(scope.elements))

    def values(self, node: Node, scope: Scope) -> Sequence[Node]:
        if isinstance(node, Const):
            return [self.graph.const(node.value, node.dtype)] * len(scope.elements)
        if node not in scope.values:
            scope.values[node] = list(map(self.graph.as_node, self.indices(node, scope)))
        return _spread(scope.values[node], len(scope.elements))

    def run(self, statements: Sequence[Statement], scope: Scope) -> None:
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

    def _compute(self, node: Node, scope: Scope) -> Sequence[Node]:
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

    def _load(self, loads: Sequence[Load], scope: Scope) -> None:
        if not loads:
            return
        slot, count = loads[0].slot, len(scope.elements)
        if slot in self.given:
            scope.values.update(dict.fromkeys(loads, self.given[slot]))
            return
        memory = self.bindings[slot].memory
        first = list(map(self.bindings[slot].locate, self.indices(loads[0].index, scope)))
        shifts = [s.index.affine.constant - loads[0].index.affine.constant for s in loads]
        indices = [index.shifted(shift) for shift in shifts for index in first]
        values = accesses.load(self.builder, memory, indices, (self, slot))
        for k, (index, value) in enumerate(zip(indices, values)):
            vector = value.operands[0] if isinstance(value, ir.Element) else None
            is_ragged = isinstance(vector, ir.Read) and memory.size % vector.width
            if is_ragged and len(loads[k // count].operands) > 1:  # a masked load must give 0
                values[k] = (self.graph.as_node(index) < memory.size).choose(value, 0)
        scope.values.update((s, values[k * count : (k + 1) * count]) for k, s in enumerate(loads))

    def _barrier(self, scope: Scope) -> None:
        if self.has_hazards and scope.idle:
            is_near = scope.idle < self.builder.limits.subgroup
            self.builder.add(Barrier.SUBGROUP if is_near else Barrier.BLOCK)

    def _updates(self, store: Store, scope: Scope) -> list[Update]:
        masks = (
            self.values(store.mask, scope) if store.mask else itertools.repeat(self.builder.true)
        )
        owner, binding = self.builder.is_first(scope.idle), self.bindings[store.slot]
        columns = self.indices(store.index, scope), self.values(store.value, scope), masks
        return [
            Update(
                binding.locate(index),
                value.to(binding.memory.dtype),
                e.live & owner & e.inside & mask,
            )
            for e, index, value, mask in zip(scope.elements, *columns)
        ]

    def _stores(self, stores: Sequence[Store], scope: Scope) -> None:
        by_slot: dict[int, list[Store]] = {}
        for store in stores:
            if store.partial:
                (self._finish_partial if self.is_finishing else self._accumulate)(store, scope)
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

    def _store(self, slot: int, updates: list[Update], first: Store, scope: Scope) -> None:
        schedule, memory = self.schedule, self.bindings[slot].memory
        if not (first.combine and self.kernel.has_write_conflicts) or schedule.in_order:
            return accesses.store(self.builder, memory, updates, first.combine)
        apart, distance = self._neighbours_apart(first, len(updates)), schedule.merge_distance
        accesses.store_atomically(self.builder, memory, updates, first.combine, apart, distance)

    def _neighbours_apart(self, store: Store, count: int) -> int:
        """How far apart, among a thread's `count` updates, lie those that may hit one element: the
        neighbours along a variable that only decides loaded indices. 0 if its tile has none."""
        apart, direct = count // self.schedule.unroll, dict(store.index.affine.terms)
        for variable, size in self.schedule.tile.items():
            apart //= size
            if variable not in direct:
                return apart
        return 0

    def split(self, path: Path) -> Split:
        return self.schedule.splits.get(path, Split())

    def _accumulate(self, store: Store, scope: Scope) -> None:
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

    def _finish_partial(self, store: Store, scope: Scope) -> None:
        """Give this block's row of a partial slot the sum of its groups' accumulators."""
        assert store.combine
        builder, s, memory = self.builder, self.schedule, self.accumulators[store, scope.path]
        totals = [builder.read(memory, self.graph.as_node(x.place))[0] for x in scope.elements]
        totals = builder.all_reduce(store.combine, totals, 1, s.lanes)
        far = s.lanes * s.group_size
        totals = builder.all_reduce(store.combine, totals, far, s.block // far)
        group_bits = (s.block - 1) & ~s.rank_bits  # the block's first group writes for all
        owner = builder.is_first(scope.idle | group_bits)
        memory, chunks = self.bindings[store.slot].memory, self.kernel.chunks
        rest = self.graph.const(identity(store.combine, memory.dtype), memory.dtype)
        for first in range(0, chunks, s.blocks):  # with too few blocks, the other rows add nothing
            row = index_of(builder.block).shifted(first)
            mine = owner & (self.graph.as_node(row) < chunks)
            updates = [
                Update(
                    combine([(row, memory.size // chunks), (index, 1)]),
                    rest if first else x,
                    mine & e.inside,
                )
                for e, index, x in zip(scope.elements, self.indices(store.index, scope), totals)
            ]
            accesses.store(builder, memory, updates, None)

    def _keys(self, node: Node, scope: Scope) -> list[object]:
        """For each element, what determines the node's value."""
        free = sorted(node.free, key=lambda variable: variable.number)
        return [(node, *(element.at[v] for v in free)) for element in scope.elements]

    def _trips(
        self,
        loop: Loop,
        scope: Scope,
        wanted: Iterable[Total],
        first: Index,
        count: int,
        totals: Sequence[Node],
    ) -> list[Node]:
        """Run `count` trips of a loop together, and return the totals with their terms."""
        builder, variable, path = self.builder, loop.variable, (*scope.path, loop.variable)
        threads, step, width, _ = split = self.split(path)
        own, places = [], split.trips(variable.extent) * width
        for trip in (first.shifted(k) for k in range(count)):
            number = combine([(trip, threads), (builder.rank(step, threads), 1)])
            for k, (x, inside) in enumerate(tile_of(builder, number, variable.extent, width)):
                own.append((x, inside, combine([(trip, width)], k)))
        elements = [
            Point(
                {**e.at, variable: x},
                e.inside & inside,
                e.live,
                combine([(e.place, places), (k, 1)]),
            )
            for e in scope.elements
            for x, inside, k in own
        ]
        inner = Scope(elements, dict(scope.values), path, scope.idle & ~((threads - 1) * step))
        self.run(loop.body, inner)
        terms = {x: [*zip(*(self.values(y, inner) for y in x.operands))] for x in loop.reductions}
        following = []
        for total, (node, element) in zip(totals, wanted):
            pairs = zip((inside for _, inside, _ in own), terms[node][element * len(own) :])
            for inside, run in itertools.groupby(pairs, lambda pair: pair[0]):
                more = total
                for _, factors in run:
                    if len(factors) == 2:
                        more = self.graph.apply(Op.FMA, *factors, more)
                    else:
                        more = builder.combined(node.combine, more, *factors)
                total = inside.choose(more, total)
            following.append(total)
        return following

    def _all_trips(self, loop: Loop, scope: Scope, wanted: Mapping[object, Total]) -> None:
        """Run a loop, and note the `wanted` totals, which all the threads that share it get."""
        builder, split = self.builder, self.split((*scope.path, loop.variable))
        run = functools.partial(self._trips, loop, scope, wanted.values())
        kinds = [(node.combine, node.dtype) for node, _ in wanted.values()]
        totals = [self.graph.const(identity(op, dtype), dtype) for op, dtype in kinds]
        trips, unroll = split.trips(loop.variable.extent), split.unroll
        iterations = trips // unroll if trips >= 2 * unroll else 0
        if iterations:
            known, step = dict(self.totals), lambda k, x: run(combine([(k, unroll)]), unroll, x)
            totals, self.totals = builder.loop(iterations, totals, step), known
        for first in range(iterations * unroll, trips, unroll):
            totals = run(Index(first), min(unroll, trips - first), totals)
        for kind in dict.fromkeys(kinds):
            alike = {key: x for key, x, other in zip(wanted, totals, kinds) if other == kind}
            reduced = builder.all_reduce(kind[0], list(alike.values()), split.step, split.threads)
            self.totals.update(zip(alike, reduced))
        for key in wanted:  # here, since all threads must take part in the shuffles
            builder.emit([self.totals[key]])

    def _loop(self, loop: Loop, scope: Scope) -> None:
        keys = {node: self._keys(node, scope) for node in loop.reductions}
        wanted: dict[object, Total] = {}  # an earlier loop may have found some
        for node, own in keys.items():
            for element, key in enumerate(own):
                if key not in self.totals:
                    wanted.setdefault(key, (node, element))
        has_stores = bool(stores_in(loop.body))
        if has_stores and self.split((*scope.path, loop.variable)).threads > 1:
            self._barrier(scope)
        if wanted or has_stores:
            self._all_trips(loop, scope, wanted)
        scope.values.update((node, [self.totals[key] for key in own]) for node, own in keys.items())

    def _sequential(self, loop: Loop, scope: Scope) -> None:
        count, path, known = len(scope.elements), (*scope.path, loop.variable), dict(self.totals)
        apart = lambda nodes: [nodes[k : k + count] for k in range(0, len(nodes), count)]

        def step(number: Index, states: Sequence[Node]) -> list[Node]:
            elements = [e._replace(at={**e.at, loop.variable: number}) for e in scope.elements]
            inner = Scope(elements, dict(scope.values), path, scope.idle)
            inner.values.update(zip((carry.state for carry in loop.carries), apart(states)))
            self.run(loop.body, inner)
            return [x for carry in loop.carries for x in self.values(carry.next, inner)]

        initial = [x for carry in loop.carries for x in self.values(carry.initial, scope)]
        if loop.is_while:  # a repeated point may have been overwritten, by data that never ends it
            initial[:count] = [x & e.live for x, e in zip(initial, scope.elements)]
        extent = None if loop.is_while else loop.variable.extent
        results = self.builder.loop(extent, initial, step, self.split(path).unroll)
        scope.values.update(zip((carry.result for carry in loop.carries), apart(results)))
        self.totals = known

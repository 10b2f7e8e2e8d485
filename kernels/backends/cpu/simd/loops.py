"""The statements within a kernel's grid point, loops included, as LLVM IR."""

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.core.dtypes import BOOL, float32
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import arithmetic, literal, stored_element_of
from functrace.kernels.backends.cpu.schedule.cost_model import MAX_SHUFFLED_STRIDE
from functrace.kernels.backends.cpu.schedule.peel_and_tile import Boundary, boundaries_of
from functrace.kernels.backends.cpu.schedule.predicates import Predicate, needed_when
from functrace.kernels.backends.cpu.schedule.row_cache import CachedRows, reads_of, with_cached_rows
from functrace.kernels.backends.cpu.schedule.vectorize import MAX_RUN, VectorPlan
from functrace.kernels.backends.cpu.simd.memory import MemoryEmitter
from functrace.kernels.backends.cpu.simd.outlining import call_maths, call_totals, outlined
from functrace.kernels.backends.cpu.simd.values import VectorLoop
from functrace.kernels.backends.cpu.threads.pool import poll_now_and_then
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.ir.scalar import INDEX, Const, Load, LoopVar, Node, Op, Reduce, stride
from functrace.kernels.ir.sizes import is_always, varies
from functrace.primitives.reductions import identity

_MAX_BYTES_PER_LANE = 4 << 10  # of cached rows, where each lane has its own
_LONG_BODY = 20  # statements, beside which finding the start of a vector costs nothing
_BLOCK = 1024  # terms that one accumulator adds, of a sum that is too long for it
_MAX_REPEATED = 0.04  # of a loop's work


def _is_float32_sum(node: Reduce) -> bool:
    return node.combine == Op.ADD and node.dtype == float32


def _pieces(f: Function, x: Value, lanes: int) -> list[Value]:
    if x.lanes == lanes:
        return [x]
    return [f.shuffle(x, range(first, first + lanes)) for first in range(0, x.lanes, lanes)]


def _atoms(node: Node) -> list[Node]:
    return [atom for atom, _ in node.affine.terms] if node.dtype == INDEX else []


def _sources(node: Node) -> Sequence[Node]:
    """What its code reads. That of a gather takes the terms of its index apart."""
    return [*node.operands, *_atoms(node.index)] if isinstance(node, Load) else node.operands


def _has_gathers(statements: Sequence[Statement], variable: LoopVar) -> bool:
    steps = (stride(s.index, variable) for s in statements if isinstance(s, (Load, Store)))
    return any(step is None or not -1 <= step <= MAX_SHUFFLED_STRIDE for step in steps)


def _hoisted_flags(kernel: Kernel) -> set[Node]:
    """The conditions that are used in a loop inside the one that computes them."""
    users = (s for s in walk(kernel.statements) if isinstance(s, Node))
    return {x for s in users for x in s.operands[:2] if x.dtype in BOOL and x.free != s.free}


class LoopEmitter(MemoryEmitter):
    def __init__(
        self,
        f: Function,
        kernel: Kernel,
        vector_bytes: int,
        slots: Sequence[Value],
        context: Value,
        in_place: bool,
        runs: int,
    ) -> None:
        shorter, self.cached, size = with_cached_rows(kernel)
        self.plan = VectorPlan(shorter, vector_bytes, runs)
        if self.plan.vectorizes_outer and size > _MAX_BYTES_PER_LANE:
            shorter, self.cached, self.plan = kernel, {}, VectorPlan(kernel, vector_bytes, runs)
        super().__init__(f, shorter, slots)
        f.mask_element = f"i{8 * vector_bytes // self.plan.native}" if vector_bytes < 64 else ""
        # A cached row may stand in for a part of an expansion, and then the argument is missing.
        self.outlined, self.unneeded = ({}, set()) if self.cached else outlined(shorter)
        self.in_place, self.hoisted = in_place, _hoisted_flags(shorter)
        self.context = context
        self.rows: dict[Node, Value] = {}  # where each cached value's row now is
        # In a loop that runs per lane: which, of how many.
        self.lane: tuple[Value, int] | None = None

    def run(
        self,
        statements: Sequence[Statement],
        found: Mapping[Any, Value] = {},
        wanted: Sequence[Node] | None = None,
    ) -> None:
        """The values in `found` need not be computed. If later code reads only those `wanted`,
        others may be skipped."""
        self.values.update(found)
        stores = [s for s in statements if isinstance(s, Store)]
        rest = [
            s
            for s in statements
            if isinstance(s, Loop) or not isinstance(s, Store) and s not in found
        ]
        predicates = {}
        is_flat = not self.outlined and not any(isinstance(s, Loop) for s in rest)
        if wanted is not None and self.vectors and is_flat:
            predicates = needed_when(statements, wanted, self._is_uniform)
        if predicates:
            self._run_predicated(rest, predicates, [*(wanted or ()), *reads_of(stores)])
        else:
            for s in rest:
                self._statement(s)
        for store in self._store_interleaved(stores):
            self._store(store)

    def _statement(self, s: Node | Loop) -> None:
        if isinstance(s, Loop):
            (self._sequential_loop if s.sequential else self._loop)(s)
        elif s in self.outlined:
            name, (x,) = self.outlined[s]
            self.values[s] = call_maths(self.f, name, x.dtype, self.value(x))
        elif s not in self.unneeded:
            self.values[s] = self._load(s) if isinstance(s, Load) else self._compute(s)
            if s.dtype in BOOL and s in self.hoisted:
                self.f.keep_as_mask(self.values[s])

    def _is_uniform(self, condition: Node) -> bool:
        return not isinstance(condition, Const) and not self._is_vector(condition)

    def _run_predicated(
        self, nodes: Sequence[Any], predicates: Mapping[Node, Predicate], wanted: Sequence[Node]
    ) -> None:
        """Nodes wait until another needs them, so that those of one predicate share a branch."""
        waiting: dict[Predicate, dict[Node, None]] = {}
        readers = collections.Counter(x for node in nodes for x in _sources(node))
        readers.update(x for node in wanted for x in (node, *_atoms(node)))

        def release(predicate: Predicate) -> None:
            group = waiting.pop(predicate)
            within = collections.Counter(x for node in group for x in _sources(node))
            self._run_if(predicate, list(group), [x for x in group if readers[x] > within[x]])

        for node in nodes:
            own = predicates.get(node)
            for x in _sources(node):
                if (other := predicates.get(x)) and other != own and x in waiting.get(other, ()):
                    release(other)
            if own:
                waiting.setdefault(own, {})[node] = None
            else:
                self._statement(node)
        for predicate in list(waiting):
            release(predicate)

    def _run_if(self, predicate: Predicate, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        """The `results` are zeros if the predicate fails."""
        f, decided = self.f, self.decided
        terms = sorted(
            (x for x in predicate if decided.get(x[0]) != x[1]), key=lambda x: x[0].number
        )
        made: list[Value] = []

        def compute() -> Sequence[Value]:
            self.decided = decided | dict(terms)
            for node in nodes:
                self._statement(node)
            self.decided = decided
            made.extend(self.values[x] for x in results)
            return made

        if not terms:
            compute()
            return
        flags = (f.binary("icmp eq", self._first_lane(x), value) for x, value in terms)
        holds = functools.reduce(functools.partial(f.binary, "and"), flags)
        zeros = lambda: [constant(0, x.element, x.lanes) for x in made]
        self.values.update(zip(results, f.either(holds, compute, zeros)))

    def _as_vectors(
        self,
        vectors: VectorLoop,
        start: Value,
        body: Callable[..., Sequence[Value]],
        *carried: Value,
    ) -> Sequence[Value]:
        self.vectors, self.values[vectors.variable] = vectors, start
        results = body(*carried)
        self.vectors = None
        return results

    def _may_repeat(self, statements: Sequence[Statement]) -> bool:
        """Whether running an iteration of these a second time changes nothing."""
        inner = list(walk(statements))
        if self.in_place or self.kernel.has_write_conflicts or not inner:
            return False
        # The order of a per-lane reduction depends on the lane, and may show in a zero's sign.
        is_plain = self.plan.per_lane.isdisjoint(map(id, inner))
        return is_plain and not any(isinstance(s, Store) and s.combine for s in inner)

    def _overlaps(self, variable: LoopVar, lanes: int, statements: Sequence[Statement]) -> bool:
        """Whether a loop's last vector should step back to end with the loop, and so repeat some
        iterations. That saves a second copy of `statements`."""
        extent, native, inner = variable.extent, self.plan.native, list(walk(statements))
        if len(inner) < _LONG_BODY or is_always(extent % lanes, 0):
            return False
        if extent < lanes or varies(extent):  # a mask that varies skips nothing
            return extent >= lanes
        # A copy skips idle registers, and the idle lanes of gathers and scatters.
        has_carries = any(isinstance(s, Loop) and s.sequential for s in inner)
        skipped, counts_lanes = -extent % lanes, _has_gathers(inner, variable) and not has_carries
        return _MAX_REPEATED * extent >= (skipped if counts_lanes else skipped - skipped % native)

    def _strip_mined(
        self,
        variable: LoopVar,
        lanes: int,
        statements: Sequence[Statement],
        body: Callable[..., Sequence[Value]],
        *carried: Value,
        repeatable: Sequence[Statement] = (),
        span: tuple[Value, Value] | None = None,
        reductions: Sequence[Reduce] = (),
    ) -> Sequence[Value]:
        """`carried = body(*carried)`, which runs `statements`, for each value of `variable`, or
        those in a `span`: whole vectors, then a tail. That may overlap the last of them, if all
        that `body` runs is given as `repeatable`. `carried` starts the `reductions`."""
        f, may_repeat = self.f, lanes > 0 and self._may_repeat(repeatable)
        overlaps = may_repeat and self._overlaps(variable, lanes, repeatable)
        rest = variable.extent % lanes if lanes and not overlaps else 0
        whole = variable.extent - rest
        peels = lanes and (varies(whole) or whole >= 4 * lanes)
        boundaries = boundaries_of(statements, variable) if peels else []
        low, high = self._interior(boundaries, variable, lanes)

        def iteration(at: Value, *carried: Value) -> Sequence[Value]:
            def given(decided: dict[Node, bool]) -> Sequence[Value]:
                self.decided = decided
                results = self._as_vectors(VectorLoop(variable, lanes, lanes), at, body, *carried)
                self.decided = {}
                return results

            if not lanes:
                self.values[variable] = at
                return body(*carried)
            at = f.least(at, variable.extent - lanes) if overlaps else at
            if not boundaries:
                return given({})
            inside = f.binary("and", f.binary("icmp sge", at, low), f.binary("icmp sle", at, high))
            interior = {boundary.condition: boundary.interior for boundary in boundaries}
            return f.either(inside, lambda: given(interior), lambda: given({}))

        def vectors() -> Sequence[Value]:
            if span:
                with f.when(f.binary("icmp slt", span[0], whole)):
                    f.loop(span[0], f.least(span[1], whole), lanes, iteration)
                return ()
            if is_always(whole, lanes):
                return iteration(constant(0), *carried)
            step = lanes or 1
            if not any(map(_is_float32_sum, reductions)) or whole <= MAX_RUN * step:
                return f.loop(0, whole, step, iteration, *carried)

            def block(start: Value, *totals: Value) -> Sequence[Value]:
                stop = f.least(f.binary("add", start, _BLOCK * step), whole)
                terms = zip(reductions, totals, f.loop(start, stop, step, iteration, *carried))
                return [arithmetic(f, node.combine, node.dtype, a, b) for node, a, b in terms]

            return f.loop(0, whole, _BLOCK * step, block, *carried)

        def tail() -> Sequence[Value]:
            start, width, active = whole, lanes, rest
            if carried and not varies(rest):
                width = max(1 << int(rest - 1).bit_length(), *(x.lanes for x in carried))
            elif not varies(rest):
                inner, is_tiled = list(walk(repeatable)), self.plan.transpose is not None
                if not is_tiled and self.plan.per_lane.isdisjoint(map(id, inner)):
                    width = min(lanes, max(1 << int(rest - 1).bit_length(), self.plan.native // 2))
                if may_repeat and whole and not _has_gathers(inner, variable):
                    start, active = variable.extent - width, width
            last = VectorLoop(variable, width, active)
            run = lambda: self._as_vectors(last, constant(start), body, *results)
            return f.changed_if(f.binary("icmp sgt", span[1], whole), (), run) if span else run()

        results = f.unless_zero(whole, vectors, carried)
        return f.unless_zero(rest, tail, results)

    def _interior(
        self, boundaries: Sequence[Boundary], variable: LoopVar, lanes: int
    ) -> tuple[Value, Value]:
        """The first and last starts of a vector in which every boundary has its interior value."""
        f, low, high = self.f, constant(0), constant(variable.extent)
        self.values[variable] = constant(0)
        for boundary in boundaries:
            margin, step = self._affine(boundary.margin), boundary.margin.coefficient(variable)
            failing = f.binary("icmp slt", margin, 0)
            if step > 0:
                start = f.binary("sdiv", f.binary("sub", step - 1, margin), step)
                low = f.intrinsic("smax", low, start)
            else:
                end = f.binary("sub", f.binary("sdiv", margin, -step), lanes - 1) if step else high
                high = f.intrinsic("smin", high, f.select(failing, constant(-1), end))
        return low, high

    def _loop(self, loop: Loop) -> None:
        if id(loop) in self.plan.per_lane:
            return self._per_lane(loop)
        own = self.plan.lanes.get(id(loop), 0)
        for node, total in zip(loop.reductions, self._totals(loop, own)):
            self.values[node] = self._horizontal(node.combine, node.dtype, total) if own else total

    def _totals(self, loop: Loop, own: int) -> Sequence[Value]:
        """Run a loop with `own` lanes, if any, each of which has a part of every reduction."""
        f, outer = self.f, self.vectors
        writes, reads = self.cached.get(id(loop), CachedRows([], []))
        lane, copies = self.lane or (constant(0), 1)
        length = loop.variable.extent + 4 * self.plan.native  # a last vector may overrun the end

        def width(node: Node) -> int:
            if own and self.vectors:  # a tail may be narrower
                return self.vectors.lanes
            return outer.lanes if outer and outer.variable in node.free else own

        def place(node: Node) -> Value:
            at = f.affine((self.values[loop.variable], outer.lanes if outer else 1), (lane, length))
            return f.at(self.rows[node], stored_element_of(node.dtype), at)

        def accumulate(node: Reduce, total: Value) -> Value:
            lanes = self.vectors.lanes if self.vectors and own else total.lanes
            active = self._in_range() if own else None
            operands = [_pieces(f, self.value(x, lanes), total.lanes) for x in node.operands]
            masks = _pieces(f, active, total.lanes) if active else []
            for terms, mask in itertools.zip_longest(zip(*operands), masks):
                if len(terms) == 2:
                    new = f.intrinsic("fma", *terms, total)
                else:
                    new = arithmetic(f, node.combine, node.dtype, total, *terms)
                total = f.select(mask, new, total) if mask else new
            return total

        def body(*totals: Value) -> Sequence[Value]:
            found = {x: self._read(place(x), x.dtype, width(x)) for x in reads}
            wanted = [*writes, *(x for node in loop.reductions for x in node.operands)]
            self.run(loop.body, found, wanted)
            for x in writes:
                f.store(place(x), self.value(x, width(x)))
            return list(map(accumulate, loop.reductions, totals))

        for x in writes:
            count = length * (outer.lanes if outer else copies)
            self.rows[x] = f.allocate(stored_element_of(x.dtype), count)
        summed = lambda node: self.plan.sum_lanes[id(loop)] if own else width(node)
        starts = [
            literal(identity(r.combine, r.dtype), r.dtype, summed(r)) for r in loop.reductions
        ]
        repeatable = () if starts else loop.body
        return self._strip_mined(
            loop.variable,
            own,
            loop.body,
            body,
            *starts,
            repeatable=repeatable,
            reductions=loop.reductions,
        )

    def _per_lane(self, loop: Loop) -> None:
        """Run a loop once for each lane, and then finish all their reductions at once."""
        f, outer, values, own = self.f, self.vectors, self.values, self.plan.sum_lanes[id(loop)]
        assert outer
        inside = {*self.cached.get(id(loop), CachedRows([], [])).reads, loop.variable}
        inside.update(s for s in loop.body if isinstance(s, Node))
        read = dict.fromkeys([outer.variable, *reads_of([loop])])
        steps = {x: step for x in read if x not in inside and (step := self._step(x)) != 0}
        spilled = {x: self._spilled(x.dtype, values[x]) for x in steps if values[x].lanes}
        parts = [f.allocate(stored_element_of(r.dtype), outer.lanes * own) for r in loop.reductions]

        def part(node: Node, row: Value, lane: Value) -> Value:
            return f.at(row, stored_element_of(node.dtype), f.affine((lane, own)))

        def one_lane(lane: Value) -> None:
            self.values, self.vectors, self.lane = dict(values), None, (lane, outer.lanes)
            for x, step in steps.items():
                if x in spilled:
                    place = f.at(spilled[x], stored_element_of(x.dtype), lane)
                    self.values[x] = self._read(place, x.dtype)
                else:
                    moved, element = f.affine((lane, step or 0)), values[x].element
                    moved = moved if element == "i64" else f.cast("trunc", moved, element)
                    self.values[x] = f.binary("add", values[x], moved)
            for node, row, total in zip(
                loop.reductions, parts, self._totals(loop, self.plan.lanes[id(loop)])
            ):
                self._write(part(node, row, lane), node.dtype, total)

        f.loop(0, outer.active, 1, one_lane)
        self.values, self.vectors, self.lane = values, outer, None
        for node, row in zip(loop.reductions, parts):
            # Idle lanes may as well total what is left on the stack.
            rows = outer._replace(active=outer.lanes) if varies(outer.active) else outer
            total = call_totals(f, node, row, own, rows)
            values[node] = total if outer.variable in node.free else f.extract(total, 0)

    def _sequential_loop(self, loop: Loop) -> None:
        f, vectors, carries = self.f, self.vectors, loop.carries
        widths = [
            vectors.lanes if vectors and vectors.variable in c.state.free else 0 for c in carries
        ]

        def as_width(node: Node, lanes: int) -> Value:
            value = self.value(node, lanes)
            return f.extract(value, 0) if value.lanes and not lanes else value

        def iteration(time: Value, *states: Value) -> list[Value]:
            self.values.update(zip((carry.state for carry in carries), states))
            self.values[loop.variable] = time
            poll_now_and_then(f, self.context, time, work_of(loop.body), loop.variable.extent)
            self.run(loop.body)
            return [as_width(carry.next, lanes) for carry, lanes in zip(carries, widths)]

        def while_active(time: Value, *states: Value) -> tuple[Value, list[Value]]:
            active = states[0]
            following = [
                f.select(active, new, old) for new, old in zip(iteration(time, *states), states)
            ]
            return f.any_lane(following[0]), [f.binary("add", time, 1), *following]

        starts = [as_width(carry.initial, lanes) for carry, lanes in zip(carries, widths)]
        if loop.is_while:
            starts[0] = self._in_range(starts[0]) if starts[0].lanes else starts[0]  # type: ignore[assignment]
            run = lambda: f.iterate([constant(0), *starts], while_active)[1:]
            finals: Sequence[Value] = f.changed_if(f.any_lane(starts[0]), starts, run)
        else:
            finals = f.loop(0, loop.variable.extent, 1, iteration, *starts)
        self.values.update(zip((carry.result for carry in carries), finals))

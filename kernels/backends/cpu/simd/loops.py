"""The statements within a kernel's grid point, loops included, as LLVM IR."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import arithmetic, literal, stored_element_of
from functrace.kernels.backends.cpu.schedule.peel_and_tile import Boundary, boundaries_of
from functrace.kernels.backends.cpu.schedule.row_cache import CachedRows, reads_of, with_cached_rows
from functrace.kernels.backends.cpu.schedule.vectorize import MAX_SHUFFLED_STRIDE, VectorPlan
from functrace.kernels.backends.cpu.simd.memory import MemoryEmitter
from functrace.kernels.backends.cpu.simd.outlining import call_maths, call_totals, outlined
from functrace.kernels.backends.cpu.simd.values import VectorLoop
from functrace.kernels.backends.cpu.threads.pool import poll_now_and_then
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.ir.scalar import Load, LoopVar, Node, Reduce, stride
from functrace.kernels.ir.sizes import is_always, varies
from functrace.primitives.reductions import identity

_MAX_BYTES_PER_LANE = 4 << 10  # of cached rows, where each lane has its own
_LONG_BODY = 20  # statements, beside which finding the start of a vector costs nothing
_MAX_REPEATED = 0.04  # of a loop's work


class LoopEmitter(MemoryEmitter):
    def __init__(self, f: Function, kernel: Kernel, vector_bytes: int, in_place: bool) -> None:
        shorter, self.cached, size = with_cached_rows(kernel)
        self.plan = VectorPlan(shorter, vector_bytes)
        if self.plan.vectorizes_outer and size > _MAX_BYTES_PER_LANE:
            shorter, self.cached, self.plan = kernel, {}, VectorPlan(kernel, vector_bytes)
        super().__init__(f, shorter)
        # A cached row may stand in for a part of an expansion, and then the argument is missing.
        self.outlined, self.unneeded = ({}, set()) if self.cached else outlined(shorter)
        self.in_place = in_place
        self.context = f.word(f.arguments[0], 0)
        self.rows: dict[Node, Value] = {}  # where each cached value's row now is
        # In a loop that runs per lane: which, of how many.
        self.lane: tuple[Value, int] | None = None

    def run(self, statements: Sequence[Statement], found: Mapping[Any, Value] = {}) -> None:
        """The values in `found` need not be computed."""
        self.values.update(found)
        stores = []
        for s in statements:
            if isinstance(s, Store):
                stores.append(s)
            elif isinstance(s, Loop):
                (self._sequential_loop if s.sequential else self._loop)(s)
            elif s in self.outlined:
                name, (x,) = self.outlined[s]
                self.values[s] = call_maths(self.f, name, x.dtype, self.value(x))
            elif s not in found and s not in self.unneeded:
                self.values[s] = self._load(s) if isinstance(s, Load) else self._compute(s)
        for store in self._store_interleaved(stores):
            self._store(store)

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

    def _overlaps(self, variable: LoopVar, lanes: int, statements: Sequence[Statement]) -> bool:
        """Whether a loop's last vector should step back to end with the loop, and so repeat some
        iterations. That saves a second, masked copy of `statements`."""
        extent, native, inner = variable.extent, self.plan.native, list(walk(statements))
        if self.in_place or len(inner) < _LONG_BODY or is_always(extent % lanes, 0):
            return False
        # The order of a per-lane reduction depends on the lane, and may show in a zero's sign.
        if self.kernel.has_write_conflicts or not self.plan.per_lane.isdisjoint(map(id, inner)):
            return False
        if any(isinstance(s, Store) and s.combine for s in inner):
            return False
        if extent < lanes or varies(extent):  # a mask that varies skips nothing
            return extent >= lanes
        # A masked copy skips idle registers, and the idle lanes of gathers and scatters.
        steps = (stride(s.index, variable) for s in inner if isinstance(s, (Load, Store)))
        by_lane = any(step is None or not -1 <= step <= MAX_SHUFFLED_STRIDE for step in steps)
        has_carries = any(isinstance(s, Loop) and s.sequential for s in inner)
        skipped = -extent % lanes
        return _MAX_REPEATED * extent >= (
            skipped if by_lane and not has_carries else skipped - skipped % native
        )

    def _strip_mined(
        self,
        variable: LoopVar,
        lanes: int,
        statements: Sequence[Statement],
        body: Callable[..., Sequence[Value]],
        *carried: Value,
        overlaps: bool = False,
    ) -> Sequence[Value]:
        """`carried = body(*carried)`, which runs `statements`, for each value of `variable`: whole
        vectors, then a masked tail or one that `overlaps`."""
        f, rest = self.f, variable.extent % lanes if lanes and not overlaps else 0
        whole = variable.extent - rest
        boundaries = boundaries_of(statements, variable) if lanes and whole >= 4 * lanes else []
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

        results = f.unless_zero(
            whole, lambda: f.loop(0, whole, lanes or 1, iteration, *carried), carried
        )
        tail = VectorLoop(variable, lanes, rest)
        return f.unless_zero(
            rest, lambda: self._as_vectors(tail, constant(whole), body, *results), results
        )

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
            return outer.lanes if outer and outer.variable in node.free else own

        def place(node: Node) -> Value:
            at = f.affine((self.values[loop.variable], outer.lanes if outer else 1), (lane, length))
            return f.at(self.rows[node], stored_element_of(node.dtype), at)

        def accumulate(node: Reduce, total: Value) -> Value:
            op, terms = node.combine, [self.value(x, total.lanes) for x in node.operands]
            if len(terms) == 2:
                new = f.intrinsic("fma", *terms, total)
            else:
                new = arithmetic(f, op, node.dtype, total, *terms)
            active = self._in_range() if own else None
            return f.select(active, new, total) if active else new

        def body(*totals: Value) -> Sequence[Value]:
            self.run(loop.body, {x: self._read(place(x), x.dtype, width(x)) for x in reads})
            for x in writes:
                f.store(place(x), self.value(x, width(x)))
            return list(map(accumulate, loop.reductions, totals))

        for x in writes:
            count = length * (outer.lanes if outer else copies)
            self.rows[x] = f.allocate(stored_element_of(x.dtype), count)
        starts = [literal(identity(r.combine, r.dtype), r.dtype, width(r)) for r in loop.reductions]
        overlaps = bool(own and not starts) and self._overlaps(loop.variable, own, loop.body)
        return self._strip_mined(loop.variable, own, loop.body, body, *starts, overlaps=overlaps)

    def _per_lane(self, loop: Loop) -> None:
        """Run a loop once for each lane, and then finish all their reductions at once."""
        f, outer, values, own = self.f, self.vectors, self.values, self.plan.lanes[id(loop)]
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
            for node, row, total in zip(loop.reductions, parts, self._totals(loop, own)):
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

"""A kernel as an LLVM function with explicit vectors.

How its tasks are cut never depends on the number of threads, so neither do the results.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from functrace.core.dtypes import FLOATING, DType
from functrace.kernels.cpu.accesses import Accesses
from functrace.kernels.cpu.assembler import Value, constant
from functrace.kernels.cpu.instructions import arithmetic, literal, stored_element_of
from functrace.kernels.cpu.lane_values import Vectors
from functrace.kernels.cpu.patterns import Edge, Turn, edges_of, shared_rows, still_needed
from functrace.kernels.cpu.runtime import TaskFunction, poll_now_and_then, task_function
from functrace.kernels.cpu.vectorize import VectorPlan
from functrace.kernels.loops import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.scalars import Node
from functrace.primitives.reductions import identity

_ENOUGH_TASKS = 64
_TURNED_ROWS = 16  # a whole cache line of each row that is read across


class _Emitter(Accesses):
    def __init__(self, kernel: Kernel, name: str, vector_bytes: int) -> None:
        super().__init__(task_function(name), kernel)
        self.plan = VectorPlan(kernel, vector_bytes)
        self.context = self.f.word(self.f.arguments[0], 0)
        # By the identity of a loop: the rows on the stack in which it leaves values, or finds them.
        self.leaves: dict[int, dict[Node, Value]] = {}
        self.finds: dict[int, dict[Node, Value]] = {}
        self.readers = Counter(
            operand
            for s in walk(kernel.statements)
            for operand in (
                s.operands if not isinstance(s, Loop) else [r.operands[0] for r in s.reductions]
            )
        )
        grid, lanes = kernel.grid, self.plan.grid_lanes
        self.steps = [max(n, 1) for n in lanes]
        if self.plan.turn:
            self.steps[self.plan.turn.depth] = max(lanes[-1], _TURNED_ROWS)
        counts = [-(-v.extent // n) for v, n in zip(grid, self.steps)]
        enough = max(_ENOUGH_TASKS, 4 * kernel.chunks)
        depth = next((n for n in range(len(grid)) if math.prod(counts[:n]) >= enough), len(grid))
        self.outer_counts = counts[: min(depth, 1) if kernel.colliding else depth]

    def emit(self) -> TaskFunction:
        f, kernel, units = self.f, self.kernel, math.prod(self.outer_counts)
        self.run(kernel.levels[0])
        f.loop(f.arguments[1], f.arguments[2], 1, self._chunk if kernel.chunks else self._unit)
        f.jump("done")
        f.start("done")
        f.do("ret void")
        vectorized = bool(self.plan.lanes)
        return TaskFunction(
            f, kernel.chunks or units, kernel.work // (self.plan.native if vectorized else 1)
        )

    def _unit(self, number: Value) -> None:
        self._grid(0, self.f.digits(number, self.outer_counts))

    def _grid(self, depth: int, digits: Sequence[Value]) -> None:
        if depth == len(self.kernel.grid):
            return
        f, variable, lanes = self.f, self.kernel.grid[depth], self.plan.grid_lanes[depth]

        turn, statements = self.plan.turn, self.kernel.levels[depth + 1]
        is_last = depth == len(self.kernel.grid) - 1

        def body() -> Sequence[Value]:
            if turn and is_last:
                self._tiles(turn)
            elif not turn or depth < turn.depth:
                self.run(statements)
            self._grid(depth + 1, digits)
            return ()

        def from_start(start: Value) -> None:
            self.values[variable] = start
            body()

        if lanes and depth >= len(digits):
            self._sweep(variable, lanes, statements if is_last and not turn else (), body)
        elif depth >= len(digits):
            f.loop(0, variable.extent, self.steps[depth], from_start)
        elif not lanes:
            from_start(f.affine((digits[depth], self.steps[depth])))
        else:
            whole, rest = divmod(variable.extent, lanes)
            start = f.binary("mul nuw nsw", digits[depth], lanes)
            for active, test in (lanes, "icmp slt"), (rest, "icmp eq"):
                if active and (whole or test == "icmp eq"):
                    with f.when(
                        f.binary(test, digits[depth], whole) if rest else constant(1, "i1")
                    ):
                        self._as_vectors(Vectors(variable, lanes, active), start, body)

    def _tiles(self, turn: Turn) -> None:
        """Run a block of values of the turned variable, for the vector of points now current."""
        assert self.vectors
        f, variable, lanes = self.f, self.kernel.grid[turn.depth], self.vectors.lanes
        first, block = self.values[variable], self.steps[turn.depth]
        rows = f.least(f.binary("sub", variable.extent, first), block)
        tiles = {x: f.allocate(stored_element_of(x.dtype), block * lanes) for x in turn.loads}
        row_of = lambda x, row: f.at(tiles[x], stored_element_of(x.dtype), f.affine((row, lanes)))

        def fill(top: Value) -> None:
            for load, index in turn.loads.items():
                for row, vector in enumerate(self._turned_tile(load, index, top)):
                    f.store(row_of(load, f.binary("add", top, row)), vector)

        def one_row(row: Value) -> None:
            self.values[variable] = f.binary("add", first, row)
            found = {x: self._read(row_of(x, row), x.dtype, lanes) for x in tiles}
            self.run([s for level in self.kernel.levels[turn.depth + 1 :] for s in level], found)

        f.loop(0, rows, lanes, fill)
        f.loop(0, rows, 1, one_row)
        self.values[variable] = first

    def _chunk(self, chunk: Value) -> None:
        """One row of each partial slot. A sum at a fixed place stays a vector until the end."""
        f, kernel, units = self.f, self.kernel, math.prod(self.outer_counts)
        partials = [s for s in walk(kernel.statements) if isinstance(s, Store) and s.partial]
        bases, lanes = list(self.slots), max(self.plan.grid_lanes, default=0)
        for slot, op in {s.slot: s.combine or "" for s in partials}.items():
            dtype, width = kernel.slots[slot].dtype, kernel.slots[slot].size // kernel.chunks
            self.slots[slot] = f.at(bases[slot], stored_element_of(dtype), f.affine((chunk, width)))
            self._fill(self.slots[slot], dtype, identity(op, dtype), width)
        fixed = {(s.slot, s.index.param): s for s in partials if lanes and s.index.op == "const"}
        for key, store in fixed.items():
            dtype = store.value.dtype
            self.totals[key] = f.allocate(stored_element_of(dtype), lanes)
            self._fill(self.totals[key], dtype, identity(store.combine or "", dtype), lanes)
        first, end = (
            f.binary("udiv", f.affine((chunk, units), offset=k * units), kernel.chunks)
            for k in (0, 1)
        )
        with f.when(f.binary("icmp slt", first, end)):
            f.loop(first, end, 1, self._unit)
        for key, store in fixed.items():
            dtype = store.value.dtype
            total = self._across(
                store.combine or "", dtype, self._read(self.totals[key], dtype, lanes)
            )
            self._write(
                f.at(self.slots[store.slot], stored_element_of(dtype), key[1]), dtype, total
            )
        self.slots = bases

    def _fill(self, pointer: Value, dtype: DType, number: float, count: int) -> None:
        lanes, element = self.plan.native, stored_element_of(dtype)
        whole, rest = count - count % lanes, count % lanes
        fill = lambda at, n: self._write(
            self.f.at(pointer, element, at), dtype, literal(number, dtype, n)
        )
        if whole:
            self.f.loop(0, whole, lanes, lambda at: fill(at, lanes))
        if rest:
            fill(whole, rest)

    def _as_vectors(
        self, vectors: Vectors, start: Value, body: Callable[..., Sequence[Value]], *carried: Value
    ) -> Sequence[Value]:
        self.vectors, self.values[vectors.variable] = vectors, start
        results = body(*carried)
        self.vectors = None
        return results

    def _sweep(
        self,
        variable: Node,
        lanes: int,
        statements: Sequence[Statement],
        body: Callable[..., Sequence[Value]],
        *carried: Value,
    ) -> Sequence[Value]:
        """`carried = body(*carried)`, which runs `statements`, for each value of `variable`: whole
        vectors, then a masked one."""
        f, rest = self.f, variable.extent % lanes if lanes else 0
        whole = variable.extent - rest
        edges = edges_of(statements, variable) if lanes and whole >= 4 * lanes else []
        low, high = self._interior(edges, variable, lanes)

        def one_pass(at: Value, *carried: Value) -> Sequence[Value]:
            def given(decided: dict[Node, bool]) -> Sequence[Value]:
                self.decided = decided
                results = self._as_vectors(Vectors(variable, lanes, lanes), at, body, *carried)
                self.decided = {}
                return results

            if not lanes:
                self.values[variable] = at
                return body(*carried)
            if not edges:
                return given({})
            inside = f.binary("and", f.binary("icmp sge", at, low), f.binary("icmp sle", at, high))
            usual = {edge.condition: edge.usual for edge in edges}
            return f.either(inside, lambda: given(usual), lambda: given({}))

        results = f.loop(0, whole, lanes or 1, one_pass, *carried) if whole else carried
        if not rest:
            return results
        return self._as_vectors(Vectors(variable, lanes, rest), constant(whole), body, *results)

    def _interior(self, edges: Sequence[Edge], variable: Node, lanes: int) -> tuple[Value, Value]:
        """The first and last starts of a vector in which every edge is as usual."""
        f, low, high = self.f, constant(0), constant(variable.extent)
        self.values[variable] = constant(0)
        for edge in edges:
            margin, step = self._affine(edge.margin), edge.margin.factors.get(variable, 0)
            failing = f.binary("icmp slt", margin, 0)
            if step > 0:
                start = f.binary("sdiv", f.binary("sub", step - 1, margin), step)
                low = f.intrinsic("smax", low, start)
            else:
                end = f.binary("sub", f.binary("sdiv", margin, -step), lanes - 1) if step else high
                high = f.intrinsic("smin", high, f.select(failing, constant(-1), end))
        return low, high

    def run(self, statements: Sequence[Statement], found: Mapping[Node, Value] = {}) -> None:
        """The values in `found` need not be computed."""
        for early, late, nodes in () if self.vectors else shared_rows(statements):
            if self.plan.lanes.get(id(early)) and self.plan.lanes.get(id(late)):
                length = late.variable.extent + 4 * self.plan.native
                rows = {x: self.f.allocate(stored_element_of(x.dtype), length) for x in nodes}
                self.leaves[id(early)] = self.finds[id(late)] = rows
        stores = []
        for s in statements:
            if isinstance(s, Store):
                stores.append(s)
            elif isinstance(s, Loop):
                (self._sequential_loop if s.sequential else self._loop)(s)
            elif s in found:
                self.values[s] = found[s]
            else:
                self.values[s] = self._load(s) if s.op == "load" else self._compute(s)
        for store in self._store_interleaved(stores):
            self._store(store)

    def _run_sharing_rows(self, loop: Loop, lanes: int) -> None:
        f, at = self.f, self.values[loop.variable]
        place = lambda x, row: f.at(row, stored_element_of(x.dtype), at)
        rows = self.finds.get(id(loop), {})
        found = {x: self._read(place(x, row), x.dtype, lanes) for x, row in rows.items()}
        self.run(still_needed(loop, [*self.leaves.get(id(loop), ())], found), found)
        for x, row in self.leaves.get(id(loop), {}).items():
            f.store(place(x, row), self.value(x, lanes))

    def _loop(self, loop: Loop) -> None:
        own = 0 if self.vectors else self.plan.lanes.get(id(loop), 0)
        outer = self.vectors

        def accumulate(node: Node, total: Value) -> Value:
            (term,), op = node.operands, node.param[0]
            if own and self._in_range():
                return arithmetic(self.f, op, node.dtype, total, self._or_identity(op, term))
            if (
                op == "add"
                and term.op == "mul"
                and node.dtype in FLOATING
                and self.readers[term] == 1
                and term in loop.body
                and term not in self.finds.get(id(loop), ())
            ):
                return self.f.intrinsic(
                    "fma", *(self.value(x, total.lanes) for x in term.operands), total
                )
            return arithmetic(self.f, op, node.dtype, total, self.value(term, total.lanes))

        def body(*totals: Value) -> Sequence[Value]:
            self._run_sharing_rows(loop, own)
            return list(map(accumulate, loop.reductions, totals))

        starts = [
            literal(
                identity(r.param[0], r.dtype),
                r.dtype,
                outer.lanes if outer and outer.variable in r.free else own,
            )
            for r in loop.reductions
        ]
        totals = self._sweep(loop.variable, own, loop.body, body, *starts)
        for node, total in zip(loop.reductions, totals):
            self.values[node] = self._across(node.param[0], node.dtype, total) if own else total

    def _sequential_loop(self, loop: Loop) -> None:
        f, vectors, carries = self.f, self.vectors, loop.carries
        widths = [
            vectors.lanes if vectors and vectors.variable in c.state.free else 0 for c in carries
        ]

        def as_width(node: Node, lanes: int) -> Value:
            value = self.value(node, lanes)
            return f.extract(value, 0) if value.lanes and not lanes else value

        def one_pass(time: Value, *states: Value) -> list[Value]:
            self.values.update(zip((carry.state for carry in carries), states))
            self.values[loop.variable] = time
            poll_now_and_then(f, self.context, time, work_of(loop.body), loop.variable.extent)
            self.run(loop.body)
            return [as_width(carry.next, lanes) for carry, lanes in zip(carries, widths)]

        def while_going(time: Value, *states: Value) -> tuple[Value, list[Value]]:
            # The first pass runs even if no lane is going, and then changes nothing.
            going = states[0]
            following = [
                f.select(going, new, old) for new, old in zip(one_pass(time, *states), states)
            ]
            return f.any_lane(following[0]), [f.binary("add", time, 1), *following]

        starts = [as_width(carry.initial, lanes) for carry, lanes in zip(carries, widths)]
        if loop.open_ended:
            starts[0] = self._in_range(starts[0]) if starts[0].lanes else starts[0]  # type: ignore[assignment]
            finals = f.iterate([constant(0), *starts], while_going)[1:]
        else:
            finals = f.loop(0, loop.variable.extent, 1, one_pass, *starts)
        self.values.update(zip((carry.result for carry in carries), finals))


def emit_kernel(kernel: Kernel, name: str, vector_bytes: int) -> TaskFunction:
    return _Emitter(kernel, name, vector_bytes).emit()

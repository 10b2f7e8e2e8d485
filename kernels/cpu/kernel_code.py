"""A kernel as an LLVM function with explicit vectors.

How its tasks are cut never depends on the number of threads, so neither do the results.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from functrace.core.dtypes import BOOL, FLOATING, DType
from functrace.kernels.cpu.assembler import Integer, Value, constant, constants
from functrace.kernels.cpu.instructions import (
    arithmetic,
    compute,
    literal,
    stored_element_of,
)
from functrace.kernels.cpu.runtime import TaskFunction, poll_now_and_then, task_function
from functrace.kernels.cpu.vectorize import WIDEST_SHUFFLED_STRIDE, VectorPlan
from functrace.kernels.loops import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.scalars import Node, stride
from functrace.primitives.reductions import identity

_ENOUGH_TASKS = 64


class _Vectors(NamedTuple):
    """The loop that is running as vectors, of which the first `active` lanes are in range."""

    variable: Node
    lanes: int
    active: int


class _Emitter:
    def __init__(self, kernel: Kernel, name: str, vector_bytes: int) -> None:
        self.kernel, self.plan = kernel, VectorPlan(kernel, vector_bytes)
        self.f = task_function(name)
        self.context = self.f.word(self.f.arguments[0], 0)
        self.slots = [self.f.word(self.f.arguments[0], n + 1) for n in range(len(kernel.slots))]
        # An integer that grows evenly from lane to lane is held as the value of lane 0.
        self.values: dict[Node, Value] = {}
        self.vectors: _Vectors | None = None
        self.totals: dict[tuple[int, int], Value] = {}
        self.readers = Counter(
            operand
            for s in walk(kernel.statements)
            for operand in (
                s.operands if not isinstance(s, Loop) else [r.operands[0] for r in s.reductions]
            )
        )
        grid, lanes = kernel.grid, self.plan.grid_lanes
        counts = [-(-v.extent // max(n, 1)) for v, n in zip(grid, lanes)]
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

        def body() -> Sequence[Value]:
            self.run(self.kernel.levels[depth + 1])
            self._grid(depth + 1, digits)
            return ()

        if depth >= len(digits):
            self._sweep(variable, lanes, body)
        elif not lanes:
            self.values[variable] = digits[depth]
            body()
        else:
            whole, rest = divmod(variable.extent, lanes)
            start = f.binary("mul nuw nsw", digits[depth], lanes)
            for active, test in (lanes, "icmp slt"), (rest, "icmp eq"):
                if active and (whole or test == "icmp eq"):
                    with f.when(
                        f.binary(test, digits[depth], whole) if rest else constant(1, "i1")
                    ):
                        self._as_vectors(_Vectors(variable, lanes, active), start, body)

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
        self, vectors: _Vectors, start: Value, body: Callable[..., Sequence[Value]], *carried: Value
    ) -> Sequence[Value]:
        self.vectors, self.values[vectors.variable] = vectors, start
        results = body(*carried)
        self.vectors = None
        return results

    def _sweep(
        self, variable: Node, lanes: int, body: Callable[..., Sequence[Value]], *carried: Value
    ) -> Sequence[Value]:
        """`carried = body(*carried)` for each value of `variable`: whole vectors, then a masked one."""

        def one_pass(at: Value, *carried: Value) -> Sequence[Value]:
            if lanes:
                return self._as_vectors(_Vectors(variable, lanes, lanes), at, body, *carried)
            self.values[variable] = at
            return body(*carried)

        rest = variable.extent % lanes if lanes else 0
        whole, results = variable.extent - rest, carried
        if whole:
            results = self.f.loop(0, whole, lanes or 1, one_pass, *results)  # type: ignore[assignment]
        if rest:
            return self._as_vectors(
                _Vectors(variable, lanes, rest), constant(whole), body, *results
            )
        return results

    def _step(self, node: Node) -> int | None:
        """How much an integer grows from lane to lane; None if it is a true vector."""
        if self.vectors is None or self.vectors.variable not in node.free:
            return 0
        step = stride(node, self.vectors.variable)
        return 0 if step is None and not self.values[node].lanes else step

    def value(self, node: Node, lanes: int = 0) -> Value:
        """A node's value, widened to `lanes` if it is the same in all."""
        if node.op == "const":
            return literal(node.param, node.dtype, lanes)
        value = self.values[node]
        if self.vectors and not value.lanes and (step := self._step(node)):
            return self._ramp(value, step)
        return self.f.splat(value, lanes)

    def _ramp(self, first: Value, step: int) -> Value:
        assert self.vectors
        modulus = 1 << int(first.element[1:])
        offsets = constants((k * step % modulus for k in range(self.vectors.lanes)), first.element)
        return self.f.binary("add", self.f.splat(first, self.vectors.lanes), offsets)

    def _first_lane(self, node: Node) -> Value:
        return literal(node.param, node.dtype) if node.op == "const" else self.values[node]

    def _narrow(self, node: Node, lanes: int) -> Value:
        """An int64 whose bounds allow it, as a vector of int32: half the registers."""
        if node.op == "const":
            return constant(node.param, "i32", lanes)
        value, step = self.f.cast("trunc", self.values[node], "i32"), self._step(node)
        return self._ramp(value, step) if step else self.f.splat(value, lanes)

    def _lanes_of(self, nodes: Sequence[Node]) -> int:
        varying = self.vectors and any(self._step(node) != 0 for node in nodes)
        return self.vectors.lanes if self.vectors and varying else 0

    def _in_range(self, mask: Value | None = None) -> Value | None:
        """`mask`, less the lanes past the end of the loop."""
        if self.vectors is None or self.vectors.active == self.vectors.lanes:
            return mask
        active = constants((k < self.vectors.active for k in range(self.vectors.lanes)), "i1")
        return active if mask is None else self.f.binary("and", mask, active)

    def run(self, statements: Sequence[Statement]) -> None:
        stores = []
        for s in statements:
            if isinstance(s, Store):
                stores.append(s)
            elif isinstance(s, Loop):
                (self._sequential_loop if s.sequential else self._loop)(s)
            else:
                self.values[s] = self._load(s) if s.op == "load" else self._compute(s)
        for store in self._store_interleaved(stores):
            self._store(store)

    def _compute(self, node: Node) -> Value:
        lanes = self._lanes_of(node.operands)
        if not lanes or self.vectors and stride(node, self.vectors.variable) is not None:
            return compute(self.f, node, list(map(self._first_lane, node.operands)))
        if (
            node.dtype in BOOL
            and node.op in ("lt", "le", "eq", "ne")
            and all(map(_fits_32, node.operands))
        ):
            return compute(self.f, node, [self._narrow(x, lanes) for x in node.operands])
        operands = [self.value(x, lanes) for x in node.operands]
        if (
            node.op in ("quot", "rem")
            and node.operands[1].op != "const"
            and (active := self._in_range())
        ):
            operands[1] = self.f.select(active, operands[1], literal(1, node.dtype, lanes))
        return compute(self.f, node, operands)

    def _read(
        self, pointer: Value, dtype: DType, lanes: int = 0, mask: Value | None = None
    ) -> Value:
        value = self.f.load(pointer, stored_element_of(dtype), lanes, mask)
        return self.f.binary("icmp ne", value, 0) if dtype in BOOL else value

    def _write(self, pointer: Value, dtype: DType, value: Value, mask: Value | None = None) -> None:
        self.f.store(pointer, self.f.cast("zext", value, "i8") if dtype in BOOL else value, mask)

    def _address(self, slot: int, index: Integer) -> Value:
        return self.f.at(self.slots[slot], stored_element_of(self.kernel.slots[slot].dtype), index)

    def _addresses(self, slot: int, index: Node, lanes: int) -> Value:
        return self._address(
            slot, self._narrow(index, lanes) if _fits_32(index) else self.value(index, lanes)
        )

    def _span(
        self, slot: int, index: Node, step: int, mask: Value | None
    ) -> tuple[Value, list[int], Value | None]:
        """For evenly spaced lanes: where they start in memory, each one's place from there, and
        which of those places to touch."""
        assert self.vectors
        f, lanes, first = self.f, self.vectors.lanes, self.values[index]
        if step == 1:
            return self._address(slot, first), list(range(lanes)), mask
        if step == -1:
            places = list(range(lanes))[::-1]
            return (
                self._address(slot, f.binary("sub", first, lanes - 1)),
                places,
                mask and f.shuffle(mask, places),
            )
        wanted = [k // step if k % step == 0 else lanes for k in range(lanes * step)]
        spread = f.shuffle(mask or constant(1, "i1", lanes), wanted, constant(0, "i1", lanes))
        return self._address(slot, first), list(range(0, lanes * step, step)), spread

    def _fetch(self, slot: int, index: Node, mask: Value | None) -> Value:
        """A vector of elements."""
        assert self.vectors
        dtype, lanes, step = self.kernel.slots[slot].dtype, self.vectors.lanes, self._step(index)
        if not step or not -1 <= step <= WIDEST_SHUFFLED_STRIDE:
            return self._read(self._addresses(slot, index, lanes), dtype, lanes, mask)
        pointer, places, mask = self._span(slot, index, step, mask)
        span = self._read(pointer, dtype, lanes * abs(step), mask)
        return span if step == 1 else self.f.shuffle(span, places)

    def _load(self, node: Node) -> Value:
        f, (index, *guard) = self.f, node.operands
        if lanes := self._lanes_of([index]):
            return self._fetch(
                node.param, index, self._in_range(self.value(guard[0], lanes) if guard else None)
            )
        if not guard:
            return self._read(self._address(node.param, self._first_lane(index)), node.dtype)
        inside = self._first_lane(guard[0])
        inside = f.extract(inside, 0) if inside.lanes else inside
        found = self._read(
            self._address(node.param, f.select(inside, self.values[index], constant(0))), node.dtype
        )
        return f.select(inside, found, literal(0, node.dtype))

    def _store_interleaved(self, stores: list[Store]) -> list[Store]:
        """Write as one vector the stores that fill each other's gaps, and return the others."""
        if self.vectors is None:
            return stores
        lanes, families, rest = self.vectors.lanes, {}, []  # type: ignore[var-annotated]
        for store in stores:
            step, index = self._step(store.index), store.index
            shifted = index.op == "add" and index.operands[1].op == "const"
            base, offset = (index.operands[0], index.operands[1].param) if shifted else (index, 0)
            if step and 1 < step <= 2 * WIDEST_SHUFFLED_STRIDE and not store.mask:
                families.setdefault((store.slot, base, step, store.combine), {})[offset] = store
            else:
                rest.append(store)
        for (slot, _, step, op), family in families.items():
            first, dtype = min(family), self.kernel.slots[slot].dtype
            if sorted(family) != list(range(first, first + step)):
                rest += family.values()
                continue
            parts = [self.value(family[first + k].value, lanes) for k in range(step)]
            while len(parts) > 1:
                parts += parts[: len(parts) % 2]
                parts = [
                    self.f.shuffle(a, range(2 * a.lanes), b)
                    for a, b in zip(parts[::2], parts[1::2])
                ]
            woven = self.f.shuffle(
                parts[0], [k % step * lanes + k // step for k in range(step * self.vectors.active)]
            )
            pointer = self._address(slot, self.values[family[first].index])
            if op:
                woven = arithmetic(
                    self.f, op, dtype, self._read(pointer, dtype, woven.lanes), woven
                )
            self._write(pointer, dtype, woven)
        return rest

    def _store(self, store: Store) -> None:
        f, slot, op, dtype = self.f, store.slot, store.combine, store.value.dtype
        if self.vectors and store.partial and store.index.op == "const":
            self._add_to_total(store)
        elif lanes := self._lanes_of([store.index]):
            mask = self._in_range(store.mask and self.value(store.mask, lanes))
            value, step = self.value(store.value, lanes), self._step(store.index)
            value = (
                arithmetic(f, op, dtype, self._fetch(slot, store.index, mask), value)
                if op
                else value
            )
            if not step or not -1 <= step <= WIDEST_SHUFFLED_STRIDE:
                self._write(self._addresses(slot, store.index, lanes), dtype, value, mask)
                return
            pointer, places, mask = self._span(slot, store.index, step, mask)
            order = places if step == -1 else [k // step for k in range(lanes * step)]
            self._write(pointer, dtype, value if step == 1 else f.shuffle(value, order), mask)
        else:
            value = self._for_one_place(store)
            with f.when(self.value(store.mask)) if store.mask else contextlib.nullcontext():
                pointer = self._address(slot, self._first_lane(store.index))
                value = arithmetic(f, op, dtype, self._read(pointer, dtype), value) if op else value
                self._write(pointer, dtype, value)

    def _for_one_place(self, store: Store) -> Value:
        """The lanes of a store that all go to one place: combined, or else known to be equal."""
        if self.vectors and store.partial and store.combine:
            return self._across(
                store.combine, store.value.dtype, self._or_identity(store.combine, store.value)
            )
        value = self.value(store.value)
        return self.f.extract(value, 0) if value.lanes else value

    def _add_to_total(self, store: Store) -> None:
        assert self.vectors and store.combine
        pointer, dtype = self.totals[store.slot, store.index.param], store.value.dtype
        total, value = (
            self._read(pointer, dtype, self.vectors.lanes),
            self._or_identity(store.combine, store.value),
        )
        self._write(pointer, dtype, arithmetic(self.f, store.combine, dtype, total, value))

    def _or_identity(self, op: str, node: Node) -> Value:
        assert self.vectors
        value, active = self.value(node, self.vectors.lanes), self._in_range()
        neutral = literal(identity(op, node.dtype), node.dtype, value.lanes)
        return self.f.select(active, value, neutral) if active else value

    def _across(self, op: str, dtype: DType, vector: Value) -> Value:
        while vector.lanes > 1:
            half = vector.lanes // 2
            parts = (self.f.shuffle(vector, range(start, start + half)) for start in (0, half))
            vector = arithmetic(self.f, op, dtype, *parts)
        return self.f.extract(vector, 0)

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
            ):
                return self.f.intrinsic(
                    "fma", *(self.value(x, total.lanes) for x in term.operands), total
                )
            return arithmetic(self.f, op, node.dtype, total, self.value(term, total.lanes))

        def body(*totals: Value) -> Sequence[Value]:
            self.run(loop.body)
            return list(map(accumulate, loop.reductions, totals))

        starts = [
            literal(
                identity(r.param[0], r.dtype),
                r.dtype,
                outer.lanes if outer and outer.variable in r.free else own,
            )
            for r in loop.reductions
        ]
        for node, total in zip(loop.reductions, self._sweep(loop.variable, own, body, *starts)):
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


def _fits_32(node: Node) -> bool:
    return (
        node.dtype.kind == "i"
        and node.dtype.itemsize == 8
        and node.low >= -(2**31)
        and node.high < 2**31
    )


def emit_kernel(kernel: Kernel, name: str, vector_bytes: int) -> TaskFunction:
    return _Emitter(kernel, name, vector_bytes).emit()

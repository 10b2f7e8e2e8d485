"""A kernel as an LLVM function with explicit vectors: its grid, cut into tasks.

How its tasks are cut never depends on the number of threads, so neither do the results.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.dtypes import DType
from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import literal, stored_element_of
from functrace.kernels.backends.cpu.schedule.conflicts import (
    Ownership,
    has_disjoint_rows,
    ownership,
)
from functrace.kernels.backends.cpu.schedule.peel_and_tile import TiledTranspose
from functrace.kernels.backends.cpu.schedule.prefetch import indexed_rows
from functrace.kernels.backends.cpu.simd.loops import LoopEmitter
from functrace.kernels.backends.cpu.threads import pool
from functrace.kernels.ir.loop import Kernel, Loop, stores_in, walk
from functrace.kernels.ir.scalar import Const, Node, Op, reachable
from functrace.kernels.ir.sizes import greatest, is_always, least, varies
from functrace.primitives.reductions import identity

_PARTIAL_BYTES_ON_STACK = 64 << 10
_LONG_KERNEL = 1 << 32  # scalar operations: enough to keep Ctrl-C waiting
_MIN_TASKS = 64
_MIN_TASK_WORK = 2000  # vector instructions
_MAX_RUN = 64  # steps along an axis, in one unit
_MAX_OWNERS, _MIN_OWNED_WORK = 8, 40_000  # of a scatter's rows; each owner reads all the indices
_LISTED = 256  # of its slices at a time
_GOLDEN = 40503  # that ratio in 16 bits, whose multiples spread evenly
_PREFETCH_DISTANCE = 8  # rows
_TILE_ROWS = 16  # a whole cache line of each row that is read across


class _GridEmitter(LoopEmitter):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.run_length = 1  # the steps in one unit, along the last axis that is cut into units
        self.prefetched = [] if self.outlined or self.plan.transpose else indexed_rows(self.kernel)
        lanes = self.plan.grid_lanes
        self.steps = [max(n, 1) for n in lanes]
        if self.plan.transpose:
            self.steps[self.plan.transpose.depth] = max(lanes[-1], _TILE_ROWS)

    def _grid(self, depth: int, digits: Sequence[Value]) -> None:
        if depth == len(self.kernel.grid):
            return
        f, variable, lanes = self.f, self.kernel.grid[depth], self.plan.grid_lanes[depth]

        transpose, statements = self.plan.transpose, self.kernel.levels[depth + 1]
        is_last = depth == len(self.kernel.grid) - 1

        def body() -> Sequence[Value]:
            if self.prefetched and not depth:
                self._prefetch_ahead(self.values[variable], max(lanes, 1))
            if transpose and is_last:
                self._tiles(transpose)
            elif not transpose or depth < transpose.depth:
                self.run(statements, wanted=() if is_last else None)
            self._grid(depth + 1, digits)
            return ()

        def from_start(start: Value) -> None:
            self.values[variable] = start
            body()

        span, step = None, self.steps[depth]
        if depth < len(digits):
            length = step * (self.run_length if depth == len(digits) - 1 else 1)
            first = f.affine((digits[depth], length))
            if not lanes and is_always(length - step, 0):
                return from_start(first)
            span = first, f.least(f.binary("add", first, length), variable.extent)
        if lanes:
            inner = [s for level in self.kernel.levels[depth + 1 :] for s in level]
            peelable = statements if is_last and not transpose else ()
            self._strip_mined(variable, lanes, peelable, body, repeatable=inner, span=span)
        else:
            start, stop = span or (0, variable.extent)
            f.loop(start, stop, step, from_start)

    def _prefetch_ahead(self, first: Value, count: int) -> None:
        f, last = self.f, self.kernel.grid[0].extent - 1
        ahead = f.binary("add", first, max(count, _PREFETCH_DISTANCE))
        one = lambda k: self._prefetch(f.least(f.binary("add", ahead, k), last))
        one(0) if count == 1 else f.loop(0, count, 1, one)

    def _prefetch(self, point: Value) -> None:
        """The indexed rows of that value of the first grid variable."""
        f, before = self.f, (self.values, self.vectors, self.decided)
        self.values = {**self.values, self.kernel.grid[0]: point}
        self.vectors, self.decided = None, {}
        needed = set(reachable(atom for row in self.prefetched for atom, _ in row.start.terms))
        self.run([s for s in self.kernel.levels[1] if isinstance(s, Node) and s in needed])
        for slot, start, nbytes in self.prefetched:
            place = self._address(
                slot,
                f.affine(*((self._as_int64(x), k) for x, k in start.terms), offset=start.constant),
            )
            for offset in range(0, nbytes + 32, 64):
                f.prefetch(f.at(place, "i8", offset))
        self.values, self.vectors, self.decided = before

    def _as_int64(self, node: Node) -> Value:
        how, value = "sext" if node.dtype.kind == "i" else "zext", self.values[node]
        return value if node.dtype.itemsize == 8 else self.f.cast(how, value, "i64")

    def _tiles(self, transpose: TiledTranspose) -> None:
        """Run a block of values of the tiled variable, for the vector of points now current."""
        assert self.vectors
        f, variable, lanes = self.f, self.kernel.grid[transpose.depth], self.vectors.lanes
        first, block = self.values[variable], self.steps[transpose.depth]
        rows = f.least(f.binary("sub", variable.extent, first), block)
        tiles = {x: self._transposed_tile(x, rows, block) for x in transpose.loads}
        levels = self.kernel.levels[transpose.depth + 1 :]

        def one_row(row: Value) -> None:
            self.values[variable] = f.binary("add", first, row)
            found = {x: self._tile_row(tile, x.dtype, row, lanes) for x, tile in tiles.items()}
            self.run([s for level in levels for s in level], found)

        f.loop(0, rows, 1, one_row)
        self.values[variable] = first


def inline_kernel(
    f: Function, kernel: Kernel, vector_bytes: int, slots: Sequence[Value], context: Value
) -> None:
    """Write the whole of a kernel that has no chunks into `f`."""
    emitter = _GridEmitter(f, kernel, vector_bytes, slots, context, True, 1)
    emitter.run(emitter.kernel.levels[0])
    emitter._grid(0, [])


class KernelEmitter(_GridEmitter):
    def __init__(
        self, kernel: Kernel, name: str, vector_bytes: int, in_place: bool = True, runs: int = 1
    ) -> None:
        """Unless it may run `in_place`, no slot that it writes has the memory of one it reads.
        The number of its `runs` changes no result."""
        f = pool.task_function(name)
        context, *slots = (f.word(f.arguments[0], n) for n in range(len(kernel.slots) + 1))
        super().__init__(f, kernel, vector_bytes, slots, context, in_place, runs)
        counts = [ceil_div(v.extent, n) for v, n in zip(kernel.grid, self.steps)]
        self.work = self.kernel.work // (self.plan.native if self.plan.lanes else 1)
        work = kernel.work // self.plan.native
        enough = greatest(least(_MIN_TASKS, work // _MIN_TASK_WORK), max(4 * kernel.chunks, 1))
        # Where that decides no sum, code for any size is always cut, and so serves small ones too.
        depths = range(varies(enough) and not kernel.chunks, len(counts))
        depth = next((n for n in depths if math.prod(counts[:n]) >= enough), len(counts))
        self.outer_counts = counts[: min(depth, 1) if kernel.has_write_conflicts else depth]
        # Several steps in one unit share what is hoisted.
        spare = math.prod(self.outer_counts) // (4 * enough)
        self.run_length = greatest(least(spare, _MAX_RUN), 1)
        self.outer_counts[-1:] = [ceil_div(n, self.run_length) for n in self.outer_counts[-1:]]

    def emit(self) -> pool.TaskFunction:
        f, kernel, units = self.f, self.kernel, math.prod(self.outer_counts)
        first, end, tasks = f.arguments[1], f.arguments[2], kernel.chunks or units
        if kernel.grid:
            self.run(kernel.levels[0])
        if not kernel.has_write_conflicts or has_disjoint_rows(kernel):
            f.loop(first, end, 1, self._chunk if kernel.chunks else self._unit)
        elif rows := self._ownership():
            tasks = min(config.num_threads, _MAX_OWNERS)
            self._own_rows(rows, first, end, tasks)
        else:
            tasks = 1
            f.loop(0, units, 1, self._unit)
        f.jump("done")
        f.start("done")
        f.do("ret void")
        return pool.TaskFunction(f, tasks, self.work)

    def _unit(self, number: Value) -> None:
        units = math.prod(self.outer_counts)
        if self.kernel.work > _LONG_KERNEL:
            work = self.kernel.work // units // 16
            pool.poll_now_and_then(self.f, self.context, number, work, units)
        if not self.kernel.grid:  # the one level has the stores, which must run within a chunk
            self.run(self.kernel.levels[0])
        self._grid(0, self.f.digits(number, self.outer_counts))

    def _ownership(self) -> Ownership | None:
        if (
            config.num_threads == 1
            or self.plan.grid_lanes[:1] != [0]
            or self.work < _MIN_OWNED_WORK
        ):
            return None
        is_plain = not self.outlined and not any(isinstance(s, Loop) for s in self.kernel.levels[1])
        return ownership(self.kernel) if is_plain and self.kernel.work <= _LONG_KERNEL else None

    def _own_rows(self, rows: Ownership, first: Value, end: Value, owners: int) -> None:
        """Run, in order, the slices that go to the rows of owners `first` to `end`. They are listed
        beforehand, since a branch on each would be mispredicted."""
        f, variable, level = self.f, self.kernel.grid[0], self.kernel.levels[1]
        needed = set(reachable(atom for atom, _ in rows.row.terms))
        listed, own = f.allocate("i64", _LISTED), f.binary("sub", end, first)

        def consider(i: Value, count: Value) -> list[Value]:
            self.values[variable] = i
            self.run([s for s in level if s in needed])
            block = f.binary(
                "lshr", f.affine(*((self._as_int64(x), k) for x, k in rows.row.terms)), rows.bits
            )
            fraction = f.binary("and", f.binary("mul", block, _GOLDEN), 0xFFFF)
            owner = f.binary("lshr", f.binary("mul", fraction, owners), 16)
            is_own = f.binary("icmp ult", f.binary("sub", owner, first), own)
            f.store(f.at(listed, "i64", count), i)
            return [f.binary("add", count, f.cast("zext", is_own, "i64"))]

        def one_slice(count: Value, k: Value) -> None:
            if self.prefetched:
                ahead = f.least(f.binary("add", k, _PREFETCH_DISTANCE), f.binary("sub", count, 1))
                self._prefetch(f.word(listed, ahead, "i64"))
            self.values[variable] = f.word(listed, k, "i64")
            self.run(level)
            self._grid(1, [])

        def some_slices(start: Value) -> None:
            stop = f.least(f.binary("add", start, _LISTED), variable.extent)
            (count,) = f.loop(start, stop, 1, consider, constant(0))
            with f.when(f.binary("icmp ne", count, 0)):
                f.loop(0, count, 1, functools.partial(one_slice, count))

        f.loop(0, variable.extent, _LISTED, some_slices)

    def _chunk(self, chunk: Value) -> None:
        """One row of each partial slot. Until the end, a short row stays on the stack, apart from
        those of other threads, and its elements may stay vectors."""
        f, kernel, units = self.f, self.kernel, math.prod(self.outer_counts)
        partials = [s for s in stores_in(kernel.statements) if s.partial]
        bases, lanes = list(self.slots), max(self.plan.grid_lanes, default=0)
        ops, rows = {s.slot: s.combine for s in partials if s.combine}, {}
        for slot, op in ops.items():
            dtype, width = kernel.slots[slot].dtype, kernel.slots[slot].size // kernel.chunks
            element = stored_element_of(dtype)
            self.slots[slot] = f.at(bases[slot], element, f.affine((chunk, width)))
            if width * dtype.itemsize * len(ops) <= _PARTIAL_BYTES_ON_STACK:
                rows[slot] = self.slots[slot], dtype, width
                width += 4 * self.plan.native
                self.slots[slot] = f.allocate(element, width)
                self.padded.add(slot)
            self._fill(self.slots[slot], dtype, identity(op, dtype), width)
        for slot in self._summed_in_lanes() if lanes else ():
            dtype, count = (
                kernel.slots[slot].dtype,
                kernel.slots[slot].size // kernel.chunks * lanes,
            )
            self.totals[slot] = f.allocate(stored_element_of(dtype), count), lanes
            self._fill(self.totals[slot][0], dtype, identity(ops[slot], dtype), count)
        first, end = (
            f.binary("udiv", f.affine((chunk, units), offset=k * units), kernel.chunks)
            for k in (0, 1)
        )
        with f.when(f.binary("icmp slt", first, end)):
            f.loop(first, end, 1, self._unit)
        for slot in self.totals:
            width = kernel.slots[slot].size // kernel.chunks
            f.loop(0, width, 1, functools.partial(self._add_lanes, slot, ops[slot]))
        for slot, (row, dtype, width) in rows.items():
            self._copy(self.slots[slot], row, dtype, width)
        self.slots = bases

    def _summed_in_lanes(self) -> list[int]:
        """The partial slots that have an accumulator for each lane of the grid."""
        loops = (s for s in walk(self.kernel.statements) if id(s) in self.plan.per_lane)
        apart = {store.slot for store in stores_in(list(loops))}
        stores = (s for s in stores_in(self.kernel.statements) if s.partial and s.slot not in apart)
        slots = (s.slot for s in stores if self.plan.sums_in_lanes or isinstance(s.index, Const))
        return list(dict.fromkeys(slots))

    def _add_lanes(self, slot: int, op: Op, index: Value) -> None:
        f, dtype, (start, lanes) = self.f, self.kernel.slots[slot].dtype, self.totals[slot]
        place = f.at(start, stored_element_of(dtype), f.affine((index, lanes)))
        total = self._horizontal(op, dtype, self._read(place, dtype, lanes))
        self._write(self._address(slot, index), dtype, total)

    def _set(
        self, pointer: Value, dtype: DType, count: int, values: Callable[[Value, int], Value]
    ) -> None:
        """Store `values(at, length)` over `count` elements, a vector at a time."""
        lanes, element = self.plan.native, stored_element_of(dtype)
        whole, rest = count - count % lanes, count % lanes
        put = lambda at, n: self._write(self.f.at(pointer, element, at), dtype, values(at, n))
        self.f.unless_zero(whole, lambda: self.f.loop(0, whole, lanes, lambda at: put(at, lanes)))
        if varies(rest):
            self.f.unless_zero(rest, lambda: self.f.loop(whole, count, 1, lambda at: put(at, 0)))
        elif rest:
            put(constant(whole), rest)

    def _fill(self, pointer: Value, dtype: DType, number: float, count: int) -> None:
        self._set(pointer, dtype, count, lambda at, n: literal(number, dtype, n))

    def _copy(self, source: Value, target: Value, dtype: DType, count: int) -> None:
        read = lambda at, n: self._read(self.f.at(source, stored_element_of(dtype), at), dtype, n)
        self._set(target, dtype, count, read)

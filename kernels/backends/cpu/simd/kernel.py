"""A kernel as an LLVM function with explicit vectors: its grid, cut into tasks.

How its tasks are cut never depends on the number of threads, so neither do the results.
"""

import math
from collections.abc import Callable, Sequence

from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.llvm.builder import Value, constant
from functrace.kernels.backends.cpu.llvm.instructions import literal, stored_element_of
from functrace.kernels.backends.cpu.schedule.peel_and_tile import TiledTranspose
from functrace.kernels.backends.cpu.simd.loops import LoopEmitter
from functrace.kernels.backends.cpu.threads import pool
from functrace.kernels.ir.loop import Kernel, stores_in
from functrace.kernels.ir.scalar import Const
from functrace.kernels.ir.sizes import greatest, is_always, least, varies
from functrace.primitives.reductions import identity

_PARTIAL_BYTES_ON_STACK = 64 << 10
_LONG_KERNEL = 1 << 32  # scalar operations: enough to keep Ctrl-C waiting
_MIN_TASKS = 64
_MIN_TASK_WORK = 2000  # vector instructions
_MAX_RUN = 64  # steps along an axis, in one unit
_TILE_ROWS = 16  # a whole cache line of each row that is read across


class KernelEmitter(LoopEmitter):
    def __init__(self, kernel: Kernel, name: str, vector_bytes: int, in_place: bool = True) -> None:
        """Unless it may run `in_place`, no slot that it writes has the memory of one it reads."""
        super().__init__(pool.task_function(name), kernel, vector_bytes, in_place)
        grid, lanes = kernel.grid, self.plan.grid_lanes
        self.steps = [max(n, 1) for n in lanes]
        if self.plan.transpose:
            self.steps[self.plan.transpose.depth] = max(lanes[-1], _TILE_ROWS)
        counts = [ceil_div(v.extent, n) for v, n in zip(grid, self.steps)]
        work = kernel.work // self.plan.native
        enough = greatest(least(_MIN_TASKS, work // _MIN_TASK_WORK), max(4 * kernel.chunks, 1))
        depth = next((n for n in range(len(grid)) if math.prod(counts[:n]) >= enough), len(grid))
        self.outer_counts = counts[: min(depth, 1) if kernel.has_write_conflicts else depth]
        # Along the last axis that is cut, a unit has several steps, which share what is hoisted.
        spare = math.prod(self.outer_counts) // (4 * enough)
        self.run_length = greatest(least(spare, _MAX_RUN), 1)
        self.outer_counts[-1:] = [ceil_div(n, self.run_length) for n in self.outer_counts[-1:]]

    def emit(self) -> pool.TaskFunction:
        f, kernel, units = self.f, self.kernel, math.prod(self.outer_counts)
        if kernel.grid:
            self.run(kernel.levels[0])
        f.loop(f.arguments[1], f.arguments[2], 1, self._chunk if kernel.chunks else self._unit)
        f.jump("done")
        f.start("done")
        f.do("ret void")
        work = kernel.work // (self.plan.native if self.plan.lanes else 1)
        return pool.TaskFunction(f, kernel.chunks or units, work)

    def _unit(self, number: Value) -> None:
        units = math.prod(self.outer_counts)
        if self.kernel.work > _LONG_KERNEL:
            work = self.kernel.work // units // 16
            pool.poll_now_and_then(self.f, self.context, number, work, units)
        if not self.kernel.grid:  # the one level has the stores, which must run within a chunk
            self.run(self.kernel.levels[0])
        self._grid(0, self.f.digits(number, self.outer_counts))

    def _grid(self, depth: int, digits: Sequence[Value]) -> None:
        if depth == len(self.kernel.grid):
            return
        f, variable, lanes = self.f, self.kernel.grid[depth], self.plan.grid_lanes[depth]

        transpose, statements = self.plan.transpose, self.kernel.levels[depth + 1]
        is_last = depth == len(self.kernel.grid) - 1

        def body() -> Sequence[Value]:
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
            f.loop(*(span or (0, variable.extent)), step, from_start)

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

    def _chunk(self, chunk: Value) -> None:
        """One row of each partial slot. Until the end, a short row stays on the stack, apart from
        those of other threads, and a sum at a constant index stays a vector."""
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
        scalars = {
            (s.slot, s.index.value): s for s in partials if isinstance(s.index, Const) and lanes
        }
        for key, store in scalars.items():
            dtype = store.value.dtype
            self.totals[key] = f.allocate(stored_element_of(dtype), lanes)
            self._fill(self.totals[key], dtype, identity(ops[store.slot], dtype), lanes)
        first, end = (
            f.binary("udiv", f.affine((chunk, units), offset=k * units), kernel.chunks)
            for k in (0, 1)
        )
        with f.when(f.binary("icmp slt", first, end)):
            f.loop(first, end, 1, self._unit)
        for (slot, index), store in scalars.items():
            dtype = store.value.dtype
            vector = self._read(self.totals[slot, index], dtype, lanes)
            total = self._horizontal(ops[slot], dtype, vector)
            self._write(self._address(slot, index), dtype, total)
        for slot, (row, dtype, width) in rows.items():
            self._copy(self.slots[slot], row, dtype, width)
        self.slots = bases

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

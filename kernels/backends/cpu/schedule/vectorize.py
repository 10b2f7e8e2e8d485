"""Chooses by the cost model which loops of a kernel to vectorize, and the length of their vectors.

A loop inside a vectorized one normally runs for all the lanes at once (outer-loop vectorization).
Where that needs gathers, it runs "per lane" instead: once for each lane, and vectorized itself.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.schedule.cost_model import (
    MAX_SHUFFLED_STRIDE,
    Body,
    Counts,
    Lanes,
    Limits,
    siblings,
)
from functrace.kernels.backends.cpu.schedule.peel_and_tile import tiled_transpose
from functrace.kernels.ir.loop import Kernel, Loop, Statement, stores_in, walk
from functrace.kernels.ir.scalar import LoopVar, Node
from functrace.kernels.ir.sizes import example_of, least, varies
from functrace.kernels.schedule.cost_model import Estimate

MAX_RUN = 4096  # terms that one accumulator may add in turn
_LANE_SUMS_BYTES = 16 << 10  # of partial results with an accumulator for each lane of a register
_LONG = 33  # iterations of a loop whose length is not taken into account
_SOME_WORK, _MUCH_WORK = 1 << 20, 1 << 24  # scalar operations, of typical kernels


class _Choice(NamedTuple):
    cycles: float
    vectors: tuple[Loop, ...] = ()
    per_lane: tuple[Loop, ...] = ()


def _total(choices: Sequence[_Choice]) -> _Choice:
    vectors = tuple(loop for choice in choices for loop in choice.vectors)
    per_lane = tuple(loop for choice in choices for loop in choice.per_lane)
    return _Choice(sum(choice.cycles for choice in choices), vectors, per_lane)


def _repeated(loops: Sequence[Loop], inner: Sequence[_Choice]) -> _Choice:
    return _total([x._replace(cycles=s.estimated_trips * x.cycles) for s, x in zip(loops, inner)])


def _cheapest(*choices: _Choice) -> _Choice:
    return min(choices, key=lambda choice: choice.cycles)


def _is_innermost(loop: Loop) -> bool:
    return not any(isinstance(s, Loop) for s in loop.body)


class VectorPlan:
    """Vector lengths: `lanes` by the `id` of a loop, `grid_lanes` by grid axis (0 if scalar).

    A loop's reductions have `sum_lanes` accumulators, into which a longer vector goes in pieces.
    """

    def __init__(self, kernel: Kernel, vector_bytes: int, runs: int = 1) -> None:
        nodes = [s for s in walk(kernel.statements) if isinstance(s, Node)]
        doubles = sum(node.dtype.itemsize == 8 and node.dtype.kind == "f" for node in nodes)
        self.native = vector_bytes // (8 if 4 * doubles > len(nodes) else 4)  # lanes in a register
        self.kernel, self.runs, self.limits = kernel, runs, Limits(vector_bytes)
        in_loops = any(isinstance(s, Loop) for s in kernel.statements)
        self._innermost = kernel.grid[-1] if kernel.grid and not in_loops else None
        loops: list[Loop] = []
        body = list(kernel.levels[-1])
        for variable, level in zip(kernel.grid[::-1], kernel.levels[-2::-1]):
            loops.insert(0, Loop(variable, body))
            body = [*level, loops[0]]
        points = math.prod(variable.extent for variable in kernel.grid)
        self._other_points = {id(loop): points // loop.variable.extent for loop in loops}
        self._bodies: dict[int, Body] = {}
        self._known: dict[tuple[int, LoopVar | None], Counts] = {}
        self.sums_in_lanes = bool(kernel.chunks) and self._may_sum_in_lanes(points)
        _, vectors, per_lane = self._scalar(body)
        self.per_lane = set(map(id, per_lane))
        self._vectors = len(vectors) + len(per_lane)
        self.lanes: dict[int, int] = {}
        self.sum_lanes: dict[int, int] = {}
        for loop in (*vectors, *per_lane):
            self.sum_lanes[id(loop)], self.lanes[id(loop)] = self._vector_lengths(loop)
        self.vectorizes_outer = not all(map(_is_innermost, vectors))
        self.grid_lanes = [self.lanes.get(id(loop), 0) for loop in loops]
        itemsize = vector_bytes // self.native
        self.transpose = tiled_transpose(kernel, self.native, itemsize, MAX_SHUFFLED_STRIDE)
        if self.transpose:
            self.lanes = {id(loops[-1]): self.native}
            self.grid_lanes = [0] * (len(loops) - 1) + [self.native]

    def _may_sum_in_lanes(self, points: int) -> bool:
        """Whether short partial results can have an accumulator for each lane of a chunk."""
        kernel, stores = self.kernel, stores_in(self.kernel.statements)
        slots = [kernel.slots[k] for k in {store.slot for store in stores if store.partial}]
        row = sum(slot.size // kernel.chunks * slot.dtype.itemsize for slot in slots)
        return row * self.native <= _LANE_SUMS_BYTES and points >= 4 * self.native * kernel.chunks

    def _counts(self, loop: Loop, variable: LoopVar | None) -> Counts:
        if (key := (id(loop), variable)) not in self._known:
            if id(loop) not in self._bodies:
                self._bodies[id(loop)] = Body(loop, self.limits)
            # Conflicting lanes must store in the grid's order.
            in_turn = self.limits.ordered_store * self.native
            conflicting = in_turn if variable is self._innermost else math.inf
            lanes = Lanes(
                variable,
                self.native,
                conflicting if self.kernel.has_write_conflicts else None,
                self.sums_in_lanes,
            )
            self._known[key] = self._bodies[id(loop)].counts(lanes)
        return self._known[key]

    def _scalar(self, statements: Sequence[Statement]) -> _Choice:
        """The best way to run the loops among these, outside any vector loop."""
        choices = []
        for loops in siblings(statements):
            own = [_Choice(self._counts(loop, None).cycles(1, self.limits)) for loop in loops]
            inner = [_total([x, self._scalar(loop.body)]) for x, loop in zip(own, loops)]
            scalar = _repeated(loops, inner)
            if loops[0].sequential:
                choices.append(scalar)
                continue
            vector = _total([self._vectorize(loop, self.limits.horizontal) for loop in loops])
            if id(loops[0]) in self._other_points and inner[0].vectors:  # less to run in parallel
                enough = least(self.limits.enough_tasks, 1 + 16 * self.kernel.work // _SOME_WORK)
                others, extent = self._other_points[id(loops[0])], loops[0].variable.extent
                tasks = [least(enough, others * n) for n in (extent, ceil_div(extent, self.native))]
                vector = vector._replace(cycles=vector.cycles * tasks[0] / tasks[1])
            choices.append(_cheapest(scalar, vector))
        return _total(choices)

    def _vectorize(self, loop: Loop, horizontal: float) -> _Choice:
        """Vectorize `loop`. `horizontal` is the cost of reducing a vector to a scalar."""
        body = self._vector(loop, loop.variable, by_lane=True)
        # Smooth in a long extent, so that nearby sizes get one schedule and so can share code.
        short = least(loop.variable.extent, 4 * self.native)
        vectors = ceil_div(short, self.native) + (loop.variable.extent - short) / self.native
        ending = horizontal * len(loop.reductions) * self.limits.instruction
        return _Choice(vectors * body.cycles + ending, (loop,), body.per_lane)

    def _vector(self, loop: Loop, variable: LoopVar, by_lane: bool) -> _Choice:
        """The best way to run one iteration for a register of `variable`, as one of two. `by_lane`
        allows its inner loops to run per lane."""
        limits = self.limits
        choices = [_Choice(self._counts(loop, variable).cycles(2, limits) / 2)]
        for loops in siblings(loop.body):
            first, extent = loops[0], loops[0].variable.extent
            inner = [self._vector(s, variable, by_lane and not s.sequential) for s in loops]
            best = _repeated(loops, inner)
            possible = by_lane and self.native // 2 < extent <= limits.max_per_lane
            possible &= not (self.kernel.has_write_conflicts or first.sequential)
            if possible and id(first) not in self._other_points and all(map(_is_innermost, loops)):
                start = limits.lane * limits.instruction
                each = sum(self._vectorize(s, limits.lane).cycles + start for s in loops)
                best = _cheapest(best, _Choice(self.native * each, per_lane=tuple(loops)))
            choices.append(best)
        return _total(choices)

    def _vector_lengths(self, loop: Loop) -> tuple[int, int]:
        """Of its accumulators, and of its other values. A length that decides the order of a sum
        must not depend on sizes that code takes at run time, save through a few comparisons.
        For any other, their present values are a good guess."""
        extent, native, work = loop.variable.extent, self.native, self.kernel.work
        if 2 * extent <= native:
            return (int(1 << (extent - 1).bit_length()),) * 2
        inner = [s for s in walk(loop.body) if isinstance(s, Loop)]
        if not self.per_lane.isdisjoint(map(id, inner)):
            return native, native
        others, most = self._other_points.get(id(loop)), self.limits.max_registers

        def fitting(registers: int, size: int) -> int:
            while registers > 1:
                tasks = others * ceil_div(size, registers * native) if inner and others else None
                has_tasks = tasks is None or tasks >= self.limits.enough_tasks
                if 2 * size > registers * native and has_tasks:
                    break
                registers //= 2
            return registers * native

        if others is not None and self.kernel.chunks:
            work, most = (_MUCH_WORK, most) if 2 * work >= _MUCH_WORK else (_MUCH_WORK // 4, 2)
            return (fitting(self._registers(loop, inner, _LONG, work, most), extent),) * 2
        sums = 0
        if loop.reductions:
            sums = fitting(self._registers(loop, inner, _LONG, _MUCH_WORK // 4, 2), extent)
            if extent > MAX_RUN * sums:  # it is summed in blocks
                return sums, sums
        filled, most = (_LONG, 2) if varies(extent) else (ceil_div(extent, native), most)
        work = max(example_of(work), _SOME_WORK * varies(work)) * self.runs
        others, size = example_of(others), max(example_of(extent), filled * native * varies(extent))
        lanes = max(sums, fitting(self._registers(loop, inner, filled, work, most), size))
        return sums or lanes, lanes

    def _registers(self, loop: Loop, inner: list[Loop], filled: int, work: int, most: int) -> int:
        """How many to interleave, in a loop that fills so many, and a kernel of that much work.
        More hide latency, but take longer to compile."""
        limits, counts = self.limits, [self._counts(s, loop.variable) for s in (loop, *inner)]
        code = lambda registers: sum(x.vector * registers + x.scalar for x in counts)
        cycles = functools.cache(functools.partial(self._cycles, loop, loop.variable))
        masking = self._bodies[id(loop)].masks * limits.mask * limits.instruction
        # Its share of the kernel's time, at about two scalar operations for each lane in a cycle.
        seconds = work / self._vectors / (2 * self.native * limits.hertz)

        def estimate(registers: int) -> Estimate:
            whole, rest = divmod(filled, registers)
            edges = 2 * registers if whole >= 4 else filled  # registers outside the interior
            total = whole * cycles(registers) + (rest and cycles(rest)) + edges * masking
            size = code(registers) * (whole > 0) + code(max(rest, 1))
            excess = code(registers) / limits.max_code * (registers > 1)
            return Estimate(seconds * total / (filled * cycles(1)), registers, 0, int(size), excess)

        lengths = [n for n in (1, 2, 4) if n <= most and n // 2 < filled]
        return min(lengths, key=lambda n: estimate(n).rank(limits.compilation))

    def _cycles(self, loop: Loop, variable: LoopVar, registers: int) -> float:
        """Of one iteration, with inner loops of a typical length."""
        inner = (self._cycles(s, variable, registers) for s in loop.body if isinstance(s, Loop))
        return self._counts(loop, variable).cycles(registers, self.limits) + _LONG * sum(inner)

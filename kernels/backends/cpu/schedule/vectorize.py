"""Chooses by estimated cost which loops of a kernel to vectorize.

A loop inside a vectorized one normally runs for all the lanes at once (outer-loop vectorization).
Where that needs gathers, it runs "per lane" instead: once for each lane, and vectorized itself.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.cpu.schedule.peel_and_tile import tiled_transpose
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.ir.scalar import Const, Load, LoopVar, Node, Op, stride
from functrace.kernels.ir.sizes import least

MAX_SHUFFLED_STRIDE = 4  # up to this, a strided access is whole vectors and a shuffle
_MIN_TASKS = 4  # for the thread pool; a choice that leaves fewer is penalized
_SHORT_BODY, _LONG_BODY = 25, 120  # statements
_HOT_WORK = 1 << 24  # scalar operations that repay more compile time for unrolling
_MAX_PER_LANE = 256  # iterations; beyond this, the data of all the lanes would not stay in cache


class _Choice(NamedTuple):
    cost: float
    vectors: tuple[Loop, ...] = ()
    per_lane: tuple[Loop, ...] = ()


def _total(choices: Sequence[_Choice]) -> _Choice:
    vectors = tuple(loop for choice in choices for loop in choice.vectors)
    per_lane = tuple(loop for choice in choices for loop in choice.per_lane)
    return _Choice(sum(choice.cost for choice in choices), vectors, per_lane)


def _repeated(loops: Sequence[Loop], inner: Sequence[_Choice]) -> _Choice:
    return _total([x._replace(cost=s.estimated_trips * (x.cost + 1)) for s, x in zip(loops, inner)])


def _cheapest(*choices: _Choice) -> _Choice:
    return min(choices, key=lambda choice: choice.cost)


def _siblings(statements: Sequence[Statement]) -> Iterator[list[Loop]]:
    """The loops, by variable. Each set is vectorized alike, to share cached rows and rounding."""
    loops = [s for s in statements if isinstance(s, Loop)]
    for variable in dict.fromkeys(loop.variable for loop in loops):
        yield [loop for loop in loops if loop.variable is variable]


def _is_innermost(loop: Loop) -> bool:
    return not any(isinstance(s, Loop) for s in loop.body)


def _is_map(loop: Loop) -> bool:
    """Whether it is innermost and combines nothing, so that its vector length changes no result."""
    combines = any(isinstance(s, Store) and s.combine for s in loop.body)
    return _is_innermost(loop) and not loop.reductions and not combines


class VectorPlan:
    """Vector lengths: `lanes` by the `id` of a loop, `grid_lanes` by grid axis (0 if scalar)."""

    def __init__(self, kernel: Kernel, vector_bytes: int, runs: int = 1) -> None:
        nodes = [s for s in walk(kernel.statements) if isinstance(s, Node)]
        doubles = sum(node.dtype.itemsize == 8 and node.dtype.kind == "f" for node in nodes)
        self.native = vector_bytes // (8 if 4 * doubles > len(nodes) else 4)  # lanes in a register
        self.has_write_conflicts, self.is_hot = kernel.has_write_conflicts, kernel.work >= _HOT_WORK
        self.runs_long = runs > 1 and kernel.work * runs >= _HOT_WORK // 2
        in_loops = any(isinstance(s, Loop) for s in kernel.statements)
        self._innermost = kernel.grid[-1] if kernel.grid and not in_loops else None
        loops: list[Loop] = []
        body = list(kernel.levels[-1])
        for variable, level in zip(kernel.grid[::-1], kernel.levels[-2::-1]):
            loops.insert(0, Loop(variable, body))
            body = [*level, loops[0]]
        points = math.prod(variable.extent for variable in kernel.grid)
        self._other_points = {id(loop): points // loop.variable.extent for loop in loops}
        _, vectors, per_lane = self._scalar(body)
        self.per_lane = set(map(id, per_lane))
        self.lanes = {id(loop): self._vector_length(loop) for loop in (*vectors, *per_lane)}
        self.vectorizes_outer = not all(map(_is_innermost, vectors))
        self.grid_lanes = [self.lanes.get(id(loop), 0) for loop in loops]
        itemsize = vector_bytes // self.native
        self.transpose = tiled_transpose(kernel, self.native, itemsize, MAX_SHUFFLED_STRIDE)
        if self.transpose:
            self.lanes = {id(loops[-1]): self.native}
            self.grid_lanes = [0] * (len(loops) - 1) + [self.native]

    def _vector_length(self, loop: Loop) -> int:
        """Interleaving several registers hides latency, but takes longer to compile."""
        extent, statements = loop.variable.extent, list(walk(loop.body))
        is_hot = self.is_hot and _is_innermost(loop)
        fits = lambda count: extent > 4 * count * self.native or extent % (count * self.native) == 0
        if is_hot and _SHORT_BODY < len(statements) < _LONG_BODY and fits(4):
            return 4 * self.native
        if self.runs_long and len(statements) < 3 * _LONG_BODY and _is_map(loop):
            lanes = (4 if _SHORT_BODY < len(statements) < _LONG_BODY // 2 else 2) * self.native
            if extent > 4 * lanes or -extent % lanes < self.native:
                return lanes
        is_short = len(statements) < _LONG_BODY * (3 if is_hot else 1)
        has_lane_loops = not self.per_lane.isdisjoint(map(id, statements))
        is_long = lambda: _is_innermost(loop) or extent >= 16 * self.native
        sums_columns = not _is_innermost(loop) and len(statements) <= _SHORT_BODY
        if is_short and not has_lane_loops and (sums_columns or is_long()) and fits(2):
            return (4 if sums_columns and fits(4) else 2) * self.native
        return self.native if 2 * extent > self.native else int(1 << (extent - 1).bit_length())

    def _scalar(self, statements: Sequence[Statement]) -> _Choice:
        """The best way to run these outside any vector loop."""
        choices = [_Choice(work_of([s for s in statements if not isinstance(s, Loop)]))]
        for loops in _siblings(statements):
            inner = [self._scalar(loop.body) for loop in loops]
            scalar = _repeated(loops, inner)
            if loops[0].sequential:
                choices.append(scalar)
                continue
            vector = _total([self._vectorize(loop, 14) for loop in loops])
            if id(loops[0]) in self._other_points and inner[0].vectors:  # less to run in parallel
                others, extent = self._other_points[id(loops[0])], loops[0].variable.extent
                tasks = [
                    min(_MIN_TASKS, others * n) for n in (extent, ceil_div(extent, self.native))
                ]
                vector = vector._replace(cost=vector.cost * tasks[0] / tasks[1])
            choices.append(_cheapest(scalar, vector))
        return _total(choices)

    def _vectorize(self, loop: Loop, horizontal_cost: int) -> _Choice:
        """Vectorize `loop`. `horizontal_cost` is the cost of reducing a vector to a scalar."""
        body = self._vector(loop.body, loop.variable, by_lane=True)
        # Smooth in a long extent, so that nearby sizes get one schedule and so can share code.
        short = least(loop.variable.extent, 4 * self.native)
        vectors = ceil_div(short, self.native) + (loop.variable.extent - short) / self.native
        cost = vectors * (1 + body.cost)
        return _Choice(cost + horizontal_cost * len(loop.reductions), (loop,), body.per_lane)

    def _vector(self, statements: Sequence[Statement], variable: LoopVar, by_lane: bool) -> _Choice:
        """The best way to run these in a vector loop over `variable`. `by_lane` allows per lane."""
        plain = (s for s in statements if not isinstance(s, Loop))
        choices = [_Choice(sum(self._statement_cost(s, variable) for s in plain))]
        for loops in _siblings(statements):
            first, extent = loops[0], loops[0].variable.extent
            inner = [self._vector(s.body, variable, by_lane and not s.sequential) for s in loops]
            best = _repeated(loops, inner)
            possible = by_lane and self.native // 2 < extent <= _MAX_PER_LANE
            possible &= not (self.has_write_conflicts or first.sequential)
            if possible and id(first) not in self._other_points and all(map(_is_innermost, loops)):
                each = sum(self._vectorize(loop, 4).cost + 4 for loop in loops)
                best = _cheapest(best, _Choice(self.native * each, per_lane=tuple(loops)))
            choices.append(best)
        return _total(choices)

    def _statement_cost(self, s: Node | Store, variable: LoopVar) -> float:
        if isinstance(s, Store):
            step = stride(s.index, variable)
            if self.has_write_conflicts and step != 1:  # lanes must store in the grid's order
                return 5 * self.native if variable is self._innermost else math.inf
            is_horizontal = s.partial and step == 0 and not isinstance(s.index, Const)
            return 2 * self._access_cost(step) + 10 * is_horizontal
        if isinstance(s, Load):
            return self._access_cost(stride(s.index, variable))
        return 20 * (self.native if variable in s.free else 1) if s.op == Op.CALL else 1

    def _access_cost(self, step: int | None) -> float:
        if step is not None and -1 <= step <= MAX_SHUFFLED_STRIDE:
            return 1 + 2 * (abs(step) - 1) if step else 1
        return 1.5 * self.native

"""Choose which loops of a kernel run as vectors: at most one along any nesting, by estimated cost."""

import math
from collections.abc import Sequence

from functrace.kernels.cpu.patterns import turned_loads
from functrace.kernels.loops import Kernel, Loop, Statement, Store, walk
from functrace.kernels.scalars import Node, stride

WIDEST_SHUFFLED_STRIDE = 4
_ENOUGH_TASKS = 4
_SHORT_BODY, _LONG_BODY = 25, 120
_HOT_WORK = 1 << 24


def _access_cost(step: int | None, lanes: int) -> float:
    if step is not None and -1 <= step <= WIDEST_SHUFFLED_STRIDE:
        return 1 + 2 * (abs(step) - 1) if step else 1
    return 1.5 * lanes


def _vector_cost(
    statements: Sequence[Statement], variable: Node, lanes: int, colliding: bool
) -> float:
    total = 0.0
    for s in statements:
        if isinstance(s, Loop):
            passes = 100 if s.open_ended else s.variable.extent
            total += passes * (1 + _vector_cost(s.body, variable, lanes, colliding))
        elif isinstance(s, Store):
            step = stride(s.index, variable)
            if colliding and step != 1:  # two lanes might meet
                return float("inf")
            total += 2 * _access_cost(step, lanes)
        elif s.op == "load":
            total += _access_cost(stride(s.operands[0], variable), lanes)
        else:
            total += 20 * (lanes if variable in s.free else 1) if s.op == "call" else 1
    return total


class VectorPlan:
    """`lanes` holds the vector length of each chosen loop, by its identity or its grid position."""

    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        nodes = [s for s in walk(kernel.statements) if isinstance(s, Node)]
        wide = sum(node.dtype.itemsize == 8 and node.dtype.kind == "f" for node in nodes)
        self.native = vector_bytes // (8 if 4 * wide > len(nodes) else 4)
        self.colliding, self.is_hot = kernel.colliding, kernel.work >= _HOT_WORK
        loops: list[Loop] = []
        body = list(kernel.levels[-1])
        for variable, level in zip(kernel.grid[::-1], kernel.levels[-2::-1]):
            loops.insert(0, Loop(variable, body))
            body = [*level, loops[0]]
        self._tasks = {id(loop): self._points(kernel.grid, n) for n, loop in enumerate(loops)}
        _, chosen = self._choose(body)
        self.lanes = {id(loop): self._length(loop) for loop in chosen}
        self.grid_lanes = [self.lanes.get(id(loop), 0) for loop in loops]
        self.turn = turned_loads(kernel, self.native, WIDEST_SHUFFLED_STRIDE)
        if self.turn:
            self.lanes = {id(loops[-1]): self.native}
            self.grid_lanes = [0] * (len(loops) - 1) + [self.native]

    @staticmethod
    def _points(grid: Sequence[Node], without: int) -> int:
        return math.prod(variable.extent for n, variable in enumerate(grid) if n != without)

    def _length(self, loop: Loop) -> int:
        """Several registers at a time hide latency, but take longer to compile."""
        extent, statements = loop.variable.extent, sum(1 for _ in walk(loop.body))
        is_innermost = not any(isinstance(s, Loop) for s in loop.body)
        longest = _LONG_BODY * (3 if self.is_hot and is_innermost else 1)
        fits = lambda count: extent % (count * self.native) == 0 or extent > 4 * count * self.native
        if self.is_hot and is_innermost and _SHORT_BODY < statements < _LONG_BODY and fits(4):
            return 4 * self.native
        if statements < longest and fits(2) and (is_innermost or extent >= 16 * self.native):
            return 2 * self.native
        return min(self.native, 1 << (extent - 1).bit_length())

    def _choose(self, statements: Sequence[Statement]) -> tuple[float, list[Loop]]:
        total, chosen = 0.0, []
        for s in statements:
            if not isinstance(s, Loop):
                total += 20 if isinstance(s, Node) and s.op == "call" else 1
                continue
            extent = 100 if s.open_ended else s.variable.extent
            inner, inner_loops = self._choose(s.body)
            cost = extent * (inner + 1)
            if not s.sequential:
                passes = -(-extent // self.native)
                whole = passes * (1 + _vector_cost(s.body, s.variable, self.native, self.colliding))
                whole += 10 * len(s.reductions)
                if id(s) in self._tasks and inner_loops:  # fewer tasks for the threads to share
                    others = self._tasks[id(s)]
                    whole *= min(_ENOUGH_TASKS, others * extent) / min(
                        _ENOUGH_TASKS, others * passes
                    )
                if whole < cost:
                    cost, inner_loops = whole, [s]
            total += cost
            chosen += inner_loops
        return total, chosen

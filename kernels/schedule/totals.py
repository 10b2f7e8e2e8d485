"""Counting the bytes that a step moves and the arithmetic that it does."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store
from functrace.kernels.ir.parts import parts_of
from functrace.kernels.ir.plan import Branch, Launch, LibraryCall, Matmul, Repeat, Step, While
from functrace.kernels.ir.scalar import INDEX, Load, Op


class Cost(NamedTuple):
    """An element that is read many times counts once, and so does a call such as `exp`."""

    bytes: int
    operations: int


def _kernel_cost(kernel: Kernel) -> Cost:
    accesses: collections.Counter[int] = collections.Counter()

    def operations(statements: Sequence[Statement], times: int) -> int:
        total = 0
        for s in statements:
            if isinstance(s, Loop):
                iterations = times * (1 if s.is_while else s.variable.extent)
                total += operations(s.body, iterations) + iterations * sum(
                    len(x.operands) for x in s.reductions
                )
            elif isinstance(s, Store):
                accesses[s.slot] += times
                total += times * bool(s.combine)
            elif isinstance(s, Load):
                accesses[s.slot] += times
            elif s.dtype != INDEX and s.op != Op.BITCAST:
                total += times * (2 if s.op == Op.FMA else 1)
        return total

    extents = [variable.extent for variable in kernel.grid]
    count = sum(operations(level, math.prod(extents[:n])) for n, level in enumerate(kernel.levels))
    moved = (min(accesses[n], s.size) * s.dtype.itemsize for n, s in enumerate(kernel.slots))
    return Cost(sum(moved), count)


def total_cost(steps: Iterable[Step], times: int = 1) -> Cost:
    costs = list(map(cost_of, steps))
    return Cost(times * sum(c.bytes for c in costs), times * sum(c.operations for c in costs))


def cost_of(step: Step) -> Cost:
    """A loop of unknown length counts one iteration, a branch its costliest case, a call none."""
    if isinstance(step, Launch):
        return _kernel_cost(step.kernel)
    if isinstance(step, Branch):
        return max(map(total_cost, step.cases))
    if isinstance(step, (Repeat, While)):
        return total_cost(step.body, step.count if isinstance(step, Repeat) else 1)
    if parts := parts_of(step):
        return total_cost(parts.plan.steps, parts.count)
    if isinstance(step, Matmul):
        batch, m, n, k = math.prod(step.batch), step.m, step.n, step.k
        most = (batch * size * step.dtype.itemsize for size in (m * k, k * n, m * n))
        return Cost(sum(map(min, most, (b.size for b in step.buffers))), 2 * batch * m * n * k)
    operations = getattr(step.kernel, "operations", 0) if isinstance(step, LibraryCall) else 0
    return Cost(sum(buffer.size for buffer in step.buffers), operations)

"""Software prefetching, for kernels with too few threads to keep memory busy while they compute.

Each load of a large array also asks the last-level cache for what it will load in the next round of
its grid-stride loop.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.ir.scalar import INDEX, Const, LoopVar, Node, Op

_MAX_READS = 16  # each takes registers for its address


class Prefetch(NamedTuple):
    """What these reads will be so many elements on, while `variable` is below `end`."""

    reads: Sequence[tuple[ir.Read, int]]
    variable: LoopVar
    end: int


def _stride(node: Node, variable: LoopVar) -> float:
    """For one step of a variable, short of where it is clamped. NaN if that is not constant."""
    if variable not in node.free or node is variable:
        return node is variable
    if node.dtype == INDEX and node.affine.terms != ((node, 1),):
        return sum(k * _stride(atom, variable) for atom, k in node.affine.terms)
    is_clamp = node.op == Op.MIN and isinstance(node.operands[1], Const)
    return _stride(node.operands[0], variable) if is_clamp else math.nan


def _prefetching(loop: ir.For, limits: Limits) -> ir.For:
    reads, place = [], 0
    for k, s in enumerate(loop.body):
        if isinstance(s, ir.Read) and s.memory.space == ir.Space.GLOBAL:
            size, distance = s.memory.size, _stride(s.operands[0], loop.variable)
            is_large = 4 * size * s.dtype.itemsize > limits.cache_bytes and size != ANY_SIZE
            if is_large and 0 < distance <= size / 3:
                reads.append((s, int(distance)))
                place = k + 1
    if not 0 < len(reads) <= _MAX_READS:
        return loop
    # The last round may lack some of its points.
    prefetch: Any = Prefetch(reads, loop.variable, loop.variable.extent - 2)
    return loop._replace(body=[*loop.body[:place], prefetch, *loop.body[place:]])


def with_prefetches(kernel: ir.GpuKernel, schedule: Schedule, limits: Limits) -> ir.GpuKernel:
    threads = schedule.block * schedule.blocks
    if schedule.rounds <= 2 or 2 * threads > limits.processors * limits.max_threads:
        return kernel
    body = [_prefetching(s, limits) if isinstance(s, ir.For) else s for s in kernel.body]
    return replace(kernel, body=body)

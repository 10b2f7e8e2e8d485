"""Where a kernel waits for the one before it: after it has started the loads that need not wait.

A brief kernel's time is mostly the latency of a chain of loads, such as a loop's counter and then
a row of a sequence. Those from settled slots, which no kernel nearby writes, overlap the wait.
"""

from collections.abc import Sequence, Set
from typing import NamedTuple

from functrace.kernels.backends.gpu import ir
from functrace.kernels.ir.scalar import Const, Node, reachable

_MAX_REGISTERS = 24  # that the early loads fill


class Wait(NamedTuple):
    slots: Sequence[int]  # the inputs that must not be read before


def with_wait(kernel: ir.GpuKernel, settled: Set[int]) -> Sequence[ir.Statement]:
    """The kernel's body. Its first thread always reaches the wait, so that when a kernel has ended,
    all before it have."""

    late = [k for k, slot in enumerate(kernel.slots) if not slot.written and k not in settled]

    def placed(body: Sequence[ir.Statement], known: set[Node]) -> list:
        before, last = body[:-1], body[-1] if body else None
        is_plain = all(isinstance(s, Node) and not isinstance(s, ir.Read) for s in before)
        if is_plain and isinstance(last, ir.If):  # the test of the grid's end
            inside = placed(last.body, known.union(before))  # type: ignore[arg-type]
            return [*before, last._replace(body=inside)]
        possible, reads, registers = set(known), [], 0.0
        for s in body:
            if not isinstance(s, Node) or isinstance(s, ir.Shuffle):
                continue
            if not all(x in possible or isinstance(x, Const) for x in s.operands):
                continue
            if isinstance(s, ir.Read):
                size = max(s.width * s.dtype.itemsize / 4, 1)
                is_settled = s.memory.space == ir.Space.GLOBAL and s.memory.number in settled
                if not is_settled or registers + size > _MAX_REGISTERS:
                    continue
                reads.append(s)
                registers += size
            possible.add(s)
        early = set(reachable(reads, known))
        is_early = lambda s: isinstance(s, Node) and s in early
        return [*filter(is_early, body), Wait(late), *(s for s in body if not is_early(s))]

    return placed(kernel.body, {kernel.block, kernel.thread})

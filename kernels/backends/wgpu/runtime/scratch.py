"""Dividing a plan's scratch memory into blocks, as wgpu cannot use one large buffer."""

import bisect
from collections.abc import Iterable, Sequence

from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Plan, Step

_MAX_SLACK = 4  # a block serves buffers down to this many times smaller


def _overlapping(buffers: Iterable[Buffer]) -> set[Buffer]:
    """Those that share some of the plan's scratch memory with another of them."""
    found: set[Buffer] = set()
    furthest = Buffer(0)
    for buffer in sorted(buffers, key=lambda x: x.offset):
        if buffer.size and buffer.overlaps(furthest):
            found.update((buffer, furthest))
        furthest = max(furthest, buffer, key=lambda x: x.offset + x.size)
    return found


def _note_uses(steps: Sequence[Step], ranges: dict[Buffer, list[int]], time: int) -> int:
    """Extend the buffers' live ranges, and return the time after the steps.

    A buffer may keep its contents from one iteration to the next although no step before the loop
    names it, as a scan's stacked results do. Only one that the plan overlaps with another is sure
    not to.
    """
    for step in steps:
        start = time = time + 1
        for buffer in ir.buffers_of(step):
            ranges.setdefault(buffer, [time, time])[1] = time
        for body in ir.bodies_of(step):
            time = _note_uses(body, ranges, time)
        if isinstance(step, (ir.Repeat, ir.While)):
            used = {buffer for buffer, _ in ir.uses(step) if buffer.entry is None}
            for buffer in used - _overlapping(used):
                ranges[buffer] = [min(ranges[buffer][0], start), time]
    return time


def scratch_blocks(plan: Plan) -> tuple[dict[Buffer, int], list[int]]:
    """A block for each scratch buffer, shared by those that are never live together; and sizes."""
    ranges: dict[Buffer, list[int]] = {}
    _note_uses(plan.steps, ranges, 0)
    scratch = [buffer for buffer in ranges if buffer.entry is None]
    events = sorted((ranges[b][end], end, n) for n, b in enumerate(scratch) for end in (0, 1))
    blocks: dict[Buffer, int] = {}
    sizes: list[int] = []
    free: list[tuple[int, int]] = []
    for _, is_end, number in events:
        buffer = scratch[number]
        if is_end:
            bisect.insort(free, (sizes[blocks[buffer]], blocks[buffer]))
            continue
        at = bisect.bisect(free, (buffer.size, -1))
        if at < len(free) and free[at][0] <= _MAX_SLACK * max(buffer.size, ir.ALIGNMENT):
            blocks[buffer] = free.pop(at)[1]
        else:
            blocks[buffer] = len(sizes)
            sizes.append(buffer.size)
    return blocks, sizes

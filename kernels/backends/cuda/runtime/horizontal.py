"""Horizontal fusion: brief launches of a loop that do not depend on each other become one.

Each keeps its own schedule, on its own range of blocks. That saves their launches, and the forks
and joins of the graph, across which no kernel can start early.
"""

from collections.abc import Callable, Sequence

from functrace.core.errors import user_source
from functrace.core.settings import config
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.prelude import MAX_WORDS
from functrace.kernels.backends.cuda.codegen.printer import print_side_by_side
from functrace.kernels.backends.cuda.parts import FixedParts, SourceLaunch
from functrace.kernels.backends.cuda.runtime.functions import schedule_of
from functrace.kernels.backends.cuda.runtime.launch_order import (
    conflicts_among,
    hazards_of,
    settled_among,
)
from functrace.kernels.backends.gpu.lower import lower
from functrace.kernels.backends.gpu.search import best_candidate
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Launch, Step

_MAX_SECONDS = 6e-6  # of each launch
_MAX_CODE = 3000  # instructions of them all, which compile on one core


def _fit_together(launches: Sequence[Launch]) -> bool:
    """Whether all their blocks can run at once, each as large as the largest."""
    limits = driver.limits().scheduling
    if config.deterministic and any(x.kernel.has_write_conflicts for x in launches):
        return False
    _, schedules, estimates = zip(*(best_candidate(x.kernel, limits) for x in launches))
    registers = max(s.block for s in schedules) * max(x.registers for x in estimates)
    return (
        max(x.seconds for x in estimates) <= _MAX_SECONDS
        and 2 * registers <= limits.registers  # with room for the error of that estimate
        and sum(s.blocks for s in schedules) <= limits.processors * (limits.registers // registers)
        and sum(x.code for x in estimates) <= _MAX_CODE
        and sum(x.shared_bytes for x in estimates) <= limits.shared_bytes // 2
        and sum(len(x.buffers) for x in launches) <= MAX_WORDS
    )


def _groups(steps: Sequence[Step]) -> list[list[Step]]:
    """Independent steps, in an order in which the groups can run. A launch joins others at its
    own depth in the graph, or at a later one if nothing needs it sooner."""
    conflicts, depths = conflicts_among(steps), list[int]()
    for earlier in conflicts:
        depths.append(1 + max((depths[k] for k in earlier), default=-1))
    levels: list[list[list]] = [[] for _ in range(max(depths) + 1)]
    latest = [max(depths)] * len(steps)
    for first in reversed(range(len(levels))):
        numbers = [number for number, depth in enumerate(depths) if depth == first]
        for number in sorted(numbers, key=latest.__getitem__):
            step, depth = steps[number], first
            options = (
                (later, group)
                for later in range(first, latest[number] + 1)
                for group in levels[later]
                if all(isinstance(x, Launch) for x in (step, *group))
                and _fit_together([step, *group])  # type: ignore[list-item]
            )
            if found := next(options, None):
                depth, group = found
                group.append(step)
            else:
                levels[first].append([step])
            for k in conflicts[number]:
                latest[k] = min(latest[k], depth - 1)
    return [group for level in levels for group in level]


def _fused(launches: Sequence[Launch], is_settled: Callable[[Buffer], bool]) -> ir.LibraryCall:
    used = [pair for launch in launches for pair in ir.uses(launch)]
    written = dict.fromkeys(buffer for buffer, writes in used if writes)
    read = dict.fromkeys(buffer for buffer, _ in used if buffer not in written)
    buffers, parts = [*read, *written], []
    for launch in launches:
        hazards, limits = hazards_of(launch, is_settled), driver.limits().scheduling
        kernel = lower(launch.kernel, schedule_of(launch.kernel), limits, bool(hazards.overwritten))
        parts.append((kernel, hazards, list(map(buffers.index, launch.buffers))))
    blocks = sum(kernel.block.extent for kernel, _, _ in parts)
    threads = max(kernel.thread.extent for kernel, _, _ in parts)
    source = print_side_by_side("side_by_side", parts, len(buffers))
    whole = SourceLaunch(source, "side_by_side", (blocks,), (threads,), range(len(buffers)))
    whole = whole._replace(indirect=True, options=("--fmad=false",))
    return ir.LibraryCall(FixedParts([whole]), [None] * len(read), buffers, user_source())


def with_shared_launches(steps: Sequence[Step], in_loop: bool = False) -> list[Step]:
    """Outside loops it would save little, and a kernel would be compiled once for each company."""

    def inside(step: Step) -> Step:
        repeats = in_loop or not isinstance(step, ir.Branch)
        return ir.with_bodies(step, [with_shared_launches(x, repeats) for x in ir.bodies_of(step)])

    steps = list(map(inside, steps))
    # Effects keep their order without any conflict between their buffers.
    if not (in_loop and steps) or any(isinstance(x, ir.HostCall) for x in ir.all_steps(steps)):
        return steps
    is_settled, result = settled_among(steps), list[Step]()
    for group in _groups(steps):
        launches = [step for step in group if isinstance(step, Launch)]
        is_mixed = len({x.kernel.text for x in launches}) > 1  # copies share a launch anyway
        result += [_fused(launches, is_settled)] if is_mixed else group
    return result

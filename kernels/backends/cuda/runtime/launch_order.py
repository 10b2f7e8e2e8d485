"""Dependencies among steps, so that independent ones run concurrently or share a launch."""

import bisect
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from functrace.kernels.backends.cuda.codegen.prelude import MAX_WORDS
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.vendor.cublas import WORKSPACES
from functrace.kernels.backends.cuda.vendor.loader import VendorKernel
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.collectives import has_collectives
from functrace.kernels.ir.plan import Buffer, Step


@dataclass(eq=False)
class Task:
    """One step, or several launches of one kernel."""

    steps: list[Step]
    workspace: int = 0
    after: list["Task"] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for step in self.steps for buffer in ir.buffers_of(step)]


def overwritten_slots(launch: ir.Launch) -> list[int]:
    """The loaded slots whose memory the launch also stores to."""
    used = list(ir.uses(launch))
    stored = {buffer for buffer, writes in used if writes}
    return [slot for slot, (buffer, writes) in enumerate(used) if buffer in stored and not writes]


def settled_among(steps: Sequence[Step]) -> Callable[[Buffer], bool]:
    """Whether none of the steps writes to a buffer. Whatever runs before them has ended when the
    first one starts, so they can all read such a buffer at once."""
    written = {buffer for step in steps for buffer, writes in ir.uses(step) if writes}
    entries, scratch = {x.entry for x in written}, [x for x in written if x.entry is None]

    @functools.cache
    def is_settled(buffer: Buffer) -> bool:
        if buffer.entry is not None:
            return buffer.entry not in entries
        return buffer not in written and not any(map(buffer.overlaps, scratch))

    return is_settled


def hazards_of(launch: ir.Launch, is_settled: Callable[[Buffer], bool]) -> Hazards:
    settled = (slot for slot, buffer in enumerate(launch.buffers) if is_settled(buffer))
    return Hazards(frozenset(overwritten_slots(launch)), frozenset(settled))


def _needs_workspace(step: Step) -> bool:
    is_library = isinstance(step, ir.LibraryCall) and isinstance(step.kernel, VendorKernel)
    return is_library or isinstance(step, ir.Matmul)


def conflicts_among(steps: Sequence[Step], workspaces: Sequence[int] = ()) -> list[set[int]]:
    """For each step, the earlier ones that write what it uses, or use what it writes."""
    used = [list(ir.uses(step)) for step in steps]
    scratch = {b for pairs in used for b, _ in pairs if b.entry is None}
    cuts = sorted({b.offset + end for b in scratch for end in (0, b.size)})

    def regions(buffer: Buffer) -> Sequence[Hashable]:
        if buffer.entry is not None:
            return [("entry", buffer.entry)]
        return range(*(bisect.bisect_left(cuts, buffer.offset + end) for end in (0, buffer.size)))

    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    conflicts = []
    for number, (step, pairs) in enumerate(zip(steps, used)):
        read = {region for buffer, _ in pairs for region in regions(buffer)}
        written = {region for buffer, writes in pairs if writes for region in regions(buffer)}
        if workspaces and any(map(_needs_workspace, ir.all_steps([step]))):
            mine = [workspaces[number]] if isinstance(step, ir.Matmul) else range(WORKSPACES)
            written.update(("workspace", k) for k in mine)
        if has_collectives([step]):  # all ranks must start theirs in one order
            written.add("collectives")
        earlier = {writer[region] for region in read | written if region in writer}
        for region in read - written:
            readers.setdefault(region, []).append(number)
        for region in written:
            earlier.update(readers.pop(region, ()))
            writer[region] = number
        conflicts.append(earlier)
    return conflicts


def order(steps: Sequence[Step]) -> list[Task]:
    """Tasks in an order in which they can run, each naming only those it must directly follow."""
    workspaces, matmuls = [], 0
    for step in steps:
        workspaces.append(matmuls % WORKSPACES)
        matmuls += isinstance(step, ir.Matmul)
    conflicts = conflicts_among(steps, workspaces)

    # Steps at one depth are independent of each other.
    depths: dict[Task, int] = {}
    owners: list[Task] = []
    unfilled: dict[Hashable, Task] = {}
    for number, (step, earlier) in enumerate(zip(steps, conflicts)):
        depth = 1 + max((depths[owners[k]] for k in earlier), default=0)
        task = Task([], workspaces[number])
        if isinstance(step, ir.Launch):
            task = unfilled.setdefault((depth, step.kernel.text), task)
            if (len(task.steps) + 2) * len(step.buffers) > MAX_WORDS:
                del unfilled[depth, step.kernel.text]
        task.steps.append(step)
        task.after += [owners[k] for k in earlier]
        depths[task] = depth
        owners.append(task)

    tasks = sorted(depths, key=depths.__getitem__)
    places = {task: place for place, task in enumerate(tasks)}
    ancestors: dict[Task, int] = {}  # as bit sets of places
    for task in tasks:
        implied, direct = 0, []
        for other in sorted(set(task.after), key=places.__getitem__, reverse=True):
            if not implied >> places[other] & 1:
                direct.append(other)
                implied |= ancestors[other]
        task.after, ancestors[task] = direct, implied | 1 << places[task]
    return tasks

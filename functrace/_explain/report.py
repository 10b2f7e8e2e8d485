"""Gathering what there is to say of a compiled function."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functrace._explain.attribution import Lines, guessed_work
from functrace._explain.memory import Holder, holders
from functrace._explain.roofline import Roofline, roofline_for
from functrace.core import trees
from functrace.core.conversion import is_array_like
from functrace.core.devices import Device
from functrace.core.errors import Source
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.kernels.ir.parts import Parts, bodies_with_parts, parts_of
from functrace.kernels.ir.plan import (
    Branch,
    Buffer,
    HostCall,
    Launch,
    LibraryCall,
    Matmul,
    Origin,
    Repeat,
    Step,
    While,
    all_steps,
    bodies_of,
    uses,
)
from functrace.kernels.runtime.profiler import Stepper, is_effect
from functrace.kernels.schedule.totals import cost_of
from functrace.transforms.jit.stages import Compiled

_UNREMARKABLE = ("broadcast", "reshape")
_NAMES = {
    "contractible_mul": "mul",
    "kernel_call": "a whole loop",
    "partial_reduce": "partial reduce",
    "effect": "callback",
}
_APART = {
    "product": "a matrix product reads and writes memory",
    "library call": "a library call runs by itself",
    "routine": "a hand-written routine runs by itself",
}


class Link(NamedTuple):
    """An array that the step numbered `maker` writes for a later one, and why they did not fuse."""

    maker: int
    array: str
    reason: str


@dataclass
class StepReport:
    """In a loop, the figures are those of one pass. `seconds` is None if the step did not run.

    `share` is its part of a whole call's time, over all passes.
    """

    number: int
    kind: str
    summary: str
    within: tuple[tuple[int, int], ...]  # the (number, case) of each enclosing loop or branch
    bytes: int
    operations: int
    seconds: float | None
    share: float = 0.0
    roofline: float | None = None  # the least possible time over its own
    sources: dict[Source, float] = field(default_factory=dict)  # each one's part of its work
    notes: list[str] = field(default_factory=list)  # what the back end says of it
    links: list[Link] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # those of the function that it reads
    results: list[str] = field(default_factory=list)  # those of the function that it writes
    loops: str = ""  # the loop IR
    code: str = ""

    @property
    def lines(self) -> list[Source]:
        """The lines that it computes: forward, then backward."""
        lines = {source._replace(scopes=()) for source in self.sources}
        return sorted(lines, key=lambda source: (source.backward, source))

    @property
    def main_line(self) -> Source | None:
        """The line with the most work."""
        return (
            max(self.sources, key=self.sources.__getitem__)._replace(scopes=())
            if self.sources
            else None
        )


@dataclass(frozen=True)
class Report:
    """`memory` has the bytes of the arguments, the constants, the results and the scratch."""

    name: str
    target: str
    steps: list[StepReport]
    seconds: float | None
    memory: dict[str, int]
    holders: list[Holder]
    peaks: Roofline | None
    roofline: float | None
    transfers: Sequence[Any] = ()  # on a mesh, a `Transfer` for each array in each collective

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def kernels(self) -> list[StepReport]:
        """The steps that are neither loops nor branches."""
        return [step for step in self.steps if step.kind not in ("loop", "branch")]


def _origin_of(step: Step) -> Origin:
    if isinstance(step, HostCall):
        results = zip(step.buffers[len(step.operand_types) :], step.result_types)
        return Origin(results={buffer: (type, "") for buffer, type in results})
    return getattr(step, "origin", Origin())


def _kind_and_summary(step: Step) -> tuple[str, str]:
    if parts := parts_of(step):
        return "loop", f"{parts.count} parts of a batch, side by side"
    if isinstance(step, Repeat):
        return "loop", f"{step.count} passes"
    if isinstance(step, While):
        return "loop", "while its test holds"
    if isinstance(step, Branch):
        return "branch", f"one of {len(step.cases)} cases"
    if isinstance(step, Matmul):
        a = ArrayType((*step.batch, step.m, step.k), step.dtype)
        return "product", f"{a} @ {[step.k, step.n]}"
    if isinstance(step, LibraryCall):
        return "routine", getattr(step.kernel, "summary", type(step.kernel).__name__)
    primitives = [step.primitive] if isinstance(step, HostCall) else []
    primitives += [equation.primitive for equation in _origin_of(step).equations]
    names = [_NAMES.get(primitive.name, primitive.name) for primitive in primitives]
    counts = collections.Counter([name for name in names if name not in _UNREMARKABLE] or names)
    listed = ", ".join(name + f" x{count}" * (count > 1) for name, count in counts.items())
    return "library call" if isinstance(step, HostCall) else "kernel", listed or "copy"


class _Walk:
    def __init__(
        self, stepper: Stepper, lines: Lines, arguments: dict[int, str], results: dict[int, str]
    ):
        """The names are by entry of the address table."""
        self.stepper, self.arguments, self.results = stepper, arguments, results
        self.lines = lines
        self.notes = stepper.backend.notes(stepper.plan)
        self.reports: dict[int, StepReport] = {}  # by the identity of the step, in order
        self.makers: dict[Buffer, list[tuple[StepReport, Origin]]] = {}

    def add(self, steps: Sequence[Step], within: tuple[tuple[int, int], ...] = ()) -> None:
        for step in steps:
            number, seconds = len(self.reports) + 1, self.stepper.seconds.get(id(step))
            report = StepReport(number, *_kind_and_summary(step), within, *cost_of(step), seconds)
            report.notes += [self.notes[id(step)]] if id(step) in self.notes else []
            self.reports[id(step)] = report
            names = self.arguments, self.results
            if parts_of(step):  # its plan has an address table of its own
                self.arguments, self.results = {}, {}
            for case, body in enumerate(bodies_with_parts(step)):
                self.add(body, (*within, (number, case)))
            self.arguments, self.results = names
            if not bodies_with_parts(step):
                self._describe(step, report)

    def _describe(self, step: Step, report: StepReport) -> None:
        origin = _origin_of(step)
        report.sources = self.lines.of(step)
        if report.seconds and not isinstance(step, HostCall):
            peaks = roofline_for(self.stepper.device, step)
            least = max(report.bytes / peaks.bytes, report.operations / peaks.operations)
            report.roofline = min(least / report.seconds, 1.0)  # a cache beats the bandwidth
        if isinstance(step, (Launch, Matmul, LibraryCall)):
            report.code = self.stepper.source_of(step)
        report.notes += [f"It runs on the CPU, as {why}." for why in self._why_on_cpu(step)]
        report.loops = step.kernel.text if isinstance(step, Launch) else ""
        used = dict.fromkeys(uses(step))
        for buffer in (buffer for buffer, written in used if not written):
            report.links += [_link(*maker, buffer, report) for maker in self.makers.get(buffer, ())]
            if buffer not in self.makers and buffer.entry in self.arguments:
                report.arguments.append(self.arguments[buffer.entry])
        for buffer in (buffer for buffer, written in used if written):
            # What it also reads it replaces. Otherwise it may write just a part, as a scatter does.
            earlier = [] if (buffer, False) in used else self.makers.get(buffer, [])
            self.makers[buffer] = [*earlier, (report, origin)]
            if buffer.entry in self.results:
                report.results.append(self.results[buffer.entry])

    def _why_on_cpu(self, step: Step) -> list[str]:
        if self.stepper.device.array_module or is_effect(step):
            return []
        return getattr(self.stepper._compiled(step)[0], "on_cpu", [])

    def share_out(self, steps: Sequence[Step], share: float) -> None:
        """Divide `share` among the steps by their times, or by a guess if none of them ran."""
        reports = [self.reports[id(step)] for step in steps]
        weights = [report.seconds or 0 for report in reports]
        weights = weights if any(weights) else list(map(guessed_work, steps))
        unit = share / (sum(weights) or 1)
        for step, report, weight in zip(steps, reports, weights):
            report.share += unit * weight
            untimed, part = self._untimed(step) if isinstance(step, Repeat) else ([], 0.0)
            self.share_out(untimed, unit * weight * part)
            inner = [each for body in bodies_with_parts(step) for each in body]
            self.share_out(inner, unit * weight * (1 - part))

    def _untimed(self, loop: Repeat) -> tuple[list[Step], float]:
        """The steps that its first pass skipped, and the part of its time that is left for them."""
        seconds = self.stepper.seconds
        inner = (step for step in all_steps(loop.body) if not bodies_of(step))
        untimed = [step for step in inner if id(step) not in seconds and not is_effect(step)]
        if not untimed or id(loop) not in seconds:
            return [], 0.0
        timed = loop.count * sum(seconds.get(id(step), 0) for step in loop.body)
        return untimed, max(1 - timed / seconds[id(loop)], 0)


def _link(maker: StepReport, origin: Origin, buffer: Buffer, reader: StepReport) -> Link:
    type, reason = origin.results.get(buffer, (f"{buffer.size} bytes", ""))
    if maker.within != reader.within:
        reason = "they are not in the same loop or branch"
    elif maker.kind in _APART or reader.kind in _APART:
        reason = _APART.get(reader.kind) or _APART[maker.kind]
    elif _NAMES["kernel_call"] in (maker.summary, reader.summary):
        reason = "a whole loop is a kernel by itself"
    return Link(maker.number, str(type), reason or "it is needed in memory anyway")


def _arithmetic_seconds(steps: Sequence[Step], device: Device) -> float:
    """The least time of the arithmetic: one pass of a `While`, and a branch's cheapest case."""
    total = 0.0
    for step in steps:
        if bodies := bodies_with_parts(step):
            counted = parts_of(step) or step
            passes = counted.count if isinstance(counted, (Repeat, Parts)) else 1
            total += passes * min(_arithmetic_seconds(body, device) for body in bodies)
        else:
            total += cost_of(step).operations / roofline_for(device, step).operations
    return total


def report_on(compiled: Compiled, leaves: Sequence[Any] | None) -> Report:
    """It has times if `leaves` are the function's arrays."""
    plan, device, lowered = compiled.executable.plan, compiled.executable.device, compiled.lowered
    stepper, seconds = Stepper(plan, device), None
    sent = lowered.partitioned.transfers if lowered.partitioned else ()
    # One device is timed without its collectives, and a loop that needs them might never end.
    can_run = not any(x.in_while for x in sent)
    if can_run and leaves is not None and all(map(is_array_like, leaves)):
        seconds = stepper.measure(compiled.inputs_for(leaves))
    names = [f"a captured {x.type}" for x in lowered.staged.captures] + lowered.leaf_names()
    names += ["the device's number"] * bool(lowered.partitioned)
    first = len(plan.argument_types) + len(plan.constants)
    results = {
        plan.reuses.get(position, first + position): f"result{path}"
        for position, path in enumerate(trees.leaf_paths(lowered.staged.tree))
    }
    walk = _Walk(stepper, Lines(lowered.staged.program), dict(enumerate(names)), results)
    walk.add(plan.steps)
    walk.share_out(plan.steps, 1.0)
    leaves_of_plan = [step for step in all_steps(plan.steps) if not bodies_of(step)]
    held = holders(plan, names, [(s, walk.reports[id(s)].main_line) for s in leaves_of_plan])
    peaks, fraction = None, None
    if seconds and plan.steps:
        peaks = roofline_for(device)
        moved = sum(x.nbytes for x in (*plan.argument_types, *plan.result_types))
        least = max(moved / peaks.bytes, _arithmetic_seconds(plan.steps, device))
        fraction = min(least / seconds, 1.0)
    target = f"cpu ({config.cpu_code})" if device.is_host else device.name
    steps = list(walk.reports.values())
    return Report(lowered.name, target, steps, seconds, plan.memory, held, peaks, fraction, sent)

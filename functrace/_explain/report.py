"""Gathering what there is to say of a compiled function."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functrace.core import trees
from functrace.core.conversion import is_array_like
from functrace.core.errors import Source
from functrace.core.settings import config
from functrace.core.types import ArrayType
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
    bodies_of,
    uses,
)
from functrace.kernels.runtime.profiler import Stepper
from functrace.kernels.schedule import cost_model
from functrace.transforms.jit.stages import Compiled

_UNREMARKABLE = ("broadcast", "reshape")
_NAMES = {"kernel_call": "a whole loop", "partial_reduce": "partial reduce", "effect": "callback"}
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
    """In a loop, the figures are those of one pass. `seconds` is None if the step did not run."""

    number: int
    kind: str
    summary: str
    within: tuple[tuple[int, int], ...]  # the (number, case) of each enclosing loop or branch
    bytes: int
    operations: int
    seconds: float | None
    lines: list[Source] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # those of the function that it reads
    results: list[str] = field(default_factory=list)  # those of the function that it writes
    loops: str = ""  # the loop IR
    code: str = ""


@dataclass(frozen=True)
class Report:
    """`memory` has the bytes of the arguments, the constants, the results and the scratch."""

    name: str
    target: str
    steps: list[StepReport]
    seconds: float | None
    memory: dict[str, int]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def kernels(self) -> list[StepReport]:
        """The steps that are neither loops nor branches."""
        return [step for step in self.steps if step.kind not in ("loop", "branch")]


def _origin_of(step: Step) -> Origin:
    if isinstance(step, (Launch, Matmul)):
        return step.origin
    if isinstance(step, HostCall):
        results = zip(step.buffers[len(step.operand_types) :], step.result_types)
        return Origin([(step.primitive.name, step.source)], {b: (t, "") for b, t in results})
    if isinstance(step, LibraryCall):
        name = getattr(step.kernel, "summary", type(step.kernel).__name__)
        return Origin([(name, step.source)])
    return Origin()


def _kind_and_summary(step: Step) -> tuple[str, str]:
    if isinstance(step, Repeat):
        return "loop", f"{step.count} passes"
    if isinstance(step, While):
        return "loop", "while its test holds"
    if isinstance(step, Branch):
        return "branch", f"one of {len(step.cases)} cases"
    if isinstance(step, Matmul):
        a = ArrayType((*step.batch, step.m, step.k), step.dtype)
        return "product", f"{a} @ {[step.k, step.n]}"
    names = [_NAMES.get(name, name) for name, _ in _origin_of(step).operations]
    counts = collections.Counter([name for name in names if name not in _UNREMARKABLE] or names)
    listed = ", ".join(name + f" x{count}" * (count > 1) for name, count in counts.items())
    kinds = {Launch: "kernel", HostCall: "library call", LibraryCall: "routine"}
    return kinds[type(step)], listed or "copy"


class _Walk:
    def __init__(self, stepper: Stepper, arguments: dict[int, str], results: dict[int, str]):
        """The names are by entry of the address table."""
        self.stepper, self.arguments, self.results = stepper, arguments, results
        self.reports: list[StepReport] = []
        self.makers: dict[Buffer, list[tuple[StepReport, Origin]]] = {}

    def add(self, steps: Sequence[Step], within: tuple[tuple[int, int], ...] = ()) -> None:
        for step in steps:
            number, seconds = len(self.reports) + 1, self.stepper.seconds.get(id(step))
            report = StepReport(
                number, *_kind_and_summary(step), within, *cost_model.cost_of(step), seconds
            )
            self.reports.append(report)
            for case, body in enumerate(bodies_of(step)):
                self.add(body, (*within, (number, case)))
            if not bodies_of(step):
                self._describe(step, report)

    def _describe(self, step: Step, report: StepReport) -> None:
        origin = _origin_of(step)
        sources = {
            source._replace(derivative_of="", scopes=())
            for _, source in origin.operations
            if source
        }
        report.lines = sorted(sources, key=lambda source: (source.backward, source))
        if isinstance(step, (Launch, Matmul, LibraryCall)):
            report.code = self.stepper.source_of(step)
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


def _link(maker: StepReport, origin: Origin, buffer: Buffer, reader: StepReport) -> Link:
    type, reason = origin.results.get(buffer, (f"{buffer.size} bytes", ""))
    if maker.within != reader.within:
        reason = "they are not in the same loop or branch"
    elif maker.kind in _APART or reader.kind in _APART:
        reason = _APART.get(reader.kind) or _APART[maker.kind]
    elif _NAMES["kernel_call"] in (maker.summary, reader.summary):
        reason = "a whole loop is a kernel by itself"
    return Link(maker.number, str(type), reason or "it is needed in memory anyway")


def report_on(compiled: Compiled, leaves: Sequence[Any] | None) -> Report:
    """It has times if `leaves` are the function's arrays."""
    plan, device, lowered = compiled.executable.plan, compiled.executable.device, compiled.lowered
    stepper, seconds = Stepper(plan, device), None
    if leaves is not None and all(map(is_array_like, leaves)):
        seconds = stepper.measure(compiled.inputs_for(leaves))
    names = [f"a captured {x.type}" for x in lowered.staged.captures] + lowered.leaf_names()
    first = len(plan.argument_types) + len(plan.constants)
    results = {
        plan.reuses.get(position, first + position): f"result{path}"
        for position, path in enumerate(trees.leaf_paths(lowered.staged.tree))
    }
    walk = _Walk(stepper, dict(enumerate(names)), results)
    walk.add(plan.steps)
    target = f"cpu ({config.cpu_code})" if device.is_host else device.name
    return Report(lowered.name, target, walk.reports, seconds, plan.memory)

"""Compiling and timing the steps of a plan one at a time.

Each step runs on the values that it would meet in a real call, so that loops take their real
number of iterations. Effects are left out: to measure a function is not to call it.
"""

import dataclasses
import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import ConcreteArray, to_device
from functrace.core.devices import Device
from functrace.core.types import ArrayType
from functrace.kernels.allocator import Lease, bytes_at
from functrace.kernels.backend import Code, backend_for
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.collectives import is_collective
from functrace.kernels.ir.parts import bodies_with_parts, parts_of
from functrace.kernels.ir.plan import Buffer, Plan, Step

_MAX_SAMPLES = 7
_SECONDS_FOR_SAMPLES = 0.02
_BATCH = 16  # runs of a brief step in one sample
_BRIEF_SECONDS = 1e-3


def _rebuilt(steps: Sequence[Step], place: Callable[[Buffer], Buffer]) -> list[Step]:
    """The steps without effects, and with `place` applied to each buffer."""

    def rebuild(step: Step) -> Step:
        if isinstance(step, ir.Repeat):
            return step._replace(counter=place(step.counter), body=_rebuilt(step.body, place))
        if isinstance(step, ir.While):
            return step._replace(flag=place(step.flag), body=_rebuilt(step.body, place))
        if isinstance(step, ir.Branch):
            cases = [_rebuilt(case, place) for case in step.cases]
            return step._replace(index=place(step.index), cases=cases)
        return step._replace(buffers=list(map(place, step.buffers)))

    return [rebuild(step) for step in steps if not is_effect(step)]


def is_effect(step: Step) -> bool:
    return is_collective(step) or isinstance(step, ir.HostCall) and step.primitive.has_effects


def _alone(step: Step, copies: int = 1) -> tuple[Plan, list[Buffer]]:
    """A plan of one step, or of its copies, and the buffer for each entry of its address table."""
    counters = [inner.counter for inner in ir.all_steps([step]) if isinstance(inner, ir.Repeat)]
    places = {b: Buffer(b.size, None, n * ir.ALIGNMENT) for n, b in enumerate(counters)}
    entries = list(dict.fromkeys(buffer for buffer, _ in ir.uses(step) if buffer not in places))
    places |= {buffer: Buffer(buffer.size, entry) for entry, buffer in enumerate(entries)}
    types = [ArrayType((buffer.size,), dtypes.uint8) for buffer in entries]
    steps = _rebuilt([step] * copies, places.__getitem__)
    return Plan(steps, (), (), types, {}, len(counters) * ir.ALIGNMENT), entries


class Stepper:
    """After `measure`, `seconds` has the time of one run of each step that ran, by its identity."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self.plan, self.device, self.backend = plan, device, backend_for(device)
        self.seconds: dict[int, float] = {}
        self._codes: dict[int, tuple[Code, list[Buffer]]] = {}
        self._memory: dict[Buffer, Lease] = {}

    def _compiled(self, step: Step) -> tuple[Code, list[Buffer]]:
        if id(step) not in self._codes:
            plan, entries = _alone(step)
            self._codes[id(step)] = self.backend.compile(plan), entries
        return self._codes[id(step)]

    @functools.cached_property
    def _preamble(self) -> list[str]:
        return self.backend.compile(Plan((), (), (), (), {}, 0)).source.splitlines()

    def source_of(self, step: Step) -> str:
        """The generated code of one step, less the lines with which every program starts."""
        lines = self._compiled(step)[0].source.splitlines()
        shared = sum(itertools.takewhile(bool, map(operator.eq, lines, self._preamble)))
        return "\n".join(lines[shared:]).strip()

    def _address(self, buffer: Buffer) -> int:
        if buffer not in self._memory:
            self._memory[buffer] = self.backend.pool().bin(buffer.size).lease()
            self._contents(buffer)[...] = 0
        return self._memory[buffer].block[0]

    def _contents(self, buffer: Buffer) -> Any:
        return bytes_at(self.device, self._address(buffer), buffer.size)

    def _snapshot(self, buffers: Iterable[Buffer]) -> Callable[[], None]:
        """A function that gives these buffers back the contents that they have now."""
        saved = [(view, view.copy()) for view in map(self._contents, set(buffers))]

        def restore() -> None:
            for view, copy in saved:
                view[...] = copy

        return restore

    def _time(
        self, code: Code, buffers: Sequence[Buffer], restore: Callable[[], None], max_runs: int
    ) -> float:
        """The least time of a run. Afterwards the buffers are as one run leaves them."""
        addresses = list(map(self._address, buffers))
        wait = self.device.synchronize

        def sample(runs: int) -> float:
            restore()
            wait()
            start = time.perf_counter()
            for _ in range(runs):
                code.run(addresses)
            wait()
            return (time.perf_counter() - start) / runs

        sample(1)  # the first run also loads code, wakes threads and touches new pages
        least, deadline = sample(1), time.perf_counter() + _SECONDS_FOR_SAMPLES
        runs = max_runs if least < _BRIEF_SECONDS else 1
        for _ in range(_MAX_SAMPLES):
            if time.perf_counter() < deadline:
                least = min(least, sample(runs))
        return min(least, sample(1)) if runs > 1 else least

    def _first_part(self, plan: Plan, buffers: Sequence[Buffer]) -> Sequence[Step]:
        """The steps of a plan in parts, on memory that starts where each of `buffers` does."""
        for inner in (b for step in plan.steps for b, _ in ir.uses(step)):
            if inner.entry is not None:
                self._address(outer := buffers[inner.entry])
                self._memory[inner] = self._memory[outer]
        return plan.steps

    def _next_body(self, step: Step) -> Sequence[Step]:
        if parts := parts_of(step):
            return self._first_part(parts.plan, ir.buffers_of(step))
        if isinstance(step, ir.Branch):
            return step.cases[int(self._contents(step.index).view(dtypes.int32)[0])]
        if isinstance(step, ir.While):
            return step.body if self._contents(step.flag)[0] else ()
        return step.body if isinstance(step, ir.Repeat) and step.count else ()

    def _measure_step(self, step: Step) -> None:
        if is_effect(step):
            return
        restore = self._snapshot(buffer for buffer, written in ir.uses(step) if written)
        for inner in self._next_body(step):
            self._measure_step(inner)
        code, buffers = self._compiled(step)
        is_plain = not (bodies_with_parts(step) or isinstance(step, ir.HostCall))
        if is_plain and self.backend.target().is_asynchronous:
            self.seconds[id(step)] = self._queued_time(step, buffers, restore)
        else:
            self.seconds[id(step)] = self._time(code, buffers, restore, _BATCH if is_plain else 1)

    def _queued_time(
        self, step: Step, buffers: Sequence[Buffer], restore: Callable[[], None]
    ) -> float:
        """What one more run adds to a submission, which leaves out the host's part in that."""
        codes = [self.backend.compile(_alone(step, count)[0]) for count in (2 + _BATCH, 2)]
        more, fewer = (self._time(code, buffers, restore, 1) for code in codes)
        restore()
        self._compiled(step)[0].run(list(map(self._address, buffers)))
        return max(more - fewer, more / 100) / _BATCH

    def measure(self, arguments: Sequence[ConcreteArray], each_step: bool = True) -> float:
        """Time each step, and return the time of the whole plan. The arguments stay as they are."""
        return self.device.entered(self._measure)(arguments, each_step)

    def _measure(self, arguments: Sequence[ConcreteArray], each_step: bool) -> float:
        plan = self.plan
        named = {b.entry: b for step in plan.steps for b, _ in ir.uses(step) if b.entry is not None}
        given = [to_device(x, self.device) for x in (*arguments, *plan.constants)]
        sizes = [type.nbytes for type in (*(x.type for x in given), *plan.result_types)]
        table = [named.get(entry) or Buffer(size) for entry, size in enumerate(sizes)]
        for position, donor in plan.reuses.items():
            table[len(given) + position] = table[donor]
        for buffer, x in zip(table, given):
            self._contents(buffer)[...] = bytes_at(self.device, x.handle, x.nbytes)

        restore = self._snapshot(table[donor] for donor in plan.reuses.values())
        whole = dataclasses.replace(plan, steps=_rebuilt(plan.steps, lambda buffer: buffer))
        total = self._time(self.backend.compile(whole), table, restore, 1)
        restore()
        last_use = {b: n for n, step in enumerate(plan.steps) for b, _ in ir.uses(step)}
        for number, step in enumerate(plan.steps if each_step else ()):
            self._measure_step(step)
            for buffer, _ in ir.uses(step):
                if last_use[buffer] == number:
                    self._memory.pop(buffer, None)
        self._memory.clear()
        return total

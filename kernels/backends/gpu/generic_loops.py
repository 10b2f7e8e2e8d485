"""Persistent loop kernels in size-generic code: one serves every length of a loop.

A loop of padded kernels is described by a model, which has no number that varies: its counts are
read at run time, and its arrays are arguments unless they are temporaries of a fixed size. The
persistent kernel is made from the model alone, so it serves every loop with an equal one.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from functrace.core.eager import remember
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Plan, Step

_TYPICAL_COUNT = 100  # for the cost model
_MAX_MODELS = 256


class _Model:
    """`steps` has the loop's model, and `key` is equal for equal models."""

    def __init__(self, loop: Step, temporaries: set[Buffer]) -> None:
        self.sizes: dict[Buffer, int] = {}
        for step in ir.all_steps([loop]):
            for x, slot in zip(step.buffers, step.kernel.slots) if type(step) is ir.Launch else ():
                self.sizes[x] = max(slot.size * slot.dtype.itemsize, self.sizes.get(x, 0))
        self.temporaries = {x for x in temporaries if self.sizes.get(x, x.size) < ANY_SIZE}
        self.arguments: list[Buffer] = []  # the loop's own buffers, by their entries in the model
        self.buffers: dict[Buffer, tuple[int, Buffer]] = {}
        self.key: list[Any] = []
        self.steps = self._steps([loop])

    def _argument(self, buffer: Buffer, size: int) -> Buffer:
        self.arguments.append(buffer)
        return Buffer(size, len(self.arguments) - 1)

    def _buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self.buffers:
            size = self.sizes.get(buffer, buffer.size)
            own = Buffer(size) if buffer in self.temporaries else self._argument(buffer, size)
            self.buffers[buffer] = len(self.buffers), own
        number, own = self.buffers[buffer]
        self.key.append((number, own.entry, own.size))
        return own

    def _steps(self, steps: Sequence[Step]) -> list[Step]:
        self.key.append(len(steps))
        return list(map(self._step, steps))

    def _step(self, step: Any) -> Step:
        if isinstance(step, ir.Launch):
            self.key.append(step.kernel)
            return ir.Launch(step.kernel, list(map(self._buffer, step.buffers)))
        (buffer,) = map(self._buffer, ir.buffers_of(step))
        self.key.append((type(step), len(ir.bodies_of(step))))
        bodies = list(map(self._steps, ir.bodies_of(step)))
        if not isinstance(step, ir.Repeat):
            return ir.with_bodies(type(step)(buffer, ()), bodies)
        stored = step.stored_count and self._argument(step.stored_count, step.stored_count.size)
        self.key.append(None if stored else step.count)
        return ir.Repeat(_TYPICAL_COUNT if stored else step.count, buffer, bodies[0], stored)


def with_generic_loops(
    plan: Plan, persist: Callable[[Plan], Plan], known: dict[Hashable, Any]
) -> Plan:
    """`persist` makes a library call of each loop that gains by it. `known` keeps what it gave."""
    counts = Counter(x for step in ir.all_steps(plan.steps) for x in ir.buffers_of(step))
    scratch_size = plan.scratch_size

    def reserve(size: int) -> int:
        nonlocal scratch_size
        start = ceil_div(scratch_size, ir.ALIGNMENT) * ir.ALIGNMENT
        scratch_size = start + size
        return start

    def as_one_launch(loop: Step) -> Step | None:
        own = Counter(x for step in ir.all_steps([loop]) for x in ir.buffers_of(step))
        temporaries = {x for x, n in own.items() if x.entry is None and n == counts[x]}
        model = _Model(loop, temporaries)
        if (made := known.get(key := tuple(model.key))) is None:
            remember(known, key, made := persist(Plan(model.steps, [], [], [], {}, 0)), _MAX_MODELS)
        if not isinstance(call := made.steps[0], ir.LibraryCall):
            return None
        # Blocks drift apart, so no temporary may share its place with another.
        apart = lambda x: Buffer(x.size, None, reserve(x.size)) if x in temporaries else x
        arguments, start = list(map(apart, model.arguments)), reserve(made.scratch_size)
        buffers = [
            Buffer(x.size, None, start + x.offset) if x.entry is None else arguments[x.entry]
            for x in call.buffers
        ]
        return call._replace(buffers=buffers)

    def rewritten(step: Step) -> Step:
        is_loop = isinstance(step, ir.While) or isinstance(step, ir.Repeat) and step.stored_count
        is_plain = all(type(x) is ir.Launch or ir.bodies_of(x) for x in ir.all_steps([step]))
        if is_loop and is_plain and (launch := as_one_launch(step)):
            return launch
        return ir.with_bodies(step, [list(map(rewritten, body)) for body in ir.bodies_of(step)])

    steps = list(map(rewritten, plan.steps))
    return dataclasses.replace(plan, steps=steps, scratch_size=scratch_size)

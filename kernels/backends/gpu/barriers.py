"""The steps of a persistent kernel: their order, and the barriers between them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from functrace.kernels.backends.gpu import ownership
from functrace.kernels.backends.gpu.ir import Barrier
from functrace.kernels.ir import plan
from functrace.kernels.ir.plan import Buffer, Launch, Step, While
from functrace.kernels.ir.scalar import LoopVar

# Numbers of instances: all blocks share out each step as they like; or one runs everything.
NO_BATCH, ONE_BLOCK = 0, 1


class Use(NamedTuple):
    """`stride` is the bytes of one instance, if the step keeps to `ownership`'s rule; else 0."""

    buffer: Buffer
    writes: bool
    stride: int


Uses = frozenset[Use]


@dataclass(eq=False)
class Stage:
    """A step, after its `barrier`. A loop or branch uses only its flag or index; and the body of a
    `While` ends with a stage that has no step, and reads the flag again."""

    step: Step | None
    uses: Uses
    variable: LoopVar | None = None  # whose range the instances divide
    bodies: Sequence[Sequence["Stage"]] = ()
    barrier: Barrier | None = None

    @functools.cached_property
    def nest(self) -> list["Stage"]:
        return [self, *(x for body in self.bodies for stage in body for x in stage.nest)]


def _barrier_between(earlier: Use, later: Use) -> Barrier | None:
    if earlier.buffer is not later.buffer or not (earlier.writes or later.writes):
        return None
    return Barrier.BLOCK if earlier.stride == later.stride > 0 else Barrier.GRID


@dataclass
class Stager:
    """Makes the stages of a loop, supposing that it is a batch of so many `instances`."""

    instances: int
    written: frozenset[Buffer]
    reaches: dict[object, list[ownership.Reach]] = field(default_factory=dict)  # a cache, by kernel

    def _whole(self, buffer: Buffer, writes: bool) -> Use:
        return Use(buffer, writes, buffer.size if self.instances == ONE_BLOCK else 0)

    def _launch(self, step: Launch) -> Stage:
        kernel, slots = step.kernel, step.kernel.slots
        moving = [(k, buffer) for k, buffer in enumerate(step.buffers) if buffer in self.written]
        stages = [Stage(step, frozenset(self._whole(b, slots[k].written) for k, b in moving))]
        for variable in kernel.grid if self.instances > ONE_BLOCK else ():
            if variable.extent % self.instances == 0:
                if kernel not in self.reaches:
                    self.reaches[kernel] = ownership.reaches(kernel)
                strides: dict[int, set[int]] = {}
                for reach in self.reaches[kernel]:
                    stride = ownership.instance_stride(reach, variable, self.instances)
                    strides.setdefault(reach.slot, set()).add(
                        stride * slots[reach.slot].dtype.itemsize
                    )
                uses = (Use(b, slots[k].written, x) for k, b in moving for x in strides.get(k, ()))
                stages.append(Stage(step, frozenset(uses), variable))
        return max(stages, key=lambda stage: sum(use.stride > 0 for use in stage.uses))

    def stage(self, step: Step) -> Stage:
        if isinstance(step, Launch):
            return self._launch(step)
        read = [] if isinstance(step, plan.Repeat) else plan.buffers_of(step)
        uses = frozenset(self._whole(buffer, False) for buffer in read)
        again = [Stage(None, uses)] if isinstance(step, While) else []
        bodies = [[*_ordered(list(map(self.stage, body))), *again] for body in plan.bodies_of(step)]
        return Stage(step, uses, None, bodies)


def dependencies(stages: Sequence[Stage]) -> Iterator[list[tuple[int, Barrier]]]:
    """For each stage, the earlier ones that it must follow, and at what barrier."""
    history: dict[Buffer, list[tuple[int, Use]]] = {}
    for number, stage in enumerate(stages):
        uses = {use for inner in stage.nest for use in inner.uses}
        pairs = (
            (k, _barrier_between(x, use)) for use in uses for k, x in history.get(use.buffer, ())
        )
        yield [(k, barrier) for k, barrier in pairs if barrier]
        for use in uses:
            history.setdefault(use.buffer, []).append((number, use))


def _ordered(stages: Sequence[Stage]) -> list[Stage]:
    """Each as early as its dependencies allow, so that independent stages share their barriers."""
    levels: list[tuple[int, int]] = []
    for earlier in dependencies(stages):
        after = (
            (levels[k][0] + 1, 0) if barrier == Barrier.GRID else (levels[k][0], levels[k][1] + 1)
            for k, barrier in earlier
        )
        levels.append(max(after, default=(0, 0)))
    return [stages[k] for k in sorted(range(len(stages)), key=levels.__getitem__)]


def place_barriers(
    stages: Sequence[Stage], near: Uses = frozenset(), far: Uses = frozenset()
) -> tuple[Uses, Uses]:
    """`near` has the uses since the block last met, and `far` those since the grid did. Returns the
    same after the stages."""
    for stage in stages:
        if any(_barrier_between(x, use) == Barrier.GRID for use in stage.uses for x in far):
            stage.barrier = Barrier.GRID
        elif not stage.barrier and any(
            _barrier_between(x, use) for use in stage.uses for x in near
        ):
            stage.barrier = Barrier.BLOCK
        near = stage.uses if stage.barrier else near | stage.uses
        far = stage.uses if stage.barrier == Barrier.GRID else far | stage.uses
        ends = [place_barriers(body, near, far) for body in stage.bodies]
        if isinstance(stage.step, (plan.Repeat, While)):  # one iteration also follows another
            ends.append(place_barriers(stage.bodies[0], *ends[0]))
        near, far = near.union(*(x for x, _ in ends)), far.union(*(x for _, x in ends))
    return near, far

"""A loop of small steps as one persistent kernel, whose blocks stay resident and meet at barriers.

A barrier of the grid costs less than a launch, and one of a block next to nothing. So the blocks
divide a batch of instances among them where `ownership` finds one, and keep its temporaries in
shared memory. The cost model says whether all that beats a launch for each step.
"""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.barriers import (
    NO_BATCH,
    ONE_BLOCK,
    Stage,
    Stager,
    dependencies,
    place_barriers,
)
from functrace.kernels.backends.gpu.builder import ANY_SIZE, Builder, exchange_bytes
from functrace.kernels.backends.gpu.cost_model import RATES
from functrace.kernels.backends.gpu.ir import Barrier, Memory, Space
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.lower import run_kernel
from functrace.kernels.backends.gpu.matmul_loops import matmul_launches
from functrace.kernels.backends.gpu.search import Candidate, best_candidate, searched
from functrace.kernels.backends.gpu.space import Placement, ceil_pow2
from functrace.kernels.backends.gpu.statements import Binding, Lowering
from functrace.kernels.ir import plan
from functrace.kernels.ir.affine import combine, index_of
from functrace.kernels.ir.loop import Kernel, Loop, Slot, walk
from functrace.kernels.ir.plan import Branch, Buffer, Launch, Matmul, Repeat, Step, While
from functrace.kernels.ir.scalar import INDEX, Const, Index, Load, Node

_MAX_STEPS = 150  # one kernel compiles on one core
# More repay that if each runs so many times, on average: as in the nested loops of a sampler.
_MAX_HOT_STEPS, _HOT_RUNS = 800, 5000
_MAX_BLOCK = 512  # which leaves a thread 128 registers
_MAX_TRIALS = 3  # of the forms with the best bounds
_MAX_SHARE = 0.85  # of the time of launches
_MAX_SECONDS = 15e-6  # of the average step; a launch is then a small part of it
_MIN_SAVING = 20e-6  # seconds, which repay the compilation
_COMPILING = 1e-8  # seconds that each instruction must save in a call, for the same reason
_MAX_SIZES = 8  # of a padded kernel, that stay in registers
_WHILE_TRIPS = 10  # a guess
# Seconds: of a barrier, of a conditional node's decision, and of a small matmul's own latency.
_BARRIERS = {None: 0.0, Barrier.BLOCK: 0.05e-6, Barrier.GRID: 1.3e-6}
_DECISION, _MATMUL = 5e-6, 1e-6
_MATMUL_RATE = 80  # multiplications in a processor's cycle; eight times as many on tensor cores


def _trips(step: Step | None) -> int:
    return (
        step.count if isinstance(step, Repeat) else _WHILE_TRIPS if isinstance(step, While) else 1
    )


def _runs(step: Step) -> int:
    """About how many launches it makes."""
    bodies = (sum(map(_runs, body)) for body in plan.bodies_of(step))
    return _trips(step) * max(bodies, default=1)


def _with_kernels(step: Step, limits: Limits, seconds: dict[Kernel, float]) -> Sequence[Step]:
    """With launches for each matmul. `seconds` gets the time of the matmuls that they replace."""
    if isinstance(step, Matmul):
        has_tensor_cores = step.precision != "float32" or step.dtype.itemsize == 2
        rate = _MATMUL_RATE * (8 if has_tensor_cores else 1) * limits.processors * limits.hertz
        arithmetic = math.prod(step.batch) * step.m * step.n * step.k / rate
        memory = sum(buffer.size for buffer in step.buffers) / limits.bandwidth
        first, *rest = launches = matmul_launches(step, limits.processors)
        seconds[first.kernel] = RATES.launch + _MATMUL + arithmetic + memory
        seconds.update((launch.kernel, 0.0) for launch in rest)
        return launches
    bodies = plan.bodies_of(step)
    bodies = [[y for x in body for y in _with_kernels(x, limits, seconds)] for body in bodies]
    return [plan.with_bodies(step, bodies)]


def _launched_seconds(stage: Stage, seconds_of: Callable[[Kernel], float]) -> float:
    """With a launch for each step. Independent ones overlap, in part."""
    if isinstance(stage.step, Launch):
        return seconds_of(stage.step.kernel)
    slowest = 0.0
    for body in stage.bodies:
        times, ends = [_launched_seconds(x, seconds_of) for x in body], list[float]()
        for time, earlier in zip(times, dependencies(body)):
            ends.append(time + max((ends[k] for k, _ in earlier), default=0))
        slowest = max(slowest, (sum(times) + max(ends, default=0)) / 2)
    return _trips(stage.step) * (slowest + _DECISION * isinstance(stage.step, (While, Branch)))


def _persistent_seconds(stage: Stage, seconds_of: Callable[[Stage], float]) -> float:
    own = seconds_of(stage) if isinstance(stage.step, Launch) else 0
    bodies = (sum(_persistent_seconds(x, seconds_of) for x in body) for body in stage.bodies)
    return _BARRIERS[stage.barrier] + own + _trips(stage.step) * max(bodies, default=0)


def _parallelism(kernel: Kernel) -> int:
    loops = (s for s in walk(kernel.statements) if isinstance(s, Loop) and not s.sequential)
    longest = max((loop.variable.extent for loop in loops), default=1)
    return math.prod(variable.extent for variable in kernel.grid) * ceil_div(longest, 8)


@dataclass(eq=False)
class PersistentLoop:
    """`temporaries` are the buffers that nothing outside the loop uses."""

    root: Stage
    instances: int
    temporaries: Set[Buffer]
    limits: Limits

    def __post_init__(self) -> None:
        processors = self.limits.processors
        self.launches = {x: x.step for x in self.root.nest if isinstance(x.step, Launch)}
        kernels = [launch.kernel for launch in self.launches.values()]
        self.share = ceil_div(self.instances, processors)  # instances of one block
        self.blocks = (
            processors if self.instances == NO_BATCH else ceil_div(self.instances, self.share)
        )
        threads = max(map(_parallelism, kernels)) / self.blocks
        self.block = min(
            max(ceil_pow2(threads), self.limits.subgroup, 32), self.limits.max_block, _MAX_BLOCK
        )
        self.is_possible = all(not k.chunks or k.chunks >= self.blocks for k in kernels)
        self._searched: dict[object, Candidate] = {}

    def candidate(self, stage: Stage) -> Candidate:
        kernel, variable = self.launches[stage].kernel, stage.variable
        if (kernel, variable) not in self._searched:
            rows = variable.extent // self.instances * self.share if variable else 0
            placement = Placement(self.block, self.blocks, variable, rows)
            self._searched[kernel, variable] = searched(kernel, self.limits, placement)
        return self._searched[kernel, variable]

    @functools.cached_property
    def least_seconds(self) -> float:
        """A bound that needs no schedules."""
        rate = self.blocks * 128 * self.limits.hertz
        return _persistent_seconds(
            self.root, lambda x: self.launches[x].kernel.work / 4 / rate + 0.2e-6
        )

    @functools.cached_property
    def seconds(self) -> float:
        def seconds_of(stage: Stage) -> float:
            estimate = self.candidate(stage).estimate
            return estimate.seconds - RATES.launch if estimate.excess <= 1 else math.inf

        code = sum(self.candidate(stage).estimate.code for stage in self.launches)
        return RATES.launch + _persistent_seconds(self.root, seconds_of) + code * _COMPILING

    @property
    def has_grid_barriers(self) -> bool:
        return any(stage.barrier == Barrier.GRID for stage in self.root.nest)

    def __str__(self) -> str:
        barriers = [stage.barrier for stage in self.root.nest]
        each = f", each with {self.share} of {self.instances:,} instances" * (self.instances > 1)
        near, far = barriers.count(Barrier.BLOCK), barriers.count(Barrier.GRID)
        return (
            f"one persistent kernel: {self.blocks} blocks of {self.block} threads{each}; "
            f"barriers: {near} of a block, {far} of the grid"
        )

    def in_shared_memory(self) -> dict[Buffer, int]:
        """The temporaries that each block can hold its part of, with an instance's bytes."""
        views: dict[Buffer, set[object]] = {}  # the types and lengths under which kernels see each
        strides: dict[Buffer, set[int]] = {}
        for stage, launch in self.launches.items():
            for use in stage.uses:
                strides.setdefault(use.buffer, set()).add(use.stride)
            for buffer, slot in zip(launch.buffers, launch.kernel.slots):
                views.setdefault(buffer, set()).add(slot[:2])
        # All blocks read a loop's flag, and the rows of a partial sum.
        shared = {use.buffer for x in self.root.nest if x not in self.launches for use in x.uses}
        chunked = (launch for launch in self.launches.values() if launch.kernel.chunks)
        shared.update(buffer for x in chunked for buffer, writes in plan.uses(x) if writes)
        kernels = (launch.kernel for launch in self.launches.values())
        room, chosen = self.limits.shared_bytes - exchange_bytes(kernels, self.block), {}
        for buffer in sorted(views, key=lambda buffer: buffer.size):
            if buffer in shared or buffer not in self.temporaries or buffer not in strides:
                continue
            stride, *others = strides[buffer]
            if not others and stride * self.instances == buffer.size and len(views[buffer]) == 1:
                room -= ceil_div(stride * self.share, 16) * 16
                if room >= 0:
                    chosen[buffer] = stride
        return chosen


def _can_persist(loop: Step, deterministic: bool) -> bool:
    def fits(step: Step) -> bool:
        if isinstance(step, Matmul):
            layouts = step.a_layout, step.b_layout
            return not any(x.panel or x.outer_rows or x.outer_columns for x in layouts)
        return isinstance(step, Launch) and not (deterministic and step.kernel.has_write_conflicts)

    leaves = [step for step in plan.all_steps([loop]) if not plan.bodies_of(step)]
    most = _MAX_HOT_STEPS if _runs(loop) >= _HOT_RUNS * len(leaves) else _MAX_STEPS
    return 0 < len(leaves) <= most and all(map(fits, leaves))


def as_persistent(
    loop: Repeat | While, temporaries: Set[Buffer], limits: Limits, deterministic: bool
) -> PersistentLoop | None:
    """The quickest persistent form of a loop, if it has one that is quicker than launches."""
    if not _can_persist(loop, deterministic):
        return None
    matmuls: dict[Kernel, float] = {}
    (step,) = _with_kernels(loop, limits, matmuls)
    written = frozenset(buffer for buffer, writes in plan.uses(step) if writes)
    stager = Stager(NO_BATCH, written)
    temporaries = temporaries | written.difference(buffer for buffer, _ in plan.uses(loop))

    def seconds_of(kernel: Kernel) -> float:
        if kernel in matmuls:
            return matmuls[kernel]
        return max(best_candidate(kernel, limits).estimate.seconds, limits.host_seconds)

    launched = _launched_seconds(stager.stage(step), seconds_of)
    kernels = [x.kernel for x in plan.all_steps([step]) if isinstance(x, Launch)]
    if launched < _MIN_SAVING or sum(map(seconds_of, kernels)) > _MAX_SECONDS * len(kernels):
        return None
    extents = {variable.extent for kernel in kernels for variable in kernel.grid}
    forms = []
    for instances in sorted({NO_BATCH, ONE_BLOCK, *extents}, reverse=True):
        place_barriers([root := dataclasses.replace(stager, instances=instances).stage(step)])
        forms.append(PersistentLoop(root, instances, temporaries, limits))
    forms = [form for form in forms if limits.has_grid_barriers or not form.has_grid_barriers]
    best, goal = None, launched * _MAX_SHARE
    for form in sorted(forms, key=lambda form: form.least_seconds)[:_MAX_TRIALS]:
        if form.is_possible and form.least_seconds < goal and form.seconds < goal:
            best, goal = form, form.seconds
    return best


def _has_sizes(kernel: Kernel) -> bool:
    """Whether it is padded, and its last slot is a few integers that it reads at fixed places."""
    *others, last = kernel.slots
    loads = (s for s in walk(kernel.statements) if isinstance(s, Load) and s.slot == len(others))
    is_table = last.dtype == dtypes.int32 and last.size <= _MAX_SIZES and not last.written
    is_padded = any(slot.size == ANY_SIZE for slot in others)
    return is_table and is_padded and all(isinstance(s.index, Const) for s in loads)


class _Emitter:
    def __init__(self, loop: PersistentLoop, max_trips: int) -> None:
        self.max_trips = max_trips
        self.loop, self.builder = loop, Builder(loop.limits, loop.blocks, loop.block)
        self.written = {use.buffer for x in loop.root.nest for use in x.uses if use.writes}
        self.strides = loop.in_shared_memory()
        self.bindings: dict[tuple[Buffer, Slot], Binding] = {}
        self.slots: list[tuple[Buffer, Slot]] = []
        self.counters: dict[Buffer, Node] = {}
        for step in loop.launches.values():
            if _has_sizes(step.kernel) and step.buffers[-1] not in self.written:
                self._preload(step.buffers[-1], step.kernel.slots[-1])

    def _preload(self, buffer: Buffer, slot: Slot) -> None:
        """Keep a padded kernel's sizes in registers, or each of its loads would wait for them."""
        builder, source = self.builder, self.binding(buffer, slot).memory
        if source.space == Space.GLOBAL:
            own = builder.allocate(Space.PRIVATE, slot.dtype, ceil_div(slot.size, 4) * 4)
            for k in range(own.size):
                place, last = (builder.graph.const(x, INDEX) for x in (k, min(k, slot.size - 1)))
                builder.write(own, place, builder.read(source, last))
            self.bindings[buffer, slot] = Binding(own)

    def binding(self, buffer: Buffer, slot: Slot) -> Binding:
        key = buffer, slot._replace(written=buffer in self.written)
        if key in self.bindings:
            return self.bindings[key]
        if buffer in self.strides:
            size = self.strides[buffer] // slot.dtype.itemsize * self.loop.share
            origin = combine([(index_of(self.builder.block), size)])
            self.bindings[key] = Binding(
                self.builder.allocate(Space.SHARED, slot.dtype, size), origin
            )
        else:
            self.bindings[key] = Binding(Memory(Space.GLOBAL, len(self.slots), *slot[:2]))
            self.slots.append(key)
        return self.bindings[key]

    def scalar(self, buffer: Buffer, dtype: dtypes.DType) -> Node:
        memory = self.binding(buffer, Slot(dtype, 1, False)).memory
        return self.builder.read(memory, self.builder.graph.const(0, INDEX))[0]

    def launch(self, stage: Stage, step: Launch) -> None:
        pairs = list(enumerate(zip(step.buffers, step.kernel.slots)))
        given = {k: [self.counters[b]] for k, (b, _) in pairs if b in self.counters}
        bindings = {k: self.binding(*pair) for k, pair in pairs if k not in given}
        schedule, overwrites = (
            self.loop.candidate(stage).schedule,
            len(set(step.buffers)) < len(pairs),
        )
        self.builder.clamps = any(slot.size == ANY_SIZE for slot in step.kernel.slots)
        with self.builder.only_if(self.builder.true):  # no load may be hoisted over a barrier
            run_kernel(Lowering(self.builder, step.kernel, schedule, bindings, overwrites, given))

    def stages(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage.barrier:
                self.builder.add(stage.barrier)
            self.stage(stage)

    def stage(self, stage: Stage) -> None:
        builder, step = self.builder, stage.step

        def iteration(number: Index, _: object) -> list[Node]:
            if isinstance(step, Repeat):
                self.counters[step.counter] = builder.graph.as_node(number)
            self.stages(stage.bodies[0])
            return [self.scalar(step.flag, dtypes.bool_)] if isinstance(step, While) else []

        if isinstance(step, Launch):
            self.launch(stage, step)
        elif isinstance(step, Repeat):
            stored = step.stored_count and self.scalar(step.stored_count, dtypes.int32)
            builder.loop(stored.at_least(0).to(INDEX) if stored else step.count, [], iteration)
        elif isinstance(step, While) and self.max_trips:

            def counted(number: Index, states: Sequence[Node]) -> list[Node]:
                trips = states[1] + 1
                return [iteration(number, ())[0] & (trips < self.max_trips), trips]

            start = builder.graph.const(0, dtypes.int32)
            builder.loop(None, [self.scalar(step.flag, dtypes.bool_), start], counted)
        elif isinstance(step, While):
            builder.loop(None, [self.scalar(step.flag, dtypes.bool_)], iteration)
        elif isinstance(step, Branch):
            index = self.scalar(step.index, dtypes.int32)
            for number, case in enumerate(stage.bodies):
                with builder.only_if(index.equals(number)):
                    self.stages(case)


def lower_persistent(loop: PersistentLoop, max_trips: int = 0) -> tuple[ir.GpuKernel, list[Buffer]]:
    """The kernel, and the buffer of each slot. Those of temporaries must not overlap each other.

    With `max_trips`, a `While` stops after so many, and goes on if the kernel is launched again.
    """
    emitter = _Emitter(loop, max_trips)
    emitter.stages([loop.root])
    kernel = emitter.builder.finish([slot for _, slot in emitter.slots])
    return kernel, [buffer for buffer, _ in emitter.slots]


def with_persistent_loops(
    whole: plan.Plan,
    limits: Limits,
    deterministic: bool,
    replace: Callable[[Step, PersistentLoop], Step],
) -> list[Step]:
    """The plan's steps, with `replace(step, its persistent form)` for each outermost such loop."""
    counts = Counter(x for step in plan.all_steps(whole.steps) for x in plan.buffers_of(step))

    def rewritten(step: Step) -> Step:
        if isinstance(step, (Repeat, While)):
            own = Counter(x for inner in plan.all_steps([step]) for x in plan.buffers_of(inner))
            temporaries = {x for x, n in own.items() if x.entry is None and n == counts[x]}
            if form := as_persistent(step, temporaries, limits, deterministic):
                return replace(step, form)
        return plan.with_bodies(step, [list(map(rewritten, body)) for body in plan.bodies_of(step)])

    return list(map(rewritten, whole.steps))

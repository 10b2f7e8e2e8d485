"""Running a plan on the GPU: as one graph, or in segments between the steps that need the host.

A graph holds its buffers' addresses, but each call may bring new ones. So a few graphs are kept,
one for each set of addresses. If a call matches none of them, the entries of the address table that
have been seen to move get a level of indirection, and one graph serves from then on: kernels find
those addresses in a table on the device. Libraries cannot, so their moving operands are staged at
fixed places.
"""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from functrace.core.types import ceil_div
from functrace.kernels.allocator import Lease
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.nvrtc import RejectedError, support_functions
from functrace.kernels.backends.cuda.codegen.prelude import MAX_WORDS, PRELUDE
from functrace.kernels.backends.cuda.device import selected_gpu
from functrace.kernels.backends.cuda.memory import arena, pool
from functrace.kernels.backends.cuda.parts import Capture, directly_addressed
from functrace.kernels.backends.cuda.runtime import graphs
from functrace.kernels.backends.cuda.runtime.agreement import Agreement, agreements_at
from functrace.kernels.backends.cuda.runtime.epilogues import with_small_matmuls
from functrace.kernels.backends.cuda.runtime.graphs import Builder, Compiled
from functrace.kernels.backends.cuda.runtime.horizontal import with_shared_launches
from functrace.kernels.backends.cuda.runtime.launch_order import Task
from functrace.kernels.backends.cuda.runtime.persistent import with_persistent_loops
from functrace.kernels.backends.cuda.scope import GpuScope, gpu_scope, on_gpu, selecting, selection
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.backends.gpu.generic_loops import with_generic_loops
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.collectives import has_collectives
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.runtime.host_calls import run_host_call
from functrace.kernels.variants import Variants

_MAX_GRAPHS = 4
_MAX_ROUNDS = 3  # after this many rounds of graphs, every entry counts as moving

# Runs some steps, given the address table and the address of the scratch memory (0 for the arena).
Runner = Callable[[Sequence[int], int], None]


def _address(buffer: Buffer, addresses: Sequence[int], scratch: int) -> int:
    return scratch + buffer.offset if buffer.entry is None else addresses[buffer.entry]


def _places(buffers: Sequence[Buffer], addresses: Sequence[int], scratch: int) -> list[int]:
    return [_address(buffer, addresses, scratch) for buffer in buffers]


def _picker(entries: Sequence[int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    if len(entries) > 1:
        return operator.itemgetter(*entries)
    return lambda addresses: tuple(addresses[entry] for entry in entries)


class _Segment:
    """Steps that need no help from the host, as a graph."""

    def __init__(self, steps: Sequence[Step], compiled: Compiled, scratch_size: int) -> None:
        self.steps, self.compiled, self.scratch_size = steps, compiled, scratch_size
        used = [pair for step in steps for pair in ir.uses(step)]
        self.sizes = {b.entry: b.size for b, _ in used if b.entry is not None}
        self.written = {buffer.entry for buffer, writes in used if writes}
        self.rounds, self.arena = 0, arena()
        self._arrange([])

    @functools.cached_property
    def direct(self) -> set[int | None]:
        """The entries that some step needs the very address of."""
        buffers: list[Buffer] = []
        for step in ir.all_steps(self.steps):
            if isinstance(step, ir.Matmul):
                buffers += step.buffers
            for part in self.compiled.parts[id(step)] if isinstance(step, ir.LibraryCall) else ():
                buffers += [
                    ir.buffers_of(step)[k]
                    for k in directly_addressed(part, len(ir.buffers_of(step)))
                ]
        return {buffer.entry for buffer in buffers}

    def _arrange(self, moving: list[int]) -> None:
        """Lay out the arena beyond the plan's scratch: the table, staged buffers and counters."""
        self.moving, self.fixed = moving, sorted(self.sizes.keys() - set(moving))
        self.pick_moving, self.pick_fixed = _picker(moving), _picker(self.fixed)
        self.graphs: dict[
            tuple[int, int, tuple[int, ...]], tuple[driver.Executable, list[Any]]
        ] = {}
        self.arena_size = self.scratch_size

        def reserve(size: int) -> int:
            start = ceil_div(self.arena_size, ir.ALIGNMENT) * ir.ALIGNMENT
            self.arena_size = start + size
            return start

        self.table = reserve(8 * len(moving))
        self.staged = {e: reserve(self.sizes[e]) for e in moving if e in self.direct}
        self.counters = {
            step.counter: reserve(graphs.COUNTER_BYTES * graphs.unroll_factor(step))
            for step in ir.all_steps(self.steps)
            if isinstance(step, ir.Repeat)
        }

    def _make_room(self, scratch: int, fixed: tuple[int, ...]) -> None:
        """Forget all graphs, having learnt from them which entries move."""
        seen = [fixed, *(key[-1] for key in self.graphs)]
        moved = [entry for entry, *places in zip(self.fixed, *seen) if len(set(places)) > 1]
        self.rounds += bool(moved)
        self._arrange(sorted(self.moving + (moved if self.rounds <= _MAX_ROUNDS else self.fixed)))

    def run(self, addresses: Sequence[int], scratch: int) -> None:
        shared = self.arena
        with shared.lock:
            fixed = self.pick_fixed(addresses)
            found = self.graphs.get((shared.address, scratch, fixed))
            if found is None or shared.size < self.arena_size:
                if len(self.graphs) >= _MAX_GRAPHS:
                    self._make_room(scratch, fixed)
                self._prepare_libraries()  # which may run out of memory, and so release the arena
                if shared.size < self.arena_size:
                    shared.grow(self.arena_size)
                found = self._build(addresses, scratch or shared.address)
                self.graphs[shared.address, scratch, self.pick_fixed(addresses)] = found
            graph, table_writes = found
            if table_writes:
                moving = self.pick_moving(addresses)
                for call, pack, start in table_writes:
                    pack(*moving[start : start + MAX_WORDS])
                    call.run()
            graph.run()

    def _prepare_libraries(self) -> None:
        for workspace in self.compiled.workspaces:
            cublas.prepare(workspace)
        for part in itertools.chain(*self.compiled.parts.values()):
            if isinstance(part, Capture):
                part.prepare()

    def _build(self, addresses: Sequence[int], scratch: int) -> tuple[driver.Executable, list[Any]]:
        base, table = self.arena.address, self.arena.address + self.table
        codes = {entry: table + 8 * number + 1 for number, entry in enumerate(self.moving)}
        staged = {entry: base + offset for entry, offset in self.staged.items()}
        places = [staged.get(e) or codes.get(e) or address for e, address in enumerate(addresses)]
        counters = {counter: base + offset for counter, offset in self.counters.items()}
        builder = Builder(self.compiled, lambda b: _address(b, places, scratch), counters)
        inward = [(staged[e], codes[e], self.sizes[e]) for e in staged]
        outward = [(codes[e], staged[e], self.sizes[e]) for e in staged if e in self.written]

        def fill(graph: driver.Graph) -> None:
            after = builder.copies(graph, [], inward)
            builder.copies(graph, builder.steps(graph, after, self.steps), outward)

        table_writes = []
        for start in range(0, len(self.moving), MAX_WORDS):
            count = min(MAX_WORDS, len(self.moving) - start)
            words = [table + 8 * start, *[0] * MAX_WORDS]
            call = driver.Call(support_functions()["write_table"], (1,), (count,), 1, words)
            table_writes.append((call, _packer(call, 1, count), start))
        return driver.Executable(fill, builder.tables), table_writes


def _packer(call: driver.Call, first: int, count: int) -> Callable[..., None]:
    """A function that overwrites some of a call's words."""
    return functools.partial(struct.Struct(f"{count}Q").pack_into, call.words, 8 * first)


def _single_launch(task: Task, text: str, compiled: Compiled) -> Runner:
    """One launch, which needs no graph. A closure's variables are quicker than attributes."""
    buffers, lock = task.buffers, arena().lock
    entries = [buffer.entry for buffer in buffers if buffer.entry is not None]
    pick = _picker(entries) if len(entries) == len(buffers) else None
    call: Any = None
    pack: Any = None
    launch: Any = None

    def run(addresses: Sequence[int], scratch: int) -> None:
        nonlocal call, pack, launch
        places = pick(addresses) if pick else _places(buffers, addresses, scratch)
        with lock:
            if launch is None:
                function = compiled.functions[text]
                call = function.call(len(task.steps), [0] * function.slot_count)
                pack, launch = _packer(call, 2, len(buffers)), call.launch
            pack(*places)
            if status := launch():
                driver.fail("A kernel launch", status)

    return run


def _multiply(step: ir.Matmul, lock: Any, addresses: Sequence[int], scratch: int) -> None:
    with lock:
        cublas.multiply(step, _places(step.buffers, addresses, scratch), 0, None)


def _in_sequence(runners: Sequence[Runner], addresses: Sequence[int], scratch: int) -> None:
    for runner in runners:
        runner(addresses, scratch)


def _agreed(value: int, agreements: Sequence[Agreement]) -> int:
    agreements[value].require()
    return value


def _on_host(
    step: Step,
    bodies: Sequence[Runner],
    agreements: Sequence[Agreement],
    addresses: Sequence[int],
    scratch: int,
) -> None:
    places = _places(ir.buffers_of(step), addresses, scratch)
    if isinstance(step, ir.HostCall):
        on_gpu(run_host_call)(step, places, selected_gpu())
    elif isinstance(step, ir.Repeat):
        for number in range(step.count):
            graphs.support_call("set_counters", 1, places[0], number).run()
            bodies[0](addresses, scratch)
    elif isinstance(step, ir.While):
        while _agreed(bool(driver.read_integer(places[0], 1)), agreements):
            bodies[0](addresses, scratch)
    else:
        bodies[_agreed(driver.read_integer(places[0], 4), agreements)](addresses, scratch)


def _needs_host(step: Step) -> bool:
    # NCCL adds kinds of node that the body of a conditional node may not have.
    if ir.bodies_of(step) and (
        not driver.limits().has_conditional_nodes or has_collectives([step])
    ):
        return True
    return any(isinstance(inner, ir.HostCall) for inner in ir.all_steps([step]))


class CudaCode:
    """A plan, compiled for the selected GPU. Nothing touches the device until it first runs."""

    def __init__(self, plan: Plan, variants: Variants | None = None) -> None:
        """With `variants` it is size-generic, so no steps are merged into a kernel for one size."""
        if variants is not None:
            merged = with_generic_loops(plan, with_persistent_loops, variants.derived)
        else:
            merged = with_persistent_loops(plan)
            merged = replace(merged, steps=with_shared_launches(with_small_matmuls(merged.steps)))
        try:
            self._build(merged)
        except RejectedError:  # a merged kernel may be too much for the compiler
            steps = with_small_matmuls(plan.steps) if variants is None else plan.steps
            self._build(replace(plan, steps=steps))

    def _build(self, plan: Plan) -> None:
        self._compiled, self._scratch_size = Compiled(), plan.scratch_size
        # Other programs can run between its segments, so such a plan cannot use the arena.
        self._has_own_scratch = any(map(_needs_host, plan.steps))
        self._scope: GpuScope | None = None
        self._gpu = selection.gpu
        self._runner = self._link(plan.steps)
        if self._has_own_scratch:
            self._runner = functools.partial(_with_own_scratch, self._runner, plan.scratch_size, [])
        self._compiled.compile()
        sources = [function.source for function in self._compiled.functions.values()]
        sources += dict.fromkeys(launch.source for launch in self._compiled.hand_written)
        self.source = "\n".join([PRELUDE.lstrip(), *sources])

    def _link(self, steps: Sequence[Step]) -> Runner:
        runners: list[Runner] = []
        for on_host, run in itertools.groupby(steps, _needs_host):
            some = list(run)
            if not on_host:
                runners.append(self._link_segment(some))
            for step in some if on_host else ():
                bodies = list(map(self._link, ir.bodies_of(step)))
                runners.append(functools.partial(_on_host, step, bodies, agreements_at(step)))
        return runners[0] if len(runners) == 1 else functools.partial(_in_sequence, runners)

    def _link_segment(self, steps: Sequence[Step]) -> Runner:
        (task, *others), step = self._compiled.tasks_of(steps), steps[0]
        in_arena = 0 if self._has_own_scratch else self._scratch_size
        is_alone = not others and not in_arena
        if is_alone and isinstance(step, ir.Launch) and len(task.buffers) <= MAX_WORDS:
            return _single_launch(task, step.kernel.text, self._compiled)
        if is_alone and isinstance(step, ir.Matmul):
            return functools.partial(_multiply, step, arena().lock)
        return _Segment(steps, self._compiled, in_arena).run

    def run(self, addresses: Sequence[int]) -> None:
        scope = self._scope  # of which launches need only the context
        if scope and selection.gpu == self._gpu and scope.current_context() == scope.context:
            self._runner(addresses, 0)
        else:
            selecting(self._gpu, self._run_in_scope)(addresses)

    def _run_in_scope(self, addresses: Sequence[int]) -> None:
        self._scope = scope = gpu_scope()
        if scope.current_context() == scope.context:
            self._runner(addresses, 0)
        else:
            scope.inside(self._runner, addresses, 0)


def _with_own_scratch(
    runner: Runner, size: int, idle: list[Lease], addresses: Sequence[int], _: int
) -> None:
    try:
        lease = idle.pop()
    except IndexError:
        lease = pool().bin(size).lease()
    runner(addresses, lease.block[0])
    idle.append(lease)

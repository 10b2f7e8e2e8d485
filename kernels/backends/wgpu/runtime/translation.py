"""Turning a plan's steps into commands: generating shaders, and placing their memory."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import cast

from functrace.core.errors import DeviceError, located
from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.cost_model import RATES
from functrace.kernels.backends.gpu.generic import once_for
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.lower import lower
from functrace.kernels.backends.gpu.matmul_loops import is_small, matmul_kernel
from functrace.kernels.backends.gpu.persistent import (
    PersistentLoop,
    lower_persistent,
    with_persistent_loops,
)
from functrace.kernels.backends.gpu.search import best_schedule, kernel_seconds
from functrace.kernels.backends.wgpu.capabilities import Capabilities, UnsupportedError
from functrace.kernels.backends.wgpu.codegen.printer import print_kernel
from functrace.kernels.backends.wgpu.codegen.shaders import Launchable, in_pieces
from functrace.kernels.backends.wgpu.codegen.storage import Block, Region, Storage, page_count
from functrace.kernels.backends.wgpu.device import WGPU
from functrace.kernels.backends.wgpu.library.matmul import matmul_part, tiled_seconds
from functrace.kernels.backends.wgpu.parts import Generated, Part, Use, Verbatim, WgslKernel
from functrace.kernels.backends.wgpu.runtime import commands
from functrace.kernels.backends.wgpu.runtime.commands import Command, Copy, Dispatch, OnHost, Script
from functrace.kernels.backends.wgpu.runtime.fallback import KernelOnCpu
from functrace.kernels.backends.wgpu.runtime.scratch import scratch_blocks
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.passes.long_loops import serial_work
from functrace.kernels.runtime.host_calls import run_host_call

_WORK_OF_A_BYTE = 10
# For each processor: the work beyond which a dispatch is cut, and the fewest workgroups of a piece.
_DISPATCH_WORK, _LEAST_GROUPS = 4 * commands.SUBMISSION_WORK, 2
LAUNCH_SECONDS = 5e-6  # the host records each dispatch anew
_LOOP_SECONDS = 0.03  # that a persistent kernel may take by the cost model, far from any watchdog
_BANDWIDTH = 2.5e10  # of each processor, in bytes a second


def limits_of(capabilities: Capabilities) -> Limits:
    """No API tells of registers or caches, so those are taken to be as on a typical large GPU."""
    return Limits(
        processors=capabilities.processors,
        subgroup=capabilities.subgroup_size,
        max_block=1 << capabilities.max_threads.bit_length() - 1,
        shared_bytes=capabilities.shared_bytes - 256,  # each array is padded to 16 bytes
        bandwidth=capabilities.processors * _BANDWIDTH,
        max_registers=40 if capabilities.is_software else 255,  # it compiles long code slowly
        has_vector_atomics=False,
        has_grid_barriers=False,
        host_seconds=LAUNCH_SECONDS,
    )


def _aligned(size: int) -> int:
    return max(ceil_div(size, 16), 1) * 16


def _printed(
    kernel: Kernel,
    counters: Sequence[int],
    blocks: Sequence[Block],
    regions: Sequence[Region],
    capabilities: Capabilities,
) -> Launchable:
    written = [
        x[1:] for k, x in enumerate(regions) if k not in counters and blocks[x.block].written
    ]
    limits, overwrites = limits_of(capabilities), len(set(written)) < len(written)
    lowered = lower(kernel, best_schedule(kernel, limits, config.deterministic), limits, overwrites)
    return print_kernel(lowered, Storage(blocks, regions, capabilities), counters)


def persistent_forms(plan: Plan, capabilities: Capabilities) -> dict[int, PersistentLoop]:
    """By the identity of each loop that is quicker as one kernel, and that would keep it short."""
    forms = {}

    def note(step: Step, loop: PersistentLoop) -> Step:
        inner = list(ir.all_steps([step]))[1:]
        if loop.seconds < _LOOP_SECONDS and not any(isinstance(x, ir.While) for x in inner):
            forms[id(step)] = loop
        return step

    with_persistent_loops(plan, limits_of(capabilities), config.deterministic, note)
    return forms


class _Translator:
    def __init__(self, plan: Plan, capabilities: Capabilities, as_given: bool) -> None:
        self.capabilities = capabilities
        self.first_scratch, (self.blocks, self.sizes) = plan.table_size, scratch_blocks(plan)
        self.counters = {s.counter for s in ir.all_steps(plan.steps) if isinstance(s, ir.Repeat)}
        self.stored: set[Buffer] = set()  # the counters that are needed in memory
        self.bundles: dict[bool, Buffer] = {}
        self.generated: dict[Hashable, Launchable] = {}
        self.matmuls: dict[Hashable, Kernel | None] = {}
        self.on_cpu: dict[str, KernelOnCpu] = {}
        self.persistent = {} if as_given else persistent_forms(plan, capabilities)

    def _new_block(self, size: int) -> Buffer:
        self.blocks[buffer := Buffer(size)] = len(self.sizes)
        self.sizes.append(size)
        return buffer

    def index(self, buffer: Buffer) -> int:
        if buffer in self.counters:
            self.stored.add(buffer)
        return self.first_scratch + self.blocks[buffer] if buffer.entry is None else buffer.entry

    def steps(self, steps: Sequence[Step]) -> list[Command]:
        return [command for step in steps for command in self._step(step)]

    def _step(self, step: Step) -> Sequence[Command]:
        if id(step) in self.persistent:
            with contextlib.suppress(UnsupportedError):  # its steps may run one by one
                return self._as_one_kernel(step, self.persistent[id(step)])
        if isinstance(step, ir.Repeat):
            body, counter = self.steps(step.body), self.first_scratch + self.blocks[step.counter]
            return [commands.Repeat(step.count, counter, step.counter in self.stored, body)]
        if isinstance(step, ir.While):
            return [commands.While(self.index(step.flag), self.steps(step.body))]
        if isinstance(step, ir.Branch):
            return [commands.Branch(self.index(step.index), list(map(self.steps, step.cases)))]
        if isinstance(step, ir.HostCall):
            run = functools.partial(run_host_call, step, device=WGPU)
            return [OnHost(run, list(map(self.index, step.buffers)), "it has no shader")]
        if isinstance(step, ir.Launch):
            return self._launch(step)
        if isinstance(step, ir.Matmul) and (kernel := self._untiled(step)):
            return self._launch(ir.Launch(kernel, step.buffers))
        parts: Sequence[Part]
        if isinstance(step, ir.Matmul):
            key, parts = step._replace(buffers=()), [matmul_part(step, self.capabilities)]
        else:
            key = step.kernel, tuple(step.layouts)  # type: ignore[assignment]
            parts = cast(WgslKernel, step.kernel).parts(step.layouts)
        try:
            return [
                x for k, part in enumerate(parts) for x in self._part((key, k), part, step.buffers)
            ]
        except UnsupportedError as error:
            raise DeviceError(located(f"{WGPU} cannot run this program, as {error}.")) from None

    def _untiled(self, step: ir.Matmul) -> Kernel | None:
        """A small product has too few tiles to fill the device, and may be quicker without them."""
        key = step._replace(buffers=()), *(x.size for x in step.buffers)
        if key not in self.matmuls and is_small(step):
            kernel, limits = matmul_kernel(step), limits_of(self.capabilities)
            tiled = RATES.launch + tiled_seconds(step, self.capabilities, limits.hertz)
            self.matmuls[key] = kernel if kernel_seconds(kernel, limits) < tiled else None
        return self.matmuls.get(key)

    def _as_one_kernel(self, step: Step, loop: PersistentLoop) -> Sequence[Command]:
        """A `While` leaves its kernel now and then, and the host starts it again."""
        kernel, own = lower_persistent(loop, max(int(_LOOP_SECONDS / loop.seconds), 1))
        # Workgroups drift apart, so temporaries cannot take turns in one block.
        moved = {x: self._new_block(x.size) for x in dict.fromkeys(own) if x in loop.temporaries}
        buffers = [moved.get(x, x) for x in own]
        counters = [k for k, buffer in enumerate(buffers) if buffer in self.counters]
        uses = [Use(k, slot.dtype, slot.written) for k, slot in enumerate(kernel.slots)]
        budget = commands.SUBMISSION_WORK * self.capabilities.processors
        generate = lambda storage: print_kernel(kernel, storage, counters)
        part = Generated(uses, generate, int(budget * loop.seconds / _LOOP_SECONDS))
        once = self._generated(loop, part, buffers, counters)
        return [commands.While(self.index(step.flag), once)] if isinstance(step, ir.While) else once

    def _launch(self, step: ir.Launch) -> Sequence[Command]:
        kernel, slots = step.kernel, range(len(step.buffers))
        counters = tuple(k for k in slots if step.buffers[k] in self.counters)
        uses = [Use(k, slot.dtype, slot.written) for k, slot in enumerate(kernel.slots)]
        generate = functools.partial(self._shader, kernel, counters)
        processors = self.capabilities.processors
        share = serial_work(kernel, processors) / commands.MAX_SERIAL_WORK
        work = max(kernel.work, int(share * commands.SUBMISSION_WORK * processors))
        part = Generated(uses, generate, work)
        try:
            return self._generated((kernel.text, counters), part, step.buffers, counters)
        except UnsupportedError as error:
            sizes = (x.size // slot.dtype.itemsize for x, slot in zip(step.buffers, kernel.slots))
            true = [x._replace(size=min(x.size, n)) for x, n in zip(kernel.slots, sizes)]
            kernel = dataclasses.replace(kernel, slots=true)  # a padded one declares more
            if kernel.text not in self.on_cpu:
                self.on_cpu[kernel.text] = KernelOnCpu(kernel, WGPU)
            return [
                OnHost(self.on_cpu[kernel.text], list(map(self.index, step.buffers)), str(error))
            ]

    def _shader(self, kernel: Kernel, counters: tuple[int, ...], storage: Storage) -> Launchable:
        least = min(self.capabilities.page_bytes, 1 << 31)  # up to which a size changes no code
        blocks = tuple(x._replace(size=max(x.size, least)) for x in storage.blocks)
        return once_for(
            kernel, _printed, counters, blocks, tuple(storage.regions), self.capabilities
        )

    def _part(self, key: Hashable, part: Part, buffers: Sequence[Buffer]) -> Sequence[Command]:
        if isinstance(part, Generated):
            return self._generated(key, part, buffers)
        if isinstance(part, Verbatim):
            bindings = [(self.index(b), 0, max(ceil_div(b.size, 4), 1) * 4) for b in buffers]
            return [Dispatch(part.launchable.shader, part.launchable.grid, bindings)]
        return [commands.Clear(self.index(buffers[part.position]))]

    def _bundled(self, written: dict[Buffer, bool]) -> dict[Buffer, int]:
        """If there are too many buffers to bind: the offsets of the smallest in two bundles, one to
        read and one to write, to which they are copied."""
        most, page = self.capabilities.max_bindings, self.capabilities.page_bytes
        excess = sum(page_count(buffer.size, self.capabilities) for buffer in written) - most
        offsets: dict[Buffer, int] = {}
        ends = {False: 0, True: 0}
        for buffer in sorted(written, key=lambda x: x.size) if excess > 0 else ():
            start = ends[written[buffer]]
            if excess > 0 and start + _aligned(buffer.size) <= page:
                offsets[buffer], ends[written[buffer]] = start, start + _aligned(buffer.size)
                excess -= start > 0
        if excess > 0:
            raise UnsupportedError(f"the arrays of a step need more than {most} bindings")
        for is_written, end in ends.items():
            if end and is_written not in self.bundles:
                self.bundles[is_written] = self._new_block(0)
            if end:
                block = self.blocks[self.bundles[is_written]]
                self.sizes[block] = max(self.sizes[block], end)
        return offsets

    def _generated(
        self,
        key: Hashable,
        part: Generated,
        buffers: Sequence[Buffer],
        counters: Sequence[int] = (),
    ) -> list[Command]:
        """Each buffer is bound once, however many uses it has."""
        written: dict[Buffer, bool] = {}
        for use in (use for use in part.uses if use.position not in counters):
            written[buffers[use.position]] = use.written or written.get(
                buffers[use.position], False
            )
        offsets = self._bundled(written)
        homes = {b: self.bundles[written[b]] if b in offsets else b for b in written}
        bound = {home: Block(b.size, written[b]) for b, home in homes.items()}
        numbers = {b: list(bound).index(home) for b, home in homes.items()}
        regions = [
            Region(use.dtype, numbers.get(b := buffers[use.position], -1), offsets.get(b, 0))
            for use in part.uses
        ]
        if (key := (key, *bound.values(), *regions)) not in self.generated:
            self.generated[key] = part.generate(
                Storage([*bound.values()], regions, self.capabilities)
            )
        bindings = [
            (self.index(home), page, 0)
            for home, block in bound.items()
            for page in range(page_count(block.size, self.capabilities))
        ]
        loops = [self.first_scratch + self.blocks[buffers[k]] for k in counters]
        work = part.operations + _WORK_OF_A_BYTE * sum(buffer.size for buffer in written)
        places = {b: (self.index(homes[b]), offset) for b, offset in offsets.items()}
        inward = [Copy(self.index(b), 0, *places[b], _aligned(b.size)) for b in offsets]
        outward = [
            Copy(*places[b], self.index(b), 0, _aligned(b.size)) for b in offsets if written[b]
        ]
        made = self.generated[key]
        dispatch = Dispatch(made.shader, made.grid, bindings, loops, work)
        return [*inward, self._cut(dispatch, made, part.operations), *outward]

    def _cut(self, dispatch: Dispatch, whole: Launchable, operations: int) -> Command:
        """One that a watchdog might not wait for runs some of its workgroups at a time."""
        processors = self.capabilities.processors
        pieces = ceil_div(operations, _DISPATCH_WORK * processors)
        at_once = max(ceil_div(whole.groups, max(pieces, 1)), _LEAST_GROUPS * processors)
        if at_once >= whole.groups:
            return dispatch
        piece, count = in_pieces(whole, at_once)
        counter = self.index(self._new_block(8))
        loops, work = [*dispatch.counters, counter], dispatch.work // count
        body = [Dispatch(piece.shader, piece.grid, dispatch.bindings, loops, work)]
        return commands.Repeat(count, counter, False, body)


def translate(plan: Plan, capabilities: Capabilities, as_given: bool = False) -> Script:
    """Unless `as_given`, some loops become kernels that serve only their sizes."""
    translator = _Translator(plan, capabilities, as_given)
    return Script(translator.steps(plan.steps), translator.sizes)

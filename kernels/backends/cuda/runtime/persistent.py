"""Persistent loop kernels on CUDA: each replaces its loop by one launch."""

from dataclasses import replace

from functrace.core.errors import user_source
from functrace.core.settings import config
from functrace.core.types import ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen.printer import print_persistent
from functrace.kernels.backends.cuda.parts import FixedParts, SourceLaunch, zeroing
from functrace.kernels.backends.gpu import persistent
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Plan, Step

_BARRIER_BYTES = 16


def with_persistent_loops(plan: Plan) -> Plan:
    scratch_size = plan.scratch_size

    def reserve(size: int) -> Buffer:
        nonlocal scratch_size
        start = ceil_div(scratch_size, ir.ALIGNMENT) * ir.ALIGNMENT
        scratch_size = start + size
        return Buffer(size, None, start)

    counters = {step.counter for step in ir.all_steps(plan.steps) if isinstance(step, ir.Repeat)}

    def one_launch(step: Step, loop: persistent.PersistentLoop) -> Step:
        kernel, own = persistent.lower_persistent(loop)
        # Blocks drift apart, so temporaries cannot take turns at one place.
        moved = {x: reserve(x.size) for x in dict.fromkeys(own) if x in loop.temporaries}
        own, barrier = [moved.get(x, x) for x in own], reserve(_BARRIER_BYTES)
        written = dict.fromkeys(
            [barrier, *(x for x, slot in zip(own, kernel.slots) if slot.written)]
        )
        read = [x for x in dict.fromkeys(own) if x not in written]
        # Scratch buffers lie at fixed distances from the first word, which saves their registers.
        words = [barrier, *(x for x in dict.fromkeys(own) if x.entry is not None or x in counters)]
        places = [
            (words.index(x), 0) if x in words else (0, x.offset - barrier.offset) for x in own
        ]
        buffers = [*read, *written]
        source, meets = print_persistent("loop", kernel, len(words), places), loop.has_grid_barriers
        launch = SourceLaunch(
            source, "loop", (loop.blocks,), (loop.block,), list(map(buffers.index, words))
        )
        launch = launch._replace(
            indirect=True, options=("--fmad=false",), is_cooperative=meets, is_long=True
        )
        parts = [zeroing(len(read), _BARRIER_BYTES), launch] if meets else [launch]
        return ir.LibraryCall(FixedParts(parts), [None] * len(read), buffers, user_source())

    limits = driver.limits().scheduling
    steps = persistent.with_persistent_loops(plan, limits, config.deterministic, one_launch)
    return replace(plan, steps=steps, scratch_size=scratch_size)

"""What specialized and size-generic code share: facts about a plan's steps, and loading code."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.devices import load
from functrace.core.settings import config
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.library import routines
from functrace.kernels.backends.cpu.threads import pool as runtime
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import parts_of

_MIN_THREAD_WORK = 6000  # less is not worth waking one for
_MAX_MODULES = 16
_OPEN_TRIPS = 100  # a guess, for a while loop

Work = ir.Launch | ir.Matmul | ir.LibraryCall  # the steps that call a task function


def is_in_place(launch: ir.Launch) -> bool:
    pairs = list(zip(launch.kernel.slots, launch.buffers, strict=True))
    written = [buffer for slot, buffer in pairs if slot.written]
    return any(x.overlaps(buffer) for slot, buffer in pairs if not slot.written for x in written)


def polls(step: ir.Step) -> bool:
    if isinstance(step, ir.Launch):
        return step.kernel.has_while
    return isinstance(step, ir.While)


def total_work(steps: Sequence[ir.Step], work_of: Callable[[Any], int]) -> int:
    """Roughly, in vector instructions. `work_of` gives that of a task function."""
    total = 0
    for step in steps:
        if isinstance(step, Work):
            total += 10 + work_of(step)
        elif isinstance(step, ir.Branch):
            total += max(total_work(case, work_of) for case in step.cases)
        elif isinstance(step, ir.HostCall):
            total += 1 << 17
        else:
            trips = step.count if isinstance(step, ir.Repeat) else _OPEN_TRIPS
            total += trips * (1 + total_work(step.body, work_of))
    return total


def kernel_runs(steps: Sequence[ir.Step]) -> collections.Counter[str]:
    """Roughly how often each kernel runs, by its text."""
    runs: collections.Counter[str] = collections.Counter()
    pending = [(step, 1) for step in steps]
    while pending:
        step, count = pending.pop()
        if isinstance(step, ir.Launch):
            runs[step.kernel.text] += count
        elif parts := parts_of(step):
            pending += [(inner, count * parts.count) for inner in parts.plan.steps]
        count *= (
            step.count if isinstance(step, ir.Repeat) else _OPEN_TRIPS ** isinstance(step, ir.While)
        )
        pending += [(inner, count) for body in ir.bodies_of(step) for inner in body]
    return runs


def thread_count(tasks: int, work: int) -> int:
    """The most that are worth using."""
    return max(min(tasks, work // _MIN_THREAD_WORK), 1)


def module_count() -> int:
    """Two for each thread even out the errors in their estimated sizes."""
    return min(2 * config.num_threads, _MAX_MODULES) if config.num_threads > 1 else 1


def loaded(texts: Sequence[str]) -> machine.Library:
    """Modules of LLVM IR as running code, with all that they call."""
    runtime.pool()
    source = "\n".join(texts)
    missing = routines.missing(source)
    objects = machine.compile_modules([*texts, *missing.values()])
    for name, code in zip(missing, objects[len(texts) :]):
        routines.publish(name, code)
    machine.provide_maths(source)
    if "@functrace_lapack" in source:
        load("functrace.kernels.backends.cpu.library.lapack_calls:provide")(source)
    return machine.Library(*objects[: len(texts)])

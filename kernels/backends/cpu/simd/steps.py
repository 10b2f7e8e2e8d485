"""What specialized and size-generic code share: facts about a plan's steps, and loading code."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.devices import load
from functrace.core.settings import config
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.library import routines
from functrace.kernels.backends.cpu.threads import pool as runtime
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.loop import Loop, walk

_MIN_THREAD_WORK = 6000  # less is not worth waking one for
_MAX_MODULES = 16

Work = ir.Launch | ir.Matmul | ir.LibraryCall  # the steps that call a task function


def is_in_place(launch: ir.Launch) -> bool:
    pairs = list(zip(launch.kernel.slots, launch.buffers, strict=True))
    written = [buffer for slot, buffer in pairs if slot.written]
    return any(x.overlaps(buffer) for slot, buffer in pairs if not slot.written for x in written)


def polls(step: ir.Step) -> bool:
    if isinstance(step, ir.Launch):
        return any(isinstance(s, Loop) and s.is_while for s in walk(step.kernel.statements))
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
            trips = step.count if isinstance(step, ir.Repeat) else 100
            total += trips * (1 + total_work(step.body, work_of))
    return total


def thread_count(step: ir.Step, tasks: int, work: int) -> int:
    """The most that are worth using."""
    is_serial = isinstance(step, ir.Launch) and step.kernel.has_write_conflicts
    return 1 if is_serial else max(min(tasks, work // _MIN_THREAD_WORK), 1)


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

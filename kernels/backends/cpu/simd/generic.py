"""Size-generic code: a plan as data for the interpreter, calling task functions that take sizes.

Those come from the emitters of specialized code, under guards, so the results have the same bits.
"""

import dataclasses
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.core.settings import config
from functrace.kernels.allocator import HOST_POOL
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.callbacks import Callbacks
from functrace.kernels.backends.cpu.library import gemm
from functrace.kernels.backends.cpu.llvm.builder import Effort, Function, module_texts
from functrace.kernels.backends.cpu.simd import interpreter, steps
from functrace.kernels.backends.cpu.simd.interpreter import Kind, record, words
from functrace.kernels.backends.cpu.simd.kernel import KernelEmitter
from functrace.kernels.backends.cpu.threads import layout
from functrace.kernels.backends.cpu.threads import pool as runtime
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import parts_of, steps_with_parts
from functrace.kernels.ir.sizes import Derivation
from functrace.kernels.variants import Variants

_MAX_HOT_LINES = 2000


@dataclasses.dataclass(eq=False)
class _Routine:
    """A task function, which is compiled with the others that its first plan lacks."""

    function: Function | None
    packing: struct.Struct  # of its numbers
    library: machine.Library | None = None
    address: int = 0
    source: str = ""


class _Task(NamedTuple):
    routine: _Routine
    numbers: bytes
    tasks: int
    work: int


def _emitted(
    name: str, step: steps.Work, subject: Any, derivation: Derivation
) -> tuple[_Routine, Sequence[int]]:
    if isinstance(step, ir.Launch):
        width = machine.processor().vector_bytes
        task = KernelEmitter(subject, name, width, steps.is_in_place(step)).emit()
    elif isinstance(step, ir.Matmul):
        task = gemm.emit_matmul(subject[0], name, subject[1])
    else:
        task = subject[0].emit(name, subject[1])
    # Which steps take the time depends on the sizes, so each gets the effort that it can use.
    is_hot = task.function.own_work is None and len(task.function.lines) < _MAX_HOT_LINES
    task.function.effort = Effort.HIGH if is_hot else Effort.MODERATE
    packing = task.function.take_sizes(
        derivation, task.function.arguments[0], len(step.buffers) + 1
    )
    return _Routine(task.function, struct.Struct(packing)), (task.tasks, task.work)


class GenericCode:
    def __init__(self, plan: ir.Plan, variants: Variants) -> None:
        writer = _Writer(plan, variants)
        self._routines = writer.load()
        has_workspace = any(isinstance(s, (ir.Matmul, ir.LibraryCall)) for s in writer.steps)
        self._scratch = HOST_POOL.bin(plan.scratch_size + layout.WORKSPACE_BYTES * has_workspace)
        self._words, self._is_parallel = writer.words(), writer.is_parallel
        self._callbacks = Callbacks(writer.host_calls)
        self._callback = self._callbacks.address
        self._pack = struct.Struct(f"{plan.table_size + 2}Q").pack
        self._threads, self._interpret = runtime.pool(), interpreter.interpreter()

    @property
    def source(self) -> str:
        return "\n".join(routine.source for routine in self._routines)

    def run(self, addresses: Sequence[int]) -> None:
        if self._is_parallel and self._threads.threads != config.num_threads:
            self._threads.resize(config.num_threads)
        scratch = self._scratch.lease()
        self._interpret(self._pack(*addresses, scratch.block[0], self._callback), self._words)


class _Writer:
    """Finds the code of each of a plan's steps, and then writes their records."""

    def __init__(self, plan: ir.Plan, variants: Variants) -> None:
        self.plan, self.steps = plan, list(steps_with_parts(plan.steps))
        self.host_calls: list[ir.HostCall] = []
        self.is_parallel = False
        self.most_buffers = max((len(ir.buffers_of(s)) for s in self.steps), default=0)
        self.part: ir.Plan | None = None  # while its records are written
        self.tasks: dict[int, _Task] = {}  # by the identity of a step
        found: dict[Any, _Task] = {}
        for step in (s for s in self.steps if isinstance(s, steps.Work) and not parts_of(s)):
            subject: Any
            options: int
            if isinstance(step, ir.Launch):
                subject, options = step.kernel, steps.is_in_place(step)
            elif isinstance(step, ir.Matmul):
                subject, options = step._replace(buffers=(), origin=None), 0  # type: ignore[arg-type]
            else:
                subject, options = (step.kernel, tuple(step.layouts)), len(step.buffers)
            if (key := (subject, options)) not in found:
                found[key] = self._find(variants, step, *key)
            self.tasks[id(step)] = found[key]

    def _find(self, variants: Variants, step: steps.Work, subject: Any, options: int) -> _Task:
        # A matmul's driver only calls microkernels, so one copy may as well serve them all.
        if is_matmul := isinstance(step, ir.Matmul):
            subject = subject, gemm.Blocking(subject, any_size=True)
        emit = functools.partial(_emitted, f"task{variants.generated}", step)
        routine, (tasks, work, *numbers) = variants.code_for(subject, options, emit, is_matmul)
        numbers = [x if isinstance(x, float) else int(x) % 2**64 for x in numbers]
        return _Task(routine, routine.packing.pack(*numbers), tasks, work)

    def load(self) -> list[_Routine]:
        """All of the plan's routines, compiled if they are new."""
        routines = list(dict.fromkeys(task.routine for task in self.tasks.values()))
        if new := {routine: routine.function for routine in routines if routine.function}:
            library = steps.loaded(module_texts(list(new.values()), steps.module_count()))
            for routine, function in new.items():
                routine.library, routine.address = library, library.address(function.name)
                routine.source, routine.function = function.text(), None
        return routines

    def _work(self, body: Sequence[ir.Step]) -> int:
        def of_step(step: ir.Step) -> int:
            parts = parts_of(step)
            return (
                parts.count * self._work(parts.plan.steps) if parts else self.tasks[id(step)].work
            )

        return steps.total_work(body, of_step)

    def words(self) -> bytes:
        plan, most = self.plan, self.most_buffers
        is_long = self._work(plan.steps) > runtime.BRIEF_WORK or any(map(steps.polls, self.steps))
        records = self._records(plan.steps)
        return interpreter.whole(records, most, plan.table_size, plan.scratch_size, is_long)

    def _records(self, body: Sequence[ir.Step]) -> bytes:
        return b"".join(map(self._record, body))

    def _record(self, step: ir.Step) -> bytes:
        places: list[int] = []
        scratch = (self.part or self.plan).table_size
        for x in ir.buffers_of(step):
            places += (scratch, x.offset) if x.entry is None else (x.entry, 0)
        if parts := parts_of(step):
            threads = steps.thread_count(parts.count, self._work([step]))
            self.part, self.is_parallel = parts.plan, self.is_parallel or threads > 1
            tail, self.part = words(parts.strides) + self._records(parts.plan.steps), None
            return record(Kind.PARTS, places, tail, self.most_buffers, parts.count, threads)
        if task := self.tasks.get(id(step)):
            threads = 1 if self.part else steps.thread_count(task.tasks, task.work)
            self.is_parallel |= threads > 1
            address = task.routine.address
            return record(Kind.TASKS, places, task.numbers, address, task.tasks, threads)
        if isinstance(step, ir.HostCall):
            self.host_calls.append(step)
            return record(Kind.HOST_CALL, places, b"", len(self.host_calls) - 1)
        if isinstance(step, ir.Branch):
            cases = list(map(self._records, step.cases))
            first = (len(cases) + 1) * interpreter.WORD
            tail = words(list(itertools.accumulate(map(len, cases), initial=first)))
            return record(Kind.BRANCH, places, tail + b"".join(cases), count=len(cases))
        assert isinstance(step, (ir.Repeat, ir.While))
        kind, count = (Kind.REPEAT, step.count) if isinstance(step, ir.Repeat) else (Kind.WHILE, 0)
        period = runtime.polling_period(self._work(step.body))
        return record(kind, places, self._records(step.body), count=count, most=period)

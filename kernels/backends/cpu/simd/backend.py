"""The SIMD back end: a plan becomes one native function, loops and branches included."""

import contextlib
import ctypes
import dataclasses
import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from functrace.core.settings import config
from functrace.kernels.allocator import HOST_POOL
from functrace.kernels.backend import Backend, Serializer, Target
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.callbacks import Callbacks
from functrace.kernels.backends.cpu.library import (
    gemm,
    logarithms,
    lowerings,
    microkernels,
    narrow_products,
    routines,
)
from functrace.kernels.backends.cpu.llvm.builder import (
    Effort,
    Function,
    Value,
    constant,
    module_text,
    module_texts,
)
from functrace.kernels.backends.cpu.simd.effort import Timing, choose_efforts, guessed_timing
from functrace.kernels.backends.cpu.simd.generic import GenericCode
from functrace.kernels.backends.cpu.simd.kernel import KernelEmitter, inline_kernel
from functrace.kernels.backends.cpu.simd.steps import (
    Work,
    is_in_place,
    kernel_runs,
    loaded,
    module_count,
    polls,
    thread_count,
    total_work,
)
from functrace.kernels.backends.cpu.target import CPU_TARGET
from functrace.kernels.backends.cpu.threads import layout
from functrace.kernels.backends.cpu.threads import pool as runtime
from functrace.kernels.backends.cpu.threads.pool import TaskFunction
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import Parts, parts_of, steps_with_parts
from functrace.kernels.ir.plan import Buffer, Plan, Step
from functrace.kernels.lowering import math, rare_math

_MAX_STACK_SCRATCH = 2048
_MAX_PART = 32  # steps
_MAX_INLINED, _OFTEN = 64, 1000  # scalar operations, and runs
_BATCH_LINES = 800  # of a module that is compiled while others are written
_ENDLESS = 1 << 62
# The LLVM IR, whether it uses the threads, the bytes of scratch to lease, and the table's size.
_Listing = tuple[list[str], bool, int, int]
# It raises what a signal handler or a callback did. Bytes pass as a pointer, sooner if undeclared.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int64)


@functools.cache
def target() -> Target:
    functions = {
        **CPU_TARGET.functions,
        **math.FUNCTIONS,
        **rare_math.FUNCTIONS,
        **logarithms.FUNCTIONS,
    }
    return dataclasses.replace(
        CPU_TARGET,
        reads_layout=gemm.reads_layout,
        reads_nested=gemm.reads_nested,
        split_k=lambda x: gemm.split_k(x.batches, x.m, x.n, x.k),
        special_matmul=lambda a, b, precision: narrow_products.lower(a, b),
        panel_width=lambda x: microkernels.best_width(x.dtype, x.m, x.n),
        custom_lowerings={**CPU_TARGET.custom_lowerings, **lowerings.LOWERINGS},
        functions=functions,
        max_parts=32,
    )


class _Main:
    """Writes `i64 main(ptr table)`. After the plan's entries, the table has the addresses of the
    scratch memory and of the callback. The result is 0, or else the call was stopped."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.f = plan, Function("main", ["ptr"], "i64")
        self.functions: dict[object, TaskFunction] = {}
        self.parts: list[Function] = []
        self.host_calls: list[ir.HostCall] = []
        self.is_parallel = False
        self.steps = steps = list(steps_with_parts(plan.steps))
        f = self.f
        self.in_place = {
            s.kernel.text for s in steps if isinstance(s, ir.Launch) and is_in_place(s)
        }
        self.runs = kernel_runs(plan.steps)
        self.context = f.allocate("i64", layout.CONTEXT_SIZE)
        self.most_buffers = max((len(getattr(s, "buffers", ())) for s in steps), default=0)
        self.arguments = f.allocate("ptr", 1 + self.most_buffers)
        self.table, self.within_part = f.arguments[0], False
        # The caller's workspace follows the plan's scratch memory.
        has_workspace = any(isinstance(step, (ir.Matmul, ir.LibraryCall)) for step in steps)
        self.scratch_size = plan.scratch_size + layout.WORKSPACE_BYTES * has_workspace
        self.scratch_is_on_stack = self.scratch_size <= _MAX_STACK_SCRATCH
        on_stack = f.allocate("i8", plan.scratch_size) if self.scratch_is_on_stack else None
        self.scratch = on_stack or f.word(f.arguments[0], plan.table_size)
        f.store(self.arguments, self.context)
        self.workspace = f.at(self.scratch, "i8", plan.scratch_size)
        f.store(f.at(self.context, "i64", layout.WORKSPACE), self.workspace)
        f.store(f.at(self.context, "i64", layout.STOPPED), constant(0))
        self.texts: list[str] = []
        machine.compile_ahead(self._modules())
        leased = 0 if self.scratch_is_on_stack else self.scratch_size
        self.listing: _Listing = self.texts, self.is_parallel, leased, plan.table_size

    def _modules(self) -> Iterator[str]:
        """Write all the code. Each module is given as soon as it is ready, as are the routines."""
        early: set[Function] = set()
        for some in self._kernel_batches() if config.num_threads > 1 else ():
            early.update(some)
            self.texts.append(module_text(some))
            yield self.texts[-1]
        self._write_main()
        functions = [*(task.function for task in self.functions.values()), *self.parts, self.f]
        choose_efforts(self.plan.steps, self._timing, [*self.parts, self.f])
        late = module_texts([f for f in functions if f not in early], module_count())
        self.texts += late
        yield from late
        yield from routines.missing("\n".join(self.texts)).values()

    def _kernel_batches(self) -> Iterator[list[Function]]:
        """Write the kernels, longest first, so that LLVM works on each batch during the next."""
        timed = [step for step in self.steps if self._is_timed(step)]
        timings = {id(step): guessed_timing(step) for step in timed}
        estimate = lambda step: timings.get(id(step))
        alike: dict[str, list[ir.Launch]] = {}
        for step in (step for step in timed if isinstance(step, ir.Launch)):
            alike.setdefault(step.kernel.text, []).append(step)
        batch: list[Function] = []
        for text in sorted(alike, key=len, reverse=True):
            timings |= dict.fromkeys(map(id, alike[text]), self._timing(alike[text][0]))
            batch.append(self._function(alike[text][0]).function)
            if sum(len(f.lines) for f in batch) >= _BATCH_LINES:
                choose_efforts(self.plan.steps, estimate, [])
                yield batch
                batch = []

    def _write_main(self) -> None:
        f = self.f
        is_long = self._work(self.plan.steps) > runtime.BRIEF_WORK or any(map(polls, self.steps))
        if is_long:
            runtime.release_interpreter(f, self.context)
        self._run(self.plan.steps)
        f.jump("done")
        f.start("done")
        if is_long:
            runtime.restore_interpreter(f, self.context)
        f.do(f"ret {f.word(self.context, layout.STOPPED, 'i64')}")

    def _function(self, step: Work) -> TaskFunction:
        key: Any = step.kernel.text if isinstance(step, ir.Launch) else step._replace(buffers=())
        key = (step.kernel, *step.layouts) if isinstance(step, ir.LibraryCall) else key
        if key not in self.functions:
            number = len(self.functions)
            if parts := parts_of(step):
                function = self._in_parts(parts)
            elif isinstance(step, ir.Launch):
                width = machine.processor().vector_bytes
                in_place = key in self.in_place
                emitter = KernelEmitter(
                    step.kernel, f"kernel{number}", width, in_place, self.runs[key]
                )
                function = emitter.emit()
            elif isinstance(step, ir.Matmul):
                function = gemm.emit_matmul(step, f"matmul{number}")
            else:
                function = step.kernel.emit(f"library{number}", step.layouts)  # type: ignore[attr-defined]
            self.functions[key] = function
        return self.functions[key]

    def _in_parts(self, parts: Parts) -> TaskFunction:
        """Each task runs the plan on one thread, with a table of its own."""
        work = self._work(parts.plan.steps)
        f = runtime.task_function(f"parts{len(self.functions)}")
        given, first, end, workspace = f.arguments
        table, context = f.allocate("ptr", len(parts.strides)), f.word(given, 0)
        f.store(arguments := f.allocate("ptr", 1 + self.most_buffers), context)

        def task(number: Value) -> None:
            for k, stride in enumerate(parts.strides):
                place = f.at(f.word(given, k + 1), "i8", f.affine((number, stride)))
                f.store(f.at(table, "ptr", k), place)
            with self._writing(f, table, place, arguments, context, workspace):
                self._run(parts.plan.steps)

        self.within_part = True
        f.loop(first, end, 1, task)
        self.within_part = False
        _finish(f)
        f.effort = Effort.MODERATE
        return TaskFunction(f, parts.count, parts.count * work, polls=True)

    @contextlib.contextmanager
    def _writing(self, f: Function, *frame: Value) -> Iterator[None]:
        outer, before = self.f, self._frame
        self.f = f
        self.table, self.scratch, self.arguments, self.context, self.workspace = frame
        yield
        self.f = outer
        self.table, self.scratch, self.arguments, self.context, self.workspace = before

    @property
    def _frame(self) -> tuple[Value, ...]:
        return self.table, self.scratch, self.arguments, self.context, self.workspace

    def _work(self, steps: Sequence[Step]) -> int:
        return total_work(
            steps,
            lambda step: step.kernel.work if self._is_inlined(step) else self._function(step).work,
        )

    def _threads(self, step: Work) -> int:
        task = self._function(step)
        return thread_count(task.tasks, task.work)

    def _is_timed(self, step: Step) -> bool:
        return isinstance(step, Work) and not (
            polls(step) or parts_of(step) or self._is_inlined(step)
        )

    def _timing(self, step: Any) -> Timing | None:
        if not self._is_timed(step):
            return None
        task = self._function(step)
        return Timing(task.function, task.work, min(self._threads(step), config.num_threads))

    def _address(self, buffer: Buffer) -> Value:
        if buffer.entry is None:
            return self.f.at(self.scratch, "i8", buffer.offset)
        return self.f.word(self.table, buffer.entry)

    def _pass(self, buffers: Sequence[Buffer]) -> None:
        for number, buffer in enumerate(buffers, 1):
            self.f.store(self.f.at(self.arguments, "ptr", number), self._address(buffer))

    def _run(self, steps: Sequence[Step]) -> None:
        """LLVM's time grows with the square of a function's length, so long runs are cut up."""
        runs = _short_runs(steps)
        for run in runs:
            (self._run_apart if len(runs) > 1 else self._run_here)(run)

    def _run_apart(self, steps: Sequence[Step]) -> None:
        part = Function(f"part{len(self.parts)}", ["ptr"] * len(self._frame))
        self.parts.append(part)
        with self._writing(part, *part.arguments):
            self._run_here(steps)
        _finish(part)
        self.f.call(part.name, *self._frame)
        self._stop_if(self.f.word(self.context, layout.STOPPED, "i64"))

    def _run_here(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Work):
                self._launch(step)
            elif isinstance(step, ir.HostCall):
                self._call_back(step)
            elif isinstance(step, ir.Branch):
                index = self.f.load(self._address(step.index), "i32")
                for number, case in enumerate(step.cases):
                    with self.f.when(self.f.binary("icmp eq", index, number)):
                        self._run(case)
            elif isinstance(step, ir.Repeat):
                self.f.loop(0, step.count, 1, functools.partial(self._iteration, step))
            else:
                self._while(step)

    def _is_inlined(self, step: Work) -> bool:
        """Whether it is a kernel that runs often, and takes no longer than a call of it would."""
        if not isinstance(step, ir.Launch) or step.kernel.chunks or polls(step):
            return False
        return step.kernel.work <= _MAX_INLINED and self.runs[step.kernel.text] >= _OFTEN

    def _launch(self, step: Work) -> None:
        if isinstance(step, ir.Launch) and self._is_inlined(step):
            slots, width = list(map(self._address, step.buffers)), machine.processor().vector_bytes
            return inline_kernel(self.f, step.kernel, width, slots, self.context)
        function, tasks, _, may_stop = self._function(step)
        threads = self._threads(step)
        self._pass(step.buffers)
        if self.within_part:
            self.f.call(function.name, self.arguments, 0, tasks, self.workspace)
        else:
            self.is_parallel |= threads > 1
            runtime.run_tasks(self.f, function.name, self.arguments, tasks, threads)
        if may_stop or polls(step):
            self._stop_if(self.f.word(self.context, layout.STOPPED, "i64"))

    def _stop_if(self, stopped: Value) -> None:
        self.f.return_if(self.f.binary("icmp ne", stopped, 0), "done")

    def _call_back(self, step: ir.HostCall) -> None:
        f = self.f
        self._stop_if(f.word(self.context, layout.STOPPED, "i64"))
        self._pass(step.buffers)
        callback = f.word(f.arguments[0], self.plan.table_size + 1)
        addresses = f.at(self.arguments, "ptr", 1)
        operands = f"{callback}, i64 {len(self.host_calls)}, {addresses}"
        status = f.emit(f"call i64 {f.word(callback, 0).name}({operands})", "i64")
        self.host_calls.append(step)
        f.store(f.at(self.context, "i64", layout.STOPPED), status)
        self._stop_if(status)

    def _iteration(self, loop: ir.Repeat | ir.While, count: Value) -> None:
        trips = loop.count if isinstance(loop, ir.Repeat) else _ENDLESS
        runtime.poll_now_and_then(self.f, self.context, count, self._work(loop.body), trips)
        if isinstance(loop, ir.Repeat):
            self.f.store(self._address(loop.counter), count)
        self._run(loop.body)

    def _while(self, loop: ir.While) -> None:
        f = self.f
        going = lambda: f.binary("icmp ne", f.load(self._address(loop.flag), "i8"), 0)

        def iteration(count: Value) -> tuple[Value, list[Value]]:
            self._iteration(loop, count)
            return going(), [f.binary("add", count, 1)]

        with f.when(going()):
            f.iterate([constant(0)], iteration)


def _finish(f: Function) -> None:
    f.jump("done")
    f.start("done")
    f.do("ret void")


def _short_runs(steps: Sequence[Step]) -> list[list[Step]]:
    """Consecutive steps, few in all with those of their bodies, or else a single one."""
    runs: list[list[Step]] = []
    room = 0
    for step in steps:
        size = sum(1 for _ in ir.all_steps([step]))
        if size > room:
            runs.append([])
            room = _MAX_PART
        runs[-1].append(step)
        room -= size
    return runs


class SimdCode:
    def __init__(self, listing: _Listing, host_calls: Sequence[ir.HostCall] = ()) -> None:
        texts, self._is_parallel, scratch_size, table_size = listing
        self.source, self._threads = "\n".join(texts), runtime.pool()
        self._library = loaded(texts)
        self._entry = _Entry(self._library.address("main"))
        self._callbacks = Callbacks(host_calls)
        self._callback = self._callbacks.address
        self._scratch = HOST_POOL.bin(scratch_size) if scratch_size else None
        self._pack = struct.Struct(f"{table_size + 2}Q").pack
        self._pack_entries = struct.Struct(f"{table_size}Q").pack

    def run(self, addresses: Sequence[int]) -> None:
        if self._is_parallel and self._threads.threads != config.num_threads:
            self._threads.resize(config.num_threads)
        if self._scratch is None and not self._callback:
            table = self._pack_entries(*addresses)
        else:
            scratch = self._scratch and self._scratch.lease()
            table = self._pack(*addresses, scratch.block[0] if scratch else 0, self._callback)
        self._entry(table)


def build(plan: Plan) -> SimdCode:
    main = _Main(plan)
    return SimdCode(main.listing, main.host_calls)


def _serialize(plan: Plan) -> _Listing | None:
    """Plain data from which `SimdCode` is made, unless that calls back into Python."""
    calls_back = any(isinstance(step, ir.HostCall) for step in ir.all_steps(plan.steps))
    return None if calls_back else _Main(plan).listing


_SERIALIZER = Serializer(_serialize, SimdCode, lambda: machine.cache_key(str(config.num_threads)))
BACKEND = Backend(target, build, lambda: HOST_POOL, _SERIALIZER, GenericCode)

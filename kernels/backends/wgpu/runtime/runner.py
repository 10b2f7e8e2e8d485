"""Running commands. wgpu cannot replay what it has recorded, so each call records its dispatches
afresh, from a table of pipelines and cached bind groups."""

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.errors import DeviceError, located
from functrace.core.types import ArrayType
from functrace.kernels.backends.wgpu.capabilities import Shader, capabilities
from functrace.kernels.backends.wgpu.device import WGPU
from functrace.kernels.backends.wgpu.memory import Memory, pool
from functrace.kernels.backends.wgpu.native import NULL, WgpuError, lib
from functrace.kernels.backends.wgpu.pipelines import Pipeline, pipeline_for
from functrace.kernels.backends.wgpu.queue import LOCK, queue
from functrace.kernels.backends.wgpu.runtime import commands
from functrace.kernels.backends.wgpu.runtime.commands import (
    SUBMISSION_WORK,
    Command,
    Dispatch,
    Script,
)
from functrace.kernels.backends.wgpu.transfers import transfers
from functrace.kernels.runtime.parallel_compile import run_in_parallel

# A loop is also submitted after this many dispatches, so that the device runs while we record.
LOOP_DISPATCHES = 96
# Calls may share a submission if each has at most this share of its work, and up to so many.
_SHORT_CALL, _MAX_CALLS = 1 / 8, 4096
_MAX_GROUPS = 16  # of one dispatch, for the sets of memory that it has met
_FLAG, _INDEX = ArrayType((), dtypes.bool_), ArrayType((), dtypes.int32)

_set_pipeline = lib.wgpuComputePassEncoderSetPipeline
_set_group = lib.wgpuComputePassEncoderSetBindGroup
_set_immediates = lib.wgpuComputePassEncoderSetImmediates
_dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups

Table = Sequence[Memory]
Runner = Callable[[Table, dict[int, int]], None]  # also gets the values of the loops' counters


def _compiled(shader: Shader) -> Pipeline:
    try:
        return pipeline_for(shader)
    except WgpuError as error:
        problem = f"A generated shader does not compile on {WGPU.device_kind}."
        remedy = "This is a fault in functrace or in the driver. FUNCTRACE_DEVICE=cpu avoids it."
        raise DeviceError(f"{located(problem, remedy)}\n{str(error).strip()}") from None


class _Linker:
    def __init__(self, pipelines: dict[Shader, Pipeline]) -> None:
        self.pipelines, self.queue = pipelines, queue()
        self.budget = SUBMISSION_WORK * capabilities().processors

    def link(self, body: Sequence[Command], in_loop: bool = False) -> Runner:
        runners: list[Runner] = []
        for are_dispatches, run in itertools.groupby(body, lambda x: isinstance(x, Dispatch)):
            link = self._batches if are_dispatches else self._others
            runners += link(list(run), in_loop)

        def in_sequence(table: Table, counters: dict[int, int]) -> None:
            for runner in runners:
                runner(table, counters)

        return runners[0] if len(runners) == 1 else in_sequence

    def _batches(self, dispatches: Sequence[Any], in_loop: bool) -> list[Runner]:
        batches: list[list[Dispatch]] = [[]]
        totals = [0]
        for x in dispatches:
            work = max(x.work, self.budget // LOOP_DISPATCHES * in_loop)
            if batches[-1] and totals[-1] + work > self.budget:
                batches.append([])
                totals.append(0)
            batches[-1].append(x)
            totals[-1] += work
        return list(map(self._batch, batches, totals))

    def _row(self, dispatch: Dispatch) -> tuple[Any, ...]:
        pipeline = self.pipelines[dispatch.shader]
        groups: dict[Any, Any] = {}
        pick = operator.itemgetter(*(index for index, _, _ in dispatch.bindings))

        def bind(table: Table) -> Any:
            if len(groups) >= _MAX_GROUPS:
                groups.clear()
            spans = [(table[index].pages[page], size) for index, page, size in dispatch.bindings]
            group = groups[pick(table)] = pipeline.bind_group(spans)
            return group

        pack = struct.Struct(f"{len(dispatch.counters)}I").pack
        return pipeline.handle, pick, groups.get, bind, dispatch.counters, pack, *dispatch.grid

    def _batch(self, dispatches: Sequence[Dispatch], work: int) -> Runner:
        rows, queue, budget = list(map(self._row, dispatches)), self.queue, self.budget
        # wgpu may yet refuse a user's shader its buffers, and with it all that was recorded before.
        is_foreign = any(size for x in dispatches for _, _, size in x.bindings)

        def record(table: Table, counters: dict[int, int]) -> None:
            with LOCK:
                if is_foreign:
                    queue.submit()
                elif queue.work + work > budget:
                    queue.submit_meanwhile()
                queue.work += work
                recorder = queue.compute_pass()
                for pipeline, pick, known, bind, loops, pack, x, y, z in rows:
                    group = known(pick(table)) or bind(table)
                    _set_pipeline(recorder, pipeline)
                    _set_group(recorder, 0, group, 0, NULL)
                    if loops:
                        values = pack(*[counters[loop] for loop in loops])
                        _set_immediates(recorder, 0, values, len(values))
                    _dispatch(recorder, x, y, z)
                if is_foreign:
                    queue.submit(is_foreign=True)

        return record

    def _others(self, others: Sequence[Any], in_loop: bool) -> list[Runner]:
        return [self._other(command, in_loop) for command in others]

    def _other(self, command: Command, in_loop: bool) -> Runner:
        if isinstance(command, commands.Repeat):
            return functools.partial(_repeat, command, self.link(command.body, True))
        if isinstance(command, commands.While):
            return functools.partial(_while, command.flag, self.link(command.body))
        if isinstance(command, commands.Branch):
            cases = [self.link(case, in_loop) for case in command.cases]
            return functools.partial(_branch, command.index, cases)
        if isinstance(command, commands.OnHost):
            return lambda table, _: command.run([table[index] for index in command.blocks])
        return functools.partial(_copy if isinstance(command, commands.Copy) else _clear, command)


def _repeat(loop: commands.Repeat, body: Runner, table: Table, counters: dict[int, int]) -> None:
    for number in range(loop.count):
        counters[loop.counter] = number
        if loop.is_stored:
            transfers().write_immediate(table[loop.counter], struct.pack("q", number))
        body(table, counters)


def _while(flag: int, body: Runner, table: Table, counters: dict[int, int]) -> None:
    while WGPU.download(table[flag], _FLAG):
        body(table, counters)


def _branch(index: int, cases: Sequence[Runner], table: Table, counters: dict[int, int]) -> None:
    cases[int(WGPU.download(table[index], _INDEX))](table, counters)


def _copy(copy: Any, table: Table, counters: dict[int, int]) -> None:
    source, target = table[copy.source].pages[0], table[copy.target].pages[0]
    with LOCK:
        lib.wgpuCommandEncoderCopyBufferToBuffer(
            queue().encoder(), source, copy.source_offset, target, copy.target_offset, copy.size
        )


def _clear(clear: Any, table: Table, counters: dict[int, int]) -> None:
    with LOCK:
        for page in table[clear.target].pages:
            lib.wgpuCommandEncoderClearBuffer(
                queue().encoder(), page, 0, lib.wgpuBufferGetSize(page)
            )


class WgpuCode:
    """A plan, compiled. `on_cpu` has the reason for each step that the CPU runs."""

    def __init__(self, script: Script) -> None:
        everything = list(commands.walk(script.commands))
        dispatches = [x for x in everything if isinstance(x, Dispatch)]
        shaders = list(dict.fromkeys(x.shader for x in dispatches))
        pipelines = run_in_parallel([functools.partial(_compiled, shader) for shader in shaders])
        linker = _Linker(dict(zip(shaders, pipelines)))
        self._runner, self._queue = linker.link(script.commands), linker.queue
        is_loop = lambda x: isinstance(x, (commands.Repeat, commands.While))
        work = sum(x.work for x in dispatches)
        self._is_long = work > linker.budget * _SHORT_CALL or any(map(is_loop, everything))
        self._least_work = linker.budget // _MAX_CALLS
        self._scratch = [pool().bin(size) for size in script.scratch]
        self.on_cpu = [x.reason for x in everything if isinstance(x, commands.OnHost)]
        notes = [f"// A step runs on the CPU, as {reason}.\n" for reason in self.on_cpu]
        self.source = "\n".join([*notes, *(shader.source for shader in shaders)])

    def run(self, handles: Sequence[Memory]) -> None:
        """Scratch goes back to the pool at once, as whatever takes it next is queued later."""
        if self._scratch:
            leases = [bin.lease() for bin in self._scratch]
            handles = [*handles, *[lease.block[0] for lease in leases]]
        queue = self._queue
        if self._is_long:
            with LOCK:
                queue.begin_long_call()
        self._runner(handles, {})
        with LOCK:
            queue.work += self._least_work
            queue.end_call()

"""Building the CUDA graph of some steps, loops and branches included."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.core.types import ceil_div
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.codegen import nvrtc
from functrace.kernels.backends.cuda.codegen.prelude import MAX_WORDS
from functrace.kernels.backends.cuda.codegen.printer import Hazards
from functrace.kernels.backends.cuda.device import CUDA
from functrace.kernels.backends.cuda.driver import Call, Graph, Handle
from functrace.kernels.backends.cuda.parts import Capture, Part, SourceLaunch, parts_of
from functrace.kernels.backends.cuda.runtime.functions import compiled_functions
from functrace.kernels.backends.cuda.runtime.launch_order import (
    Task,
    hazards_of,
    order,
    settled_among,
)
from functrace.kernels.backends.cuda.scope import on_gpu
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.backends.cuda.vendor.loader import VendorKernel
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.plan import Buffer, Step

# An iteration of a WHILE node costs as much as several small kernels, so its body is unrolled.
_UNROLLED_STEPS = 128
COUNTER_BYTES = 16
_COPYING_BLOCK = 256

Nodes = list[Handle]


def _nodes_in(steps: Sequence[Step]) -> int:
    """About how many nodes the graph of these steps has."""
    total = len(steps)
    for step in steps:
        if isinstance(step, ir.LibraryCall) and isinstance(step.kernel, VendorKernel):
            total += step.kernel.calls
        size = sum(map(_nodes_in, ir.bodies_of(step)))
        total += size * (_unroll_factor(step.count, size) if isinstance(step, ir.Repeat) else 1)
    return total


def _unroll_factor(count: int, size: int) -> int:
    factor = max(_UNROLLED_STEPS // max(size, 1), 1)
    return count if count <= 2 * factor else factor


def unroll_factor(loop: ir.Repeat) -> int:
    """How many iterations of a loop its graph unrolls, each with a counter of its own."""
    return _unroll_factor(loop.count, _nodes_in(loop.body))


class Compiled:
    """What all the graphs of a plan share."""

    def __init__(self) -> None:
        self.functions: dict[str, nvrtc.Function] = {}  # by kernel text
        self.parts: dict[int, Sequence[Part]] = {}  # by the id of a LibraryCall
        self.workspaces: set[int] = set()
        self._orders: dict[int, tuple[Sequence[Step], list[Task]]] = {}

    def tasks_of(self, steps: Sequence[Step]) -> list[Task]:
        if id(steps) not in self._orders:
            self._orders[id(steps)] = steps, order(steps)
            for body in (body for step in steps for body in ir.bodies_of(step)):
                self.tasks_of(body)
        return self._orders[id(steps)][1]

    def compile(self) -> None:
        """Make one function for each kernel text, to serve all the tasks that were asked for."""
        alike: dict[str, list[Task]] = {}
        hazards: dict[str, list[Hazards]] = {}
        for steps, _ in self._orders.values():
            is_settled = settled_among(steps)
            for step in steps:
                if isinstance(step, ir.Launch):
                    hazards.setdefault(step.kernel.text, []).append(hazards_of(step, is_settled))
        for task in (task for _, tasks in self._orders.values() for task in tasks):
            if isinstance(task.steps[0], ir.Launch):
                alike.setdefault(task.steps[0].kernel.text, []).append(task)
            elif isinstance(task.steps[0], ir.Matmul):
                self.workspaces.add(task.workspace)
            elif isinstance(task.steps[0], ir.LibraryCall):
                self.parts[id(task.steps[0])] = parts_of(task.steps[0])
        requests = []
        for text, tasks in alike.items():
            launches = [x for task in tasks for x in task.steps if isinstance(x, ir.Launch)]
            overwritten, settled = zip(*hazards[text])
            worst = Hazards(frozenset.union(*overwritten), frozenset.intersection(*settled))
            copies = max(len(task.steps) for task in tasks)
            slots = launches[0].kernel.slots
            if any(slot.size == ANY_SIZE for slot in slots):  # other sizes may group them otherwise
                copies = max(copies, min(len(launches), MAX_WORDS // len(slots)))
            requests.append((launches[0].kernel, worst, copies))
        generate = lambda: self.functions.update(zip(alike, compiled_functions(requests)))
        has_control_flow = any(ir.bodies_of(x) for steps, _ in self._orders.values() for x in steps)
        nvrtc.compile_hand_written(self.hand_written, has_control_flow, generate)

    @property
    def hand_written(self) -> list[SourceLaunch]:
        return [x for parts in self.parts.values() for x in parts if isinstance(x, SourceLaunch)]


def support_call(name: str, threads: int, *words: int) -> Call:
    return Call(nvrtc.support_functions()[name], (1,), (threads,), len(words) - 1, words)


class Builder:
    """`place` gives a buffer's address, or its odd code (see `Slots`). `counters` has the address
    of the counters of each loop, by its counter buffer."""

    def __init__(
        self, compiled: Compiled, place: Callable[[Buffer], int], counters: Mapping[Buffer, int]
    ) -> None:
        self.compiled, self._place, self.counters = compiled, place, counters
        self.current_counters: dict[Buffer, int] = {}
        self.tables: list[Any] = []  # device memory that the graph reads

    def place(self, buffer: Buffer) -> int:
        return self.current_counters.get(buffer) or self._place(buffer)

    def slots(self, words: list[int]) -> list[int]:
        """The parameter `Slots` that has these words."""
        if len(words) <= MAX_WORDS:
            return words
        # Not by `allocate`, which might make room by giving up the arena.
        self.tables.append(on_gpu(CUDA.xp.array)(words, "uint64"))
        return [self.tables[-1].data.ptr]

    def steps(self, graph: Graph, after: Nodes, steps: Sequence[Step]) -> Nodes:
        """Add the steps, and return the nodes that nothing among them follows."""
        tasks = self.compiled.tasks_of(steps)
        ends: dict[Task, Nodes] = {}
        for task in tasks:
            before = [node for other in task.after for node in ends[other]] if task.after else after
            ends[task] = self.task(graph, list(dict.fromkeys(before)), task)
        followed = {other for task in tasks for other in task.after}
        last = [node for task in tasks if task not in followed for node in ends[task]]
        return list(dict.fromkeys(last)) or after

    def task(self, graph: Graph, after: Nodes, task: Task) -> Nodes:
        step = task.steps[0]
        if isinstance(step, ir.Launch):
            function = self.compiled.functions[step.kernel.text]
            slots = list(map(self.place, task.buffers))
            slots = self.slots(slots + [0] * (function.slot_count - len(slots)))
            return graph.add_call(after, function.call(len(task.steps), slots))
        if isinstance(step, ir.Matmul):
            addresses = list(map(self.place, step.buffers))
            queue = functools.partial(cublas.multiply, step, addresses, task.workspace)
            return graph.add_captured(after, queue)
        if isinstance(step, ir.LibraryCall):
            for part in self.compiled.parts[id(step)]:
                after = self.part(graph, after, part, list(map(self.place, step.buffers)))
            return after
        if isinstance(step, ir.Repeat):
            return self.repeat(graph, after, step)
        if isinstance(step, ir.While):
            return self.while_loop(graph, after, step)
        assert isinstance(step, ir.Branch)
        return self.branch(graph, after, step)

    def part(self, graph: Graph, after: Nodes, part: Part, places: Sequence[int]) -> Nodes:
        if isinstance(part, Capture):
            add = graph.add_child if part.is_nested else graph.add_captured
            return add(after, functools.partial(part.prepare(), places))
        words = [
            places[x] if isinstance(x, int) else int.from_bytes(x.tobytes(), "little")
            for x in part.arguments
        ]
        scalars, words = (2, [0, 0, *self.slots(words)]) if part.indirect else (len(words), words)
        handle = nvrtc.hand_written_handle(part)
        call = Call(handle, part.grid, part.block, scalars, words, part.shared_bytes, part.indirect)
        call.is_long = part.is_long
        return graph.add_call(after, call, part.is_cooperative)

    def iterations(self, graph: Graph, after: Nodes, loop: ir.Repeat, count: int) -> Nodes:
        for number in range(count):
            counter = self.counters[loop.counter] + number * COUNTER_BYTES
            self.current_counters[loop.counter] = counter
            after = self.steps(graph, after, loop.body)
        return after

    def repeat(self, graph: Graph, after: Nodes, loop: ir.Repeat) -> Nodes:
        factor, counters = unroll_factor(loop), self.counters[loop.counter]
        if not factor:
            return after
        is_read = any(loop.counter in ir.buffers_of(step) for step in ir.all_steps(loop.body))
        if is_read or factor < loop.count:
            after = graph.add_call(after, support_call("set_counters", factor, counters, 0))
        graph.await_fully(after)  # the body takes what they write to be settled
        if factor == loop.count:
            return self.iterations(graph, after, loop, factor)
        condition, left_over = graph.condition(), loop.count % factor
        after = graph.add_call(after, support_call("set_condition", 1, condition, 1))
        after, (body,) = graph.add_conditional(after, driver.WHILE, condition, 1)
        advance = support_call(
            "advance_counters", factor, condition, counters, loop.count - left_over
        )
        body.add_call(self.iterations(body, [], loop, factor), advance)
        return self.iterations(graph, after, loop, left_over)

    def while_loop(self, graph: Graph, after: Nodes, loop: ir.While) -> Nodes:
        condition = graph.condition()
        test = support_call("set_by_flag", 1, condition, self.place(loop.flag))
        after, (body,) = graph.add_conditional(
            graph.add_call(after, test), driver.WHILE, condition, 1
        )
        body.add_call(self.steps(body, [], loop.body), test)
        return after

    def branch(self, graph: Graph, after: Nodes, branch: ir.Branch) -> Nodes:
        condition = graph.condition()
        choice = support_call("set_by_index", 1, condition, self.place(branch.index))
        after = graph.add_call(after, choice)
        after, bodies = graph.add_conditional(after, driver.SWITCH, condition, len(branch.cases))
        for body, case in zip(bodies, branch.cases):
            self.steps(body, [], case)
        return after

    def copies(self, graph: Graph, after: Nodes, copies: Sequence[tuple[int, int, int]]) -> Nodes:
        """Each copy is (where to, where from, how many bytes)."""
        for start in range(0, len(copies), MAX_WORDS // 3):
            some = copies[start : start + MAX_WORDS // 3]
            words = [word for copy in some for word in copy]
            blocks = min(
                ceil_div(max(words[2::3]), 16 * _COPYING_BLOCK), 8 * driver.limits().processors
            )
            words = [*words, *[0] * (MAX_WORDS - len(words))]
            call = Call(
                nvrtc.support_functions()["copy"], (blocks, len(some)), (_COPYING_BLOCK,), 0, words
            )
            after = graph.add_call(after, call)
        return after

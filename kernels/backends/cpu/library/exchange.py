"""Exchanges among the CPU devices of one process, which read each other's buffers in place.

The devices of a group meet, each does its part with all of its threads, and they meet again. In a
sum, each adds up one slice in the group's order and stores that for all: so all get the same bits.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import MEMORY_LINK, Pattern, Route
from functrace.core.dtypes import DType
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.library.routines import routine
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant
from functrace.kernels.backends.cpu.threads import layout, pool, seats
from functrace.kernels.backends.cpu.threads.pool import TaskFunction, task_function
from functrace.kernels.backends.cpu.threads.thread_words import SEAT
from functrace.kernels.ir.collectives import Collective, collective_call
from functrace.kernels.ir.plan import Layout
from functrace.primitives.messages import over_link

_OPS = "sum", "scatter", "gather", "swap", "permute"
_MIN_RUN = 64  # bytes; shorter runs of consecutive elements are better transposed first
_TASK_BYTES, _MAX_TASKS = 1 << 16, 64
_SPINS = 256  # between two yields of the core
# The words that the tasks get: the call's context, the (rows, row length) of each operand, how many
# operands and tasks there are, this device's place in its group, the place that it reads in a
# permutation, and then the arguments of each device of the group.
_SHAPES, _OPERANDS, _TASKS, _OWN, _SOURCE, _PEERS = range(1, 7)


def _shared(f: Function, seat: Value, index: Integer) -> Value:
    return f.emit(f"load atomic i64, {f.at(seat, 'i64', index)} seq_cst, align 8", "i64")


def _seat_of(f: Function, seat: Value, number: Value) -> Value:
    distance = f.binary("sub", number, f.word(seat, seats.NUMBER, "i64"))
    return f.at(seat, "i64", f.binary("mul", distance, f.word(seat, seats.ROW_LENGTH, "i64")))


@routine
def meet(name: str, dtype: DType) -> Function:
    """`(seat, the group's numbers, its size)`: wait for the others, or note that one has left.

    Meetings are counted by pairs, since other groups may meet more or less often.
    """
    f = Function(name, ["ptr", "ptr", "i64"])
    seat, group, size = f.arguments
    counter = lambda number: f.binary("add", number, seats.MEETINGS)
    mine = counter(f.word(seat, seats.NUMBER, "i64"))

    def arrive(k: Value) -> None:
        place = f.at(seat, "i64", counter(f.word(group, k, "i64")))
        f.emit(f"atomicrmw add {place}, i64 1 seq_cst", "i64")

    def wait(k: Value) -> None:
        number = f.word(group, k, "i64")
        peer, wanted = _seat_of(f, seat, number), f.word(seat, counter(number), "i64")

        def look(spins: Value) -> tuple[Value, list[Value]]:
            has_left = f.binary("icmp ne", _shared(f, peer, seats.HAS_LEFT), 0)
            is_late = f.binary("icmp slt", _shared(f, peer, mine), wanted)
            with f.when(f.binary("and", is_late, has_left)):
                f.store(f.at(seat, "i64", seats.GAVE_UP), constant(1))
            with f.when(f.binary("icmp eq", f.binary("urem", spins, _SPINS), 0)):
                pool.give_way(f)
            again = f.binary("and", is_late, f.binary("xor", has_left, 1))
            return again, [f.binary("add", spins, 1)]

        f.iterate([constant(1)], look)

    f.loop(0, size, 1, arrive)
    f.loop(0, size, 1, wait)
    return f


def _add(f: Function, dtype: DType, sources: list[Value], targets: list[Value], n: Value) -> None:
    is_float = dtype.kind == "f"
    element = {4: "float", 8: "double"}[dtype.itemsize] if is_float else f"i{8 * dtype.itemsize}"
    lanes = machine.processor().vector_bytes // dtype.itemsize

    def adding(lanes: int) -> Callable[[Value], None]:
        def add(i: Value) -> None:
            total, *terms = (f.load(f.at(x, element, i), element, lanes) for x in sources)
            for term in terms:
                total = f.binary("fadd" if is_float else "add", total, term)
            for target in targets:
                f.store(f.at(target, element, i), total)

        return add

    whole = f.binary("and", n, -lanes)
    for start, stop, width in (constant(0), whole, lanes), (whole, n, 0):
        with f.when(f.binary("icmp slt", start, stop)):
            f.loop(start, stop, width or 1, adding(width))


@routine
def transfer(name: str, dtype: DType, kind: int, size: int) -> Function:
    """A task function for one of `_OPS`, in a group of `size`. Each has a part of each operand."""
    f, op = task_function(name), _OPS[kind]
    block, first, end, _ = f.arguments
    count, tasks, own, source = (f.word(block, k, "i64") for k in range(_OPERANDS, _PEERS))
    mul, add = (lambda a, b, op=op: f.binary(op, a, b) for op in ("mul", "add"))

    def operand(t: Value) -> None:
        rows, length = (f.word(f.word(block, _SHAPES), add(mul(t, 2), k), "i64") for k in (0, 1))
        total, parts, bounds = mul(rows, length), tasks, [first, end]
        if op == "sum":
            parts, bounds = mul(tasks, size), [add(mul(own, tasks), x) for x in bounds]
        start, stop = (f.binary("udiv", mul(total, x), parts) for x in bounds)

        def buffer(k: Integer, is_result: bool, offset: Value) -> Value:
            table = f.word(block, add(constant(_PEERS), k))
            address = f.word(table, add(add(t, 1), count if is_result else 0))
            return f.at(address, "i8", mul(offset, dtype.itemsize))

        def copy(to: Value, origin: Value, n: Value) -> None:
            f.call("llvm.memcpy.p0.p0.i64", to, origin, n, constant(0, "i1"))

        def run(at: Value) -> tuple[Value, list[Value]]:
            row, column = f.binary("udiv", at, length), f.binary("urem", at, length)
            n = f.least(f.binary("sub", length, column), f.binary("sub", stop, at))
            sliced = lambda k: add(mul(add(mul(row, size), k), length), column)
            read = sliced(own) if op in ("scatter", "swap") else at
            if op in ("sum", "scatter"):
                sources = [buffer(k, False, read) for k in range(size)]
                takers: Sequence[Integer] = range(size) if op == "sum" else [own]
                _add(f, dtype, sources, [buffer(k, True, at) for k in takers], n)
            elif op == "permute":
                to = buffer(own, True, at)
                with f.when(f.binary("icmp sge", source, 0)):
                    copy(to, buffer(source, False, at), n)
                with f.when(f.binary("icmp slt", source, 0)):
                    f.call("llvm.memset.p0.i64", to, constant(0, "i8"), n, constant(0, "i1"))
            else:
                from_peer = lambda k: copy(buffer(own, True, sliced(k)), buffer(k, False, read), n)
                f.loop(0, size, 1, from_peer)
            return f.binary("icmp slt", later := add(at, n), stop), [later]

        with f.when(f.binary("icmp slt", start, stop)):
            f.iterate([start], run)

    f.loop(0, count, 1, operand)
    return f


@dataclass(frozen=True)
class _Exchange(Collective):
    """`shapes` has the rows and the row length of what goes to one device, in units of `dtype`."""

    pattern: Pattern
    members: int
    dtype: DType
    shapes: tuple[tuple[int, int], ...]

    @property
    def summary(self) -> str:
        return f"{self.pattern.op} among {self.pattern.group_size(self.members)} devices"

    def _roles(self, member: int) -> list[int]:
        """Its place in its group, the place of its source or -1, and that group."""
        group, source = self.pattern.group_of(member, self.members), self.pattern.source_of(member)
        return [group.index(member), -1 if source is None else group.index(source), *group]

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        f, size = task_function(name), self.pattern.group_size(self.members)
        arguments, seat = f.arguments[0], SEAT.load(f)
        context, subject = f.word(arguments, 0), constant(zlib.crc32(repr(self).encode()))
        bytes_moved = sum(map(math.prod, self.shapes)) * self.dtype.itemsize
        bytes_moved *= 1 if self.pattern.op == "permute" else size
        tasks = min(ceil_div(bytes_moved, _TASK_BYTES), _MAX_TASKS)
        table = f.table([x for member in range(self.members) for x in self._roles(member)])
        roles = f.at(table, "i64", f.binary("mul", f.word(seat, seats.NUMBER, "i64"), size + 2))
        group, block = f.at(roles, "i64", 2), f.allocate("i64", _PEERS + size)

        def stop_if_given_up() -> None:
            gave_up = f.word(seat, seats.GAVE_UP, "i64")
            f.store(f.at(context, "i64", layout.STOPPED), gave_up)
            f.return_if(f.binary("icmp ne", gave_up, 0), "done")

        def greet(k: Value) -> None:
            peer = _seat_of(f, seat, f.word(group, k, "i64"))
            f.store(f.at(block, "i64", f.binary("add", k, _PEERS)), f.word(peer, seats.ARGUMENTS))
            with f.when(f.binary("icmp ne", f.word(peer, seats.SUBJECT, "i64"), subject)):
                f.store(f.at(seat, "i64", seats.GAVE_UP), constant(1))

        # Only here is it safe to stop, as no other device is using this one's buffers.
        f.store(f.at(seat, "i64", seats.GAVE_UP), _shared(f, seat, seats.MUST_STOP))
        stop_if_given_up()
        f.store(f.at(seat, "i64", seats.SUBJECT), subject)
        f.store(f.at(seat, "i64", seats.ARGUMENTS), arguments)
        f.call(meet(dtypes.uint8), seat, group, size)
        f.loop(0, size, 1, greet)
        stop_if_given_up()
        shapes = f.table([x for shape in self.shapes for x in shape])
        own, source = (f.word(roles, k, "i64") for k in (0, 1))
        words = context, shapes, constant(len(self.shapes)), constant(tasks), own, source
        for place, word in enumerate(words):
            f.store(f.at(block, "i64", place), word)
        work = transfer(self.dtype, _OPS.index(self.pattern.op), size)
        pool.run_tasks(f, work, block, tasks, tasks)
        f.call(meet(dtypes.uint8), seat, group, size)
        stop_if_given_up()
        f.jump("done")
        f.start("done")
        f.do("ret void")
        # However little it moves, it must not keep the interpreter while it waits for the others.
        return TaskFunction(f, 1, pool.BRIEF_WORK + bytes_moved // 64, polls=True)


def lower(*operands: Array, route: Route, pattern: Pattern, place: int) -> list[Array] | None:
    if route.link != MEMORY_LINK:
        return None

    def send(
        sent: list[Array], pattern: Pattern, place: int, types: list[ArrayType]
    ) -> list[Array]:
        sums, size = pattern.op in ("sum", "scatter"), pattern.group_size(route.size)
        unit = dtypes.to_real(sent[0].dtype) if sums else dtypes.uint8
        pieces = size if pattern.op in ("scatter", "swap") else 1
        rows = [1 if pattern.op in ("sum", "permute") else math.prod(x.shape[:place]) for x in sent]
        shapes = [(n, x.nbytes // (n * pieces * unit.itemsize)) for n, x in zip(rows, sent)]
        kernel = _Exchange(pattern, route.size, unit, tuple(shapes))
        return collective_call(*sent, kernel=kernel, types=tuple(types))

    after = place + (pattern.op != "gather")
    has_long_runs = lambda x: math.prod(x.shape[after:]) * x.itemsize >= _MIN_RUN
    return over_link(send, operands, route, pattern, place, has_long_runs)

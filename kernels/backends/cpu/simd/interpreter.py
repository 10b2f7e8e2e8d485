"""One native function that runs any plan from a list of words, so a plan needs no code of its own.

Each step is a record: a header, an (entry of the call's table, offset) for each buffer, and then a
tail. A task's tail has the numbers that its code takes, and a loop's has the records of its body.
A branch's has the offsets at which its cases start and the last one ends, and then their records.
That of a plan in parts has the stride of each buffer, and then the records of the plan.
"""

import ctypes
import enum
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant, module_text
from functrace.kernels.backends.cpu.threads import layout
from functrace.kernels.backends.cpu.threads import pool as runtime

WORD = 8
_HEADER = 6  # words: see `record`
_START = 5  # words before the first record: see `whole`


class Kind(enum.IntEnum):
    TASKS = enum.auto()  # its target is the address of a task function
    HOST_CALL = enum.auto()  # its target is the number to give the callback
    REPEAT = enum.auto()
    WHILE = enum.auto()
    BRANCH = enum.auto()
    PARTS = enum.auto()  # its target is the most buffers that one of its steps has


def words(numbers: Sequence[int]) -> bytes:
    """A number too large for one is part of a call that will fail to allocate its memory."""
    return struct.pack(f"{len(numbers)}Q", *[x % 2**64 for x in numbers])


def record(
    kind: Kind, places: Sequence[int], tail: bytes, target: int = 0, count: int = 0, most: int = 0
) -> bytes:
    """`most` is the threads to use, or the iterations between polls."""
    length = (_HEADER + len(places)) * WORD + len(tail)
    return words([kind, length, len(places) // 2, target, count, most, *places]) + tail


def whole(records: bytes, max_buffers: int, entry: int, workspace: int, is_long: bool) -> bytes:
    """The call's table has the scratch memory at `entry`, and the callback after it. The caller's
    `workspace` is at that offset in the scratch memory."""
    return words([_START * WORD + len(records), max_buffers, entry, workspace, is_long]) + records


class _Steps:
    """`void steps(ptr first, ptr end, ptr table, ptr arguments, ptr callback, ptr workspace)`"""

    def __init__(self) -> None:
        self.f = f = Function("steps", ["ptr"] * 6)
        first, end, self.table, self.arguments, self.callback, self.workspace = f.arguments
        self.context = f.word(self.arguments, 0)

        def one(step: Value) -> tuple[Value, list[Value]]:
            self._step(step)
            return f.binary("icmp ult", self.end, end), [self.end]

        with f.when(f.binary("icmp ult", first, end)):
            f.iterate([first], one)
        f.jump("done")
        f.start("done")
        f.do("ret void")

    def _step(self, step: Value) -> None:
        f = self.f
        kind, length, buffers, self.target, self.count, self.most = (
            f.word(step, k, "i64") for k in range(_HEADER)
        )
        self.buffers = buffers
        self.end, places = f.at(step, "i8", length), f.at(step, "i64", _HEADER)
        self.tail = f.at(places, "i64", f.affine((buffers, 2)))

        def pass_buffer(number: Value) -> None:
            entry, offset = (f.word(places, f.affine((number, 2), offset=k), "i64") for k in (0, 1))
            address = f.at(f.word(self.table, entry), "i8", offset)
            f.store(f.at(self.arguments, "ptr", f.binary("add", number, 1)), address)

        with f.when(f.binary("icmp ne", buffers, 0)):
            f.loop(0, buffers, 1, pass_buffer)
        f.store(f.at(self.arguments, "ptr", f.binary("add", buffers, 1)), self.tail)
        self.buffer = f.word(self.arguments, 1)
        cases = self._tasks, self._host_call, self._repeat, self._while, self._branch, self._parts
        for number, case in zip(Kind, cases, strict=True):
            with f.when(f.binary("icmp eq", kind, number)):
                case()
        self._stop_if_asked()

    def _stop_if_asked(self) -> None:
        stopped = self.f.word(self.context, layout.STOPPED, "i64")
        self.f.return_if(self.f.binary("icmp ne", stopped, 0), "done")

    def _tasks(self) -> None:
        function = self.f.cast("inttoptr", self.target, "ptr")
        runtime.run_tasks_at(
            self.f, function, self.arguments, self.count, self.most, self.workspace
        )

    def _parts(self) -> None:
        f, block = self.f, self.f.allocate("i64", 6)
        for k, x in enumerate(
            (self.context, self.arguments, self.tail, self.end, self.buffers, self.target)
        ):
            f.store(f.at(block, "i64", k), x)
        runtime.run_tasks_at(
            f, Value("@parts", "ptr"), block, self.count, self.most, self.workspace
        )

    def _host_call(self) -> None:
        f, addresses = self.f, self.f.at(self.arguments, "ptr", 1)
        operands = f"{self.callback}, {self.target}, {addresses}"
        status = f.emit(f"call i64 {f.word(self.callback, 0).name}({operands})", "i64")
        f.store(f.at(self.context, "i64", layout.STOPPED), status)

    def _body(self, first: Value, end: Value) -> None:
        self.f.call("steps", first, end, self.table, self.arguments, self.callback, self.workspace)
        self._stop_if_asked()

    def _repeat(self) -> None:
        def iteration(number: Value) -> None:
            runtime.poll_every(self.f, self.context, number, self.most)
            self.f.store(self.buffer, number)
            self._body(self.tail, self.end)

        with self.f.when(self.f.binary("icmp sgt", self.count, 0)):
            self.f.loop(0, self.count, 1, iteration)

    def _while(self) -> None:
        f = self.f
        going = lambda: f.binary("icmp ne", f.load(self.buffer, "i8"), 0)

        def iteration(number: Value) -> tuple[Value, list[Value]]:
            runtime.poll_every(f, self.context, number, self.most)
            self._body(self.tail, self.end)
            return going(), [f.binary("add", number, 1)]

        with f.when(going()):
            f.iterate([constant(0)], iteration)

    def _branch(self) -> None:
        f = self.f
        case = f.cast("zext", f.load(self.buffer, "i32"), "i64")
        with f.when(f.binary("icmp ult", case, self.count)):
            offsets = (f.word(self.tail, f.binary("add", case, k), "i64") for k in (0, 1))
            self._body(*(f.at(self.tail, "i8", offset) for offset in offsets))


def _parts() -> Function:
    """The task function of a plan in parts. Its arguments are those that `_Steps._parts` lists."""
    f = runtime.task_function("parts")
    block, first, last, workspace = f.arguments
    context, given, strides, end = (f.word(block, k) for k in range(4))
    buffers, most = (f.word(block, k, "i64") for k in (4, 5))
    table = f.emit(f"alloca ptr, {buffers}", "ptr")
    f.store(arguments := f.emit(f"alloca ptr, {f.binary('add', most, 2)}", "ptr"), context)

    def task(number: Value) -> None:
        def place(k: Value) -> None:
            offset = f.binary("mul", number, f.word(strides, k, "i64"))
            f.store(f.at(table, "ptr", k), f.at(f.word(given, f.binary("add", k, 1)), "i8", offset))

        f.loop(0, buffers, 1, place)
        records = f.at(strides, "i64", buffers)
        f.call("steps", records, end, table, arguments, Value("null", "ptr"), workspace)

    f.loop(first, last, 1, task)
    f.do("ret void")
    return f


def _main() -> Function:
    """`i64 main(ptr table, ptr words)`. The result is 0, or else the call was stopped."""
    f = Function("main", ["ptr"] * 2, "i64")
    table, program = f.arguments
    end, buffers, entry, workspace, is_long = (f.word(program, k, "i64") for k in range(_START))
    context = f.allocate("i64", layout.CONTEXT_SIZE)
    arguments = f.emit(f"alloca ptr, {f.binary('add', buffers, 2)}", "ptr")
    f.store(arguments, context)
    workspace = f.at(f.word(table, entry), "i8", workspace)
    f.store(f.at(context, "i64", layout.WORKSPACE), workspace)
    f.store(f.at(context, "i64", layout.STOPPED), constant(0))
    callback, releases = f.word(table, f.binary("add", entry, 1)), f.binary("icmp ne", is_long, 0)
    with f.when(releases):
        runtime.release_interpreter(f, context)
    first, last = f.at(program, "i64", _START), f.at(program, "i8", end)
    f.call("steps", first, last, table, arguments, callback, workspace)
    with f.when(releases):
        runtime.restore_interpreter(f, context)
    f.do(f"ret {f.word(context, layout.STOPPED, 'i64')}")
    return f


@functools.cache
def interpreter() -> Callable[[bytes, bytes], Any]:
    """`run(table, words)`. It raises what a signal handler or a callback did."""
    runtime.pool()  # whose symbols it needs
    library = machine.Library(
        *machine.compile_modules([module_text([_Steps().f, _parts(), _main()])])
    )
    machine.keep_for_ever(library)
    return ctypes.PYFUNCTYPE(ctypes.c_int64)(library.address("main"))

"""Loading and starting the thread pool, and the calls that emitted code makes to it."""

import ctypes
import functools
import os
import platform
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from functrace.core.locks import COMPILING
from functrace.kernels.allocator import HOST_POOL
from functrace.kernels.backends.cpu import machine
from functrace.kernels.backends.cpu.llvm.builder import Function, Integer, Value, constant
from functrace.kernels.backends.cpu.threads import layout
from functrace.kernels.backends.cpu.threads.thread_words import OWN_POOL, SEAT, python_function

POOL = Value("@functrace_pool", "ptr")
ENTRIES = ("functrace_work", "functrace_run_tasks", "functrace_poll")
TRANSLATION = Path(__file__).with_name("pool.ll")  # of `source.py`
BRIEF_WORK = 2000  # a call this short keeps the interpreter lock
_MAX_THREADS = 1024
_WORK_BETWEEN_POLLS = 1 << 24
_WORD = constant(0)


class TaskFunction(NamedTuple):
    function: Function
    tasks: int
    work: int  # roughly, in vector instructions
    polls: bool = False  # whether Ctrl-C may leave its results unfinished


def task_function(name: str) -> Function:
    """`void (ptr arguments, i64 first task, i64 end, ptr workspace)`. The arguments are the call's
    context, then the addresses of the step's buffers. The workspace is the running thread's own."""
    return Function(name, ("ptr", "i64", "i64", "ptr"))


def pool_text() -> str:
    """The pool as LLVM IR for this processor."""
    text, is_x86 = TRANSLATION.read_text(), platform.machine().lower() in ("x86_64", "amd64")
    return text if is_x86 else text.replace('"pause"', '"yield"')


@functools.cache
def _worker_loop() -> Any:
    """Load the pool's code, and publish what emitted code calls."""
    library = machine.Library(*machine.compile_modules([pool_text()]))
    library.publish(*ENTRIES)
    for name in "PyEval_SaveThread", "PyEval_RestoreThread", "PyThread_get_thread_ident":
        machine.publish(f"functrace_{name}", python_function(name))
    OWN_POOL.publish()
    SEAT.publish()
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(library.address(ENTRIES[0]))


class _Pool:
    def __init__(self) -> None:
        self._work = _worker_loop()
        words = np.zeros(layout.FIRST_SEAT + layout.SEAT * (_MAX_THREADS + 1), np.int64)
        self._words = words[-words.ctypes.data % 128 // 8 :]
        self.address = self._words.ctypes.data
        machine.keep_for_ever(words)
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Start with no workers, as a forked child does."""
        self.threads, self._started, self._starting = 1, 1, threading.Lock()
        self._share, self._most, self._board = 0, 0, np.zeros(0, np.int64)
        words = self._words
        words[:], words[layout.THREADS] = 0, 1
        if sys.platform == "win32":
            yield_ = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_ = machine.c_library().sched_yield
        words[layout.YIELD] = machine.address_of(yield_)
        for word, name in {
            layout.ACQUIRE: "PyThread_acquire_lock",
            layout.RELEASE: "PyThread_release_lock",
            layout.THREAD_NAME: "PyThread_get_thread_ident",
            layout.SAVE: "PyEval_SaveThread",
            layout.RESTORE: "PyEval_RestoreThread",
            layout.CHECK_SIGNALS: "PyErr_CheckSignals",
        }.items():
            words[word] = python_function(name)

    def borrow_from(self, board: np.ndarray, place: int, share: int, most: int) -> None:
        """While it has `share` threads, grow up to `most` by the cores that others lend.

        `board` has a word for each process, this one's at `place`: the cores that it lends now.
        """
        self._share, self._most, self._board = share, most, board
        self._words[layout.BOARD], self._words[layout.OWN_PLACE] = board.ctypes.data, place
        self.resize(share)

    def stop_borrowing(self) -> None:
        self._share = self._words[layout.LENDERS] = 0

    def resize(self, threads: int) -> None:
        """Workers beyond the number in use are given nothing, and sleep."""
        new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(python_function("PyThread_allocate_lock"))
        acquire = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 3)(python_function("PyThread_acquire_lock"))
        borrows = threads == self._share
        most = self._most if borrows else threads
        with self._starting:
            while self._started < min(most, _MAX_THREADS):
                acquire(lock := new_lock(), 1)
                seat = self._words[layout.FIRST_SEAT + layout.SEAT * self._started :]
                machine.keep_for_ever(workspace := HOST_POOL.bin(layout.WORKSPACE_BYTES).lease())
                seat[layout.LOCK], seat[layout.WORKSPACE] = lock, workspace.block[0]
                arguments = self._words.ctypes.data, self._started
                try:
                    threading.Thread(
                        target=self._work, args=arguments, daemon=True, name="functrace"
                    ).start()
                except RuntimeError:  # a limit of the system is reached, or Python is exiting
                    break
                self._started += 1
            self.threads, self._words[layout.THREADS] = threads, min(threads, self._started)
            self._words[layout.MOST_THREADS] = min(most, self._started)
            self._words[layout.LENDERS] = len(self._board) if borrows else 0


@functools.cache
def _pool_of(position: int | None) -> _Pool:
    made = _Pool()
    if position is None:
        machine.publish(POOL.name[1:], made.address)
    return made


def pool(position: int | None = None) -> _Pool:
    """The process's own; or that of the device at `position`, among several that run at once."""
    with COMPILING:
        return _pool_of(position)


def _declare_pool(f: Function) -> Value:
    f.declarations[POOL.name] = f"{POOL.name} = external global i64"
    return POOL


def _own_pool(f: Function) -> Value:
    own = OWN_POOL.load(f)
    return f.select(f.emit(f"icmp eq {own}, null", "i1"), _declare_pool(f), own)


def run_tasks(f: Function, name: str, arguments: Value, tasks: int, max_threads: int) -> None:
    if max_threads > 1:
        function = Value(f"@{name}", "ptr")
        f.declarations[name] = f"declare void @{name}(ptr, i64, i64, ptr)"
        f.call(ENTRIES[1], _own_pool(f), function, arguments, tasks, max_threads, returns=_WORD)
    else:
        f.call(name, arguments, 0, tasks, f.word(f.word(arguments, 0), layout.WORKSPACE))


def run_tasks_at(
    f: Function, function: Value, arguments: Value, tasks: Value, most: Value, workspace: Value
) -> None:
    """The same, for a function and a number of threads that are known only at run time."""
    with f.when(f.binary("icmp sgt", most, 1)):
        f.call(ENTRIES[1], _own_pool(f), function, arguments, tasks, most, returns=_WORD)
    with f.when(f.binary("icmp sle", most, 1)):
        f.do(f"call void {function.name}({arguments}, i64 0, {tasks}, {workspace})")


def polling_period(work: int) -> int:
    return 1 << max(_WORK_BETWEEN_POLLS // max(work, 1), 1).bit_length() - 1


def poll_now_and_then(f: Function, context: Value, count: Value, work: int, passes: int) -> None:
    """In a loop whose iteration `count` does about `work`: go to the block "done" on Ctrl-C."""
    period = polling_period(work)
    if passes > period:
        poll_every(f, context, count, period)


def poll_every(f: Function, context: Value, count: Value, period: Integer) -> None:
    """The same, with a `period` that is a power of two."""
    last = f.binary("sub", period, 1) if isinstance(period, Value) else period - 1
    with f.when(f.binary("icmp eq", f.binary("and", count, last), last)):
        stopped = f.call(ENTRIES[2], _declare_pool(f), context, returns=_WORD)
        f.return_if(f.binary("icmp ne", stopped, 0), "done")


def give_way(f: Function) -> None:
    f.emit(f"call i32 {f.word(_declare_pool(f), layout.YIELD).name}()", "i32")


def release_interpreter(f: Function, context: Value) -> None:
    for word, name in {
        layout.CALLER: "PyThread_get_thread_ident",
        layout.THREAD_STATE: "PyEval_SaveThread",
    }.items():
        f.store(f.at(context, "i64", word), f.call(f"functrace_{name}", returns=_WORD))


def restore_interpreter(f: Function, context: Value) -> None:
    f.call("functrace_PyEval_RestoreThread", f.word(context, layout.THREAD_STATE, "i64"))

"""The thread pool, in Numba. What runs is its translation, which `translate.py` writes.

The caller works too. A job is cut into a few shares for each thread, which claims its own first
and then steals, so a thread that is slow to wake delays nothing. Addresses travel as integers.
"""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import cfunc, int64
from numba.extending import intrinsic

from functrace.kernels.backends.cpu.numba_support import njit_inner
from functrace.kernels.backends.cpu.threads import layout

SHARES = 8  # for each thread
PAUSES_BETWEEN_YIELDS, YIELDS_BEFORE_SLEEP, YIELDS_BETWEEN_POLLS = 64, 200, 4096
_WORD = ir.IntType(64)


def _primitive(generate: Callable[..., Any]) -> Any:
    """A machine operation on four words, some of which it may ignore."""

    def typed(context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return int64(*[int64] * 4), lambda context, builder, signature, words: generate(
            builder, *words
        )

    return intrinsic(typed)


def _place(builder: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, _WORD.as_pointer()), [index])


def _generate_call(builder: Any, function: Any, *arguments: Any) -> Any:
    return builder.call(
        builder.inttoptr(function, ir.FunctionType(_WORD, [_WORD] * len(arguments)).as_pointer()),
        arguments,
    )


def _generate_pause(builder: Any, *words: Any) -> Any:
    # `pool.py` respells it for the processor that loads the translation.
    instruction = "pause" if platform.machine().lower() in ("x86_64", "amd64") else "yield"
    builder.asm(ir.FunctionType(ir.VoidType(), []), instruction, "", [], side_effect=True)
    return words[0]


_load = _primitive(lambda b, base, i, *_: b.load_atomic(_place(b, base, i), "seq_cst", 8))
_store = _primitive(
    lambda b, base, i, x, _: (b.store_atomic(x, _place(b, base, i), "release", 8), x)[1]
)
_swap = _primitive(lambda b, base, i, x, _: b.atomic_rmw("xchg", _place(b, base, i), x, "seq_cst"))
_add = _primitive(lambda b, base, i, x, _: b.atomic_rmw("add", _place(b, base, i), x, "seq_cst"))
call, _pause = _primitive(_generate_call), _primitive(_generate_pause)


def _typed_run(
    context: Any, function: Any, arguments: Any, first: Any, end: Any, workspace: Any
) -> Any:
    return int64(*[int64] * 5), lambda _, builder, signature, words: _generate_call(builder, *words)


run: Any = intrinsic(_typed_run)


@njit_inner
def get(base: int, index: int) -> int:
    return _load(base, index, 0, 0)


@njit_inner
def wait_for(base: int, index: int, least: int, pool: int) -> bool:
    """Spin a little for a word to reach `least`, then give way to any thread that can run."""
    for _ in range(PAUSES_BETWEEN_YIELDS):
        if get(base, index) >= least:
            return True
        _pause(0, 0, 0, 0)
    call(get(pool, layout.YIELD), 0, 0, 0)
    return False


@njit_inner
def take_shares(pool: int, me: int, workspace: int) -> None:
    """A job's description is read only after one of its shares has been claimed."""
    for distance in range(get(pool, layout.SHARERS)):
        owner = (me + distance) % get(pool, layout.SHARERS)
        left_at = layout.FIRST_SEAT + layout.SEAT * owner + layout.SHARES_LEFT
        finished = 0  # reported together, as every thread contends for that counter
        while get(pool, left_at) > 0:
            left = _add(pool, left_at, -1, 0)
            if left > 0:
                share, shares = (owner + 1) * SHARES - left, get(pool, layout.SHARERS) * SHARES
                start, end = (
                    get(pool, layout.TASKS) * share // shares,
                    get(pool, layout.TASKS) * (share + 1) // shares,
                )
                arguments = get(pool, layout.ARGUMENTS)
                if start < end and get(get(arguments, 0), layout.STOPPED) == 0:  # by Ctrl-C
                    run(get(pool, layout.FUNCTION), arguments, start, end, workspace)
                finished += 1
        if finished:
            _add(pool, layout.FINISHED, finished, 0)


@njit_inner
def interrupted(pool: int, context: int) -> int:
    """Let Python handle signals, if this is the thread that called. An exception stops the call."""
    if get(context, layout.STOPPED) != 0:
        return get(context, layout.STOPPED)
    if call(get(pool, layout.THREAD_NAME), 0, 0, 0) == get(context, layout.CALLER):
        call(get(pool, layout.RESTORE), get(context, layout.THREAD_STATE), 0, 0)
        failed = call(get(pool, layout.CHECK_SIGNALS), 0, 0, 0) & 0xFFFFFFFF
        call(get(pool, layout.SAVE), 0, 0, 0)
        _store(context, layout.STOPPED, failed, 0)
    return get(context, layout.STOPPED)


def work(pool: int, me: int) -> int:
    seat, idle = layout.FIRST_SEAT + layout.SEAT * me, 0
    while True:
        idle += 1
        if wait_for(pool, seat + layout.SHARES_LEFT, 1, pool):
            take_shares(pool, me, get(pool, seat + layout.WORKSPACE))
            idle = 0
        elif idle > YIELDS_BEFORE_SLEEP:
            # Announce, then look again, so that no wake-up is lost.
            _swap(pool, seat + layout.ASLEEP, 1, 0)
            has_nothing = get(pool, seat + layout.SHARES_LEFT) <= 0
            if has_nothing or _swap(pool, seat + layout.ASLEEP, 0, 0) == 0:
                call(get(pool, layout.ACQUIRE), get(pool, seat + layout.LOCK), 1, 0)
            idle = 0


@njit_inner
def threads_with_loan(pool: int) -> int:
    """The cores of the processes that wait are divided among those that do not."""
    lent, borrowers, earlier = 0, 0, 0
    for place in range(get(pool, layout.LENDERS)):
        cores = get(get(pool, layout.BOARD), place)
        lent += cores
        borrowers += cores == 0
        earlier += cores == 0 and place < get(pool, layout.OWN_PLACE)
    own = get(pool, layout.THREADS)
    if lent == 0 or borrowers == 0:
        return own
    return min(own + (lent + earlier) // borrowers, get(pool, layout.MOST_THREADS))


def run_tasks(pool: int, function: int, arguments: int, tasks: int, max_threads: int) -> int:
    threads = min(threads_with_loan(pool), max_threads)
    workspace = get(get(arguments, 0), layout.WORKSPACE)
    if threads == 1 or _swap(pool, layout.BUSY, 1, 0) != 0:  # another Python thread has the pool
        return run(function, arguments, 0, tasks, workspace)
    _store(pool, layout.FUNCTION, function, 0)
    _store(pool, layout.ARGUMENTS, arguments, 0)
    _store(pool, layout.TASKS, tasks, 0)
    _store(pool, layout.SHARERS, threads, 0)
    _store(pool, layout.FINISHED, 0, 0)
    for thread in range(threads):
        seat = layout.FIRST_SEAT + layout.SEAT * thread
        _swap(pool, seat + layout.SHARES_LEFT, SHARES, 0)
        if get(pool, seat + layout.ASLEEP) != 0 and _swap(pool, seat + layout.ASLEEP, 0, 0) != 0:
            call(get(pool, layout.RELEASE), get(pool, seat + layout.LOCK), 0, 0)
    take_shares(pool, 0, workspace)
    waited = 0
    while not wait_for(pool, layout.FINISHED, threads * SHARES, pool):
        waited += 1
        if waited % YIELDS_BETWEEN_POLLS == 0:
            interrupted(pool, get(arguments, 0))
    return _store(pool, layout.BUSY, 0, 0)


def poll(pool: int, context: int) -> int:
    return interrupted(pool, context)


def compile_entries() -> list[tuple[str, str]]:
    """The LLVM IR of each entry point, with the name that it has there."""
    entries = [
        cfunc(int64(*[int64] * function.__code__.co_argcount), error_model="numpy")(function)
        for function in (work, run_tasks, poll)
    ]
    return [(entry.inspect_llvm(), entry.native_name) for entry in entries]

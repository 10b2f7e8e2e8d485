"""The work of other threads that a fork, or the end of the process, has to wait for.

A child has only the thread that forked, so it would never see another thread's lock released.
And native libraries stop their own threads and free their state at a fork or at exit, whether or
not a call is using them.
"""

import _imp
import atexit
import concurrent.futures.thread  # noqa: F401  loaded during a fork, it would run only half its hooks
import contextlib
import logging  # noqa: F401  Numba logs, so a fork must take this module's lock after ours
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any

from functrace.core.errors import Function, is_ours

# Compiling takes many locks, Python's and Numba's among them, and all inside this one.
COMPILING = threading.RLock()

_MAX_IMPORT = 60  # in seconds; one that takes longer may be waiting for the fork
_joining = threading.RLock()
_thread_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
_inner_locks: list[Any] = []
_waiting = False  # for native calls to end


class _Thread(threading.local):
    lock: Any = None
    held: contextlib.ExitStack


_thread = _Thread()


def hold_during_fork(lock: Any) -> None:
    """Add a lock, which nothing may hold while it takes those that were added earlier."""
    _inner_locks.append(lock)


def native(function: Function) -> Function:
    """For a call into BLAS, LLVM or the like, which must not compile or run the user's code.

    Any number run at once, as each thread has a lock of its own.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if _thread.lock is None:
            with _joining:
                _thread.lock = threading.RLock()
                _thread_locks.add(_thread.lock)
        if _waiting:  # a lock is not fair, so a busy loop could keep it for ever
            time.sleep(0.001)
        with _thread.lock:
            return function(*args, **kwargs)

    return call  # type: ignore[return-value]


def _stop_native_calls(held: contextlib.ExitStack) -> None:
    global _waiting
    held.enter_context(_joining)
    _waiting = True
    try:
        for lock in (*_thread_locks, *_inner_locks):
            held.enter_context(lock)
    finally:
        _waiting = False


def _is_importing(top: FrameType) -> bool:
    """Whether a thread is loading one of our modules, or a module that we asked for."""
    within_import = False
    for frame, _ in traceback.walk_stack(top):
        name, is_script = frame.f_code.co_name, frame.f_globals.get("__name__") == "__main__"
        if (within_import or name == "<module>") and is_ours(frame) and not is_script:
            return True
        within_import |= name == "_find_and_load"
    return False


def _before_fork() -> None:
    """Much loads on first use, and a child would wait for ever for a half-loaded module."""
    end, held = time.monotonic() + _MAX_IMPORT, contextlib.ExitStack()
    _thread.held = held
    while True:
        held.enter_context(COMPILING)
        _stop_native_calls(held)
        _imp.acquire_lock()  # no import can begin; the fork itself is about to take it too
        held.callback(_imp.release_lock)
        tops = sys._current_frames()
        del tops[threading.get_ident()]
        if time.monotonic() > end or not any(map(_is_importing, tops.values())):
            return
        held.close()
        time.sleep(0.01)


def _after_fork() -> None:
    _thread.held.close()


class _LastAtExit:
    """atexit frees its handlers once all have run. Until then, one may need a daemon thread."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # or else a live process cleared its handlers
            _stop_native_calls(contextlib.ExitStack())  # for good, in all other threads


atexit.register(_LastAtExit())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )

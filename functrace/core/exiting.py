"""Keeping optree safe while the interpreter exits.

Python ends a daemon thread by unwinding its C stack, which aborts the process if optree is on that
stack. A thread that never wakes is never unwound, so each is put to sleep at the last moment. Only
then may optree's own exit handlers run: after them it takes every container for a leaf.
"""

import atexit
import contextlib
import ctypes
import functools
import inspect
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from functrace.core.errors import is_ours

_PATIENCE = 0.5  # in seconds; a thread that is blocked, or in compiled code, does not answer


class _Sleep(BaseException):
    """Python makes an exception in the thread that it is sent to, and this one is never ready."""

    def __init__(self) -> None:
        while True:
            time.sleep(86_400)


def _is_at_risk(frame: FrameType | None) -> bool:
    if frame is None or frame.f_code is _Sleep.__init__.__code__:
        return False
    return any(is_ours(caller) for caller, _ in traceback.walk_stack(frame))


def _put_daemons_to_sleep() -> None:
    # All of them, since one that is elsewhere may yet call us. `threading` also lists the threads
    # that C libraries started, and those libraries may wait for them.
    daemons = [
        thread.ident or 0
        for thread in threading.enumerate()
        if thread.daemon and not isinstance(thread, threading._DummyThread)
    ]
    for ident in daemons:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(_Sleep))
    end = time.monotonic() + _PATIENCE
    while any(map(_is_at_risk, map(sys._current_frames().get, daemons))) and time.monotonic() < end:
        time.sleep(0.001)


class _AfterExitHandlers:
    """atexit frees its handlers once all have run. Until then, one may need a daemon thread."""

    def __init__(self) -> None:
        self.postponed: list[Callable[[], Any]] = []

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # or else a live process cleared its handlers
            _put_daemons_to_sleep()
            for handler in reversed(self.postponed):
                handler()


@contextlib.contextmanager
def usable_until_exit() -> Iterator[None]:
    """Import a library within this, and it is torn down only when nothing else can call it."""
    register = atexit.register
    register(last := _AfterExitHandlers())

    def postpone(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not inspect.isbuiltin(handler):  # that of some module which the library imports
            return register(handler, *args, **kwargs)
        last.postponed.append(functools.partial(handler, *args, **kwargs))
        return handler

    atexit.register = postpone  # type: ignore[assignment]
    try:
        yield
    finally:
        atexit.register = register

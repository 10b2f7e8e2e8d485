"""Compiling the parts of a program on several threads."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from functrace.core.settings import config

Result = TypeVar("Result")
_SWITCH_SECONDS = 1e-4


def run_in_parallel(tasks: Iterable[Callable[[], Result]]) -> list[Result]:
    """The result of each task. Other threads start on them while the caller's iterator makes more.
    Then the caller works too, and alone if no thread can be started.

    `ThreadPoolExecutor` refuses work once Python is exiting, and needs a lock that a fork holds
    while it waits for the compiler.
    """
    results: list[Any] = []
    pending: collections.deque[tuple[int, Callable[[], Result]]] = collections.deque()
    cache_dir = config.cache_dir if config.enable_compilation_cache else None
    errors: list[BaseException] = []
    helpers: list[threading.Thread] = []

    def work() -> None:
        with config.override("cache_dir", cache_dir):  # the caller's, on whichever thread
            while not errors:
                try:
                    number, task = pending.popleft()
                except IndexError:
                    return
                try:
                    results[number] = task()
                except BaseException as error:
                    errors.append(error)

    interval = sys.getswitchinterval()
    try:
        # After each native call, a helper waits this long for the caller to yield the interpreter.
        sys.setswitchinterval(min(interval, _SWITCH_SECONDS))
        for number, task in enumerate(tasks):
            results.append(None)
            pending.append((number, task))
            is_last = isinstance(tasks, Sequence) and number == len(tasks) - 1
            if not is_last and sum(x.is_alive() for x in helpers) < config.num_threads - 1:
                with contextlib.suppress(RuntimeError):
                    (helper := threading.Thread(target=work, name="functrace-compile")).start()
                    helpers.append(helper)
    except BaseException as error:
        errors.append(error)
    finally:
        sys.setswitchinterval(interval)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results

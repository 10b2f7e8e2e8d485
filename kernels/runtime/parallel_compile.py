"""Compiling the parts of a program on several threads."""

import collections
import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from functrace.core.settings import config

Result = TypeVar("Result")


def run_in_parallel(
    tasks: Sequence[Callable[[], Result]], first: Callable[[], object] | None = None
) -> list[Result]:
    """The result of each task. The caller works too, and alone if no thread can be started. But
    `first` it runs that, under its own settings.

    `ThreadPoolExecutor` refuses work once Python is exiting, and needs a lock that a fork holds
    while it waits for the compiler.
    """
    results: list[Any] = [None] * len(tasks)
    pending = collections.deque(enumerate(tasks))
    cache_dir = config.cache_dir if config.enable_compilation_cache else None
    errors: list[BaseException] = []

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

    helpers = []
    with contextlib.suppress(RuntimeError):
        for _ in range(min(len(tasks) + bool(first), config.num_threads) - 1):
            (helper := threading.Thread(target=work, name="functrace-compile")).start()
            helpers.append(helper)
    try:
        if first:
            first()
    except BaseException as error:
        errors.append(error)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return results

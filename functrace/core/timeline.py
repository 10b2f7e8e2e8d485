"""The spans of time that `functrace.profiler` records, as events of the Chrome trace format."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

_NOTHING = contextlib.nullcontext()


class Timeline:
    """The events of one recording, from every thread."""

    def __init__(self) -> None:
        self._start = time.perf_counter_ns()
        self._spans: list[tuple[str, str, Mapping[str, Any], int, int, int]] = []
        self._threads: dict[int, str] = {}

    @contextlib.contextmanager
    def span(self, category: str, name: str, details: Mapping[str, Any]) -> Iterator[None]:
        thread, start = threading.get_native_id(), time.perf_counter_ns()
        self._threads[thread] = threading.current_thread().name
        try:
            yield
        finally:
            self._spans.append((category, name, details, thread, start, time.perf_counter_ns()))

    def events(self) -> list[dict[str, Any]]:
        """The names of the threads, then the spans that have ended. Times are in microseconds."""
        process = os.getpid()
        names = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": tid, "args": {"name": name}}
            for tid, name in list(self._threads.items())
        ]
        spans = [
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": process,
                "tid": thread,
                "ts": (start - self._start) / 1000,
                "dur": (end - start) / 1000,
                "args": {key: str(value) for key, value in details.items()},
            }
            for category, name, details, thread, start, end in sorted(
                self._spans, key=lambda span: (span[4], -span[5])
            )
        ]
        return names + spans


current: Timeline | None = None


def span(category: str, name: str, /, **details: Any) -> contextlib.AbstractContextManager[None]:
    """Record the time of a `with` block, if the profiler is on."""
    timeline = current
    return _NOTHING if timeline is None else timeline.span(category, name, details)

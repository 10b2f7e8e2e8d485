"""A timeline of tracing, compilation, jitted calls and your own annotations, for Perfetto.

Open the file at https://ui.perfetto.dev. For the time of each kernel, use `functrace.explain`.
"""

import contextlib
import functools
import gzip
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeVar

from functrace.core import timeline
from functrace.core.errors import hide_our_frames, located
from functrace.core.primitive import state
from functrace.transforms.jit.api import Jitted
from functrace.transforms.jit.stages import Compiled
from functrace.transforms.staging import name_of

__all__ = [
    "StepTraceAnnotation",
    "TraceAnnotation",
    "annotate_function",
    "start_trace",
    "stop_trace",
    "trace",
]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_lock = threading.Lock()
_folder = Path()  # of the recording in progress
# While it records, the profiler replaces these methods, so that at other times they test no flag.
_CALLS: dict[Any, tuple[Callable[..., Any], Callable[[Any], str]]] = {
    Jitted: (Jitted.__call__, lambda jitted: name_of(jitted.__wrapped__)),
    Compiled: (Compiled.__call__, lambda compiled: compiled.lowered.name),
}


def _timed(call: Callable[..., Any], name: Callable[[Any], str]) -> Callable[..., Any]:
    def timed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if state.trace is not None:  # the call is only being recorded
                return call(self, *args, **kwargs)
            with timeline.span("call", f"jit({name(self)})"):
                return call(self, *args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return timed


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    now, suffixes = time.strftime("%Y_%m_%d_%H_%M_%S"), map("_{}".format, itertools.count(1))
    folder = parent / now
    while True:
        try:
            folder.mkdir()
            return folder
        except FileExistsError:
            folder = parent / (now + next(suffixes))


def start_trace(
    log_dir: str | os.PathLike[str],
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: None = None,
) -> None:
    """Start to record, in all threads, until `stop_trace`.

    The trace goes to `log_dir/plugins/profile/<time>/perfetto_trace.json.gz`, whatever
    `create_perfetto_trace` says. Unlike in JAX there is no file for TensorBoard, and
    `create_perfetto_link` and `profiler_options` are refused.
    """
    global _folder
    if create_perfetto_link:
        remedy = "Leave it out, and open the file in log_dir at https://ui.perfetto.dev."
        raise NotImplementedError(located("create_perfetto_link is not supported.", remedy))
    if profiler_options is not None:
        problem = "profiler_options are options of XLA's profiler, which is not used here."
        raise NotImplementedError(located(problem, "Leave them out."))
    with _lock:
        if timeline.current is not None:
            problem = "The profiler has already been started."
            raise RuntimeError(located(problem, "Call stop_trace() first."))
        _folder = _new_folder(Path(log_dir).absolute() / "plugins" / "profile")
        timeline.current = timeline.Timeline()
        for kind, (call, name) in _CALLS.items():
            kind.__call__ = _timed(call, name)


def stop_trace() -> None:
    """Stop recording, and write the trace into the folder that `start_trace` was given."""
    with _lock:
        recorded, timeline.current = timeline.current, None
        if recorded is None:
            problem = "The profiler has not been started."
            raise RuntimeError(located(problem, "Call start_trace(log_dir) first."))
        for kind, (call, _) in _CALLS.items():
            kind.__call__ = call
        with gzip.open(_folder / "perfetto_trace.json.gz", "wt", encoding="utf-8") as file:
            json.dump({"displayTimeUnit": "ns", "traceEvents": recorded.events()}, file)


@contextlib.contextmanager
def trace(
    log_dir: str | os.PathLike[str],
    create_perfetto_link: bool = False,
    create_perfetto_trace: bool = False,
    profiler_options: None = None,
) -> Iterator[None]:
    """Record a `with` block, and write the trace even if it raises. See `start_trace`."""
    start_trace(log_dir, create_perfetto_link, create_perfetto_trace, profiler_options)
    try:
        yield
    finally:
        stop_trace()


class TraceAnnotation:
    """Shows a `with` block in the trace under `name`, with the keywords as its details.

    It times Python, so inside a jitted function it shows once, while that is traced.
    """

    def __init__(self, name: str, /, **kwargs: Any) -> None:
        self._name, self._details = str(name), kwargs
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> Self:
        span = timeline.span("annotation", self._name, **self._details)
        span.__enter__()
        self._open.append(span)
        return self

    def __exit__(self, *error: object) -> None:
        self._open.pop().__exit__(None, None, None)


class StepTraceAnnotation(TraceAnnotation):
    """A `TraceAnnotation` for one step of training: `StepTraceAnnotation("train", step_num=n)`."""


def annotate_function(
    func: Callable[_Parameters, _Result], name: str | None = None, **decorator_kwargs: Any
) -> Callable[_Parameters, _Result]:
    """`func`, with each call in a `TraceAnnotation` that has `name`, or else the function's."""
    label = name or getattr(func, "__qualname__", None) or name_of(func)

    @functools.wraps(func)
    def annotated(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        with TraceAnnotation(label, **decorator_kwargs):
            return func(*args, **kwargs)

    return annotated

"""The Python functions that a compiled solve calls: a callback, or an objective with no trace."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from functrace.core import trees
from functrace.core.errors import located
from functrace.core.primitive import state
from functrace.core.tracing import Tracer
from functrace.optim._progress import Progress
from functrace.transforms.flags import flagged, spread

_current: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("functions of a solve")


def _report(*arguments: Any) -> Any:
    return _current.get()["report"](*arguments)


def _evaluate(*arguments: Any) -> Any:
    return _current.get()["evaluate"](*arguments)


@contextlib.contextmanager
def stand_ins(report: Any, evaluate: Any) -> Iterator[tuple[Any, Any]]:
    """Functions that call these two, and are the same for every solve, which so compiles once.

    A solve in a trace runs after the block has ended, so it gets the functions themselves.
    """
    if state.trace is not None:
        yield report, evaluate
        return
    token = _current.set({"report": report, "evaluate": evaluate})
    try:
        yield report and _report, evaluate and _evaluate
    finally:
        _current.reset(token)


def numpy_unravel(params: Any) -> Callable[[Any], Any]:
    """From a vector to a pytree like `params`, of new NumPy arrays and scalars."""
    leaves, tree = trees.flatten(params)
    types, ends = [x.type for x in leaves], np.cumsum([x.size for x in leaves])[:-1]

    def unravel(vector: Any) -> Any:
        parts = zip(np.split(np.asarray(vector), ends), types)
        return tree.unflatten([x.astype(type.dtype).reshape(type.shape)[()] for x, type in parts])

    return unravel


def _wants_progress(callback: Callable[..., Any]) -> bool:
    try:
        return list(inspect.signature(callback).parameters) == ["intermediate_result"]
    except ValueError:  # a builtin with no signature
        return False


def reporter(callback: Any, rows: list[Progress] | None, params: Any) -> Callable[[Progress], bool]:
    """A function that adds progress to `rows`, calls `callback`, and says whether to stop."""
    if callback is not None and not callable(callback):
        raise TypeError(located(f"callback must be a function, not a {type(callback).__name__}."))
    unravel, whole = numpy_unravel(params), callback is not None and _wants_progress(callback)

    def report(progress: Progress) -> bool:
        now: Any = Progress._make(np.array(field) for field in progress)
        if rows is not None:
            rows.append(now)
        if callback is None or now.nit == 0:
            return False
        now = Progress(unravel(now.x), *(field.item() for field in now[1:]))
        try:
            answer = callback(intermediate_result=now) if whole else callback(now.x)
        except StopIteration:
            return True
        return _is_true(answer)

    return report


def _is_true(answer: Any) -> bool:
    """Only a boolean counts: `file.write`, for one, returns a number."""
    is_flag = getattr(answer, "shape", None) == () and answer.dtype == np.bool_
    return bool(answer) if is_flag else answer is True


def black_box_objective(fun: Callable[..., Any], args: Any, params: Any) -> tuple[Any, list[Any]]:
    """`evaluate(data, rows)`, which calls `fun` on each row, and `data`: the tracers in `args`."""
    if not callable(fun):
        raise TypeError(located(f"fun must be a function, not a {type(fun).__name__}."))
    args = args if isinstance(args, tuple) else (args,)
    leaves, tree = trees.flatten(args) if state.trace is not None else trees.flatten(())
    traced, unravel = [isinstance(leaf, Tracer) for leaf in leaves], numpy_unravel(params)

    def value_at(x: np.ndarray, args: Any) -> Any:
        value = np.asarray(result := fun(unravel(x), *args))
        if value.size != 1 or not np.can_cast(value.dtype, np.float64, "same_kind"):
            raise TypeError(located(f"fun must return one real number, not {result!r}."))
        return value.item()

    def evaluate(data: Any, rows: Any) -> np.ndarray:
        given, rows = args, np.asarray(rows)
        if data:  # otherwise `fun` gets the very containers, which it may write to
            pairs = zip(leaves, spread(data, traced))
            given = tree.unflatten([old if new is None else np.array(new) for old, new in pairs])
        values = [value_at(x, given) for x in rows]
        with np.errstate(over="ignore"):  # a penalty beyond the range of the type is infinite
            return np.array(values, rows.dtype)

    return evaluate, flagged(leaves, traced)

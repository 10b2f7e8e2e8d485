"""`debug_nans` and `debug_infs`: blaming a NaN, or an infinity, on the operation that made it.

An eager operation raises as soon as its result has one. A compiled program is replayed only once a
NaN has reached its results. The blame then travels with each NaN, so that one which the program
discards is never accused.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray, Constant
from functrace.core.errors import Source, located, user_source
from functrace.core.settings import config
from functrace.core.sharded_array import ShardedArray


class _Blame(NamedTuple):
    time: int
    message: str


class _Replay(threading.local):
    blames: dict[int, _Blame] | None = None  # by the identity of each array that holds a NaN
    steps: tuple[tuple[int, Source], ...] = ()  # of the loops that are running, innermost first


_replay = _Replay()
_clock = itertools.count()
_GIVEN = "came in with an argument or a constant."
NO_CULPRIT = "No operation makes one when run alone: look at its arguments and constants."
_MAX_NAMED = 3


def has_nan(x: Array) -> bool:
    """Whether it has a value that the settings forbid. Here "NaN" stands for either kind."""
    if isinstance(x, ShardedArray):
        return any(map(has_nan, x.shards))
    return x.dtype in dtypes.INEXACT and x.device.entered(lambda: bool(_nans(x).any()))()


def _nans(x: Array) -> Any:
    if not isinstance(x, ShardedArray) and x.device.has_buffers_for([x.type]):
        return _forbidden(x.device.xp, x.buffer)
    return _forbidden(np, x.host_value("debug_nans"))


def _forbidden(xp: Any, values: Any) -> Any:
    if not config.debug_infs:
        return values != values
    return ~xp.isfinite(values) if config.debug_nans else xp.isinf(values)


def named(x: Array) -> str:
    """The forbidden value that `x` has, in words."""
    is_nan = config.debug_nans and bool(np.isnan(x.host_value("debug_nans")).any())
    return "a NaN" if is_nan else "an infinity"


def _accuse(name: str, pointwise: bool, operands: Sequence[Array], result: Array) -> _Blame:
    source, advice = user_source(), []
    where = f" in the derivative of {source.derivative_of}" if source.derivative_of else ""
    where += " (backward pass)" if source.backward else ""
    first = np.unravel_index(int(_nans(result).argmax()), result.shape)
    place = f"Its {result.type} result has one at index {list(map(int, first))}"
    if pointwise:
        values = [np.broadcast_to(x.host_value(name), result.shape)[first] for x in operands]
        listed = ", ".join(map(str, values))
        advice.append(f"{place}, from {name}({listed})." if first else f"It was {name}({listed}).")
        given = any(_forbidden(np, value) for value in values)
    else:
        advice += [f"{place}."] * bool(first)
        given = any(map(has_nan, operands))
    if pointwise and (count := len(source.mapped)) and result.shape[:count] == source.mapped:
        element = list(map(int, first[:count]))
        advice.append(f"That is in element {element if count > 1 else element[0]} of vmap.")
    advice += [f"That is in step {step} of the loop at {line}" for step, line in _replay.steps]
    if given:
        advice.append(f"The {named(result).split()[1]} {_GIVEN}")
    elif where:
        advice.append("Keep the operand away from that point, in branches of where() too.")
    problem = f"{name} {'was given' if given else 'made'} {named(result)}{where}."
    return _Blame(next(_clock), located(problem, *advice))


def watch(name: str, pointwise: bool, operands: Sequence[Array], results: Sequence[Array]) -> None:
    """Look at the results of the operation `name`, which has just run."""
    if operands and all(type(x) is Constant and not x.ndim and has_nan(x) for x in operands):
        return  # a NaN written out as a filler does no harm until something picks it
    blames = _replay.blames
    for result in filter(has_nan, results):
        if blames is None:
            raise FloatingPointError(_accuse(name, pointwise, operands, result).message)
        inherited = [
            blames[id(x)]
            for x in operands
            if id(x) in blames and (not pointwise or (_nans(x) & _nans(result)).any())
        ]
        blames[id(result)] = min(inherited or [_accuse(name, pointwise, operands, result)])
        weakref.finalize(result, blames.pop, id(result), None)


@contextlib.contextmanager
def in_step(step: int) -> Iterator[None]:
    """A NaN that is made within this is reported with this step of the current line's loop."""
    outer = _replay.steps
    _replay.steps = ((step, user_source()), *outer)
    try:
        yield
    finally:
        _replay.steps = outer


def name_arguments(error: FloatingPointError, arguments: Iterable[tuple[str, Any]]) -> None:
    """If `error` says that its NaN was not made but given, add which of these leaves have one."""
    if not config.debug_floats or not str(error).endswith((_GIVEN, NO_CULPRIT)):
        return
    lines = []
    for name, x in arguments:
        is_array = isinstance(x, ConcreteArray) and not x.is_deleted()
        if is_array or isinstance(x, (np.ndarray, np.generic, float, complex)):
            values = x.host_value("debug_nans") if is_array else np.asarray(x)
            if values.dtype in dtypes.INEXACT and (found := _forbidden(np, values)).any():
                first = list(map(int, np.unravel_index(found.argmax(), found.shape)))
                place = f"has one at index {first}" if first else "is one"
                lines.append(f"The argument {name} {place}.")
    if len(lines) > _MAX_NAMED + 1:
        lines[_MAX_NAMED:] = [f"So do {len(lines) - _MAX_NAMED} more."]
    error.args = ("\n  ".join([str(error), *lines]),)


def is_replaying() -> bool:
    return _replay.blames is not None


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """Within this, operations record their NaNs for `first_blame` and do not raise."""
    _replay.blames = {}
    try:
        yield
    finally:
        _replay.blames = None


def first_blame(results: Sequence[Array]) -> str | None:
    """While replaying: the message for the earliest NaN that reached these arrays."""
    blames = _replay.blames or {}
    found = [blames[id(x)] for x in results if id(x) in blames]
    return min(found).message if found else None


def as_one_operation(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a function of the library. A NaN that it makes and then discards does not raise."""
    if is_replaying() or any(map(callable, (*args, *kwargs.values()))):
        return function(*args, **kwargs)
    with contextlib.suppress(FloatingPointError):
        return function(*args, **kwargs)
    with replaying():
        result = function(*args, **kwargs)
        if blame := first_blame(trees.leaves(result)):
            raise FloatingPointError(blame)
    return result

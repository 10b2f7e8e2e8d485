"""Noticing a function that keeps compiling, and finding the argument or number at fault."""

import contextlib
import functools
import logging
import numbers
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from functrace.core import dtypes
from functrace.core.eager import remember
from functrace.core.errors import (
    RecompilationWarning,
    is_installed,
    located,
    module_called_by_user,
    user_source,
    warn,
)
from functrace.core.program import Atom, Literal, Program
from functrace.core.settings import config
from functrace.core.trees import Tree
from functrace.core.types import ArrayType

_PATIENCE = 8  # training, evaluation and a last short batch make a few signatures in any program
_MAX_CONSTANTS = 16  # more, as a short sweep over a rate is no mistake
_MAX_CHANGES = 5
_logger = logging.getLogger("functrace")

# For each argument or leaf by name: what the compiled code depends on, and how to show that.
Facts = dict[str, tuple[Hashable, object]]


class _Nesting(threading.local):
    inside_jit = False
    # Tells the history of the function that was traced last whether that needed machine code.
    report: Callable[[bool], None] | None = None


_nesting = _Nesting()


def is_internal(fun: object) -> bool:
    """Whether the library jits this function for itself, so that a user has nothing to change."""
    module, name = (str(getattr(fun, field, "")) for field in ("__module__", "__name__"))
    return module.startswith("functrace.") and name.startswith("_")


class History:
    """The signatures of one function that were compiled in a row. Size-generic code that serves
    one ends the row. They are described only if there is a warning."""

    def __init__(self, name: str, watched: bool) -> None:
        self._name = name
        self._signatures: dict[Hashable, Callable[[], Facts]] | None = {} if watched else None
        self._last: Callable[[], Facts] | None = None

    @contextlib.contextmanager
    def tracing(self, signature: Hashable, facts: Callable[[], Facts]) -> Iterator[None]:
        """A function traced inside another becomes part of that one, so does not count."""
        if config.no_tracing:
            problem = f"`{self._name}` must be traced, but no_tracing is set: {self._why(facts)}."
            raise RuntimeError(located(problem))
        if config.explain_cache_misses:
            _logger.warning("Tracing `%s` at %s: %s.", self._name, user_source(), self._why(facts))
        self._last = facts
        nested, _nesting.inside_jit = _nesting.inside_jit, True
        try:
            yield
        finally:
            _nesting.inside_jit = nested
        watched = not nested and config.warn_recompiles and self._signatures is not None
        watched = watched and not is_installed(user_source().filename)
        _nesting.report = functools.partial(self._note, signature, facts) if watched else None

    def _why(self, facts: Callable[[], Facts]) -> str:
        if self._last is None:
            return "this is its first call, or the function was made anew"
        old, new = self._last(), facts()
        changes = [
            f"{name} was {reprlib.repr(old[name][1])} and is {reprlib.repr(shown)}"
            + " (one is weakly typed, or a Python number)" * (str(old[name][1]) == str(shown))
            for name, (key, shown) in new.items()
            if name in old and old[name][0] != key
        ]
        if not changes and old.keys() != new.keys():
            return "it has other arguments than last time"
        return "; ".join(changes[:_MAX_CHANGES]) or "a setting changed, or its trace was not kept"

    def _note(self, signature: Hashable, facts: Callable[[], Facts], is_new_code: bool) -> None:
        if (seen := self._signatures) is None:
            return
        seen[signature] = facts
        if not is_new_code:
            seen.clear()
        elif len(seen) >= _PATIENCE:
            self._signatures = None
            self._warn([describe() for describe in list(seen.values())])

    def _warn(self, calls: list[Facts]) -> None:
        values: dict[str, dict[Hashable, object]] = {}
        for facts in calls:
            for name, (key, shown) in facts.items():
                values.setdefault(name, {})[key] = shown
        # Sizes that change along with something else would not have needed new code.
        is_array = lambda name: isinstance(next(iter(values[name].values())), ArrayType)
        name = max(values, key=lambda name: (len(values[name]), not is_array(name)))
        shown = list(values[name].values())
        latest = ", then ".join(map(reprlib.repr, shown[-3:]))
        warn(
            RecompilationWarning,
            f"`{self._name}` has been compiled {len(calls)} times, "
            f"because its argument {name} keeps changing: {latest}.",
            _advice(shown),
            'To silence this: config.update("warn_recompiles", False).',
        )


def _advice(values: list[Any]) -> str:
    """What to do about an argument that has had these types, structures or static values."""
    if all(isinstance(x, ArrayType) for x in values):
        dtypes_, ranks = {(x.dtype, x.weak_type) for x in values}, {x.ndim for x in values}
        if 2 * len(dtypes_) > len(values):
            return "Convert it to one dtype before the call."
        if 2 * len(ranks) > len(values):
            return "Reshape it to one number of axes before the call."
        return "Its sizes could not share code. Pad it to a few sizes, and mask the padding."
    if any(isinstance(x, Tree) for x in values):
        return (
            "Keep its structure fixed: stack a list that grows into one array, "
            "and store a field that varies as a leaf."
        )
    if all(isinstance(x, numbers.Number) for x in values):
        return "If no shape or Python branch depends on it, leave it out of static_argnums."
    if type(values[-1]).__eq__ is object.__eq__:
        return (
            "A static argument without __eq__ is new whenever it is made again. "
            "Make it once, outside the loop, or use a frozen dataclass."
        )
    return "Move the part of it that varies into an argument that is not static."


def note_compilation(is_new_code: bool) -> None:
    """Count the compilation that has just ended against the function that was traced for it."""
    report, _nesting.report = _nesting.report, None
    if report:
        report(is_new_code)


def _outline(program: Program, floats: list[Literal]) -> int:
    """A hash of the program's lines and operations. Its float constants go to `floats` instead."""

    def atom(x: Atom) -> Hashable:
        if not isinstance(x, Literal):
            return x.type
        if x.type.dtype not in dtypes.INEXACT:
            return x
        floats.append(x)
        return None

    parts: list[Hashable] = []
    for equation in program.equations:
        parts += equation.primitive, equation.source, *map(atom, equation.operands)
        parts += [_outline(body, floats) for body in equation.bodies()]
    return hash((*parts, *map(atom, program.outputs)))


# By line and name: the constants that each outline has had, or None after the warning.
_constants: dict[Hashable, dict[int, list[list[Literal]]] | None] = {}


def watch_constants(name: str, program: Program, module: str) -> None:
    """Note a program that is new to every cache, if the user called `module` directly for it."""
    if not config.warn_recompiles or module_called_by_user() != module:
        return
    place = user_source(), name
    if place not in _constants:  # most lines compile once, and pay no more than this
        remember(_constants, place, {})
    elif (outlines := _constants.get(place)) is not None:
        floats: list[Literal] = []
        outline = _outline(program, floats)
        if outline not in outlines:
            remember(outlines, outline, [], limit=_MAX_CONSTANTS)  # type: ignore[arg-type]
        seen = outlines.get(outline, [])
        if floats not in seen:
            seen.append(floats)
        if len(seen) + 1 >= _MAX_CONSTANTS:
            _constants[place] = None
            before, now = next(pair for pair in zip(*seen[-2:]) if pair[0] != pair[1])
            warn(
                RecompilationWarning,
                f"This line has compiled `{name}` at least {_MAX_CONSTANTS} times, because a "
                f"number that it closes over keeps changing: {before.value!s}, then {now.value!s}.",
                "Make one jitted function, outside the loop, with that number as an argument.",
                'To silence this: config.update("warn_recompiles", False).',
            )

"""Warning of a key that is used twice while one function is traced."""

import numbers
import weakref
from collections.abc import Hashable
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import KeyReuseWarning, Source, user_source, warn
from functrace.core.program import Atom
from functrace.core.settings import config
from functrace.core.tracing import Trace, Tracer, state
from functrace.primitives import movement

_INDEXING = (movement.slice_, movement.reshape)


class _Uses:
    """The keys that one trace has spent."""

    def __init__(self) -> None:
        self.first: dict[Hashable, Source] = {}
        self.warned = False
        self.derived: dict[Atom, Hashable] = {}
        self._kept: list[Any] = []  # what is known by its id must stay alive
        self._equations_seen = 0

    def identity(self, trace: Trace, key: Any) -> Hashable:
        """Equal for the same array, the same static index into it, and the same `fold_in`."""
        if not isinstance(key, Tracer):
            self._kept.append(key)
            return id(key)
        for equation in trace.equations[self._equations_seen :]:
            if equation.primitive in _INDEXING:
                whole = self.derived.get(equation.operands[0], equation.operands[0])
                self.derived[equation.results[0]] = whole, *equation.params.values()
        self._equations_seen = len(trace.equations)
        return self.derived.get(key.variable, key.variable)


_uses: "weakref.WeakKeyDictionary[Trace, _Uses]" = weakref.WeakKeyDictionary()
_reported: set[Source] = set()


def note_fold(result: Array, key: Any, data: Any) -> None:
    """Note that `result` is `fold_in(key, data)`."""
    trace = state.trace
    if trace is None or not config.warn_key_reuse or not isinstance(result, Tracer):
        return
    if isinstance(key, Array) and isinstance(data, (Array, numbers.Integral)):  # these never change
        uses = _uses.get(trace) or _uses.setdefault(trace, _Uses())
        step = uses.identity(trace, data) if isinstance(data, Array) else str(data)
        uses.derived[result.variable] = "fold_in", uses.identity(trace, key), step


def spend(key: Any) -> None:
    """Note that `key` is being drawn from or split."""
    trace = state.trace
    if trace is None or not config.warn_key_reuse:
        return
    uses = _uses.setdefault(trace, _Uses())
    identity, here = uses.identity(trace, key), user_source()
    if identity not in uses.first:
        uses.first[identity] = here
        return
    quiet, uses.warned = uses.warned or here in _reported, True
    if not quiet:
        _reported.add(here)
        warn(
            KeyReuseWarning,
            "A random key is used a second time, so the two draws are not independent.",
            f"Its first use is at {uses.first[identity]}",
            "Give each use its own key from random.split, or mark this one with random.clone(key).",
            'To silence this: config.update("warn_key_reuse", False).',
        )

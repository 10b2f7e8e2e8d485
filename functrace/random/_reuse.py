"""Warning of a key that is used twice while one function is traced."""

import weakref
from collections.abc import Hashable
from typing import Any

from functrace.core.errors import KeyReuseWarning, Source, user_source, warn
from functrace.core.program import Atom
from functrace.core.settings import config
from functrace.core.tracing import Trace, Tracer, state
from functrace.primitives import movement

_INDEXING = (movement.slice_, movement.reshape)


class _Uses:
    """The keys that one trace has spent."""

    def __init__(self) -> None:
        self.first: dict[Hashable, tuple[Source, Any]] = {}
        self.warned = False
        self._indexed: dict[Atom, Hashable] = {}
        self._equations_seen = 0

    def identity(self, trace: Trace, key: Any) -> Hashable:
        """Equal for the same array, and for the same static index into it, as in `keys[0]`."""
        if not isinstance(key, Tracer):
            return id(key)
        for equation in trace.equations[self._equations_seen :]:
            if equation.primitive in _INDEXING:
                whole = self._indexed.get(equation.operands[0], equation.operands[0])
                self._indexed[equation.results[0]] = whole, *equation.params.values()
        self._equations_seen = len(trace.equations)
        return self._indexed.get(key.variable, key.variable)


_uses: "weakref.WeakKeyDictionary[Trace, _Uses]" = weakref.WeakKeyDictionary()
_reported: set[Source] = set()


def spend(key: Any) -> None:
    """Note that `key` is being drawn from or split."""
    trace = state.trace
    if trace is None or not config.warn_key_reuse:
        return
    uses = _uses.setdefault(trace, _Uses())
    identity, here = uses.identity(trace, key), user_source()
    if identity not in uses.first:
        # A key that is known by its id must stay alive, and a tracer must not keep its trace so.
        uses.first[identity] = here, None if isinstance(key, Tracer) else key
        return
    quiet, uses.warned = uses.warned or here in _reported, True
    if not quiet:
        _reported.add(here)
        warn(
            KeyReuseWarning,
            "A random key is used a second time, so the two draws are not independent.",
            f"Its first use is at {uses.first[identity][0]}",
            "Give each use its own key from random.split, or mark this one with random.clone(key).",
            'To silence this: config.update("warn_key_reuse", False).',
        )

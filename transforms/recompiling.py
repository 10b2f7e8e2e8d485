"""Noticing a jitted function that keeps compiling, and finding the argument that is the cause."""

import contextlib
import reprlib
import threading
from collections.abc import Callable, Hashable, Iterator

from functrace.core.errors import RecompilationWarning, warn
from functrace.core.settings import config

_PATIENCE = 8  # training, evaluation and a last short batch make a few signatures in any program

# For each argument or leaf by name: what the compiled code depends on, and how to show that.
Facts = dict[str, tuple[Hashable, object]]


class _Nesting(threading.local):
    inside_jit = False


_nesting = _Nesting()


def is_internal(fun: object) -> bool:
    """Whether the library jits this function for itself, so that a user has nothing to change."""
    module, name = (str(getattr(fun, field, "")) for field in ("__module__", "__name__"))
    return module.startswith("functrace.") and name.startswith("_")


class History:
    """The first signatures of one function. They are described only if there is a warning."""

    def __init__(self, name: str, watched: bool) -> None:
        self._name = name
        self._signatures: dict[Hashable, Callable[[], Facts]] | None = {} if watched else None

    @contextlib.contextmanager
    def tracing(self, signature: Hashable, facts: Callable[[], Facts]) -> Iterator[None]:
        """A function traced inside another becomes part of that one, so does not count."""
        nested, _nesting.inside_jit = _nesting.inside_jit, True
        try:
            yield
        finally:
            _nesting.inside_jit = nested
        seen = self._signatures
        if seen is not None and not nested and config.warn_recompiles:
            seen[signature] = facts
            if len(seen) >= _PATIENCE:
                self._signatures = None
                self._warn([describe() for describe in list(seen.values())])

    def _warn(self, calls: list[Facts]) -> None:
        values: dict[str, dict[Hashable, object]] = {}
        for facts in calls:
            for name, (key, shown) in facts.items():
                values.setdefault(name, {})[key] = shown
        name = max(values, key=lambda name: len(values[name]))
        latest = ", then ".join(map(reprlib.repr, list(values[name].values())[-3:]))
        warn(
            RecompilationWarning,
            f"`{self._name}` has been compiled {len(calls)} times, "
            f"because its argument {name} keeps changing: {latest}.",
            "Pad arrays to a few shapes, and keep values that vary out of static_argnums.",
            'To silence this: config.update("warn_recompiles", False).',
        )

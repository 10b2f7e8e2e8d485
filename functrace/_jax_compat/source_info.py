"""Where an equation came from: the user's line, and the names of the scopes around it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from functrace.core.errors import Source, origin, user_source


class Scope(NamedTuple):
    name: str
    is_transform: bool = False


class NameStack(NamedTuple):
    """Nested names, the outermost first."""

    stack: tuple[Scope, ...] = ()

    def extend(self, name: str) -> "NameStack":
        return NameStack((*self.stack, Scope(name)))

    def transform(self, transform_name: str) -> "NameStack":
        return NameStack((*self.stack, Scope(transform_name, True)))

    def __add__(self, other: Any) -> "NameStack":  # type: ignore[override]
        return NameStack(self.stack + other.stack)

    def __str__(self) -> str:
        parts: list[str] = []
        for name, is_transform in reversed(self.stack):
            if is_transform:
                parts[:1] = [f"{name}({''.join(parts[:1])})"]
            else:
                parts.insert(0, name)
        return "/".join(parts)


class SourceInfo(NamedTuple):
    """`traceback` is the one line of the user's code that functrace records."""

    traceback: Source | None = None
    name_stack: NameStack = NameStack()

    def replace(self, **changes: Any) -> "SourceInfo":
        return self._replace(**{name: x for name, x in changes.items() if x is not None})


class _Names(threading.local):
    current = NameStack()


_names = _Names()


def new_source_info() -> SourceInfo:
    """That of an equation with no known origin."""
    return SourceInfo()


def new_name_stack(name: str = "") -> NameStack:
    """A stack of one name, or an empty one."""
    return NameStack().extend(name) if name else NameStack()


def current_name_stack() -> NameStack:
    """The names of the scopes that are open."""
    return _names.current


def current() -> SourceInfo:
    """The user's line that is running, and the open scopes."""
    return SourceInfo(user_source(), current_name_stack())


def summarize(source_info: SourceInfo, num_frames: int = 1) -> str:
    """The file and the line."""
    source = source_info.traceback
    return f"{source.filename}:{source.line}" if source else ""


@contextlib.contextmanager
def set_name_stack(name_stack: NameStack) -> Iterator[NameStack]:
    """Replace the open scopes."""
    outer, _names.current = _names.current, name_stack
    try:
        yield name_stack
    finally:
        _names.current = outer


def extend_name_stack(name: str) -> contextlib.AbstractContextManager[NameStack]:
    """Open a scope."""
    return set_name_stack(current_name_stack().extend(name))


def transform_name_stack(name: str) -> contextlib.AbstractContextManager[NameStack]:
    """Open the scope of a transform."""
    return set_name_stack(current_name_stack().transform(name))


def reset_name_stack() -> contextlib.AbstractContextManager[NameStack]:
    """Set the open scopes aside."""
    return set_name_stack(NameStack())


@contextlib.contextmanager
def user_context(c: Source | None, *, name_stack: NameStack | None = None) -> Iterator[None]:
    """Attribute operations to the line `c`, which is some equation's `traceback`."""
    outer, origin.source = origin.source, c or origin.source
    try:
        with set_name_stack(current_name_stack() if name_stack is None else name_stack):
            yield
    finally:
        origin.source = outer

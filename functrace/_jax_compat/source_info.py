"""Where an equation came from: the user's line, and the names of the scopes around it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from functrace.core.errors import Source, origin, user_source, within_scopes


class Scope(str):
    __slots__ = ()
    name = property(str.__str__)


class Transform(Scope):
    """It wraps the next name, as in "jvp(layer)"."""

    __slots__ = ()


class NameStack(NamedTuple):
    """Nested names, the outermost first."""

    stack: tuple[Scope, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str]) -> "NameStack":
        return cls(tuple(name if isinstance(name, Scope) else Scope(name) for name in names))

    def extend(self, name: str) -> "NameStack":
        return NameStack((*self.stack, Scope(name)))

    def transform(self, transform_name: str) -> "NameStack":
        return NameStack((*self.stack, Transform(transform_name)))

    def __add__(self, other: Any) -> "NameStack":  # type: ignore[override]
        return NameStack(self.stack + other.stack)

    def __str__(self) -> str:
        parts: list[str] = []
        for name in reversed(self.stack):
            if isinstance(name, Transform):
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


def source_info_of(source: Source) -> SourceInfo:
    """A core equation's source. The names of derivatives go around its outermost scope."""
    marks = ["transpose"] * source.backward + ["jvp"] * bool(
        source.backward or source.derivative_of
    )
    names = [*map(Transform, marks), *source.scopes]
    return SourceInfo(source._replace(scopes=()), NameStack.of(names))


def new_source_info() -> SourceInfo:
    """That of an equation with no known origin."""
    return SourceInfo()


def new_name_stack(name: str = "") -> NameStack:
    """A stack of one name, or an empty one."""
    return NameStack().extend(name) if name else NameStack()


def current_name_stack() -> NameStack:
    """The names of the scopes that are open."""
    return NameStack.of(origin.scopes)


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
    with within_scopes(name_stack.stack):
        yield name_stack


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

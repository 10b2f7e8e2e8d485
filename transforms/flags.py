"""Boolean masks over a program's inputs or outputs, to compress lists and to expand them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Flags = tuple[bool, ...]


def present(values: Iterable[Item | None]) -> list[Item]:
    """The values that are not None."""
    return [value for value in values if value is not None]


def presence(values: Iterable[Any]) -> Flags:
    return tuple(value is not None for value in values)


def flagged(values: Iterable[Item], flags: Iterable[bool]) -> list[Item]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def either(*masks: Sequence[bool]) -> Flags:
    """The elementwise or of the masks."""
    return tuple(map(any, zip(*masks, strict=True)))


def spread(values: Iterable[Item], flags: Iterable[bool]) -> list[Item | None]:
    """The inverse of `present`: `values` at the flagged places, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


def negated(flags: Sequence[bool]) -> Flags:
    return tuple(not flag for flag in flags)

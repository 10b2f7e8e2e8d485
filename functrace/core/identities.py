"""Cache keys that tell apart what Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""

import dataclasses
import math
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from functrace.core.trees import Tree

_MAX_CLASSES = 1024  # the table keeps its classes alive
_MAX_PARTS = 100_000  # a value that has more may contain itself
_NUMBERS = numbers.Number, np.bool_
Split = Callable[[Any], Iterable[Any]]


def _signs(value: Any) -> Iterable[Any]:
    """For each part of a number, an object whose class stands for its sign."""
    return [None if math.copysign(1, part) > 0 else ... for part in (value.real, value.imag)]


def _unordered(value: Any) -> Iterable[Any]:
    raise AssertionError("it only marks the containers whose items are matched by key")


def _split_for(kind: type) -> Split | None:
    """How to get what the equality of an instance rests on. None if it has no parts."""
    if issubclass(kind, (float, complex, np.inexact)):
        return _signs
    if issubclass(kind, (dict, frozenset)):
        return _unordered
    if issubclass(kind, (tuple, list)):
        return iter
    if not dataclasses.is_dataclass(kind) or kind.__eq__ is object.__eq__:
        return None
    names = [field.name for field in dataclasses.fields(kind) if field.compare]
    quick = operator.attrgetter("__class__", "__class__", *names)  # always a tuple

    def fields(value: Any) -> Iterable[Any]:
        try:
            return quick(value)[2:]
        except AttributeError:
            return [getattr(value, name, None) for name in names]

    return fields


class _Splits(dict[type, Split | None]):
    def __missing__(self, kind: type) -> Split | None:
        if len(self) >= _MAX_CLASSES:
            self.clear()
        return self.setdefault(kind, _split_for(kind))


_splits = _Splits()


def _nuances(value: Any, seen: set[type] | None = None) -> Any:
    """What equality overlooks: the classes within a value, and the signs of its zeros.

    A model's static description may have thousands of parts, and is walked at every jitted call.
    So this is one loop, with no call for a part that has no others. `seen` collects the classes.
    """
    parts, keyed, visited = [value], [], set()
    for part in parts:
        if (split := _splits[type(part)]) is None:
            continue
        if len(parts) > _MAX_PARTS:
            if id(part) in visited:
                continue
            visited.add(id(part))
        if split is not _unordered:
            parts += split(part)
        elif part:
            items = part.items() if isinstance(part, dict) else part
            keyed.append(frozenset(zip(part, [_nuances(item, seen) for item in items])))
    kinds = tuple(map(type, parts))
    if seen is not None:
        seen.update(kinds)
    return kinds, *keyed


def identity_of(value: Any) -> Hashable:
    """A key for a hashable value. One NaN is as good as another."""
    kind: Any = type(value)
    if _splits[kind] is None:
        return value, kind
    return None if isinstance(value, float) and value != value else value, _nuances(value)


def nuances_of_tree(tree: Tree) -> Hashable:
    """What equality overlooks in a tree's keys and static fields; None if none is a number."""
    seen: set[type] = set()
    found = _nuances([node[1] for node in tree.nodes if node and node[1] is not None], seen)
    return found if any(issubclass(kind, _NUMBERS) for kind in seen) else None

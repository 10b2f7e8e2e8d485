"""Cache keys that tell apart what Python calls equal: 1, 1.0 and True, or 0.0 and -0.0."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

from functrace.core.trees import Tree


def _parts(value: Any) -> Any:
    """What the equality of a container rests on, or None if it is not a container."""
    if isinstance(value, (tuple, list, frozenset)):
        return value
    if isinstance(value, dict):
        return value.items()
    if not dataclasses.is_dataclass(value) or type(value).__eq__ is object.__eq__:
        return None
    fields = () if isinstance(value, type) else dataclasses.fields(value)
    return [getattr(value, field.name, None) for field in fields if field.compare]


def _nuances(value: Any) -> Any:
    """What equality overlooks: the types within a value, and the signs of its zeros."""
    kind: Any = type(value)
    if kind is int or kind is str or kind is bool or value is None:
        return kind
    if isinstance(value, (float, complex, np.inexact)):
        return kind, math.copysign(1, value.real), math.copysign(1, value.imag)
    if isinstance(value, frozenset):
        return frozenset((item, _nuances(item)) for item in value)
    if isinstance(value, dict):
        return frozenset((key, _nuances(pair)) for key, pair in zip(value, value.items()))
    parts = _parts(value)
    return kind if parts is None else (kind, *map(_nuances, parts))


def identity_of(value: Any) -> Hashable:
    """A key for a hashable value. One NaN is as good as another."""
    return None if isinstance(value, float) and value != value else value, _nuances(value)


def _node_data(tree: Tree) -> list[Any]:
    return [node[1] for node in tree.nodes if node and node[1] is not None]


def _holds_number(value: Any) -> bool:
    is_number = isinstance(value, (numbers.Number, np.bool_))
    return is_number or any(map(_holds_number, _parts(value) or ()))


@functools.lru_cache(maxsize=256)
def _has_numbers(tree: Tree) -> bool:
    return _holds_number(_node_data(tree))


def nuances_of_tree(tree: Tree) -> Hashable:
    """What equality overlooks in a tree's keys and static fields; None if none is a number."""
    return _nuances(_node_data(tree)) if _has_numbers(tree) else None

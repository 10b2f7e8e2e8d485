"""Which classes are the nodes of pytrees, and how each is taken apart and put together."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from functrace.core.errors import located

MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_MAX_LEAF_CLASSES = 256  # the set keeps its classes alive


class Rule(NamedTuple):
    split: Callable[[Any], tuple[Iterable[Any], Any]]  # gives the children and the static data
    join: Callable[[Any, Any], Any]  # takes the static data and a tuple of the children
    fields: Sequence[str] = ()  # the children's names, if they are attributes


def sorted_keys(mapping: Any) -> list[Any]:
    """Keys of several classes go class by class. Those that have no order stay as they are."""
    for order in None, lambda key: (f"{type(key).__module__}.{type(key).__qualname__}", key):
        with contextlib.suppress(TypeError):
            return sorted(mapping, key=order)
    return list(mapping)


def keys_of(kind: type, data: Any) -> list[Any]:
    """The keys of a node of one of the `MAPPINGS`, given its static data."""
    return data[1] if kind is collections.defaultdict else data


def _split_dict(node: Any) -> tuple[list[Any], Any]:
    keys = sorted_keys(node)
    data = keys if type(node) is dict else (node.default_factory, keys)
    return [node[key] for key in keys], data


RULES: dict[type, Rule] = {
    type(None): Rule(lambda node: ((), None), lambda _, children: None),
    tuple: Rule(lambda node: (node, None), lambda _, children: children),
    list: Rule(lambda node: (node, None), lambda _, children: list(children)),
    dict: Rule(_split_dict, lambda keys, children: dict(zip(keys, children))),
    collections.OrderedDict: Rule(
        lambda node: (node.values(), list(node)),
        lambda keys, children: collections.OrderedDict(zip(keys, children)),
    ),
    collections.defaultdict: Rule(
        _split_dict, lambda data, children: collections.defaultdict(data[0], zip(data[1], children))
    ),
    collections.deque: Rule(
        lambda node: (node, node.maxlen), lambda most, children: collections.deque(children, most)
    ),
}
BUILT_IN = frozenset(RULES)
NAMED_TUPLE = Rule(lambda node: (node, type(node)), lambda kind, children: kind(*children))
_STRUCT_SEQUENCE = Rule(NAMED_TUPLE.split, lambda kind, children: kind(children))
leaf_classes: set[type] = set()  # some of them, for a quick test


def rule_for(kind: type) -> Rule | None:
    """None for a class of leaves."""
    if rule := RULES.get(kind):
        return rule
    if issubclass(kind, tuple):
        if hasattr(kind, "_fields") and hasattr(kind, "_make"):
            return NAMED_TUPLE
        if hasattr(kind, "n_sequence_fields"):
            return _STRUCT_SEQUENCE
    if len(leaf_classes) >= _MAX_LEAF_CLASSES:
        leaf_classes.clear()
    leaf_classes.add(kind)
    return None


def register(kind: type, rule: Rule) -> None:
    if not isinstance(kind, type):
        raise TypeError(located(f"Only a class can be a pytree node, and {kind!r} is none."))
    if kind in RULES:
        raise ValueError(located(f"{kind} is already registered as a pytree node."))
    RULES[kind] = rule
    leaf_classes.discard(kind)

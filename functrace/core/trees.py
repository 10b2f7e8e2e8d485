"""Pytrees. None is an empty node, and dictionaries flatten in sorted key order.

They are plain Python, so that they work until the process ends. A C++ library such as optree aborts
it if a daemon thread is inside at exit, and takes every node for a leaf after its `atexit` handler.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from functrace.core.tree_def import Node, PyTreeDef, step_text
from functrace.core.tree_nodes import Rule, leaf_classes, register, rule_for, sorted_keys

Tree = PyTreeDef
IsLeaf = Callable[[Any], bool] | None


def _descend(items: Iterable[Any], found: list[Any], nodes: list[Node], is_leaf: IsLeaf) -> None:
    """Every jitted call with a container runs this, so the common classes are written out."""
    for x in items:
        kind = type(x)
        if is_leaf and is_leaf(x) or kind in leaf_classes:
            found.append(x)
            nodes.append(None)
        elif kind is dict:
            keys = [*x]
            try:
                keys.sort()
            except TypeError:
                keys = sorted_keys(x)
            for key in keys:
                if type(child := x[key]) in leaf_classes and not is_leaf:
                    found.append(child)
                    nodes.append(None)
                else:
                    _descend((child,), found, nodes, is_leaf)
            nodes.append((dict, keys, len(keys)))
        elif kind is tuple or kind is list:
            _descend(x, found, nodes, is_leaf)
            nodes.append((kind, None, len(x)))
        elif rule := rule_for(kind):
            children, data = rule.split(x)
            _descend(children := tuple(children), found, nodes, is_leaf)
            nodes.append((kind, data, len(children)))
        else:
            found.append(x)
            nodes.append(None)


def flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], Tree]:
    found: list[Any] = []
    nodes: list[Node] = []
    _descend((tree,), found, nodes, is_leaf)
    return found, Tree(nodes, len(found))


def leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def map_leaves(
    function: Callable[..., Any], tree: Any, *others: Any, is_leaf: IsLeaf = None
) -> Any:
    found, structure = flatten(tree, is_leaf)
    rows = zip(found, *map(structure.flatten_up_to, others))
    return structure.unflatten([function(*row) for row in rows])


def leaf_paths(structure: Tree) -> list[str]:
    """The path of each leaf as Python would index it, such as `['layers'][0].weight`."""
    return ["".join(path) for path in structure.paths(step_text)]


def expand_prefix(prefix: Any, structure: Tree) -> list[Any]:
    """One entry of `prefix` for each leaf of `structure`. In a prefix, None is a leaf.

    Raises ValueError if it is not a prefix.
    """
    entries, outline = flatten(prefix, lambda node: node is None)
    if outline.is_leaf():
        return entries * structure.num_leaves
    # A class may take a number among its children for static data, but never a plain object.
    subtrees = outline.flatten_up_to(structure.unflatten([object()] * structure.num_leaves))
    expanded = [entry for entry, subtree in zip(entries, subtrees) for _ in leaves(subtree)]
    if len(expanded) != structure.num_leaves:
        raise ValueError(f"A node of {structure} does not give back the children that it is given.")
    return expanded


def prefix_problems(name: str, prefix: Any, structure: Tree) -> list[str]:
    """A sentence for each place at which `expand_prefix` would fail."""
    outline = flatten(prefix, lambda node: node is None)[1]
    whole = structure.unflatten([_Leaf()] * structure.num_leaves)
    return [f"For {name}{path}: {problem}." for path, problem in outline.mismatches(whole)]


_Leaf = type("a leaf", (), {})


class Partial(functools.partial):  # type: ignore[type-arg]
    """`functools.partial` as a pytree: its arguments are leaves, so it can cross a transform."""

    def __new__(cls, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Partial":
        # functools would merge a nested partial's arguments into ours.
        inner = _Opaque(func) if isinstance(func, functools.partial) else func
        return super().__new__(cls, inner, *args, **kwargs)


@dataclass(frozen=True)
class _Opaque:
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


register(
    Partial,
    Rule(
        lambda partial: ((partial.args, partial.keywords), partial.func),
        lambda func, children: Partial(func, *children[0], **children[1]),
    ),
)

"""Pytrees, on optree. None is an empty node, and dictionaries flatten in sorted key order."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from functrace.core.exiting import usable_until_exit

with usable_until_exit():
    import optree

NAMESPACE = "functrace"
Tree = optree.PyTreeSpec


def _with_sorted_keys(node: Tree) -> Tree:
    if node.type is not dict and node.type is not collections.defaultdict:
        return node
    example: Any = dict.fromkeys(node.entries(), 0)
    if node.type is not dict:
        original: Any = node.unflatten(node.entries())
        example = collections.defaultdict(original.default_factory, example)
    return optree.tree_structure(example)


def in_sorted_order(structure: Tree) -> Tree:
    """An equal structure that rebuilds its dictionaries in sorted key order, as JAX does.

    optree restores the order of insertion, but ignores it when comparing. A function that loops
    over a dictionary would then depend on which of two equal structures it was traced for.
    """
    flat = structure.num_nodes == structure.num_leaves + 1 and structure.type is tuple
    return structure if flat else structure.transform(_with_sorted_keys)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Tree]:
    found, structure = optree.tree_flatten(tree, is_leaf, namespace=NAMESPACE)
    return found, in_sorted_order(structure)


def flatten_call(
    arguments: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Tree]:
    """`flatten` for a hot path. The structure is equal, but remembers the order of dictionaries."""
    return optree.tree_flatten(arguments, is_leaf, namespace=NAMESPACE)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    return optree.tree_leaves(tree, is_leaf, namespace=NAMESPACE)


def map_leaves(
    function: Callable[..., Any],
    tree: Any,
    *others: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    found, structure = flatten(tree, is_leaf)
    rows = zip(found, *map(structure.flatten_up_to, others))
    return structure.unflatten([function(*row) for row in rows])


def leaf_paths(structure: Tree) -> list[str]:
    """The path of each leaf as Python would index it, such as `['layers'][0].weight`."""
    return [accessor.codify("") for accessor in structure.accessors()]


def expand_prefix(prefix: Any, structure: Tree) -> list[Any]:
    """One entry of `prefix` for each leaf of `structure`. In a prefix, None is a leaf.

    Raises ValueError if it is not a prefix.
    """
    entries, outline = flatten(prefix, lambda node: node is None)
    subtrees = outline.flatten_up_to(structure.unflatten([0] * structure.num_leaves))
    return [entry for entry, subtree in zip(entries, subtrees) for _ in leaves(subtree)]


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


optree.register_pytree_node(
    Partial,  # type: ignore[arg-type]
    lambda partial: ((partial.args, partial.keywords), partial.func),  # type: ignore[attr-defined]
    lambda func, children: Partial(func, *children[0], **children[1]),  # type: ignore
    namespace=NAMESPACE,
)

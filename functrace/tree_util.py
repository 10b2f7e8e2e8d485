"""Pytrees: nests of lists, tuples, dictionaries and registered classes, with arrays as leaves.

None is a node with no leaves. `functrace.tree` has these functions under shorter names.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from functrace._tree_nodes import (
    DictKey,
    FlattenedIndexKey,
    GetAttrKey,
    SequenceKey,
    flatten_one_level,
    flatten_one_level_with_keys,
    is_tree_node,
    keystr,
    register_dataclass,
    register_pytree_node,
    register_pytree_node_class,
    register_pytree_with_keys,
    register_pytree_with_keys_class,
    register_static,
)
from functrace.core import trees
from functrace.core.errors import located
from functrace.core.tree_def import PyTreeDef
from functrace.core.trees import Partial

__all__ = [
    "DictKey",
    "FlattenedIndexKey",
    "GetAttrKey",
    "KeyEntry",
    "KeyPath",
    "Partial",
    "PyTreeDef",
    "SequenceKey",
    "all_leaves",
    "flatten_one_level",
    "flatten_one_level_with_keys",
    "is_tree_node",
    "keystr",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "register_pytree_with_keys",
    "register_pytree_with_keys_class",
    "register_static",
    "tree_all",
    "tree_broadcast",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_with_path",
    "tree_reduce",
    "tree_reduce_associative",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
    "treedef_children",
    "treedef_is_leaf",
    "treedef_tuple",
]

KeyEntry = TypeVar("KeyEntry", bound=Hashable)
KeyPath = tuple[KeyEntry, ...]
_IsLeaf = Callable[..., bool] | None
_ABSENT: Any = object()


def tree_flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], PyTreeDef]:
    """The leaves from left to right, and the structure. `is_leaf` can stop the descent.

    Tuples, lists, dicts and registered classes are containers, None is an empty one, and anything
    else is a leaf. A dict is visited in the order of its sorted keys. A container for which
    `is_leaf` returns true counts as a leaf.

    >>> ft.tree.flatten({"b": [1, None], "a": 2})
    ([2, 1], PyTreeDef({'a': *, 'b': [*, None]}))
    """
    return trees.flatten(tree, is_leaf)


def tree_leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves, from left to right.

    A dict is visited in the order of its sorted keys, and None has no leaves. A container for which
    `is_leaf` returns true counts as a leaf.

    >>> ft.tree.leaves({"b": [1, None], "a": 2})
    [2, 1]
    """
    return trees.leaves(tree, is_leaf)


def tree_structure(tree: Any, is_leaf: _IsLeaf = None) -> PyTreeDef:
    """The structure, without the leaves.

    Structures can be compared and hashed. `is_leaf` is as in `tree_flatten`.

    >>> ft.tree.structure({"w": 1, "b": (2, 3)})
    PyTreeDef({'b': (*, *), 'w': *})
    """
    return tree_flatten(tree, is_leaf)[1]


def tree_unflatten(treedef: PyTreeDef, leaves: Iterable[Any]) -> Any:
    """The pytree of structure `treedef` that holds `leaves`: the inverse of `tree_flatten`.

    >>> ft.tree.unflatten(ft.tree.structure({"a": 0, "b": [0, 0]}), [1, 2, 3])
    {'a': 1, 'b': [2, 3]}
    """
    return treedef.unflatten(leaves)


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree`, with `f` applied to each leaf and to what lies at the same place in `rest`.

    Each of `rest` must have the structure of `tree`, but may hold a whole subtree where that has a
    leaf. None is an empty container, so `f` never sees it. A container for which `is_leaf` returns
    true is passed to `f` whole.

    >>> ft.tree.map(lambda x, y: x + y, {"a": 1, "b": [2, 3]}, {"a": 10, "b": [20, 30]})
    {'a': 11, 'b': [22, 33]}
    """
    return trees.map_leaves(f, tree, *rest, is_leaf=is_leaf)


def tree_all(tree: Any, *, is_leaf: _IsLeaf = None) -> bool:
    """Whether every leaf is true. `is_leaf(node)` may mark a container as a leaf."""
    return all(tree_leaves(tree, is_leaf))


def all_leaves(iterable: Iterable[Any], is_leaf: _IsLeaf = None) -> bool:
    """Whether every item is a leaf."""
    return all(trees.flatten(item, is_leaf)[1].is_leaf() for item in iterable)


def tree_reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _ABSENT,
    is_leaf: _IsLeaf = None,
) -> Any:
    """Combine the leaves from left to right.

    `function(total, leaf)` gives the next total. The first is `initializer`, or else the first
    leaf.

    >>> ft.tree.reduce(lambda n, x: n + x.size, [jnp.ones((2, 3)), jnp.ones(4)], 0)
    10
    """
    start = [] if initializer is _ABSENT else [initializer]
    return functools.reduce(function, tree_leaves(tree, is_leaf), *start)


def tree_reduce_associative(
    operation: Callable[[Any, Any], Any],
    tree: Any,
    *,
    identity: Any = _ABSENT,
    is_leaf: _IsLeaf = None,
) -> Any:
    """Combine the leaves by halves. A tree with none gives `identity`.

    `operation(a, b)` must be associative. A long tree then loses less to rounding than in
    `tree_reduce`.
    """

    def combine(leaves: list[Any]) -> Any:
        half = len(leaves) // 2
        return operation(combine(leaves[:half]), combine(leaves[half:])) if half else leaves[0]

    leaves = tree_leaves(tree, is_leaf)
    if not leaves and identity is _ABSENT:
        raise TypeError(located("Cannot reduce a tree that has no leaves.", "Pass identity=..."))
    return combine(leaves) if leaves else identity


def tree_broadcast(prefix_tree: Any, full_tree: Any, is_leaf: _IsLeaf = None) -> Any:
    """`full_tree`, with each leaf replaced by the leaf of `prefix_tree` that lies above it."""
    fill = lambda leaf, subtree: tree_map(lambda _: leaf, subtree)
    return tree_map(fill, prefix_tree, full_tree, is_leaf=is_leaf)


def tree_transpose(
    outer_treedef: PyTreeDef, inner_treedef: PyTreeDef | None, pytree_to_transpose: Any
) -> Any:
    """Turn an outer tree of inner trees inside out. None infers the inner structure.

    `outer_treedef` and `inner_treedef` are the two structures. So a list of dictionaries becomes a
    dictionary of lists.
    """
    leaves, found = tree_flatten(pytree_to_transpose)
    if inner_treedef is None:
        inner_treedef = tree_structure(outer_treedef.flatten_up_to(pytree_to_transpose)[0])
    expected, width = outer_treedef.compose(inner_treedef), inner_treedef.num_leaves
    if found.num_leaves != expected.num_leaves:
        raise TypeError(located(f"tree_transpose expected {expected}, but got {found}."))
    return inner_treedef.unflatten(
        [outer_treedef.unflatten(leaves[i::width]) for i in range(width)]
    )


def treedef_tuple(treedefs: Iterable[PyTreeDef]) -> PyTreeDef:
    """The structure of a tuple whose entries have these structures."""
    entries = list(treedefs)
    nodes = [node for entry in entries for node in entry.nodes]
    return PyTreeDef([*nodes, (tuple, None, len(entries))], nodes.count(None))


def treedef_children(treedef: PyTreeDef) -> list[PyTreeDef]:
    """The structures of the root's children."""
    return treedef.children()


def treedef_is_leaf(treedef: PyTreeDef) -> bool:
    """Whether the root has no children."""
    return treedef.num_nodes == 1


def tree_flatten_with_path(
    tree: Any, is_leaf: _IsLeaf = None, is_leaf_takes_path: bool = False
) -> tuple[list[tuple[Any, Any]], PyTreeDef]:
    """As `tree_flatten`, with (path, leaf) for each leaf. A path is a tuple of keys.

    `is_leaf(node)` may mark a container as a leaf. With `is_leaf_takes_path` it is `is_leaf(path,
    node)`.
    """
    stops: list[bool] = []

    def walk(path: tuple[Any, ...], node: Any) -> Iterator[tuple[Any, Any]]:
        stop = is_leaf and (is_leaf(path, node) if is_leaf_takes_path else is_leaf(node))
        stops.append(bool(stop))
        if stop or not is_tree_node(type(node)):
            yield path, node
            return
        for key, child in flatten_one_level_with_keys(node)[0]:
            yield from walk((*path, key), child)

    pairs, answers = list(walk((), tree)), iter(stops)
    # Flattening meets the nodes in the same order as the walk did.
    return pairs, tree_structure(tree, lambda node: next(answers))


def tree_leaves_with_path(
    tree: Any, is_leaf: _IsLeaf = None, is_leaf_takes_path: bool = False
) -> list[tuple[Any, Any]]:
    """(path, leaf) for each leaf, as from `tree_flatten_with_path`. `keystr` prints a path."""
    return tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)[0]


def tree_map_with_path(
    f: Callable[..., Any],
    tree: Any,
    *rest: Any,
    is_leaf: _IsLeaf = None,
    is_leaf_takes_path: bool = False,
) -> Any:
    """As `tree_map`, with each leaf's path as the first argument of `f`.

    A path is a tuple of keys, which `keystr` prints. `is_leaf` is as in `tree_flatten_with_path`.
    """
    pairs, treedef = tree_flatten_with_path(tree, is_leaf, is_leaf_takes_path)
    rows = zip(pairs, *map(treedef.flatten_up_to, rest))
    return treedef.unflatten([f(*pair, *others) for pair, *others in rows])

"""Arithmetic on pytrees, and looking up a field of an optimizer's state, as in `optax.tree`."""

from collections.abc import Callable, Iterator
from typing import Any

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.optim._norms import flat_leaves, length, weighted_square
from functrace.optim._precision import narrowed, widened
from functrace.tree_util import (
    flatten_one_level_with_keys,
    is_tree_node,
    keystr,
    tree_leaves,
    tree_map,
)

__all__ = ["add", "add_scale", "get", "norm", "scale", "sub", "vdot", "zeros_like"]


def add(tree_x: Any, tree_y: Any, *other_trees: Any) -> Any:
    """The sum of pytrees of one structure, leaf by leaf."""
    return tree_map(lambda x, *others: sum(others, x), tree_x, tree_y, *other_trees)


def sub(tree_x: Any, tree_y: Any) -> Any:
    """`tree_x - tree_y`, leaf by leaf."""
    return tree_map(lambda x, y: x - y, tree_x, tree_y)


def scale(scalar: Any, tree: Any) -> Any:
    """`tree`, with each leaf multiplied by `scalar`."""
    return tree_map(lambda x: scalar * x, tree)


def add_scale(tree_x: Any, scalar: Any, tree_y: Any) -> Any:
    """x + scalar * y, in the types of x."""
    return tree_map(lambda x, y: jnp.asarray(x + scalar * y, jnp.result_type(x)), tree_x, tree_y)


def zeros_like(tree: Any, dtype: Any = None) -> Any:
    """Zeros that are not weakly typed, so that a state made of them keeps its type."""
    return tree_map(lambda x: jnp.zeros_like(x, dtype or jnp.result_type(x)), tree)


def vdot(tree_x: Any, tree_y: Any) -> Array:
    """The inner product of all the leaves together, with `tree_x` conjugated."""
    products = tree_map(jnp.vdot, widened(tree_x), widened(tree_y))
    return narrowed(jnp.asarray(sum(tree_leaves(products))), tree_x, tree_y)


def norm(tree: Any, ord: Any = None, squared: bool = False) -> Array:
    """The norm of all the leaves together. `ord` is 2 (the default), 1 or infinity.

    With `squared`, the result is its square.
    """
    if ord in (None, 2) and squared:
        squares = (weighted_square(1, x).sum() for x in tree_leaves(widened(tree)))
        return narrowed(jnp.asarray(sum(squares)), tree)
    if ord in (None, 2):
        return narrowed(length(flat_leaves(tree), (0,), 1), tree)
    if ord not in (1, "inf", "infinity", jnp.inf):
        raise ValueError(located(f"ord must be 1, 2 or infinity, not {ord!r}."))
    combine = jnp.sum if ord == 1 else jnp.max
    total = combine(jnp.array([combine(jnp.abs(x), initial=0) for x in tree_leaves(tree)]))
    return total**2 if squared else total


def _named(tree: Any, name: str, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if tree is None or not is_tree_node(type(tree)):
        return
    for key, child in flatten_one_level_with_keys(tree)[0]:
        labels = getattr(key, "name", None), getattr(key, "key", None), type(child).__name__
        if name in labels[: 3 if isinstance(child, tuple) else 2]:
            yield (*path, key), child
        yield from _named(child, name, (*path, key))


def get(
    tree: Any, key: str, default: Any = None, filtering: Callable[[Any, Any], bool] | None = None
) -> Any:
    """The one field, dictionary entry or named tuple in `tree` that is called `key`, at any depth.

    If there are several, `filtering(path, value)` must choose one. If there is none, the result is
    `default`.
    """
    found = [pair for pair in _named(tree, key, ()) if filtering is None or filtering(*pair)]
    if len(found) > 1:
        problem = f"{key!r} is at {' and '.join(keystr(path) for path, _ in found)}."
        raise KeyError(located(problem, "Choose one with filtering=."))
    return found[0][1] if found else default

"""The derivative of an integer: a NumPy array of the type float0, which has a shape and no data.

No program holds one. It crosses a transform as an array of booleans, inside a node of the pytree's
structure that turns it back. So it is mapped, sliced and stacked as any other leaf is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.tree_nodes import Rule, register
from functrace.core.types import ArrayType


def is_float0(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == dtypes.float0


@dataclass
class Float0:
    stand_in: np.ndarray


def _restored(_: None, children: Any) -> Any:
    (leaf,) = children
    is_value = hasattr(leaf, "shape") and not isinstance(leaf, ArrayType)
    return np.zeros(leaf.shape, dtypes.float0) if is_value else leaf


register(Float0, Rule(lambda node: ((node.stand_in,), None), _restored))


def _wrapped(tree: Any) -> Any:
    return trees.map_leaves(lambda x: Float0(np.zeros(x.shape, bool)) if is_float0(x) else x, tree)


def flatten_values(tree: Any) -> tuple[list[Any], trees.Tree]:
    """`flatten`, for what enters or leaves a traced function."""
    leaves, structure = trees.flatten(tree)
    return trees.flatten(_wrapped(tree)) if any(map(is_float0, leaves)) else (leaves, structure)


def map_values(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`trees.map_leaves`, for a function that only moves elements about."""
    return trees.map_leaves(function, *map(_wrapped, (tree, *others)))

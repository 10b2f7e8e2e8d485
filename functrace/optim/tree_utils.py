"""The functions of `optim.tree` under their longer names, as in `optax.tree_utils`."""

from typing import Any

from functrace.core.array import Array
from functrace.optim.tree import add as tree_add
from functrace.optim.tree import add_scale as tree_add_scale
from functrace.optim.tree import get as tree_get
from functrace.optim.tree import norm as tree_norm
from functrace.optim.tree import scale as tree_scale
from functrace.optim.tree import sub as tree_sub
from functrace.optim.tree import vdot as tree_vdot
from functrace.optim.tree import zeros_like as tree_zeros_like

__all__ = [
    "tree_add",
    "tree_add_scale",
    "tree_get",
    "tree_l2_norm",
    "tree_norm",
    "tree_scale",
    "tree_sub",
    "tree_vdot",
    "tree_zeros_like",
]


def tree_l2_norm(tree: Any, squared: bool = False) -> Array:
    """The Euclidean norm of all the leaves together, or its square if `squared`."""
    return tree_norm(tree, 2, squared)

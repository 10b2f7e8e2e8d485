"""Sums of squares, which leave the range of a half-precision type long before their roots do."""

from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.tree_util import tree_leaves


def squared_magnitude(x: Any) -> Array:
    x = jnp.asarray(x)
    return x.real**2 + x.imag**2 if x.dtype in dtypes.COMPLEX else x * x


def total_square(tree: Any) -> Array:
    """The sum of |x|² over all the leaves, in float32 for those that are narrower."""
    leaves = map(jnp.asarray, tree_leaves(tree))
    wide = (x.astype(jnp.float32) if x.dtype in dtypes.HALF else x for x in leaves)
    return jnp.asarray(sum(squared_magnitude(x).sum() for x in wide))


def narrowed(value: Array, tree: Any) -> Array:
    """Undo the widening of `total_square(tree)`, for a value that was found from it."""
    dtype = jnp.result_type(0, *tree_leaves(tree))
    return value.astype(dtype) if dtype in dtypes.HALF else value

"""Optimizers compute and accumulate in float32 for parameters of 16 bits.

A running mean in bfloat16 stops moving once a step is under 1/256 of it, and most squared gradients
are out of float16's range.
"""

from typing import Any

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.tree_util import tree_leaves, tree_map


def is_half(x: Any) -> bool:
    return getattr(x, "dtype", None) in dtypes.HALF


def widened(tree: Any) -> Any:
    return tree_map(lambda x: jnp.asarray(x, dtypes.float32) if is_half(x) else x, tree)


def narrowed(value: Any, *operands: Any) -> Any:
    """Undo `widened`, for a value that was computed from these pytrees."""
    leaves = tree_leaves(operands)
    if any(map(is_half, leaves)) and (dtype := jnp.result_type(*leaves)) in dtypes.HALF:
        return jnp.asarray(value, dtype)
    return value


def accumulators(params: Any, dtype: Any = None, value: Any = 0) -> Any:
    """For each leaf an array of `value`, in `dtype` if the user names one."""

    def filled(x: Any) -> Array:
        own = dtypes.float32 if is_half(x) else jnp.result_type(x)
        return jnp.full(jnp.shape(x), value, own if dtype is None else dtype)

    return tree_map(filled, params)

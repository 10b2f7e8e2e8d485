"""Optimizers compute and accumulate in float32 for parameters of 16 bits.

A running mean in bfloat16 stops moving once a step is under 1/256 of it, and most squared gradients
are out of float16's range.
"""

from typing import Any

from functrace import lax
from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.primitives.exponents import scaled, split_exponent
from functrace.tree_util import tree_leaves, tree_map

_GOLDEN = 0x61C88647  # 2**32 over the square of the golden ratio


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


def dithered(value: Any, old: Any, count: Any) -> Any:
    """`narrowed`, for an accumulator that was `old`. It rounds up or down by chance, in proportion
    to nearness, so that steps below the spacing of a 16-bit type still add up."""
    if not is_half(old) or value.dtype != dtypes.float32:
        return narrowed(value, old)
    info, exact = jnp.finfo(old.dtype), lax.stop_gradient(value)
    exponent = jnp.maximum(split_exponent(exact)[1] - 1, info.minexp) - info.nmant
    # Multiples of the golden ratio spread evenly, even while the value stays the same.
    turn = (exact.view(dtypes.uint32) + jnp.asarray(count).astype(dtypes.uint32)) * _GOLDEN
    chance = (turn >> 20).astype(value.dtype) * 2.0**-12
    rounded = scaled(jnp.floor(scaled(exact, -exponent) + chance), exponent)
    return (value + jnp.where(jnp.isfinite(exact), rounded - exact, 0)).astype(old.dtype)


def accumulators(params: Any, dtype: Any = None, value: Any = 0) -> Any:
    """For each leaf an array of `value`, in `dtype` if the user names one."""

    def filled(x: Any) -> Array:
        own = dtypes.float32 if is_half(x) else jnp.result_type(x)
        return jnp.full_like(x, value, own if dtype is None else dtype)

    return tree_map(filled, params)

"""Limits on how the compiler may rearrange a computation."""

import functools
from typing import Any

from functrace.core import trees
from functrace.lax._bodies import leaf_arrays
from functrace.primitives.replicas import varying_like
from functrace.transforms.control_flow.checkpoint import barrier

__all__ = ["depends", "optimization_barrier"]


def optimization_barrier(operand: Any, /) -> Any:
    """`operand`, a pytree, unchanged. All of it is computed before any of the result is used, and
    the compiler neither fuses nor shares work across the barrier."""
    leaves, tree = trees.flatten(operand)
    arrays = leaf_arrays("optimization_barrier", "operand", leaves, tree)
    if not arrays:
        return tree.unflatten([])
    every = functools.reduce(varying_like, arrays)  # in shard_map, all differ if one does
    return tree.unflatten([varying_like(x, every) for x in barrier(*arrays)])


def depends(inputs: Any, dependencies: Any) -> Any:
    """`inputs` unchanged, but not used before `dependencies` have been computed."""
    return optimization_barrier((inputs, dependencies))[0]

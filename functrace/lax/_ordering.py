"""Limits on how the compiler may rearrange a computation."""

import functools
from typing import Any

from functrace.core import trees
from functrace.core.tree_nodes import Rule, register
from functrace.lax._bodies import leaf_arrays
from functrace.primitives.replicas import varying_like
from functrace.transforms.control_flow.callbacks import call_for_effect
from functrace.transforms.control_flow.checkpoint import barrier

__all__ = ["after_all", "create_token", "dce_sink", "depends", "optimization_barrier"]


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


def dce_sink(val: Any, *, prevent_mlir_dce: bool = False) -> None:
    """Have the pytree `val` computed, though nothing uses it. It is handed to the host."""
    call_for_effect(lambda *_: None, trees.leaves(val), {})


class Token:
    """What JAX threads through effects to order them. Here it is an empty pytree."""


register(Token, Rule(lambda token: ((), None), lambda *_: Token()))


def create_token(_: Any = None) -> Token:
    """A token, which orders nothing, as effects always happen in program order."""
    return Token()


def after_all(*operands: Token) -> Token:
    """A token that follows these. See `create_token`."""
    return Token()

"""Policies for `checkpoint`: which intermediate values reverse mode may save.

A policy is called as `policy(primitive, *operand_types, **params)`.
"""

from typing import Any

from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.primitives.barrier import labelled
from functrace.primitives.convolution import conv
from functrace.primitives.matmul import matmul
from functrace.transforms.control_flow.checkpoint import Policy

__all__ = [
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
    "save_any_names_but_these",
    "save_anything_except_these_names",
    "save_from_both_policies",
    "save_only_these_names",
]


def everything_saveable(primitive: Primitive, *types: ArrayType, **params: Any) -> bool:
    """Recompute nothing, as if there were no checkpoint."""
    return True


def nothing_saveable(primitive: Primitive, *types: ArrayType, **params: Any) -> bool:
    """Recompute everything. This is the default."""
    return False


def dots_saveable(primitive: Primitive, *types: ArrayType, **params: Any) -> bool:
    """Save the results of matrix products and convolutions."""
    return primitive is matmul or primitive is conv


def dots_with_no_batch_dims_saveable(
    primitive: Primitive, *types: ArrayType, **params: Any
) -> bool:
    """Save products with weights, but not batched ones such as attention's scores."""
    return primitive is matmul and types[0].ndim == 2


checkpoint_dots = dots_saveable
checkpoint_dots_with_no_batch_dims = dots_with_no_batch_dims_saveable


def save_only_these_names(*names: str) -> Policy:
    """Save the values that `ad_checkpoint.checkpoint_name` gave one of these names."""
    return lambda primitive, *types, **params: primitive is labelled and params["label"] in names


def save_any_names_but_these(*names: str) -> Policy:
    """Save the values that have a name, unless it is one of these."""
    return lambda primitive, *types, **params: (
        primitive is labelled and params["label"] not in names
    )


def save_anything_except_these_names(*names: str) -> Policy:
    """Save any value, named or not, except those with one of these names."""
    listed = save_only_these_names(*names)
    return lambda *args, **params: not listed(*args, **params)


def save_from_both_policies(first: Policy, second: Policy) -> Policy:
    """Save what either policy saves."""
    return lambda *args, **params: first(*args, **params) or second(*args, **params)

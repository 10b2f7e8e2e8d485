"""Checkpoints, and names by which their policies can pick values to save."""

from typing import Any

from functrace import checkpoint_policies
from functrace.core import trees
from functrace.core.conversion import as_array
from functrace.primitives.barrier import labelled
from functrace.transforms.control_flow.checkpoint import checkpoint

__all__ = ["checkpoint", "checkpoint_name", "checkpoint_policies", "remat"]

remat = checkpoint


def checkpoint_name(x: Any, name: str) -> Any:
    """`x`, with a name that `checkpoint_policies.save_only_these_names` can refer to."""
    return trees.map_leaves(lambda leaf: labelled(as_array(leaf), label=name), x)

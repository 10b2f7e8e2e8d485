"""Statements about how values lie on a mesh. None of them changes a value."""

from typing import Any

from functrace.core import trees
from functrace.core.axes import axis_named, checked_axes
from functrace.core.constraints import constrain_tree, hinted
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.meshes import as_names
from functrace.primitives.replicas import varying

__all__ = ["pcast", "pvary", "with_sharding_constraint"]

_CASTS = "varying", "unreduced", "reduced"


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The pytree `x` with these shardings, which may be `PartitionSpec`s of the current mesh."""
    return constrain_tree(x, shardings, "with_sharding_constraint", RuntimeError, hinted)


def pcast(x: Any, axis_name: Any, *, to: str) -> Any:
    """Within `shard_map`, declare `x` "varying", "unreduced" or "reduced" along mesh axes.

    With each of the three, a device has its own value and its own gradient from then on.
    """
    if to not in _CASTS:
        raise ValueError(located(f"pcast's `to` must be one of {_CASTS}, not {to!r}."))
    axes = tuple(axis for axis in map(axis_named, as_names(axis_name)) if axis in checked_axes())
    return trees.map_leaves(lambda leaf: varying(as_array(leaf), axes=axes), x) if axes else x


def pvary(x: Any, axis_name: Any) -> Any:
    """`pcast` to "varying"."""
    return pcast(x, axis_name, to="varying")

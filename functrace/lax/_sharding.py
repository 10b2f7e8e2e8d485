"""Statements about how values lie on a mesh. None of them changes a value."""

from typing import Any

from functrace.core.axes import axis_named
from functrace.core.constraints import constrain_tree
from functrace.core.errors import located
from functrace.core.meshes import as_names

__all__ = ["pcast", "pvary", "with_sharding_constraint"]

_CASTS = "varying", "unreduced", "reduced"


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The pytree `x` with these shardings, which may be `PartitionSpec`s of the current mesh."""
    return constrain_tree(x, shardings, "with_sharding_constraint", RuntimeError)


def pcast(x: Any, axis_name: Any, *, to: str) -> Any:
    """Within `shard_map`, declare `x` "varying", "unreduced" or "reduced" along mesh axes."""
    if to not in _CASTS:
        raise ValueError(located(f"pcast's `to` must be one of {_CASTS}, not {to!r}."))
    for name in as_names(axis_name):
        axis_named(name)
    return x


def pvary(x: Any, axis_name: Any) -> Any:
    """`pcast` to "varying"."""
    return pcast(x, axis_name, to="varying")

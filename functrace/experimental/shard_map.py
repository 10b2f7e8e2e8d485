"""The older spelling of `functrace.shard_map`."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

from functrace.sharding import _shard_map

__all__ = ["shard_map"]


def shard_map(
    f: Callable[..., Any],
    mesh: Any,
    in_specs: Any,
    out_specs: Any,
    check_rep: bool = True,
    auto: Collection[Hashable] = frozenset(),
) -> Any:
    """`functrace.shard_map` over the axes of `mesh` that are not in `auto`."""
    names = {*mesh.axis_names} - {*auto}
    return _shard_map.shard_map(
        f, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=check_rep
    )

"""shard_map: run a function on each device's shard of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from functrace.core import trees
from functrace.core.axes import mapping_over
from functrace.core.constraints import constrain_tree
from functrace.core.errors import located
from functrace.core.meshes import (
    AbstractMesh,
    AxisType,
    Mesh,
    current_mesh,
    refuse_devices,
    require_one_process,
)
from functrace.core.partition_spec import PartitionSpec
from functrace.core.shardings import NamedSharding
from functrace.sharding._meshes import get_abstract_mesh, use_abstract_mesh
from functrace.transforms.wrappers import transform, transform_of


@contextlib.contextmanager
def _manual(mesh: AbstractMesh, names: Collection[Hashable]) -> Iterator[None]:
    """Bind the axes `names`, each of size 1, for collectives."""
    outer = [name for name in get_abstract_mesh().manual_axes if name in mesh.axis_names]
    inner = mesh.update_axis_types(dict.fromkeys([*outer, *names], AxisType.Manual))
    with use_abstract_mesh(inner), contextlib.ExitStack() as bound:
        for name in names:
            bound.enter_context(mapping_over(name, 1, of_devices=True))
        yield


def _shardings(what: str, specs: Any, mesh: Mesh | AbstractMesh, names: Collection[Any]) -> Any:
    def sharding(spec: Any) -> NamedSharding:
        if not isinstance(spec, PartitionSpec):
            raise TypeError(located(f"shard_map's {what} must be PartitionSpecs, not {spec!r}."))
        result = NamedSharding(mesh, spec)
        if not {*sum(spec.names_by_axis(), ())} <= {*names}:
            raise ValueError(located(f"shard_map's {what} has {spec}, but it maps only {names}."))
        return result

    return trees.map_leaves(sharding, specs)


@transform
def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = None,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Any:
    """A function that applies `f` to each device's shard of the arguments. Also a decorator.

    `in_specs` and `out_specs` are prefixes of the arguments and the result, with `PartitionSpec`s
    of `mesh` or of the current one. Collectives in `f` may name its `axis_names`, by default all.
    On one device every result is replicated, so `check_vma` finds no fault.
    """
    if f is None:
        options: dict[str, Any] = {"mesh": mesh, "axis_names": axis_names, "check_vma": check_vma}
        return functools.partial(shard_map, out_specs=out_specs, in_specs=in_specs, **options)
    if not isinstance(mesh, Mesh | AbstractMesh | None):
        raise TypeError(located(f"shard_map needs a Mesh or an AbstractMesh, not {mesh!r}."))
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @transform_of(f)
    def mapped(*args: Any) -> Any:
        if (grid := current_mesh() if mesh is None else mesh).empty:
            raise ValueError(located("shard_map has no mesh.", "Pass one, or call set_mesh first."))
        if grid.size > 1:
            refuse_devices(f"shard_map over {grid}", grid.size)
        require_one_process("shard_map")
        names = [name for name in grid.axis_names if not axis_names or name in axis_names]
        if unknown := {*axis_names} - {*names}:
            raise ValueError(located(f"shard_map's axis_names has {unknown}, which {grid} lacks."))
        given, wanted = (_shardings(*pair, grid, names) for pair in specs.items())
        args = constrain_tree(args, given, "shard_map's in_specs")
        with _manual(grid.abstract_mesh, names):
            result = f(*args)
        return constrain_tree(result, wanted, "shard_map's out_specs")

    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return mapped

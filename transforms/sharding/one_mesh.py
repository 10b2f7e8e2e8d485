"""Choosing the one mesh on which a program runs, where it and its operands name several.

They must list the same devices in the same order, but may cut that list into other axes.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from functrace.core.axes import NamedAxis
from functrace.core.errors import DeviceError, located
from functrace.core.meshes import AbstractMesh, Mesh, as_names, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Equation, Program
from functrace.core.shardings import NamedSharding
from functrace.primitives.sharding import shard_map, sharding_constraint

Grid = Mesh | AbstractMesh


class IncompatibleDevicesError(DeviceError, ValueError):
    """The operands of one program lie on different devices."""


def _mesh_of(equation: Equation) -> Grid | None:
    if equation.primitive is sharding_constraint:
        return equation.params["sharding"].mesh
    return equation.params["mesh"] if equation.primitive is shard_map else None


def meshes_in(program: Program) -> dict[Grid, Equation]:
    """The meshes of several devices that it names. With each, a shard_map if it has one."""

    def find() -> dict[Grid, Equation]:
        found: dict[Grid, Equation] = {}
        for equation in program.equations:
            own = {mesh: equation} if (mesh := _mesh_of(equation)) else {}
            for named in own, *map(meshes_in, equation.bodies()):
                for mesh, user in named.items():
                    if mesh not in found or user.primitive is shard_map:
                        found[mesh] = user
        return found

    has_any = program.uses(sharding_constraint) or program.uses(shard_map)
    return program.derive("meshes", find) if has_any else {}


@functools.lru_cache(maxsize=1024)
def _names_on(names: tuple[Hashable, ...], source: Grid, target: Grid) -> Any:
    """The axes of `target` that order the devices as `names` of `source` do, or None."""
    if source.shape_tuple == target.shape_tuple:
        return names
    places = source.position(names).reshape(target.axis_sizes)
    steps = {
        name: np.take(places, 1, axis).flat[0]
        for axis, (name, size) in enumerate(target.shape_tuple)
        if size > 1
    }
    found = tuple(sorted(filter(steps.get, steps), key=steps.__getitem__, reverse=True))
    return found if np.array_equal(target.position(found), places) else None


def translated(spec: PartitionSpec, source: Grid, target: Grid) -> PartitionSpec | None:
    """The spec of `target` that places an array as `spec` of `source` does, if there is one."""
    entries = [
        entry if entry is PartitionSpec.UNCONSTRAINED else _names_on(names, source, target)
        for entry, names in zip(spec, spec.names_by_axis())
    ]
    return None if None in entries else PartitionSpec(*entries)


def common_mesh(program: Program, given: Sequence[Grid], name: str) -> Grid:
    """The finest of the program's meshes and the `given` ones. It is abstract only if all are."""
    named = meshes_in(program)
    meshes = list(dict.fromkeys([*named, *given]))
    placed = [mesh for mesh in meshes if isinstance(mesh, Mesh)]
    if not placed and (current := mesh_context().concrete).size == meshes[0].size:
        placed = [current]
    first: Any = (placed or meshes)[0]
    for mesh in meshes:
        if (
            mesh.size != first.size
            or isinstance(mesh, Mesh)
            and mesh.flat_devices != first.flat_devices
        ):
            shown = [f"{x} of {list(getattr(x, 'flat_devices', ()))}" for x in (first, mesh)]
            problem = f"{name} got incompatible devices: {shown[0]} and {shown[1]}."
            raise IncompatibleDevicesError(
                located(problem, "Move all to one mesh with device_put.")
            )
    mapped = [mesh for mesh, user in named.items() if user.primitive is shard_map]
    for mesh in sorted([*placed, *meshes], key=lambda x: -sum(n > 1 for n in x.axis_sizes)):
        if all(translated(PartitionSpec(*x.axis_names), x, mesh) is not None for x in mapped):
            if isinstance(mesh, Mesh) or not placed:
                return mesh
            return Mesh(first.devices.reshape(mesh.axis_sizes), mesh.axis_names, mesh.axis_types)
    problem = f"{name} has shard_maps over meshes whose axes cut across each other: {mapped}."
    raise NotImplementedError(located(problem, "Call them from separate jitted functions."))


def on_mesh(program: Program, mesh: Grid, within: Grid | None = None) -> Program:
    """`program`, naming only the axes of `mesh`. Its collectives are `within` a shard_map's."""
    if all(x.shape_tuple == mesh.shape_tuple for x in [*meshes_in(program), within or mesh]):
        return program

    def renamed(equation: Equation) -> Equation:
        own, params = _mesh_of(equation) or within or mesh, dict(equation.params)
        axis = params.get("axis")
        if equation.primitive is sharding_constraint:
            free = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * equation.results[0].type.ndim)
            spec = translated(params["sharding"].spec, own, mesh)
            params["sharding"] = NamedSharding(mesh, free if spec is None else spec)
        elif equation.primitive is shard_map:
            params.update(mesh=mesh, axes=_names_on(params["axes"], own, mesh))
            for side in "in_specs", "out_specs":
                params[side] = tuple(translated(spec, own, mesh) for spec in params[side])
        elif isinstance(axis, NamedAxis) and axis.of_devices:
            params["axis"] = axis._replace(name=_names_on(as_names(axis.name), own, mesh))
        equation = equation._replace(params=params)
        return equation._replace(params=equation.map_bodies(lambda x: on_mesh(x, mesh, own)))

    return Program(program.inputs, tuple(map(renamed, program.equations)), program.outputs)

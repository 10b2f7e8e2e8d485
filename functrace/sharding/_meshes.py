"""Making a mesh, and making it the current one."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from functrace.core.devices import Device, current_device
from functrace.core.errors import located
from functrace.core.meshes import (
    CONTEXT,
    NO_MESH,
    AbstractMesh,
    AxisType,
    AxisTypes,
    Mesh,
    mesh_context,
    refuse_devices,
)
from functrace.core.primitive import state
from functrace.core.settings import config


def device_grid(shape: Sequence[int], devices: Sequence[Device] | None) -> np.ndarray:
    """The first of `devices`, or of all there are, as an array of this shape."""
    listed = list(
        np.ravel(
            np.array(current_device().client.devices() if devices is None else devices, object)
        )
    )
    if (count := math.prod(shape)) > len(listed):
        refuse_devices(f"A mesh of shape {tuple(shape)}", count, len(listed))
    return np.array(listed[:count], object).reshape(shape)


def make_mesh(
    axis_shapes: Sequence[int],
    axis_names: Sequence[str],
    axis_types: AxisTypes = None,
    *,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """A mesh with these sizes and names. Its axes are `Explicit` unless `axis_types` says."""
    types = (AxisType.Explicit,) * len(axis_shapes) if axis_types is None else axis_types
    return Mesh(device_grid(axis_shapes, devices), axis_names, types)


class set_mesh:
    """Make `mesh` current in this thread: from now on, or until the end of a `with` block.

    A bare `PartitionSpec` refers to it, and new arrays go to its device.
    """

    def __init__(self, mesh: Mesh | None) -> None:
        mesh = NO_MESH.concrete if mesh is None else mesh
        if not isinstance(mesh, Mesh):
            raise ValueError(located(f"set_mesh needs a Mesh, not {mesh!r}."))
        if state.trace is not None:
            problem = "set_mesh cannot be used while a function is traced."
            raise ValueError(located(problem, "Call it outside, or use use_abstract_mesh."))
        before = mesh_context()
        self.prev_mesh = before.concrete
        changes: dict[str, Any] = {
            CONTEXT: before._replace(concrete=mesh, abstract=mesh.abstract_mesh)
        }
        if (local := mesh.local_devices) and local[0] is not current_device():
            changes.update(device=local[0].name, device_index=local[0].index)
        self._before = config.swap(changes)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: Any) -> None:
        config.swap(self._before)


def use_abstract_mesh(mesh: AbstractMesh) -> AbstractContextManager[None]:
    """Within a `with` block, make `mesh` the current abstract mesh. It works while tracing."""
    if not isinstance(mesh, AbstractMesh):
        raise ValueError(located(f"use_abstract_mesh needs an AbstractMesh, not {mesh!r}."))
    return config.swapped({CONTEXT: mesh_context()._replace(abstract=mesh)})


def get_mesh() -> Mesh:
    """The mesh of `set_mesh`, or an empty one."""
    return mesh_context().concrete


def get_abstract_mesh() -> AbstractMesh:
    """The axes of the current mesh, or none. Within `shard_map`, those it maps are `Manual`."""
    return mesh_context().abstract

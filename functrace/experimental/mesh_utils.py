"""Arranging devices for a `Mesh`."""

from collections.abc import Sequence

import numpy as np

from functrace.core.devices import Device
from functrace.sharding._meshes import device_grid

__all__ = ["create_device_mesh", "create_hybrid_device_mesh"]


def create_device_mesh(
    mesh_shape: Sequence[int],
    devices: Sequence[Device] | None = None,
    *,
    contiguous_submeshes: bool = False,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """The devices, as an array of this shape. The options only choose among their orders."""
    return device_grid(mesh_shape, devices)


def create_hybrid_device_mesh(
    mesh_shape: Sequence[int],
    dcn_mesh_shape: Sequence[int],
    devices: Sequence[Device] | None = None,
    *,
    process_is_granule: bool = False,
    should_sort_granules_by_key: bool = True,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """As `create_device_mesh`, for `dcn_mesh_shape` groups of `mesh_shape` devices each."""
    return device_grid([a * b for a, b in zip(mesh_shape, dcn_mesh_shape, strict=True)], devices)

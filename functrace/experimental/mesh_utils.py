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
    """`dcn_mesh_shape` blocks of `mesh_shape` devices, with consecutive devices in each block."""
    whole = [a * b for a, b in zip(dcn_mesh_shape, mesh_shape, strict=True)]
    order = np.arange(2 * len(whole)).reshape(2, -1).T.ravel()
    return device_grid([*dcn_mesh_shape, *mesh_shape], devices).transpose(order).reshape(whole)

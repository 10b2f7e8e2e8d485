"""Meshes of devices, and the ways in which arrays lie on them."""

from functrace.core.meshes import AbstractDevice, AbstractMesh, AxisType, Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.shardings import NamedSharding, Sharding, SingleDeviceSharding
from functrace.sharding import _arrays  # noqa: F401  (gives arrays their `sharding` and shards)
from functrace.sharding._constraints import auto_axes, explicit_axes, reshard
from functrace.sharding._meshes import get_abstract_mesh, get_mesh, set_mesh, use_abstract_mesh
from functrace.transforms.sharding.traced_variance import ManualAxisType

__all__ = [
    "AbstractDevice",
    "AbstractMesh",
    "AxisType",
    "ManualAxisType",
    "Mesh",
    "NamedSharding",
    "PartitionSpec",
    "Sharding",
    "SingleDeviceSharding",
    "auto_axes",
    "explicit_axes",
    "get_abstract_mesh",
    "get_mesh",
    "reshard",
    "set_mesh",
    "use_abstract_mesh",
]

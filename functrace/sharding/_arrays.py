"""The shards of an array, and arrays made from shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray
from functrace.core.constraints import as_sharding, assigned, constrained
from functrace.core.conversion import as_array
from functrace.core.devices import Device
from functrace.core.errors import ShapeError, located
from functrace.core.layouts import Format, Layout
from functrace.core.meshes import mesh_context, refuse_devices, require_one_process
from functrace.core.partition_spec import PartitionSpec
from functrace.core.shardings import Index, NamedSharding, Sharding, SingleDeviceSharding
from functrace.core.types import ArrayType


@dataclass(frozen=True, eq=False)
class Shard:
    """The `data` that one device holds, which is `index` of the whole array."""

    device: Device
    index: Index
    replica_id: int
    data: Array


def _sharding(x: ConcreteArray) -> Sharding:
    # A traced function may have named a device on which it did not run.
    if (sharding := assigned(x)) and x.device in sharding.device_set:
        return sharding
    if x.device in (mesh := mesh_context().concrete).local_devices:
        return NamedSharding(mesh, PartitionSpec())
    return SingleDeviceSharding(x.device)


def _shards(x: ConcreteArray) -> list[Shard]:
    data = constrained(x, SingleDeviceSharding(x.device, memory_kind=x.sharding.memory_kind))
    return [Shard(x.device, (slice(None),) * x.ndim, 0, data)]


def _sharding_of_type(type: ArrayType) -> NamedSharding:
    return NamedSharding(mesh_context().abstract, PartitionSpec(*[None] * type.ndim))


_ATTRIBUTES = {
    "sharding": property(_sharding),
    "format": property(lambda x: Format(Layout(range(x.ndim), ()), x.sharding)),
    "addressable_shards": property(_shards),
    "global_shards": property(_shards),
    "addressable_data": lambda x, index: _shards(x)[index].data,
    "is_fully_addressable": True,
    "is_fully_replicated": True,
    "committed": property(lambda x: x.placement is not None),
    "on_device_size_in_bytes": lambda x: x.nbytes,
    "copy_to_host_async": lambda x: None,  # a hint: the copy is made when the values are read
}
for _name, _attribute in _ATTRIBUTES.items():
    setattr(ConcreteArray, _name, _attribute)
ArrayType.sharding = property(_sharding_of_type)


def _required(given: Any, what: str) -> Sharding:
    if (sharding := as_sharding(given, what)) is None:
        raise TypeError(located(f"{what} needs a sharding, not {given!r}."))
    return sharding


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Sharding, arrays: Sequence[Array], *, dtype: Any = None
) -> Array:
    """The array of this `shape` whose shards are `arrays`, one for each device of `sharding`."""
    sharding = _required(sharding, "make_array_from_single_device_arrays")
    if len(arrays) > 1:
        refuse_devices(f"An array of {len(arrays)} shards", len(arrays))
    if len(arrays) != len(sharding.device_set):
        raise ValueError(located(f"{sharding} needs one shard, but there is none."))
    x, wanted = as_array(arrays[0], "A shard"), sharding.shard_shape(shape)
    if x.shape != wanted:
        raise ShapeError(located(f"A shard must have the shape {wanted}, but it is {x.type}."))
    if dtype is not None and x.dtype not in (
        kind := dtypes.resolve(dtype),
        dtypes.canonicalize(kind),
    ):
        raise ValueError(located(f"A shard must have the dtype {kind}, but it is {x.type}."))
    return constrained(x, sharding)


def make_array_from_callback(
    shape: Sequence[int], sharding: Any, data_callback: Callable[[Index], Any], dtype: Any = None
) -> Array:
    """The array of this `shape` whose part `index`, for each device, is `data_callback(index)`."""
    sharding = _required(sharding, "make_array_from_callback")
    arrays = list(map(data_callback, sharding.addressable_devices_indices_map(shape).values()))
    return make_array_from_single_device_arrays(shape, sharding, arrays, dtype=dtype)


def make_array_from_process_local_data(
    sharding: Any, local_data: Any, global_shape: Any = None
) -> Any:
    """A pytree of arrays, given the part of each that this process holds: at present, all."""
    require_one_process("make_array_from_process_local_data")
    leaves, tree = trees.flatten(local_data)
    is_shape = lambda x: x is None or type(x) is tuple and all(type(n) is int for n in x)
    shapes, outline = trees.flatten(global_shape, is_shape)
    # In a list, a shape's tuple would count as a node.
    numbers = trees.expand_prefix(outline.unflatten(range(len(shapes))), tree)
    arrays = []
    for x, own, number in zip(map(as_array, leaves), trees.expand_prefix(sharding, tree), numbers):
        shape = x.shape if shapes[number] is None else shapes[number]
        arrays.append(make_array_from_single_device_arrays(shape, own, [x]))
    return tree.unflatten(arrays)

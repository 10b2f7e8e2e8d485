"""The shards of an array, and arrays made from shards."""

import collections
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.axes import checked_axes
from functrace.core.constraints import as_sharding, assigned, constrained, in_full
from functrace.core.conversion import as_array
from functrace.core.devices import Device
from functrace.core.errors import ShapeError, located
from functrace.core.layouts import Format, Layout
from functrace.core.meshes import Mesh, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import require_concrete
from functrace.core.sharded_array import ShardedArray, bounds_of, index_of, placement_of, shards_of
from functrace.core.shardings import Index, NamedSharding, Sharding, SingleDeviceSharding
from functrace.core.tracing import Tracer, suspended
from functrace.core.types import ArrayType, Shape
from functrace.transforms.sharding.explicit_axes import typeof
from functrace.transforms.sharding.traced_variance import ManualAxisType


@dataclass(frozen=True, eq=False)
class Shard:
    """The `data` that one device holds, which is `index` of the whole array.

    Shards with the same index are numbered by `replica_id`. Another process's has no data.
    """

    device: Device
    index: Index
    replica_id: int
    data: Array | None


def _sharding(x: ConcreteArray) -> Sharding:
    if type(x) is ShardedArray:
        return x.assigned_sharding
    # A traced function may have named a device on which it did not run.
    if (sharding := assigned(x)) and x.device in sharding.device_set:
        return sharding
    # Under `set_mesh`, a new array counts as replicated. Its copies are made when they are needed.
    if x.device in (mesh := mesh_context().concrete).local_devices[:1]:
        return in_full(NamedSharding(mesh, PartitionSpec()), x.ndim)
    return SingleDeviceSharding(x.device)


def _global_shards(x: ConcreteArray) -> list[Shard]:
    sharding, seen = x.sharding, collections.Counter[Any]()
    own = lambda y: constrained(y, SingleDeviceSharding(y.device, memory_kind=sharding.memory_kind))
    with suspended():
        held = {y.device: own(y) for y in shards_of(constrained(x, sharding))}
    shards = []
    for device, index in sharding.devices_indices_map(x.shape).items():
        shards.append(Shard(device, index, seen[bounds_of(index, x.shape)], held.get(device)))
        seen[bounds_of(index, x.shape)] += 1
    return shards


def _shards(x: ConcreteArray) -> list[Shard]:
    return [shard for shard in _global_shards(x) if shard.data is not None]


def _sharding_of_type(type: ArrayType) -> NamedSharding:
    return NamedSharding(mesh_context().abstract, PartitionSpec(*[None] * type.ndim))


_ATTRIBUTES = {
    "sharding": property(_sharding),
    "format": property(lambda x: Format(Layout(range(x.ndim), ()), x.sharding)),
    "addressable_shards": property(_shards),
    "global_shards": property(_global_shards),
    "addressable_data": lambda x, index: _shards(x)[index].data,
    "is_fully_addressable": property(
        lambda x: type(x) is not ShardedArray or x.sharding.is_fully_addressable
    ),
    "is_fully_replicated": property(lambda x: shards_of(x)[0].shape == x.shape),
    "committed": property(lambda x: x.placement is not None),
    "on_device_size_in_bytes": lambda x: sum(shard.nbytes for shard in shards_of(x)),
    "copy_to_host_async": lambda x: None,  # a hint: the copy is made when the values are read
}
for _name, _attribute in _ATTRIBUTES.items():
    setattr(ConcreteArray, _name, _attribute)
ShardedArray.aval = property(typeof)  # type: ignore[assignment,method-assign]
Tracer.aval = property(lambda x: typeof(x) if checked_axes() else x.type)  # type: ignore[assignment,method-assign]
_TYPE_ATTRIBUTES = {
    "sharding": _sharding_of_type,
    "manual_axis_type": lambda type: ManualAxisType(),
    "mat": lambda type: type.manual_axis_type,
    "vma": lambda type: type.manual_axis_type.varying,
}
for _name, _getter in _TYPE_ATTRIBUTES.items():
    setattr(ArrayType, _name, property(_getter))


def _required(given: Any, what: str) -> Sharding:
    if (sharding := as_sharding(given, what)) is None:
        raise TypeError(located(f"{what} needs a sharding, not {given!r}."))
    return sharding


def from_shards(shape: Sequence[int], sharding: Sharding, shards: Sequence[Any]) -> Array:
    """`shards` are for this process's devices, in the sharding's order. They move there."""
    devices, wanted = sharding._addressable_device_assignment, sharding.shard_shape(shape)
    if len(shards) != len(devices) or not devices:
        problem = f"{sharding} has {len(devices)} devices in this process"
        raise ValueError(located(f"{problem}, but there are {len(shards)} shards."))
    arrays = [as_array(x, "A shard") for x in shards]
    for x in arrays:
        if x.shape != wanted or x.dtype != arrays[0].dtype:
            expected = arrays[0].type.with_shape(wanted)
            raise ShapeError(located(f"A shard must have the type {expected}, but it is {x.type}."))
    if sharding.num_devices == 1:
        return constrained(arrays[0], sharding)
    assert isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    placed = [copy.copy(to_device(require_concrete(x), d)) for x, d in zip(arrays, devices)]
    type = arrays[0].type.with_shape(shape)
    return ShardedArray(type, placement_of(sharding.mesh, sharding.spec), placed, sharding)


def _require_dtype(x: Array, dtype: Any) -> Array:
    kind = x.dtype if dtype is None else dtypes.resolve(dtype)
    if x.dtype not in (kind, dtypes.canonicalize(kind)):
        raise ValueError(located(f"A shard must have the dtype {kind}, but it has {x.dtype}."))
    return x


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Sharding, arrays: Sequence[Array], *, dtype: Any = None
) -> Array:
    """The array of this `shape` whose shards are `arrays`, one on each local device of `sharding`.

    Each is the shard of the device that it is on, in whatever order they are listed.
    """
    sharding = _required(sharding, "make_array_from_single_device_arrays")
    devices = sharding._addressable_device_assignment
    if len(arrays) == len(devices) > 1:
        by_device = {x.device: x for x in arrays if type(x) is ConcreteArray}
        if by_device.keys() != set(devices):
            found = [getattr(x, "device", None) for x in arrays]
            problem = f"The shards must be on the devices {list(devices)}, but they are on {found}."
            raise ValueError(located(problem, "Move each with device_put(shard, device)."))
        arrays = [by_device[device] for device in devices]
    return _require_dtype(from_shards(shape, sharding, arrays), dtype)


def make_array_from_callback(
    shape: Sequence[int], sharding: Any, data_callback: Callable[[Index], Any], dtype: Any = None
) -> Array:
    """The array of this `shape` whose part `index`, for each device, is `data_callback(index)`."""
    sharding = _required(sharding, "make_array_from_callback")
    indices = sharding.addressable_devices_indices_map(shape).values()
    distinct = {bounds_of(index, tuple(shape)): index for index in indices}
    parts = {bounds: as_array(data_callback(x), "A shard") for bounds, x in distinct.items()}
    shards = [parts[bounds_of(index, tuple(shape))] for index in indices]
    return _require_dtype(from_shards(shape, sharding, shards), dtype)


def _local_pieces(sharding: Sharding, rank: int) -> list[list[int]]:
    """For each axis, the pieces of it that this process's devices hold."""
    places = [place for x, place in sharding._places(rank).items() if x.local is x]
    return [sorted(set(column)) for column in zip(*places)]


def from_local_parts(data: Any, sharding: Sharding, shape: Shape | None = None) -> Array:
    """`data` has this process's pieces of each axis in order, or the whole of that axis."""
    x = require_concrete(as_array(data))
    counts, held = sharding._pieces(x.ndim), _local_pieces(sharding, x.ndim)
    if shape is None:
        shape = tuple(n * count // len(own) for n, count, own in zip(x.shape, counts, held))
    sizes = sharding.shard_shape(shape)
    choices = [(n, size * len(own)) for n, size, own in zip(shape, sizes, held)]
    if x.ndim != len(shape) or any(n not in allowed for n, allowed in zip(x.shape, choices)):
        problem = f"This process's part of an array of shape {shape} with {sharding}"
        raise ShapeError(located(f"{problem} cannot be a {x.type} array."))
    if sharding.is_fully_addressable:
        return constrained(x, sharding)
    local = {shard.device: shard for shard in shards_of(x)}
    values, shards = None, []
    for device, place in sharding._places(x.ndim).items():
        if device.local is not device:
            continue
        columns = zip(place, held, sizes, x.shape, shape)
        starts = [size * (k if n == m else own.index(k)) for k, own, size, n, m in columns]
        bounds = tuple((start, start + size) for start, size in zip(starts, sizes))
        if type(x) is ShardedArray and (device, bounds) in zip(local, x.placement.bounds(x.shape)):
            shards.append(local[device])
            continue
        values = x.host_value("A transfer") if values is None else values
        part = values[index_of(bounds)].copy()
        shards.append(Constant(part, x.type.with_shape(sizes)))
    return from_shards(shape, sharding, shards)


def to_local_part(x: ShardedArray) -> Array:
    """The shards of this process, as one array on its own block of the mesh."""
    sharding = x.assigned_sharding.update(mesh=x.placement.mesh.local_mesh)
    shape = [n * count for n, count in zip(x.shards[0].shape, sharding._pieces(x.ndim))]
    return from_shards(shape, sharding, x.shards)


def make_array_from_process_local_data(
    sharding: Any, local_data: Any, global_shape: Any = None
) -> Any:
    """A pytree of arrays, given the part of each that this process's devices hold.

    Along each axis, that is their pieces in order. With a `global_shape` it may be the whole axis.
    """
    leaves, tree = trees.flatten(local_data)
    is_shape = lambda x: x is None or type(x) is tuple and all(type(n) is int for n in x)
    shapes, outline = trees.flatten(global_shape, is_shape)
    # In a list, a shape's tuple would count as a node.
    numbers = trees.expand_prefix(outline.unflatten(range(len(shapes))), tree)
    what, given = "make_array_from_process_local_data", trees.expand_prefix(sharding, tree)
    triples = zip(leaves, given, numbers)
    return tree.unflatten(
        [from_local_parts(x, _required(s, what), shapes[k]) for x, s, k in triples]
    )

"""Arrays that lie on several devices, as one shard on each."""

import copy
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from functrace.core import dtypes
from functrace.core.array import ConcreteArray, Constant, to_device
from functrace.core.devices import Device
from functrace.core.errors import DeviceError, located
from functrace.core.meshes import Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.shardings import Index, NamedSharding
from functrace.core.types import ArrayType, Shape

Bounds = tuple[tuple[int, int], ...]


class Placement:
    """A mesh and a spec, however spelled. Interned, so that dispatch compares identities."""

    def __init__(self, mesh: Mesh, names: tuple[tuple[Hashable, ...], ...]) -> None:
        self.mesh, self.spec, self.devices = mesh, PartitionSpec(*names), mesh.local_devices
        self.sharding = NamedSharding(mesh, self.spec)
        self.bounds = functools.lru_cache(maxsize=1024)(self._bounds)

    def _bounds(self, shape: Shape) -> list[Bounds]:
        """The start and the stop along each axis, for each of this process's `devices`."""
        indices = self.sharding.devices_indices_map(shape)
        return [bounds_of(indices[device], shape) for device in self.devices]

    def is_like(self, other: "Placement", shape: Shape) -> bool:
        """Whether both put the same shards on the same devices, whatever their meshes' axes."""
        return _are_alike(self, other, len(shape))

    def __repr__(self) -> str:
        return f"{self.mesh} of the devices {self.mesh.device_ids.ravel().tolist()}"


_interned = functools.cache(Placement)


@functools.lru_cache(maxsize=1024)
def _are_alike(first: Placement, second: Placement, rank: int) -> bool:
    has_order = first.mesh.flat_devices == second.mesh.flat_devices
    return has_order and first.sharding.is_equivalent_to(second.sharding, rank)


def placement_of(mesh: Mesh, spec: PartitionSpec) -> Placement:
    names = spec.names_by_axis()
    while names and not names[-1]:
        names.pop()
    return _interned(mesh, tuple(names))


def bounds_of(index: Index, shape: Shape) -> Bounds:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def index_of(bounds: Bounds) -> tuple[Any, ...]:
    """An index that gives an array, even of a scalar."""
    return *(slice(*ends) for ends in bounds), ...


class ShardedArray(ConcreteArray):
    """An array on a mesh of several devices. `shards` are those on this process's devices."""

    __slots__ = ("placement", "shards")
    placement: Placement  # type: ignore[assignment]

    def __init__(
        self,
        type: ArrayType,
        placement: Placement,
        shards: Sequence[ConcreteArray],
        sharding: NamedSharding | None = None,
    ) -> None:
        """`sharding` is the placement as the user spelled it."""
        self.type, self.placement, self.shards = type, placement, shards
        self.assigned_sharding = sharding or placement.sharding

    @property
    def device(self) -> Any:  # type: ignore[override]
        """Its sharding, as in JAX."""
        return self.assigned_sharding

    def _refuse_one_block(self) -> NoReturn:
        problem = f"This {self.type} array lies on several devices, not in one block of memory."
        remedy = "Use its addressable_shards, or move it to one device with device_put."
        raise BufferError(located(problem, remedy))

    buffer = handle = property(_refuse_one_block)

    def distinct_shards(self) -> dict[Bounds, ConcreteArray]:
        """This process's shards by their places, less the replicas."""
        return dict(zip(self.placement.bounds(self.shape)[::-1], self.shards[::-1]))

    @property
    def is_at_hand(self) -> bool:
        """Whether this process has every element."""
        return sum(x.size for x in self.distinct_shards().values()) >= self.size

    def host_value(self, purpose: str, *, discrete: bool = False) -> np.ndarray:
        if not self.is_at_hand:
            problem = f"{purpose} needs all of a {self.type} array, but other processes hold parts."
            remedy = "Use multihost_utils.process_allgather(x, tiled=True), or addressable_shards."
            raise RuntimeError(located(problem, remedy))
        if self.shards[0].shape == self.shape:
            return self.shards[0].host_value(purpose)
        values = np.empty(self.shape, dtypes.storage(self.dtype))
        for bounds, shard in self.distinct_shards().items():
            values[index_of(bounds)] = shard.host_value(purpose)
        values.flags.writeable = False
        return values

    def is_deleted(self) -> bool:
        return any(shard.is_deleted() for shard in self.shards)

    def delete(self) -> None:
        for shard in self.shards:
            shard.delete()

    def is_ready(self) -> bool:
        return all(shard.is_ready() for shard in self.shards)

    def block_until_ready(self) -> "ShardedArray":
        for shard in self.shards:
            shard.block_until_ready()
        return self

    def devices(self) -> set[Device]:
        return self.placement.sharding.device_set

    def spelled(self, sharding: NamedSharding) -> "ShardedArray":
        """Another object with the same memory, and with an equivalent `sharding`."""
        return ShardedArray(self.type, self.placement, list(map(copy.copy, self.shards)), sharding)

    def __deepcopy__(self, memo: Any) -> "ShardedArray":
        return self.spelled(self.assigned_sharding)

    def __repr__(self) -> str:
        if self.is_deleted() or self.is_at_hand:
            return super().__repr__()
        return f"Array(shape={self.shape}, dtype={self.dtype.name})"

    def __str__(self) -> str:
        return super().__str__() if self.is_at_hand else repr(self)


def shards_of(x: ConcreteArray) -> Sequence[ConcreteArray]:
    """The arrays that hold the memory of `x` in this process."""
    return x.shards if type(x) is ShardedArray else [x]


def distributed(x: ConcreteArray, placement: Placement) -> list[ConcreteArray]:
    """The shards of `x` for `placement`, from what this process holds, without a collective."""
    if not placement.devices:
        raise DeviceError(located(f"This process has no device in {placement}."))
    whole = tuple((0, length) for length in x.shape)
    held: dict[Bounds, Any] = x.distinct_shards() if type(x) is ShardedArray else {whole: x}
    shards, on_host = [], Constant if type(x) is Constant else ConcreteArray
    for device, bounds in zip(placement.devices, placement.bounds(x.shape)):
        if bounds not in held:
            if whole not in held or not held[whole].device.is_host:
                held[whole] = on_host(x.host_value("A transfer"), x.type)
            # A copy, since a view would keep all of the array alive.
            part = np.array(held[whole].buffer[index_of(bounds)], order="C")
            held[bounds] = on_host(part, x.type.with_shape(part.shape))
        moved = to_device(held[bounds], device)
        shards.append(copy.copy(moved) if moved is held[bounds] else moved)
    return shards

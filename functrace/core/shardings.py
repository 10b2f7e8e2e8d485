"""Shardings: which devices hold which elements of an array."""

import abc
import math
from collections.abc import Sequence
from typing import Any

from functrace.core.devices import MEMORY_KINDS, Device
from functrace.core.errors import ShapeError, located
from functrace.core.meshes import AbstractMesh, Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.types import Shape

Index = tuple[slice, ...]


def _checked_memory_kind(kind: str | None) -> str:
    if kind is not None and kind not in MEMORY_KINDS:
        raise ValueError(located(f"memory_kind must be one of {MEMORY_KINDS}, not {kind!r}."))
    return kind or MEMORY_KINDS[0]


class Sharding(abc.ABC):
    """A placement of an array's elements on devices."""

    memory_kind: str | None = MEMORY_KINDS[0]

    @property
    @abc.abstractmethod
    def device_set(self) -> set[Device]: ...

    @property
    def addressable_devices(self) -> set[Device]:
        """Those of its devices that belong to this process."""
        return {device for device in self.device_set if device.local is device}

    @property
    def is_fully_addressable(self) -> bool:
        return self.addressable_devices == self.device_set

    @property
    def has_addressable_devices(self) -> bool:
        return bool(self.addressable_devices)

    @property
    def num_devices(self) -> int:
        return len(self.device_set)

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        return tuple(self.device_set)

    @property
    def _addressable_device_assignment(self) -> tuple[Device, ...]:
        return tuple(device for device in self._device_assignment if device.local is device)

    def _pieces(self, rank: int) -> list[int]:
        """Into how many pieces each axis is cut."""
        return [1] * rank

    def _places(self, rank: int) -> dict[Device, tuple[int, ...]]:
        """Which piece of each axis each device holds."""
        return dict.fromkeys(self._device_assignment, (0,) * rank)

    @property
    def is_fully_replicated(self) -> bool:
        """Whether every device holds the whole array."""
        return True

    def shard_shape(self, global_shape: Sequence[int]) -> Shape:
        """The shape of what one device holds. It raises if the array cannot be split so."""
        pieces = self._pieces(len(global_shape))
        if any(count > 1 and length % count for length, count in zip(global_shape, pieces)):
            problem = f"{self} cuts the axes of the shape {tuple(global_shape)} into {pieces}"
            raise ShapeError(located(f"{problem} pieces, which does not divide them."))
        return tuple(x if count == 1 else x // count for x, count in zip(global_shape, pieces))

    def devices_indices_map(self, global_shape: Sequence[int]) -> dict[Device, Index]:
        """The part of the array that each device holds."""
        sizes, pieces = self.shard_shape(global_shape), self._pieces(len(global_shape))
        part = lambda k, size, count: slice(k * size, (k + 1) * size) if count > 1 else slice(None)
        places = self._places(len(global_shape)).items()
        return {device: tuple(map(part, place, sizes, pieces)) for device, place in places}

    def addressable_devices_indices_map(self, global_shape: Sequence[int]) -> dict[Device, Index]:
        """The same, for this process's devices."""
        indices = self.devices_indices_map(global_shape).items()
        return {device: index for device, index in indices if device.local is device}

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        """Whether both put the same elements of an array with `ndim` axes in the same memory."""
        mine, theirs = ((x._places(ndim), x.memory_kind) for x in (self, other))
        return mine == theirs

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> Any:
        return id(self)


class SingleDeviceSharding(Sharding):
    """The whole array on one device."""

    def __init__(self, device: Device, *, memory_kind: str | None = None) -> None:
        if not isinstance(device, Device):
            raise TypeError(located(f"SingleDeviceSharding needs a device, not {device!r}."))
        self.device, self.memory_kind = device, _checked_memory_kind(memory_kind)

    @property
    def device_set(self) -> set[Device]:
        return {self.device}

    def with_memory_kind(self, kind: str) -> "SingleDeviceSharding":
        """The same placement in another of the device's memories."""
        return SingleDeviceSharding(self.device, memory_kind=kind)

    def _key(self) -> Any:
        return self.device, self.memory_kind

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self.device}, memory_kind={self.memory_kind})"


class NamedSharding(Sharding):
    """An array split over the axes of `mesh` that `spec` names, and repeated over the others."""

    _any_unreduced = False  # until one is, reverse mode need not search its trace for such values

    def __init__(
        self, mesh: Mesh | AbstractMesh, spec: PartitionSpec, *, memory_kind: str | None = None
    ) -> None:
        if not isinstance(mesh, (Mesh, AbstractMesh)) or not isinstance(spec, PartitionSpec):
            problem = f"NamedSharding needs a mesh and a PartitionSpec, not {mesh!r} and {spec!r}."
            raise TypeError(located(problem))
        if spec.reduced:
            # Operations would lose it, and shard_map would then sum inner gradients once too often.
            problem = f"An array cannot be `reduced`, as {spec} asks."
            remedy = "Leave it replicated, and name the reduced axes in shard_map's in_specs."
            raise NotImplementedError(located(problem, remedy))
        names = [*sum(spec.names_by_axis(), ()), *spec.unreduced]
        for name in names:
            if name not in mesh.axis_names:
                raise ValueError(located(f"The axis {name!r} of {spec} is not found in {mesh}."))
            if names.count(name) > 1:
                raise ValueError(located(f"{spec} has duplicate entries for the axis {name!r}."))
        self.mesh, self.spec = mesh, spec
        if spec.unreduced:
            NamedSharding._any_unreduced = True
        is_unplaced = isinstance(mesh, AbstractMesh) and memory_kind is None
        self.memory_kind = None if is_unplaced else _checked_memory_kind(memory_kind)

    @property
    def device_set(self) -> set[Device]:
        return set(self._device_assignment)

    @property
    def _device_assignment(self) -> tuple[Device, ...]:
        if isinstance(self.mesh, AbstractMesh):
            raise ValueError(located(f"{self} has an abstract mesh, and so no devices."))
        return self.mesh.flat_devices

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    def _pieces(self, rank: int) -> list[int]:
        by_axis, sizes = self.spec.names_by_axis(), self.mesh.shape
        if len(by_axis) > rank:
            problem = f"{self.spec} is only valid for values of rank at least {len(by_axis)}"
            raise ShapeError(located(f"{problem}, but this one has {rank} axes."))
        pieces = [math.prod(sizes[name] for name in names) for names in by_axis]
        return pieces + [1] * (rank - len(pieces))

    def _places(self, rank: int) -> dict[Device, tuple[int, ...]]:
        by_axis = self.spec.names_by_axis() + [()] * (len(self._pieces(rank)) - len(self.spec))
        columns = [self.mesh.position(names).ravel().tolist() for names in by_axis]
        devices = enumerate(self._device_assignment)
        return {device: tuple(column[k] for column in columns) for k, device in devices}

    @property
    def is_fully_replicated(self) -> bool:
        return math.prod(self._pieces(len(self.spec))) == 1

    def update(self, **changes: Any) -> "NamedSharding":
        """A copy with another `mesh`, `spec` (which may be a sequence) or `memory_kind`."""
        parts = vars(self) | changes
        if not isinstance(parts["spec"], PartitionSpec):
            parts["spec"] = PartitionSpec(*parts["spec"])
        return NamedSharding(**parts)

    def with_memory_kind(self, kind: str) -> "NamedSharding":
        """The same placement in another of the devices' memories."""
        return self.update(memory_kind=kind)

    def _key(self) -> Any:
        return self.mesh, self.spec, self.memory_kind

    def __repr__(self) -> str:
        memory = f", memory_kind={self.memory_kind}" if self.memory_kind else ""
        return f"NamedSharding(mesh={self.mesh}, spec={self.spec}{memory})"

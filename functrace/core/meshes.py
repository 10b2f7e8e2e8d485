"""Meshes: grids of devices whose axes have names, and the one that is current in a thread."""

import collections
import contextlib
import enum
import functools
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from functrace.core.devices import Device
from functrace.core.errors import located
from functrace.core.settings import config


class AxisType(enum.Enum):
    """Who decides how arrays are split along a mesh axis: the compiler, types, or `shard_map`."""

    Auto = enum.auto()
    Explicit = enum.auto()
    Manual = enum.auto()

    def __repr__(self) -> str:
        return self.name


AxisTypes = AxisType | Sequence[AxisType] | None


def refuse_devices(what: str, count: int, available: int) -> NoReturn:
    problem = f"{what} needs {count} devices, but {available} are available."
    remedy = "Take the size from len(devices()). On the CPU, the setting num_cpu_devices adds some."
    raise ValueError(located(problem, remedy))


def as_names(names: Any) -> tuple[Hashable, ...]:
    """Axis names, given as None, as one name, or as a collection."""
    if isinstance(names, (tuple, list, set, frozenset)):
        return tuple(names)
    return () if names is None else (names,)


class AbstractDevice(NamedTuple):
    """A kind of device."""

    device_kind: str
    num_cores: int | None
    platform: str


class _Grid:
    """The named axes that both kinds of mesh have."""

    def __init__(self, sizes: Sequence[int], names: Any, types: AxisTypes) -> None:
        self.axis_sizes, self.axis_names = tuple(map(operator.index, sizes)), as_names(names)
        count = len(self.axis_sizes)
        if len(self.axis_names) != count or len({*self.axis_names} - {None}) != count:
            problem = f"A mesh of shape {self.axis_sizes} needs {count} different axis names"
            raise ValueError(located(f"{problem}, not {names!r}."))
        given: Any = (AxisType.Auto,) * count if types is None else as_names(types)
        if not all(isinstance(kind, AxisType) for kind in given):
            raise TypeError(located(f"axis_types must be members of AxisType, not {types!r}."))
        if len(given) != count:
            raise ValueError(located(f"The axes {names!r} need one type each, not {types!r}."))
        self.axis_types: tuple[AxisType, ...] = given

    @property
    def shape_tuple(self) -> tuple[tuple[Hashable, int], ...]:
        return tuple(zip(self.axis_names, self.axis_sizes))

    @property
    def shape(self) -> "collections.OrderedDict[Hashable, int]":
        """The size of each axis, by name."""
        return collections.OrderedDict(self.shape_tuple)

    @property
    def size(self) -> int:
        return math.prod(self.axis_sizes) if self.axis_sizes else 0

    @property
    def empty(self) -> bool:
        return self.size == 0

    def position(self, names: Sequence[Hashable]) -> np.ndarray:
        """For each device, its place along the axes `names` taken as one, the first slowest."""
        places, sizes = np.indices(self.axis_sizes), self.shape
        number = np.zeros(self.axis_sizes, int)
        for name in names:
            number = number * sizes[name] + places[self.axis_names.index(name)]
        return number

    def _axes_of(self, kind: AxisType) -> tuple[Hashable, ...]:
        return tuple(name for name, own in zip(self.axis_names, self.axis_types) if own is kind)

    auto_axes = property(lambda self: self._axes_of(AxisType.Auto))
    explicit_axes = property(lambda self: self._axes_of(AxisType.Explicit))
    manual_axes = property(lambda self: self._axes_of(AxisType.Manual))
    are_all_axes_auto = property(lambda self: {*self.axis_types} == {AxisType.Auto})
    are_all_axes_explicit = property(lambda self: {*self.axis_types} == {AxisType.Explicit})
    are_all_axes_manual = property(lambda self: {*self.axis_types} == {AxisType.Manual})

    def _key(self) -> tuple[Any, ...]:
        return self.axis_sizes, self.axis_names, self.axis_types

    def __eq__(self, other: object) -> bool:
        return other is self or type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((self.axis_sizes, self.axis_names))

    def __repr__(self) -> str:
        axes = ", ".join(f"{name!r}: {size}" for name, size in self.shape_tuple) or "()"
        return f"{type(self).__name__}({axes}, axis_types={self.axis_types})"


class AbstractMesh(_Grid):
    """The axes of a mesh without its devices. It may have any size, as it only describes."""

    def __init__(
        self,
        axis_sizes: Sequence[int],
        axis_names: Any,
        axis_types: AxisTypes = None,
        *,
        abstract_device: AbstractDevice | None = None,
    ) -> None:
        super().__init__(axis_sizes, axis_names, axis_types)
        self.abstract_device = abstract_device

    @property
    def abstract_mesh(self) -> "AbstractMesh":
        return self

    def update(
        self, axis_sizes: Any = None, axis_names: Any = None, axis_types: Any = None, **others: Any
    ) -> "AbstractMesh":
        """A copy with the given parts replaced."""
        given = axis_sizes, axis_names, axis_types
        parts = (old if new is None else new for old, new in zip(self._key(), given))
        return AbstractMesh(*parts, **{"abstract_device": self.abstract_device, **others})

    def update_axis_types(self, name_to_type: Mapping[Hashable, AxisType]) -> "AbstractMesh":
        """A copy in which the named axes have other types."""
        if unknown := [name for name in name_to_type if name not in self.axis_names]:
            raise ValueError(located(f"{self} has no axis {unknown[0]!r}."))
        return self.update(axis_types=[*map(name_to_type.get, self.axis_names, self.axis_types)])


class Mesh(_Grid, contextlib.ContextDecorator):
    """An array of `devices`, of this process or of several, with a name for each axis."""

    def __init__(self, devices: Any, axis_names: Any, axis_types: AxisTypes = None) -> None:
        self.devices = np.array(devices, dtype=object)
        self.devices.flags.writeable = False
        super().__init__(self.devices.shape, axis_names, axis_types)
        listed = self.flat_devices
        if not all(isinstance(device, Device) for device in listed):
            raise TypeError(located(f"A mesh is made of devices, not of {devices!r}."))
        if len(set(listed)) < len(listed) or len({device.name for device in listed}) > 1:
            problem = f"A mesh needs different devices of one kind, not {list(listed)}."
            raise ValueError(located(problem))

    @property
    def size(self) -> int:
        return self.devices.size if self.devices.ndim or self.devices[()] is not None else 0

    @functools.cached_property
    def flat_devices(self) -> tuple[Device, ...]:
        return () if self.empty else tuple(self.devices.flat)

    @property
    def local_devices(self) -> list[Device]:
        """Those of this process, in the mesh's order."""
        return [device for device in self.flat_devices if device.local is device]

    @property
    def is_multi_process(self) -> bool:
        return len(self.local_devices) < self.size

    @property
    def local_mesh(self) -> "Mesh":
        """The part that this process has, which must be a block of the whole."""
        if not self.is_multi_process:
            return self
        mine = np.reshape([device.local is device for device in self.flat_devices], self.axis_sizes)
        block = self.devices[np.ix_(*map(np.unique, np.nonzero(mine)))]
        if block.size != mine.sum():
            raise ValueError(located(f"This process's devices are not a block of {self}."))
        return self.update(block)

    @property
    def device_ids(self) -> np.ndarray:
        return np.reshape([device.id for device in self.flat_devices], self.axis_sizes)

    @functools.cached_property
    def abstract_mesh(self) -> AbstractMesh:
        """The same axes, without the devices."""
        kinds = (AbstractDevice(x.device_kind, None, x.platform) for x in self.flat_devices)
        return AbstractMesh(*super()._key(), abstract_device=next(kinds, None))

    def update(self, devices: Any = None, axis_names: Any = None, axis_types: Any = None) -> "Mesh":
        """A copy with the given parts replaced."""
        pairs: Any = (
            (self.devices, devices),
            (self.axis_names, axis_names),
            (self.axis_types, axis_types),
        )
        return Mesh(*(old if new is None else new for old, new in pairs))

    def _key(self) -> tuple[Any, ...]:
        return *super()._key(), *self.flat_devices

    def __enter__(self) -> "Mesh":
        """The older way to give a `PartitionSpec` its mesh. `get_mesh` does not see it."""
        context = mesh_context()
        config.swap({CONTEXT: context._replace(entered=(*context.entered, self))})
        return self

    def __exit__(self, *error: Any) -> None:
        context = mesh_context()
        config.swap({CONTEXT: context._replace(entered=context.entered[:-1])})


class MeshContext(NamedTuple):
    """What `set_mesh`, `use_abstract_mesh` and `with mesh:` have made current."""

    concrete: Mesh
    abstract: AbstractMesh
    entered: tuple[Mesh, ...] = ()

    def __repr__(self) -> str:
        """It is a part of the key of every cached trace."""
        return repr([mesh._key() for mesh in (self.concrete, self.abstract, *self.entered)])


CONTEXT = "mesh_context"
NO_MESH = MeshContext(Mesh(None, ()), AbstractMesh((), ()))


def mesh_context() -> MeshContext:
    return vars(config).get(CONTEXT, NO_MESH)


def current_mesh() -> Mesh | AbstractMesh:
    """The mesh that a bare `PartitionSpec` refers to, with its devices if they are known."""
    concrete, abstract, entered = mesh_context()
    if abstract.empty:
        return entered[-1] if entered else abstract
    return concrete if concrete.abstract_mesh == abstract else abstract

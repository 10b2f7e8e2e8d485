"""Which axes of a mesh split each axis of an array."""

import enum
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from functrace.core.errors import located
from functrace.core.meshes import as_names


class _Choice(enum.Enum):
    UNCONSTRAINED = enum.auto()

    def __repr__(self) -> str:
        return self.name


def _canonical(entry: Any) -> Any:
    if not isinstance(entry, (tuple, list)):
        return entry
    if any(isinstance(name, (tuple, list)) for name in entry):
        raise ValueError(located(f"An entry of a PartitionSpec cannot be nested: {entry!r}."))
    return tuple(entry) if len(entry) > 1 else entry[0] if entry else None


class PartitionSpec:
    """For each axis of an array: None, the name of a mesh axis, or a tuple of such names.

    Axes beyond its length are not split. Along the mesh axes in `unreduced`, each device holds one
    term of a sum; along those in `reduced`, which only `in_specs` of `shard_map` may have, the
    gradient is such a term. It is a leaf of pytrees.
    """

    UNCONSTRAINED = _Choice.UNCONSTRAINED

    def __init__(
        self, *partitions: Any, unreduced: Iterable[Hashable] = (), reduced: Iterable[Hashable] = ()
    ) -> None:
        self.partitions = tuple(map(_canonical, partitions))
        self.unreduced, self.reduced = frozenset(unreduced), frozenset(reduced)

    def names_by_axis(self) -> list[tuple[Hashable, ...]]:
        """The mesh axes that split each axis of the array."""
        return [() if entry is self.UNCONSTRAINED else as_names(entry) for entry in self]

    def update(self, **changes: Any) -> "PartitionSpec":
        """A copy with other `partitions`, `unreduced` or `reduced`."""
        parts = vars(self) | changes
        return PartitionSpec(*parts.pop("partitions"), **parts)

    def index(self, entry: Any) -> int:
        return self.partitions.index(_canonical(entry))

    def count(self, entry: Any) -> int:
        return self.partitions.count(_canonical(entry))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.partitions)

    def __len__(self) -> int:
        return len(self.partitions)

    def __getitem__(self, index: Any) -> Any:
        return self.partitions[index]

    def __add__(self, other: Any) -> "PartitionSpec":
        other = other if isinstance(other, PartitionSpec) else PartitionSpec(*other)
        unreduced, reduced = self.unreduced | other.unreduced, self.reduced | other.reduced
        return PartitionSpec(*self, *other, unreduced=unreduced, reduced=reduced)

    def __radd__(self, other: Any) -> "PartitionSpec":
        return PartitionSpec(*other) + self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PartitionSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.partitions)

    def __repr__(self) -> str:
        sets = [f"{name}={set(x)}" for name in ("unreduced", "reduced") if (x := vars(self)[name])]
        return f"P({', '.join([*map(repr, self), *sets])})" if sets else f"P{self.partitions}"

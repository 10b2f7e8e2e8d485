"""The order of an array's elements in memory. Compiled code always takes and gives row-major."""

import enum
from collections.abc import Sequence
from typing import Any

from functrace.core.errors import located
from functrace.core.shardings import Sharding


class _Choice(enum.Enum):
    AUTO = enum.auto()


class _Record:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in vars(self).items())})"


class Layout(_Record):
    """The axes from the slowest in memory to the fastest. As a request, it is only a hint."""

    AUTO = _Choice.AUTO

    def __init__(
        self,
        major_to_minor: Sequence[int],
        tiling: Sequence[Sequence[int]] | None = None,
        sub_byte_element_size_in_bits: int = 0,
    ) -> None:
        self.major_to_minor = tuple(major_to_minor)
        self.tiling = None if tiling is None else tuple(map(tuple, tiling))
        self.sub_byte_element_size_in_bits = sub_byte_element_size_in_bits

    def update(self, **changes: Any) -> "Layout":
        """A copy with the given parts replaced."""
        return Layout(**vars(self) | changes)


class Format(_Record):
    """A `Layout` with a sharding. It is accepted wherever a sharding is."""

    def __init__(self, layout: Any = None, sharding: Sharding | None = None) -> None:
        if not isinstance(layout, Layout | _Choice | None):
            raise TypeError(located(f"A Format needs a Layout or None, not {layout!r}."))
        if not isinstance(sharding, Sharding | None):
            raise TypeError(located(f"A Format needs a Sharding or None, not {sharding!r}."))
        self.layout, self.sharding = layout, sharding

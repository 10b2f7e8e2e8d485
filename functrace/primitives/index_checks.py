"""The setting `check_indices`: a check of each index before it is clamped, filled or dropped."""

from dataclasses import dataclass
from typing import Any, NoReturn

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.settings import config
from functrace.core.types import Shape
from functrace.primitives.callback import check
from functrace.primitives.indexed import gather
from functrace.primitives.movement import iota, reshaped
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduced


@dataclass(frozen=True)
class _OutOfBounds:
    shape: Shape
    axis: int

    def __call__(self, index: Array) -> NoReturn:
        raise IndexError(
            f"out-of-bounds indexing for array of shape {self.shape}: index {int(index)} is out of "
            f"bounds for axis {self.axis} with size {self.shape[self.axis]}. "
        )


def first_false(holds: Array) -> Array:
    """The position of the first false element of a vector, or else its length."""
    numbers = iota(size=holds.size, dtype=dtypes.int32)
    return reduced(select(holds, like(numbers, holds.size), numbers), "min", [0])


def check_index(index: Any, shape: Shape, axis: int, window: int = 1, *, wrap: bool) -> None:
    """If the setting is on, check that a `window` at each `index` lies within an axis of `shape`.

    With `wrap`, negative indices count from the end.
    """
    if not config.check_indices or not (index := as_array(index)).size:
        return
    index = converted(reshaped(index, (index.size,)), dtypes.int64)
    index = select(index < 0, index + shape[axis], index) if wrap else index
    first = first_false((index >= 0) & (index <= shape[axis] - window))
    failure = _OutOfBounds(tuple(shape), axis)
    check(first == index.size, gather(index, first), function=failure, kind="index")

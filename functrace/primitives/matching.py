"""What a rewrite rule can learn of an array from the equations that made it."""

import math

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX, FLOATING
from functrace.core.rewriting import literal_value, produced_by, producer_of
from functrace.primitives import movement
from functrace.primitives.movement import broadcast_to, reshaped
from functrace.primitives.pointwise import add


def unbroadcast(x: Array) -> Array:
    """The array that `x` repeats, or `x` itself."""
    made = produced_by(x, movement.broadcast)
    return made.operands[0] if made else x


def without_reshape(x: Array) -> Array:
    return made.operands[0] if (made := produced_by(x, movement.reshape)) else x


def is_filled_with(x: Array, number: float) -> bool:
    """Whether every element is this number, with its sign."""
    if (maker := producer_of(x)) and maker is not movement.broadcast:  # the usual case
        return False
    value = literal_value(unbroadcast(x))
    if value is None or x.dtype in COMPLEX or value != number:
        return False
    return x.dtype not in FLOATING or math.copysign(1, value) == math.copysign(1, number)


def counts_along(index: Array, axis: int) -> bool:
    """Whether each element of `index` is its own position along `axis`."""
    source = unbroadcast(index)
    made = produced_by(without_reshape(source), movement.iota)
    if index.shape[axis] == 1:
        return is_filled_with(index, 0) or made is not None and made.params["size"] == 1
    along = (1,) * (index.ndim - source.ndim) + source.shape
    fits = source.size - 1 <= dtypes.limits(index.dtype)[1]
    return made is not None and fits and along[axis] == source.size == index.shape[axis]


def range_along(index: Array, axis: int) -> int | None:
    """The start, if each element of `index` is a constant plus its own position along `axis`."""
    if counts_along(index, axis):
        return 0
    made = produced_by(without_reshape(unbroadcast(index)), add)
    start = literal_value(made.operands[1]) if made else None
    if not made or start is None or int(start) + index.shape[axis] > dtypes.limits(index.dtype)[1]:
        return None
    counter = broadcast_to(reshaped(made.operands[0], unbroadcast(index).shape), index.shape)
    return int(start) if counts_along(counter, axis) else None

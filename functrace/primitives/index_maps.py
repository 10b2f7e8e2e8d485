"""Index maps: which elements of its operands an equation reads for one element of its result.

A point is a tuple of symbolic indices, one for each axis. The caller chooses their representation,
by passing its arithmetic; an index has bounds `low` and `high`, and can be `shifted` by a constant.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from functrace.core.program import Atom, Equation

Point = tuple[Any, ...]
Bound = tuple[int | None, Any, int]  # holds where start <= index < stop; the start may be absent
# Of the reads of data movement, the first whose bounds all hold is the result, which is else zero.
Read = tuple[Atom, Point, Sequence[Bound]]


class Indices(Protocol):
    """The arithmetic of quasi-affine indices. `flatten` gives a point's row-major position."""

    zero: Any

    def combine(self, parts: Iterable[tuple[Any, int]], constant: int = 0) -> Any: ...
    def quotient(self, x: Any, divisor: int) -> Any: ...
    def remainder(self, x: Any, divisor: int) -> Any: ...
    def flatten(self, point: Sequence[Any], shape: Sequence[int]) -> Any: ...
    def unflatten(self, flat: Any, shape: Sequence[int]) -> Point: ...


def operand_reads(indices: Indices, equation: Equation, point: Point) -> list[Read]:
    """The reads of an equation that has an index map, or is pointwise."""
    if index_map := equation.primitive.index_map:
        return index_map(indices, equation, point)
    return broadcast_reads(indices, equation, point)


def broadcast_reads(indices: Indices, equation: Equation, point: Point) -> list[Read]:
    whole, zero = equation.results[0].type.shape, indices.zero
    reads: list[Read] = []
    for x in equation.operands:
        if (shape := x.type.shape) == whole or not shape:
            reads.append((x, point if shape else (), ()))
        else:
            pairs = zip(point[-len(shape) :], shape)
            reads.append((x, tuple([zero if n == 1 else i for i, n in pairs]), ()))
    return reads

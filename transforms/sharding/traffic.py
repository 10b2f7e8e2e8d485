"""The collectives of a per-device program, and the bytes that they send."""

from collections.abc import Iterator
from typing import NamedTuple

from functrace.core.axes import NamedAxis
from functrace.core.errors import Source
from functrace.core.program import Equation, Program
from functrace.core.types import ArrayType
from functrace.primitives.collectives import group_size, over_devices
from functrace.primitives.control import scan, while_

_NAMES = {
    "sum": "all-reduce",
    "max": "all-reduce (max)",
    "min": "all-reduce (min)",
    "gather": "all-gather",
    "scatter": "reduce-scatter",
    "swap": "all-to-all",
    "permute": "permute",
}


def sent_fraction(op: str, members: int) -> float:
    """How many times its operand a device sends, by the algorithms that send least."""
    if op in ("gather", "permute"):
        return members - 1 if op == "gather" else 1
    return (members - 1) / members * (1 if op in ("scatter", "swap") else 2)


class Transfer(NamedTuple):
    """One array in a collective. Those with the same `number` travel together.

    `bytes` is what one device sends each time. It runs `times` times in a call, by the lengths of
    the scans around it, and that again for each pass of a while loop, if it is `in_while`.
    """

    number: int
    kind: str
    axis: NamedAxis
    type: ArrayType
    bytes: int
    times: int
    in_while: bool
    source: Source


def _collectives(
    program: Program, times: int = 1, in_while: bool = False
) -> Iterator[tuple[Equation, int, bool]]:
    for equation in program.equations:
        if equation.primitive is over_devices:
            yield equation, times, in_while
        passes = equation.params["length"] if equation.primitive is scan else 1
        for body in equation.bodies():
            yield from _collectives(body, times * passes, in_while or equation.primitive is while_)


def transfers(program: Program, unmerged: Program) -> tuple[Transfer, ...]:
    """In the order of the program, with every branch. The lines come from before the buckets."""
    sources = {x: e.source for e, _, _ in _collectives(unmerged) for x in e.results}
    found = []
    for number, (equation, times, in_while) in enumerate(_collectives(program), 1):
        axis, pattern = equation.params["axis"], equation.params["pattern"]
        fraction = sent_fraction(pattern.op, group_size(axis, pattern))
        for x, result in zip(equation.operands, equation.results):
            width = max(x.type.dtype.itemsize, 4 * (pattern.op in ("sum", "scatter")))  # as summed
            what = _NAMES[pattern.op], axis, x.type, round(x.type.size * width * fraction)
            found.append(Transfer(number, *what, times, in_while, sources[result]))
    return tuple(found)

"""The collectives of a function on a mesh, by the lines that cause them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from functrace.core.errors import Source
from functrace.core.meshes import as_names

if TYPE_CHECKING:
    from functrace.transforms.sharding.traffic import Transfer


class Collective(NamedTuple):
    """The arrays of one line that one kind of collective sends over the same axes.

    `bytes` and `arrays` are what each device sends in a call, or in a pass if it is `in_while`.
    """

    kind: str
    axes: str
    source: Source
    in_while: bool
    bytes: int
    arrays: int


def by_line(transfers: Sequence["Transfer"]) -> list[Collective]:
    """Most bytes first."""
    totals: dict[tuple[str, str, Source, bool], tuple[int, int]] = {}
    for x in transfers:
        line = Source(x.source.filename, x.source.line, backward=x.source.backward)
        key = x.kind, ", ".join(map(str, as_names(x.axis.name))), line, x.in_while
        sent, arrays = totals.get(key, (0, 0))
        totals[key] = sent + x.bytes * x.times, arrays + x.times
    return sorted((Collective(*key, *sums) for key, sums in totals.items()), key=lambda x: -x.bytes)


def message_count(transfers: Sequence["Transfer"]) -> int:
    """How many collectives a call makes, when those in one bucket count as one."""
    return sum({x.number: x.times for x in transfers}.values())

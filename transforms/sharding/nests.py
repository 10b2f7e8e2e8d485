"""An equation as a nest of loops, whose counters index its operands and results.

To partition the equation is to split a loop, and the indices tell what that asks of each array.
A *choice* is a `Split` whose `dim` is the number of a loop. It is `ragged` if the arrays do not
simply split with the loop, so that devices need elements of their neighbours.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from functrace.core.program import Equation
from functrace.core.types import Shape
from functrace.primitives.index_maps import operand_reads
from functrace.transforms.sharding.layouts import Grid, Layout, Partial, Placement, Split


class Index(NamedTuple):
    """`constant + sum(counter * factor)`. With a `unit`, the digit of that sum of this weight."""

    terms: tuple[tuple[int, int], ...] = ()  # (loop, factor), the slowest loop first
    constant: int = 0
    unit: int = 0
    low: int = 0
    high: int = 0

    def shifted(self, by: int) -> "Index":
        return Index(self.terms, self.constant + by, self.unit, self.low + by, self.high + by)

    def is_counter(self, loop: int) -> bool:
        return self.terms == ((loop, 1),) and not self.constant and not self.unit


class Port(NamedTuple):
    """An operand or a result."""

    shape: Shape
    point: tuple[Index, ...]


@dataclass(eq=False)
class Nest:
    """It is also the arithmetic of indices that an index map asks for.

    `ports` has the operands and then the results. A result that lacks a loop is reduced over it by
    `combine`, together with the operand `start`, if there is one. A split of a loop must repeat
    with a length that divides the loop's `period`. Only `sliding` loops may be ragged.
    """

    extents: list[int] = field(default_factory=list)
    periods: list[int] = field(default_factory=list)
    sliding: set[int] = field(default_factory=set)
    ports: list[Port] = field(default_factory=list)
    operands: int = 0
    combine: str | None = None
    start: int | None = None
    is_costly: bool = False  # it stays split, even where repeating it would send less
    _known: dict[Any, Any] = field(default_factory=dict)

    zero = Index()

    def loop(self, extent: int, *, splits: bool = True, slides: bool = False) -> Index:
        """The counter of a new loop."""
        number = len(self.extents)
        self.extents.append(extent)
        self.periods.append(extent if splits else 1)
        if splits and slides:
            self.sliding.add(number)
        return Index(((number, 1),), high=extent - 1)

    def loops(self, shape: Sequence[int], *, slides: bool = False) -> list[Index]:
        return [self.loop(extent, slides=slides) for extent in shape]

    def indexing(self, shapes: Sequence[Shape], operands: Any, results: Any) -> "Nest":
        """Set the point of each port. An operand whose point is None is needed whole."""
        pairs = zip(shapes, [*operands, *results], strict=True)
        self.ports = [
            Port(shape, tuple(point or [self.zero] * len(shape))) for shape, point in pairs
        ]
        self.operands = len(operands)
        return self

    def keep_whole(self, index: Index) -> Index:
        for loop, _ in index.terms:
            self.periods[loop] = 1
            self.sliding.discard(loop)
        return index

    def sum_of(self, parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
        terms, low, high = [], constant, constant
        for index, factor in parts:
            if factor < 0 or index.unit:
                self.keep_whole(index)
            terms += [(loop, own * factor) for loop, own in index.terms]
            ends = index.low * factor, index.high * factor
            constant, low, high = (
                constant + index.constant * factor,
                low + min(ends),
                high + max(ends),
            )
        return Index(tuple(terms), constant, 0, low, high)

    def placements(self, choice: Split, size: int) -> tuple[Placement, ...] | None:
        """Of each port, if a loop can be split so among `size` members."""
        if (key := (choice, size)) not in self._known:
            self._known[key] = self._find_placements(choice, size)
        return self._known[key]

    def layouts(self, grid: Grid, choices: Layout) -> list[Layout] | None:
        """Of each port, if these choices for the mesh axes go together."""
        if (key := (grid, choices)) not in self._known:
            blank = (None,) * len(self.ports)
            pairs = zip(choices, grid.sizes)
            columns: Any = [self.placements(x, n) if type(x) is Split else blank for x, n in pairs]
            found = None
            if None not in columns:
                found = [tuple(column[k] for column in columns) for k in range(len(blank))]
            fit = found is not None and all(map(grid.is_consistent, [choices, *found]))
            self._known[key] = found if fit else None
        return self._known[key]

    def _find_placements(self, choice: Split, size: int) -> tuple[Placement, ...] | None:
        loop = choice.dim
        if (
            loop not in self.sliding
            if choice.ragged
            else self.periods[loop] % (choice.stride * size)
        ):
            return None
        found: list[Placement] = []
        for port in self.ports:
            dims = [dim for dim, index in enumerate(port.point) if loop in dict(index.terms)]
            place = self._window if choice.ragged else self._digit
            split = next(filter(None, (place(port, dim, choice, size) for dim in dims)), None)
            if dims and not split:
                return None
            found.append(split)
        if self.combine and None in found[self.operands :]:
            # Elements that two devices hold would be counted twice.
            if self.has_halo(choice) and self.extents[loop] != choice.stride * size:
                return None
            for number in range(len(found)):
                if found[number] is None and (number >= self.operands or number == self.start):
                    found[number] = Partial(self.combine)
        return tuple(found)

    def _digit(self, port: Port, dim: int, choice: Split, size: int) -> Split | None:
        """The loop's digit is one of the index too, unless the other terms can carry into it."""
        index = port.point[dim]
        factor, unit = dict(index.terms)[choice.dim], index.unit or 1
        stride, period = factor * choice.stride, factor * choice.stride * size
        below = index.constant % period + stride - factor
        for loop, own in index.terms:
            if loop != choice.dim and (own % period or self.periods[loop] == 1):
                below += own * (self.extents[loop] - 1)
        fits = below < stride and not stride % unit and not unit * port.shape[dim] % period
        return Split(dim, stride // unit) if fits else None

    def _window(self, port: Port, dim: int, choice: Split, size: int) -> Split | None:
        """Windows pay if the array is about as long as the devices' strides, or very short."""
        index, length = port.point[dim], port.shape[dim]
        loop, factor = index.terms[0]
        stride = factor * choice.stride
        is_near = (size - 1) * stride < length <= (size + 1) * stride or 2 * length <= stride
        if loop != choice.dim or index.unit or stride % 1 or not is_near:
            return None
        return Split(dim, int(stride), length != stride * size)

    def has_halo(self, choice: Split) -> bool:
        """Whether a device may read beyond its own part of an operand."""
        loop = choice.dim
        return choice.ragged and any(
            not index.is_counter(loop) or length != self.extents[loop]
            for port in self.ports
            for index, length in zip(port.point, port.shape)
            if loop in dict(index.terms)
        )

    def choice_for(self, number: int, split: Placement, size: int) -> Split | None:
        """The choice, if any, that splits the port `number` in this way."""
        if type(split) is not Split:
            return None
        if (key := (number, split, size)) not in self._known:
            self._known[key] = self._find_choice(number, split, size)
        return self._known[key]

    def _find_choice(self, number: int, split: Split, size: int) -> Split | None:
        index = self.ports[number].point[split.dim]
        stride = split.stride * (index.unit or 1)
        for ragged in False, True:
            for loop, factor in index.terms:
                if factor > 0 and not stride % factor:
                    choice = Split(loop, stride // factor, ragged)
                    if (found := self.placements(choice, size)) and found[number] == split:
                        return choice
        return None

    def block_choices(self, size: int) -> list[Split]:
        """Every way to cut a loop into blocks that leaves no partial result."""
        whole = [(loop, n) for loop, n in enumerate(self.extents) if n and not n % size]
        found = [
            (x, self.placements(x, size)) for loop, n in whole if (x := Split(loop, n // size))
        ]
        return [x for x, ports in found if ports and not any(type(p) is Partial for p in ports)]

    def counterparts(self, number: int, dim: int) -> list[tuple[int, int]]:
        """The (port, dimension) of each result that runs along a dimension of an operand."""
        terms = self.ports[number].point[dim].terms
        return [
            (other, own)
            for other, port in enumerate(self.ports[self.operands :], self.operands)
            for own, index in enumerate(port.point)
            if terms and index.terms and index.terms[0][0] == terms[0][0]
        ]


class _Arithmetic:
    """What an index map computes with. It keeps whole any loop that it cannot follow."""

    zero = Nest.zero

    def __init__(self, nest: Nest) -> None:
        self.nest, self.combine = nest, nest.sum_of

    def quotient(self, x: Index, divisor: int) -> Index:
        return self.nest.keep_whole(x)._replace(low=x.low // divisor, high=x.high // divisor)

    def remainder(self, x: Index, divisor: int) -> Index:
        return self.nest.keep_whole(x)._replace(low=0, high=divisor - 1)

    def flatten(self, point: Sequence[Index], shape: Sequence[int]) -> Index:
        return self.combine((i, math.prod(shape[dim + 1 :])) for dim, i in enumerate(point))

    def unflatten(self, flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
        units = (math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return tuple(flat._replace(unit=unit, low=0, high=n - 1) for unit, n in zip(units, shape))


def shapes_of(equation: Equation) -> list[Shape]:
    return [x.type.shape for x in (*equation.operands, *equation.results)]


def from_index_map(equation: Equation) -> Nest | None:
    """For data movement and pointwise operations: a loop for each axis of the result."""
    nest = Nest()
    point = tuple(nest.loops(equation.results[0].type.shape, slides=True))
    reads = operand_reads(_Arithmetic(nest), equation, point)  # type: ignore[arg-type]
    if len(reads) != len(equation.operands):
        return None
    for _, _, bounds in reads:
        for _, index, stop in bounds:  # they must hold alike on all devices
            for loop, _ in index.terms:
                nest.periods[loop] = math.gcd(nest.periods[loop], index.constant, stop)
    return nest.indexing(shapes_of(equation), [source for _, source, _ in reads], [point])

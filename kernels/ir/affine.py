"""Arithmetic on affine indices, which are simplified as they are built.

Every `Index` made here is canonical: its atoms are in order of creation, and no coefficient is 0.
Floor quotients and remainders by constants become atoms only where they cannot be simplified.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from functrace.kernels.ir.scalar import (
    INDEX,
    Graph,
    Index,
    LoopVar,
    Node,
    Op,
    free_variables,
    new_index,
)

ZERO = Index()
Point = tuple[Index, ...]  # one index for each axis
Result = TypeVar("Result")
_age, _nesting = operator.attrgetter("number"), operator.attrgetter("level", "number")


def index_of(atom: Node) -> Index:
    return new_index((atom.low, ()) if atom.low == atom.high else (0, ((atom, 1),)))


def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """`constant + sum(index * factor)`."""
    terms: dict[Node, int] = {}
    for (own, own_terms), factor in parts:
        constant += own * factor
        for atom, k in own_terms:
            terms[atom] = terms[atom] + k * factor if atom in terms else k * factor
    if len(terms) > 1:
        atoms = sorted(terms, key=_age)
        return new_index((constant, tuple([(x, terms[x]) for x in atoms if terms[x]])))
    return new_index((constant, tuple(terms.items()) if all(terms.values()) else ()))


def variables_of(point: Iterable[Index]) -> frozenset[LoopVar]:
    return free_variables([atom for index in point for atom, _ in index.terms])


def _split(x: Index, divisor: int) -> tuple[Index, Index]:
    """(whole, rest) with x = divisor * whole + rest."""
    whole, rest, low = [], [], x.constant
    for atom, k in x.terms:
        if k % divisor:
            rest.append((atom, k))
            low += k * (atom.low if k > 0 else atom.high)
        else:
            whole.append((atom, k // divisor))
    carried = low // divisor  # leaves the rest at 0 or more, so that C's division will do
    left = x.constant - carried * divisor
    return new_index((carried, tuple(whole))), new_index((left, tuple(rest)))


def _common_factor(x: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """(factor, high, low) with x = factor * high + low, for a factor of `divisor` above low."""
    factors = {math.gcd(k, divisor) for _, k in x.terms} - {1}
    for factor in sorted(factors, reverse=True):
        high, low = _split(x, factor)
        if low.high < factor:
            return factor, high, low
    return None


class Division(NamedTuple):
    op: Op
    dividend: Index
    divisor: int


def _remembered(method: Callable[[Any, Any, Any], Result]) -> Callable[[Any, Any, Any], Result]:
    """For a method of `IndexGraph`. The arrays of a kernel ask for the same few indices."""

    @functools.wraps(method)
    def lookup(graph: "IndexGraph", x: Any, y: Any) -> Result:
        results, key = graph.remembered, (method, x, y)
        if (result := results.get(key)) is None:
            result = results[key] = method(graph, x, y)
        return result

    return lookup


class IndexGraph(Graph):
    """A graph of scalars that also does index arithmetic, as index maps need."""

    zero, combine = ZERO, staticmethod(combine)

    def __init__(self) -> None:
        super().__init__()
        self.divisions: dict[Node, Division] = {}
        self.remembered: dict[Any, Any] = {}
        self._as_nodes: dict[Index, Node] = {}  # most arrays of a kernel share an index

    def forget(self, *, nodes: bool = False) -> None:
        """Free what only makes building quicker; or, once they are of no more use, the `nodes` too.

        The garbage collector would otherwise walk all that several times.
        """
        self.remembered, self._as_nodes, self._constants = {}, {}, {}
        if nodes:
            self.nodes, self.divisions, self.expansions = {}, {}, {}

    def _division(self, op: Op, x: Index, divisor: int) -> Index:
        newest, division = len(self.nodes), Division(op, x, divisor)
        atom = self.apply(op, self.as_node(x), self.const(divisor, INDEX))
        if atom.number <= newest and self.divisions.get(atom) != division:
            self.remembered = {}  # indices that have this atom may now simplify further
        self.divisions[atom] = division
        return index_of(atom)

    def _sole_division(self, x: Index, op: Op) -> Division | None:
        if len(x.terms) == 1 and x.terms[0][1] == 1:
            division = self.divisions.get(x.terms[0][0])
            return division if division and division.op == op else None
        return None

    @_remembered
    def quotient(self, x: Index, divisor: int) -> Index:
        whole, rest = _split(x, divisor)
        if rest.high < divisor:
            return whole
        if common := _common_factor(rest, divisor):
            part = self.quotient(common[1], divisor // common[0])
        elif inner := self._sole_division(rest, Op.QUOT):
            dividend = inner.dividend.shifted(rest.constant * inner.divisor)
            part = self.quotient(dividend, inner.divisor * divisor)
        else:
            part = self._division(Op.QUOT, rest, divisor)
        return combine([(whole, 1), (part, 1)])

    @_remembered
    def remainder(self, x: Index, divisor: int) -> Index:
        _, rest = _split(x, divisor)
        if rest.high < divisor:
            return rest
        if common := _common_factor(rest, divisor):
            factor, high, low = common
            return combine([(self.remainder(high, divisor // factor), factor), (low, 1)])
        inner = self._sole_division(rest, Op.REM)
        if inner and inner.divisor % divisor == 0:
            return self.remainder(inner.dividend.shifted(rest.constant), divisor)
        return self._division(Op.REM, rest, divisor)

    def flatten(self, point: Sequence[Index], shape: Sequence[int]) -> Index:
        """The row-major position of a point."""
        return self._flatten(tuple(point), tuple(shape))

    @_remembered
    def _flatten(self, point: Point, shape: tuple[int, ...]) -> Index:
        parts, stride = [], 1
        for index, length in zip(point[::-1], shape[::-1]):
            parts.append((index, stride))
            stride *= length
        flat = combine(parts)
        while self.divisions and (rejoined := self._rejoin(flat)):
            flat = rejoined
        return flat

    def _rejoin(self, x: Index) -> Index | None:
        """Replace one `c * (y // c) + y % c` by y, or `c * (y // c % d) + y % c` by y % (c * d)."""
        coefficients = dict(x.terms)
        for atom, k in x.terms:
            division = self.divisions.get(atom)
            if division and division.op == Op.REM:
                _, y, c = division
                whole = self.quotient(y, c)
                if all(coefficients.get(a) == j * k * c for a, j in whole.terms):
                    return combine([(x, 1), (index_of(atom), -k), (whole, -k * c), (y, k)])
                for other in (a for a, j in x.terms if j == k * c and a in self.divisions):
                    op, _, d = self.divisions[other]
                    if op == Op.REM and self.remainder(whole, d) == index_of(other):
                        parts = (index_of(atom), -k), (index_of(other), -k * c)
                        return combine([(x, 1), *parts, (self.remainder(y, c * d), k)])
        return None

    def unflatten(self, flat: Index, shape: Sequence[int]) -> Point:
        return self._unflatten(flat, tuple(shape))

    @_remembered
    def _unflatten(self, flat: Index, shape: tuple[int, ...]) -> Point:
        point, stride, size = [], 1, math.prod(shape)
        for length in shape[::-1]:
            index = self.quotient(flat, stride) if length > 1 else ZERO
            stride *= length
            point.append(self.remainder(index, length) if length > 1 and stride < size else index)
        return tuple(point[::-1])

    def as_node(self, x: Index) -> Node:
        return self._as_nodes.get(x) or self._as_nodes.setdefault(x, self._sum(x))

    def _sum(self, x: Index) -> Node:
        """Terms of outer loops are added first, so that their sum moves out of the inner loops."""
        total = None
        for atom, k in sorted(x.terms, key=_depth) if len(x.terms) > 1 else x.terms:
            term = atom if atom.dtype is INDEX else atom.to(INDEX)
            term = term if k == 1 else term * k
            total = term if total is None else total + term
        if total is None:
            return self.const(x.constant, INDEX)
        return total + x.constant if x.constant else total

    def as_index(self, node: Node) -> Index:
        """An integer node's affine form, made canonical."""
        return combine(((index_of(x), k) for x, k in node.affine.terms), node.affine.constant)


def _depth(term: tuple[Node, int]) -> tuple[int, int]:
    return max(map(_nesting, term[0].free), default=(-1, 0))

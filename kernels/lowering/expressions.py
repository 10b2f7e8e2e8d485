"""From array equations to scalar expressions: the value of an array at a symbolic point.

An equation is inlined wherever its result is asked for, and equal expressions become one node. So
any set of equations lowers correctly, and the choice of that set affects only speed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.program import Atom, Equation, Literal, Var
from functrace.kernels.backend import Target
from functrace.kernels.ir.affine import IndexGraph, Point, combine, index_of, variables_of
from functrace.kernels.ir.index_maps import reduced_point
from functrace.kernels.ir.loop import Slot
from functrace.kernels.ir.scalar import Contractible, Index, Load, LoopVar, Node, Op, reachable
from functrace.kernels.lowering.pointwise import POINTWISE, convert, lower_pointwise, reduction_op
from functrace.primitives import movement
from functrace.primitives.index_maps import Bound, broadcast_reads, operand_reads
from functrace.primitives.indexed import gather
from functrace.primitives.reductions import reduce

SHORT_AXIS = 4  # loops this short are unrolled
_MAX_NESTED_UNROLL = 32  # a reduction inside another loop may be unrolled up to this length
MAX_UNROLLED_COPIES = 32  # of a body, over all the loops of one `Range`

# What a variable means: an equation to inline, or a function of the point.
Definitions = Mapping[Var, Equation | Callable[[Point], Node]]
# Yields the operand elements that it needs, is sent each one's node, and returns its own.
Evaluation = Generator[tuple[Atom, Point], Node, Node]
LoopKey = tuple[int, tuple[int, ...], int]  # a `LoopVar`'s (level, position, extent)


def can_inline(equation: Equation) -> bool:
    primitive = equation.primitive
    if primitive.pointwise:
        return primitive.name in POINTWISE
    return primitive.index_map is not None or primitive in (movement.iota, gather, reduce)


class Frame:
    """One program's environment. Variables without a definition are loaded from memory."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self.known: dict[tuple[Atom, Point], Node] = {}  # the elements lowered so far


class Range(NamedTuple):
    """`range(extent)` as loops over `variables`, with one index for each unrolled copy."""

    variables: tuple[LoopVar, ...]
    indices: list[Index]


class Lowering:
    """Builds the expressions of one kernel. `splits` gives the inner length of split loops."""

    def __init__(self, target: Target, splits: dict[LoopKey, int]) -> None:
        self.target, self.splits = target, splits
        self.graph = IndexGraph()
        self.slots: dict[tuple[Var, bool], int] = {}
        self.keys: dict[LoopVar, dict[LoopKey, None]] = {}  # the loops that share each variable
        self._ranges: dict[tuple[int, ...], Range] = {}

    def slot(self, var: Var, *, written: bool) -> int:
        return self.slots.setdefault((var, written), len(self.slots))

    def slot_types(self) -> list[Slot]:
        return [Slot(dtypes.element_type(v.type.dtype), v.type.size, out) for v, out in self.slots]

    def subloops(self, key: LoopKey) -> list[LoopKey]:
        level, position, extent = key
        if key not in self.splits:
            return [key]
        outer = (level, position, extent // self.splits[key])
        return self.subloops(outer) + self.subloops((level, (*position, extent), self.splits[key]))

    def range(
        self,
        level: int,
        extent: int,
        max_unrolled: int = SHORT_AXIS,
        most_copies: int = MAX_UNROLLED_COPIES,
    ) -> Range:
        key = level, extent, max_unrolled, most_copies
        return self._ranges.get(key) or self._ranges.setdefault(key, self._range(*key))

    def _range(self, level: int, extent: int, max_unrolled: int, most_copies: int) -> Range:
        """Within a grid point, each piece of a split loop is one level deeper. So it shares its
        variable, and its work, with the reductions that nest as deeply."""
        keys, copies = self.subloops((level, (), extent)), 1
        is_rolled: list[bool] = []
        for _, _, length in reversed(keys):
            unrolls = length == 1 or length <= max_unrolled and copies * length <= most_copies
            is_rolled.insert(0, not unrolls)
            copies *= length if unrolls else 1
        variables: list[LoopVar] = []
        choices, stride = [], extent
        for key, rolled in zip(keys, is_rolled):
            stride //= key[2] or 1
            if rolled:
                own = (level + len(variables), (), key[2]) if level else key
                variables.append(self.graph.variable(*own))
                self.keys.setdefault(variables[-1], {})[key] = None
            indices = [index_of(variables[-1])] if rolled else map(Index, range(key[2]))
            choices.append([(index, stride) for index in indices])
        return Range(tuple(variables), list(map(combine, itertools.product(*choices))))

    def split_divided_loops(self, roots: Iterable[Node]) -> bool:
        """Record a split of each loop whose variable is under a `//` or `%`. True if any is new.

        The caller then lowers again. Loops start flat, and are split only where an access needs it.
        """
        divisors: dict[LoopVar, set[int]] = {}
        divisions = self.graph.divisions
        for node in reachable(roots) if divisions else ():
            if node in divisions:
                _, dividend, divisor = divisions[node]
                inner = divisions.get(dividend.terms[0][0])
                if len(dividend.terms) == 1 and inner and inner.op == Op.QUOT:
                    dividend, divisor = inner.dividend, inner.divisor * divisor
                for atom, k in dividend.terms:
                    if isinstance(atom, LoopVar) and divisor % k == 0:
                        divisors.setdefault(atom, set()).add(divisor // abs(k))
        before = len(self.splits)
        for variable, sizes in divisors.items():
            own = variable.level, variable.position, variable.extent
            for level, position, extent in self.keys.get(variable, [own]):
                done = 1
                for size in sorted(sizes):
                    if size % done == 0 and extent % size == 0 and done < size < extent:
                        self.splits.setdefault((level, position, extent // done), size // done)
                        done = size
        return len(self.splits) > before

    def value(self, frame: Frame, atom: Atom, point: Point) -> Node:
        """`atom[point]`. An explicit stack keeps long chains of equations from recursing deeply."""
        stack: list[tuple[tuple[Atom, Point], Evaluation]] = []
        request, known = (atom, point), frame.known
        while True:
            node: Any = known.get(request)
            if node is None:
                atom, point = request
                definition: Any = frame.definitions.get(atom) if type(atom) is Var else None
                if type(definition) is Equation:
                    stack.append((request, self._evaluate(definition, point)))
                else:
                    node = definition(point) if definition else self._load(atom, point)
                    known[request] = node
            while stack:
                try:
                    request = stack[-1][1].send(node)
                    break
                except StopIteration as finished:
                    node = known[stack.pop()[0]] = finished.value
            else:
                return node

    def _load(self, atom: Atom, point: Point) -> Node:
        dtype, graph = dtypes.element_type(atom.type.dtype), self.graph
        if isinstance(atom, Literal):
            return graph.const(
                atom.bits[0] if atom.type.dtype in dtypes.NARROW else atom.value, dtype
            )
        index = graph.as_node(graph.flatten(point, atom.type.shape))
        return graph.load(self.slot(atom, written=False), dtype, atom.type.size, index)

    def _evaluate(self, equation: Equation, point: Point) -> Evaluation:
        primitive = equation.primitive
        if primitive.index_map:
            return self._movement(equation, point)
        if primitive.pointwise:
            return self._pointwise(equation, point)
        if primitive is movement.iota:
            return self._iota(equation, point)
        return (self._gather if primitive is gather else self._reduce)(equation, point)

    def _iota(self, equation: Equation, point: Point) -> Evaluation:
        yield from ()
        return convert(self.graph.as_node(point[0]), equation.results[0].type.dtype)

    def _pointwise(self, equation: Equation, point: Point) -> Evaluation:
        name, operands = equation.primitive.name, []
        for x, source, _ in broadcast_reads(self.graph, equation, point):
            operands.append((yield x, source))
        if name == "accumulate" and (operands[0].is_const(0) or operands[1].is_const(0)):
            return operands[operands[0].is_const(0)]
        return lower_pointwise(name, operands, equation.params, self.target.functions)

    def _zero(self, equation: Equation) -> Node:
        return self.graph.const(0, dtypes.element_type(equation.results[0].type.dtype))

    def _all_hold(self, bounds: Sequence[Bound]) -> Node:
        holds = self.graph.const(True, dtypes.bool_)
        for start, index, stop in bounds:
            x = self.graph.as_node(index)
            holds = holds & (x < stop if start is None else (x >= start) & (x < stop))
        return holds

    def _movement(self, equation: Equation, point: Point) -> Evaluation:
        result = None
        for x, source, bounds in reversed(operand_reads(self.graph, equation, point)):
            value = yield x, source
            if bounds:
                value = self._all_hold(bounds).choose(value, result or self._zero(equation))
            result = value
        return result or self._zero(equation)

    def clamp_indices(self, indices: Sequence[Node], shape: Sequence[int]) -> tuple[Point, Node]:
        """Data-dependent indices clamped to `shape`, and whether they were all in bounds."""
        point, valid = [], self.graph.const(True, dtypes.bool_)
        for node, length in zip(indices, shape):
            last = min(length - 1, dtypes.limits(node.dtype)[1])
            inside = (node >= 0) & (node <= last)
            point.append(self.graph.as_index(node.at_least(0).at_most(last)))
            valid = valid & inside
        return tuple(point), valid

    def _gather(self, equation: Equation, point: Point) -> Evaluation:
        x, *indices = equation.operands
        rank, nodes = indices[0].type.ndim, []
        for index in indices:
            nodes.append((yield index, point[:rank]))
        clamped, valid = self.clamp_indices(nodes, x.type.shape)
        return valid.choose((yield x, clamped + point[rank:]), self._zero(equation))

    def reduction_ranges(self, point: Point, extent: int) -> Iterator[Range]:
        """The candidate loops for a reduction, each more unrolled than the one before."""
        level = 1 + max((variable.level for variable in variables_of(point)), default=0)
        yield (rolled := self.range(level, extent))
        unrolled = self.range(level, extent, _MAX_NESTED_UNROLL)
        if level > 1 and unrolled != rolled:
            yield unrolled

    def reduction(self, name: str, variables: Sequence[LoopVar], values: Sequence[Node]) -> Node:
        op = reduction_op(name, values[0].dtype)
        step = functools.partial(self.graph.apply, op)
        if isinstance(values[0], Contractible):  # keep the order: all kernels form the same FMAs
            step = lambda total, term: self.graph.node(Node, op, term.dtype, (total, term))  # type: ignore[assignment]
        total = functools.reduce(step, values)
        for variable in reversed(variables):
            total = self.graph.reduce(op, variable, total)
        return total

    def _reduce(self, equation: Equation, point: Point) -> Evaluation:
        """Unroll so that loads can be hoisted, unless some load depends on every enclosing loop."""
        (x,), axes = equation.operands, equation.params["axes"]
        lengths = [x.type.shape[axis] for axis in axes]
        for variables, indices in self.reduction_ranges(point, math.prod(lengths)):
            values = []
            for index in indices:
                along = self.graph.unflatten(index, lengths)
                values.append((yield x, reduced_point(point, axes, along)))
            if 2 * SHORT_AXIS < math.prod(lengths) <= _MAX_NESTED_UNROLL and variables:
                loops = variables_of(point).union(variables)
                if any(isinstance(node, Load) and loops <= node.free for node in reachable(values)):
                    break
        return self.reduction(equation.params["op"], variables, values)

    def flat_index(self, point: Point, var: Var) -> Node:
        return self.graph.as_node(self.graph.flatten(point, var.type.shape))

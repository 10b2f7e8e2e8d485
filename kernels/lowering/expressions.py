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
from functrace.primitives.index_maps import Bound, operand_reads
from functrace.primitives.indexed import gather
from functrace.primitives.reductions import reduce

SHORT_AXIS = 4  # loops this short are unrolled
_SHORT_NESTED_AXIS = 32
_MAX_COPIES = 32

# What a variable means: an equation to inline, or a function of the point.
Definitions = Mapping[Var, Equation | Callable[[Point], Node]]
# Yields the operand elements that it needs, is sent each one's node, and returns its own.
Evaluation = Generator[tuple[Atom, Point], Node, Node]
LoopKey = tuple[int, tuple[int, ...], int]  # the arguments of `Graph.variable`


def can_inline(equation: Equation) -> bool:
    primitive = equation.primitive
    if primitive.pointwise:
        return primitive.name in POINTWISE
    return primitive.index_map is not None or primitive in (movement.iota, gather, reduce)


class Frame:
    """The variables of one program. Those without a definition are loaded from memory."""

    def __init__(self, definitions: Definitions) -> None:
        self.definitions = definitions
        self.known: dict[tuple[Atom, Point], Node] = {}


class Range(NamedTuple):
    """The numbers below some extent: each of `indices`, for all values of `variables`."""

    variables: tuple[LoopVar, ...]
    indices: list[Index]


class Lowering:
    """Builds the expressions of one kernel. `splits` gives the inner length of split loops."""

    def __init__(self, target: Target, splits: dict[LoopKey, int]) -> None:
        self.target, self.splits = target, splits
        self.graph = IndexGraph()
        self.slots: dict[tuple[Var, bool], int] = {}

    def slot(self, var: Var, *, written: bool) -> int:
        return self.slots.setdefault((var, written), len(self.slots))

    def slot_types(self) -> list[Slot]:
        return [Slot(dtypes.storage(v.type.dtype), v.type.size, out) for v, out in self.slots]

    def factors(self, key: LoopKey) -> list[LoopKey]:
        level, position, extent = key
        if key not in self.splits:
            return [key]
        outer = (level, position, extent // self.splits[key])
        return self.factors(outer) + self.factors((level, (*position, extent), self.splits[key]))

    def range(self, level: int, extent: int, max_unrolled: int = SHORT_AXIS) -> Range:
        variables: list[LoopVar] = []
        choices, stride, copies = [], 1, 1
        for key in reversed(self.factors((level, (), extent))):
            length = key[2]
            if length == 1 or length <= max_unrolled and copies * length <= _MAX_COPIES:
                choices.append([(Index(k), stride) for k in range(length)])
                copies *= length
            else:
                variables.insert(0, self.graph.variable(*key))
                choices.append([(index_of(variables[0]), stride)])
            stride *= length
        return Range(tuple(variables), list(map(combine, itertools.product(*choices[::-1]))))

    def split_divided_loops(self, roots: Iterable[Node]) -> bool:
        """Plan to split each loop whose variable is divided, and say whether there was any.

        Loops start flat, so they end up split only where some access needs it.
        """
        cuts: dict[LoopVar, set[int]] = {}
        divisions = self.graph.divisions
        for node in reachable(roots) if divisions else ():
            if node in divisions:
                _, dividend, divisor = divisions[node]
                inner = divisions.get(dividend.terms[0][0])
                if len(dividend.terms) == 1 and inner and inner.op == Op.QUOT:
                    dividend, divisor = inner.dividend, inner.divisor * divisor
                for atom, k in dividend.terms:
                    if isinstance(atom, LoopVar) and divisor % k == 0:
                        cuts.setdefault(atom, set()).add(divisor // abs(k))
        before = len(self.splits)
        for variable, places in cuts.items():
            level, position, extent, done = variable.level, variable.position, variable.extent, 1
            for place in sorted(places):
                if place % done == 0 and extent % place == 0 and done < place < extent:
                    self.splits.setdefault((level, position, extent // done), place // done)
                    done = place
        return len(self.splits) > before

    def value(self, frame: Frame, atom: Atom, point: Point) -> Node:
        """One element. Long chains of equations need no deep recursion."""
        stack: list[tuple[tuple[Atom, Point], Evaluation]] = []
        request, known = (atom, point), frame.known
        while True:
            node: Any = known.get(request)
            if node is None:
                atom, point = request
                definition = frame.definitions.get(atom) if isinstance(atom, Var) else None
                if isinstance(definition, Equation):
                    stack.append((request, self._evaluate(definition, point)))
                else:
                    node = definition(point) if definition else self._fetch(atom, point)
                    known[request] = node
            while stack:
                try:
                    request = stack[-1][1].send(node)
                    break
                except StopIteration as finished:
                    node = known[stack.pop()[0]] = finished.value
            else:
                return node

    def _fetch(self, atom: Atom, point: Point) -> Node:
        dtype, graph = dtypes.storage(atom.type.dtype), self.graph
        if isinstance(atom, Literal):
            return graph.const(atom.value, dtype)
        index = graph.as_node(graph.flatten(point, atom.type.shape))
        return graph.load(self.slot(atom, written=False), dtype, atom.type.size, index)

    def _evaluate(self, equation: Equation, point: Point) -> Evaluation:
        primitive, result = equation.primitive, equation.results[0].type
        if primitive.index_map:
            return (yield from self._moved(equation, point))
        if primitive.pointwise:
            operands = []
            for x, source, _ in operand_reads(self.graph, equation, point):
                operands.append((yield x, source))
            if primitive.name == "accumulate" and any(x.is_const(0) for x in operands):
                return operands[operands[0].is_const(0)]
            return lower_pointwise(primitive.name, operands, equation.params, self.target.functions)
        if primitive is movement.iota:
            return convert(self.graph.as_node(point[0]), result.dtype)
        return (yield from (self._gather if primitive is gather else self._reduce)(equation, point))

    def _zero(self, equation: Equation) -> Node:
        return self.graph.const(0, dtypes.storage(equation.results[0].type.dtype))

    def _all_hold(self, bounds: Sequence[Bound]) -> Node:
        holds = self.graph.const(True, dtypes.bool_)
        for start, index, stop in bounds:
            x = self.graph.as_node(index)
            holds = holds & (x < stop if start is None else (x >= start) & (x < stop))
        return holds

    def _moved(self, equation: Equation, point: Point) -> Evaluation:
        result = None
        for x, source, bounds in reversed(operand_reads(self.graph, equation, point)):
            value = yield x, source
            if bounds:
                value = self._all_hold(bounds).choose(value, result or self._zero(equation))
            result = value
        return result or self._zero(equation)

    def place(self, indices: Sequence[Node], shape: Sequence[int]) -> tuple[Point, Node]:
        """Indices from data as a point that is surely inside `shape`, and whether they were."""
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
        place, valid = self.place(nodes, x.type.shape)
        return valid.choose((yield x, place + point[rank:]), self._zero(equation))

    def reduction_ranges(self, point: Point, extent: int) -> Iterator[Range]:
        """The ways to walk a reduction, each more unrolled than the one before."""
        level = 1 + max((variable.level for variable in variables_of(point)), default=0)
        yield (rolled := self.range(level, extent))
        unrolled = self.range(level, extent, _SHORT_NESTED_AXIS)
        if level > 1 and unrolled != rolled:
            yield unrolled

    def reduced(self, name: str, variables: Sequence[LoopVar], values: Sequence[Node]) -> Node:
        op = reduction_op(name, values[0].dtype)
        step = functools.partial(self.graph.apply, op)
        if isinstance(values[0], Contractible):  # keep the order, so that all kernels fuse alike
            step = lambda total, term: self.graph.node(Node, op, term.dtype, (total, term))  # type: ignore[assignment]
        total = functools.reduce(step, values)
        for variable in reversed(variables):
            total = self.graph.reduce(op, variable, total)
        return total

    def _reduce(self, equation: Equation, point: Point) -> Evaluation:
        """Unrolling lets loads move out of the loops around, unless they vary with all of those."""
        (x,), axes = equation.operands, equation.params["axes"]
        lengths = [x.type.shape[axis] for axis in axes]
        for variables, indices in self.reduction_ranges(point, math.prod(lengths)):
            values = []
            for index in indices:
                along = self.graph.unflatten(index, lengths)
                values.append((yield x, reduced_point(point, axes, along)))
            if 2 * SHORT_AXIS < math.prod(lengths) <= _SHORT_NESTED_AXIS and variables:
                loops = variables_of(point).union(variables)
                if any(isinstance(node, Load) and loops <= node.free for node in reachable(values)):
                    break
        return self.reduced(equation.params["op"], variables, values)

    def position(self, point: Point, var: Var) -> Node:
        return self.graph.as_node(self.graph.flatten(point, var.type.shape))

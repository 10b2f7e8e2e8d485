"""A program as a graph that can be walked both ways, with its bodies opened.

A *link* is a node without an equation. It says that its operands and results are the same data, as
the start, the body's input, the body's output and the result of a loop's carry are. So layouts pass
through loops, branches and barriers as they do through any other node.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from functrace.core.array import Array
from functrace.core.errors import Source, origin
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Atom, Equation, Literal, Program, Var, needed_equations
from functrace.core.tracing import constant, interpret, suspended
from functrace.core.types import ArrayType
from functrace.primitives import movement
from functrace.primitives.barrier import barrier
from functrace.primitives.collectives import over_devices
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.sharding import Inspection, shard_map, sharding_constraint
from functrace.transforms.sharding.layouts import Grid, Layout, Split
from functrace.transforms.sharding.nests import Nest
from functrace.transforms.sharding.rules import nest_of
from functrace.transforms.simplify.driver import simplify

# Each reader gets its own copy of these, so that it is their source that is sent, and only once.
_VIEWS = movement.reshape, movement.transpose, movement.broadcast, movement.iota
_MEMBERWISE = "sum", "max", "min", "permute"  # collectives that keep each element in its place
_PASSES = 8  # a guess, for a while loop
# A loop may hold an array of so many bytes whole, to send it once and not in every pass. Larger
# ones are most likely split because a device has no room for them all.
_MAX_KEPT_WHOLE = 1 << 23


@dataclass(eq=False)
class Value:
    """`layout` is what propagation proposes, and `made` is how its producer gives it.

    An `everywhere` value can be had in any layout without sending anything. It is computed `times`
    times in a call. `demands` counts the layouts that its readers want, through any views.
    """

    type: ArrayType
    layout: Layout
    made: Layout
    times: int
    producer: "Node | None" = None
    literal: Array | None = None
    is_pinned: bool = False
    everywhere: bool = False
    readers: list["Use"] = field(default_factory=list)
    demands: collections.Counter[Layout] = field(default_factory=collections.Counter)

    def sources(self) -> Iterator["Node"]:
        """The views that it comes through, which leave any sending to their source."""
        x = self
        while not x.everywhere and (node := x.producer) and node.is_view:
            yield node
            x = node.operands[0].value


@dataclass(eq=False)
class Use:
    """A value, as an operand of `node` or as an output, and the layout that it is wanted in."""

    value: Value
    layout: Layout
    node: "Node | None" = None


@dataclass(eq=False)
class Node:
    """`choices` has the split of a loop, or None, for each mesh axis. Some may be `forced`.

    The `role` of a link is "carry", "stack" or "merge", if it is one of those. The link of a
    loop's small invariant counts as a view.
    """

    nest: Nest
    operands: list[Use]
    results: list[Value]
    choices: Layout
    position: int
    source: Source | None
    equation: Equation | None = None
    role: str = ""
    forced: dict[int, Split | None] = field(default_factory=dict)
    counting: Mapping[int, int] = field(default_factory=dict)
    passes_sums: Collection[int] = ()  # the mesh axes, for a constraint that allows partial sums
    is_view: bool = False
    follows_readers: bool = False  # it is computed in whatever layout they want

    @property
    def values(self) -> list[Value]:
        """One for each port of the nest."""
        return [*(use.value for use in self.operands), *self.results]

    def allows(self, choice: Split) -> bool:
        """A loop that is split by force is split by nothing else."""
        return all(not x or x.dim != choice.dim for x in self.forced.values())


@dataclass(eq=False)
class Body:
    """`manual` has the mesh axes along which it is already a program for one device."""

    times: int
    manual: frozenset[int]
    inputs: list[Value] = field(default_factory=list)
    steps: list["Node | Call"] = field(default_factory=list)
    outputs: list[Use] = field(default_factory=list)


@dataclass(eq=False)
class Call:
    """An equation whose operands, bodies and results are joined by links."""

    equation: Equation
    operands: list[Use]
    bodies: list[Body]
    results: list[Value]


def _counted_axis(program: Program, producers: Mapping[Any, Equation], index: Atom) -> int | None:
    """The axis, if any, along which each element of `index` is known to be its own position."""
    made = producers.get(index)
    source = made.operands[0] if made and made.primitive is movement.broadcast else index
    shape = (1,) * (index.type.ndim - source.type.ndim) + source.type.shape
    if source.type.size < 2 or source.type.size not in shape:
        return None
    seen, pending = set(), [source]
    while pending:
        if type(x := pending.pop()) is Var and x not in seen:
            seen.add(x)
            made = producers.get(x)
            if not made or not (made.primitive.pointwise or made.primitive in (*_VIEWS, constant)):
                return None
            pending += made.operands
    needed, _ = needed_equations(program.equations, [source], effects=False)
    with suspended():
        (values,) = interpret(Program((), tuple(needed), (source,)), [])
    counts = np.array_equal(np.ravel(values.host_value("An index")), np.arange(source.type.size))
    return shape.index(source.type.size) if counts else None


class Graph:
    """`nodes` has those of all bodies, in the order of the program."""

    def __init__(
        self,
        program: Program,
        grid: Grid,
        inputs: Sequence[PartitionSpec | None],
        outputs: Sequence[PartitionSpec | None],
        memo: dict[Any, Any],
    ) -> None:
        """`memo` keeps what is the same in every graph of this program."""
        self.grid, self.memo, self.nodes, self.values = grid, memo, list[Node](), list[Value]()
        self.inspections: list[tuple[Inspection, Value]] = []
        self.main = main = Body(1, frozenset())
        given = [self.value(type, main) for type in program.input_types]
        for x, spec in zip(given, inputs, strict=True):
            x.layout = x.made = grid.layout_of(spec or PartitionSpec(), x.type.shape)
            x.is_pinned, x.everywhere = True, not any(x.layout)
        for x, spec in zip(self.fill(main, program, given), outputs, strict=True):
            if spec is not None:
                x = self.constrain(main, x, spec, x.producer.source if x.producer else None)
            main.outputs.append(self.use(x))

    def value(self, type: ArrayType, body: Body) -> Value:
        self.values.append(Value(type, self.grid.whole, self.grid.whole, body.times))
        self.values[-1].everywhere = not type.ndim
        return self.values[-1]

    def use(self, value: Value, node: Node | None = None) -> Use:
        value.readers.append(use := Use(value, self.grid.whole, node))
        return use

    def node(
        self, nest: Nest, operands: Iterable[Value], results: list[Value], **more: Any
    ) -> Node:
        node = Node(nest, [], results, self.grid.whole, len(self.nodes), origin.source, **more)
        node.operands += [self.use(x, node) for x in operands]
        for x in results:
            x.producer = node
        self.nodes.append(node)
        return node

    def follow_if_free(self, node: Node) -> None:
        if all(use.value.everywhere for use in node.operands):
            node.follows_readers = True
            for x in node.results:
                x.everywhere = True

    def fill(self, body: Body, program: Program, inputs: list[Value]) -> list[Value]:
        """Add the steps of `program` to `body`, and return its outputs."""
        body.inputs = inputs
        values: dict[Atom, Value] = dict(zip(program.inputs, inputs))
        producers, outer = program.producers(), origin.source

        def read(atom: Atom) -> Value:
            views = []
            while type(atom) is not Literal and atom not in values:
                views.append(producers[atom])
                if not views[-1].operands:
                    break
                (atom,) = views[-1].operands
            found = [values[atom]] if atom in values else []
            if type(atom) is Literal:
                found = [self.value(atom.type, body)]
                found[0].literal = atom.array
            for view in reversed(views):
                origin.source = view.source
                found = self.operation(body, view, found, {})
            return found[0]

        try:
            for equation in program.equations:
                if equation.primitive not in _VIEWS:
                    operands, origin.source = list(map(read, equation.operands)), equation.source
                    counting = self.counting(program, producers, equation)
                    opened = self.opened(body, equation, operands)
                    if opened is None:
                        opened = self.operation(body, equation, operands, counting)
                    values.update(zip(equation.results, opened))
            return list(map(read, program.outputs))
        finally:
            origin.source = outer

    def counting(self, program: Program, producers: Any, equation: Equation) -> dict[int, int]:
        """The indices of a gather or scatter that run along a whole axis of its array."""
        if equation.primitive not in (gather, scatter):
            return {}
        found: dict[int, int] = {}
        indices = equation.operands[1 + (equation.primitive is scatter) :]
        for number, (index, length) in enumerate(zip(indices, equation.operands[0].type.shape)):
            if length in index.type.shape and index not in self.memo:
                self.memo[index] = _counted_axis(program, producers, index)
            axis = self.memo.get(index)
            if axis is not None and index.type.shape[axis] == length and axis not in found.values():
                found[number] = axis
        return found

    def operation(
        self, body: Body, equation: Equation, operands: list[Value], counting: dict[int, int]
    ) -> list[Value]:
        primitive = equation.primitive
        results = [self.value(x.type, body) for x in equation.results]
        params = tuple(equation.params.items()) if primitive.is_plain else id(equation)
        key = primitive, params, *counting.items(), *(x.type for x in operands)
        if key not in self.memo:
            self.memo[key] = nest_of(equation, counting)
        node = self.node(self.memo[key], operands, results, equation=equation, counting=counting)
        node.is_view = node.follows_readers = primitive in _VIEWS
        if primitive.pointwise or primitive.index_map or not operands:
            self.follow_if_free(node)
        body.steps.append(node)
        return results

    def link(
        self, operands: list[Value], results: list[Value], role: str = "", slides: bool = True
    ) -> Node:
        """Values with more axes than the others are stacks of them."""
        shapes = tuple(x.type.shape for x in (*operands, *results))
        item = min(shapes, key=len)
        stays_split = {*shapes} != {item} or operands[0].type.nbytes > _MAX_KEPT_WHOLE
        if (key := (shapes, len(operands), slides, stays_split)) not in self.memo:
            nest = Nest(is_costly=stays_split)
            point = nest.loops(item, slides=slides)
            points = [[nest.zero] * (len(shape) - len(item)) + point for shape in shapes]
            self.memo[key] = nest.indexing(shapes, points[: len(operands)], points[len(operands) :])
        return self.node(self.memo[key], operands, results, role=role)

    def constrain(self, body: Body, x: Value, spec: PartitionSpec, source: Source | None) -> Value:
        grid, shape, nest = self.grid, x.type.shape, Nest()
        by_dim = [[a for a in axes if a not in body.manual] for axes in grid.axes_by_dim(spec)]
        layout, result = grid.blocks(shape, by_dim), self.value(x.type, body)
        is_open = [entry is PartitionSpec.UNCONSTRAINED for entry in spec] + [False] * len(shape)
        named = {split.dim for split in layout if type(split) is Split}
        point = [nest.loop(n, splits=is_open[dim] or dim in named) for dim, n in enumerate(shape)]
        node = self.node(nest.indexing([shape] * 2, [point], [point]), [x], [result])
        node.forced = {a: p for a, p in enumerate(layout) if p or not any(is_open)}  # type: ignore[misc]
        node.passes_sums = [
            a for a, x in enumerate(grid.names) if any(is_open) or x in spec.unreduced
        ]
        if not any(is_open):
            result.layout, result.is_pinned = layout, True
            result.everywhere = not (any(layout) or node.passes_sums)
        node.source = source
        body.steps.append(node)
        return result

    def opened(self, body: Body, equation: Equation, operands: list[Value]) -> list[Value] | None:
        """The results of an equation that is made of links."""
        primitive, params = equation.primitive, equation.params
        if primitive is sharding_constraint:
            return [self.constrain(body, operands[0], params["sharding"].spec, equation.source)]
        if isinstance(function := params.get("function"), Inspection):
            self.inspections.append((function, operands[0]))
            return []
        is_memberwise = primitive is over_devices and params["pattern"].op in _MEMBERWISE
        opener = Graph.pass_through if is_memberwise else _OPENERS.get(primitive)
        if opener is None:
            return None
        call = Call(equation, [], [], [self.value(x.type, body) for x in equation.results])
        opener(self, body, call, operands)
        body.steps.append(call)
        return call.results

    def open_body(self, call: Call, outer: Body, program: Program, times: int = 1) -> Body:
        call.bodies.append(body := Body(outer.times * times, outer.manual))
        body.inputs = [self.value(type, body) for type in program.input_types]
        return body

    def enter(self, call: Call, x: Value, inner: list[Value], is_view: bool = False) -> None:
        call.operands += (node := self.link([x], inner)).operands
        node.is_view = node.follows_readers = is_view
        self.follow_if_free(node)

    def pass_through(self, outer: Body, call: Call, operands: list[Value]) -> None:
        for x, result in zip(operands, call.results):
            self.enter(call, x, [result])

    def open_cond(self, outer: Body, call: Call, operands: list[Value]) -> None:
        branches = call.equation.params["branches"]
        bodies = [self.open_body(call, outer, branch) for branch in branches]
        call.operands.append(self.use(operands[0]))
        for number, x in enumerate(operands[1:]):
            self.enter(call, x, [body.inputs[number] for body in bodies])
        outputs = [self.fill(body, branch, body.inputs) for body, branch in zip(bodies, branches)]
        for alternatives, result in zip(zip(*outputs), call.results):
            for body, use in zip(bodies, self.link([*alternatives], [result], "merge").operands):
                body.outputs.append(use)

    def open_loop(self, outer: Body, call: Call, operands: list[Value]) -> None:
        params = call.equation.params
        programs, fixed = list(call.equation.bodies()), params["fixed"]
        count, times = params.get("carries", len(call.results)), params.get("length", _PASSES)
        bodies = [self.open_body(call, outer, program, times) for program in programs]
        # Elements beyond the end of a ragged batch might keep a loop going for ever.
        slides = "test" not in params or not params["test"].output_types[0].ndim
        carries = []
        for number, x in enumerate(operands):
            inner = [body.inputs[number] for body in bodies]
            if fixed <= number < fixed + count:  # the body's output will take the second port
                results = [*inner, call.results[number - fixed]]
                carries.append(node := self.link([x, x], results, "carry", slides=slides))
                x.readers.remove(node.operands.pop())
                call.operands += node.operands
            else:
                is_kept = number < fixed and x.type.nbytes <= _MAX_KEPT_WHOLE
                self.enter(call, x, inner, is_view=is_kept)
        for body, program in zip(bodies, programs):
            outputs = self.fill(body, program, body.inputs)
            if program is not params["body"]:
                body.outputs.append(self.use(outputs[0]))
                continue
            for node, x in zip(carries, outputs):
                node.operands.append(self.use(x, node))
                body.outputs.append(node.operands[-1])
            for x, stack in zip(outputs[count:], call.results[count:]):
                body.outputs += self.link([x], [stack], "stack").operands

    def open_map(self, outer: Body, call: Call, operands: list[Value]) -> None:
        params, grid = call.equation.params, self.grid
        manual = [axis for axis, name in enumerate(grid.names) if name in params["axes"]]
        program = simplify(params["body"])
        body = self.open_body(call, outer, program)
        body.manual |= frozenset(manual)

        def boundary(whole: Value, part: Value, spec: PartitionSpec, enters: bool) -> list[Use]:
            """The first loops run over the devices, and only the array outside has them."""
            nest, lengths = Nest(), part.type.shape
            counts = [math.prod(grid.sizes[a] for a in axes) for axes in grid.axes_by_dim(spec)]
            counts = [n if length else 1 for n, length in zip(counts + [1] * len(lengths), lengths)]
            devices, within = nest.loops(counts), nest.loops(lengths)
            point = [nest.sum_of([(d, n), (i, 1)]) for d, i, n in zip(devices, within, lengths)]
            pairs = [(whole, point), (part, within)][:: 1 if enters else -1]
            nest.indexing([x.type.shape for x, _ in pairs], [pairs[0][1]], [pairs[1][1]])
            node = self.node(nest, [pairs[0][0]], [pairs[1][0]])
            choices = grid.layout_of(spec, tuple(counts))
            node.forced = {axis: choices[axis] for axis in manual}  # type: ignore[misc]
            return node.operands

        for x, inner, spec in zip(operands, body.inputs, params["in_specs"]):
            call.operands += boundary(x, inner, spec, True)
        outputs = self.fill(body, program, body.inputs)
        for x, inner, spec in zip(call.results, outputs, params["out_specs"]):
            body.outputs += boundary(x, inner, spec, False)


_OPENERS = {
    barrier: Graph.pass_through,
    cond: Graph.open_cond,
    scan: Graph.open_loop,
    while_: Graph.open_loop,
    shard_map: Graph.open_map,
}

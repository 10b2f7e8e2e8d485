"""A whole scan or while loop as one kernel, when it is many independent instances of a small loop.

Each carry is cut into equal consecutive parts, one for each instance, which keeps its parts in
registers. There is no dependence analysis: lowering gives up if an instance reads another's part.
Where a target has a cost model, an instance may also run matmuls and long reductions, as loops
that several threads share.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.types import ArrayType, ceil_div
from functrace.kernels.backend import Target
from functrace.kernels.ir.affine import Point, combine, index_of
from functrace.kernels.ir.loop import WHILE_TRIPS, Carry, Kernel, Store
from functrace.kernels.ir.scalar import Contractible, Index, LoopVar, Node, Op, free_variables
from functrace.kernels.lowering.expressions import Frame, Lowering, Range, can_inline
from functrace.kernels.lowering.loop_nest import Fold, NestedStore, build_kernel
from functrace.primitives.barrier import barrier
from functrace.primitives.control import cond, loop_operands, scan, while_
from functrace.primitives.matmul import matmul
from functrace.primitives.reductions import reduce

Elements = Callable[[Point], Node]  # an array, as a function from a point to its element

_MAX_NODES = 12_000
_MAX_NESTING = 4  # of long reductions, each of which every term of the one around it repeats
_NODES_PER_ELEMENT = 8  # the typical cost of one element of one equation
_MATHS_COST, _NODES_PER_FUNCTION = 12, 36  # the least cost of a maths function, and a typical size
_MIN_COPIES = 16  # of each function, from which real loops save much code
_LANES = 8  # of a typical vector
_UNBOUNDED = 1 << 62  # the extent of a while loop


class _UnsuitableError(Exception):
    """The loop does not fit in one kernel with this many instances."""


class _InstanceLowering(Lowering):
    def __init__(
        self, target: Target, instances: int, max_nodes: int, splits: dict[Any, int]
    ) -> None:
        super().__init__(target, splits)
        self.max_nodes, self.is_modelled = max_nodes, False
        self.instances, self.grid = instances, self.range(0, instances, 0)
        self.enclosing: list[LoopVar] = []
        self.outer_flags: list[Node] = []  # the conditions of the enclosing while loops
        self.numbers = itertools.count()  # sequential loop n has the position (-1, n)

    def reduction_ranges(self, point: Point, extent: int) -> Iterator[Range]:
        if extent <= self.target.max_instance_scalars:
            yield Range((), list(map(Index, range(extent))))
            return
        self._need_cost_model()
        rolled = next(super().reduction_ranges(point, extent))
        if any(variable.level > _MAX_NESTING for variable in rolled.variables):
            raise _UnsuitableError
        yield rolled

    def _need_cost_model(self) -> None:
        if not self.target.kernel_seconds:
            raise _UnsuitableError
        self.is_modelled = True

    def _matmul(self, equation: Equation, a: Elements, b: Elements, point: Point) -> Node:
        self._need_cost_model()
        (*batch, row, column), type = point, equation.operands[0].type
        depth, dtype = type.shape[-1], type.dtype
        wide = dtypes.float32 if dtype in dtypes.HALF else dtype
        variables, indices = next(self.reduction_ranges(point, depth))
        pairs = ((a((*batch, row, k)).to(wide), b((*batch, k, column)).to(wide)) for k in indices)
        terms = [self.graph.node(Contractible, Op.MUL, wide, pair, True) for pair in pairs]
        return self.reduction("add", variables, terms).to(dtype)

    def value(self, frame: Frame, atom: Atom, point: Point) -> Node:
        if len(self.graph.nodes) > self.max_nodes:
            raise _UnsuitableError
        return super().value(frame, atom, point)

    def _part(self, type: ArrayType) -> tuple[Index, int]:
        """Where this instance's part of an array starts, and its length. A small array that does
        not divide among the instances, such as a counter, is replicated in each."""
        replicated = type.size % self.instances != 0
        length = type.size if replicated else type.size // self.instances
        if length > self.target.max_instance_scalars:
            raise _UnsuitableError
        return Index() if replicated else combine([(self.grid.indices[0], length)]), length

    def own_points(self, type: ArrayType) -> list[Point]:
        start, length = self._part(type)
        return [self.graph.unflatten(start.shifted(k), type.shape) for k in range(length)]

    def _registers(self, type: ArrayType, nodes: Sequence[Node]) -> Elements:
        def element(point: Point) -> Node:
            flat = self.graph.flatten(point, type.shape)
            offset = combine([(flat, 1), (self._part(type)[0], -1)])
            if offset.low < 0 or offset.high >= len(nodes):
                raise _UnsuitableError
            result, chosen = nodes[offset.low], self.graph.as_node(offset)
            for k in range(offset.low + 1, offset.high + 1):
                result = chosen.equals(k).choose(nodes[k], result)
            return result

        return element

    def _elements(self, frame: Frame, atoms: Sequence[Atom]) -> list[Elements]:
        return [functools.partial(self.value, frame, atom) for atom in atoms]

    def _call(self, program: Program, arguments: Sequence[Elements]) -> list[Elements]:
        definitions: dict[Var, Any] = dict(zip(program.inputs, arguments, strict=True))
        frame = Frame(definitions)
        for equation in program.equations:
            if can_inline(equation):
                definitions[equation.results[0]] = equation
                continue
            operands = self._elements(frame, equation.operands)
            if equation.primitive is cond:
                results = self._cond(equation, operands)
            elif equation.primitive is barrier:
                results = operands
            elif equation.primitive is matmul:
                results = [functools.partial(self._matmul, equation, operands[0], operands[1])]
            else:
                results, _ = self.loop(equation, operands)
            definitions.update(zip(equation.results, results, strict=True))
        return self._elements(frame, program.outputs)

    def _cond(self, equation: Equation, operands: list[Elements]) -> list[Elements]:
        """If-conversion: nothing here can trap, so every branch runs."""
        outputs = [self._call(branch, operands[1:]) for branch in equation.params["branches"]]

        def chosen(choices: Sequence[Elements], point: Point) -> Node:
            result = choices[0](point)
            for number, choice in enumerate(choices[1:], 1):
                result = operands[0](()).equals(number).choose(choice(point), result)
            return result

        return [functools.partial(chosen, choices) for choices in zip(*outputs)]

    def _own_nodes(self, types: Sequence[ArrayType], arrays: Sequence[Elements]) -> list[Node]:
        return [x(point) for type, x in zip(types, arrays) for point in self.own_points(type)]

    def _in_registers(self, types: Sequence[ArrayType], nodes: Sequence[Node]) -> list[Elements]:
        rest = iter(nodes)
        return [self._registers(t, list(itertools.islice(rest, self._part(t)[1]))) for t in types]

    def _condition(self, test: Program, arguments: Sequence[Elements]) -> Node:
        flags = self._own_nodes(test.output_types, self._call(test, arguments))
        if len(flags) != 1:
            raise _UnsuitableError
        # An instance that has left an outer loop still runs its body, and must not hang there.
        replicated = test.output_types[0].size % self.instances != 0
        outer = [
            x for x in self.outer_flags if not replicated or x.free.isdisjoint(self.grid.variables)
        ]
        return functools.reduce(Node.__and__, outer, flags[0])

    def loop(self, equation: Equation, operands: list[Elements]) -> tuple[list[Elements], Fold]:
        """The final carries, and the loop's node. A scan's stacked outputs are stored."""
        params, graph = equation.params, self.graph
        body, test = params["body"], params.get("test")
        invariant, initial, sequences = loop_operands(
            operands, params["fixed"], params.get("carries")
        )
        types = body.output_types[: len(initial)]
        step = graph.variable(0, (-1, next(self.numbers)), params.get("length", _UNBOUNDED))
        stores: list[Store] = []
        starts = self._own_nodes(types, initial)
        private = [t.size % self.instances == 0 for t in types for _ in range(self._part(t)[1])]
        if test:
            starts.insert(0, self._condition(test, invariant + initial))
            private.insert(0, test.output_types[0].size % self.instances == 0)
        states = [graph.node(Node, Op.STATE, x.dtype, (), (step, i)) for i, x in enumerate(starts)]
        for state, own in zip(states, private):
            state.free = frozenset([step, *(self.grid.variables if own else ())])

        time = index_of(step)
        if params.get("reverse"):
            time = combine([(time, -1)], params["length"] - 1)
        slices: list[Elements] = [
            functools.partial(lambda x, point: x((time, *point)), x) for x in sequences
        ]
        self.enclosing.append(step)
        outer_flags, self.outer_flags = self.outer_flags, self.outer_flags + states[: bool(test)]
        carried = self._in_registers(types, states[bool(test) :])
        outputs = self._call(body, invariant + carried + slices)
        nexts, self.outer_flags = self._own_nodes(types, outputs), outer_flags
        if test:
            nexts.insert(0, self._condition(test, invariant + self._in_registers(types, nexts)))
        for var, emitted in zip(equation.results[len(types) :], outputs[len(types) :]):
            for point in self.own_points(var.type.with_shape(var.type.shape[1:])):
                position = self.flat_index((time, *point), var)
                stores.append(Store(self.slot(var, written=True), position, emitted(point)))
        self.enclosing.pop()

        inside = (*starts, *nexts, *(x for store in stores for x in store.operands))
        fold = graph.node(Fold, Op.FOLD, dtypes.bool_, inside, step)
        fold.variable, fold.is_while, fold.carries, fold.stores = step, bool(test), [], stores
        fold.free = free_variables(inside) - {step} | {*self.grid.variables, *self.enclosing}
        for number, (state, start, following) in enumerate(zip(states, starts, nexts)):
            result = graph.node(Node, Op.RESULT, state.dtype, (fold,), number)
            fold.carries.append(Carry(state, start, following, result))
        finals = [carry.result for carry in fold.carries[bool(test) :]]
        return self._in_registers(types, finals), fold


def _fits(program: Program, max_elements: int, *, in_branch: bool = False) -> bool:
    for equation in program.equations:
        primitive = equation.primitive
        if can_inline(equation) or primitive in (barrier, matmul):
            continue
        stacks = primitive is scan and len(equation.results) > equation.params["carries"]
        # A loop in a branch that is not taken might never end.
        if primitive not in (cond, scan, while_) or stacks or in_branch and primitive is not cond:
            return False
        inside = in_branch or primitive is cond
        if not all(_fits(body, max_elements, in_branch=inside) for body in equation.bodies()):
            return False
    return all(type.size <= max_elements for type in program.output_types)


def _instance_counts(equation: Equation, target: Target) -> list[int]:
    """Candidates, largest first: the size of each common prefix of the body's output shapes."""
    shapes = [type.shape for type in equation.params["body"].output_types if type.size > 1]
    common = itertools.takewhile(lambda lengths: len(set(lengths)) == 1, zip(*shapes))
    lengths = [lengths[0] for lengths in common]
    counts = dict.fromkeys(math.prod(lengths[:k]) for k in range(len(lengths), -1, -1))
    stacks = equation.primitive is scan and len(equation.results) > equation.params["carries"]
    return [count for count in counts if not stacks or count <= target.max_streaming_instances]


def _inner_equations(equation: Equation) -> Iterator[Equation]:
    for body in equation.bodies():
        for inner in body.equations:
            yield inner
            yield from _inner_equations(inner)


def _has_wide_state(scan_equation: Equation, instances: int) -> bool:
    """Whether most of what an instance carries lies in rows that fill several vectors, and about
    as fully as the instances would."""
    filled = lambda length: length / (ceil_div(length, _LANES) * _LANES)
    is_wide = lambda row: row >= 2 * _LANES and filled(row) >= 0.95 * filled(instances)
    types = scan_equation.params["body"].output_types[: scan_equation.params["carries"]]
    wide = [t for t in types if t.ndim and is_wide(min(t.shape[-1], t.size // instances))]
    return 2 * sum(t.size for t in wide) > sum(t.size for t in types)


def _is_mostly_repeated_maths(equation: Equation, target: Target, instances: int) -> bool:
    """Whether one kernel would be mostly copies of a few maths functions. Separate launches keep
    the state in arrays, with real loops, and such arithmetic hides their loads and stores."""
    steps = (e for e in _inner_equations(equation) if e.primitive.pointwise)
    costs = [(e.primitive.cost, ceil_div(e.results[0].type.size, instances)) for e in steps]
    copies = [count for cost, count in costs if cost >= _MATHS_COST]
    nodes = _NODES_PER_FUNCTION * sum(copies)
    is_most = nodes > sum(count for _, count in costs)
    is_large = nodes > 2 * target.launch_cost  # measured to break even
    return is_most and is_large and sum(copies) >= _MIN_COPIES * len(copies)


def _max_nodes(equation: Equation, target: Target, instances: int) -> int:
    """The largest body worth one kernel. An instance is serial, so with too few to fill the device,
    a large iteration is quicker as separate launches, with a thread for each element."""
    primitives = [inner.primitive for inner in _inner_equations(equation)]
    launches, most = 1 + sum(not (p.pointwise or p.is_view) for p in primitives), _MAX_NODES
    # Separate launches have real loops along a wide state, where one kernel repeats its code for
    # each element. But they would keep every instance of a while loop waiting for the slowest.
    if while_ not in (equation.primitive, *primitives) and _has_wide_state(equation, instances):
        most = min((launches + 1) * target.launch_cost // 2, most)  # measured to break even
    idle = 1 - instances * target.launch_latency / max(target.launch_cost, 1)
    if idle <= 0:
        return most
    launches_cost = launches * target.launch_latency + _NODES_PER_ELEMENT * len(primitives)
    return min(int(launches_cost / idle), most)


def _seconds_by_steps(equation: Equation, target: Target) -> float:
    """A rough time of a loop with a launch for each step that does not fuse."""
    launches, operations, inner = 1, 0, 0.0
    for step in (step for body in equation.bodies() for step in body.equations):
        primitive, sizes = step.primitive, [x.type.size for x in (*step.operands, *step.results)]
        if any(step.bodies()):
            inner += _seconds_by_steps(step, target)
        elif primitive is matmul:
            operations += sizes[-1] * step.operands[0].type.shape[-1] // 4
        else:
            operations += primitive.cost * max(sizes if primitive is reduce else sizes[-1:])
        launches += primitive in (matmul, reduce)
    trips = equation.params.get("length", WHILE_TRIPS if equation.primitive is while_ else 1)
    return trips * (
        inner + target.launch_seconds * (launches + operations / max(8 * target.launch_cost, 1))
    )


def _lower(equation: Equation, target: Target, instances: int) -> tuple[Kernel, list[Var]]:
    splits: dict[Any, int] = {}
    max_nodes = _MAX_NODES if target.kernel_seconds else _max_nodes(equation, target, instances)
    while True:
        lowering = _InstanceLowering(target, instances, max_nodes, splits)
        operands = lowering._elements(Frame({}), equation.operands)
        finals, fold = lowering.loop(equation, operands)
        stores = [
            Store(lowering.slot(var, written=True), lowering.flat_index(point, var), final(point))
            for var, final in zip(equation.results, finals)
            for point in lowering.own_points(var.type)
        ]
        if not lowering.split_divided_loops([fold]) or any(key[1][:1] == (-1,) for key in splits):
            break
    slots, grid = lowering.slot_types(), lowering.grid.variables
    if len(slots) > target.max_loop_kernel_slots:
        raise _UnsuitableError
    kernel = build_kernel(slots, grid, list(map(NestedStore, stores)), [fold])
    if lowering.is_modelled and target.kernel_seconds:
        if target.kernel_seconds(kernel) > _seconds_by_steps(equation, target):
            raise _UnsuitableError
    elif len(lowering.graph.nodes) > _max_nodes(equation, target, instances):
        raise _UnsuitableError
    return kernel, [var for var, _ in lowering.slots]


def lower_loop(equation: Equation, target: Target) -> tuple[Kernel, list[Var]] | None:
    """A scan or while loop as a kernel, with the array in each slot; or None if it does not fit."""
    for instances in _instance_counts(equation, target):
        if _is_mostly_repeated_maths(equation, target, instances):
            return None
        if all(_fits(body, instances * target.max_instance_scalars) for body in equation.bodies()):
            try:
                return _lower(equation, target, instances)
            except (_UnsuitableError, RecursionError):  # each matmul or branch in a chain recurses
                continue
    return None

"""Tracing the program of one device, from a graph whose layouts are all chosen."""

import itertools
from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import Pattern
from functrace.core.errors import origin
from functrace.core.program import Equation, Program, without_dead_code
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.barrier import barrier
from functrace.primitives.collectives import collective, over_devices
from functrace.primitives.control import any_active, cond, select_active, while_
from functrace.primitives.movement import reshaped, slice_axis, zeros
from functrace.primitives.pointwise import converted
from functrace.primitives.sharding import shard_map
from functrace.transforms.sharding.graph import Body, Call, Node, Value
from functrace.transforms.sharding.layouts import Grid, Layout, Split
from functrace.transforms.sharding.local_forms import computed
from functrace.transforms.sharding.resharding import nearest, resharded, settled

# Of what the forward pass gathered, so many bytes are kept for the backward pass, which gathers
# the rest again. Keeping all would put the whole of a fully sharded model on every device.
_MAX_KEPT = 1 << 28
Wanted = Sequence[tuple[Value, Layout]]


def _traced(function: Callable[..., Sequence[Array]], types: Sequence[ArrayType]) -> Program:
    return without_dead_code(trace_closed(function, types, Rewriter(RuleSet())))


def program_of(grid: Grid, body: Body, outputs: Wanted | None = None) -> Program:
    types = [grid.local_type(x.type, x.made) for x in body.inputs]
    return _traced(lambda *inputs: _Writer(grid, body).run(inputs, outputs), types)


class _Writer:
    """It keeps each value in every layout that it has been brought into."""

    def __init__(self, grid: Grid, body: Body) -> None:
        self.grid, self.body = grid, body
        self.copies: dict[Value, dict[Layout, Array]] = {}
        self.gathered: dict[Value, int] = {}  # the bytes of the forward pass's larger copies
        self.kept = 0

    def run(self, inputs: Sequence[Array], outputs: Wanted | None = None) -> list[Array]:
        outer = origin.source
        try:
            self.define(self.body.inputs, inputs)
            for step in self.body.steps:
                origin.source = step.equation.source if isinstance(step, Call) else step.source
                operands = [self.fetch(use.value, use.layout) for use in step.operands]
                if isinstance(step, Call):
                    self.define(step.results, self.call(step, operands))
                else:
                    self.define(step.results, self.node(step, operands))
            results = []
            for x, layout in outputs or [(use.value, use.layout) for use in self.body.outputs]:
                origin.source = x.producer.source if x.producer else outer
                results.append(self.fetch(x, layout))
            return results
        finally:
            origin.source = outer

    def define(self, values: Sequence[Value], arrays: Sequence[Array]) -> None:
        """A partial value is finished at once, to free it and to send it during other work."""
        for x, array in zip(values, arrays, strict=True):
            assert array.shape == self.grid.local_shape(x.type.shape, x.made), x.producer
            self.copies[x] = {x.made: array}
            if x.readers:
                self.fetch(x, settled(self.grid, x.made, [use.layout for use in x.readers]))

    def fetch(self, x: Value, layout: Layout) -> Array:
        if x.literal is not None:
            self.copies[x] = {self.grid.whole: x.literal}
        is_backward = bool(origin.source and origin.source.backward)
        if is_backward and x in self.gathered:
            self.kept += self.gathered.pop(x)
            if self.kept > _MAX_KEPT:  # the barrier keeps CSE from merging the two gathers
                self.copies[x] = {x.made: barrier(self.copies[x][x.made])[0]}
        copies = self.copies[x]
        if layout not in copies:
            source = nearest(self.grid, x.type, copies, layout)
            copies[layout] = resharded(copies[source], self.grid, x.type.shape, source, layout)
            if not is_backward and copies[layout].size > copies[x.made].size:
                self.gathered[x] = copies[layout].nbytes
        return copies[layout]

    def node(self, node: Node, operands: list[Array]) -> Sequence[Array]:
        if node.equation is None:
            return operands
        if node.equation.has_effects and node.equation.primitive is not over_devices:
            return self.once(node.equation, operands)
        return computed(self.grid, node, operands)

    def once(self, equation: Equation, operands: list[Array]) -> Sequence[Array]:
        """An effect happens on the first device, which tells the others what it gave."""
        axes = [axis for axis in range(len(self.grid.sizes)) if axis not in self.body.manual]
        if not axes:
            return bind_equation(equation, operands)
        types = [x.type for x in operands]
        idle = trace_closed(lambda *_: [zeros(x.type) for x in equation.results], types)
        busy = trace_closed(lambda *inputs: bind_equation(equation, list(inputs)), types)
        is_first = converted(self.grid.member(axes) == 0, dtypes.int32)
        results = cond(is_first, *operands, branches=(idle, busy))
        stacks = collective(results, self.grid.named(axes), Pattern("gather"))
        return [reshaped(slice_axis(x, 0, 0, 1), x.shape[1:]) for x in stacks]

    def call(self, call: Call, operands: list[Array]) -> Sequence[Array]:
        equation = call.equation
        if equation.primitive is shard_map:
            return _Writer(self.grid, call.bodies[0]).run(operands)
        if equation.primitive is while_ and equation.params["test"].output_types[0].ndim:
            return self.batched_while(call, operands)
        bodies = iter(call.bodies)
        params = equation.map_bodies(lambda _: program_of(self.grid, next(bodies)))
        return equation.primitive.apply(operands, params)

    def batched_while(self, call: Call, operands: list[Array]) -> Sequence[Array]:
        """Each device loops until its own batch elements are done, unless they must keep step."""
        grid, params = self.grid, call.equation.params
        bodies = dict(zip((name for name in params if name != "fixed"), call.bodies))
        flags, fixed = bodies["test"].outputs[0].value, params["fixed"]
        leading = lambda x: x if type(x) is Split and x.dim < flags.type.ndim else None
        layouts = [tuple(map(leading, x.made)) for x in call.results]
        kinds = list(dict.fromkeys(layouts))
        body = program_of(grid, bodies["body"])
        test = program_of(grid, bodies["test"], list(zip(itertools.repeat(flags), kinds)))
        is_joint = any(x.uses(over_devices) or x.has_effects for x in (test, body))
        if len(kinds) == 1 and not (is_joint and any(kinds[0])):
            return while_(*operands, test=test, body=body, fixed=fixed)

        def any_left(*inputs: Array) -> list[Array]:
            own, axes = (
                any_active(interpret(test, inputs)[0]),
                [a for a, x in enumerate(kinds[0]) if x],
            )
            return collective([own], grid.named(axes), Pattern("max")) if axes else [own]

        def step(*inputs: Array) -> list[Array]:
            active = dict(zip(kinds, interpret(test.without_effects(), inputs)))
            changes = zip(layouts, interpret(body, inputs), inputs[fixed:])
            return [select_active(active[kind], [new], [old])[0] for kind, new, old in changes]

        types = body.input_types
        return while_(
            *operands, test=_traced(any_left, types), body=_traced(step, types), fixed=fixed
        )

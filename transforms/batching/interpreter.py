"""Evaluate a program on a batch of arguments at once. The batch axis is always the first."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.errors import located, origin
from functrace.core.primitive import BATCH_RULES
from functrace.core.program import Equation, Program
from functrace.core.settings import config
from functrace.core.tracing import interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.calls import linear_call
from functrace.primitives.collectives import over_slices, slice_index
from functrace.primitives.movement import broadcast_to
from functrace.transforms.flags import Flags, either


class Axis(NamedTuple):
    """The axis that is being mapped."""

    size: int
    name: Hashable = None
    mesh_axes: tuple[Hashable, ...] = ()  # those that split it in constraints and shard_maps

    def added_to(self, type: ArrayType) -> ArrayType:
        return type.with_shape((self.size, *type.shape))

    def repeat(self, x: Array) -> Array:
        return broadcast_to(x, (self.size, *x.shape))

    def broadcast(
        self, values: Sequence[Array], batched: Sequence[bool], wanted: Flags | None = None
    ) -> list[Array]:
        """`values`, with the batch axis added to all that lack it, or to the `wanted` ones."""
        changes = zip(values, batched, wanted or itertools.repeat(True))
        return [self.repeat(x) if now and not was else x for x, was, now in changes]

    def is_used_by(self, equation: Equation) -> bool:
        """Whether it may have a collective over this axis, which no operand need have."""
        if self.name is None:
            return False
        if equation.primitive in (over_slices, slice_index):
            return equation.params["axis"].name == self.name
        # The backward rule of a linear_call has not been traced yet.
        return equation.primitive is linear_call or any(map(self.is_used_in, equation.bodies()))

    def is_used_in(self, program: Program) -> bool:
        found = lambda: any(map(self.is_used_by, program.equations))
        return self.name is not None and program.derive(("uses axis", self.name), found)


def evaluate_batched(
    program: Program, axis: Axis, arguments: Sequence[Array], batched: Sequence[bool]
) -> tuple[list[Array], Flags]:
    """The outputs, and which of them have the batch axis."""

    def step(equation: Equation, pairs: list[Any]) -> list[tuple[Array, bool]]:
        primitive, params = equation.primitive, equation.params
        operands, flags = [pair[0] for pair in pairs], tuple(pair[1] for pair in pairs)
        if not any(flags) and not axis.is_used_by(equation):
            return [(x, False) for x in primitive.apply(operands, params)]
        if primitive.pointwise and config.debug_floats:
            origin.source = equation.source._replace(mapped=(axis.size, *equation.source.mapped))
        if rule := BATCH_RULES.get(primitive):
            return list(zip(*rule(axis, flags, *operands, **params), strict=True))
        problem = f"The primitive {primitive} has no rule for vmap."
        raise NotImplementedError(located(problem, "Use lax.map, or custom_vmap."))

    pairs = interpret(
        program, list(zip(arguments, batched, strict=True)), step, lambda x: (x, False)
    )
    return [pair[0] for pair in pairs], tuple(pair[1] for pair in pairs)


def batch_program(
    program: Program, axis: Axis, batched: Flags, force: Flags | None = None
) -> tuple[Program, Flags]:
    """The program for batched inputs, and which outputs are batched: at least those in `force`."""

    def build() -> tuple[Program, Flags]:
        found: list[bool] = []

        def mapped(*arguments: Array) -> list[Array]:
            outputs, flags = evaluate_batched(program, axis, arguments, batched)
            found.extend(either(flags, force or flags))
            return axis.broadcast(outputs, flags, tuple(found))

        pairs = zip(program.input_types, batched, strict=True)
        types = [axis.added_to(type) if flag else type for type, flag in pairs]
        return trace_closed(mapped, types), tuple(found)

    return program.derive(("batch", axis, batched, force), build)

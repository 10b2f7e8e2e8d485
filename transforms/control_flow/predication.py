"""Predication: a body that takes a flag, and leaves its large arrays alone where that is false.

An update is switched off by moving its index out of range, so no select over the array is needed.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Literal, Program, without_dead_code
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.control import cond
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast, reshape, reshaped, transpose
from functrace.primitives.pointwise import converted, like, select
from functrace.transforms.control_flow.updates import (
    BRANCHES_AND_CALLS,
    LOOPS,
    is_large,
    reads_few,
    updated_inputs,
    updates_behind,
)
from functrace.transforms.flags import Flags, flagged

# masked(active, x, copied=...) is `x` where `active`. It exists only until the body is batched:
# inactive batch elements then hold zeros, or copies of an active one.
masked: Primitive = Primitive(
    "masked", infer=lambda active, x, *, copied: x, impl=lambda xp, active, x, *, copied: x
)
Mask = Callable[[Array, Array], Array]


def unmasked(active: Array, x: Array) -> Array:
    return x


def _scatter_if(active: Array, *operands: Array, **params: Any) -> Array:
    *others, index = operands
    index = index if index.dtype.kind == "i" else converted(index, dtypes.int64)
    return scatter(*others, select(active, index, like(index, -1)), **params)


def predicated(
    program: Program, kept: Flags, mask: Mask = unmasked, exposed: Flags | None = None
) -> Program:
    """A program from (a flag, the inputs) to the outputs. Where the flag is false, each output in
    `kept` is the input that it updates, and the others are undefined.

    Whatever it reads from the `exposed` inputs first passes through `mask(flag, value)`.
    """

    def run(active: Array, *inputs: Array) -> list[Array]:
        producers, hide = program.producers(), functools.partial(mask, active)
        outputs = flagged(program.outputs, kept)
        switched = {var for x in outputs for var, _ in updates_behind(x, producers)}
        raw: set[Atom] = {program.inputs[n] for n in flagged(updated_inputs(program), kept)}  # type: ignore[index]
        raw.update(flagged(program.inputs, exposed) if exposed else (), switched)

        def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
            primitive, params = equation.primitive, equation.params
            passed = [x in raw for x in equation.operands]
            if primitive is masked:  # an enclosing body's, which must not have the last word
                return [hide(masked(*operands, **params))]
            if not any(passed):
                return bind_equation(equation, operands)
            if primitive in (reshape, transpose):
                raw.update(equation.results)
                return bind_equation(equation, operands)
            updates = tuple(var in switched for var in equation.results)
            if primitive in LOOPS:
                fixed, wanted = params["fixed"], [*updates, *[False] * len(passed)]
                passed = [*passed[:fixed], *wanted[: len(passed) - fixed]]
            elif primitive not in BRANCHES_AND_CALLS:
                in_part = primitive is scatter and updates[0] or reads_few(equation)
                passed = [passed[0] and in_part, *[False] * (len(passed) - 1)]
            given = zip(operands, equation.operands, passed)
            operands = [hide(x) if atom in raw and not flag else x for x, atom, flag in given]
            if not any(passed):
                return bind_equation(equation, operands)
            if primitive is scatter:
                return [_scatter_if(active, *operands, **params)]
            if not primitive.runs_programs:
                return [hide(x) for x in bind_equation(equation, operands)]
            start = int(primitive is cond)

            def inside(body: Program) -> Program:
                own = (False,) if body is params.get("test") else updates
                return predicated(body, own, mask, tuple(passed[start:]))

            changed = equation.map_bodies(inside)
            changed |= {"fixed": params["fixed"] + 1} if primitive in LOOPS else {}
            return primitive(*operands[:start], active, *operands[start:], **changed)

        results = zip(interpret(program, inputs, step), program.outputs, kept)
        return [hide(x) if atom in raw and not flag else x for x, atom, flag in results]

    types = [ArrayType((), dtypes.bool_), *program.input_types]
    return program.derive(("predicated", kept, mask, exposed), lambda: trace_closed(run, types))


def _selected_updates(
    equation: Equation, producers: dict[Atom, Equation]
) -> tuple[Atom, Atom, list[list[Equation]]] | None:
    """If one flag selects between updates of one array: those two, and each side's equations."""
    if equation.primitive is not select or not is_large(equation.results[0]):
        return None
    flag, *sides = equation.operands
    if flag in producers and producers[flag].primitive is broadcast:
        flag = producers[flag].operands[0]
    is_plain = lambda pair: not producers[pair[0]].primitive.runs_programs
    paths = [
        [x, *(before for _, before in itertools.takewhile(is_plain, updates_behind(x, producers)))]
        for x in sides
    ]
    base = next((x for x in paths[0] if x in paths[1]), None)
    if base is None or flag.type.ndim or sides[0].type.shape != sides[1].type.shape:
        return None
    return flag, base, [[producers[x] for x in path[: path.index(base)]][::-1] for path in paths]


def predicating_selects(program: Program) -> Program:
    """`program` with each `where(flag, x.at[i].set(v), x)` made a predicated update."""
    if not program.uses(scatter):
        return program

    def build() -> Program | None:
        producers = program.producers()
        plans = {e.results: _selected_updates(e, producers) for e in program.equations}
        inner = (
            b for e in program.equations if e.primitive in BRANCHES_AND_CALLS for b in e.bodies()
        )
        if not any(plans.values()) and all(predicating_selects(b) is b for b in inner):
            return None
        values: dict[Atom, Array] = {}
        value = lambda x: x.array if isinstance(x, Literal) else values[x]

        def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
            values.update(zip(equation.operands, operands))
            if equation.primitive in BRANCHES_AND_CALLS:
                return equation.primitive(*operands, **equation.map_bodies(predicating_selects))
            if not (plan := plans[equation.results]):
                return bind_equation(equation, operands)
            flag, result = value(plan[0]), value(plan[1])
            for active, updates in zip((flag, ~flag), plan[2]):
                for update in updates:
                    result = reshaped(result, update.results[0].type.shape)
                    if update.primitive is scatter:
                        rest = map(value, update.operands[1:])
                        result = _scatter_if(active, result, *rest, **update.params)
            return [reshaped(result, equation.results[0].type.shape)]

        run = lambda *inputs: interpret(program, inputs, step)
        # A select between the results of those may now be one between updates too.
        return predicating_selects(without_dead_code(trace_closed(run, program.input_types)))

    return program.derive("predicating selects", build) or program

"""jvp, unzip and vmap of scan."""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.primitives.control import loop_operands, scan
from functrace.primitives.movement import move_axis
from functrace.transforms.batching import BATCH_RULES, Axis
from functrace.transforms.bodies import inline_jit_calls, rewired, splice
from functrace.transforms.forward import JVP_RULES, Flags, Tangents, flagged
from functrace.transforms.loop_bodies import batched_loop, jvp_of_loop, unzipped_loop
from functrace.transforms.residuals import (
    VIEWS,
    is_cheap,
    known_outputs,
    residuals_of,
    saving_only,
    smallest_to_save,
)
from functrace.transforms.unzip import UNZIP_RULES, Halves, negated


def _jvp(
    primals: Sequence[Array],
    tangents: Tangents,
    *,
    body: Program,
    fixed: int,
    carries: int,
    **rest: Any,
) -> tuple[Sequence[Array], Tangents]:
    joint = jvp_of_loop(body, primals, tangents, fixed, carries)
    constants, initial, sequences = joint.operands
    counts = {"fixed": len(constants), "carries": len(initial)}
    return joint.separate(scan(*constants, *initial, *sequences, body=joint.body, **counts, **rest))


def _batch(
    axis: Axis,
    batched: Flags,
    *operands: Array,
    body: Program,
    fixed: int,
    carries: int,
    **rest: Any,
) -> tuple[list[Array], Flags]:
    mapped, (constants, initial, sequences), flags = batched_loop(
        body, axis, operands, batched, fixed, carries
    )
    # Outside the loop the batch axis comes first, and inside it the steps do.
    swapped = lambda xs, flags: [move_axis(x, 0, 1) if flag else x for x, flag in zip(xs, flags)]
    sequences = swapped(sequences, batched[fixed + carries :])
    results = scan(
        *constants, *initial, *sequences, body=mapped, fixed=fixed, carries=carries, **rest
    )
    return results[:carries] + swapped(results[carries:], flags[carries:]), flags


def _invariants(body: Program, fixed: Sequence[Var]) -> tuple[set[Atom], list[Var]]:
    """The values that are the same at every step, and those worth computing before the loop."""
    invariant: set[Atom] = set(fixed)
    from_literals: set[Atom] = set()  # left in place, where the compiler can fold them
    hoisted: list[Var] = []
    for equation in body.equations:
        operands = [x for x in equation.operands if isinstance(x, Var)]
        if invariant.issuperset(operands) and not equation.has_effects:
            invariant.update(equation.results)
            if from_literals.issuperset(operands) and is_cheap(equation):
                from_literals.update(equation.results)
            elif equation.primitive not in VIEWS:
                hoisted.extend(equation.results)
    return invariant, hoisted


def _unzip(equation: Equation, unknown: Flags) -> Halves:
    """Two scans. The first stacks as little as it can for the second: never a value that is the
    same at each step or a slice of an operand, and nothing that is cheaper to compute again."""
    fixed, carries, length = (equation.params[name] for name in ("fixed", "carries", "length"))
    halves, unknown = unzipped_loop(
        inline_jit_calls(equation.params["body"]), unknown, fixed, carries
    )
    if all(halves.unknown_outputs) and not halves.known.has_effects:
        return (), (equation,)  # an earlier split already chose what this one recomputes
    is_known = loop_operands(negated(unknown), fixed, carries)
    known_counts = sum(is_known.fixed), sum(is_known.carries)
    inputs = loop_operands(halves.known.inputs, *known_counts)
    known_operands = flagged(equation.operands, negated(unknown))
    results = flagged(equation.results, negated(halves.unknown_outputs))

    # For values of the body: the same value outside the loop, or the array of all its steps.
    operands = loop_operands(known_operands, *known_counts)
    outside: dict[Atom, Atom] = dict(zip(inputs.fixed, operands.fixed))
    stacks: dict[Atom, Atom] = dict(
        zip(known_outputs(halves)[known_counts[1] :], results[known_counts[1] :])
    )
    stacks.update(zip(inputs.slices, operands.slices))
    invariant, hoisted = _invariants(halves.known, inputs.fixed)
    saved = smallest_to_save(halves, free=invariant | stacks.keys())
    halves = saving_only(halves, {*saved, *hoisted, *(stacks.keys() - invariant)})

    present = {var for step in halves.known.equations for var in step.results}
    hoisted = [var for var in hoisted if var in present]
    before = splice(needed_equations(halves.known.equations, hoisted, effects=False)[0], outside)
    constants = [var for var in residuals_of(halves) if var in invariant]
    varying = [var for var in residuals_of(halves) if var not in invariant]
    new_stacks = {
        var: Var(var.type.with_shape((length, *var.type.shape)))
        for var in varying
        if var not in stacks
    }
    stacks.update(new_stacks)

    moved = set(hoisted)
    known_body = Program(
        (*hoisted, *halves.known.inputs),
        tuple(step for step in halves.known.equations if moved.isdisjoint(step.results)),
        (*known_outputs(halves), *new_stacks),
    )
    first = equation._replace(
        operands=(*(outside[var] for var in hoisted), *known_operands),
        results=(*results, *new_stacks.values()),
        params={
            **equation.params,
            "body": rewired(known_body),
            "fixed": len(hoisted) + known_counts[0],
            "carries": known_counts[1],
        },
    )
    second = equation._replace(
        operands=(
            *(outside[var] for var in constants),
            *flagged(equation.operands, unknown),
            *(stacks[var] for var in varying),
        ),
        results=tuple(flagged(equation.results, halves.unknown_outputs)),
        params={
            **equation.params,
            "body": rewired(
                halves.unknown,
                (*constants, *halves.unknown.inputs[halves.residual_count :], *varying),
            ),
            "fixed": len(constants) + fixed - known_counts[0],
            "carries": carries - known_counts[1],
        },
    )
    return [*before, first], [second]


JVP_RULES[scan], UNZIP_RULES[scan], BATCH_RULES[scan] = _jvp, _unzip, _batch

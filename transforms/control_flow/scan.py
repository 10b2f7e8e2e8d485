"""JVP, partial evaluation and batching rules of scan."""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.primitives.control import loop_operands, scan
from functrace.primitives.movement import move_axis
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.needed_rules import has_rule
from functrace.transforms.autodiff.partial_eval import Halves
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.control_flow import fixed_point
from functrace.transforms.control_flow.bodies import inline_jit_calls, rewired, splice
from functrace.transforms.control_flow.checkpoint import without_barriers
from functrace.transforms.control_flow.flattening import flattened
from functrace.transforms.control_flow.residuals import is_cheap, saving_only, smallest_to_save
from functrace.transforms.control_flow.updates import reads_few
from functrace.transforms.flags import Flags, flagged, negated


def _jvp(
    primals: Sequence[Array],
    tangents: Tangents,
    *,
    body: Program,
    fixed: int,
    carries: int,
    **rest: Any,
) -> tuple[Sequence[Array], Tangents]:
    joint = fixed_point.jvp_of_loop(body, primals, tangents, fixed, carries)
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
    mapped, (constants, initial, sequences), flags = fixed_point.batched_loop(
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
    """The loop-invariant values, and those of them that are worth hoisting."""
    invariant: set[Atom] = set(fixed)
    from_literals: set[Atom] = set()  # left in place, where the compiler can fold them
    hoisted: list[Var] = []
    for equation in body.equations:
        operands = [x for x in equation.operands if isinstance(x, Var)]
        # A backward rule need not be linear (clipping), so it must see each step's cotangent.
        if invariant.issuperset(operands) and not equation.has_effects and not has_rule(equation):
            invariant.update(equation.results)
            if from_literals.issuperset(operands) and is_cheap(equation):
                from_literals.update(equation.results)
            elif equation.primitive.cost or reads_few(equation):
                hoisted.extend(equation.results)
    return invariant, hoisted


def _hoisting(equation: Equation, also: Sequence[Var] = ()) -> tuple[list[Equation], list[Atom]]:
    """LICM: the hoisted equations and then the scan; and the values of `also` outside the loop."""
    body, fixed = equation.params["body"], equation.params["fixed"]
    _, hoisted = _invariants(body, body.inputs[:fixed])
    outside: dict[Atom, Atom] = dict(zip(body.inputs[:fixed], equation.operands))
    before = splice(needed_equations(body.equations, [*hoisted, *also], effects=False)[0], outside)
    moved = set(hoisted)
    left = [step for step in body.equations if moved.isdisjoint(step.results)]
    left, read = needed_equations(left, body.outputs)
    constants = [var for var in (*hoisted, *body.inputs[:fixed]) if var in read]
    body = Program((*constants, *body.inputs[fixed:]), tuple(left), body.outputs)
    operands = [*(outside[var] for var in constants), *equation.operands[fixed:]]
    loop = equation.rebound(operands, equation.results, body=body, fixed=len(constants))
    return [*before, loop], [outside[var] for var in also]


def _partial_eval(equation: Equation, unknown: Flags) -> Halves:
    """Two scans. The first stacks as little as it can for the second: never a loop-invariant
    value or a slice of an operand, and nothing that is cheaper to recompute."""
    fixed, carries, length = (equation.params[name] for name in ("fixed", "carries", "length"))
    body = inline_jit_calls(equation.params["body"])
    halves, unknown = fixed_point.partial_eval_loop(body, unknown, fixed, carries)
    if all(halves.unknown_outputs) and not halves.known.has_effects:
        return (), (equation,)  # an earlier split has already chosen what this one recomputes

    def half(body: Program, operands: Any, results: Any, fixed: int, carries: int) -> Equation:
        return equation.rebound(operands, results, body=body, fixed=fixed, carries=carries)

    known_fixed, known_carries, _ = map(sum, loop_operands(negated(unknown), fixed, carries))
    operands = flagged(equation.operands, negated(unknown))
    results = flagged(equation.results, negated(halves.unknown_outputs))
    pairs = zip(equation.results, halves.unknown_outputs)
    whole = equation._replace(results=tuple(x if flag else Var(x.type) for x, flag in pairs))
    if flat := flattened(whole):
        body = rewired(halves.known, outputs=halves.known_outputs)
        return [half(body, operands, results, known_fixed, known_carries)], [flat]
    # For a value of the body: the array that holds it for all of the steps.
    stacks: dict[Atom, Atom] = dict([*zip(halves.known_outputs, results)][known_carries:])
    stacks.update([*zip(halves.known.inputs, operands)][known_fixed + known_carries :])
    invariant, hoisted = _invariants(halves.known, halves.known.inputs[:known_fixed])
    saved = smallest_to_save(halves, free=invariant | stacks.keys(), steps=length)
    halves = saving_only(halves, {*saved, *hoisted, *(stacks.keys() - invariant)})

    constants = [var for var in halves.residuals if var in invariant]
    varying = [var for var in halves.residuals if var not in invariant]
    extra = [var for var in varying if var not in stacks]
    stacks.update({var: Var(Axis(length).added_to(var.type)) for var in extra})
    body = Program(halves.known.inputs, halves.known.equations, (*halves.known_outputs, *extra))
    results = [*results, *(stacks[var] for var in extra)]  # type: ignore[list-item]
    first, outside = _hoisting(half(body, operands, results, known_fixed, known_carries), constants)

    second = half(
        rewired(without_barriers(halves.unknown), (*constants, *halves.unknown_inputs, *varying)),
        (*outside, *flagged(equation.operands, unknown), *(stacks[var] for var in varying)),
        flagged(equation.results, halves.unknown_outputs),
        len(constants) + fixed - known_fixed,
        carries - known_carries,
    )
    return first, _hoisting(second)[0]


JVP_RULES[scan], PARTIAL_EVAL_RULES[scan], BATCH_RULES[scan] = _jvp, _partial_eval, _batch

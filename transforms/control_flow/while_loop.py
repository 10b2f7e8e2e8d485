"""JVP, partial evaluation and batching rules of the while loop."""

from collections.abc import Sequence

from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES
from functrace.core.program import Equation, Program, Var
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.control import any_active, select_active, while_
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.partial_eval import Halves, partial_eval
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.control_flow import fixed_point, masked
from functrace.transforms.control_flow.bodies import repeats_an_effect, rewired
from functrace.transforms.control_flow.flattening import flattened
from functrace.transforms.flags import Flags, flagged, negated, presence


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, test: Program, body: Program, fixed: int
) -> tuple[Sequence[Array], Tangents]:
    joint = fixed_point.jvp_of_loop(body, primals, tangents, fixed, len(body.outputs))
    constants, initial, _ = joint.operands
    shared = [*test.inputs[:fixed], *(Var(x.type) for x in constants[fixed:])]
    carried = [*test.inputs[fixed:], *(Var(x.type) for x in initial[joint.carries :])]
    test = rewired(test, shared + carried)
    results = while_(*constants, *initial, test=test, body=joint.body, fixed=len(constants))
    return joint.separate(results)


def _partial_eval(equation: Equation, unknown: Flags) -> Halves:
    """A loop over the known carries alone, and the whole loop again. The trip count is not known
    in advance, so there is nowhere to stack residuals."""
    if repeats_an_effect(equation):
        problem = "Reverse mode runs a while loop again, but this one reads from an io_callback."
        raise NotImplementedError(located(problem, "Give while_loop max_steps, or use scan."))
    test, body, fixed = (equation.params[name] for name in ("test", "body", "fixed"))
    halves, unknown = fixed_point.partial_eval_loop(body, unknown, fixed, len(body.outputs))
    tests = partial_eval(test, unknown)
    if tests.unknown_outputs[0]:
        return (), (equation,)
    results = flagged(equation.results, negated(unknown[fixed:]))
    step = rewired(halves.known, outputs=halves.known_outputs)
    params = {"test": tests.known, "body": step, "fixed": unknown[:fixed].count(False)}
    first = equation.rebound(flagged(equation.operands, negated(unknown)), results, **params)
    pairs = zip(equation.results, unknown[fixed:])
    whole = equation._replace(results=tuple(x if flag else Var(x.type) for x, flag in pairs))
    return [first], [flattened(whole) or whole.without_effects()]


def _batch(
    axis: Axis, batched: Flags, *operands: Array, test: Program, body: Program, fixed: int
) -> tuple[list[Array], Flags]:
    count = len(body.outputs)
    everything = (True,) * count
    # A test that is already batched gains an axis, as its shape must lead the carries'.
    if not test.output_types[0].ndim:
        mapped, (constants, initial, _), flags = fixed_point.batched_loop(
            body, axis, operands, batched, fixed, count
        )
        mapped_test, (differs,) = batch_program(test, axis, batched[:fixed] + flags)
        if not differs:
            return while_(*constants, *initial, test=mapped_test, body=mapped, fixed=fixed), flags
    if masked.has_ordered_effects(test) or masked.has_ordered_effects(body):
        one_element = lambda *inputs: while_(*inputs, test=test, body=body, fixed=fixed)
        return masked.sequential_map(one_element, axis, operands, batched), everything
    flags = batched[:fixed] + everything
    inputs = axis.broadcast(operands, batched, flags)
    # A batched test selects every carry at each iteration, so a loop that updates some in place
    # gets a scalar test, and a body that itself leaves finished batch elements unchanged.
    updated = masked.predicable_updates([body], axis)
    bases = [n if n == fixed + k else None for k, n in enumerate(updated)]
    in_place = any(presence(bases)) and not test.output_types[0].ndim
    bases = bases if in_place else [None] * count
    batched_test, _ = batch_program(test, axis, flags, (True,))

    def step(*inputs: Array) -> list[Array]:
        (going,) = interpret(batched_test, inputs)
        going = reduced(going, "or", range(1, going.ndim))
        results = masked.run_masked(body, axis, going, inputs, flags, bases)
        return [
            select_active(going, [new], [old])[0] if in_place and base is None else new
            for new, old, base in zip(results, inputs[fixed:], bases)
        ]

    types = batched_test.input_types
    overall = lambda *inputs: [any_active(interpret(batched_test, inputs)[0])]
    mapped_test = trace_closed(overall, types) if in_place else batched_test
    mapped = trace_closed(step, types)
    return while_(*inputs, test=mapped_test, body=mapped, fixed=fixed), everything


JVP_RULES[while_], PARTIAL_EVAL_RULES[while_], BATCH_RULES[while_] = _jvp, _partial_eval, _batch

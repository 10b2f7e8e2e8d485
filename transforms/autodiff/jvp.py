"""Forward mode: evaluate a program together with its tangents.

A zero tangent is None, and only inexact values have any other kind. Each tangent has its
primal's shape and element type.
"""

from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located, origin
from functrace.core.primitive import JVP_RULES
from functrace.core.program import Equation, Program
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.movement import broadcast_to, or_zeros
from functrace.transforms.flags import Flags, flagged, presence, present, spread

Tangents = Sequence[Array | None]


def _default_jvp(
    equation: Equation, primals: list[Array], tangents: Tangents
) -> tuple[Sequence[Array], Tangents]:
    """Without a rule: discrete results have zero tangents, and a composite is decomposed."""
    primitive, params = equation.primitive, equation.params
    if not any(result.type.dtype in dtypes.INEXACT for result in equation.results):
        return primitive.apply(primals, params), [None] * len(equation.results)
    if primitive.composite and (decompose := primitive.decompose):
        body = lambda *operands: primitive.listed(decompose(*operands, **params))
        return evaluate_jvp(trace_closed(body, [x.type for x in primals]), primals, tangents)
    origin.source = equation.source.derivative(primitive.name)
    problem = f"The primitive {primitive} has no derivative rule."
    raise NotImplementedError(located(problem, "Wrap its use in custom_jvp or custom_vjp."))


def _step(equation: Equation, duals: list[Any]) -> list[tuple[Array, Array | None]]:
    primals, tangents, is_constant = [], [], True
    for primal, tangent in duals:
        primals.append(primal)
        tangents.append(tangent)
        is_constant = is_constant and tangent is None
    if is_constant:
        return [(x, None) for x in equation.primitive.apply(primals, equation.params)]
    if rule := JVP_RULES.get(equation.primitive):
        results, out_tangents = rule(primals, tangents, **equation.params)
    else:
        results, out_tangents = _default_jvp(equation, primals, tangents)
    duals = []
    for result, tangent in zip(results, out_tangents, strict=True):
        is_alike = tangent is None or tangent.type is result.type
        if not is_alike and not tangent.type.matches(result.type):
            tangent = broadcast_to(tangent, result.shape)
            assert tangent.dtype == result.dtype, f"jvp of {equation.primitive}"
        duals.append((result, tangent))
    return duals


def evaluate_jvp(
    program: Program, primals: Sequence[Array], tangents: Tangents
) -> tuple[list[Array], list[Array | None]]:
    """The program's outputs, and their tangents."""
    duals = interpret(
        program, list(zip(primals, tangents, strict=True)), _step, lambda x: (x, None)
    )
    return [dual[0] for dual in duals], [dual[1] for dual in duals]


def jvp_program(
    program: Program, nonzero: Flags, force: Flags | None = None
) -> tuple[Program, Flags]:
    """A program from (inputs, nonzero tangents) to (outputs, nonzero tangents), and their flags.

    Outputs flagged in `force` get a tangent even where it is zero.
    """

    def build() -> tuple[Program, Flags]:
        count = len(program.inputs)
        found: list[bool] = []

        def both(*arguments: Array) -> list[Array]:
            outputs, tangents = evaluate_jvp(
                program, arguments[:count], spread(arguments[count:], nonzero)
            )
            for position, forced in enumerate(force or ()):
                if forced:
                    tangents[position] = or_zeros(tangents[position], outputs[position].type)
            found.extend(presence(tangents))
            return outputs + present(tangents)

        types = program.input_types
        return trace_closed(both, types + flagged(types, nonzero)), tuple(found)

    return program.derive(("jvp", nonzero, force), build)

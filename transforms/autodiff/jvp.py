"""Forward mode: evaluate a program together with its tangents.

A zero tangent is None, and only inexact values have any other kind. Each tangent has its
primal's shape and element type.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located, origin
from functrace.core.program import Equation, Program
from functrace.core.tracing import Primitive, interpret, trace_closed
from functrace.primitives.movement import broadcast_to, or_zeros
from functrace.transforms.flags import Flags, flagged, presence, present, spread

Tangents = Sequence[Array | None]

# For primitives with bodies: rule(primals, tangents, **params) -> (results, their tangents).
JVP_RULES: dict[Primitive, Callable[..., tuple[Sequence[Array], Tangents]]] = {}


def _jvp_of_decomposition(
    equation: Equation, primals: list[Array], tangents: Tangents
) -> tuple[Sequence[Array], Tangents]:
    def body(*operands: Array) -> list[Array]:
        assert equation.primitive.decompose
        results = equation.primitive.decompose(*operands, **equation.params)
        return results if equation.primitive.multiple_results else [results]

    return evaluate_jvp(trace_closed(body, [x.type for x in primals]), primals, tangents)


def _first_order_jvp(
    equation: Equation, primals: list[Array], tangents: list[Array | None]
) -> tuple[Sequence[Array], Tangents]:
    primitive, params = equation.primitive, equation.params
    is_smooth = any(result.type.dtype in dtypes.INEXACT for result in equation.results)
    if is_smooth and primitive.composite and primitive.jvp is None:
        return _jvp_of_decomposition(equation, primals, tangents)
    results = primitive.bind(primals, params)
    if not is_smooth:
        return results, [None] * len(results)
    origin.source = equation.source.derivative(primitive.name)
    if primitive.linear:
        operands = [
            or_zeros(tangent, primal.type) if primal.dtype in dtypes.INEXACT else primal
            for primal, tangent in zip(primals, tangents)
        ]
        return results, primitive.bind(operands, params)
    if primitive.jvp is None:
        problem = f"The primitive {primitive} has no derivative rule."
        raise NotImplementedError(located(problem, "Wrap its use in custom_jvp or custom_vjp."))
    if primitive.multiple_results:
        return results, primitive.jvp(tangents, results, *primals, **params)
    tangent = primitive.jvp(tangents, results[0], *primals, **params)
    return results, [tangent if tangent is None else broadcast_to(tangent, results[0].shape)]


def _step(equation: Equation, duals: list[Any]) -> list[tuple[Array, Array | None]]:
    primals, tangents = [dual[0] for dual in duals], [dual[1] for dual in duals]
    if not any(presence(tangents)):
        return [(x, None) for x in equation.primitive.bind(primals, equation.params)]
    if rule := JVP_RULES.get(equation.primitive):
        results, out_tangents = rule(primals, tangents, **equation.params)
    else:
        results, out_tangents = _first_order_jvp(equation, primals, tangents)
    for result, tangent in zip(results, out_tangents, strict=True):
        assert tangent is None or tangent.type.matches(result.type), f"jvp of {equation.primitive}"
    return list(zip(results, out_tangents))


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

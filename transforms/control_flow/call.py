"""The rules shared by primitives that mean `body(*operands)`: transform the body and call again."""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import (
    BATCH_RULES,
    JVP_RULES,
    PARTIAL_EVAL_RULES,
    TRANSPOSE_RULES,
    Linear,
    Primitive,
)
from functrace.core.program import Equation, Program, Var
from functrace.primitives.barrier import barrier
from functrace.primitives.calls import compiled_call
from functrace.transforms.autodiff.jvp import Tangents, jvp_program
from functrace.transforms.autodiff.partial_eval import Halves, PartialEval, partial_eval
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.flags import Flags, flagged, negated, presence, present, spread


def linked_calls(
    equation: Equation, unknown: Flags, halves: PartialEval, saved: Any, residuals: Any
) -> Halves:
    """A call of each half. The known one also defines `saved`; the other also reads `residuals`."""
    operands = flagged(equation.operands, negated(unknown))
    results = [*flagged(equation.results, negated(halves.unknown_outputs)), *saved]
    known = equation.rebound(operands, results, body=halves.known)
    operands = [*residuals, *flagged(equation.operands, unknown)]
    results = flagged(equation.results, halves.unknown_outputs)
    return [known], [equation.rebound(operands, results, body=halves.unknown)]


def partial_eval_call(equation: Equation, unknown: Flags) -> Halves:
    halves = partial_eval(equation.params["body"], unknown)
    residuals = [Var(x.type) for x in halves.residuals]
    return linked_calls(equation, unknown, halves, residuals, residuals)


def register_call_rules(primitive: Primitive) -> None:
    """Give a primitive made by `calling` all four rules. Its other parameters pass through."""

    def jvp(primals: Sequence[Array], tangents: Tangents, *, body: Program, **params: Any) -> Any:
        both, nonzero = jvp_program(body, presence(tangents))
        results = primitive(*primals, *present(tangents), body=both, **params)
        return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)

    def transpose(cotangents: Tangents, *operands: Any, body: Program, **params: Any) -> Tangents:
        linear = tuple(isinstance(x, Linear) for x in operands)
        backward, nonzero = transpose_program(body, linear, presence(cotangents))
        inputs = [*flagged(operands, negated(linear)), *present(cotangents)]
        # Else CSE would find a checkpoint's work in the forward pass, and keep its results.
        inputs = barrier(*inputs) if params.get("prevent_cse") else inputs
        return spread(primitive(*inputs, body=backward, **params), nonzero)

    def batch(axis: Axis, batched: Flags, *operands: Array, body: Program, **params: Any) -> Any:
        mapped, flags = batch_program(body, axis, batched)
        return primitive(*operands, body=mapped, **params), flags

    JVP_RULES[primitive], PARTIAL_EVAL_RULES[primitive] = jvp, partial_eval_call
    TRANSPOSE_RULES[primitive], BATCH_RULES[primitive] = transpose, batch


register_call_rules(compiled_call)

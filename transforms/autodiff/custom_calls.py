"""How `custom_call` and `linear_call`, which custom rules make, are transformed in turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import mapping_over
from functrace.core.errors import NotLinearError
from functrace.core.primitive import BATCH_RULES, JVP_RULES, TRANSPOSE_RULES, Linear
from functrace.core.program import Equation, Program
from functrace.core.tracing import Input, interpret, trace, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.calls import custom_call, linear_call
from functrace.primitives.movement import or_zeros
from functrace.primitives.reductions import sum_over
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.transpose import evaluate_transpose
from functrace.transforms.batching.interpreter import Axis, batch_program, evaluate_batched
from functrace.transforms.flags import Flags, flagged, presence, present, spread

Rule = Callable[[Sequence[Array], Tangents], tuple[Sequence[Array], Tangents]]


def _on_batch(
    function: Callable[..., Tangents],
    axis: Axis,
    arguments: Tangents,
    batched: Sequence[bool],
    wanted: Flags = (),
) -> list[Array | None]:
    """Map a function of arrays and Nones. Every result is batched, but for those among the first
    that are not `wanted` so, which must be the same for all batch elements."""
    there = presence(arguments)
    found: list[bool] = []

    def flat(*inputs: Array) -> list[Array]:
        with mapping_over(axis.name, axis.size):
            results = function(*spread(inputs, there))
        found.extend(presence(results))
        return present(results)

    flags = flagged(batched, there)
    inputs = [
        Input(x.type.with_shape(x.shape[1:])) if flag else Input(x.type, x)
        for x, flag in zip(present(arguments), flags)
    ]
    program, captures = trace(flat, inputs)
    flags = [False] * len(captures) + flags
    results, have = evaluate_batched(program, axis, captures + present(arguments), flags)
    wanted += (True,) * (len(results) - len(wanted))
    results = axis.broadcast(results, have, wanted)
    return spread([x[0] if h > w else x for x, h, w in zip(results, have, wanted)], found)


def _batch_custom_call(
    axis: Axis, batched: Flags, *operands: Array, body: Program, rule: Rule
) -> tuple[list[Array], Flags]:
    # The rule may vary a tangent along the axis although the body does not vary its result.
    inexact = tuple(type.dtype in dtypes.INEXACT for type in body.output_types)
    mapped_body, flags = batch_program(body, axis, batched, inexact)
    count = len(operands)

    @functools.wraps(rule, updated=())
    def batched_rule(primals: Sequence[Array], tangents: Tangents) -> tuple[Any, Tangents]:
        def both(*values: Any) -> Tangents:
            results, out_tangents = rule(values[:count], values[count:])
            return [*results, *out_tangents]

        values = _on_batch(both, axis, [*primals, *tangents], batched + batched, flags)
        return values[: len(flags)], values[len(flags) :]

    return custom_call(*operands, body=mapped_body, rule=batched_rule), flags


def _batch_linear_call(
    axis: Axis,
    batched: Flags,
    *operands: Array,
    known: int,
    backward: Any,
    types: Sequence[ArrayType],
) -> tuple[list[Array], Flags]:
    everything = (True,) * len(types)

    @functools.wraps(backward)
    def batched_backward(saved: Sequence[Array], cotangents: Tangents) -> Tangents:
        one = lambda *values: backward(values[:known], values[known:])
        results = _on_batch(one, axis, [*saved, *cotangents], batched[:known] + everything)
        pairs = zip(results, batched[known:])
        return [x if x is None or flag else sum_over(x, [0]) for x, flag in pairs]

    def batched_forward(saved: Sequence[Array], tangents: Tangents) -> Tangents:
        one = lambda *values: backward.transposed(values[:known], values[known:])
        return _on_batch(one, axis, [*saved, *tangents], batched)

    if hasattr(backward, "transposed"):
        vars(batched_backward)["transposed"] = batched_forward
    mapped = tuple(map(axis.added_to, types))
    return linear_call(*operands, known=known, backward=batched_backward, types=mapped), everything


def _transpose_linear_call(
    cotangents: Tangents, *operands: Any, known: int, backward: Any, types: Sequence[ArrayType]
) -> Tangents:
    return [*[None] * known, *backward(operands[:known], cotangents)]


def _transpose_body(cotangents: Tangents, *operands: Any, body: Program, rule: Rule) -> Tangents:
    return evaluate_transpose(body, operands, cotangents)


JVP_RULES[custom_call] = lambda primals, tangents, *, body, rule: rule(primals, tangents)
BATCH_RULES[custom_call] = _batch_custom_call
TRANSPOSE_RULES[custom_call] = _transpose_body
BATCH_RULES[linear_call] = _batch_linear_call
TRANSPOSE_RULES[linear_call] = _transpose_linear_call


def _run_forwards(
    operands: Sequence[Array], *, known: int, backward: Any, types: Sequence[ArrayType]
) -> list[Array]:
    """A linear_call's value: the transpose of its transpose, which `backward` may carry."""
    if hasattr(backward, "transposed"):
        return list(map(or_zeros, backward.transposed(operands[:known], operands[known:]), types))
    found: list[bool] = []

    def flat(*cotangents: Array) -> list[Array]:
        results = backward(operands[:known], cotangents)
        found.extend(presence(results))
        return present(results)

    program, captures = trace(flat, types)
    arguments: list[Array | Linear] = [*captures, *map(Linear, types)]
    try:
        results = evaluate_transpose(program, arguments, flagged(operands[known:], found))
    except NotLinearError as error:
        raise NotLinearError(
            f"Forward mode of the custom_vjp function `{backward.__name__}` needs a backward rule "
            f"that is linear in its cotangent. Use reverse mode, or custom_jvp.\n  {error}"
        ) from None
    return list(map(or_zeros, results[len(captures) :], types))


def expand_linear_calls(program: Program) -> Program:
    """`program`, with each linear_call in it or in its bodies made into ordinary equations."""
    if not program.uses(linear_call):
        return program

    def step(equation: Equation, operands: list[Array]) -> Sequence[Array]:
        if equation.primitive is linear_call:
            return _run_forwards(operands, **equation.params)
        return equation.primitive.apply(operands, equation.map_bodies(expand_linear_calls))

    expanded = lambda *arguments: interpret(program, arguments, step)
    return program.derive("expanded", lambda: trace_closed(expanded, program.input_types))

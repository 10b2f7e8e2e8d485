"""Derivatives of high order along a curve, under the name of `jax.experimental.jet`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import entry_point, located
from functrace.core.program import Program
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import Input, interpret, trace_closed
from functrace.primitives.movement import broadcast_to, or_zeros
from functrace.primitives.operators import cast
from functrace.transforms.autodiff.jvp import evaluate_jvp
from functrace.transforms.staging import name_of, stage

__all__ = ["jet"]


def _one_order_more(program: Program, fixed: int, width: int, results: int) -> Program:
    """After `fixed` others, the inputs are `width` arrays for each order, lowest first.

    So are the outputs, with `results` for each. A value's tangent is the value of the next order.
    """

    def extended(*inputs: Array) -> list[Array]:
        slopes = [x if x.dtype in dtypes.INEXACT else None for x in inputs[fixed + width :]]
        values, tangents = evaluate_jvp(program, inputs[:-width], [None] * fixed + slopes)
        highest = zip(tangents[-results:], values[-results:])
        return [*values, *(or_zeros(tangent, x.type) for tangent, x in highest)]

    types = program.input_types
    # Without CSE, each order would compute all the lower ones twice.
    return Rewriter(RuleSet()).apply(trace_closed(extended, [*types, *types[-width:]]))


@entry_point
def jet(
    fun: Callable[..., Any],
    primals: Sequence[Any],
    series: Sequence[Sequence[Any]],
    factorial_scaled: bool = True,
) -> tuple[Any, Any]:
    """The value of `fun(*x(t))` at t = 0, and for each of its arrays a list of its derivatives.

    `primals` is x(0), and `series[i]` lists the derivatives of argument i, from the first. If
    `factorial_scaled` is false, both lists hold Taylor coefficients instead. This is forward mode
    applied to itself, so it serves every function that `jvp` does.
    """
    arrays = [as_array(x, "A primal of jet") for x in primals]
    if len(series) != len(arrays) or len(orders := set(map(len, series))) != 1:
        raise ValueError(located("jet needs one series for each primal, all of one length."))
    (order,) = orders
    factors = [1.0 if factorial_scaled else float(math.factorial(k + 1)) for k in range(order)]
    name = f"jet of `{name_of(fun)}`"
    program, captures, tree = stage(fun, [Input(x.type, x) for x in arrays], name)
    count, inputs = len(program.outputs), [*captures, *arrays]
    for k, factor in enumerate(factors):
        program = _one_order_more(program, len(captures), len(arrays), count)
        for x, terms in zip(arrays, series):
            term = cast(terms[k], x.dtype, x.weak_type)
            inputs.append(broadcast_to(_scaled(term, factor), x.shape))
    outputs = interpret(program, inputs)
    terms_out = [
        [_scaled(x, 1 / factor) for x, factor in zip(outputs[count + i :: count], factors)]
        for i in range(count)
    ]
    return tree.unflatten(outputs[:count]), tree.unflatten(terms_out)


def _scaled(x: Array, factor: float) -> Array:
    return x * factor if factor != 1 and x.dtype in dtypes.INEXACT else x

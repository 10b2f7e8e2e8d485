"""Primitives that call a program. Their rules rewrite that program, so are in `transforms`."""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.program import Program
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType

CALLS: set[Primitive] = set()  # all that `calling` has made


def check_arguments(name: str, body: Program, types: Sequence[ArrayType]) -> None:
    expected = body.input_types
    if len(types) != len(expected) or not all(map(ArrayType.matches, types, expected)):
        raise TypeError(located(f"The body of {name} takes {expected}, not {list(types)}."))


def calling(name: str) -> Primitive:
    """A primitive that means `body(*operands)`, whatever its other parameters."""

    def infer(*types: ArrayType, body: Program, **params: Any) -> list[ArrayType]:
        check_arguments(name, body, types)
        return body.output_types

    def inline(*operands: Array, body: Program, **params: Any) -> list[Array]:
        return interpret(body, operands)

    primitive = Primitive(
        name, infer, inline, decompose=inline, multiple_results=True, runs_programs=True
    )
    CALLS.add(primitive)
    return primitive


# A jitted function. Outside a trace, its entry in `EAGER_RULES` compiles the body and runs that.
compiled_call = calling("jit")

# Differentiated by its `rule` parameter in place of its body.
custom_call = calling("custom_call")

# Reverse mode computes its intermediate values again, but for those that its `policy` saves.
checkpoint_call = calling("checkpoint")

# Derivatives are taken of `careful`, which costs more than `body` and agrees with it where active.
guarded = calling("guarded")


def _cannot_run(*operands: Array, **params: Any) -> list[Array]:
    raise AssertionError("a linear_call is always transposed or expanded before it runs")


# A linear map from its operands after the first `known` ones, given only by its transpose:
# `backward(known_operands, cotangents)` returns a cotangent, or None, for each of the others.
linear_call = Primitive(
    "linear_call",
    infer=lambda *operands, known, backward, types: types,
    impl=_cannot_run,
    multiple_results=True,
    runs_programs=True,
)

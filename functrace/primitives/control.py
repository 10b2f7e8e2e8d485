"""Control-flow primitives: types, and their meaning as Python loops.

Their transformation rules live in `transforms`, and their lowerings in `kernels`.
"""

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from functrace.core import dtypes, nans
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Primitive, Rule
from functrace.core.program import Program
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.primitives.calls import check_arguments
from functrace.primitives.movement import reshaped, slice_axis, stacked, zeros
from functrace.primitives.pointwise import select
from functrace.primitives.reductions import reduced

Item = TypeVar("Item")


class LoopOperands(NamedTuple, Generic[Item]):
    """The operands of a loop, or the inputs of its body, by role. `fixed` are loop-invariant."""

    fixed: list[Item]
    carries: list[Item]
    slices: list[Item]  # none in a while loop


def loop_operands(
    items: Sequence[Item], fixed: int, carries: int | None = None
) -> LoopOperands[Item]:
    end = len(items) if carries is None else fixed + carries
    return LoopOperands(list(items[:fixed]), list(items[fixed:end]), list(items[end:]))


def _require_equal(what: str, found: Sequence[ArrayType], expected: Sequence[ArrayType]) -> None:
    if len(found) != len(expected) or not all(map(ArrayType.matches, found, expected)):
        raise TypeError(located(f"{what} gives {list(found)}, not {list(expected)}."))


def _higher_order(name: str, infer: Rule, impl: Rule) -> Primitive:
    return Primitive(name, infer, impl, multiple_results=True, runs_programs=True, native=True)


def _cond_type(index: ArrayType, *types: ArrayType, branches: Sequence[Program]) -> list[ArrayType]:
    _require_equal("The index of cond", [index], [ArrayType((), dtypes.int32)])
    for branch in branches:
        check_arguments("cond", branch, types)
        _require_equal("A branch of cond", branch.output_types, branches[0].output_types)
    return [
        ArrayType(same[0].shape, same[0].dtype, all(type.weak_type for type in same))
        for same in zip(*(branch.output_types for branch in branches))
    ]


def run_cond(index: Array, *operands: Array, branches: Sequence[Program]) -> list[Array]:
    return interpret(branches[int(index)], operands)


# Runs `branches[index]`. The caller keeps the int32 index in range.
cond = _higher_order("cond", _cond_type, run_cond)


def _while_type(*types: ArrayType, test: Program, body: Program, fixed: int) -> list[ArrayType]:
    check_arguments("while", test, types)
    check_arguments("while", body, types)
    _require_equal("The body of while", body.output_types, types[fixed:])
    (active,) = test.output_types
    if active.dtype != dtypes.bool_ or any(
        t.shape[: active.ndim] != active.shape for t in types[fixed:]
    ):
        raise TypeError(located(f"The test of while gives {active} for carries {types[fixed:]}."))
    return body.output_types


def select_active(active: Array, new: Sequence[Array], old: Sequence[Array]) -> list[Array]:
    """`new` for the active batch elements of a loop or a branch, and `old` for the others."""
    if not active.ndim:
        return list(new)
    widened = lambda x: reshaped(active, active.shape + (1,) * (x.ndim - active.ndim))
    return [select(widened(x), x, before) for x, before in zip(new, old)]


def any_active(active: Array) -> Array:
    return reduced(active, "or", range(active.ndim))


def run_while(*operands: Array, test: Program, body: Program, fixed: int) -> list[Array]:
    constants, carries, _ = loop_operands(operands, fixed)
    steps = itertools.count()
    while any_active(active := interpret(test, constants + carries)[0]):
        with nans.in_step(next(steps)):
            carries = select_active(active, interpret(body, constants + carries), carries)
    return carries


# `test` and `body` both take the `fixed` operands, then the carries. Under vmap the test gives one
# flag a batch element, and its shape leads every carry's; the loop runs while any is active.
while_ = _higher_order("while", _while_type, run_while)


def _scan_type(
    *types: ArrayType, body: Program, fixed: int, carries: int, length: int, reverse: bool
) -> list[ArrayType]:
    constants, initial, sequences = loop_operands(types, fixed, carries)
    if any(sequence.shape[:1] != (length,) for sequence in sequences):
        raise TypeError(located(f"A scan of length {length} cannot run over {sequences}."))
    slices = [sequence.with_shape(sequence.shape[1:]) for sequence in sequences]
    check_arguments("scan", body, constants + initial + slices)
    final, emitted = body.output_types[:carries], body.output_types[carries:]
    _require_equal("The body of scan", final, initial)
    return final + [type.with_shape((length, *type.shape)) for type in emitted]


def run_scan(
    *operands: Array, body: Program, fixed: int, carries: int, length: int, reverse: bool
) -> list[Array]:
    constants, state, sequences = loop_operands(operands, fixed, carries)
    if not length:
        return state + [zeros(t.with_shape((0, *t.shape))) for t in body.output_types[carries:]]
    direction, emitted = -1 if reverse else 1, []
    for step in range(length)[::direction]:
        slices = [reshaped(slice_axis(x, 0, step, step + 1), x.shape[1:]) for x in sequences]
        with nans.in_step(step):
            results = interpret(body, constants + state + slices)
        state = results[:carries]
        emitted.append(results[carries:])
    return state + [stacked(values[::direction]) for values in zip(*emitted)]


# `body` takes the `fixed` operands, the `carries` and one slice of each other operand. It returns
# the new carries, then values that the scan stacks.
scan = _higher_order("scan", _scan_type, run_scan)

"""Transforming the body of a scan or a while loop, whose carries feed back into it."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from functrace.core.array import Array
from functrace.core.program import Program
from functrace.core.tracing import interpret, trace, trace_closed
from functrace.primitives.control import (
    LoopOperands,
    any_active,
    cond,
    loop_operands,
    select_active,
    while_,
)
from functrace.primitives.movement import or_zeros
from functrace.transforms.autodiff.jvp import Tangents, jvp_program
from functrace.transforms.autodiff.partial_eval import PartialEval, partial_eval
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.control_flow.bodies import (
    carry_fixed_point,
    dependencies,
    rewired,
    sharing_inputs,
)
from functrace.transforms.flags import Flags, flagged, presence, spread

Item = TypeVar("Item")
Step = Callable[..., Sequence[Array]]


def _with_carries(flags: Sequence[bool], fixed: int, carries: Flags) -> Flags:
    """The flags of a body's inputs, with those of the carries replaced."""
    return (*flags[:fixed], *carries, *flags[fixed + len(carries) :])


def _forcing(body: Program, carries: Flags) -> Flags:
    """Flags for a body's outputs: a carry must come out as it went in."""
    return carries + (False,) * (len(body.outputs) - len(carries))


class JointLoop(NamedTuple):
    """A loop over values and tangents. In each role, the tangents follow the values."""

    body: Program
    operands: LoopOperands[Array]
    nonzero: Flags  # which results of the original loop have a tangent
    carries: int  # how many the original loop has

    def separate(self, results: Sequence[Array]) -> tuple[list[Array], Tangents]:
        """The original loop's results and their tangents, from this loop's results."""
        end = len(self.operands.carries)
        emitted = end + len(self.nonzero) - self.carries
        tangents = [*results[self.carries : end], *results[emitted:]]
        return [*results[: self.carries], *results[end:emitted]], spread(tangents, self.nonzero)


def _by_role(items: Sequence[Item], flags: Flags, fixed: int, carries: int) -> LoopOperands[Item]:
    """Regroup all the values, then the tangents of the flagged ones."""
    values = loop_operands(items[: len(flags)], fixed, carries)
    counts = sum(flags[:fixed]), sum(flags[fixed : fixed + carries])
    tangents = loop_operands(items[len(flags) :], *counts)
    return LoopOperands(*(a + b for a, b in zip(values, tangents)))


def jvp_of_loop(
    body: Program, primals: Sequence[Array], tangents: Tangents, fixed: int, carries: int
) -> JointLoop:
    given = presence(tangents)
    both, nonzero = carry_fixed_point(
        given[fixed : fixed + carries],
        lambda flags: jvp_program(body, _with_carries(given, fixed, flags), _forcing(body, flags)),
    )
    flags = _with_carries(given, fixed, nonzero[:carries])
    filled = [or_zeros(t, x.type) for t, x in flagged(zip(tangents, primals), flags)]
    inputs = itertools.chain(*_by_role(both.inputs, flags, fixed, carries))
    outputs = itertools.chain(*_by_role(both.outputs, nonzero, 0, carries))
    operands = _by_role([*primals, *filled], flags, fixed, carries)
    return JointLoop(rewired(both, inputs, outputs), operands, nonzero, carries)


def partial_eval_loop(
    body: Program, unknown: Flags, fixed: int, carries: int
) -> tuple[PartialEval, Flags]:
    """The halves of the body, and which of its inputs are unknown at some step."""

    def split(flags: Flags) -> tuple[PartialEval, Flags]:
        halves = partial_eval(body, _with_carries(unknown, fixed, flags), _forcing(body, flags))
        return halves, halves.unknown_outputs

    halves, outputs = carry_fixed_point(unknown[fixed : fixed + carries], split)
    return halves, _with_carries(unknown, fixed, outputs[:carries])


def outputs_with_cotangents(body: Program, fixed: int, carries: int, nonzero: Flags) -> Flags:
    """Which outputs of the body have a cotangent at some step."""

    def step(flags: Flags) -> tuple[None, Flags]:
        read = dependencies(body, flagged(body.outputs, flags + nonzero[carries:]))
        return None, tuple(var in read for var in body.inputs[fixed : fixed + carries])

    return carry_fixed_point(nonzero[:carries], step)[1] + nonzero[carries:]


def batched_loop(
    body: Program, axis: Axis, operands: Sequence[Array], batched: Flags, fixed: int, carries: int
) -> tuple[Program, LoopOperands[Array], Flags]:
    """The batched body, the operands for it, and which results are batched."""
    given = batched[fixed : fixed + carries]
    mapped, outputs = carry_fixed_point(
        given,
        lambda flags: batch_program(
            body, axis, _with_carries(batched, fixed, flags), _forcing(body, flags)
        ),
    )
    constants, initial, sequences = loop_operands(operands, fixed, carries)
    initial = axis.broadcast(initial, given, outputs)
    return mapped, LoopOperands(constants, initial, sequences), outputs


def with_scalar_test(test: Program, body: Program, fixed: int) -> tuple[Program, Program]:
    """The same loop with a scalar test. Its body leaves finished batch elements unchanged."""
    if not test.output_types[0].ndim:
        return test, body

    def step(*inputs: Array) -> list[Array]:
        return select_active(interpret(test, inputs)[0], interpret(body, inputs), inputs[fixed:])

    going = lambda *inputs: [any_active(interpret(test, inputs)[0])]
    return trace_closed(going, test.input_types), trace_closed(step, body.input_types)


def _traced_together(
    functions: Sequence[Step], operands: Sequence[Array]
) -> tuple[list[Program], list[Array]]:
    """Programs that all take the arrays which any of the functions closes over, then `operands`."""
    traced = [trace(function, [x.type for x in operands]) for function in functions]
    programs = sharing_inputs([t.program for t in traced], [len(t.captures) for t in traced])
    return programs, [x for t in traced for x in t.captures]


def repeat_while(going: Callable[..., Array], step: Step, initial: Sequence[Array]) -> list[Array]:
    """A while loop over functions of flat arrays, which may close over others."""
    (test, body), constants = _traced_together([lambda *state: [going(*state)], step], initial)
    return while_(*constants, *initial, test=test, body=body, fixed=len(constants))


def switch(index: Array, cases: Sequence[Step], operands: Sequence[Array]) -> list[Array]:
    """A cond over functions of flat arrays, which may close over others."""
    branches, constants = _traced_together(cases, operands)
    return cond(index, *constants, *operands, branches=tuple(branches))

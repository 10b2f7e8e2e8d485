"""Reverse mode through a while loop, in O(n log n) time and with room for 32 carries.

Going back over step t needs the known carries as they were before it. Whenever the loop is run
forwards, the state before step s is stored in the slot for the lowest set bit of s. Having reached
t, the slots therefore hold every state whose number is t with some of its lowest bits cleared. So
the state before t - 1 is found by clearing the lowest set bit of t and running on from there.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.errors import NotLinearError, located
from functrace.core.program import Program
from functrace.core.tracing import Linear, Primitive, interpret, trace, trace_closed
from functrace.primitives.control import advance_lanes, any_lane, cond, loop_operands, while_
from functrace.primitives.indexed import gather, put_row
from functrace.primitives.movement import or_zeros, zeros
from functrace.primitives.pointwise import add, bitcast, converted, like, maximum
from functrace.primitives.reductions import reduced
from functrace.transforms.batching import BATCH_RULES, Axis
from functrace.transforms.bodies import rewired, sharing_inputs
from functrace.transforms.forward import Tangents, flagged, presence, spread
from functrace.transforms.loop_bodies import outputs_with_cotangents, unzipped_loop
from functrace.transforms.sparse_sums import scattering_into_sums
from functrace.transforms.transpose import TRANSPOSE_RULES, transpose_program
from functrace.transforms.unzip import negated, unzip

_SLOTS = Axis(32)
Step = Callable[..., Sequence[Array]]

# A count that is at least its operand, and the same in all lanes of any vmap. The lanes then walk
# back together, and the slots are not selected lane by lane at each step.
_longest: Primitive = Primitive(
    "longest",
    infer=lambda count: count,
    impl=lambda xp, count: count,
    decompose=lambda count: count,
)
BATCH_RULES[_longest] = lambda axis, batched, counts: (
    [_longest(reduced(counts, "max", [0]))],
    [False],
)


def _loop(going: Callable[..., Array], step: Step, initial: Sequence[Array]) -> list[Array]:
    """A while loop over functions of flat arrays, which may close over others."""
    types = [x.type for x in initial]
    traced = [trace(lambda *carries: [going(*carries)], types), trace(step, types)]
    test, body = sharing_inputs([t.program for t in traced], [len(t.captures) for t in traced])
    constants = [x for t in traced for x in t.captures]
    return while_(*constants, *initial, test=test, body=body, fixed=len(constants))


def _only_if(flag: Array, step: Step, values: Sequence[Array]) -> list[Array]:
    """`step(*values)` if `flag` holds, else `values`."""
    types = [x.type for x in values]
    program, captures = trace(step, types)
    keep = trace_closed(lambda *same: same, types)
    branches = tuple(sharing_inputs([keep, program], [0, len(captures)]))
    return cond(converted(flag, dtypes.int32), *captures, *values, branches=branches)


def _slot(number: Array) -> Array:
    """0 for 0, and otherwise 1 + the place of the lowest set bit: a float's exponent gives it."""
    lowest = converted(number & -number, dtypes.float32)
    return maximum((bitcast(lowest, dtype=dtypes.int32) >> 23) - 126, like(number, 0))


def _without_lanes(test: Program, body: Program, fixed: int) -> tuple[Program, Program]:
    """The same loop with one flag for its test. Its body holds finished lanes still."""
    if not test.output_types[0].ndim:
        return test, body

    def step(*inputs: Array) -> list[Array]:
        return advance_lanes(interpret(test, inputs)[0], interpret(body, inputs), inputs[fixed:])

    going = lambda *inputs: [any_lane(interpret(test, inputs)[0])]
    return trace_closed(going, test.input_types), trace_closed(step, body.input_types)


def _walk_back(
    going: Callable[..., Array],
    advance: Step,
    initial: Sequence[Array],
    pull_back: Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]],
    cotangents: Sequence[Array],
) -> list[Array]:
    """Apply `pull_back(state, cotangents)` at each state that the loop steps from, last first."""
    zero, size = scalar(0, dtypes.int32), len(initial)
    counting = lambda count, *state: [count + 1, *advance(*state)]
    count = _loop(lambda count, *state: going(*state), counting, [zero, *initial])[0]

    def forwards(number: Array, *values: Array) -> list[Array]:
        state = _only_if(number < count, advance, values[:size])
        number = number + 1
        slot = _slot(number)
        return [number, *state, *(put_row(*pair, slot) for pair in zip(values[size:], state))]

    def backwards(after: Array, stored: Array, *values: Array) -> list[Array]:
        target, stacks, slot = after - 1, values[:size], _slot(stored)
        start = [stored, *(gather(stack, slot) for stack in stacks), *stacks]
        _, *reached = _loop(lambda number, *_: number < target, forwards, start)
        step = lambda *cotangents: pull_back(reached[:size], cotangents)
        pulled = _only_if(target < count, step, values[size:])
        return [target, target & (target - 1), *reached[size:], *pulled]

    start = [_longest(count), zero, *map(_SLOTS.repeat, initial), *cotangents]
    return _loop(lambda after, *_: after > 0, backwards, start)[2 + size :]


def _transpose(
    cotangents: Tangents, *operands: Any, test: Program, body: Program, fixed: int
) -> Tangents:
    given = tuple(isinstance(x, Linear) for x in operands)
    test, body = _without_lanes(test, body, fixed)
    halves, linear = unzipped_loop(body, given, fixed, len(body.outputs))
    tests = unzip(test, linear)
    if tests.unknown_outputs[0]:
        problem = "Cannot transpose a function that is not linear: a while loop tests its input."
        raise NotLinearError(located(problem))
    constants = flagged(operands[:fixed], negated(linear[:fixed]))
    initial = flagged(operands[fixed:], negated(linear[fixed:]))
    known_step = rewired(halves.known, outputs=halves.known.outputs[: len(initial)])

    reached = outputs_with_cotangents(body, fixed, len(body.outputs), presence(cotangents))
    nonzero = tuple(a and b for a, b in zip(reached, linear[fixed:]))
    backward, found = transpose_program(body, linear, nonzero, (False,) * fixed + nonzero)
    totals = [zeros(x.type) for x in flagged(operands[:fixed], found[:fixed])]
    final = [or_zeros(*pair) for pair in flagged(zip(cotangents, body.output_types), nonzero)]

    count = len(constants) + len(initial)

    def summing(*inputs: Array) -> list[Array]:
        known, sums, carried = loop_operands(inputs, count, len(totals))
        results = interpret(backward, known + carried)
        return [*map(add, sums, results), *results[len(sums) :]]

    types = [x.type for x in (*constants, *initial, *totals, *final)]
    pull_back = scattering_into_sums(trace_closed(summing, types))

    results = _walk_back(
        lambda *state: interpret(tests.known, [*constants, *state])[0],
        lambda *state: interpret(known_step, [*constants, *state]),
        initial,
        lambda state, values: interpret(pull_back, [*constants, *state, *values]),
        totals + final,
    )
    return [x if flag else None for x, flag in zip(spread(results, found), given)]


TRANSPOSE_RULES[while_] = _transpose

"""Reverse mode through a while loop, by logarithmic checkpointing: O(n log n) time, 32 carries.

Going back over step t needs the known carries as they were before it. Whenever the loop is run
forwards, the state before step s is stored in the slot for the lowest set bit of s. Having reached
t, the slots therefore hold every state whose number is t with some of its lowest bits cleared. So
the state before t - 1 is found by clearing the lowest set bit of t and running on from there.

Storing a state costs its whole size. If a step needs only a few of its elements, as when it updates
an array in place, the same scheme runs over blocks of steps, and stacks the residuals of one block.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.errors import NotLinearError, located
from functrace.core.primitive import BATCH_RULES, TRANSPOSE_RULES, Linear, Primitive
from functrace.core.program import Program
from functrace.core.tracing import interpret
from functrace.core.types import ArrayType
from functrace.primitives.control import loop_operands, while_
from functrace.primitives.indexed import gather, put_row
from functrace.primitives.movement import or_zeros, zeros
from functrace.primitives.pointwise import bitcast, converted, like, maximum
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.partial_eval import partial_eval
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.control_flow import fixed_point
from functrace.transforms.control_flow.bodies import inline_jit_calls, rewired
from functrace.transforms.control_flow.checkpoint import without_barriers
from functrace.transforms.control_flow.fixed_point import (
    Step,
    outputs_with_cotangents,
    repeat_while,
)
from functrace.transforms.control_flow.residuals import saving_only, smallest_to_save
from functrace.transforms.control_flow.scatter_add import add_to, summing_step
from functrace.transforms.control_flow.updates import is_large
from functrace.transforms.flags import flagged, negated, presence, spread

_SLOTS = 32
_BLOCK_ROOM = 4  # the residuals of a block fill as much memory as this many states
_MIN_BLOCK = 16
PullBack = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]

# A count that is at least its operand, and the same for all batch elements of any vmap. They then
# walk back together, and the slots need no select at each step.
_batch_max: Primitive = Primitive(
    "longest",
    infer=lambda count: count,
    impl=lambda xp, count: count,
    decompose=lambda count: count,
)
BATCH_RULES[_batch_max] = lambda axis, batched, counts: (
    [_batch_max(reduced(counts, "max", [0]))],
    [False],
)


def _only_if(flag: Array, step: Step, values: Sequence[Array]) -> list[Array]:
    """`step(*values)` if `flag` holds, else `values`."""
    return fixed_point.switch(converted(flag, dtypes.int32), [lambda *same: same, step], values)


def _slot(number: Array) -> Array:
    """0 for 0, and otherwise 1 + the place of the lowest set bit: a float's exponent gives it."""
    lowest = converted(number & -number, dtypes.float32)
    return maximum((bitcast(lowest, dtype=dtypes.int32) >> 23) - 126, like(number, 0))


def _walk_back(
    going: Callable[..., Array],
    advance: Step,
    initial: Sequence[Array],
    pull_back: PullBack,
    cotangents: Sequence[Array],
    slots: int,
) -> list[Array]:
    """Apply `pull_back(state, cotangents)` at each state that the loop steps from, last first."""
    zero, size = scalar(0, dtypes.int32), len(initial)
    counting = lambda count, *state: [count + 1, *advance(*state)]
    count = repeat_while(lambda count, *state: going(*state), counting, [zero, *initial])[0]

    def forwards(number: Array, *values: Array) -> list[Array]:
        state = _only_if(number < count, advance, values[:size])
        number = number + 1
        slot = _slot(number)
        return [number, *state, *(put_row(*pair, slot) for pair in zip(values[size:], state))]

    def backwards(after: Array, stored: Array, *values: Array) -> list[Array]:
        target, stacks, slot = after - 1, values[:size], _slot(stored)
        start = [stored, *(gather(stack, slot) for stack in stacks), *stacks]
        _, *reached = repeat_while(lambda number, *_: number < target, forwards, start)
        step = lambda *cotangents: pull_back(reached[:size], cotangents)
        pulled = _only_if(target < count, step, values[size:])
        return [target, target & (target - 1), *reached[size:], *pulled]

    start = [_batch_max(count), zero, *map(Axis(slots).repeat, initial), *cotangents]
    return repeat_while(lambda after, *_: after > 0, backwards, start)[2 + size :]


def _in_blocks(
    going: Callable[..., Array],
    record: Step,
    residual_types: Sequence[ArrayType],
    pull_back: PullBack,
    length: int,
) -> tuple[Step, PullBack]:
    """An `advance` and a `pull_back` that cover up to `length` steps. `record(*state)` gives the
    next state and then the step's residuals, which the given `pull_back` takes for a state."""
    zero = scalar(0, dtypes.int32)

    def run(state: Sequence[Array], stacks: Sequence[Array]) -> list[Array]:
        size = len(state)

        def step(number: Array, *values: Array) -> list[Array]:
            results = record(*values[:size])
            rows = zip(values[size:], results[size:])
            return [number + 1, *results[:size], *(put_row(*pair, number) for pair in rows)]

        in_block = lambda number, *values: (number < length) & going(*values[:size])
        return repeat_while(in_block, step, [zero, *state, *stacks])

    def pull_back_block(state: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
        count, *values = run(state, [zeros(Axis(length).added_to(t)) for t in residual_types])

        def step(after: Array, *cotangents: Array) -> list[Array]:
            residuals = [gather(stack, after - 1) for stack in values[len(state) :]]
            return [after - 1, *pull_back(residuals, cotangents)]

        return repeat_while(lambda after, *_: after > 0, step, [count, *cotangents])[1:]

    return lambda *state: run(state, [])[1:], pull_back_block


def _transpose(
    cotangents: Tangents, *operands: Any, test: Program, body: Program, fixed: int
) -> Tangents:
    given = tuple(isinstance(x, Linear) for x in operands)
    test, body = fixed_point.with_scalar_test(test, inline_jit_calls(body), fixed)
    halves, linear = fixed_point.partial_eval_loop(body, given, fixed, len(body.outputs))
    tests = partial_eval(test, linear)
    if tests.unknown_outputs[0]:
        problem = "Cannot transpose a function that is not linear: a while loop tests its input."
        raise NotLinearError(located(problem))
    constants = flagged(operands[:fixed], negated(linear[:fixed]))
    initial = flagged(operands[fixed:], negated(linear[fixed:]))
    known_step = rewired(halves.known, outputs=halves.known_outputs)

    reached = outputs_with_cotangents(body, fixed, len(body.outputs), presence(cotangents))
    shared, state = halves.known.inputs[: len(constants)], halves.known.inputs[len(constants) :]
    short = saving_only(halves, smallest_to_save(halves, free=set(shared)))
    stacked = [var for var in short.residuals if var not in shared]
    room = _BLOCK_ROOM * sum(var.type.nbytes for var in state if is_large(var))
    length = min(room // max(sum(var.type.nbytes for var in stacked), 4), 2**30)
    if blocked := length >= _MIN_BLOCK:
        inputs = *shared, *stacked, *short.unknown_inputs
        step = rewired(without_barriers(short.unknown), inputs)
    else:
        inputs = *flagged(body.inputs, negated(linear)), *flagged(body.inputs, linear)
        step = rewired(body, inputs, flagged(body.outputs, linear[fixed:]))
    count, sums = len(inputs) - sum(linear), sum(linear[:fixed])
    nonzero = tuple(flagged(reached, linear[fixed:]))
    flags = (False,) * count + (True,) * sum(linear)
    backward, found = transpose_program(step, flags, nonzero, (False,) * (count + sums) + nonzero)
    found = tuple(map(bool, spread(found[count:], linear)))
    totals = [x.type for x in flagged(operands[:fixed], found[:fixed])]
    final = [or_zeros(*pair) for pair in flagged(zip(cotangents, body.output_types), found[fixed:])]

    def summing(*inputs: Array) -> list[Array]:
        known, sums, carried = loop_operands(inputs, count, len(totals))
        results = interpret(backward, known + carried)
        return [*map(add_to, sums, results), *results[len(sums) :]]

    types = step.input_types[:count] + totals + [x.type for x in final]
    terms = lambda type: 2**31  # the number of steps is unknown
    summed = summing_step(summing, types, range(count, count + len(totals)), terms)
    start = [*map(zeros, summed.input_types[count : count + len(totals)]), *final]

    def on_state(program: Program) -> Step:
        return lambda *state: interpret(program, [*constants, *state])

    going = lambda *state: on_state(tests.known)(*state)[0]
    advance = on_state(known_step)
    pull_back: PullBack = lambda known, values: on_state(summed)(*known, *values)
    if blocked:
        record = on_state(rewired(short.known, outputs=(*short.known_outputs, *stacked)))
        advance, pull_back = _in_blocks(going, record, [x.type for x in stacked], pull_back, length)
    slots = _SLOTS + 2 - length.bit_length() if blocked else _SLOTS  # enough for 2**31 steps
    results = _walk_back(going, advance, initial, pull_back, start, slots)
    results[: len(totals)] = [converted(x, t.dtype, t.weak_type) for x, t in zip(results, totals)]
    return [x if flag else None for x, flag in zip(spread(results, found), given)]


TRANSPOSE_RULES[while_] = _transpose

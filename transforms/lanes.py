"""Running a body under vmap when only some lanes should run it.

The others' results are thrown away by a select, but that is not enough. Their cotangents are
zero, and zero times a NaN computed in such a lane would reach the gradient; and a loop in such a
lane might never end. So idle lanes are given harmless inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.program import Program
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.callback import callback
from functrace.primitives.calls import calling
from functrace.primitives.control import advance_lanes, any_lane, cond, scan, while_
from functrace.primitives.indexed import gather
from functrace.primitives.movement import iota, zeros
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduced
from functrace.transforms.batching import BATCH_RULES, Axis, batch_program, evaluate_batched
from functrace.transforms.bodies import dependencies, rewired, unzipping_as_call
from functrace.transforms.forward import JVP_RULES, Flags, evaluate_jvp, flagged
from functrace.transforms.unzip import UNZIP_RULES, negated

# A shared operand up to this size is given to each lane, so that its gradient can be masked there.
_LARGEST_REPEATED = 16

# Means `body`. Derivatives are taken of `careful`, which agrees with it in the lanes that count
# and costs more.
_guarded = calling("guarded")


def _batch_guarded(
    axis: Axis, batched: Flags, *operands: Array, body: Program, careful: Program
) -> tuple[list[Array], Flags]:
    everything = (True,) * len(body.outputs)
    body, careful = (batch_program(p, axis, batched, everything)[0] for p in (body, careful))
    return _guarded(*operands, body=body, careful=careful), everything


JVP_RULES[_guarded] = lambda xs, tangents, *, body, careful: evaluate_jvp(careful, xs, tangents)
UNZIP_RULES[_guarded], BATCH_RULES[_guarded] = unzipping_as_call("careful"), _batch_guarded


def on_all_lanes(
    program: Program, axis: Axis, operands: Sequence[Array], batched: Sequence[bool]
) -> list[Array]:
    """The program's outputs, each with the batch axis."""
    outputs, flags = evaluate_batched(program, axis, operands, batched)
    return [x if flag else axis.repeat(x) for x, flag in zip(outputs, flags)]


def lane_by_lane(
    function: Callable[..., Sequence[Array]], axis: Axis, operands: Sequence[Array], batched: Flags
) -> list[Array]:
    """Map a function by a loop, so that its effects happen as in a Python loop over the lanes."""
    types = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched)]
    body, shared = trace_closed(function, types), negated(batched)
    return scan(
        *flagged(operands, shared),
        *flagged(operands, batched),
        body=rewired(body, flagged(body.inputs, shared) + flagged(body.inputs, batched)),
        fixed=sum(shared),
        carries=0,
        length=axis.size,
        reverse=False,
    )


def _with_zeros(
    program: Program,
    axis: Axis,
    active: Array,
    operands: Sequence[Array],
    batched: Flags,
    masked: Flags,
) -> list[Array]:
    """Idle lanes read zeros for the `masked` operands, so nothing flows back from those lanes."""

    def mask(x: Array, flag: bool) -> Array:
        return advance_lanes(active, [x if flag else axis.repeat(x)], [like(x, 0)])[0]

    inputs = [mask(x, flag) if wanted else x for x, flag, wanted in zip(operands, batched, masked)]
    return on_all_lanes(program, axis, inputs, [a or b for a, b in zip(batched, masked)])


def _with_copies(
    program: Program, axis: Axis, active: Array, operands: Sequence[Array], batched: Flags
) -> list[Array]:
    """Idle lanes repeat the work of an active one, and if there is none then nothing runs."""

    def run(active: Array, *operands: Array) -> list[Array]:
        lanes = iota(size=axis.size, dtype=dtypes.int32)
        model = reduced(select(active, lanes, like(lanes, 0)), "max", [0])
        copied = lambda x: advance_lanes(active, [x], [gather(x, model)])[0]
        inputs = [copied(x) if flag else x for x, flag in zip(operands, batched)]
        return on_all_lanes(program, axis, inputs, batched)

    skip = lambda *_: [zeros(axis.added_to(type)) for type in program.output_types]
    types = [x.type for x in (active, *operands)]
    branches = trace_closed(skip, types), trace_closed(run, types)
    return cond(converted(any_lane(active), dtypes.int32), active, *operands, branches=branches)


def on_active_lanes(
    program: Program, axis: Axis, active: Array, operands: Sequence[Array], batched: Flags
) -> list[Array]:
    """The program's outputs, batched. They mean nothing in lanes that are not `active`, and the
    caller must select other values there."""
    if axis.is_used_in(program):  # a collective reads the idle lanes too
        return on_all_lanes(program, axis, operands, batched)
    if program.uses(while_) or program.uses(callback):
        return _with_copies(program, axis, active, operands, batched)
    read = dependencies(program, [x for x in program.outputs if x.type.dtype in dtypes.INEXACT])
    smooth = tuple(var in read and var.type.dtype in dtypes.INEXACT for var in program.inputs)
    if not any(smooth):
        return on_all_lanes(program, axis, operands, batched)
    shared = [x for x, flag in flagged(zip(operands, batched), smooth) if not flag]

    def careful(active: Array, *inputs: Any) -> list[Array]:
        if all(x.size <= _LARGEST_REPEATED for x in shared):
            return _with_zeros(program, axis, active, inputs, batched, smooth)
        return _with_copies(program, axis, active, inputs, batched)

    plain, _ = batch_program(program, axis, batched, (True,) * len(program.outputs))
    types = [x.type for x in (active, *operands)]
    body = trace_closed(lambda active, *inputs: interpret(plain, inputs), types)
    return _guarded(active, *operands, body=body, careful=trace_closed(careful, types))

"""Running a body under vmap when only some lanes should run it.

The others' results are thrown away by a select, but that is not enough. Their cotangents are
zero, and zero times a NaN computed in such a lane would reach the gradient; and a loop in such a
lane might never end. So idle lanes are given harmless inputs. A large array is neither selected nor
replaced as a whole: its updates are predicated, and what is read from it is masked.
"""

from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES
from functrace.core.program import Equation, Program
from functrace.core.settings import config
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.callback import callback, check
from functrace.primitives.calls import guarded
from functrace.primitives.control import advance_lanes, any_lane, cond, scan, while_
from functrace.primitives.indexed import gather
from functrace.primitives.movement import iota, slice_, zeros
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduced
from functrace.transforms.autodiff.jvp import evaluate_jvp
from functrace.transforms.batching.interpreter import Axis, batch_program, evaluate_batched
from functrace.transforms.control_flow.bodies import dependencies, partial_eval_as_call, rewired
from functrace.transforms.control_flow.predication import Mask, masked, predicated, unmasked
from functrace.transforms.control_flow.updates import is_large, updated_in_all
from functrace.transforms.flags import Flags, flagged, negated, presence

# A shared operand up to this size is given to each lane, so that its gradient can be masked there.
_MAX_REPEATED = 16


def _batch_guarded(
    axis: Axis, batched: Flags, *operands: Array, body: Program, careful: Program
) -> tuple[list[Array], Flags]:
    everything = (True,) * len(body.outputs)
    body, careful = (batch_program(p, axis, batched, everything)[0] for p in (body, careful))
    return guarded(*operands, body=body, careful=careful), everything


JVP_RULES[guarded] = lambda xs, tangents, *, body, careful: evaluate_jvp(careful, xs, tangents)
PARTIAL_EVAL_RULES[guarded], BATCH_RULES[guarded] = partial_eval_as_call("careful"), _batch_guarded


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


def needs_lane_order(program: Program) -> bool:
    """Whether it has effects other than checks, which an idle lane can repeat without harm."""

    def found(equation: Equation) -> bool:
        own = equation.primitive.has_effects and equation.primitive is not check
        return own or any(map(needs_lane_order, equation.bodies()))

    return program.has_effects and any(map(found, program.equations))


def _batch_masked(
    axis: Axis, batched: Flags, active: Array, x: Array, *, copied: bool
) -> tuple[list[Array], Flags]:
    if not copied:
        return advance_lanes(active, [x if batched[1] else axis.repeat(x)], [like(x, 0)]), (True,)
    if not batched[1]:
        return [x], (False,)
    lanes = iota(size=axis.size, dtype=dtypes.int32)
    model = reduced(select(active, lanes, like(lanes, 0)), "max", [0])
    return advance_lanes(active, [x], [gather(x, model)]), (True,)


BATCH_RULES[masked] = _batch_masked


def _zeroed(active: Array, x: Array) -> Array:
    """Idle lanes read zeros, so nothing flows back from them."""
    return masked(active, x, copied=False) if x.dtype in dtypes.INEXACT else x


def _copied(active: Array, x: Array) -> Array:
    """Idle lanes repeat the work of an active one."""
    return masked(active, x, copied=True)


def on_active_lanes(
    program: Program,
    axis: Axis,
    active: Array,
    operands: Sequence[Array],
    batched: Flags,
    bases: Sequence[int | None],
) -> list[Array]:
    """The program's outputs, batched. In idle lanes, each that has the number of an operand in
    `bases` is that operand, which must be batched, and the others mean nothing."""
    if axis.is_used_in(program):  # a collective reads the idle lanes too
        return on_all_lanes(program, axis, operands, batched)
    types = [x.type for x in (active, *operands)]
    picks = program.uses(gather) or program.uses(slice_)
    exposed = tuple(
        number in bases or picks and flag and is_large(var)
        for number, (var, flag) in enumerate(zip(program.inputs, batched))
    )

    def mapped(mask: Mask, hidden: Flags) -> Program:
        """The `hidden` inputs are masked at once, and the exposed ones where they are read."""
        body = predicated(program, presence(bases), mask, exposed)

        def one_lane(active: Array, *inputs: Array) -> list[Array]:
            given = zip(inputs, hidden, exposed)
            inputs = tuple(mask(active, x) if now and not later else x for x, now, later in given)
            return interpret(body, [active, *inputs])

        everything = (True,) * len(bases)
        lane = trace_closed(one_lane, body.input_types)
        return batch_program(lane, axis, (True, *batched), everything)[0]

    def with_copies(active: Array, *inputs: Array) -> list[Array]:
        """If no lane is active then nothing runs."""
        pairs = list(zip(bases, map(axis.added_to, program.output_types)))
        skip = lambda _, *inputs: [zeros(type) if n is None else inputs[n] for n, type in pairs]
        branches = trace_closed(skip, types), mapped(_copied, batched)
        return cond(converted(any_lane(active), dtypes.int32), active, *inputs, branches=branches)

    if program.uses(while_) or program.uses(callback) or program.has_effects or config.debug_nans:
        return with_copies(active, *operands)
    read = dependencies(program, [x for x in program.outputs if x.type.dtype in dtypes.INEXACT])
    smooth = tuple(var in read and var.type.dtype in dtypes.INEXACT for var in program.inputs)
    plain = mapped(unmasked, smooth)
    if not any(smooth):
        return interpret(plain, [active, *operands])
    shared = [x for x, flag in flagged(zip(operands, batched), smooth) if not flag]
    if all(x.size <= _MAX_REPEATED for x in shared):
        return guarded(active, *operands, body=plain, careful=mapped(_zeroed, smooth))
    return guarded(active, *operands, body=plain, careful=trace_closed(with_copies, types))


def lane_updates(programs: Sequence[Program], axis: Axis) -> tuple[int | None, ...]:
    """For each output, the input that all the programs update, if they can be predicated."""
    bases = updated_in_all(programs)
    return (None,) * len(bases) if any(map(axis.is_used_in, programs)) else bases

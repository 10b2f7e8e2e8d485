"""Masked execution: running a body under vmap when only some batch elements are active.

A select discards the results of the inactive elements, but that is not enough. Their cotangents
are zero, and zero times a NaN computed there would reach the gradient; and a loop there might never
end. So inactive elements are given harmless inputs. A large array is neither selected nor replaced
as a whole: its updates are predicated, and what is read from it is masked.
"""

from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import BATCH_RULES, JVP_RULES, PARTIAL_EVAL_RULES
from functrace.core.program import Atom, Program
from functrace.core.settings import config
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.callback import callback, check
from functrace.primitives.calls import guarded
from functrace.primitives.control import any_active, cond, scan, select_active, while_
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

# A shared operand up to this size is broadcast over the batch, so that its gradient can be masked.
_MAX_REPEATED = 16


def _batch_guarded(
    axis: Axis, batched: Flags, *operands: Array, body: Program, careful: Program
) -> tuple[list[Array], Flags]:
    everything = (True,) * len(body.outputs)
    body, careful = (batch_program(p, axis, batched, everything)[0] for p in (body, careful))
    return guarded(*operands, body=body, careful=careful), everything


JVP_RULES[guarded] = lambda xs, tangents, *, body, careful: evaluate_jvp(careful, xs, tangents)
PARTIAL_EVAL_RULES[guarded], BATCH_RULES[guarded] = partial_eval_as_call("careful"), _batch_guarded


def sequential_map(
    function: Callable[..., Sequence[Array]], axis: Axis, operands: Sequence[Array], batched: Flags
) -> list[Array]:
    """Map a function by a loop, so that its effects happen as in a Python loop over the batch."""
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


def has_ordered_effects(program: Program) -> bool:
    """Whether it has effects other than checks, which an inactive element can safely repeat."""
    is_ordered = lambda equation: equation.primitive.has_effects and equation.primitive is not check
    return program.has("ordered effects", is_ordered)


def _batch_masked(
    axis: Axis, batched: Flags, active: Array, x: Array, *, copied: bool
) -> tuple[list[Array], Flags]:
    if not copied:
        return select_active(active, axis.broadcast([x], batched[1:]), [like(x, 0)]), (True,)
    if not batched[1]:
        return [x], (False,)
    numbers = iota(size=axis.size, dtype=dtypes.int32)
    model = reduced(select(active, numbers, like(numbers, 0)), "max", [0])
    return select_active(active, [x], [gather(x, model)]), (True,)


BATCH_RULES[masked] = _batch_masked


def _zeroed(active: Array, x: Array) -> Array:
    """Inactive elements read zeros, so nothing flows back from them."""
    return masked(active, x, copied=False) if x.dtype in dtypes.INEXACT else x


def _copied(active: Array, x: Array) -> Array:
    """Inactive elements repeat the work of an active one."""
    return masked(active, x, copied=True)


def _split_after_collectives(program: Program, axis: Axis) -> tuple[Program, Program]:
    """The collectives with all that they read, which inactive elements must run too; then the rest.

    The first returns the inputs of the second, which begin with those of `program`.
    """
    first, rest, read = [], [], set[Atom]()
    for equation in reversed(program.equations):
        if axis.is_used_by(equation) or not read.isdisjoint(equation.results):
            first.append(equation)
            read.update(equation.operands)
        else:
            rest.append(equation)
    passed = (*program.inputs, *(var for equation in first for var in equation.results))
    return (
        Program(program.inputs, tuple(first[::-1]), passed),
        Program(passed, tuple(rest[::-1]), program.outputs),
    )


def run_masked(
    program: Program,
    axis: Axis,
    active: Array,
    operands: Sequence[Array],
    batched: Flags,
    bases: Sequence[int | None],
) -> list[Array]:
    """The program's outputs, batched. For inactive elements, an output with an entry in `bases`
    equals the operand of that number, which must be batched; the others are undefined."""
    if axis.is_used_in(program):
        first, program = _split_after_collectives(program, axis)
        operands, batched = evaluate_batched(first, axis, operands, batched)
    types = [x.type for x in (active, *operands)]
    picks = program.uses(gather) or program.uses(slice_)
    exposed = tuple(
        number in bases or picks and flag and is_large(var)
        for number, (var, flag) in enumerate(zip(program.inputs, batched))
    )

    def mapped(mask: Mask, hidden: Flags) -> Program:
        """The `hidden` inputs are masked at once, and the exposed ones where they are read."""
        body = predicated(program, presence(bases), mask, exposed)

        def one_element(active: Array, *inputs: Array) -> list[Array]:
            given = zip(inputs, hidden, exposed)
            inputs = tuple(mask(active, x) if now and not later else x for x, now, later in given)
            return interpret(body, [active, *inputs])

        everything = (True,) * len(bases)
        unbatched = trace_closed(one_element, body.input_types)
        return batch_program(unbatched, axis, (True, *batched), everything)[0]

    def with_copies(active: Array, *inputs: Array) -> list[Array]:
        """If no batch element is active then nothing runs."""
        pairs = list(zip(bases, map(axis.added_to, program.output_types)))
        skip = lambda _, *inputs: [zeros(type) if n is None else inputs[n] for n, type in pairs]
        branches = trace_closed(skip, types), mapped(_copied, batched)
        return cond(converted(any_active(active), dtypes.int32), active, *inputs, branches=branches)

    if program.uses(while_) or program.uses(callback) or program.has_effects or config.debug_floats:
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


def predicable_updates(programs: Sequence[Program], axis: Axis) -> tuple[int | None, ...]:
    """For each output, the input that all the programs update, if they can be predicated."""
    bases = updated_in_all(programs)
    return (None,) * len(bases) if any(map(axis.is_used_in, programs)) else bases

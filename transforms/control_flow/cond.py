"""JVP, partial evaluation, transpose and batching rules of cond."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from functrace.core.array import Array
from functrace.core.primitive import (
    BATCH_RULES,
    JVP_RULES,
    PARTIAL_EVAL_RULES,
    TRANSPOSE_RULES,
    Linear,
)
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.tracing import interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives.control import cond, select_active
from functrace.primitives.movement import zeros
from functrace.primitives.pointwise import require_known
from functrace.transforms.autodiff.jvp import Tangents, jvp_program
from functrace.transforms.autodiff.partial_eval import Halves, PartialEval, partial_eval
from functrace.transforms.autodiff.transpose import transpose_program
from functrace.transforms.batching.interpreter import Axis, batch_program
from functrace.transforms.control_flow import masked
from functrace.transforms.control_flow.bodies import inline_jit_calls, rewired
from functrace.transforms.control_flow.residuals import saving_only, smallest_to_save
from functrace.transforms.flags import Flags, either, flagged, negated, presence, present, spread

Rewrite = TypeVar("Rewrite")


def _in_agreement(
    branches: Sequence[Program], rewrite: Callable[[Program, Flags | None], tuple[Rewrite, Flags]]
) -> tuple[tuple[Rewrite, ...], Flags]:
    """Apply `rewrite(branch, force)` so that all branches flag the same outputs."""
    first = [rewrite(branch, None) for branch in branches]
    union = either(*(flags for _, flags in first))
    pairs = zip(branches, first)
    agreed = (new if flags == union else rewrite(old, union)[0] for old, (new, flags) in pairs)
    return tuple(agreed), union


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, branches: Sequence[Program]
) -> tuple[Sequence[Array], Tangents]:
    given = presence(tangents[1:])
    both, nonzero = _in_agreement(branches, lambda branch, force: jvp_program(branch, given, force))
    results = cond(*primals, *present(tangents), branches=both)
    return results[: len(nonzero)], spread(results[len(nonzero) :], nonzero)


def _transpose(
    cotangents: Tangents, index: Any, *operands: Any, branches: Sequence[Program]
) -> Tangents:
    require_known("cond", index)
    linear, given = tuple(isinstance(x, Linear) for x in operands), presence(cotangents)
    backward, nonzero = _in_agreement(
        branches, lambda branch, force: transpose_program(branch, linear, given, force)
    )
    known = flagged(operands, negated(linear))
    return [None, *spread(cond(index, *known, *present(cotangents), branches=backward), nonzero)]


# Where a residual goes among the results. Only one branch runs, so they all share the places.
_Slot = tuple[ArrayType, int]


def _slots(halves: PartialEval) -> dict[_Slot, Var]:
    """The residuals of a branch, other than its inputs."""
    seen: collections.Counter[ArrayType] = collections.Counter()
    slots, inputs = {}, set(halves.known.inputs)
    for var in halves.residuals:
        if var not in inputs:
            slots[var.type, seen[var.type]] = var
            seen[var.type] += 1
    return slots


def _filling_slots(halves: PartialEval, slots: Sequence[_Slot]) -> tuple[Program, Program]:
    """The halves of a branch, linked by the known inputs and then all of the `slots`."""
    own, count = _slots(halves), len(halves.known_outputs)
    saving = rewired(halves.known, outputs=(*halves.known_outputs, *own.values()))

    def known(*inputs: Array) -> list[Array]:
        outputs = interpret(saving, inputs)
        saved = dict(zip(own, outputs[count:]))
        return outputs[:count] + [saved[slot] if slot in own else zeros(slot[0]) for slot in slots]

    linked = [own[slot] if slot in own else Var(slot[0]) for slot in slots]
    inputs = (*halves.known.inputs, *linked, *halves.unknown_inputs)
    return trace_closed(known, saving.input_types), rewired(halves.unknown, inputs)


def _partial_eval(equation: Equation, unknown: Flags) -> Halves:
    if unknown[0]:
        return (), (equation,)

    def split(branch: Program, force: Flags | None) -> tuple[PartialEval, Flags]:
        halves = partial_eval(inline_jit_calls(branch), unknown[1:], force)
        return halves, halves.unknown_outputs

    splits, unknown_results = _in_agreement(equation.params["branches"], split)
    if all(unknown_results) and not any(halves.known.has_effects for halves in splits):
        return (), (equation,)
    chosen = [saving_only(h, smallest_to_save(h, free=set(h.known.inputs))) for h in splits]
    slots = list(dict.fromkeys(slot for halves in chosen for slot in _slots(halves)))
    known_branches, other_branches = zip(*(_filling_slots(halves, slots) for halves in chosen))
    saved = [Var(type) for type, _ in slots]
    index, *known = flagged(equation.operands, negated(unknown))
    results = [*flagged(equation.results, negated(unknown_results)), *saved]
    first = equation.rebound([index, *known], results, branches=known_branches)
    # An operand that no branch reads must go, or an enclosing scan would stack it.
    operands: list[Atom] = [*known, *saved, *flagged(equation.operands, unknown)]
    used = either(*map(_inputs_read, other_branches))
    branches = tuple(rewired(b, flagged(b.inputs, used)) for b in other_branches)
    operands, results = flagged(operands, used), flagged(equation.results, unknown_results)
    return [first], [equation.rebound([index, *operands], results, branches=branches)]


def _inputs_read(program: Program) -> Flags:
    read = {*program.outputs, *(x for equation in program.equations for x in equation.operands)}
    return tuple(var in read for var in program.inputs)


def _batch(
    axis: Axis, batched: Flags, index: Array, *operands: Array, branches: Sequence[Program]
) -> tuple[list[Array], Flags]:
    if not batched[0]:
        mapped, flags = _in_agreement(
            branches, lambda branch, force: batch_program(branch, axis, batched[1:], force)
        )
        return cond(index, *operands, branches=mapped), flags
    everything = (True,) * len(branches[0].outputs)
    if any(map(masked.has_ordered_effects, branches)):
        one_element = lambda *inputs: cond(*inputs, branches=branches)
        return masked.sequential_map(one_element, axis, [index, *operands], batched), everything
    # An array that all the branches update passes through each in turn.
    bases = masked.predicable_updates(branches, axis)
    flags = tuple(flag or n in bases for n, flag in enumerate(batched[1:]))
    inputs = axis.broadcast(operands, batched[1:], flags)
    results: list[Array] = []
    for number, branch in enumerate(branches):
        active = index == number
        outputs = masked.run_masked(branch, axis, active, inputs, flags, bases)
        for position, base in enumerate(bases):
            if base is not None:
                inputs[base] = outputs[position]
            elif number:
                new, old = outputs[position], results[position]
                (outputs[position],) = select_active(active, [new], [old])
        results = outputs
    return results, everything


JVP_RULES[cond], PARTIAL_EVAL_RULES[cond] = _jvp, _partial_eval
TRANSPOSE_RULES[cond], BATCH_RULES[cond] = _transpose, _batch

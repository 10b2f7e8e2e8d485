"""Loop fission: matmuls of a scan's sequences alone run before it, for all its steps at once.

A recurrent network's input projection is the usual case. One large matmul is more efficient than
many small ones, and each step is left with less that must happen in turn.
"""

import itertools
from collections.abc import Sequence, Set
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.primitives.control import loop_operands, scan
from functrace.primitives.indexed import gather
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import concat, concatenated, slice_axis
from functrace.primitives.pointwise import add
from functrace.primitives.reductions import reduce
from functrace.transforms.batching.interpreter import Axis, evaluate_batched

_MIN_TERMS = 32  # of each sum; fewer are quicker to add again than their total is to store
# Of one step's matmul, which is efficient alone beyond that.
_MIN_WORK, _MAX_WORK = 1 << 13, 1 << 28
_MAX_BYTES = 1 << 28  # of all that is computed ahead


def _known_ahead(body: Program, fixed: int, carries: int) -> tuple[set[Atom], set[Atom]]:
    """The loop's invariants, and the values that depend on its sequences but on no carry."""
    invariant, ahead = set[Atom](body.inputs[:fixed]), set[Atom](body.inputs[fixed + carries :])
    for e in body.equations:
        variables = {x for x in e.operands if isinstance(x, Var)} - invariant
        is_plain = e.primitive.pointwise or e.primitive.index_map
        if (is_plain or e.primitive in (matmul, reduce, gather)) and variables <= ahead:
            (ahead if variables else invariant).update(e.results)
    return invariant, ahead


def _is_worth_moving(e: Equation, terms: int, invariant: Set[Atom]) -> bool:
    """For a matmul. Only with shared weights do its steps make one matrix."""
    work = e.results[0].type.size * terms
    return terms >= _MIN_TERMS and _MIN_WORK <= work <= _MAX_WORK and e.operands[1] in invariant


def _with_split_matmuls(body: Program, fixed: int, carries: int) -> Program:
    """`concat([x, h]) @ w` as a sum of two matmuls, if only one part is known ahead."""
    (invariant, ahead), producers = _known_ahead(body, fixed, carries), body.producers()
    cuts: dict[Atom, int] = {}
    for e in body.equations:
        made = producers.get(e.operands[0]) if e.primitive is matmul else None
        type = made and e.results[0].type
        # A narrower type would round each part's sum.
        if not (made and type and type.dtype in (dtypes.float32, dtypes.float64)):
            continue
        if made.primitive is concat and made.params["axis"] == type.ndim - 1:
            known = [x in ahead for x in made.operands]
            lengths = [x.type.shape[-1] for x in made.operands]
            terms = sum(length for length, flag in zip(lengths, known) if flag)
            has_two_runs = len(list(itertools.groupby(known))) == 2
            if has_two_runs and _is_worth_moving(e, terms, invariant):
                cuts[e.results[0]] = terms if known[0] else sum(lengths) - terms
    if not cuts:
        return body
    parts: dict[Atom, Sequence[Array]] = {}

    def step(e: Equation, operands: list[Array]) -> Sequence[Array]:
        if e.primitive is concat:
            parts[e.results[0]] = operands
        if not e.results or e.results[0] not in cuts:
            return bind_equation(e, operands)
        (a, b), cut = operands, cuts[e.results[0]]
        sides: tuple[list[Array], list[Array]] = [], []
        for x in parts[e.operands[0]]:
            sides[sum(y.shape[-1] for y in sides[0]) >= cut].append(x)
        first, second = (concatenated(side, a.ndim - 1) for side in sides)
        rows = lambda start, stop: slice_axis(b, b.ndim - 2, start, stop)
        early = matmul(first, rows(0, cut), **e.params)
        return [add(early, matmul(second, rows(cut, a.shape[-1]), **e.params))]

    return trace_closed(lambda *inputs: interpret(body, inputs, step), body.input_types)


def with_matmuls_ahead(
    *operands: Array, body: Program, fixed: int, carries: int, length: int, **params: Any
) -> list[Array] | None:
    """A scan's results, or None if it has no such matmul."""
    if len(operands) == fixed + carries or not body.uses(matmul):
        return None
    body = _with_split_matmuls(body, fixed, carries)
    invariant, ahead = _known_ahead(body, fixed, carries)
    matmuls = {e.results[0]: e for e in body.equations if e.primitive is matmul}
    if matmuls.keys() <= invariant | ahead:
        return None  # no recurrence, but a loop over parts of a batch, which is to bound memory
    products = [
        var
        for var, e in matmuls.items()
        if var in ahead and _is_worth_moving(e, e.operands[0].type.shape[-1], invariant)
    ]
    moved, _ = needed_equations(body.equations, products, effects=False)
    made = {var for e in moved for var in e.results if var in ahead}
    stored = (e for e in moved if not e.primitive.is_view and e.results[0] in made)
    if not made or length * sum(e.results[0].type.nbytes for e in stored) > _MAX_BYTES:
        return None
    left = [e for e in body.equations if made.isdisjoint(e.results)]
    left, read = needed_equations(left, body.outputs)
    passed = tuple(var for e in moved for var in e.results if var in made and var in read)
    constants, _, sequences = loop_operands(operands, fixed, carries)
    before = Program(body.inputs[:fixed] + body.inputs[fixed + carries :], tuple(moved), passed)
    batched = [False] * fixed + [True] * len(sequences)
    axis = Axis(length)
    stacks = axis.broadcast(*evaluate_batched(before, axis, constants + sequences, batched))
    rest = Program(body.inputs + passed, tuple(left), body.outputs)
    return scan(
        *operands, *stacks, body=rest, fixed=fixed, carries=carries, length=length, **params
    )

"""Simplify a program for compilation, whatever the target.

Afterwards it has no calls, no primitive that decomposes (composites aside), no computation on
literals, no empty intermediate array, no repeated equation and no dead code. Broadcasts come as
late as they can.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, Constant
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program
from functrace.core.rewriting import Rewriter, literal_value, producer_of
from functrace.core.tracing import bind_equation, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.primitives import movement
from functrace.primitives.barrier import barrier
from functrace.primitives.calls import checkpoint_call
from functrace.primitives.control import cond, loop_operands, run_scan, scan, while_
from functrace.primitives.matching import unbroadcast
from functrace.primitives.movement import broadcast_to, zeros
from functrace.transforms.simplify.algebra import folded, rules
from functrace.transforms.simplify.dce import pruned
from functrace.transforms.simplify.early_sums import with_early_sums
from functrace.transforms.simplify.fission import with_matmuls_ahead

_size_of, _rank_of = operator.attrgetter("size"), operator.attrgetter("ndim")
_SMALL_CHECKPOINT = 1 << 22  # bytes


class _Simplifier(Rewriter):
    def __init__(self, since: Program | None, is_body: bool) -> None:
        # A body gets variables of its own, as the halves of a differentiated one share theirs.
        super().__init__(rules, sparse=not is_body)
        self.settled = since.producers() if since else {}

    def may_change(self, equation: Equation) -> bool:
        """Not if it and the equations of its operands are those of a simplified program."""
        settled, producers = self.settled, self.producers
        if settled.get(equation.results[0]) is not equation:
            return True
        return any(producers[x] is not settled.get(x) for x in equation.operands if x in producers)

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        types = [x.type for x in operands]
        if primitive.pointwise and all(map(_size_of, types)):
            result = self._pointwise(primitive, operands, params, types)
            if result is None:
                return None
            return broadcast_to(result, primitive.result_types(types, params)[0].shape)
        types = primitive.result_types(types, params)
        if types and not any(map(_size_of, types)) and not primitive.runs_programs:
            is_blank = primitive is movement.broadcast and not operands[0].ndim
            if is_blank or primitive.has_effects:
                return None
            return primitive.unlisted(list(map(zeros, types)))
        return self._by_rule(primitive, operands, params)

    def _by_rule(self, primitive: Primitive, operands: Sequence[Array], params: Any) -> Any:
        result = super().rewritten(primitive, operands, params) if primitive in self.rules else None
        if result is None and primitive.decompose and not primitive.composite:
            return primitive.decompose(*operands, **params)
        return result

    def _pointwise(
        self, primitive: Primitive, operands: Sequence[Array], params: Any, types: list[ArrayType]
    ) -> Any:
        if movement.broadcast in map(producer_of, operands):
            return primitive(*map(unbroadcast, operands), **params)
        if (
            not any(map(_rank_of, types))
            and (value := folded(primitive, operands, params)) is not None
        ):
            (type,) = primitive.result_types(types, params)
            return Constant(value.astype(dtypes.storage(type.dtype)), type)
        return self._by_rule(primitive, operands, params)


def simplify(program: Program, since: Program | None = None, *, is_body: bool = False) -> Program:
    """If passes made `program` from the simplified one `since`, only their changes are seen."""

    def build() -> Program:
        swept = _Simplifier(since, is_body).swept(program)
        result, _ = pruned(swept, (True,) * len(program.outputs))
        if earlier := with_early_sums(result):
            return simplify(earlier)
        result.derive("simplified", lambda: None)
        return result

    return program.derive("simplified", build) or program


def _specialized(program: Program, operands: Sequence[Array | None]) -> Program:
    """The simplified program, with each input that is a broadcast literal made a constant."""
    values = [x if x is None else literal_value(unbroadcast(x)) for x in operands]
    read = {atom for equation in program.equations for atom in equation.operands}
    known = {
        position: Constant(np.asarray(value), var.type.with_shape(()))
        for position, (var, value) in enumerate(zip(program.inputs, values))
        if value is not None and var in read
    }
    if not known:
        return simplify(program, is_body=True)

    def substituted(*inputs: Array) -> list[Array]:
        given = [broadcast_to(known[i], x.shape) if i in known else x for i, x in enumerate(inputs)]
        return interpret(program, given)

    return simplify(trace_closed(substituted, program.input_types))


@rules(cond)
def simplify_branches(index: Array, *operands: Array, branches: Sequence[Program]) -> Any:
    if (number := literal_value(index)) is not None:
        return interpret(branches[number], operands)
    simpler = tuple(_specialized(branch, operands) for branch in branches)
    return None if simpler == tuple(branches) else cond(index, *operands, branches=simpler)


@rules(scan)
def unroll_short_scan(*operands: Array, **params: Any) -> Any:
    return run_scan(*operands, **params) if params["length"] <= 1 else None


@rules(scan)
def simplify_scan(*operands: Array, body: Program, fixed: int, carries: int, **params: Any) -> Any:
    constants, _, sequences = loop_operands(operands, fixed, carries)
    simpler = _specialized(body, [*constants, *[None] * carries, *sequences])
    if simpler is body:
        return None
    return scan(*operands, body=simpler, fixed=fixed, carries=carries, **params)


rules(scan)(with_matmuls_ahead)


@rules(while_)
def while_over_empty_batch(*operands: Array, test: Program, body: Program, fixed: int) -> Any:
    return None if test.output_types[0].size else operands[fixed:]


@rules(while_)
def simplify_while(*operands: Array, test: Program, body: Program, fixed: int) -> Any:
    known = [*operands[:fixed], *[None] * (len(operands) - fixed)]
    simpler = {"test": _specialized(test, known), "body": _specialized(body, known)}
    if simpler["test"] is test and simpler["body"] is body:
        return None
    return while_(*operands, fixed=fixed, **simpler)


def _bytes_made(program: Program) -> int:
    def count() -> int:
        own = sum(var.type.nbytes for equation in program.equations for var in equation.results)
        return own + sum(_bytes_made(body) for e in program.equations for body in e.bodies())

    return program.derive("bytes made", count)


@rules(checkpoint_call)
def merge_small_checkpoints(*operands: Array, body: Program, **params: Any) -> Any:
    """Each level of nested checkpoints computes all those inside it again, which makes quadratic
    code. If everything that a checkpoint computes takes little memory, that is done only once."""
    if not body.uses(checkpoint_call) or _bytes_made(body) > _SMALL_CHECKPOINT:
        return None
    inner = {x for e in body.equations if e.primitive is checkpoint_call for x in e.operands}

    def step(equation: Equation, inputs: list[Array]) -> Sequence[Array]:
        is_fence = equation.primitive is barrier and inner.issuperset(equation.results)
        return inputs if is_fence else bind_equation(equation, inputs)

    return interpret(body, operands, step)

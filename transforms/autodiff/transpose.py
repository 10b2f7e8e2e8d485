"""Transpose a linear program: run it backwards, from cotangents of outputs to those of inputs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import NotLinearError, located, origin
from functrace.core.primitive import TRANSPOSE_RULES, Linear
from functrace.core.program import Atom, Equation, Literal, Program, Var
from functrace.core.tracing import interpret, trace_closed
from functrace.primitives.calls import linear_call
from functrace.primitives.movement import or_zeros, slice_, slice_transpose, zeros
from functrace.primitives.pointwise import accumulate
from functrace.primitives.reductions import sum_to_shape
from functrace.transforms.autodiff.jvp import Tangents
from functrace.transforms.autodiff.needed_rules import (
    has_rule,
    has_scan,
    operands_with_cotangents,
    reaching_rules,
    used_operands,
)
from functrace.transforms.autodiff.partial_eval import partial_eval
from functrace.transforms.autodiff.slice_sums import MIN_JOINED_SLICES, Piece, joined
from functrace.transforms.flags import Flags, either, flagged, negated, presence, present, spread


def _pull_back(equation: Equation, cotangents: list[Array | None], operands: list[Any]) -> Tangents:
    if rule := TRANSPOSE_RULES.get(equation.primitive):
        return rule(cotangents, *operands, **equation.params)
    problem = f"Cannot transpose a function that is not linear: it applies {equation.primitive}."
    raise NotLinearError(located(problem))


def evaluate_transpose(
    program: Program, arguments: Sequence[Array | Linear], cotangents: Tangents
) -> list[Array | None]:
    """The cotangent of each `Linear` argument. The other arguments, and zeros, get None."""
    linear = tuple(isinstance(x, Linear) for x in arguments)
    halves = partial_eval(program, linear, force=(True,) * len(program.outputs))
    residuals = interpret(halves.known, flagged(arguments, negated(linear)))
    body, known = halves.unknown, dict(zip(halves.unknown.inputs, residuals))
    totals: dict[Atom, Array] = {}

    def collect(atoms: Sequence[Atom], terms: Tangents) -> None:
        for atom, term in zip(atoms, terms, strict=True):
            if term is not None and isinstance(atom, Var) and atom not in known:
                if term.type is not atom.type:
                    term = sum_to_shape(term, atom.type.shape)
                    assert term.dtype == atom.type.dtype, "a transpose rule changed the type"
                totals[atom] = accumulate(totals[atom], term) if atom in totals else term

    def operand(atom: Atom) -> Array | Linear:
        if isinstance(atom, Literal):
            return atom.array
        return known[atom] if atom in known else Linear(atom.type)

    sliced = Counter(e.operands[0] for e in body.equations if e.primitive is slice_)
    pieces: dict[Atom, list[Piece]] = {x: [] for x in sliced if sliced[x] >= MIN_JOINED_SLICES}

    def total(var: Var) -> Array | None:
        for value, starts, steps in joined(pieces.pop(var)) if pieces.get(var) else ():
            params = {"starts": starts, "steps": steps, "shape": value.shape}
            collect([var], slice_transpose(value, Linear(var.type), **params))
        return totals.pop(var, None)

    def pull_back(equation: Equation, incoming: list[Any]) -> None:
        if equation.primitive is slice_ and equation.operands[0] in pieces and incoming[0].size:
            where = equation.params["starts"], equation.params["steps"]
            pieces[equation.operands[0]].append(Piece(incoming[0], *where))
        else:
            origin.source = equation.source.transposed()
            operands = list(map(operand, equation.operands))
            collect(equation.operands, _pull_back(equation, incoming, operands))

    collect(body.outputs, cotangents)
    outer = origin.source
    has_rules = body.uses(linear_call)
    before_a_rule: set[Atom] = set()
    try:
        for equation in reversed(body.equations):
            incoming: list[Any] = list(map(total, equation.results))
            must_run, zeroed = False, list[Var]()
            if has_rules:
                used = needed = tuple(x in before_a_rule for x in equation.results)
                if has_rule(equation):
                    used = either(needed, presence(incoming))
                    must_run = equation.primitive is linear_call and any(needed)
                before_a_rule.update(used_operands(equation, used))
                zeroed = operands_with_cotangents(equation, used)
                if any(needed) and (has_rule(equation) or has_scan(equation)):
                    operands = list(map(operand, equation.operands))
                    equation, incoming = reaching_rules(equation, operands, incoming, needed)
            if must_run or any(presence(incoming)):
                pull_back(equation, incoming)
            for var in zeroed:
                if var not in totals and var not in known:
                    totals[var] = zeros(var.type)
    finally:
        origin.source = outer
    return spread(list(map(total, body.inputs[len(residuals) :])), linear)


def transpose_program(
    program: Program, linear: Flags, nonzero: Flags, force: Flags | None = None
) -> tuple[Program, Flags]:
    """A program from (inputs that are not linear, nonzero cotangents) to the nonzero cotangents of
    the inputs, and which inputs those are. Inputs flagged in `force` get one even if it is zero."""

    def build() -> tuple[Program, Flags]:
        types = program.input_types
        found: list[bool] = []
        known_types = flagged(types, negated(linear))

        def backward(*values: Array) -> list[Array]:
            known = iter(values)
            arguments = [Linear(t) if flag else next(known) for t, flag in zip(types, linear)]
            results = evaluate_transpose(program, arguments, spread(known, nonzero))
            for position, forced in enumerate(force or ()):
                if forced:
                    results[position] = or_zeros(results[position], types[position])
            found.extend(presence(results))
            return present(results)

        inputs = known_types + flagged(program.output_types, nonzero)
        return trace_closed(backward, inputs), tuple(found)

    return program.derive(("transpose", linear, nonzero, force), build)

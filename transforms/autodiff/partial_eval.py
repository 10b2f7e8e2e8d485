"""Partial evaluation: split a program into the part that known inputs determine, and the rest.

Applied to a jvp with the tangents unknown, the rest is the linear map that reverse mode transposes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.primitive import PARTIAL_EVAL_RULES
from functrace.core.program import Atom, Equation, Program, Var, needed_equations
from functrace.transforms.flags import Flags, flagged, negated

Halves = tuple[Sequence[Equation], Sequence[Equation]]  # the known and the unknown equations


class PartialEval(NamedTuple):
    """`known` maps the known inputs to the known outputs, then the residuals. `unknown` maps the
    residuals, then the unknown inputs, to the outputs flagged in `unknown_outputs`."""

    known: Program
    unknown: Program
    unknown_outputs: Flags
    residuals: tuple[Var, ...]  # both halves name them by the same variables

    @property
    def known_outputs(self) -> tuple[Atom, ...]:
        return self.known.outputs[: self.unknown_outputs.count(False)]

    @property
    def unknown_inputs(self) -> tuple[Var, ...]:
        return self.unknown.inputs[len(self.residuals) :]


def partial_eval(
    program: Program, unknown_inputs: Flags, force: Flags | None = None
) -> PartialEval:
    """Outputs flagged in `force` come from the unknown half even if they are known."""
    key = ("partial_eval", unknown_inputs, force)
    return program.derive(key, lambda: _partial_eval(program, unknown_inputs, force))


def _partial_eval(program: Program, unknown_inputs: Flags, force: Flags | None) -> PartialEval:
    unknown: set[Atom] = set(flagged(program.inputs, unknown_inputs))
    early: list[Equation] = []
    late: list[Equation] = []
    for equation in program.equations:
        if unknown.isdisjoint(equation.operands):
            early.append(equation)
        elif rule := PARTIAL_EVAL_RULES.get(equation.primitive):
            known, rest = rule(equation, tuple(x in unknown for x in equation.operands))
            early += known
            late += rest
            unknown.update(result for part in rest for result in part.results)
        else:
            late.append(equation)
            unknown.update(equation.results)

    forced = force or (False,) * len(program.outputs)
    unknown_outputs = tuple(x in unknown or flag for x, flag in zip(program.outputs, forced))
    late_outputs = flagged(program.outputs, unknown_outputs)
    late, _ = needed_equations(late, late_outputs)
    read = [x for equation in late for x in equation.operands] + late_outputs
    residuals = [x for x in dict.fromkeys(read) if isinstance(x, Var) and x not in unknown]
    early_outputs = (*flagged(program.outputs, negated(unknown_outputs)), *residuals)
    early, _ = needed_equations(early, early_outputs)
    early_inputs = flagged(program.inputs, negated(unknown_inputs))
    late_inputs = (*residuals, *flagged(program.inputs, unknown_inputs))
    return PartialEval(
        Program(tuple(early_inputs), tuple(early), early_outputs),
        Program(late_inputs, tuple(late), tuple(late_outputs)),
        unknown_outputs,
        tuple(residuals),
    )

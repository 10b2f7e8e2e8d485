"""Dividing a step among its lines by their work, since it cannot be timed in parts."""

import collections
from collections.abc import Sequence

from functrace.core.errors import Source
from functrace.core.program import Equation, Program
from functrace.kernels.ir.parts import parts_of
from functrace.kernels.ir.plan import HostCall, Launch, LibraryCall, Matmul, Repeat, Step, bodies_of
from functrace.kernels.ir.primitives import kernel_call
from functrace.kernels.schedule.totals import cost_of

_OPERATIONS_A_BYTE = 8  # that take as long as moving it
Work = collections.defaultdict[Source, float]


def guessed_work(step: Step) -> float:
    """In operations, for a step that has no time of its own."""
    moved, operations = cost_of(step)
    return 1 + operations + _OPERATIONS_A_BYTE * moved


def _plain(source: Source) -> Source:
    return source._replace(derivative_of="", mapped=())


def _arithmetic(equation: Equation) -> int:
    reads_all = not equation.primitive.pointwise and not equation.primitive.index_map
    arrays = (*equation.results, *(equation.operands if reads_all else ()))
    return 1 + equation.primitive.cost * max((x.type.size for x in arrays), default=0)


def _fractions(work: Work) -> dict[Source, float]:
    total = sum(work.values())
    return {source: each / total for source, each in work.items()}


class Lines:
    """For the steps of one program."""

    def __init__(self, program: Program) -> None:
        # The work within each loop, by the loop's own line, which is all that its kernel knows.
        self._within: dict[Source, Work] = {}
        self._survey(program, [], 1)

    def _survey(self, program: Program, enclosing: Sequence[Work], passes: int) -> None:
        for equation in (each for each in program.equations if each.source):
            source, bodies = _plain(equation.source), list(equation.bodies())
            for work in () if bodies else enclosing:
                work[source] += passes * _arithmetic(equation)
            for body in bodies:
                own = self._within.setdefault(source, collections.defaultdict(float))
                inner = [*(work for work in enclosing if work is not own), own]
                self._survey(body, inner, passes * (equation.params.get("length") or 1))

    def of(self, step: Step) -> dict[Source, float]:
        """Each line's fraction of a step that has no bodies."""
        work: Work = collections.defaultdict(float)
        if parts := parts_of(step):
            self._add_steps(work, parts.plan.steps, 1)
        elif isinstance(step, (HostCall, LibraryCall)) and step.source:
            work[_plain(step.source)] = 1
        elif isinstance(step, (Launch, Matmul)):
            for equation in (each for each in step.origin.equations if each.source):
                source = _plain(equation.source)
                if equation.primitive is kernel_call and self._within.get(source):
                    return _fractions(self._within[source])
                work[source] += _arithmetic(equation)
        return _fractions(work)

    def _add_steps(self, work: Work, steps: Sequence[Step], passes: int) -> None:
        for step in steps:
            for body in bodies_of(step):
                self._add_steps(
                    work, body, passes * (step.count if isinstance(step, Repeat) else 1)
                )
            for source, fraction in () if bodies_of(step) else self.of(step).items():
                work[source] += passes * fraction * guessed_work(step)

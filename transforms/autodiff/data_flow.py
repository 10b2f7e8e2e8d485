"""Which values of a trace in progress some of its inputs flow into."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.dependence import passes_tangents
from functrace.core.dtypes import INEXACT
from functrace.core.primitive import state
from functrace.core.program import Atom, Equation
from functrace.core.tracing import Input, Trace, Tracer
from functrace.transforms.flags import Flags, flagged


class Flow:
    """The tracers that are reached from the inputs that it `starts_at`, and from the captured
    values that it `takes_in`. It looks at each equation once, however often it is asked."""

    def __init__(
        self,
        starts_at: Callable[[Input], bool],
        flows_to: Callable[[Equation, Flags], Flags],
        takes_in: Callable[[Trace, Array], bool] = lambda trace, x: False,
    ) -> None:
        self.starts_at, self.flows_to, self.takes_in = starts_at, flows_to, takes_in
        # The variables reached, and how many captures and equations that accounts for.
        self._reached: weakref.WeakKeyDictionary[Trace, tuple[set[Atom], int, int]]
        self._reached = weakref.WeakKeyDictionary()

    def __contains__(self, x: Any) -> bool:
        if not isinstance(x, Tracer):
            return False
        trace = x.owner
        reached, captures, equations = self._reached.get(trace) or (
            {var for var, spec in trace.inputs.items() if self.starts_at(spec)},
            0,
            0,
        )
        new = itertools.islice(trace.captures.items(), captures, None)
        reached.update(var for var, value in new if self.takes_in(trace, value))
        for equation in trace.equations[equations:] if reached else ():
            if not reached.isdisjoint(equation.operands):
                flags = tuple(x in reached for x in equation.operands)
                reached.update(flagged(equation.results, self.flows_to(equation, flags)))
        self._reached[trace] = reached, len(trace.captures), len(trace.equations)
        return x.variable in reached


def _is_of_derivative_or_vmap(trace: Trace) -> bool:
    return any(spec.differentiated or spec.mapped for spec in trace.inputs.values())


def _smooth_results(equation: Equation, _: Flags) -> Flags:
    return tuple(passes_tangents(equation) and x.type.dtype in INEXACT for x in equation.results)


_PERTURBED: Flow = Flow(
    lambda spec: spec.differentiated or spec.mapped and spec.like in _PERTURBED,
    _smooth_results,
    lambda trace, x: x in _PERTURBED and _is_of_derivative_or_vmap(trace),
)


def will_be_differentiated(operands: Sequence[Array]) -> bool:
    """Whether a derivative that is being traced reaches them, with at most `vmap`s in between."""
    if state.trace is None or not _is_of_derivative_or_vmap(state.trace):
        return False
    return any(x in _PERTURBED for x in operands)

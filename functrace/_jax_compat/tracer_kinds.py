"""JAX has a class of tracer for each transform, and we have one for all.

So `isinstance` asks what a value was computed from, in the trace that owns it.
"""

import weakref
from typing import Any

from functrace.core.dtypes import INEXACT
from functrace.core.primitive import state
from functrace.core.program import Atom, Equation
from functrace.core.tracing import Input, Trace, Tracer
from functrace.primitives.pointwise import stop_gradient


class _Dependence(type):
    """The type of a class whose instances are the tracers that some inputs flow into."""

    # For each trace: the variables that they reach, and how many equations that accounts for.
    _reached: weakref.WeakKeyDictionary[Trace, tuple[set[Atom], int]]
    _starts_at: Any
    _flows_to: Any

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls._reached = weakref.WeakKeyDictionary()

    def __instancecheck__(cls, x: Any) -> bool:
        if not isinstance(x, Tracer):
            return False
        trace = x.owner
        reached, done = cls._reached.get(trace) or (
            {var for var, spec in trace.inputs.items() if cls._starts_at(spec)},
            0,
        )
        for equation in trace.equations[done:] if reached else ():
            if not reached.isdisjoint(equation.operands):
                reached.update(cls._flows_to(equation))
        cls._reached[trace] = reached, len(trace.equations)
        return x.variable in reached


class JVPTracer(metaclass=_Dependence):
    """A value that may have a nonzero tangent in the derivative that is being traced."""

    @staticmethod
    def _starts_at(spec: Input) -> bool:
        return spec.differentiated

    @staticmethod
    def _flows_to(equation: Equation) -> list[Atom]:
        results = () if equation.primitive is stop_gradient else equation.results
        return [var for var in results if var.type.dtype in INEXACT]


class BatchTracer(metaclass=_Dependence):
    """A value that may differ along the axis of the vmap that is being traced."""

    @staticmethod
    def _starts_at(spec: Input) -> bool:
        return spec.mapped

    @staticmethod
    def _flows_to(equation: Equation) -> list[Atom]:
        return list(equation.results)


EAGER = Trace("eager evaluation")


def find_top_trace(xs: Any) -> Trace:
    """The trace that records operations now. As in JAX, the values `xs` do not matter."""
    trace = state.trace
    while hasattr(trace, "outer"):  # `ensure_compile_time_eval` makes no tracers of its own
        trace = trace.outer
    return trace or EAGER


Tracer._trace = property(lambda self: self.owner)  # type: ignore[attr-defined]
Trace.main = property(lambda self: self)  # type: ignore[attr-defined]

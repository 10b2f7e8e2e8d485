"""JAX has a class of tracer for each transform, and we have one for all.

So `isinstance` asks what a value was computed from, in the trace that owns it.
"""

from typing import Any

from functrace.core.dtypes import INEXACT
from functrace.core.primitive import state
from functrace.core.program import Equation, Program, Var
from functrace.core.tracing import Input, Trace, Tracer
from functrace.primitives.calls import custom_call
from functrace.primitives.pointwise import stop_gradient
from functrace.transforms.autodiff.data_flow import Flow
from functrace.transforms.autodiff.jvp import jvp_program
from functrace.transforms.flags import Flags


class _Dependence(type):
    """The type of a class whose instances are the tracers that some inputs flow into."""

    _starts_at: Any
    _flows_to: Any

    def __init__(cls, *args: Any) -> None:
        super().__init__(*args)
        cls._flow = Flow(cls._starts_at, cls._flows_to)

    def __instancecheck__(cls, x: Any) -> bool:
        return x in cls._flow


def _nonzero_tangents(equation: Equation, perturbed: Flags) -> Flags:
    """The derivatives of the bodies are cached, so the transform does not trace them again."""
    inputs = tuple(Var(x.type) for x in equation.operands)
    alone = Program(inputs, (equation._replace(operands=inputs),), equation.results)
    return jvp_program(alone, perturbed)[1]


class JVPTracer(metaclass=_Dependence):
    """A value that may have a nonzero tangent in the derivative that is being traced."""

    @staticmethod
    def _starts_at(spec: Input) -> bool:
        return spec.differentiated

    @staticmethod
    def _flows_to(equation: Equation, perturbed: Flags) -> Flags:
        primitive = equation.primitive
        if primitive.runs_programs and primitive is not custom_call:
            return _nonzero_tangents(equation, perturbed)
        smooth = primitive is not stop_gradient
        return tuple(smooth and var.type.dtype in INEXACT for var in equation.results)


class BatchTracer(metaclass=_Dependence):
    """A value that may differ along the axis of the vmap that is being traced."""

    @staticmethod
    def _starts_at(spec: Input) -> bool:
        return spec.mapped

    @staticmethod
    def _flows_to(equation: Equation, mapped: Flags) -> Flags:
        return (True,) * len(equation.results)


EAGER = Trace("eager evaluation")


def find_top_trace(xs: Any) -> Trace:
    """The trace that records operations now. As in JAX, the values `xs` do not matter."""
    trace = state.trace
    while hasattr(trace, "outer"):  # `ensure_compile_time_eval` makes no tracers of its own
        trace = trace.outer
    return trace or EAGER


Tracer._trace = property(lambda self: self.owner)  # type: ignore[attr-defined]
Trace.main = property(lambda self: self)  # type: ignore[attr-defined]

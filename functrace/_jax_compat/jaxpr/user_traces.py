"""Transforms that users write as a subclass of `Trace`, which is sent each of JAX's primitives."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from functrace._jax_compat.jaxpr import call_primitives as calls
from functrace._jax_compat.jaxpr.evaluation import evaluate_equations
from functrace._jax_compat.jaxpr.ir import JaxprEqn
from functrace._jax_compat.jaxpr.tracing import close
from functrace._jax_compat.trace_state import set_current_trace
from functrace.core import tracing
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import as_array
from functrace.core.errors import TracedValueError, located
from functrace.core.primitive import Primitive
from functrace.primitives.calls import custom_call


class _AnyTrace(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, tracing.Trace) if cls is Trace else super().__instancecheck__(x)


class Trace(tracing.Trace, metaclass=_AnyTrace):
    """While `set_current_trace` has made it current, operations call its `process_` methods.

    Its values are those of a subclass of `Tracer`, made from the trace and a type.
    """

    name, active = "a custom trace", True  # for a subclass that does not call this `__init__`

    def __init__(self) -> None:
        super().__init__(type(self).__name__)
        self.active = True

    def process_primitive(self, primitive: Any, tracers: Sequence[Any], params: Any, /) -> Any:
        self._lacks("process_primitive")

    def process_custom_jvp_call(self, *args: Any, **kwargs: Any) -> Any:
        self._lacks("process_custom_jvp_call")

    def process_custom_vjp_call(self, *args: Any, **kwargs: Any) -> Any:
        self._lacks("process_custom_vjp_call")

    def _lacks(self, method: str) -> NoReturn:
        raise NotImplementedError(located(f"{type(self).__name__} must override {method}."))

    def atom(self, x: Array) -> Any:
        """Custom rules note what they close over, and this trace has no program to note it in."""

    def compute(self, var: Any, request: Any) -> NoReturn:
        problem = f"{request.purpose} needs the value of a tracer of {type(self).__name__}."
        raise TracedValueError(located(problem))

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        is_literal = lambda x: isinstance(x, ConcreteArray) and not x.ndim
        arguments = [x for x in operands if not is_literal(x)]

        def apply(*inputs: Array) -> list[Array]:
            remaining = iter(inputs)
            return primitive.apply(
                [x if is_literal(x) else next(remaining) for x in operands], params
            )

        whole = close(*tracing.trace(apply, [x.type for x in arguments]))
        with tracing.suspended():
            results = evaluate_equations(whole.jaxpr, [*whole.consts, *arguments], self._process)
        return list(map(as_array, results))

    def _process(self, eqn: JaxprEqn, operands: list[Any]) -> Any:
        primitive = eqn.primitive
        if primitive is calls.jit_p and (body := eqn.params["jaxpr"].jaxpr).origin.is_expansion:
            return evaluate_equations(body, operands, self._process)  # to run it would come here
        if primitive not in (calls.custom_jvp_call_p, calls.custom_vjp_call_p):
            return self.process_primitive(primitive, operands, eqn.params)
        params = primitive.get_bind_params(eqn.params)
        functions = params.pop("subfuns")
        if _is_ours(functions[1].f):  # JAX would have sent the operations themselves
            return evaluate_equations(eqn.params["call_jaxpr"].jaxpr, operands, self._process)
        return getattr(self, f"process_{primitive.name}")(primitive, *functions, operands, **params)


def _is_ours(call: calls.CoreCall) -> bool:
    if call.primitive is not custom_call:
        return True
    method = getattr(inspect.unwrap(call.params["rule"]), "func", None)
    return str(getattr(getattr(method, "__self__", None), "__module__", "")).startswith(
        "functrace."
    )


def _bind_with_trace(
    primitive: Primitive, trace: Any, args: Sequence[Any], avals: Any, params: Mapping[str, Any], /
) -> Any:
    if type(trace).process_primitive is not _process_primitive and "subfuns" not in params:
        return trace.process_primitive(primitive, args, params)
    with set_current_trace(trace):
        return primitive.bind(*args, **params)


def _process_primitive(
    trace: Any, primitive: Primitive, args: Sequence[Any], params: Any, /
) -> Any:
    return _bind_with_trace(primitive, trace, args, (), params)


# A user's trace hands operations on to the one that was current before it, which may be the core's.
Primitive.bind_with_trace = _bind_with_trace  # type: ignore[attr-defined]
tracing.Trace.process_primitive = _process_primitive  # type: ignore[attr-defined]
tracing.Trace.stage_value = lambda trace, value: value  # type: ignore[attr-defined]

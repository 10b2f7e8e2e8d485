"""JAX's primitives that hold jaxprs. Binding one binds the core's, on the jaxprs' programs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrace import lax
from functrace._jax_compat.jaxpr.evaluation import as_input, as_program, closed, jaxpr_as_fun
from functrace._jax_compat.jaxpr.ir import ClosedJaxpr, Jaxpr
from functrace._jax_compat.jaxpr.primitive import JaxPrimitive
from functrace._jax_compat.jaxpr.tracing import close
from functrace._jax_compat.linear_util import WrappedFun, wrap_init
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.primitive import JVP_RULES, Primitive
from functrace.core.program import Program, Var
from functrace.core.tracing import Traced, trace
from functrace.primitives import control
from functrace.primitives.calls import checkpoint_call, compiled_call, custom_call
from functrace.primitives.operators import cast
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.symbolic_zeros import user_tangent
from functrace.transforms.flags import present
from functrace.transforms.staging import name_of


def _inputs(jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Any]) -> list[Array]:
    return [as_input(x, var.aval) for x, var in zip(operands, jaxpr.invars, strict=True)]


def _jit(*operands: Any, jaxpr: ClosedJaxpr, name: str = "jit", **placement: Any) -> list[Array]:
    body, captures = as_program(jaxpr)
    return compiled_call(*captures, *_inputs(jaxpr, operands), body=body, name=name)


def _remat(
    *operands: Any,
    jaxpr: Jaxpr,
    prevent_cse: Any = True,
    differentiated: bool = False,
    policy: Any = None,
) -> list[Array]:
    body, captures = as_program(jaxpr)
    params = {"body": body, "policy": policy, "prevent_cse": bool(prevent_cse)}
    return checkpoint_call(*captures, *_inputs(jaxpr, operands), **params)


def _sharing_inputs(parts: Sequence[Traced]) -> tuple[list[Program], list[Array]]:
    """Programs that each take the captures of them all, and those captures."""
    programs = []
    for own, (program, captures) in enumerate(parts):
        if any(other.captures for place, other in enumerate(parts) if place != own):
            inputs: list[Var] = []
            for place, other in enumerate(parts):
                unread = [Var(x.type) for x in other.captures]
                inputs += program.inputs[: len(captures)] if place == own else unread
            inputs += program.inputs[len(captures) :]
            program = Program(tuple(inputs), program.equations, program.outputs)
        programs.append(program)
    return programs, [x for part in parts for x in part.captures]


def _cond(index: Any, *operands: Any, branches: Sequence[ClosedJaxpr]) -> list[Array]:
    programs, captures = _sharing_inputs(list(map(as_program, branches)))
    index = lax.clamp(0, cast(index, dtypes.int32), len(branches) - 1)
    arrays = _inputs(branches[0], operands)
    return control.cond(index, *captures, *arrays, branches=tuple(programs))


def _while(
    *operands: Any,
    cond_jaxpr: ClosedJaxpr,
    cond_nconsts: int,
    body_jaxpr: ClosedJaxpr,
    body_nconsts: int,
) -> list[Array]:
    test, body = as_program(cond_jaxpr), as_program(body_jaxpr)
    of_body = _inputs(body_jaxpr, operands[cond_nconsts:])
    carries = of_body[body_nconsts:]
    of_test = _inputs(cond_jaxpr, [*operands[:cond_nconsts], *carries])
    test = Traced(test.program, test.captures + of_test[:cond_nconsts])
    body = Traced(body.program, body.captures + of_body[:body_nconsts])
    programs, fixed = _sharing_inputs([test, body])
    return control.while_(*fixed, *carries, test=programs[0], body=programs[1], fixed=len(fixed))


def _scan(
    *operands: Any,
    jaxpr: ClosedJaxpr,
    num_consts: int,
    num_carry: int,
    length: int,
    reverse: bool = False,
    unroll: int = 1,
) -> list[Array]:
    body, captures = as_program(jaxpr)
    params = {"fixed": len(captures) + num_consts, "carries": num_carry, "length": length}
    return control.scan(*captures, *_inputs(jaxpr, operands), body=body, **params, reverse=reverse)


class CallPrimitive(JaxPrimitive):
    """It means its `call_jaxpr`, or the one function in `subfuns`."""

    call_primitive = True

    def __init__(self, name: str) -> None:
        super().__init__(name, self._call, multiple_results=True)

    def _call(self, *operands: Any, **params: Any) -> list[Array]:
        (fun,) = self.get_bind_params(params)["subfuns"]
        return list(fun.call_wrapped(*operands))

    def get_bind_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        rest = dict(params)
        if "call_jaxpr" in rest:
            rest["subfuns"] = (wrap_init(jaxpr_as_fun(closed(rest.pop("call_jaxpr")))),)
        return rest


@dataclass(frozen=True, eq=False)
class CoreCall:
    """A core primitive with derivative rules of its own, which a custom call shows as `shown`.

    As a function it is the flat jvp, from primals and tangents to results and tangents.
    """

    primitive: Primitive
    params: Mapping[str, Any]
    shown: ClosedJaxpr

    def rule(self, primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
        return JVP_RULES[self.primitive](primals, tangents, **self.params)

    def __call__(self, *both: Any) -> list[Any]:
        count = len(both) // 2
        primals = _inputs(self.shown, both[:count])
        pairs = zip(both[count:], primals)
        tangents = [as_input(t, x.type) if x.dtype in dtypes.INEXACT else None for t, x in pairs]
        results, found = self.rule(primals, tangents)
        return [*results, *(user_tangent(t, x.type) for t, x in zip(found, results))]

    def around(self, jaxpr: ClosedJaxpr, operands: Sequence[Any]) -> list[Array]:
        """The values of `jaxpr`, with the derivatives of the primitive."""
        arrays = _inputs(jaxpr, operands)
        if jaxpr.jaxpr.origin and jaxpr.jaxpr.origin is self.shown.jaxpr.origin:
            return self.primitive.apply(arrays, self.params)
        body, captures = as_program(jaxpr)
        count = len(captures)

        def rule(primals: Sequence[Array], tangents: Sequence[Any]) -> Any:
            if present(tangents[:count]):
                problem = "A custom derivative rule says nothing of its jaxpr's new constants."
                raise TypeError(located(problem, "Pass them as operands."))
            return self.rule(primals[count:], tangents[count:])

        return custom_call(*captures, *arrays, body=body, rule=rule)

    def __repr__(self) -> str:
        return getattr(self.params.get("rule"), "__name__", self.primitive.name)


@dataclass(frozen=True)
class _Body:
    jaxpr: ClosedJaxpr

    def __call__(self, *args: Any) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*args)


class _CustomCall(JaxPrimitive):
    """`rules` names the parameters that hold its derivative rules, in the order of `subfuns`."""

    def __init__(self, name: str, *rules: str) -> None:
        super().__init__(name, self._call, multiple_results=True)
        self.rules = rules

    def get_bind_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        rest = dict(params)
        if "call_jaxpr" in rest:
            del rest["num_consts"]
            rest["subfuns"] = wrap_init(_Body(rest.pop("call_jaxpr"))), *map(rest.pop, self.rules)
        return rest

    def _call(self, *operands: Any, **params: Any) -> list[Array]:
        params = self.get_bind_params(params)
        fun, rule, *others = params["subfuns"]
        if isinstance(rule.f, CoreCall) and not rule.transforms:
            if isinstance(fun.f, _Body) and not fun.transforms:
                return rule.f.around(fun.f.jaxpr, operands)
            arrays = _inputs(rule.f.shown, operands)
            return rule.f.around(close(*trace(fun.call_wrapped, [x.type for x in arrays])), arrays)
        if others:
            problem = f"{self} can be bound only with the rules that an equation gave."
            raise NotImplementedError(located(problem, "Call a custom_vjp function instead."))
        return _with_flat_jvp(fun, rule, params.get("symbolic_zeros", False))(*operands)


def _with_flat_jvp(fun: WrappedFun, jvp: WrappedFun, symbolic_zeros: bool) -> Callable[..., Any]:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        both = list(jvp.call_wrapped(*primals, *tangents))
        return both[: len(both) // 2], both[len(both) // 2 :]

    function = custom_jvp(lambda *args: list(fun.call_wrapped(*args)))
    function.defjvp(rule, symbolic_zeros)
    return function


def _by_jaxpr(jaxpr: Jaxpr, consts: Sequence[Any] = ()) -> Callable[[Any, Any], tuple[Any, ...]]:
    return lambda xs, ys: tuple(jaxpr_as_fun(ClosedJaxpr(jaxpr, consts))(*xs, *ys))


def _halves(operands: Sequence[Any]) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    arrays = tuple(map(as_array, operands))
    return arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]


def _reduce(*operands: Any, jaxpr: ClosedJaxpr, dimensions: Any, computation: Any = None) -> Any:
    return lax.reduce(*_halves(operands), _by_jaxpr(jaxpr.jaxpr, jaxpr.consts), dimensions)


def _reduce_window(*operands: Any, jaxpr: Jaxpr, consts: Sequence[Any], **window: Any) -> Any:
    return lax.reduce_window(*_halves(operands), _by_jaxpr(jaxpr, consts), **window)


class SolveParts(NamedTuple):
    """The four functions of a linear solve, or how many constants each takes."""

    matvec: Any
    vecmat: Any
    solve: Any
    transpose_solve: Any


class SolveJaxprs(SolveParts):
    call: CoreCall


def _linear_solve(*operands: Any, jaxprs: SolveJaxprs, const_lengths: SolveParts) -> list[Array]:
    if not isinstance(jaxprs, SolveJaxprs):
        problem = "custom_linear_solve can be bound only with the jaxprs that an equation gave."
        raise NotImplementedError(located(problem, "Call lax.custom_linear_solve instead."))
    constants = operands[const_lengths.matvec + const_lengths.vecmat :][: const_lengths.solve]
    return jaxprs.call.around(jaxprs.solve, [*constants, *operands[sum(const_lengths) :]])


@dataclass(frozen=True, eq=False)
class Callback:
    """The core primitive that calls some Python function, with its parameters."""

    primitive: Primitive
    params: Mapping[str, Any]

    def __call__(self, *operands: Any) -> list[Array]:
        arrays = [as_input(*pair) for pair in zip(operands, self.params["takes"], strict=True)]
        return self.primitive.apply(arrays, self.params)

    def __repr__(self) -> str:
        return name_of(self.params["function"])


def _callback(name: str, *, has_effects: bool) -> JaxPrimitive:
    primitive = JaxPrimitive(name, lambda *operands, callback, **_: callback(*operands), True)
    primitive.has_effects = has_effects
    return primitive


jit_p = JaxPrimitive("jit", _jit, True)
remat_p = JaxPrimitive("remat2", _remat, True)
cond_p = JaxPrimitive("cond", _cond, True)
while_p = JaxPrimitive("while", _while, True)
scan_p = JaxPrimitive("scan", _scan, True)
reduce_p = JaxPrimitive("reduce", _reduce, True)
reduce_window_p = JaxPrimitive("reduce_window", _reduce_window, True)
linear_solve_p = JaxPrimitive("custom_linear_solve", _linear_solve, True)
pure_callback_p = _callback("pure_callback", has_effects=False)
io_callback_p = _callback("io_callback", has_effects=True)
debug_callback_p = _callback("debug_callback", has_effects=True)
call_p, closed_call_p = CallPrimitive("call"), CallPrimitive("closed_call")
custom_jvp_call_p = _CustomCall("custom_jvp_call", "jvp_jaxpr_fun")
custom_vjp_call_p = _CustomCall("custom_vjp_call", "fwd_jaxpr_thunk", "bwd")

PRIMITIVES = {name: value for name, value in globals().items() if name.endswith("_p")}

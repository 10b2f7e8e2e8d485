"""View rules for calls and control flow, and for primitives that JAX has no counterpart of."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from functrace._jax_compat.jaxpr import call_primitives as calls
from functrace._jax_compat.jaxpr.ir import ClosedJaxpr
from functrace._jax_compat.jaxpr.tracing import with_narrow_scalars
from functrace._jax_compat.jaxpr.view import Call, closed_view, view, views
from functrace._jax_compat.linear_util import wrap_init
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.program import Program, reader_counts
from functrace.core.tracing import Embedded, constant, trace_closed
from functrace.primitives import control
from functrace.primitives.callback import callback, check, effect
from functrace.primitives.calls import checkpoint_call, compiled_call, custom_call
from functrace.primitives.pointwise import converted
from functrace.transforms.autodiff.custom_rules import custom_vjp
from functrace.transforms.autodiff.implicit import linear_solve
from functrace.transforms.flags import flagged


def _jit(operands: Sequence[Array], jaxpr: ClosedJaxpr, name: str) -> Call:
    inputs, outputs = (None,) * len(operands), (None,) * len(jaxpr.out_avals)
    placement = {"in_shardings": inputs, "out_shardings": outputs, "ctx_mesh": None}
    placement |= {"in_layouts": inputs, "out_layouts": outputs, "compiler_options_kvs": None}
    options = {"donated_invars": (False,) * len(operands), "keep_unused": False, "inline": False}
    return Call(calls.jit_p, *operands, jaxpr=jaxpr, name=name, **placement, **options)


def _custom_jvp(call: Call, shown: ClosedJaxpr) -> Call:
    rule = wrap_init(calls.CoreCall(call.primitive, call.params, shown))
    params = {"call_jaxpr": shown, "jvp_jaxpr_fun": rule, "num_consts": 0, "symbolic_zeros": False}
    return Call(calls.custom_jvp_call_p, *call.operands, **params)


def shown_as(call: Call, equal: Callable[..., Any], *, own_derivative: bool = False) -> Call | None:
    """A call whose body reads as `equal(*operands)`, but which runs as the core's `call`.

    `equal` may emit JAX's primitives, or give None to decline. With `own_derivative`,
    the call is one that interpreters do not differentiate by its body.
    """
    types, primitive = [x.type for x in call.operands], call.primitive
    result_types, declined = primitive.result_types(types, call.params), []

    def listed(*operands: Array) -> list[Array]:
        result = equal(*operands)
        declined.append(result is None)
        return [] if result is None else primitive.listed(result)

    shown = trace_closed(listed, types)
    if any(declined):
        return None
    itself = trace_closed(lambda *operands: primitive.apply(operands, call.params), types)
    jaxpr = ClosedJaxpr(view(itself, shown=shown), ())
    if own_derivative and any(type.dtype in dtypes.INEXACT for type in result_types):
        return _custom_jvp(call, jaxpr)
    return _jit(call.operands, jaxpr, call.params.get("name", primitive.name))


@views(None)
def _decomposed(call: Call) -> Call | None:
    if not (decompose := call.primitive.decompose):
        return None
    return shown_as(
        call, lambda *operands: decompose(*operands, **call.params), own_derivative=True
    )


@views(constant)
def _constant(*, value: Embedded) -> list[Array]:
    return [value.array]


def _narrowed(operands: Sequence[Array], body: Program) -> tuple[list[Array], ClosedJaxpr]:
    narrow = with_narrow_scalars(body)
    pairs = zip(operands, narrow.input_types)
    given = [x if x.dtype == type.dtype else converted(x, type.dtype, True) for x, type in pairs]
    return given, closed_view(narrow)


@views(compiled_call)
def _compiled_call(*operands: Array, body: Program, name: str, **_: Any) -> Call:
    return _jit(*_narrowed(operands, body), name)


@views(custom_call)
def _custom_call(*operands: Array, **params: Any) -> Call:
    shown = closed_view(params["body"])
    call = _custom_jvp(Call(custom_call, *operands, **params), shown)
    method = getattr(inspect.unwrap(params["rule"]), "func", None)
    if not isinstance(getattr(method, "__self__", None), custom_vjp):
        return call
    rule = call.params.pop("jvp_jaxpr_fun")
    rules = {"fwd_jaxpr_thunk": rule, "bwd": rule, "out_trees": None}
    return Call(calls.custom_vjp_call_p, *operands, **call.params, **rules)


@views(checkpoint_call)
def _checkpoint(*operands: Array, body: Program, **params: Any) -> Call:
    given, closed = _narrowed(operands, body)
    return Call(calls.remat_p, *given, jaxpr=closed.jaxpr, differentiated=False, **params)


@views(control.cond)
def _cond(*operands: Array, branches: Sequence[Program]) -> Call:
    return Call(calls.cond_p, *operands, branches=tuple(map(closed_view, branches)))


def _with_constants_it_reads(
    body: Program, constants: Sequence[Array]
) -> tuple[ClosedJaxpr, list[Array]]:
    readers, count = reader_counts(body), len(constants)
    read = [var in readers for var in body.inputs[:count]]
    inputs = (*flagged(body.inputs[:count], read), *body.inputs[count:])
    return closed_view(Program(inputs, body.equations, body.outputs)), flagged(constants, read)


@views(control.while_)
def _while(*operands: Array, test: Program, body: Program, fixed: int) -> Call:
    cond_jaxpr, of_test = _with_constants_it_reads(test, operands[:fixed])
    body_jaxpr, of_body = _with_constants_it_reads(body, operands[:fixed])
    params = {"cond_nconsts": len(of_test), "cond_jaxpr": cond_jaxpr}
    params |= {"body_nconsts": len(of_body), "body_jaxpr": body_jaxpr}
    return Call(calls.while_p, *of_test, *of_body, *operands[fixed:], **params)


@views(control.scan)
def _scan(*operands: Array, body: Program, fixed: int, carries: int, **steps: Any) -> Call:
    counts = {"num_consts": fixed, "num_carry": carries, "unroll": 1}
    return Call(calls.scan_p, *operands, jaxpr=closed_view(body), **counts, **steps)


@views(linear_solve)
def _linear_solve(*operands: Array, **params: Any) -> Call:
    programs, fixed = [params["equation"], None, params["body"], params["reverse"]], params["fixed"]
    jaxprs = calls.SolveJaxprs(*(program and closed_view(program) for program in programs))
    jaxprs.call = calls.CoreCall(linear_solve, params, jaxprs.solve)
    lengths = calls.SolveParts(*(fixed if program else 0 for program in programs))
    constants = [x for length in lengths for x in operands[:length]]
    given = *constants, *operands[fixed:]
    return Call(calls.linear_solve_p, *given, const_lengths=lengths, jaxprs=jaxprs)


@views(callback)
def _callback(*operands: Array, **params: Any) -> Call:
    shown = {"result_avals": params["gives"], "vmap_method": params["vmap_method"]}
    return Call(
        calls.pure_callback_p, *operands, callback=calls.Callback(callback, params), **shown
    )


@views(effect)
def _effect(*operands: Array, **params: Any) -> Call:
    function = calls.Callback(effect, params)
    if "gives" not in params:
        return Call(calls.debug_callback_p, *operands, callback=function)
    shown = {"result_avals": params["gives"], "ordered": True}
    return Call(calls.io_callback_p, *operands, callback=function, **shown)


views(check)(lambda *operands, **params: None)  # JAX has one of that name

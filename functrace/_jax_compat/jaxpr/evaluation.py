"""Running a jaxpr, and making a core program of one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace._jax_compat.jaxpr.ir import (
    Atom,
    ClosedJaxpr,
    DropVar,
    Jaxpr,
    JaxprEqn,
    JaxprTypeError,
    Literal,
    Var,
    subjaxprs,
)
from functrace._jax_compat.source_info import user_context
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import entry_point, located
from functrace.core.float0 import is_float0
from functrace.core.tracing import Traced, interpret, trace
from functrace.core.types import ArrayType
from functrace.primitives.operators import cast, is_wide_scalar
from functrace.transforms.staging import argument_array


def as_input(value: Any, type: ArrayType) -> Array:
    """`value` for an input of this type. A Python number takes the input's width."""
    if is_float0(value):
        return as_array(np.zeros(value.shape, bool))
    if is_wide_scalar(type):
        return cast(argument_array(value, str), type.dtype, True)
    if getattr(value, "dtype", None) == type.dtype and isinstance(value, (np.ndarray, np.generic)):
        return cast(value, type.dtype)
    x = as_array(value, "An argument of a jaxpr")
    widens = x.weak_type and x.dtype != type.dtype and x.dtype.kind == type.dtype.kind
    return cast(value, type.dtype, type.weak_type) if widens else x


@entry_point
def eval_jaxpr(
    jaxpr: Jaxpr, consts: Sequence[Any], *args: Any, propagate_source_info: bool = True
) -> list[Any]:
    """The outputs of `jaxpr`, computed at once or recorded in the trace that is in progress."""
    if (len(consts), len(args)) != (len(jaxpr.constvars), len(jaxpr.invars)):
        takes = f"{len(jaxpr.constvars)} constants and {len(jaxpr.invars)} arguments"
        raise ValueError(located(f"The jaxpr takes {takes}, not {len(consts)} and {len(args)}."))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    arrays = [as_input(x, var.aval) for x, var in zip([*consts, *args], inputs)]
    if origin := jaxpr.origin:
        results: list[Any] = interpret(origin.program, arrays)
        for place in origin.float0_outputs:
            results[place] = np.zeros(results[place].shape, dtypes.float0)
        return results

    def bind(eqn: JaxprEqn, operands: list[Any]) -> Any:
        with user_context(eqn.source_info.traceback if propagate_source_info else None):
            return eqn.primitive.bind(*operands, **eqn.params)

    return evaluate_equations(jaxpr, arrays, bind)


def evaluate_equations(
    jaxpr: Jaxpr, inputs: Sequence[Any], bind: Callable[[JaxprEqn, list[Any]], Any]
) -> list[Any]:
    """The outputs, given the constants and then the arguments."""
    values = dict(zip(jaxpr.constvars + jaxpr.invars, inputs, strict=True))

    def read(atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return atom.val if is_float0(atom.val) else as_input(atom.val, atom.aval)
        return values[atom]

    for eqn in jaxpr.eqns:
        results = eqn.primitive.listed(bind(eqn, list(map(read, eqn.invars))))
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _call_closed(closed_jaxpr: ClosedJaxpr, *args: Any) -> list[Any]:
    return eval_jaxpr(closed_jaxpr.jaxpr, closed_jaxpr.consts, *args)


def jaxpr_as_fun(closed_jaxpr: ClosedJaxpr) -> Callable[..., list[Any]]:
    """The function from a closed jaxpr's arguments to the list of its outputs."""
    return functools.partial(_call_closed, closed_jaxpr)


def closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def as_program(jaxpr: Jaxpr | ClosedJaxpr) -> Traced:
    """The core program that a jaxpr means, and the values of its first inputs."""
    whole = closed(jaxpr)
    if origin := whole.jaxpr.origin:
        pairs = zip(whole.consts, whole.constvars)
        return Traced(origin.program, [as_input(x, var.aval) for x, var in pairs])
    outputs = lambda *args: list(map(as_input, _call_closed(whole, *args), whole.out_avals))
    return trace(outputs, whole.in_avals)


def check_jaxpr(jaxpr: Jaxpr) -> None:
    """Raise `JaxprTypeError` unless each variable is defined once, before use, with its type."""
    defined: set[Var] = set()

    def define(variables: Sequence[Var]) -> None:
        for var in variables:
            if var in defined and not isinstance(var, DropVar):
                raise JaxprTypeError(f"Variable {var} is already bound, in:\n{jaxpr}")
            defined.add(var)

    def require(atoms: Sequence[Atom]) -> None:
        for atom in atoms:
            if isinstance(atom, DropVar) or isinstance(atom, Var) and atom not in defined:
                raise JaxprTypeError(f"Variable {atom} is not defined, in:\n{jaxpr}")

    define([*jaxpr.constvars, *jaxpr.invars])
    for eqn in jaxpr.eqns:
        require(eqn.invars)
        try:
            expected = eqn.primitive.result_types([x.aval for x in eqn.invars], eqn.params)
        except (TypeError, ValueError) as error:
            raise JaxprTypeError(f"{error}\nin the equation {eqn}") from None
        found = [var.aval for var in eqn.outvars]
        if len(found) != len(expected) or not all(map(ArrayType.matches, found, expected)):
            raise JaxprTypeError(f"The equation {eqn} gives {expected}.")
        define(eqn.outvars)
    require(jaxpr.outvars)
    for body in subjaxprs(jaxpr):
        check_jaxpr(body)

"""Translating a core program into equations over JAX's primitives.

A rule in `VIEW_RULES` takes the operands and parameters of a core primitive. It may apply other
core primitives, which are translated in their turn. It returns the results, or the `Call` that
gives them, or None to leave the primitive as it is.
"""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from functrace._jax_compat.jaxpr import ir
from functrace._jax_compat.source_info import SourceInfo
from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import dtype_and_weakness
from functrace.core.errors import origin, user_source
from functrace.core.primitive import Primitive, Rule, state
from functrace.core.program import Atom, Equation, Literal, Program, Var
from functrace.core.tracing import Trace, Tracer, interpret
from functrace.core.types import ArrayType

VIEW_RULES: dict[Primitive, Rule] = {}
_RULE_MODULES = ()


def views(*primitives: Primitive) -> Callable[[Rule], Rule]:
    """Decorates the rule for these core primitives."""

    def register(rule: Rule) -> Rule:
        VIEW_RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


class Call:
    """An equation in JAX's terms, whose result types are yet to be given."""

    def __init__(self, primitive: Primitive, /, *operands: Array, **params: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params

    def emit(self, *types: ArrayType) -> Any:
        """Record it as one step of a rule. Without `types`, they are inferred."""
        primitive = self.primitive
        found = types or primitive.result_types([x.type for x in self.operands], self.params)
        return primitive.unlisted(state.trace.append(self, found))


class Translation(Trace):
    """Applies the view rules to what it is sent, and keeps the equations that they give."""

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        rule = _rules().get(primitive)
        result = rule(*operands, **params) if rule else None
        if result is None:
            result = Call(primitive, *operands, **params)
        if not isinstance(result, Call):
            return primitive.listed(result)
        return self.append(result, primitive.result_types([x.type for x in operands], params))

    def append(self, call: Call, types: Sequence[ArrayType]) -> list[Array]:
        operands, results = tuple(map(self.atom, call.operands)), tuple(map(Var, types))
        source = origin.source or user_source()
        self.equations.append(Equation(call.primitive, operands, results, call.params, source))
        return [Tracer(self, var) for var in results]


@functools.cache
def _rules() -> dict[Primitive, Rule]:
    """They load with the first translation, as they import every primitive that there is."""
    for name in _RULE_MODULES:
        importlib.import_module(f"{__package__}.{name}")
    return VIEW_RULES


def _literal(x: ConcreteArray) -> ir.Literal:
    """A scalar is a Python or NumPy number, where that keeps its type as an operand."""
    if not x.ndim and x.dtype is not dtypes.KEY:
        number = x.host_value("A literal")[()]
        number = number.item() if x.weak_type else number
        if dtype_and_weakness(number) == (x.dtype, x.weak_type):
            return ir.Literal(number, x.type)
    return ir.Literal(x, x.type)


def _translate(
    program: Program, float0_outputs: frozenset[int], inputs: Sequence[ir.Var]
) -> tuple[list[ir.JaxprEqn], list[ir.Atom]]:
    replay = lambda *arguments: interpret(program, arguments)
    translated, constants = Translation("make_jaxpr").run(replay, program.input_types)
    given = [*(_literal(x.concrete_value() if isinstance(x, Tracer) else x) for x in constants)]  # type: ignore[arg-type]
    atoms: dict[Atom, Any] = dict(zip(translated.inputs, [*given, *inputs], strict=True))
    read = {*translated.outputs, *(x for e in translated.equations for x in e.operands)}
    shown = lambda x: _literal(x.array) if isinstance(x, Literal) else atoms[x]
    eqns = []
    for primitive, operands, results, params, source in translated.equations:
        outvars = [(ir.Var if var in read else ir.DropVar)(var.type) for var in results]
        atoms.update(zip(results, outvars))
        acts = primitive.has_effects or any(body.effects for body in ir.jaxprs_in_params(params))
        effects = ir.ordered_effects if acts else ir.no_effects
        invars = list(map(shown, operands))
        eqns.append(
            ir.JaxprEqn(invars, outvars, primitive, dict(params), effects, SourceInfo(source))
        )
    outputs = list(map(shown, translated.outputs))
    for place in float0_outputs:
        shape = outputs[place].aval.shape
        outputs[place] = ir.Literal(np.zeros(shape, dtypes.float0), ArrayType(shape, dtypes.float0))
    return eqns, outputs


def view(
    program: Program,
    constants: int = 0,
    *,
    shown: Program | None = None,
    float0_outputs: frozenset[int] = frozenset(),
    debug_info: Any = None,
) -> ir.Jaxpr:
    """The jaxpr that runs as `program`. It has the equations of `shown`, if that equal is given."""
    translate = functools.partial(_translate, shown or program, float0_outputs)
    return ir.Jaxpr.viewing(ir.Origin(program, translate, float0_outputs), constants, debug_info)


def closed_view(body: Program) -> ir.ClosedJaxpr:
    """The view of a body. Calls of one function share it."""
    return body.derive("jaxpr", lambda: ir.ClosedJaxpr(view(body), ()))

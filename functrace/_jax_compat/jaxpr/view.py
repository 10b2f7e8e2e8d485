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
from functrace._jax_compat.jaxpr.primitive import JaxPrimitive
from functrace._jax_compat.source_info import source_info_of
from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import dtype_and_weakness
from functrace.core.errors import user_source
from functrace.core.primitive import Primitive, Rule, require_concrete, state
from functrace.core.program import Atom, Equation, Literal, Program, Var, reader_counts
from functrace.core.settings import config
from functrace.core.tracing import Trace, Traced, Tracer, interpret
from functrace.core.types import ArrayType
from functrace.transforms import user_rules

# The rule under None serves those of our primitives that have no other.
VIEW_RULES: dict[Primitive | None, Rule] = {}
_RULE_MODULES = "call_views", "elementwise_views", "layout_views", "numerical_views"


def views(*primitives: Primitive | None) -> Callable[[Rule], Rule]:
    """Decorates the rule for these core primitives."""

    def register(rule: Rule) -> Rule:
        VIEW_RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


class Call:
    """An equation whose result types are yet to be given."""

    def __init__(self, primitive: Primitive, /, *operands: Array, **params: Any) -> None:
        self.primitive, self.operands, self.params = primitive, operands, params

    def record(self, types: Sequence[ArrayType]) -> list[Array]:
        trace = state.trace
        operands, results = tuple(map(trace.atom, self.operands)), tuple(map(Var, types))
        equation = Equation(self.primitive, operands, results, self.params, user_source())
        trace.equations.append(equation)
        if isinstance(trace, Translation):
            trace.made_by.update((var, [self]) for var in results)
        return [Tracer(trace, var) for var in results]

    def emit(self, *types: ArrayType) -> Any:
        """Record it as one step of a rule."""
        return self.primitive.unlisted(self.record(types))


class Translation(Trace):
    """Applies the view rules to what it is sent, and keeps the equations that they give."""

    def __init__(self) -> None:
        super().__init__("make_jaxpr")
        self.made_by: dict[Var, list[Call]] = {}  # in JAX's terms, and in the core's
        self.shared: set[Var] = set()  # the values that are read more than once
        self.bypassed: set[Var] = set()  # those that a rule may have left without a reader

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        rules, call, start = _rules(), Call(primitive, *operands, **params), len(self.equations)
        if primitive in rules:
            result = rules[primitive](*operands, **params)
        elif getattr(primitive.infer, "__module__", None) == user_rules.__name__:
            result = None  # a user's own is what that user's interpreter looks for
        else:
            result = rules[None](call)
        result = call if result is None else result
        if isinstance(result, Call):
            types = primitive.result_types([x.type for x in operands], params)
            results = result.record(types)
        else:
            results = primitive.listed(result)
        if len(self.equations) > start and self.equations[-1].results:
            last = self.equations[-1].results[0]
            if len(results) == 1 and getattr(results[0], "variable", None) is last:
                self.made_by[last].append(call)
        return results

    def translate(self, program: Program) -> Traced:
        readers = reader_counts(program)

        def step(equation: Equation, operands: list[Array]) -> list[Array]:
            if isinstance(equation.primitive, JaxPrimitive):  # a rule has put it there
                call = Call(equation.primitive, *operands, **equation.params)
                return call.record([var.type for var in equation.results])
            results = equation.primitive.apply(operands, equation.params)
            pairs = zip(equation.results, results)
            self.shared.update(x.variable for v, x in pairs if readers[v] > 1 and type(x) is Tracer)
            return results

        # Checking would run each of JAX's primitives, perhaps after its axis name is unbound.
        with config.override("check_programs", False):
            replay = lambda *arguments: interpret(program, arguments, step)
            translated, constants = self.run(replay, program.input_types)
        live, kept = set(translated.outputs), []
        for equation in reversed(translated.equations):
            if self.bypassed.isdisjoint(equation.results) or not live.isdisjoint(equation.results):
                kept.append(equation)
                live.update(equation.operands)
        return Traced(Program(translated.inputs, tuple(kept[::-1]), translated.outputs), constants)


def maker(x: Array, primitive: Primitive, *, unshared: bool = False) -> Call | None:
    """The call of `primitive` that gave `x`, for a rule that would take the two as one.

    That call is dropped if nothing is left that reads it. With `unshared`, nothing else may.
    """
    trace, var = state.trace, getattr(x, "variable", None)
    for call in () if unshared and var in trace.shared else trace.made_by.get(var, ()):
        if call.primitive is primitive:
            trace.bypassed.add(var)
            return call
    return None


@functools.cache
def _rules() -> dict[Primitive | None, Rule]:
    """They load with the first translation, as they import every primitive that there is."""
    for name in _RULE_MODULES:
        importlib.import_module(f"{__package__}.{name}")
    return VIEW_RULES


def _literal(x: ConcreteArray) -> ir.Literal:
    """A scalar is a Python or NumPy number, where that keeps its type as an operand."""
    if not x.ndim and x.dtype not in dtypes.KEYS:
        number = x.host_value("A literal")[()]
        number = number.item() if x.weak_type else number
        if dtype_and_weakness(number) == (x.dtype, x.weak_type):
            return ir.Literal(number, x.type)
    return ir.Literal(x, x.type)


def _translate(
    program: Program, float0_outputs: frozenset[int], inputs: Sequence[ir.Var]
) -> tuple[list[ir.JaxprEqn], list[ir.Atom]]:
    translated, constants = Translation().translate(program)
    given = [_literal(require_concrete(x)) for x in constants]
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
            ir.JaxprEqn(invars, outvars, primitive, dict(params), effects, source_info_of(source))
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
    origin = ir.Origin(program, translate, float0_outputs, is_expansion=shown is not None)
    return ir.Jaxpr.viewing(origin, constants, debug_info)


def closed_view(body: Program) -> ir.ClosedJaxpr:
    """The view of a body. Calls of one function share it."""
    return body.derive("jaxpr", lambda: ir.ClosedJaxpr(view(body), ()))

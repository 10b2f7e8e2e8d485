"""Rewriting a program by rules, as it is traced again.

A rule `(*operands, **params)` returns an equal result built from ordinary operations, or None if it
does not apply. What it builds is rewritten in turn. CSE and DCE come with it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.errors import origin
from functrace.core.primitive import Primitive, Rule, state
from functrace.core.program import (
    Atom,
    Equation,
    Literal,
    Program,
    Var,
    reader_counts,
    without_dead_code,
)
from functrace.core.tracing import Trace, Tracer, interpret, trace_closed


class RuleSet:
    """Rules by the primitive that they rewrite."""

    def __init__(self) -> None:
        self.rules: dict[Primitive, list[Rule]] = {}

    def __call__(self, *primitives: Primitive) -> Callable[[Rule], Rule]:
        """A decorator that adds a rule for these primitives. Earlier rules are tried first."""

        def add(rule: Rule) -> Rule:
            for primitive in primitives:
                self.rules.setdefault(primitive, []).append(rule)
            return rule

        return add


class Rewriter(Trace):
    def __init__(self, rules: RuleSet, *, sparse: bool = False) -> None:
        """If `sparse`, a plain equation is kept with no call of `record`, unless it `has_rule`."""
        super().__init__()
        self.sparse = sparse
        self.rules = rules.rules
        self.producers: dict[Atom, Equation] = {}
        self.readers: dict[Atom, int] = {}
        self.facts: dict[Hashable, Any] = {}
        self.recorded: dict[Any, list[Array]] = {}

    def has_rule(self, primitive: Primitive) -> bool:
        return primitive in self.rules

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        """The result of the first rule that applies, or None."""
        for rule in self.rules.get(primitive, ()):
            if (result := rule(*operands, **params)) is not None:
                return result
        return None

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        found = []
        for x in operands:
            found.append(x.variable if type(x) is Tracer and x.owner is self else self.atom(x))
        key: Any = primitive, (atoms := tuple(found)), primitive.key(params) if params else ()
        try:
            results = self.recorded.get(key)
        except TypeError:  # a user's primitive may have parameters that cannot be hashed
            key = results = None
        if results is None:
            replacement = self.rewritten(primitive, operands, params)
            if replacement is None:
                results = self.append(primitive, atoms, params)
                equation = self.equations[-1]
                for var in equation.results:
                    self.producers[var] = equation
                if equation.has_effects or not primitive.mergeable:
                    return results
            else:
                results = primitive.listed(replacement)
                if primitive.runs_programs or primitive.has_effects or not primitive.mergeable:
                    return results
            if key is not None:
                self.recorded[key] = results
        return results

    def apply(self, program: Program) -> Program:
        """The rewritten program, with no dead code."""
        made = trace_closed(lambda *inputs: self.inline(program, inputs), program.input_types, self)
        self.recorded.clear()  # its tracers refer to this, which would leave all to the collector
        self.facts.clear()
        return without_dead_code(made)

    def inline(self, program: Program, arguments: Sequence[Array]) -> list[Array]:
        counts, readers, record = reader_counts(program), self.readers, self.record

        def step(equation: Equation, operands: list[Array]) -> list[Array]:
            results = record(equation.primitive, operands, equation.params)
            for old, new in zip(equation.results, results):
                if type(new) is Tracer:
                    readers[new.variable] = readers.get(new.variable, 0) + counts.get(old, 0)
            return results

        if not self.sparse:
            return interpret(program, arguments, step)
        renamed = dict(zip(program.inputs, map(self.atom, arguments)))
        outer = origin.source
        try:
            for equation in program.equations:
                if not renamed.keys().isdisjoint(equation.operands):
                    operands = [renamed.get(x, x) for x in equation.operands]  # type: ignore[arg-type]
                    is_alike = all(x.type is y.type for x, y in zip(operands, equation.operands))
                    equation = equation._replace(operands=tuple(operands))
                else:
                    is_alike = True
                if is_alike and self._kept(equation):
                    readers[equation.results[0]] = counts.get(equation.results[0], 0)
                else:
                    origin.source = equation.source
                    results = step(equation, list(map(self._array, equation.operands)))
                    renamed.update(zip(equation.results, map(self.atom, results), strict=True))
        finally:
            origin.source = outer
        return [self._array(renamed.get(x, x)) for x in program.outputs]  # type: ignore[arg-type]

    def _array(self, atom: Atom) -> Array:
        return Tracer(self, atom) if isinstance(atom, Var) else atom.array

    def _kept(self, equation: Equation) -> bool:
        """Add the equation with its own result, unless it may have to change."""
        primitive, operands, results, params, _ = equation
        if not primitive.is_plain or self.has_rule(primitive):
            return False
        if primitive.mergeable:
            made: list[Array] = [Tracer(self, results[0])]
            if (
                self.recorded.setdefault((primitive, operands, tuple(params.items())), made)
                is not made
            ):
                return False
        self.equations.append(equation)
        self.producers[results[0]] = equation
        return True


def _current() -> Rewriter:
    assert isinstance(state.trace, Rewriter)
    return state.trace


class Production(NamedTuple):
    operands: list[Array]
    params: Mapping[str, Any]


def produced_by(x: Array, primitive: Primitive) -> Production | None:
    """In a rule: the operands and parameters with which `primitive` made `x`, if it did."""
    rewriter = state.trace
    equation = rewriter.producers.get(x.variable) if type(x) is Tracer else None
    if equation is None or equation.primitive is not primitive:
        return None
    return Production(list(map(rewriter._array, equation.operands)), equation.params)


def fact_about(x: Array, find: Callable[[Array], Any]) -> Any:
    """In a rule: `find(x)`, computed once however many equations read `x`."""
    rewriter = _current()
    if (key := (find, rewriter.atom(x))) not in rewriter.facts:
        rewriter.facts[key] = find(x)
    return rewriter.facts[key]


def already_recorded(primitive: Primitive, *operands: Array) -> Array | None:
    """In a rule: the result of this operation, which has no parameters, if there is one yet."""
    rewriter = _current()
    results = rewriter.recorded.get((primitive, tuple(map(rewriter.atom, operands)), ()))
    return results[0] if results else None


def is_same(x: Array, y: Array) -> bool:
    """In a rule: whether both stand for one value."""
    return _current().atom(x) == _current().atom(y)


def has_one_reader(x: Array) -> bool:
    """In a rule: an estimate, good for choosing between equivalent rewrites."""
    return isinstance(x, Tracer) and _current().readers.get(x.variable, 1) <= 1


def literal_value(x: Array) -> Any:
    """In a rule: the NumPy scalar that `x` is known to be, or None."""
    if type(x) is Tracer and x.owner is state.trace:
        return None
    atom = _current().atom(x)
    return atom.value if isinstance(atom, Literal) else None

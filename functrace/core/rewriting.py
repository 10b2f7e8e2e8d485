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
        """If `sparse`, it does not trace the program again. Plain equations do not go to `record`,
        and each stays as it is unless it `may_change` and a rule applies."""
        super().__init__()
        self.sparse = sparse
        self.rules = rules.rules
        self.producers: dict[Atom, Equation] = {}
        self.readers: dict[Atom, int] = {}
        self.facts: dict[Hashable, Any] = {}
        # For CSE: the results of each operation, or the variable of one that stayed as it was.
        self.recorded: dict[Any, list[Array] | Var] = {}
        self.has_changed = False  # whether a rule has applied
        self._arrays: dict[Var, Array] = {}

    def may_change(self, equation: Equation) -> bool:
        return equation.primitive in self.rules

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
        if results is not None:
            return [self.array(results)] if isinstance(results, Var) else results
        replacement = self.rewritten(primitive, operands, params)
        if replacement is None:
            results = self.append(primitive, atoms, params)
            equation = self.equations[-1]
            for var in equation.results:
                self.producers[var] = equation
            is_pure = primitive.is_plain or not equation.has_effects
        else:
            results, self.has_changed = primitive.listed(replacement), True
            is_pure = not primitive.runs_programs and not primitive.has_effects
        if is_pure and primitive.mergeable and key is not None:
            self.recorded[key] = results
        return results

    def apply(self, program: Program) -> Program:
        """The rewritten program, with no dead code."""
        return without_dead_code(self.swept(program))

    def swept(self, program: Program) -> Program:
        """The rewritten program, in which the equations that rules looked through may be dead."""
        made = trace_closed(lambda *inputs: self.inline(program, inputs), program.input_types, self)
        # Their tracers refer to this, which would leave all to the collector.
        self.recorded, self.facts, self._arrays = {}, {}, {}
        return made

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
        renamed: dict[Any, Atom] = dict(zip(program.inputs, map(self.atom, arguments)))
        is_unaffected, outer = renamed.keys().isdisjoint, origin.source
        try:
            for equation in program.equations:
                primitive, operands, results, params, origin.source = equation
                keeps_type = primitive.is_plain and primitive.mergeable
                if not is_unaffected(operands):
                    given, operands = operands, tuple(map(renamed.get, operands, operands))
                    equation = Equation(primitive, operands, results, params, equation.source)
                    keeps_type &= [x.type for x in given] == [x.type for x in operands]
                if not keeps_type:
                    made = step(equation, list(map(self.array, operands)))
                    renamed.update(zip(results, map(self.atom, made), strict=True))
                elif (same := self._keep_or_replace(equation)) is None:
                    readers[results[0]] = counts.get(results[0], 0)
                else:
                    renamed[results[0]] = same
                    readers[same] = readers.get(same, 0) + counts.get(results[0], 0)
        finally:
            origin.source = outer
        return [self.array(renamed.get(x, x)) for x in program.outputs]

    def _keep_or_replace(self, equation: Equation) -> Atom | None:
        """What takes the place of a plain equation's result, or None if it was added as it is."""
        primitive, operands, (result,), params, _ = equation
        known = self.recorded.get(key := (primitive, operands, tuple(params.items())))
        if known is None and self.may_change(equation):
            made = self.rewritten(primitive, list(map(self.array, operands)), params)
            if made is not None:
                known, self.has_changed = self.recorded.setdefault(key, [made]), True
        if known is not None:
            return known if isinstance(known, Var) else self.atom(known[0])
        self.equations.append(equation)
        self.recorded[key], self.producers[result] = result, equation
        return None

    def array(self, atom: Atom) -> Array:
        """The inverse of `atom`."""
        if isinstance(atom, Literal):
            return atom.array
        if atom not in self._arrays:
            self._arrays[atom] = Tracer(self, atom)
        return self._arrays[atom]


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
    return Production(list(map(rewriter.array, equation.operands)), equation.params)


def producer_of(x: Array) -> Primitive | None:
    """In a rule: the primitive that made `x`, if any did."""
    equation = state.trace.producers.get(x.variable) if type(x) is Tracer else None
    return equation.primitive if equation else None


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
    return rewriter.array(results) if isinstance(results, Var) else results[0] if results else None


def is_same(x: Array, y: Array) -> bool:
    """In a rule: whether both stand for one value."""
    rewriter = _current()
    return rewriter.atom(x) == rewriter.atom(y)


def has_one_reader(x: Array) -> bool:
    """In a rule: an estimate, good for choosing between equivalent rewrites."""
    return isinstance(x, Tracer) and _current().readers.get(x.variable, 1) <= 1


def literal_value(x: Array) -> Any:
    """In a rule: the NumPy scalar that `x` is known to be, or None."""
    if type(x) is Tracer and x.owner is state.trace:
        return None
    atom = _current().atom(x)
    return atom.value if isinstance(atom, Literal) else None

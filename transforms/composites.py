"""Replace each composite by the back end's form of it, or else by its decomposition."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.program import Equation, Program
from functrace.core.rewriting import Rewriter, Rule, RuleSet
from functrace.core.tracing import Primitive

Forms = Mapping[Primitive, Rule]


def _has_composites(program: Program) -> bool:
    def found(equation: Equation) -> bool:
        return equation.primitive.composite or any(map(_has_composites, equation.bodies()))

    return program.derive("has composites", lambda: any(map(found, program.equations)))


class _Expansion(Rewriter):
    def __init__(self, forms: Forms) -> None:
        super().__init__(RuleSet())
        self.forms = forms

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        if primitive.composite and primitive.decompose:
            form = self.forms.get(primitive)
            result = form(*operands, **params) if form else None
            return primitive.decompose(*operands, **params) if result is None else result
        equation = Equation(primitive, (), (), params, None)  # type: ignore[arg-type]
        if not any(map(_has_composites, equation.bodies())):
            return None
        expanded = equation.map_bodies(lambda body: without_composites(body, self.forms))
        return primitive(*operands, **expanded)


def without_composites(program: Program, forms: Forms) -> Program:
    return _Expansion(forms).apply(program) if _has_composites(program) else program

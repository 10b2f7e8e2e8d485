"""Replace each composite by the back end's form of it, or else by its decomposition."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.program import Equation, Program
from functrace.core.rewriting import Rewriter, Rule, RuleSet
from functrace.core.tracing import Primitive, Trace
from functrace.primitives.control import scan, while_
from functrace.primitives.fft import fft
from functrace.primitives.small_fourier import by_products

Forms = Mapping[Primitive, Rule]
_FORMS_IN_LOOPS: Forms = {fft: by_products}


def _has_composites(program: Program) -> bool:
    def found(equation: Equation) -> bool:
        is_found = equation.primitive.composite or equation.primitive in _FORMS_IN_LOOPS
        return is_found or any(map(_has_composites, equation.bodies()))

    return program.derive("has composites", lambda: any(map(found, program.equations)))


class _Expansion(Rewriter):
    def __init__(self, forms: Forms) -> None:
        super().__init__(RuleSet())
        self.forms = forms

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        form = self.forms.get(primitive)
        if form and (result := form(*operands, **params)) is not None:
            return result
        if primitive.composite and primitive.decompose:
            return primitive.decompose(*operands, **params)
        equation = Equation(primitive, (), (), params, None)  # type: ignore[arg-type]
        if not any(map(_has_composites, equation.bodies())):
            return None
        forms = {**_FORMS_IN_LOOPS, **self.forms} if primitive in (scan, while_) else self.forms
        expanded = equation.map_bodies(lambda body: without_composites(body, forms))
        # Not through the rules again: a composite that has declined is still in the bodies.
        return Trace.record(self, primitive, operands, expanded)


def without_composites(program: Program, forms: Forms) -> Program:
    return _Expansion(forms).apply(program) if _has_composites(program) else program

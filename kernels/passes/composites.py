"""Replace each composite by the back end's custom lowering, or else by its decomposition."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import Trace
from functrace.kernels.backend import Target
from functrace.primitives.control import scan, while_


def _has_composites(program: Program, target: Target) -> bool:
    def found(equation: Equation) -> bool:
        primitive = equation.primitive
        if (
            primitive.composite
            or primitive in target.custom_lowerings
            or primitive in target.custom_lowerings_in_loops
        ):
            return True
        return any(_has_composites(body, target) for body in equation.bodies())

    return program.derive(("has composites", target), lambda: any(map(found, program.equations)))


class _Expansion(Rewriter):
    def __init__(self, target: Target, in_loop: bool) -> None:
        super().__init__(RuleSet())
        self.target, self.in_loop = target, in_loop
        self.lowerings = (
            {**target.custom_lowerings, **target.custom_lowerings_in_loops}
            if in_loop
            else target.custom_lowerings
        )

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        lower = self.lowerings.get(primitive)
        if lower and (result := lower(*operands, **params)) is not None:
            return result
        if primitive.composite and primitive.decompose:
            return primitive.decompose(*operands, **params)
        equation = Equation(primitive, (), (), params, None)  # type: ignore[arg-type]
        if not any(_has_composites(body, self.target) for body in equation.bodies()):
            return None
        in_loop = self.in_loop or primitive in (scan, while_)
        expanded = equation.map_bodies(lambda body: without_composites(body, self.target, in_loop))
        # Not through the rules again: a composite that has declined is still in the bodies.
        return Trace.record(self, primitive, operands, expanded)


def without_composites(program: Program, target: Target, in_loop: bool = False) -> Program:
    if not _has_composites(program, target):
        return program
    return _Expansion(target, in_loop).apply(program)

"""Replace each composite by the back end's custom lowering, or else by its decomposition."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program, map_bodies
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import Trace
from functrace.kernels.backend import Target


def _has_composites(program: Program, target: Target) -> bool:
    lowered = target.custom_lowerings
    return any(primitive.composite or primitive in lowered for primitive in program.primitives)


class _Expansion(Rewriter):
    def __init__(self, target: Target) -> None:
        super().__init__(RuleSet(), sparse=True)
        self.target = target

    def may_change(self, equation: Equation) -> bool:
        return equation.primitive.composite or equation.primitive in self.target.custom_lowerings

    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        lower = self.target.custom_lowerings.get(primitive)
        if lower and (result := lower(*operands, **params)) is not None:
            return result
        if primitive.composite and primitive.decompose:
            return primitive.decompose(*operands, **params)
        expanded = map_bodies(lambda body: without_composites(body, self.target), params)
        # Not through the rules again: a composite that has declined is still in the bodies.
        return None if expanded == params else Trace.record(self, primitive, operands, expanded)


def without_composites(program: Program, target: Target) -> Program:
    if not _has_composites(program, target):
        return program
    expanded = (expansion := _Expansion(target)).apply(program)
    return expanded if expansion.has_changed else program  # which needs no more simplifying

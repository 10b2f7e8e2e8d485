"""Legalization: rewriting a canonical program into the primitives that fusion knows.

`lower_operations` comes first. `lower_control_flow` is apart from it because it splits long
reductions, which must not happen inside a loop that could run as one kernel.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array, is_on_host
from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Program, Var, map_bodies, reader_counts, without_dead_code
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.kernels.backend import Target
from functrace.kernels.ir.plan import Plan
from functrace.kernels.passes import long_loops, lower_loops
from functrace.kernels.passes.alignment import with_aligned_matmuls
from functrace.kernels.passes.matmul import lower_matmul
from functrace.kernels.passes.parallel_loops import LoopSplitter
from functrace.kernels.passes.scatters import lower_scatter
from functrace.kernels.passes.split_reductions import cumulative_by_scan, split_reduction
from functrace.primitives import pointwise as ops
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.indexed import scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import slice_
from functrace.primitives.reductions import cumulative, reduce


def _widen_half_reduction(x: Array, **params: Any) -> Array | None:
    if x.dtype not in dtypes.HALF:
        return None
    return ops.converted(reduce(ops.converted(x, dtypes.float32), **params), x.dtype)


def _with_narrowed_matmuls(program: Program) -> Program:
    """Move a slice of a matmul's columns onto its right operand, if nothing reads the rest."""
    matmuls = {e.results[0]: e for e in program.equations if e.primitive is matmul}
    slices = [e for e in program.equations if e.primitive is slice_ and e.operands[0] in matmuls]
    if not slices:
        return program
    readers, replacements = reader_counts(program), {}
    for e in slices:
        made, shape = matmuls[e.operands[0]], e.params["shape"]  # type: ignore[index]
        (a, b), (whole,) = made.operands, made.results
        if readers[whole] == 1 and shape[:-1] == whole.type.shape[:-1]:
            params = {**e.params, "shape": (*b.type.shape[:-1], shape[-1])}
            params["steps"] = (*[1] * (len(shape) - 1), e.params["steps"][-1])
            part = Var(b.type.with_shape(params["shape"]))
            replacements[e.results] = [
                e._replace(operands=(b,), results=(part,), params=params),
                made._replace(operands=(a, part), results=e.results),
            ]
    equations = [new for e in program.equations for new in replacements.get(e.results, [e])]
    return without_dead_code(Program(program.inputs, tuple(equations), program.outputs))


class _LowerOperations(Rewriter):
    """In the body of a loop, the first `fixed` inputs are loop-invariant."""

    def __init__(self, target: Target, fixed: int = 0) -> None:
        rules = RuleSet()
        rules(matmul)(lambda a, b, precision: target.special_matmul(a, b, precision))
        rules(matmul)(functools.partial(lower_matmul, target, self._is_invariant))
        rules(scatter)(functools.partial(lower_scatter, target))
        rules(cumulative)(cumulative_by_scan)
        rules(reduce)(_widen_half_reduction)
        super().__init__(rules, sparse=not fixed)  # in a loop, it must see what is invariant
        self.target, self.fixed = target, fixed
        self.invariant: set[Atom] = set()

    def inline(self, program: Program, arguments: Sequence[Array]) -> list[Array]:
        self.invariant.update(map(self.atom, arguments[: self.fixed]))
        program = with_aligned_matmuls(_with_narrowed_matmuls(program), self.target, self.fixed)
        return super().inline(program, arguments)

    def _is_invariant(self, x: Array) -> bool:
        return self.atom(x) in self.invariant or not x.ndim and is_on_host(x)

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        if primitive in (cond, scan, while_):
            fixed = params.get("fixed", 0)
            params = map_bodies(lambda x: _LowerOperations(self.target, fixed).apply(x), params)
            if primitive is not cond:
                operands, params = lower_loops.hoist(operands, params)
        results = super().record(primitive, operands, params)
        if self.fixed and all(map(self._is_invariant, operands)):
            self.invariant.update(map(self.atom, results))
        return results


class _LowerControlFlow(Rewriter):
    def __init__(
        self,
        target: Target,
        finish: Callable[[Program], Program],
        compile_part: Callable[[Program], Plan],
    ) -> None:
        rules = RuleSet()
        rules(reduce)(functools.partial(split_reduction, target))
        splitter = LoopSplitter(target.max_parts, compile_part, self.atom)
        for loop in scan, while_:
            rules(loop)(functools.partial(long_loops.as_kernels, target, finish, loop))
            if target.max_parts > 1:
                rules(loop)(functools.partial(splitter, loop))
        rules(scan)(functools.partial(lower_loops.scan_by_steps, finish))
        rules(while_)(functools.partial(lower_loops.while_by_steps, finish))
        super().__init__(rules, sparse=True)
        self.finish = finish

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        if primitive is cond:
            params = {"branches": tuple(map(self.finish, params["branches"]))}
        return super().record(primitive, operands, params)


def lower_operations(program: Program, target: Target) -> Program:
    """Choose how each matmul, scatter and cumulative reduction runs, and hoist loop invariants."""
    return _LowerOperations(target).apply(program)


def lower_control_flow(
    program: Program,
    target: Target,
    on_bodies: Callable[[Program], Program],
    compile_part: Callable[[Program], Plan],
) -> Program:
    """Make each loop one kernel; or parts of its batch, whose plan `compile_part` makes; or else a
    repetition of its body, which `on_bodies` legalizes."""
    return _LowerControlFlow(target, on_bodies, compile_part).apply(program)

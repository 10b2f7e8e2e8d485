"""The compiler's passes, in the order in which they run.

    array IR -> canonicalize -> legalize -> fuse -> lower to loop IR and bufferize -> plan

The disk cache is keyed by the result of `canonicalize`, so a hit skips all that follows.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from functrace.core.program import Program
from functrace.core.settings import config
from functrace.kernels.backend import Target
from functrace.kernels.bufferize import bufferize
from functrace.kernels.fusion.group import Lowered
from functrace.kernels.fusion.producer_consumer import fuse
from functrace.kernels.fusion.sibling import Task, merge
from functrace.kernels.fusion.splitting import split_slow_groups
from functrace.kernels.ir.plan import Plan
from functrace.kernels.ir.verify import verify_plan
from functrace.kernels.lowering.contraction import mark_contractible
from functrace.kernels.passes.complex import without_complex
from functrace.kernels.passes.composites import without_composites
from functrace.kernels.passes.in_place import with_readers_first
from functrace.kernels.passes.layouts import with_convolution_layouts
from functrace.kernels.passes.legalize import lower_control_flow, lower_operations
from functrace.kernels.passes.narrow import without_narrow
from functrace.kernels.passes.spectra import with_pruned_transforms


def canonicalize(program: Program, target: Target, simplify: Callable[..., Program]) -> Program:
    """Remove calls, composites and complex types. `simplify` is passed in by a higher layer."""
    program = simplify(program)  # inlining, constant folding, algebraic rules, CSE and DCE
    simple = program = simplify(without_narrow(program))  # 8-bit floats and the like only move
    program = with_convolution_layouts(program)  # transposes between convolutions cancel
    program = with_pruned_transforms(program)  # few frequencies come from a matmul
    program = without_composites(program, target)  # library kernels, or decompositions
    program = simplify(program, since=simple)
    return simplify(without_complex(program))  # to real arrays with a last axis of 2


def compile_to_plan(
    program: Program,
    signature: Program,
    target: Target,
    donated: frozenset[int],
    kernels: Lowered | None = None,
) -> Plan:
    """Compile a canonical program. `signature` has the types that callers see, complex or not.

    It takes what `kernels` it can from an earlier plan for this target, and stores all of its own.
    """
    program = lower_operations(program, target)  # matmuls, scatters and prefix scans; LICM
    program = mark_contractible(program)  # the multiplications that may become FMAs
    if kernels is not None:  # the caller wants a plan at once, and schedules take long to search
        target = replace(target, kernel_seconds=None)
    return _to_plan(program, signature, target, donated, {} if kernels is None else kernels)


def _to_plan(
    program: Program, signature: Program, target: Target, donated: frozenset[int], kernels: Lowered
) -> Plan:
    program = _legalize_body(program, target, kernels)
    # Each fused group is lowered to the loop IR as its buffers are assigned.
    fuse_body = functools.partial(_fuse_body, target, kernels)
    plan = bufferize(program, signature, target, donated, fuse_body, kernels)
    if config.check_programs:
        verify_plan(plan)
    return plan


def _legalize_body(program: Program, target: Target, kernels: Lowered) -> Program:
    """Runs on the whole program, and on the body of each loop and branch, as does `_fuse_body`."""
    on_bodies = functools.partial(_legalize_body, target=target, kernels=kernels)
    on_part = lambda part: _to_plan(part, part, replace(target, max_parts=1), frozenset(), kernels)
    program = lower_control_flow(program, target, on_bodies, on_part)  # also splits reductions
    return with_readers_first(program)  # so that updates can be in place


def _fuse_body(target: Target, kernels: Lowered, program: Program) -> list[Task]:
    groups, operations = fuse(program, target)  # producers into their consumers
    tasks = merge(groups, operations, program, target)  # siblings with a common outer loop
    return split_slow_groups(tasks, target, kernels)  # if the target has a cost model

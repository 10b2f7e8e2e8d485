"""The compiler's passes, in the order in which they run.

    array IR --canonicalize--> array IR --legalize--> array IR --bufferize--> plan --> back end

The disk cache is keyed by the result of `canonicalize`, so a hit skips all that follows.
"""

import functools
from collections.abc import Callable

from functrace.core.program import Program
from functrace.core.settings import config
from functrace.kernels.backend import Target
from functrace.kernels.bufferize import bufferize
from functrace.kernels.fusion.producer_consumer import fuse
from functrace.kernels.fusion.sibling import Task, merge
from functrace.kernels.ir.plan import Plan
from functrace.kernels.ir.verify import verify_plan
from functrace.kernels.lowering.contraction import mark_contractible
from functrace.kernels.passes.complex import without_complex
from functrace.kernels.passes.composites import without_composites
from functrace.kernels.passes.in_place import with_readers_first
from functrace.kernels.passes.legalize import lower_control_flow, lower_operations


def canonicalize(
    program: Program, target: Target, simplify: Callable[[Program], Program]
) -> Program:
    """Leave no call, composite or complex value. `simplify` comes from `transforms`, above us."""
    program = simplify(program)  # inlining, constant folding, algebraic rules, CSE and DCE
    program = simplify(without_composites(program, target))  # library kernels, or decompositions
    return simplify(without_complex(program))


def compile_to_plan(
    program: Program, signature: Program, target: Target, donated: frozenset[int]
) -> Plan:
    """The plan of a canonical program. Callers see its bytes in `signature`'s types."""
    program = lower_operations(program, target)  # matmuls, scatters and scans; then LICM
    program = mark_contractible(program)
    program = _legalize_body(program, target)
    # Each fused group is lowered to the loop IR as its buffers are assigned.
    plan = bufferize(program, signature, target, donated, functools.partial(_fuse_body, target))
    if config.check_programs:
        verify_plan(plan)
    return plan


# These two run on the whole program, and on the body of each loop and branch.


def _legalize_body(program: Program, target: Target) -> Program:
    on_bodies = functools.partial(_legalize_body, target=target)
    program = lower_control_flow(program, target, on_bodies)  # also splits long reductions
    return with_readers_first(program)


def _fuse_body(target: Target, program: Program) -> list[Task]:
    groups, operations = fuse(program, target)  # producers into their consumers
    return merge(groups, operations, program, target)  # siblings that read the same rows

"""Giving each equation the line and the scopes by which its author knows it."""

import dataclasses
import functools

from functrace.core.errors import Source, is_installed
from functrace.core.program import Program
from functrace.transforms.jit.sharded import MeshProgram
from functrace.transforms.jit.sharded_stages import LoweredOnMesh
from functrace.transforms.jit.stages import Lowered


def _ends_with(source: Source, scopes: tuple[str, ...]) -> bool:
    return not scopes or source.scopes[-len(scopes) :] == scopes


def _resolved(source: Source, outer: Source | None) -> Source:
    line = source.caller or source
    if outer is None:
        return Source(line.filename, line.line, "", source.backward, source.scopes)
    if is_installed(line.filename) and not is_installed(outer.filename):
        line = outer
    # A body that a rule traced has its equation's scopes already.
    shared = max(n for n in range(len(source.scopes) + 1) if _ends_with(outer, source.scopes[:n]))
    scopes = outer.scopes + source.scopes[shared:]
    return Source(line.filename, line.line, "", source.backward, scopes)


def _relabelled(program: Program, outer: Source | None = None) -> Program:
    equations = []
    for equation in program.equations:
        source = equation.source and _resolved(equation.source, outer)
        params = equation.map_bodies(functools.partial(_relabelled, outer=source))
        equations.append(equation._replace(source=source, params=params))
    return Program(program.inputs, tuple(equations), program.outputs)


def with_own_lines(lowered: Lowered) -> Lowered:
    """A library's lines give way to those that called them, and bodies inherit their scopes.

    This must precede compilation, since inlining forgets the equation that held a body.
    """
    staged = lowered.staged._replace(program=_relabelled(lowered.staged.program))
    if isinstance(lowered, LoweredOnMesh):
        on_mesh = MeshProgram(staged.program, lowered.name, tuple(lowered.on_mesh.input_shardings))
        lowered = dataclasses.replace(lowered, on_mesh=on_mesh)
    return dataclasses.replace(lowered, staged=staged)

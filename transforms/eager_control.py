"""Outside jit, a loop or a branch still runs as compiled code: as a program of one equation.

Its functions are traced at every call, since only that shows whether what they close over has
changed. Calls that trace to the same equations then share one program, and so one executable.
"""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from functrace.core import nans
from functrace.core.array import Array
from functrace.core.program import Atom, Program, Var
from functrace.core.settings import config
from functrace.core.tracing import Embedded, Primitive, trace_closed
from functrace.primitives.control import cond, scan, while_
from functrace.transforms.compiled import compiled_call


def _parameters_key(params: Mapping[str, Any]) -> Hashable:
    def key(value: Any) -> Hashable:
        if isinstance(value, Program):
            return value.derive("structure", lambda: structure_of(value))
        if isinstance(value, Embedded):
            return id(value.array)  # the cached program keeps the array alive
        return tuple(map(key, value)) if isinstance(value, tuple) else value

    # A custom rule is a new object at each trace, and plays no part in running its call.
    return tuple((name, key(value)) for name, value in params.items() if name != "rule")


def structure_of(program: Program) -> Hashable:
    """A value that is equal for programs that differ only in their variables' identities."""
    numbers: dict[Var, int] = {var: number for number, var in enumerate(program.inputs)}

    def key(atom: Atom) -> Hashable:
        return numbers.setdefault(atom, len(numbers)) if isinstance(atom, Var) else atom

    equations = tuple(
        (e.primitive, *map(key, (*e.operands, *e.results)), _parameters_key(e.params))
        for e in program.equations
    )
    outputs = tuple((key(atom), atom.type) for atom in program.outputs)
    lines = config.debug_nans and tuple(e.source for e in program.equations)  # an error names one
    return tuple(program.input_types), equations, outputs, lines


@dataclass(frozen=True)
class _Call:
    primitive: Primitive
    types: tuple[Any, ...]
    structure: Hashable
    params: Mapping[str, Any] = field(compare=False)


@functools.lru_cache(maxsize=128)
def _program_for(call: _Call) -> Program:
    return trace_closed(lambda *operands: call.primitive(*operands, **call.params), call.types)


def _compile_when_eager(primitive: Primitive) -> None:
    in_python = primitive.impl

    def impl(*operands: Array, **params: Any) -> list[Array]:
        if config.disable_jit or nans.is_replaying():
            return in_python(*operands, **params)
        call = _Call(primitive, tuple(x.type for x in operands), _parameters_key(params), params)
        return compiled_call(*operands, body=_program_for(call), name=primitive.name)

    primitive.impl = impl


for _primitive in (cond, scan, while_):
    _compile_when_eager(_primitive)

"""Keys by which a program that was traced anew finds the work done for an equal one."""

from collections.abc import Hashable, Mapping
from typing import Any

from functrace.core.program import Atom, Program, Var
from functrace.core.settings import config
from functrace.core.tracing import Embedded


def parameters_key(params: Mapping[str, Any]) -> Hashable:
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
    numbers: dict[Atom, int] = {var: number for number, var in enumerate(program.inputs)}

    def key(atom: Atom) -> Hashable:
        return numbers.setdefault(atom, len(numbers)) if type(atom) is Var else (atom, atom.type)

    equations = tuple(
        (
            e.primitive,
            *map(key, (*e.operands, *e.results)),
            parameters_key(e.params) if e.params else (),
        )
        for e in program.equations
    )
    outputs = tuple(map(key, program.outputs))
    lines = config.debug_nans and tuple(e.source for e in program.equations)  # an error names one
    return tuple(program.input_types), equations, outputs, lines

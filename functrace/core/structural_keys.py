"""Structural cache keys: equal for programs that differ only in their variables' names."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from functrace.core.primitive import Primitive
from functrace.core.program import Atom, Equation, Program, Var
from functrace.core.settings import config
from functrace.core.tracing import Embedded


def parameters_key(primitive: Primitive, params: Mapping[str, Any]) -> Hashable:
    if not primitive.runs_programs:
        return primitive.key(params)

    def key(value: Any) -> Hashable:
        if isinstance(value, Program):
            return value.derive("structure", lambda: structure_of(value))
        if isinstance(value, Embedded):
            return id(value.array)  # the cached program keeps the array alive
        return tuple(map(key, value)) if isinstance(value, tuple) else value

    # A custom rule is a new object at each trace, and plays no part in running its call.
    return tuple((name, key(value)) for name, value in params.items() if name != "rule")


class Numbering(dict[Var, int]):
    """Keys in which each variable is a number, given in order of first sight."""

    def atom(self, atom: Atom) -> Hashable:
        return self.setdefault(atom, len(self)) if type(atom) is Var else (atom, atom.type)

    def equations(self, equations: Iterable[Equation]) -> Hashable:
        keys: list[Hashable] = []
        for primitive, operands, results, params, _ in equations:
            keys += primitive, parameters_key(primitive, params) if params else ()
            for x in operands + results:  # as `atom`, without a call for each
                keys.append(self.setdefault(x, len(self)) if type(x) is Var else (x, x.type))
        return tuple(keys)


def structure_of(program: Program) -> Hashable:
    """A value that is equal for programs that differ only in their variables' identities."""
    numbers = Numbering(zip(program.inputs, range(len(program.inputs))))
    equations = numbers.equations(program.equations)
    outputs = tuple(map(numbers.atom, program.outputs))
    lines = config.debug_floats and tuple(e.source for e in program.equations)  # an error names one
    return tuple(program.input_types), equations, outputs, lines

"""Cache keys for compiled programs: programs with equal keys compile to the same code."""

import dataclasses
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from functrace.core.array import ConcreteArray
from functrace.core.program import Atom, Literal, Program, Var
from functrace.core.tracing import Embedded
from functrace.core.types import ArrayType
from functrace.kernels.lowering.expressions import can_inline


class _UncacheableError(Exception):
    """The program holds something, such as a Python function, that a key cannot describe."""


class _Describer:
    def __init__(self) -> None:
        self.constants: dict[int, tuple[int, ConcreteArray]] = {}
        self.type_text = functools.cache(repr)  # NumPy takes microseconds to name a type

    def value(self, x: Any) -> str:
        if isinstance(x, (int, float, str)) or x is None:
            return repr(x)
        if isinstance(x, (np.dtype, ArrayType)):
            return self.type_text(x)
        if isinstance(x, tuple):
            return f"({','.join(map(self.value, x))})"
        if isinstance(x, Program):
            return self.program(x)
        if isinstance(x, Embedded):  # its contents are read only when the code runs
            number, _ = self.constants.setdefault(id(x.array), (len(self.constants), x.array))
            return f"constant{number}"
        if dataclasses.is_dataclass(x):
            fields = tuple(getattr(x, field.name) for field in dataclasses.fields(x))
            return f"{type(x).__module__}.{type(x).__name__}{self.value(fields)}"
        raise _UncacheableError

    def program(self, program: Program) -> str:
        names: dict[Atom, str] = {}
        type_text = self.type_text

        def defined(variables: tuple[Var, ...]) -> str:
            for var in variables:
                names[var] = str(len(names))
            return f"[{';'.join([type_text(var.type) for var in variables])}]"

        def read(atoms: tuple[Atom, ...]) -> str:
            return ",".join(
                [
                    type_text(x.type) + x.bits.hex() if type(x) is Literal else names[x]
                    for x in atoms
                ]
            )

        lines = [defined(program.inputs)]
        for e in program.equations:
            if not (e.primitive.native or can_inline(e)):  # a host call runs Python code
                raise _UncacheableError
            params = self.value(tuple(e.params.items())) if e.params else ""
            lines.append(f"{e.primitive.name}({read(e.operands)}){params}{defined(e.results)}")
        return "{" + ";".join([*lines, read(program.outputs)]) + "}"


def program_text(program: Program) -> tuple[str, list[ConcreteArray]] | None:
    """The cache key of a canonical program, if it can have one, and its constants."""
    describer = _Describer()
    try:
        return describer.program(program), [array for _, array in describer.constants.values()]
    except _UncacheableError:
        return None


@functools.cache
def compiler_version() -> str:
    """Changes whenever any source file of the package does, in a checkout too."""
    kernels = Path(__file__).resolve().parents[1]
    package = Path(sys.modules["functrace"].__path__[0]).resolve()
    # In a checkout, `kernels` and `transforms` lie beside the package.
    roots = [package, *(kernels.with_name(name) for name in ("kernels", "transforms"))]
    return repr(sorted({fact for root in roots for fact in _source_files(str(root))}))


def _source_files(folder: str) -> Iterator[tuple[str, int, int]]:
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False) and entry.name != "__pycache__":
            yield from _source_files(entry.path)
        elif entry.is_file():
            yield entry.path, entry.stat().st_size, entry.stat().st_mtime_ns

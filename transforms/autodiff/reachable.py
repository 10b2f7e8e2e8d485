"""Finding the tracers that Python code may read, without running it."""

import collections
import gc
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from functrace.core.array import Array
from functrace.core.errors import is_outside_libraries
from functrace.core.primitive import Primitive, state
from functrace.core.program import Equation, Program, Var
from functrace.core.tracing import Trace, Tracer
from functrace.core.types import ArrayType

# The nearest objects are searched first. A tracer that is missed raises as leaked when it is used.
_MAX_VISITED = 100_000
_OPAQUE = (
    *(str, bytes, int, float, complex, type(None), np.ndarray, np.generic, np.dtype),
    *(type, types.ModuleType, types.FrameType, types.CodeType),
    *(Array, ArrayType, Primitive, Program, Equation, Var, Trace),
)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for x in inner for name in _names_in(x))]


def _held_by(value: Any) -> Iterable[Any]:
    if type(value) is not types.FunctionType:
        return gc.get_referents(value)
    own = value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
    if not is_outside_libraries(value.__code__.co_filename):  # whose globals lead everywhere
        return own
    return *own, *map(value.__globals__.get, _names_in(value.__code__))


def reachable_tracers(*roots: Any) -> list[Tracer]:
    """The usable tracers among the closures, attributes and items of `roots`, at any depth."""
    pending, found = collections.deque(roots), []
    visited: dict[int, Any] = {}
    for _ in range(_MAX_VISITED):
        if not pending:
            break
        value = pending.popleft()
        kind = type(value)  # `isinstance` would run a proxy's `__class__`
        if issubclass(kind, Tracer):
            if value.owner.active or value.variable in state.substitutes:
                found.append(value)
                pending.append(value.wide)
        elif not issubclass(kind, _OPAQUE) and id(value) not in visited:
            visited[id(value)] = value
            pending.extend(_held_by(value))
    return found

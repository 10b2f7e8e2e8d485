"""The setting `check_tracer_leaks`: finding the tracers that outlive their trace."""

import gc
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import LeakedTracerError, located
from functrace.core.primitive import Primitive
from functrace.core.tracing import Input, Trace, Traced, Tracer
from functrace.core.types import ArrayType


def _reachable(root: Any) -> set[int]:
    """The identities of all that `root` holds, except through a module or a class."""
    seen, pending = set(), [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, (type, types.ModuleType, Primitive)):
            continue
        seen.add(id(item))
        if isinstance(item, types.FunctionType):
            pending += item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)
        else:
            pending += gc.get_referents(item)
    return seen


class LeakCheckingTrace(Trace):
    """Raises at its end if anything but its own program holds one of its tracers."""

    def run(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[ArrayType | Input]
    ) -> Traced:
        self._made: list[weakref.ref[Any]] = []

        def watched(*arguments: Array) -> Sequence[Array]:
            self._made += map(weakref.ref, arguments)
            return function(*arguments)

        traced = super().run(watched, inputs)
        if self._survivors():
            gc.collect()
            held = _reachable(traced.program)  # a custom rule may close over tracers
            if leaked := [x for x in self._survivors() if id(x) not in held]:
                raise LeakedTracerError(self._message(leaked[-1]))
        return traced

    def record(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> list[Array]:
        results = super().record(primitive, operands, params)
        self._made += map(weakref.ref, results)
        return results

    def _survivors(self) -> list[Tracer]:
        return [x for reference in self._made if (x := reference()) is not None]

    def _message(self, x: Tracer) -> str:
        made = next((e.source for e in self.equations if x.variable in e.results), None)
        return located(
            f"Leaked trace: a traced {x.type.as_seen} array has outlived {self.name}.",
            f"It was made at {made}" if made else "It was an argument.",
            "Return it from the function; do not store it in a global, an attribute or a list.",
        )

"""The class of the objects that stand for JAX's primitives."""

from collections.abc import Mapping, Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.errors import entry_point
from functrace.core.primitive import Primitive, Rule
from functrace.core.tracing import trace
from functrace.core.types import ArrayType

BY_NAME: dict[str, "JaxPrimitive"] = {}


class JaxPrimitive(Primitive):
    """Binding it calls `function`, so only the core's own primitives reach a program that runs.

    `core` is the primitive that it becomes, if that is always one, on the same operands.
    """

    def __init__(
        self,
        name: str,
        function: Rule,
        multiple_results: bool = False,
        core: Primitive | None = None,
    ) -> None:
        super().__init__(name, self._infer, function, multiple_results=multiple_results)
        self.function, self.core, self.is_plain = function, core, False
        BY_NAME[name] = self

    def _infer(self, /, *types: ArrayType, **params: Any) -> Any:
        program = trace(lambda *operands: self.apply(operands, params), types).program
        return self.unlisted(program.output_types)

    def apply(self, operands: Sequence[Array], params: Mapping[str, Any]) -> list[Array]:
        return self.listed(self.function(*operands, **params))

    @entry_point
    def bind(self, /, *operands: Any, **params: Any) -> Any:
        """Apply the primitive, with JAX's parameters."""
        return self.unlisted(self.apply(operands, params))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _named, (self.name,)


def _named(name: str) -> JaxPrimitive:
    return BY_NAME[name]


# An interpreter asks these of every equation's primitive, and that may be a user's own.
Primitive.call_primitive = False  # type: ignore[attr-defined]
Primitive.get_bind_params = lambda self, params: params  # type: ignore[attr-defined]

"""Primitives whose meaning is their decomposition into simpler ones."""

from collections.abc import Callable
from typing import Any

from functrace.core.array import Array, ConcreteArray
from functrace.core.devices import device_of
from functrace.core.primitive import Primitive
from functrace.core.settings import config
from functrace.core.tracing import suspended
from functrace.core.types import ArrayType
from functrace.primitives.pointwise import add, converted


def impl_from(function: Callable[..., Any]) -> Callable[..., Any]:
    """A primitive's `impl`, from a function of arrays."""

    def impl(xp: Any, *buffers: Any, **params: Any) -> Any:
        device = device_of(xp)
        arrays = [ConcreteArray(x, ArrayType(x.shape, x.dtype), device) for x in buffers]
        with suspended(), config.override("device", device.name):
            result = function(*arrays, **params)
            return [x.buffer for x in result] if isinstance(result, list) else result.buffer

    return impl


def bilinear(
    name: str, infer: Callable[..., ArrayType], decompose: Callable[..., Array], **rules: Any
) -> Primitive:
    """Declare a primitive that is linear in each of its first two operands.

    `decompose` may return a wider type, which is then rounded. It serves eager calls too.
    """

    def rounded(*operands: Array, **params: Any) -> Array:
        type = infer(*(x.type for x in operands), **params)
        return converted(decompose(*operands, **params), type.dtype, type.weak_type)

    def jvp(
        tangents: list[Any], out: Array, a: Array, b: Array, *rest: Array, **params: Any
    ) -> Any:
        if tangents[0] is None:
            return primitive(a, tangents[1], *rest, **params)
        left = primitive(tangents[0], b, *rest, **params)
        return (
            left if tangents[1] is None else add(left, primitive(a, tangents[1], *rest, **params))
        )

    primitive = Primitive(name, infer, impl_from(rounded), jvp=jvp, decompose=rounded, **rules)
    return primitive

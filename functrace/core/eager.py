"""Running one primitive at once, with the choices that depend only on types made beforehand."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.conversion import silently
from functrace.core.devices import Device
from functrace.core.types import ArrayType

Function = Callable[..., Any]


class ByType:
    """An `impl` made from `choose(xp, *types, **params)`, which returns a function of buffers.

    It may be given buffers in place of their types, so reads only shape, ndim, size and dtype.
    """

    def __init__(self, choose: Callable[..., Function]) -> None:
        self.choose = choose

    def __call__(self, xp: Any, *buffers: Any, **params: Any) -> Any:
        return self.choose(xp, *buffers, **params)(*buffers)


def specialized(
    impl: Function, xp: Any, types: Sequence[ArrayType], params: Mapping[str, Any]
) -> Function:
    """`impl` as a function of buffers of these types."""
    if isinstance(impl, ByType):
        return impl.choose(xp, *types, **params)
    return functools.partial(impl, xp, **params)


def remember(cache: dict[Hashable, Any], key: Hashable, value: Any, limit: int = 1024) -> None:
    """Add to a cache that starts afresh when it is full, so that a hit needs no bookkeeping."""
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value


class Operation:
    """A primitive with one result, ready for operands of the same devices and types as these."""

    __slots__ = ("_asarray", "_device", "_function", "_misplaced", "_storage", "_type")

    def __init__(
        self, function: Function, operands: Sequence[ConcreteArray], type: ArrayType, device: Device
    ) -> None:
        self._function, self._type, self._storage = function, type, dtypes.storage(type.dtype)
        self._device, self._asarray = device, device.xp.asarray
        self._misplaced = [(i, x.type) for i, x in enumerate(operands) if x.device is not device]

    def run(self, buffers: list[Any]) -> Array:
        for position, type in self._misplaced:
            buffers[position] = to_device(Constant(buffers[position], type), self._device).buffer
        call = silently().run
        result = call(self._asarray, call(self._function, *buffers), self._storage)
        return ConcreteArray(result, self._type, self._device)

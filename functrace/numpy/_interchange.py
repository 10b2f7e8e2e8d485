"""Sharing arrays with other libraries: DLPack, buffers and the array API standard."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy import iterable

import functrace.numpy
from functrace.core import dtypes, narrow_floats
from functrace.core.array import CONCRETE, Array, ConcreteArray, is_on_host
from functrace.core.devices import Device, current_device, usable_devices
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import ArrayType
from functrace.numpy._arguments import as_device, placed, require_choice
from functrace.numpy._dtypes import isdtype
from functrace.numpy._foreign import BFLOAT, copied, element_kind, viewed

__all__ = ["__array_api_version__", "__array_namespace_info__", "from_dlpack", "iterable"]

__array_api_version__ = "2024.12"
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array that shares the memory, and so the exact type, of another library's array.

    Writing to `x` afterwards changes the result too, unless `copy` is True. An array on a GPU
    other than ours is always copied.
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(
            located(f"from_dlpack needs an array with __dlpack__, not {type(x).__name__}.")
        )
    home, data = viewed(x)
    number = home.id_of(data)
    target, dtype = home if device is None else as_device(device), dtypes.resolve(data.dtype)
    if copy is False and (target is not home or number != home.ordinal):
        problem = f"Moving an array from {home.name}:{number} to {target} needs a copy."
        raise ValueError(located(problem))
    if copy or number != home.ordinal:
        return placed(copied(home, data, dtype), device)
    return placed(ConcreteArray(data, ArrayType(data.shape, dtype), home), device)


def _exported(x: ConcreteArray) -> ConcreteArray:
    if type(x) not in CONCRETE or not x.device.dlpack_types:
        raise BufferError(located(f"An array on {x.device} cannot be shared through DLPack."))
    return x


def _to_dlpack(self: ConcreteArray, *, copy: bool | None = None, **options: Any) -> Any:
    _exported(self)
    # Equal scalars may share one buffer, which a consumer that writes would spoil for all.
    data = self.copied_buffer() if copy or self.size == 1 and copy is None else self.shared_buffer()
    is_bfloat16 = narrow_floats.is_bfloat16(self.dtype)
    options = {name: value for name, value in options.items() if value is not None}
    export = (data.view(np.uint16) if is_bfloat16 else data).__dlpack__
    capsule = self.device.entered(export)(**options)
    if is_bfloat16:
        element_kind(capsule).value = BFLOAT
    return capsule


def _to_buffer(self: ConcreteArray, flags: int) -> memoryview:
    if not is_on_host(self):
        raise TypeError(f"An array on {self.device} is not a bytes-like object.")
    return memoryview(self.shared_buffer()).toreadonly()


def _namespace(self: Array, *, api_version: str | None = None) -> ModuleType:
    require_choice(api_version, "api_version", None, *_API_VERSIONS)
    return functrace.numpy


def _to_device(self: Array, device: Any, *, stream: None = None) -> Array:
    """The array on `device`."""
    require_choice(stream, "stream", None)
    return placed(self, device)


def _to_bytes(self: Array, order: Any = "C") -> bytes:
    """The bytes of the elements."""
    return np.asarray(self).tobytes(order)


_PROTOCOLS: dict[type, dict[str, Any]] = {
    Array: {"__array_namespace__": _namespace, "to_device": _to_device, "tobytes": _to_bytes},
    ConcreteArray: {
        "__buffer__": _to_buffer,
        "__dlpack__": _to_dlpack,
        "__dlpack_device__": lambda self: _exported(self).buffer.__dlpack_device__(),
        "unsafe_buffer_pointer": lambda self: self.handle,
    },
}
for _class, _attributes in _PROTOCOLS.items():
    for _name, _attribute in _attributes.items():
        setattr(_class, _name, _attribute)


class __array_namespace_info__:
    """What the array API standard lets a program ask about this namespace."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> Device:
        return current_device()

    def devices(self) -> list[Device]:
        return sorted(usable_devices(), key=repr)

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        kinds = {
            "real floating": float,
            "complex floating": complex,
            "integral": int,
            "indexing": int,
        }
        return {kind: dtypes.resolve(python_type) for kind, python_type in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        standard = sorted(dtypes.NUMERIC - dtypes.HALF - dtypes.NARROW, key=lambda dtype: dtype.num)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}

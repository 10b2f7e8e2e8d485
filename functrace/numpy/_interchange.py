"""Sharing arrays with other libraries: DLPack, buffers and the array API standard."""

import ctypes
from types import ModuleType
from typing import Any

import numpy as np
from numpy import iterable

import functrace.numpy
from functrace.core import dtypes, narrow_floats
from functrace.core.array import ARRAY_CLASS, Array, ConcreteArray, CudaArray, HostArray
from functrace.core.devices import CPU, CUDA, Device, current_device, why_cuda_is_unusable
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import ArrayType
from functrace.numpy._arguments import as_device, placed, require_choice
from functrace.numpy._dtypes import isdtype

__all__ = ["__array_api_version__", "__array_namespace_info__", "from_dlpack", "iterable"]

__array_api_version__ = "2024.12"
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", __array_api_version__)

# DLPack's numbers for kinds of memory (plain, CUDA, pinned, managed) and for kinds of element.
_DEVICES = {1: CPU, 2: CUDA, 3: CPU, 13: CUDA}
_UNSIGNED, _BFLOAT = 1, 4
# Where the kind of element lies in the structure that each kind of capsule points to.
_KIND_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _element_kind(capsule: Any) -> ctypes.c_uint8:
    """The field of a capsule to relabel: NumPy has no bfloat16, so it passes as uint16."""
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _KIND_OFFSETS[name])


class _Relabelled:
    """Another library's array, with any bfloat16 elements shown as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        kind = _element_kind(capsule)
        if kind.value == _BFLOAT:
            kind.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array that shares the memory, and so the exact type, of another library's array.

    Writing to `x` afterwards changes the result too, unless `copy` is True.
    """
    if not hasattr(x, "__dlpack__"):
        raise TypeError(
            located(f"from_dlpack needs an array with __dlpack__, not {type(x).__name__}.")
        )
    source = _DEVICES.get(int(x.__dlpack_device__()[0]))
    if source is None:
        raise BufferError(
            located(f"Cannot read memory on the DLPack device {x.__dlpack_device__()}.")
        )
    if copy is False and device is not None and as_device(device) is not source:
        raise ValueError(located(f"Moving an array from {source} to {device} needs a copy."))
    relabelled = _Relabelled(x)
    data = source.xp.from_dlpack(relabelled)
    data = data.view(dtypes.bfloat16) if relabelled.is_bfloat16 else data
    type_ = ArrayType(data.shape, dtypes.resolve(data.dtype))
    return placed(ARRAY_CLASS[source](data.copy() if copy else data, type_), device)


def _shared(x: ConcreteArray) -> Any:
    """The buffer to show another library. Not all can read negative strides, so it is row-major."""
    if x.dtype is dtypes.KEY:
        problem = "A typed random key cannot be shared with another library."
        raise BufferError(located(problem, "Use random.key_data(key) to get its bits."))
    if not x.buffer.flags.c_contiguous or not getattr(x.buffer.flags, "writeable", True):
        x.known_buffer = x.buffer.copy()
    return x.buffer


def _to_dlpack(self: ConcreteArray, *, copy: bool | None = None, **options: Any) -> Any:
    # Equal scalars may share one buffer, which a consumer that writes would spoil for all.
    data = _shared(self).copy() if copy or self.size == 1 and copy is None else _shared(self)
    is_bfloat16 = narrow_floats.is_bfloat16(self.dtype)
    options = {name: value for name, value in options.items() if value is not None}
    capsule = (data.view(np.uint16) if is_bfloat16 else data).__dlpack__(**options)
    if is_bfloat16:
        _element_kind(capsule).value = _BFLOAT
    return capsule


def _to_buffer(self: HostArray, flags: int) -> memoryview:
    return memoryview(_shared(self)).toreadonly()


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
        "__dlpack__": _to_dlpack,
        "__dlpack_device__": lambda self: self.buffer.__dlpack_device__(),
        "addressable_data": lambda self, index: [self][index],
        "copy_to_host_async": lambda self: None,  # only a hint: a later read waits for the data
        "is_fully_addressable": True,
        "is_fully_replicated": True,
        "unsafe_buffer_pointer": lambda self: self.address,
    },
    HostArray: {"__buffer__": _to_buffer},
    CudaArray: {
        "__cuda_array_interface__": property(lambda self: _shared(self).__cuda_array_interface__)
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
        return [CPU] if why_cuda_is_unusable() else [CPU, CUDA]

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        kinds = {
            "real floating": float,
            "complex floating": complex,
            "integral": int,
            "indexing": int,
        }
        return {kind: dtypes.resolve(python_type) for kind, python_type in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        standard = sorted(dtypes.NUMERIC - dtypes.HALF, key=lambda dtype: dtype.num)
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}

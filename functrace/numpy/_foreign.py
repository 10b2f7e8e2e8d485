"""Reading the arrays of other libraries, through DLPack or the CUDA array interface."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, CudaArray, HostArray, to_device
from functrace.core.devices import CPU, CUDA, device_named, on_gpu
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import ArrayType

# DLPack's numbers for kinds of memory (plain, CUDA, pinned, managed) and for kinds of element.
_DEVICES = {1: CPU, 2: CUDA, 3: CPU, 13: CUDA}
_UNSIGNED, BFLOAT = 1, 4
_DEFAULT_STREAM = 1  # in DLPack and in the CUDA array interface
# Where the kind of element lies in the structure that each kind of capsule points to.
_KIND_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def element_kind(capsule: Any) -> ctypes.c_uint8:
    """The field of a capsule to relabel: NumPy has no bfloat16, so it passes as uint16."""
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _KIND_OFFSETS[name])


class _Relabelled:
    """Another library's array, with any bfloat16 elements shown as uint16."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("stream"):  # CuPy names its current one, but ours must wait for the data
            options["stream"] = _DEFAULT_STREAM
        capsule = self.source.__dlpack__(**options)
        kind = element_kind(capsule)
        if kind.value == BFLOAT:
            kind.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def viewed(x: Any) -> Any:
    """A NumPy or CuPy view of `x`, by DLPack. Its GPU's default stream waits for the contents."""
    source = _DEVICES.get(int(x.__dlpack_device__()[0]))
    if source is None:
        raise BufferError(
            located(f"Cannot read memory on the DLPack device {x.__dlpack_device__()}.")
        )
    data = device_named(source.name).xp.from_dlpack(relabelled := _Relabelled(x))
    return data.view(dtypes.bfloat16) if relabelled.is_bfloat16 else data


def _viewed_by_interface(x: Any) -> Any:
    """The same by the CUDA array interface, where bfloat16 shows as two little-endian bytes."""
    interface = dict(x.__cuda_array_interface__)
    if is_bfloat16 := interface["typestr"] == "<V2":
        interface.update(typestr="<u2", descr=[("", "<u2")])
    shown = SimpleNamespace(__cuda_array_interface__=interface, owner=x)
    data = on_gpu(lambda: CUDA.xp.asarray(shown))()
    return data.view(dtypes.bfloat16) if is_bfloat16 else data


def copied(data: Any, dtype: DType, *, is_on_our_stream: bool = False) -> ConcreteArray:
    """An array of our own from such a view, whose owner may write to it once this returns."""
    type_ = ArrayType(data.shape, dtype)
    if isinstance(data, np.ndarray):
        return HostArray(data.astype(dtype, "C"), type_)
    if data.device.id != CUDA.id:  # not every two GPUs can reach each other's memory
        with data.device, CUDA.xp.cuda.Stream.null:
            values = data.get()
        return to_device(copied(values, dtype), CUDA)
    copy = CudaArray(on_gpu(CUDA.retry_on_oom(data.astype))(dtype, "C"), type_)
    return copy if is_on_our_stream else copy.block_until_ready()


def copied_from_gpu(x: Any) -> Array:
    """A copy, in its default type, of an array that has the CUDA array interface."""
    # Only DLPack orders our stream after PyTorch's.
    data = viewed(x) if hasattr(x, "__dlpack__") else _viewed_by_interface(x)
    dtype = dtypes.canonicalize(dtypes.resolve(data.dtype))
    stream = x.__cuda_array_interface__.get("stream")
    return copied(data, dtype, is_on_our_stream=stream == _DEFAULT_STREAM)

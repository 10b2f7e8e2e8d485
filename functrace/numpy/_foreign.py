"""Reading the arrays of other libraries, through DLPack or a device's array interface."""

import ctypes
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.devices import Device, device_named, listed_devices
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import ArrayType

_UNSIGNED, BFLOAT = 1, 4  # DLPack's kDLUInt and kDLBfloat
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

    def __init__(self, source: Any, stream: int | None) -> None:
        self.source, self.stream, self.is_bfloat16 = source, stream, False
        self.__dlpack_device__ = source.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("stream"):  # the module names its current one, but ours must wait
            options["stream"] = self.stream
        capsule = self.source.__dlpack__(**options)
        kind = element_kind(capsule)
        if kind.value == BFLOAT:
            kind.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def viewed(x: Any) -> tuple[Device, Any]:
    """A device and its view of `x`, by DLPack. The device's queue waits for the contents."""
    place = x.__dlpack_device__()
    home = next((d for d in listed_devices() if int(place[0]) in d.dlpack_types), None)
    if home is None:
        raise BufferError(located(f"Cannot read memory on the DLPack device {place}."))
    data = device_named(home.name).xp.from_dlpack(relabelled := _Relabelled(x, home.stream))
    return home, data.view(dtypes.bfloat16) if relabelled.is_bfloat16 else data


def copied(home: Device, data: Any, dtype: DType, *, wait: bool = True) -> ConcreteArray:
    """An array of our own from such a view, whose owner may write to it once this returns."""
    type_ = ArrayType(data.shape, dtype)
    if home.id_of(data) != home.ordinal:  # not every two GPUs can reach each other's memory
        return to_device(ConcreteArray(home.to_numpy(data).astype(dtype, "C"), type_), home)
    copy = ConcreteArray(home.entered(home.retry_on_oom(data.astype))(dtype, "C"), type_, home)
    return copy.block_until_ready() if wait else copy


def copied_from_device(x: Any, device: Device) -> Array:
    """A copy, in its default type, of an array that has the device's `array_interface`."""
    # Only DLPack orders our stream after PyTorch's.
    home, data = viewed(x) if hasattr(x, "__dlpack__") else (device, device.view_by_interface(x))
    dtype = dtypes.canonicalize(dtypes.resolve(data.dtype))
    stream = getattr(x, str(device.array_interface)).get("stream")
    return copied(home, data, dtype, wait=stream != device.stream)

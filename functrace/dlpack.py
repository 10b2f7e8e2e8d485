"""Sharing memory with other array libraries. To export, give an Array to their `from_dlpack`."""

from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.narrow_floats import numpy_dtype
from functrace.numpy import _interchange

__all__ = ["from_dlpack", "is_supported_dtype"]


def from_dlpack(external_array: Any, device: Any = None, copy: bool | None = None) -> Array:
    """An array that shares the memory of `external_array`, as `numpy.from_dlpack` gives."""
    return _interchange.from_dlpack(external_array, device=device, copy=copy)


def is_supported_dtype(dtype: Any) -> bool:
    """Whether arrays of this type can be exchanged."""
    return (
        not isinstance(dtype, dtypes.KeyDType)
        and numpy_dtype(dtype) in dtypes.NUMERIC - dtypes.NARROW
    )

"""Element types: their classes, their promotion and their default widths."""

from typing import Any

import ml_dtypes
import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import DType, float0
from functrace.core.errors import located
from functrace.numpy._dtypes import extended, finfo, iinfo, issubdtype, prng_key, result_type

__all__ = [
    "TypePromotionError", "bfloat16", "canonicalize_dtype", "extended", "finfo", "float0", "iinfo",
    "issubdtype", "itemsize_bits", "prng_key", "result_type", "scalar_type_of",
]  # fmt: skip

bfloat16 = ml_dtypes.bfloat16
TypePromotionError = ValueError  # what strict promotion raises


def canonicalize_dtype(dtype: Any, allow_extended_dtype: bool = False) -> DType:
    """The default-width form of a type: 64-bit types narrow unless `enable_x64` is set.

    The type of random keys raises, unless `allow_extended_dtype`.
    """
    if not isinstance(dtype, dtypes.KeyDType):
        return dtypes.canonicalize(np.dtype(dtype))
    if not allow_extended_dtype:
        problem = f"`dtype` is {dtype}, which is not a NumPy type."
        raise ValueError(located(problem, "Pass allow_extended_dtype=True."))
    return dtype


def itemsize_bits(dtype: Any) -> int:
    """The number of bits in one element."""
    return dtypes.bit_width(dtypes.resolve(dtype))


def scalar_type_of(x: Any) -> type:
    """The Python class that holds an element of `x`: bool, int, float or complex."""
    return type(np.zeros((), result_type(x)).item())

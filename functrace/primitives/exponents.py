"""Taking floats apart into mantissas and binary exponents, and scaling them by powers of two."""

import math

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX, DType
from functrace.primitives import pointwise as ops
from functrace.primitives.pointwise import converted, like, select


def _power_of_two(exponent: Array, dtype: DType) -> Array:
    info = np.finfo(dtype)
    biased = converted(exponent, dtypes.signed_like(dtype)) + (info.maxexp - 1)
    return ops.bitcast(biased << info.nmant, dtype=dtype)


def scaled(x: Array, exponent: Array) -> Array:
    """x * 2**exponent, for 32 or 64 bits. It takes two exact factors, as the power alone may be
    out of range. An exponent is cut off beyond what any `x` near 1 needs."""
    if x.dtype in COMPLEX:
        return ops.complex_(scaled(ops.real(x), exponent), scaled(ops.imag(x), exponent))
    reach = 2 * np.finfo(x.dtype).maxexp - 8
    exponent = ops.minimum(ops.maximum(exponent, like(exponent, -reach)), like(exponent, reach))
    exponent = converted(exponent, dtypes.int32)
    half = exponent >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def magnitude(x: Array) -> Array:
    """|x|; of a complex number, that of its greater part, which cannot overflow."""
    return ops.maximum(abs(ops.real(x)), abs(ops.imag(x))) if x.dtype in COMPLEX else abs(x)


def split_exponent(x: Array) -> tuple[Array, Array]:
    """A mantissa of `magnitude` in [0.5, 1), and an int32 exponent: 0 for 0, infinity and NaN."""
    info, size = np.finfo(x.dtype), magnitude(x)
    subnormal = size < float(info.smallest_normal)
    normal = select(subnormal, size * 2.0**info.nmant, size)
    bits = ops.bitcast(normal, dtype=dtypes.signed_like(size.dtype))
    exponent = converted(bits >> info.nmant, dtypes.int32) - (info.maxexp - 2)
    exponent = select(subnormal, exponent - info.nmant, exponent)
    exponent = select((size < math.inf) & (size != 0), exponent, like(exponent, 0))
    return scaled(x, -exponent), exponent

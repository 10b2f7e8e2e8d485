"""Turning Python scalars, NumPy arrays and pytree leaves into arrays."""

import cmath
import contextvars
import functools
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, Constant
from functrace.core.dimensions import Dimension
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.types import ArrayType

ArrayLike = Array | np.ndarray | np.bool_ | np.number | bool | int | float | complex
PYTHON_SCALARS = (bool, int, float, complex)
_ARRAY_LIKE = (Array, *PYTHON_SCALARS, np.ndarray, np.generic)

# `silently().run(f, *args)` calls f with NumPy's floating-point warnings off. NumPy keeps them
# in a context variable, and copying a context takes a tenth of the time of `numpy.errstate`.
_silent = contextvars.Context()
_silent.run(np.seterr, all="ignore")
silently = _silent.copy


def is_python_scalar(x: Any) -> bool:
    # numpy.float64 subclasses float, but it is typed as an array is.
    return isinstance(x, PYTHON_SCALARS) and not isinstance(x, np.generic)


def is_array_like(x: Any) -> bool:
    return isinstance(x, _ARRAY_LIKE) or hasattr(x, "__jax_array__")


def dtype_and_weakness(x: Any) -> tuple[DType, bool]:
    """How `x` takes part in type promotion."""
    if isinstance(x, Array):
        return x.type.dtype, x.type.weak_type
    if type(x) is float or type(x) is int:
        return dtypes.default_float() if type(x) is float else dtypes.default_int(), True
    if isinstance(x, (np.ndarray, np.generic)):
        own = x.dtype if x.dtype in dtypes.NUMERIC else dtypes.resolve(x.dtype.newbyteorder("="))
        return dtypes.canonicalize(own), False
    for kind in PYTHON_SCALARS:
        if isinstance(x, kind):
            return dtypes.resolve(kind), kind is not bool
    return dtype_and_weakness(as_array(x))


def scalar(value: Any, dtype: DType, weak: bool = False) -> Constant:
    """A Python number as a scalar of the given type, rounded once from double precision."""
    if type(value) is int or type(value) is float and value and cmath.isfinite(value):
        return _common_scalar(value, dtype, weak)
    return _scalar(value, dtype, weak)


def _scalar(value: Any, dtype: DType, weak: bool) -> Constant:
    if type(value) is Dimension:
        return value.as_array(dtype, weak)
    if dtype in dtypes.INTEGER and isinstance(value, int):
        bits = 8 * dtype.itemsize
        if not -(1 << max(bits, 32) - 1) <= value < 1 << max(bits, 32) - (dtype.kind == "i"):
            problem = f"The Python integer {value} does not fit in {dtype}."
            raise OverflowError(located(problem, "Ask for a wider type, such as dtype=int64."))
        least = -(1 << bits - 1) if dtype.kind == "i" else 0
        data = np.array((value - least) % (1 << bits) + least, dtype)
    elif type(dtype) is dtypes.KeyDType:  # the value of each word of the raw key
        data = (
            np.full(dtype.itemsize // 4, value, np.uint32).view(dtypes.storage(dtype)).reshape(())
        )
    else:
        value = float(value) if isinstance(value, int) and dtype in dtypes.INEXACT else value
        data = silently().run(np.array, value, dtypes.storage(dtype))
    return Constant(data, ArrayType((), dtype, weak))


_common_scalar = functools.lru_cache(maxsize=1024, typed=True)(_scalar)


def unmasked(values: Any) -> np.ndarray:
    """`numpy.asarray`, which would drop a mask and bare the elements behind it."""
    if type(values) is np.ndarray:
        return values
    if isinstance(values, np.ndarray) and np.ma.is_masked(values):
        problem = "NumPy masked arrays are not supported: the mask would be lost."
        raise ValueError(located(problem, "Use .filled(value), or pass a mask as `where`."))
    return np.asarray(values)


def from_numpy(values: Any, dtype: DType, *, borrow: bool = False) -> Constant:
    """A private copy of NumPy data. To `borrow` it, be done before its owner can write again."""
    values = unmasked(values)
    if values.dtype == dtype:
        data = np.array(values, order="C", copy=None if borrow else True)
    else:
        data = silently().run(values.astype, dtype, "C")
    return Constant(data, ArrayType(data.shape, dtype))


def as_array(x: Any, name: str = "An operand") -> Array:
    """`x` as an array of its default type. Lists are refused, as they may hide tracers."""
    if isinstance(x, Array):
        return x
    if isinstance(x, (np.ndarray, np.generic)):
        return from_numpy(x, dtype_and_weakness(x)[0])
    if isinstance(x, PYTHON_SCALARS):
        return scalar(x, *dtype_and_weakness(x))
    if hasattr(x, "__jax_array__"):
        return as_array(x.__jax_array__(), name)
    hint = "Convert it with functrace.numpy.asarray(...)."
    raise TypeError(located(f"{name} must be an array or a scalar, not {type(x).__name__}.", hint))

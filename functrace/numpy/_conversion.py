"""Making arrays from other data, and changing their element type."""

import itertools
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import CONCRETE, Array, ConcreteArray
from functrace.core.constraints import constrain_tree
from functrace.core.conversion import (
    PYTHON_SCALARS,
    as_array,
    dtype_and_weakness,
    from_numpy,
    is_array_like,
    unmasked,
)
from functrace.core.devices import listed_devices
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.core.narrow_floats import numpy_dtype
from functrace.core.primitive import state
from functrace.numpy._arguments import named, placed, require_choice
from functrace.numpy._foreign import copied_from_device, viewed
from functrace.primitives import pointwise as ops
from functrace.primitives.movement import reshaped, stacked
from functrace.primitives.operators import cast

__all__ = [
    "array", "asarray", "ascontiguousarray", "astype", "copy", "frombuffer", "fromfile",
    "fromiter", "fromstring",
]  # fmt: skip

_SEQUENCES = (list, tuple, range)
_SCALAR_CLASSES = frozenset(PYTHON_SCALARS)


def _from_foreign(x: Any) -> Any:
    """A private copy of another library's array, or a NumPy view of it."""
    if is_array_like(x):
        return unmasked(x) if isinstance(x, np.ndarray) else x
    for device in listed_devices():
        if device.array_interface and hasattr(x, device.array_interface):
            return copied_from_device(x, device)
    try:
        values = np.asarray(x)
    except TypeError:  # PyTorch does not give NumPy its bfloat16
        if not hasattr(x, "__dlpack__"):
            raise
        values = np.asarray(viewed(x)[1])
    if values.dtype.kind in "OSU":
        raise TypeError(located(f"Cannot make an array of numbers from {x!r}."))
    return values


def _from_nested(items: Any, dtype: DType | None) -> Array:
    """An array from nested sequences, whose leaves may be arrays and tracers."""
    leaves, shape = [items], []
    while (classes := set(map(type, leaves))) and all(issubclass(c, _SEQUENCES) for c in classes):
        lengths = set(map(len, leaves))
        if len(lengths) > 1:
            raise ValueError(located(f"The nested sequences differ in length: {sorted(lengths)}."))
        leaves = list(itertools.chain.from_iterable(leaves))
        shape.append(lengths.pop())
    if classes <= _SCALAR_CLASSES:
        dtype = dtype or dtypes.promote(*(dtype_and_weakness(c()) for c in classes or [float]))[0]
        with np.errstate(over="ignore"):
            values = np.array(leaves, dtype).reshape(shape)
        return from_numpy(values, dtype, borrow=True)
    leaves = [
        _from_nested(x, dtype) if isinstance(x, _SEQUENCES) else _from_foreign(x) for x in leaves
    ]
    dtype = dtype or dtypes.promote(*set(map(dtype_and_weakness, leaves)))[0]
    if all(isinstance(x, (np.ndarray, np.generic, *PYTHON_SCALARS)) for x in leaves):
        values = np.array(leaves, dtype)
        return from_numpy(values.reshape(*shape, *values.shape[1:]), dtype, borrow=True)
    joined = stacked([cast(x, dtype) for x in leaves])
    return reshaped(joined, (*shape, *joined.shape[1:]))


def _duplicate(x: Array) -> Array:
    """`x` in memory of its own, so that it outlives the donation of the original."""
    if isinstance(x, ConcreteArray) and not state.trace:
        has_buffer = type(x) in CONCRETE and x.device.has_buffers_for([x.type])
        return type(x)(x.copied_buffer(), x.type, x.device) if has_buffer else deepcopy(x)
    return x


def asarray(
    a: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    copy: bool | None = None,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`a` as an array. It may be a scalar, any library's array, or nested sequences of those.

    An array that already has the `dtype` and `device` asked for is not copied, unless `copy` is
    True. `copy=False` refuses anything that is not already a functrace array. With no `dtype`,
    Python numbers and NumPy's 64-bit arrays become 32-bit; unlike in JAX, an explicit 64-bit
    `dtype` is honoured. `order` has no effect.

    >>> jnp.asarray([1, 2.5])
    Array([1. , 2.5], dtype=float32)
    """
    if out_sharding is not None:  # not by `taking_out_sharding`, whose call would double the time
        x = asarray(a, dtype, order, copy=copy, device=device)
        return constrain_tree(x, out_sharding, "out_sharding")
    if order is not None:
        require_choice(order, "order", "K", "A", "C", "F")
    dtype = None if dtype is None else dtypes.resolve(dtype)
    if copy is False and not isinstance(a, Array):
        problem = f"Cannot make an array from a {type(a).__name__} with copy=False."
        raise ValueError(located(problem, "Use from_dlpack to share its memory."))
    if isinstance(a, _SEQUENCES):
        return placed(_from_nested(a, dtype), device)
    source = _from_foreign(a)
    result = as_array(source) if dtype is None else cast(source, dtype)
    return placed(_duplicate(result) if copy and isinstance(a, Array) else result, device)


def array(
    object: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: Any = "K",
    ndmin: int = 0,
    *,
    device: Any = None,
) -> Array:
    """A new array holding `object`, with at least `ndmin` axes.

    `object` is a scalar, any library's array, or nested sequences of those, which may be traced.
    With no `dtype`, Python numbers and NumPy's 64-bit arrays become 32-bit; unlike in JAX, an
    explicit 64-bit `dtype` is honoured. `copy=False` copies only if it must, and `order` has no
    effect. Strings, objects and ragged lists are refused.

    >>> jnp.array([1, 2, 3])
    Array([1, 2, 3], dtype=int32)
    >>> jnp.array([1, 2, 3], dtype=jnp.float64)
    Array([1., 2., 3.], dtype=float64)
    """
    result = asarray(object, dtype, order, copy=copy or None, device=device)
    return reshaped(result, (1,) * (ndmin - result.ndim) + result.shape)


def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    """`a` as an array with at least one axis. Memory layout never affects a result."""
    return array(a, dtype, copy=None, ndmin=1)


def copy(a: Any, order: Any = None) -> Array:
    """A copy of `a` that shares no memory with it."""
    return asarray(as_array(a, "`a`"), order=order, copy=True)


def astype(x: Any, dtype: Any, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. Floats round towards zero, and saturate, on the way to integers.

    `copy` asks for new memory even if the type is unchanged, and `device` moves the result.

    >>> jnp.astype(jnp.array([-1.5, 2.5, 300.0]), jnp.uint8)
    Array([  0,   2, 255], dtype=uint8)
    """
    if not is_array_like(x):
        as_array(x, "`x`")
    return asarray(x, float if dtype is None else dtype, copy=copy or None, device=device)


def reinterpreted(x: Array, dtype: DType) -> Array:
    """A view between real types. Memory is little-endian."""
    own, other = dtypes.bit_width(x.dtype), dtypes.bit_width(dtype)
    if max(own, other) % min(own, other):
        raise TypeError(located(f"Cannot reinterpret the bits of {x.dtype} as {dtype}."))
    as_type = lambda x, dtype: x if x.dtype == dtype else ops.bitcast(x, dtype=dtype)
    if own == other:
        return as_type(x, dtype)
    bits, unsigned = as_type(x, dtypes.unsigned_like(x.dtype)), dtypes.unsigned_like(dtype)
    lowest = lambda x: x & (1 << min(own, other)) - 1 if min(own, other) < 8 else x
    if own > other:
        pieces = [lowest(ops.converted(bits >> shift, unsigned)) for shift in range(0, own, other)]
        return as_type(_merge_last_axes(stacked(pieces, x.ndim)), dtype)
    ratio, wide = other // own, ops.converted(lowest(bits), unsigned)
    result = wide[..., ::ratio]
    for piece in range(1, ratio):
        result = result | wide[..., piece::ratio] << own * piece
    return as_type(result, dtype)


def _merge_last_axes(x: Array) -> Array:
    return reshaped(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def view(x: Array, dtype: Any = None, type: None = None) -> Array:
    """The bytes of `x` read as `dtype`. If the widths differ, the last axis changes length."""
    require_choice(type, "type", None)
    dtype = x.dtype if dtype is None else dtypes.resolve(dtype)
    if dtype == x.dtype:
        return x
    own, other = dtypes.bit_width(x.dtype), dtypes.bit_width(dtype)
    if own != other and (not x.ndim or x.shape[-1] * own % other):
        problem = f"The last axis of a {x.type} array is not a whole number of {dtype} elements."
        raise ValueError(located(problem))
    if not x.ndim:
        return reshaped(view(reshaped(x, (1,)), dtype), ())
    if x.dtype in dtypes.COMPLEX:
        return view(_merge_last_axes(stacked([ops.real(x), ops.imag(x)], x.ndim)), dtype)
    if dtype in dtypes.COMPLEX:
        parts = view(x, dtypes.to_real(dtype))
        return ops.complex_(parts[..., ::2], parts[..., 1::2])
    if dtype in dtypes.BOOL:
        return view(x, dtypes.uint8) != 0
    return reinterpreted(ops.converted(x, dtypes.uint8) if x.dtype in dtypes.BOOL else x, dtype)


def _reader(read: Any) -> Callable[..., Array]:
    def function(source: Any, /, dtype: Any = float, *args: Any, **kwargs: Any) -> Array:
        # In stored bytes, Python's float is a double whatever the default width is.
        return asarray(read(source, numpy_dtype(dtype), *args, **kwargs), dtype)

    return named(function, read.__name__, f"The array that `numpy.{read.__name__}` reads.")


frombuffer, fromfile, fromiter, fromstring = map(
    _reader, (np.frombuffer, np.fromfile, np.fromiter, np.fromstring)
)

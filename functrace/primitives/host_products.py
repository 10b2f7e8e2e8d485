"""Eager matmuls on the host, where NumPy's own would be slow or inaccurate."""

import functools
from collections.abc import Callable

import numpy as np

from functrace.core.narrow_floats import is_bfloat16

Product = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MAX_BLAS_TERMS = 1 << 18  # of a sum
_BAND = 1 << 16  # elements, which stay in cache from their conversion to their use
_FEW_ROWS = 32


def long_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Always by BLAS, and in parts that are short enough for its float32 accumulators."""

    def for_blas(x: np.ndarray) -> np.ndarray:
        inner, outer = sorted(x.strides[-2:])
        return x if inner == x.itemsize < outer else np.ascontiguousarray(x)

    parts = (slice(k, k + _MAX_BLAS_TERMS) for k in range(0, a.shape[-1], _MAX_BLAS_TERMS))
    return functools.reduce(np.add, (for_blas(a[..., k]) @ for_blas(b[..., k, :]) for k in parts))


def _widened(x: np.ndarray) -> np.ndarray:
    if is_bfloat16(x.dtype):  # NumPy shifts whole vectors, but converts one element at a time
        return np.left_shift(x.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return x.astype(np.float32)


def half_product(product: Product, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """In float32. A large matrix that few rows use is converted one band at a time."""
    if a.shape[-2] > _FEW_ROWS >= b.shape[-1] and a.size > 2 * _BAND:
        return half_product(product, b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
    a, (depth, width) = _widened(a), b.shape[-2:]
    if a.shape[-2] > _FEW_ROWS or depth * width <= 2 * _BAND:
        return product(a, _widened(b))
    if b.strides[-2] < b.strides[-1]:
        step = max(_BAND // depth, 16)
        bands = (_widened(b[..., j : j + step]) for j in range(0, width, step))
        return np.concatenate([product(a, band) for band in bands], -1)
    step = max(_BAND // width, 4 * _FEW_ROWS)
    parts = (slice(k, k + step) for k in range(0, depth, step))
    terms = (product(a[..., k], _widened(b[..., k, :])) for k in parts)
    return functools.reduce(np.add, terms, np.zeros(1, np.float64)).astype(np.float32)


def integer_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """By BLAS, if floats hold every partial sum exactly. The result wraps to the operands' type."""
    largest = lambda x: max(int(x.max()), -int(x.min()))
    bound = largest(a) * largest(b) * a.shape[-1]
    if bound > 2**53:
        return a @ b
    exact = np.float32 if bound <= 2**24 else np.float64
    return long_product(a.astype(exact), b.astype(exact)).astype(np.int64).astype(a.dtype)

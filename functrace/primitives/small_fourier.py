"""Small Fourier transforms as matmuls, for loops, which a library call would slow and break up."""

import math

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.primitives.fft import normalized
from functrace.primitives.matrices import product
from functrace.primitives.movement import (
    Axes,
    concatenated,
    flip,
    move_axis,
    reshaped,
    slice_axis,
    swap_last,
)
from functrace.primitives.pointwise import conj, converted, real

_MAX_FACTOR = 64
_MAX_ELEMENTS = 1 << 14


def _first_factor(length: int) -> int:
    """The greatest divisor up to the square root, or 1 where a single matmul is cheap."""
    divisors = (p for p in range(math.isqrt(length), 0, -1) if length % p == 0)
    return 1 if length <= _MAX_FACTOR // 2 else next(divisors)


def _along(x: Array, axis: int, sign: int) -> Array:
    """One step of Cooley and Tukey's: columns, twiddles, then rows, of the axis as a matrix."""

    def roots(rows: int, columns: int, order: int) -> Array:
        turns = np.outer(range(rows), range(columns)) % order / order
        values = np.exp(sign * 2j * np.pi * turns)
        return from_numpy(np.where(4 * turns % 1 == 0, values.round(), values), x.dtype)

    x, length = move_axis(x, axis, -1), x.shape[axis]
    p, q = _first_factor(length), length // _first_factor(length)
    y = reshaped(x, (x.size // length, p, q))
    if p > 1:
        y = product(roots(p, p, p), y) * roots(p, q, length)
    return move_axis(reshaped(swap_last(product(y, roots(q, q, q))), x.shape), -1, axis)


def by_products(x: Array, *, kind: str, axes: Axes, length: int, norm: str) -> Array | None:
    """As the primitive `fft`, or None if the transform is large or has a large prime factor."""
    lengths, last = [*(x.shape[axis] for axis in axes[:-1]), length], axes[-1]
    if not 0 < x.size <= _MAX_ELEMENTS:
        return None
    if any(n // _first_factor(n) > _MAX_FACTOR for n in lengths):
        return None
    x, sign = converted(x, dtypes.to_complex(x.dtype)), 1 if kind.startswith("i") else -1
    if kind == "rfft":
        x = slice_axis(_along(x, last, sign), last, 0, length // 2 + 1)
    for axis in axes[:-1] if "r" in kind else axes:
        x = _along(x, axis, sign)
    if kind == "irfft":
        mirrored = conj(flip(slice_axis(x, last, 1, (length + 1) // 2), axes=(last,)))
        x = real(_along(concatenated([x, mirrored], last), last, sign))
    return normalized(x, kind, math.prod(lengths), norm)

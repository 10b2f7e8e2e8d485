"""The custom lowering of `fft`, to array operations: Stockham's passes, each of which fuses into a
kernel or two, and Bluestein's convolution for a length with a large prime factor."""

import math

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import from_numpy
from functrace.primitives.fft import normalized
from functrace.primitives.movement import (
    Axes,
    concatenated,
    flip,
    move_axis,
    pad_axis,
    reshaped,
    slice_axis,
)
from functrace.primitives.pointwise import conj, converted, real
from functrace.primitives.reductions import sum_over

_RADIXES = (4, 2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47)


def _radixes(length: int) -> list[int] | None:
    found = []
    for radix in _RADIXES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return found if length == 1 else None


def _roots(powers: np.ndarray, order: int, sign: int) -> np.ndarray:
    """exp(sign 2 pi i powers / order). Quarter turns are taken out, so that they are exact."""
    quarters, rest = np.divmod(powers % order * 8 + order, 2 * order)
    turned = np.array([1, sign * 1j, -1, -sign * 1j])[quarters % 4]
    return turned * np.exp(sign * 0.25j * np.pi * ((rest - order) / order))


def _by_passes(x: Array, radixes: list[int], sign: int) -> Array:
    """Of [rows, length]. After each pass, x[row, k, j] is frequency k of every element from the
    j-th on at a stride of what remains to be transformed."""
    (rows, length), done = x.shape, 1
    for radix in radixes:
        digits, rest = np.arange(radix), length // (done * radix)
        x = reshaped(x, (rows, 1, done, radix, rest))
        if done > 1:
            twiddles = _roots(np.outer(np.arange(done), digits), done * radix, sign)
            x = x * from_numpy(twiddles[..., None], x.dtype)
        matrix = _roots(np.outer(digits, digits), radix, sign)
        x = sum_over(x * from_numpy(matrix[:, None, :, None], x.dtype), [3])
        done *= radix
    return reshaped(x, (rows, length))


def _by_convolution(x: Array, sign: int) -> Array:
    length = x.shape[1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    wrapped = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]])
    response = from_numpy(np.fft.fft(wrapped.conj()) / padded, x.dtype)
    weights = from_numpy(chirp, x.dtype)
    spectrum = _along(pad_axis(x * weights, 1, 0, padded - length), 1, -1)
    return slice_axis(_along(spectrum * response, 1, 1), 1, 0, length) * weights


def _along(x: Array, axis: int, sign: int) -> Array:
    x = move_axis(x, axis, -1)
    lines, radixes = reshaped(x, (x.size // x.shape[-1], x.shape[-1])), _radixes(x.shape[-1])
    y = _by_convolution(lines, sign) if radixes is None else _by_passes(lines, radixes, sign)
    return move_axis(reshaped(y, x.shape), -1, axis)


def lower_fft(x: Array, *, kind: str, axes: Axes, length: int, norm: str) -> Array | None:
    if not x.size:
        return None
    (*others, last), sign = axes, 1 if kind.startswith("i") else -1
    count = length * math.prod(x.shape[axis] for axis in others)
    x = converted(x, dtypes.to_complex(x.dtype))
    if kind != "irfft":
        x = _along(x, last, sign)
        x = slice_axis(x, last, 0, length // 2 + 1) if kind == "rfft" else x
    for axis in others:
        x = _along(x, axis, sign)
    if kind == "irfft":
        mirrored = conj(flip(slice_axis(x, last, 1, (length + 1) // 2), axes=(last,)))
        x = real(_along(concatenated([x, mirrored], last), last, sign))
    return normalized(x, kind, count, norm)

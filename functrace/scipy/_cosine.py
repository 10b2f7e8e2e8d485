"""Discrete cosine transforms of types 2 and 3, from a real FFT of twice the length."""

import math
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.numpy._arguments import Axis, require_choice
from functrace.numpy._fourier import Lengths, irfft, lengths_and_axes, resized, resolve_norm, rfft
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import cos, sin
from functrace.primitives.movement import iota, reshaped
from functrace.primitives.operators import where


def _along(x: Array, axis: int, norm: str, *, second_type: bool, inverse: bool) -> Array:
    size = x.shape[axis]
    place = reshaped(iota(size=size, dtype=x.dtype), (size, *[1] * (x.ndim - axis - 1)))
    if norm == "ortho":
        scale = where(place == 0, ops.like(place, (4 if second_type else 1) ** -0.5), 0.5**0.5)
        scale = scale / math.sqrt(size)
    else:
        scale = ops.like(place, 0.5 / size if inverse == (norm == "backward") else 1)
    angle = place * (0.5 * math.pi / size)
    turn = ops.complex_(scale * cos(angle), scale * sin(angle))
    if second_type:
        return 2 * ops.real(resized(rfft(x, 2 * size, axis), axis, size) * ops.conj(turn))
    return resized(irfft(x * turn, 2 * size, axis, "forward"), axis, size)


def _transform(x: Any, type: int, s: Lengths, axes: Axis, norm: str | None, inverse: bool) -> Array:
    require_choice(type, "type", 2, 3)
    x, norm = as_array(x, "`x`"), resolve_norm(norm)
    if x.dtype in dtypes.COMPLEX:
        parts = (_transform(part(x), type, s, axes, norm, inverse) for part in (ops.real, ops.imag))
        return ops.complex_(*parts)
    x = ops.converted(x, dtypes.to_real(dtypes.to_complex(x.dtype)))
    for length, axis in zip(*lengths_and_axes("dct", x, s, axes)):
        x = resized(x, axis, length)
        x = _along(x, axis, norm, second_type=(type == 2) != inverse, inverse=inverse)
    return x


def dct(
    x: Any, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """The discrete cosine transform, of length `n` along one axis.

    `type` is 2 or 3; SciPy's types 1 and 4 are refused. Type 2 is `y[k] = 2 * sum(x[j] * cos(pi * k
    * (2 * j + 1) / (2 * n)))`, and type 3 is its inverse times 2n. `x` is cut, or extended with
    zeros, to length `n`. `norm="ortho"` makes the transform orthogonal, and "forward" divides it,
    and not the inverse, by 2n.
    """
    return dctn(x, type, None if n is None else [n], axis, norm)


def idct(
    x: Any, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    """The inverse of `dct`, given the same `type`, `axis` and `norm`.

    `x` is first cut or extended with zeros to `n` points.
    """
    return idctn(x, type, None if n is None else [n], axis, norm)


def dctn(
    x: Any, type: int = 2, s: Lengths = None, axes: Axis = None, norm: str | None = None
) -> Array:
    """The discrete cosine transform, of lengths `s` along `axes`, or along all.

    `type` and `norm` are as in `dct`.
    """
    return _transform(x, type, s, axes, norm, inverse=False)


def idctn(
    x: Any, type: int = 2, s: Lengths = None, axes: Axis = None, norm: str | None = None
) -> Array:
    """The inverse of `dctn`, given the same `type`, `axes` and `norm`.

    `x` is first cut or extended with zeros to the lengths `s`.
    """
    return _transform(x, type, s, axes, norm, inverse=True)

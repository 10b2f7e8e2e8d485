"""Convolution of vectors, and the windows used to taper them."""

import functools
import math
from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._arguments import require_choice, static_int, static_values
from functrace.numpy._folds import fold
from functrace.numpy._matmul import in_preferred_type
from functrace.primitives.elementary import cos, exp, sqrt
from functrace.primitives.indexed import gather
from functrace.primitives.matmul import contract
from functrace.primitives.movement import full, iota, pad_axis, require_shapes
from functrace.primitives.operators import promote
from functrace.primitives.pointwise import conj, sign
from functrace.primitives.special import bessel_i0e, modified_bessel
from functrace.primitives.windows import unfold

__all__ = ["bartlett", "blackman", "convolve", "correlate", "hamming", "hanning", "i0", "kaiser"]

# A product may copy the overlapping windows, so a long kernel is applied in parts of this size.
_MAX_UNFOLDED = 2**25


def _vectors(a: ArrayLike, v: ArrayLike, element_type: Any) -> list[Array]:
    arrays = promote(a, v, to=dtypes.to_inexact if element_type is None else None)
    shapes = [x.shape for x in arrays]
    problem = f"`a` and `v` must be nonempty vectors, but have shapes {shapes}."
    require_shapes(all(x.ndim == 1 and x.size for x in arrays), problem)
    return arrays


def _slide(signal: Array, kernel: Array, mode: str, precision: Any) -> Array:
    """The dot product of `kernel` with each window of the signal, which is no shorter."""
    size = kernel.size
    margins = {"full": (size - 1, size - 1), "same": (size // 2, (size - 1) // 2), "valid": (0, 0)}
    require_choice(mode, "mode", *margins)
    signal = pad_axis(signal, 0, *margins[mode])
    count = signal.size - size + 1

    def applied(stretch: Array, taps: Array) -> Array:
        windows = unfold(stretch, axis=0, size=taps.size, stride=1, dilation=1)
        return contract(windows, taps, ([1], [0]), precision=precision)

    step = max(_MAX_UNFOLDED // count, 1)
    if size <= step:
        return applied(signal, kernel)
    parts = (size - 1) // step
    end, places = parts * step, iota(size=count + step - 1, dtype=dtypes.int32)
    add = lambda total, start, taps: total + applied(gather(signal, start + places), taps)
    starts, last = step * iota(size=parts, dtype=dtypes.int32), applied(signal[end:], kernel[end:])
    return fold(add, last, starts, kernel[:end].reshape(parts, step))


def convolve(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "full",
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """out[k] = sum of a[j] * v[k - j]: at every overlap, the middle ones, or the complete ones.

    `a` and `v` are vectors. For lengths m >= n, `mode` "full" gives m + n - 1 values, "same" gives
    m, and "valid" m - n + 1. The keywords are as in `matmul`.

    >>> jnp.convolve(jnp.array([1.0, 2.0, 3.0]), jnp.array([1.0, 10.0]))
    Array([ 1., 12., 23., 30.], dtype=float32)
    """
    a, v = _vectors(a, v, preferred_element_type)
    slide = functools.partial(_slide, mode=mode, precision=precision)
    signal, kernel = (a, v) if a.size >= v.size else (v, a)
    return in_preferred_type(slide, signal, kernel[::-1], preferred_element_type)


def correlate(
    a: ArrayLike,
    v: ArrayLike,
    mode: str = "valid",
    *,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """out[k] = sum of a[j + k] * conj(v[j]), for the overlaps that `mode` names.

    The arguments are those of `convolve`, but the default `mode` is "valid".
    """
    a, v = _vectors(a, v, preferred_element_type)
    slide = functools.partial(_slide, mode=mode, precision=precision)
    if a.size >= v.size:
        return in_preferred_type(slide, a, conj(v), preferred_element_type)
    return in_preferred_type(slide, conj(v), a, preferred_element_type)[::-1]


def _window(length: int, profile: Callable[[Array], Array]) -> Array:
    """`profile` at evenly spaced points from -1 to 1."""
    given = static_values(length, "M").item()  # NumPy takes a whole number of any type
    is_whole = isinstance(given, float) and given.is_integer()
    length, dtype = static_int(int(given) if is_whole else given, "M"), dtypes.default_float()
    if length <= 1:
        return full((max(length, 0),), 1, dtype)
    return profile((2 * iota(size=length, dtype=dtype) - (length - 1)) / (length - 1))


def bartlett(M: int) -> Array:
    """The triangular window of `M` points."""
    return _window(M, lambda t: 1 - abs(t))


def hanning(M: int) -> Array:
    """The raised-cosine window of `M` points that falls to zero."""
    return _window(M, lambda t: 0.5 + 0.5 * cos(math.pi * t))


def hamming(M: int) -> Array:
    """The raised-cosine window of `M` points that falls to 0.08."""
    return _window(M, lambda t: 0.54 + 0.46 * cos(math.pi * t))


def blackman(M: int) -> Array:
    """The three-term cosine window of `M` points."""
    return _window(M, lambda t: 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t))


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return modified_bessel(*promote(x, to=dtypes.to_inexact), order=0)


def kaiser(M: int, beta: ArrayLike) -> Array:
    """The Bessel-function window of `M` points. A greater `beta` makes it narrower."""
    (peak,) = promote(beta, to=dtypes.to_inexact)

    def profile(t: Array) -> Array:  # scaled, since either Bessel function alone may overflow
        x = peak * sqrt((1 - t) * (1 + t))
        return exp((x - peak) * sign(peak)) * (bessel_i0e(x) / bessel_i0e(peak))

    return _window(M, profile)

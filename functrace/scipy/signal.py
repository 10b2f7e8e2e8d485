"""Convolution and correlation of arrays with any number of axes, and spectra of signals."""

from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._arguments import normalize_axes, require_choice
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote
from functrace.scipy._spectra import csd, detrend, istft, stft, welch

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "csd",
    "detrend",
    "fftconvolve",
    "istft",
    "stft",
    "welch",
]


def _operands(in1: ArrayLike, in2: ArrayLike, rank: int | None = None) -> list[Array]:
    a, b = promote(in1, in2, to=dtypes.to_inexact)
    wanted = "one number of axes" if rank is None else f"{rank} axes"
    problem = f"`in1` and `in2` must be nonempty, with {wanted}, but are {a.type} and {b.type}."
    require_shapes(a.ndim == b.ndim == (rank or a.ndim) and a.size * b.size > 0, problem)
    return [a, b]


def _kept(
    first: Sequence[int], second: Sequence[int], mode: str, late: bool = False
) -> list[range]:
    """The part of the full convolution that `mode` asks for, along each axis.

    Where "same" cannot be centred exactly, it starts one place further on if `late`.
    """
    require_choice(mode, "mode", "full", "same", "valid")
    pairs = list(zip(first, second))
    if mode == "valid":
        nested = all(n >= k for n, k in pairs) or all(n <= k for n, k in pairs)
        problem = f'With mode="valid", one of the shapes {first} and {second} must hold the other.'
        require_shapes(nested, problem)
        return [range(min(pair) - 1, max(pair)) for pair in pairs]
    if mode == "same":
        return [range((k - 1 + late) // 2, (k - 1 + late) // 2 + n) for n, k in pairs]
    return [range(n + k - 1) for n, k in pairs]


def _direct(a: Array, b: Array, mode: str, precision: Any, late: bool = False) -> Array:
    kept = _kept(a.shape, b.shape, mode, late)
    signal, kernel = (a, b) if a.size >= b.size else (b, a)
    padding = [(k - 1 - r.start, r.stop - n) for r, n, k in zip(kept, signal.shape, kernel.shape)]
    signal, kernel = signal[None, None], jnp.flip(kernel)[None, None]
    result = lax.conv_general_dilated(signal, kernel, (1,) * a.ndim, padding, precision=precision)
    return result[0, 0]


def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Array:
    """`convolve` by Fourier transforms, along `axes` or along all. Other axes broadcast."""
    a, b = _operands(in1, in2)
    axes = normalize_axes(axes, a.ndim)
    if not axes:
        return a * b
    first, second = ([x.shape[axis] for axis in axes] for x in (a, b))
    lengths = [_smooth_length(n + k - 1) for n, k in zip(first, second)]
    real = a.dtype not in dtypes.COMPLEX
    there, back = (jnp.fft.rfftn, jnp.fft.irfftn) if real else (jnp.fft.fftn, jnp.fft.ifftn)
    result = back(there(a, lengths, axes) * there(b, lengths, axes), lengths, axes)
    for axis, kept in zip(axes, _kept(first, second, mode)):
        result = lax.slice_in_dim(result, kept.start, kept.stop, axis=axis)
    return result.astype(a.dtype)


def _smooth_length(least: int) -> int:
    """A length from `least` on that is quick to transform: a small odd number times 2**k."""
    return min(odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15))


def convolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Array:
    """out[k] = sum of in1[j] * in2[k - j]: at every overlap, those of `in1`, or the whole ones.

    The arrays have the same number of axes. Those three are the modes "full", "same" and "valid".
    `method="fft"` uses `fftconvolve`, which is faster for long kernels; unlike in SciPy, "auto"
    always means "direct".
    """
    require_choice(method, "method", "auto", "direct", "fft")
    a, b = _operands(in1, in2)
    return fftconvolve(a, b, mode) if method == "fft" else _direct(a, b, mode, precision)


def correlate(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None
) -> Array:
    """The convolution of `in1` with `in2` reversed and conjugated.

    `mode` and `method` are as in `convolve`.
    """
    a, b = _operands(in1, in2)
    return convolve(a, jnp.flip(b).conj(), mode, method, precision)


def _planes(in1: ArrayLike, in2: ArrayLike, boundary: str, fillvalue: float) -> list[Array]:
    require_choice(boundary, "boundary", "fill")
    require_choice(fillvalue, "fillvalue", 0)
    return _operands(in1, in2, 2)


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`convolve` for matrices, with zeros beyond their edges.

    SciPy's other values of `boundary` and `fillvalue` are refused.
    """
    a, b = _planes(in1, in2, boundary, fillvalue)
    return _direct(a, b, mode, precision)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: float = 0,
    precision: Any = None,
) -> Array:
    """`correlate` for matrices, with zeros beyond their edges.

    SciPy's other values of `boundary` and `fillvalue` are refused.
    """
    a, b = _planes(in1, in2, boundary, fillvalue)
    return _direct(a, jnp.flip(b).conj(), mode, precision, late=True)

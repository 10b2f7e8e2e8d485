"""The discrete Fourier transform along some axes, on SciPy's pocketfft or cuFFT."""

import functools
import importlib
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.locks import native
from functrace.core.primitive import Linear, Primitive
from functrace.core.settings import config
from functrace.core.types import ArrayType
from functrace.primitives.movement import Axes, positions, replaced, require_shapes, shifted
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj

OPPOSITE_NORM = {"backward": "forward", "ortho": "ortho", "forward": "backward"}
_MIN_THREADED = 1 << 15


def _fft_type(x: ArrayType, *, kind: str, axes: Axes, length: int, norm: str) -> ArrayType:
    if x.dtype not in (dtypes.FLOATING - dtypes.HALF if kind == "rfft" else dtypes.COMPLEX):
        raise TypeError(located(f"{kind} does not accept {x.dtype}.", "Use .astype(...)."))
    half = length // 2 + 1
    fits = x.shape[axes[-1]] == (half if kind == "irfft" else length)
    require_shapes(fits, f"A {x} array does not suit an {kind} of length {length}.")
    shape = replaced(x.shape, axes[-1], half if kind == "rfft" else length)
    return ArrayType(shape, (dtypes.to_real if kind == "irfft" else dtypes.to_complex)(x.dtype))


@functools.cache
def _scipy_function(name: str) -> Any:
    return native(getattr(importlib.import_module("scipy.fft"), name))


def _fft_impl(xp: Any, x: Any, *, kind: str, axes: Axes, length: int, norm: str) -> Any:
    if not x.size:
        type = _fft_type(
            ArrayType(x.shape, x.dtype), kind=kind, axes=axes, length=length, norm=norm
        )
        return xp.zeros(type.shape, type.dtype)
    workers = config.num_threads if x.size >= _MIN_THREADED else 1
    if len(axes) == 1:
        return _scipy_function(kind)(x, length, axes[0], norm, workers=workers)
    lengths = [*(x.shape[axis] for axis in axes[:-1]), length]
    return _scipy_function(f"{kind}n")(x, lengths, axes, norm, workers=workers)


def normalized(x: Any, kind: str, count: int, norm: str) -> Any:
    """Scale the plain sums of a transform, which have `count` terms each."""
    if norm == "ortho":
        return x * count**-0.5
    return x * (1 / count) if norm == ("backward" if kind.startswith("i") else "forward") else x


def _fft_transpose(
    t: Array, x: Linear, *, kind: str, axes: Axes, length: int, norm: str
) -> list[Array]:
    if kind in ("fft", "ifft"):  # the matrix is symmetric
        return [fft(t, kind=kind, axes=axes, length=length, norm=norm)]
    params = {"axes": axes, "length": length, "norm": OPPOSITE_NORM[norm]}

    def weighted(half: Array, weight: float) -> Array:
        """Most terms of a half spectrum stand for their mirror images too."""
        place = positions(half.shape, axes[-1])
        return where((place == 0) | (2 * place == length), half, weight * half)

    if kind == "rfft":
        return [fft(weighted(conj(t), 0.5), kind="irfft", **params)]
    return [weighted(conj(fft(t, kind="rfft", **params)), 2)]


# `kind` is "fft", "ifft", "rfft" or "irfft", and `norm` is as in NumPy. The real forms halve the
# last of `axes`, whose whole `length` the operand of "irfft" does not determine.
fft: Primitive = Primitive(
    "fft",
    infer=_fft_type,
    impl=_fft_impl,
    linear=True,
    transpose=_fft_transpose,
    batch=lambda batched, x, *, axes, **params: fft(x, axes=shifted(axes), **params),
)

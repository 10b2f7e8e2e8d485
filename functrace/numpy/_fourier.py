"""The functions of `numpy.fft`."""

from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.numpy._arguments import (
    Axis,
    named,
    normalize_axes,
    placed,
    require_choice,
    static_int,
    static_ints,
)
from functrace.numpy._joining import roll
from functrace.primitives import fft as primitive
from functrace.primitives.movement import iota, pad_axis, require_shapes, slice_axis
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

Lengths = Sequence[int] | None

_OPTIONS = """

    The input is cut, or extended with zeros, to suit the length. `norm` says which direction is
    divided by the number of points: the inverse ("backward", the default), the "forward" one, or
    each by its square root ("ortho"). `fftfreq` gives the order of the frequencies.

    Along the last transformed axis, a real signal of length n has n // 2 + 1 terms. From m terms
    the real inverses make 2 * (m - 1) points by default, so an odd length must be given.
    """


def resized(x: Array, axis: int, length: int) -> Array:
    """Cut one axis to this length, or extend it with zeros."""
    x = slice_axis(x, axis, 0, min(length, x.shape[axis]))
    return pad_axis(x, axis, 0, length - x.shape[axis])


def lengths_and_axes(
    name: str, x: Array, s: Lengths, axes: Axis, *, halved: bool = False
) -> tuple[list[int], tuple[int, ...]]:
    """What to transform. If the last axis is `halved`, its default is the length before that."""
    given = None if s is None else static_ints(s, "s")
    axes = normalize_axes(
        range(-len(given), 0) if axes is None and given is not None else axes, x.ndim
    )
    lengths = [x.shape[axis] for axis in axes] if given is None else list(given)
    if halved and given is None and axes:
        lengths[-1] = 2 * (lengths[-1] - 1)
    require_shapes(len(lengths) == len(axes), f"{name} got lengths {s} for the axes {axes}.")
    require_shapes(min(lengths, default=1) > 0, f"{name} needs positive lengths, not {lengths}.")
    return lengths, axes


def resolve_norm(norm: str | None) -> str:
    require_choice(norm, "norm", None, *primitive.OPPOSITE_NORM)
    return norm or "backward"


def transform(kind: str, a: Any, s: Lengths, axes: Axis, norm: str | None) -> Array:
    x, norm = as_array(a, "`a`"), resolve_norm(norm)
    if kind == "rfft" and x.dtype in dtypes.COMPLEX:
        raise ValueError(located(f"rfft needs a real array, not {x.dtype}.", "Use fft."))
    lengths, axes = lengths_and_axes(kind, x, s, axes, halved=kind == "irfft")
    dtype = dtypes.to_complex(x.dtype)
    if not axes:
        require_shapes(kind in ("fft", "ifft"), f"{kind} needs at least one axis.")
        return converted(x, dtype)
    for axis, length in zip(axes, lengths):
        x = resized(x, axis, length // 2 + 1 if kind == "irfft" and axis == axes[-1] else length)
    x = converted(x, dtypes.to_real(dtype) if kind == "rfft" else dtype)
    return primitive.fft(x, kind=kind, axes=axes, length=lengths[-1], norm=norm)


def _family(kind: str, what: str) -> list[Callable[..., Array]]:
    def along_one(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
        s = None if n is None else [static_int(n, "n")]
        return transform(kind, a, s, static_int(axis, "axis"), norm)

    def along_two(
        a: Any, s: Lengths = None, axes: Axis = (-2, -1), norm: str | None = None
    ) -> Array:
        require_shapes(len(static_ints(axes, "axes")) == 2, f"{kind}2 needs two axes, not {axes}.")
        return transform(kind, a, s, axes, norm)

    def along_any(a: Any, s: Lengths = None, axes: Axis = None, norm: str | None = None) -> Array:
        return transform(kind, a, s, axes, norm)

    return [
        named(along_one, kind, f"{what}, of length `n` along one axis.{_OPTIONS}"),
        named(along_two, f"{kind}2", f"{what}, of lengths `s` along two axes.{_OPTIONS}"),
        named(
            along_any, f"{kind}n", f"{what}, of lengths `s` along `axes`, or along all.{_OPTIONS}"
        ),
    ]


fft, fft2, fftn = _family("fft", "The discrete Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "The inverse discrete Fourier transform")
rfft, rfft2, rfftn = _family("rfft", "The non-negative frequencies of a real array's transform")
irfft, irfft2, irfftn = _family("irfft", "The real array with these non-negative frequencies")


def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The real transform of a signal with Hermitian symmetry, given its first half.

    The result has `n` points along `axis`, by default 2 (m - 1) for m given. `norm` is as in `fft`.
    """
    return irfft(conj(as_array(a, "`a`")), n, axis, primitive.OPPOSITE_NORM[resolve_norm(norm)])


def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """The inverse of `hfft`.

    The real `a` is cut or extended with zeros to `n` points along `axis`, and the result has n // 2
    + 1. `norm` is as in `fft`.
    """
    return conj(rfft(a, n, axis, primitive.OPPOSITE_NORM[resolve_norm(norm)]))


def _frequencies(cycles: Array, duration: Any, dtype: Any, device: Any) -> Array:
    dtype = dtypes.to_inexact(dtypes.resolve(float if dtype is None else dtype))
    wide = dtypes.widened(dtype)
    return placed(converted(converted(cycles, wide) / duration, dtype), device)


def fftfreq(n: int, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    n = static_int(n, "n")
    place = iota(size=n, dtype=dtypes.int32)
    return _frequencies(where(place < (n + 1) // 2, place, place - n), n * d, dtype, device)


def rfftfreq(n: int, d: Any = 1.0, *, dtype: Any = None, device: Any = None) -> Array:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    n = static_int(n, "n")
    return _frequencies(iota(size=n // 2 + 1, dtype=dtypes.int32), n * d, dtype, device)


def _shift(x: Any, axes: Axis, direction: int) -> Array:
    x = as_array(x, "`x`")
    for axis in normalize_axes(axes, x.ndim, "axes"):
        x = roll(x, direction * (x.shape[axis] // 2), axis)
    return x


def fftshift(x: Any, axes: Axis = None) -> Array:
    """Move the zero frequency to the middle of each of `axes`, by default all."""
    return _shift(x, axes, 1)


def ifftshift(x: Any, axes: Axis = None) -> Array:
    """Move the zero frequency back to the start of each of `axes`: the inverse of `fftshift`."""
    return _shift(x, axes, -1)

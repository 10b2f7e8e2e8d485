"""`lax.fft`."""

import enum
from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.numpy._arguments import require_choice
from functrace.numpy._fourier import transform
from functrace.primitives.movement import require_shapes

__all__ = ["FftType", "fft"]


class FftType(enum.IntEnum):
    """Which transform `fft` computes."""

    FFT, IFFT, RFFT, IRFFT = 0, 1, 2, 3


def fft(x: Any, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """A Fourier transform of the last axes, whose lengths in the time domain are `fft_lengths`.

    `fft_type` is "fft", "ifft", "rfft" or "irfft", or the `FftType` of that name.
    """
    kind = (fft_type if isinstance(fft_type, str) else FftType(fft_type).name).lower()
    require_choice(kind, "fft_type", "fft", "ifft", "rfft", "irfft")
    x, expected = as_array(x, "`x`"), list(fft_lengths)
    if kind == "irfft" and expected:
        expected[-1] = expected[-1] // 2 + 1
    fits = list(x.shape[x.ndim - len(expected) :]) == expected
    require_shapes(fits, f"`fft_lengths` {tuple(fft_lengths)} do not suit a {x.type} array.")
    return transform(kind, x, tuple(fft_lengths), None, None)

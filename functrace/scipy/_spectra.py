"""Short-time Fourier transforms and spectral densities, from overlapping segments of a signal."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located, warn
from functrace.numpy._arguments import normalize_axis, require_choice, static_int, static_ints
from functrace.primitives.movement import pad_axis, require_shapes
from functrace.primitives.operators import promote
from functrace.primitives.windows import fold, unfold

Trend = str | bool | Callable[[Array], Array] | None

_BOUNDARIES: dict[str, dict[str, Any]] = {
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
    "constant": {"mode": "edge"},
    "zeros": {"mode": "constant"},
}


def detrend(
    data: ArrayLike,
    axis: int = -1,
    type: str = "linear",
    bp: int | Sequence[int] = 0,
    overwrite_data: bool | None = None,
) -> Array:
    """`data` less its mean or its least-squares line, which may break at the indices `bp`.

    `type` is "constant" for the mean, or "linear". `overwrite_data=True` is refused.
    """
    require_choice(type, "type", "linear", "constant")
    require_choice(overwrite_data, "overwrite_data", None, False)
    (x,) = promote(data, to=dtypes.to_inexact)
    if type == "constant":
        return x - x.mean(axis, keepdims=True)
    x = jnp.moveaxis(x, axis, -1)
    breaks = set(static_ints(bp, "bp")) - {0, x.shape[-1]}
    if not all(0 < index < x.shape[-1] for index in breaks):
        raise ValueError(located(f"The breakpoints {bp} do not lie within {x.shape[-1]} samples."))
    pieces = []
    for piece in jnp.split(x, sorted(breaks), -1):
        count, level = piece.shape[-1], piece - piece.mean(-1, keepdims=True)
        ramp = np.arange(count) - (count - 1) / 2
        unit = jnp.asarray(ramp / (np.linalg.norm(ramp) or 1), dtypes.to_real(x.dtype))
        pieces.append(level - (level * unit).sum(-1, keepdims=True) * unit)
    return jnp.moveaxis(jnp.concatenate(pieces, -1), -1, axis)


def _window(window: Any, size: int | None, dtype: Any) -> Array:
    if isinstance(window, (str, tuple)):
        import scipy.signal

        return jnp.asarray(scipy.signal.get_window(window, size), dtype)
    weights = jnp.asarray(window, dtype)
    fits = weights.ndim == 1 and size in (None, weights.size)
    require_shapes(fits, f"`window` must be a vector of nperseg={size} weights: {weights.type}.")
    return weights


def _hop(size: int, noverlap: int | None, nfft: int) -> int:
    overlap = size // 2 if noverlap is None else static_int(noverlap, "noverlap")
    if size < 1 or overlap >= size or nfft < size:
        found = f"noverlap={overlap}, nperseg={size} and nfft={nfft}"
        raise ValueError(located(f"Got {found}.", "It needs noverlap < nperseg <= nfft."))
    return size - overlap


class _Segments:
    """How signals like `x` are cut, weighted and transformed along their last axis."""

    def __init__(
        self, x: Array, window: Any, nperseg: Any, noverlap: Any, nfft: Any, onesided: bool
    ) -> None:
        size = None if nperseg is None else static_int(nperseg, "nperseg")
        if isinstance(window, (str, tuple)):
            size = 256 if size is None else size
            if isinstance(x.shape[-1], int) and size > x.shape[-1]:
                warn(UserWarning, f"nperseg={size} is cut to the signal's length, {x.shape[-1]}.")
                size = x.shape[-1]
        self.weights = _window(window, size, dtypes.to_real(x.dtype))
        self.size = self.weights.size
        fits = not isinstance(x.shape[-1], int) or self.size <= x.shape[-1]
        require_shapes(fits, f"A window of {self.size} is longer than the signal, {x.shape[-1]}.")
        self.nfft = self.size if nfft is None else static_int(nfft, "nfft")
        self.hop = _hop(self.size, noverlap, self.nfft)
        self.onesided = onesided and x.dtype not in dtypes.COMPLEX
        if onesided and not self.onesided:
            warn(UserWarning, "The spectrum of a complex signal is returned two-sided.")

    def frequencies(self, fs: ArrayLike) -> Array:
        spaced = jnp.fft.rfftfreq if self.onesided else jnp.fft.fftfreq
        return spaced(self.nfft, dtype=self.weights.dtype) * fs

    def spectra(self, x: Array, trend: Trend, axis: int) -> Array:
        """With axes (..., segment, frequency). `axis` is where the caller had the samples."""
        parts = unfold(x, axis=x.ndim - 1, size=self.size, stride=self.hop, dilation=1)
        if isinstance(trend, str):
            parts = detrend(parts, type=trend)
        elif callable(trend):
            parts = jnp.moveaxis(trend(jnp.moveaxis(parts, -1, axis)), axis, -1)
        else:
            require_choice(trend, "detrend", False, None)
        return (jnp.fft.rfft if self.onesided else jnp.fft.fft)(parts * self.weights, self.nfft)


def stft(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """The frequencies, the times, and the Fourier transform of each windowed segment of `x`.

    Frequency takes the place of `axis`, and time comes last. `boundary` extends the signal by half
    a segment at each end, and `padded` adds zeros to fill the last segment. The other arguments are
    those of `welch`.
    """
    require_choice(boundary, "boundary", *_BOUNDARIES, None)
    signal = jnp.moveaxis(promote(x, to=dtypes.to_inexact)[0], axis, -1)
    cut, last = _Segments(signal, window, nperseg, noverlap, nfft, return_onesided), signal.ndim - 1
    if boundary:
        signal = jnp.pad(signal, {last: cut.size // 2}, **_BOUNDARIES[boundary])
    if padded:
        signal = pad_axis(signal, last, 0, (cut.size - signal.shape[-1]) % cut.hop)
    spectra = cut.spectra(signal, detrend, axis) / abs(cut.weights.sum())
    starts = jnp.arange(spectra.shape[-2], dtype=cut.weights.dtype) * cut.hop
    times = (starts if boundary else starts + cut.size / 2) / fs
    return cut.frequencies(fs), times, jnp.moveaxis(spectra, -1, normalize_axis(axis, last + 1))


def istft(
    Zxx: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """The times and the signal whose `stft` is nearest to `Zxx`, by weighted overlap-add.

    `fs`, `window`, `nperseg`, `noverlap` and `nfft` must be those that `stft` was given.
    `input_onesided` says that `Zxx` holds only the non-negative frequencies of a real signal, and
    `boundary` that half a segment was added at each end, to be removed. `time_axis` and `freq_axis`
    are axes of `Zxx`.
    """
    (given,) = promote(Zxx, to=dtypes.to_inexact)
    require_shapes(given.ndim >= 2, f"`Zxx` needs axes of frequency and time, not {given.type}.")
    spectra = jnp.moveaxis(given, (time_axis, freq_axis), (-2, -1))
    natural = 2 * (spectra.shape[-1] - 1) if input_onesided else spectra.shape[-1]
    size = natural if nperseg is None else static_int(nperseg, "nperseg")
    if nfft is None:
        nfft = size if input_onesided and size == natural + 1 else natural
    hop, weights = _hop(size, noverlap, nfft), _window(window, size, dtypes.to_real(given.dtype))
    parts = (jnp.fft.irfft if input_onesided else jnp.fft.ifft)(spectra, nfft)[..., :size]
    length = size + (parts.shape[-2] - 1) * hop
    signal, cover = (
        fold(x, axis=x.ndim - 2, length=length, stride=hop, dilation=1)
        for x in (parts * weights * weights.sum(), jnp.broadcast_to(weights**2, parts.shape[-2:]))
    )
    signal /= jnp.where(cover > 1e-10, cover, 1)
    if boundary:
        signal = signal[..., size // 2 : length - size // 2]
    time, frequency = (normalize_axis(axis, given.ndim) for axis in (time_axis, freq_axis))
    times = jnp.arange(signal.shape[-1], dtype=weights.dtype) / fs
    return times, jnp.moveaxis(signal, -1, time - (frequency < time))


def csd(
    x: ArrayLike,
    y: ArrayLike | None,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """The frequencies, and the cross spectral density of two signals by Welch's method.

    The shorter signal is extended with zeros. With `y=None` it is the real density of `x` alone.
    The other arguments are those of `welch`.
    """
    require_choice(scaling, "scaling", "density", "spectrum")
    require_choice(average, "average", "mean", "median")
    given = promote(*([x] if y is None else [x, y]), to=dtypes.to_inexact)
    signals = [jnp.moveaxis(signal, axis, -1) for signal in given]
    length = max(signal.shape[-1] for signal in signals)
    signals = [pad_axis(s, s.ndim - 1, 0, length - s.shape[-1]) for s in signals]
    cut = _Segments(signals[0], window, nperseg, noverlap, nfft, return_onesided)
    spectra = [cut.spectra(signal, detrend, axis) for signal in signals]
    power = spectra[0].conj() * spectra[-1]
    power = power.real if y is None else power
    if average == "mean":
        power = power.mean(-2)
    else:  # the median of this many exponential draws is that fraction of their mean
        bias = sum((-1) ** k / (k + 1) for k in range(power.shape[-2] - 1 | 1))
        middle = jnp.median(power.real, -2)
        power = (middle if y is None else middle + 1j * jnp.median(power.imag, -2)) / bias
    power /= (cut.weights**2).sum() * fs if scaling == "density" else cut.weights.sum() ** 2
    if cut.onesided:  # every frequency but zero and the Nyquist one stands for two
        power = power.at[..., 1 : (cut.nfft + 1) // 2].multiply(2)
    return cut.frequencies(fs), jnp.moveaxis(power, -1, axis)


def welch(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """The frequencies, and the power spectral density: the average of segments' periodograms.

    `fs` is the sampling rate. Each segment has `nperseg` samples, of which it shares `noverlap` (by
    default half) with the next. It loses the trend that `detrend` names, is multiplied by `window`,
    and is extended with zeros to `nfft` points. `return_onesided` folds a real signal's negative
    frequencies onto the positive ones. `scaling` is "density", for power per unit of frequency, or
    "spectrum", for power. `average` is "mean" or "median".
    """
    options = nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average
    return csd(x, None, fs, window, *options)

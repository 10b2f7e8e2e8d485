"""Short-time transforms and spectral densities, against SciPy."""

import numpy as np
import pytest
import scipy.signal

import functrace as ft
from functrace.scipy import signal
from tests.support.arrays import close, normal, slopes, trees_close

X = normal(3, 61, 2)
CUTS = [
    {"nperseg": 16},
    {"nperseg": 9, "noverlap": 6, "window": ("tukey", 0.4), "fs": 20.0},
    {"nperseg": 12, "nfft": 17, "window": np.hamming(12)},
]


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("boundary", ["zeros", "even", "odd", "constant", None])
def test_stft(cut, boundary):
    trend = {"even": "linear", "odd": lambda x: x - x.mean(1, keepdims=True)}.get(boundary, False)
    options = cut | {"boundary": boundary, "padded": boundary != "odd", "detrend": trend, "axis": 1}
    trees_close(signal.stft(X, **options), scipy.signal.stft(X, **options))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("onesided", [True, False])
def test_istft(cut, onesided):
    spectra = scipy.signal.stft(X, axis=1, return_onesided=onesided, **cut)[2]
    spectra = spectra * normal(*spectra.shape)  # no longer the transform of any signal
    options = cut | {"input_onesided": onesided, "freq_axis": 1}
    times, found = signal.istft(spectra, **options)
    close(found, scipy.signal.istft(spectra, **options)[1])
    close(times, np.arange(found.shape[2]) / cut.get("fs", 1))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("more", [{}, {"average": "median", "scaling": "spectrum"}])
def test_densities(cut, more):
    options, y = cut | more | {"axis": 1}, normal(3, 50, 2)
    trees_close(signal.welch(X, **options), scipy.signal.welch(X, **options))
    trees_close(signal.csd(X, y, **options), scipy.signal.csd(X, y, **options))
    options["return_onesided"] = False
    trees_close(signal.csd(X, 1j * y, **options), scipy.signal.csd(X, 1j * y, **options))


@pytest.mark.parametrize("options", [{"type": "constant"}, {"axis": 1, "bp": [20, 21, 40]}])
def test_detrend(options):
    close(signal.detrend(X, **options), scipy.signal.detrend(X, **options))


def test_the_gradient_of_a_spectrum():
    x = normal(24, dtype=np.float64)
    power = lambda module: lambda x: (module.welch(x, nperseg=8)[1] ** 2).sum()
    close(ft.grad(power(signal))(x), slopes(power(scipy.signal), x), 1e-4)


def test_impossible_segments_raise():
    with pytest.raises(ValueError, match="noverlap < nperseg"):
        signal.stft(X, nperseg=8, noverlap=8, axis=1)
    with pytest.warns(UserWarning, match="cut to the signal's length"):
        assert signal.welch(X, axis=1)[0].shape == (31,)

"""Each way in which the vector back end does a Fourier transform, against NumPy in float64."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cpu.library import fourier, fourier_lines
from tests.support.arrays import normal
from tests.support.backends import calls_back, emitting


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"), ft.enable_x64():
        yield


def check(shape, axes, dtype):
    def transforms(xp, x, z):
        lengths = [shape[axis] for axis in axes]
        halves = xp.fft.rfftn(x, axes=axes, norm="forward"), xp.fft.irfftn(z, lengths, axes)
        return xp.fft.fftn(z, axes=axes), xp.fft.ifftn(z, axes=axes, norm="ortho"), *halves

    x, y = normal(2, *shape).astype(dtype)
    compiled = ft.jit(lambda *both: transforms(jnp, *both)).lower(x, z := x + 1j * y).compile()
    assert not calls_back(compiled)
    for found, expected in zip(compiled(x, z), transforms(np, x.astype(float), z.astype(complex))):
        assert found.shape == expected.shape
        assert np.finfo(found.dtype).dtype == dtype
        error = np.linalg.norm((np.asarray(found) - expected).ravel())
        assert error <= 6 * np.finfo(dtype).eps * np.linalg.norm(expected.ravel())


CASES = {
    "rows": ((19, 120), (1,)),
    "short rows": ((19, 2), (1,)),
    "odd columns": ((2, 77, 19), (1,)),
    "few lines": ((3, 6), (1,)),
    "few columns": ((40, 50, 2), (1,)),
    "every axis": ((5, 1, 18, 20), (2, 0, 1, 3)),
    "two stages": ((2, 1200), (1,)),
    "two odd stages": ((3**7,), (0,)),
    "two narrow stages": ((2 * 61,), (0,)),
    "prime rows": ((17, 131), (1,)),
    "a prime factor": ((20 * 137,), (0,)),
    "a large prime": ((10007,), (0,)),
    "no lines": ((0, 4), (1,)),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.rotating(6))]
)
def test_transforms_are_accurate_to_a_few_roundings(case, dtype):
    check(*CASES[case], dtype)


@pytest.mark.parametrize("shape, axes", [((6, 16, 150), (0, 1)), ((2, 12_000), (1,))])
def test_several_blocks_in_one_task(monkeypatch, shape, axes):
    monkeypatch.setattr(fourier_lines, "_CACHED_BYTES", 0)
    monkeypatch.setattr(fourier_lines, "_MIN_TASKS", 1)
    with ft.config.override("cache_dir", None):
        check(shape, axes, np.float32)


def test_a_line_too_long_for_two_stages(monkeypatch):
    monkeypatch.setattr(fourier, "max_length", lambda: 12)
    check((2, 360), (1,), np.float32)


@pytest.mark.parametrize("shape", [(19, 30), (19, 15), (2, 1200), (2, 1125)])
def test_lines_stay_apart_and_the_ends_of_a_half_spectrum_are_real(shape):
    x, length = normal(*shape) - 3, shape[1]
    x[1], ends = np.nan, [0] if length % 2 else [0, -1]
    z = np.fft.rfft(x)
    z.imag[:, ends] = np.nan
    spectrum, back = ft.jit(lambda x, z: (jnp.fft.rfft(x), jnp.fft.irfft(z, length)))(x, z)
    np.testing.assert_allclose(back, x, atol=1e-5)
    assert not np.asarray(spectrum).imag[0, ends].any()
    assert np.angle(np.asarray(spectrum)[0, 0]) > 3

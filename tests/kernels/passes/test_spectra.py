"""Pruned Fourier transforms give the values of whole ones, and are pruned only where they may."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.core.tracing import interpret
from functrace.kernels.passes.spectra import with_pruned_transforms
from functrace.primitives.fft import fft
from functrace.primitives.matmul import matmul
from functrace.transforms.simplify.driver import simplify
from tests.support.arrays import normal


def spectral_layer(x):
    spectrum = jnp.fft.rfft2(x, axes=(1, 2))
    mixed = jnp.zeros_like(spectrum).at[:, :3, :4].set(spectrum[:, :3, :4] * (1 + 2j))
    mixed = mixed.at[:, -3:, :4].add(spectrum[:, -3:, 1:5] ** 2 / 9)
    return jnp.fft.irfft2(mixed, s=x.shape[1:3], axes=(1, 2))


def resampled(x):
    return jnp.fft.irfft(jnp.fft.rfft(x, norm="ortho")[..., :5] * 1j, 37, norm="forward")


def whole_spectrum_is_read(x):
    spectrum = jnp.fft.rfft(x)
    return abs(spectrum[..., :3]) + abs(spectrum).max()


def high_frequencies(x):
    return jnp.fft.irfft(jnp.pad(jnp.fft.rfft(x)[..., -3:], [(0, 0)] * 3 + [(8, 0)]))


def zeros_do_not_stay(x):
    return jnp.fft.irfft(jnp.pad(x[..., :3] * 1j, [(0, 0)] * 3 + [(0, 12)]) + 1)


def indices_are_unknown(x):
    return abs(jnp.fft.rfft(x)[0, 0, 0, 9 - x[0, 0, :3].argmax(1) % 2])


PRUNED = [spectral_layer, resampled]
WHOLE = [whole_spectrum_is_read, high_frequencies, zeros_do_not_stay, indices_are_unknown]


@pytest.mark.parametrize("function", PRUNED + WHOLE)
def test_values_and_gradients_are_kept(function):
    def with_gradient(x):
        y, pull_back = ft.vjp(function, x)
        return y, *pull_back(jnp.sin(y))

    x = jnp.asarray(normal(2, 9, 21, 20))
    program = with_pruned_transforms(simplify(ft.make_jaxpr(with_gradient)(x).program))
    program.check()
    for got, expected in zip(interpret(program, [x]), with_gradient(x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * np.abs(expected).max())
    kinds = {e.params["kind"] for e in program.equations if e.primitive is fft}
    assert kinds.isdisjoint(["rfft", "irfft"]) == (function in PRUNED)


def test_a_compiled_filter_agrees_with_numpy():
    x = normal(3, 50, 2)
    smooth = lambda xp, x: xp.fft.irfft(xp.fft.rfft(x, axis=1)[:, :6], 50, axis=1)
    found = ft.jit(lambda x: smooth(jnp, x))(x)
    np.testing.assert_allclose(found, smooth(np, x.astype(np.float64)), atol=1e-6)


@pytest.mark.parametrize("norm", ["backward", "ortho"])
@pytest.mark.parametrize("length", [1021, 4096])
def test_an_offset_does_not_drown_the_low_frequencies(norm, length):
    x = normal(2, length, 3) + 1000
    x[1, 7, 2] = np.inf
    found = np.asarray(ft.jit(lambda x: jnp.fft.rfft(x, axis=1, norm=norm)[:, :9])(x))
    expected = np.fft.rfft(x[0].astype(np.float64), axis=0, norm=norm)[:9]
    error = lambda spectrum: np.linalg.norm(spectrum[1:9] - expected[1:])
    assert error(found[0]) < 2 * error(
        np.asarray(ft.jit(lambda x: jnp.fft.rfft(x, axis=1, norm=norm))(x))[0]
    )
    np.testing.assert_allclose(found[0, 0], expected[0], rtol=1e-6)
    assert not np.isfinite(found[1, :, 2]).any()
    assert np.isfinite(found[1, :, :2]).all()


@pytest.mark.parametrize("length", [45, 421])
def test_a_nan_reaches_every_frequency_of_its_own_line_alone(length):
    x = normal(2, length)
    x[1, 7] = np.nan
    found = np.asarray(ft.jit(lambda x: jnp.fft.rfft(x)[:, :9])(x))
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()
    assert (found[:, 0].imag == 0).all()


@pytest.mark.parametrize("length", [128, 141, 1021, 4096])
def test_a_strong_tone_rounds_about_as_in_a_whole_transform(length):
    tone = 1000 * np.cos(4 * np.pi / length * np.arange(length) + normal(16, 1))
    x = (tone + normal(16, length)).astype(np.float32)
    exact = np.fft.rfft(x.astype(np.float64))[:, 3:12]
    error = lambda spectrum: np.linalg.norm(np.asarray(spectrum)[:, 3:12] - exact)
    assert error(ft.jit(lambda x: jnp.fft.rfft(x)[:, :12])(x)) < 4 * error(ft.jit(jnp.fft.rfft)(x))


def test_a_setting_for_coarser_products_does_not_apply():
    with ft.default_matmul_precision("tensorfloat32"):
        program = with_pruned_transforms(simplify(ft.make_jaxpr(resampled)(normal(3, 128)).program))
    products = [e.params["precision"] for e in program.equations if e.primitive is matmul]
    assert products == ["float32"] * 2

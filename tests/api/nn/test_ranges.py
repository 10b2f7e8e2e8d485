"""Normalizations and activations, at large offsets and at the ends of float32's range."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import nn
from functrace.test_util import check_grads
from tests.support.transforms import eager_and_jit

STEPS = np.arange(14.0)
WEIGHTS = np.cos(STEPS).astype(np.float32)
NORMALIZATIONS = {
    "standardize": lambda x, e: nn.standardize(x, epsilon=e),
    "masked": lambda x, e: nn.standardize(
        jnp.append(x, np.nan), epsilon=e, where=np.arange(15) < 14
    )[:14],
    "layer": lambda x, e: nn.layer_norm(x, epsilon=e),
    "batch": lambda x, e: nn.batch_norm(x[:, None], epsilon=e)[0][:, 0],
    "rms": lambda x, e: nn.rms_norm(x, epsilon=e),
}


@eager_and_jit
@pytest.mark.parametrize("name", NORMALIZATIONS)
def test_normalizations_at_any_scale_and_offset(name, wrap):
    both = wrap(lambda x, e: ft.jvp(lambda x: NORMALIZATIONS[name](x, e), (x,), (WEIGHTS,)))
    rows = [30000 + STEPS, 1e7 + STEPS, 1e25 * STEPS, 5e37 * (STEPS - 6.5), 0 * STEPS + 1e30]
    for row, epsilon in [*((row, 1e-5) for row in rows), (1e-30 * STEPS, 0.0), (0 * STEPS, 1e-5)]:
        x = row.astype(np.float32)
        centred = lambda v: v if name == "rms" else v - v.mean()
        size = np.sqrt((centred(x.astype(float)) ** 2).mean() + epsilon)
        y = centred(x.astype(float)) / size
        values, slopes = both(x, epsilon)
        np.testing.assert_allclose(values, y, 0, 2e-6)
        expected = centred(WEIGHTS) - y * (y * WEIGHTS).mean()
        np.testing.assert_allclose(np.asarray(slopes, float) * size, expected, 0, 2e-6)


def test_second_derivatives_of_normalizations():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(3, 2)), jnp.float64)
    every = lambda x, e: [nn.batch_norm(x, epsilon=e), nn.standardize(x, 0, x[0], epsilon=e)]
    with ft.enable_x64():
        check_grads(every, (x, jnp.float64(0.3)), order=2)


@eager_and_jit
def test_gated_activations_far_out(wrap):
    functions = nn.gelu, lambda x: nn.gelu(x, False), nn.silu, nn.mish, nn.hard_silu
    slope = lambda f, x: ft.grad(lambda x: 2.0**80 * f(x))(x) / 2.0**80
    derivatives = lambda x: [(f(x), slope(f, x), ft.hessian(f)(x)) for f in functions]
    x = np.array([2e3, 1e13, 1e26, 3e38, np.inf], np.float32)
    x = np.concatenate([x, -x])
    for found in wrap(ft.vmap(derivatives))(x):
        np.testing.assert_array_equal(found, [np.maximum(x, 0), x > 0, np.zeros(10)])


def test_a_nan_token_spoils_only_what_follows_it():
    shapes = [(6, 2, 3)] * 3 + [(6, 2)] * 2
    inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
    clean = nn.gated_delta_net(*inputs)[0]
    inputs[1][4, 0, 1] = inputs[2][2, 1, 2] = np.nan
    expected = np.array(clean)
    expected[4:, 0] = expected[2:, 1, 2] = np.nan
    found, state = nn.gated_delta_net(*inputs)
    np.testing.assert_allclose(found, expected, 1e-5)
    np.testing.assert_array_equal(np.isnan(state).all(1), np.isnan(expected[-1]))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_kmeans_at_any_scale(scale):
    points = jnp.array([[0.0], [1.0], [10.0], [11.0]]) * scale
    centers = ft.algorithms.kmeans(points, 2, key=ft.random.key(0)).centers
    np.testing.assert_allclose(sorted(centers.ravel()), [0.5 * scale, 10.5 * scale], 1e-6)

"""What the operation table cannot show of `nn`: corners, tails, residuals and initial weights."""

import numpy as np
import pytest
import scipy.special as sp

import functrace as ft
from functrace import nn, random

CORNERS = [
    (nn.relu, 0, 0),
    (nn.relu6, 0, 0),
    (nn.relu6, 6, 0),
    (nn.leaky_relu, 0, 1),
    (nn.hard_tanh, 1, 1),
    (nn.elu, 0, 1),
    (nn.celu, 0, 1),
    (nn.softplus, 0, 0.5),
    (ft.grad(nn.softplus), 0, 0.25),
    (nn.log_sigmoid, 0, 0.5),
    (nn.squareplus, 0, 0.5),
    (nn.soft_sign, 0, 1),
    (nn.softplus, np.inf, 1),
    (nn.softplus, -np.inf, 0),
    (nn.elu, 1e3, 1),
]


@pytest.mark.parametrize("function, x, slope", CORNERS)
def test_slopes_at_corners(function, x, slope):
    assert ft.grad(function)(float(x)) == slope


def test_tails_keep_their_relative_accuracy():
    x = np.array([-80, -20, 20, 80], np.float32)
    wide = x.astype(float)
    bump = sp.expit(wide) * sp.expit(-wide)
    expected = {
        nn.softplus: np.logaddexp(wide, 0),
        nn.log_sigmoid: sp.log_expit(wide),
        ft.grad(nn.log_sigmoid): sp.expit(-wide),
        ft.grad(nn.sigmoid): bump,
        ft.grad(ft.grad(nn.softplus)): bump,
        ft.grad(nn.soft_sign): (1 + abs(wide)) ** -2,
    }
    for function, values in expected.items():
        np.testing.assert_allclose(ft.vmap(function)(x), values, 1e-5)


@pytest.mark.parametrize("function", [nn.softmax, nn.log_softmax, nn.logsumexp])
def test_masked_elements_get_no_gradient_and_spread_no_nan(function):
    x, mask = np.array([0.5, np.nan, -1, np.inf], np.float32), np.array([1, 0, 1, 0], bool)
    first = lambda x, mask: function(x, where=mask).ravel()[0]
    expected = np.zeros(4)
    expected[mask] = ft.grad(first)(x[mask], None)
    np.testing.assert_allclose(ft.grad(first)(x, mask), expected, 1e-6)


def test_attention_gives_the_logsumexp_of_its_scores():
    q, k = np.random.default_rng(0).normal(size=(2, 5, 3, 4)).astype(np.float32)
    _, residual = nn.dot_product_attention(q, k, k, return_residual=True)
    expected = sp.logsumexp(np.einsum("tnh,snh->tns", q, k) / 2, -1)
    np.testing.assert_allclose(residual, expected, 1e-5)


INITIALIZERS = {
    "he_normal": (lambda m: m.he_normal(batch_axis=0), np.float32),
    "glorot_uniform": (lambda m: m.glorot_uniform((0, 1), 2), np.float32),
    "geometric": (lambda m: m.variance_scaling(0.5, "fan_geo_avg", "normal"), np.float32),
    "complex normal": (lambda m: m.lecun_normal(), np.complex64),
    "complex uniform": (lambda m: m.lecun_uniform(), np.complex64),
    "truncated_normal": (lambda m: m.truncated_normal(0.5, lower=-1.0), np.float32),
    "orthogonal": (lambda m: m.orthogonal(2.0, column_axis=1), np.float32),
    "delta_orthogonal": (lambda m: m.delta_orthogonal(), np.float32),
}


@pytest.mark.parametrize("name", INITIALIZERS)
def test_initial_weights_are_those_of_jax(name):
    jax = pytest.importorskip("jax")
    make, dtype = INITIALIZERS[name]
    theirs = jax.jit(lambda key: make(jax.nn.initializers)(key, (4, 3, 5), dtype))
    found = make(nn.initializers)(random.key(3), (4, 3, 5), dtype)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, theirs(jax.random.key(3)), 1e-5, 1e-6)


def test_a_fan_needs_two_axes():
    with pytest.raises(ValueError, match="no input and output axes"):
        nn.initializers.he_normal()(random.key(0), (5,))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("function", [nn.gelu, nn.squareplus, nn.sparse_plus])
def test_rectifiers_are_straight_up_to_the_largest_number(function, dtype):
    largest = float(np.finfo(dtype).max)
    x = ft.numpy.array([-largest, -(largest**0.9), largest**0.9, largest], dtype)
    forward = lambda f: lambda x: ft.jvp(f, (x,), (ft.numpy.full_like(x, 2),))[1] / 2
    backward = lambda f: ft.vmap(ft.grad(f))
    np.testing.assert_allclose(function(x), np.maximum(x, 0), atol=1e-4)
    for slope in forward(function), backward(function), ft.jit(backward(function)):
        np.testing.assert_array_equal(slope(x), [0, 0, 1, 1])
    for curvature in forward(forward(function)), backward(ft.grad(function)):
        np.testing.assert_array_equal(curvature(x), 0)


def test_logmeanexp_counts_further_than_float16():
    assert nn.logmeanexp(np.full(70_000, 2, np.float16)) == pytest.approx(2, abs=0.01)


def test_one_hot_along_a_named_axis():
    hot = lambda count: ft.vmap(lambda x: nn.one_hot(x, count, axis="i"), axis_name="i")
    assert hot(3)(np.array([2, 1, 2])).tolist() == [0, 1, 1]
    with pytest.raises(ValueError, match="3 members"):
        hot(4)(np.array([2, 1, 2]))


def test_standardize_takes_its_moments_in_float32():
    found = nn.standardize(np.array([300, 400], np.float16))
    assert (found.dtype, found.tolist()) == (np.float16, [-1, 1])

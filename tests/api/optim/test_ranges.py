"""Optimizers and losses with 16-bit parameters, and at the ends of float32's range."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, optim
from functrace.example_libraries import optimizers
from tests.support.transforms import eager_and_jit

OPTIMIZERS = {
    "adam": optim.adam(1.0),
    "rmsprop": optim.rmsprop(1.0, 0.999, momentum=0.99),
    "adagrad": optim.adagrad(1.0, 1e-9, 1e-12),
    "adamax": optim.adamax(1.0, 0.999),
    "momentum": optim.sgd(1.0, 0.999),
    "ema": optim.ema(0.999),
}


def last_of(optimizer, state, gradients):
    step = lambda state, g: optimizer.update(g, state)[::-1]
    state, updates = lax.scan(step, state, gradients)
    return updates[-1], state


def first_of(step, x, params=None):
    return step.update(x, step.init(x), params)[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_running_sums_of_halves_do_not_stall(name):
    optimizer = OPTIMIZERS[name]
    gradients = [jnp.full(3000, 2**-14, t) for t in (jnp.bfloat16, jnp.float16, jnp.float64)]
    start = optimizer.init([g[0] for g in gradients])
    step = lambda state, g: optimizer.update(g, state)[::-1]
    updates = lax.scan(step, start, gradients)[1]
    assert [u.dtype for u in updates] == [g.dtype for g in gradients]
    np.testing.assert_allclose([float(u[-1]) for u in updates], float(updates[2][-1]), 2**-8)


def test_a_named_type_is_kept():
    params = jnp.ones(2, jnp.bfloat16)
    optimizer = optim.adam(1.0, mu_dtype=jnp.bfloat16)
    state = optimizer.update(params, optimizer.init(params))[1][0]
    assert (state.mu.dtype, state.nu.dtype) == (jnp.bfloat16, jnp.float32)


def test_a_saved_state_with_16_bit_moments_resumes(tmp_path):
    optimizer, params = optim.adam(1.0), jnp.ones(2, jnp.bfloat16)
    saved = optim.ScaleByAdamState(jnp.int32(300), params, params / 4), optim.EmptyState()
    ft.save(path := tmp_path / "state.safetensors", saved)
    gradients = jnp.ones((3000, 2), jnp.bfloat16)
    for like in optimizer.init(params), ft.eval_shape(optimizer.init, params):
        update, state = last_of(optimizer, ft.load(path, like=like), gradients)
        assert update.tolist() == [-1, -1] and state[0].nu.dtype == jnp.float32
    _, state = last_of(optimizer, ft.load(path, like=saved), gradients)
    assert (state[0].count, state[0].nu.dtype) == (3300, jnp.bfloat16)


def test_example_adam_does_not_stall():
    init, update, params = optimizers.adam(1.0)
    one = jnp.ones((), jnp.bfloat16)
    state = lax.fori_loop(0, 3000, lambda i, state: update(i, one, state), init(one))
    assert params(state).dtype == jnp.bfloat16
    np.testing.assert_allclose(state.packed_state[0][2], 1 - 0.999**3000, 1e-4)


def test_adam_at_extremes():
    np.testing.assert_allclose(first_of(optim.adam(1.0), jnp.array([1e20, -3])), [-1, 1], 1e-6)
    np.testing.assert_allclose(first_of(optim.adam(1.0, b2=1 - 1e-9), jnp.array(3.0)), -1, 1e-6)
    slope = ft.grad(lambda g: first_of(optim.adam(1.0, eps=0.5), g))
    np.testing.assert_allclose([slope(0.0), slope(1.5)], [-2, -0.125], 1e-5)


@pytest.mark.parametrize("corrects", [False, True])
def test_the_variance_of_a_steady_gradient_does_not_cancel(corrects):
    gradients = (30000 + np.random.default_rng(0).normal(size=300) * 4).astype(np.float32)
    weights = 0.1 * 0.9 ** np.arange(300)[::-1]
    mean, square = (weights @ gradients.astype(float) ** n for n in (1, 2))
    optimizer = optim.scale_by_stddev(bias_correction=corrects)
    found = last_of(optimizer, optimizer.init(0.0), gradients)[0]
    np.testing.assert_allclose(found, gradients[-1] / np.sqrt(square - mean**2), 2e-3)


def test_a_centred_state_may_hold_a_mean_square():
    optimizer = optim.scale_by_stddev(0.5)
    state = optimizer.init(0.0)._replace(mu=jnp.float32(2), nu=jnp.float32(7))
    np.testing.assert_allclose(optimizer.update(4.0, state)[0], 4 / np.sqrt(11.5 - 9), 1e-6)


@eager_and_jit
def test_norms_at_any_scale(wrap):
    @wrap
    def results(x, limit):
        return [
            optim.global_norm([x[0] / 2, x[1:] / 2]),
            first_of(optim.clip_by_global_norm(limit), x),
            optimizers.clip_grads(x, limit),
            first_of(optim.scale_by_trust_ratio(), x, jnp.array([0.0, 10.0])),
            optim.cosine_similarity(x, x[::-1]),
            ft.grad(optim.global_norm)(x / 2),
            ft.grad(optim.cosine_similarity)(x, x[::-1]),
        ]

    for scale, limit in (1e-30, 1e-35), (1.0, 1.0), (1e25, 1.0), (8e37, 1e-6):
        x, unit = np.array([3, 4]) * scale, np.array([0.6, 0.8])
        turn = (unit[::-1] - 0.96 * unit) / (5 * scale)
        expected = [2.5 * scale, unit * limit, unit * limit, [6, 8], 0.96, unit, turn]
        for a, b in zip(results(x.astype(np.float32), limit), expected):
            np.testing.assert_allclose(a, b, 1e-5, 1e-38)


def test_clipping_is_smooth_at_zero():
    squares = lambda x: (first_of(optim.clip_by_global_norm(1.0), x) ** 2).sum()
    np.testing.assert_array_equal(ft.hessian(squares)(jnp.zeros(2)), 2 * np.eye(2))


@eager_and_jit
def test_losses_of_extreme_logits(wrap):
    @wrap
    def results(logits):
        labels = jnp.array([0.0, 1.0, 0.0])
        return [
            optim.softmax_cross_entropy_with_integer_labels(logits, 1),
            optim.softmax_cross_entropy(logits, labels),
            optim.sigmoid_binary_cross_entropy(logits[2], 0.0),
            optim.l2_loss(jnp.float16(256)),
            ft.grad(optim.huber_loss)(logits[2]),
        ]

    found = results(jnp.array([1e7, 1e7, -jnp.inf]))
    np.testing.assert_allclose(found, [np.log(2), np.log(2), 0, 32768, -1], 1e-6)

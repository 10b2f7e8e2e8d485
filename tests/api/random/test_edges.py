"""Samplers at extreme parameters: what is impossible is never drawn, and slopes stay finite."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import random
from tests.support.transforms import eager_and_jit

KEY = random.key(5)


@eager_and_jit
@pytest.mark.parametrize("size", [60_000, 1_000_000])
def test_choice_draws_only_what_is_possible(wrap, size):
    p = np.where(np.arange(size) % 1000 < 600, np.float32(1 / 1.8e6), np.float32(0))
    picks = np.asarray(wrap(lambda p: random.choice(KEY, size, (100_000,), p=p))(p))
    assert p[picks].all()
    np.testing.assert_allclose(np.mean(picks < size // 2), 0.5, atol=0.006)


def test_weights_and_logits_of_any_size():
    share = lambda picks: np.bincount(np.asarray(picks), minlength=4) / 10_000
    for weight in 3e38, 1e-37:
        picks = random.choice(KEY, 4, (10_000,), p=jnp.array([0, weight, weight, 0]))
        np.testing.assert_allclose(share(picks), [0, 0.5, 0.5, 0], 0.04)
    picks = random.categorical(KEY, jnp.array([-jnp.inf, -1e9, -1e9, -2e9]), shape=(10_000,))
    np.testing.assert_allclose(share(picks), [0, 0.5, 0.5, 0], 0.04)


def test_choice_refuses_weights_that_cannot_serve():
    for p, replace in ([0, 0, 0], True), ([1, -1, 1], True), ([1, np.nan, 1], True), ([0, 1, 0], 0):
        with pytest.raises(ValueError, match="`p`"):
            random.choice(KEY, 3, (2,), replace, jnp.array(p))


@eager_and_jit
def test_choice_checks_traced_weights_only_where_it_runs(wrap):
    draw = lambda p: random.choice(KEY, 3, (2,), False, p).sum()
    p = jnp.array([[0.0, 1, 0], [1, 0, 1]])
    with pytest.raises(ValueError, match=r"needs 2 items.*has 1"):
        wrap(ft.vmap(draw))(p)
    guarded = wrap(ft.vmap(lambda go, p: ft.lax.cond(go, draw, lambda p: -1, p)))
    assert guarded(jnp.array([False, True]), p).tolist() == [-1, 2]
    assert guarded(jnp.array([False, False]), p).tolist() == [-1, -1]
    with pytest.raises(ValueError, match="has 1"):
        guarded(jnp.array([True, False]), p)


@eager_and_jit
def test_a_uniform_of_zero_does_not_make_a_rare_event(wrap):
    key = random.key(13512)
    assert random.uniform(key, (1000,)).min() == 0
    counts = wrap(lambda p: random.bernoulli(key, p, (1000,)).sum())
    assert [counts(p) for p in (0.0, 1e-20, 2.0**-23, 1.0)] == [0, 0, 1, 1000]


@eager_and_jit
def test_uniform_stays_below_its_upper_bound(wrap):
    draw = wrap(lambda low, high: random.uniform(KEY, (1000,), minval=low, maxval=high))
    assert set(draw(2.0**23, 2.0**23 + 2).tolist()) == {2**23, 2**23 + 1}
    np.testing.assert_allclose(draw(-3e38, 3e38) / 3e38, draw(-1.0, 1.0), atol=1e-6)


def test_slopes_at_tiny_concentrations():
    def flat(a):
        shares = random.dirichlet(KEY, jnp.array([[a, 2, 3], [a, a, a]]))
        return (shares**2).sum() + random.beta(KEY, a, 2.0) + random.gamma(KEY, a)

    with ft.config.override("warn_key_reuse", False), ft.disable_jit():
        (_, slope), tangents = ft.jvp(ft.value_and_grad(flat), (1e-30,), (1.0,))
        assert slope == tangents[0] == tangents[1] == 0
        assert ft.grad(lambda a: jnp.exp(random.loggamma(KEY, a)))(1e-30) == 0


def test_ratios_of_variates_that_underflow():
    logs = np.asarray(random.loggamma(random.split(KEY)[1], 0.025, (300,)), float)
    expected = np.asarray(random.normal(random.split(KEY)[0], (300,))) * np.sqrt(
        0.025 / np.exp(logs)
    )
    fits = abs(expected) < 1e36
    assert (logs[fits] < -104).any()
    np.testing.assert_allclose(np.asarray(random.t(KEY, 0.05, (300,)))[fits], expected[fits], 1e-4)
    assert not np.isnan(random.f(KEY, 0.01, 0.01, (300,))).any()

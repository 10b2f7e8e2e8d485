"""The invariants of attention, positions, recurrences and sampling."""

import numpy as np
import pytest
import scipy.signal
import scipy.special as sp
import scipy.stats
from hypothesis import strategies as st

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn
from tests.support.arrays import close
from tests.support.drawing import floats, given, number, seeds

TIME, CUT = 35, 3  # the whole sequence takes two ragged chunks


@given(floats(7, 4, 3), floats(7, 2, 3), floats(7, 2, 3), st.permutations(range(7)))
def test_attention(run, q, k, v, order):
    def compute(q, k, v, order):
        attend, repeated = nn.dot_product_attention, [jnp.repeat(x, 2, 1) for x in (k, v)]
        alike = attend(q, k[order], v[order]), attend(q, *repeated)
        causal = attend(q, k, v, is_causal=True), attend(q, k, v.at[4:].add(9), is_causal=True)
        tiled = nn.flash_attention(q, k, v, is_causal=True, block_size=3)
        return attend(q, k, v), alike, attend(q, k, jnp.ones_like(v)), causal, tiled

    y, alike, weights, (causal, other_future), tiled = run(compute, q, k, v, np.array(order))
    close(alike, [y, y])
    close(weights, 1)
    assert v.min() - 1e-5 <= y.min() and y.max() <= v.max() + 1e-5
    close(other_future[:4], causal[:4])
    close(tiled, causal)


@pytest.mark.parametrize("interleaved", [False, True])
@given(floats(2, 1, 8, low=-1, high=1), st.integers(0, 100), st.integers(0, 10**6))
def test_rope(run, interleaved, x, distance, shift):
    def compute(x, positions):
        return {flag: [nn.rope(x, at, interleaved=flag) for at in positions] for flag in (0, 1)}

    at = np.array([0, distance])
    near, far = run(compute, x, [at, at + shift])[interleaved]
    np.testing.assert_array_equal(near[0], x[0])
    close(np.linalg.norm(far, axis=-1), np.linalg.norm(x, axis=-1))
    close(np.vdot(*far), np.vdot(*near))


@given(st.integers(1, 40), st.integers(2, 9))
def test_alibi_bias(heads, length):
    bias = np.asarray(nn.alibi_bias(heads, length))
    assert bias.max() == 0 and not bias.diagonal(0, 1, 2).any()
    np.testing.assert_array_equal(bias[:, 1:, 1:], bias[:, :-1, :-1])
    assert (np.diff(-bias[:, 0, 1]) < 0).all() == (heads.bit_count() == 1)


def in_two_parts(layer, *sequences):
    early, state = layer(*[x[:CUT] for x in sequences], state=None)
    late, state = layer(*[x[CUT:] for x in sequences], state=state)
    return jnp.concatenate([early, late]), state


@given(floats(2, TIME, 3), floats(TIME, 3, low=0.01, high=1), floats(2, TIME, 2, low=-1, high=1))
def test_selective_scan(run, signals, delta, maps):
    A = -np.arange(1, 7, dtype=np.float32).reshape(3, 2) / 4

    def compute(signals, delta, B, C):
        layer = lambda x, delta, B, C, state=None: nn.selective_scan(x, delta, A, B, C, state=state)
        x, z = signals
        ys, states = ft.vmap(lambda x: layer(x, delta, B, C))(jnp.stack([x, z, 2 * x + z]))
        steps = jnp.exp(delta[..., None] * A), (delta * x)[..., None] * B[:, None]
        _, h = lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), steps)
        return ys, states[0], in_two_parts(layer, x, delta, B, C), (h * C[:, None]).sum(-1)

    (y, other, combined), state, parts, parallel = run(compute, signals, delta, *maps)
    close(combined, 2 * y + other, 1e-4)
    close(parts[0], y)  # the first part saw no future, so this shows causality too
    close(parts[1], state)
    close(parallel, y)


def test_a_constant_selective_scan_is_a_filter():
    x, one = np.random.default_rng(0).standard_normal((1000, 1), np.float32), np.ones((1000, 1))
    y, _ = nn.selective_scan(x, 0.1 * one, np.array([[-0.5]]), 2 * one, 3 * one)
    close(y, scipy.signal.lfilter([0.6], [1, -np.exp(-0.05)], x, axis=0))


@given(floats(3, TIME, 2, 4), floats(TIME, 2, low=-0.05, high=0), floats(TIME, 2, low=0, high=1))
def test_gated_delta_net(run, vectors, g, beta):
    def compute(q, k, v, g, beta):
        y, state = nn.gated_delta_net(q, k, v, g, beta)
        layer = lambda beta: nn.gated_delta_net(k, k, v, g, beta, state=state, scale=1)
        (recalled, _), (_, decayed) = ft.vmap(layer)(jnp.stack([0 * beta + 1, 0 * beta]))
        return y, state, in_two_parts(nn.gated_delta_net, q, k, v, g, beta), recalled, decayed

    q, k, v = vectors + np.float32([1e-2, 0, 0, 0])
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    y, state, parts, recalled, decayed = run(compute, q, k, v, g, beta)
    close(parts[0], y)
    close(parts[1], state)
    close(recalled, v)
    close(decayed, np.exp(g.sum(0))[:, None, None] * state)


def scan_case(time):
    shapes = (time, 64), (time, 64), (64, 16), (time, 16), (time, 16)
    return nn.selective_scan, shapes, 64 * 16


def delta_case(time):
    return nn.gated_delta_net, [(time, 2, 64)] * 3 + [(time, 2)] * 2, 2 * 64 * 64


@pytest.mark.parametrize("case", [scan_case, delta_case])
def test_a_gradient_does_not_keep_a_state_for_each_token(case):
    layer, shapes, state_size = case(16_384)
    gradient = ft.grad(lambda xs: (layer(*xs)[0] ** 2).sum())
    lowered = ft.jit(gradient).lower([ft.ShapeDtypeStruct(s, jnp.float32) for s in shapes])
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 16_384 * state_size * 4 / 2


@pytest.mark.parametrize("case", [scan_case, delta_case])
def test_gradients_across_chunks(case):
    layer, shapes, _ = case(TIME)
    rng = np.random.default_rng(0)
    with ft.enable_x64():
        xs, direction = ([rng.uniform(-0.1, 0.1, s) for s in shapes] for _ in range(2))
        loss = ft.jit(ft.value_and_grad(lambda xs: sum(jnp.sin(y).sum() for y in layer(*xs))))
        at = lambda step: loss([x + step * d for x, d in zip(xs, direction)])[0]
        found = sum(np.vdot(g, d) for g, d in zip(loss(xs)[1], direction))
        close(found, (at(1e-5) - at(-1e-5)) / 2e-5, 1e-7)


def kept_shares(logits, temperature, k, p):
    order = np.argsort(-logits, kind="stable")[:k]
    shares = sp.softmax(np.float64(logits[order]) / temperature)
    kept = len(order) if p == 1 else np.searchsorted(shares.cumsum(), p) + 1
    return np.bincount(order[:kept], shares[:kept] / shares[:kept].sum(), len(logits))


@given(seeds, floats(9, low=-2, high=2), number(0.5, 2), st.sampled_from([0.1, 0.55, 0.9, 1.0]))
def test_sampling(run, seed, logits, temperature, p):
    def compute(seed, logits, temperature, p):
        rows, keys = (
            jnp.broadcast_to(logits, (4000, 9)),
            iter(ft.random.split(ft.random.key(seed), 4)),
        )
        draw = lambda **options: nn.sample_logits(
            next(keys), rows, temperature=temperature, **options
        )
        return draw(), draw(top_k=5, top_p=p), draw(top_p=p), draw(top_k=1)

    draws = run(compute, seed, logits, temperature, p)
    for tokens, (k, mass) in zip(draws, [(9, 1), (5, p), (9, p), (1, 1)]):
        shares, counts = kept_shares(logits, temperature, k, mass), np.bincount(tokens, minlength=9)
        assert not counts[shares == 0].any()
        if (shares > 0).sum() > 1:
            assert scipy.stats.chisquare(counts[shares > 0], 4000 * shares[shares > 0])[1] > 1e-6
    assert (run(compute, seed, logits, np.float32(0), p) == logits.argmax()).all()


@pytest.mark.parametrize(
    "option", [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}], ids=str
)
def test_sampling_names_a_bad_option(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` must be"):
        nn.sample_logits(ft.random.key(0), jnp.zeros(3), **option)

"""The invariants of activations, layers, normalizations and products."""

import numpy as np
import pytest
import scipy.special as sp
import scipy.stats
from hypothesis import strategies as st

import functrace as ft
import functrace.numpy as jnp
from functrace import nn
from functrace.testing import assert_ulp, ulp_distance
from tests.support.arrays import close
from tests.support.drawing import floats, given, integers, number, seeds

same = np.testing.assert_array_equal
slope = lambda f, x: ft.grad(lambda x: f(x).sum())(x)
rising = lambda low, high: floats(19, low=low, high=high).map(np.sort)


@given(rising(-9, 9))
def test_relu(run, x):
    y, twice, slopes = run(lambda x: (nn.relu(x), nn.relu(nn.relu(x)), slope(nn.relu, x)), x)
    assert y.min() >= 0 and (np.diff(y) >= 0).all()
    same(twice, y)
    same(slopes, x > 0)


@given(rising(0, 12))
def test_silu_and_gelu(run, x):
    x = np.concatenate([[0], x, [1e4]], dtype=np.float32)
    forms = nn.silu, nn.gelu, lambda x: nn.gelu(x, approximate=False)
    results = run(lambda x: [(f(x), f(-x), slope(f, x), slope(f, -x)) for f in forms], x)
    for (right, left, *slopes), least in zip(results, [-0.279, -0.1701, -0.17]):
        assert right[0] == 0 and left.min() > least and (np.diff(right) > -1e-6).all()
        close(right - left, x, 1e-6)
        assert np.isfinite(slopes).all()
    assert_ulp(results[0][0], (x * sp.expit(np.float64(x))).astype(np.float32), 8)
    assert_ulp(results[2][0], (x * sp.ndtr(np.float64(x))).astype(np.float32), 8)
    assert abs(results[1][1] - results[2][1]).max() <= 4.74e-4


@given(floats(3, 19), floats(3, 19), number(-3, 3))
def test_swiglu(run, gate, value, a):
    y, scaled, closed = run(
        lambda g, v, a: (nn.swiglu(g, v), nn.swiglu(g, a * v), nn.swiglu(0 * g, v)), gate, value, a
    )
    close(y, gate * sp.expit(np.float64(gate)) * value, 1e-6)
    close(scaled, a * y, 1e-6)
    same(closed, 0)


@given(floats(3, 19, low=-60, high=60), st.integers(-1000, 1000))
def test_softmax(run, x, shift):
    x = np.round(x * 64) / 64  # so that the shift is exact
    y, shifted = run(lambda x, shift: (nn.softmax(x), nn.softmax(x + shift)), x, shift)
    assert y.min() >= 0 and y.max() <= 1
    close(y.sum(-1), 1, 1e-6)
    close(shifted, y, 1e-6)
    assert (np.diff(np.take_along_axis(y, x.argsort(-1), -1)) >= 0).all()


@given(floats(3, 16), st.integers(-1000, 1000))
def test_layer_norm(run, x, shift):
    x = np.round(x * 64) / 64
    y, shifted = run(lambda x, shift: (nn.layer_norm(x), nn.layer_norm(x + shift)), x, shift)
    close(y.mean(-1), 0)
    close(y.var(-1), x.var(-1) / (x.var(-1) + 1e-5))
    close(shifted, y, 1e-6)


@given(floats(3, 19, low=2, high=50), number(1, 100) | number(-100, -1))
def test_rms_norm(run, x, a):
    y, scaled, at_zero = run(
        lambda x, a: (nn.rms_norm(x), nn.rms_norm(a * x), slope(nn.rms_norm, 0 * x)), x, a
    )
    close((y * y).mean(-1), 1)
    close(scaled, np.sign(a) * y)
    close(at_zero, 1e3)


@given(floats(6, 3, 5), floats(3), floats(3), floats(5, 3, 5))
def test_batch_norm(run, x, scale, bias, others):
    def compute(x, scale, bias, others):
        y, running = nn.batch_norm(x, scale, bias)
        evaluate = lambda x: nn.batch_norm(x, scale, bias, running, training=False)
        return y, running, evaluate(x), evaluate(x.at[1:].set(others))[0]

    x = np.round(x * 64) / 64
    y, running, (evaluated, unchanged), among_others = run(compute, x, scale, bias, others)
    close(y.mean((0, 2)), bias, 1e-4)
    assert running[1].min() >= np.float32(0.9)
    same(unchanged, running)
    close(among_others[0], evaluated[0], 1e-6)


@given(floats(2, 3, 5), floats(5), floats(7, 5), st.integers(0, 6))
def test_bias_add_and_absolute_position(run, x, bias, table, offset):
    def compute(x, bias, table, offset):
        identities = nn.bias_add(x, 0 * bias), nn.absolute_position(x, 0 * table)
        pulled = ft.vjp(nn.bias_add, x, bias)[1](x)[1]
        return identities, pulled, nn.absolute_position(x, table, offset)

    identities, pulled, placed = run(compute, x, bias, table, offset)
    same(identities, [x, x])
    close(pulled, x.sum((0, 1)))
    same(placed, x + np.pad(table, [(0, 2), (0, 0)], constant_values=np.nan)[offset : offset + 3])


@given(floats(3, 5), floats(3, 5), floats(7, 5), floats(7), number(-2, 2))
def test_linear(run, x, z, weight, bias, a):
    inputs = [0 * x, x, z, a * x + z]
    zero, *ys = run(lambda xs, w, b: [nn.linear(x, w, b) for x in xs], inputs, weight, bias)
    same(zero, np.broadcast_to(bias, (3, 7)))
    close(ys[2] - bias, a * (ys[0] - bias) + ys[1] - bias, 1e-4)


@given(floats(2, 3, 11), floats(2, 3, 11), floats(4, 3, 3), number(-2, 2))
def test_conv1d(run, x, z, weight, a):
    convolve = lambda xs, w: [nn.conv1d(x, w, stride=2, padding=1, dilation=2) for x in xs]
    y, other, combined = run(convolve, [x, z, a * x + z], weight)
    assert y.shape[-1] == (11 + 2 - 2 * 2 - 1) // 2 + 1
    close(combined, a * y + other, 1e-4)
    padded = np.pad(np.float64(x), [(0, 0), (0, 0), (1, 1)])
    columns = np.lib.stride_tricks.sliding_window_view(padded, 5, -1)[:, :, ::2, ::2]
    close(y, np.einsum("bcnk,ock->bon", columns, weight))


@given(floats(5, 3), integers(9, high=5), floats(9, 5))
def test_embedding_and_its_tied_output(run, table, ids, cotangent):
    def compute(table, ids, cotangent):
        tied = lambda table: nn.tied_embeddings(nn.embedding(table, ids), table)
        logits, pull_back = ft.vjp(tied, table)
        return nn.embedding(table, ids), logits, pull_back(cotangent)[0]

    rows, logits, gradient = run(compute, table, ids, cotangent)
    codes = np.eye(5)[ids]
    assert rows.tobytes() == table[ids].tobytes()
    close(logits, codes @ table @ table.T)
    close(gradient, codes.T @ cotangent @ table + cotangent.T @ codes @ table, 1e-4)


@given(floats(4, 7, low=-1e4, high=1e4) | floats(4, 7), integers(4, high=7))
def test_cross_entropy(run, logits, labels):
    def compute(z, labels):
        forms = [lambda z, t=t: nn.cross_entropy(z, t) for t in (labels, nn.one_hot(labels, 7))]
        return [(f(z), f(0 * z + z[0, 0]), slope(f, z)) for f in forms]

    for loss, uniform, gradient in run(compute, logits, labels):
        assert np.isfinite(loss).all() and loss.min() >= 0
        close(uniform, np.log(7), 1e-6)
        close(gradient, sp.softmax(np.float64(logits), -1) - np.eye(7)[labels], 1e-6)


@given(seeds, number(0, 0.95))
def test_dropout(run, seed, rate):
    def compute(seed, rate, x):
        drop = lambda x: nn.dropout(ft.random.key(seed), x, rate)
        return drop(x), slope(drop, x), nn.dropout(None, x, rate, training=False)

    x = np.full(4000, 3, np.float32)
    y, slopes, evaluated = run(compute, seed, rate, x)
    close(y[y != 0], 3 / (1 - rate), 1e-6)
    assert scipy.stats.binomtest(int((y == 0).sum()), len(x), float(rate)).pvalue > 1e-6
    close(3 * slopes, y, 1e-6)  # the same key gave the same mask
    same(evaluated, x)
    same(run(compute, seed, np.float32(0), x)[0], x)


@given(floats(5, 19), floats(19, 7), floats(19, 7), floats(7, 3))
def test_matmul(run, a, b, c, d):
    def compute(a, b, c, d):
        laws = ((a @ b).T, b.T @ a.T), (a @ (b + c), a @ b + a @ c), ((a @ b) @ d, a @ (b @ d))
        return a @ jnp.eye(19), laws

    unchanged, laws = run(compute, a / 4, b / 4, c / 4, d / 4)
    same(unchanged, a / 4)
    for left, right in laws:
        close(left, right, 1e-4)


@given(seeds)
def test_transpose_keeps_every_bit(run, seed):
    x = np.random.default_rng(seed).integers(0, 2**32, (37, 67), np.uint32).view(np.float32)
    once = run(lambda x: jnp.transpose(x), x)
    assert once.tobytes() == x.T.tobytes()
    assert run(lambda x: jnp.transpose(x), once).tobytes() == x.tobytes()


def test_every_float16_survives_a_round_trip(run):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    back = run(lambda x: x.astype(jnp.float16), run(lambda x: x.astype(jnp.float32), halves))
    same(np.isnan(back), np.isnan(halves))
    assert back[~np.isnan(back)].tobytes() == halves[~np.isnan(halves)].tobytes()


@given(rising(-7e4, 7e4) | rising(-1e-4, 1e-4))
def test_float16_rounds_to_nearest_even(run, x):
    x = np.concatenate([x, [-0.0, 65519.996, 65520, 2049, 2051, 2.0**-25]], dtype=np.float32)
    with np.errstate(over="ignore"):
        assert run(lambda x: x.astype(jnp.float16), x).tobytes() == x.astype(np.float16).tobytes()


@given(floats(3, 19, low=-1e38, high=1e38) | floats(3, 19, low=-1e-42, high=1e-42))
def test_ulp_distance_is_a_metric(run, points):
    a, b, c = points
    pairs = [(a, b), (b, a), (b, c), (a, c), (a, a), (a, np.nextafter(a, np.inf)), (a, a * np.nan)]
    steps = np.int64(run(lambda pairs: [ulp_distance(*pair) for pair in pairs], pairs))
    same(steps[0], steps[1])
    assert (steps[3] <= steps[0] + steps[2]).all()
    same(steps[4:].T, [[0, 1, 2**32 - 1]] * 19)


def test_assert_ulp():
    tiny, one = np.float64(5e-324), np.ones(3, jnp.bfloat16)
    assert ulp_distance(-tiny, tiny) == 2 and ulp_distance(-0.0, 0.0) == 0
    assert ulp_distance(np.float64(-np.inf), np.inf).item() == 2 * (0x7FF << 52)
    assert_ulp(one + one / 64, one, 2)
    assert_ulp(np.nan, np.nan, 0)
    with pytest.raises(AssertionError, match=r"3 of 3 .* at \(0,\): 1.015\d* against 1, 2 ULP"):
        assert_ulp(one + one / 64, one, 1)
    for arguments in (np.nan, 1.0, 2**70), (one, one[:1]), (np.float64(1), 1 + 1e-15):
        with pytest.raises(AssertionError):
            assert_ulp(*arguments)
    with pytest.raises(AssertionError):
        assert_ulp(np.nan, np.nan, equal_nan=False)


@pytest.mark.parametrize("kind", [float, np.float32, jnp.float32])
def test_a_bad_value_raises_after_many_good_calls(kind):
    key, x = ft.random.key(0), jnp.ones(3)
    for _ in range(4):
        nn.dropout(key, x, kind(0.5))
    with pytest.raises(ValueError, match="`rate` must be"):
        nn.dropout(key, x, kind(1))

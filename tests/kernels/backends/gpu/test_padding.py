"""Padded kernels serve a range of sizes, on the simulated GPU, which checks every access."""

import itertools

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.gpu import generic
from functrace.kernels.runtime.families import queued_seconds
from functrace.primitives.reductions import argsort
from tests.support.backends import plan_of
from tests.support.gpu_interpreter import SIMULATED, simulating

normal = lambda *shape: np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture
def padded(monkeypatch):
    """The kernels that have been padded so far."""
    made, pad = [], generic.padded
    monkeypatch.setattr(generic, "padded", lambda kernel: made.append(pad(kernel)) or made[-1])
    with simulating(), ft.config.override("device", "simulated"):
        yield made


def centred(xp, x):
    return xp.pad(x - x.mean(1, keepdims=True), 1) / len(x)


def decayed(xp, x):
    if xp is np:
        return 0.5 ** np.arange(len(x))[::-1] @ x
    return lax.scan(lambda total, row: (total / 2 + row, None), xp.zeros(x.shape[1]), x)[0]


@pytest.mark.parametrize("function", [centred, decayed])
def test_one_kernel_serves_nearby_sizes(padded, function):
    jitted, counts = ft.jit(lambda x: function(jnp, x)), []
    for shape in (41, 37), (57, 45), (33, 63), (62, 39), (21, 51):
        x = normal(*shape)
        np.testing.assert_allclose(jitted(x), function(np, x.astype(float)), atol=1e-5)
        counts.append(len(padded))
    assert counts[0] == 0 < counts[1] == counts[-1]


def recurrence(xp, weights, xs):
    """The states of a small recurrent layer, from the last input to the first."""
    step = lambda h, x: xp.tanh(h @ weights + x)
    if xp is np:
        return np.array([*itertools.accumulate(xs[::-1], step, initial=0 * xs[0])][:0:-1])
    return lax.scan(lambda h, x: (step(h, x),) * 2, xp.zeros(xs.shape[1:]), xs, reverse=True)[1]


def test_one_persistent_kernel_serves_every_length_of_a_scan(padded):
    jitted, weights, counts = ft.jit(lambda *x: recurrence(jnp, *x)), normal(40, 40) / 7, []
    for length in 9, 14, 7, 12:
        xs = normal(length, 3, 40)
        np.testing.assert_allclose(jitted(weights, xs), recurrence(np, weights, xs), atol=1e-5)
        counts.append(len(SIMULATED.loops))
    assert counts[0] + 1 == counts[1] == counts[-1]


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool"])
def test_padding_comes_last_in_a_sort_although_keys_equal_it(dtype):
    x, lengths = (normal(3, 300) * 40).astype(dtype), []
    x[:, ::7] = {"float32": np.nan, "int8": 127, "bool": True}[dtype]
    lower = lambda keys, **params: lengths.append(keys.shape[1]) or argsort(keys, **params)
    order = generic.sort_padded(lower, jnp.asarray(x), axis=1, dtype=np.dtype("int32"))
    np.testing.assert_array_equal(order, np.argsort(x, 1, kind="stable"))
    assert lengths == [512]


def test_a_large_kernel_is_padded_only_a_little(padded):
    heavy = ft.jit(lambda x: jnp.sin(x[:, None] - x).sum(1))
    for n in 101, 1101:
        heavy(normal(n))
    (((kernel, _), _),) = padded
    assert 1101 <= kernel.grid[0].extent < 1500


def test_deterministic_results_are_never_generic(padded):
    total = ft.jit(lambda x: x.sum())
    with ft.config.override("deterministic", True):
        assert [total(np.ones(n, np.float32)).item() for n in (50, 60)] == [50, 60]
    assert not padded


def test_a_long_loop_counts_towards_being_hot_although_it_is_only_queued():
    step = lambda _, x: jnp.tanh(x @ x)
    plans = (
        plan_of(lambda x, n=n: lax.fori_loop(0, n, step, x), normal(90, 90), device="cpu")
        for n in (9, 900)
    )
    brief, long = (queued_seconds(plan.steps) for plan in plans)
    assert 1e-5 < brief < 1e-4 and 1e-3 < long < 1e-2

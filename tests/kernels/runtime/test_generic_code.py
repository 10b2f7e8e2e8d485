"""New sizes need no machine code, give the bits of specialized code, and leave nothing behind."""

import gc

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn
from functrace.core import types
from functrace.kernels.backends.cpu import machine
from functrace.kernels.runtime import families

normal = lambda *shape: np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with ft.config.override("device", "cpu"), ft.config.override("cpu_code", "simd"):
        yield


@pytest.fixture
def loads(monkeypatch):
    """A list that grows whenever machine code is loaded."""
    found, load = [], machine.Library.__init__
    monkeypatch.setattr(machine.Library, "__init__", lambda *x: found.append(load(*x)))
    return found


def attend(x):
    return nn.softmax(x @ x.T / 4) @ x, x.mean()


def attend_in_numpy(x):
    weights = np.exp(x @ x.T / 4)
    return weights / weights.sum(1, keepdims=True) @ x, x.mean()


def steps(x):
    """A loop of each kind, a branch and a host call."""
    state, _ = lax.scan(lambda c, row: (jnp.tanh(c @ x.T @ x / 99 + row), None), x[:9], x)
    state = lax.while_loop(lambda s: s.sum() < 5, lambda s: s + abs(x).mean(), state)
    flipped = lambda s: ft.pure_callback(np.flipud, s, s)
    return (lax.switch((x[0, :2] > 0).sum(), [jnp.negative, flipped, jnp.sin], state),)


def steps_in_numpy(x):
    state = x[:9]
    for row in x:
        state = np.tanh(state @ x.T @ x / 99 + row)
    while state.sum() < 5:
        state = state + abs(x).mean()
    return ([np.negative, np.flipud, np.sin][(x[0, :2] > 0).sum()](state),)


@pytest.mark.parametrize("function, oracle", [(attend, attend_in_numpy), (steps, steps_in_numpy)])
def test_new_sizes_load_no_code_and_have_the_bits_of_their_own(function, oracle, loads):
    jitted = ft.jit(function)
    for n in 139, 141, 151:
        jitted(normal(n, 16) / 2)
    loads.clear()
    found = {n: jitted(normal(n, 16) / 2) for n in (143, 146, 149)}
    assert not loads
    for n, results in found.items():
        x = normal(n, 16) / 2
        special = jitted.lower(x).compile()(x)
        for result, same, expected in zip(results, special, oracle(x.astype(float)), strict=True):
            np.testing.assert_array_equal(result, same)
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
    assert loads


def test_sizes_that_were_equal_by_chance_may_differ_later():
    outer = ft.jit(lambda x, y: (x[:, None] * y + x[::-1, None]).sum(1) / len(y))
    for n, m in (20, 30), (40, 40), (50, 50), (50, 60), (60, 50), (1, 50), (0, 9), (30, 30):
        x, y = normal(n), normal(m) + 2
        np.testing.assert_allclose(outer(x, y), x * y.mean() + x[::-1], rtol=1e-4, atol=1e-5)


def test_a_hot_size_is_specialized_once(loads, monkeypatch):
    monkeypatch.setattr(families, "_HOT_CALLS", 5)
    monkeypatch.setattr(families, "_HOT_TIME", np.inf)
    total = ft.jit(lambda x: jnp.tanh(x).sum())
    for n in 100, 101:
        total(normal(n))
    counts, results = [], set()
    for _ in range(8):
        loads.clear()
        results.add(total(normal(103)).item())
        counts.append(len(loads))
    assert counts == [0, 0, 0, 0, 0, 1, 0, 0] and len(results) == 1


def test_types_are_forgotten_unless_they_are_in_use():
    kept = types.ArrayType((3, 1234567), np.dtype("float32"))
    for n in range(3 * types._MAX_INTERNED):
        types.ArrayType((n, 7654321), kept.dtype)
    assert types.ArrayType(kept.shape, kept.dtype) is kept
    assert (
        sum(x.shape[1:] == (7654321,) for x in [*types._INTERNED.values(), *types._OLDER.values()])
        <= types._MAX_INTERNED
    )


@pytest.mark.rotating(8)
def test_memory_is_flat_over_many_sizes():
    total, data = ft.jit(lambda x: x.sum()), np.ones(6000, np.float32)

    def most_objects(sizes):
        counts = []
        for n in sizes:
            assert total(data[:n]) == n
            if n % 256 == 0:
                gc.collect()
                counts.append(sum(type(x) is not types.ArrayType for x in gc.get_objects()))
        return max(counts)

    early = most_objects(range(1025))
    assert most_objects(range(1025, 2049)) < early + 3000

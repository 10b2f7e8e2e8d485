"""Scatters with repeated indices that threads share, and loops of tiny updates."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.support.arrays import close, normal
from tests.support.backends import emitting


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"):
        yield


def on_threads(count, function, *arguments):
    with ft.config.override("num_threads", count):
        compiled = ft.jit(lambda *a: function(*a)).lower(*arguments).compile()
        return np.asarray(compiled(*arguments)), "@functrace_run_tasks(" in compiled.as_text()


@pytest.mark.parametrize("op", ["set", "add", "max"])
@pytest.mark.parametrize(("rows", "count", "width"), [(900, 4001, (6, 12)), (37, 100_003, ())])
def test_the_order_at_each_element_is_kept(op, rows, count, width):
    index = np.random.default_rng(0).integers(0, rows + 3, count, np.int32)  # some are dropped
    table, updates = normal(rows, *width), normal(count, *width, seed=1)
    update = lambda x, i, y: getattr(x.at[i], op)(y * 2, mode="drop")
    (alone, _), (shared, _) = (on_threads(n, update, table, index, updates) for n in (1, 3))
    expected, inside = table.astype(np.float64), index < rows
    if op == "set":
        expected[index[inside]] = updates[inside] * 2
    else:
        {"add": np.add, "max": np.maximum}[op].at(expected, index[inside], updates[inside] * 2)
    close(alone, expected)
    np.testing.assert_array_equal(shared, alone)


def test_mapped_scatters_run_side_by_side():
    index = np.random.default_rng(1).integers(0, 5, (7, 3001), np.int32)
    updates = normal(7, 3001)
    greatest = ft.vmap(lambda i, y: jnp.full(5, -9.0).at[i].max(y))
    found, is_shared = on_threads(3, greatest, index, updates)
    expected = [[y[i == k].max() for k in range(5)] for i, y in zip(index, updates)]
    np.testing.assert_array_equal(found, expected)
    assert is_shared


def test_a_loop_of_tiny_updates_makes_no_calls():
    def learn(table, states):
        def step(table, state):
            return table.at[state, 1].set(table[state].max() * 0.5 + 1), None

        return lax.scan(step, table, states)[0]

    table, states = normal(50, 6), np.random.default_rng(2).integers(0, 50, 2000, np.int32)
    compiled, expected = ft.jit(learn).lower(table, states).compile(), table.copy()
    for state in states:
        expected[state, 1] = expected[state].max() * np.float32(0.5) + 1
    np.testing.assert_array_equal(compiled(table, states), expected)
    assert compiled.as_text().count("call void @kernel") == 1  # which copies the table first


def test_softplus_and_logaddexp_keep_their_accuracy():
    x = np.append(np.linspace(-100, 30, 4001), [np.inf, -np.inf, np.nan]).astype(np.float32)
    both = ft.jit(lambda x: (ft.nn.softplus(x), jnp.logaddexp(x, 0.0), jnp.log1p(jnp.exp(x))))
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp(x.astype(np.float64), 0)
    for found in both(x):
        np.testing.assert_allclose(found, expected, rtol=3e-7, atol=1e-44)


@pytest.mark.parametrize("is_crowded", [False, True])
def test_a_sum_widens_only_if_some_row_is_crowded(is_crowded):
    count, rows = 30_000, 9000
    index = np.random.default_rng(2).integers(-5, rows + 5, count, np.int32)
    index[: 25_000 * is_crowded] = 7
    table, updates = normal(rows, 16), np.full((count, 16), 0.1, np.float32)
    add = ft.jit(lambda x, i, y: (x.at[i].add(y), jnp.zeros_like(x).at[i].add(y)))
    sums = np.zeros(table.shape)
    np.add.at(sums, index[index < rows], updates[index < rows])
    found = add(table, index, updates)
    np.testing.assert_allclose(found[0], table + sums, rtol=2e-6, atol=2e-6)
    np.testing.assert_allclose(found[1], sums, rtol=2e-6)


@pytest.mark.parametrize(("dtype", "start", "step"), [(np.int32, -3, 1), (np.int8, 100, 7)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_counter_follows_from_the_iteration(dtype, start, step, reverse):
    def run(table):
        def update(state, x):
            i, table = state
            return (i + dtype(step), table.at[i.astype(np.int32) % 300].add(x)), i

        return lax.scan(update, (dtype(start), table), jnp.arange(41.0), reverse=reverse)

    counts = (start + step * np.arange(42)).astype(dtype)  # these wrap
    order = slice(None, None, -1 if reverse else 1)
    expected = np.zeros(300)
    np.add.at(expected, counts[:-1].astype(int) % 300, np.arange(41.0)[order])
    (last, table), seen = ft.jit(run)(np.zeros(300, np.float32))
    assert last == counts[-1] and last.dtype == dtype
    np.testing.assert_array_equal(seen, counts[:-1][order])
    np.testing.assert_array_equal(table, expected)

"""Batched loops that run in parts give what the same loops give step by step in NumPy."""

from unittest import mock

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.ir.parts import parts_of
from functrace.kernels.ir.plan import all_steps
from functrace.kernels.passes import lower_loops, parallel_loops
from tests.support.arrays import normal, trees_close
from tests.support.backends import emitting, plan_of


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"), ft.config.override("cache_dir", None):
        yield


def part_counts(function, *arguments):
    found = map(parts_of, all_steps(plan_of(function, *arguments).steps))
    return [parts.count for parts in found if parts]


def check(function, *arguments, size=3):
    """Runs every loop that has a batch in parts of this size, and returns their counts."""
    best = lambda loop, batch, *_: (2 + batch.size, min(size, batch.size - 1))
    with (
        mock.patch.object(parallel_loops, "_best_part", best),
        mock.patch.object(lower_loops, "lower_loop", lambda *_: None),
    ):
        compiled = ft.jit(lambda *a: function(*a)).lower(*arguments).compile()
    with ft.disable_jit():
        trees_close(compiled(*arguments), function(*arguments), 1e-4)
    found = map(parts_of, all_steps(compiled.executable.plan.steps))
    return [parts.count for parts in found if parts]


def filtered(weights, sequence):
    def step(state, y):
        cov = weights @ state @ weights.T + jnp.diag(jnp.exp(y))
        return 0.5 * cov, jnp.log(jnp.diag(jnp.linalg.cholesky(cov))).sum()

    return lax.scan(step, jnp.eye(9), sequence)[1].sum()


@pytest.mark.parametrize("batch", [12, 13])
def test_shared_weights_get_the_sum_of_the_parts_gradients(batch):
    loss = lambda w, ys: ft.vmap(filtered, (None, 0))(w, ys).mean()
    counts = check(ft.value_and_grad(loss, (0, 1)), normal(9, 9) / 4, normal(batch, 4, 9), size=4)
    assert counts == [-(-batch // 4)] * 2


def test_sums_count_their_start_and_their_shared_terms_once():
    def totals(x, steps):
        def step(state, t):
            x, total, count = state
            return (x * 0.5 + t, total + x.sum(0) + t, count + 1), (x.T.sum(1), t * 2)

        return lax.scan(step, (x, jnp.full(2, 5.0), 0), steps)

    assert check(totals, normal(7, 2), normal(4)) == [3]


def test_while_loops_branches_indices_and_random_numbers():
    def walk(table, start, seed):
        def body(state):
            table, at, count = state
            table = table.at[at].add(1.0)
            return table, (at + jnp.argmax(table)) % 4, count + 1

        def step(state, t):
            table, at, _ = lax.while_loop(lambda s: s[2] < s[1] + seed % 3, body, (*state, 0))
            return (lax.cond(t % 2, jnp.negative, lambda x: x * 2, table), at), at

        return lax.scan(step, (table, start), jnp.arange(3))

    def noisy(x):
        step = lambda x, key: (x + ft.random.uniform(key, x.shape), None)
        return lax.scan(step, x, ft.random.split(ft.random.key(0), 3))[0]

    seeds = np.arange(7, dtype=np.int32)
    assert check(ft.vmap(walk), normal(7, 4), seeds % 4, seeds) == [3]
    assert check(noisy, normal(7, 2)) == [3]


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x - x.mean(),
        lambda x: x + jnp.roll(x, 1),
        lambda x: x / jnp.abs(x).max(),
        lambda x: jnp.tanh(x[:, None] - x).sum(1),
        lambda x: x[jnp.argsort(x)] + x,
        lambda x: x.at[jnp.arange(7) // 2].add(x),
        lambda x: x + x[0],
        lambda x: x + x[::-1] * 0.25,
    ],
)
def test_elements_that_meet_stay_together(mix):
    assert not check(lambda x: lax.scan(lambda x, _: (mix(x), None), x, None, 3)[0], normal(7))


def test_brief_steps_of_many_chains_run_in_parts_at_any_size_and_thread_count():
    def chains(weights, x):
        return lax.fori_loop(0, 50, lambda _, x: jnp.tanh(x @ weights), x)

    weights, run = normal(70, 70) / 8, ft.jit(chains)
    assert part_counts(chains, weights, normal(48, 70))
    assert not part_counts(chains, normal(700, 700), normal(8, 700))
    for rows in 48, 49, 50:  # the later ones have size-generic code
        found = run(weights, normal(rows, 70))
        with ft.config.override("num_threads", 1):
            alone = ft.jit(chains).lower(weights, normal(rows, 70)).compile()
            np.testing.assert_array_equal(found, alone(weights, normal(rows, 70)))


def test_explain_times_the_steps_of_a_part():
    def chains(weights, x):
        return lax.fori_loop(0, 60, lambda _, x: jnp.sin(x @ weights), x)

    steps = ft.explain(chains, normal(70, 70) / 8, normal(48, 70)).steps
    (whole,) = (step for step in steps if "parts" in step.summary)
    (product,) = (step for step in steps if step.kind == "product")
    assert product.within[0][0] == whole.number
    assert 0 < product.seconds < whole.seconds


def test_cost_analysis_counts_every_part():
    def chains(weights, x):
        return lax.fori_loop(0, 60, lambda _, x: jnp.sin(x @ weights), x)

    arguments = normal(70, 70), normal(48, 70)
    assert part_counts(chains, *arguments)
    flops = ft.jit(chains).lower(*arguments).compile().cost_analysis()["flops"]
    assert 1 <= flops / (60 * 48 * 70 * 70 * 2) < 1.5

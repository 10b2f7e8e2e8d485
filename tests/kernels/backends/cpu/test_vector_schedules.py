"""What the cost model chooses for the CPU's vectors, and that its choices keep results."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.kernels.backends.cpu.schedule.vectorize import VectorPlan
from tests.support.arrays import close, normal
from tests.support.backends import emitting, plan_of


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"):
        yield


def largest_kernel(function, *arguments):
    return max(plan_of(function, *arguments).kernels, key=lambda kernel: kernel.work)


def test_registers_are_interleaved_where_latency_costs_more_than_code():
    kernel = largest_kernel(ft.nn.gelu, normal(2048))
    once, often = (VectorPlan(kernel, 32, runs).grid_lanes for runs in (1, 10_000))
    assert (once, often) == ([8], [32])


@pytest.mark.parametrize("length", [21, 133, 1001])
def test_a_sum_has_the_same_bits_however_often_it_runs(length):
    x = normal(3, length)
    total = lambda x: jnp.sum(ft.nn.softplus(x) * jnp.tanh(x), 1)
    plans = [VectorPlan(largest_kernel(total, x), 32, runs) for runs in (1, 10**6)]
    assert max(plans[0].lanes.values()) < max(plans[1].lanes.values())
    with pytest.MonkeyPatch.context() as patch, ft.config.override("cache_dir", None):
        results, original = [], VectorPlan.__init__
        for runs in 1, 10**6:
            forced = lambda self, kernel, width, _, runs=runs: original(self, kernel, width, runs)
            patch.setattr(VectorPlan, "__init__", forced)
            ft.clear_caches()
            results.append(ft.jit(total).lower(x).compile()(x))
    np.testing.assert_array_equal(*results)
    wide = x.astype(np.float64)
    close(results[0], (np.logaddexp(0, wide) * np.tanh(wide)).sum(1))


def test_a_short_sum_over_a_batch_has_accumulators_for_each_lane():
    x, w = normal(9001), normal(2, 2, seed=1)
    terms = lambda x, w: jnp.exp(jnp.sin(x[:, None, None] * w))
    both = lambda x, w: (terms(x, w).sum(0), terms(x, w).max(0))
    plan = VectorPlan(largest_kernel(both, x, w), 32)
    assert plan.sums_in_lanes
    expected = np.exp(np.sin(x.astype(np.float64)[:, None, None] * w))
    total, greatest = ft.jit(both)(x, w)
    close(total, expected.sum(0))
    close(greatest, expected.max(0))


def test_padding_is_stored_once_for_windows_that_overlap():
    x, w = normal(2, 9, 11, 24), normal(5, 5, 1, 24, seed=1)
    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 24}
    convolve = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", **layout)
    assert "select" not in largest_kernel(convolve, x, w).text
    padded = np.pad(x.astype(np.float64), [(0, 0), (2, 2), (2, 2), (0, 0)])
    expected = sum(padded[:, i : i + 9, j : j + 11] * w[i, j] for i in range(5) for j in range(5))
    close(ft.jit(convolve)(x, w), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_of_a_large_table_are_prefetched(threads):
    table, rng = normal(4001, 40), np.random.default_rng(0)
    senders, receivers = rng.integers(0, 4001, (2, 3001), np.int32)

    def pass_messages(table, senders, receivers):
        senders = jnp.roll(senders, 3)
        sums = jnp.zeros_like(table).at[receivers].add(2 * table[senders])
        return sums, (table[senders] * table[receivers]).sum(1)

    with ft.config.override("num_threads", threads):
        compiled = ft.jit(pass_messages).lower(table, senders, receivers).compile()
        sums, products = compiled(table, senders, receivers)
    assert "@llvm.prefetch" in compiled.as_text()
    sent, expected = table[np.roll(senders, 3)].astype(np.float64), np.zeros(table.shape)
    np.add.at(expected, receivers, 2 * sent)
    close(sums, expected)
    close(products, (sent * table[receivers]).sum(1))

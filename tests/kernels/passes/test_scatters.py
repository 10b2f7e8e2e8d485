"""Long float32 scatter-adds, in which crowded slices are spread over spare ones."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.passes import scatters
from tests.support.backends import emitting, plan_of


@pytest.mark.parametrize("emitter", ["simd", "cuda"])
@pytest.mark.parametrize("period", [1, 6])
def test_crowded_slices_are_summed_accurately_in_float32(emitter, period, monkeypatch):
    monkeypatch.setattr(scatters, "_spreading_pays", lambda *_: True)
    rng, count = np.random.default_rng(period), 600_000
    rows, columns = (80 * rng.random((2, count)) ** 4).astype(np.int32)  # some are out of range
    rows[::period], columns[::period] = 7, 2
    start = rng.normal(size=(70, 3, 4)).astype(np.float32)
    updates = np.full((count, 4), 0.1, np.float32) * np.float32([1, -3, 0.7, 1e-3])
    expected, kept = start.astype(np.float64), (rows < 70) & (columns < 3)
    np.add.at(expected, (rows[kept], columns[kept]), updates[kept].astype(np.float64))

    def add(start, rows, columns, updates):
        return jnp.asarray(start).at[rows, columns].add(updates, mode="drop")

    arguments = start, rows, columns, updates
    with emitting(emitter, lambda: ft.jit(add).lower(*arguments)):
        np.testing.assert_allclose(ft.jit(add)(*arguments), expected, rtol=1e-4, atol=1e-6)
        assert "float64" not in "".join(k.text for k in plan_of(add, *arguments).kernels)


def test_a_gpu_adds_a_large_scatter_in_float32_and_a_small_one_in_float64():
    pytest.importorskip("cuda.bindings.nvrtc")

    def is_widened(count):
        types = ft.ShapeDtypeStruct((count, 64), "float32"), ft.ShapeDtypeStruct((count,), "int32")
        plan = plan_of(lambda x, i: ft.ops.segment_sum(x, i, 5000), *types, device="cuda")
        return any("float64" in kernel.text for kernel in plan.kernels)

    assert is_widened(10_000) and not is_widened(1_000_000)

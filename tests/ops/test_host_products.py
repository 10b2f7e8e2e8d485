"""Eager matmuls that do not go straight to NumPy's."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("weights_first", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_few_rows_times_a_large_half_matrix(dtype, weights_first, transposed):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (3, 401)).astype(np.float64)
    w = rng.integers(-3, 4, (401, 403)).astype(np.float64)
    weights = jnp.asarray(w.T.copy(), dtype).T if transposed else jnp.asarray(w, dtype)
    rows = jnp.asarray(x, dtype)
    found = (weights.T @ rows.T).T if weights_first else rows @ weights
    assert found.dtype == dtype
    np.testing.assert_array_equal(found, (x @ w).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "largest"), [("int8", 127), ("uint8", 255), ("int32", 2**20), ("int32", 2**31 - 1)]
)
def test_integer_products_are_exact_and_wrap(dtype, largest):
    rng = np.random.default_rng(1)
    low = 0 if dtype == "uint8" else -largest - 1
    a, b = (rng.integers(low, largest, s, dtype, endpoint=True) for s in ((33, 70), (70, 41)))
    with ft.config.override("device", "cpu"):
        np.testing.assert_array_equal(jnp.asarray(a) @ jnp.asarray(b), a @ b)

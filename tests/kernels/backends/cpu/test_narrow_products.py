"""Matmuls that read narrow operands in place. The values are small integers, so sums are exact."""

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.backends.cpu.library.terms import Terms
from functrace.kernels.ir.plan import LibraryCall
from tests.support.backends import emitting


@pytest.fixture(autouse=True)
def vector_code():
    with emitting("simd"):
        yield


def product(a, b, transposed, dtype):
    """The result, and whether a library kernel made it."""
    multiply = lambda a, b: jnp.matmul(a, b.mT if transposed else b, preferred_element_type=dtype)
    b = np.ascontiguousarray(b.swapaxes(-1, -2)) if transposed else b
    compiled = ft.jit(multiply).lower(a, b).compile()
    return compiled(a, b), any(isinstance(s, LibraryCall) for s in compiled.executable.plan.steps)


@pytest.mark.parametrize(
    ("left", "right", "result", "shape", "transposed"),
    [
        ("int8", "int8", "int32", (37, 1003, 41), False),
        ("int8", "int8", "int8", (2, 37, 66, 41), True),
        ("int8", "uint8", "int32", (40, 65, 33), True),
        ("uint8", "int8", "int32", (3, 301, 259), True),
        ("int16", "int16", "int32", (37, 67, 41), False),
        ("int32", "int32", "int32", (37, 467, 41), True),
    ],
)
def test_integers_are_exact_and_wrap(left, right, result, shape, transposed):
    rng, (*batch, m, k, n) = np.random.default_rng(0), shape
    draw = lambda t, *s: rng.integers(np.iinfo(t).min, np.iinfo(t).max, s, t, endpoint=True)
    a, b = draw(left, *batch, m, k), draw(right, *batch, k, n)
    a[..., 0, :], b[..., 0] = np.iinfo(left).min, np.iinfo(right).min
    found, is_special = product(a, b, transposed, result)
    np.testing.assert_array_equal(found, (a.astype(np.int64) @ b.astype(np.int64)).astype(result))
    assert is_special == (left == "int32" or Terms.INT16_PAIRS.is_available)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", ["float32", "same"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_few_rows_by_a_large_half_matrix(dtype, rows, transposed):
    rng = np.random.default_rng(1)
    a, b = rng.integers(-9, 9, (5, 431)), rng.integers(-9, 9, (431, 203))
    narrow = a.astype(dtype if rows == "same" else rows), b.astype(dtype)
    found, is_special = product(*narrow, transposed, "float32")
    np.testing.assert_array_equal(found, a @ b)
    assert is_special


@pytest.mark.parametrize(("dtype", "rows"), [(np.float32, 3), (jnp.bfloat16, 70)])
def test_other_products_by_a_transposed_matrix(dtype, rows):
    rng = np.random.default_rng(2)
    a, b = rng.integers(-2, 3, (rows, 301)), rng.integers(-2, 3, (301, 223))
    found, _ = product(a.astype(dtype), b.astype(dtype), True, None)
    np.testing.assert_array_equal(found, (a @ b).astype(dtype))

"""Matmuls of widened operands, against float64. Without a GPU they are compiled, not run."""

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace.kernels.ir.plan import LibraryCall
from tests.support.arrays import normal
from tests.support.backends import emitting, plan_of

BFLOAT16 = ml_dtypes.bfloat16


@pytest.mark.parametrize(
    ("sizes", "types", "is_turned"),
    [
        ((701, 699, 603), (BFLOAT16, BFLOAT16, np.float32), False),
        ((701, 699, 603), (np.float16, np.float16, np.float32), True),
        ((301, 255, 299), (np.int8, np.int8, np.int32), False),
        ((300, 256, 320), (np.int8, np.int8, np.int32), True),
        ((7, 2048, 520), (BFLOAT16, np.int8, BFLOAT16), False),
        ((3, 1001, 301), (np.float32, BFLOAT16, np.float32), True),
    ],
)
def test_narrow_operands_are_read_as_they_are(sizes, types, is_turned):
    pytest.importorskip("cuda.bindings.nvrtc")
    (m, k, n), turn = sizes, lambda x: x.T if is_turned else x
    a, b = (
        turn(30 * normal(*shape)).clip(-128, 127).astype(t, "C")
        for shape, t in zip([(m, k), (k, n)], types)
    )

    def product(a, b):
        return jnp.matmul(turn(a).astype(types[2]), turn(b).astype(types[2]))

    (call,) = [x for x in plan_of(product, a, b, device="cuda").steps if isinstance(x, LibraryCall)]
    assert call.buffers[1].size < 1.2 * b.nbytes
    with emitting("cuda"):
        found = np.asarray(ft.jit(product)(a, b))
    expected = turn(a).astype(np.float64) @ turn(b).astype(np.float64)
    tolerance = {np.int32: 0, np.float32: 1e-5, BFLOAT16: 4e-3}[types[2]]
    assert found.dtype == types[2]
    assert np.abs(found.astype(np.float64) - expected).max() <= tolerance * np.abs(expected).max()

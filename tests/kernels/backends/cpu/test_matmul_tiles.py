"""The tiles of the CPU's matmuls: narrow and ragged ones, and blocks of a transposed operand."""

import numpy as np
import pytest

import functrace as ft
from tests.support.arrays import normal
from tests.support.backends import emitting

SHAPES = [(37, 450, 9), (21, 30, 12), (50, 41, 20), (13, 7, 23), (7, 210, 44), (40, 100, 70)]


@pytest.mark.parametrize(
    "dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.rotating(3))]
)
def test_every_column_is_summed_once(dtype):
    pairs = [(normal(m, k, dtype=dtype), normal(k, n, dtype=dtype, seed=1)) for m, k, n in SHAPES]
    stored = [(a, a.T.copy(), b) for a, b in pairs]
    with emitting("simd"), ft.config.override("enable_x64", True):
        found = ft.jit(lambda xs: [(a @ b, across.T @ b) for a, across, b in xs])(stored)
    for (a, b), results in zip(pairs, found, strict=True):
        for result in results:
            expected = a.astype(np.float64) @ b
            np.testing.assert_allclose(result, expected, atol=1000 * np.finfo(dtype).eps)

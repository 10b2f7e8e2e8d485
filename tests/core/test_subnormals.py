"""Eager operations keep subnormal numbers on the default device, as compiled ones do."""

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp

REAL = {
    "sum of two": lambda xp, x: x + x[::-1],
    "product": lambda xp, x: x * 2.0**100,
    "quotient": lambda xp, x: x / x[0],
    "underflow": lambda xp, x: x * 2.0**100 * 2.0**-100,
    "magnitude": lambda xp, x: -abs(x),
    "root": lambda xp, x: xp.sqrt(abs(x)),
    "logarithm": lambda xp, x: xp.log(abs(x)),
    "exponential": lambda xp, x: xp.exp(xp.sign(x) - 90),
    "small angle": lambda xp, x: xp.sin(x) + xp.tanh(x) + xp.expm1(x),
    "rounding": lambda xp, x: xp.floor(x) + xp.ceil(x),
    "comparison": lambda xp, x: xp.stack([x > 0, x == 0, x <= x[1]]),
    "extreme": lambda xp, x: xp.maximum(x, x[::-1]),
    "truth": lambda xp, x: x.astype(bool),
    "widening": lambda xp, x: x.astype(np.float64),
    "narrowing": lambda xp, x: x.astype(np.float64).astype(x.dtype),
    "sum": lambda xp, x: xp.stack([x.sum(), x.reshape(2, 4).sum(0)[1]]),
    "greatest": lambda xp, x: xp.stack([x.max(), x.reshape(2, 4).min(1)[1]]),
    "position": lambda xp, x: xp.stack([x.argmax(), x.reshape(2, 4).argmin(0)[1]]),
    "running sum": lambda xp, x: xp.cumsum(x),
    "running product": lambda xp, x: xp.cumprod(xp.stack([x, xp.ones_like(x) * 2]), 0),
    "order": lambda xp, x: xp.stack([xp.sort(x), xp.sort(x.reshape(2, 4)).ravel()]),
    "matrix product": lambda xp, x: x.reshape(2, 4) @ xp.ones((4, 3), x.dtype),
}
COMPLEX = {
    "product": lambda xp, z: z * (2 + 1j) - z.conj(),
    "comparison": lambda xp, z: z != 0,
    "magnitude": lambda xp, z: abs(z),
    "sum": lambda xp, z: z.sum() + xp.cumsum(z),
}
# Sums of these are subnormal in float32 and in bfloat16, and exact in both.
VALUES = np.array([3, -1, 5, 2, -4, 7, 1, -6]) * 2.0**-132


def check(function, values, dtype):
    x, info = jnp.asarray(values, dtype), ml_dtypes.finfo(dtype)
    expected, step = function(np, values), float(info.smallest_subnormal)
    for _ in range(3):  # a repeated call takes a shorter path
        got = np.asarray(function(jnp, x)).astype(expected.dtype)
        np.testing.assert_allclose(got, expected, 4 * float(info.eps), step)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", REAL)
def test_real_operations(name, dtype):
    check(REAL[name], VALUES, dtype)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_operations(name):
    check(COMPLEX[name], VALUES + 1j * VALUES[::-1], np.complex64)


def test_derivatives_and_mapped_calls():
    x = jnp.asarray(VALUES, np.float32)
    np.testing.assert_array_equal(ft.vmap(ft.grad(lambda x: x * x))(x), 2 * VALUES)
    np.testing.assert_array_equal(ft.grad(lambda x: ft.nn.relu(x).sum())(x), VALUES > 0)

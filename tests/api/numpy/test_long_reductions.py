"""Products whose partial results leave the range, and scatters with many updates at one place."""

import math
from fractions import Fraction

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from tests.support.transforms import both


def exact_running_products(x):
    return np.cumprod(np.array([Fraction(float(v)) for v in x], object))


def rounded(fractions, dtype):
    limit = Fraction(float(np.finfo(np.float64).max))
    with np.errstate(over="ignore"):
        return np.array([float(v) if abs(v) < limit else math.inf for v in fractions]).astype(dtype)


FACTORS = {
    "alternating": ("float32", np.tile([2, 0.5], 2500)),
    "there and back": ("float32", np.repeat([2, 0.5, 0.5, 2], 1100)),
    "few and extreme": ("float32", [1e30, 1e30, 1e-30, 3e-30]),
    "subnormal": ("float32", [1e-42, 1e-42, 1e38, 1e38, 1, 1, 1e9]),
    "float64": ("float64", np.repeat([0.25, 5, 1.5], [500, 500, 7])),
}


@pytest.mark.parametrize("name", FACTORS)
def test_products_in_range(name):
    dtype, factors = FACTORS[name]
    x = jnp.array(np.array(factors, dtype), dtype)
    expected = rounded(exact_running_products(np.asarray(x)), dtype)
    products = lambda x: (jnp.prod(x), jnp.cumprod(x), lax.cumprod(x[::-1], reverse=True)[::-1])
    tolerance = 30 * np.finfo(dtype).eps
    for run in both(products):
        total, running, backwards = run(x)
        np.testing.assert_allclose(total, expected[-1], tolerance)
        np.testing.assert_allclose(running, expected, tolerance, 2e-45 * (dtype == "float32"))
        np.testing.assert_array_equal(backwards, running)


def test_products_with_zeros_infinities_and_complex_factors():
    x = np.full((4, 70), 1e20, np.float32)
    x[0, -1], x[1, 0], x[2, :2], x[3, 1:] = 0, -0.0, (0, math.inf), 1e-20
    x[3, -1] = -math.inf
    z = np.repeat([2j, 0.5], 200).astype(np.complex64)
    for run in both(lambda x, z: (jnp.prod(x, 1), jnp.prod(z), jnp.cumprod(z)[-1])):
        real, *complex_ = run(x, z)
        assert repr(real.tolist()) == repr([0.0, -0.0, math.nan, -math.inf])
        np.testing.assert_allclose(complex_, 1, 1e-6)


def test_derivatives_of_products_in_range():
    balanced = np.repeat(np.float32([2, 0.5]), 1100)
    dipping = np.repeat(np.float32([0.25, 5, 1]), 60)
    running = np.cumprod(dipping.astype(float))
    for run in both(ft.grad(jnp.prod)):
        np.testing.assert_allclose(run(balanced), 1 / balanced)
        np.testing.assert_allclose(run(np.float32([1e-30, 1e-30, 2])), [2e-30, 2e-30, 0], 1e-6)
    for run in both(ft.grad(lambda x: jnp.cumprod(x).sum())):
        np.testing.assert_allclose(run(dipping), np.cumsum(running[::-1])[::-1] / dipping, 1e-6)


def test_hessian_of_a_product_with_zeros():
    x = np.float32([0, 2, 0, 3, 1, 1, 1, 1, 0.5])
    expected = np.zeros((9, 9))
    expected[0, 2] = expected[2, 0] = 3
    np.testing.assert_array_equal(ft.hessian(jnp.prod)(x), expected)


@pytest.mark.parametrize(("rows", "width"), [(1, ()), (3, (4,)), (2_000_000, ()), (900_000, (2,))])
def test_many_updates_at_one_place(rows, width):
    count = 100_000
    ids = np.where(np.arange(count) % 10, 0, np.arange(count) - 1).astype(np.int32)
    ids[0] = -rows - 1
    x, updates = np.ones((rows, *width), np.float32), np.full((count, *width), 0.1, np.float32)
    times = np.bincount(ids[(ids >= 0) & (ids < rows)], minlength=rows)
    expected = 1 + (times * float(np.float32(0.1)) * x.T).T
    for run in both(lambda x, ids, updates: jnp.asarray(x).at[ids].add(updates)):
        np.testing.assert_allclose(run(x, ids, updates), expected, 4e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64"])
def test_gradient_of_many_lookups(dtype):
    ids = np.zeros(1_000_000, np.int32)
    pull = lambda table: ft.vjp(lambda t: t[ids], table)[1](jnp.full(ids.shape, 0.1, dtype))[0]
    tenth = complex(jnp.full((), 0.1, dtype))
    for run in both(pull):
        found = run(jnp.ones(2, dtype)).astype("complex64")
        np.testing.assert_allclose(found, [1e6 * tenth, 0], max(jnp.finfo(dtype).eps, 4e-5))


def test_segment_products_in_range():
    x, ids = np.repeat(np.float32([4, 0.25]), 100), np.zeros(200, np.int32)
    for run in both(lambda x: ft.ops.segment_prod(x, ids, 2)):
        assert run(x).tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(3,), (4000, 256)])
def test_scattered_subnormal_numbers_are_kept(shape):
    x, ids = np.full(shape, 2.0**-140, np.float32), np.arange(shape[0]) // 2
    x[-1] = 0
    expected = x.astype(float)
    np.add.at(expected, ids, x)
    for run in both(lambda x: jnp.asarray(x).at[ids].add(x)):
        np.testing.assert_array_equal(run(x), expected)


@pytest.mark.parametrize("length", [5, 40, 1000])
def test_masked_stores_into_one_element(length):
    x = np.zeros(length, np.float32)
    x[[3, length - 1]] = 2, 5

    def first(x):
        place = jnp.where(x == 2, 0, 1)
        one = jnp.ones(1)
        added = one.at[place].add(x, unique_indices=True)
        return jnp.nonzero(x, size=1)[0], one.at[place].set(x, unique_indices=True), added

    for run in both(first):
        assert [y.tolist() for y in run(x)] == [[3], [2], [3]]


@pytest.mark.parametrize(
    "total",
    [
        lambda x: jnp.add.reduceat(x, jnp.array([0]))[0],
        lambda x: x @ jnp.ones_like(x),
        lambda x: ft.grad(lambda taps: jnp.convolve(x, taps).sum())(jnp.ones(3))[1],
    ],
    ids=["reduceat", "dot", "convolution gradient"],
)
def test_other_long_sums(total):
    for function in both(total):
        np.testing.assert_allclose(function(jnp.full(2_000_000, 0.1)), 200_000, 1e-4)


def test_products_with_a_start_or_in_segments_stay_in_range():
    x = jnp.array([1e30, 1e30, 1e-30, 1e-30])
    segment = lambda x: jnp.multiply.reduceat(x, jnp.array([0]))[0]
    for function in (*both(lambda x: jnp.prod(x[:2], initial=x[2]) * x[3]), *both(segment)):
        np.testing.assert_allclose(function(x), 1, 1e-6)


def test_the_gradient_of_a_segment_product_stays_in_range():
    x = np.tile([1e30, 1e30, 1e-30, 1e-30], 3)
    for gradient in both(ft.grad(lambda x: ft.ops.segment_prod(x, jnp.zeros(12, int), 1)[0])):
        np.testing.assert_allclose(gradient(jnp.array(x)), 1 / x, 1e-5)

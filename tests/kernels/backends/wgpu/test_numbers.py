"""Generated WGSL gives IEEE results, whatever algebra the driver would like to apply."""

from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from benchmarks.accuracy import WIDER, worst_error
from functrace import lax
from functrace.kernels.backends.gpu.search import best_schedule
from functrace.kernels.backends.wgpu.runtime import translation
from tests.support.accuracy import documented_bounds

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EDGES = np.float32([0, -0.0, 1, -1, 1.3, 3, 12582912, 2e38, -2e38, 1e-30, np.inf, -np.inf, np.nan])


def assert_identical(found, expected, label=""):
    found, expected = np.asarray(found), np.asarray(expected)
    np.testing.assert_array_equal(found, expected, label, strict=True)
    if expected.dtype.kind not in "iub":
        known = expected == expected
        np.testing.assert_array_equal(np.signbit(found)[known], np.signbit(expected)[known], label)


def traps(xp, x, y):
    half = x.astype(np.float16).astype(x.dtype)
    sums = (x + y) - y, (x + 12582912.0) - 12582912.0, x - x, x + -x, x + 0.0, (x + y) * 3 - x * 3
    products = x * 0.0, x * 1e30 * 1e-30, x * y - y * x, x * (y > 0), x / x, x / 0.0, x / 47
    tests = x != x, x != y, ~(x < y), x <= x, x < np.inf, x - y < 0
    choices = xp.where(x > y, x, y), xp.where(x < 1, 1, x), xp.maximum(x, 0.5), xp.minimum(y, x + 7)
    choices += xp.minimum(x, 2.5), xp.maximum(x, -np.inf), xp.maximum(x, np.nan), xp.clip(x, -1, 1)
    choices += xp.maximum((y > 0).astype(x.dtype), x), xp.minimum(0.5, x), xp.maximum(0.0, x + 7)
    signs = (
        -(x - y),
        -(x + y),
        -(x * y),
        -(x - y) * 3,
        x * ((y > 0).astype(np.int8) >> 1),
        0.0 - x,
        x / -3,
    )
    return (
        *sums,
        *products,
        *tests,
        *choices,
        *signs,
        half,
        xp.sqrt(x),
        xp.fmod(x, y),
        xp.round(x / 2),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_no_algebra_changes_a_value(dtype):
    x, y = (values.ravel() for values in np.meshgrid(*[EDGES.astype(dtype)] * 2))
    found = ft.jit(lambda x, y: traps(jnp, x, y))(jnp.array(x, dtype), jnp.array(y, dtype))
    for number, pair in enumerate(zip(found, traps(np, x, y), strict=True)):
        assert_identical(*pair, f"result {number}")


def test_arithmetic_as_fused_operations(adapter_with):
    adapter_with(keeps_fma=True)
    x, y = (values.ravel() for values in np.meshgrid(EDGES, EDGES))
    run = lambda x, y: (x + y, x - y, x * y, x / 47)
    for pair in zip(ft.jit(run)(x, y), run(x, y)):
        assert_identical(*pair)


def test_constants_that_meet_in_a_kernel():
    def function():
        counts = jnp.arange(4)
        zeros = jnp.all(jnp.outer(counts, counts), 0).astype(np.float64)
        return zeros.at[1:-1].set(zeros[:-2] - zeros[2:]), jnp.pad(counts[2:], (9, 0))

    for pair in zip(ft.jit(function)(), (np.zeros(4), np.int32([0] * 9 + [2, 3]))):
        assert_identical(*pair)


def test_quotients_and_roots_round_correctly():
    random, whole = np.random.default_rng(0), np.arange(1, 4097, dtype=np.float32)
    x, y = (np.float32(10 ** random.uniform(-18, 18, 4096)) for _ in range(2))
    run = ft.jit(lambda x, y: (x / y, jnp.sqrt(x)))
    for pair in (x, y), (whole, whole.copy()), (x * np.float32(1e20), np.float32(3e38) + 0 * y):
        for found, expected in zip(run(*pair), (pair[0] / pair[1], np.sqrt(pair[0]))):
            assert_identical(found, expected)


def test_quotients_that_share_a_divisor():
    def in_vectors(kernel, limits, deterministic):
        """As on a small device, where a thread has several elements of a row."""
        return best_schedule(kernel, limits._replace(processors=2))

    random = np.random.default_rng(0)
    sizes = np.float32(10 ** random.uniform(-9, 9, (48, 512)) * random.choice([-1, 1], (48, 512)))
    sizes[:6, :2], sizes[30:, : len(EDGES)] = EDGES[:2], EDGES
    divisors = np.concatenate([abs(sizes[:35, -1]), EDGES])[:, None]
    with (
        mock.patch.object(translation, "best_schedule", in_vectors),
        ft.config.override("cache_dir", None),
    ):
        compiled = ft.jit(lambda x, y: x / y).lower(sizes, divisors).compile()
    assert "reciprocal_f32" in compiled.as_text()
    expected = sizes / divisors
    is_normal = ~(abs(expected) < np.finfo(np.float32).tiny) | (sizes == 0)
    assert_identical(np.asarray(compiled(sizes, divisors))[is_normal], expected[is_normal])


def test_compensated_summation_survives_in_a_loop():
    def add(carry, x):
        total, lost = carry
        new = total + (x - lost)
        return (new, (new - total) - (x - lost)), None

    terms = np.float32([1e8, *[1] * 1000])
    assert ft.jit(lambda x: lax.scan(add, (0.0, 0.0), x)[0][0])(terms) == 1e8 + 1000


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64])
def test_integers_wrap_and_divide_towards_zero(dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, info.min + 1, info.max, 0, 1, 3, 7, -7, -1]).astype(dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values[values != 0]))
    wide = lambda x: x.astype(np.uint64)
    run = lambda xp, x, y: (x + y, x * y, -x, ~x, xp.fmod(x, y), x // y, x << 3, x >> 2, wide(x))
    found = ft.jit(lambda x, y: run(jnp, x, y))(jnp.array(x, dtype), jnp.array(y, dtype))
    for pair in zip(found, run(np, x, y)):
        assert_identical(*pair)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_half_converts_both_ways(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    bits, tie = halves.astype(np.float32).view(np.uint32), 1 << 22 - ml_dtypes.finfo(dtype).nmant
    near = np.concatenate([bits + step for step in (tie - 1, tie, tie + 1)]).view(np.float32)
    wide, narrow = ft.jit(lambda h, x: (h.astype(np.float32), x.astype(dtype)))(halves, near)
    assert_identical(wide, halves.astype(np.float32))
    assert_identical(np.float32(narrow), np.float32(near.astype(dtype)))


def test_threads_that_share_a_word_keep_each_others_bytes():
    random = np.random.default_rng(0)
    places, values = random.integers(0, 301, 3000), random.integers(-99, 99, 3000, np.int8)
    order, expected = random.permutation(3000), np.zeros(301, np.int8)
    np.add.at(expected, places, values)
    sums, flags = ft.jit(
        lambda x: (
            jnp.zeros(301, np.int8).at[places].add(x),
            jnp.zeros(3000, bool).at[order].set(x > 0, unique_indices=True),
        )
    )(values)
    assert_identical(sums, expected)
    assert_identical(np.asarray(flags)[order], values > 0)


def test_a_few_threads_reduce_and_store_several_results():
    x = np.arange(20, dtype=np.float32).reshape(4, 5)
    arrays = [x.astype(dtype) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16)]
    for found in ft.jit(lambda arrays: [(y - y.max(1)[:, None]).sum(1) for y in arrays])(arrays):
        assert_identical(np.float32(found), np.float32([-10] * 4))


def test_random_bits_are_the_cpus():
    def draws():
        a, b, c = ft.random.split(ft.random.key(7), 3)
        return (
            ft.random.bits(a, (33,)),
            ft.random.uniform(b, (9,)),
            ft.random.randint(c, (5,), 0, 9),
        )

    with ft.default_device("cpu"):
        expected = draws()
    for pair in zip(ft.jit(draws)(), expected):
        assert_identical(*pair)


@pytest.mark.parametrize("device", ["cpu", "wgpu"])
def test_erf_keeps_its_bound_at_every_number_where_it_is_nearest_to_it(device):
    x = np.arange(*np.float32([3.5, 3.875]).view(np.int32), dtype=np.int32).view(np.float32)
    found = ft.jit(lax.erf)(ft.device_put(x, device))
    error = abs(np.asarray(found) - scipy.special.erf(np.float64(x))).max() * 2**24
    assert error <= documented_bounds()["erf", "float32"]


OWN_BOUNDS = {("cbrt", "float32"): 1, ("cbrt", "float64"): 1, ("log10", "float64"): 1}
OWN_BOUNDS["pow", "float64"] = 1


@pytest.mark.rotating(3)
@pytest.mark.parametrize("name, dtype", sorted(BOUNDS := documented_bounds() | OWN_BOUNDS))
def test_maths_functions_keep_to_the_documented_bounds(name, dtype):
    if np.finfo(WIDER[dtype]).eps == np.finfo(dtype).eps:
        pytest.skip("this machine has no wider type")
    error, where = worst_error(name, dtype, 9000, "wgpu")
    assert error <= BOUNDS[name, dtype], where


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_extremes_of_halves_are_not_exchanged(dtype):
    x = np.array([[0.5, -1.75, 3, -0.25, 1], [-2, -1, -4, -3, -8]], dtype)
    found = ft.jit(lambda x: (x.argmax(1), x.argmin(1), lax.top_k(x, 2)[1]))(x)
    assert [y.tolist() for y in found] == [[2, 1], [1, 4], [[2, 4], [1, 0]]]

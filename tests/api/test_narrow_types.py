"""Floats and integers of 8 bits or fewer, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from tests.support.backends import EMITTERS, emitting

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
TYPES = sorted(dtypes.NARROW, key=str)
E4M3, INT4 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.int4)


def every_value(dtype):
    return np.arange(2 ** dtypes.bit_width(dtype), dtype=np.uint8).view(dtype)


def hard_cases(dtype):
    """Each tie and its neighbours, and values beyond both ends."""
    values = every_value(dtype).astype(np.float32)
    values = np.sort(values[np.isfinite(values)])
    beyond = np.outer(values[[0, -1]], np.float32([0.25, 0.5, 1.03125, 1.0625, 1.125, 1.25, 2]))
    ties = np.append(values[1:] / 2 + values[:-1] / 2, beyond)
    specials = np.float32([np.inf, -np.inf, np.nan, 0, -0.0, 1e-45, 6e-39, 3e38, -1])
    neighbours = [np.nextafter(ties, np.float32(end)) for end in (np.inf, -np.inf)]
    return np.concatenate([values, ties, *neighbours, specials])


def rounded(x, dtype):
    if dtype in dtypes.NARROW_INTEGERS:  # floats saturate, as on the way to any integer
        x = np.nan_to_num(x).clip(*dtypes.limits(dtype)).astype(np.int8)
    return x.astype(dtype)


def assert_same(found, expected):
    assert found.dtype == expected.dtype
    found, expected = (np.asarray(x).astype(np.float32) for x in (found, expected))
    np.testing.assert_array_equal(found, expected, str(expected.dtype))
    np.testing.assert_array_equal(*(np.signbit(x[x == x]) for x in (found, expected)))


@pytest.mark.parametrize("emitter", ["eager", *EMITTERS])
def test_conversions(emitter, rotation, thorough):
    is_quick = emitter in ("eager", "simd") or thorough
    types = TYPES if is_quick else [TYPES[(rotation + 5 * k) % len(TYPES)] for k in range(2)]
    integers = np.arange(-300, 300, dtype=np.int32)
    arguments = [(every_value(dtype), hard_cases(dtype), integers) for dtype in types]

    def convert(arguments):
        return [
            (narrow.astype(np.float32), x.astype(narrow.dtype), n.astype(narrow.dtype))
            for narrow, x, n in arguments
        ]

    if emitter == "eager":
        results = convert(ft.tree.map(jnp.asarray, arguments))
    else:
        with emitting(emitter, lambda: ft.jit(convert).lower(arguments)):
            results = ft.jit(convert)(arguments)
    for dtype, (narrow, x, n), found in zip(types, arguments, results, strict=True):
        expected = narrow.astype(np.float32), rounded(x, dtype), n.astype(dtype)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("run", [lambda f: f, ft.jit])
def test_arithmetic_is_done_in_a_wider_type(run):
    for dtype, wide in (E4M3, np.float32), (INT4, np.int8):
        x, y = (np.array(values).astype(dtype) for values in ([3, -7, 5], [6, 2, -3]))
        function = lambda x, y: lax.scan(lambda c, a: (c * a, c + a), x[0], y)[1]
        products = [x[0].astype(wide)]
        for factor in y[:-1].astype(wide):
            products.append((products[-1] * factor).astype(dtype).astype(wide))
        expected = (np.array(products) + y.astype(wide)).astype(dtype)
        assert_same(run(function)(jnp.asarray(x), jnp.asarray(y)), expected)


def test_a_gradient_passes_through_a_conversion_and_is_rounded():
    slopes = np.float32([0.3, 17.0, -1e-5])
    quantized = lambda x: (x.astype(E4M3).astype(np.float32) * slopes).sum()
    for gradient in ft.grad(quantized), ft.jit(ft.grad(quantized)):
        assert_same(gradient(jnp.ones(3)), slopes.astype(E4M3).astype(np.float32))


def test_a_product_of_two_formats_accumulates_in_the_preferred_type():
    a, b = np.full((2, 40), 1.125).astype(E4M3), np.full(40, 3).astype(ml_dtypes.float8_e5m2)
    assert ft.jit(lambda a, b: lax.dot(a, b, preferred_element_type="f4"))(a, b)[0] == 135
    with pytest.raises(ValueError, match="no common type"):
        jnp.asarray(a) * jnp.ones(40)


def test_a_format_without_infinity_or_a_top_sign_bit():
    x = jnp.array([-6, 0.5, 6, -0.5], jnp.float4_e2m1fn)
    assert jnp.isfinite(x).all() and not jnp.isinf(x).any()
    assert jnp.signbit(x).tolist() == [True, False, False, True]
    assert lax.top_k(x, 2)[1].tolist() == [2, 1]


def test_a_bitcast_packs_the_low_bits_first():
    packed = lax.bitcast_convert_type(np.array([[-1, 2], [3, -8]]).astype(INT4), np.uint8)
    assert packed.tolist() == [0x2F, 0x83]
    assert packed.view(INT4).tolist() == [-1, 2, 3, -8]

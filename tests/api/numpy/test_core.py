"""Creation, accuracy and methods in functrace.numpy, where a row of the table cannot tell."""

import numpy as np
import pytest
import scipy.special

import functrace as ft
import functrace.numpy as jnp
from functrace.core.tracing import Tracer


@pytest.mark.parametrize(
    "make",
    [
        lambda xp: xp.arange(7, -5, -3),
        lambda xp: xp.arange(3, 3),
        lambda xp: xp.arange(*np.array([0, 0.3, 0.1], np.float32)),
        lambda xp: xp.arange(-2.5, 3, dtype=int),
        lambda xp: xp.arange(0, 2**64, 2**62, dtype=xp.float32),
        lambda xp: xp.arange(1000, 1001, 0.001),
        lambda xp: xp.arange(2**40, 2**40 + 3, dtype=xp.int64),
        lambda xp: xp.linspace(0, 10, 11, dtype=int),
        lambda xp: xp.linspace(-1, 1j, 4, endpoint=False),
        lambda xp: xp.linspace(2, 3, 1),
        lambda xp: xp.geomspace(-1, -1000, 4),
        lambda xp: xp.eye(3, 4, -1),
        lambda xp: xp.identity(0),
        lambda xp: xp.tri(3, 4, 1),
        lambda xp: xp.indices((2, 3)),
        lambda xp: xp.fromfunction(lambda i, j: 10 * i + j, (2, 3)),
        lambda xp: xp.mgrid[1:4, 0:1:3j],
        lambda xp: xp.ogrid[:2, :3][1],
        lambda xp: xp.r_["1,2,0", [1, 2], 0:2],
        lambda xp: xp.frombuffer(np.arange(3.0).tobytes(), offset=8),
        lambda xp: xp.fromiter(range(3), int),
        lambda xp: xp.array([np.arange(2), [2.5, True]], ndmin=3),
        lambda xp: xp.array([[], []]),
        lambda xp: xp.extract(xp.eye(3), xp.arange(9)),
        lambda xp: xp.where(xp.eye(2))[1],
        lambda xp: xp.bitwise_xor.accumulate(xp.arange(6)),
        lambda xp: xp.bitwise_and.reduce(
            xp.array([7, 14], xp.uint8), where=xp.array([True, False])
        ),
        lambda xp: xp.logical_or.reduce(xp.eye(2, 3), None),
    ],
)
def test_values_without_operands(make):
    found, expected = np.asarray(make(jnp)), make(np)
    np.testing.assert_array_equal(found, expected.astype(found.dtype), strict=True)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: jnp.array([[1], [2, 3]]), ValueError, "differ in length"),
        (lambda: jnp.array([1, None]), TypeError, "array of numbers"),
        (lambda: jnp.array([2**31]), OverflowError, "int32"),
        (lambda: jnp.sin([1.0]), TypeError, "asarray"),
        (lambda: jnp.zeros(2.0), TypeError, "`shape` must be an integer"),
        (lambda: jnp.zeros(-1), TypeError, "negative"),
        (lambda: ft.jit(jnp.zeros)(3), TypeError, "`shape` needs the value"),
        (lambda: jnp.ones(3).sum(1), ValueError, "axis 1 is out of bounds"),
        (lambda: jnp.ones(3).sum(out=np.zeros(())), NotImplementedError, "`out`"),
        (lambda: jnp.ones(3).max(where=True), ValueError, "`initial`"),
        (lambda: jnp.put(jnp.ones(3), 0, 1), ValueError, "inplace=False"),
        (lambda: list(jnp.ones(())), TypeError, "iterated"),
    ],
)
def test_bad_arguments(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


def test_an_array_does_not_alias_its_source():
    source = np.zeros(3, np.float32)
    made = [jnp.asarray(source), jnp.array([source]), jnp.reshape(source, 3), jnp.full(3, source)]
    source += 1
    assert not any(x.any() for x in made)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    x = jnp.full((2**16, 2), 3, dtype).at[::2].set(1)
    assert x.mean(0).tolist() == [2, 2]
    assert x.var(0).tolist() == [1, 1]
    assert x[:4096].cumsum(0)[-1].tolist() == [8192, 8192]


def test_logaddexp_derivatives_at_ties_tails_and_infinities():
    softplus = lambda x: jnp.logaddexp(x, 0.0)
    x = np.float32([-np.inf, -80, -20, 0, 20, 200, np.inf])
    slope = scipy.special.expit(x.astype(float))
    curvature = (slope * scipy.special.expit(-x.astype(float))).astype(np.float32)
    np.testing.assert_allclose(ft.vmap(ft.grad(softplus))(x), slope, 1e-6, 0)
    np.testing.assert_allclose(ft.vmap(ft.grad(ft.grad(softplus)))(x), curvature, 1e-6, 0)
    assert np.isfinite(ft.grad(jnp.logaddexp, (0, 1))(-np.inf, -np.inf)).all()


def test_sinc_derivative_near_zero():
    x = np.float32([0, 1e-6, 1e-3, 0.1, 0.31, 0.33, 2.2])
    expected = -np.pi * scipy.special.spherical_jn(1, np.pi * x.astype(float))
    np.testing.assert_allclose(ft.vmap(ft.grad(jnp.sinc))(x), expected, 2e-6)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_hypot_keeps_its_range(scale):
    value, slopes = ft.value_and_grad(jnp.hypot, (0, 1))(3 * scale, -4 * scale)
    np.testing.assert_allclose([value, *slopes], [5 * scale, 0.6, -0.8], 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_ldexp_and_frexp_are_exact_over_the_whole_range(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    x = np.frombuffer(rng.bytes(2000 * info.dtype.itemsize), dtype)
    x = np.append(x[np.isfinite(x)], [info.smallest_subnormal, info.max, dtype(0)])
    shifts = rng.integers(-2 * info.maxexp - 60, 2 * info.maxexp + 60, x.size, np.int32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(jnp.ldexp(jnp.asarray(x, dtype), shifts), np.ldexp(x, shifts))
    np.testing.assert_array_equal(jnp.frexp(jnp.asarray(x, dtype)), np.frexp(x))


def test_gcd_of_the_slowest_pair():
    assert jnp.gcd(1134903170, 1836311903) == 1  # the last Fibonacci numbers that fit


def test_masked_variance_has_no_nan_in_its_gradient():
    x = jnp.array([1.0, np.nan, 3.0])
    assert ft.grad(lambda x: jnp.var(x, where=x == x))(x).tolist() == [-1, 0, 1]


def test_stacked_matrices_times_one_matrix_is_one_flat_product():
    equations = ft.make_jaxpr(jnp.matmul)(np.ones((2, 3, 4)), np.ones((4, 5))).equations
    (product,) = [e for e in equations if e.primitive.name == "matmul"]
    assert [x.type.shape for x in product.operands] == [(6, 4), (4, 5)]


def test_preferred_element_type_widens_before_summing():
    x = jnp.full(100, 100, jnp.int8)
    assert jnp.dot(x, x, preferred_element_type=jnp.int32) == 10**6


def test_frompyfunc():
    digits = jnp.frompyfunc(lambda total, digit: 10 * total + digit, 2, 1, identity=0)
    x = jnp.array([1, 2, 3])
    assert digits(x, 7).tolist() == [17, 27, 37]
    assert digits.accumulate(x).tolist() == [1, 12, 123]
    assert digits.reduce(x, where=x != 2) == 13
    assert digits.at(x, jnp.array([0, 0]), jnp.array([4, 5]), inplace=False).tolist() == [145, 2, 3]


@pytest.mark.parametrize("source", ["uint8", "int16", "float32", "complex64", "float64", "bool"])
@pytest.mark.parametrize("target", ["int8", "uint16", "int32", "uint64", "complex64"])
def test_view(source, target):
    values = np.arange(16).reshape(2, 8).astype(source)
    found = jnp.asarray(values, source).view(target)
    np.testing.assert_array_equal(found, values.view(target), strict=True)


def test_methods():
    values = np.float32([[3, 1, 2], [6, 5, 4]])
    for use in (
        lambda x: x.reshape(3, -1).T,
        lambda x: x[None].transpose(2, 0, 1).mT,
        lambda x: x.flatten("F").argsort(),
        lambda x: x.compress([True, False, True], 1),
        lambda x: x.clip(2, 5).dot(x.T).trace(),
        lambda x: values.T @ x,
        lambda x: np.float32(2) * x.astype("int8").imag,
        lambda x: sum(a * b for a, b, _ in x),
    ):
        np.testing.assert_array_equal(use(jnp.asarray(values)), use(values))
        assert isinstance(use(jnp.asarray(values)), ft.Array)
    assert 5 in jnp.asarray(values)
    assert round(jnp.float32(2.5)) == 2


def test_tracers_have_every_method():
    assert not set(Tracer.__slots__) & set(dir(ft.Array))
    assert ft.jit(lambda x: x.var() + x.trace())(jnp.eye(2)) == 2.25


def test_iscomplexobj_takes_a_scalar_type():
    assert jnp.iscomplexobj(jnp.complex64) and not jnp.iscomplexobj(jnp.float32)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floored_division_has_numpys_zeros_and_infinities(dtype):
    sizes = np.array([0, 0.1, 1, 3, 6, 187.5, 2047, np.inf, np.nan], dtype)
    x, y = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    with np.errstate(all="ignore"):
        expected = np.array(np.divmod(x, y))
    for function in divmod, ft.jit(divmod):
        found = np.array(function(jnp.array(x, dtype), jnp.array(y, dtype)))
        np.testing.assert_array_equal(found, expected)
        assert (np.signbit(found) == np.signbit(expected))[expected == 0].all()


def test_a_remainder_of_zero_keeps_its_slopes():
    for x, y in (6.0, 3.0), (-6.0, 3.0), (6.0, -3.0), (-6.0, -3.0), (7.0, -3.0):
        assert ft.grad(jnp.remainder, (0, 1))(x, y) == (1, -(x // y))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("exponent", [257, -2049, 2**24 + 1])
def test_a_large_odd_power_keeps_its_sign(dtype, exponent):
    x = np.array([-1, 1, -0.0, -np.inf])
    with np.errstate(divide="ignore"):
        expected = x**exponent
    np.testing.assert_array_equal((jnp.asarray(x, dtype) ** exponent).astype(float), expected)

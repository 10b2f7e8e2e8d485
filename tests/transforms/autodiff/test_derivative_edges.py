"""Derivatives at zeros, in tails and at extreme scales, against differences in 250 digits."""

import functools
import itertools
import math

import numpy as np
import pytest

import functrace as ft
import functrace.numpy as jnp
from functrace import lax, nn
from functrace.scipy import special

mp = pytest.importorskip("mpmath").mp.clone()
mp.dps = 250
STEP, LARGEST = mp.mpf(10) ** -70, float(np.finfo(np.float32).max)

_SAME_NAME = "sqrt exp expm1 log log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh"
UNARY = {name: (getattr(jnp, name), getattr(mp, name)) for name in _SAME_NAME.split()}
UNARY |= {
    "atanh": (lax.atanh, mp.atanh),
    "erf": (lax.erf, mp.erf),
    "erfc": (lax.erfc, mp.erfc),
    "exp2": (jnp.exp2, lambda x: 2**x),
    "log2": (jnp.log2, lambda x: mp.log(x, 2)),
    "cbrt": (jnp.cbrt, lambda x: mp.sign(x) * mp.cbrt(abs(x)) if x else mp.nan),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x)),
    "sigmoid": (nn.sigmoid, mp.sigmoid),
    "softplus": (nn.softplus, lambda x: mp.log1p(mp.exp(x))),
    "log_sigmoid": (nn.log_sigmoid, lambda x: -mp.log1p(mp.exp(-x))),
    "silu": (nn.silu, lambda x: x * mp.sigmoid(x)),
    "gelu": (nn.gelu, lambda x: x * mp.sigmoid(mp.sqrt(8 / mp.pi) * (x + 0.044715 * x**3))),
    "logit": (special.logit, lambda x: mp.log(x / (1 - x))),
    **{f"power {n}": (lambda x, n=n: x**n,) * 2 for n in (3, -1, -2, 2.5)},
}
BINARY = {
    "divide": (lambda x, y: x / y,) * 2,
    "power": (lambda x, y: x**y,) * 2,
    "atan2": (jnp.arctan2, mp.atan2),
    "hypot": (jnp.hypot, mp.hypot),
    "modulus": (lambda x, y: abs(lax.complex(x, y)), mp.hypot),
    "logaddexp": (jnp.logaddexp, lambda x, y: mp.log(mp.exp(x) + mp.exp(y))),
    "xlogy": (special.xlogy, lambda x, y: x * mp.log(y)),
}
SIZES = [1e-30, 1e-9, 1e-4, 0.2, 0.5, 1 - 2**-20, 1 + 2**-20, 3, 9, 20, 50, 80, 1e4, 1e18, 1e37]
POINTS = np.array([0, *SIZES, *(-x for x in SIZES)], np.float32)


def exact_derivative(function, x, order):
    """NaN where there is none to check: off the real line, at a pole, or beyond float32."""
    try:
        low, middle, high = values = [function(mp.mpf(float(x)) + k * STEP) for k in (-1, 0, 1)]
    except (ZeroDivisionError, OverflowError):
        return math.nan
    if not all(isinstance(value, mp.mpf) and abs(value) < LARGEST for value in values):
        return math.nan
    slope = (high - low) / (2 * STEP) if order == 1 else (low - 2 * middle + high) / STEP**2
    return float(slope) if abs(slope) < LARGEST else math.nan


def assert_close(found, expected):
    known = ~np.isnan(expected)
    assert known.sum() >= 5
    np.testing.assert_allclose(np.asarray(found)[known], np.array(expected)[known], 1e-4, 1e-37)


def forward(function):
    return lambda x: ft.jvp(function, (x,), (jnp.ones_like(x),))[1]


def backward(function):
    return ft.grad(lambda x: function(x).sum())


@pytest.mark.parametrize("name", UNARY)
def test_first_and_second_derivatives_keep_their_relative_accuracy(name):
    function, oracle = UNARY[name]
    first, second = ([exact_derivative(oracle, x, order) for x in POINTS] for order in (1, 2))
    for mode in forward, backward:
        assert_close(mode(function)(POINTS), first)
        assert_close(mode(mode(function))(POINTS), second)
    assert_close(ft.jit(backward(function))(POINTS), first)


@pytest.mark.parametrize("name", BINARY)
def test_partial_derivatives_keep_their_relative_accuracy(name):
    function, oracle = BINARY[name]
    scales = np.array([0, 1e-30, -1e-18, 0.5, 2, -3, 40, 1e18, 1e30], np.float32)
    x, y = np.array(list(itertools.product(scales, repeat=2))).T
    found = ft.grad(lambda x, y: function(x, y).sum(), (0, 1))(x, y)
    for slopes, order, (varied, fixed) in zip(found, (1, -1), [(x, y), (y, x)]):
        partial = lambda other, own, order=order: oracle(*(own, mp.mpf(float(other)))[::order])
        lines = (functools.partial(partial, other) for other in fixed)
        assert_close(slopes, list(map(exact_derivative, lines, varied, itertools.repeat(1))))


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        *((f, [0, 0]) for f in (jnp.tanh, jnp.arctan, jnp.arcsinh, lax.erf, nn.sigmoid)),
        *((f, [0, 1]) for f in (nn.softplus, nn.relu, nn.elu)),
        (jnp.expm1, [0, math.inf]),
    ],
)
def test_slopes_at_infinity(function, slopes):
    for derivative in forward(function), backward(function), ft.jit(backward(function)):
        assert derivative(jnp.array([-math.inf, math.inf])).tolist() == slopes


def test_the_complex_slope_of_tanh_vanishes_in_its_tails():
    z = np.array([200 + 1j, -200 + 1j, 12 - 2j], np.complex64)
    expected = [complex(mp.sech(complex(x)) ** 2) for x in z]
    np.testing.assert_allclose(ft.jit(forward(jnp.tanh))(z), expected, 1e-5, 1e-37)

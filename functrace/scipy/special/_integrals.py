"""The exponential, sine, cosine and dilogarithm integrals.

Each is a power series near its singular point and a continued fraction or asymptotic series away
from it. Derivatives are those of the expansions, but for E_n, whose slope is -E_(n-1).
"""

import math
from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.primitives.special import bernoulli_number, either, polynomial
from functrace.scipy.special._logarithms import xlogy
from functrace.scipy.special._support import as_count, in_double, power_series
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["exp1", "expi", "expn", "sici", "spence"]

_DEPTH = 60
_HUGE = 1e100  # stands for infinity, where the limit has long been reached


def _expn_fraction(n: Array | int, z: Array) -> Array:
    """E_n(z) for |z| >= 2, off the negative axis (DLMF 8.19.17, contracted)."""

    def level(rest: Array, k: Array) -> tuple[Array, None]:
        return z + n + 2 * (k - 1) - k * (n + k - 1) / rest, None

    levels = jnp.arange(1, _DEPTH, dtype=z.real.dtype)
    return jnp.exp(-z) / lax.scan(level, z + n + 2 * _DEPTH, levels, reverse=True)[0]


def _expn_series(n: Array, x: Array) -> Array:
    """E_n(x) for 0 < x <= 2 (DLMF 8.19.8)."""
    k = jnp.arange(28, dtype=x.dtype)
    gap = k - n[..., None] + 1
    weights = jnp.where(gap == 0, (lax.digamma(n) - jnp.log(x))[..., None], -1 / gap)
    return ((1 - 2 * (k % 2)) * x[..., None] ** k * jnp.exp(-lax.lgamma(k + 1)) * weights).sum(-1)


@custom_jvp
def _expn(n: Array, x: Array) -> Array:
    order = jnp.maximum(n, 1)
    safe = jnp.where(x == 0, 1, jnp.minimum(x, _HUGE))
    near, far = lambda x: _expn_series(order, x), lambda x: _expn_fraction(order, x)
    result = jnp.where(n == 0, jnp.exp(-safe) / safe, either(safe < 2, safe, near, far, 2))
    result = jnp.where(x == 0, 1 / (order - 1), result)
    return jnp.where((n < 0) | (n != jnp.floor(n)) | (x < 0), math.nan, result)


@_expn.defjvp
def _expn_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    n, x = primals
    first = n == 0  # E_(-1) is E_0 * (1 + 1 / x)
    lower = _expn(jnp.where(first, n, n - 1), x) * (1 + first / jnp.where(first, x, 1))
    return _expn(n, x), -lower * tangents[1]


@in_double
def _expn_in_double(n: Array, x: Array) -> Array:
    return _expn(lax.stop_gradient(n), x)


def expn(n: ArrayLike, x: ArrayLike) -> Array:
    """The integral of exp(-x * t) / t**n over t > 1, for whole n >= 0."""
    return _expn_in_double(as_count(n), x)


@in_double
def exp1(x: Array) -> Array:
    """The integral of exp(-t) / t over t > x."""
    return expn(1, x)


@in_double
def expi(x: Array) -> Array:
    """The principal value of the integral of exp(t) / t over t < x."""

    def series(x: Array) -> Array:
        coefficients = [1 / (k * math.factorial(k)) for k in range(1, 120)]
        return np.euler_gamma + jnp.log(abs(x)) + x * power_series(x, coefficients)

    def asymptotic(x: Array) -> Array:
        half = jnp.exp(x / 2)
        return half / x * power_series(1 / x, [float(math.factorial(k)) for k in range(36)]) * half

    x = jnp.clip(x, -_HUGE, _HUGE)
    rest = lambda x: either(x < 42, x, series, asymptotic, 42)
    return either(x < -2, x, lambda x: -_expn_fraction(1, -x), rest, -2)


@in_double
def sici(x: Array) -> tuple[Array, Array]:
    """The integral of sin(t) / t from 0 to x, and that of -cos(t) / t beyond |x|."""
    small = abs(x) < 4
    near, far = jnp.where(small, x, 1), jnp.where(small, 4, jnp.minimum(abs(x), _HUGE))
    terms = [1 / (k * math.factorial(k)) for k in range(1, 36)]
    square, tail = -near * near, _expn_fraction(1, 1j * far)
    sine = near * polynomial(square, terms[::2])
    cosine = np.euler_gamma + jnp.log(abs(near)) + square * polynomial(square, terms[1::2])
    sine = jnp.where(small, sine, jnp.sign(x) * (math.pi / 2 + tail.imag))
    return sine, jnp.where(small, cosine, jnp.where(abs(x) == math.inf, 0, -tail.real))


@in_double
def spence(x: Array) -> Array:
    """The integral of log(t) / (1 - t) from 1 to x, for x >= 0."""
    large = x > 2
    y = jnp.where(large, 1 / jnp.where(large, x, 1), x)
    small = y < 0.5
    u = either(small, y, lambda y: -jnp.log1p(-y), lambda y: -jnp.log(y), 0.5)
    coefficients = [float(bernoulli_number(n) / math.factorial(n + 1)) for n in range(0, 20, 2)]
    series = u * polynomial(u * u, coefficients) - u * u / 4
    result = jnp.where(small, math.pi**2 / 6 + xlogy(u, y) - series, series)
    return jnp.where(large, -result - jnp.log(jnp.where(large, x, 1)) ** 2 / 2, result)

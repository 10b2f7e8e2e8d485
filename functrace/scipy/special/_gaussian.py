"""The error function, the normal distribution, and other integrals of a Gaussian."""

import functools
import math
from typing import Any

import numpy as np

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._elementwise import inexact
from functrace.primitives import elementary, special
from functrace.primitives.elementary import widening_halves
from functrace.primitives.operators import cast
from functrace.primitives.special import ROOT_PI, either, polynomial
from functrace.scipy.special._support import in_double, power_series

__all__ = [
    "dawsn",
    "erf",
    "erfc",
    "erfcx",
    "fresnel",
    "log_ndtr",
    "ndtr",
    "ndtri",
    "owens_t",
    "wofz",
]

_ROOT_HALF = math.sqrt(0.5)


def erf(x: ArrayLike) -> Array:
    """The error function: 2 / sqrt(pi) times the integral of exp(-t²) from 0 to x."""
    return elementary.erf(*inexact(x))


def erfc(x: ArrayLike) -> Array:
    """1 - erf(x), accurate when it is small."""
    return elementary.erfc(*inexact(x))


def erfcx(x: ArrayLike) -> Array:
    """exp(x**2) * erfc(x), which does not underflow."""
    return special.erfcx(*inexact(x))


def ndtr(x: ArrayLike) -> Array:
    """The probability that a standard normal variate is below x."""
    return widening_halves(lambda x: 0.5 * erfc(-_ROOT_HALF * x))(*inexact(x))


def ndtri(p: ArrayLike) -> Array:
    """The quantile of the standard normal distribution at `p`: the inverse of `ndtr`."""
    return special.ndtri(*inexact(p))


@widening_halves
def _log_ndtr(x: Array) -> Array:
    lower = lambda x: jnp.log(0.5 * erfcx(-_ROOT_HALF * x)) - 0.5 * x * x
    return either(x < -1, x, lower, lambda x: jnp.log1p(-ndtr(-x)), -1)


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """log(ndtr(x)). Both tails have full precision, whatever `series_order` asks for."""
    return _log_ndtr(*inexact(x))


@functools.cache
def _weideman_series(terms: int = 48) -> tuple[float, list[float]]:
    """The scale and coefficients of Weideman's rational expansion of Faddeeva's function (1994)."""
    scale, angles = math.sqrt(terms * _ROOT_HALF), np.arange(1 - 2 * terms, 2 * terms) / (2 * terms)
    t = scale * np.tan(np.pi * angles / 2)
    waves = np.cos(np.pi * np.outer(np.arange(1, terms + 1), angles))
    return scale, (waves @ (np.exp(-t * t) * (scale**2 + t * t)) / (4 * terms)).tolist()


def _faddeeva_above(z: Array) -> Array:
    scale, coefficients = _weideman_series()
    inverse = 1 / (scale - 1j * z)
    series = power_series((scale + 1j * z) * inverse, coefficients)
    return (2 * series * inverse + 1 / ROOT_PI) * inverse


@functools.partial(in_double, real=False)
def wofz(z: Array) -> Array:
    """Faddeeva's function, exp(-z**2) * erfc(-1j * z)."""
    z = z.astype(dtypes.complex128)
    below = z.imag < 0
    mirrored = _faddeeva_above(jnp.where(below, -z, z))
    result = jnp.where(below, 2 * jnp.exp(-(jnp.where(below, z, 0) ** 2)) - mirrored, mirrored)
    return jnp.where(jnp.isinf(z) & ~below, 0, result)


@in_double
def dawsn(x: Array) -> Array:
    """Dawson's integral: exp(-x**2) times the integral of exp(t**2) from 0 to x."""
    return ROOT_PI / 2 * wofz(x).imag


@in_double
def fresnel(x: Array) -> tuple[Array, Array]:
    """The integrals of sin(pi * t**2 / 2) and of cos(pi * t**2 / 2) from 0 to x."""

    def near(x: Array) -> Array:
        coefficients = [1 / (math.factorial(k) * (2 * k + 1)) for k in range(24)]
        return x * polynomial(0.5j * math.pi * x * x, coefficients)

    def far(x: Array) -> Array:
        size = jnp.minimum(abs(x), 1e100)
        rest = jnp.exp(0.5j * math.pi * size * size) * wofz((0.5 + 0.5j) * ROOT_PI * size)
        return jnp.sign(x) * (0.5 + 0.5j) * (1 - rest)

    both = either(abs(x) < 1, x, near, far, 1)
    return both.imag, both.real


@functools.cache
def _legendre_rule() -> Any:
    nodes, weights = np.polynomial.legendre.leggauss(32)
    return (nodes + 1) / 2, weights / 2


def _owens_integral(h: Array, a: Array) -> Array:
    """Owen's T for h >= 0 and 0 <= a <= 1. The integrand is negligible past t = 9 / h."""
    nodes, weights = (cast(table, h.dtype) for table in _legendre_rule())
    end = jnp.where(a * h > 9, 9 / jnp.maximum(h, 9), a)
    spread = 1 + (end[..., None] * nodes) ** 2
    return end * (weights * jnp.exp(-0.5 * h[..., None] ** 2 * spread) / spread).sum(-1) / math.tau


@in_double
def owens_t(h: Array, a: Array) -> Array:
    """The integral of exp(-h**2 * (1 + t**2) / 2) / (2 * pi * (1 + t**2)) from 0 to a."""
    h, slope = abs(h), abs(a)
    steep = slope > 1
    other = jnp.where((h == 0) & (slope == math.inf), 0, slope) * h
    inverse = 1 / jnp.where(steep, slope, 1)
    part = _owens_integral(jnp.where(steep, other, h), jnp.where(steep, inverse, slope))
    p, q = ndtr(-h), ndtr(-other)
    result = jnp.where(steep, 0.5 * (p + q) - p * q - part, part)
    return jnp.where(a < 0, -result, result)

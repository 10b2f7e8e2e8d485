"""Pointwise primitives for the gamma family, normal quantiles and scaled Bessel functions.

Eagerly these come from SciPy. The compiler knows `lgamma`; the others decompose into series whose
length suits the precision.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import FLOATING
from functrace.core.primitive import Primitive, Rule
from functrace.core.types import broadcast_shapes
from functrace.primitives.elementary import (
    erf,
    erfc,
    exp,
    log,
    log1p,
    sin,
    special,
    sqrt,
    tan,
    widening_halves,
)
from functrace.primitives.movement import broadcast_to, reshaped, slice_axis, stacked
from functrace.primitives.operators import where
from functrace.primitives.pointwise import MATH_COST, floor, like, pointwise, rem, round_, sign

ROOT_PI = math.sqrt(math.pi)
Function = Callable[[Array], Array]


def polynomial(x: Any, coefficients: Sequence[Any]) -> Any:
    """The sum of coefficients[k] * x**k, by Horner's rule."""
    return functools.reduce(lambda total, c: total * x + c, reversed(coefficients))


@functools.cache
def bernoulli_number(n: int) -> Fraction:
    """B_n, with B_1 = -1/2."""
    if n == 0 or n % 2 and n > 1:
        return Fraction(n == 0)
    return -sum((math.comb(n + 1, k) * bernoulli_number(k) for k in range(n)), Fraction()) / (n + 1)


def by_precision(x: Array, single: Any, double: Any) -> Any:
    return double if x.dtype == dtypes.float64 else single


def _times_logarithm(logarithm: Primitive, pole: float, x: Array, y: Array) -> Array:
    """x * logarithm(y), and 0 where x is 0, unless y is NaN."""
    # Only a y that would spoil the product is replaced, so the slope in x is right at x = 0.
    spoils = (x == 0) & ((y <= pole) | (y == math.inf))
    return x * logarithm(where(spoils, pole + 1, y))


xlogy = functools.partial(_times_logarithm, log, 0)
xlog1py = functools.partial(_times_logarithm, log1p, -1)


def log_of_total(logarithm: Function, total: Array) -> Array:
    """logarithm(total), with no slope at 0: an empty sum must not put 0 / 0 into a gradient."""
    empty = total == 0
    return where(empty, -math.inf, logarithm(where(empty, 1, total)))


def either(condition: Array, x: Array, first: Function, second: Function, safe: float) -> Array:
    """first(x) where `condition` holds, else second(x). Both must be smooth at `safe`.

    The branch not taken sees `safe`, so that it cannot put a NaN into the gradient.
    """
    return where(condition, first(where(condition, x, safe)), second(where(condition, safe, x)))


def _unary(name: str, impl: Rule, slope: Rule, decompose: Rule) -> Primitive:
    jvp = lambda t, out, x: t * slope(out, x)
    return pointwise(name, FLOATING, impl, [jvp], decompose=widening_halves(decompose))


def _lgamma_impl(xp: Any, x: Any) -> Any:
    return xp.where(xp.isinf(x), abs(x), special("gammaln")(xp, x))


lgamma = pointwise(
    "lgamma", FLOATING, _lgamma_impl, [lambda t, out, x: t * digamma(x)], cost=MATH_COST
)


def _stirling_plan(x: Array) -> tuple[int, range]:
    """How many steps take an argument to where Stirling's series holds, and that series' orders."""
    steps, terms = by_precision(x, (5, 4), (10, 8))
    return steps, range(2, 2 * terms + 1, 2)


def _digamma(x: Array) -> Array:
    steps, orders = _stirling_plan(x)
    z = where(x < 0, 1 - x, x)
    far = z + steps
    inverse = 1 / far
    series = polynomial(inverse**2, [float(bernoulli_number(n) / n) for n in orders])
    result = log(far) - inverse * (0.5 + inverse * series)
    for step in reversed(range(steps)):
        result = result - 1 / (z + step)
    fraction = x - round_(x)
    reflected = where(fraction == 0, math.nan, result - math.pi / tan(math.pi * fraction))
    return where(x < 0, reflected, where(x == 0, -1 / x, result))


def _zeta_of_positive(s: Array | int, q: Array, unit: Array | int = 1) -> Array:
    """The first terms of the sum, then the Euler-Maclaurin formula for the rest."""
    steps, orders = _stirling_plan(q)
    far = q + steps
    # Beyond this the rest is nothing beside the first term, and its series could overflow.
    bounded = s if isinstance(s, int) else where(s > 100 * far, 100 * far, s)
    factor = bounded / far
    series: Any = 0.5
    for n in orders:
        series = series + float(bernoulli_number(n) / math.factorial(n)) * factor
        factor = factor * ((bounded + n - 1) / far) * ((bounded + n) / far)
    result = (far / unit) ** (1 - s) * unit * (1 / (s - 1) + series / far)
    for step in reversed(range(steps)):
        result = result + ((q + step) / unit) ** -s
    return result


@widening_halves
def trigamma(x: Array) -> Array:
    """The derivative of digamma."""
    negative = x < 0
    result = _zeta_of_positive(2, where(negative, 1 - x, x))
    fraction = where(negative, where(x == -math.inf, 0, x - round_(x)), 0.5)
    return where(negative, (math.pi / sin(math.pi * fraction)) ** 2 - result, result)


digamma: Primitive = _unary("digamma", special("digamma"), lambda out, x: trigamma(x), _digamma)


@widening_halves
def zeta(s: Array, q: Array, unit: Array | int = 1) -> Array:
    """The sum of ((q + k) / unit)**-s over k >= 0, for s > 1. A negative q needs a whole s."""
    negative = q < 0
    whole = where(negative, floor(q), 0)
    # The terms with q + k < 0 are a difference of two sums of positive terms.
    starts = [q - whole, where(negative, 1 - (q - whole), 0.5), where(negative, 1 - q, 0.5)]
    shape = broadcast_shapes(s.shape, q.shape)
    sums = _zeta_of_positive(s, stacked([broadcast_to(start, shape) for start in starts]), unit)
    result, near, far = (reshaped(slice_axis(sums, 0, i, i + 1), shape) for i in range(3))
    parity = where(rem(s, like(s, 2)) == 0, like(s, 1), -1)
    result = where(negative, (result + parity * near) - parity * far, result)
    result = where(negative & (s != floor(s)), math.nan, result)
    pole = (s == 1) | (q <= 0) & (q == floor(q))
    return where(s < 1, math.nan, where(pole, math.inf, result))


def _erfc_root(tail: Array, centre: Array) -> Array:
    """The x >= 0 with erfc(x) = tail and erf(x) = centre. The smaller of the two is trusted."""
    # Abramowitz and Stegun 26.2.23 is within 5e-4, and each step of Halley's method cubes that.
    t = sqrt(2 * (math.log(2) - log(tail)))
    ratio = polynomial(t, [2.515517, 0.802853, 0.010328])
    ratio = ratio / polynomial(t, [1.0, 1.432788, 0.189269, 0.001308])
    x = where(centre < 0.01, centre * (ROOT_PI / 2), (t - ratio) / math.sqrt(2))
    for _ in range(by_precision(x, 1, 2)):
        half = exp(0.5 * x * x)  # its square overflows at the least `tail`
        step = where(centre < 0.5, erf(x) - centre, tail - erfc(x)) * half * half * (ROOT_PI / 2)
        x = x - step / (1 + x * step)
    return where(tail == 0, math.inf, x)


# Giles, "Approximating the erfinv function" (2010): the centre and the tails, in float32.
_CENTRE = [1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087]
_CENTRE += [-4.39150654e-06, -3.5233877e-06, 3.43273939e-07, 2.81022636e-08]
_TAILS = [2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773]
_TAILS += [-0.00367342844, 0.00134934322, 0.000100950558, -0.000200214257]
_CENTRE_ARRAYS = [np.array(c, np.float32) for c in _CENTRE]  # NumPy is slower with Python floats
_FEW = 128  # so many normal variates are likely to have none in the tails


def single_erf_inv(y: Any, log1p: Rule, sqrt: Rule, where: Rule) -> Any:
    """Rounding y * y moves the result by up to 60 ULP near 1, less than one step of y does.

    JAX's normal variates carry that rounding, so the eager form uses this formula too.
    """
    w = -log1p(-(y * y))
    factor = where(w < 5, polynomial(w - 2.5, _CENTRE), polynomial(sqrt(w) - 3, _TAILS))
    return y * where(w == math.inf, w, factor)


def _erf_inv_impl(xp: Any, y: Any) -> Any:
    if y.dtype == dtypes.float64:
        return special("erfinv")(xp, y)
    if xp is np and 0 < y.size <= _FEW and (w := -np.log1p(-(y * y))).max() < 5:
        return y * polynomial(w - 2.5, _CENTRE_ARRAYS)  # the same bits, with half of the calls
    return single_erf_inv(y, xp.log1p, xp.sqrt, xp.where)


def _erf_inv(y: Array) -> Array:
    if y.dtype == dtypes.float64:
        return sign(y) * _erfc_root(1 - abs(y), abs(y))
    return single_erf_inv(y, log1p, sqrt, where)


erf_inv = _unary("erf_inv", _erf_inv_impl, lambda out, y: (ROOT_PI / 2) * exp(out * out), _erf_inv)


def _ndtri(p: Array) -> Array:
    centre = 2 * p - 1
    return math.sqrt(2) * sign(centre) * _erfc_root(2 * where(p < 0.5, p, 1 - p), abs(centre))


# The quantile of the normal distribution. Through erf_inv it would lose the lower tail.
ndtri = _unary(
    "ndtri", special("ndtri"), lambda out, p: math.sqrt(2 * math.pi) * exp(0.5 * out * out), _ndtri
)


def _erfcx_excess(x: Array) -> tuple[Array, Array]:
    """Where the asymptotic series holds, and there sqrt(pi) * x * erfcx(x) - 1."""
    start, terms = by_precision(x, (4.5, 12), (7.0, 24))
    large = x > start
    u = -0.5 * (1 / where(large, x, start)) ** 2
    odd_products = [float(math.prod(range(1, 2 * k, 2))) for k in range(1, terms + 1)]
    return large, u * polynomial(u, odd_products)


def _erfcx(x: Array) -> Array:
    large, excess = _erfcx_excess(x)
    return where(large, (1 + excess) / ROOT_PI / x, exp(x * x) * erfc(x))


@widening_halves
def _erfcx_slope(out: Array, x: Array) -> Array:
    large, excess = _erfcx_excess(x)
    return (2 / ROOT_PI) * where(large, excess, ROOT_PI * x * out - 1)


erfcx = _unary("erfcx", special("erfcx"), _erfcx_slope, _erfcx)


def hankel_series(order: int, terms: int) -> list[float]:
    series = [1.0]
    for k in range(1, terms):
        series.append(series[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    return series


def hankel(size: Any, series: Sequence[float], sqrt: Rule) -> Any:
    return polynomial(1 / size, series) / (math.sqrt(2 * math.pi) * sqrt(size))


def _bessel_series(x: Array, order: int, terms: int) -> Array:
    """I_order(x) / (x / 2)**order."""
    rising = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(terms)]
    return polynomial(0.25 * x * x, rising)


def _bessel_plan(x: Array) -> tuple[float, int, int]:
    """Where Hankel's series takes over from the power series, and the length of each."""
    return by_precision(x, (9.0, 17, 12), (20.0, 37, 26))


def _scaled_bessel(x: Array, order: int) -> Array:
    """exp(-|x|) * I_order(x), from the power series near 0 and Hankel's series beyond."""
    start, near_terms, far_terms = _bessel_plan(x)
    size = abs(x)
    near = _bessel_series(x, order, near_terms) * exp(-size)
    far = hankel(size, hankel_series(order, far_terms), sqrt)
    if order:
        near, far = 0.5 * x * near, sign(x) * far
    return where(size < start, near, far)


@widening_halves
def _scaled_bessel_slope(out: Array, x: Array, *, order: int) -> Array:
    """Far from 0 the recurrence cancels, so there it is the slope of Hankel's series."""
    start, _, terms = _bessel_plan(x)
    if order:  # I_1(x) / x, whose own slope would cancel near 0
        series = lambda x: 0.5 * _bessel_series(x, 1, 9) * exp(-x * sign(x))
        near = bessel_i0e(x) - either(abs(x) < 0.5, x, series, lambda x: out / x, 0.5)
    else:
        near = bessel_i1e(x)
    size = where(abs(x) < start, start, abs(x))
    slopes = [-(k + 0.5) * c for k, c in enumerate(hankel_series(order, terms))]
    far = hankel(size, slopes, sqrt) / size
    return where(abs(x) < start, near - sign(x) * out, far if order else sign(x) * far)


def _scaled_bessel_primitive(order: int) -> Primitive:
    rules = functools.partial(_scaled_bessel_slope, order=order), lambda x: _scaled_bessel(x, order)
    return _unary(f"bessel_i{order}e", special(f"i{order}e"), *rules)


bessel_i0e, bessel_i1e = map(_scaled_bessel_primitive, (0, 1))


@widening_halves
def modified_bessel(x: Array, *, order: int) -> Array:
    """I_0 or I_1. Near 0 a series serves, as the kinks of the scaled form would spoil slopes."""

    def far(x: Array) -> Array:
        half = exp(abs(x) / 2)  # exp(|x|) overflows before the result does
        scaled = bessel_i1e(x) if order else bessel_i0e(x)
        return where(abs(x) == math.inf, x if order else abs(x), scaled * half * half)

    return either(abs(x) < 0.5, x, lambda x: (x / 2) ** order * _bessel_series(x, order, 9), far, 1)

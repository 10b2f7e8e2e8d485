"""Vectorizable versions of the rarer maths functions, built on those of `math.py`."""

import math
from collections.abc import Callable

import numpy as np

from functrace.core.dtypes import float32, float64, signed_like
from functrace.kernels.ir.scalar import Node, Op
from functrace.kernels.lowering.math import (
    HALF_PI,
    clamp,
    exp,
    expm1,
    exponential,
    fma,
    log,
    log1p,
    log_parts,
    nearest_multiple,
    patch,
    polynomial,
    sine_and_cosine,
    too_large_to_reduce,
    with_logarithm_limits,
)

# A minimax fit of erfc(a) exp(a**2) / t in t - 1/2, where t = 1 / (1 + a / 2).
_ERFC_32 = [0.51079136, 0.68716097, 0.5589392, 0.1457409, -0.17186803, -0.103000216]
_ERFC_32 += [0.09532813, 0.04832259, -0.059093706]
_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]


def with_sign_of(size: Node, x: Node) -> Node:
    integers = signed_like(x.dtype)
    return (size.bits_as(integers) | x.bits_as(integers) & np.iinfo(integers).min).bits_as(x.dtype)


def exp2(x: Node) -> Node:
    limits = (-152, 129) if x.dtype == float32 else (-1077, 1025)
    return exponential(clamp(x, *limits), [1.0], math.log(2))


def log2(x: Node) -> Node:
    """The exponent is added last, so powers of two are exact."""
    exponent, rest = log_parts(x)
    return with_logarithm_limits(x, fma(rest, 1 / math.log(2), exponent))


def log10(x: Node) -> Node:
    """In float32, through float64 so that powers of ten are exact."""
    return (log(x.to(float64)) * (1 / math.log(10))).to(float32)


def tan(x: Node) -> Node:
    k, r = nearest_multiple(x, HALF_PI[x.dtype])
    (sine, cosine), odd = sine_and_cosine(r), (k & 1).differs(0)
    y = odd.choose(-cosine, sine) / odd.choose(sine, cosine)
    return patch("tan", too_large_to_reduce(x), x.equals(0).choose(x, y), x)


def sinh(x: Node) -> Node:
    grown = expm1(abs(x).at_most(80))
    size = (grown + grown / (grown + 1)) * 0.5
    return patch("sinh", abs(x) > 80, with_sign_of(size, x), x)


def cosh(x: Node) -> Node:
    grown = exp(abs(x))
    return patch("cosh", abs(x) > 80, fma(grown, 0.5, 0.5 / grown), x)


def asinh(x: Node) -> Node:
    a = abs(x)
    size = log1p(a + a * a / (fma(a, a, 1).unary(Op.SQRT) + 1))
    return patch("asinh", a > 1e18, with_sign_of(size, x), x)


def acosh(x: Node) -> Node:
    t = x - 1
    return patch("acosh", (x > 1e18) | (x < 1), log1p(t + fma(t, t, t + t).unary(Op.SQRT)), x)


def atanh(x: Node) -> Node:
    a = abs(x)
    return patch("atanh", a > 1, with_sign_of(log1p((a + a) / (1 - a)) * 0.5, x), x)


def _angle(y: Node, x: Node) -> Node:
    """atan2 of two finite sizes, not both zero. One division reduces it to within pi / 8."""
    steep = y > x
    small, large = steep.choose(x, y), steep.choose(y, x)
    rotated = small > large * math.tan(math.pi / 8)
    t = rotated.choose(small - large, small) / rotated.choose(small + large, large)
    terms = range(1, 10 if x.dtype == float32 else 21)
    angle = fma(t * t * t, polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in terms]), t)
    high, low, _ = HALF_PI[x.dtype]
    angle = rotated.choose(angle + low / 2 + high / 2, angle)
    return steep.choose(low - angle + high, angle)


def whole_angle(y: Node, x: Node) -> Node:
    angle, (high, low, _) = _angle(abs(y), abs(x)), HALF_PI[x.dtype]
    return (x < 0).choose(2 * low - angle + 2 * high, angle)


def atan(x: Node) -> Node:
    return with_sign_of(_angle(abs(x).at_most(1e30), x.graph.const(1, x.dtype)), x)


def atan2(y: Node, x: Node) -> Node:
    size = abs(x) + abs(y)
    ordinary = (size > 0) & (size < math.inf)
    return patch("atan2", ~ordinary, with_sign_of(whole_angle(y, x), y), y, x)


def _other_side(x: Node) -> Node:
    return fma(-x, x, 1).unary(Op.SQRT)


def asin(x: Node) -> Node:
    return with_sign_of(_angle(abs(x), _other_side(x)), x)


def acos(x: Node) -> Node:
    return whole_angle(_other_side(x), x)


def fmod(x: Node, y: Node) -> Node:
    """Exact. Rounding may leave the quotient one too great, which shows as a negative remainder."""
    a, b = abs(x), abs(y)
    rest = fma(-(a / b).unary(Op.FLOOR), b, a)
    ordinary = (a / b < 2.0 ** np.finfo(x.dtype).nmant) & (b < math.inf)
    return patch("fmod", ~ordinary, with_sign_of((rest < 0).choose(rest + b, rest), x), x, y)


def erfc(x: Node) -> Node:
    a = abs(x).at_most(10.1)
    t, square = 2 / (a + 2), a * a
    factor = t * polynomial(t - 0.5, _ERFC_32)
    tail = fma(factor, fma(-a, a, square), factor) * exp(-square)  # less the rounding of a * a
    return (x < 0).choose(2 - tail, x.equals(0).choose(1, tail))


def wide_lgamma(x: Node) -> Node:
    """For a float32 that is now a float64: Stirling's series at x + 8, and then the recurrence."""
    z, product = x + 8, math.prod((x + k for k in range(1, 8)), start=x)
    inverse = 1 / z
    series = fma(inverse, polynomial(inverse * inverse, _STIRLING), math.log(2 * math.pi) / 2)
    return fma(z - 0.5, log(z), -z) + series - log(product)


def lgamma(x: Node) -> Node:
    y = wide_lgamma(x.to(float64)).to(float32)
    return patch("lgamma", ~((x > 0) & (x < 1e30)), (x.equals(1) | x.equals(2)).choose(0, y), x)


_FOR_BOTH: list[Callable[..., Node]] = [exp2, log2, tan, sinh, cosh, asinh, acosh, atanh]
_FOR_BOTH += [atan, atan2, asin, acos, fmod]
FUNCTIONS = {(f.__name__, dtype): f for f in _FOR_BOTH for dtype in (float32, float64)}
FUNCTIONS |= {(f.__name__, float32): f for f in (log10, erfc, lgamma)}

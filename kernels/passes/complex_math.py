"""Complex arithmetic and elementary functions, in terms of real primitives.

Branch cuts follow C99, so the sign of a zero picks the side. Intermediate values are scaled so
that they overflow or vanish only when the result does. The inverse functions follow Kahan,
"Branch Cuts for Complex Elementary Functions" (1987).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Primitive
from functrace.primitives import elementary as real
from functrace.primitives import pointwise as ops
from functrace.primitives.operators import where


class Parts(NamedTuple):
    """A complex array. `packed` is the same with a trailing axis of 2, if that exists already."""

    re: Array
    im: Array
    packed: Array | None = None

    def map(self, function: Callable[[Array], Array]) -> "Parts":
        return Parts(function(self.re), function(self.im))


def choose(condition: Array, z: Parts, w: Parts) -> Parts:
    return Parts(ops.select(condition, z.re, w.re), ops.select(condition, z.im, w.im))


def _constant(z: Parts, re: float, im: float) -> Parts:
    return Parts(ops.like(z.re, re), ops.like(z.re, im))


def _times_sign_of(x: Array, source: Array) -> Array:
    return ops.select(ops.bitcast(source, dtype=dtypes.signed_like(source.dtype)) < 0, -x, x)


def _scaled(x: Array, factor: Array) -> Array:
    """x * factor, where a zero x stays zero although the factor has overflowed."""
    return ops.select(x == 0, x, x * factor)


def add(z: Parts, w: Parts) -> Parts:
    return Parts(z.re + w.re, z.im + w.im)


def subtract(z: Parts, w: Parts) -> Parts:
    return Parts(z.re - w.re, z.im - w.im)


def multiply(z: Parts, w: Parts, times: Callable[[Array, Array], Array] = ops.mul) -> Parts:
    return Parts(times(z.re, w.re) - times(z.im, w.im), times(z.re, w.im) + times(z.im, w.re))


def divide(z: Parts, w: Parts) -> Parts:
    """Smith's method: divide through by the larger part of the divisor."""
    mostly_real = abs(w.re) >= abs(w.im)
    z, w = (choose(mostly_real, x, _times_minus_i(x)) for x in (z, w))
    room = where(abs(w.re) > 1, 0.5, ops.like(w.re, 1))  # for the sums below
    z, w = z.map(lambda x: x * room), w.map(lambda x: x * room)
    by_zero = w.re == 0
    ratio = where(by_zero, 0, w.im / w.re)
    scale = where(by_zero, 0, w.re + w.im * ratio)
    return Parts(z.re + _scaled(ratio, z.im), z.im - _scaled(ratio, z.re)).map(lambda x: x / scale)


def _times_i(z: Parts) -> Parts:
    return Parts(-z.im, z.re)


def _times_minus_i(z: Parts) -> Parts:
    return Parts(z.im, -z.re)


def _rotated(function: Callable[[Parts], Parts]) -> Callable[[Parts], Parts]:
    """-i f(iz), which swaps a circular function and its hyperbolic twin."""
    return lambda z: _times_minus_i(function(_times_i(z)))


def _larger_and_ratio(z: Parts) -> tuple[Array, Array]:
    """The larger magnitude of the two parts, and the smaller divided by it."""
    a, b = abs(z.re), abs(z.im)
    infinite = (a == math.inf) | (b == math.inf)
    larger = where(infinite, math.inf, ops.maximum(a, b))
    return larger, where(infinite | (larger == 0), 0, ops.minimum(a, b) / larger)


def absolute(z: Parts) -> Array:
    larger, ratio = _larger_and_ratio(z)
    return larger * real.sqrt(1 + ratio * ratio)


def sqrt(z: Parts) -> Parts:
    large = ops.maximum(abs(z.re), abs(z.im)) > 1
    scale = where(large, ops.like(z.re, 2.0**-2), 2.0**60)
    inner = z.map(lambda x: x * scale)
    major = real.sqrt(0.5 * (abs(inner.re) + absolute(inner)))
    major = major * where(large, ops.like(z.re, 2.0), 2.0**-30)
    minor = where(major == 0, 0, abs(z.im) / (2 * major))
    infinite = abs(z.im) == math.inf
    major, minor = where(infinite, math.inf, major), where(infinite, math.inf, minor)
    root = choose(z.re >= 0, Parts(major, minor), Parts(minor, major))
    return Parts(root.re, _times_sign_of(root.im, z.im))


def exp(z: Parts) -> Parts:
    # exp(re) can overflow when its product with a cosine does not.
    large = z.re > (88 if z.re.dtype == dtypes.float32 else 709)
    first = real.exp(where(large, 0.5 * z.re, z.re))
    second = where(large, first, 1)
    direction = Parts(real.cos(z.im), real.sin(z.im))
    return direction.map(lambda x: _scaled(_scaled(x, second), first))


def expm1(z: Parts) -> Parts:
    half_sine, power = real.sin(0.5 * z.im), exp(z)
    near = real.expm1(z.re) * real.cos(z.im) - 2 * half_sine * half_sine
    return Parts(where(abs(z.re) < 1, near, power.re - 1), power.im)


def _log_absolute(z: Parts) -> Array:
    larger, ratio = _larger_and_ratio(z)
    smaller, near_one = ops.minimum(abs(z.re), abs(z.im)), (larger > 0.5) & (larger < 2)
    excess = where(near_one, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio)
    return where(near_one, 0, real.log(larger)) + 0.5 * real.log1p(excess)


def log(z: Parts) -> Parts:
    return Parts(_log_absolute(z), real.atan2(z.im, z.re))


def log1p(z: Parts) -> Parts:
    plain = log(Parts(1 + z.re, z.im))
    small = (abs(z.re) < 0.5) & (abs(z.im) < 0.5)
    return Parts(
        where(small, 0.5 * real.log1p(z.re * (2 + z.re) + z.im * z.im), plain.re), plain.im
    )


def power(z: Parts, w: Parts) -> Parts:
    at_zero = choose(w.re > 0, _constant(z, 0, 0), _constant(z, math.nan, math.nan))
    result = choose((z.re == 0) & (z.im == 0), at_zero, exp(multiply(w, log(z))))
    return choose((w.re == 0) & (w.im == 0), _constant(z, 1, 0), result)


def _hyperbolic(z: Parts, along: Primitive, across: Primitive) -> Parts:
    # Far out, each function is twice its value at half the argument, times the cosh there.
    large = abs(z.re) > 40
    x = where(large, 0.5 * z.re, z.re)
    rest = where(large, 2 * real.cosh(x), 1)

    def product(wave: Array, size: Array) -> Array:
        wave = where((size == 0) & (wave != wave), 0, wave)
        return _scaled(_times_sign_of(_scaled(wave, abs(size)), size), rest)

    return Parts(product(real.cos(z.im), along(x)), product(real.sin(z.im), across(x)))


def sinh(z: Parts) -> Parts:
    return _hyperbolic(z, real.sinh, real.cosh)


def cosh(z: Parts) -> Parts:
    return _hyperbolic(z, real.cosh, real.sinh)


def tanh(z: Parts) -> Parts:
    tangent, sine = real.tan(z.im), real.sinh(z.re)
    secant_squared = 1 + tangent * tangent
    scale = 1 + secant_squared * sine * sine
    near = Parts(secant_squared * sine * real.cosh(z.re) / scale, tangent / scale)
    far = Parts(ops.sign(z.re), _scaled(real.exp(-2 * abs(z.re)), 4 * tangent / secant_squared))
    return choose(abs(z.re) > 20, far, near)


def _roots_about(z: Parts) -> tuple[Parts, Parts]:
    return sqrt(Parts(1 - z.re, -z.im)), sqrt(Parts(1 + z.re, z.im))


def _tamed(z: Parts) -> tuple[Parts, Array]:
    """A huge or infinite z moved inwards along its ray, and the logarithm of the factor lost."""
    larger, _ = _larger_and_ratio(z)
    huge, infinite = larger > 1e30, larger == math.inf
    scale = where(infinite, 0, where(huge, ops.like(z.re, 2.0**-8), 1))
    moved = z.map(lambda x: where(abs(x) == math.inf, 1e30 * ops.sign(x), scale * x))
    return moved, -real.log(scale)


def _further(x: Array, extra: Array) -> Array:
    return _times_sign_of(abs(x) + extra, x)


def asin(z: Parts) -> Parts:
    z, lost = _tamed(z)
    below, above = _roots_about(z)
    angle = real.atan2(z.re, below.re * above.re - below.im * above.im)
    return Parts(angle, _further(real.asinh(below.re * above.im - below.im * above.re), lost))


def acos(z: Parts) -> Parts:
    z, lost = _tamed(z)
    below, above = _roots_about(z)
    angle = 2 * real.atan2(below.re, above.re)
    return Parts(angle, _further(real.asinh(above.re * below.im - above.im * below.re), lost))


def acosh(z: Parts) -> Parts:
    angle = acos(z)
    return Parts(abs(angle.im), _times_sign_of(angle.re, z.im))


def atanh(z: Parts) -> Parts:
    x, y = abs(z.re), z.im
    distance = absolute(Parts(1 - x, y))  # from the pole at 1
    near_pole = 0.5 * real.log(absolute(Parts(1 + x, y))) - 0.5 * real.log(distance)
    elsewhere = where(distance == math.inf, 0, 0.25 * real.log1p(4 * (x / distance) / distance))
    x, y, _ = _tamed(Parts(x, y))[0]
    angle = 0.5 * real.atan2(y, 0.5 * ((1 - x) * (1 + x) - y * y))
    return Parts(_times_sign_of(where(distance < 0.5, near_pole, elsewhere), z.re), angle)


# The lowering of each pointwise primitive whose operands are complex.
POINTWISE: dict[object, Callable[..., Parts | Array]] = {
    ops.add: add,
    ops.accumulate: add,
    ops.sub: subtract,
    ops.mul: multiply,
    ops.div: divide,
    ops.neg: lambda z: z.map(ops.neg),
    ops.abs_: absolute,
    ops.real: lambda z: z.re,
    ops.imag: lambda z: z.im,
    ops.eq: lambda z, w: (z.re == w.re) & (z.im == w.im),
    ops.ne: lambda z, w: (z.re != w.re) | (z.im != w.im),
    ops.select: choose,
    real.pow_: power,
    real.sqrt: sqrt,
    real.rsqrt: lambda z: divide(_constant(z, 1, 0), sqrt(z)),
    real.exp: exp,
    real.exp2: lambda z: exp(z.map(lambda x: x * math.log(2))),
    real.expm1: expm1,
    real.log: log,
    real.log2: lambda z: log(z).map(lambda x: x / math.log(2)),
    real.log10: lambda z: log(z).map(lambda x: x / math.log(10)),
    real.log1p: log1p,
    real.sin: _rotated(sinh),
    real.cos: lambda z: cosh(_times_i(z)),
    real.tan: _rotated(tanh),
    real.asin: asin,
    real.acos: acos,
    real.atan: _rotated(atanh),
    real.sinh: sinh,
    real.cosh: cosh,
    real.tanh: tanh,
    real.asinh: _rotated(asin),
    real.acosh: acosh,
    real.atanh: atanh,
}

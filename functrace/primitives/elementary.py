"""Pointwise primitives for powers, exponentials, trigonometry and the error function.

Each derivative is written so that it keeps its relative accuracy in the tails.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.devices import device_of
from functrace.core.dtypes import COMPLEX, FLOATING, HALF, INEXACT, INTEGER, NUMBER
from functrace.core.eager import ByType
from functrace.core.primitive import Primitive, Rule
from functrace.primitives.pointwise import (
    MATH_COST,
    abs_,
    complex_,
    converted,
    imag,
    like,
    maximum,
    minimum,
    pointwise,
    real,
    select,
    ufunc,
)


def special(name: str) -> Rule:
    """The `impl` of a function from `scipy.special`, or of the device's counterpart."""
    return ByType(lambda xp, *types: device_of(xp).special_function(name))


def widened(x: Array) -> Array:
    """`x` in the type to compute in, which is float32 for a 16-bit float."""
    return converted(x, dtypes.float32) if x.dtype in HALF else x


def widening_halves(function: Callable[..., Array]) -> Callable[..., Array]:
    """Compute a function of half-precision operands in float32, and round once."""

    @functools.wraps(function)
    def apply(*operands: Array, **params: Any) -> Array:
        dtype = operands[0].dtype
        if dtype not in HALF:
            return function(*operands, **params)
        wide = [converted(x, dtypes.float32) for x in operands]
        return converted(function(*wide, **params), dtype)

    return apply


def _unary(
    name: str, function: str, jvp: Rule, of_complex: Rule | None = None, cost: int = MATH_COST
) -> Primitive:
    """`of_complex` is the eager form for complex numbers, where the library's own is poor."""

    def choose(xp: Any, x: Any) -> Any:
        form = getattr(xp, function)
        if of_complex and x.dtype in COMPLEX:
            form = functools.partial(of_complex, xp)
        if x.dtype == dtypes.complex64 and sys.platform == "win32":
            # There NumPy's own forms overflow where one part of the result is still in range.
            return lambda z: form(z.astype(dtypes.complex128)).astype(dtypes.complex64)
        return form

    return pointwise(name, INEXACT, ByType(choose), [jvp], cost=cost)


def _complex_expm1(xp: Any, z: Any) -> Any:
    power = xp.exp(z)
    near = xp.expm1(z.real) * xp.cos(z.imag) - 2 * xp.sin(z.imag / 2) ** 2
    return complex_.impl(xp, xp.where(abs(z.real) < 1, near, power.real - 1), power.imag)


def _complex_log1p(xp: Any, z: Any) -> Any:
    plain = xp.log(complex_.impl(xp, 1 + z.real, z.imag))
    near = xp.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return complex_.impl(xp, xp.where(abs(z) < 0.5, near, plain.real), plain.imag)


def _power_by_squaring(x: Any, exponent: int) -> Any:
    result, square, rest = None, x, abs(exponent)
    while rest > 1:
        if rest & 1:
            result = square if result is None else result * square
        square, rest = square * square, rest >> 1
    return square if result is None else result * square


def _integer_power(x: Any, *, exponent: int) -> Any:
    # The reciprocal comes last for accuracy. Its operand overflows only where the result is
    # subnormal or zero.
    power = _power_by_squaring(x, exponent)
    return 1 / power if exponent < 0 else power


def _complex_power(z: Any, exponent: int, parts: Rule, join: Rule, where: Rule) -> Any:
    """Where a product overflows into NaN, the power of the direction times that of the size."""
    plain = _integer_power(z, exponent=exponent)
    if exponent == 1:
        return plain
    re, im = parts(z)
    if exponent == 2:  # the squares of the parts may overflow when their difference does not
        difference, twice = parts(plain)
        factored = (abs(re) - abs(im)) * (0.5 * abs(re) + 0.5 * abs(im)) * 2
        return join(where(abs(difference) < math.inf, difference, factored), twice)
    size = where(abs(re) > abs(im), abs(re), abs(im))
    turned = parts(_integer_power(join(re / size, im / size), exponent=exponent))
    factor = _integer_power(size, exponent=exponent)
    rescaled = join(*(where(x == 0, x, x * factor) for x in turned))
    return where((plain == plain) | (rescaled != rescaled), plain, rescaled)


def _integer_pow_impl(xp: Any, x: Any, *, exponent: int) -> Any:
    if x.dtype not in COMPLEX:
        return _integer_power(x, exponent=exponent)
    join = functools.partial(complex_.impl, xp)
    return _complex_power(x, exponent, lambda z: (z.real, z.imag), join, xp.where)


def _integer_pow(x: Array, *, exponent: int) -> Array:
    if x.dtype not in COMPLEX:
        return _integer_power(x, exponent=exponent)
    return _complex_power(x, exponent, lambda z: (real(z), imag(z)), complex_, select)


def _integer_power_jvp(t: Array, out: Array, x: Array, *, exponent: int) -> Array:
    if exponent == 1:
        return t
    return t * (exponent * (x if exponent == 2 else integer_pow(x, exponent=exponent - 1)))


# The exponent is not zero, and is positive for integers.
integer_pow: Primitive = pointwise(
    "integer_pow",
    NUMBER,
    _integer_pow_impl,
    [_integer_power_jvp],
    exact=True,
    decompose=_integer_pow,
)


def _pow_base_jvp(t: Array, out: Array, x: Array, y: Array) -> Array:
    # At x = y = 0 the slope is 0, not 0 * inf. Only x is replaced, so mixed partials stay right.
    base = select((x == 0) & (y == 0), like(x, 1), x)
    return t * (y * pow_(base, y - 1))


def _pow_exponent_jvp(t: Array, out: Array, x: Array, y: Array) -> Array:
    return t * (out * log(select(x == 0, like(x, 1), x)))


pow_: Primitive = pointwise(
    "pow",
    INEXACT,
    ufunc("power"),
    [_pow_base_jvp, _pow_exponent_jvp],
    cost=MATH_COST,
    role="product",
)
sqrt = _unary("sqrt", "sqrt", lambda t, out, x: t * (0.5 / out), cost=5)
rsqrt = pointwise(
    "rsqrt",
    INEXACT,
    lambda xp, x: 1 / xp.sqrt(x),
    [lambda t, out, x: t * (-0.5 * out * out * out)],
    cost=8,
)
cbrt = pointwise(
    "cbrt", FLOATING, ufunc("cbrt"), [lambda t, out, x: t / (3 * out * out)], cost=MATH_COST
)
exp = _unary("exp", "exp", lambda t, out, x: t * out, cost=12)
exp2 = _unary("exp2", "exp2", lambda t, out, x: t * (math.log(2) * out))
expm1 = _unary("expm1", "expm1", lambda t, out, x: t * exp(x), _complex_expm1)
log: Primitive = _unary("log", "log", lambda t, out, x: t / x, cost=16)
log2 = _unary("log2", "log2", lambda t, out, x: t / (math.log(2) * x))
log10 = _unary("log10", "log10", lambda t, out, x: t * math.log10(math.e) / x)
log1p = _unary("log1p", "log1p", lambda t, out, x: t / (1 + x), _complex_log1p)

sin: Primitive = _unary("sin", "sin", lambda t, out, x: t * cos(x))
cos: Primitive = _unary("cos", "cos", lambda t, out, x: t * -sin(x))
tan = _unary("tan", "tan", lambda t, out, x: t * (1 + out * out))


def _one_less_square(x: Array) -> Array:
    """1 - x**2. Factored, it is accurate near 1, but its own slope cancels near 0."""
    return select(abs_(x) < 0.5, 1 - x * x, (1 - x) * (1 + x))


asin = _unary("asin", "arcsin", lambda t, out, x: t * rsqrt(_one_less_square(x)))
acos = _unary("acos", "arccos", lambda t, out, x: t * -rsqrt(_one_less_square(x)))
atan = _unary("atan", "arctan", lambda t, out, x: t / (1 + x * x))


def _over_squared_norm(numerator: Array, x: Array, y: Array) -> Array:
    """numerator / (x**2 + y**2), scaled so that the squares neither overflow nor vanish."""
    scale = maximum(abs_(x), abs_(y))
    return numerator / scale / ((x / scale) ** 2 + (y / scale) ** 2) / scale


atan2 = pointwise(
    "atan2",
    FLOATING,
    ufunc("arctan2"),
    [
        lambda t, out, y, x: t * _over_squared_norm(x, x, y),
        lambda t, out, y, x: t * _over_squared_norm(-y, x, y),
    ],
    cost=MATH_COST,
)

sinh: Primitive = _unary("sinh", "sinh", lambda t, out, x: t * cosh(x))
cosh: Primitive = _unary("cosh", "cosh", lambda t, out, x: t * sinh(x))
tanh: Primitive = _unary("tanh", "tanh", lambda t, out, x: t * sech_squared(x), cost=16)


def _asinh_jvp(t: Array, out: Array, x: Array) -> Array:
    if x.dtype in COMPLEX:
        return t * rsqrt(1 + x * x)
    large = abs_(x) > 1
    inverse = 1 / select(large, abs_(x), like(x, 1))
    return t * (rsqrt(1 + select(large, inverse, x) ** 2) * inverse)


asinh = _unary("asinh", "arcsinh", _asinh_jvp)
acosh = _unary("acosh", "arccosh", lambda t, out, x: t * (rsqrt(x - 1) * rsqrt(x + 1)))
atanh = _unary("atanh", "arctanh", lambda t, out, x: t / _one_less_square(x))


def _sech_squared(x: Any, exp: Any, negative: Any) -> Any:
    small = exp(2 * negative(x))
    return 4 * small / ((1 + small) * (1 + small))


def _towards_negative(x: Array) -> Array:
    return select(real(x) < 0, x, -x) if x.dtype in COMPLEX else -abs_(x)


def _sech_squared_impl(xp: Any, x: Any) -> Any:
    return _sech_squared(x, xp.exp, lambda x: xp.where(x.real < 0, x, -x))


# The slope of tanh. As 1 - tanh(x)**2 it would lose all its digits by |x| = 9 in float32.
sech_squared: Primitive = pointwise(
    "sech_squared",
    INEXACT,
    _sech_squared_impl,
    [lambda t, out, x: t * (-2 * tanh(x) * out)],
    decompose=lambda x: _sech_squared(x, exp, _towards_negative),
)


def _complex_logistic(z: Any, left: Any, exp: Rule, where: Rule) -> Any:
    """An infinite exponential would have no direction to divide by."""
    small = exp(where(left, z, -z))
    return where(left, small / (1 + small), 1 / (1 + small))


def _logistic_impl(xp: Any, x: Any) -> Any:
    if x.dtype in COMPLEX:
        return _complex_logistic(x, x.real < 0, xp.exp, xp.where)
    return 1 / (1 + xp.exp(-x))


def _logistic(x: Array) -> Array:
    if x.dtype in COMPLEX:
        return _complex_logistic(x, real(x) < 0, exp, select)
    return 1 / (1 + exp(-x))


def _logistic_slope(x: Array) -> Array:
    """From the parts of the logistic function itself, which a backward pass needs as well."""
    if x.dtype in COMPLEX:
        return 0.25 * sech_squared(0.5 * x)
    finite = minimum(exp(-x), like(x, np.finfo(x.dtype).max))
    return _logistic(x) * (finite * _logistic(x))


logistic_slope: Primitive = pointwise(
    "logistic_slope",
    INEXACT,
    lambda xp, x: 0.25 * _sech_squared_impl(xp, 0.5 * x),
    [lambda t, out, x: t * (-tanh(0.5 * x) * out)],
    decompose=widening_halves(_logistic_slope),
)
logistic = pointwise(
    "logistic",
    INEXACT,
    _logistic_impl,
    [lambda t, out, x: t * logistic_slope(x)],
    decompose=widening_halves(_logistic),
)

_GAUSSIAN_SCALE = 2 / math.sqrt(math.pi)
erf = pointwise(
    "erf",
    FLOATING,
    special("erf"),
    [lambda t, out, x: t * (_GAUSSIAN_SCALE * exp(-x * x))],
    cost=16,
)
erfc = pointwise(
    "erfc",
    FLOATING,
    special("erfc"),
    [lambda t, out, x: t * (-_GAUSSIAN_SCALE * exp(-x * x))],
    cost=MATH_COST,
)


def integer_array_power(x: Array, y: Array) -> Array:
    """x ** y for integer arrays, wrapping. A negative exponent gives the truncated quotient."""
    assert x.dtype in INTEGER
    result, square = like(x, 1), x
    for bit in range(8 * x.dtype.itemsize - (x.dtype.kind == "i")):
        result = select((y >> bit) & 1 != 0, result * square, result)
        square = square * square
    return select((y < 0) & (abs_(x) != 1), like(x, 0), result)

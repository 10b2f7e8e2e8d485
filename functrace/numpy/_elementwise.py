"""Elementwise arithmetic, logic and elementary functions."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.dtypes import BOOL, COMPLEX, INEXACT, INTEGER
from functrace.core.errors import located
from functrace.core.tracing import trace_closed
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import named
from functrace.numpy._docstrings import extend_doc
from functrace.primitives import elementary, movement, operators
from functrace.primitives import pointwise as ops
from functrace.primitives.control import while_
from functrace.primitives.operators import cast, promote, to_number
from functrace.primitives.pointwise import converted, like, select

__all__ = [
    "abs", "absolute", "acos", "acosh", "angle", "arccos", "arccosh", "arcsin", "arcsinh",
    "arctan", "arctan2", "arctanh", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_count",
    "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_right_shift", "cbrt", "conj",
    "conjugate", "cos", "cosh", "deg2rad", "degrees", "divide", "divmod", "equal", "exp", "exp2",
    "expm1", "fabs", "float_power", "floor_divide", "fmax", "fmin", "fmod", "gcd", "greater",
    "greater_equal", "heaviside", "hypot", "imag", "invert", "lcm", "left_shift", "less",
    "less_equal", "log", "log1p", "log2", "log10", "logical_not", "mod", "not_equal", "positive",
    "pow", "power", "rad2deg", "radians", "real", "reciprocal", "remainder", "right_shift", "sign",
    "sin", "sinc", "sinh", "sqrt", "square", "tan", "tanh", "true_divide",
]  # fmt: skip

_Result = TypeVar("_Result")


def inexact(*operands: Any) -> list[Array]:
    """The operands in their common floating or complex type."""
    return promote(*operands, to=dtypes.to_inexact, broadcast=True)


def _unary(name: str, primitive: Callable[[Array], Array], meaning: str) -> Callable[[Any], Array]:
    def function(x: Any, /) -> Array:
        ready = isinstance(x, Array) and x.type.dtype in INEXACT
        return primitive(x if ready else inexact(x)[0])

    return named(function, name, f"The {meaning} of each element.")


def _binary(
    name: str, operator: Callable[[Any, Any], _Result], formula: str
) -> Callable[[Any, Any], _Result]:
    def function(x1: Any, x2: Any, /) -> _Result:
        return operator(x1, x2)

    return named(function, name, f"`{formula}`, elementwise.")


def rounded_once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Make a formula of several steps take any numbers, and do half precision in float32."""
    widened = elementary.widening_halves(function)
    return functools.wraps(function)(lambda *operands: widened(*inexact(*operands)))


sqrt = _unary("sqrt", elementary.sqrt, "square root")
cbrt = _unary("cbrt", elementary.cbrt, "real cube root")
exp = _unary("exp", elementary.exp, "exponential")
exp2 = _unary("exp2", elementary.exp2, "base-2 exponential")
expm1 = _unary("expm1", elementary.expm1, "value exp(x) - 1, accurate near zero,")
log = _unary("log", elementary.log, "natural logarithm")
log2 = _unary("log2", elementary.log2, "base-2 logarithm")
log10 = _unary("log10", elementary.log10, "base-10 logarithm")
log1p = _unary("log1p", elementary.log1p, "value log(1 + x), accurate near zero,")
sin = _unary("sin", elementary.sin, "sine")
cos = _unary("cos", elementary.cos, "cosine")
tan = _unary("tan", elementary.tan, "tangent")
asin = arcsin = _unary("arcsin", elementary.asin, "inverse sine")
acos = arccos = _unary("arccos", elementary.acos, "inverse cosine")
atan = arctan = _unary("arctan", elementary.atan, "inverse tangent")
sinh = _unary("sinh", elementary.sinh, "hyperbolic sine")
cosh = _unary("cosh", elementary.cosh, "hyperbolic cosine")
tanh = _unary("tanh", elementary.tanh, "hyperbolic tangent")
asinh = arcsinh = _unary("arcsinh", elementary.asinh, "inverse hyperbolic sine")
acosh = arccosh = _unary("arccosh", elementary.acosh, "inverse hyperbolic cosine")
atanh = arctanh = _unary("arctanh", elementary.atanh, "inverse hyperbolic tangent")
fabs = _unary("fabs", ops.abs_, "floating-point magnitude")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "reciprocal")
radians = deg2rad = _unary(
    "deg2rad", rounded_once(lambda x: x * (math.pi / 180)), "angle in radians"
)
degrees = rad2deg = _unary(
    "rad2deg", rounded_once(lambda x: x * (180 / math.pi)), "angle in degrees"
)
extend_doc(
    sqrt,
    """Integers become floats. A negative real gives NaN, and the slope at 0 is infinite.

    >>> jnp.sqrt(jnp.array([4, 9]))
    Array([2., 3.], dtype=float32)
    """,
)
extend_doc(
    exp,
    """Integers become floats. In float32 it overflows to infinity above about 88.7.

    >>> jnp.exp(jnp.array([0.0, -jnp.inf]))
    Array([1., 0.], dtype=float32)
    """,
)
extend_doc(
    log,
    """Integers become floats. A negative real gives NaN, without NumPy's warning.

    >>> jnp.log(jnp.array([1.0, 0.0, -1.0]))
    Array([  0., -inf,  nan], dtype=float32)
    """,
)
extend_doc(
    log1p,
    """>>> x = jnp.float32(1e-10)
    >>> print(f"{jnp.log1p(x):.1e} {jnp.log(1 + x):.1e}")
    1.0e-10 0.0e+00
    """,
)
extend_doc(
    sin,
    """Angles are in radians.

    >>> print(f"{jnp.sin(jnp.pi / 6):.3f}")
    0.500
    """,
)
extend_doc(
    cos,
    """Angles are in radians.

    >>> print(f"{jnp.cos(jnp.pi / 3):.3f}")
    0.500
    """,
)
extend_doc(
    tanh,
    """>>> jnp.tanh(jnp.array([-jnp.inf, 0.0, jnp.inf]))
    Array([-1.,  0.,  1.], dtype=float32)
    """,
)
extend_doc(
    reciprocal,
    """Unlike in NumPy, integers become floats first.

    >>> jnp.reciprocal(jnp.array([2, 4]))
    Array([0.5 , 0.25], dtype=float32)
    """,
)

add = _binary("add", operators.add, "x1 + x2")
subtract = _binary("subtract", operators.subtract, "x1 - x2")
multiply = _binary("multiply", operators.multiply, "x1 * x2")
divide = true_divide = _binary("true_divide", operators.true_divide, "x1 / x2")
floor_divide = _binary("floor_divide", operators.floor_divide, "x1 // x2")
mod = remainder = _binary("remainder", operators.remainder, "x1 % x2")
divmod = _binary("divmod", operators.divmod_, "(x1 // x2, x1 % x2)")
pow = power = _binary("power", operators.power, "x1 ** x2")
equal = _binary("equal", operators.equal, "x1 == x2")
not_equal = _binary("not_equal", operators.not_equal, "x1 != x2")
less = _binary("less", operators.less, "x1 < x2")
less_equal = _binary("less_equal", operators.less_equal, "x1 <= x2")
greater = _binary("greater", operators.greater, "x1 > x2")
greater_equal = _binary("greater_equal", operators.greater_equal, "x1 >= x2")
bitwise_and = _binary("bitwise_and", operators.bitwise_and, "x1 & x2")
bitwise_or = _binary("bitwise_or", operators.bitwise_or, "x1 | x2")
bitwise_xor = _binary("bitwise_xor", operators.bitwise_xor, "x1 ^ x2")
bitwise_left_shift = left_shift = _binary("left_shift", operators.left_shift, "x1 << x2")
bitwise_right_shift = right_shift = _binary("right_shift", operators.right_shift, "x1 >> x2")
extend_doc(
    multiply,
    """>>> jnp.multiply(jnp.array([1, 2]), 3)
    Array([3, 6], dtype=int32)
    """,
)
extend_doc(
    mod,
    """The result has the sign of `x2`, as in Python. That of `fmod` has the sign of `x1`.

    >>> jnp.mod(jnp.array([-4, 4]), 3)
    Array([2, 1], dtype=int32)
    """,
)
extend_doc(
    power,
    """Integers stay integers, so they refuse a negative Python exponent. A negative real base with
    a fractional exponent gives NaN.

    >>> jnp.power(jnp.array([2, 3]), 3)
    Array([ 8, 27], dtype=int32)
    """,
)
extend_doc(
    equal,
    """NaN equals nothing, not even itself. `array_equal` gives one answer for whole arrays.

    >>> jnp.equal(jnp.array([1.0, jnp.nan]), jnp.array([1.0, jnp.nan]))
    Array([ True, False], dtype=bool)
    """,
)


def _logical(name: str, primitive: Callable[[Array, Array], Array], formula: str) -> Any:
    on_truth = lambda x, y: primitive(cast(x, dtypes.bool_), cast(y, dtypes.bool_))
    return _binary(name, on_truth, formula)


logical_and = _logical("logical_and", ops.and_, "bool(x1) and bool(x2)")
logical_or = _logical("logical_or", ops.or_, "bool(x1) or bool(x2)")
logical_xor = _logical("logical_xor", ops.xor, "bool(x1) != bool(x2)")
extend_doc(
    logical_and,
    """Use it, or `&` on booleans, where Python's `and` would need a single known value.

    >>> jnp.logical_and(jnp.array([0, 1, 2]), jnp.array([1, 0, 1]))
    Array([False, False,  True], dtype=bool)
    """,
)
extend_doc(
    logical_or,
    """Use it, or `|` on booleans, where Python's `or` would need a single known value.

    >>> jnp.logical_or(jnp.array([0, 0, 2]), jnp.array([0, 1, 0]))
    Array([False,  True,  True], dtype=bool)
    """,
)


def logical_not(x: Any, /) -> Array:
    """`not x`, elementwise."""
    return ops.not_(cast(x, dtypes.bool_))


def invert(x: Any, /) -> Array:
    """`~x`, elementwise."""
    return ops.not_(as_array(x))


def negative(x: Any, /) -> Array:
    """`-x`, elementwise."""
    return ops.neg(as_array(x))


def positive(x: Any, /) -> Array:
    """`+x`, elementwise: the same values, as an array."""
    return as_array(x)


def absolute(x: Any, /) -> Array:
    """The magnitude of each element.

    A complex array gives a real one.

    >>> jnp.abs(jnp.array([-3, 2]))
    Array([3, 2], dtype=int32)
    """
    return operators.absolute(x)


def square(x: Any, /) -> Array:
    """`x * x`, elementwise.

    >>> jnp.square(jnp.array([-3, 2]))
    Array([9, 4], dtype=int32)
    """
    return operators.power(x, 2)


def sign(x: Any, /) -> Array:
    """-1, 0 or 1 for each element; `x / |x|` for a complex one.

    NaN stays NaN. At a complex number the derivative is that of `x / |x|`, where JAX's is 0.

    >>> jnp.sign(jnp.array([-2.5, 0.0, 4.0]))
    Array([-1.,  0.,  1.], dtype=float32)
    """
    x = as_array(x)
    if x.dtype not in COMPLEX:
        return ops.sign(x)
    x = select(ops.abs_(x) == math.inf, 0.5 * x, x)
    magnitude = ops.abs_(x)
    magnitude = select(magnitude == 0, like(magnitude, 1), magnitude)
    return ops.complex_(ops.real(x) / magnitude, ops.imag(x) / magnitude)


def real(val: Any, /) -> Array:
    """The real part of each element."""
    x = as_array(val)
    return ops.real(x) if x.dtype in COMPLEX else x


def imag(val: Any, /) -> Array:
    """The imaginary part of each element."""
    x = as_array(val)
    return ops.imag(x) if x.dtype in COMPLEX else movement.zeros(x.type)


def conjugate(x: Any, /) -> Array:
    """The complex conjugate of each element."""
    return ops.conj(as_array(x))


def arctan2(x1: Any, x2: Any, /) -> Array:
    """The angle of the point (x2, x1), between -pi and pi."""
    return elementary.atan2(*inexact(x1, x2))


def angle(z: Any, deg: bool = False) -> Array:
    """The angle of each complex number from the real axis: in radians, or degrees if `deg`."""
    result = arctan2(imag(z), real(z))
    return degrees(result) if deg else result


abs, conj, atan2 = absolute, conjugate, arctan2
bitwise_invert = bitwise_not = invert


def float_power(x: Any, y: Any, /) -> Array:
    """`x ** y`, elementwise, in a floating type."""
    return elementary.pow_(*inexact(x, y))


def fmod(x1: Any, x2: Any, /) -> Array:
    """The remainder of a division that rounds towards zero: it has the sign of `x1`."""
    x, y = promote(x1, x2, to=to_number, broadcast=True)
    return ops.rem(x, select(y == 0, like(y, 1), y) if y.dtype in INTEGER else y)


def maximum(x: Any, y: Any, /) -> Array:
    """The greater of each pair. A NaN wins, and a tie shares the gradient.

    `x` and `y` broadcast together. `fmax` skips NaN, and `max` reduces one array.

    >>> jnp.maximum(jnp.array([-1, 5]), 0)
    Array([0, 5], dtype=int32)
    """
    x, y = promote(x, y, broadcast=True)
    return select((x > y) | (x != x), x, y) if x.dtype in COMPLEX else ops.maximum(x, y)


def minimum(x: Any, y: Any, /) -> Array:
    """The lesser of each pair. A NaN wins, and a tie shares the gradient.

    `x` and `y` broadcast together. `fmin` skips NaN, and `min` reduces one array.

    >>> jnp.minimum(jnp.array([-1, 5]), 0)
    Array([-1,  0], dtype=int32)
    """
    x, y = promote(x, y, broadcast=True)
    return select((x < y) | (x != x), x, y) if x.dtype in COMPLEX else ops.minimum(x, y)


def fmax(x1: Any, x2: Any) -> Array:
    """The greater of each pair. A number wins over NaN."""
    x, y = promote(x1, x2, broadcast=True)
    return select((x > y) | (y != y), x, y)


def fmin(x1: Any, x2: Any) -> Array:
    """The lesser of each pair. A number wins over NaN."""
    x, y = promote(x1, x2, broadcast=True)
    return select((x < y) | (y != y), x, y)


def heaviside(x1: Any, x2: Any, /) -> Array:
    """0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x, at_zero = inexact(x1, x2)
    return select(x == 0, at_zero, select(x < 0, like(x, 0), ops.sign(x)))


@rounded_once
def hypot(x1: Array, x2: Array, /) -> Array:
    """`sqrt(x1**2 + x2**2)`, without overflow or underflow in the squares."""
    if x1.dtype in COMPLEX:
        raise ValueError(located("hypot needs real arguments.", "Take their abs first."))
    a, b = ops.abs_(x1), ops.abs_(x2)
    infinite, largest = (a == math.inf) | (b == math.inf), ops.stop_gradient(ops.maximum(a, b))
    special, one = infinite | (largest == 0), like(a, 1)
    scale = select(special, one, largest)
    squares = (select(special, one, x1) / scale) ** 2 + (select(special, one, x2) / scale) ** 2
    return select(infinite, like(a, math.inf), largest * elementary.sqrt(squares))


def _log_of_sum(x: Array, y: Array, power: Callable[[Array], Array], unit: float) -> Array:
    # Each branch of the selects is the whole smooth function, so derivatives hold at a tie too.
    first = x > y
    high, low = select(first, x, y), select(first, y, x)
    gap = select((x == y) & (ops.abs_(x) == math.inf), like(x, 0), low - high)
    excess = elementary.log1p(power(gap))
    result = high + (excess if unit == 1 else excess * unit)
    if result.dtype not in COMPLEX:
        return result
    half_turn = math.pi * unit
    return ops.complex_(real(result), (imag(result) + half_turn) % (2 * half_turn) - half_turn)


@rounded_once
def logaddexp(x1: Array, x2: Array, /) -> Array:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return _log_of_sum(x1, x2, elementary.exp, 1)


@rounded_once
def logaddexp2(x1: Array, x2: Array, /) -> Array:
    """`log2(2**x1 + 2**x2)`, without overflow."""
    return _log_of_sum(x1, x2, elementary.exp2, math.log2(math.e))


@rounded_once
def sinc(x: Array, /) -> Array:
    """`sin(pi x) / (pi x)`, and 1 at zero."""
    # Near zero the derivatives of the quotient cancel, so the Taylor series takes over there.
    turned = math.pi * x
    near = ops.abs_(turned) < 1
    small, large = select(near, turned, like(x, 0)), select(near, like(x, 1), turned)
    squared, series = small * small, like(x, 1)
    for n in range(12 if dtypes.to_real(x.dtype) == dtypes.float32 else 20, 0, -2):
        series = 1 - squared * series * (1 / (n * (n + 1)))
    large = select(ops.abs_(large) == math.inf, x, large)  # only the quotient's size has meaning
    if x.dtype not in COMPLEX:
        return select(near, series, elementary.sin(large) / large)
    # Far from the real axis the sine grows as an exponential, and overflows before the quotient.
    height = ops.imag(large)
    excess = operators.where(abs(height) > 40, abs(height) - 40, 0)
    lowered = operators.where(excess > 0, 40 * ops.sign(height), height)
    quotient = elementary.sin(ops.complex_(ops.real(large), lowered)) / large
    growth = elementary.exp(excess / 2)
    parts = (part(quotient) for part in (ops.real, ops.imag))
    grown = (select((y == 0) & (excess > 0), y, y * growth * growth) for y in parts)
    return select(near, series, ops.complex_(*grown))


def _integers(name: str, *operands: Any) -> list[Array]:
    arrays = promote(*operands, broadcast=True)
    if arrays[0].dtype not in INTEGER:
        raise ValueError(located(f"{name} needs integers, not {arrays[0].dtype}."))
    return arrays


def gcd(x1: Any, x2: Any) -> Array:
    """The greatest common divisor of each pair."""
    a, b = _integers("gcd", x1, x2)
    shape = broadcast_shapes(a.shape, b.shape, name="gcd")
    pair = [movement.broadcast_to(converted(x, x.dtype), shape) for x in (a, b)]
    types = [x.type for x in pair]
    test = trace_closed(lambda a, b: [b != 0], types)
    euclid = trace_closed(lambda a, b: [b, ops.rem(a, b)], types)
    return absolute(while_(*pair, test=test, body=euclid, fixed=0)[0])


def lcm(x1: Any, x2: Any) -> Array:
    """The least common multiple of each pair."""
    a, b = _integers("lcm", x1, x2)
    return absolute(a) * ops.div(absolute(b), ops.maximum(gcd(a, b), like(a, 1)))


def bitwise_count(x: Any, /) -> Array:
    """The number of ones in the binary form of each element's magnitude."""
    x = as_array(x)
    if x.dtype in BOOL:
        return converted(x, dtypes.uint8)
    bits = converted(absolute(*_integers("bitwise_count", x)), dtypes.unsigned_like(x.dtype))
    ones = dtypes.limits(bits.dtype)[1]
    for width in (1, 2, 4):  # add neighbouring fields, until each byte holds its own count
        mask = ones // ((1 << width) + 1)
        bits = (bits & mask) + (bits >> width & mask)
    return converted(bits * (ones // 255) >> 8 * (x.itemsize - 1), dtypes.uint8)

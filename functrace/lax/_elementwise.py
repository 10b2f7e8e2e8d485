"""Elementwise functions. Unlike `functrace.numpy`, these do not promote arrays."""

import builtins
import enum
import operator
from collections.abc import Callable, Set
from typing import Any, Protocol

import numpy as np

from functrace import numpy as jnp
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, dtype_and_weakness, is_array_like
from functrace.core.dtypes import COMPLEX, FLOATING, INTEGER, DType
from functrace.core.errors import located
from functrace.core.narrow_floats import finfo
from functrace.core.primitive import Primitive
from functrace.lax._arguments import same_type
from functrace.numpy._arguments import Named, named
from functrace.numpy._conversion import reinterpreted
from functrace.numpy._docstrings import extend_doc
from functrace.primitives import elementary, operators
from functrace.primitives import pointwise as ops
from functrace.primitives.composites import impl_from
from functrace.primitives.movement import require_shapes, reshaped, with_unit_axes
from functrace.primitives.pointwise import converted, like

__all__ = [
    "AccuracyMode",
    "RoundingMethod",
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitcast_convert_type",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "cbrt",
    "ceil",
    "clamp",
    "clz",
    "complex",
    "conj",
    "convert_element_type",
    "cos",
    "cosh",
    "div",
    "dtype",
    "eq",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "ge",
    "gt",
    "imag",
    "integer_pow",
    "is_finite",
    "le",
    "log",
    "log1p",
    "logistic",
    "lt",
    "max",
    "min",
    "mul",
    "ne",
    "neg",
    "nextafter",
    "population_count",
    "pow",
    "real",
    "reciprocal",
    "reduce_precision",
    "rem",
    "round",
    "rsqrt",
    "select",
    "select_n",
    "shift_left",
    "shift_right_arithmetic",
    "shift_right_logical",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "stop_gradient",
    "sub",
    "tan",
    "tanh",
]


def _unary(name: str, apply: Callable[[Array], Array], meaning: str) -> Callable[[Any], Array]:
    function = lambda x: apply(as_array(x, f"The operand of lax.{name}"))
    return named(function, name, f"Elementwise {meaning}.")


class AccuracyMode(enum.Enum):
    """The `accuracy` of an elementary function. Each has one implementation, which serves both."""

    HIGHEST = 1
    DEFAULT = 2


class _Approximate(Named, Protocol):
    def __call__(self, x: ArrayLike, accuracy: AccuracyMode | None = None) -> Array: ...


def _approximate(name: str, apply: Callable[[Array], Array], meaning: str) -> _Approximate:
    def function(x: ArrayLike, accuracy: AccuracyMode | None = None) -> Array:
        if accuracy is not None and not isinstance(accuracy, AccuracyMode):
            raise TypeError(located(f"`accuracy` must be a lax.AccuracyMode, not {accuracy!r}."))
        return apply(as_array(x, f"The operand of lax.{name}"))

    return named(function, name, f"Elementwise {meaning}. Every `accuracy` gives the same result.")


def _binary(
    name: str, apply: Callable[[Array, Array], Array], meaning: str
) -> Callable[[Any, Any], Array]:
    doc = f"Elementwise {meaning}. Unlike in NumPy, both operands must have the same element type."
    return named(lambda x, y: apply(*same_type(name, x, y)), name, doc)


def _require(x: Array, accepted: Set[DType], name: str) -> None:
    if x.dtype not in accepted:
        raise TypeError(located(f"lax.{name} does not accept {x.dtype}.", "Use .astype(...)."))


def _is_finite(x: Array) -> Array:
    _require(x, FLOATING, "is_finite")
    return ops.abs_(ops.unnarrowed(x)) < np.inf


def _shift_right_as(kind: Callable[[DType], DType]) -> Callable[[Array, Array], Array]:
    def shift(x: Array, count: Array) -> Array:
        if x.dtype in dtypes.NARROW_INTEGERS:  # as the highest bits of a byte
            spare, wide = 8 - dtypes.bit_width(x.dtype), converted(x, dtypes.int8)
            moved = shift(shift(wide << spare, like(wide, spare)), converted(count, dtypes.int8))
            return converted(moved, x.dtype)
        _require(x, INTEGER, "shift_right")
        moved = ops.shift_right(*(reinterpreted(a, kind(x.dtype)) for a in (x, count)))
        return converted(reinterpreted(moved, x.dtype), x.dtype, x.weak_type and count.weak_type)

    return shift


def _population_count(x: Array) -> Array:
    _require(x, INTEGER, "population_count")
    count = jnp.bitwise_count(reinterpreted(x, dtypes.unsigned_like(x.dtype)))
    return converted(count, x.dtype, x.weak_type)


def _leading_zeros(x: Array) -> Array:
    _require(x, INTEGER, "clz")
    for doubling in range((8 * x.itemsize - 1).bit_length()):  # set all bits below the highest
        x = x | x >> (1 << doubling)
    return _population_count(~x)


neg = _unary("neg", ops.neg, "-x")
abs = _unary("abs", operators.absolute, "|x|")
sign = _unary("sign", jnp.sign, "x / |x|, or x where that is zero or NaN")
floor = _unary("floor", ops.floor, "rounding down")
ceil = _unary("ceil", ops.ceil, "rounding up")
is_finite = _unary("is_finite", _is_finite, "test for being neither infinite nor NaN")
square = _unary("square", lambda x: integer_pow(x, 2), "x * x")
reciprocal = _unary("reciprocal", lambda x: integer_pow(x, -1), "1 / x")
sqrt = _approximate("sqrt", elementary.sqrt, "square root")
rsqrt = _approximate("rsqrt", elementary.rsqrt, "1 / sqrt(x)")
cbrt = _approximate("cbrt", elementary.cbrt, "cube root")
exp = _approximate("exp", elementary.exp, "e ** x")
exp2 = _approximate("exp2", elementary.exp2, "2 ** x")
expm1 = _approximate("expm1", elementary.expm1, "exp(x) - 1, accurate near zero")
log = _approximate("log", elementary.log, "natural logarithm")
log1p = _approximate("log1p", elementary.log1p, "log(1 + x), accurate near zero")
logistic = _approximate("logistic", elementary.logistic, "1 / (1 + exp(-x))")
sin = _approximate("sin", elementary.sin, "sine")
cos = _approximate("cos", elementary.cos, "cosine")
tan = _approximate("tan", elementary.tan, "tangent")
asin = _unary("asin", elementary.asin, "inverse sine")
acos = _unary("acos", elementary.acos, "inverse cosine")
atan = _unary("atan", elementary.atan, "inverse tangent")
sinh = _unary("sinh", elementary.sinh, "hyperbolic sine")
cosh = _unary("cosh", elementary.cosh, "hyperbolic cosine")
tanh = _approximate("tanh", elementary.tanh, "hyperbolic tangent")
asinh = _unary("asinh", elementary.asinh, "inverse hyperbolic sine")
acosh = _unary("acosh", elementary.acosh, "inverse hyperbolic cosine")
atanh = _unary("atanh", elementary.atanh, "inverse hyperbolic tangent")
erf = _unary("erf", elementary.erf, "error function")
erfc = _unary("erfc", elementary.erfc, "1 - erf(x), accurate in the tail")
real = _unary("real", ops.real, "real part of a complex array")
imag = _unary("imag", ops.imag, "imaginary part of a complex array")
conj = _unary(
    "conj",
    lambda x: ops.conj(x) if x.dtype in COMPLEX else ops.complex_(x, like(x, 0)),
    "complex conjugate; the result is complex even for a real array",
)
bitwise_not = _unary("bitwise_not", ops.not_, "~x")
population_count = _unary("population_count", _population_count, "number of set bits")
clz = _unary("clz", _leading_zeros, "number of zeros above the highest set bit")
extend_doc(
    rsqrt,
    """>>> print(f"{ft.lax.rsqrt(16.0):.3f}")
    0.250
    """,
)

add = _binary("add", ops.add, "x + y")
sub = _binary("sub", ops.sub, "x - y")
div = _binary("div", ops.div, "x / y; integers round towards zero")
rem = _binary("rem", ops.rem, "remainder, with the sign of x")
max = _binary("max", jnp.maximum, "maximum; NaN wins")
min = _binary("min", jnp.minimum, "minimum; NaN wins")
atan2 = _binary("atan2", elementary.atan2, "angle whose tangent is x / y")
nextafter = _binary("nextafter", jnp.nextafter, "neighbour of x in the direction of y")
complex = _binary("complex", ops.complex_, "x + iy")
eq = _binary("eq", operators.equal, "x == y")
ne = _binary("ne", operators.not_equal, "x != y")
lt = _binary("lt", ops.lt, "x < y")
le = _binary("le", ops.le, "x <= y")
gt = _binary("gt", ops.gt, "x > y")
ge = _binary("ge", ops.ge, "x >= y")
bitwise_and = _binary("bitwise_and", ops.and_, "x & y")
bitwise_or = _binary("bitwise_or", ops.or_, "x | y")
bitwise_xor = _binary("bitwise_xor", ops.xor, "x ^ y")
shift_left = _binary("shift_left", ops.shift_left, "x << y")
shift_right_arithmetic = _binary(
    "shift_right_arithmetic", _shift_right_as(dtypes.signed_like), "x >> y, repeating the top bit"
)
shift_right_logical = _binary(
    "shift_right_logical", _shift_right_as(dtypes.unsigned_like), "x >> y, filling with zeros"
)


def mul(x: ArrayLike, y: ArrayLike, *, out_dtype: Any = None) -> Array:
    """Elementwise x * y, computed in `out_dtype` if that is given."""
    if out_dtype is None:
        return ops.mul(*same_type("mul", x, y))
    return ops.mul(convert_element_type(x, out_dtype), convert_element_type(y, out_dtype))


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """Elementwise x ** y, for an inexact x. The exponent may be an integer array."""
    if dtype(y) in INTEGER:
        x = as_array(x)
        # In half precision a large exponent would be rounded, and an odd one might become even.
        raised = lambda x: elementary.pow_(x, operators.cast(y, x.dtype, x.weak_type))
        return elementary.widening_halves(raised)(x)
    return elementary.pow_(*same_type("pow", x, y))


def integer_pow(x: ArrayLike, y: int) -> Array:
    """Elementwise x ** y, for a static integer y."""
    return operators.power(x, operator.index(y))


class RoundingMethod(enum.IntEnum):
    """Where `round` sends a value that lies halfway between two integers."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """Elementwise rounding to the nearest integer.

    Ties go away from zero, or with `RoundingMethod.TO_NEAREST_EVEN` to the even integer, as in
    NumPy.
    """
    x = as_array(x)
    nearest = ops.round_(x)
    if RoundingMethod(rounding_method) is RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    tie_went_inwards = ops.abs_(x) - ops.abs_(nearest) == 0.5
    return ops.select(tie_went_inwards, nearest + ops.sign(x), nearest)


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """`x`, kept between `min` and `max` of the same type. At a bound, the derivative is zero."""
    low, x, high = same_type("clamp", min, x, max)
    bounded = ops.minimum(ops.maximum(x, low), high)
    if x.dtype not in FLOATING:
        return bounded
    edge = ops.select(x > high, high, ops.select((x < low) & (low < high), low, _frozen(bounded)))
    return ops.select((low < x) & (x < high), x, ops.select(bounded != bounded, bounded, edge))


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """`on_true` where the boolean `pred` holds, and `on_false` elsewhere.

    The two must have the same shape and type, and `pred` is a scalar or has that shape.
    `numpy.where` is the form that broadcasts and promotes.

    >>> ft.lax.select(jnp.array([True, False]), jnp.array([1, 2]), jnp.array([10, 20]))
    Array([ 1, 20], dtype=int32)
    """
    return select_n(operators.cast(pred, dtypes.bool_), on_false, on_true)


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """Elementwise `cases[which]`. `which` is a scalar, or has the shape of every case."""
    if not cases:
        raise ValueError(located("lax.select_n needs at least one case."))
    which, choices = as_array(which, "which"), same_type("select", *cases)
    if which.dtype not in INTEGER and (which.dtype != dtypes.bool_ or len(cases) > 2):
        raise TypeError(located(f"A {which.dtype} array cannot choose among {len(cases)} cases."))
    shapes = [x.shape for x in choices]
    require_shapes(
        len(set(shapes)) == 1 and which.shape in ((), shapes[0]),
        f"lax.select got a choice of shape {which.shape} among cases of shapes {shapes}.",
        "Broadcast them to one shape, or use functrace.numpy.where.",
    )
    result, reachable = choices[0], choices[1 : dtypes.limits(which.dtype)[1] + 1]
    for position, choice in enumerate(reachable, 1):
        reached = which if which.dtype == dtypes.bool_ else which >= position
        result = ops.select(reached, choice, result)
    return result


def _frozen(x: Array) -> Array:
    return ops.stop_gradient(x) if x.dtype in dtypes.INEXACT else x


def stop_gradient(x: Any) -> Any:
    """A pytree with the same values, through which no derivative flows.

    Forward and reverse mode both treat the result as a constant.

    >>> ft.grad(lambda x: x * ft.lax.stop_gradient(x))(3.0).item()
    3.0
    """
    return trees.map_leaves(
        lambda leaf: _frozen(as_array(leaf)) if is_array_like(leaf) else leaf, x
    )


def dtype(x: Any) -> DType:
    """The element type that `x` has as an array, or that it names."""
    is_type = isinstance(x, (type, np.dtype))
    return dtypes.canonicalize(dtypes.resolve(x)) if is_type else dtype_and_weakness(x)[0]


def convert_element_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """The same values in another element type. Floats saturate on the way to integers.

    >>> ft.lax.convert_element_type(jnp.array([1.75, 300.0]), jnp.int8)
    Array([  1, 127], dtype=int8)
    """
    if new_dtype is None:  # NumPy would read it as float64
        raise ValueError(located("lax.convert_element_type needs a dtype, not None."))
    return operators.cast(operand, dtypes.resolve(new_dtype))


def bitcast_convert_type(operand: ArrayLike, new_dtype: Any) -> Array:
    """The same bits in another real type.

    A narrower type adds a last axis, least significant part first; a wider one consumes it.
    """
    x, target = as_array(operand), dtypes.resolve(new_dtype)
    own, other = dtypes.bit_width(x.dtype), dtypes.bit_width(target)
    if own == other:
        return converted(reinterpreted(x, target), target)
    if {x.dtype, target} & (dtypes.BOOL | COMPLEX | dtypes.KEYS):
        raise TypeError(located(f"Cannot reinterpret the bits of {x.dtype} as {target}."))
    if own > other:
        return reinterpreted(with_unit_axes(x, [x.ndim]), target)
    problem = f"To become {target}, a {x.type} array needs a last axis of length {other // own}."
    require_shapes(x.shape[-1:] == (other // own,), problem)
    return reshaped(reinterpreted(x, target), x.shape[:-1])


def _rounded(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info, rounded = finfo(x.dtype), x
    dropped = builtins.max(info.nmant - mantissa_bits, 0)
    if dropped:
        bits = ops.bitcast(x, dtype=dtypes.unsigned_like(x.dtype))
        bits = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)
        rounded = ops.bitcast(bits >> dropped << dropped, dtype=x.dtype)
    if exponent_bits < info.nexp:
        bias, size = 2 ** (exponent_bits - 1) - 1, ops.abs_(rounded)
        rounded = ops.select(size >= 2.0 ** (bias + 1), rounded * np.inf, rounded)
        rounded = ops.select(size < 2.0 ** (1 - bias), rounded * 0, rounded)
    return converted(ops.select(_is_finite(x), rounded, x), x.dtype, x.weak_type)


# Derivatives are rounded too, as they are by a conversion to a narrower type and back.
_reduce_precision: Primitive = ops.pointwise(
    "reduce_precision",
    FLOATING,
    impl_from(_rounded),
    exact=True,
    linear=True,
    transpose=lambda t, x, **format: [_reduce_precision(t, **format)],
    decompose=_rounded,
)


def reduce_precision(operand: ArrayLike, exponent_bits: int, mantissa_bits: int) -> Array:
    """Round to a narrower float format, ties to even, keeping the type. Subnormals become zero.

    The format has `exponent_bits` and `mantissa_bits`: 8 and 7 for bfloat16, or 5 and 10 for
    float16.
    """
    x = as_array(operand)
    _require(x, FLOATING - dtypes.NARROW, "reduce_precision")
    if exponent_bits < 1 or mantissa_bits < 0:
        problem = f"No format has {exponent_bits} exponent and {mantissa_bits} mantissa bits."
        raise ValueError(located(problem))
    return _reduce_precision(x, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)

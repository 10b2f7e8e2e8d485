"""Pointwise primitives: arithmetic, comparisons, bits and conversions.

Operands share one element type and broadcast as in NumPy. The passes widen a tangent to the
result's shape and sum a cotangent down to its operand's, so the rules here ignore shapes.

For complex numbers a cotangent is transposed without conjugation, as in JAX.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable, Sequence, Set
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import scalar
from functrace.core.dtypes import (
    ANY,
    BOOL,
    COMPLEX,
    FLOATING,
    HALF,
    INEXACT,
    INTEGER,
    NUMBER,
    REAL,
    DType,
)
from functrace.core.eager import ByType, specialized
from functrace.core.errors import NotLinearError, located
from functrace.core.narrow_floats import is_bfloat16
from functrace.core.primitive import BATCH_RULES, Linear, Primitive, Rule
from functrace.core.types import ArrayType, broadcast_shapes
from functrace.primitives.movement import align_batched, dense

MATH_COST = 32  # of a function of C's maths library, in simple operations


def _common_shape(name: str, types: Sequence[ArrayType]) -> tuple[int, ...]:
    shape = types[0].shape
    if all(other.shape == shape or not other.ndim for other in types):
        return shape
    return broadcast_shapes(*(type.shape for type in types), name=name)


def pointwise(
    name: str,
    accepts: Set[DType],
    impl: Rule,
    jvp: Sequence[Rule | None] = (),
    *,
    result: Callable[[DType], DType] | None = None,
    infer: Rule | None = None,
    exact: bool = False,
    **rules: Any,
) -> Primitive:
    """Declare a pointwise primitive.

    `jvp` has a rule `(tangent, out, *operands, **params)` for each operand; none sees a zero
    tangent, and None stands for a zero derivative. `result` maps the operands' element type to
    the result's. Half precision is computed in float32 and rounded, unless `impl` is `exact`.
    """

    def infer_type(*types: ArrayType, **params: Any) -> ArrayType:
        dtype = types[0].dtype
        usual = dtypes.int8 if dtype in dtypes.NARROW_INTEGERS else dtype
        if usual not in accepts or any(other.dtype != dtype for other in types):
            listed = " and ".join(str(type.dtype) for type in types)
            raise TypeError(located(f"{name} does not accept {listed}.", "Use .astype(...)."))
        dtype = result(dtype) if result else dtype
        weak = dtype != dtypes.bool_ and all(type.weak_type for type in types)
        return ArrayType(_common_shape(name, types), dtype, weak)

    def rounded_impl(xp: Any, *types: ArrayType, **params: Any) -> Rule:
        if types[0].dtype in dtypes.NARROW_INTEGERS:
            wide = [ArrayType(x.shape, dtypes.int8) for x in types]
            function = specialized(impl, xp, wide, params)
            return lambda *buffers: function(*[buffer.astype(np.int8) for buffer in buffers])
        function = specialized(impl, xp, types, params)
        if types[0].dtype not in HALF:
            return function
        return lambda *buffers: function(*[buffer.astype(np.float32) for buffer in buffers])

    def sum_of_partials(tangents: list[Any], out: Array, *operands: Array, **params: Any) -> Any:
        terms = [
            rule(tangent, out, *operands, **params)
            for rule, tangent in zip(jvp, tangents)
            if rule and tangent is not None
        ]
        return functools.reduce(add, terms) if terms else None

    def batch(batched: Sequence[bool], *operands: Array, **params: Any) -> Array:
        rank = max(x.ndim - flag for x, flag in zip(operands, batched))
        aligned = [align_batched(x, rank) if flag else x for x, flag in zip(operands, batched)]
        return primitive(*aligned, **params)

    rules = {"jvp": rules.pop("joint_jvp", sum_of_partials), "batch": batch, **rules}
    evaluate = impl if exact else ByType(rounded_impl)
    primitive = Primitive(name, infer or infer_type, evaluate, pointwise=True, **rules)
    return primitive


def ufunc(name: str) -> Rule:
    """The eager form of a function that NumPy and CuPy both have."""
    return ByType(lambda xp, *types: getattr(xp, name))


def like(x: Array, value: Any) -> Array:
    """A scalar of the same element type as `x`."""
    return scalar(value, x.dtype, x.weak_type)


def converted(x: Array, dtype: DType, weak: bool = False) -> Array:
    """`x` with this element type and weakness."""
    if x.dtype == dtype and x.weak_type == weak:
        return x
    wide = getattr(x, "wide", None) if dtype in (dtypes.float64, dtypes.complex128) else None
    return convert(x if wide is None else wide, dtype=dtype, weak=weak)


def unnarrowed(x: Array) -> Array:
    """`x` exactly, in a standard type, which has the usual infinities and layout of bits."""
    if x.dtype not in dtypes.NARROW:
        return x
    return converted(x, dtypes.float32 if x.dtype in dtypes.NARROW_FLOATS else dtypes.int8)


def _only_linear(operands: Sequence[Any], *cotangents: Callable[[], Array]) -> list[Array | None]:
    return [make() if isinstance(x, Linear) else None for x, make in zip(operands, cotangents)]


def require_known(name: str, *operands: Any) -> None:
    """In a transpose rule: raise if the operation is not linear in these operands."""
    if any(isinstance(x, Linear) for x in operands):
        raise NotLinearError(
            located(f"Cannot transpose a function that is not linear: see {name}.")
        )


def _mul_transpose(cotangent: Array, x: Any, y: Any) -> list[Array | None]:
    require_known("mul", y if isinstance(x, Linear) else x)
    return _only_linear((x, y), lambda: mul(cotangent, y), lambda: mul(x, cotangent))


def _div_transpose(cotangent: Array, x: Any, y: Any) -> list[Array | None]:
    require_known("div", y)
    return [div(cotangent, y), None]


def _complex_mul(xp: Any, x: Any, y: Any) -> Any:
    """NumPy and CuPy use FMAs here, which give `z * conj(z)` an imaginary part."""
    real = x.real * y.real - x.imag * y.imag
    product = xp.empty(real.shape, x.dtype)
    product.real, product.imag = real, x.real * y.imag + x.imag * y.real
    return product


def _complex_div(x: Any, y: Any) -> Any:
    """NumPy takes a reciprocal on the way, which overflows for a divisor at an end of the range."""
    try:
        with np.errstate(over="raise"):
            return np.divide(x, y)
    except FloatingPointError:
        scale = np.where(abs(y) < 1, 4 / np.finfo(y.dtype).eps, 0.25).astype(y.dtype)
        rescaled = (x * scale) / (y * scale)
        return np.where(rescaled == rescaled, rescaled, x / y)


def _div_impl(xp: Any, x: ArrayType, y: ArrayType) -> Rule:
    if x.dtype in INTEGER:
        return functools.partial(_integer_div, xp)
    if x.dtype in COMPLEX:
        return _complex_div
    return xp.divide


def _integer_rem(xp: Any, x: Any, y: Any) -> Any:
    """The remainder has the sign of x; x % 0 is x."""
    if xp is np:
        return np.where(y, np.fmod(x, y), x)
    harmless = (y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0
    y_safe = xp.where(harmless, xp.ones_like(y), y)
    floored = x % y_safe
    truncated = xp.where((floored != 0) & ((x < 0) != (y_safe < 0)), floored - y_safe, floored)
    return xp.where(y == 0, x, truncated)


def _integer_div(xp: Any, x: Any, y: Any) -> Any:
    """The quotient rounds towards zero; x / 0 has all bits set."""
    quotient = (x - _integer_rem(xp, x, y)) // xp.where(y == 0, xp.ones_like(y), y)
    return xp.where(y == 0, ~xp.zeros_like(y), quotient)


def _addition(name: str) -> Primitive:
    transpose = lambda t, x, y: _only_linear((x, y), lambda: t, lambda: t)
    partials = [lambda t, out, x, y: t] * 2
    return pointwise(name, NUMBER, ufunc("add"), partials, transpose=transpose, role="sum")


add = _addition("add")
# Adds the parts of a derivative. Unlike `add`, it may lose the sign of a zero, so the compiler can
# drop the zeros that the transpose of a slice pads with.
accumulate = _addition("accumulate")
BATCH_RULES[accumulate] = BATCH_RULES[add]
neg: Primitive = pointwise(
    "neg", NUMBER, ufunc("negative"), linear=True, transpose=lambda t, x: [neg(t)], role="passes"
)
sub: Primitive = pointwise(
    "sub",
    NUMBER,
    ufunc("subtract"),
    [lambda t, out, x, y: t, lambda t, out, x, y: neg(t)],
    transpose=lambda t, x, y: _only_linear((x, y), lambda: t, lambda: neg(t)),
    role="sum",
)
mul: Primitive = pointwise(
    "mul",
    NUMBER,
    ByType(
        lambda xp, x, y: functools.partial(_complex_mul, xp) if x.dtype in COMPLEX else xp.multiply
    ),
    [lambda t, out, x, y: mul(t, y), lambda t, out, x, y: mul(x, t)],
    transpose=_mul_transpose,
    role="product",
)
div: Primitive = pointwise(
    "div",
    NUMBER,
    ByType(_div_impl),
    # Not -x / y**2: the square can overflow or vanish when the derivative does not.
    [lambda t, out, x, y: div(t, y), lambda t, out, x, y: mul(t, neg(div(out, y)))],
    transpose=_div_transpose,
    role="passes",
    cost=5,
)
rem = pointwise(
    "rem",
    REAL,
    lambda xp, x, y: _integer_rem(xp, x, y) if x.dtype in INTEGER else xp.fmod(x, y),
    [lambda t, out, x, y: t, lambda t, out, x, y: -t * round_((x - out) / y)],
    cost=16,
)


def _extremum(name: str, function: str, wins: Callable[[Array, Array], Array]) -> Primitive:
    """The winner takes the tangent, and a tie shares it evenly."""

    def share(t: Array, x: Array, y: Array) -> Array:
        return select(wins(x, y), t, select(eq(x, y), t * 0.5, like(t, 0)))

    partials = [lambda t, out, x, y: share(t, x, y), lambda t, out, x, y: share(t, y, x)]
    return pointwise(name, REAL | BOOL, ufunc(function), partials, role="passes")


maximum = _extremum("max", "maximum", lambda x, y: gt(x, y))
minimum = _extremum("min", "minimum", lambda x, y: lt(x, y))


def _abs_jvp(t: Array, out: Array, x: Array) -> Array:
    if x.dtype in COMPLEX:
        return real(t * conj(x / select(out == 0, like(out, 1), out)))
    return select(x >= 0, t, -t)


def _sign_impl(xp: Any, x: Any) -> Any:
    return xp.where((x == 0) | (x != x), x, xp.sign(x))


abs_ = pointwise("abs", NUMBER, ufunc("absolute"), [_abs_jvp], result=dtypes.to_real, role="passes")
sign = pointwise("sign", REAL, _sign_impl)
floor = pointwise("floor", FLOATING, ufunc("floor"), role="passes")
ceil = pointwise("ceil", FLOATING, ufunc("ceil"), role="passes")
round_: Primitive = pointwise("round", FLOATING, ufunc("rint"), role="passes")  # ties go to even


def _comparison(name: str, function: str, accepts: Set[DType]) -> Primitive:
    return pointwise(
        name, accepts, ufunc(function), result=lambda _: dtypes.bool_, role="comparison"
    )


eq: Primitive = _comparison("eq", "equal", ANY - dtypes.WIDE_KEYS)
ne: Primitive = _comparison("ne", "not_equal", ANY - dtypes.WIDE_KEYS)
lt: Primitive = _comparison("lt", "less", REAL | BOOL)
le: Primitive = _comparison("le", "less_equal", REAL | BOOL)


def gt(x: Array, y: Array) -> Array:
    return lt(y, x)


def ge(x: Array, y: Array) -> Array:
    return le(y, x)


and_ = pointwise("and", INTEGER | BOOL, ufunc("bitwise_and"))
or_ = pointwise("or", INTEGER | BOOL, ufunc("bitwise_or"))
xor = pointwise("xor", INTEGER | BOOL, ufunc("bitwise_xor"))
not_ = pointwise("not", INTEGER | BOOL, ufunc("invert"))


# A count that is negative, or the width or more, shifts everything out, as it does in NumPy.
shift_left = pointwise("shift_left", INTEGER, ByType(lambda xp, x, y: xp.left_shift))
# Arithmetic for signed types, logical for unsigned ones.
shift_right = pointwise("shift_right", INTEGER, ByType(lambda xp, x, y: xp.right_shift))


def _select_type(condition: ArrayType, x: ArrayType, y: ArrayType) -> ArrayType:
    if condition.dtype != dtypes.bool_ or x.dtype != y.dtype:
        problem = f"select needs a boolean and two equal types, not {condition}, {x} and {y}."
        raise TypeError(located(problem))
    shape = _common_shape("select", (condition, x, y))
    return ArrayType(shape, x.dtype, x.weak_type and y.weak_type)


def _select_jvp(tangents: list[Any], out: Array, condition: Array, x: Array, y: Array) -> Array:
    return select(condition, *(like(out, 0) if t is None else t for t in tangents[1:]))


def _select_transpose(t: Array, condition: Any, x: Any, y: Any) -> list[Array | None]:
    require_known("select", condition)
    taken = lambda: select(condition, t, like(t, 0))
    return [None, *_only_linear((x, y), taken, lambda: select(condition, like(t, 0), t))]


select: Primitive = pointwise(
    "select",
    ANY,
    ufunc("where"),
    infer=_select_type,
    exact=True,
    joint_jvp=_select_jvp,
    transpose=_select_transpose,
    role="passes",
)


def _convert_type(x: ArrayType, *, dtype: DType, weak: bool) -> ArrayType:
    if x.dtype != dtype and {x.dtype, dtype} & dtypes.KEYS:
        problem = f"Cannot convert {x.dtype} to {dtype}."
        raise TypeError(located(problem, "Use random.key_data or random.wrap_key_data."))
    return ArrayType(x.shape, dtype, weak)


def _saturated(xp: Any, dtype: DType, x: Any) -> Any:
    """Floats saturate on the way to integers, and NaN gives 0."""
    least, greatest = dtypes.limits(dtype)
    if xp is np and x.size and float(least) <= x.min() and x.max() < float(greatest + 1):
        return x.astype(dtype)
    too_great = x >= float(greatest + 1)
    inside = xp.where(too_great | (x != x), x.dtype.type(0), xp.maximum(x, float(least)))
    return xp.where(too_great, dtype.type(greatest), inside.astype(dtype))


def _converter(xp: Any, x: ArrayType, *, dtype: DType, weak: bool) -> Rule:
    if dtypes.storage(x.dtype) == dtypes.storage(dtype):
        return lambda buffer: buffer
    then = lambda between: _converter(xp, ArrayType((), between), dtype=dtype, weak=weak)
    if x.dtype in COMPLEX and dtype in REAL:
        rest = then(dtypes.to_real(x.dtype))
        return lambda buffer: rest(buffer.real)
    if x.dtype in dtypes.NARROW_INTEGERS:
        rest = then(dtypes.int8)
        return lambda buffer: rest(buffer.astype(np.int8))
    if dtype in dtypes.NARROW_INTEGERS and x.dtype in INEXACT:
        saturated, limits = _converter(xp, x, dtype=dtypes.int8, weak=weak), dtypes.limits(dtype)
        return lambda buffer: saturated(buffer).clip(*limits).astype(dtype)
    is_foreign = is_bfloat16(dtype) or dtype in dtypes.NARROW_FLOATS
    if x.dtype != dtypes.float32 != dtype and (x.dtype in HALF or is_foreign):
        rest = then(dtypes.float32)
        return lambda buffer: rest(buffer.astype(np.float32))
    if x.dtype in FLOATING and dtype in INTEGER:
        return functools.partial(_saturated, xp, dtype)
    return operator.methodcaller("astype", dtype)


convert: Primitive = pointwise(
    "convert",
    ANY,
    ByType(_converter),
    infer=_convert_type,
    exact=True,
    linear=True,
    transpose=lambda t, x, *, dtype, weak: [converted(t, x.type.dtype, x.type.weak_type)],
    role="passes",
)


def _bitcast_type(x: ArrayType, *, dtype: DType) -> ArrayType:
    if x.dtype.itemsize != dtype.itemsize or {x.dtype, dtype} & (BOOL | COMPLEX):
        raise TypeError(located(f"Cannot reinterpret the bits of {x.dtype} as {dtype}."))
    return ArrayType(x.shape, dtype)


bitcast = pointwise(
    "bitcast",
    ANY,
    ByType(lambda xp, x, *, dtype: operator.methodcaller("view", dtypes.storage(dtype))),
    infer=_bitcast_type,
    exact=True,
)

stop_gradient = pointwise("stop_gradient", ANY, lambda xp, x: x, exact=True, decompose=lambda x: x)
# Marks the bits of a key that is used again on purpose.
cloned = pointwise("cloned", INTEGER, lambda xp, x: x, exact=True, decompose=lambda x: x)


def _complex_impl(xp: Any, x: Any, y: Any) -> Any:
    result = xp.empty(np.broadcast_shapes(x.shape, y.shape), dtypes.to_complex(x.dtype))
    result.real, result.imag = x, y
    return result


complex_: Primitive = pointwise(
    "complex",
    FLOATING - HALF,
    _complex_impl,
    result=dtypes.to_complex,
    joint_jvp=lambda tangents, out, *parts: complex_(*dense(tangents, parts)),
    transpose=lambda t, x, y: _only_linear((x, y), lambda: real(t), lambda: neg(imag(t))),
)
real: Primitive = pointwise(
    "real",
    COMPLEX,
    lambda xp, x: x.real,
    result=dtypes.to_real,
    linear=True,
    transpose=lambda t, x: [complex_(t, like(t, 0))],
)
imag: Primitive = pointwise(
    "imag",
    COMPLEX,
    lambda xp, x: x.imag,
    result=dtypes.to_real,
    linear=True,
    transpose=lambda t, x: [complex_(like(t, 0), neg(t))],
)


def conj(x: Array) -> Array:
    """The complex conjugate; a real array is its own."""
    return complex_(real(x), neg(imag(x))) if x.dtype in COMPLEX else x


_ROTATIONS = (17, 29, 16, 24), (13, 15, 26, 6)  # in even and in odd groups of rounds
_PARITY = 0x1BD11BDA
_FEW_HASHES = 192  # with more, NumPy's hundred calls take less time than Python's long integers


def threefry_rounds(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on anything that acts as uint32."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[group % 2]:
            a = a + b
            b = (b << distance | b >> 32 - distance) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def _threefry_of_arrays(key: Any, counter: Any) -> Any:
    words = [((x >> 32).astype(np.uint32), x.astype(np.uint32)) for x in (key, counter)]
    high, low = threefry_rounds(*words)
    return high.astype(np.uint64) << 32 | low.astype(np.uint64)


def _threefry_of_few(shape: tuple[int, ...], ones: int, key: Any, counter: Any) -> Any:
    """The same rounds on Python integers that hold every element, in 64 bits each.

    `ones` has a 1 in each element. Carries gather in the upper halves until they are masked away.
    """
    mask = ones * 0xFFFFFFFF
    keys, counters = (
        int.from_bytes(x.tobytes(), sys.byteorder) * (1 if x.ndim else ones) for x in (key, counter)
    )
    first, second = keys >> 32 & mask, keys & mask
    schedule = (first, second, first ^ second ^ ones * _PARITY)
    a, b = (counters >> 32 & mask) + first, (counters & mask) + second & mask
    for group in range(1, 6):
        for distance in _ROTATIONS[group % 2]:
            a += b
            b = ((b << 32 | b) >> 32 - distance ^ a) & mask
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + ones * group & mask
    data = ((a & mask) << 32 | b).to_bytes(8 * math.prod(shape), sys.byteorder)
    return np.ndarray(shape, np.uint64, bytearray(data))


def _threefry_impl(xp: Any, key: ArrayType, counter: ArrayType) -> Rule:
    shape, size = max((key.shape, key.size), (counter.shape, counter.size))
    if xp is np and size <= _FEW_HASHES and {key.shape, counter.shape} <= {shape, ()}:
        return functools.partial(_threefry_of_few, shape, (1 << 64 * size) // ((1 << 64) - 1))
    return _threefry_of_arrays


# Hashes a counter under a key. Each of the three holds two 32-bit words, high word first.
threefry = pointwise("threefry", frozenset([dtypes.uint64]), ByType(_threefry_impl), cost=80)

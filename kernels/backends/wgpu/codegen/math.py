"""The maths functions: the vector CPU code's expansions, with all that they leave to C.

WGSL's own functions may be wrong in most of their digits. The function `rare_NAME` serves the
arguments for which the expansion of NAME has a patch. `sources/numbers.wgsl` has those with loops.
"""

import decimal
import math
from collections.abc import Callable

import numpy as np

from functrace.core.dtypes import DType, float32, float64, int32, signed_like
from functrace.kernels.ir.scalar import Node, Op
from functrace.kernels.lowering import math as common
from functrace.kernels.lowering import rare_math
from functrace.kernels.lowering.math import fma, polynomial, with_logarithm_limits
from functrace.kernels.lowering.rare_math import with_sign_of

Pair = tuple[Node, Node]  # a sum that is not rounded, which has twice the precision

_PRECISE = decimal.Context(prec=40)


def _call(name: str, *operands: Node) -> Node:
    return operands[0].graph.call(name, *operands)


def _constant(value: decimal.Decimal, like: Node) -> Pair:
    high = like.graph.const(float(value), like.dtype)
    rest = _PRECISE.subtract(value, decimal.Decimal(high.value))  # type: ignore[attr-defined]
    return high, like.graph.const(float(rest), like.dtype)


def _exact_sum(large: Node, small: Node) -> Pair:
    """`large` must be zero, or have no lower exponent."""
    total = large + small
    return total, large - total + small


def _sum(large: Pair, small: Pair) -> Pair:
    high, low = _exact_sum(large[0], small[0])
    return _exact_sum(high, low + (large[1] + small[1]))


def _product(a: Pair, b: Pair) -> Pair:
    high = a[0] * b[0]
    return high, fma(a[0], b[1], fma(a[1], b[0], fma(a[0], b[0], -high)))


def _precise_log(x: Node) -> Pair:
    """Of a positive, finite number, by log(1 + m) = 2 atanh(m / (2 + m))."""
    (exponent, m), zero = common.exponent_and_offset(x), x.graph.const(0, x.dtype)
    divisor, lost = _exact_sum(x.graph.const(2, x.dtype), m)
    high = m / divisor
    s = high, fma(-high, lost, fma(-high, divisor, m)) / divisor
    square, odd = _product(s, s), range(5, 17 if x.dtype == float32 else 29, 2)
    tail = square[0] * polynomial(square[0], [2 / n for n in odd])
    series = _sum(_constant(_PRECISE.divide(2, 3), x), (tail, zero))
    rest = _sum((s[0] * 2, s[1] * 2), _product(_product(square, s), series))
    return _sum(_product((exponent, zero), _constant(_PRECISE.ln(2), x)), rest)


def _precise_exp(x: Pair, halvings: int = 0) -> Node:
    """exp(x) / 2**halvings."""
    dtype, (ln2, ln2_rest) = x[0].dtype, _constant(_PRECISE.ln(2), x[0])
    info, (least, most) = np.finfo(dtype), (-104, 90) if dtype == float32 else (-746, 711)
    k = (x[0] * (1 / math.log(2))).unary(Op.ROUND)
    r, lost = _exact_sum(fma(-k, ln2, x[0]), fma(-k, ln2_rest, x[1]))
    terms = [1 / math.factorial(n) for n in range(2, 9 if dtype == float32 else 15)]
    high, low = _exact_sum(k.graph.const(1, dtype), r)
    y = high + (low + fma(r * r, polynomial(r, terms), fma(lost, r, lost)))
    inside = (x[0] > least) & (x[0] < most)
    biased = inside.choose(k, 0).to(int32) + (2 * (info.maxexp - 1) - halvings)
    for part in biased >> 1, biased - (biased >> 1):  # in two steps, as each must be normal
        y = y * (part.to(signed_like(dtype)) << info.nmant).bits_as(dtype)
    return (x[0] <= least).choose(0, (x[0] >= most).choose(math.inf, y))


def _is_whole(x: Node) -> Node:
    return x.unary(Op.FLOOR).equals(x)


def power(x: Node, y: Node) -> Node:
    a = abs(x)
    high, low = _precise_log(a)
    size = _precise_exp(
        _product((with_logarithm_limits(a, high), low), (y, y.graph.const(0, y.dtype)))
    )
    size = (y.equals(0) | a.equals(1) & (y.equals(y) | (x > 0))).choose(1, size)
    signed = (_is_whole(y) & ~_is_whole(y * 0.5)).choose(with_sign_of(size, x), size)
    return ((x < 0) & (a < math.inf) & ~_is_whole(y)).choose(math.nan, signed)


def log10(x: Node) -> Node:
    high, low = _product(_precise_log(x), _constant(_PRECISE.divide(1, _PRECISE.ln(10)), x))
    return with_logarithm_limits(x, high + low)


def cbrt(x: Node) -> Node:
    a = abs(x)
    rough = _call("exp", _call("log", a) * (1 / 3))
    size = fma(a / (rough * rough) - rough, 1 / 3, rough)
    return ((a > 0) & (a < math.inf)).choose(with_sign_of(size, x), x)


def rare_expm1(x: Node) -> Node:
    return _call("exp", x)


def rare_cosh(x: Node) -> Node:
    return _precise_exp((abs(x), x.graph.const(0, x.dtype)), halvings=1)


def rare_sinh(x: Node) -> Node:
    return with_sign_of(rare_cosh(x), x)


def rare_asinh(x: Node) -> Node:
    return with_sign_of(_call("log", abs(x)) + math.log(2), x)


def rare_acosh(x: Node) -> Node:
    return (x < 1).choose(math.nan, rare_asinh(x))


def rare_atanh(x: Node) -> Node:
    return x.graph.const(math.nan, x.dtype)


def rare_atan2(y: Node, x: Node) -> Node:
    """The angle of a point of ordinary size in the same direction."""
    infinite = [abs(v).equals(math.inf) for v in (y, x)]
    either, one = infinite[0] | infinite[1], x.graph.const(1, x.dtype)
    up, across = (
        either.choose(with_sign_of(flag.to(x.dtype), v), v * 0.25)
        for v, flag in zip((y, x), infinite)
    )
    across = (x.equals(0) & y.equals(0)).choose(with_sign_of(one, x), across)
    angle = with_sign_of(rare_math.whole_angle(up, across), y)
    return (x.equals(x) & y.equals(y)).choose(angle, math.nan)


def turned_sine(r: Node, quarter_turns: Node) -> Node:
    (sine, cosine), quadrant = common.sine_and_cosine(r), quarter_turns.to(int32)
    y = (quadrant & 1).differs(0).choose(cosine, sine)
    return (quadrant & 2).differs(0).choose(-y, y)


def turned_tangent(r: Node, quarter_turns: Node) -> Node:
    (sine, cosine), odd = common.sine_and_cosine(r), (quarter_turns.to(int32) & 1).differs(0)
    return odd.choose(-cosine, sine) / odd.choose(sine, cosine)


def rare_lgamma(x: Node) -> Node:
    """In float32, of a number that is huge or not positive. The latter is reflected."""
    a = abs(x).to(float64)
    huge, turns = a * (_call("log", a) - 1), abs(a - a.unary(Op.ROUND))
    reflected = -_call("log", a * _call("sin", turns * math.pi) * (1 / math.pi))
    y = (x > 0).choose(huge, reflected - rare_math.wide_lgamma(a)).to(float32)
    return ((x <= 0) & _is_whole(x) | x.equals(math.inf)).choose(math.inf, y)


_FOR_BOTH: list[Callable[..., Node]] = [log10, cbrt, turned_sine, turned_tangent, rare_expm1]
_FOR_BOTH += [rare_cosh, rare_sinh, rare_asinh, rare_acosh, rare_atanh, rare_atan2]
FUNCTIONS: dict[tuple[str, DType], Callable[..., Node]] = {
    **common.FUNCTIONS,
    **rare_math.FUNCTIONS,
    **{(f.__name__, dtype): f for f in _FOR_BOTH for dtype in (float32, float64)},
    **{("pow", dtype): power for dtype in (float32, float64)},
    ("rare_lgamma", float32): rare_lgamma,
}


def two_over_pi(bits: int) -> int:
    """The first `bits` of its fraction, by Machin's formula."""
    one = 1 << bits + 64

    def arccotangent(n: int) -> int:
        return sum(
            (-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4 + 16)
        )

    return (2 * one << bits) // (16 * arccotangent(5) - 4 * arccotangent(239))

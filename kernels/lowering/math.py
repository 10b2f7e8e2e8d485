"""Vectorizable versions of C's maths functions, as expansions into scalar nodes.

Rare arguments that an expansion cannot serve fall back to the C library, through `patch`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from functrace.core.dtypes import DType, float32, float64, signed_like, unsigned_like
from functrace.kernels.ir.scalar import Node, Op

# Minimax fits. Where there is none, a Taylor series runs to the precision of the type.
_EXP_32 = [0.49999994, 0.1666652, 0.041668393, 0.008368756, 0.0013814517]
_EXP_TAYLOR = [1 / math.factorial(n + 2) for n in range(12)]
_LOG_32 = [-0.49999988, 0.33333325, -0.25001583, 0.20001975, -0.16609082, 0.14181812]
_LOG_32 += [-0.13242984, 0.12904505, -0.07621871]
_TANH_32 = (
    [1, 0.1337972, 0.0034940366, 2.0583515e-05, 1.3319114e-08],
    [1, 0.46713036, 0.025871081, 0.00032830963, 7.7620376e-07],
)
_ERF_32 = (  # its last digits are chosen for the least error after rounding
    [1.1283792, 0.190407, 0.05274879, 0.0037656392, 0.00028488363, 2.0500895e-06],
    [1, 0.5020766, 0.11410929, 0.014969261, 0.0011625424, 3.8091723e-05],
)
# Each constant as a sum of terms of the type, so that multiples of it can be taken away exactly.
_LN2 = {float32: (0.693359375, -2.12194440e-4), float64: (math.log(2), 2.3190468138462996e-17)}
HALF_PI = {
    float32: (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    float64: (math.pi / 2, 6.123233995736766e-17, -1.4973849048591698e-33),
}


def fma(a: Node, b: Node | float, c: Node | float) -> Node:
    b = b if isinstance(b, Node) else a.graph.const(b, a.dtype)
    c = c if isinstance(c, Node) else a.graph.const(c, a.dtype)
    return a.graph.node(Node, Op.FMA, a.dtype, (a, b, c))


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        total = fma(total, x, coefficient)
    return total


def clamp(x: Node, low: float, high: float) -> Node:
    return x.at_least(low).at_most(high)


def patch(name: str, condition: Node, value: Node, *arguments: Node) -> Node:
    return value.graph.call(name, condition, value, *arguments, op=Op.PATCH)


def nearest_multiple(x: Node, parts: Sequence[float], offset: int = 0) -> tuple[Node, Node]:
    """With x = k * sum(parts) + r: an integer whose low bits are those of k + `offset`, and r.

    Adding a large constant rounds k, and leaves it in the last bits of the sum.
    """
    magic = x.graph.const(1.5 * 2.0 ** np.finfo(x.dtype).nmant + offset, x.dtype)
    shifted = fma(x, 1 / sum(parts), magic)
    for part in parts:
        x = fma(shifted - magic, -part, x)
    return shifted.bits_as(unsigned_like(x.dtype)), x


def _bias(dtype: DType) -> int:
    return int(np.finfo(dtype).maxexp) - 1


def _with_exponent(bits: Node, dtype: DType) -> Node:
    return (bits << np.finfo(dtype).nmant).bits_as(dtype)


def _exp_series(r: Node, *, fitted: bool) -> Node:
    """(exp(r) - 1 - r) / r**2."""
    if r.dtype != float32:
        return polynomial(r, _EXP_TAYLOR)
    return polynomial(r, _EXP_32 if fitted else _EXP_TAYLOR[:7])


def exponential(x: Node, ln2: Sequence[float], unit: float = 1.0) -> Node:
    """exp(x * unit), for an x not far outside the type's range. `ln2` is log(2) / unit."""
    k, r = nearest_multiple(x, ln2, 2 * _bias(x.dtype))
    r = r * unit
    y = fma(fma(_exp_series(r, fitted=True), r, 1), r, 1)
    # Scaling in two steps gets overflow and subnormal results right.
    return y * _with_exponent(k >> 1, x.dtype) * _with_exponent(k - (k >> 1), x.dtype)


def exp(x: Node) -> Node:
    limits = (-104, 89) if x.dtype == float32 else (-746, 710)
    # Some processors are very slow to underflow, and masked scores would make them do so often.
    vanishes = x < limits[0]
    inside = vanishes.choose(0, x.at_most(limits[1]))
    return vanishes.choose(0, exponential(inside, _LN2[x.dtype]))


def expm1(x: Node) -> Node:
    k, r = nearest_multiple(clamp(x, -50, 80), _LN2[x.dtype], _bias(x.dtype))
    scale = _with_exponent(k, x.dtype)
    y = fma(fma(r * r, _exp_series(r, fitted=False), r), scale, scale - 1)
    return patch("expm1", x > 80, x.equals(0).choose(x, y), x)


def exponent_and_offset(x: Node, *, is_normal: bool = False) -> tuple[Node, Node]:
    """(k, m) with x = 2**k * (1 + m), for a positive, finite x."""
    info, integers = np.finfo(x.dtype), signed_like(x.dtype)
    subnormal = x < float(info.tiny)
    # Measured from the square root of a half, the mantissa lies in [0.707, 1.414).
    origin = np.array(math.sqrt(0.5), x.dtype).view(integers).item()
    bits = (x if is_normal else subnormal.choose(x * 2.0**info.nmant, x)).bits_as(integers) - origin
    exponent = (bits >> info.nmant).to(np.dtype(np.int32)).to(x.dtype)
    exponent = exponent if is_normal else subnormal.choose(exponent - info.nmant, exponent)
    return exponent, ((bits & (1 << info.nmant) - 1) + origin).bits_as(x.dtype) - 1


def log_parts(x: Node, *, is_normal: bool = False) -> tuple[Node, Node]:
    """(k, y) with log(x) = k * log(2) + y, for a positive, finite x."""
    exponent, m = exponent_and_offset(x, is_normal=is_normal)
    if x.dtype == float32:
        y = fma(m * m, polynomial(m, _LOG_32), m)
    else:  # log(1 + m) = 2 atanh(s), arranged so that the rounding of s matters little
        s = m / (m + 2)
        y = fma(s, fma(s * s, polynomial(s * s, [2 / n for n in range(3, 25, 2)]), -m), m)
    return exponent, y


def with_logarithm_limits(x: Node, y: Node) -> Node:
    y = (x > 0).choose(y, (x < 0).choose(math.nan, x.graph.const(-math.inf, x.dtype)))
    return (x < math.inf).choose(y, x)


def log(x: Node) -> Node:
    exponent, rest = log_parts(x)
    return with_logarithm_limits(x, fma(exponent, math.log(2), rest))


def log1p(x: Node) -> Node:
    """The second term restores what rounding 1 + x lost."""
    u = x + 1
    exponent, rest = log_parts(u, is_normal=True)
    corrected = fma(exponent, math.log(2), rest) + (x - (u - 1)) / u
    return u.equals(1).choose(x, with_logarithm_limits(u, corrected))


def _odd_rational(x: Node, limit: float, fit: tuple[Sequence[float], Sequence[float]]) -> Node:
    """The quotient passes 1 before the limit, so it saturates exactly."""
    x = clamp(x, -limit, limit)
    return clamp(x * polynomial(x * x, fit[0]) / polynomial(x * x, fit[1]), -1, 1)


def tanh(x: Node) -> Node:
    if x.dtype == float32:
        return _odd_rational(x, 10.0, _TANH_32)
    grown = expm1(abs(x).at_most(20) * 2)
    size = grown / (grown + 2)
    return (x < 0).choose(-size, x.equals(0).choose(x, size))


def sine_and_cosine(r: Node) -> tuple[Node, Node]:
    """For r within pi / 4 of zero."""
    terms = range(1, 6 if r.dtype == float32 else 10)
    odd = polynomial(r * r, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    even = polynomial(r * r, [1, *((-1) ** n / math.factorial(2 * n) for n in terms)])
    return fma(r * r * r, odd, r), even


def too_large_to_reduce(x: Node) -> Node:
    return abs(x) > (1e5 if x.dtype == float32 else 1e9)


def _sine(name: str, quarter_turns: int) -> Callable[[Node], Node]:
    def expand(x: Node) -> Node:
        k, r = nearest_multiple(x, HALF_PI[x.dtype])
        (sine, cosine), quadrant = sine_and_cosine(r), k + quarter_turns
        y = (quadrant & 1).differs(0).choose(cosine, sine)
        y = (quadrant & 2).differs(0).choose(-y, y)
        y = y if quarter_turns else x.equals(0).choose(x, y)
        return patch(name, too_large_to_reduce(x), y, x)

    return expand


def power(x: Node, y: Node) -> Node:
    """In float32, through float64 so that the error of the logarithm is not magnified."""
    ordinary = (x > 0) & (x < math.inf) & (abs(y) < math.inf)
    return patch("pow", ~ordinary, exp(log(x.to(float64)) * y.to(float64)).to(float32), x, y)


_FOR_BOTH: dict[str, Callable[..., Node]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "sin": _sine("sin", 0),
    "cos": _sine("cos", 1),
}
FUNCTIONS = {(name, t): expand for name, expand in _FOR_BOTH.items() for t in (float32, float64)}
FUNCTIONS["erf", float32] = lambda x: _odd_rational(x, 4.25, _ERF_32)
FUNCTIONS["pow", float32] = power

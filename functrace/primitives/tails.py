"""The tails of the gamma and beta distributions, as logarithms in float64.

A tail is the density at its end times a ratio of moderate size. That is a series or continued
fraction, summed from its far end, or for large parameters a quadrature. Depths are bounded and
chosen beforehand. A test of convergence would stop too soon for the derivative, as a fraction with
a whole parameter ends exactly and its derivative does not.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.tracing import trace_closed
from functrace.core.types import broadcast_shapes
from functrace.primitives.control import any_active, cond, while_
from functrace.primitives.elementary import exp, expm1, log, log1p, sqrt
from functrace.primitives.movement import broadcast_to, full, zeros
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, minimum, stop_gradient
from functrace.primitives.reductions import reduced
from functrace.primitives.special import bernoulli_number, by_precision, digamma, polynomial
from functrace.primitives.stirling import (
    beta_gap,
    doubled,
    log1pmx,
    log_beta_density,
    log_gamma_density,
)

_LARGE, _SMALL = 50, 0.01  # shape parameters beyond these have methods of their own
_SMALL_TERMS = 56


class Tail(NamedTuple):
    """The probability on one side of x, which is the side where it may be tiny."""

    upper: Array
    logarithm: Array


def _doubles(*operands: Array) -> list[Array]:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return [broadcast_to(doubled(x), shape) for x in operands]


def digits_of(x: Array) -> float:
    """The natural logarithm of the accuracy wanted."""
    return by_precision(x, 20.0, 40.0)


def _zeros(x: Array) -> Array:
    return full(x.shape, 0, dtypes.float64)


def _count_down(
    step: Callable[..., Sequence[Array]], depth: Array, fixed: list[Array], state: list[Array]
) -> list[Array]:
    """Repeat `state = step(k, *fixed, *state)` for k from the greatest `depth` down to 1."""
    depth = converted(depth, dtypes.int32)  # NaN gives 0
    operands = [*fixed, reduced(depth, "max", range(depth.ndim)), *state]
    types, place = [x.type for x in operands], len(fixed)

    def body(*values: Array) -> list[Array]:
        k = values[place]
        return [k - 1, *step(doubled(k), *values[:place], *values[place + 1 :])]

    test = trace_closed(lambda *values: [values[place] > 0], types)
    return while_(*operands, test=test, body=trace_closed(body, types), fixed=place)[1:]


def _where_needed(method: Callable[..., Sequence[Array]], wanted: Array, *of: Array) -> list[Array]:
    """`method(wanted, *of)`, which is skipped if no element wants it."""
    types = [x.type for x in (wanted, *of)]
    work = trace_closed(lambda *operands: list(method(*operands)), types)
    skip = trace_closed(lambda *_: list(map(zeros, work.output_types)), types)
    return cond(converted(any_active(wanted), dtypes.int32), wanted, *of, branches=(skip, work))


def _quadrature(
    bend: Callable[..., Array], wanted: Array, digits: float, slope: Array, width: Array, *of: Array
) -> tuple[Array, Array]:
    """The integral of exp(bend(u, *of) - slope * u) over u > 0, and the mean of u under it.

    `bend` starts as -(width * u)**2 / 2. After the substitution u = exp(t - exp(-t)) the integrand
    falls doubly exponentially both ways, which makes the trapezoidal rule converge geometrically.
    """
    spacing, reach = 4.5 / digits, math.log(digits) + 0.1
    scale = stop_gradient(1 / (abs(slope) + width))

    def step(k: Array, slope: Array, scale: Array, *rest: Array) -> list[Array]:
        *of, total, moment = rest
        t = (k - 1) * spacing - reach
        node = exp(t - exp(-t))
        height = exp(bend(scale * node, *of) - slope * scale * node)
        weight = spacing * node * (1 + exp(-t)) * height
        return [total + weight, moment + weight * node]

    depth = where(wanted, 2 * reach / spacing + 2, 0)
    total, moment = _count_down(step, depth, [slope, scale, *of], [_zeros(slope)] * 2)
    total = where(wanted, total, 1)
    return scale * total, scale * moment / total


def _small_step(k: Array, p: Array, inverse: Array, rate: Array, *sums: Array) -> list[Array]:
    series = (k * inverse - 1) * rate / k * (1 / (p + k) + sums[0])
    return [series, sums[1] + (log1p(p / k) - log1p(p * inverse / (1 + (k - 1) * inverse)))]


def _log_tail_of_small(wanted: Array, p: Array, inverse: Array, rate: Array) -> list[Array]:
    """log I_y(p, q) for a small p, where `inverse` is 1 / q and `rate` is q * y.

    It is near 0, and each term is a multiple of p, so the other tail keeps its digits. The series
    is DLMF 8.17.7. The gamma functions are shifted until their logarithms have a short expansion.
    """
    p, inverse, rate = (where(wanted, x, 0.5) for x in (p, inverse, rate))
    depth = where(wanted, _SMALL_TERMS, 0)
    series, shifts = _count_down(_small_step, depth, [p, inverse, rate], [_zeros(p)] * 2)
    # lgamma(z + p) - lgamma(z) is p * (log(m) + rest(1 / m)), where m = z + (p - 1) / 2.
    rest = lambda r: polynomial(r * r, [0, (1 - p * p) / 24, -7 / 960, 31 / 8064])
    shift = _SMALL_TERMS + (p - 1) / 2
    rising = log1p(shift * inverse) + rest(inverse / (1 + shift * inverse))
    own = log(shift + 1) + rest(1 / (shift + 1))
    return [p * (log(rate) + rising - own) + shifts + log1p(p * series)]


class GammaExpansion(NamedTuple):
    """The tail is `ratio` * x * density, and `log_slope` is the derivative in a of its log."""

    upper: Array
    ratio: Array
    log_slope: Array

    @property
    def slope(self) -> Array:
        """The derivative in a of P(a, x), over x * density."""
        return where(self.upper, -self.ratio, self.ratio) * self.log_slope


def _gamma_step(k: Array, a: Array, x: Array, upper: Array, f: Array, slope: Array) -> list[Array]:
    """One level of Legendre's fraction or of the power series, with its derivative in a."""
    inverse = 1 / where(upper, f, a + k)
    ratio = where(upper, k * (a - k), x) * inverse
    return [
        where(upper, (x - a) + (2 * k - 1) + ratio, 1 + ratio * f),
        where(upper, (k - ratio * slope) * inverse - 1, ratio * (slope - f * inverse)),
    ]


def _moderate_gamma(digits: float, wanted: Array, upper: Array, *point: Array) -> Any:
    a, log_x, x = point
    geometric = digits / abs(log_x - log(a + 1))
    depth = where(wanted, digits**2 / 14 + minimum(sqrt(2 * digits * a), geometric), 0)
    start = [where(upper, x + 1 + 2 * stop_gradient(depth), 1), _zeros(x)]
    f, slope = _count_down(_gamma_step, depth, [a, x, upper], start)
    shift = log_x - digamma(where(upper, a, a + 1))
    return where(upper, 1 / f, f / a), shift + where(upper, -slope, slope) / f


def _large_gamma(digits: float, wanted: Array, upper: Array, *point: Array) -> Any:
    """Integrates over u = |log(t / x)|."""
    a, log_x, x = point
    side, gap = 2 * doubled(upper) - 1, x - a
    bend = lambda u, x, side: x * log1pmx(expm1(side * u))
    ratio, mean = _quadrature(bend, wanted, digits, side * gap, sqrt(x), x, side)
    near = abs(gap) < a / 2
    log_ratio = where(near, log1p(where(near, gap / a, 0)), log_x - log(a))
    # log(a) - digamma(a)
    lag = polynomial(1 / a, [0, 0.5, *(float(bernoulli_number(n) / n) for n in range(2, 9))])
    return ratio, log_ratio + lag + side * mean


def gamma_expansion(
    a: Array, log_x: Array, x: Array, digits: float | None = None
) -> GammaExpansion:
    """The expansion in float64. `log_x` is separate because a gamma variate may underflow."""
    digits = digits or digits_of(a)
    a, log_x, x = _doubles(a, log_x, x)
    upper, large = x > a + 1, a >= _LARGE
    # Each method sees a harmless point where the other serves, so that slopes stay finite.
    point = lambda wanted: [upper & wanted, *(where(wanted, y, 1) for y in (a, log_x, x))]
    integrated = _where_needed(functools.partial(_large_gamma, digits), large, *point(large))
    summed = _moderate_gamma(digits, ~large, *point(~large))
    return GammaExpansion(upper, *(where(large, *pair) for pair in zip(integrated, summed)))


def gamma_tail(digits: float, a: Array, x: Array) -> tuple[Tail, Array]:
    """The tail, and the derivative of its logarithm in a."""
    a, x = _doubles(a, x)
    valid = (a >= 0) & (x >= 0) & ((a != x) | (x > 0) & (x < math.inf))
    whole = (x == math.inf) | (a == 0)
    edge = whole | (x == 0) | (a == math.inf) | ~valid
    a, x = where(edge, 1, a), where(edge, 1, x)
    upper, ratio, log_slope = gamma_expansion(a, log(x), x, digits)
    small = (a < _SMALL) & ~upper
    logarithm = log_gamma_density(x, a, drop=0) + log(ratio)
    (refined,) = _where_needed(_log_tail_of_small, small, a, _zeros(a), x)
    logarithm = where(small, refined, logarithm)
    logarithm = where(valid, where(edge, -math.inf, logarithm), math.nan)
    return Tail(where(edge, whole, upper), logarithm), where(edge, 0, log_slope)


def _beta_step(k: Array, p: Array, q: Array, y: Array, slope: Array, f: Array) -> list[Array]:
    """Two levels of DLMF 8.17.22 as one, which with `slope` given does not cancel.

    DiDonato and Morris, "Significant digit computation of the incomplete beta function ratios"
    (1992). `f` is the value of the levels below.
    """
    inverse = 1 / (p + (2 * k - 1))
    part = k * ((q - k) * y * inverse)
    below = k + part + (p + k) / (p + (2 * k + 1)) * (slope + 1 + k * (2 - y)) + f
    return [(p + (k - 1)) * inverse * ((p + q + (k - 1)) * y) * (part / below)]


def _beta_bend(u: Array, total: Array, share: Array, side: Array) -> Array:
    growth = expm1(side * u)
    return total * share * log1pmx(growth) - total * log1pmx(share * growth)


def _large_beta(digits: float, wanted: Array, *point: Array) -> list[Array]:
    """Integrates over the fall in logit(t), which is symmetric in y and 1 - y but for a sign."""
    total, y, rest, slope = point
    share, side = where(y < rest, y, rest), 1 - 2 * doubled(y < rest)
    total, slope = where(wanted, total, _LARGE), where(wanted, slope, _LARGE)
    width = sqrt(total * y * rest)
    return [_quadrature(_beta_bend, wanted, digits, slope, width, total, share, side)[0]]


def _beta_ratio(digits: float, p: Array, q: Array, y: Array, rest: Array, slope: Array) -> Array:
    """The tail below y over y * rest * density. `rest` is 1 - y; `slope` is p - (p + q) * y."""
    large = minimum(p, q) >= _LARGE
    point = p + q, y, rest, slope
    (integral,) = _where_needed(functools.partial(_large_beta, digits), large, *point)
    depth = where(large, 0, digits**2 / 14 + sqrt(digits * minimum(p, q)))
    p, q, slope = (where(large, 1, x) for x in (p, q, slope))
    (f,) = _count_down(_beta_step, depth, [p, q, y, slope], [_zeros(y)])
    return where(large, integral, 1 / (p / (p + 1) * (slope + 1) + f))


def beta_tail(digits: float, a: Array, b: Array, x: Array) -> Tail:
    a, b, x = _doubles(a, b, x)
    # In the limits of the parameters all the mass is at one end.
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    whole = (x == 1) | at_zero & (x > 0)
    edge = whole | (x == 0) | at_one | ~valid
    a, b, x = (where(edge, 0.5, y) for y in (a, b, x))
    gap = beta_gap(x, a, b)
    upper = gap > 1 - 2 * x
    p, q = where(upper, b, a), where(upper, a, b)
    y, rest = where(upper, 1 - x, x), where(upper, x, 1 - x)
    ratio = _beta_ratio(digits, p, q, y, rest, where(upper, gap, -gap))
    small = p < _SMALL
    logarithm = log_beta_density(x, a, b, drop=0) + log(ratio)
    (refined,) = _where_needed(_log_tail_of_small, small, p, 1 / q, q * y)
    logarithm = where(small, refined, logarithm)
    logarithm = where(valid, where(edge, -math.inf, logarithm), math.nan)
    return Tail(where(edge, whole, upper), logarithm)

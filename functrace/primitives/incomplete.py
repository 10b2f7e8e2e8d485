"""The regularized incomplete gamma and beta functions.

Eagerly these come from SciPy. Compiled, each is a series or continued fraction, summed from its
far end in float64: the factor in front is a difference of large logarithms. The depth is chosen
beforehand. A test of convergence would stop too soon for the derivative, as a fraction with a whole
parameter ends exactly and its derivative does not.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import FLOATING
from functrace.core.errors import located
from functrace.core.tracing import trace_closed
from functrace.core.types import broadcast_shapes
from functrace.primitives.control import while_
from functrace.primitives.elementary import exp, log, special, sqrt
from functrace.primitives.movement import broadcast_to, full
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, minimum, pointwise
from functrace.primitives.reductions import reduced
from functrace.primitives.special import by_precision, digamma, lgamma, xlog1py, xlogy

_DEEPEST = 1e7


def _doubles(*operands: Array) -> list[Array]:
    shape = broadcast_shapes(*(x.shape for x in operands))
    return [broadcast_to(converted(x, dtypes.float64), shape) for x in operands]


def _count_down(
    step: Callable[..., Sequence[Array]], depth: Array, fixed: list[Array], state: list[Array]
) -> list[Array]:
    """Repeat `state = step(k, *fixed, *state)` for k from the greatest `depth` down to 1."""
    depth = converted(where(depth > _DEEPEST, _DEEPEST, depth), dtypes.int32)  # NaN gives 0
    operands = [*fixed, reduced(depth, "max", range(depth.ndim)), *state]
    types, place = [x.type for x in operands], len(fixed)

    def body(*values: Array) -> list[Array]:
        k = values[place]
        return [k - 1, *step(converted(k, dtypes.float64), *values[:place], *values[place + 1 :])]

    test = trace_closed(lambda *values: [values[place] > 0], types)
    return while_(*operands, test=test, body=trace_closed(body, types), fixed=place)[1:]


class GammaExpansion(NamedTuple):
    """With D = x**a * exp(-x) / gamma(a): P(a, x) = upper + D * value, and dP/da = D * slope."""

    upper: Array
    value: Array
    slope: Array


def _gamma_step(k: Array, a: Array, x: Array, upper: Array, f: Array, slope: Array) -> list[Array]:
    """One level of Legendre's fraction or of the power series, with its derivative in a."""
    inverse = 1 / where(upper, f, a + k)
    ratio = where(upper, k * (a - k), x) * inverse
    return [
        where(upper, (x - a) + (2 * k - 1) + ratio, 1 + ratio * f),
        where(upper, (k - ratio * slope) * inverse - 1, ratio * (slope - f * inverse)),
    ]


def gamma_expansion(a: Array, log_x: Array, x: Array) -> GammaExpansion:
    """The expansion in float64. `log_x` is separate because a gamma variate may underflow."""
    digits = by_precision(a, 20.0, 40.0)  # the natural logarithm of the accuracy wanted
    a, log_x, x = _doubles(a, log_x, x)
    upper = x > a + 1
    geometric = digits / abs(log_x - log(a + 1))
    depth = digits**2 / 14 + minimum(sqrt(2 * digits * a), geometric)
    start = [where(upper, x + 1 + 2 * depth, 1), full(x.shape, 0, dtypes.float64)]
    f, slope = _count_down(_gamma_step, depth, [a, x, upper], start)
    value = where(upper, -1 / f, f / a)
    slope = where(upper, slope / f**2, (slope - value) / a)
    return GammaExpansion(upper, value, slope + value * (log_x - digamma(a)))


def _gamma_parts(a: Array, x: Array) -> tuple[Array, GammaExpansion]:
    """D and the expansion. Where x is 0 or infinite, D is 0 and the expansion is finite."""
    wide_a, wide_x = _doubles(a, x)
    edge = (wide_x == 0) | (wide_x == math.inf) | (wide_a == math.inf)
    safe_a, safe_x = where(edge, 1, a), where(edge, 1, wide_x)
    front = exp(wide_a * log(safe_x) - safe_x - lgamma(where(edge, 1, wide_a)))
    return where(edge, 0, front), gamma_expansion(safe_a, log(safe_x), safe_x)


def _incomplete_gamma(a: Array, x: Array, *, complement: bool) -> Array:
    front, (upper, value, _) = _gamma_parts(a, x)
    whole = (x == math.inf) | (a == 0)
    upper = converted((upper & (a < math.inf)) | whole, dtypes.float64)
    part = where(whole, 0, front * value)
    result = (1 - upper) - part if complement else upper + part
    valid = (a >= 0) & (x >= 0) & ((a != x) | (x > 0) & (x < math.inf))
    return converted(where(valid, result, math.nan), a.dtype)


def _gamma_slope_in_a(a: Array, x: Array) -> Array:
    front, expansion = _gamma_parts(a, x)
    return converted(front * expansion.slope, a.dtype)


def _gamma_density(a: Array, x: Array) -> Array:
    wide_a, wide_x = _doubles(a, x)
    density = exp(xlogy(wide_a - 1, wide_x) - wide_x - lgamma(wide_a))
    return converted(where(x == math.inf, 0, density), a.dtype)


igamma = pointwise(
    "igamma",
    FLOATING,
    special("gammainc"),
    [
        lambda t, out, a, x: t * _gamma_slope_in_a(a, x),
        lambda t, out, a, x: t * _gamma_density(a, x),
    ],
    decompose=lambda a, x: _incomplete_gamma(a, x, complement=False),
)
igammac = pointwise(
    "igammac",
    FLOATING,
    special("gammaincc"),
    [
        lambda t, out, a, x: t * -_gamma_slope_in_a(a, x),
        lambda t, out, a, x: t * -_gamma_density(a, x),
    ],
    decompose=lambda a, x: _incomplete_gamma(a, x, complement=True),
)


def _beta_step(k: Array, a: Array, b: Array, x: Array, f: Array) -> list[Array]:
    """Two levels of the fraction DLMF 8.17.22."""
    top = a + 2 * k
    even = k * (b - k) * x / ((top - 1) * top)
    odd = (a + k - 1) * (a + b + k - 1) * x / ((top - 2) * (top - 1))
    return [1 - odd / (1 + even / f)]


def _log_beta_density(a: Array, b: Array, x: Array, drop: int) -> Array:
    """The logarithm of x**(a - drop) * (1 - x)**(b - drop) / beta(a, b)."""
    powers = xlogy(a - drop, x) + xlog1py(b - drop, -x)
    return powers + (lgamma(a + b) - lgamma(a) - lgamma(b))


def _betainc(*operands: Array) -> Array:
    digits = by_precision(operands[0], 20.0, 40.0)
    a, b, x = _doubles(*operands)
    swap = x * (a + b + 2) > a + 1
    p, q, y = where(swap, b, a), where(swap, a, b), where(swap, 1 - x, x)
    finite = a + b < math.inf
    depth = where(finite, digits**2 / 14 + sqrt(digits * minimum(a, b)), 0)
    (f,) = _count_down(_beta_step, depth, [p, q, y], [full(x.shape, 1, dtypes.float64)])
    part = exp(_log_beta_density(a, b, x, 0)) / (p * f)
    # In the limits of the parameters all the mass is at one end.
    at_zero, at_one = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
    result = where(swap, 1 - part, part)
    result = where(at_zero | at_one, converted((x == 1) | at_zero & (x > 0), x.dtype), result)
    valid = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    return converted(where(valid, result, math.nan), operands[0].dtype)


def _betainc_impl(xp: Any, *buffers: Any) -> Any:
    # SciPy's single-precision form loses digits, and can overflow.
    return special("betainc")(xp, *(x.astype(dtypes.float64) for x in buffers))


def _betainc_jvp(t: Array, out: Array, *operands: Array) -> Array:
    a, b, x = _doubles(*operands)
    return t * converted(exp(_log_beta_density(a, b, x, 1)), out.dtype)


def _no_parameter_derivative(*_: Any) -> NoReturn:
    problem = "betainc(a, b, x) has a derivative in x only, not in a or b."
    raise ValueError(located(problem, "Apply lax.stop_gradient to a and b."))


betainc = pointwise(
    "betainc",
    FLOATING,
    _betainc_impl,
    [_no_parameter_derivative, _no_parameter_derivative, _betainc_jvp],
    decompose=_betainc,
)

"""The tanh form of GELU, as x * sigmoid(u) for a cubic u.

(1 + tanh(u / 2)) / 2 is sigmoid(u), which is cheaper and does not cancel for negative u. The chain
rule would multiply the sigmoid's slope, once it is 0, by a slope of u that has overflowed. So the
function and its slope are primitives, whose products begin with the factor that vanishes.
"""

import math
from typing import Any

from functrace.core.array import Array
from functrace.core.dtypes import INEXACT
from functrace.primitives.elementary import logistic, logistic_slope, tanh
from functrace.primitives.operators import where
from functrace.primitives.pointwise import pointwise

_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_FLAT_BEYOND = 30  # the curvature has underflowed here, even in float64


def _cubic(x: Any) -> Any:
    return x * (_LINEAR + _CUBIC * (x * x))


def _slope(x: Any, gate: Any, gate_slope: Any) -> Any:
    small = gate_slope * x
    return gate + (small * _LINEAR + small * x * (3 * _CUBIC) * x)


def _slope_impl(xp: Any, x: Any) -> Any:
    u = _cubic(x)
    tail = xp.exp(xp.minimum(u, -u))
    return _slope(x, 1 / (1 + xp.exp(-u)), tail / ((1 + tail) * (1 + tail)))


def _curvature(x: Array) -> Array:
    x = where(abs(x.real) > _FLAT_BEYOND, _FLAT_BEYOND, x)
    u, rate = _cubic(x), _LINEAR + 3 * _CUBIC * (x * x)
    return logistic_slope(u) * (2 * rate + x * (6 * _CUBIC * x - tanh(0.5 * u) * rate * rate))


_gelu_slope = pointwise(
    "gelu_slope",
    INEXACT,
    _slope_impl,
    [lambda t, out, x: t * _curvature(x)],
    decompose=lambda x: _slope(x, logistic(u := _cubic(x)), logistic_slope(u)),
)
approximate_gelu = pointwise(
    "gelu",
    INEXACT,
    lambda xp, x: x * (1 / (1 + xp.exp(-_cubic(x)))),
    [lambda t, out, x: t * _gelu_slope(x)],
    decompose=lambda x: x * logistic(_cubic(x)),
)

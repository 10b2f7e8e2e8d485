"""Activations that are x times a gate: SiLU, and the tanh form of GELU.

(1 + tanh(u / 2)) / 2 is sigmoid(u), which is cheaper and does not cancel for negative u. The chain
rule would multiply the sigmoid's slope, once it is 0, by a factor that has overflowed. So these are
primitives, whose slopes are taken no further out than where the gate is flat.
"""

import math
from typing import Any

from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX, INEXACT
from functrace.primitives.elementary import logistic, logistic_slope, tanh
from functrace.primitives.operators import where
from functrace.primitives.pointwise import pointwise

_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR
FLAT_BEYOND = 1000  # every gate is 0 or 1 here, and its slopes have underflowed, even in float64


def _raised(x: Any, where: Any = where) -> Any:
    return x if x.dtype in COMPLEX else where(x < -FLAT_BEYOND, -FLAT_BEYOND, x)


def _clipped(x: Any, where: Any = where) -> Any:
    return x if x.dtype in COMPLEX else where(x > FLAT_BEYOND, FLAT_BEYOND, _raised(x, where))


def _cubic(x: Any) -> Any:
    return x * (_LINEAR + _CUBIC * (x * x))


def _slope(x: Any, gate: Any, gate_slope: Any) -> Any:
    return gate + gate_slope * (x * (_LINEAR + 3 * _CUBIC * (x * x)))


def _slope_impl(xp: Any, x: Any) -> Any:
    u = _cubic(x := _clipped(x, xp.where))
    tail = xp.exp(xp.minimum(u, -u))
    return _slope(x, 1 / (1 + xp.exp(-u)), tail / ((1 + tail) * (1 + tail)))


def _curvature(x: Array) -> Array:
    x = _clipped(x)
    u, rate = _cubic(x), _LINEAR + 3 * _CUBIC * (x * x)
    return logistic_slope(u) * (2 * rate + x * (6 * _CUBIC * x - tanh(0.5 * u) * rate * rate))


_gelu_slope = pointwise(
    "gelu_slope",
    INEXACT,
    _slope_impl,
    [lambda t, out, x: t * _curvature(x)],
    decompose=lambda x: _slope(_clipped(x), logistic(u := _cubic(x)), logistic_slope(u)),
)
approximate_gelu = pointwise(
    "gelu",
    INEXACT,
    lambda xp, x: _raised(x, xp.where) * (1 / (1 + xp.exp(-_cubic(x)))),
    [lambda t, out, x: t * _gelu_slope(x)],
    decompose=lambda x: _raised(x) * logistic(_cubic(x)),
)
sigmoid_weighted = pointwise(
    "silu",
    INEXACT,
    lambda xp, x: _raised(x, xp.where) * (1 / (1 + xp.exp(-x))),
    [lambda t, out, x: t * (logistic(x) + _clipped(x) * logistic_slope(x))],
    decompose=lambda x: _raised(x) * logistic(x),
)

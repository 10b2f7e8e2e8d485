"""Softmax and the logistic function, and logarithms that need care at 0."""

import math

from functrace._numerics.softmax import masked_log_softmax, masked_softmax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._arguments import Axis
from functrace.numpy._elementwise import inexact
from functrace.primitives import operators, special
from functrace.primitives.elementary import expm1, log, log1p, logistic, widening_halves
from functrace.primitives.special import either, polynomial
from functrace.primitives.stirling import log1pmx

__all__ = [
    "boxcox",
    "boxcox1p",
    "entr",
    "expit",
    "kl_div",
    "log_softmax",
    "logit",
    "rel_entr",
    "softmax",
    "xlog1py",
    "xlogy",
]


def softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """exp(x) / sum(exp(x)), over all axes unless told otherwise."""
    return masked_softmax(x, axis, None)


def log_softmax(x: ArrayLike, /, *, axis: Axis = None) -> Array:
    """x - logsumexp(x), over all axes unless told otherwise."""
    return masked_log_softmax(x, axis, None)


def expit(x: ArrayLike) -> Array:
    """The logistic function, 1 / (1 + exp(-x)): the inverse of `logit`."""
    return logistic(*inexact(x))


def logit(x: ArrayLike) -> Array:
    """log(x / (1 - x)): the inverse of `expit`."""
    (x,) = inexact(x)
    central = lambda p: log1p((2 * p - 1) / (1 - p))
    return either(x > 0.25, x, central, lambda p: log(p) - log1p(-p), 0.25)


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """x * log(y), and 0 where x is 0."""
    return special.xlogy(*inexact(x, y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """x * log(1 + y), and 0 where x is 0."""
    return special.xlog1py(*inexact(x, y))


def entr(x: ArrayLike) -> Array:
    """-x * log(x), which is 0 at 0 and -inf below."""
    (x,) = inexact(x)
    return operators.where(x < 0, -math.inf, -xlogy(x, x))


@widening_halves
def _divergence(p: Array, q: Array, *, balanced: bool) -> Array:
    """p * log(p / q), with q - p added if `balanced`. Near p = q the terms would cancel."""
    outside = (p <= 0) | (q <= 0)
    edge = operators.where((p != p) | (q != q), math.nan, math.inf)
    edge = operators.where((p == 0) & (q >= 0), q - p if balanced else 0, edge)
    p, q = operators.where(outside, 1, p), operators.where(outside, 1, q)
    near = (q > 0.25 * p) & (0.25 * q < p)
    step = operators.where(near, q - p, 0) / operators.where(near, p, 1)
    far = p * (log(p) - log(q))
    close, far = (log1pmx(step), far + (q - p)) if balanced else (log1p(step), far)
    return operators.where(outside, edge, operators.where(near, p * (0 - close), far))


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """p * log(p / q), which is 0 at p = 0 and inf outside its domain."""
    return _divergence(*inexact(p, q), balanced=False)


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """p log(p / q) - p + q, elementwise: a term of the Kullback-Leibler divergence."""
    return _divergence(*inexact(p, q), balanced=True)


def _box_cox(logarithm: Array, power: Array) -> Array:
    exponent = operators.where((power == 0) & (abs(logarithm) == math.inf), 0, logarithm) * power
    small = abs(exponent) < 0.5
    terms = [1 / math.factorial(k + 1) for k in range(special.by_precision(exponent, 9, 16))]
    series = polynomial(operators.where(small, exponent, 0), terms)
    return operators.where(
        small, logarithm * series, expm1(exponent) / operators.where(small, 1, power)
    )


def boxcox(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """(x**lmbda - 1) / lmbda, which is log(x) at lmbda = 0."""
    x, power = inexact(x, lmbda)
    return _box_cox(log(x), power)


def boxcox1p(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """boxcox(1 + x, lmbda), accurate for small x."""
    x, power = inexact(x, lmbda)
    return _box_cox(log1p(x), power)

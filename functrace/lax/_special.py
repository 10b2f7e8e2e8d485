"""Special functions of real arguments. Integers are promoted to floats."""

import math

from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._elementwise import inexact
from functrace.primitives import incomplete, special
from functrace.primitives.elementary import exp, log, widening_halves
from functrace.primitives.movement import full
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted, stop_gradient
from functrace.primitives.stirling import doubled
from functrace.primitives.tails import gamma_expansion
from functrace.transforms.autodiff.api import jvp

__all__ = [
    "bessel_i0e",
    "bessel_i1e",
    "betainc",
    "digamma",
    "erf_inv",
    "igamma",
    "igamma_grad_a",
    "igammac",
    "lgamma",
    "polygamma",
    "random_gamma_grad",
    "zeta",
]


def erf_inv(x: ArrayLike) -> Array:
    """The inverse of the error function."""
    return special.erf_inv(*inexact(x))


def lgamma(x: ArrayLike) -> Array:
    """The logarithm of the absolute value of the gamma function, elementwise."""
    return special.lgamma(*inexact(x))


def digamma(x: ArrayLike) -> Array:
    """The derivative of `lgamma`.

    It has poles at 0 and the negative integers, and approaches log(x) for a large `x`.

    >>> print(f"{ft.lax.digamma(1.0):.4f}")
    -0.5772
    """
    return special.digamma(*inexact(x))


@widening_halves
def _polygamma(m: Array, x: Array) -> Array:
    order = where(m == 0, 1, m)
    # A large factorial goes into the bases of the powers, as it may overflow where they underflow.
    log_factorial, large = special.lgamma(order + 1), order > 8
    unit = exp(where(large, log_factorial / (order + 1), 0))
    size = exp(where(large, 0, log_factorial)) * special.zeta(order + 1, x, unit)
    size = where((m >= 0) & (m % 1 == 0), size, math.nan)
    return where(m == 0, special.digamma(x), where(order % 2 == 0, -size, size))


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """The m-th derivative of `digamma`, for whole m >= 0."""
    order, x = inexact(m, x)
    return _polygamma(stop_gradient(order), x)


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Hurwitz's zeta function: the sum of (q + k)**-x over k >= 0, for x > 1."""
    return special.zeta(*inexact(x, q))


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """The probability that a gamma variate of shape `a` is below `x`."""
    return incomplete.igamma(*inexact(a, x))


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """1 - igamma(a, x), accurate when it is small."""
    return incomplete.igamma(*inexact(a, x), complement=True)


def igamma_grad_a(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative of `igamma` in `a`."""
    a, x = inexact(a, x)
    return jvp(lambda a: incomplete.igamma(a, x), (a,), (full(a.shape, 1, a.dtype),))[1]


def random_gamma_grad(a: ArrayLike, x: ArrayLike) -> Array:
    """The derivative in `a` of a gamma variate `x`, which moves so as to keep `igamma(a, x)`."""
    a, x = inexact(a, x)
    inside = (a > 0) & (x > 0) & (x < math.inf)
    shape, point = where(inside, a, 1), doubled(where(inside, x, 1))
    slope = converted(-gamma_expansion(shape, log(point), point).slope * point, a.dtype)
    return where(inside, slope, where((x == 0) & (a == a), 0, math.nan))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The probability that a beta(a, b) variate is below `x`. Differentiable in `x` only."""
    return incomplete.betainc(*inexact(a, b, x))


def bessel_i0e(x: ArrayLike) -> Array:
    """exp(-|x|) times the modified Bessel function I_0(x)."""
    return special.bessel_i0e(*inexact(x))


def bessel_i1e(x: ArrayLike) -> Array:
    """exp(-|x|) times the modified Bessel function I_1(x)."""
    return special.bessel_i1e(*inexact(x))

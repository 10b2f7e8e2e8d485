"""Special functions of real arguments. Integers are promoted to floats."""

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.primitives import incomplete, special
from functrace.primitives.elementary import exp
from functrace.primitives.operators import promote, where
from functrace.primitives.pointwise import stop_gradient


def _floats(*operands: ArrayLike) -> list[Array]:
    return promote(*operands, to=dtypes.to_inexact)


def erf_inv(x: ArrayLike) -> Array:
    """The inverse of the error function."""
    return special.erf_inv(*_floats(x))


def lgamma(x: ArrayLike) -> Array:
    """log |gamma(x)|."""
    return special.lgamma(*_floats(x))


def digamma(x: ArrayLike) -> Array:
    """The derivative of `lgamma`."""
    return special.digamma(*_floats(x))


@special.widening_halves
def _polygamma(m: Array, x: Array) -> Array:
    order = where(m == 0, 1, m)
    size = exp(special.lgamma(order + 1)) * special.zeta(order + 1, x)
    return where(m == 0, special.digamma(x), where(order % 2 == 0, -size, size))


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """The m-th derivative of `digamma`, for whole m >= 0."""
    order, x = _floats(m, x)
    return _polygamma(stop_gradient(order), x)


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Hurwitz's zeta function: the sum of (q + k)**-x over k >= 0, for x > 1."""
    return special.zeta(*_floats(x, q))


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """The probability that a gamma variate of shape `a` is below `x`."""
    return incomplete.igamma(*_floats(a, x))


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """1 - igamma(a, x), accurate when it is small."""
    return incomplete.igammac(*_floats(a, x))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """The probability that a beta(a, b) variate is below `x`. Differentiable in `x` only."""
    return incomplete.betainc(*_floats(a, b, x))


def bessel_i0e(x: ArrayLike) -> Array:
    """exp(-|x|) times the modified Bessel function I_0(x)."""
    return special.bessel_i0e(*_floats(x))


def bessel_i1e(x: ArrayLike) -> Array:
    """exp(-|x|) times the modified Bessel function I_1(x)."""
    return special.bessel_i1e(*_floats(x))

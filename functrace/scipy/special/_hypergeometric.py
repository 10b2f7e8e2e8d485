"""The hypergeometric functions of Kummer and Gauss."""

import math
import sys
from collections.abc import Callable

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.scipy.special._gamma import gammaln, gammasgn, is_pole, poch
from functrace.scipy.special._support import in_double

__all__ = ["hyp1f1", "hyp2f1"]

_MAX_TERMS = 10**7
_NEAR_ONE = 0.01
_MAX_CANCELLATION = 1e12  # leaves four digits of a double


def _steps(count: Array) -> Array:
    """The length of a loop that serves every element."""
    return jnp.where(count <= _MAX_TERMS, count, 0).astype(dtypes.int32).max(initial=0)


def _shrinking(x: Array) -> Array:
    return jnp.where(abs(x) > 2.0**300, 2.0**-300, jnp.ones_like(x))


def _times_exp(x: Array, exponent: Array) -> Array:
    half = jnp.exp(exponent / 2)
    return x * half * half


def _sum_series(ratio: Callable[[Array], Array], terms: Array) -> tuple[Array, Array]:
    """1 + ratio(0) + ratio(0) * ratio(1) + ..., to this many terms, as a factor and an exponent.

    The sum is rescaled as it goes, since it may overflow when the result does not. One that would
    need too many terms gives NaN, and so does one whose terms cancel to mere rounding errors.
    """

    def add_term(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        term, total, peak, log_scale = state
        step = ratio(k.astype(dtypes.float64))
        term = term * jnp.where((term == 0) & ~jnp.isfinite(step), 0, step)
        scale = _shrinking(term)
        peak = jnp.maximum(peak, abs(lax.stop_gradient(term)))
        return term * scale, (total + term) * scale, peak * scale, log_scale - jnp.log(scale)

    start = (*[jnp.ones_like(terms)] * 3, jnp.zeros_like(terms))
    _, total, peak, log_scale = lax.fori_loop(0, _steps(terms), add_term, start)
    # A total that is small beside modest terms is taken for a root.
    sound = (peak <= _MAX_CANCELLATION * abs(total)) | (peak <= 1e3) & (log_scale == 0)
    return total * jnp.where((terms <= _MAX_TERMS) & sound, 1, math.nan), log_scale


def _ends(p: Array, q: Array) -> Array:
    return is_pole(p) | is_pole(q)


def _kummer_series(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    terms = 40 + 3 * (abs(x) + jnp.sqrt(abs(a * x))) + jnp.maximum(-b, 0)
    ratio = lambda k: (a + k) * x / (jnp.where((a + k == 0) & (b + k == 0), 1, b + k) * (k + 1))
    return _sum_series(ratio, lax.stop_gradient(terms))


def _suits_recurrences(b: Array) -> Array:
    """They magnify errors at each negative denominator."""
    return (b > -8) & ~is_pole(b)


def _kummer_polynomial(degree: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """hyp1f1(-degree, b, x) as a factor and an exponent, by the recurrence DLMF 13.3.1."""

    def raise_degree(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        value, change, exponent = state
        going = k < degree
        change = jnp.where(going, (k * change - x * value) / jnp.where(going, b + k, 1), 0)
        scale = _shrinking(value)
        return (value + change) * scale, change * scale, exponent - jnp.log(scale)

    start = jnp.ones_like(degree), jnp.zeros_like(degree), jnp.zeros_like(degree)
    value, _, exponent = lax.fori_loop(0, _steps(degree), raise_degree, start)
    return value, exponent


def _kummer(p: Array, b: Array, y: Array) -> tuple[Array, Array]:
    """A negative p makes the series alternate, but with b raised far enough it hardly cancels.

    From there the recurrence DLMF 13.3.2 leads down, with errors like those of rounding p.
    """
    alternates = (p < -5) & (y > 0) & _suits_recurrences(b)
    rise = lax.stop_gradient(jnp.where(alternates, jnp.maximum(jnp.ceil(-p * y / 3 - b), 0), 0))
    raised = jnp.stack([b + rise, b + rise + jnp.sign(rise)])
    (value, above), (exponent, other) = _kummer_series(p, raised, y)
    above = above * jnp.exp(other - exponent)

    def lower(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        value, above, exponent = state
        going = i < rise
        offset = rise - i
        c, less = jnp.where(going, b + offset, 1), jnp.where(going, b + (offset - 1), 1)
        below = value + jnp.where(going, y / less * ((value - above) + p / c * above), 0)
        scale = _shrinking(below)
        return below * scale, value * scale, exponent - jnp.log(scale)

    value, _, exponent = lax.fori_loop(0, _steps(rise), lower, (value, above, exponent))
    return value * jnp.where(rise <= _MAX_TERMS, 1, math.nan), exponent


def _kummer_asymptotic(p: Array, b: Array, y: Array) -> tuple[Array, Array]:
    """exp(-y) * hyp1f1(p, b, y) for a large y, as a factor and an exponent (DLMF 13.7.1)."""
    total = jnp.ones_like(y)
    for k in range(12, 0, -1):
        total = 1 + total * (k - p) * (b - p + (k - 1)) / (k * y)
    return total * gammasgn(b) * gammasgn(p), gammaln(b) - gammaln(p) + (p - b) * jnp.log(y)


@in_double
def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    """Kummer's confluent hypergeometric function.

    The cost grows with |a * x| where a and x differ in sign. It is NaN where that would take over
    ten million steps, or where b < -8 and the series cancels to under four digits.
    """
    # Kummer's transformation avoids an alternating series.
    flip = (x < 0) & ~is_pole(a)
    p, y, shift = jnp.where(flip, b - a, a), jnp.where(flip, -x, x), jnp.where(flip, x, 0)
    far = (y > 1e3 + 30 * (abs(p) + abs(b)) ** 2) & ~is_pole(p) & ~is_pole(b)
    value, exponent = _kummer_asymptotic(*(jnp.where(far, v, 1) for v in (p, b, y)))
    asymptotic = _times_exp(value, exponent + jnp.where(far & ~flip, y, 0))
    y, shift = jnp.where(far, 0, y), jnp.where(far, 0, shift)
    # A polynomial is far smaller than its neighbours in p, so it takes only that slope from them.
    finite = is_pole(p) & _suits_recurrences(b) & (p >= -_MAX_TERMS)
    held = lambda value: jnp.where(finite, lax.stop_gradient(value), value)
    value, exponent = _kummer(p, held(b), held(y))
    general = _times_exp(value, exponent + held(shift))
    value, exponent = _kummer_polynomial(lax.stop_gradient(jnp.where(finite, -p, 0)), b, y)
    slope = jnp.where(jnp.isfinite(general), general - lax.stop_gradient(general), 0)
    general = jnp.where(finite, _times_exp(value, exponent + shift) + slope, general)
    return jnp.where(far, asymptotic, general)


def _gauss_series(p: Array, q: Array, c: Array, y: Array) -> tuple[Array, Array]:
    def ratio(k: Array) -> Array:
        above = (p + k) * (q + k)
        return above * y / (jnp.where((above == 0) & (c + k == 0), 1, c + k) * (k + 1))

    rate = jnp.where(_ends(p, q) & (abs(y) > 1 - _NEAR_ONE), 1, 1 - abs(y))
    return _sum_series(ratio, (40 + 4 * (abs(p) + abs(q) + abs(c))) / rate)


def _gauss(p: Array, q: Array, c: Array, y: Array, rest: Array) -> tuple[Array, Array]:
    """hyp2f1 as a factor and an exponent, where `rest` is 1 - y.

    Near 1 the series is too slow, so Taylor steps of the differential equation go the last part of
    the way. Each shrinks `rest` by one factor, small enough that its terms hardly cancel.
    """
    near = (rest < _NEAR_ONE) & (rest > 0) & ~_ends(p, q)
    raised = jnp.stack([jnp.zeros_like(y), near.astype(y.dtype)])
    start = jnp.where(near, 1 - _NEAR_ONE, y)
    (value, slope), (exponent, other) = _gauss_series(p + raised, q + raised, c + raised, start)
    distance = jnp.log(jnp.where(near, rest / _NEAR_ONE, 1))
    p, q, c, begun = (jnp.where(near, v, 1) for v in (p, q, c, value))
    slope = -_NEAR_ONE * p * q / c * jnp.where(near, slope * jnp.exp(other - exponent), 0)
    count = _steps(jnp.ceil(-distance * (3 + abs(p) + abs(q) + abs(c)) / 2))
    stride = distance / jnp.maximum(count, 1)
    t = jnp.expm1(stride)

    def advance(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        """From w to w * (1 + t). The state has the slope in log(w)."""
        value, slope, exponent = state
        w = _NEAR_ONE * jnp.exp(i * stride)

        def add_term(sums: tuple[Array, ...], k: Array) -> tuple[tuple[Array, ...], None]:
            before, last, value, slope = sums  # the terms of orders k and k + 1, the last over t
            drift = (1 - 2 * w) * k + (p + q + 1) * (1 - w) - c
            term = (w * (k + p) * (k + q) * before / (k + 1) - drift * last) * t / (1 - w)
            return (last * t, term / (k + 2), value + term * t / (k + 2), slope + term), None

        sums = value, slope, value + slope * t, slope
        (_, _, value, slope), _ = lax.scan(add_term, sums, jnp.arange(64, dtype=w.dtype))
        scale = _shrinking(value)
        return value * scale, slope * (1 + t) * scale, exponent - jnp.log(scale)

    moved, _, exponent = lax.fori_loop(0, count, advance, (begun, slope, exponent))
    return jnp.where(near, moved, value), exponent


@in_double
def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Gauss's hypergeometric function, for x <= 1.

    It is NaN where its series cancels to under four digits, as large parameters can make it do.
    """
    finite = _ends(a, b)
    beyond, flip = (x >= 1) & ~finite, (x < 0) & ~finite
    # Pfaff's transformations map x < 0 into (0, 1), and Euler's keeps x. Of the two series on
    # offer, the one with fewer alternating terms is taken.
    negative = jnp.where(flip, x, 0)
    y = jnp.where(flip, negative / (negative - 1), jnp.where(beyond, 0, x))
    rest = jnp.where(flip, 1 / (1 - negative), 1 - y)
    alternating = lambda p, q: abs(jnp.minimum(p, 0) - jnp.minimum(q, 0))
    q = jnp.where(flip, c - b, b)
    other = alternating(c - a, c - q) + 2 < alternating(a, q)
    # Near 1 a polynomial comes first: the steps of `_gauss` would lose it among larger solutions.
    other = jnp.where(rest < _NEAR_ONE, ~_ends(a, q) & (other | _ends(c - a, c - q)), other)
    other = other & (y > 0) & ~is_pole(c)
    exponent = jnp.where(other, c - a - q, 0) * jnp.log1p(-jnp.where(other & ~flip, y, 0))
    exponent = exponent - jnp.where(other, b, a) * jnp.log1p(-negative)
    p, q = jnp.where(other, c - a, a), jnp.where(other, c - q, q)
    total, log_scale = _gauss(*jnp.broadcast_arrays(p, q, c, y, rest))
    series = _times_exp(total, exponent + log_scale)
    at_one = beyond & (x == 1) & (c - a - b > 0)
    r, s, t = (jnp.where(at_one, p, safe) for p, safe in ((a, 1), (b, 1), (c, 3)))
    gauss = poch(t - r, r) / poch(t - r - s, r)
    # The tangent at 1 is vertical unless c - a - b > 1. The greatest float stands for its slope.
    rise, run = gauss * r * s, t - r - s - 1
    slope = jnp.where(
        run > 0, rise / jnp.where(run > 0, run, 1), jnp.sign(rise) * sys.float_info.max
    )
    gauss = gauss + slope * jnp.where(at_one, x - 1, 0)
    falls = (x == 1) & (gammasgn(a) * gammasgn(b) * gammasgn(c) < 0)
    return jnp.where(
        at_one, gauss, jnp.where(beyond, jnp.where(falls, -math.inf, math.inf), series)
    )

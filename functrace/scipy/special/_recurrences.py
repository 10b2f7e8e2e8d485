"""Bessel functions, spherical harmonics and hypergeometric series."""

import math
import sys
from collections.abc import Callable

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.numpy._elementwise import inexact
from functrace.primitives.special import modified_bessel
from functrace.scipy.special._gamma import gammasgn, poch
from functrace.scipy.special._support import as_count, in_double

_MOST_TERMS = 10**7
_MOST_CANCELLATION = 1e12  # leaves four digits of a double


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return modified_bessel(*inexact(x), order=0)


def i1(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 1."""
    return modified_bessel(*inexact(x), order=1)


@in_double
def bessel_jn(z: Array, *, v: int, n_iter: int = 50) -> Array:
    """J_0(z) to J_v(z) along a new first axis. The cost grows with |z|, up to ten million.

    The recurrence takes at least `n_iter` steps, and more where `z` needs them.
    """

    def descend(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        higher, total = state
        ratio = z / (2 * k - z * higher)  # J_k / J_(k-1)
        return (ratio, ratio * (total + 2 * (1 - k % 2))), ratio

    size = lax.stop_gradient(abs(z))
    reach = jnp.where(size <= _MOST_TERMS, size + 12 * jnp.cbrt(size), 0).max(initial=0)
    top = jnp.maximum(jnp.maximum(reach.astype(dtypes.int32), v) + 20, n_iter)
    above = lambda i, state: descend(state, (top - i).astype(z.dtype))[0]
    state = lax.fori_loop(0, top - v, above, (jnp.zeros_like(z), jnp.zeros_like(z)))
    (_, total), ratios = lax.scan(descend, state, jnp.arange(1, v + 1, dtype=z.dtype), reverse=True)
    first = jnp.where(size <= _MOST_TERMS, 1 / (1 + total), math.nan)  # J_0 + 2 J_2 + ... = 1
    return jnp.cumprod(jnp.concatenate([first[None], ratios]), axis=0)


def sph_harm_y(
    n: ArrayLike,
    m: ArrayLike,
    theta: ArrayLike,
    phi: ArrayLike,
    diff_n: int | None = None,
    n_max: int | None = None,
) -> Array:
    """The spherical harmonic of degree n and order m, at polar angle theta and azimuth phi.

    Under jit, pass the greatest degree as `n_max`.
    """
    if diff_n is not None:
        raise NotImplementedError(located("`diff_n` is not supported.", "Use jacfwd."))
    n, m, theta, phi = jnp.broadcast_arrays(*inexact(as_count(n), as_count(m), theta, phi))
    degree, order = lax.stop_gradient(n), abs(lax.stop_gradient(m))
    sine, cosine = abs(jnp.sin(theta)), jnp.cos(theta)

    def ascend(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
        """Along the diagonal up to degree |m|, then up the degrees at that order."""
        before, last = state
        diagonal = -jnp.sqrt(1 + 0.5 / k) * sine * last
        gain = jnp.sqrt((4 * k * k - 1) / jnp.maximum(k * k - order**2, 1))
        loss = jnp.sqrt(jnp.maximum((k - 1) ** 2 - order**2, 0) / abs(4 * (k - 1) ** 2 - 1))
        value = jnp.where(k <= order, diagonal, gain * (cosine * last - loss * before))
        return (last, jnp.where(k <= degree, value, last)), None

    greatest = int(degree.max()) if n_max is None else n_max
    start = jnp.zeros_like(theta), jnp.full_like(theta, 1 / math.sqrt(4 * math.pi))
    (_, value), _ = lax.scan(ascend, start, jnp.arange(1, greatest + 1, dtype=theta.dtype))
    value = jnp.where(order > degree, 0, jnp.where((m < 0) & (order % 2 == 1), -value, value))
    return jnp.where(degree > greatest, math.nan, value) * jnp.exp(1j * lax.stop_gradient(m) * phi)


def _steps(count: Array) -> Array:
    """The length of a loop that serves every element."""
    return jnp.where(count <= _MOST_TERMS, count, 0).astype(dtypes.int32).max(initial=0)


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
    sound = (peak <= _MOST_CANCELLATION * abs(total)) | (peak <= 1e3) & (log_scale == 0)
    return total * jnp.where((terms <= _MOST_TERMS) & sound, 1, math.nan), log_scale


def _is_polynomial(a: Array) -> Array:
    return (a <= 0) & (a == jnp.floor(a))


def _kummer_series(a: Array, b: Array, x: Array) -> tuple[Array, Array]:
    terms = 40 + 3 * (abs(x) + jnp.sqrt(abs(a * x))) + jnp.maximum(-b, 0)
    ratio = lambda k: (a + k) * x / (jnp.where((a + k == 0) & (b + k == 0), 1, b + k) * (k + 1))
    return _sum_series(ratio, lax.stop_gradient(terms))


def _suits_recurrences(b: Array) -> Array:
    """They magnify errors at each negative denominator."""
    return (b > -8) & ~_is_polynomial(b)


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
    return value * jnp.where(rise <= _MOST_TERMS, 1, math.nan), exponent


@in_double
def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    """Kummer's confluent hypergeometric function.

    The cost grows with |x|, and with |a * x| where a and x differ in sign. It is NaN where that
    would take over ten million steps, or where b < -8 and the series cancels to under four digits.
    """
    # Kummer's transformation avoids an alternating series.
    flip = (x < 0) & ~_is_polynomial(a)
    p, y, shift = jnp.where(flip, b - a, a), jnp.where(flip, -x, x), jnp.where(flip, x, 0)
    # A polynomial is far smaller than its neighbours in p, so it takes only that slope from them.
    finite = _is_polynomial(p) & _suits_recurrences(b) & (p >= -_MOST_TERMS)
    held = lambda value: jnp.where(finite, lax.stop_gradient(value), value)
    value, exponent = _kummer(p, held(b), held(y))
    general = _times_exp(value, exponent + held(shift))
    value, exponent = _kummer_polynomial(lax.stop_gradient(jnp.where(finite, -p, 0)), b, y)
    slope = jnp.where(jnp.isfinite(general), general - lax.stop_gradient(general), 0)
    return jnp.where(finite, _times_exp(value, exponent + shift) + slope, general)


@in_double
def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Gauss's hypergeometric function, for x <= 1. The cost grows as x nears 1 or -inf.

    It is NaN where its series needs over ten million terms, or cancels to under four digits.
    """
    finite = _is_polynomial(a) | _is_polynomial(b)
    beyond, flip = (x >= 1) & ~finite, (x < 0) & ~finite
    # Pfaff's transformations map x < 0 into (0, 1), and Euler's keeps x. Of the two series on
    # offer, the one with fewer alternating terms is taken.
    negative = jnp.where(flip, x, 0)
    y = jnp.where(flip, negative / (negative - 1), jnp.where(beyond, 0, x))
    alternating = lambda p, q: abs(jnp.minimum(p, 0) - jnp.minimum(q, 0))
    q = jnp.where(flip, c - b, b)
    other = (alternating(c - a, c - q) + 2 < alternating(a, q)) & (y > 0) & (flip | (y < 0.999))
    other = other & ~_is_polynomial(c)
    exponent = jnp.where(other, c - a - q, 0) * jnp.log1p(-jnp.where(other & ~flip, y, 0))
    exponent = exponent - jnp.where(other, b, a) * jnp.log1p(-negative)
    p, q = jnp.where(other, c - a, a), jnp.where(other, c - q, q)
    size = abs(p) + abs(q) + abs(c)
    terms = (40 + 4 * size) / jnp.where(finite & ~other & (abs(y) > 0.99), 1, 1 - abs(y))

    def ratio(k: Array) -> Array:
        above = (p + k) * (q + k)
        return above * y / (jnp.where((above == 0) & (c + k == 0), 1, c + k) * (k + 1))

    total, log_scale = _sum_series(ratio, terms)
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

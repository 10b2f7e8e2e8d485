"""Bessel functions, spherical harmonics and hypergeometric series."""

import math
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
    """J_0(z) to J_v(z) along a new first axis. They are NaN unless `n_iter` well exceeds |z|."""

    def descend(higher: Array, k: Array) -> tuple[Array, Array]:
        ratio = z / (2 * k - z * higher)  # J_k / J_(k-1)
        return ratio, ratio

    orders = jnp.arange(1, max(n_iter, v + 20) + 2, dtype=z.dtype)
    _, ratios = lax.scan(descend, jnp.zeros_like(z), orders, reverse=True)
    relative = jnp.concatenate([jnp.ones_like(z)[None], jnp.cumprod(ratios, axis=0)])
    values = relative / (1 + 2 * relative[2::2].sum(0))  # J_0 + 2 J_2 + 2 J_4 + ... = 1
    # The descent takes the orders beyond the last for zero, so that one measures its error.
    return values[: v + 1] * jnp.where(abs(values[-1]) < 1e-4, 1, math.nan)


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


def _sum_series(ratio: Callable[[Array], Array], terms: Array, log_factor: Array) -> Array:
    """exp(log_factor) * (1 + ratio(0) + ratio(0) * ratio(1) + ...), to this many terms.

    The sum is rescaled as it goes, since it may overflow when the product does not. One that would
    need too many terms gives NaN, and so does one whose terms cancel to mere rounding errors.
    """

    def add_term(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        term, total, peak, log_scale = state
        step = ratio(k.astype(dtypes.float64))
        term = term * jnp.where((term == 0) & ~jnp.isfinite(step), 0, step)
        shrink = abs(term) > 2.0**300
        scale = jnp.where(shrink, 2.0**-300, jnp.ones_like(term))
        peak = jnp.maximum(peak, abs(lax.stop_gradient(term)))
        return term * scale, (total + term) * scale, peak * scale, log_scale - jnp.log(scale)

    feasible = terms <= _MOST_TERMS
    count = jnp.where(feasible, terms, 0).astype(dtypes.int32).max(initial=0)
    start = (*[jnp.ones_like(terms)] * 3, jnp.zeros_like(terms))
    _, total, peak, log_scale = lax.fori_loop(0, count, add_term, start)
    # Measuring against the first term too lets a root be zero.
    sound = peak <= _MOST_CANCELLATION * jnp.maximum(abs(total), jnp.exp(-log_scale))
    half = jnp.exp((log_scale + log_factor) / 2)
    return total * half * half * jnp.where(feasible & sound, 1, math.nan)


def _is_polynomial(a: Array) -> Array:
    return (a <= 0) & (a == jnp.floor(a))


@in_double
def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    """Kummer's confluent hypergeometric function. The cost grows with |x|.

    It is NaN where its series cancels to under four digits, as for a = -60 and x = 30.
    """
    # Kummer's transformation avoids an alternating series.
    flip = (x < 0) & ~_is_polynomial(a)
    p, y = jnp.where(flip, b - a, a), jnp.where(flip, -x, x)
    terms = 40 + 3 * (abs(x) + jnp.sqrt(abs(p * x))) + jnp.maximum(-b, 0)
    ratio = lambda k: (p + k) * y / (jnp.where((p + k == 0) & (b + k == 0), 1, b + k) * (k + 1))
    return _sum_series(ratio, terms, jnp.where(flip, x, 0))


@in_double
def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Gauss's hypergeometric function, for x <= 1. The cost grows as x nears 1 or -inf.

    It is NaN where its series needs over ten million terms, or cancels to under four digits. At
    x = 1 the slope in x is given as 0, unless the function is a polynomial.
    """
    finite = _is_polynomial(a) | _is_polynomial(b)
    beyond, flip = (x >= 1) & ~finite, (x < 0) & ~finite
    # Pfaff's transformation maps x < 0 into (0, 1).
    negative = jnp.where(flip, x, 0)
    q = jnp.where(flip, c - b, b)
    y = jnp.where(flip, negative / (negative - 1), jnp.where(beyond, 0, x))
    size = abs(a) + abs(q) + abs(c)
    terms = (40 + 4 * size) / jnp.where(finite & (abs(y) > 0.99), 1, 1 - abs(y))

    def ratio(k: Array) -> Array:
        above = (a + k) * (q + k)
        return above * y / (jnp.where((above == 0) & (c + k == 0), 1, c + k) * (k + 1))

    series = _sum_series(ratio, terms, -a * jnp.log1p(-negative))
    at_one = beyond & (x == 1) & (c - a - b > 0)
    r, s, t = (jnp.where(at_one, p, safe) for p, safe in ((a, 1), (b, 1), (c, 3)))
    gauss = poch(t - r, r) / poch(t - r - s, r)
    falls = (x == 1) & (gammasgn(a) * gammasgn(b) * gammasgn(c) < 0)
    return jnp.where(
        at_one, gauss, jnp.where(beyond, jnp.where(falls, -math.inf, math.inf), series)
    )

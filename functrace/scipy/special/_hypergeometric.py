"""The hypergeometric functions of Kummer and Gauss.

They are computed in double precision, along with the factor by which that has magnified rounding
errors. Elements for which it is too great go to the host, which sums them in more digits.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.primitives.stirling import log1pmx, stirling_remainder
from functrace.scipy.special import _long_series
from functrace.scipy.special._gamma import gammaln, gammasgn, is_pole, log_rising, zero_at_pole
from functrace.scipy.special._support import in_double
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.autodiff.symbolic_zeros import SymbolicZero
from functrace.transforms.control_flow.callbacks import pure_callback

__all__ = ["hyp1f1", "hyp2f1"]

_MAX_TERMS = 10**7
_NEAR_ONE = 0.01
_MAX_LOSS = 1e6  # leaves ten digits of a double
_FAR = 1e4
_SPACING, _NODES = 0.6, 80  # in standard deviations, and on each side


class _Scaled(NamedTuple):
    """factor * exp(exponent), whose rounding errors are about `loss` times the usual."""

    factor: Array
    exponent: Array
    loss: Array


def _on_host(name: str, places: Sequence[int], *arrays: Array) -> np.ndarray:
    wanted, *point = map(np.asarray, arrays)
    function: Any = {"hyp1f1": _long_series.kummer, "hyp2f1": _long_series.gauss}[name]

    @functools.cache
    def one(*numbers: float) -> float:
        try:
            return _long_series.derivative(function, numbers, places)
        except _long_series.TooLongError:
            problem = f"{name}{numbers} is not supported: its series would take minutes or more."
            raise NotImplementedError(problem) from None

    result = np.zeros(wanted.shape)
    result[wanted] = list(map(one, *(v[wanted].tolist() for v in point)))
    return result


@functools.partial(custom_jvp, nondiff_argnums=(0, 1))
def _in_more_digits(
    name: str, places: tuple[int, ...], wanted: Array, held: Sequence[Array], *point: Array
) -> Array:
    """A function's derivative by the arguments at `places`, where it is `wanted`, and else 0.

    Any derivative by a parameter is also wanted where that is `held`.
    """
    compute = functools.partial(_on_host, name, places)
    call = lambda: pure_callback(compute, point[0], wanted, *point, vmap_method="broadcast_all")
    return lax.cond(wanted.any(), call, lambda: jnp.zeros_like(point[0]))


@functools.partial(_in_more_digits.defjvp, symbolic_zeros=True)
def _(name: str, places: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    wanted, held, *point = primals
    value = _in_more_digits(name, places, *primals)
    parts = [
        tangent * _in_more_digits(name, (*places, n), wanted | also, held, *point)
        for n, (tangent, also) in enumerate(zip(tangents[2:], [*held, False]))
        if not isinstance(tangent, SymbolicZero)
    ]
    return value, sum(parts, jnp.zeros_like(value))


def _holding(held: Sequence[Array], *parameters: Array) -> list[Array]:
    """A series that ends says nothing of its slope in the parameters that end it."""
    return [jnp.where(flag, lax.stop_gradient(p), p) for flag, p in zip(held, parameters)]


def _result(name: str, point: Sequence[Array], held: Sequence[Array], found: _Scaled) -> Array:
    sound = found.loss <= _MAX_LOSS
    value = _times_exp(jnp.where(sound, found.factor, 0), jnp.where(sound, found.exponent, 0))
    finite = functools.reduce(jnp.logical_and, map(jnp.isfinite, point))
    point, held = jnp.broadcast_arrays(*point), [flag & finite for flag in held]
    exact = _in_more_digits(name, (), finite & ~sound, held, *point)
    return jnp.where(sound | finite, value + exact, math.nan)


def _with_slope_in_x(function: Callable[..., Array]) -> Callable[..., Array]:
    """The slope is a multiple of the function with each parameter raised by 1 (DLMF 16.3.1).

    That is quicker than differentiating the loops, and does not cancel near x = 1.
    """
    ruled = custom_jvp(function)

    @functools.partial(ruled.defjvp, symbolic_zeros=True)
    def _(point: Any, tangents: Any) -> tuple[Array, Array]:
        *above, c, x = point
        moving = {n: t for n, t in enumerate(tangents[:-1]) if not isinstance(t, SymbolicZero)}
        if moving:
            vary = lambda moved: function(*(moved.get(n, v) for n, v in enumerate(point)))
            value, change = jvp(vary, ({n: point[n] for n in moving},), (moving,))
        else:
            change = jnp.zeros_like(value := ruled(*point))
        if isinstance(tangents[-1], SymbolicZero):
            return value, change
        raised, factor = ruled(*(p + 1 for p in (*above, c)), x), math.prod(above)
        is_constant = (factor == 0) & ((c == 0) | ~jnp.isfinite(raised))
        slope = factor / jnp.where(is_constant, 1, c) * jnp.where(is_constant, 0, raised)
        # The greatest float stands for a vertical tangent at 1, since zero times it is zero.
        slope = jnp.where((x == 1) & jnp.isinf(slope), jnp.sign(slope) * sys.float_info.max, slope)
        return value, change + slope * tangents[-1]

    return functools.wraps(function)(lambda *point: ruled(*point))


def _chosen(where: Array, first: Sequence[Any], second: Sequence[Any]) -> _Scaled:
    return _Scaled(*(jnp.where(where, x, y) for x, y in zip(first, second)))


def _steps(count: Array) -> Array:
    """The length of a loop that serves every element."""
    return jnp.where(count <= _MAX_TERMS, jnp.ceil(count), 0).astype(dtypes.int32).max(initial=0)


def _shrinking(x: Array) -> Array:
    return jnp.where(abs(x) > 2.0**300, 2.0**-300, jnp.ones_like(x))


def _centering(x: Array, y: Array) -> Array:
    """A factor that keeps the state of a recurrence in range, as it may fall before it rises."""
    size = abs(x) + abs(y)
    return jnp.where((size > 0) & (size < 2.0**-300), 2.0**300, _shrinking(size))


def _times_exp(x: Array, exponent: Array) -> Array:
    half = jnp.exp(exponent / 2)
    return x * half * half


def _sum_series(ratio: Callable[[Array], Array], terms: Array) -> _Scaled:
    """1 + ratio(0) + ratio(0) * ratio(1) + ..., to this many terms.

    The sum is rescaled as it goes, since it may overflow when the result does not. Terms may also
    underflow and then rise again, so `lost` bounds what underflow has taken from them.
    """
    is_short = terms <= _MAX_TERMS

    def add_term(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        term, total, peak, lost, log_scale = state
        step = jnp.where(is_short & (k < terms), ratio(k.astype(dtypes.float64)), 0)
        term, lost = term * step, jnp.maximum(lost * abs(lax.stop_gradient(step)), 1e-280)
        scale = _shrinking(term)
        peak = jnp.maximum(peak, abs(lax.stop_gradient(term)) + lost / sys.float_info.epsilon)
        scaled = (x * scale for x in (term, total + term, peak, lost))
        return *scaled, log_scale - jnp.log(scale)

    start = (*[jnp.ones_like(terms)] * 3, *[jnp.zeros_like(terms)] * 2)
    _, total, peak, _, log_scale = lax.fori_loop(0, _steps(terms), add_term, start)
    return _Scaled(total, log_scale, jnp.where(is_short, peak / abs(total), math.inf))


def _ends(p: Array, q: Array) -> Array:
    return is_pole(p) | is_pole(q)


def _degree(p: Array) -> Array:
    return jnp.where(is_pole(p), -p, math.inf)


def _kummer_series(a: Array, b: Array, x: Array) -> _Scaled:
    terms = 40 + 3 * (abs(x) + jnp.sqrt(abs(a * x))) + jnp.maximum(-b, 0)
    terms = lax.stop_gradient(jnp.minimum(terms, _degree(a)))
    ratio = lambda k: (a + k) * x / (jnp.where(k < terms, b + k, 1) * (k + 1))
    return _sum_series(ratio, terms)


def _suits_recurrences(b: Array) -> Array:
    """They magnify errors at each negative denominator."""
    return (b > -8) & ~is_pole(b)


def _kummer_polynomial(degree: Array, b: Array, x: Array) -> tuple[Array, Array]:
    """hyp1f1(-degree, b, x) as a factor and an exponent, by the recurrence DLMF 13.3.1."""

    def raise_degree(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        value, change, exponent = state
        going = k < degree
        change = jnp.where(going, (k * change - x * value) / jnp.where(going, b + k, 1), 0)
        scale = _centering(value, change)
        return (value + change) * scale, change * scale, exponent - jnp.log(scale)

    start = jnp.ones_like(degree), jnp.zeros_like(degree), jnp.zeros_like(degree)
    value, _, exponent = lax.fori_loop(0, _steps(degree), raise_degree, start)
    return value, exponent


def _kummer(p: Array, b: Array, y: Array) -> _Scaled:
    """A negative p makes the series alternate, but with b raised far enough it hardly cancels.

    From there the recurrence DLMF 13.3.2 leads down, with errors like those of rounding p.
    """
    alternates = (p < -5) & (y > 0) & _suits_recurrences(b)
    rise = lax.stop_gradient(jnp.where(alternates, jnp.maximum(jnp.ceil(-p * y / 3 - b), 0), 0))
    raised = jnp.stack([b + rise, b + rise + jnp.sign(rise)])
    (value, above), (exponent, other), losses = _kummer_series(p, raised, y)
    above = above * jnp.exp(other - exponent)

    def lower(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        value, above, exponent = state
        going = i < rise
        offset = rise - i
        c, less = jnp.where(going, b + offset, 1), jnp.where(going, b + (offset - 1), 1)
        below = value + jnp.where(going, y / less * ((value - above) + p / c * above), 0)
        scale = _centering(below, value)
        return below * scale, value * scale, exponent - jnp.log(scale)

    value, _, exponent = lax.fori_loop(0, _steps(rise), lower, (value, above, exponent))
    return _Scaled(value, exponent, jnp.where(rise <= _MAX_TERMS, losses.max(0), math.inf))


def _log_poisson_mean(b: Array, d: Array, y: Array, wanted: Array) -> Array:
    """log |exp(-y) * hyp1f1(b + d, b, y)|, for a large y.

    That is the mean of poch(b + d, k) / poch(b, k) over a Poisson distribution of k. Its terms form
    a smooth bump, so a few of them, evenly spaced, give the sum. One that the nodes miss is out of
    range.
    """
    mean = jnp.minimum(y, 1e300)

    def add_node(i: Array, total: Array) -> Array:
        u = (i - _NODES).astype(y.dtype) * _SPACING * lax.rsqrt(mean)
        k = y * (1 + u)
        weight = -mean * ((1 + u) * log1pmx(u) + u * u) - jnp.log1p(u) / 2 - stirling_remainder(k)
        return jnp.logaddexp(total, weight + log_rising(b + k, d))

    count = wanted.any() * jnp.int32(2 * _NODES + 1)
    total = lax.fori_loop(0, count, add_node, jnp.full_like(y, -math.inf))
    return total + math.log(_SPACING / math.sqrt(math.tau)) - log_rising(b, d)


@in_double
@_with_slope_in_x
def hyp1f1(a: Array, b: Array, x: Array) -> Array:
    """Kummer's confluent hypergeometric function.

    The cost grows with |a * x| where a and x differ in sign. Where large parameters make the series
    cancel, the host sums it in more digits. One that would take minutes raises.
    """
    is_regular = ~is_pole(b - a) & ~is_pole(b)
    tail = is_regular & (-x > _FAR - 100 * (jnp.minimum(b - a, 0) + jnp.minimum(b, 0)))
    flip = (x < 0) & ~is_pole(a) | tail  # Kummer's transformation avoids an alternating series
    ends = is_pole(jnp.where(flip, b - a, a))
    point, held = (a, b, x), (ends, ends & flip)
    a, b = _holding(held, a, b)
    p, y, shift = jnp.where(flip, b - a, a), jnp.where(flip, -x, x), jnp.where(flip, x, 0)
    far = tail | (x > _FAR + 100 * (abs(a) + abs(b))) & ~ends & ~is_pole(b)
    safe = jnp.where(tail, b, 1), jnp.where(tail, -a, 0), jnp.where(tail, y, _FAR)
    size = jnp.where(tail, _log_poisson_mean(*safe, tail), math.inf)
    distant = lax.stop_gradient(gammasgn(b) * gammasgn(p)), size, 1
    y = jnp.where(far, 0, y)
    recurs = ends & _suits_recurrences(b) & (p >= -_MAX_TERMS)
    polynomial = _kummer_polynomial(lax.stop_gradient(jnp.where(recurs, -p, 0)), b, y)
    found = _chosen(recurs, (*polynomial, 1), _kummer(p, b, jnp.where(recurs, 0, y)))
    found = found._replace(exponent=found.exponent + shift)
    return _result("hyp1f1", point, held, _chosen(far, distant, found))


def _gauss_series(p: Array, q: Array, c: Array, y: Array) -> _Scaled:
    terms = (40 + 4 * (abs(p) + abs(q) + abs(c))) / jnp.maximum(1 - abs(y), 0)
    terms = lax.stop_gradient(jnp.minimum(terms, jnp.minimum(_degree(p), _degree(q))))
    ratio = lambda k: (p + k) * (q + k) * y / (jnp.where(k < terms, c + k, 1) * (k + 1))
    return _sum_series(ratio, terms)


def _gauss(p: Array, q: Array, c: Array, y: Array, rest: Array) -> _Scaled:
    """hyp2f1, where `rest` is 1 - y.

    Near 1 the series is too slow, so Taylor steps of the differential equation go the last part of
    the way. Each shrinks `rest` by one factor, small enough that its terms hardly cancel. A second
    solution goes along, and outgrows the first as rounding errors do.
    """
    near = (rest < _NEAR_ONE) & (rest > 0) & ~_ends(p, q)
    raised = jnp.stack([jnp.zeros_like(y), near.astype(y.dtype)])
    start = jnp.where(near, 1 - _NEAR_ONE, y)
    series = _gauss_series(p + raised, q + raised, c + raised, start)
    (value, slope), (exponent, other), loss = series.factor, series.exponent, series.loss.max(0)
    near = near & (loss <= _MAX_LOSS)
    distance = jnp.log(jnp.where(near, rest / _NEAR_ONE, 1))
    p, q, c, begun = (jnp.where(near, v, 1) for v in (p, q, c, value))
    slope = -_NEAR_ONE * p * q / c * jnp.where(near, slope * jnp.exp(other - exponent), 0)
    needed = jnp.ceil(-distance * (3 + abs(p) + abs(q) + abs(c)) / 2)
    count = _steps(needed)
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
        scale = _centering(value[0], slope[0])
        return value * scale, slope * (1 + t) * scale, exponent - jnp.log(scale)

    state = jnp.stack([begun, 0.7 * begun]), jnp.stack([slope, -slope]), exponent
    (moved, stray), _, exponent = lax.fori_loop(0, count, advance, state)
    growth = jnp.where(needed <= _MAX_TERMS, jnp.maximum(abs(stray / moved), 1), math.inf)
    return _chosen(near, (moved, exponent, loss * growth), (value, exponent, loss))


def _gauss_at_one(a: Array, b: Array, c: Array) -> Array:
    """gamma(c) * gamma(c - a - b) / (gamma(c - a) * gamma(c - b)), where c - a - b > 0."""
    swap = ~is_pole(c - a) & (is_pole(c - b) | (abs(b) < abs(a)))
    a, b = jnp.where(swap, b, a), jnp.where(swap, a, b)
    vanishes, twice = is_pole(c - a), is_pole(c - b)
    sign = jnp.where(twice, 0, gammasgn(c) * gammasgn(c - b))
    common = -log_rising(c - a - b, jnp.where(twice, 0, a))
    zero = zero_at_pole(jnp.where(vanishes, c - a, 0), common + gammaln(c))
    start = jnp.where(vanishes, 1, c - a)
    value = gammasgn(start) * jnp.exp(common + log_rising(start, jnp.where(vanishes, 0, a)))
    return jnp.where(is_pole(c), math.inf, sign * jnp.where(vanishes, zero, value))


@in_double
@_with_slope_in_x
def hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    """Gauss's hypergeometric function, for x <= 1.

    Where large parameters make the series cancel, the host sums it in more digits. One that would
    take minutes raises.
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
    ends = jnp.where(other, _ends(c - a, c - q), flip & is_pole(q))
    point, held = (a, b, c, x), (ends | is_pole(a), ends | is_pole(b), ends)
    a, b, c = _holding(held, a, b, c)
    q = jnp.where(flip, c - b, b)
    exponent = jnp.where(other, c - a - q, 0) * jnp.log1p(-jnp.where(other & ~flip, y, 0))
    exponent = exponent - jnp.where(other, b, a) * jnp.log1p(-negative)
    p, q = jnp.where(other, c - a, a), jnp.where(other, c - q, q)
    total, log_scale, loss = _gauss(*jnp.broadcast_arrays(p, q, c, y, rest))
    found = _Scaled(total, exponent + log_scale, jnp.where(beyond, 1, loss))
    series = _result("hyp2f1", point, held, found)
    at_one = beyond & (x == 1) & (c - a - b > 0)
    r, s, t = (jnp.where(at_one, p, safe) for p, safe in ((a, 1), (b, 1), (c, 3)))
    gauss = _gauss_at_one(r, s, t)
    falls = (x == 1) & (gammasgn(a) * gammasgn(b) * gammasgn(c) < 0)
    return jnp.where(
        at_one, gauss, jnp.where(beyond, jnp.where(falls, -math.inf, math.inf), series)
    )

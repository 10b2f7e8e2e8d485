"""The gamma function and its relatives."""

import functools
import math
import operator

import numpy as np

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.numpy._elementwise import inexact
from functrace.primitives.elementary import widening_halves
from functrace.primitives.special import bernoulli_number, either
from functrace.primitives.stirling import STIRLING_FROM, stirling_remainder
from functrace.scipy.special._support import as_count, in_double

__all__ = [
    "bernoulli",
    "beta",
    "betaln",
    "comb",
    "factorial",
    "gamma",
    "gammaln",
    "gammasgn",
    "loggamma",
    "multigammaln",
    "poch",
    "polygamma",
    "zeta",
]


def gammaln(x: ArrayLike) -> Array:
    """The logarithm of |gamma(x)|, which stays finite long after gamma overflows.

    `gammaln(n + 1)` is the logarithm of n factorial. `gammasgn` gives the sign.

    >>> from functrace.scipy.special import gammaln
    >>> print(f"{jnp.exp(gammaln(5.0)):.1f}")
    24.0
    """
    return lax.lgamma(x)


def is_pole(x: Array) -> Array:
    """Where gamma has a pole: at 0, -1, ... A hypergeometric series ends at such a parameter."""
    return (x <= 0) & (x == jnp.floor(x))


def gammasgn(x: ArrayLike) -> Array:
    """The sign of gamma(x). NaN at the negative integers."""
    (x,) = inexact(x)
    negative = jnp.signbit(x) & ((jnp.floor(x) % 2 == 1) | (x == 0))
    sign = jnp.where(negative, -1, jnp.ones_like(x))
    return jnp.where((x != x) | is_pole(x) & (x != 0), math.nan, sign)


def _complex_loggamma(z: Array) -> Array:
    left = z.real < 0.1
    near = jnp.where(left, 1 - z, z)
    far = near + STIRLING_FROM
    result = (far - 0.5) * jnp.log(far) - far + math.log(2 * math.pi) / 2 + stirling_remainder(far)
    result = result - sum(jnp.log(near + step) for step in range(STIRLING_FROM))
    # log(sin(pi * z)), on the branch that is continuous in each half plane.
    turn = jnp.where(jnp.signbit(z.imag), -1j, 1j) * (math.pi * jnp.where(left, z, 0.5))
    quarter = jnp.where(jnp.signbit(z.imag), -1j, 1j) * (math.pi / 2 + jnp.zeros_like(z))
    log_sine = jnp.log(1 - jnp.exp(2 * turn)) - turn + quarter - math.log(2)
    result = jnp.where(left, math.log(math.pi) - log_sine - result, result)
    return jnp.where(is_pole(z.real) & (z.imag == 0), complex(math.nan, math.nan), result)


@functools.partial(in_double, real=False)
def loggamma(x: Array) -> Array:
    """The principal branch of log(gamma(x)). NaN for a real x < 0."""
    if x.dtype in dtypes.COMPLEX:
        return _complex_loggamma(x)
    return jnp.where(x < 0, math.nan, gammaln(x))


@functools.partial(in_double, real=False)
def gamma(x: Array) -> Array:
    """The gamma function, of real or complex x. For a positive integer it is (x - 1)!."""
    if x.dtype in dtypes.COMPLEX:
        return jnp.exp(_complex_loggamma(x))
    return gammasgn(x) * jnp.exp(gammaln(x))


def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """gamma(n + 1), and 0 for n < 0.

    The result is a float. SciPy's `exact=True` is refused.
    """
    if exact:
        raise NotImplementedError(located("exact=True is not supported.", "Use math.factorial."))
    (n,) = inexact(n)
    return either(n < 0, n, jnp.zeros_like, lambda n: gamma(n + 1), 0)


@widening_halves
def log_rising(z: Array, m: Array) -> Array:
    """lgamma(z + m) - lgamma(z), without the cancellation of large z."""
    large = (z >= STIRLING_FROM) & (z + m >= STIRLING_FROM) & (z + m < math.inf)
    start, step = jnp.where(large, z, STIRLING_FROM), jnp.where(large, m, 0)
    end = start + step
    stirling = (start - 0.5) * jnp.log1p(step / start) + step * (jnp.log(end) - 1)
    stirling = stirling + (stirling_remainder(end) - stirling_remainder(start))
    direct = jnp.where((z == math.inf) & (m != 0), m * z, gammaln(z + m) - gammaln(z))
    return jnp.where(large, stirling, direct)


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """The logarithm of |gamma(a) * gamma(b) / gamma(a + b)|, the beta function.

    >>> from functrace.scipy.special import betaln
    >>> print(f"{jnp.exp(betaln(1.0, 4.0)):.3f}")
    0.250
    """
    a, b = inexact(a, b)
    least, greatest = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    return gammaln(least) - log_rising(greatest, least)


def zero_at_pole(z: Array, log_size: Array) -> Array:
    """exp(log_size) / gamma(z) at a pole z: zero, with the slopes that reflection gives it."""
    pole = lax.stop_gradient(z)
    size = jnp.exp(jnp.minimum(log_size + gammaln(1 - z), 709))  # finite, so zero stays zero
    return (1 - 2 * (pole % 2)) * jnp.sin(math.pi * (z - pole)) / math.pi * size


@in_double
def poch(z: Array, m: Array) -> Array:
    """The rising factorial, gamma(z + m) / gamma(z)."""
    # Between two poles the ratio is finite, and is found on the positive side.
    both = is_pole(z) & is_pole(z + m)
    vanishes = is_pole(z) & ~both
    crosses = vanishes & jnp.isfinite(z + m)
    pole, end = jnp.where(crosses, z, 0), jnp.where(crosses, z + m, 1)
    zero = gammasgn(end) * zero_at_pole(pole, gammaln(end)) + 0.0
    z, m = jnp.where(vanishes, 1, z), jnp.where(vanishes, 1, m)
    start = jnp.where(both, 1 - z - m, z)
    sign = jnp.where(both, 1 - 2 * (m % 2), gammasgn(z + m) * gammasgn(z))
    result = sign * jnp.exp(log_rising(start, m))
    result = jnp.where(both, result, jnp.where(is_pole(z + m), math.inf, result))
    return jnp.where(vanishes, zero, result)


@in_double
def beta(a: Array, b: Array) -> Array:
    """gamma(a) * gamma(b) / gamma(a + b)."""
    vanishes = is_pole(a + b) & ~is_pole(a) & ~is_pole(b)
    p, q = jnp.where(vanishes, a, 0.5), jnp.where(vanishes, b, -0.5)
    zero = gammasgn(p) * gammasgn(q) * zero_at_pole(p + q, gammaln(p) + gammaln(q))
    return jnp.where(vanishes, zero, _beta(jnp.where(vanishes, 1, a), jnp.where(vanishes, 1, b)))


def _beta(a: Array, b: Array) -> Array:
    least, greatest = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    ordinary = jnp.exp(betaln(a, b)) * gammasgn(a) * gammasgn(b) * gammasgn(a + b)
    poles = is_pole(least) | is_pole(greatest)
    # gamma(a + b) may cancel the pole of one factor.
    pole, other = jnp.where(is_pole(least), least, greatest), a + b
    other = jnp.where(poles, other - pole, 1)
    limit = gamma(other) / poch(jnp.where(poles, pole, 1), other)
    return jnp.where(poles, jnp.where(is_pole(other) | jnp.isinf(limit), math.inf, limit), ordinary)


@in_double
def comb(N: Array, k: Array, *, repetition: bool = False) -> Array:
    """The number of ways to choose k of N things, as a float.

    With `repetition`, a thing may be chosen more than once.
    """
    total = N + k - 1 if repetition else N
    none = (k < 0) | (total < k) | (N < 0)
    total, chosen = jnp.where(none, 1, total), jnp.where(none, 1, k)
    ways = jnp.exp(-betaln(total - chosen + 1, chosen + 1)) / (total + 1)
    return jnp.where(none, (k == 0) & (N == 0), ways)


def multigammaln(a: ArrayLike, d: ArrayLike) -> Array:
    """The logarithm of the gamma function of d by d matrices. `d` must be known when tracing."""
    (a,), size = inexact(a), int(d)  # type: ignore[arg-type]
    terms = gammaln(a[..., None] - jnp.arange(size, dtype=a.dtype) / 2)
    return terms.sum(-1) + size * (size - 1) / 4 * math.log(math.pi)


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """The n-th derivative of digamma."""
    if (dtype := as_array(n).dtype) not in dtypes.INTEGER:
        raise ValueError(located(f"The argument `n` of polygamma must be an integer, not {dtype}."))
    return lax.polygamma(as_count(n), x)


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Hurwitz's zeta function: the sum of (q + k)**-x over k >= 0, for x > 1."""
    if q is None:
        problem = "Riemann's zeta function is not supported."
        raise NotImplementedError(located(problem, "For x > 1 it is zeta(x, 1)."))
    return lax.zeta(x, q)


def bernoulli(n: int) -> Array:
    """The Bernoulli numbers from B_0 to B_n."""
    if operator.index(n) < 0:
        raise ValueError(
            located(f"The argument `n` of bernoulli must not be negative, but is {n}.")
        )
    return jnp.array(np.array([float(bernoulli_number(k)) for k in range(n + 1)]))

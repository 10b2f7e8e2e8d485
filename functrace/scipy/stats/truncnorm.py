"""The normal distribution cut to [a, b], which are in standard deviations from `loc`."""

import math

import numpy as np

import functrace.numpy as jnp
from functrace.core.array import Array
from functrace.primitives.elementary import widening_halves
from functrace.primitives.special import by_precision, log_of_total
from functrace.scipy import special
from functrace.scipy.stats._family import exp_of, log_density, only, restricted, tails

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "sf"]

_ROOT_HALF = math.sqrt(0.5)


def _fall(x: Array, start: Array) -> Array:
    """The logarithm of the normal density at x over that at `start`."""
    return (start - x) * (0.5 * start + 0.5 * x)


def _mode_and_mass(low: Array, high: Array) -> tuple[Array, Array]:
    """The point nearest 0, and the interval's mass over the density there, which cannot vanish."""
    mirrored = high < -low
    start, end = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    # An infinite bound is a constant: its own slope would be 0 * inf.
    no_start, no_end = jnp.isinf(start), jnp.isinf(end)
    start = jnp.where(no_start, -40, start)
    mode = jnp.where(start > 0, start, 0)
    end = jnp.where(no_end, mode + 40, end)
    # Across 0 the two halves add. On one side, tails are subtracted, unless they are nearly equal.
    across = special.erf(_ROOT_HALF * end) - special.erf(_ROOT_HALF * start)
    beyond = jnp.where(no_end, 0, jnp.exp(_fall(end, mode)) * special.erfcx(_ROOT_HALF * end))
    wide = jnp.where(start > 0, special.erfcx(_ROOT_HALF * mode) - beyond, across)
    narrow = ((end - start) * (1 + end) < 1) & ~no_end
    width = jnp.where(narrow, end - start, 0)
    rule = np.polynomial.legendre.leggauss(by_precision(start, 4, 7))
    offsets = [(start - mode) + width * float(node + 1) / 2 for node in rule[0]]
    mean = sum(float(w / 2) * jnp.exp(-t * (mode + t / 2)) for t, w in zip(offsets, rule[1]))
    mass = jnp.where(narrow, width * mean, math.sqrt(math.pi / 2) * wide)
    return jnp.where(mirrored, -mode, mode), mass


def _share(low: Array, high: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The probability of [low, high] within [a, b], as a factor and an exponent."""
    empty = (low == math.inf) | (high == -math.inf)
    mode, mass = _mode_and_mass(jnp.where(empty, a, low), jnp.where(empty, b, high))
    peak, whole = _mode_and_mass(a, b)
    return only(jnp.where(empty, 0, mass / whole), a < b), _fall(mode, peak)


@widening_halves
def _below(x: Array, a: Array, b: Array, *, logarithm: bool) -> Array:
    x = jnp.where(x < a, a, jnp.where(x > b, b, x))
    factor, exponent = _share(a, x, a, b)
    if not logarithm:
        return factor * jnp.exp(exponent)
    rest, rest_exponent = _share(x, b, a, b)
    above = rest * jnp.exp(rest_exponent)
    near = jnp.log1p(-jnp.where(above < 0.5, above, 0))
    return jnp.where(above < 0.5, near, log_of_total(jnp.log, factor) + exponent)


def _tail(x: Array, a: Array, b: Array, complement: bool, logarithm: bool) -> Array:
    return _below(*((-x, -b, -a) if complement else (x, a, b)), logarithm=logarithm)


@widening_halves
def _log_density(x: Array, a: Array, b: Array) -> Array:
    mode, mass = _mode_and_mass(a, b)
    outside = (x < a) | (x > b) | jnp.isinf(x)
    return only(restricted(lambda x: _fall(x, mode) - jnp.log(mass), x, outside, 0), a < b)


@log_density
def logpdf(x: Array, a: Array, b: Array) -> Array:
    """The logarithm of the density."""
    return _log_density(x, a, b)


cdf, sf, logcdf, logsf = tails(_tail)
pdf = exp_of(logpdf)

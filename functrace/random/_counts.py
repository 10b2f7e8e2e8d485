"""Distributions of counts.

A small mean is sampled by counting arrivals and a large one by Hörmann's transformed rejection
(1993). Both loop over the whole array until every element is done. They compute in float64, since
the test of acceptance is a difference of large logarithms.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.primitives.operators import cast, promote
from functrace.primitives.special import lgamma
from functrace.random._basic import float_dtype, prepared, sample_shape, uniform
from functrace.random._continuous import positive_uniform
from functrace.random._keys import ShapeLike, requested_dtype, split, subkeys, typed_key

__all__ = ["binomial", "geometric", "multinomial", "poisson"]

_SMALL_MEAN = 10


def _unit(key: Array, like: Array) -> Array:
    return uniform(key, like.shape, dtypes.float32).astype(dtypes.float64)


def _count_arrivals(
    key: ArrayLike, wait: Callable[[Array], Array], horizon: Array, *, drawn: int
) -> Array:
    """How many arrivals come before `horizon`. `wait` makes a gap from an exponential variate.

    Each round draws from subkey `drawn` and keeps the other, as JAX's stream for that sampler does.
    """

    def arrive(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        keys, (_, time, count) = subkeys(state[0]), state
        time = time + wait(-jnp.log(_unit(keys[drawn], horizon)))
        return keys[1 - drawn], time, count + (time < horizon)

    zeros = jnp.zeros_like(horizon)
    start = typed_key(key), zeros, zeros
    return lax.while_loop(lambda state: (state[1] < horizon).any(), arrive, start)[2]


class _Hat(NamedTuple):
    """The constants of transformed rejection, with a and b as in Hörmann's papers."""

    a: Array
    b: Array
    centre: Array
    squeeze: Array
    height: Array
    greatest: Array | float


def _transformed_rejection(key: ArrayLike, hat: _Hat, log_mass: Callable[[Array], Array]) -> Array:
    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, for_u, for_v = subkeys(state[0], 3)
        u, v = _unit(for_u, hat.a) - 0.5, _unit(for_v, hat.a)
        margin = 0.5 - abs(u)
        k = jnp.floor((2 * hat.a / margin + hat.b) * u + hat.centre)
        under = jnp.log(v * hat.height / (hat.a / margin**2 + hat.b)) <= log_mass(k)
        surely = (margin >= 0.07) & (v <= hat.squeeze)
        accepted = (k >= 0) & (k <= hat.greatest) & (surely | under)
        return key, jnp.where(accepted, k, state[1]), state[2] & ~accepted

    start = typed_key(key), jnp.zeros_like(hat.a), jnp.ones(hat.a.shape, bool)
    return lax.while_loop(lambda state: state[2].any(), attempt, start)[1]


def _wide_parameters(name: str, shape: ShapeLike | None, *parameters: ArrayLike) -> list[Array]:
    size, _, *arrays = prepared(name, shape, dtypes.float64, *parameters)
    return [jnp.broadcast_to(lax.stop_gradient(x), size) for x in arrays]


def poisson(
    key: ArrayLike, lam: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Counts of mean `lam`. A negative or NaN mean gives -1.

    `lam` broadcasts to `shape`, which defaults to its own. The default `dtype` is int32.
    """
    dtype = requested_dtype("poisson", dtype, dtypes.int64, dtypes.REAL)
    (mean,) = _wide_parameters("poisson", shape, lam)
    small, large = mean < _SMALL_MEAN, (mean >= _SMALL_MEAN) & (mean < math.inf)
    few = _count_arrivals(key, lambda gap: gap, jnp.where(small, mean, 0), drawn=1)
    rate = jnp.where(large, mean, 1e5)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    squeeze, height = 0.9277 - 3.6224 / (b - 2), 1.1239 + 1.1328 / (b - 3.4)
    hat = _Hat(0.02483 * b - 0.059, b, rate + 0.43, squeeze, height, math.inf)
    many = _transformed_rejection(key, hat, lambda k: k * jnp.log(rate) - rate - lgamma(k + 1))
    count = jnp.where(small, few, jnp.where(large, many, mean))
    return jnp.where(mean >= 0, count, -1).astype(dtype)


def _many_successes(key: ArrayLike, n: Array, p: Array) -> Array:
    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    squeeze, height = 0.92 - 4.2 / b, (2.83 + 5.1 / b) * spread
    hat = _Hat(0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, squeeze, height, n)
    log_odds = jnp.log(p) - jnp.log1p(-p)
    log_weight = lambda k: k * log_odds - lgamma(k + 1) - lgamma(n - k + 1)
    at_mode = log_weight(jnp.floor((n + 1) * p))
    return _transformed_rejection(key, hat, lambda k: log_weight(k) - at_mode)


def binomial(
    key: ArrayLike, n: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The successes in `n` trials of probability `p`, as floats. Bad parameters give NaN.

    `n` is rounded down. It and `p` broadcast to `shape`, which defaults to their common shape.
    NumPy gives integers, and raises for bad parameters.
    """
    dtype = float_dtype("binomial", dtype)
    trials, chance = _wide_parameters("binomial", shape, n, p)
    trials, rare = jnp.floor(trials), jnp.minimum(chance, 1 - chance)
    valid = (trials >= 0) & (rare >= 0)
    ordinary = valid & (rare > 0) & (trials < math.inf)
    large = ordinary & (trials * rare >= _SMALL_MEAN)
    rate = -jnp.log1p(-jnp.where(ordinary, rare, 0.5))
    horizon = jnp.where(ordinary & ~large, trials + 0.5, 0)
    few = _count_arrivals(key, lambda gap: jnp.ceil(gap / rate), horizon, drawn=0)
    many = _many_successes(key, jnp.where(large, trials, 1e4), jnp.where(large, rare, 0.5))
    count = jnp.where(large, many, few)
    count = jnp.where(chance >= 0.5, trials - count, count)
    count = jnp.where((trials == math.inf) & (chance > 0), math.inf, count)
    return jnp.where(valid, count, math.nan).astype(dtype)


def multinomial(
    key: ArrayLike,
    n: ArrayLike,
    p: ArrayLike,
    *,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    unroll: int | bool = 1,
) -> Array:
    """How often each outcome comes up in `n` trials. The last axis of `p` and `shape` is theirs.

    `p` is divided by its sum, and `n` broadcasts against its other axes. The counts are floats,
    where NumPy's are integers. `unroll` has no effect.
    """
    dtype = float_dtype("multinomial", promote(n, p, 1.0)[0].dtype if dtype is None else dtype)
    trials, chances = cast(n, dtypes.float64), as_array(p).astype(dtypes.float64)
    if not chances.ndim:
        raise ShapeError(located("The argument `p` of multinomial must have at least one axis."))
    size = sample_shape("multinomial", shape, (*trials.shape, 1), chances.shape)
    chances = jnp.moveaxis(jnp.broadcast_to(chances, size), -1, 0)
    rest = jnp.cumsum(chances[::-1], axis=0)[::-1]
    conditional = jnp.minimum(chances / jnp.where(rest == 0, 1, rest), 1)

    def allot(left: Array, outcome: tuple[Array, Array]) -> tuple[Array, Array]:
        count = binomial(outcome[0], left, outcome[1], dtype=dtypes.float64)
        return left - count, count

    outcomes = split(key, size[-1]), conditional
    _, counts = lax.scan(allot, jnp.broadcast_to(trials, size[:-1]), outcomes, unroll=unroll)
    return jnp.moveaxis(counts, 0, -1).astype(dtype)


def geometric(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The number of trials of probability `p` up to and including the first success.

    The least value is 1, and the mean 1 / p. `p` broadcasts to `shape`, which defaults to its own.
    """
    dtype = requested_dtype("geometric", dtype, dtypes.int64, dtypes.INTEGER)
    working = dtypes.widened(promote(p, 1.0)[0].dtype)
    size, _, chance = prepared("geometric", shape, working, p)
    u = positive_uniform(key, size, working)
    return (jnp.floor(jnp.log(u) / jnp.log1p(-chance)) + 1).astype(dtype)

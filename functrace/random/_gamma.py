"""The gamma distribution, and those built from it.

Rejection sampling has no useful derivative, so a variate x moves with the parameter a in the way
that keeps P(a, x) fixed (implicit reparameterization: Figurnov, Mohamed and Mnih, 2018).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import ShapeError, located
from functrace.core.narrow_floats import finfo
from functrace.primitives.elementary import logistic
from functrace.primitives.operators import cast
from functrace.primitives.tails import gamma_expansion
from functrace.random._basic import (
    bits_for,
    drawn_wide,
    float_dtype,
    normal,
    prepared,
    rademacher,
    sample_shape,
    standard_normal,
    unit_interval,
)
from functrace.random._continuous import exponential
from functrace.random._generators import Words
from functrace.random._keys import Keys, ShapeLike, as_shape, split_keys, subkeys
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = [
    "ball",
    "beta",
    "chisquare",
    "dirichlet",
    "f",
    "gamma",
    "generalized_normal",
    "loggamma",
    "t",
]


class _Attempt(NamedTuple):
    """For each element: its stream of rounds, that round's stream of normals, and the outcome."""

    rounds: Words
    normals: Words
    cube: Array
    pending: Array


def _chosen(condition: Array, keys: Keys, others: Keys) -> Keys:
    words = (jnp.where(condition, *pair) for pair in zip(keys.words, others.words))
    return keys._replace(words=tuple(words))


def _marsaglia_tsang(streams: Keys, a: Array) -> Array:
    """Gamma variates for a >= 1 (Marsaglia and Tsang, 2000), each from a key of its own."""
    d = a - 1 / 3
    c = (1 / 3) / jnp.sqrt(d)

    def attempt(state: _Attempt) -> _Attempt:
        rounds, normals = (streams._replace(words=words) for words in state[:2])
        x = standard_normal(normals.child(1).one_hash(bits_for(a.dtype)), a.dtype)
        u = unit_interval(rounds.child(2, 3).one_hash(bits_for(a.dtype)), a.dtype)
        v = 1 + x * c
        cube, square = v * v * v, x * x
        # Written so that a NaN is accepted, and ends the loop.
        rejected = (u >= 1 - 0.0331 * square * square) & (
            jnp.log(u) >= 0.5 * square + d * (1 - cube + jnp.log(cube))
        )
        outside = v <= 0  # this takes another normal, within the same round
        rounds = _chosen(outside, rounds, rounds.child(0, 3))
        normals = _chosen(outside, normals.child(0), rounds.child(1, 3))
        cube = jnp.where(state.pending, cube, state.cube)
        return _Attempt(rounds.words, normals.words, cube, state.pending & (outside | rejected))

    first = streams.child(1, 3)
    start = _Attempt(streams.words, first.words, jnp.ones_like(a), jnp.ones(a.shape, bool))
    return d * lax.while_loop(lambda state: state.pending.any(), attempt, start).cube


def _variate_and_log(streams: Keys, a: Array) -> tuple[Array, Array]:
    """Gamma variates, and their logarithms, which stay finite when a variate underflows."""
    small = a < 1  # gamma(a) is then gamma(a + 1) * u**(1 / a)
    base = _marsaglia_tsang(streams.child(0), jnp.where(small, a + 1, a))
    base = jnp.where(a < 0, math.nan, base)
    log_u = jnp.log1p(-unit_interval(streams.child(1).one_hash(bits_for(a.dtype)), a.dtype))
    log_factor = jnp.where(small & (log_u != 0), log_u / a, 0)
    return base * jnp.exp(log_factor), jnp.log(base) + log_factor


@custom_jvp
def _moving_with(a: Array, x: Array, log_x: Array) -> tuple[Array, Array]:
    """Variates and their logarithms, as functions of `a`."""
    return x, log_x


@_moving_with.defjvp
def _implicit_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Any, Any]:
    a, (x, log_x) = primals[0], _moving_with(*primals)
    slope = -gamma_expansion(a, log_x, x).slope
    # The slope of the logarithm grows as 1 / a**2. In two factors, it leaves a zero a zero.
    log_tangent = tangents[0] * (slope * a.astype(slope.dtype)).astype(a.dtype) / a
    return (x, log_x), (tangents[0] * (slope * x.astype(slope.dtype)).astype(a.dtype), log_tangent)


def _draw(
    key: ArrayLike, a: Array, shape: tuple[int, ...]
) -> tuple[Array, Callable[[Any], list[Array]]]:
    """The logarithms of variates, in at least float32, and a function that makes them move.

    It gives the variates and their logarithms, with derivatives in `a` where its argument is true.
    Elsewhere the caller's result is flat, and a slope that overflowed would make that NaN.
    """
    a = jnp.broadcast_to(a.astype(dtypes.widened(a.dtype)), shape)
    fixed = _variate_and_log(split_keys(key, shape), lax.stop_gradient(a))

    def moving(matters: Any) -> list[Array]:
        harmless = (jnp.where(matters, x, other) for x, other in zip((a, *fixed), (1, 1, 0)))
        return [jnp.where(matters, *pair) for pair in zip(_moving_with(*harmless), fixed)]

    return fixed[1], moving


def _visible(logs: Array) -> Array:
    """Where the exponential does not underflow."""
    return logs > math.log(finfo(logs.dtype).smallest_subnormal) - 1


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Variates of density x**(a - 1) * exp(-x) / gamma(a). Differentiable in `a`.

    `a` is the shape parameter, and equals the mean and the variance. The scale is 1: multiply by
    another scale, or divide by a rate. `a` broadcasts to `shape`, which defaults to its own. For a
    small `a`, draws underflow to 0; `loggamma` does not.
    """
    size, dtype, alpha = prepared("gamma", shape, dtype, a)
    logs, moving = _draw(key, alpha, size)
    return moving(_visible(logs))[0].astype(dtype)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The logarithm of `gamma(key, a)`, without its underflow at small `a`."""
    size, dtype, alpha = prepared("loggamma", shape, dtype, a)
    return _draw(key, alpha, size)[1](True)[1].astype(dtype)


def _log_ratio(keys: Sequence[Array], parameters: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """Of two gamma variates. It is constant where the ratio or its reciprocal underflows."""
    (first, above), (second, below) = (_draw(*pair, shape) for pair in zip(keys, parameters))
    matters = _visible(-abs(first - second))
    return above(matters)[1] - below(matters)[1]


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Variates of density proportional to x**(a - 1) * (1 - x)**(b - 1).

    They lie in [0, 1], with mean a / (a + b). The positive `a` and `b` broadcast to `shape`, which
    defaults to their common shape.
    """
    size, dtype, *parameters = prepared("beta", shape, dtype, a, b)
    return logistic(_log_ratio(subkeys(key), parameters, size)).astype(dtype)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Probability vectors with concentrations `alpha`. `shape` leaves out their own axis.

    `alpha` has shape (..., n), and the mean is `alpha` divided by its sum. Its leading axes
    broadcast to `shape`, and the result has shape (*shape, n).
    """
    alpha = cast(alpha, float_dtype("dirichlet", dtype))
    if not alpha.ndim:
        raise ShapeError(located("The argument `alpha` of dirichlet must have at least one axis."))
    size = sample_shape("dirichlet", shape, alpha.shape[:-1])
    logs, moving = _draw(key, alpha, (*size, alpha.shape[-1]))
    peak = logs.max(-1, keepdims=True)
    visible = _visible(logs - peak)
    weights = jnp.exp(moving(visible & (visible.sum(-1, keepdims=True) > 1))[1] - peak)
    return (weights / weights.sum(-1, keepdims=True)).astype(alpha.dtype)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The chi-squared distribution with `df` degrees of freedom.

    `df` is the mean, and need not be whole. It broadcasts to `shape`, which defaults to its own.
    """
    size, dtype, degrees = prepared("chisquare", shape, dtype, df)
    return 2 * gamma(key, degrees / 2, size, dtype)


@drawn_wide
def f(
    key: ArrayLike,
    dfnum: ArrayLike,
    dfden: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """The ratio of two chi-squared variates, each divided by its degrees of freedom.

    `dfnum` belongs to the numerator, and `dfden` to the denominator. They broadcast to `shape`,
    which defaults to their common shape.
    """
    size, dtype, above, below = prepared("f", shape, dtype, dfnum, dfden)
    log_ratio = _log_ratio(subkeys(key)[::-1], [above / 2, below / 2], size)
    return jnp.exp(log_ratio + (jnp.log(below) - jnp.log(above)))


@drawn_wide
def t(key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Student's t distribution with `df` degrees of freedom.

    Its location is 0 and its scale 1. `df` need not be whole. It broadcasts to `shape`, which
    defaults to its own.
    """
    size, dtype, degrees = prepared("t", shape, dtype, df)
    for_normal, for_scale = subkeys(key)
    # By logarithms, since the gamma variate underflows long before its root does.
    log_scale = 0.5 * (jnp.log(degrees / 2) - loggamma(for_scale, degrees / 2, size, dtype))
    return normal(for_normal, size, dtype) * jnp.exp(log_scale)


@drawn_wide
def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """Variates of density proportional to exp(-|x|**p).

    `p=1` is the Laplace distribution, and `p=2` a normal one of variance 1/2.
    """
    size, dtype, power = prepared("generalized_normal", shape, dtype, p)
    for_size, for_sign = subkeys(key)
    magnitude = jnp.exp(loggamma(for_size, 1 / power, size, dtype) / power)
    return rademacher(for_sign, size, dtype) * magnitude


@drawn_wide
def ball(
    key: ArrayLike, d: int, p: ArrayLike = 2, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """Points that are uniform in the unit ball of the p-norm in `d` dimensions.

    The result has shape (*shape, d). The method is that of Barthe, Guédon, Mendelson and Naor
    (2005).
    """
    size, dtype, power = as_shape(shape), *prepared("ball", (), dtype, p)[1:]
    for_direction, for_radius = subkeys(key)
    point = generalized_normal(for_direction, power, (*size, d), dtype)
    total = (abs(point) ** power).sum(-1) + exponential(for_radius, size, dtype)
    return point / (total ** (1 / power))[..., None]

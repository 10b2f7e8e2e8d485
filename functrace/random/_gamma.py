"""The gamma distribution, and those built from it.

Rejection sampling has no useful derivative, so a variate x moves with the parameter a in the way
that keeps P(a, x) fixed (implicit reparameterization: Figurnov, Mohamed and Mnih, 2018).
"""

import math
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import ShapeError, located
from functrace.primitives.elementary import logistic
from functrace.primitives.incomplete import gamma_expansion
from functrace.primitives.operators import cast
from functrace.random._basic import (
    drawn_wide,
    float_dtype,
    normal,
    prepared,
    rademacher,
    sample_shape,
    standard_normal,
    unit_interval,
    working_dtype,
)
from functrace.random._continuous import exponential
from functrace.random._keys import ShapeLike, as_shape, child, hashes, subkeys
from functrace.transforms.custom import custom_jvp


class _Attempt(NamedTuple):
    """For each element: its stream of rounds, that round's stream of normals, and the outcome."""

    rounds: Array
    normals: Array
    cube: Array
    pending: Array


def _marsaglia_tsang(streams: Array, a: Array) -> Array:
    """Gamma variates for a >= 1 (Marsaglia and Tsang, 2000), each from a key of its own."""
    d = a - 1 / 3
    c = (1 / 3) / jnp.sqrt(d)

    def attempt(state: _Attempt) -> _Attempt:
        x = standard_normal(child(child(state.normals, 1), 0), a.dtype)
        u = unit_interval(child(child(state.rounds, 2), 0), a.dtype)
        v = 1 + x * c
        cube, square = v * v * v, x * x
        # Written so that a NaN is accepted, and ends the loop.
        rejected = (u >= 1 - 0.0331 * square * square) & (
            jnp.log(u) >= 0.5 * square + d * (1 - cube + jnp.log(cube))
        )
        outside = v <= 0  # this takes another normal, within the same round
        rounds = jnp.where(outside, state.rounds, child(state.rounds, 0))
        normals = jnp.where(outside, child(state.normals, 0), child(rounds, 1))
        cube = jnp.where(state.pending, cube, state.cube)
        return _Attempt(rounds, normals, cube, state.pending & (outside | rejected))

    start = _Attempt(streams, child(streams, 1), jnp.ones_like(a), jnp.ones(a.shape, bool))
    return d * lax.while_loop(lambda state: state.pending.any(), attempt, start).cube


@custom_jvp
def _variate_and_log(streams: Array, a: Array) -> tuple[Array, Array]:
    """Gamma variates, and their logarithms, which stay finite when a variate underflows."""
    small = a < 1  # gamma(a) is then gamma(a + 1) * u**(1 / a)
    base = _marsaglia_tsang(child(streams, 0), jnp.where(small, a + 1, a))
    base = jnp.where(a < 0, math.nan, base)
    log_u = jnp.log1p(-unit_interval(child(child(streams, 1), 0), a.dtype))
    log_factor = jnp.where(small & (log_u != 0), log_u / a, 0)
    return base * jnp.exp(log_factor), jnp.log(base) + log_factor


@_variate_and_log.defjvp
def _implicit_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Array]) -> tuple[Any, Any]:
    x, log_x = _variate_and_log(*primals)
    slope = -gamma_expansion(primals[1], log_x, x).slope.astype(x.dtype)
    return (x, log_x), (tangents[1] * (x * slope), tangents[1] * slope)


def _draw(key: ArrayLike, a: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Variates and their logarithms, in at least float32."""
    a = a.astype(working_dtype(a.dtype))
    return _variate_and_log(hashes(key, shape), jnp.broadcast_to(a, shape))


def gamma(key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Variates of density x**(a - 1) * exp(-x) / gamma(a). Differentiable in `a`."""
    size, dtype, alpha = prepared("gamma", shape, dtype, a)
    return _draw(key, alpha, size)[0].astype(dtype)


def loggamma(
    key: ArrayLike, a: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The logarithm of `gamma(key, a)`, without its underflow at small `a`."""
    size, dtype, alpha = prepared("loggamma", shape, dtype, a)
    return _draw(key, alpha, size)[1].astype(dtype)


def beta(
    key: ArrayLike, a: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Variates of density proportional to x**(a - 1) * (1 - x)**(b - 1)."""
    size, dtype, *parameters = prepared("beta", shape, dtype, a, b)
    first, second = (_draw(part, p, size)[1] for part, p in zip(subkeys(key), parameters))
    return logistic(first - second).astype(dtype)


def dirichlet(
    key: ArrayLike, alpha: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Probability vectors with concentrations `alpha`. `shape` leaves out their own axis."""
    alpha = cast(alpha, float_dtype("dirichlet", dtype))
    if not alpha.ndim:
        raise ShapeError(located("The argument `alpha` of dirichlet must have at least one axis."))
    size = sample_shape("dirichlet", shape, alpha.shape[:-1])
    logs = _draw(key, alpha, (*size, alpha.shape[-1]))[1]
    weights = jnp.exp(logs - lax.stop_gradient(logs).max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(alpha.dtype)


def chisquare(
    key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The chi-squared distribution with `df` degrees of freedom."""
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
    """The ratio of two chi-squared variates, each divided by its degrees of freedom."""
    size, dtype, above, below = prepared("f", shape, dtype, dfnum, dfden)
    for_below, for_above = subkeys(key)
    numerator = chisquare(for_above, above, size, dtype) / above
    return numerator / (chisquare(for_below, below, size, dtype) / below)


@drawn_wide
def t(key: ArrayLike, df: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None) -> Array:
    """Student's t distribution with `df` degrees of freedom."""
    size, dtype, degrees = prepared("t", shape, dtype, df)
    for_normal, for_scale = subkeys(key)
    scale = jnp.sqrt(degrees / chisquare(for_scale, degrees, size, dtype))
    return normal(for_normal, size, dtype) * scale


@drawn_wide
def generalized_normal(
    key: ArrayLike, p: ArrayLike, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """Variates of density proportional to exp(-|x|**p)."""
    size, dtype, power = prepared("generalized_normal", shape, dtype, p)
    for_size, for_sign = subkeys(key)
    magnitude = jnp.exp(loggamma(for_size, 1 / power, size, dtype) / power)
    return rademacher(for_sign, size, dtype) * magnitude


@drawn_wide
def ball(
    key: ArrayLike, d: int, p: ArrayLike = 2, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """Points that are uniform in the unit ball of the p-norm in `d` dimensions.

    By Barthe, Guédon, Mendelson and Naor (2005).
    """
    size, dtype, power = as_shape(shape), *prepared("ball", (), dtype, p)[1:]
    for_direction, for_radius = subkeys(key)
    point = generalized_normal(for_direction, power, (*size, d), dtype)
    total = (abs(point) ** power).sum(-1) + exponential(for_radius, size, dtype)
    return point / (total ** (1 / power))[..., None]

"""Continuous distributions that are a fixed function of uniform or normal variates.

Each is differentiable in its parameters through that function.
"""

import math
from typing import Any

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.core.narrow_floats import finfo
from functrace.primitives.elementary import erf, erfc, widening_halves
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import stop_gradient
from functrace.primitives.special import erf_inv, ndtri
from functrace.random._basic import (
    drawn_wide,
    float_dtype,
    normal,
    prepared,
    rademacher,
    sample_shape,
    uniform,
)
from functrace.random._keys import ShapeLike, as_shape, requested_dtype, subkeys

__all__ = [
    "cauchy",
    "double_sided_maxwell",
    "exponential",
    "laplace",
    "logistic",
    "lognormal",
    "maxwell",
    "multivariate_normal",
    "orthogonal",
    "pareto",
    "rayleigh",
    "triangular",
    "truncated_normal",
    "wald",
    "weibull_min",
]

_ROOT_TWO = math.sqrt(2)
_TAIL = 3.0  # beyond this many standard deviations, erf is too near 1 to be inverted well


@drawn_wide
def exponential(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Variates of density exp(-x) on x >= 0.

    The rate is 1: divide by another rate, or multiply by a mean (NumPy's `scale`).
    """
    return -jnp.log1p(-uniform(key, shape, float_dtype("exponential", dtype)))


@drawn_wide
def cauchy(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Variates of density 1 / (pi * (1 + x**2)).

    For another median and half-width, write `loc + scale * cauchy(key, shape)`.
    """
    dtype = float_dtype("cauchy", dtype)
    return jnp.tan(math.pi * (uniform(key, shape, dtype, float(finfo(dtype).eps)) - 0.5))


@drawn_wide
def laplace(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Variates of density exp(-|x|) / 2.

    The variance is 2. For NumPy's `loc` and `scale`, write `loc + scale * laplace(key, shape)`.
    """
    dtype = float_dtype("laplace", dtype)
    u = uniform(key, shape, dtype, float(finfo(dtype).epsneg) - 1)
    return jnp.sign(u) * jnp.log1p(-abs(u))


@drawn_wide
def logistic(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """Variates whose distribution function is the sigmoid.

    The variance is pi**2 / 3. For NumPy's `loc` and `scale`, write
    `loc + scale * logistic(key, shape)`.
    """
    dtype = float_dtype("logistic", dtype)
    u = uniform(key, shape, dtype, float(finfo(dtype).tiny))
    return jnp.log(u) - jnp.log1p(-u)


@drawn_wide
def lognormal(
    key: ArrayLike, sigma: ArrayLike = 1.0, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The exponential of a normal variate of standard deviation `sigma`.

    That variate has mean 0; for NumPy's `mean`, multiply by `exp(mean)`. `sigma` broadcasts to
    `shape`, which defaults to its own.
    """
    size, dtype, sigma = prepared("lognormal", shape, dtype, sigma)
    return jnp.exp(normal(key, size, dtype) * sigma)


@drawn_wide
def pareto(
    key: ArrayLike, b: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """Variates of density b / x**(b + 1) on x >= 1.

    NumPy's `pareto` is this less 1. `b` broadcasts to `shape`, which defaults to its own.
    """
    size, dtype, b = prepared("pareto", shape, dtype, b)
    return jnp.exp(exponential(key, size, dtype) / b)


@drawn_wide
def rayleigh(
    key: ArrayLike, scale: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The length of a normal vector in the plane, whose parts have this standard deviation.

    `scale` is also the mode. It broadcasts to `shape`, which defaults to its own.
    """
    size, dtype, scale = prepared("rayleigh", shape, dtype, scale)
    return jnp.sqrt(-2 * jnp.log(positive_uniform(key, size, dtype))) * scale


def positive_uniform(key: ArrayLike, shape: ShapeLike, dtype: Any) -> Array:
    """Uniform in (0, 1], for a logarithm: the draw of 0 stands for 1."""
    u = uniform(key, shape, dtype)
    return jnp.where(u == 0, 1, u)


@drawn_wide
def weibull_min(
    key: ArrayLike,
    scale: ArrayLike,
    concentration: ArrayLike,
    shape: ShapeLike = (),
    dtype: Any = None,
) -> Array:
    """Variates that exceed x with probability exp(-(x / scale)**concentration).

    NumPy's `weibull(a)` has `scale=1` and `concentration=a`. One variate is drawn for each element
    of `shape`, and then broadcast against the parameters: for independent draws, `shape` must cover
    their axes.
    """
    draw = exponential(key, shape, float_dtype("weibull_min", dtype))
    return draw ** (1 / cast(concentration, draw.dtype)) * cast(scale, draw.dtype)


@drawn_wide
def maxwell(key: ArrayLike, shape: ShapeLike = (), dtype: Any = None) -> Array:
    """The length of a standard normal vector in three dimensions."""
    vector = normal(key, (*as_shape(shape), 3), float_dtype("maxwell", dtype))
    return jnp.sqrt((vector * vector).sum(-1))


@drawn_wide
def double_sided_maxwell(
    key: ArrayLike, loc: ArrayLike, scale: ArrayLike, shape: ShapeLike = (), dtype: Any = None
) -> Array:
    """loc + scale * a Maxwell variate of random sign. The parameters' axes follow `shape`."""
    own, dtype, loc, scale = prepared("double_sided_maxwell", None, dtype, loc, scale)
    size = (*(as_shape(shape) or own), *own)
    for_length, for_sign = subkeys(key)
    return rademacher(for_sign, size, dtype) * maxwell(for_length, size, dtype) * scale + loc


@drawn_wide
def triangular(
    key: ArrayLike,
    left: ArrayLike,
    mode: ArrayLike,
    right: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Variates whose density rises in a line from `left` to `mode`, then falls to `right`.

    The three broadcast to `shape`, which defaults to their common shape.
    """
    size, dtype, start, peak, end = prepared("triangular", shape, dtype, left, mode, right)
    u, width = uniform(key, size, dtype), end - start
    rising = u * width < peak - start
    side, share = jnp.where(rising, peak - start, end - peak), jnp.where(rising, u, 1 - u)
    distance = jnp.sqrt(width) * jnp.sqrt(side) * jnp.sqrt(share)
    return jnp.where(rising, start + distance, end - distance)


@drawn_wide
def wald(
    key: ArrayLike, mean: ArrayLike, shape: ShapeLike | None = None, dtype: Any = None
) -> Array:
    """The inverse Gaussian distribution of shape 1, by Michael, Schucany and Haas (1976).

    The variance is `mean**3`. For NumPy's `wald(mean, scale)`, write
    `scale * wald(key, mean / scale)`. `mean` broadcasts to `shape`, which defaults to its own.
    """
    size, dtype, centre = prepared("wald", shape, dtype, mean)
    for_roots, for_choice = subkeys(key)
    half = 0.5 * centre * normal(for_roots, size, dtype) ** 2
    ratio = 1 + half + jnp.sqrt(half) * jnp.sqrt(half + 2)  # the roots are mean / it and mean * it
    smaller = uniform(for_choice, size, dtype) <= ratio / (1 + ratio)
    return jnp.where(smaller, centre / ratio, centre * ratio)


@widening_halves
def _central_quantile(u: Array, lower: Array, upper: Array) -> Array:
    """The value below which a share `u` of the normal mass between the bounds lies."""
    low, high = erf(lower / _ROOT_TWO), erf(upper / _ROOT_TWO)
    below_one = 1 - float(finfo(u.dtype).epsneg)  # rounding may reach 1, whose inverse is infinite
    return _ROOT_TWO * erf_inv(jnp.clip(u * (high - low) + low, -below_one, below_one))


def _remote_quantile(u: Array, near: Array, far: Array) -> Array:
    """Far out, (x**2 - near**2) / 2 is exponential, with the rate 1 + 1 / (near**2 + 3)."""
    rate, width = 1 + 1 / (near * near + 3), jnp.minimum(far - near, 10)
    within = -jnp.expm1(-rate * width * (near + 0.5 * width))
    excess = -2 * jnp.log1p(-u * within) / (rate * near)
    return near + excess / (1 + jnp.sqrt(1 + excess / near))


@widening_halves
def _tail_quantile(u: Array, near: Array, far: Array) -> Array:
    """The same for 0 < near < far, from the mass beyond each bound."""
    remote = near > (35 if u.dtype == dtypes.float64 else 11)  # that mass is about to underflow
    bounds = jnp.where(remote, 1, near), jnp.where(remote, 2, far)
    most, least = (erfc(bound / _ROOT_TWO) for bound in bounds)
    exact = -ndtri(0.5 * (most + u * (least - most)))
    return jnp.where(remote, _remote_quantile(u, near, far), exact)


def truncated_normal(
    key: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
) -> Array:
    """Standard normal variates, conditioned to lie strictly between `lower` and `upper`.

    The bounds count standard deviations from 0, so scale and shift the result afterwards. They
    broadcast to `shape`, which defaults to their common shape.
    """
    size, dtype, low, high = prepared("truncated_normal", shape, dtype, lower, upper)
    u = uniform(key, size, dtype)
    starts_early = isinstance(lower, int | float) and lower <= _TAIL
    if starts_early and isinstance(upper, int | float) and upper >= -_TAIL:
        result = _central_quantile(u, low, high)
    else:
        right, left = low > _TAIL, high < -_TAIL
        near = jnp.where(right, low, jnp.where(left, -high, 1))
        far = jnp.where(right, high, jnp.where(left, -low, 2))
        tail = _tail_quantile(u, near, far)
        bounds = jnp.where(right | left, -1, low), jnp.where(right | left, 1, high)
        result = jnp.where(right, tail, jnp.where(left, -tail, _central_quantile(u, *bounds)))
    least = jnp.nextafter(stop_gradient(low), math.inf)
    return jnp.clip(result, least, jnp.nextafter(stop_gradient(high), -math.inf))


def _square_root(cov: Array, method: str) -> Array:
    """A matrix whose product with its transpose is `cov`."""
    if method == "cholesky":
        return jnp.linalg.cholesky(cov)
    if method == "svd":
        vectors, values, _ = jnp.linalg.svd(cov)
    elif method == "eigh":
        values, vectors = jnp.linalg.eigh(cov)
        rounding = cov.shape[-1] * float(finfo(values.dtype).eps) * values[..., -1:]
        values = jnp.where((values < 0) & (values >= -rounding), 0, values)
    else:
        raise ValueError(located(f"`method` must be 'cholesky', 'svd' or 'eigh', not {method!r}."))
    return vectors * jnp.sqrt(values)[..., None, :]


def multivariate_normal(
    key: ArrayLike,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: ShapeLike | None = None,
    dtype: Any = None,
    method: str = "cholesky",
) -> Array:
    """Normal vectors of this mean and covariance. `shape` leaves out the vectors' own axis.

    `mean` has shape (..., n) and `cov` (..., n, n). Their leading axes broadcast to `shape`, and
    the result has shape (*shape, n). `method` says how `cov` is factored: a singular covariance has
    no Cholesky factor, and needs "svd" or "eigh".
    """
    mean, cov = promote(as_array(mean), as_array(cov), to=dtypes.to_inexact)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        problem = f"multivariate_normal got a `mean` of {mean.type} and a `cov` of {cov.type}."
        raise ShapeError(located(problem, "Their shapes must be (..., n) and (..., n, n)."))
    size = sample_shape("multivariate_normal", shape, mean.shape[:-1], cov.shape[:-2])
    dtype = float_dtype("multivariate_normal", mean.dtype if dtype is None else dtype)
    noise = normal(key, (*size, mean.shape[-1]), dtype)
    return mean + jnp.einsum("...ij,...j->...i", _square_root(cov, method), noise)


def orthogonal(
    key: ArrayLike, n: int, shape: ShapeLike = (), dtype: Any = None, m: int | None = None
) -> Array:
    """Uniformly distributed n by m matrices whose rows or columns are orthonormal.

    `m` defaults to `n`, and the result has shape (*shape, n, m). A complex `dtype` gives unitary
    matrices.
    """
    dtype = requested_dtype("orthogonal", dtype, dtypes.float64, dtypes.INEXACT)
    m = n if m is None else m
    working = dtypes.widened(dtype)
    q, r = jnp.linalg.qr(normal(key, (*as_shape(shape), max(n, m), min(n, m)), working))
    # QR's own choice of signs would bias the result.
    tall = (q * jnp.sign(jnp.diagonal(r, axis1=-2, axis2=-1))[..., None, :]).astype(dtype)
    return tall if n >= m else jnp.swapaxes(tall, -1, -2)

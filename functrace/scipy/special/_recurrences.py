"""Bessel functions and spherical harmonics."""

import math

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.numpy._elementwise import inexact
from functrace.primitives.special import modified_bessel, polynomial
from functrace.scipy.special._support import as_count, in_double

__all__ = ["bessel_jn", "i0", "i1", "sph_harm_y"]

_FAR, _HANKEL_TERMS = 50, 14


def i0(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 0."""
    return modified_bessel(*inexact(x), order=0)


def i1(x: ArrayLike) -> Array:
    """The modified Bessel function of the first kind and order 1."""
    return modified_bessel(*inexact(x), order=1)


def _bessel_downwards(z: Array, v: int, n_iter: int) -> Array:
    """Miller's algorithm, which starts above both v and |z|."""

    def descend(state: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], Array]:
        higher, total = state
        ratio = z / (2 * k - z * higher)  # J_k / J_(k-1)
        return (ratio, ratio * (total + 2 * (1 - k % 2))), ratio

    size = lax.stop_gradient(abs(z))
    reach = jnp.where(size == size, size + 12 * jnp.cbrt(size), 0).max(initial=0)
    top = jnp.maximum(jnp.maximum(reach.astype(dtypes.int32), v) + 20, n_iter)
    above = lambda i, state: descend(state, (top - i).astype(z.dtype))[0]
    state = lax.fori_loop(0, top - v, above, (jnp.zeros_like(z), jnp.zeros_like(z)))
    (_, total), ratios = lax.scan(descend, state, jnp.arange(1, v + 1, dtype=z.dtype), reverse=True)
    first = 1 / (1 + total)  # J_0 + 2 J_2 + ... = 1
    return jnp.cumprod(jnp.concatenate([first[None], ratios]), axis=0)


def _bessel_upwards(z: Array, v: int) -> Array:
    """From Hankel's expansions of J_0 and J_1 (DLMF 10.17.3). It is stable while v < |z|."""
    size = abs(z)

    def amplitudes(order: int) -> tuple[Array, Array]:
        ratios = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _HANKEL_TERMS)]
        terms = [math.prod(ratios[:k], start=1.0) for k in range(_HANKEL_TERMS)]
        square = -1 / size / size
        return polynomial(square, terms[::2]), polynomial(square, terms[1::2]) / size

    # Subtracting pi / 4 from a large argument would round it.
    cosine, sine = jnp.cos(size) + jnp.sin(size), jnp.sin(size) - jnp.cos(size)
    (p0, q0), (p1, q1), scale = amplitudes(0), amplitudes(1), lax.rsqrt(size) / math.sqrt(math.pi)
    start = (p0 * cosine - q0 * sine) * scale, (p1 * sine + q1 * cosine) * scale * jnp.sign(z)
    ascend = lambda pair, k: ((pair[1], 2 * k / z * pair[1] - pair[0]), pair[0])
    return lax.scan(ascend, start, jnp.arange(1, v + 2, dtype=z.dtype))[1]


@in_double
def bessel_jn(z: Array, *, v: int, n_iter: int = 50) -> Array:
    """J_0(z) to J_v(z) along a new first axis.

    For a small |z|, the recurrence takes at least `n_iter` steps, and more where `z` needs them.
    """
    far = abs(z) > max(v, _FAR)
    near = _bessel_downwards(jnp.where(far, 1, z), v, n_iter)
    upwards = lambda: jnp.where(far, _bessel_upwards(jnp.where(far, z, v + _FAR), v), near)
    return lax.cond(far.any(), upwards, lambda: near)


def sph_harm_y(
    n: ArrayLike,
    m: ArrayLike,
    theta: ArrayLike,
    phi: ArrayLike,
    diff_n: int | None = None,
    n_max: int | None = None,
) -> Array:
    """The spherical harmonic of degree n and order m, at polar angle theta and azimuth phi.

    Under jit, pass the greatest degree as `n_max`. SciPy's `diff_n` is refused: use `jacfwd`.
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

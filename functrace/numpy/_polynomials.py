"""Polynomials, as vectors of coefficients with the highest power first."""

import math
import operator
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.types import broadcast_shapes
from functrace.numpy import linalg
from functrace.numpy._arguments import static_int
from functrace.numpy._editing import trim_zeros
from functrace.numpy._factorizations import epsilon
from functrace.numpy._folds import fold
from functrace.numpy._searching import counting
from functrace.numpy._shapes import ravel
from functrace.numpy._signals import convolve
from functrace.numpy._sorting import sorting_order
from functrace.primitives.indexed import gather
from functrace.primitives.moments import euclidean_norm
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    full,
    pad_axis,
    require_shapes,
    reshaped,
)
from functrace.primitives.operators import promote, to_number, where
from functrace.primitives.pointwise import converted

__all__ = [
    "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub", "polyval",
    "roots", "vander",
]  # fmt: skip


def _order(value: int, name: str) -> int:
    value = static_int(value, name)
    if value < 0:
        raise ValueError(located(f"`{name}` cannot be negative, but is {value}."))
    return value


def polyval(p: ArrayLike, x: ArrayLike, *, unroll: int = 16) -> Array:
    """The value at `x`, by Horner's rule. A long loop takes `unroll` coefficients a step.

    The coefficients `p` start with the highest power. Any further axes of `p` broadcast with `x`.
    """
    p, x = promote(p, x)
    shape = broadcast_shapes(p.shape[1:], x.shape)
    if not len(p):
        return full(shape, 0, x.dtype)

    def advance(value: Array, coefficients: Array) -> Array:
        for coefficient in coefficients:
            value = value * x + coefficient
        return value

    width = max(static_int(unroll, "unroll"), 1)
    count, odd = divmod(len(p) - 1, width)
    value = broadcast_to(advance(p[0], p[1 : odd + 1]), shape)
    value = converted(value, x.dtype, p.weak_type and x.weak_type)
    return fold(advance, value, reshaped(p[odd + 1 :], (count, width, *p.shape[1:])), unrolled=2)


def _of_equal_length(a1: ArrayLike, a2: ArrayLike) -> list[Array]:
    arrays = promote(a1, a2)
    return [pad_axis(x, 0, max(map(len, arrays)) - len(x), 0) for x in arrays]


def polyadd(a1: ArrayLike, a2: ArrayLike) -> Array:
    """The sum of two polynomials, whose coefficients start with the highest power."""
    return operator.add(*_of_equal_length(a1, a2))


def polysub(a1: ArrayLike, a2: ArrayLike) -> Array:
    """`a1 - a2`, for polynomials whose coefficients start with the highest power."""
    return operator.sub(*_of_equal_length(a1, a2))


def polymul(a1: ArrayLike, a2: ArrayLike, *, trim_leading_zeros: bool = False) -> Array:
    """The product of two polynomials. Trimming needs the values, so it fails under `jit`.

    The coefficients start with the highest power. `trim_leading_zeros` first drops those that are
    zero from the start of each factor.
    """
    factors = promote(a1, a2, to=dtypes.to_inexact)
    factors = [trim_zeros(x, "f") if trim_leading_zeros else x for x in factors]
    a, b = (x if x.size else full((1,), 0, x.dtype) for x in factors)
    return convolve(a, b)


def polydiv(u: ArrayLike, v: ArrayLike, *, trim_leading_zeros: bool = False) -> tuple[Array, Array]:
    """The quotient and the remainder. The remainder is as long as `u`, unless it is trimmed.

    It divides `u` by `v`, whose coefficients start with the highest power. `trim_leading_zeros`
    needs the values, so it fails under `jit`.
    """
    rest, divisor = promote(u, v, to=dtypes.to_inexact)
    length, degree, quotient = len(rest), len(divisor) - 1, full((1,), 0, rest.dtype)

    def divide(window: Array, incoming: Array) -> Array:
        """A window holds the latest term of the quotient, then the remainder so far."""
        terms = concatenated([window[1:], ravel(incoming)], 0)
        factor = terms[:1] / divisor[0]
        return concatenated([factor, terms[1:] - factor * divisor[1:]], 0)

    if length > degree:
        start = converted(pad_axis(rest[:degree], 0, 1, 0), rest.dtype)
        window, quotient = fold(divide, start, rest[degree:], keep=lambda window: window[0])
        rest = window[1:]
    if trim_leading_zeros:
        noise = math.sqrt(epsilon(rest))
        rest = rest[len(rest) - len(trim_zeros(abs(rest) >= noise, "f")) :]
    else:
        rest = pad_axis(rest, 0, length - len(rest), 0)
    return quotient, rest


def _countdown(like: Array) -> Array:
    """len(like), ..., 2, 1."""
    return converted(len(like) - counting(len(like)), like.dtype)


def polyder(p: ArrayLike, m: int = 1) -> Array:
    """The derivative of order `m`, for coefficients `p` that start with the highest power."""
    (p,) = promote(p, to=dtypes.to_inexact)
    for _ in range(_order(m, "m")):
        p = p[:-1] * _countdown(p[:-1])
    return p


def polyint(p: ArrayLike, m: int = 1, k: ArrayLike | None = None) -> Array:
    """The antiderivative of order `m`. `k` is the constant of every integration, or of each.

    The coefficients `p` start with the highest power.
    """
    p, constants = promote(p, 0 if k is None else k, to=dtypes.to_inexact)
    problem = f"polyint needs 1 or {m} constants in `k`, not shape {constants.shape}."
    require_shapes(constants.shape in ((), (1,), (_order(m, "m"),)), problem)
    for constant in broadcast_to(constants, (m,)):
        p = concatenated([p / _countdown(p), ravel(constant)], 0)
    return p


def poly(seq_of_zeros: ArrayLike) -> Array:
    """The monic polynomial with these roots, or the characteristic one of a square matrix."""
    (x,) = promote(seq_of_zeros, to=dtypes.to_inexact)
    require_shapes(x.ndim <= 2, f"poly needs a vector or a square matrix, not shape {x.shape}.")
    zeros = linalg.eigvals(x) if x.ndim == 2 else ravel(x)
    times_factor = lambda p, zero: p - pad_axis(zero * p[:-1], 0, 1, 0)
    p = fold(times_factor, converted(counting(zeros.size + 1) == 0, zeros.dtype), zeros)
    return p if zeros.size else reshaped(p, ())


def roots(p: ArrayLike, *, strip_zeros: bool = True) -> Array:
    """The complex roots: the eigenvalues of the companion matrix.

    Under `jit` use `strip_zeros=False`, and each leading zero gives a last root of NaN.
    """
    (p,) = promote(p, to=dtypes.to_inexact)
    require_shapes(p.ndim <= 1, f"roots needs a vector, not shape {p.shape}.")
    p = trim_zeros(ravel(p), "f") if strip_zeros else ravel(p)
    degree = p.size - 1
    if degree < 1:
        return full((0,), 0, dtypes.to_complex(p.dtype))
    # Moving leading zeros to the end multiplies by a power of x, which adds roots at zero.
    leading, place = ((p != 0).cumsum() == 0).sum(), counting(degree)
    p = gather(p, counting(p.size) + leading)
    top = -p[1:] / where(p[0] == 0, 1, p[0])
    found = linalg.eigvals(where(place[:, None] == 0, top, place[:, None] == place + 1))
    found = gather(found, sorting_order([found == 0], 0))
    return where(place < degree - leading, found, complex(math.nan, math.nan))


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """The matrix whose `N` columns are the powers of `x`, by default the highest first.

    With `increasing`, the lowest comes first. `N` defaults to the length of `x`.
    """
    (x,) = promote(x, to=to_number)
    require_shapes(x.ndim == 1, f"vander needs a vector, not shape {x.shape}.")
    exponents = counting(x.size if N is None else _order(N, "N"))
    factors = where(exponents == 0, 1, x[:, None])
    powers = factors.cumprod(1, dtype=x.dtype)
    return powers if increasing else powers[:, ::-1]


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike | None = None,
    cov: bool | str = False,
) -> Any:
    """The least-squares polynomial of degree `deg` through (x, y), for each column of `y`.

    `w` multiplies the residuals. With `full`, also the squared residual, rank, singular values and
    `rcond`; with `cov`, the coefficients' covariance, scaled by the residual unless "unscaled".
    """
    x, y, w = promote(x, y, 1 if w is None else w, to=dtypes.to_inexact)
    fits = x.ndim == 1 and x.size > 0 and y.ndim in (1, 2) and len(y) == x.size
    problem = f"polyfit got `x`, `y` and `w` of shapes {x.shape}, {y.shape} and {w.shape}."
    require_shapes(fits and w.shape in ((), x.shape), problem, "Their first axes must agree.")
    if rcond is None:
        rcond = x.size * epsilon(x)
    per_row = (slice(None), *[None] * (y.ndim - 1))
    w = broadcast_to(w, x.shape)
    design = vander(x, _order(deg, "deg") + 1) * w[:, None]
    norms = euclidean_norm([design], [0])  # columns of one length are better conditioned
    design = design / norms
    solution, residual, rank, singular_values = linalg.lstsq(design, y * w[per_row], rcond)
    coefficients = solution / norms[per_row]
    if full:
        return coefficients, residual, rank, singular_values, as_array(rcond)
    if not cov:
        return coefficients
    covariance = linalg.inv(design.T @ design) / (norms[:, None] * norms)
    covariance = covariance if y.ndim == 1 else covariance[..., None]
    if cov == "unscaled":
        return coefficients, covariance
    if x.size <= deg + 1:
        raise ValueError(located("polyfit needs more points than coefficients to scale `cov`."))
    return coefficients, covariance * (residual / (x.size - deg - 1))

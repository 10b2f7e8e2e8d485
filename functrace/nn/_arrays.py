"""Functions that work along an axis: normalization, one-hot codes and block-scaled products."""

from collections.abc import Hashable
from typing import Any, SupportsIndex

import functrace.numpy as jnp
from functrace import lax
from functrace._numerics.softmax import logsumexp, masked_log_softmax, masked_softmax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.nn._normalization import normalized
from functrace.numpy._arguments import (
    Axis,
    normalize_axes,
    normalize_axis,
    require_choice,
    static_int,
)
from functrace.numpy._elementwise import inexact
from functrace.primitives.elementary import widened
from functrace.primitives.movement import positions, with_unit_axes

__all__ = ["log_softmax", "logmeanexp", "one_hot", "scaled_matmul", "softmax", "standardize"]


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """exp(x) / sum(exp(x)) along `axis`. Elements outside `where` take no part, and give 0.

    `axis` may be a tuple. The greatest element is subtracted first, so large values do not
    overflow. A row that is all -inf, or that holds +inf, gives NaN. For the logarithm,
    `log_softmax` is more accurate.

    >>> ft.nn.softmax(jnp.array([7.0, 7.0, 9.0]), where=jnp.array([True, True, False]))
    Array([0.5, 0.5, 0. ], dtype=float32)
    """
    return masked_softmax(x, axis, where)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """x - logsumexp(x) along `axis`. Elements outside `where` take no part, and give -inf.

    It stays finite where `log(softmax(x))` would underflow to -inf, so it suits cross-entropies.
    """
    return masked_log_softmax(x, axis, where)


def logmeanexp(
    x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """log(mean(exp(x))) over the elements in `where`, without overflow."""
    total = logsumexp(x, axis, keepdims=keepdims, where=where)
    count = jnp.sum(jnp.ones_like(x, int), axis, keepdims=keepdims, where=where)
    wide = jnp.promote_types(total.dtype, dtypes.float32)  # float16 cannot count past 65,504
    return (total - jnp.log(count.astype(wide))).astype(total.dtype)


def standardize(
    x: ArrayLike,
    axis: Axis = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    *,
    algorithm: str = "stable",
) -> Array:
    """(x - mean) / sqrt(variance + epsilon). The moments default to those of x along `axis`.

    The variance is mean((x - mean)**2). About a given `mean`, the "fast" `algorithm` takes
    mean(x**2) - mean**2 instead.
    """
    require_choice(algorithm, "algorithm", "fast", "stable")
    (x,) = inexact(x)
    dtype = jnp.result_type(x, epsilon, *[given for given in (mean, variance) if given is not None])
    x = widened(x)
    axes = normalize_axes(axis, x.ndim)
    if mean is not None:
        x, mean = inexact(x, mean)
        if variance is None and algorithm == "fast":
            variance = jnp.maximum(jnp.mean(x**2, axes, keepdims=True, where=where) - mean**2, 0)
    if variance is None and mean is None:
        result = normalized(
            x.astype(jnp.result_type(x, epsilon)), axes, epsilon, where=where
        ).values
    elif variance is None and mean is not None:
        halves = 0.5 * x - 0.5 * mean
        axes = normalize_axes(axis, halves.ndim)
        result = normalized(halves, axes, epsilon / 4, centres=False, where=where).values
    else:
        centre = x.mean(axes, keepdims=True, where=where) if mean is None else mean
        result = (x - centre) * lax.rsqrt(jnp.add(variance, epsilon))
    return result.astype(dtype) if dtype in dtypes.HALF else result


def one_hot(x: Any, num_classes: int, *, dtype: Any = None, axis: Hashable = -1) -> Array:
    """A new axis that is 1 at each index in `x` and 0 elsewhere. Indices out of range give zeros.

    `axis` may be the name of a mapped axis, whose members are then the classes.

    >>> one_hot(1, 3).tolist()
    [0.0, 1.0, 0.0]
    """
    x, num_classes = jnp.asarray(x), static_int(num_classes, "num_classes")
    x = widened(x)  # to tell the classes apart
    dtype = float if dtype is None else dtype
    if not isinstance(axis, SupportsIndex):
        if (size := lax.axis_size(axis)) != num_classes:
            raise ValueError(located(f"The axis {axis!r} has {size} members, not {num_classes}."))
        return (x == lax.axis_index(axis)).astype(dtype)
    place = normalize_axis(axis, x.ndim + 1)
    classes = positions([num_classes] + [1] * (x.ndim - place), 0)
    return (with_unit_axes(x, [place]) == classes).astype(dtype)


def scaled_matmul(
    lhs: ArrayLike,
    rhs: ArrayLike,
    lhs_scales: ArrayLike,
    rhs_scales: ArrayLike,
    preferred_element_type: Any = dtypes.float32,
) -> Array:
    """The product of (B, M, K) and (B, N, K) over K, where each block of K has its own scale.

    `lhs_scales` is (B, M, blocks) and `rhs_scales` (B, N, blocks). The result is (B, M, N).
    """

    def expanded(values: ArrayLike, scales: ArrayLike) -> Array:
        x, scales = as_array(values), as_array(scales)
        if x.ndim != 3 or scales.shape[:-1] != x.shape[:2] or x.shape[2] % scales.shape[2]:
            raise ShapeError(
                located(f"Scales of {scales.type} do not divide {x.type} into blocks.")
            )
        return x * jnp.repeat(scales.astype(dtypes.float32), x.shape[2] // scales.shape[2], axis=2)

    operands = expanded(lhs, lhs_scales), expanded(rhs, rhs_scales)
    return jnp.einsum("bmk,bnk->bmn", *operands).astype(preferred_element_type)

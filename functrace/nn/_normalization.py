"""Normalization layers. Their statistics are taken in float32 or wider."""

from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.lax._arguments import other_axes
from functrace.nn._arguments import Axes, check_number, widened
from functrace.numpy._arguments import normalize_axis
from functrace.primitives.movement import require_shapes, with_unit_axes
from functrace.primitives.pointwise import converted


def _centred(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    """x less its mean, and the mean."""
    mean = x.mean(axes, keepdims=True)
    return x - mean, mean


def _mean_square(x: Array, axes: Sequence[int]) -> Array:
    return (x * x).mean(axes, keepdims=True)


def _rescaled(
    x: Array, variance: Array, epsilon: ArrayLike, scale: Any, bias: Any, others: Sequence[int]
) -> Array:
    """scale * x / sqrt(variance + epsilon) + bias. The vectors lack the axes in `others`."""
    check_number(epsilon, "epsilon", lambda e: e >= 0, "at least 0")
    y = x * lax.rsqrt(variance + epsilon)
    y = y if scale is None else y * with_unit_axes(scale, others)
    return y if bias is None else y + with_unit_axes(bias, others)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: ArrayLike = 1e-5,
) -> Array:
    """scale * (x - mean) / sqrt(variance + epsilon) + bias, with the moments of the last axis."""
    axes = Axes()
    (rows, scale, bias), dtype = widened(
        "layer_norm",
        axes.check(x, "x", "... features"),
        axes.optional(scale, "scale", "features"),
        axes.optional(bias, "bias", "features"),
    )
    centred, _ = _centred(rows, [-1])
    y = _rescaled(centred, _mean_square(centred, [-1]), epsilon, scale, bias, range(rows.ndim - 1))
    return converted(y, dtype)


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: ArrayLike = 1e-6) -> Array:
    """scale * x / sqrt(mean(x**2) + epsilon), with the mean over the last axis."""
    axes = Axes()
    (rows, scale), dtype = widened(
        "rms_norm", axes.check(x, "x", "... features"), axes.optional(scale, "scale", "features")
    )
    y = _rescaled(rows, _mean_square(rows, [-1]), epsilon, scale, None, range(rows.ndim - 1))
    return converted(y, dtype)


def _running_moments(running: Any, axes: Axes, like: Array) -> list[Array]:
    if running is None:
        return [jnp.full(axes["channels"], start, like.dtype) for start in (0, 1)]
    if not isinstance(running, (tuple, list)) or len(running) != 2:
        raise TypeError(located("`running` must be a pair (mean, variance)."))
    return widened("batch_norm", *[axes.check(r, "running", "channels") for r in running])[0]


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    running: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    training: bool = True,
    momentum: ArrayLike = 0.1,
    epsilon: ArrayLike = 1e-5,
    axis: int = 1,
) -> tuple[Array, tuple[Array, Array]]:
    """Normalize each channel along `axis`. Returns the result and the next `running` pair.

    `running` is (mean, variance), at first zeros and ones. In `training` the batch's own moments
    normalize it, and each running value moves a share `momentum` of the way to the batch's mean or
    unbiased variance. Otherwise the running values normalize it, and stay as they are.
    """
    check_number(momentum, "momentum", lambda m: 0 <= m <= 1, "between 0 and 1")
    if running is None and not training:
        raise ValueError(located("batch_norm needs `running` when `training` is False."))
    x = as_array(x, "The argument `x`")
    axis = normalize_axis(axis, x.ndim)
    axes, others = Axes(channels=x.shape[axis]), other_axes(x.ndim, [axis])
    vectors = axes.optional(scale, "scale", "channels"), axes.optional(bias, "bias", "channels")
    (values, scale, bias), dtype = widened("batch_norm", x, *vectors)
    old_mean, old_variance = _running_moments(running, axes, values)
    if not training:
        mean, variance = (with_unit_axes(r, others) for r in (old_mean, old_variance))
        y = _rescaled(values - mean, variance, epsilon, scale, bias, others)
        return converted(y, dtype), (old_mean, old_variance)

    samples = x.size // max(x.shape[axis], 1)
    require_shapes(
        samples > 1, f"To train, batch_norm needs two values for each channel of `x` ({x.type})."
    )
    centred, mean = _centred(values, others)
    variance = _mean_square(centred, others)
    moved = lambda old, new: converted((1 - momentum) * old + momentum * new.ravel(), old.dtype)  # type: ignore[operator]
    updated = moved(old_mean, mean), moved(old_variance, variance * (samples / (samples - 1)))
    return converted(_rescaled(centred, variance, epsilon, scale, bias, others), dtype), updated

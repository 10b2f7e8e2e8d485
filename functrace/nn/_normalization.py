"""Normalization layers. Their statistics are taken in float32 or wider."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["batch_norm", "layer_norm", "rms_norm"]


class Normalized(NamedTuple):
    values: Array
    mean: Array
    variance: Array
    factor: Array  # 1 / sqrt(variance + epsilon)


def _kept(x: Array, where: Any) -> Array:
    return x if where is None else jnp.where(where, x, 0)


def _average(x: Array, axes: Sequence[int], where: Any) -> Array:
    """Each term is divided, so the sum cannot overflow."""
    if where is None:
        count: Any = max(math.prod(x.shape[axis] for axis in axes), 1)
    else:
        count = _kept(jnp.ones_like(x), where).sum(axes, keepdims=True)
    return _kept(x * (1 / count), where).sum(axes, keepdims=True)


@functools.partial(custom_jvp, nondiff_argnums=(3, 4))
def _normalized(x: Array, epsilon: Array, where: Any, axes: Any, centres: bool) -> Normalized:
    """Deviations are measured from a point among the values, so a common offset costs no digits.
    They are halved, so they cannot overflow, and squared in units near their mean size."""
    first = tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))
    greatest = lambda: x.real.max(axes, keepdims=True, where=where, initial=-math.inf)
    origin = x[first] if where is None else greatest().astype(x.dtype)
    part, offsets = (0.5, 0.5 * x - 0.5 * origin) if centres else (1.0, x)
    size = _average(abs(offsets), axes, where)
    unit = 0.25 * size + (jnp.sqrt(epsilon) + float(jnp.finfo(x.dtype).tiny))
    per_unit = 1 / unit
    centre = _average(offsets, axes, where) if centres else jnp.zeros_like(unit)
    scaled = (offsets - centre if centres else x) * per_unit
    spread = _average(scaled * scaled, axes, where)
    factor = lax.rsqrt(spread + epsilon * per_unit * per_unit * part**2)
    mean = origin + centre + centre if centres else centre
    return Normalized(
        scaled * factor, mean, spread / part**2 * unit * unit, part * factor * per_unit
    )


@_normalized.defjvp
def _normalized_jvp(axes: Any, centres: bool, primals: Any, tangents: Any) -> Any:
    result, where, (t, epsilon_t, _) = _normalized(*primals, axes, centres), primals[2], tangents
    y, factor = result.values, result.factor
    shift = _average(t, axes, where) if centres else jnp.zeros_like(factor)
    widening = _average(_kept(y, where) * t, axes, where)
    growth = widening + 0.5 * factor * epsilon_t
    values = ((t - shift if centres else t) - y * growth) * factor
    return result, Normalized(values, shift, 2 * widening / factor, -growth * factor * factor)


def normalized(
    x: Array, axes: Sequence[int], epsilon: Any, *, centres: bool = True, where: Any = None
) -> Normalized:
    """(x - mean) / sqrt(variance + epsilon), at any scale and offset. The mean is 0 unless it
    `centres`."""
    return _normalized(x, jnp.asarray(epsilon, x.dtype), where, tuple(axes), centres)


def _rescaled(y: Array, scale: Any, bias: Any, others: Sequence[int]) -> Array:
    """scale * y + bias. The vectors lack the axes in `others`."""
    y = y if scale is None else y * with_unit_axes(scale, others)
    return y if bias is None else y + with_unit_axes(bias, others)


def _checked(epsilon: Any) -> Any:
    check_number(epsilon, "epsilon", lambda e: e >= 0, "at least 0")
    return epsilon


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
    y = normalized(rows, [rows.ndim - 1], _checked(epsilon)).values
    return converted(_rescaled(y, scale, bias, range(rows.ndim - 1)), dtype)


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: ArrayLike = 1e-6) -> Array:
    """scale * x / sqrt(mean(x**2) + epsilon), with the mean over the last axis."""
    axes = Axes()
    (rows, scale), dtype = widened(
        "rms_norm", axes.check(x, "x", "... features"), axes.optional(scale, "scale", "features")
    )
    y = normalized(rows, [rows.ndim - 1], _checked(epsilon), centres=False).values
    return converted(_rescaled(y, scale, None, range(rows.ndim - 1)), dtype)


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
    unbiased variance. Otherwise the running values normalize it, and stay as they are. `epsilon` is
    added to the variance. The result is multiplied by `scale`, and `bias` is added.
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
        y = _rescaled(
            (values - mean) * lax.rsqrt(variance + _checked(epsilon)), scale, bias, others
        )
        return converted(y, dtype), (old_mean, old_variance)

    samples = x.size // max(x.shape[axis], 1)
    require_shapes(
        samples > 1, f"To train, batch_norm needs two values for each channel of `x` ({x.type})."
    )
    y, mean, variance, _ = normalized(values, others, _checked(epsilon))
    moved = lambda old, new: converted((1 - momentum) * old + momentum * new.ravel(), old.dtype)  # type: ignore[operator]
    updated = (
        moved(old_mean, mean),
        moved(old_variance, variance * (samples / (samples - 1))),
    )
    return converted(_rescaled(y, scale, bias, others), dtype), updated

"""Resampling images, or any arrays, along any axes."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import max_dim
from functrace.numpy._arguments import normalize_axes, require_choice, static_shape
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    """How a sample is made from the pixels around it."""

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        require_choice(s, "method", *_SPELLINGS)
        return _SPELLINGS[s]


_SPELLINGS = {
    **{method.name.lower(): method for method in ResizeMethod},
    **dict.fromkeys(["bilinear", "trilinear", "triangle"], ResizeMethod.LINEAR),
    **dict.fromkeys(["bicubic", "tricubic"], ResizeMethod.CUBIC),
}


def _keys_cubic(d: Array) -> Array:
    near, far = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
    return jnp.where(d < 1, near, jnp.where(d < 2, far, 0))


def _lanczos(radius: int, d: Array) -> Array:
    return jnp.where(d > radius, 0, jnp.sinc(d) * jnp.sinc(d / radius))


# The weight of a pixel at a distance.
_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda d: jnp.maximum(0, 1 - d),
    ResizeMethod.CUBIC: _keys_cubic,
    ResizeMethod.LANCZOS3: functools.partial(_lanczos, 3),
    ResizeMethod.LANCZOS5: functools.partial(_lanczos, 5),
}


def _checked(image: ArrayLike, shape: Any, method: Any) -> tuple[Array, tuple[int, ...], Any]:
    image, shape = as_array(image, "`image`"), static_shape(shape)
    problem = f"`shape` needs a length for each axis of the {image.type} image, but is {shape}."
    require_shapes(len(shape) == image.ndim, problem)
    known = isinstance(method, ResizeMethod)
    return image, shape, method if known else ResizeMethod.from_string(method)


def _weights(
    old: int, new: int, scale: Array, shift: Array, method: ResizeMethod, antialias: bool
) -> Array:
    """The (old, new) matrix that takes pixels to samples."""
    places = (jnp.arange(new, dtype=scale.dtype) + 0.5 - shift) / scale - 0.5
    distances = abs(places - jnp.arange(old, dtype=scale.dtype)[:, None])
    weights = _KERNELS[method](distances * jnp.minimum(abs(scale), 1) if antialias else distances)
    totals = weights.sum(0)
    usable = (abs(totals) > 1e-4) & (places >= -0.5) & (places <= old - 0.5)
    return jnp.where(usable, weights / jnp.where(usable, totals, 1), 0)


def scale_and_translate(
    image: ArrayLike,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: Any,
    translation: Any,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = "highest",
) -> Array:
    """An image of `shape` in which the point x lies at `x * scale + translation`.

    Pixel i covers the range from i to i + 1. Samples from outside the image are zero. `scale` and
    `translation` have one element for each axis in `spatial_dims`. `method` and `antialias` are as
    in `resize`, but "nearest" is refused.
    """
    image, shape, method = _checked(image, shape, method)
    require_choice(method, "method", *_KERNELS)
    (image,), axes = promote(image, to=dtypes.to_inexact), normalize_axes(spatial_dims, image.ndim)
    exact = jnp.promote_types(dtypes.to_real(image.dtype), dtypes.float32)
    scale, translation = jnp.asarray(scale, exact), jnp.asarray(translation, exact)
    problem = f"`scale` and `translation` need one entry for each of the axes {axes}."
    require_shapes(scale.shape == translation.shape == (len(axes),), problem)
    kept = all(length == image.shape[i] for i, length in enumerate(shape) if i not in axes)
    require_shapes(kept, f"`shape` is {shape}, but only the axes {axes} of {image.type} change.")
    for axis, factor, shift in zip(axes, scale, translation):
        weights = _weights(image.shape[axis], shape[axis], factor, shift, method, antialias)
        sampled = jnp.tensordot(image, weights.astype(image.dtype), (axis, 0), precision=precision)
        image = jnp.moveaxis(sampled, -1, axis)
    return image


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = "highest",
) -> Array:
    """`image` stretched to `shape`, by "nearest", "linear", "cubic", "lanczos3" or "lanczos5".

    `shape` has a length for every axis, batch and channels included, and only those that change are
    resampled. Pixels are sampled at their centres. Every method but "nearest" gives floats, and
    with `antialias` smooths an image that shrinks.

    >>> ft.image.resize(jnp.array([[1, 2]]), (1, 4), "nearest").tolist()
    [[1, 1, 2, 2]]
    """
    image, shape, method = _checked(image, shape, method)
    axes = [axis for axis, length in enumerate(shape) if length != image.shape[axis]]
    if method is not ResizeMethod.NEAREST:
        scale = [
            shape[axis] / max_dim(image.shape[axis], 1) if shape[axis] else math.inf
            for axis in axes
        ]
        still = [0.0] * len(axes)
        return scale_and_translate(image, shape, axes, scale, still, method, antialias, precision)
    for axis in axes:
        old, new = image.shape[axis], shape[axis]
        centres = (2 * jnp.arange(new, dtype=dtypes.int64) + 1) * old // max_dim(2 * new, 1)
        image = jnp.take(image, centres, axis, mode="clip")
    return image

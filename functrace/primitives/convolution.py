"""Convolution (cross-correlation, strictly) in one canonical form, and its kernel gradient.

    x: [batch, *space, channels]    w: [*window, channels / groups, features]
    y: [batch, *places, features]

Nothing is padded here. The three arrays meet in one sum of products, so the transpose of either
primitive is again `conv`, `conv_kernel_gradient` or `conv_input_gradient`.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType, Shape
from functrace.primitives.composites import bilinear
from functrace.primitives.matmul import contract
from functrace.primitives.movement import (
    Axes,
    flip,
    full,
    move_axis,
    padded,
    permuted,
    replaced,
    require_shapes,
    reshaped,
)
from functrace.primitives.pointwise import converted, require_known
from functrace.primitives.reductions import sum_over
from functrace.primitives.windows import fold, unfold, window_count

Labels = Sequence[Hashable]


def _conv_type(
    x: ArrayType, w: ArrayType, *, strides: Axes, dilations: Axes, groups: int, precision: str
) -> ArrayType:
    if x.dtype != w.dtype or x.dtype not in dtypes.NUMBER:
        raise TypeError(located(f"A convolution does not accept {x.dtype} and {w.dtype}."))
    ranks_fit = x.ndim == w.ndim == len(strides) + 2 == len(dilations) + 2
    if not ranks_fit or x.shape[-1] != groups * w.shape[-2] or w.shape[-1] % groups:
        require_shapes(False, f"Cannot convolve {x} with {w} in {groups} groups.")
    places = map(window_count, x.shape[1:-1], w.shape[:-2], strides, dilations)
    return ArrayType((x.shape[0], *places, w.shape[-1]), x.dtype, x.weak_type and w.weak_type)


def _kernel_gradient_type(
    x: ArrayType, y: ArrayType, *, window: Shape, groups: int, **params: Any
) -> ArrayType:
    shape = (*window, x.shape[-1] // groups, y.shape[-1])
    w = ArrayType(shape, y.dtype, x.weak_type and y.weak_type)
    if not _conv_type(x, w, groups=groups, **params).matches(y):
        require_shapes(False, f"Convolving {x} with {w} does not give {y}.")
    return w


class _Layout:
    """Names the axes of the three arrays, once `x` is unfolded and the groups have an axis."""

    def __init__(self, rank: int, groups: int, channels: int) -> None:
        places, taps = ([(kind, i) for i in range(rank)] for kind in ("place", "tap"))
        group = ["group"] if groups > 1 else []
        pairs = [label for pair in zip(places, taps) for label in pair]
        self.patches: Labels = ["batch", *pairs, *group, "channel"]
        self.w: Labels = [*taps, "channel", *group, "feature"]
        self.y: Labels = ["batch", *places, *group, "feature"]
        self.groups = groups
        self.depthwise = groups > 1 and channels == groups

    def grouped(self, x: Array) -> Array:
        split = (*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        return reshaped(x, split) if self.groups > 1 else x

    def ungrouped(self, x: Array) -> Array:
        merged = (*x.shape[:-2], x.shape[-2] * x.shape[-1])
        return reshaped(x, merged) if self.groups > 1 else x

    def product(
        self, a: Array, a_axes: Labels, b: Array, b_axes: Labels, axes: Labels, precision: str
    ) -> Array:
        """Multiply `a` by `b` and sum over the labels that `axes` lacks."""
        a, b = self.grouped(a), self.grouped(b)
        if self.depthwise:  # matrices one column wide would waste a matmul
            order = list(dict.fromkeys([*a_axes, *b_axes]))
            terms = _aligned(a, a_axes, order) * _aligned(b, b_axes, order)
            result = sum_over(terms, [i for i, label in enumerate(order) if label not in axes])
            found = [label for label in order if label in axes]
        else:
            shared = [label for label in b_axes if label in a_axes]
            kept, summed = ([s for s in shared if (s in axes) == keep] for keep in (True, False))
            # Taps before channels, as in the kernel: each row of patches copies whole channels.
            rows = [
                label for label in (*self.w, *self.y) if label in a_axes and label not in shared
            ]
            a = permuted(a, [a_axes.index(label) for label in (*kept, *rows, *summed)])
            a_axes = [*kept, *rows, *summed]
            pairs = [
                ([a_axes.index(s) for s in labels], [b_axes.index(s) for s in labels])
                for labels in (summed, kept)
            ]
            result = contract(a, b, pairs[0], pairs[1], precision)
            found = [*kept, *rows, *(label for label in b_axes if label not in shared)]
        return self.ungrouped(permuted(result, [found.index(label) for label in axes]))


def _aligned(x: Array, axes: Labels, order: Labels) -> Array:
    """`x`, ready to broadcast against other arrays with axes in this order."""
    lengths = dict(zip(axes, x.shape))
    x = permuted(x, [axes.index(label) for label in order if label in axes])
    x = converted(x, dtypes.float32) if x.dtype in dtypes.HALF else x
    return reshaped(x, [lengths.get(label, 1) for label in order])


def patches(x: Array, window: Shape, strides: Axes, dilations: Axes) -> Array:
    """[batch, *space, channels] becomes [batch, place, tap, place, tap, ..., channels]."""
    for axis, (size, stride, dilation) in enumerate(zip(window, strides, dilations)):
        x = unfold(x, axis=2 * axis + 1, size=size, stride=stride, dilation=dilation)
    return x


def _conv_by_patches(
    x: Array, w: Array, *, strides: Axes, dilations: Axes, groups: int, precision: str
) -> Array:
    axes = _Layout(len(strides), groups, x.shape[-1])
    windows = patches(x, w.shape[:-2], strides, dilations)
    return axes.product(windows, axes.patches, w, axes.w, axes.y, precision)


def _kernel_gradient_by_patches(
    x: Array,
    y: Array,
    *,
    window: Shape,
    strides: Axes,
    dilations: Axes,
    groups: int,
    precision: str,
) -> Array:
    axes = _Layout(len(strides), groups, x.shape[-1])
    windows = patches(x, window, strides, dilations)
    return axes.product(windows, axes.patches, y, axes.y, axes.w, precision)


def reversed_kernel(w: Array, groups: int) -> Array:
    """The kernel with its window flipped, and channels and features swapped within each group."""
    *window, channels, features = w.shape
    rank, each = len(window), features // groups
    w = reshaped(flip(w, axes=tuple(range(rank))), (*window, channels, groups, each))
    w = permuted(w, (*range(rank), rank + 2, rank + 1, rank))
    return reshaped(w, (*window, each, groups * channels))


def conv_input_gradient(
    y: Array, w: Array, space: Shape, *, strides: Axes, dilations: Axes, groups: int, precision: str
) -> Array:
    """The transpose of `conv` in `x`, whose spatial lengths were `space`."""
    channels = groups * w.shape[-2]
    if not y.size:
        return full((y.shape[0], *space, channels), 0, y.dtype)
    if all(stride == 1 for stride in strides):
        reaches = [(size - 1) * dilation for size, dilation in zip(w.shape, dilations)]
        y = padded(y, [(0, 0, 0), *((reach, reach, 0) for reach in reaches), (0, 0, 0)])
        params = {"strides": strides, "dilations": dilations, "precision": precision}
        return conv(y, reversed_kernel(w, groups), groups=groups, **params)
    # A convolution would multiply mostly by the zeros between the strides.
    axes = _Layout(len(strides), groups, channels)
    x = axes.product(y, axes.y, w, axes.w, axes.patches, precision)
    for axis, (length, stride, dilation) in enumerate(zip(space, strides, dilations), 1):
        x = fold(x, axis=axis, length=length, stride=stride, dilation=dilation)
    return converted(x, y.dtype, y.weak_type)


def _conv_transpose(y: Array, x: Any, w: Any, **params: Any) -> list[Array | None]:
    if isinstance(x, Linear):
        require_known("conv", w)
        return [conv_input_gradient(y, w, x.type.shape[1:-1], **params), None]
    return [None, conv_kernel_gradient(x, y, window=w.type.shape[:-2], **params)]


def _kernel_gradient_transpose(
    w: Array, x: Any, y: Any, *, window: Shape, **params: Any
) -> list[Array | None]:
    if isinstance(x, Linear):
        require_known("conv", y)
        return [conv_input_gradient(y, w, x.type.shape[1:-1], **params), None]
    return [None, conv(x, w, **params)]


def absorb_leading(x: Array, axis: int, groups: int = 1) -> Array:
    """Merge the leading axis into `axis` of the rest, as the major part of each of its groups."""
    size, *shape = x.shape
    axis %= len(shape)
    x = reshaped(x, (size, *replaced(shape, axis, groups, shape[axis] // groups)))
    return reshaped(move_axis(x, 0, axis + 1), replaced(shape, axis, size * shape[axis]))


def _extract_leading(x: Array, axis: int, groups: int, size: int, length: int) -> Array:
    """Undo `absorb_leading`, which leaves `axis` with this length."""
    axis %= x.ndim
    parts = reshaped(x, replaced(x.shape, axis, groups, size, length // groups))
    return reshaped(move_axis(parts, axis + 1, 0), (size, *replaced(x.shape, axis, length)))


def _batch_as_features(
    primitive: Primitive, batched: Sequence[bool], x: Array, other: Array, **params: Any
) -> Array:
    """With `other` mapped, its copies are more features; with `x` mapped too, more groups."""
    size, features, groups = other.shape[0], other.shape[-1], params.pop("groups")
    if not size:
        types = [a.type.with_shape(a.shape[flag:]) for a, flag in zip((x, other), batched)]
        item = primitive.infer(*types, groups=groups, **params)
        return full((0, *item.shape), 0, item.dtype)
    if batched[0]:
        x, other = absorb_leading(x, -1), absorb_leading(other, -1)
        result = primitive(x, other, groups=size * groups, **params)
        return _extract_leading(result, -1, 1, size, features)
    result = primitive(x, absorb_leading(other, -1, groups), groups=groups, **params)
    return _extract_leading(result, -1, groups, size, features)


def _conv_batch(batched: Sequence[bool], x: Array, w: Array, **params: Any) -> Array:
    if batched[1]:
        return _batch_as_features(conv, batched, x, w, **params)
    return _extract_leading(conv(absorb_leading(x, 0), w, **params), 0, 1, *x.shape[:2])


def _kernel_gradient_batch(batched: Sequence[bool], x: Array, y: Array, **params: Any) -> Array:
    if batched[1]:
        return _batch_as_features(conv_kernel_gradient, batched, x, y, **params)
    groups = params["groups"]
    w = conv_kernel_gradient(absorb_leading(x, -1, groups), y, **params)
    return _extract_leading(w, -2, 1, x.shape[0], x.shape[-1] // groups)


# conv(x, w) is y. `precision` is as for matmul.
conv: Primitive = bilinear(
    "conv",
    _conv_type,
    _conv_by_patches,
    transpose=_conv_transpose,
    batch=_conv_batch,
    composite=True,
)
# conv_kernel_gradient(x, y) is shaped like w, whose spatial lengths are `window`.
conv_kernel_gradient: Primitive = bilinear(
    "conv_kernel_gradient",
    _kernel_gradient_type,
    _kernel_gradient_by_patches,
    transpose=_kernel_gradient_transpose,
    batch=_kernel_gradient_batch,
    composite=True,
)

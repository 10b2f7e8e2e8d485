"""Convolutions in any layout, reduced to the channels-last primitive."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import is_surely_at_least
from functrace.core.errors import located
from functrace.core.types import Shape
from functrace.lax._arguments import per_axis
from functrace.lax._elementwise import convert_element_type
from functrace.lax._products import PrecisionLike, in_preferred_type
from functrace.lax._shapes import pad, rev
from functrace.lax._windows import Padding, explicit_padding, result_shape
from functrace.primitives import convolution
from functrace.primitives.matmul import contract, resolve_precision
from functrace.primitives.movement import (
    Axes,
    inverse_permutation,
    move_axis,
    permuted,
    require_shapes,
    reshaped,
)
from functrace.primitives.operators import promote
from functrace.primitives.pointwise import like

__all__ = [
    "ConvDimensionNumbers",
    "ConvGeneralDilatedDimensionNumbers",
    "conv",
    "conv_dimension_numbers",
    "conv_general_dilated",
    "conv_general_dilated_local",
    "conv_general_dilated_patches",
    "conv_general_permutations",
    "conv_general_shape_tuple",
    "conv_transpose",
    "conv_transpose_shape_tuple",
    "conv_with_general_padding",
]


class ConvDimensionNumbers(NamedTuple):
    """Where the axes of a convolution's arrays are.

    `lhs_spec` and `out_spec` list (batch, feature, *space); `rhs_spec` lists (out feature,
    in feature, *space).
    """

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


ConvGeneralDilatedDimensionNumbers = ConvDimensionNumbers | tuple[str, str, str] | None


def conv_general_permutations(dimension_numbers: Sequence[str]) -> tuple[Axes, Axes, Axes]:
    """The three specs for layouts such as ("NHWC", "HWIO", "NHWC")."""
    space = [letter for letter in dimension_numbers[1] if letter not in "OI"]
    specs = []
    for layout, leading in zip(dimension_numbers, ("NC", "OI", "NC"), strict=True):
        letters = [*leading, *space]
        require_shapes(
            sorted(layout) == sorted(set(letters)) and len(layout) == len(letters),
            f"The layout {layout!r} in dimension_numbers must hold each of {letters} once.",
        )
        specs.append(tuple(map(layout.index, letters)))
    return specs[0], specs[1], specs[2]


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: Any
) -> ConvDimensionNumbers:
    """`dimension_numbers` in their explicit form. None means channels first.

    They may be given as three strings, such as ("NHWC", "HWIO", "NHWC"). The result has the order
    of the axes of the input, the kernel and the output: batch or output features, features, then
    space.
    """
    axes = list(range(len(lhs_shape)))
    specs: Any = [axes] * 3 if dimension_numbers is None else dimension_numbers
    specs = conv_general_permutations(specs) if isinstance(specs[0], str) else specs
    require_shapes(
        len(rhs_shape) == len(axes) >= 2 and all(sorted(spec) == axes for spec in specs),
        f"Cannot convolve shapes {tuple(lhs_shape)} and {tuple(rhs_shape)} with "
        f"dimension_numbers={dimension_numbers}.",
        "Both need a batch or feature axis, a channel axis and the same spatial axes.",
    )
    return ConvDimensionNumbers(*map(tuple, specs))


def _channels_last(spec: Sequence[int]) -> Axes:
    return (spec[0], *spec[2:], spec[1])


def _pad_space(x: Array, edges: Sequence[tuple[int, int]], spacings: Axes) -> Array:
    config = [(*pair, spacing - 1) for pair, spacing in zip(edges, spacings)]
    return pad(x, like(x, 0), [(0, 0, 0), *config, (0, 0, 0)])


class _Geometry(NamedTuple):
    strides: Axes
    edges: list[tuple[int, int]]
    spacings: Axes  # the dilation of the input
    dilations: Axes  # the dilation of the window


def _geometry(
    x: Array, window: Axes, strides: Any, padding: Padding, lhs_dilation: Any, rhs_dilation: Any
) -> _Geometry:
    rank = x.ndim - 2
    per_axis(window, rank, "The kernel's spatial lengths", least=1)
    strides = per_axis(strides, rank, "window_strides", least=1)
    spacings = per_axis(lhs_dilation, rank, "lhs_dilation", least=1)
    dilations = per_axis(rhs_dilation, rank, "rhs_dilation", least=1)
    if isinstance(padding, str) and math.prod(spacings) > 1:
        problem = f"padding={padding!r} is ambiguous with lhs_dilation."
        raise ValueError(located(problem, "Give pairs (before, after), or use lax.conv_transpose."))
    edges = explicit_padding(padding, x.shape[1:-1], window, strides, dilations)
    return _Geometry(strides, edges, spacings, dilations)


def _convolve(x: Array, w: Array, geometry: _Geometry, groups: int, precision: str) -> Array:
    strides, edges, spacings, dilations = geometry
    params: dict[str, Any] = {"dilations": dilations, "groups": groups, "precision": precision}
    reaches = [(size - 1) * dilation for size, dilation in zip(w.shape, dilations)]
    space = tuple(
        (n - 1) * gap + 1 + reach for n, gap, reach in zip(x.shape[1:], spacings, reaches)
    )
    trims = [(before - reach, after - reach) for (before, after), reach in zip(edges, reaches)]
    has_result = x.size and all(
        is_surely_at_least(n + sum(trim), 1) for n, trim in zip(space, trims)
    )
    if math.prod(spacings) > math.prod(strides) == 1 and has_result:
        # This is the transpose of a strided convolution, which skips the holes in the input.
        kernel = convolution.reversed_kernel(w, groups)
        whole = convolution.conv_input_gradient(x, kernel, space, strides=spacings, **params)
        return _pad_space(whole, trims, strides)
    return convolution.conv(_pad_space(x, edges, spacings), w, strides=strides, **params)


def _check_groups(x: Array, w: Array, feature_groups: int, batch_groups: int) -> None:
    counts = f"feature_group_count={feature_groups} and batch_group_count={batch_groups}"
    if min(feature_groups, batch_groups) != 1:
        raise ValueError(located(f"Got {counts}.", "One must be 1, and the other at least 1."))
    require_shapes(
        x.shape[-1] == w.shape[-2] * feature_groups,
        f"The input has {x.shape[-1]} channels, but the kernel reads {w.shape[-2]} in each of "
        f"{feature_groups} groups.",
        "Check dimension_numbers (the default is NCHW, OIHW) and feature_group_count.",
    )
    require_shapes(
        w.shape[-1] % (feature_groups * batch_groups) == x.shape[0] % batch_groups == 0,
        f"{w.shape[-1]} output features and a batch of {x.shape[0]} do not divide by {counts}.",
    )


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """Cross-correlate the input `lhs` with the kernel `rhs`, over any number of spatial axes.

    The kernel is not flipped. The strides, padding and dilations have an entry for each spatial
    axis.

    - `window_strides`: the step from one window to the next.
    - `padding`: (before, after) pairs of zeros, "VALID" for none, or "SAME" for an output of
      ceil(length / stride). An odd total has its extra zero at the end, or with "SAME_LOWER" at the
      start.
    - `lhs_dilation`: d puts d - 1 zeros between the input's elements, before it is padded, as in a
      transposed convolution.
    - `rhs_dilation`: the same for the kernel, which widens its reach.
    - `dimension_numbers`: the layouts of input, kernel and output, such as
      `("NHWC", "HWIO", "NHWC")`. N is the batch, C the channels, I and O the kernel's input and
      output channels, and other letters are spatial. The default is channels first:
      `("NCHW", "OIHW", "NCHW")` in two dimensions.
    - `feature_group_count`: splits the channels into groups, and each group of outputs reads only
      its own inputs, so I has length C / groups. With C groups the convolution is depthwise.
    - `batch_group_count`: each group of output channels reads its own part of the batch instead.
    - `precision`, `preferred_element_type`: as in `numpy.matmul`.

    >>> x, kernel = jnp.array([[[1, 2, 3, 4]]]), jnp.array([[[1, 10]]])
    >>> ft.lax.conv_general_dilated(x, kernel, window_strides=(1,), padding="SAME").tolist()
    [[[21, 32, 43, 4]]]
    """

    def product(x: Array, w: Array) -> Array:
        specs = conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
        x = permuted(x, _channels_last(specs.lhs_spec))
        w = permuted(w, (*specs.rhs_spec[2:], specs.rhs_spec[1], specs.rhs_spec[0]))
        geometry = _geometry(x, w.shape[:-2], window_strides, padding, lhs_dilation, rhs_dilation)
        _check_groups(x, w, feature_group_count, batch_group_count)
        if batch_group_count > 1:
            shares = (batch_group_count, x.shape[0] // batch_group_count, *x.shape[1:])
            x = convolution.absorb_leading(reshaped(x, shares), -1)
        groups = int(feature_group_count * batch_group_count)
        y = _convolve(x, w, geometry, groups, resolve_precision(precision))
        return permuted(y, inverse_permutation(_channels_last(specs.out_spec)))

    return in_preferred_type(product, lhs, rhs, preferred_element_type)


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """`conv_general_dilated` with channels first and no dilation.

    `lhs` has shape (batch, inputs, *spatial), `rhs` (outputs, inputs, *window), and the result
    (batch, outputs, *spatial). `padding` is "VALID", "SAME", or (before, after) pairs.
    """
    return conv_with_general_padding(
        lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type
    )


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """`conv_general_dilated` with channels first."""
    types = {"precision": precision, "preferred_element_type": preferred_element_type}
    return conv_general_dilated(
        lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, **types
    )


def _transposed_edges(padding: str, span: int, stride: int) -> tuple[int, int]:
    """The padding of the dilated input that undoes a forward convolution's change of length."""
    if padding not in ("SAME", "VALID"):
        raise ValueError(located(f"Unknown padding {padding!r}.", "Use SAME or VALID."))
    if padding == "VALID":
        return span - 1, max(span, stride) - 1
    total = span + stride - 2
    before = min(span - 1, (total + 1) // 2)
    return before, total - before


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
    use_consistent_padding: bool = False,
) -> Array:
    """A convolution that upsamples by `strides`. The default layout is channels last.

    That is (batch, *spatial, channels), with a kernel of (*spatial, inputs, outputs);
    `dimension_numbers` and `rhs_dilation` are as in `conv_general_dilated`. With `padding="SAME"`
    each length is multiplied by its stride. Pairs in `padding` pad the dilated input, or with
    `use_consistent_padding` name the padding of the forward convolution. `transpose_kernel` flips
    the kernel and exchanges its inputs and outputs, which gives the gradient of the forward
    convolution with the same kernel.

    >>> x, kernel = jnp.array([1, 2]).reshape(1, 2, 1), jnp.ones((2, 1, 1), int)
    >>> ft.lax.conv_transpose(x, kernel, strides=(2,), padding="SAME").ravel()
    Array([1, 1, 2, 2], dtype=int32)
    """
    x, w = promote(lhs, rhs)
    rank = x.ndim - 2
    if dimension_numbers is None:
        image = (0, rank + 1, *range(1, rank + 1))
        dimension_numbers = ConvDimensionNumbers(image, (rank + 1, rank, *range(rank)), image)
    specs = conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    outputs, inputs, *space = specs.rhs_spec
    strides = per_axis(strides, rank, "strides", least=1)
    dilations = per_axis(rhs_dilation, rank, "rhs_dilation", least=1)
    spans = [(w.shape[axis] - 1) * dilation + 1 for axis, dilation in zip(space, dilations)]
    if isinstance(padding, str):
        padding = [_transposed_edges(padding, *pair) for pair in zip(spans, strides)]
    elif use_consistent_padding:
        forward = explicit_padding(padding, spans, spans, strides, dilations)
        padding = [(span - 1 - a, span - 1 - b) for span, (a, b) in zip(spans, forward)]
    if transpose_kernel:
        w, specs = rev(w, space), specs._replace(rhs_spec=(inputs, outputs, *space))
    types = {"precision": precision, "preferred_element_type": preferred_element_type}
    return conv_general_dilated(x, w, (1,) * rank, padding, strides, dilations, specs, **types)


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """What a convolution's window sees at each place, as features ordered (channel, *window).

    The elements are copied, so they are exact at every `precision`. `filter_shape` is the window's
    size. The other arguments are as in `conv_general_dilated`.
    """
    x = as_array(lhs)
    rank, specs = x.ndim - 2, conv_dimension_numbers(x.shape, x.shape, dimension_numbers)
    x, window = permuted(x, _channels_last(specs.lhs_spec)), per_axis(filter_shape, rank, "filter")
    strides, edges, spacings, dilations = _geometry(
        x, window, window_strides, padding, lhs_dilation, rhs_dilation
    )
    seen = convolution.patches(_pad_space(x, edges, spacings), window, strides, dilations)
    seen = permuted(seen, (0, *range(1, 2 * rank + 2, 2), *range(2, 2 * rank + 1, 2)))
    seen = reshaped(seen, (*seen.shape[: rank + 1], x.shape[-1] * math.prod(window)))
    seen = permuted(seen, inverse_permutation(_channels_last(specs.out_spec)))
    return convert_element_type(seen, preferred_element_type or x.dtype)


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
) -> Array:
    """A convolution with its own weights at each place.

    The spatial axes of `rhs` are those of the result, and its input features are those of
    `conv_general_dilated_patches`. `filter_shape` is the window's size. The other arguments are as
    in `conv_general_dilated`.
    """
    x, w = promote(lhs, rhs)
    specs = conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    seen = conv_general_dilated_patches(
        x, filter_shape, window_strides, padding, lhs_dilation, rhs_dilation, specs
    )
    _, rhs_spec, out_spec = specs
    y = contract(seen, w, ([out_spec[1]], [rhs_spec[1]]), (out_spec[2:], rhs_spec[2:]), precision)
    return permuted(move_axis(y, -2, 0), inverse_permutation(_channels_last(out_spec)))


def conv_general_shape_tuple(
    lhs_shape: Shape,
    rhs_shape: Shape,
    window_strides: Axes,
    padding: Padding,
    dimension_numbers: Any,
) -> Shape:
    """The shape of the result of `conv_general_dilated`."""
    options = (window_strides, padding, None, None, dimension_numbers)
    return result_shape(lambda x, w: conv_general_dilated(x, w, *options), lhs_shape, rhs_shape)


def conv_transpose_shape_tuple(
    lhs_shape: Shape,
    rhs_shape: Shape,
    window_strides: Axes,
    padding: Padding,
    dimension_numbers: Any,
) -> Shape:
    """The shape of the result of `conv_transpose`."""
    options = (window_strides, padding, None, dimension_numbers)
    return result_shape(lambda x, w: conv_transpose(x, w, *options), lhs_shape, rhs_shape)

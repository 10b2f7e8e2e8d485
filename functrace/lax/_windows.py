"""Reductions over sliding windows: pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dimensions import max_dim
from functrace.core.errors import located
from functrace.core.tracing import trace
from functrace.core.types import ArrayType, Shape, ceil_div
from functrace.lax._arguments import integers, other_axes, per_axis
from functrace.lax._reductions import Monoid
from functrace.lax._shapes import pad
from functrace.primitives.movement import (
    Axes,
    full,
    positions,
    replaced,
    require_shapes,
    reshaped,
    slice_,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.pointwise import add, like, select
from functrace.primitives.reductions import COMBINERS, sum_over
from functrace.primitives.scaled_products import reduced_in_range
from functrace.primitives.windows import unfold
from functrace.transforms.autodiff.custom_rules import custom_jvp

__all__ = ["padtype_to_pads", "reduce_window", "reduce_window_shape_tuple"]

Padding = str | Sequence[Sequence[int]]

# The extreme of a window of up to this many elements is spelled out as pointwise work.
_MAX_UNROLLED_TAPS = 16


def padtype_to_pads(
    in_shape: Sequence[int],
    window_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: str,
) -> list[tuple[int, int]]:
    """The (before, after) widths that "VALID", "SAME" or "SAME_LOWER" stands for.

    "SAME" gives ceil(length / stride) windows and pads the odd element after; "SAME_LOWER", before.
    """
    kind = padding.upper()
    if kind not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(located(f"Unknown padding {padding!r}.", "Use VALID, SAME or SAME_LOWER."))
    widths = []
    for length, size, stride in zip(*map(integers, (in_shape, window_shape, window_strides))):
        needed = (ceil_div(length, stride) - 1) * stride + size - length
        total = 0 if kind == "VALID" else max_dim(needed, 0)
        before = (total + (kind == "SAME_LOWER")) // 2
        widths.append((before, total - before))
    return widths


def explicit_padding(
    padding: Padding, shape: Sequence[int], window: Sequence[int], strides: Axes, dilations: Axes
) -> list[tuple[int, int]]:
    """A (before, after) pair for each axis, however `padding` was given."""
    if isinstance(padding, str):
        spans = [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]
        return padtype_to_pads(shape, spans, strides, padding)
    pairs = [integers(pair) for pair in padding]
    require_shapes(
        len(pairs) == len(shape) and all(len(pair) == 2 for pair in pairs),
        f"padding must be a string or {len(shape)} pairs (before, after), not {padding}.",
    )
    return [(before, after) for before, after in pairs]


def _windows(x: Array, window: Axes, strides: Axes, dilations: Axes) -> tuple[Array, Axes]:
    """`x` with an axis of taps after each axis that the window extends along, and those axes."""
    taps: list[int] = []
    for position, (size, stride, dilation) in enumerate(zip(window, strides, dilations)):
        axis = position + len(taps)
        if size == 1:
            x = slice_axis(x, axis, 0, x.shape[axis], stride)
        else:
            x = unfold(x, axis=axis, size=size, stride=stride, dilation=dilation)
            taps.append(axis + 1)
    return x, tuple(taps)


def _over_taps(windows: Array, op: str, taps: Axes) -> Array:
    sizes = [windows.shape[axis] for axis in taps]
    if math.prod(sizes) > _MAX_UNROLLED_TAPS:
        return reduced_in_range(windows, op, taps)
    shape = tuple(1 if axis in taps else length for axis, length in enumerate(windows.shape))
    places = [shape[axis] for axis in other_axes(windows.ndim, taps)]

    def tap(offsets: Axes) -> Array:
        starts = tuple(dict(zip(taps, offsets)).get(axis, 0) for axis in range(windows.ndim))
        return reshaped(
            slice_(windows, starts=starts, steps=(1,) * len(shape), shape=shape), places
        )

    return functools.reduce(COMBINERS[op], map(tap, itertools.product(*map(range, sizes))))


@functools.partial(custom_jvp, nondiff_argnums=(1, 2))
def _extreme(windows: Array, op: str, taps: Axes) -> Array:
    return _over_taps(windows, op, taps)


@_extreme.defjvp
def _first_extreme_jvp(op: str, taps: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The first extreme takes all the tangent. Only its number is kept for the backward pass."""
    (windows,), (t,) = primals, tangents
    best, number, count = _extreme(windows, op, taps), full((), 0, dtypes.int32), 1
    for axis in taps:
        size = windows.shape[axis]
        number = number * size + positions(replaced([1] * windows.ndim, axis, size), axis)
        count *= size
    attains = (windows == with_unit_axes(best, taps)) | (windows != windows)
    winner = _over_taps(select(attains, number, like(number, count)), "min", taps)
    return best, sum_over(select(number == with_unit_axes(winner, taps), t, like(t, 0)), taps)


def reduce_window(
    operand: Any,
    init_value: Any,
    computation: Callable[..., Any],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int] | None = None,
    padding: Padding = "VALID",
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Any:
    """`reduce` over each window. Padding, and the holes of `base_dilation`, hold `init_value`.

    `computation(a, b)` combines two values, starting from `init_value`. `window_dimensions`,
    `window_strides` and the dilations have an entry for every axis of `operand`, with 1 for batch
    and channel axes. `padding` is "VALID" for none, "SAME" for ceil(length / stride) windows, or a
    (before, after) pair for each axis. `base_dilation` spaces out the elements of `operand`, and
    `window_dilation` those of the window. With `max` or `min`, the gradient of a window goes to its
    first extreme element.

    >>> x = jnp.array([1.0, 5.0, 2.0, 3.0])
    >>> ft.lax.reduce_window(x, -jnp.inf, ft.lax.max, (2,), (2,))  # max pooling
    Array([5., 3.], dtype=float32)
    """
    monoid = Monoid("reduce_window", operand, init_value, computation)
    shape, rank = monoid.operands[0].shape, monoid.operands[0].ndim
    window = per_axis(window_dimensions, rank, "window_dimensions", least=1)
    strides = per_axis(window_strides, rank, "window_strides", least=1)
    spacings = per_axis(base_dilation, rank, "base_dilation", least=1)
    dilations = per_axis(window_dilation, rank, "window_dilation", least=1)
    edges = explicit_padding(padding, shape, window, strides, dilations)
    config = [(*pair, spacing - 1) for pair, spacing in zip(edges, spacings)]
    unfolded = [
        _windows(pad(x, start, config), window, strides, dilations)
        for x, start in zip(monoid.operands, monoid.starts)
    ]
    windows, taps = unfolded[0]
    if monoid.op in ("max", "min") and taps and windows.size:
        results = [monoid.onto_start(_extreme(windows, monoid.op, taps))]
    else:
        results = monoid.reduce([x for x, _ in unfolded], taps)
    return monoid.tree.unflatten(results)


def result_shape(function: Callable[..., Array], *shapes: Sequence[int]) -> Shape:
    """The shape that `function` gives for float arrays of these shapes."""
    types = [ArrayType(integers(shape), dtypes.float32) for shape in shapes]
    return trace(lambda *arrays: [function(*arrays)], types).program.output_types[0].shape


def reduce_window_shape_tuple(
    operand_shape: Sequence[int],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> Shape:
    """The shape of the result of `reduce_window`."""
    window = (window_dimensions, window_strides, padding, base_dilation, window_dilation)
    return result_shape(lambda x: reduce_window(x, 0.0, add, *window), operand_shape)

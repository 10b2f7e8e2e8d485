"""Padding an array, one axis after another, in each of NumPy's modes."""

from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import as_dimension, is_surely_below
from functrace.core.errors import ShapeError, located
from functrace.numpy._arguments import is_plain_zero, normalize_axis, require_choice
from functrace.numpy._functional import apply_along_axis
from functrace.numpy._quantiles import median
from functrace.numpy._reductions import amax, amin, mean
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    flip,
    pad_axis,
    padded,
    positions,
    replaced,
    slice_axis,
)
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, floor, round_

__all__ = ["pad"]

# (x, axis, width, option) gives the `width` elements that follow the end of `x`. Those before
# its start are found by flipping.
Border = Callable[[Array, int, int, Any], Array]


def _last(x: Array, axis: int, count: int = 1) -> Array:
    return slice_axis(x, axis, x.shape[axis] - count, x.shape[axis])


def _constant(x: Array, axis: int, width: int, value: Any) -> Array:
    return broadcast_to(cast(value, x.dtype, x.weak_type), replaced(x.shape, axis, width))


def _edge(x: Array, axis: int, width: int, _: None) -> Array:
    return _constant(x, axis, width, _last(x, axis))


def _linear_ramp(x: Array, axis: int, width: int, end: Any) -> Array:
    dtype = x.dtype if x.dtype in dtypes.INEXACT else dtypes.float64
    edge, end = converted(_last(x, axis), dtype), cast(end, dtype)
    steps_left = width - 1 - positions(replaced(x.shape, axis, width), axis)
    ramp = end + converted(steps_left, dtype) * ((edge - end) / width)
    return converted(ramp if x.dtype == dtype else floor(ramp), x.dtype, x.weak_type)


def _statistic(function: Callable[..., Array]) -> Border:
    def border(x: Array, axis: int, width: int, length: int | None) -> Array:
        if length is not None and length < 1:
            raise ValueError(located(f"pad's stat_length must be positive, not {length}."))
        count = x.shape[axis] if length is None else min(length, x.shape[axis])
        value = function(_last(x, axis, count), axis=axis, keepdims=True)
        rounds = x.dtype in dtypes.INTEGER and value.dtype in dtypes.FLOATING
        return _constant(x, axis, width, round_(value) if rounds else value)

    return border


def _in_double(average: Callable[..., Array]) -> Callable[..., Array]:
    """float32 cannot hold the average of large integers."""
    return lambda x, **where: average(
        converted(x, dtypes.float64) if x.dtype in dtypes.INTEGER else x, **where
    )


def _wrap(x: Array, axis: int, width: int, _: None) -> Array:
    while x.shape[axis] < width:
        x = concatenated([x, x], axis)
    return slice_axis(x, axis, 0, width)


def _mirror(skipped: int) -> Border:
    """Mirroring that leaves out the `skipped` elements next to the mirror."""

    def border(x: Array, axis: int, width: int, reflect_type: str) -> Array:
        if x.shape[axis] == 1:
            return _edge(x, axis, width, None)
        pieces: list[Array] = []
        while width:
            whole = concatenated([x, *pieces], axis)
            count = min(width, whole.shape[axis] - skipped)
            source = slice_axis(_last(whole, axis, count + skipped), axis, 0, count)
            piece = flip(source, axes=(axis,))
            pieces.append(2 * _last(whole, axis) - piece if reflect_type == "odd" else piece)
            width -= count
        return concatenated(pieces, axis)

    return border


# For each mode: its border, and the name and default of its one option.
_MODES: dict[str, tuple[Border, str | None, Any]] = {
    "constant": (_constant, "constant_values", 0),
    "empty": (_constant, None, 0),
    "edge": (_edge, None, None),
    "wrap": (_wrap, None, None),
    "linear_ramp": (_linear_ramp, "end_values", 0),
    "reflect": (_mirror(1), "reflect_type", "even"),
    "symmetric": (_mirror(0), "reflect_type", "even"),
    "maximum": (_statistic(amax), "stat_length", None),
    "minimum": (_statistic(amin), "stat_length", None),
    "mean": (_statistic(_in_double(mean)), "stat_length", None),
    "median": (_statistic(_in_double(median)), "stat_length", None),
}


def _per_side(value: Any, rank: int, name: str) -> list[tuple[Any, ...]]:
    """A (before, after) pair for each axis. The values may be traced, so this works on lists."""

    def spread(item: Any, count: int) -> list[Any]:
        items = list(item) if is_sequence(item) else [item]
        if len(items) not in (1, count):
            problem = f"pad's {name} {value} does not suit an array of {rank} axes."
            raise ShapeError(located(problem, "Give n, (before, after), or a pair for each axis."))
        return items * count if len(items) == 1 else items

    def is_sequence(item: Any) -> bool:
        return isinstance(item, (list, tuple)) or getattr(item, "ndim", 0) > 0

    nested = is_sequence(value) and all(map(is_sequence, value))
    return [tuple(spread(pair, 2)) for pair in spread(value if nested else [value], rank)]


def _widths(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    if isinstance(pad_width, dict):
        by_axis = {
            normalize_axis(axis, rank): _per_side(w, 1, "pad_width")[0]
            for axis, w in pad_width.items()
        }
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(rank)]
    pairs = _per_side(pad_width, rank, "pad_width")
    if any(as_array(width).dtype not in dtypes.INTEGER for pair in pairs for width in pair):
        raise TypeError(located(f"pad_width must hold integers, not {pad_width}."))
    widths = [(as_dimension(before), as_dimension(after)) for before, after in pairs]
    if any(is_surely_below(width, 0) for pair in widths for width in pair):
        problem = f"pad_width cannot be negative, but is {pad_width}."
        raise ValueError(located(problem, "Slice the array to shorten it, or use lax.pad."))
    return widths


def pad(array: ArrayLike, pad_width: Any, mode: Any = "constant", **kwargs: Any) -> Array:
    """Lengthen each axis by `pad_width`: n, (before, after), or such a pair for each axis.

    `pad_width` may also be a dict from axes to widths. It cannot be traced or negative; `lax.pad`
    can remove elements. `mode` says what the new elements are:

    - "constant": `constant_values`, by default 0.
    - "edge": the nearest element.
    - "reflect": the mirror image about the edge element, which is not repeated.
    - "symmetric": the mirror image, edge element included. In both, `reflect_type="odd"` gives
      twice the edge element less that image.
    - "wrap": the elements from the other end.
    - "linear_ramp": even steps from the edge element to `end_values`, by default 0.
    - "maximum", "minimum", "mean", "median": that of the `stat_length` nearest elements along the
      axis, by default all.
    - "empty": zeros, where NumPy leaves the memory as it is.
    - A function `(row, widths, axis, kwargs)` that is given each row padded with zeros. It returns
      the row with its borders filled in, where NumPy's changes it in place.

    `constant_values`, `end_values` and `stat_length` may be given for each side, as widths are.

    >>> x = jnp.array([1, 2, 3])
    >>> jnp.pad(x, (1, 2), constant_values=9)
    Array([9, 1, 2, 3, 9, 9], dtype=int32)
    >>> jnp.pad(x, 2, "reflect")
    Array([3, 2, 1, 2, 3, 2, 1], dtype=int32)
    >>> jnp.pad(x, 2, "symmetric")
    Array([2, 1, 1, 2, 3, 3, 2], dtype=int32)
    """
    x = as_array(array, "`array`")
    widths = _widths(pad_width, x.ndim)
    if callable(mode):
        x = padded(x, [(*pair, 0) for pair in widths])
        for axis, pair in enumerate(widths):
            x = apply_along_axis(mode, axis, x, pair, axis, kwargs)
        return x
    require_choice(mode, "mode", *_MODES)
    border, keyword, default = _MODES[mode]
    if unknown := kwargs.keys() - {keyword}:
        raise ValueError(located(f"pad's mode {mode!r} does not take {sorted(unknown)}."))
    require_choice(kwargs.get("reflect_type", "even"), "reflect_type", "even", "odd")
    option = kwargs.get(keyword, default) if keyword else default
    for axis, options in enumerate(_per_side(option, x.ndim, str(keyword))):
        before, after = widths[axis]
        if border is _constant and all(map(is_plain_zero, options)):
            x = pad_axis(x, axis, before, after)
            continue
        if border is not _constant and not x.shape[axis] and before + after:
            raise ValueError(located(f"pad's mode {mode!r} cannot extend the empty axis {axis}."))
        parts = [x, border(x, axis, after, options[1])] if after else [x]
        if before:
            backwards = border(flip(x, axes=(axis,)), axis, before, options[0])
            parts.insert(0, flip(backwards, axes=(axis,)))
        x = concatenated(parts, axis)
    return x

"""Joining, splitting and repeating arrays."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array, from_numpy, is_array_like
from functrace.core.dimensions import length_of, sliced_range
from functrace.core.errors import ShapeError, TracedValueError, located
from functrace.core.types import ceil_div
from functrace.numpy._arguments import (
    Axis,
    normalize_axis,
    refuse_out,
    static_int,
    static_ints,
    static_shape,
    static_values,
)
from functrace.numpy._conversion import asarray
from functrace.numpy._shapes import atleast_3d, ravel, with_rank
from functrace.primitives import movement
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    move_axis,
    positions,
    replaced,
    require_shapes,
    reshaped,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.reductions import cumulative

__all__ = [
    "array_split", "block", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit",
    "hstack", "repeat", "resize", "roll", "split", "stack", "tile", "unstack", "vsplit", "vstack",
]  # fmt: skip


def _common_type(arrays: Any, dtype: Any, name: str) -> list[Array]:
    parts = list(arrays)
    if not parts:
        raise ValueError(located(f"{name} needs at least one array."))
    return promote(*parts) if dtype is None else [cast(x, dtypes.resolve(dtype)) for x in parts]


def concatenate(arrays: Any, axis: int | None = 0, dtype: Any = None) -> Array:
    """The arrays joined along an existing axis. With `axis=None` they are flattened first.

    Their shapes must agree along every other axis. They are converted to `dtype`, or else to their
    common type.

    >>> jnp.concatenate([jnp.array([1, 2]), jnp.array([3])])
    Array([1, 2, 3], dtype=int32)
    """
    if isinstance(arrays, (Array, np.ndarray)) and (arrays.ndim > 1 or axis is None):
        whole = asarray(arrays, dtype)
        if axis is None:
            return ravel(whole)
        axis = normalize_axis(axis, whole.ndim - 1)
        shape = replaced(whole.shape[1:], axis, whole.shape[0] * whole.shape[axis + 1])
        return reshaped(move_axis(whole, 0, axis), shape)
    parts = _common_type(arrays, dtype, "concatenate")
    if axis is None:
        return concatenated([ravel(part) for part in parts], 0)
    require_shapes(parts[0].ndim > 0, "Scalars cannot be concatenated.", "Use stack or array.")
    return concatenated(parts, normalize_axis(axis, parts[0].ndim))


def concat(arrays: Any, /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an existing axis."""
    return concatenate(arrays, axis)


def stack(arrays: Any, axis: int = 0, out: None = None, dtype: Any = None) -> Array:
    """Arrays of one shape, joined along a new axis.

    `axis` is the place of the new axis in the result. They are converted to `dtype`, or else to
    their common type.

    >>> jnp.stack([jnp.array([1, 2]), jnp.array([3, 4])], axis=1).tolist()
    [[1, 3], [2, 4]]
    """
    refuse_out(out, "stack")
    if isinstance(arrays, (Array, np.ndarray)):
        return move_axis(asarray(arrays, dtype), 0, normalize_axis(axis, arrays.ndim))
    parts = _common_type(arrays, dtype, "stack")
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ShapeError(located(f"stack needs arrays of the same shape, not {sorted(shapes)}."))
    return movement.stacked(parts, normalize_axis(axis, parts[0].ndim + 1))


def _each_reshaped(arrays: Any, dtype: Any, name: str, shaped: Callable[[Array], Array]) -> Any:
    """The rows of an array stay one array, so that the program does not grow with their number."""
    if isinstance(arrays, (Array, np.ndarray)) and len(arrays):
        whole = asarray(arrays, dtype)
        return reshaped(whole, (len(whole), *shaped(whole[0]).shape))
    return list(map(shaped, _common_type(arrays, dtype, name)))


def vstack(tup: Any, dtype: Any = None) -> Array:
    """The arrays joined along the first axis, with vectors as rows.

    >>> jnp.vstack([jnp.array([1, 2]), jnp.array([[3, 4], [5, 6]])]).tolist()
    [[1, 2], [3, 4], [5, 6]]
    """
    return concatenate(_each_reshaped(tup, dtype, "vstack", lambda x: with_rank(x, 2)))


def hstack(tup: Any, dtype: Any = None) -> Array:
    """The arrays joined along the second axis, or end to end if they are vectors."""
    parts = _each_reshaped(tup, dtype, "hstack", lambda x: with_rank(x, 1))
    return concatenate(parts, min(parts[0].ndim - 1, 1))


def dstack(tup: Any, dtype: Any = None) -> Array:
    """The arrays joined along the third axis."""
    return concatenate(_each_reshaped(tup, dtype, "dstack", atleast_3d), 2)


def column_stack(tup: Any) -> Array:
    """The arrays joined along the second axis, with vectors as columns."""
    as_columns = lambda x: reshaped(x, (x.size, 1)) if x.ndim < 2 else x
    return concatenate(_each_reshaped(tup, None, "column_stack", as_columns), 1)


def _assemble(blocks: Any) -> tuple[Array, int]:
    """The array that nested lists make, and their depth."""
    if not isinstance(blocks, list):
        return as_array(blocks, "Each block"), 0
    if not blocks:
        raise ValueError(located("`arrays` must not hold an empty list."))
    parts, depths = zip(*map(_assemble, blocks))
    if len(set(depths)) > 1:
        raise ValueError(located("The lists in `arrays` must all be nested equally deep."))
    depth = depths[0] + 1
    rank = max(depth, *(part.ndim for part in parts))
    return concatenate([with_rank(part, rank) for part in parts], -depth), depth


def block(arrays: Any) -> Array:
    """An array assembled from nested lists of blocks. The innermost lists join the last axis."""
    return _assemble(arrays)[0]


def _pieces(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    return movement.split(x, axis=axis, sizes=tuple(sizes)) if len(sizes) > 1 else [x] * len(sizes)


def _split(ary: Any, sections: Any, axis: int, *, even: bool) -> list[Array]:
    x, cuts = as_array(ary, "`ary`"), static_values(sections, "indices_or_sections")
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if not cuts.ndim:
        count = int(cuts)
        if count <= 0 or count != cuts or even and length % count:
            problem = f"Axis {axis} of a {x.type} array has no equal division into {cuts} parts."
            raise ValueError(located(problem, "For unequal parts, use array_split."))
        return _pieces(x, axis, [length // count + (i < length % count) for i in range(count)])
    edges = [0, *static_ints(cuts, "indices_or_sections"), length]
    spans = [sliced_range(length, slice(*pair)) for pair in itertools.pairwise(edges)]
    sizes = list(map(length_of, spans))
    if sum(sizes) == length:
        return _pieces(x, axis, sizes)
    return [slice_axis(x, axis, s.start, s.start + n) for s, n in zip(spans, sizes)]  # overlapping


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """`ary` cut into this many equal parts, or cut at these indices.

    A count must divide the length of `axis`; `array_split` allows unequal parts. Each index starts
    a new part. Neither can be traced, as they fix the shapes.

    >>> [part.tolist() for part in jnp.split(jnp.arange(5), [1, 3])]
    [[0], [1, 2], [3, 4]]
    """
    return _split(ary, indices_or_sections, axis, even=True)


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """As `split`, but a number of sections need not divide the length: the first get one more."""
    return _split(ary, indices_or_sections, axis, even=False)


def vsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the first axis."""
    return split(ary, indices_or_sections, 0)


def hsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or the only one."""
    return split(ary, indices_or_sections, 0 if np.ndim(ary) == 1 else 1)


def dsplit(ary: Any, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return split(ary, indices_or_sections, 2)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Array, ...]:
    """The slices of `x` along `axis`: the inverse of `stack`."""
    x = as_array(x, "`x`")
    axis = normalize_axis(axis, x.ndim)
    shape = replaced(x.shape, axis)
    return tuple(reshaped(piece, shape) for piece in _pieces(x, axis, [1] * x.shape[axis]))


def tile(A: Any, reps: Any) -> Array:
    """Copies of the whole of `A`, `reps[i]` of them along axis i.

    `reps` lines up with the last axes of `A`, and adds leading axes if it is longer. To repeat each
    element in its place, use `repeat`.

    >>> jnp.tile(jnp.array([1, 2]), 2)
    Array([1, 2, 1, 2], dtype=int32)
    """
    counts = static_ints(reps, "reps")
    x = with_rank(A, len(counts))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape))
    spread = with_unit_axes(x, range(0, 2 * x.ndim, 2))
    copies = broadcast_to(spread, list(itertools.chain.from_iterable(pairs)))
    return reshaped(copies, [count * length for count, length in pairs])


def gather_along(x: Array, axis: int, sources: Array) -> Array:
    """The slices of `x` along `axis` at a vector of positions."""
    return move_axis(gather(move_axis(x, axis, 0), sources), 0, axis)


def repeat(
    a: Any, repeats: Any, axis: int | None = None, *, total_repeat_length: int | None = None
) -> Array:
    """Each element along `axis`, repeated.

    `repeats` is one count, or a count for each element along `axis`. With `axis=None` the array is
    flattened first. Traced `repeats` need `total_repeat_length`: the result is cut to that length,
    or filled up with the last element.

    >>> jnp.repeat(jnp.array([7, 8]), jnp.array([1, 3]))
    Array([7, 8, 8, 8], dtype=int32)
    """
    x = ravel(a) if axis is None else as_array(a, "`a`")
    axis = normalize_axis(axis or 0, x.ndim)
    length = x.shape[axis]
    if total_repeat_length is not None:
        counts = broadcast_to(cast(asarray(repeats), dtypes.int32), (length,))
        total = static_int(total_repeat_length, "total_repeat_length")
        starts = cumulative(counts, op="add", axis=0, reverse=False) - counts
        blank, ones = (
            movement.full((total,), 0, dtypes.int32),
            movement.full((length,), 1, dtypes.int32),
        )
        begun = scatter(blank, ones, starts, combine="add", unique=False)
        return gather_along(x, axis, cumulative(begun, op="add", axis=0, reverse=False) - 1)
    try:
        known = static_values(repeats, "repeats")
    except TracedValueError as error:
        raise TracedValueError(f"{error}\n  Or give repeat a `total_repeat_length`.") from None
    if known.size != 1:
        return gather_along(x, axis, from_numpy(np.repeat(np.arange(length), known), dtypes.int32))
    count = static_int(known.item(), "repeats")
    copies = broadcast_to(with_unit_axes(x, [axis + 1]), replaced(x.shape, axis, length, count))
    return reshaped(copies, replaced(x.shape, axis, length * count))


def resize(a: Any, new_shape: Any) -> Array:
    """The elements of `a`, cut or repeated in a cycle to fill `new_shape`."""
    x, shape = ravel(a), static_shape(new_shape)
    if not x.size or min(shape, default=0) < 0:
        return movement.full(shape, 0, x.dtype)
    count = math.prod(shape)
    return reshaped(slice_axis(tile(x, ceil_div(count, x.size)), 0, 0, count), shape)


def _roll_axis(x: Array, shift: Any, axis: int) -> Array:
    length = x.shape[axis]
    if length in (0, 1):
        return x
    if isinstance(shift, Array):
        sources = positions((length,), 0) - cast(cast(shift, dtypes.int64) % length, dtypes.int32)
        return gather_along(x, axis, sources % length)
    moved = static_int(shift, "shift") % length
    return concatenated(_pieces(x, axis, [length - moved, moved])[::-1], axis) if moved else x


def roll(a: Any, shift: Any, axis: Axis = None) -> Array:
    """`a` shifted along `axis`; what leaves one end enters the other. `shift` may be traced.

    A positive shift moves elements to higher indices. `shift` and `axis` may be sequences that pair
    off. With `axis=None` the elements move in flattened order, and the shape is kept.

    >>> jnp.roll(jnp.arange(4), 1)
    Array([3, 0, 1, 2], dtype=int32)
    """
    x = as_array(a, "`a`")
    if axis is None:
        return reshaped(roll(ravel(x), shift, 0), x.shape)
    axes = [normalize_axis(one, x.ndim) for one in static_ints(axis, "axis")]
    shifts = [shift] if is_array_like(shift) and not np.ndim(shift) else list(shift)
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    for i in range(count):
        x = _roll_axis(x, shifts[i % len(shifts)], axes[i % len(axes)])
    return x

"""NumPy's indexing: understanding an index, and reading what it selects.

Integers and slices become views. Only index arrays, traced integers among them, need a gather.
"""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, is_on_host
from functrace.core.conversion import from_numpy, unmasked
from functrace.core.dimensions import (
    RANGES,
    Dimension,
    InconclusiveDimensionOperation,
    SymbolicRange,
    length_of,
    max_dim,
    sliced_range,
)
from functrace.core.errors import ShapeError, TracedIndexError, TracedValueError, located
from functrace.core.primitive import state
from functrace.core.settings import config
from functrace.core.types import ArrayType, Shape, broadcast_shapes
from functrace.numpy._arguments import require_choice
from functrace.numpy._conversion import asarray
from functrace.primitives import pointwise as ops
from functrace.primitives.index_checks import check_index
from functrace.primitives.indexed import gather
from functrace.primitives.movement import broadcast_to, flip, permuted, positions, reshaped, slice_
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, like, select

_MODES = {"clip": "clip", "promise_in_bounds": None}
_MODES |= dict.fromkeys(["fill", "drop", "fill_or_drop", "one_hot"], "fill")


def parse_mode(mode: Any) -> str | None:
    """A name or a GatherScatterMode as "clip", "fill" (which drops writes), or None for neither."""
    if mode is None:
        return None
    name = str(getattr(mode, "name", mode)).lower()
    require_choice(name, "mode", *_MODES)
    return _MODES[name]


class Selection(NamedTuple):
    """What an index selects.

    source: the indexed shape, with an axis of length 1 added for each boolean scalar.
    picks: for each axis of `source` an integer in range, a range, or an index array.
    block: the shape to which the index arrays broadcast.
    block_at: how many ranges come before that block in the result.
    shape: the result's shape, which also has an axis for each None.
    unique: whether no element can be selected twice.
    """

    source: Shape
    picks: list[Any]
    block: Shape
    block_at: int
    shape: Shape
    unique: bool


def index_array(index: Any) -> Array:
    """Integer or boolean indices as an array. NumPy's 64-bit ones narrow without wrapping round."""
    if isinstance(index, (np.ndarray, np.generic, int)):
        values = unmasked(index)
        if values.dtype.kind in "iu":
            fits = not values.size or values.min() >= -(2**31) and values.max() < 2**31
            return from_numpy(values, dtypes.int32 if fits else dtypes.int64)
        index = from_numpy(values, dtypes.resolve(values.dtype))
    elif isinstance(index, (list, tuple, range)):
        index = asarray(index)
        index = index if index.size else cast(index, dtypes.int32)
    if not isinstance(index, Array) or index.dtype.kind not in "iub":
        found = index.type if isinstance(index, Array) else repr(index)
        problem = f"An index must have an integer or boolean type, but got {found}."
        raise TypeError(located(problem, "Convert it with int(...) or .astype(int)."))
    return index


def is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype in dtypes.BOOL


def index_items(index: Any) -> list[Any]:
    """The parts of an index, each None, an Ellipsis, a slice, a Python integer or an array."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
            item = int(item)
        elif type(item) is Dimension:
            item = item.as_array()
        elif item is not None and item is not ... and not isinstance(item, slice):
            item = index_array(item)
        items.append(item)
    return items


def _axes_consumed(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if is_mask(item) else 1


def _slice_range(item: slice, length: int) -> range | SymbolicRange:
    try:
        return sliced_range(length, item)
    except InconclusiveDimensionOperation:
        raise
    except TracedValueError as error:
        advice = "For a slice of fixed length at a traced place, use lax.dynamic_slice."
        raise TracedIndexError(f"{error}\n  {advice}") from None
    except TypeError:
        raise TypeError(located(f"The bounds of {item} must be integers or None.")) from None


def _mask_indices(mask: Array, lengths: Sequence[int]) -> list[Array]:
    if any(own not in (length, 0) for own, length in zip(mask.shape, lengths, strict=True)):
        problem = f"A boolean index of shape {mask.shape} does not match axes of lengths {lengths}."
        raise IndexError(located(problem))
    try:
        values = mask.host_value("Indexing with a boolean mask", discrete=True)
    except TracedValueError as error:
        raise TracedIndexError(str(error)) from None
    return [index_array(found) for found in np.atleast_1d(values).nonzero()]


def _static_pick(index: int, axis: int, length: int, mode: Any, wrap: bool) -> int | Array:
    if type(length) is Dimension:
        return index_array(index)
    if -length * wrap <= index < length:
        return index % length
    if mode is None and config.check_static_indices and not config.check_indices:
        problem = f"Index {index} is out of bounds for axis {axis} with size {length}."
        raise IndexError(located(problem, "To clamp, fill or drop, give .at[...] a `mode`."))
    return index_array(index)


def resolve(shape: Shape, items: list[Any], mode: Any = None, wrap: bool = True) -> Selection:
    """What `index_items` select from `shape`. With no `mode`, an integer out of range raises."""
    spare, ellipses = len(shape) - sum(map(_axes_consumed, items)), sum(x is ... for x in items)
    if spare < 0:
        problem = f"Too many indices: {len(shape) - spare} for an array of shape {shape}."
        raise IndexError(located(problem))
    if ellipses > 1:
        raise IndexError(located("An index can have only one ellipsis (...)."))
    source: list[int] = []
    picks: list[Any] = []
    lengths: list[int] = []  # of the result, without the block
    advanced: list[int] = []  # positions in `items`
    axis, block_at, block_axis = 0, 0, 0
    for position, item in enumerate(items if ellipses else [*items, ...]):
        covered = shape[axis : axis + (spare if item is ... else _axes_consumed(item))]
        if item is None:
            lengths.append(1)
        elif item is ... or isinstance(item, slice):
            ranges = [sliced_range(n) if item is ... else _slice_range(item, n) for n in covered]
            picks += ranges
            lengths += map(length_of, ranges)
        else:
            if not advanced:
                block_at, block_axis = len(picks), len(lengths)
            advanced.append(position)
            if is_mask(item):
                picks += _mask_indices(item, covered)
                source += [] if covered else [1]
            elif isinstance(item, int):
                picks.append(_static_pick(item, axis, covered[0], mode, wrap))
            else:
                picks.append(item)
        source += covered
        axis += len(covered)
    if advanced and advanced[-1] - advanced[0] >= len(advanced):
        block_at = block_axis = 0  # NumPy's rule where index arrays are not side by side
    try:
        block = broadcast_shapes(*(x.shape for x in picks if isinstance(x, Array)), name="Indexing")
    except ShapeError as error:
        raise IndexError(str(error)) from None
    unique = all(is_mask(x) or x.size in (0, 1) for x in items if isinstance(x, Array)) and (
        sum(map(is_mask, items)) <= 1
    )
    result = (*lengths[:block_axis], *block, *lengths[block_axis:])
    return Selection(tuple(source), picks, block, block_at, result, unique)


def _known_in_range(index: Array, length: int) -> bool:
    if not is_on_host(index) or type(length) is Dimension:
        return False
    return not index.size or index.buffer.min() >= 0 and index.buffer.max() < length


def in_range(index: Array, length: int, *, wrap: bool, clip: bool) -> Array:
    """`index`, with negative values counted from the end if `wrap`, then clamped if `clip`."""
    if index.itemsize < 4 or index.itemsize < 8 and length >= 2**31:
        index = converted(index, dtypes.int32 if length < 2**31 else dtypes.int64)
    if _known_in_range(index, length):
        return index
    if index.dtype.kind == "i":
        zero = like(index, 0)
        if wrap:
            index = select(ops.lt(index, zero), ops.add(index, like(index, length)), index)
        if clip:
            index = ops.maximum(index, zero)
    return ops.minimum(index, like(index, max_dim(length - 1, 0))) if clip else index


def check_picks(selection: Selection, wrap: bool) -> None:
    """Under the setting `check_indices`, check each index array against its axis."""
    if config.check_indices:
        for axis, pick in enumerate(selection.picks):
            if isinstance(pick, Array):
                check_index(pick, selection.source, axis, wrap=wrap)


def signed_index(index: Array, length: int) -> Array:
    """`index` in a signed type that holds both its values and any position along this length."""
    if index.dtype == dtypes.uint64:
        index = ops.minimum(index, like(index, dtypes.limits(dtypes.int64)[1]))
    wide = length >= 2**31 or index.itemsize == 8 or index.dtype == dtypes.uint32
    return converted(index, dtypes.int64 if wide else dtypes.int32)


def fill_scalar(x: Array, fill_value: Any = None) -> Array:
    """What stands for an element of `x` that could not be read."""
    if fill_value is not None:
        return reshaped(cast(fill_value, x.dtype, x.weak_type), ())
    if x.dtype in dtypes.INEXACT:
        return like(x, np.nan)
    if x.dtype in dtypes.KEYS:
        return like(x, 2**32 - 1)
    least, greatest = dtypes.limits(x.dtype)
    return like(x, least or greatest)


def gather_leading(
    x: Array, indices: Sequence[Array | None], mode: str | None, fill_value: Any, wrap: bool
) -> Array:
    """`x[indices]` under a parsed mode. None stands for an index that runs along its own axis."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    shapes = [(n, *[1] * (len(indices) - i - 1)) for i, n in enumerate(x.shape[: len(indices)])]
    block = broadcast_shapes(*(given[i].shape if i in given else s for i, s in enumerate(shapes)))
    if mode != "fill" and 0 not in block and any(x.shape[axis] == 0 for axis in given):
        raise IndexError(located(f"Cannot take elements from an empty axis of a {x.type} array."))
    given = {i: in_range(v, x.shape[i], wrap=wrap, clip=mode != "fill") for i, v in given.items()}
    spread = [
        broadcast_to(given[i], block) if i in given else positions(block, i)
        for i in range(len(indices))
    ]
    found = gather(x, *spread)
    if mode != "fill" or type(fill_value) is int and not fill_value:  # gather itself reads zero
        return found
    checks = [
        (index >= 0) & (index < x.shape[axis])
        for axis, index in given.items()
        if not _known_in_range(index, x.shape[axis])
    ]
    if not checks:
        return found
    inside = functools.reduce(operator.and_, checks)
    inside = reshaped(inside, inside.shape + (1,) * (x.ndim - len(indices)))
    return select(inside, found, fill_scalar(x, fill_value))


def _viewed(x: Array, picks: Sequence[Any]) -> Array:
    """`x` cut down by the static picks. An axis that an integer picks keeps a length of 1."""
    ranges = [
        pick
        if isinstance(pick, RANGES)
        else range(pick, pick + 1)
        if isinstance(pick, int)
        else sliced_range(n)
        for pick, n in zip(picks, x.shape)
    ]
    shape = tuple(map(length_of, ranges))
    steps = [r.step if n not in (0, 1) else 1 for r, n in zip(ranges, shape)]
    if shape != x.shape:
        starts = [r.start + (n - 1) * min(r.step, 0) if n else 0 for r, n in zip(ranges, shape)]
        x = slice_(x, starts=tuple(starts), steps=tuple(map(abs, steps)), shape=shape)
    backwards = tuple(axis for axis, step in enumerate(steps) if step < 0)
    return flip(x, axes=backwards) if backwards else x


def read(
    x: Array,
    selection: Selection,
    mode: str | None = None,
    fill_value: Any = None,
    wrap: bool = True,
) -> Array:
    """The selected elements of `x`, under a parsed mode."""
    check_picks(selection, wrap)
    picks = selection.picks
    x = _viewed(reshaped(x, selection.source), picks)
    gathered = [axis for axis, pick in enumerate(picks) if isinstance(pick, Array)]
    if not gathered:
        return reshaped(x, selection.shape)
    x = permuted(x, gathered + [axis for axis in range(x.ndim) if axis not in gathered])
    found = gather_leading(x, [picks[axis] for axis in gathered], mode, fill_value, wrap)
    # Every pick before the block is a range, so these are the first axes after it in `found`.
    rank, end = len(selection.block), len(selection.block) + selection.block_at
    found = permuted(found, [*range(rank, end), *range(rank), *range(end, found.ndim)])
    return reshaped(found, selection.shape)


_BASIC = frozenset([int, slice, type(None), type(...)])


def getitem(x: Array, index: Any) -> Array:
    """`x[index]`."""
    parts = index if type(index) is tuple else (index,)
    eager = type(x) is ConcreteArray and state.trace is None and x.device.xp
    if eager and _BASIC.issuperset(map(type, parts)) and x.size:
        # Python loops over rows make this the commonest eager operation; it needs no analysis.
        with contextlib.suppress(IndexError, TypeError):  # `resolve` words these errors
            if not x.device.is_host:  # only NumPy is sure to refuse a bound that is no integer
                [part.indices(0) for part in parts if type(part) is slice]
            view = x.buffer[parts if ... in parts else (*parts, ...)]
            return ConcreteArray(view, ArrayType(view.shape, x.dtype, x.weak_type), x.device)
    return read(x, resolve(x.shape, index_items(index)))

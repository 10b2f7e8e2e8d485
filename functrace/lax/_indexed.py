"""Gather and scatter with XLA's dimension numbers, reduced to the two indexed primitives."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import TracedValueError, located
from functrace.lax._arguments import distinct_axes, integer_array, other_axes, per_axis, same_type
from functrace.lax._control_flow import fori_loop
from functrace.lax._shapes import unstack
from functrace.lax._slicing import clamped
from functrace.numpy._arguments import named
from functrace.numpy._docstrings import extend_doc
from functrace.numpy._indexing import fill_scalar, signed_index
from functrace.primitives import indexed
from functrace.primitives.index_checks import check_index
from functrace.primitives.movement import (
    broadcast_to,
    full,
    inverse_permutation,
    permuted,
    positions,
    replaced,
    require_shapes,
    reshaped,
)
from functrace.primitives.operators import cast, remainder
from functrace.primitives.pointwise import and_, converted, like, neg, select
from functrace.primitives.reductions import cumulative, reduced, sum_over

__all__ = [
    "GatherDimensionNumbers",
    "GatherScatterMode",
    "ScatterDimensionNumbers",
    "gather",
    "index_take",
    "masked_scatter",
    "scatter",
    "scatter_add",
    "scatter_apply",
    "scatter_max",
    "scatter_min",
    "scatter_mul",
    "scatter_sub",
]


class GatherScatterMode(enum.Enum):
    """What happens to a window that is not wholly inside the operand.

    CLIP moves it inside. FILL_OR_DROP reads a fill value, or writes nothing. Under
    PROMISE_IN_BOUNDS a gather clips and a scatter drops.
    """

    CLIP = enum.auto()
    FILL_OR_DROP = enum.auto()
    PROMISE_IN_BOUNDS = enum.auto()

    @staticmethod
    def from_any(s: "str | GatherScatterMode | None") -> "GatherScatterMode":
        """The member that a `mode` argument names."""
        name = "FILL_OR_DROP" if s in (None, "fill", "drop") else getattr(s, "name", str(s).upper())
        if name not in GatherScatterMode.__members__:
            remedy = 'Use "clip", "fill", "drop" or "promise_in_bounds".'
            raise ValueError(located(f"Unknown mode {s!r}.", remedy))
        return GatherScatterMode[name]


Mode = str | GatherScatterMode | None


class GatherDimensionNumbers(NamedTuple):
    """How `gather` arranges its axes.

    offset_dims: the axes of the result that run within a window.
    collapsed_slice_dims: operand axes along which a window has length 1 and no axis in the result.
    start_index_map: the operand axis that each entry of an index vector addresses.
    operand_batching_dims, start_indices_batching_dims: axes that pair off, as under vmap.
    """

    offset_dims: tuple[int, ...]
    collapsed_slice_dims: tuple[int, ...]
    start_index_map: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    start_indices_batching_dims: tuple[int, ...] = ()


class ScatterDimensionNumbers(NamedTuple):
    """The fields of `GatherDimensionNumbers`, with `updates` in the place of the result.

    - update_window_dims: the axes of `updates` that run within a window.
    - inserted_window_dims: operand axes along which a window has length 1 and no axis in `updates`.
    - scatter_dims_to_operand_dims: the operand axis that each entry of an index vector addresses.
    - operand_batching_dims, scatter_indices_batching_dims: axes that pair off, as under vmap.
    """

    update_window_dims: tuple[int, ...]
    inserted_window_dims: tuple[int, ...]
    scatter_dims_to_operand_dims: tuple[int, ...]
    operand_batching_dims: tuple[int, ...] = ()
    scatter_indices_batching_dims: tuple[int, ...] = ()


class _Windows:
    """The windows of an operand that some index vectors select.

    The primitives see the operand transposed by `order` and the windows in `inner_shape`. The user
    sees the windows reshaped to `outer_shape` and transposed by `layout`.
    """

    def __init__(self, x: Array, starts: Array, numbers: Any, sizes: Sequence[int]) -> None:
        offsets, collapsed, self.mapped, paired, partners = map(tuple, numbers)
        self.x, self.starts, self.sizes, self.batch = x, starts, sizes, starts.shape[:-1]
        self.partner, kept = dict(zip(paired, partners)), other_axes(x.ndim, collapsed, paired)
        distinct_axes(self.mapped + paired, x.ndim)
        distinct_axes(partners, len(self.batch))
        require_shapes(
            starts.shape[-1:] == (len(self.mapped),)
            and len(offsets) == len(kept)
            and all(size <= length for size, length in zip(sizes, x.shape))
            and all(sizes[axis] == min(x.shape[axis], 1) for axis in collapsed + paired)
            and [x.shape[axis] for axis in paired] == [starts.shape[axis] for axis in partners],
            f"{numbers} does not suit windows of shape {tuple(sizes)} in a {x.type} array, with "
            f"indices of shape {starts.shape}.",
        )
        cut = [axis for axis in range(x.ndim) if sizes[axis] != x.shape[axis]]
        self.addressed = sorted({*self.mapped, *paired, *cut} or {0})
        self.order = [*self.addressed, *other_axes(x.ndim, self.addressed)]
        self.inner_shape = (*self.batch, *(sizes[axis] for axis in self.order))
        ordered = [axis for axis in self.order if axis in kept]
        self.outer_shape = (*self.batch, *(sizes[axis] for axis in ordered))
        offsets = distinct_axes(offsets, len(self.outer_shape))
        self.layout = inverse_permutation(
            other_axes(len(self.outer_shape), offsets) + [offsets[kept.index(a)] for a in ordered]
        )

    def indices(self, *, clip: bool) -> tuple[list[Array], Array | None]:
        """The primitives' index arrays, and which windows lie inside unless they all do."""
        shape = self.inner_shape[: len(self.batch) + len(self.addressed)]
        column = (*self.batch, *[1] * len(self.addressed))
        starts, indices, tests = dict(zip(self.mapped, unstack(self.starts, -1))), [], []
        for place, axis in enumerate(self.addressed, len(self.batch)):
            place = self.partner.get(axis, place)
            index = positions(replaced([1] * len(shape), place, shape[place]), place)
            if axis in starts:
                start = reshaped(signed_index(starts[axis], self.x.shape[axis]), column)
                check_index(start, self.x.shape, axis, self.sizes[axis], wrap=False)
                last = self.x.shape[axis] - self.sizes[axis]
                tests.append((start >= 0) & (start <= last))
                start = clamped(start, last) if clip else start
                index = start if self.sizes[axis] == 1 else start + index
            indices.append(index)
        inside = None if clip or not tests else functools.reduce(and_, tests)
        if inside is not None and any(self.sizes[axis] > 1 for axis in self.mapped):
            indices[0] = select(inside, indices[0], like(indices[0], -1))
        return [broadcast_to(index, shape) for index in indices], inside


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Mode = None,
    fill_value: Any = None,
) -> Array:
    """Read a window of shape `slice_sizes` at each index vector along the last axis.

    `start_indices` has shape (*batch, k), and each of its vectors is the corner of one window:
    entry j is the start along operand axis `start_index_map[j]`, and other axes start at 0.
    `slice_sizes` has a length for every axis of `operand`. The window's axes in
    `collapsed_slice_dims` have length 1 and are dropped. Its others go, in order, to the places
    `offset_dims` of the result, and the batch axes fill the remaining places. These three are
    fields of `GatherDimensionNumbers`.

    A window that is not wholly inside `operand` is moved inside, or with `mode="fill"` is all
    `fill_value` (for floats, NaN by default). Negative starts do not count from the end.
    `unique_indices` and `indices_are_sorted` have no effect. Indexing, `numpy.take` and `vmap` of
    `dynamic_slice` are simpler ways to most gathers.

    Two elements of row 2 from column 1, and two of row 0 from column 2:

    >>> x = jnp.arange(12).reshape(3, 4)
    >>> numbers = ft.lax.GatherDimensionNumbers(
    ...     offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0, 1)
    ... )
    >>> ft.lax.gather(x, jnp.array([[2, 1], [0, 2]]), numbers, slice_sizes=(1, 2)).tolist()
    [[9, 10], [2, 3]]
    """
    x, starts = as_array(operand), integer_array(start_indices, "start_indices")
    if not x.ndim:
        return broadcast_to(x, starts.shape[:-1])
    windows = _Windows(x, starts, dimension_numbers, per_axis(slice_sizes, x.ndim, "slice_sizes"))
    fills = mode is not None and GatherScatterMode.from_any(mode) is GatherScatterMode.FILL_OR_DROP
    indices, inside = windows.indices(clip=not fills)
    found = indexed.gather(permuted(x, windows.order), *indices)
    if inside is not None:
        fill = fill_scalar(x, fill_value)
        found = select(reshaped(inside, windows.batch + (1,) * x.ndim), found, fill)
    return permuted(reshaped(found, windows.outer_shape), windows.layout)


def _window_sizes(x: Array, lengths: Sequence[int], numbers: ScatterDimensionNumbers) -> list[int]:
    offsets, inserted, _, paired, _ = numbers
    given = dict(zip(other_axes(x.ndim, inserted, paired), distinct_axes(offsets, len(lengths))))
    return [lengths[given[i]] if i in given else min(x.shape[i], 1) for i in range(x.ndim)]


def _scatter(
    combine: str, x: Array, starts: Array, updates: Array, numbers: Any, unique: bool, mode: Mode
) -> Array:
    if x.dtype == dtypes.bool_ and combine != "set":
        combine = "max" if combine in ("add", "max") else "min"
        x, updates = converted(x, dtypes.int32), converted(updates, dtypes.int32)
        return _scatter(combine, x, starts, updates, numbers, unique, mode) != 0
    if not x.ndim:
        numbers = ScatterDimensionNumbers((), (0,), ())
        vector = _scatter(combine, reshaped(x, (1,)), starts, updates, numbers, False, mode)
        return reshaped(vector, ())
    windows = _Windows(x, starts, numbers, _window_sizes(x, updates.shape, numbers))
    expected = tuple(windows.outer_shape[axis] for axis in windows.layout)
    require_shapes(updates.shape == expected, f"updates has shape {updates.shape}, not {expected}.")
    clip = GatherScatterMode.from_any(mode) is GatherScatterMode.CLIP
    if not x.size:
        return x
    values = reshaped(permuted(updates, inverse_permutation(windows.layout)), windows.inner_shape)
    indices, _ = windows.indices(clip=clip)
    unique = bool(unique) and not clip  # clipping can make distinct windows meet
    x = indexed.scatter(
        permuted(x, windows.order), values, *indices, combine=combine, unique=unique
    )
    return permuted(x, inverse_permutation(windows.order))


def _scatter_by(
    name: str, combine: str, meaning: str, prepare: Callable[[Array], Array] = lambda x: x
) -> Callable[..., Array]:
    def apply(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Mode = None,
    ) -> Array:
        x, values = same_type(name, operand, updates)
        starts = integer_array(scatter_indices, "scatter_indices")
        return _scatter(
            combine, x, starts, prepare(values), dimension_numbers, unique_indices, mode
        )

    doc = f"""`operand`, with the window at each index vector {meaning}.

    `scatter_indices` has shape (*batch, k), and each of its vectors is the corner of one window.
    `updates` has the type of `operand`, and is laid out as `gather` would return those windows:
    its axes `update_window_dims` give their shape, and its others are the batch axes. See
    `ScatterDimensionNumbers`. `x.at[index]` is a simpler way to most scatters.

    A window that is not wholly inside `operand` is dropped, or with `mode="clip"` moved inside.
    Negative starts do not count from the end. `unique_indices` promises that no windows overlap,
    which can be faster. `indices_are_sorted` has no effect.
    """
    return named(apply, name, doc)


scatter = _scatter_by("scatter", "set", "replaced by its update; the last writer wins")
scatter_add = _scatter_by("scatter_add", "add", "increased by its update")
scatter_sub = _scatter_by("scatter_sub", "add", "decreased by its update", neg)
scatter_mul = _scatter_by("scatter_mul", "mul", "multiplied by its update")
scatter_min = _scatter_by("scatter_min", "min", "lowered to its update, where that is less")
scatter_max = _scatter_by("scatter_max", "max", "raised to its update, where that is greater")
extend_doc(
    scatter,
    """Two elements written into row 1 from column 1:

    >>> numbers = ft.lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
    >>> x, starts, updates = jnp.zeros((2, 3), int), jnp.array([[1, 1]]), jnp.array([[7, 8]])
    >>> ft.lax.scatter(x, starts, updates, numbers).tolist()
    [[0, 0, 0], [0, 7, 8]]
    """,
)


def scatter_apply(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    func: Callable[[Array], Array],
    dimension_numbers: ScatterDimensionNumbers,
    *,
    update_shape: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: Mode = None,
) -> Array:
    """Apply the elementwise `func` to each element once for every window that covers it.

    `update_shape` is the shape that `scatter`'s updates would have. The other arguments are as
    there.
    """
    x = as_array(operand)
    none, ones = full(x.shape, 0, dtypes.int32), full(update_shape, 1, dtypes.int32)
    visits = scatter_add(none, scatter_indices, ones, dimension_numbers, mode=mode)
    most = reduced(visits, "max", range(x.ndim))
    return fori_loop(0, most, lambda i, x: select(i < visits, cast(func(x), x.dtype), x), x)


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Sequence[int]) -> Array:
    """Index `axes` together by one vector each, wrapping round. The vectors' axis comes first.

    `idxs` has those vectors of indices into `src`.
    """
    x = as_array(src)
    axes = distinct_axes(axes, x.ndim)
    indices = [
        remainder(signed_index(integer_array(index, "idxs"), x.shape[axis]), x.shape[axis])
        for index, axis in zip(idxs, axes, strict=True)
    ]
    return indexed.gather(permuted(x, [*axes, *other_axes(x.ndim, axes)]), *indices)


def masked_scatter(x: ArrayLike, mask: ArrayLike, source: ArrayLike) -> Array:
    """`x`, with `source[i]` at the i-th True of `mask`, which matches the leading axes of `x`.

    A `source` without that leading axis is broadcast. Too short a source raises. Where the mask is
    traced without a value it cannot, and the places left over hold NaN (for integers, a limit).
    """
    x, mask = as_array(x), as_array(mask, "mask")
    source, item = cast(source, x.dtype), x.shape[mask.ndim :]
    if mask.dtype != dtypes.bool_:
        raise TypeError(located(f"mask must be boolean, not {mask.dtype}."))
    require_shapes(
        mask.shape == x.shape[: mask.ndim] and source.ndim <= len(item) + 1,
        f"A mask of shape {mask.shape} and a source of shape {source.shape} do not suit {x.type}.",
    )
    column = mask.shape + (1,) * len(item)
    if source.ndim <= len(item):
        return select(reshaped(mask, column), broadcast_to(source, item), x)
    flags = converted(reshaped(mask, (mask.size,)), dtypes.int32)
    ranks = reshaped(cumulative(flags, op="add", axis=0, reverse=False) - 1, mask.shape)
    values = indexed.gather(broadcast_to(source, (len(source), *item)), ranks)
    if len(source) < mask.size:
        try:
            needed = int(sum_over(flags, [0]))
        except TracedValueError:
            values = select(reshaped(ranks, column) < len(source), values, fill_scalar(x))
        else:
            problem = f"mask selects {needed} places, but source has only {len(source)} entries."
            require_shapes(needed <= len(source), problem)
    return select(reshaped(mask, column), values, x)

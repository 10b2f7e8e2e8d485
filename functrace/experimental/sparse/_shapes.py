"""Moving, joining and summing the axes of BCOO arrays.

A batch or dense axis keeps its kind where the operation allows that, and else becomes sparse.
"""

import math
from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.types import Shape
from functrace.experimental.sparse._arrays import BCOO
from functrace.experimental.sparse._entries import (
    assembled,
    coordinates,
    index_type,
    keys,
    require_bcoo,
    takes_sparse,
    unraveled,
)
from functrace.experimental.sparse._layouts import (
    with_common_layout,
    with_nse,
    with_sparser_layout,
    without_duplicates,
)
from functrace.lax._arguments import distinct_axes
from functrace.numpy._arguments import static_shape
from functrace.primitives.movement import (
    broadcast_to,
    permuted,
    positions,
    replaced,
    require_shapes,
    reshaped,
)
from functrace.primitives.pointwise import converted

__all__ = [
    "bcoo_broadcast_in_dim",
    "bcoo_concatenate",
    "bcoo_reduce_sum",
    "bcoo_reshape",
    "bcoo_rev",
    "bcoo_squeeze",
    "bcoo_transpose",
]


def data_axes(mat: BCOO, axes: Sequence[int]) -> list[int]:
    """Where the batch and dense axes among `axes` are in `mat.data`."""
    first_dense = mat.n_batch + mat.n_sparse
    kept = [axis for axis in axes if not mat.n_batch <= axis < first_dense]
    return [axis if axis < mat.n_batch else axis + 1 - mat.n_sparse for axis in kept]


@takes_sparse
def bcoo_transpose(mat: BCOO, *, permutation: Sequence[int]) -> BCOO:
    """The array whose axis i is axis `permutation[i]` of `mat`."""
    require_bcoo(mat)
    order, rank = distinct_axes(permutation, mat.ndim), mat.ndim
    require_shapes(len(order) == rank, f"{permutation} is not a permutation of the axes of {mat}.")
    closed = [n for n in range(rank + 1) if all(axis < n for axis in order[:n])]
    n_batch = max(n for n in closed if n <= mat.n_batch)
    n_dense = max(rank - n for n in closed if rank - n <= mat.n_dense)
    mat = with_sparser_layout(mat, n_batch, n_dense)
    batch, columns = order[:n_batch], [axis - n_batch for axis in order[n_batch : rank - n_dense]]
    data = permuted(mat.data, [*batch, n_batch, *data_axes(mat, order[rank - n_dense :])])
    indices, in_order = permuted(mat.indices, [*batch, n_batch, n_batch + 1]), sorted(columns)
    if columns != in_order:
        indices = jnp.stack([indices[..., column] for column in columns], -1)
    return BCOO(
        (data, indices),
        shape=[mat.shape[axis] for axis in order],
        indices_sorted=mat.indices_sorted and columns == in_order,
        unique_indices=mat.unique_indices,
    )


def _common_prefix(old: Shape, most: int, new: Shape) -> tuple[int, int]:
    """How many leading axes of each shape hold the same elements, with up to `most` of `old`."""
    for count in range(most, 0, -1):
        fits = [n for n in range(len(new) + 1) if math.prod(new[:n]) == math.prod(old[:count])]
        if fits:
            return count, min(fits, key=lambda n: abs(n - count))
    return 0, 0


def _leading_ones(shape: Shape) -> int:
    return next((axis for axis, length in enumerate(shape) if length != 1), len(shape))


@takes_sparse
def bcoo_reshape(
    mat: BCOO,
    *,
    new_sizes: Sequence[int],
    dimensions: Sequence[int] | None = None,
    sharding: Any = None,
) -> BCOO:
    """The elements in row-major order with a new shape, after a transpose by `dimensions`."""
    require_bcoo(mat)
    mat = mat if dimensions is None else bcoo_transpose(mat, permutation=dimensions)
    shape = static_shape(new_sizes)
    require_shapes(math.prod(shape) == mat.size, f"{mat} cannot be reshaped to {shape}.")
    if shape == mat.shape:
        return mat
    n_batch, start = _common_prefix(mat.shape, mat.n_batch if mat.size else 0, shape)
    # New axes of length 1 before the sparse ones are batch axes, so a stack can be mapped over.
    start += max(_leading_ones(shape[start:]) - _leading_ones(mat.shape[n_batch:]), 0)
    n_dense, count = _common_prefix(
        mat.shape[::-1], mat.n_dense if mat.size else 0, shape[start:][::-1]
    )
    mat, stop = with_sparser_layout(mat, n_batch, n_dense), len(shape) - count
    (places, valid), lengths = coordinates(mat), shape[start:stop]
    if [n for n in lengths if n != 1] == [n for n in mat.sparse_shape if n != 1]:
        long = (x for x, n in zip(places, mat.sparse_shape) if n != 1)
        places = [next(long) if n != 1 else jnp.zeros(valid.shape, dtypes.int32) for n in lengths]
    else:
        places = unraveled(keys(places, valid, mat.sparse_shape), lengths)
    entries = (*shape[:start], mat.nse)
    return assembled(
        reshaped(mat.data, entries + shape[stop:]),
        [reshaped(x, entries) for x in places],
        reshaped(valid, entries),
        lengths,
        mat.indices.dtype,
        is_sorted=mat.indices_sorted,
        unique=mat.unique_indices,
    )


@takes_sparse
def bcoo_squeeze(arr: BCOO, *, dimensions: Sequence[int]) -> BCOO:
    """`arr` without these axes, which must have length 1."""
    axes = distinct_axes(dimensions, arr.ndim)
    require_shapes(all(arr.shape[i] == 1 for i in axes), f"Cannot squeeze axes {axes} of {arr}.")
    return bcoo_reduce_sum(arr, axes=axes)


@takes_sparse
def bcoo_broadcast_in_dim(
    mat: BCOO, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCOO:
    """`mat` repeated to fill `shape`, in which its axis i is `broadcast_dimensions[i]`.

    New axes before the sparse ones are batch axes.
    """
    require_bcoo(mat)
    shape = static_shape(shape)
    axes = distinct_axes(broadcast_dimensions, len(shape))
    fits = len(axes) == mat.ndim and all(n in (1, shape[i]) for n, i in zip(mat.shape, axes))
    require_shapes(fits, f"{mat} cannot be broadcast to {shape} along the axes {axes}.")
    mat = bcoo_transpose(mat, permutation=sorted(range(mat.ndim), key=axes.__getitem__))
    own = dict(zip(sorted(axes), mat.shape))
    start = min(list(own)[mat.n_batch :], default=len(shape))
    stop = min(list(own)[mat.ndim - mat.n_dense :], default=len(shape))
    small = tuple(own.get(axis, 1) for axis in range(len(shape)))
    repeated = [axis for axis in range(start, stop) if small[axis] != shape[axis]]
    grid = (*shape[:start], mat.nse, *(shape[axis] for axis in repeated))
    entries = (*shape[:start], math.prod(grid[start:]))

    def spread(x: Array, before: Shape = (), after: Shape = ()) -> Array:
        x = reshaped(x, (*small[:start], mat.nse, *[1] * len(repeated), *before))
        return reshaped(broadcast_to(x, grid + after), entries + after)

    old, valid = coordinates(mat)
    places = dict(zip(list(own)[mat.n_batch :], map(spread, old)))
    for position, axis in enumerate(repeated, start + 1):
        places[axis] = reshaped(positions(grid, position), entries)
    return assembled(
        spread(mat.data, small[stop:], shape[stop:]),
        [places.get(axis, jnp.zeros(entries, dtypes.int32)) for axis in range(start, stop)],
        spread(valid),
        shape[start:stop],
        mat.indices.dtype,
        unique=mat.unique_indices,
    )


@takes_sparse
def bcoo_concatenate(operands: Sequence[BCOO], *, dimension: int) -> BCOO:
    """The arrays joined along an axis."""
    require_bcoo(*operands)
    if not operands:
        raise ValueError(located("There must be at least one array to concatenate."))
    (axis,), rank = distinct_axes([dimension], operands[0].ndim), operands[0].ndim
    outlines = {(x.ndim, replaced(x.shape, axis)) for x in operands}
    require_shapes(len(outlines) == 1, f"Cannot concatenate {list(operands)} along axis {axis}.")
    parts = with_common_layout(*(with_sparser_layout(x, rank, rank - axis - 1) for x in operands))
    n_batch, unique = parts[0].n_batch, all(x.unique_indices for x in parts)
    shape = replaced(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    if axis < n_batch:
        parts = [with_nse(x, max(y.nse for y in parts)) for x in parts]
    offset, pieces = 0, []
    for part in parts:
        places, valid = coordinates(part)
        if axis >= n_batch:
            places[axis - n_batch] = (
                converted(places[axis - n_batch], index_type(shape[axis])) + offset
            )
        pieces.append((part.data, valid, *places))
        offset += part.shape[axis]
    data, valid, *places = (jnp.concatenate(same, min(axis, n_batch)) for same in zip(*pieces))
    lengths = shape[n_batch : n_batch + len(places)]
    return assembled(data, places, valid, lengths, parts[0].indices.dtype, unique=unique)


@takes_sparse
def bcoo_rev(operand: BCOO, dimensions: Sequence[int]) -> BCOO:
    """`operand` reversed along these axes."""
    (places, valid), mat = coordinates(operand), operand
    axes = distinct_axes(dimensions, mat.ndim)
    places = [
        mat.shape[axis] - 1 - x if axis in axes else x for axis, x in enumerate(places, mat.n_batch)
    ]
    valid, *places = (jnp.flip(x, [i for i in axes if i < mat.n_batch]) for x in (valid, *places))
    data = jnp.flip(mat.data, data_axes(mat, axes))
    return assembled(
        data, places, valid, mat.sparse_shape, mat.indices.dtype, unique=mat.unique_indices
    )


@takes_sparse
def bcoo_reduce_sum(mat: BCOO, *, axes: Sequence[int]) -> BCOO:
    """The sum over some axes. It keeps every entry, so several may share a position."""
    require_bcoo(mat)
    axes = sorted(distinct_axes(axes, mat.ndim))
    merges = any(mat.shape[axis] != 1 for axis in axes)
    if merges and mat.dtype == dtypes.bool_:  # duplicates of True are one True, but these count
        mat = without_duplicates(mat)
        mat = mat.with_data(mat.data.astype(int))
    (places, valid), n_batch = coordinates(mat), mat.n_batch
    folded = [axis for axis in axes if axis < n_batch]
    batch = [axis for axis in range(n_batch) if axis not in axes]
    entries = (*(mat.shape[i] for i in batch), math.prod(mat.shape[i] for i in folded) * mat.nse)

    def fold(x: Array) -> Array:
        x = permuted(x, [*batch, *folded, *range(n_batch, x.ndim)])
        return reshaped(x, entries + x.shape[n_batch + 1 :])

    data = mat.data.sum(tuple(data_axes(mat, axes[len(folded) :])), mat.dtype)
    kept = {axis: fold(x) for axis, x in enumerate(places, n_batch) if axis not in axes}
    return assembled(
        fold(data),
        list(kept.values()),
        fold(valid),
        [mat.shape[axis] for axis in kept],
        mat.indices.dtype,
        unique=mat.unique_indices and not merges,
    )

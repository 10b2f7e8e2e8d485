"""Slices and selections of BCOO arrays."""

import math
from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.experimental.sparse._arrays import BCOO
from functrace.experimental.sparse._entries import (
    assembled,
    coordinates,
    keys,
    known,
    matching_ranges,
    takes_sparse,
)
from functrace.experimental.sparse._layouts import bcoo_sum_duplicates, trimmed, with_sparser_layout
from functrace.numpy._indexing import in_range, index_array, signed_index
from functrace.primitives.indexed import gather, in_bounds
from functrace.transforms.abstract import ShapeDtypeStruct, eval_shape

__all__ = ["bcoo_dynamic_slice", "bcoo_slice"]


def sliced(
    mat: BCOO, starts: Sequence[int | Array], steps: Sequence[int], shape: Sequence[int]
) -> BCOO:
    """The block of this shape, which lies inside `mat`. Where a start is traced, the step is 1."""

    def cut(x: Array, axes: range, offset: int = 0) -> Array:
        for axis in axes:
            start, step, count = starts[axis], steps[axis], shape[axis]
            if isinstance(start, Array):
                x = lax.dynamic_slice_in_dim(x, start, count, axis + offset)
            else:
                x = x[
                    (slice(None),) * (axis + offset) + (slice(start, start + count * step, step),)
                ]
        return x

    batch, stop = range(mat.n_batch), mat.n_batch + mat.n_sparse
    data = cut(cut(mat.data, batch), range(stop, mat.ndim), 1 - mat.n_sparse)
    old, valid = coordinates(mat)
    valid, places = cut(valid, batch), []
    for axis, x in enumerate(old, mat.n_batch):
        x = cut(x, batch) - starts[axis]
        if steps[axis] != 1:
            x, rest = x // steps[axis], x % steps[axis]
            valid &= rest == 0
        valid &= (x >= 0) & (x < shape[axis])
        places.append(x)
    lengths = shape[mat.n_batch : stop]
    return trimmed(
        assembled(data, places, valid, lengths, mat.indices.dtype, unique=mat.unique_indices)
    )


@takes_sparse
def bcoo_slice(
    mat: BCOO,
    *,
    start_indices: Sequence[int],
    limit_indices: Sequence[int],
    strides: Sequence[int] | None = None,
) -> BCOO:
    """`mat[start:limit:stride, ...]`, for static bounds that lie inside it."""
    dense = ShapeDtypeStruct(mat.shape, mat.dtype)
    shape = eval_shape(lambda x: lax.slice(x, start_indices, limit_indices, strides), dense).shape
    steps = [1] * mat.ndim if strides is None else list(map(int, strides))
    return sliced(mat, list(map(int, start_indices)), steps, shape)


@takes_sparse
def bcoo_dynamic_slice(mat: BCOO, start_indices: Any, slice_sizes: Sequence[int]) -> BCOO:
    """A block of static shape at a place that may be traced. It is moved to lie inside `mat`.

    `start_indices` and `slice_sizes` are as in `lax.dynamic_slice`.
    """
    dense = ShapeDtypeStruct(mat.shape, mat.dtype)
    shape = eval_shape(lambda x: lax.dynamic_slice(x, start_indices, slice_sizes), dense).shape
    starts = [
        jnp.clip(in_range(signed_index(index_array(start), n), n, wrap=True, clip=False), 0, n - k)
        for start, n, k in zip(start_indices, mat.shape, shape)
    ]
    return sliced(mat, starts, [1] * mat.ndim, shape)


def gathered(mat: BCOO, *indices: Array) -> BCOO:
    """`mat[indices]`, for index arrays of one shape, whose axes become batch axes."""
    count = len(indices)
    if count <= mat.n_batch:
        places, valid = coordinates(mat)
        data, valid, *places = (gather(x, *indices) for x in (mat.data, valid, *places))
        return assembled(
            data, places, valid, mat.sparse_shape, mat.indices.dtype, unique=mat.unique_indices
        )
    mat = with_sparser_layout(mat, 0, mat.ndim - count)
    mat = bcoo_sum_duplicates(mat, mat.nse)
    places, valid = coordinates(mat)
    lengths, rest = mat.sparse_shape[:count], mat.sparse_shape[count:]
    inside = in_bounds(indices, lengths)
    stored, wanted = keys(places[:count], valid, lengths), keys(indices, inside, lengths)
    start, found = matching_ranges(stored, wanted, inside)
    width = known(jnp.max(found, initial=0))
    offsets = jnp.arange(min(mat.nse, math.prod(rest)) if width is None else width)
    data, *places = (gather(x, start[..., None] + offsets) for x in (mat.data, *places[count:]))
    return assembled(data, places, offsets < found[..., None], rest, mat.indices.dtype, unique=True)

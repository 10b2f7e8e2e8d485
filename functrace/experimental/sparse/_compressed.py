"""BCSR arrays: conversion to and from BCOO, through which they get their operations."""

from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.experimental.sparse._arrays import BCOO, BCSR
from functrace.experimental.sparse._conversion import bcoo_extract, bcoo_fromdense, bcoo_todense
from functrace.experimental.sparse._entries import (
    accumulated,
    batch_coordinates,
    coordinates,
    index_type,
    require_bcoo,
    takes_sparse,
)
from functrace.experimental.sparse._layouts import bcoo_sort_indices, bcoo_sum_duplicates
from functrace.experimental.sparse._products import bcoo_dot_general
from functrace.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_concatenate
from functrace.lax._products import DotDimensionNumbers
from functrace.transforms.jit.api import jit

__all__ = [
    "bcsr_broadcast_in_dim",
    "bcsr_concatenate",
    "bcsr_dot_general",
    "bcsr_extract",
    "bcsr_fromdense",
    "bcsr_sum_duplicates",
    "bcsr_todense",
]


@takes_sparse
def to_bcoo(mat: Any) -> Any:
    """A BCSR array as a BCOO array with the same entries. Anything else is left as it is."""
    if not isinstance(mat, BCSR):
        return mat
    ends, dtype = mat.indptr[..., 1:], index_type(mat.sparse_shape[0], mat.indices.dtype)
    places = [*batch_coordinates(ends.shape), ends]
    ended = accumulated(jnp.ones(ends.shape, dtype), places, mat.indices.shape)
    indices = jnp.stack([jnp.cumsum(ended, -1, dtype), mat.indices.astype(dtype)], -1)
    flags = {"indices_sorted": mat.indices_sorted, "unique_indices": mat.unique_indices}
    return BCOO((mat.data, indices), shape=mat.shape, **flags)


@takes_sparse
def from_bcoo(arr: BCOO) -> BCSR:
    """A BCOO array with two sparse axes, as a BCSR array."""
    require_bcoo(arr)
    if arr.n_sparse != 2:
        raise NotImplementedError(located(f"A BCSR array has two sparse axes, unlike {arr}."))
    arr = arr if arr.indices_sorted else bcoo_sort_indices(arr)
    ((rows, columns), valid), (height, width) = coordinates(arr), arr.sparse_shape
    # Padding joins the row of the next entry, or else comes after the last row.
    rows = lax.cummin(jnp.where(valid, rows, height), arr.n_batch, reverse=True)
    dtype = index_type(max(arr.nse, width), arr.indices.dtype)
    places = [*batch_coordinates(rows.shape), rows + 1]
    counts = accumulated(jnp.ones(rows.shape, dtype), places, (*arr.batch_shape, height + 1))
    columns = jnp.where(valid, columns, width).astype(dtype)
    arrays = arr.data, columns, jnp.cumsum(counts, -1, dtype)
    return BCSR(arrays, shape=arr.shape, indices_sorted=True, unique_indices=arr.unique_indices)


def bcsr_fromdense(
    mat: ArrayLike,
    *,
    nse: int | None = None,
    n_batch: int = 0,
    n_dense: int = 0,
    index_dtype: Any = dtypes.int32,
) -> BCSR:
    """The nonzero elements of an array, padded or cut to `nse`. Under jit that must be given.

    The first `n_batch` axes and the last `n_dense` are stored densely, which must leave two.
    Positions are stored as `index_dtype`.
    """
    if jnp.ndim(mat) - n_batch - n_dense != 2:
        problem = f"The shape {jnp.shape(mat)}, with {n_batch=} and {n_dense=},"
        raise ValueError(located(f"{problem} does not leave the two sparse axes of BCSR."))
    layout = {"n_batch": n_batch, "n_dense": n_dense}
    return from_bcoo(bcoo_fromdense(mat, nse=nse, index_dtype=index_dtype, **layout))


def bcsr_todense(mat: BCSR) -> Array:
    """The dense array that `mat` stands for."""
    return bcoo_todense(to_bcoo(mat))


def bcsr_extract(indices: ArrayLike, indptr: ArrayLike, mat: ArrayLike) -> Array:
    """The `data` that the dense `mat` has at these positions.

    `indices` and `indptr` are those of a `BCSR` array.
    """
    x, shape = jnp.asarray(mat), jnp.shape(indices)
    blank = jnp.zeros(shape + x.shape[len(shape) + 1 :], x.dtype)
    pattern = to_bcoo(BCSR((blank, indices, indptr), shape=x.shape))
    return bcoo_extract(pattern, x, assume_unique=True).data


def bcsr_sum_duplicates(mat: BCSR, nse: int | None = None) -> BCSR:
    """The same array with one entry for each position, padded or cut to `nse` entries."""
    return from_bcoo(bcoo_sum_duplicates(to_bcoo(mat), nse))


def bcsr_broadcast_in_dim(
    mat: BCSR, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCSR:
    """`mat` repeated to fill `shape`, in which its axis i is `broadcast_dimensions[i]`."""
    axes = broadcast_dimensions
    return from_bcoo(bcoo_broadcast_in_dim(to_bcoo(mat), shape=shape, broadcast_dimensions=axes))


def bcsr_concatenate(operands: Sequence[BCSR], *, dimension: int) -> BCSR:
    """The arrays joined along a batch or sparse axis."""
    return from_bcoo(bcoo_concatenate(list(map(to_bcoo, operands)), dimension=dimension))


def _product(lhs: Any, rhs: Any, axes: Any, precision: Any, dtype: Any) -> Any:
    options = {"precision": precision, "preferred_element_type": dtype}
    return bcoo_dot_general(to_bcoo(lhs), to_bcoo(rhs), dimension_numbers=axes, **options)


_compiled_product = jit(_product, static_argnums=(2, 3, 4))


def bcsr_dot_general(
    lhs: BCSR | ArrayLike,
    rhs: BCSR | ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.dot_general` for BCSR and dense arrays. The result is sparse if both operands are."""
    axes = tuple(tuple(map(tuple, pair)) for pair in dimension_numbers)
    if all(isinstance(x, (BCOO, BCSR)) for x in (lhs, rhs)):
        result = _product(lhs, rhs, axes, precision, preferred_element_type)
        return from_bcoo(result) if result.n_sparse == 2 else result
    return _compiled_product(lhs, rhs, axes, precision, preferred_element_type)

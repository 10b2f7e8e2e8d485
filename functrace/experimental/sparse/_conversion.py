"""Conversion between BCOO arrays and dense ones."""

import math
from typing import Any

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.core.primitive import Primitive
from functrace.core.types import Shape
from functrace.experimental.sparse._arrays import BCOO, JAXSparse
from functrace.experimental.sparse._entries import (
    accumulated,
    assembled,
    batch_coordinates,
    coordinates,
    index_type,
    keys,
    masked,
    read,
    required_nse,
    taken,
    takes_sparse,
    unraveled,
)
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import full, positions, require_shapes, reshaped

__all__ = ["bcoo_extract", "bcoo_fromdense", "bcoo_todense", "todense"]


def split_shape(shape: Shape, n_batch: int, n_dense: int) -> tuple[Shape, Shape, Shape]:
    """The lengths of the batch, sparse and dense axes."""
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > len(shape):
        raise ValueError(located(f"The shape {shape} cannot have {n_batch=} and {n_dense=}."))
    end = len(shape) - n_dense
    return shape[:n_batch], shape[n_batch:end], shape[end:]


def bcoo_fromdense(
    mat: ArrayLike,
    *,
    nse: int | None = None,
    n_batch: int = 0,
    n_dense: int = 0,
    index_dtype: Any = dtypes.int32,
) -> BCOO:
    """The nonzero elements of an array, padded or cut to `nse`. Under jit that must be given.

    The first `n_batch` axes and the last `n_dense` are stored densely. Positions are stored as
    `index_dtype`.
    """
    x = jnp.asarray(mat)
    batch, lengths, dense = split_shape(x.shape, n_batch, n_dense)
    x = reshaped(x, (*batch, math.prod(lengths), *dense))
    nonzero = (x != 0).any(tuple(range(n_batch + 1, x.ndim)))
    entries, dtype = (*batch, required_nse(nonzero, nse)), index_type(math.prod(lengths))
    slot = jnp.where(nonzero, jnp.cumsum(nonzero, -1) - 1, -1)
    numbers, places = positions(slot.shape, n_batch, dtype), batch_coordinates(slot.shape)
    key = scatter(full(entries, -1, dtype), numbers, *places, slot, combine="set", unique=True)
    places = unraveled(key, lengths)
    return assembled(
        taken(x, key), places, key >= 0, lengths, index_dtype, is_sorted=True, unique=True
    )


@takes_sparse
def bcoo_todense(mat: BCOO) -> Array:
    """The dense array that `mat` stands for."""
    places, valid = coordinates(mat)
    if not places:
        return mat.data.sum(mat.n_batch).astype(mat.dtype)
    lengths = mat.batch_shape + mat.sparse_shape
    return accumulated(mat.data, batch_coordinates(valid.shape) + places, lengths)


def values_at(mat: BCOO, x: Array) -> Array:
    """The elements of `x`, which broadcasts to the shape of `mat`, at the entries of `mat`."""
    places, valid = coordinates(mat)
    x = reshaped(x, (1,) * (mat.ndim - x.ndim) + x.shape)
    places = batch_coordinates(valid.shape) + places
    varying = [axis for axis in range(len(places)) if x.shape[axis] != 1]
    x = reshaped(x, (*(x.shape[axis] for axis in varying), *x.shape[len(places) :]))
    return read(x, [places[axis] for axis in varying], valid.shape)


@takes_sparse
def bcoo_extract(sparr: BCOO, arr: ArrayLike, *, assume_unique: bool | None = None) -> BCOO:
    """The elements of the dense `arr` at the positions of `sparr`.

    Of several entries at one position the first gets the value, unless `assume_unique`.
    """
    (places, keep), x = coordinates(sparr), jnp.asarray(arr)
    require_shapes(x.shape == sparr.shape, f"Cannot extract {sparr} from a {x.type} array.")
    if not (sparr.unique_indices if assume_unique is None else assume_unique):
        key = keys(places, keep, sparr.sparse_shape)
        order = jnp.argsort(key, -1)
        key, number = taken(key, order), positions(key.shape, sparr.n_batch)
        first = (number == 0) | (key != taken(key, number - 1))
        keep &= accumulated(first, [*batch_coordinates(key.shape), order], key.shape)
    return sparr.with_data(masked(values_at(sparr, x), keep))


# Inside `sparsify`, a sparse array is traced as a dense one. This marks where it really becomes so.
densify: Primitive = Primitive(
    "todense",
    infer=lambda x: x,
    impl=lambda xp, x: x,
    linear=True,
    transpose=lambda cotangent, x: [cotangent],
    batch=lambda batched, x: densify(x),
    decompose=lambda x: x,
)


def todense(arr: JAXSparse | ArrayLike) -> Array:
    """A sparse or dense array as a dense one. It works inside `sparsify` too."""
    return arr.todense() if isinstance(arr, JAXSparse) else densify(jnp.asarray(arr))

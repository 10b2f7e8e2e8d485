"""Other ways to store a BCOO array: sorted, without duplicates, or with other axes sparse."""

import math

import functrace.numpy as jnp
from functrace.core.errors import located, warn
from functrace.experimental.sparse._arrays import (
    BCOO,
    SparseEfficiencyError,
    SparseEfficiencyWarning,
)
from functrace.experimental.sparse._entries import (
    accumulated,
    assembled,
    batch_coordinates,
    coordinates,
    index_type,
    keys,
    masked,
    require_bcoo,
    required_nse,
    taken,
    takes_sparse,
)
from functrace.numpy._arguments import require_choice
from functrace.primitives.movement import broadcast_to, pad_axis, positions, reshaped

__all__ = ["bcoo_sort_indices", "bcoo_sum_duplicates", "bcoo_update_layout"]


@takes_sparse
def bcoo_sort_indices(mat: BCOO) -> BCOO:
    """The same array with its entries in row-major order, and its padding last."""
    places, valid = coordinates(mat)
    order = jnp.argsort(keys(places, valid, mat.sparse_shape), -1)
    arrays = taken(mat.data, order), taken(mat.indices, order)
    return BCOO(arrays, shape=mat.shape, indices_sorted=True, unique_indices=mat.unique_indices)


@takes_sparse
def bcoo_sum_duplicates(mat: BCOO, nse: int | None = None) -> BCOO:
    """The same array with one entry for each position, in order.

    It is padded or cut to `nse` entries. Under jit that must be given.
    """
    places, valid = coordinates(mat)
    key = keys(places, valid, mat.sparse_shape)
    order = jnp.argsort(key, -1)
    key, valid = taken(key, order), taken(valid, order)
    number = positions(key.shape, mat.n_batch)
    first = valid & ((number == 0) | (key != taken(key, number - 1)))
    lengths = (*mat.batch_shape, required_nse(first, nse))
    batch, slot = batch_coordinates(key.shape), jnp.where(valid, jnp.cumsum(first, -1) - 1, -1)
    data = accumulated(taken(mat.data, order), [*batch, slot], lengths)
    source = accumulated(masked(order, first), [*batch, slot], lengths)
    used = positions(lengths, mat.n_batch) < first.sum(-1, keepdims=True)
    places = [taken(x, source) for x in places]
    return assembled(
        data, places, used, mat.sparse_shape, mat.indices.dtype, is_sorted=True, unique=True
    )


def without_duplicates(mat: BCOO) -> BCOO:
    """Needed before any function of the values that is not linear."""
    if mat.unique_indices:
        return mat
    return bcoo_sum_duplicates(mat, mat.nse if mat.n_sparse else 1)


def without_zeros(mat: BCOO) -> BCOO:
    """The same array, with its stored zeros turned into padding."""
    places, valid = coordinates(mat)
    valid &= (mat.data != 0).any(tuple(range(valid.ndim, mat.data.ndim)))
    return assembled(mat.data, places, valid, mat.sparse_shape, mat.indices.dtype)


def trimmed(mat: BCOO) -> BCOO:
    """The same array, with no more entries than it has positions."""
    size = math.prod(mat.sparse_shape)
    return bcoo_sum_duplicates(mat, size) if isinstance(size, int) and mat.nse > size else mat


def with_nse(mat: BCOO, nse: int) -> BCOO:
    """The same array with more padding."""
    places, valid = coordinates(mat)
    data, valid, *places = (
        pad_axis(x, mat.n_batch, 0, nse - mat.nse) for x in (mat.data, valid, *places)
    )
    return assembled(
        data, places, valid, mat.sparse_shape, mat.indices.dtype, unique=mat.unique_indices
    )


def with_sparser_layout(mat: BCOO, n_batch: int = 0, n_dense: int = 0) -> BCOO:
    """The same entries with at most so many batch and dense axes. The others become sparse."""
    n_batch, n_dense = min(n_batch, mat.n_batch), min(n_dense, mat.n_dense)
    if (n_batch, n_dense) == (mat.n_batch, mat.n_dense):
        return mat
    grid = mat.data.shape[: mat.data.ndim - n_dense]
    places, valid = coordinates(mat)
    units = (1,) * (mat.n_dense - n_dense)
    valid, *places = (broadcast_to(reshaped(x, x.shape + units), grid) for x in (valid, *places))
    own = [positions(grid, axis) for axis in range(len(grid))]
    places = own[n_batch : mat.n_batch] + places + own[mat.n_batch + 1 :]
    entries = (*grid[:n_batch], math.prod(grid[n_batch:]))
    return assembled(
        reshaped(mat.data, entries + mat.data.shape[len(grid) :]),
        [reshaped(x, entries) for x in places],
        reshaped(valid, entries),
        mat.shape[n_batch : mat.ndim - n_dense],
        mat.indices.dtype,
        unique=mat.unique_indices,
    )


def with_common_layout(*arrays: BCOO) -> list[BCOO]:
    """Arrays of one rank, with the same kinds of axes."""
    n_batch, n_dense = min(x.n_batch for x in arrays), min(x.n_dense for x in arrays)
    return [with_sparser_layout(x, n_batch, n_dense) for x in arrays]


def _one_more_batch_axis(mat: BCOO) -> BCOO:
    (first, *places), valid = coordinates(mat)
    axis, length = mat.n_batch, mat.sparse_shape[0]
    entries = (*mat.batch_shape, length, mat.nse)
    data = broadcast_to(jnp.expand_dims(mat.data, axis), entries + mat.dense_shape)
    valid = jnp.expand_dims(first, axis) == positions(entries, axis, index_type(length))
    places = [jnp.expand_dims(x, axis) for x in places]
    return assembled(
        data, places, valid, mat.sparse_shape[1:], mat.indices.dtype, unique=mat.unique_indices
    )


def _one_more_dense_axis(mat: BCOO) -> BCOO:
    (*places, last), valid = coordinates(mat)
    own = [positions(valid.shape, axis) for axis in range(valid.ndim)]
    data = accumulated(mat.data, [*own, last], (*valid.shape, mat.sparse_shape[-1]))
    return assembled(data, places, valid, mat.sparse_shape[:-1], mat.indices.dtype)


@takes_sparse
def bcoo_update_layout(
    mat: BCOO,
    *,
    n_batch: int | None = None,
    n_dense: int | None = None,
    on_inefficient: str | None = "error",
) -> BCOO:
    """The same array with other numbers of batch and dense axes.

    More of either multiplies the storage by the axis's length. `on_inefficient` is then "error",
    "warn" or None.
    """
    require_bcoo(mat)
    require_choice(on_inefficient, "on_inefficient", "error", "warn", None)
    n_batch = mat.n_batch if n_batch is None else n_batch
    n_dense = mat.n_dense if n_dense is None else n_dense
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > mat.ndim:
        raise ValueError(located(f"{mat} cannot have {n_batch=} and {n_dense=}."))
    mat = with_sparser_layout(mat, n_batch, n_dense)
    batches = mat.shape[mat.n_batch : n_batch] if mat.nse > 1 else ()
    blocks = mat.shape[mat.ndim - n_dense : mat.ndim - mat.n_dense]
    if on_inefficient and any(length != 1 for length in batches + blocks):
        problem = f"With {n_batch=} and {n_dense=}, {mat} would store many zeros."
        if on_inefficient == "error":
            raise SparseEfficiencyError(located(problem, "To allow it, pass on_inefficient=None."))
        warn(SparseEfficiencyWarning, problem)
    while mat.n_batch < n_batch:
        mat = _one_more_batch_axis(mat)
    while mat.n_dense < n_dense:
        mat = _one_more_dense_axis(mat)
    return mat

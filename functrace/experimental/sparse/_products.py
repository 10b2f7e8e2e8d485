"""Contractions and elementwise products of BCOO arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.types import broadcast_shapes
from functrace.experimental.sparse._arrays import BCOO
from functrace.experimental.sparse._conversion import values_at
from functrace.experimental.sparse._entries import (
    accumulated,
    assembled,
    batch_coordinates,
    coordinates,
    index_type,
    keys,
    known,
    masked,
    matching_ranges,
    read,
    require_bcoo,
    takes_sparse,
)
from functrace.experimental.sparse._layouts import (
    bcoo_sum_duplicates,
    trimmed,
    with_sparser_layout,
    without_duplicates,
)
from functrace.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_transpose
from functrace.lax._arguments import distinct_axes
from functrace.lax._products import DotDimensionNumbers
from functrace.primitives.indexed import gather
from functrace.primitives.matmul import contract
from functrace.primitives.movement import permuted, require_shapes, reshaped
from functrace.transforms.abstract import eval_shape
from functrace.transforms.batching.api import vmap
from functrace.transforms.jit.api import jit

__all__ = [
    "bcoo_dot_general",
    "bcoo_dot_general_sampled",
    "bcoo_multiply_dense",
    "bcoo_multiply_sparse",
]

Pairs = tuple[tuple[int, int], ...]  # an axis of the left operand with one of the right


def axis_pairs(lhs: Any, rhs: Any, dimension_numbers: DotDimensionNumbers) -> tuple[Pairs, Pairs]:
    """The summed and the batch axes, checked."""
    summed, batch = (
        tuple(zip(distinct_axes(left, lhs.ndim), distinct_axes(right, rhs.ndim), strict=True))
        for left, right in dimension_numbers
    )
    for side, x in enumerate((lhs, rhs)):
        distinct_axes([pair[side] for pair in summed + batch], x.ndim)
    fits = all(lhs.shape[i] == rhs.shape[j] for i, j in summed + batch)
    problem = f"Cannot multiply shapes {lhs.shape} and {rhs.shape} along {dimension_numbers}."
    require_shapes(fits, problem)
    return summed, batch


def _free_axes(rank: int, pairs: Pairs, side: int) -> list[int]:
    return [axis for axis in range(rank) if all(pair[side] != axis for pair in pairs)]


def as_type(x: Any, dtype: Any) -> Any:
    """A sparse or dense array converted. Duplicates are summed first where that could matter."""
    if x.dtype == dtype or isinstance(x, Array):
        return x if x.dtype == dtype else x.astype(dtype)
    if not (jnp.issubdtype(dtype, jnp.inexact) and x.dtype != bool):
        x = without_duplicates(x)
    return x.with_data(x.data.astype(dtype))


def _times_dense(mat: BCOO, x: Array, summed: Pairs, batch: Pairs, precision: Any) -> Array:
    """Gathers from `x` for each entry, multiplies, and adds the product into the result.

    Axes are known by labels: those of `mat` by their numbers, the others of `x` by later ones.
    """
    places, valid = coordinates(mat)
    places = batch_coordinates(valid.shape) + places
    entries, indexed = range(valid.ndim), len(places)
    pairs, free = sorted(summed + batch), _free_axes(x.ndim, summed + batch, 1)
    x = permuted(x, [j for _, j in pairs] + free)
    found = read(x, [places[i] for i, _ in pairs if i < indexed], valid.shape)
    inner = [i for i, _ in pairs if i >= indexed]
    if mat.n_dense:

        def both(chosen: Pairs) -> list[list[int]]:
            dense = [i for i, _ in chosen if i >= indexed]
            numbers = [i - indexed for i in dense], [inner.index(i) for i in dense]
            return [[valid.ndim + number for number in side] for side in numbers]

        shared: Any = [[*entries, *side] for side in both(batch)]
        terms = contract(mat.data, found, tuple(both(summed)), shared, precision)  # type: ignore[arg-type]
    else:
        terms = reshaped(mat.data, valid.shape + (1,) * len(free)) * found
    outer = [i for i in range(indexed) if all(i != k for k, _ in summed)]
    if any(i >= mat.n_batch for i in outer):
        result = accumulated(terms, [places[i] for i in outer], [mat.shape[i] for i in outer])
    else:
        axes = [i for i in range(mat.n_batch) if i not in outer] + [mat.n_batch]
        result = masked(terms, valid).sum(tuple(axes)).astype(terms.dtype)
    rows, columns = _free_axes(mat.ndim, summed + batch, 0), [mat.ndim + j for j in free]
    order = [i for i, _ in batch] + rows
    labels = outer + [i for i in order if i >= indexed] + columns
    return permuted(result, [labels.index(label) for label in order + columns])


# Compiled, the gather, the product and the scatter are one loop with no array between them.
_compiled_times_dense = jit(_times_dense, static_argnums=(2, 3, 4))


def _matched(
    lhs: BCOO, rhs: BCOO, pairs: Pairs, n_dense: int = 0
) -> tuple[Array, list[Array], list[Array], Array]:
    """The products of all entries that agree along paired axes, by sorting and searching.

    Returns them, their coordinates in each operand, and which are not padding. If the indices
    are traced, there is room for as many products as there could be.
    """
    lhs, rhs = (without_duplicates(with_sparser_layout(x, 0, n_dense)) for x in (lhs, rhs))
    (left, left_valid), (right, right_valid) = coordinates(lhs), coordinates(rhs)
    lengths = [lhs.shape[i] for i, _ in pairs]
    stored = keys([right[j] for _, j in pairs], right_valid, lengths)
    order, wanted = jnp.argsort(stored), keys([left[i] for i, _ in pairs], left_valid, lengths)
    start, counts = matching_ranges(gather(stored, order), wanted, left_valid)
    room = [
        min(x.nse, math.prod(x.shape[axis] for axis in _free_axes(x.n_sparse, pairs, side)))
        for side, x in enumerate((lhs, rhs))
    ]
    bound = min(lhs.nse * room[1], rhs.nse * room[0])
    counts = counts.astype(index_type(bound))
    ends, total = jnp.cumsum(counts), counts.sum()
    exact = known(total)
    slots = jnp.arange(bound if exact is None else exact, dtype=counts.dtype)
    mine = jnp.searchsorted(ends, slots, "right")
    theirs = gather(order, slots + gather(start - (ends - counts), mine))
    valid = slots < total
    products = gather(lhs.data, mine) * gather(rhs.data, jnp.where(valid, theirs, -1))
    return products, [gather(x, mine) for x in left], [gather(x, theirs) for x in right], valid


def _times_sparse(lhs: BCOO, rhs: BCOO, summed: Pairs, batch: Pairs) -> BCOO:
    def leading(x: BCOO, side: int) -> BCOO:
        pairs = batch + summed
        order = [pair[side] for pair in batch] + _free_axes(x.ndim, pairs, side)
        order += [pair[side] for pair in summed]
        return bcoo_transpose(x, permutation=order)

    def product(lhs: BCOO, rhs: BCOO, shared: int) -> BCOO:
        """The axes of each operand are now the shared ones, its own, and the summed ones."""
        if shared and lhs.n_batch and rhs.n_batch:
            return vmap(functools.partial(product, shared=shared - 1))(lhs, rhs)
        rows, columns = lhs.ndim - len(summed), rhs.ndim - len(summed)
        if not shared and lhs.n_batch and rows:
            return vmap(lambda row: product(row, rhs, 0))(lhs)
        pairs = [(i, i) for i in range(shared)]
        pairs += [(rows + i, columns + i) for i in range(len(summed))]
        data, left, right, valid = _matched(lhs, rhs, tuple(pairs))
        places, shape = left[:rows] + right[shared:columns], lhs.shape[:rows]
        result = assembled(
            data, places, valid, shape + rhs.shape[shared:columns], lhs.indices.dtype
        )
        return trimmed(result) if known(valid.sum()) is None else bcoo_sum_duplicates(result)

    return product(leading(lhs, 0), leading(rhs, 1), len(batch))


@takes_sparse
def bcoo_dot_general(
    lhs: BCOO | ArrayLike,
    rhs: BCOO | ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.dot_general` for BCOO and dense arrays. The result is sparse if both operands are."""
    a, b = (x if isinstance(x, BCOO) else jnp.asarray(x) for x in (lhs, rhs))
    if not isinstance(a, BCOO) and not isinstance(b, BCOO):
        return lax.dot_general(a, b, dimension_numbers, precision, preferred_element_type)
    summed, batch = axis_pairs(a, b, dimension_numbers)
    wanted = [] if preferred_element_type is None else [preferred_element_type]
    dtype = jnp.result_type(*(x.data if isinstance(x, BCOO) else x for x in (a, b)), *wanted)
    a, b = as_type(a, dtype), as_type(b, dtype)
    precision = tuple(precision) if isinstance(precision, list) else precision
    result: Any
    if not isinstance(b, BCOO):
        result = _compiled_times_dense(a, b, summed, batch, precision)
    elif isinstance(a, BCOO):
        result = _times_sparse(a, b, summed, batch)
    else:
        summed, batch = (tuple((j, i) for i, j in pairs) for pairs in (summed, batch))
        result = _compiled_times_dense(b, a, summed, batch, precision)
        axes, end = list(range(result.ndim)), b.ndim - len(summed)
        result = permuted(result, axes[: len(batch)] + axes[end:] + axes[len(batch) : end])
    return as_type(result, jnp.dtype(wanted[0])) if wanted else result


def bcoo_dot_general_sampled(
    A: ArrayLike,
    B: ArrayLike,
    indices: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers,
) -> Array:
    """The elements of `lax.dot_general(A, B)` at BCOO `indices`. No others are computed."""
    a, b, indices = jnp.asarray(A), jnp.asarray(B), jnp.asarray(indices)
    summed, batch = axis_pairs(a, b, dimension_numbers)
    shape = eval_shape(lambda: lax.dot_general(a, b, dimension_numbers)).shape
    indexed, n_batch = indices.ndim - 2 + indices.shape[-1], indices.ndim - 2
    blank = jnp.zeros((*indices.shape[:-1], *shape[indexed:]), bool)
    places, valid = coordinates(BCOO((blank, indices), shape=shape))
    places, start, parts = batch_coordinates(valid.shape) + places, len(batch), []
    for side, x in enumerate((a, b)):
        free = _free_axes(x.ndim, summed + batch, side)
        x = permuted(x, [p[side] for p in batch] + free + [p[side] for p in summed])
        parts.append(read(x, places[: len(batch)] + places[start : start + len(free)], valid.shape))
        start += len(free)
    shared = range(n_batch + 1 + max(len(batch) - indexed, 0))
    inner: Any = [range(x.ndim - len(summed), x.ndim) for x in parts]
    return masked(lax.dot_general(*parts, (inner, (shared, shared))), valid)  # type: ignore[call-arg,arg-type]


def broadcast_sparse(mat: BCOO, shape: Sequence[int]) -> BCOO:
    if mat.shape == tuple(shape):
        return mat
    axes = range(len(shape) - mat.ndim, len(shape))
    return bcoo_broadcast_in_dim(mat, shape=shape, broadcast_dimensions=axes)


@takes_sparse
def bcoo_multiply_dense(sp_mat: BCOO, v: ArrayLike) -> Array:
    """The `data` of `sp_mat * v`, for a dense `v` that broadcasts to the shape of `sp_mat`."""
    require_bcoo(sp_mat)
    factor = jnp.asarray(v)
    fits = broadcast_shapes(sp_mat.shape, factor.shape, name="multiply") == sp_mat.shape
    require_shapes(fits, f"A {factor.type} array does not broadcast to {sp_mat}.")
    return sp_mat.data * (values_at(sp_mat, factor) if factor.ndim else factor)


@takes_sparse
def bcoo_multiply_sparse(lhs: BCOO, rhs: BCOO) -> BCOO:
    """The elementwise product of two BCOO arrays, which broadcast against each other."""
    require_bcoo(lhs, rhs)
    shape = broadcast_shapes(lhs.shape, rhs.shape, name="multiply")
    lhs, rhs = (broadcast_sparse(x, (1,) * (len(shape) - x.ndim) + x.shape) for x in (lhs, rhs))
    if lhs.n_batch and rhs.n_batch:
        lhs, rhs = (broadcast_sparse(x, shape[:1] + x.shape[1:]) for x in (lhs, rhs))
        return vmap(bcoo_multiply_sparse)(lhs, rhs)
    n_dense = min(lhs.n_dense, rhs.n_dense)
    shape = shape[: len(shape) - n_dense]
    pairs = tuple((i, i) for i in range(len(shape)) if lhs.shape[i] == rhs.shape[i])
    data, left, right, valid = _matched(lhs, rhs, pairs, n_dense)
    places = [x if own == n else y for x, y, own, n in zip(left, right, lhs.shape, shape)]
    return assembled(data, places, valid, shape, lhs.indices.dtype, unique=True)

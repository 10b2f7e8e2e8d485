"""Sparse arrays made from nothing: empty, identity and random ones."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import random
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.experimental.sparse._arrays import BCOO, JAXSparse
from functrace.experimental.sparse._compressed import from_bcoo
from functrace.experimental.sparse._conversion import bcoo_fromdense, split_shape
from functrace.experimental.sparse._entries import assembled, unraveled
from functrace.experimental.sparse._layouts import bcoo_sort_indices
from functrace.numpy._arguments import require_choice, static_shape
from functrace.transforms.batching.api import vmap

__all__ = ["empty", "eye", "random_bcoo"]


def _in_format(mat: BCOO, sparse_format: str) -> JAXSparse:
    require_choice(sparse_format, "sparse_format", "bcoo", "bcsr")
    return mat if sparse_format == "bcoo" else from_bcoo(mat)


def empty(
    shape: Sequence[int],
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
) -> JAXSparse:
    """A sparse array of zeros, with `nse` entries of padding.

    `sparse_format` is "bcoo" or "bcsr". The first `n_batch` axes and the last `n_dense` are stored
    densely.
    """
    batch, lengths, dense = split_shape(static_shape(shape), n_batch, n_dense)
    data, valid = jnp.zeros((*batch, nse, *dense), dtype), jnp.zeros((*batch, nse), bool)
    places = [valid] * len(lengths)
    mat = assembled(data, places, valid, lengths, index_dtype, is_sorted=True, unique=True)
    return _in_format(mat, sparse_format)


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    n_batch: int = 0,
    n_dense: int = 0,
) -> JAXSparse:
    """A sparse N by M matrix with ones on its k-th diagonal.

    `sparse_format` is "bcoo" or "bcsr". The first `n_batch` axes and the last `n_dense` are stored
    densely.
    """
    shape, k = static_shape((N, N if M is None else M)), operator.index(k)
    _, lengths, _ = split_shape(shape, n_batch, n_dense)
    if n_dense or n_batch == 2:  # such a layout stores whole rows
        layout = {"n_batch": n_batch, "n_dense": n_dense}
        mat = bcoo_fromdense(jnp.eye(N, M, k, dtype), index_dtype=index_dtype, **layout)
        return _in_format(mat, sparse_format)
    rows = jnp.arange(N)[:, None] if n_batch else jnp.arange(max(-k, 0), min(N, shape[1] - k))
    valid = (rows + k >= 0) & (rows + k < shape[1])
    data, places = jnp.ones(rows.shape, dtype), [rows, rows + k][n_batch:]
    mat = assembled(data, places, valid, lengths, index_dtype, is_sorted=True, unique=True)
    return _in_format(mat, sparse_format)


def random_bcoo(
    key: Array,
    shape: Sequence[int],
    *,
    dtype: Any = float,
    indices_dtype: Any = None,
    nse: int | float = 0.2,
    n_batch: int = 0,
    n_dense: int = 0,
    unique_indices: bool = True,
    sorted_indices: bool = False,
    generator: Callable[..., Array] = random.uniform,
    **kwds: Any,
) -> BCOO:
    """A BCOO array with `nse` entries at random positions, or that fraction of them if below 1.

    The values are `generator(key, shape=..., dtype=dtype, **kwds)`. The first `n_batch` axes and
    the last `n_dense` are stored densely. `unique_indices` draws no position twice, and
    `sorted_indices` puts them in order.
    """
    batch, lengths, dense = split_shape(static_shape(shape), n_batch, n_dense)
    size = math.prod(lengths)
    if not 0 <= nse <= size:
        raise ValueError(located(f"nse must be from 0 to {size}, but is {nse}."))
    count = math.ceil(nse * size) if nse < 1 else operator.index(nse)  # type: ignore[arg-type]
    keys = random.split(key, math.prod(batch) + 1)
    data = generator(keys[0], shape=(*batch, count, *dense), dtype=dtype, **kwds)
    chosen = vmap(lambda key: random.choice(key, size, (count,), not unique_indices))(keys[1:])
    chosen = chosen.reshape(*batch, count)
    indices_dtype = dtypes.default_int() if indices_dtype is None else indices_dtype
    mat = assembled(data, unraveled(chosen, lengths), chosen >= 0, lengths, indices_dtype)
    return bcoo_sort_indices(mat) if sorted_indices else mat

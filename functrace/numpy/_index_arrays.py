"""Building arrays of indices, and converting between flat and per-axis indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.tracing import Tracer
from functrace.numpy._arguments import require_choice, static_int, static_ints
from functrace.numpy._conversion import asarray
from functrace.numpy._indexing import signed_index
from functrace.numpy._searching import coordinates, counting, nonzero
from functrace.primitives.movement import full, require_shapes, reshaped
from functrace.primitives.pointwise import converted, select

__all__ = [
    "diag_indices", "diag_indices_from", "ix_", "mask_indices", "ravel_multi_index", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip


def _triangle(indices: Callable[..., Any], n: int, k: int, m: int | None) -> tuple[Array, Array]:
    # These stay constants under `jit`: finding them on each call would cost a scan of the matrix.
    rows, columns = indices(
        static_int(n, "n"), static_int(k, "k"), static_int(n if m is None else m, "m")
    )
    return asarray(rows), asarray(columns)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and columns of the elements of an n by m matrix on and below diagonal `k`."""
    return _triangle(np.tril_indices, n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """The rows and columns of the elements of an n by m matrix on and above diagonal `k`."""
    return _triangle(np.triu_indices, n, k, m)


def _matrix_shape(arr: ArrayLike) -> tuple[int, ...]:
    shape = as_array(arr, "`arr`").shape
    require_shapes(len(shape) == 2, f"`arr` must be a matrix, but has shape {shape}.")
    return shape


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """The indices of the elements of the matrix `arr` on and below its diagonal number `k`."""
    n, m = _matrix_shape(arr)
    return tril_indices(n, k, m)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """The indices of the elements of the matrix `arr` on and above its diagonal number `k`."""
    n, m = _matrix_shape(arr)
    return triu_indices(n, k, m)


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """The indices of the main diagonal of an array with `ndim` axes of length `n`."""
    if n < 0 or ndim < 0:
        raise ValueError(located(f"diag_indices got a negative argument: n={n}, ndim={ndim}."))
    return (counting(static_int(n, "n")),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """The indices of the main diagonal of `arr`, whose axes must be equally long."""
    shape = as_array(arr, "`arr`").shape
    problem = f"`arr` needs two or more axes of one length, but has shape {shape}."
    require_shapes(len(shape) >= 2 and len(set(shape)) == 1, problem)
    return diag_indices(shape[0], len(shape))


def mask_indices(
    n: int, mask_func: Callable[[Array, int], Array], k: int = 0, *, size: int | None = None
) -> tuple[Array, ...]:
    """The indices that `mask_func(matrix, k)`, such as `triu`, keeps of an n by n matrix.

    Under `jit`, give their number as `size`.
    """
    return nonzero(mask_func(full((n, n), 1, dtypes.default_int()), k), size=size)


def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Vectors of indices, each along an axis of its own, so that they select every combination."""
    results = []
    for axis, argument in enumerate(args):
        x = as_array(argument, f"Argument {axis}")
        require_shapes(x.ndim == 1, f"ix_ needs vectors, but argument {axis} has shape {x.shape}.")
        (x,) = nonzero(x) if x.dtype in dtypes.BOOL or not x.size else (x,)
        results.append(reshaped(x, [x.size if i == axis else 1 for i in range(len(args))]))
    return tuple(results)


def _integers(x: Any, name: str, size: int) -> Array:
    x = as_array(x, f"`{name}`")
    if x.dtype not in dtypes.INTEGER:
        raise TypeError(located(f"`{name}` must hold integers, not {x.dtype}."))
    return signed_index(x, size)


def _as_indices(position: Array, given: Any, dtype: dtypes.DType) -> Array:
    """Positions in range need no more width than `dtype`, unless `given` asked for it."""
    return position if as_array(given).itemsize == 8 else converted(position, dtype)


def _index_type(shape: Sequence[int]) -> dtypes.DType:
    return dtypes.default_int() if math.prod(shape) < 2**31 else dtypes.int64


def _unravel_by_traced(indices: Array, shape: Sequence[Any]) -> tuple[Array, ...]:
    position = _integers(indices, "indices", 0)
    lengths = [converted(as_array(n), position.dtype) for n in shape]
    size, found = math.prod(lengths), list[Array]()
    position = select(position < 0, position + size, position).clip(0, size - 1)
    for length in reversed(lengths):
        position, index = divmod(position, length)
        found.insert(0, converted(index, indices.dtype))
    return tuple(found)


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[Array, ...]:
    """The index along each axis for flat indices, which may be negative and are clipped."""
    if isinstance(shape, (tuple, list)) and any(isinstance(n, Tracer) for n in shape):
        return _unravel_by_traced(as_array(indices), shape)
    shape = static_ints(shape, "shape")
    size = math.prod(shape)
    position = _integers(indices, "indices", size)
    position = select(position < 0, position + size, position).clip(0, size - 1)
    found = coordinates(_as_indices(position, indices, _index_type(shape)), shape)
    own = as_array(indices).dtype
    if own not in dtypes.INTEGER or max(shape, default=0) - 1 > dtypes.limits(own)[1]:
        return found
    return tuple(converted(x, own) for x in found)


def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: Sequence[int],
    mode: str = "raise",
    order: str = "C",
    *,
    dtype: Any = None,
) -> Array:
    """The flat index for an index along each axis.

    `mode` says what to do with one out of range: "raise" (not under `jit`), "wrap", "clip" or
    "ignore". `multi_index` has an array for each axis of the shape `dims`. The last axis varies
    fastest, or the first with `order="F"`.
    """
    dims = static_ints(dims, "dims")
    require_choice(mode, "mode", "raise", "wrap", "clip", "ignore")
    require_choice(order, "order", "C", "F")
    require_shapes(len(multi_index) == len(dims), f"`multi_index` does not suit dims {dims}.")
    result = full((), 0, _index_type(dims))
    for given, length in list(zip(multi_index, dims))[:: 1 if order == "C" else -1]:
        index = _integers(given, "multi_index", math.prod(dims))
        outside = (index < 0) | (index >= length)
        if mode == "raise" and outside.any().host_value("ravel_multi_index with mode='raise'"):
            raise ValueError(located(f"`multi_index` has an index outside the dims {dims}."))
        if mode in ("wrap", "clip"):
            index = index % length if mode == "wrap" else index.clip(0, length - 1)
        result = result * length + _as_indices(index, given, result.dtype)
    if dtype is None:
        return result
    dtype = dtypes.resolve(dtype)
    if dtype not in dtypes.INTEGER or math.prod(dims) - 1 > dtypes.limits(dtype)[1]:
        raise ValueError(located(f"The dtype {dtype} cannot index an array of shape {dims}."))
    return converted(result, dtype)

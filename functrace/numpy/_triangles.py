"""Diagonals and triangles of matrices."""

from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.numpy import _reductions
from functrace.numpy._arguments import normalize_axes, placed, refuse_out, static_int
from functrace.numpy._shapes import moveaxis, ravel
from functrace.primitives.movement import (
    pad_axis,
    positions,
    require_shapes,
    reshaped,
    slice_axis,
)
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import like, select

__all__ = ["diag", "diagflat", "diagonal", "eye", "identity", "trace", "tri", "tril", "triu"]


def _diagonal_and_column(rows: Any, columns: Any, k: Any) -> tuple[Array, Array]:
    """For each row the column at which diagonal `k` crosses it, and each column's own number."""
    rows = static_int(rows, "N")
    columns = rows if columns is None else static_int(columns, "M")
    require_shapes(min(rows, columns) >= 0, f"The shape {(rows, columns)} has a negative length.")
    if type(k) is not int and as_array(k, "`k`").dtype in dtypes.INEXACT:
        raise TypeError(located(f"`k` must be an integer, not {as_array(k).dtype}."))
    if type(k) is type(rows) is type(columns) is int:  # further out, it might not fit an index
        k = min(max(k, -rows - 1), columns + 1)
    crossing = positions((rows, 1), 0)
    return crossing if type(k) is int and not k else crossing + k, positions((columns,), 0)


def eye(
    N: int, M: int | None = None, k: Any = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    """An N by M matrix with ones on diagonal `k` and zeros elsewhere.

    `M` defaults to `N`, and `dtype` to float32. Diagonal 0 is the main one, and a positive `k` lies
    above it. `k` may be traced.

    >>> jnp.eye(2, 3, k=1, dtype=int).tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    crossing, column = _diagonal_and_column(N, M, k)
    return placed(
        cast(column == crossing, dtypes.resolve(float if dtype is None else dtype)), device
    )


def identity(n: int, dtype: Any = None) -> Array:
    """The n by n identity matrix.

    >>> jnp.identity(2).tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    return eye(n, dtype=dtype)


def tri(N: int, M: int | None = None, k: Any = 0, dtype: Any = None) -> Array:
    """An N by M matrix with ones on and below diagonal `k`, and zeros above."""
    crossing, column = _diagonal_and_column(N, M, k)
    return cast(column <= crossing, dtypes.resolve(float if dtype is None else dtype))


def _matrices(m: Any, name: str) -> Array:
    m = as_array(m, f"The argument of {name}")
    require_shapes(m.ndim >= 2, f"{name} needs at least two axes, but got a {m.type} array.")
    return m


def tril(m: Any, k: Any = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    m = _matrices(m, "tril")
    crossing, column = _diagonal_and_column(m.shape[-2], m.shape[-1], k)
    return select(column <= crossing, m, like(m, 0))


def triu(m: Any, k: Any = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    m = _matrices(m, "triu")
    crossing, column = _diagonal_and_column(m.shape[-2], m.shape[-1], k)
    return select(column >= crossing, m, like(m, 0))


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """A diagonal of the matrices that two axes span, along a new last axis.

    A positive `offset` lies above the main diagonal. The axes default to the first two, so for a
    stack of matrices pass `axis1=-2, axis2=-1`.

    >>> jnp.diagonal(jnp.arange(9).reshape(3, 3), offset=1)
    Array([1, 5], dtype=int32)
    """
    a, offset = _matrices(a, "diagonal"), static_int(offset, "offset")
    a = moveaxis(a, normalize_axes((axis1, axis2), a.ndim), (-2, -1))
    *batch, rows, columns = a.shape
    row, column = max(-offset, 0), max(offset, 0)
    count, start = max(min(rows - row, columns - column), 0), row * columns + column
    flat = reshaped(a, (*batch, rows * columns))
    return slice_axis(flat, len(batch), start, start + count * (columns + 1), columns + 1)


def trace(
    a: Any, offset: Any = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: None = None
) -> Array:
    """The sum along a diagonal of the matrices that two axes span.

    `offset`, `axis1` and `axis2` are as in `diagonal`, but `offset` may be traced.

    >>> jnp.trace(jnp.array([[1, 2], [3, 4]]))
    Array(5, dtype=int32)
    """
    refuse_out(out, "trace")
    if not isinstance(offset, Array):
        return _reductions.sum(diagonal(a, offset, axis1, axis2), -1, dtype)
    a = moveaxis(_matrices(a, "trace"), (axis1, axis2), (-2, -1))
    return _reductions.sum(a, (-2, -1), dtype, where=eye(a.shape[-2], a.shape[-1], offset, bool))


def diag(v: Any, k: int = 0) -> Array:
    """Diagonal `k` of a matrix, or the square matrix that has a vector on diagonal `k`.

    Diagonal 0 is the main one, and a positive `k` lies above it.

    >>> jnp.diag(jnp.array([1, 2])).tolist()
    [[1, 0], [0, 2]]
    >>> jnp.diag(jnp.array([[1, 2], [3, 4]]))
    Array([1, 4], dtype=int32)
    """
    v, k = as_array(v, "`v`"), static_int(k, "k")
    require_shapes(v.ndim in (1, 2), f"diag needs a vector or a matrix, not a {v.type} array.")
    if v.ndim == 2:
        return diagonal(v, k)
    by_column = pad_axis(v, 0, max(k, 0), max(-k, 0))
    return select(eye(by_column.size, k=k, dtype=bool), by_column, like(v, 0))


def diagflat(v: Any, k: int = 0) -> Array:
    """The square matrix that has all the elements of `v` on diagonal `k`."""
    return diag(ravel(v), k)

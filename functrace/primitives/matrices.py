"""Shorthands for stacks of matrices, which are the last two axes of an array."""

from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.types import broadcast_shapes
from functrace.primitives import pointwise as ops
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    broadcast_to,
    iota,
    move_axis,
    positions,
    reshaped,
    slice_axis,
    swap_last,
    zeros,
)
from functrace.primitives.pointwise import conj, converted, like, select


def grid(shape: Sequence[int]) -> tuple[Array, Array]:
    """The row numbers and the column numbers of a matrix, ready to broadcast against it."""
    rows, columns = (iota(size=length, dtype=dtypes.int32) for length in shape[-2:])
    return as_column(rows), as_row(columns)


def as_column(x: Array) -> Array:
    return reshaped(x, (*x.shape, 1))


def as_row(x: Array) -> Array:
    return reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_vector(column: Array) -> Array:
    return reshaped(column, column.shape[:-1])


def identity(shape: Sequence[int], dtype: DType) -> Array:
    row, column = grid(shape)
    return broadcast_to(converted(ops.eq(row, column), dtype), shape)


def masked(keep: Array, x: Array) -> Array:
    return select(keep, x, like(x, 0))


def lower_part(x: Array, *, strict: bool = False) -> Array:
    return masked((ops.gt if strict else ops.ge)(*grid(x.shape)), x)


def upper_part(x: Array, *, strict: bool = False) -> Array:
    return masked((ops.lt if strict else ops.le)(*grid(x.shape)), x)


def diagonal(x: Array) -> Array:
    height, width = x.shape[-2:]
    line = reshaped(x, (*x.shape[:-2], height * width))
    count = min(height, width)
    return slice_axis(line, x.ndim - 2, 0, count * (width + 1), width + 1)


def corner(x: Array, height: int, width: int) -> Array:
    """The top left block."""
    return slice_axis(slice_axis(x, x.ndim - 2, 0, height), x.ndim - 1, 0, width)


def real_part(x: Array) -> Array:
    return ops.real(x) if x.dtype in dtypes.COMPLEX else x


def squared_magnitude(x: Array) -> Array:
    return ops.real(x) ** 2 + ops.imag(x) ** 2 if x.dtype in dtypes.COMPLEX else x * x


def adjoint(x: Array) -> Array:
    return conj(swap_last(x))


def hermitian_part(x: Array) -> Array:
    return 0.5 * x + 0.5 * adjoint(x)


def common_stack(*matrices: Array) -> list[Array]:
    """The matrices, with their leading axes broadcast together."""
    stack = broadcast_shapes(*(x.shape[:-2] for x in matrices), name="A stack of matrices")
    return [broadcast_to(x, (*stack, *x.shape[-2:])) for x in matrices]


def product(first: Array, *others: Array) -> Array:
    """A matmul at full precision, whatever the default is."""
    for other in others:
        first = matmul(*common_stack(first, other), precision="float32")
    return first


def _places(rows: Array) -> list[Array]:
    return [*(positions(rows.shape, axis) for axis in range(rows.ndim - 1)), rows]


def take_rows(x: Array, rows: Array) -> Array:
    """out[..., i, :] = x[..., rows[..., i], :]."""
    return gather(x, *_places(rows))


def place_rows(x: Array, permutation: Array) -> Array:
    """out[..., permutation[..., i], :] = x[..., i, :]."""
    return scatter(zeros(x.type), x, *_places(permutation), combine="set", unique=True)


def side_by_side(x: Array, count: int) -> Array:
    """Turn the first `count` axes into more columns of each matrix."""
    width = x.shape[-1]
    for _ in range(count):
        width, x = width * x.shape[0], move_axis(x, 0, -2)
    return reshaped(x, (*x.shape[: -count - 1], width))


def apart(x: Array, shape: Sequence[int]) -> Array:
    """The inverse of `side_by_side`, for an array that had this shape."""
    count = len(shape) - x.ndim
    x = reshaped(x, (*x.shape[:-1], *shape[:count], shape[-1]))
    for _ in range(count):
        x = move_axis(x, -2, 0)
    return x

"""Factorizations and solves of small matrices, from primitives that the compiler can fuse.

A library call costs more than all the arithmetic here, and breaks up a compiled loop. Each
algorithm updates its whole matrix under masks, once a column, and agrees with LAPACK on pivots
and signs. The smallest are unrolled, and the rest are scans so that compiling stays quick.
"""

import math
from collections.abc import Callable, Sequence

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.tracing import trace
from functrace.core.types import ArrayType
from functrace.primitives import pointwise as ops
from functrace.primitives.control import scan
from functrace.primitives.elementary import sqrt
from functrace.primitives.indexed import gather
from functrace.primitives.matrices import (
    adjoint,
    as_column,
    as_row,
    as_vector,
    corner,
    diagonal,
    grid,
    identity,
    lower_part,
    masked,
    real_part,
    squared_magnitude,
    take_rows,
    upper_part,
)
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    iota,
    move_axis,
    pad_axis,
    reshaped,
    slice_axis,
    swap_last,
    with_unit_axes,
)
from functrace.primitives.operators import where
from functrace.primitives.pointwise import conj, converted
from functrace.primitives.reductions import arg_reduce, reduced

MAX_UNROLLED_STEPS = 4
# Past this many element updates a matrix, the library's blocking outweighs the cost of calling it.
_MAX_UPDATES = 32**3

Step = int | Array


def _is_small(steps: int, *shape: int) -> bool:
    return steps <= MAX_UNROLLED_STEPS or steps * math.prod(shape) <= _MAX_UPDATES


def _repeat(step: Callable[[Step, Array], Array], count: int, x: Array) -> Array:
    """Replace x by step(j, x), for each j below `count`."""
    if count <= MAX_UNROLLED_STEPS:
        for j in range(count):
            x = step(j, x)
        return x
    body, fixed = trace(lambda x, j: [step(j, x)], [x.type, ArrayType((), dtypes.int32)])
    steps = iota(size=count, dtype=dtypes.int32)
    params = {"fixed": len(fixed), "carries": 1, "length": count, "reverse": False}
    return scan(*fixed, x, steps, body=body, **params)[0]


def _line(x: Array, axis: int, j: Step) -> Array:
    if isinstance(j, int):
        return slice_axis(x, axis, j, j + 1)
    return with_unit_axes(gather(move_axis(x, axis, 0), j), [axis])


def _row(x: Array, j: Step) -> Array:
    return _line(x, x.ndim - 2, j)


def _column(x: Array, j: Step) -> Array:
    return _line(x, x.ndim - 1, j)


def _down_columns(x: Array, op: str) -> Array:
    return as_row(reduced(x, op, [x.ndim - 2]))


def cholesky(a: Array) -> Array | None:
    size = a.shape[-1]
    if not a.size or not _is_small(size, size, size):
        return None

    def eliminate(j: Step, a: Array) -> Array:
        below = _column(a, j)
        return where(grid(a.shape)[1] > j, a - below / _row(below, j) * adjoint(below), a)

    a = _repeat(eliminate, size - 1, a)
    pivots = real_part(diagonal(a))
    definite = _down_columns(as_column(pivots) > 0, "and")
    roots, (row, column) = as_row(sqrt(pivots)), grid(a.shape)
    return lower_part(where(definite, where(row == column, roots, a / roots), math.nan))


def triangular_solve(
    a: Array, b: Array, *, lower: bool, transposed: bool, unit_diagonal: bool
) -> Array | None:
    size = a.shape[-1]
    if not b.size or not _is_small(size, *b.shape[-2:]):
        return None
    a, lower = swap_last(a) if transposed else a, lower != transposed

    def substitute(step: Step, b: Array) -> Array:
        j, row = step if lower else size - 1 - step, grid(b.shape)[0]
        weights = _column(a, j)
        solved = _row(b, j) if unit_diagonal else _row(b, j) / _row(weights, j)
        return where(row > j if lower else row < j, b - weights * solved, b)

    b = _repeat(substitute, size - 1, b)
    return b if unit_diagonal else b / as_column(diagonal(a))


def _pivot_size(x: Array) -> Array:
    return abs(ops.real(x)) + abs(ops.imag(x)) if x.dtype in dtypes.COMPLEX else abs(x)


def lu(a: Array) -> list[Array] | None:
    *stack, height, width = a.shape
    steps = min(height, width)
    if not a.size or steps * height * width > _MAX_UPDATES:
        return None

    def eliminate(j: Step, a: Array) -> Array:
        row, column = grid(a.shape)
        sizes = where(row >= j, _pivot_size(_column(a, j)), -1)
        best = arg_reduce(sizes, op="max", axis=a.ndim - 2, dtype=dtypes.int32)
        top, displaced, best = take_rows(a, best), _row(a, j), as_row(best)
        pivot, swapped = _column(top, j), row == best
        below = where(swapped, _column(displaced, j), _column(a, j))
        factor, a = below / where(pivot == 0, 1, pivot), where(swapped, displaced, a)
        reduced_rows = where((column > j) & (column < width), a - factor * top, a)
        top = where(column == width + 1, converted(best, a.dtype), top)
        return where(row > j, where(column == j, factor, reduced_rows), where(row == j, top, a))

    # Two more columns ride along: each row's first place, and the pivot chosen at its step.
    places = broadcast_to(converted(grid(a.shape)[0], a.dtype), (*stack, height, 2))
    a = _repeat(eliminate, steps - (height <= width), concatenated([a, places], a.ndim - 1))
    permutation, pivots = (
        as_vector(converted(_column(a, width + i), dtypes.int32)) for i in (0, 1)
    )
    if height <= width:  # the last row has no rival
        pivots = where(iota(size=height, dtype=dtypes.int32) == height - 1, height - 1, pivots)
    return [corner(a, height, width), slice_axis(pivots, len(stack), 0, steps), permutation]


def permutation_of(pivots: Array, size: int) -> Array:
    """The order of the rows once row i has been swapped with row pivots[i], for each i in turn."""
    *stack, steps = pivots.shape

    # Each row follows the swaps back to where it started, and so needs no other row.
    def undo(step: Step, origin: Array) -> Array:
        j = steps - 1 - step
        other = _column(pivots, j)
        return where(origin == j, other, where(origin == other, j, origin))

    return _repeat(undo, steps, broadcast_to(iota(size=size, dtype=dtypes.int32), (*stack, size)))


def reflector(x: Array, j: Step) -> tuple[Array, Array]:
    """Householder's v and tau: the adjoint of 1 - tau v v^H clears the column `x` below row j."""
    row, head = grid(x.shape)[0], _row(x, j)
    largest = _down_columns(masked(row >= j, abs(x)), "max")
    scale = ops.stop_gradient(where(largest == 0, 1, largest))
    tail = _down_columns(masked(row > j, squared_magnitude(x / scale)), "add")
    done = (tail == 0) & (head == real_part(head))
    length = scale * sqrt(where(done, 1, tail + squared_magnitude(head / scale)))
    signs = ops.bitcast(real_part(head), dtype=dtypes.signed_like(length.dtype))
    target = where(signs < 0, length, -length)
    vector = where(row == j, 1, masked(row > j, x / (head - target)))
    return vector, where(done, 0, (target - head) / target)


def reflect(x: Array, vector: Array, tau: Array) -> Array:
    """(1 - tau v v^H) x."""
    return x - vector * (tau * _down_columns(conj(vector) * x, "add"))


def packed_qr(a: Array) -> tuple[Array, Array]:
    """R, with the vectors of the reflections that made it below its diagonal; and their taus."""
    axis, (*stack, height, width) = a.ndim - 2, a.shape
    steps = min(height, width)

    def clear_column(j: Step, both: Array) -> Array:
        x, taus = slice_axis(both, axis, 0, height), slice_axis(both, axis, height, height + 1)
        vector, tau = reflector(_column(x, j), j)
        row, column = grid(x.shape)
        x = where(column < j, x, reflect(x, vector, conj(tau)))
        x = where((column == j) & (row > j), vector, x)
        return concatenated([x, where(grid(taus.shape)[1] == j, tau, taus)], axis)

    both = _repeat(clear_column, steps, pad_axis(a, axis, 0, 1))  # the taus fill a last row
    taus = slice_axis(slice_axis(both, axis, height, height + 1), axis + 1, 0, steps)
    return slice_axis(both, axis, 0, height), reshaped(taus, (*stack, steps))


def qr(a: Array, *, full: bool) -> Sequence[Array] | None:
    *stack, height, width = a.shape
    steps = min(height, width)
    if not a.size or 2 * steps * height * (height + width) > _MAX_UPDATES:
        return None

    def clear_column(j: Step, both: Array) -> Array:
        vector, tau = reflector(_column(both, j), j)
        return reflect(both, vector, conj(tau))

    # The reflections that turn a into R turn the identity beside it into the adjoint of Q.
    both = concatenated([a, identity((*stack, height, height), a.dtype)], a.ndim - 1)
    both = corner(_repeat(clear_column, steps, both), height if full else steps, width + height)
    q, r = (
        adjoint(slice_axis(both, a.ndim - 1, width, width + height)),
        slice_axis(both, a.ndim - 1, 0, width),
    )
    return [q, upper_part(r)]

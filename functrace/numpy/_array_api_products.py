"""The products of `numpy.linalg`: stricter forms of NumPy's own, and `multi_dot`."""

from collections.abc import Sequence
from typing import Any

from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.numpy import _tensor_products, _triangles
from functrace.numpy._matmul import matmul
from functrace.primitives.movement import require_shapes

__all__ = ["cross", "diagonal", "multi_dot", "outer", "trace"]


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of length 3."""
    x1, x2 = as_array(x1), as_array(x2)
    fits = x1.shape[axis] == x2.shape[axis] == 3
    require_shapes(fits, f"cross needs length 3 on axis {axis}, not {x1.shape} and {x2.shape}.")
    return _tensor_products.cross(x1, x2, axis=axis)


def outer(x1: Any, x2: Any, /) -> Array:
    """The outer product of two vectors."""
    x1, x2 = as_array(x1), as_array(x2)
    require_shapes(x1.ndim == x2.ndim == 1, f"outer needs vectors, not {x1.shape} and {x2.shape}.")
    return _tensor_products.outer(x1, x2)


def diagonal(x: Any, /, *, offset: int = 0) -> Array:
    """The diagonal `offset` places above the main one, of each matrix in the last two axes."""
    return _triangles.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of the diagonal `offset` places above the main one, of each matrix in a stack."""
    return _triangles.trace(x, offset, -2, -1, dtype)


def multi_dot(arrays: Sequence[Any], *, precision: Any = None) -> Array:
    """The product of several matrices, in the cheapest order. The first and last may be vectors."""
    chain = [as_array(x) for x in arrays]
    count, shapes = len(chain), [x.shape for x in chain]
    ends = count >= 2 and all(len(shape) in (1, 2) for shape in shapes)
    fits = ends and all(len(shape) == 2 for shape in shapes[1:-1])
    require_shapes(fits, f"multi_dot needs two or more matrices, not the shapes {shapes}.")
    sides = [(1, *shapes[0])[-2], *(shape[0] for shape in shapes[1:]), (*shapes[-1], 1)[1]]
    best = {(i, i + 1): (0, i) for i in range(count)}  # the cost of each run, and where to cut it
    for length in range(2, count + 1):
        for i, j in enumerate(range(length, count + 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sides[i] * sides[k] * sides[j], k)
                for k in range(i + 1, j)
            )

    def run(i: int, j: int) -> Array:
        cut = best[i, j][1]
        return chain[i] if j == i + 1 else matmul(run(i, cut), run(cut, j), precision=precision)

    return run(0, count)

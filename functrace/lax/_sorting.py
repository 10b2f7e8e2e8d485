"""Sorting and selection. Each finds indices and then gathers, which supplies the derivatives."""

from collections.abc import Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import as_dimension
from functrace.core.errors import located
from functrace.lax._arguments import one_axis
from functrace.numpy._sorting import sorting_order
from functrace.primitives.indexed import take_along
from functrace.primitives.movement import require_shapes
from functrace.primitives.reductions import arg_least, ordered_bits

__all__ = ["approx_max_k", "approx_min_k", "sort", "sort_key_val", "top_k"]


def sort(
    operand: ArrayLike | Sequence[ArrayLike],
    dimension: int = -1,
    is_stable: bool = True,
    num_keys: int = 1,
) -> Any:
    """Sort an array, or several together by the first `num_keys` in turn. Always stable.

    Given a sequence of arrays of one shape, it returns a tuple of them, all reordered alike along
    `dimension`. The first array decides the order, and each further key breaks the ties that
    remain.

    >>> keys, values = ft.lax.sort((jnp.array([3, 1, 2]), jnp.array([30, 10, 20])))
    >>> values
    Array([10, 20, 30], dtype=int32)
    """
    several = isinstance(operand, Sequence)
    arrays = [as_array(x) for x in (operand if isinstance(operand, Sequence) else [operand])]
    if not 1 <= num_keys <= len(arrays):
        raise ValueError(located(f"num_keys must be from 1 to {len(arrays)}, not {num_keys}."))
    shapes = [x.shape for x in arrays]
    require_shapes(len(set(shapes)) == 1, f"Cannot sort arrays of shapes {shapes} together.")
    axis = one_axis(dimension, arrays[0].ndim)
    order = sorting_order(arrays[:num_keys][::-1], axis)
    results = tuple(take_along(x, order, axis) for x in arrays)
    return results if several else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """Sort `keys` along the axis `dimension`, and move `values` along with them.

    Both come back, as a pair. Equal keys keep their order, whatever `is_stable` says.
    """
    return sort((keys, values), dimension, is_stable)


def _first_k(operand: ArrayLike, k: int, axis: int, *, greatest: bool) -> tuple[Array, Array]:
    x, k = as_array(operand), as_dimension(k)
    axis = one_axis(axis, x.ndim)
    require_shapes(0 <= k <= x.shape[axis], f"Cannot take k={k} along axis {axis} of {x.type}.")
    if x.dtype not in dtypes.REAL | dtypes.BOOL:
        raise TypeError(located(f"Elements of type {x.dtype} have no order."))
    require_shapes(
        x.shape[axis] <= 2**31, f"Axis {axis} of {x.type} is too long for int32 indices."
    )
    indices = arg_least(~ordered_bits(x) if greatest else x, axis=axis, count=k)
    return take_along(x, indices, axis), indices


def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The k greatest values in falling order, and their indices. Ties go to the lower index.

    Both results have length `k` along `axis`, so `k` cannot be traced. Every NaN is greatest and
    the two zeros tie, whereas JAX orders them by sign bit.

    >>> ft.lax.top_k(jnp.array([3, 9, 1, 9]), 3)
    (Array([9, 9, 3], dtype=int32), Array([1, 3, 0], dtype=int32))
    """
    return _first_k(operand, k, axis, greatest=True)


def approx_max_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """`top_k`. The answer is exact, so it meets every recall target with just k candidates.

    It gives the `k` greatest values along `reduction_dimension`, and their indices. The other
    options have no effect.
    """
    return _first_k(operand, k, reduction_dimension, greatest=True)


def approx_min_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> tuple[Array, Array]:
    """The k least values in rising order, and their indices. Exact, like `approx_max_k`."""
    return _first_k(operand, k, reduction_dimension, greatest=False)

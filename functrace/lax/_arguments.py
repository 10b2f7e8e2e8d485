"""Checking and normalising the arguments of `lax` functions."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, is_on_host
from functrace.core.conversion import as_array, dtype_and_weakness, is_python_scalar
from functrace.core.dimensions import as_dimension
from functrace.core.errors import located
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote


def same_type(name: str, *operands: Any) -> list[Array]:
    """The operands as arrays of one type. Only Python scalars and weak arrays adapt to it."""
    arrays = promote(*operands)
    common = dtypes.canonicalize(arrays[0].dtype)
    own = [dtype_and_weakness(x) for x in operands]
    if any(not weak and dtypes.canonicalize(dtype) != common for dtype, weak in own):
        listed = ", ".join(str(dtype) for dtype, _ in own)
        problem = f"lax.{name} needs operands of one element type, but got {listed}."
        raise TypeError(located(problem, "Use .astype(...), or functrace.numpy, which promotes."))
    return arrays


def integer_array(x: Any, name: str) -> Array:
    array = as_array(x, name)
    if array.dtype not in dtypes.INTEGER:
        raise TypeError(located(f"{name} must hold integers, not {array.dtype}."))
    return array


def integers(values: Any) -> tuple[int, ...]:
    """A sequence of static integers as a tuple. A lone integer counts as a sequence of one."""
    is_sequence = isinstance(values, Iterable) and getattr(values, "ndim", None) != 0
    return tuple(map(as_dimension, values if is_sequence else [values]))


def one_axis(axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    axis = operator.index(axis)
    require_shapes(
        -rank <= axis < rank, f"Axis {axis} is out of range for an array of rank {rank}."
    )
    return axis % rank


def distinct_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Axes counted from the front, in the order given."""
    result = tuple(one_axis(axis, rank) for axis in integers(axes))
    require_shapes(len(set(result)) == len(result), f"The axes {result} repeat an axis.")
    return result


def other_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if not any(axis in group for group in taken)]


def per_axis(values: Any, rank: int, name: str, least: int = 0) -> tuple[int, ...]:
    """One integer for each axis, none below `least`. None stands for all ones."""
    result = (1,) * rank if values is None else integers(values)
    valid = len(result) == rank and all(value >= least for value in result)
    require_shapes(valid, f"{name} must be {rank} integers of at least {least}, not {result}.")
    return result


def static_scalar(x: Any) -> Any:
    """The value of a scalar that is at hand without tracing or waiting; otherwise None."""
    if is_python_scalar(x):
        return x
    at_hand = (isinstance(x, (np.ndarray, np.generic)) or is_on_host(x)) and not x.ndim
    return x.item() if at_hand else None

"""A pytree of arrays as one vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import located
from functrace.core.types import ArrayType
from functrace.primitives.movement import concatenated, full, reshaped, split
from functrace.primitives.pointwise import converted

__all__ = ["ravel_pytree"]


@dataclass(frozen=True)
class _Unravel:
    """Compares by value, so that it can be a static argument of jit."""

    structure: trees.Tree
    types: tuple[ArrayType, ...]
    dtype: dtypes.DType

    def __call__(self, vector: Any) -> Any:
        vector = as_array(vector, "The vector to unravel")
        if not self.types:
            return self.structure.unflatten([])
        sizes = tuple(type.size for type in self.types)
        mixed = any(type.dtype != self.dtype for type in self.types)
        if vector.shape != (sum(sizes),) or mixed and vector.dtype != self.dtype:
            expected = ArrayType((sum(sizes),), self.dtype)
            error = TypeError if vector.shape == expected.shape else ValueError
            raise error(located(f"Expected a {expected} vector to unravel, not {vector.type}."))
        pairs = zip(split(vector, axis=0, sizes=sizes), self.types)
        return self.structure.unflatten(
            [reshaped(converted(x, type.dtype) if mixed else x, type.shape) for x, type in pairs]
        )


def ravel_pytree(pytree: Any) -> tuple[Array, Callable[[Any], Any]]:
    """All the elements in one vector of their common type, and the function that undoes this.

    If the leaves share a type, that function takes a vector of any type and keeps it.

    >>> vector, unravel = ft.flatten_util.ravel_pytree({"a": jnp.array([1, 2]), "b": 3})
    >>> vector
    Array([1, 2, 3], dtype=int32)
    >>> unravel(10 * vector)["a"]
    Array([10, 20], dtype=int32)
    """
    leaves, structure = trees.flatten(pytree)
    arrays = [as_array(leaf, "A leaf") for leaf in leaves]
    if not arrays:
        return full((0,), 0, dtypes.float32), _Unravel(structure, (), dtypes.float32)
    dtype, _ = dtypes.promote(*((x.dtype, False) for x in arrays))
    vector = concatenated([reshaped(converted(x, dtype), (x.size,)) for x in arrays], 0)
    return vector, _Unravel(structure, tuple(ArrayType(x.shape, x.dtype) for x in arrays), dtype)

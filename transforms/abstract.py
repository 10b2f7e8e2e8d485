"""Tracing a function for its types or its program, without running it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.constraints import as_sharding
from functrace.core.conversion import dtype_and_weakness, is_array_like
from functrace.core.errors import entry_point, located
from functrace.core.float0 import flatten_values
from functrace.core.layouts import Format
from functrace.core.pickled_names import moved_from
from functrace.core.refs import RefUses, flatten_arguments
from functrace.core.types import ArrayType
from functrace.primitives.movement import zeros
from functrace.transforms import staging


class ShapeDtypeStruct:
    """A shape and an element type, standing in for an array that has no data.

    >>> ft.ShapeDtypeStruct((2, 3), jnp.float32).ndim
    2
    """

    __slots__ = ("dtype", "shape", "sharding", "weak_type")

    def __init__(
        self, shape: Sequence[int], dtype: Any, *, sharding: Any = None, weak_type: bool = False
    ) -> None:
        if dtype is None:  # NumPy would read it as float64
            raise ValueError(located("ShapeDtypeStruct needs a dtype, not None."))
        self.shape, self.weak_type = tuple(shape), weak_type
        self.sharding = as_sharding(sharding, "ShapeDtypeStruct", TypeError)
        self.dtype = dtype if dtype is dtypes.float0 else dtypes.resolve(dtype)

    @classmethod
    def like(cls, x: Any) -> "ShapeDtypeStruct":
        """That of an array, or of anything else that has a shape and a dtype."""
        type = leaf_type(x)
        return cls(
            type.shape, type.dtype, sharding=getattr(x, "sharding", None), weak_type=type.weak_type
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def format(self) -> Format:
        return Format(None, self.sharding)

    def update(self, **changes: Any) -> "ShapeDtypeStruct":
        """A copy with another `shape`, `dtype`, `sharding` or `weak_type`."""
        return ShapeDtypeStruct(**{name: getattr(self, name) for name in self.__slots__} | changes)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no len().")
        return self.shape[0]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShapeDtypeStruct) and leaf_type(self) is leaf_type(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        weak = ", weak_type=True" if self.weak_type else ""
        placed = f", sharding={self.sharding}" if self.sharding else ""
        return f"ShapeDtypeStruct(shape={self.shape}, dtype={self.dtype.name}{placed}{weak})"


def leaf_type(leaf: Any) -> ArrayType:
    """The type of an array, a scalar, or anything else that has a shape and a dtype."""
    if isinstance(leaf, Array):
        return leaf.type
    if is_array_like(leaf):
        return ArrayType(tuple(getattr(leaf, "shape", ())), *dtype_and_weakness(leaf))
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        weak = getattr(leaf, "weak_type", False)
        dtype = leaf.dtype if leaf.dtype is dtypes.float0 else dtypes.resolve(leaf.dtype)
        return ArrayType(tuple(leaf.shape), dtype, weak)
    problem = f"Expected an array, a scalar or a ShapeDtypeStruct, not {type(leaf).__name__}."
    raise TypeError(located(problem, "Close over other arguments with functools.partial."))


def _float0_as_array(leaf: Any) -> Any:
    """No program holds a float0, so it crosses into a trace as an array does."""
    is_type = isinstance(leaf, (ShapeDtypeStruct, ArrayType)) and leaf.dtype is dtypes.float0
    return np.zeros(leaf.shape, dtypes.float0) if is_type else leaf


def _with_placeholders(result: Any) -> Any:
    """Where only types are wanted, a function may return a type in place of an array."""
    is_type = lambda leaf: isinstance(leaf, (ShapeDtypeStruct, ArrayType))
    if not any(map(is_type, trees.leaves(result))):
        return result
    placeholder = lambda leaf: zeros(leaf_type(leaf)) if is_type(leaf) else leaf
    return trees.map_leaves(lambda leaf: placeholder(_float0_as_array(leaf)), result)


def stage_abstractly(
    transform: str,
    fun: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    static: Sequence[int] = (),
) -> staging.Staged:
    fixed = staging.static_arguments("static_argnums", static, args)
    traced = tuple(None if position in fixed else arg for position, arg in enumerate(args))
    leaves, tree = flatten_arguments((traced, kwargs))
    if any(_float0_as_array(leaf) is not leaf for leaf in leaves):
        leaves, tree = flatten_values(trees.map_leaves(_float0_as_array, (traced, kwargs)))

    def flat(*inputs: Array) -> Any:
        args, kwargs = tree.unflatten(inputs)
        result = fun(*(fixed.get(position, arg) for position, arg in enumerate(args)), **kwargs)
        return _with_placeholders(result) if transform == "eval_shape" else result

    describe = functools.partial(staging.leaf_name, fun, staging.by_position(traced, kwargs))
    name = f"{transform} of `{staging.name_of(fun)}`"
    types, only_types = list(map(leaf_type, leaves)), transform == "eval_shape"
    refs = RefUses() if only_types else None
    return staging.stage(flat, types, name, describe, only_types, refs, transform == "make_jaxpr")


def result_shapes(staged: staging.Staged) -> Any:
    types = staged.program.output_types[: staged.tree.num_leaves]
    return staged.tree.unflatten(
        [ShapeDtypeStruct(type.shape, type.dtype, weak_type=type.weak_type) for type in types]
    )


@entry_point
def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes and types of `fun(*args, **kwargs)`, found without computing anything.

    A `ShapeDtypeStruct` can stand in for any array argument, and the result is a pytree of them.
    Every argument is traced, so close over those that must stay Python values.

    >>> ft.eval_shape(lambda x: x.T @ x, ft.ShapeDtypeStruct((1000, 3), jnp.float32))
    ShapeDtypeStruct(shape=(3, 3), dtype=float32)
    """
    return result_shapes(stage_abstractly("eval_shape", fun, args, kwargs))


__getattr__ = functools.partial(moved_from, __name__)

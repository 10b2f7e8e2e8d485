"""What a custom rule sees, with `symbolic_zeros=True`, of the values that are not perturbed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.types import ArrayType
from functrace.primitives.movement import or_zeros
from functrace.transforms.abstract import leaf_type


class SymbolicZero:
    """A tangent or cotangent that is known to be zero. It has the fields of its type, `aval`."""

    def __init__(self, aval: ArrayType) -> None:
        self.aval = aval

    @staticmethod
    def from_primal_value(val: Any) -> "SymbolicZero":
        """The zero tangent of an array."""
        return SymbolicZero(leaf_type(val).to_tangent_aval())

    def __getattr__(self, name: str) -> Any:
        if name == "aval" or name.startswith("__"):
            raise AttributeError(f"A SymbolicZero has no attribute {name!r}.")
        return getattr(self.aval, name)

    def __repr__(self) -> str:
        return f"SymbolicZero({self.aval})"


@dataclass
class CustomVJPPrimal:
    """An argument of a forward rule: its `value`, and whether a derivative is taken by it."""

    value: Any
    perturbed: bool


def user_tangent(tangent: Array | None, type: ArrayType) -> Any:
    """A tangent or cotangent for the user: zeros are materialized, and an integer's is float0."""
    if type.dtype not in dtypes.INEXACT:
        return np.zeros(type.shape, dtypes.float0)
    return or_zeros(tangent, type)


def symbolic_tangent(tangent: Array | None, type: ArrayType) -> Any:
    """The same, for a rule that asked for symbolic zeros."""
    return SymbolicZero(type.to_tangent_aval()) if tangent is None else tangent


def zero_from_primal(val: Any, symbolic_zeros: bool = False) -> Any:
    """The zero tangent of a pytree, as arrays or as `SymbolicZero`s."""
    zero = symbolic_tangent if symbolic_zeros else user_tangent
    return trees.map_leaves(lambda leaf: zero(None, leaf_type(leaf)), val)


def custom_vjp_primal_tree_values(tree: Any) -> Any:
    """A forward rule's arguments, with each `CustomVJPPrimal` replaced by its value."""

    def value(leaf: Any) -> Any:
        if not isinstance(leaf, CustomVJPPrimal):
            raise TypeError(f"Expected a CustomVJPPrimal, not {type(leaf).__name__}.")
        return leaf.value

    return trees.map_leaves(value, tree)

"""bfloat16 and the other types of ml_dtypes, without loading it for a program that uses none.

Registering those types with NumPy takes several times as long as importing all of functrace.
"""

import importlib
import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np


def register() -> Any:
    """Make NumPy know the types, and return the module that has them."""
    return importlib.import_module("ml_dtypes")


def numpy_dtype(spec: Any) -> np.dtype:
    """`numpy.dtype(spec)`, which also knows the names of ml_dtypes' types."""
    try:
        return np.dtype(spec)
    except TypeError:
        if not isinstance(spec, str):
            raise
    register()
    return np.dtype(spec)


def is_bfloat16(dtype: Any) -> bool:
    library = sys.modules.get("ml_dtypes")
    return library is not None and getattr(dtype, "type", None) is getattr(library, "bfloat16", 0)


def finfo(dtype: np.dtype) -> Any:
    """The limits and precision of a floating type."""
    return (np if issubclass(dtype.type, np.inexact) else register()).finfo(dtype)


def iinfo(dtype: np.dtype) -> Any:
    """The limits of an integer type."""
    return (np if issubclass(dtype.type, np.integer) else register()).iinfo(dtype)


class WithBfloat16(Set[Any]):
    """A set of bfloat16 and some other element types. Only listing them loads ml_dtypes."""

    __slots__ = ("_others",)

    def __init__(self, others: Iterable[Any]) -> None:
        self._others = frozenset(others)

    def __contains__(self, dtype: Any) -> bool:
        return dtype in self._others or "ml_dtypes" in sys.modules and is_bfloat16(dtype)

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._others, numpy_dtype("bfloat16")])

    def __len__(self) -> int:
        return len(self._others) + 1

    def __or__(self, other: Set[Any]) -> Set[Any]:
        return WithBfloat16(self._others | getattr(other, "_others", other))

    __ror__ = __or__

    def __sub__(self, other: Set[Any]) -> Set[Any]:
        if isinstance(other, WithBfloat16):
            return self._others - other._others
        rest = self._others - other
        return rest if any(map(is_bfloat16, other)) else WithBfloat16(rest)

    @classmethod
    def _from_iterable(cls, members: Iterable[Any]) -> Set[Any]:
        return frozenset(members)

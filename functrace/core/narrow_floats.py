"""bfloat16 and the other types of ml_dtypes, without loading it for a program that uses none.

Registering those types with NumPy takes several times as long as importing all of functrace.
"""

import functools
import importlib
import sys
from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np

_FLOAT8 = "e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"
# Each of these takes one byte, of which it uses the lowest bits.
FLOAT_NAMES = ("float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", *(f"float8_{x}" for x in _FLOAT8))
INTEGER_NAMES = "int2", "int4", "uint2", "uint4"


def is_loaded() -> bool:
    """Whether any array can have one of these types yet."""
    return "ml_dtypes" in sys.modules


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


@functools.cache
def _name(dtype: Any) -> str | None:
    return dtype.name if isinstance(dtype, np.dtype) else None


class TypeSet(Set[Any]):
    """Some element types, and some of ml_dtypes' by name. Only listing them loads ml_dtypes."""

    __slots__ = ("_named", "_others")

    def __init__(self, others: Iterable[Any], named: Iterable[str]) -> None:
        self._others, self._named = frozenset(others), frozenset(named)

    def __contains__(self, dtype: Any) -> bool:
        return dtype in self._others or "ml_dtypes" in sys.modules and _name(dtype) in self._named

    def __iter__(self) -> Iterator[Any]:
        return iter([*self._others, *map(numpy_dtype, sorted(self._named))])

    def __len__(self) -> int:
        return len(self._others) + len(self._named)

    def __or__(self, other: Set[Any]) -> Set[Any]:
        others, named = _parts(other)
        return TypeSet(self._others | others, self._named | named)

    __ror__ = __or__

    def __sub__(self, other: Set[Any]) -> Set[Any]:
        others, named = _parts(other)
        others, named = self._others - others, self._named - named
        return TypeSet(others, named) if named else others

    @classmethod
    def _from_iterable(cls, members: Iterable[Any]) -> Set[Any]:
        return frozenset(members)


def _parts(types: Set[Any]) -> tuple[frozenset[Any], frozenset[str]]:
    if isinstance(types, TypeSet):
        return types._others, types._named
    return frozenset(types), frozenset(["bfloat16"] if any(map(is_bfloat16, types)) else [])

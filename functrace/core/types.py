"""The static type of an array."""

import functools
import math
import operator
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core.dimensions import Dimension, is_surely_below
from functrace.core.dtypes import INEXACT, DType, canonicalize, float0, resolve
from functrace.core.errors import ShapeError, located

Shape = tuple[int, ...]


class ArrayType:
    """A shape, an element type and a weak flag. Interned, so equal types are the same object."""

    __slots__ = ("__weakref__", "dtype", "ndim", "shape", "size", "weak_type")
    shape: Shape
    dtype: DType
    weak_type: bool
    ndim: int
    size: int
    sharding: Any  # a property, which `functrace.sharding` attaches

    def __new__(
        cls, shape: Shape, dtype: DType, weak_type: bool = False, sharding: Any = None
    ) -> "ArrayType":
        """`sharding` is no part of a type, since on one device all shardings are equivalent."""
        known = _INTERNED.get((tuple(shape), dtype, weak_type))
        if known is not None:
            return known
        dtype = dtype if isinstance(dtype, np.dtype) else resolve(dtype)
        self = super().__new__(cls)
        self.shape = tuple([n if type(n) is Dimension else int(n) for n in shape])  # type: ignore[misc]
        self.dtype, self.weak_type = dtype, bool(weak_type)
        if any(is_surely_below(length, 0) for length in self.shape):
            raise ShapeError(located(f"The shape {self.shape} has a negative length."))
        self.ndim, self.size = len(shape), math.prod(self.shape)
        return _interned((self.shape, dtype, self.weak_type), self)

    def __init_subclass__(cls) -> None:
        """A library may define one. An instance, being interned, would be every array's type."""

        def refuse(*args: Any, **kwargs: Any) -> Any:
            problem = f"{cls.__name__} extends ShapedArray, but arrays can have no other type."
            raise NotImplementedError(located(problem, "Register a pytree instead."))

        cls.__new__ = staticmethod(refuse)  # type: ignore[method-assign]

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Sequence[int]) -> "ArrayType":
        return ArrayType(tuple(shape), self.dtype, self.weak_type)

    def update(
        self, shape: Any = None, dtype: Any = None, weak_type: Any = None, **placement: Any
    ) -> "ArrayType":
        """This type with some fields replaced."""
        return ArrayType(
            self.shape if shape is None else shape,
            self.dtype if dtype is None else dtype,
            self.weak_type if weak_type is None else weak_type,
            **placement,
        )

    def update_weak_type(self, weak_type: bool) -> "ArrayType":
        return self.update(weak_type=weak_type)

    def strip_weak_type(self) -> "ArrayType":
        return self.update(weak_type=False)

    def to_tangent_aval(self) -> "ArrayType":
        """The type of a derivative: float0, unless this one is floating or complex."""
        return self if self.dtype in INEXACT else self.update(dtype=float0)

    at_least_vspace = to_ct_aval = to_cotangent_aval = to_tangent_aval

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        """Such as "float32[2,3]", or "f32[2,3]" with `short_dtypes`."""
        name = "float0" if self.dtype == float0 else self.dtype.name
        for word in ("float", "uint", "int", "complex") if short_dtypes else ():
            name = name.replace(word, word[0])
        return f"{name}[{','.join(map(str, self.shape))}]"

    @property
    def as_seen(self) -> "ArrayType":
        """The type that the user sees. A Python float enters a trace in double precision."""
        is_scalar = self.weak_type and not self.ndim
        return ArrayType((), canonicalize(self.dtype), True) if is_scalar else self

    def matches(self, other: "ArrayType") -> bool:
        """Equality, leaving weakness aside: it affects promotion and never the data."""
        return self.shape == other.shape and self.dtype == other.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayType, (self.shape, self.dtype, self.weak_type)

    def __repr__(self) -> str:
        return f"{_name_of(self.dtype)}[{', '.join(map(str, self.shape))}]"


_Key = tuple[Shape, DType, bool]
_MAX_INTERNED = 4096
_name_of = functools.cache(operator.attrgetter("name"))  # NumPy takes microseconds to name a type
# Recent types are kept, and older ones only while they are in use, as sizes may never repeat.
_INTERNED: dict[_Key, ArrayType] = {}
_OLDER: "weakref.WeakValueDictionary[_Key, ArrayType]" = weakref.WeakValueDictionary()


def _interned(key: _Key, new: ArrayType) -> ArrayType:
    """A type is always in one of the two tables, so threads need no lock."""
    if len(_INTERNED) >= _MAX_INTERNED:
        for old_key, old in _INTERNED.copy().items():
            _OLDER[old_key] = old
            _INTERNED.pop(old_key, None)
    return _INTERNED.get(key) or _INTERNED.setdefault(key, _OLDER.get(key, new))


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def ceil_div(total: int, size: int) -> int:
    """How many pieces of `size` it takes to cover `total`."""
    return -(-total // size)


def broadcast_shapes(*shapes: Sequence[int], name: str = "broadcasting") -> Shape:
    """The shape that NumPy's broadcasting gives. `name` is the operation, for the error."""
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, length in enumerate(shape, rank - len(shape)):
            if length != 1 and result[axis] not in (1, length):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ShapeError(
                    located(
                        f"{name} got operands of incompatible shapes {listed}.",
                        "Counting from the last axis, lengths must be equal or 1.",
                        "Reshape an operand, or add an axis to it with x[..., None].",
                    )
                )
            if length != 1:
                result[axis] = length
    return tuple(result)

"""The names of the element types, and questions about them."""

import builtins
import functools
from typing import Any

import numpy as np
from numpy import (
    character,
    complexfloating,
    flexible,
    floating,
    generic,
    inexact,
    integer,
    number,
    object_,
    signedinteger,
    unsignedinteger,
)

from functrace.core import dtypes, narrow_floats
from functrace.core.array import Array
from functrace.core.conversion import dtype_and_weakness, is_array_like
from functrace.core.dtypes import DType
from functrace.core.errors import located
from functrace.numpy._conversion import asarray

__all__ = [
    "ComplexWarning", "bfloat16", "bool", "bool_", "can_cast", "cdouble", "character", "complex64",
    "complex128", "complex_", "complexfloating", "csingle", "double", "finfo", "flexible",
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e3m4", "float8_e4m3",
    "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz",
    "float8_e8m0fnu", "float16", "float32", "float64", "float_", "floating", "generic", "iinfo",
    "inexact", "int2", "int4", "int8", "int16", "int32", "int64", "int_", "integer", "iscomplexobj",
    "isdtype", "isrealobj", "isscalar", "issubdtype", "ndarray", "number", "object_",
    "promote_types", "result_type", "signedinteger", "single", "uint", "uint2", "uint4", "uint8",
    "uint16", "uint32", "uint64", "unsignedinteger",
]  # fmt: skip

ComplexWarning = np.exceptions.ComplexWarning
ndarray = Array
_dtype_named = functools.cache(narrow_floats.numpy_dtype)


class ScalarType(type):
    """The class of `float32` and its like: each serves as a dtype, and makes an array if called."""

    _dtype_name: str
    _default_width: builtins.bool

    @property
    def _dtype(cls) -> np.dtype:
        return _dtype_named(cls._dtype_name)

    @property
    def dtype(cls) -> np.dtype:
        return dtypes.canonicalize(cls._dtype) if cls._default_width else cls._dtype

    __numpy_dtype__ = dtype

    def __call__(cls, x: Any = 0) -> Array:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return (
            cls.dtype == other
            if isinstance(other, (ScalarType, np.dtype))
            else (cls.dtype.type is other)
        )

    def __hash__(cls) -> int:
        return hash(cls._dtype.type)

    def __instancecheck__(cls, instance: Any) -> builtins.bool:
        return isinstance(instance, cls.dtype.type)


def _scalar_type(name: str, default_width_of: str = "") -> Any:
    fields = {
        "_dtype_name": default_width_of or name,
        "_default_width": builtins.bool(default_width_of),
        "__module__": "functrace.numpy",
        "__doc__": f"The element type {name}. Calling it converts a value to an array.",
    }
    return ScalarType(name, (), fields)


bool = bool_ = _scalar_type("bool")
int8, int16, int32, int64 = (_scalar_type(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (_scalar_type(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (_scalar_type(f"float{bits}") for bits in (16, 32, 64))
bfloat16, complex64, complex128 = map(_scalar_type, ("bfloat16", "complex64", "complex128"))
single, double, csingle, cdouble = float32, float64, complex64, complex128
int_, uint = _scalar_type("int_", "int64"), _scalar_type("uint", "uint64")
float_, complex_ = _scalar_type("float_", "float64"), _scalar_type("complex_", "complex128")
int2, int4, uint2, uint4 = map(_scalar_type, narrow_floats.INTEGER_NAMES)
float4_e2m1fn, float6_e2m3fn, float6_e3m2fn = map(_scalar_type, narrow_floats.FLOAT_NAMES[:3])
float8_e3m4, float8_e4m3, float8_e4m3fn, float8_e4m3fnuz, float8_e4m3b11fnuz = (
    _scalar_type(f"float8_e{x}") for x in ("3m4", "4m3", "4m3fn", "4m3fnuz", "4m3b11fnuz")
)
float8_e5m2, float8_e5m2fnuz, float8_e8m0fnu = (
    _scalar_type(f"float8_e{layout}") for layout in ("5m2", "5m2fnuz", "8m0fnu")
)


class extended(np.generic):
    """The abstract class of the element types that NumPy lacks."""


class prng_key(extended):
    """The abstract class of the element types of random keys."""


dtypes.KeyDType.type = prng_key  # type: ignore[attr-defined]  # its scalar class, as a dtype has


_ABSTRACT = (generic, number, integer, signedinteger, unsignedinteger, inexact, floating)
_ABSTRACT += (complexfloating, flexible, character, extended, prng_key)  # type: ignore[assignment]


def _named_dtype(spec: Any) -> DType:
    """The type that a class, a string or an array names, whether arrays may have it or not."""
    spec = spec.dtype if isinstance(spec, (Array, np.ndarray, np.generic)) else spec
    return spec if isinstance(spec, dtypes.KeyDType) else narrow_floats.numpy_dtype(spec)


def _class_of(spec: Any) -> type:
    if any(spec is kind for kind in _ABSTRACT):
        return spec
    named = _named_dtype(spec)
    return prng_key if named in dtypes.KEYS else named.type


def issubdtype(arg1: Any, arg2: Any) -> builtins.bool:
    """Whether the type `arg1` is `arg2`, or belongs to that abstract class.

    The abstract classes include `floating`, `complexfloating`, `inexact` (either of those),
    `integer` and `number`. Unlike in NumPy, bfloat16 and the narrower floats are `floating`.

    >>> jnp.issubdtype(jnp.bfloat16, jnp.floating), jnp.issubdtype(jnp.bool_, jnp.integer)
    (True, False)
    """
    kind, parent = _class_of(arg1), _class_of(arg2)
    if kind is not parent and kind.__module__.startswith("ml_dtypes"):
        # NumPy places these outside its hierarchy of numbers.
        by_prefix = {"int": signedinteger, "uin": unsignedinteger, "com": complexfloating}
        kind = by_prefix.get(kind.__name__[:3], floating)
    return issubclass(kind, parent)


_KINDS = {
    "bool": np.bool_,
    "signed integer": signedinteger,
    "unsigned integer": unsignedinteger,
    "integral": integer,
    "real floating": floating,
    "complex floating": complexfloating,
    "numeric": number,
}


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether `dtype` is of a kind: a type, a name such as "integral", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(located(f"Unknown `kind` {kind!r}.", f"Use one of {list(_KINDS)}."))
    return issubdtype(dtype, _KINDS[kind] if isinstance(kind, str) else np.dtype(kind))


def _promotion_operand(x: Any) -> tuple[DType, builtins.bool]:
    if not isinstance(x, type) and is_array_like(x):
        return dtype_and_weakness(x)
    if x is None or x is int or x is float or x is complex:
        return dtypes.resolve(x or float), x is not None
    if not isinstance(x, type) and hasattr(x, "dtype"):
        return dtypes.resolve(x.dtype), getattr(x, "weak_type", False)
    return dtypes.resolve(x), False


def result_type(*args: Any, return_weak_type_flag: builtins.bool = False) -> Any:
    """The type that arithmetic on these arrays, scalars or types gives.

    The rules are JAX's, not NumPy's: an integer type with a floating type gives that floating type,
    and a Python scalar takes the width of the array that it meets. `return_weak_type_flag` gives a
    pair of the type and whether it adapts as such a scalar does. A scalar class by itself, as in
    `result_type(float64)`, asks for the default width of its kind.

    >>> jnp.result_type(jnp.int32, jnp.float16), jnp.result_type(jnp.int8, 1)
    (dtype('float16'), dtype('int8'))
    """
    if not args:
        raise ValueError(located("result_type needs at least one array or dtype."))
    promoted = dtypes.promote(*map(_promotion_operand, args))
    if len(args) == 1 and isinstance(args[0], type):
        promoted = dtypes.canonicalize(promoted[0]), promoted[1]
    return promoted if return_weak_type_flag else promoted[0]


def promote_types(a: Any, b: Any) -> DType:
    """The type to which arithmetic converts the types `a` and `b`."""
    return result_type(a, b)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> builtins.bool:
    """Whether NumPy's rule `casting` allows a conversion from the type `from_` to the type `to`."""
    return np.can_cast(_named_dtype(from_), _named_dtype(to), casting)


def _limits_dtype(spec: Any) -> DType:
    return result_type(spec) if isinstance(spec, (int, float, complex)) else _named_dtype(spec)


def finfo(dtype: Any) -> Any:
    """The limits and precision of a floating type, or of an array's type.

    Its attributes include `eps` (the gap from 1 to the next value), `max`, `min` (the most negative
    value), `tiny` (the least positive normal value) and `bits`. Unlike NumPy's, it knows bfloat16
    and the narrower floats.

    >>> float(jnp.finfo(jnp.bfloat16).eps), float(jnp.finfo(jnp.float16).max)
    (0.0078125, 65504.0)
    """
    return narrow_floats.finfo(_limits_dtype(dtype))


def iinfo(int_type: Any) -> Any:
    """The limits of an integer type, or of an array's type."""
    return narrow_floats.iinfo(_limits_dtype(int_type))


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether the type of `x` is complex, whatever its values."""
    # A scalar type, such as complex64, counts, and so does a ShapeDtypeStruct.
    typed = is_array_like(x) or isinstance(x, type) or hasattr(x, "dtype")
    return x is not None and result_type(x if typed else asarray(x)) in dtypes.COMPLEX


def isrealobj(x: Any) -> builtins.bool:
    """Whether the type of `x` is not complex."""
    return not iscomplexobj(x)


def isscalar(element: Any) -> builtins.bool:
    """Whether `element` is a scalar or an array with no axes."""
    if isinstance(element, (Array, np.ndarray)):
        return not element.ndim
    if hasattr(element, "__jax_array__"):
        return not element.__jax_array__().ndim
    return np.isscalar(element)

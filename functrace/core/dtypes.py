"""Element types and their promotion.

A weak type is that of a Python scalar: it has a kind, but takes its width from what it meets.
"""

import functools
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import numpy as np

from functrace.core.callers import callers_arguments
from functrace.core.errors import located, warn
from functrace.core.narrow_floats import (
    FLOAT_NAMES,
    INTEGER_NAMES,
    TypeSet,
    finfo,
    iinfo,
    numpy_dtype,
)
from functrace.core.settings import config

DType = Any  # a numpy.dtype, or one of KEYS


class KeyDType:
    """The element type of typed random keys. A key is a uint32, or uint64s with high word first."""

    kind = "k"

    def __init__(self, tag: str, itemsize: int, global_name: str) -> None:
        self.name, self.itemsize, self._global_name = f"key<{tag}>", itemsize, global_name

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self._global_name


KEY = KeyDType("fry", 8, "KEY")
RBG_KEY, UNSAFE_RBG_KEY = KeyDType("rbg", 16, "RBG_KEY"), KeyDType("urbg", 16, "UNSAFE_RBG_KEY")
THREEFRY4_KEY = KeyDType("fry4", 16, "THREEFRY4_KEY")
PHILOX2_KEY, PHILOX4_KEY = KeyDType("phx2", 4, "PHILOX2_KEY"), KeyDType("phx4", 8, "PHILOX4_KEY")
WIDE_KEYS: frozenset[DType] = frozenset([RBG_KEY, UNSAFE_RBG_KEY, THREEFRY4_KEY])
KEYS = WIDE_KEYS | {KEY, PHILOX2_KEY, PHILOX4_KEY}
bool_ = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16: np.dtype  # see __getattr__
complex64, complex128 = np.dtype(np.complex64), np.dtype(np.complex128)
# The type of the gradient of an integer: it has a shape and no data.
float0 = np.dtype([("float0", np.void, 0)])

BOOL: frozenset[DType] = frozenset([bool_])
SIGNED: frozenset[DType] = frozenset([int8, int16, int32, int64])
UNSIGNED: frozenset[DType] = frozenset([uint8, uint16, uint32, uint64])
NARROW_FLOATS: Set[DType] = TypeSet([], FLOAT_NAMES)
# Pointwise primitives compute these in 8 bits. They index nothing, so are not among INTEGER.
NARROW_INTEGERS: Set[DType] = TypeSet([], INTEGER_NAMES)
NARROW = NARROW_FLOATS | NARROW_INTEGERS
# The floats that are computed in float32, and rounded.
HALF = TypeSet([float16], ["bfloat16"]) | NARROW_FLOATS
FLOATING = HALF | {float32, float64}
COMPLEX: frozenset[DType] = frozenset([complex64, complex128])
INTEGER = SIGNED | UNSIGNED
INEXACT = FLOATING | COMPLEX
REAL = INTEGER | FLOATING
NUMBER = INTEGER | INEXACT
NUMERIC = NUMBER | BOOL | NARROW_INTEGERS
ANY = NUMERIC | KEYS

_DEFAULT_WIDTH: dict[DType, DType] = {int64: int32, uint64: uint32, float64: float32}
_DEFAULT_WIDTH[complex128] = complex64
_PYTHON: dict[Any, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}

# Each type's next wider types. The Python classes stand for the weak types.
_WIDER: dict[str, tuple[str, ...]] = {
    "bool": ("int",),
    "int": ("uint8", "int8", *INTEGER_NAMES),
    "uint8": ("int16", "uint16"),
    "uint16": ("int32", "uint32"),
    "uint32": ("int64", "uint64"),
    "uint64": ("float",),
    "int8": ("int16",),
    "int16": ("int32",),
    "int32": ("int64",),
    "int64": ("float",),
    "float": ("bfloat16", "float16", "complex", *FLOAT_NAMES),
    "bfloat16": ("float32",),
    "float16": ("float32",),
    "float32": ("float64", "complex64"),
    "float64": ("complex128",),
    "complex": ("complex64",),
    "complex64": ("complex128",),
    **dict.fromkeys(["complex128", *FLOAT_NAMES, *INTEGER_NAMES], ()),
}
_WEAK = {"int": int64, "float": float64, "complex": complex128}


def canonicalize(dtype: DType) -> DType:
    """The default-width form of a type: 64-bit types narrow unless `enable_x64` is set."""
    return dtype if config.enable_x64 else _DEFAULT_WIDTH.get(dtype, dtype)


def resolve(spec: Any) -> DType:
    """The type that a `dtype=` argument asks for. Python's classes mean the default width."""
    if type(spec) is KeyDType:
        return spec
    if isinstance(spec, type) and spec in _PYTHON:
        return canonicalize(_PYTHON[spec])
    dtype = numpy_dtype(spec).newbyteorder("=") if not isinstance(spec, np.dtype) else spec
    if dtype not in NUMERIC:
        names = ", ".join(sorted(str(known) for known in NUMERIC))
        raise TypeError(located(f"Arrays of type {dtype} are not supported.", f"Use: {names}."))
    if config.explicit_x64_dtypes != "allow" and canonicalize(dtype) != dtype:
        return _narrowed_request(spec, dtype)
    return dtype


def _narrowed_request(spec: Any, dtype: DType) -> DType:
    """The library's own steps in double precision stay as they are."""
    if not any(argument is spec for argument in callers_arguments()):
        return dtype
    problem = f"Explicitly requested dtype {dtype} is not available, as enable_x64 is off"
    if config.explicit_x64_dtypes == "error":
        raise ValueError(located(f"{problem}."))
    warn(UserWarning, f"{problem}, and will be truncated to {canonicalize(dtype)}.")
    return canonicalize(dtype)


def default_int() -> DType:
    return canonicalize(int64)


def default_float() -> DType:
    return canonicalize(float64)


def storage(dtype: DType) -> np.dtype:
    """The NumPy type of the bytes in memory."""
    if type(dtype) is not KeyDType:
        return dtype
    return uint64 if dtype.itemsize == 8 else uint32 if dtype.itemsize == 4 else complex128


def element_type(dtype: DType) -> np.dtype:
    """The type that a kernel sees in memory."""
    return uint8 if dtype in NARROW else storage(dtype)


def to_inexact(dtype: DType) -> DType:
    """The floating or complex type in which to compute a real-valued function of `dtype`."""
    if dtype in INEXACT:
        return dtype
    return float64 if dtype.itemsize == 8 else float32


def to_complex(dtype: DType) -> DType:
    return complex128 if to_inexact(dtype) in (float64, complex128) else complex64


def widened(dtype: DType) -> DType:
    """The type to compute in: float32 for a 16-bit float, whose rounding errors would add up."""
    return float32 if dtype in HALF else dtype


def to_real(dtype: DType) -> DType:
    """The type of the real part."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def bit_width(dtype: DType) -> int:
    """The bits that an element uses, which for a narrow type may be fewer than its byte has."""
    if dtype not in NARROW:
        return 8 * dtype.itemsize
    return (finfo if dtype in NARROW_FLOATS else iinfo)(dtype).bits


def unsigned_like(dtype: DType) -> DType:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def signed_like(dtype: DType) -> DType:
    return np.dtype(f"int{8 * dtype.itemsize}")


@functools.cache
def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and greatest values of a real type; infinite for floats."""
    if dtype in INTEGER or dtype in NARROW_INTEGERS:
        return int(iinfo(dtype).min), int(iinfo(dtype).max)
    return (False, True) if dtype in BOOL else (-np.inf, np.inf)


@functools.cache
def _at_least(name: str) -> frozenset[str]:
    return frozenset([name]).union(*map(_at_least, _WIDER[name]))


def _join(names: Set[str]) -> str:
    if not (common := frozenset.intersection(*map(_at_least, names))):
        problem = f"Types {sorted(names)} have no common type, as one is too narrow to be promoted."
        raise ValueError(located(problem, "Convert one of them with .astype(...)."))
    return next(name for name in common if _at_least(name) == common)


def _weak_name(dtype: DType) -> str:
    kinds = {"int": INTEGER, "float": FLOATING, "complex": COMPLEX, "bool": BOOL}
    return next(name for name, members in kinds.items() if dtype in members)


def promote(*operands: tuple[DType, bool]) -> tuple[DType, bool]:
    """The common (dtype, weak) of some (dtype, weak) pairs."""
    if config.numpy_dtype_promotion == "strict" and _changes_an_array(operands):
        _refuse_callers_mixture(operands)
    return _promote(operands, config.enable_x64)


def _changes_an_array(operands: tuple[tuple[DType, bool], ...]) -> bool:
    common, _ = _promote(operands, config.enable_x64)
    return any(not weak and dtype != common for dtype, weak in operands)


def _refuse_callers_mixture(operands: tuple[tuple[DType, bool], ...]) -> None:
    """Strict promotion is about the types that the caller gave, not those made on the way."""
    given = callers_arguments()
    arrays = [x for x in given if hasattr(x, "dtype") and not isinstance(x, type)]
    names = {_name(x.dtype, getattr(x, "weak_type", False)) for x in arrays}
    names |= {str(canonicalize(x.dtype)) for x in arrays if not hasattr(x, "weak_type")}
    names |= {type(x).__name__ for x in given if type(x) in (int, float, complex)}
    if not arrays:  # as in promote_types
        names |= {getattr(x, "__name__", str(x)) for x in given}
    own = tuple(operand for operand in operands if _name(*operand) in names)
    if own and _changes_an_array(own):
        listed = sorted({str(dtype) for dtype, _ in own})
        problem = f"Types {listed} do not mix under strict dtype promotion."
        raise ValueError(located(problem, "Convert one of them with .astype(...)."))


def _name(dtype: DType, weak: bool) -> str:
    return _weak_name(dtype) if weak else str(dtype)


@functools.cache
def _promote(operands: tuple[tuple[DType, bool], ...], x64: bool) -> tuple[DType, bool]:
    dtypes = {dtype for dtype, _ in operands}
    all_weak = all(weak for _, weak in operands)
    if len(dtypes) == 1:
        return operands[0][0], all_weak
    if KEYS & dtypes:
        problem = "A random key cannot be combined with numbers, or with another generator's."
        raise TypeError(located(problem))
    name = _join({_name(dtype, weak and not all_weak) for dtype, weak in operands})
    result = _WEAK[name] if name in _WEAK else np.dtype(name)
    if not x64 and (name in _WEAK or not dtypes & _DEFAULT_WIDTH.keys()):
        result = _DEFAULT_WIDTH.get(result, result)
    return result, all_weak or name in _WEAK


if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name):
        if name != "bfloat16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return numpy_dtype(name)

"""NumPy-style arithmetic on arrays and Python scalars: promotion, then a primitive.

Also attaches these as the operators of `Array`.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.callers import callers_arguments
from functrace.core.conversion import (
    as_array,
    dtype_and_weakness,
    from_numpy,
    is_array_like,
    is_python_scalar,
    scalar,
)
from functrace.core.dtypes import BOOL, COMPLEX, INTEGER, NARROW_INTEGERS, DType
from functrace.core.errors import ShapeError, located, warn
from functrace.core.replay import replayed
from functrace.core.settings import config
from functrace.core.tracing import Tracer
from functrace.core.types import ArrayType
from functrace.primitives import elementary
from functrace.primitives import pointwise as ops
from functrace.primitives.movement import full
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.replicas import varying_like
from functrace.primitives.wide_keys import words_of

Binary = Callable[[Any, Any], Array]


def cast(x: Any, dtype: DType, weak: bool = False) -> Array:
    """An array, NumPy array or Python scalar as this type, rounded once from its own precision."""
    if is_python_scalar(x):
        lossy = isinstance(x, complex) and dtype not in COMPLEX
        truncates = isinstance(x, float) and (dtype in INTEGER or dtype in NARROW_INTEGERS)
        if not lossy and not truncates:
            return scalar(x, dtype, weak)
        x = scalar(x, dtypes.complex128 if lossy else dtypes.float64)
    elif isinstance(x, (np.ndarray, np.generic)):
        own = dtypes.resolve(x.dtype.newbyteorder("="))
        x = from_numpy(x, dtype if dtype in dtypes.INEXACT and own not in COMPLEX else own)
    x = as_array(x)
    if x.dtype in COMPLEX and dtype in dtypes.REAL:
        message = "Converting complex values to a real type discards the imaginary part."
        warnings.warn(located(message), np.exceptions.ComplexWarning, stacklevel=4)
    return converted(x, dtype, weak)


def promote(
    *operands: Any, to: Callable[[DType], DType] | None = None, broadcast: bool = False
) -> list[Array]:
    """The operands as arrays of their common type, which `to` may widen further.

    Those that are to `broadcast` against each other are subject to `numpy_rank_promotion`.
    """
    dtype, weak = dtypes.promote(*[dtype_and_weakness(x) for x in operands])
    dtype = to(dtype) if to else dtype
    if broadcast and config.numpy_rank_promotion != "allow":
        _check_ranks(operands)
    # A weak operand of the right type needs no conversion: the result is strong if any is.
    return [
        x if isinstance(x, Array) and x.type.dtype == dtype else cast(x, dtype, weak)
        for x in operands
    ]


def _shapes(values: Sequence[Any]) -> list[tuple[int, ...]]:
    return [x.shape for x in values if isinstance(x, (Array, np.ndarray)) and x.ndim]


def _check_ranks(operands: tuple[Any, ...]) -> None:
    shapes = _shapes(operands)
    if len(set(map(len, shapes))) > 1 and set(shapes).issubset(_shapes(callers_arguments())):
        problem = f"Operands of shapes {shapes} differ in rank (numpy_rank_promotion)."
        if config.numpy_rank_promotion == "raise":
            raise ShapeError(located(problem))
        warn(UserWarning, problem)


def to_number(dtype: DType) -> DType:
    """Booleans count as integers."""
    return dtypes.default_int() if dtype in BOOL else dtype


def is_wide_scalar(type: ArrayType) -> bool:
    """Whether this is the type in which a Python float or complex crosses into a trace."""
    return type.weak_type and not type.ndim and dtypes.canonicalize(type.dtype) != type.dtype


def narrowed(x: Array) -> Array:
    """How the user sees a traced Python scalar: at the default width until it meets a wider."""
    if not is_wide_scalar(x.type):
        return x
    result = converted(x, dtypes.canonicalize(x.dtype), weak=True)
    if isinstance(result, Tracer):
        result.wide = x
    return result


def add(x: Any, y: Any) -> Array:
    x, y = promote(x, y, broadcast=True)
    return ops.or_(x, y) if x.dtype in BOOL else ops.add(x, y)


def subtract(x: Any, y: Any) -> Array:
    return ops.sub(*promote(x, y, broadcast=True))


def multiply(x: Any, y: Any) -> Array:
    x, y = promote(x, y, broadcast=True)
    return ops.and_(x, y) if x.dtype in BOOL else ops.mul(x, y)


def true_divide(x: Any, y: Any) -> Array:
    return ops.div(*promote(x, y, to=dtypes.to_inexact, broadcast=True))


def _truncated_and_wrapped(x: Array, y: Array) -> tuple[Array, Array]:
    """C's remainder, and where flooring must correct it."""
    rest = ops.rem(x, y)
    return rest, (rest != 0) & ((rest < 0) != (y < 0))


def remainder(x: Any, y: Any) -> Array:
    x, y = promote(x, y, to=to_number, broadcast=True)
    if x.dtype in INTEGER:
        y = select(y == 0, like(y, 1), y)
        rest, wrapped = _truncated_and_wrapped(x, y)
        return select(wrapped, rest + y, rest)
    # Mirrored to a positive y, where adding 0.0 gives a zero the sign of y and keeps its slope.
    side = ops.sign(y)
    rest = side * ops.rem(x, y)
    return side * (rest + select(rest < 0, side * y, like(y, 0)))


@elementary.widening_halves
def _floored_quotient(x: Array, y: Array) -> Array:
    rest, wrapped = _truncated_and_wrapped(x, y)
    multiple = select(x == rest, x * 0, x - rest)  # a zero keeps the sign of x
    quotient = ops.round_(select(y == 0, x, multiple) / y)
    return select(wrapped, quotient - 1, quotient)


def floor_divide(x: Any, y: Any) -> Array:
    x, y = promote(x, y, to=to_number, broadcast=True)
    if x.dtype not in INTEGER:
        return _floored_quotient(x, y)
    quotient = ops.div(x, y)
    quotient = select(_truncated_and_wrapped(x, y)[1], quotient - 1, quotient)
    return select(y == 0, like(quotient, 0), quotient)


def divmod_(x: Any, y: Any) -> tuple[Array, Array]:
    return floor_divide(x, y), remainder(x, y)


_EXACT_IN_EVERY_FLOAT = 256


def power(x: Any, y: Any) -> Array:
    if isinstance(y, (int, np.integer)) and not isinstance(y, bool):
        (x,) = promote(x, to=to_number)
        if y < 0 and x.dtype in INTEGER:
            problem = f"An integer array cannot be raised to the negative power {y}."
            raise TypeError(located(problem, "Convert it to a floating type first."))
        if y == 0:
            return varying_like(full(x.shape, 1, x.dtype, x.weak_type), x)
        if x.dtype in INTEGER or abs(int(y)) <= 16:  # each further squaring doubles the error
            return elementary.integer_pow(x, exponent=int(y))
        y = int(y)
        if y % 2 and abs(y) > _EXACT_IN_EVERY_FLOAT:  # rounded, it might be even, and lose the sign
            return power(x, y - 1) * x if y > 0 else power(x, y + 1) / x
    small_whole = type(y) is float and y in (1.0, 2.0, 3.0, 4.0)
    x, exponent = promote(x, y, to=to_number, broadcast=True)
    if x.dtype in INTEGER:
        return elementary.integer_array_power(x, exponent)
    if small_whole:
        return elementary.integer_pow(x, exponent=int(y))
    return elementary.pow_(x, exponent)


def _ordering(primitive: Callable[[Array, Array], Array]) -> Binary:
    def compare(x: Any, y: Any) -> Array:
        x, y = promote(x, y, broadcast=True)
        if x.dtype not in COMPLEX:
            return primitive(x, y)
        a, b = ops.real(x), ops.real(y)
        return select(a == b, primitive(ops.imag(x), ops.imag(y)), primitive(a, b))

    return compare


def _promoting(primitive: Any, to: Callable[[DType], DType] | None = None) -> Binary:
    return lambda x, y: primitive(*promote(x, y, to=to, broadcast=True))


def _equality(primitive: Any, combine: Any) -> Binary:
    def compare(x: Any, y: Any) -> Array:
        x, y = promote(x, y, broadcast=True)
        if x.dtype in dtypes.WIDE_KEYS:
            return combine(*map(primitive, words_of(x), words_of(y)))
        return primitive(x, y)

    return compare


equal, not_equal = _equality(ops.eq, ops.and_), _equality(ops.ne, ops.or_)
less, less_equal = _ordering(ops.lt), _ordering(ops.le)
greater, greater_equal = _ordering(ops.gt), _ordering(ops.ge)
bitwise_and, bitwise_or, bitwise_xor = map(_promoting, (ops.and_, ops.or_, ops.xor))
left_shift = _promoting(ops.shift_left, to_number)
right_shift = _promoting(ops.shift_right, to_number)


def absolute(x: Any) -> Array:
    x = as_array(x)
    return x if x.dtype.kind in "ub" else ops.abs_(x)


def where(condition: Any, x: Any, y: Any) -> Array:
    return select(cast(condition, dtypes.bool_), *promote(x, y))


def _in_double_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Arithmetic among traced Python scalars keeps double precision, as it would untraced."""

    def apply(*operands: Any) -> Any:
        for x in operands:
            if x.wide is None if type(x) is Tracer else not is_python_scalar(x):
                return function(*operands)
        result = function(*(x.wide if type(x) is Tracer else x for x in operands))
        return tuple(map(narrowed, result)) if isinstance(result, tuple) else narrowed(result)

    return apply


def _reflects(sequence: Any, name: str) -> bool:
    """Whether a subclass of list or tuple has a reflected operator of its own."""
    own = getattr(type(sequence), f"__r{name}__", None)
    return own not in (None, list.__rmul__, tuple.__rmul__)


def attach_operator(name: str, function: Callable[..., Any], *, reflected: bool = True) -> None:
    """Make `function` the binary operator `__name__` of Array."""

    def forward(x: Array, y: Any) -> Any:
        if isinstance(y, Array) or is_array_like(y):
            return function(x, y)
        if isinstance(y, (list, tuple)) and not _reflects(y, name):
            as_array(
                y, "The other operand"
            )  # Python would answer == by identity, and * by repeating
        return NotImplemented

    def backward(x: Array, y: Any) -> Any:
        return function(y, x) if is_array_like(y) else NotImplemented

    setattr(Array, f"__{name}__", forward)
    if reflected:
        setattr(Array, f"__r{name}__", backward)


_ARITHMETIC = {
    "add": add,
    "sub": subtract,
    "mul": multiply,
    "truediv": true_divide,
    "floordiv": replayed(floor_divide),
    "mod": replayed(remainder),
    "divmod": replayed(divmod_),
    "pow": replayed(power),
}
_BITWISE = {"and": bitwise_and, "or": bitwise_or, "xor": bitwise_xor}
_BITWISE |= {"lshift": left_shift, "rshift": right_shift}
_COMPARISONS = {"eq": equal, "ne": not_equal, "lt": less, "le": less_equal}
_COMPARISONS |= {"gt": greater, "ge": greater_equal}
for _name, _function in _ARITHMETIC.items():
    attach_operator(_name, _in_double_precision(_function))  # type: ignore[arg-type]
for _name, _binary in _BITWISE.items():
    attach_operator(_name, _binary)
for _name, _binary in _COMPARISONS.items():
    attach_operator(_name, _in_double_precision(_binary), reflected=False)
for _name, _unary in {"neg": ops.neg, "abs": absolute, "pos": lambda x: x}.items():
    setattr(Array, f"__{_name}__", _in_double_precision(_unary))  # type: ignore[arg-type]
setattr(Array, "__invert__", lambda x: ops.not_(x))  # noqa: B010

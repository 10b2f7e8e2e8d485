"""Rounding, and functions of how floating-point numbers are represented."""

import math
from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.dtypes import COMPLEX, FLOATING, HALF, INEXACT
from functrace.core.errors import located
from functrace.core.narrow_floats import finfo
from functrace.numpy._arguments import refuse_out, static_int
from functrace.numpy._elementwise import imag, inexact, rounded_once
from functrace.primitives import pointwise as ops
from functrace.primitives.exponents import scaled, split_exponent
from functrace.primitives.movement import full
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, like, select

__all__ = [
    "around", "ceil", "copysign", "floor", "frexp", "iscomplex", "isfinite", "isinf", "isnan",
    "isneginf", "isposinf", "isreal", "ldexp", "modf", "nan_to_num", "nextafter", "rint", "round",
    "signbit", "spacing", "trunc",
]  # fmt: skip


def _by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    if x.dtype in COMPLEX:
        return ops.complex_(function(ops.real(x)), function(ops.imag(x)))
    return function(x)


def _real_floats(name: str, *operands: Any) -> list[Array]:
    arrays = inexact(*operands)
    if arrays[0].dtype in COMPLEX:
        raise TypeError(located(f"{name} does not accept {arrays[0].dtype}."))
    return arrays


def floor(x: Any, /) -> Array:
    """Each element rounded down.

    The type stays the same, and the derivative is 0.

    >>> jnp.floor(jnp.array([-1.5, 1.5]))
    Array([-2.,  1.], dtype=float32)
    """
    x = as_array(x)
    return ops.floor(x) if x.dtype in INEXACT else x


def ceil(x: Any, /) -> Array:
    """Each element rounded up."""
    x = as_array(x)
    return ops.ceil(x) if x.dtype in INEXACT else x


def trunc(x: Any) -> Array:
    """Each element rounded towards zero."""
    x = as_array(x)
    return select(x < 0, ops.ceil(x), ops.floor(x)) if x.dtype in INEXACT else x


def rint(x: Any, /) -> Array:
    """Each element rounded to the nearest whole float. Ties go to the even one."""
    return _by_parts(ops.round_, *inexact(x))


def round(a: Any, decimals: int = 0, out: None = None) -> Array:
    """Each element rounded to this many decimal places. Ties go to the even digit."""
    refuse_out(out, "round")
    x, decimals = as_array(a, "`a`"), static_int(decimals, "decimals")
    unit = 10 ** abs(decimals)
    if x.dtype not in INEXACT:
        if decimals >= 0:
            return x
        if unit > dtypes.limits(x.dtype)[1]:
            return full(x.shape, 0, x.dtype)
        quotient, rest = divmod(x, unit)
        return (quotient + (rest + (quotient & 1) > unit // 2)) * unit

    @rounded_once
    def to_places(x: Array) -> Array:
        if abs(decimals) > math.log10(finfo(x.dtype).max):  # the unit itself would overflow
            return ops.stop_gradient(x if decimals > 0 else select(isfinite(x), x * 0, x))
        if decimals < 0:
            return ops.round_(x / unit) * unit
        scaled = x * unit
        return select(isfinite(scaled), ops.round_(scaled) / unit, ops.stop_gradient(x))

    return _by_parts(to_places if decimals else ops.round_, x)


around = round


def modf(x: Any, /, out: None = None) -> tuple[Array, Array]:
    """The fractional and the whole part of each element, both with its sign."""
    refuse_out(out, "modf")
    (x,) = _real_floats("modf", x)
    whole = trunc(x)
    return select(isinf(x), like(x, 0), x - whole), whole


def isnan(x: Any, /) -> Array:
    """Where an element is NaN.

    >>> jnp.isnan(jnp.array([1.0, jnp.inf, jnp.nan]))
    Array([False, False,  True], dtype=bool)
    """
    x = as_array(x)
    return x != x


def isinf(x: Any, /) -> Array:
    """Where an element, or either part of a complex one, is infinite."""
    x = ops.unnarrowed(as_array(x))
    if x.dtype in COMPLEX:
        return isinf(ops.real(x)) | isinf(ops.imag(x))
    return ops.abs_(x) == math.inf if x.dtype in FLOATING else full(x.shape, False, dtypes.bool_)


def isfinite(x: Any, /) -> Array:
    """Where an element is neither infinite nor NaN.

    >>> jnp.isfinite(jnp.array([1.0, jnp.inf, jnp.nan]))
    Array([ True, False, False], dtype=bool)
    """
    x = ops.unnarrowed(as_array(x))
    if x.dtype in COMPLEX:
        return isfinite(ops.real(x)) & isfinite(ops.imag(x))
    return ops.abs_(x) < math.inf if x.dtype in FLOATING else full(x.shape, True, dtypes.bool_)


def isposinf(x: Any, /, out: None = None) -> Array:
    """Where an element is positive infinity."""
    refuse_out(out, "isposinf")
    return ops.unnarrowed(*_real_floats("isposinf", x)) == math.inf


def isneginf(x: Any, /, out: None = None) -> Array:
    """Where an element is negative infinity."""
    refuse_out(out, "isneginf")
    return ops.unnarrowed(*_real_floats("isneginf", x)) == -math.inf


def iscomplex(x: Any) -> Array:
    """Where the imaginary part is not zero."""
    return imag(x) != 0


def isreal(x: Any) -> Array:
    """Where the imaginary part is zero."""
    return imag(x) == 0


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    """`x` with NaN and the infinities replaced: by default with 0 and the extreme finite values.

    As in JAX, and unlike in NumPy, they go in turn: an infinite `nan` is itself replaced. `nan`,
    `posinf` and `neginf` are the replacements. `copy` has no effect, as `x` never changes.
    """

    def replace(x: Array) -> Array:
        largest = float(finfo(x.dtype).max)
        result = select(x != x, cast(nan, x.dtype, x.weak_type), x)
        for value, sign in ((posinf, 1), (neginf, -1)):
            substitute = cast(sign * largest if value is None else value, x.dtype, x.weak_type)
            result = select(ops.unnarrowed(result) == sign * math.inf, substitute, result)
        return result

    x = as_array(x)
    return _by_parts(replace, x) if x.dtype in INEXACT else x


def _bits(x: Array) -> Array:
    return ops.bitcast(x, dtype=dtypes.signed_like(x.dtype))


def signbit(x: Any, /) -> Array:
    """Where the sign bit is set, as it is for -0.0."""
    return _bits(ops.unnarrowed(*_real_floats("signbit", x))) < 0


def copysign(x1: Any, x2: Any, /) -> Array:
    """The magnitude of `x1` with the sign of `x2`."""
    x, y = _real_floats("copysign", x1, x2)
    return select(signbit(x) == signbit(y), x, -x)


def nextafter(x: Any, y: Any, /) -> Array:
    """The next representable number after `x` in the direction of `y`."""
    x, y = _real_floats("nextafter", x, y)
    if x.dtype in dtypes.NARROW:
        raise TypeError(located(f"nextafter does not accept {x.dtype}."))
    bits, least = _bits(x), dtypes.limits(dtypes.signed_like(x.dtype))[0]
    from_zero = select(y < 0, like(bits, least + 1), like(bits, 1))
    stepped = select(x == 0, from_zero, select((y > x) == (x > 0), bits + 1, bits - 1))
    result = select(x == y, y, ops.bitcast(stepped, dtype=x.dtype))
    return ops.stop_gradient(select((x != x) | (y != y), like(x, math.nan), result))


def spacing(x: Any, /) -> Array:
    """The step from each element to the next representable number away from zero."""
    (x,) = _real_floats("spacing", x)
    below_zero = math.inf if x.dtype == dtypes.float16 else -math.inf  # NumPy's float16 steps up
    outwards = select(x < 0, like(x, below_zero), like(x, math.inf))
    return nextafter(x, outwards) - ops.stop_gradient(x)


def frexp(x: Any, /) -> tuple[Array, Array]:
    """A mantissa of magnitude in [0.5, 1) and an exponent, with `x = mantissa * 2**exponent`."""
    (x,) = _real_floats("frexp", x)
    if x.dtype in HALF:
        mantissa, exponent = frexp(converted(x, dtypes.float32))
        return converted(mantissa, x.dtype), exponent
    return split_exponent(x)


def ldexp(x1: Any, x2: Any, /) -> Array:
    """`x1 * 2**x2` for integers `x2`, rounded once."""
    (x,), shift = _real_floats("ldexp", x1), as_array(x2)
    if shift.dtype in INEXACT:
        raise ValueError(
            located(f"The exponent `x2` of ldexp must be an integer, not {shift.dtype}.")
        )
    if x.dtype in HALF:
        return converted(ldexp(converted(x, dtypes.float32), shift), x.dtype)
    mantissa, exponent = frexp(x)
    # Adding as floats cannot wrap round, and is exact wherever the sum matters.
    return scaled(mantissa, converted(shift, dtypes.float32) + converted(exponent, dtypes.float32))

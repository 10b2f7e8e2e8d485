"""Choosing elementwise between arrays, and comparing whole arrays."""

from typing import Any, overload

import functrace.numpy
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import ShapeError, located
from functrace.core.types import broadcast_shapes
from functrace.numpy import _reductions
from functrace.numpy._conversion import asarray
from functrace.numpy._elementwise import absolute, maximum, minimum
from functrace.numpy._floats import isfinite, isnan
from functrace.numpy._folds import fold
from functrace.primitives import operators
from functrace.primitives.movement import broadcast_to

__all__ = ["allclose", "array_equal", "array_equiv", "clip", "isclose", "select", "where"]


@overload
def where(condition: Any, x: Any, y: Any, /) -> Array: ...
@overload
def where(condition: Any, /, *, size: Any = None, fill_value: Any = None) -> tuple[Array, ...]: ...
def where(
    condition: Any, x: Any = None, y: Any = None, /, *, size: Any = None, fill_value: Any = None
) -> Any:
    """`x` where `condition` holds and `y` elsewhere. With one argument, the same as `nonzero`.

    The three arrays broadcast together. Both `x` and `y` are computed everywhere, so an infinite or
    NaN slope on the side not chosen still makes the gradient NaN: guard that side's input as well.
    `size` and `fill_value` belong to the one-argument form, which needs `size` under `jit`.

    >>> x = jnp.array([-2, 0, 3])
    >>> jnp.where(x > 0, x, 0)
    Array([0, 0, 3], dtype=int32)
    """
    if x is None and y is None:
        return functrace.numpy.nonzero(condition, size=size, fill_value=fill_value)
    if x is None or y is None:
        raise ValueError(located("where needs both `x` and `y`, or neither."))
    if size is not None or fill_value is not None:
        raise ValueError(located("`size` and `fill_value` apply only to where(condition)."))
    return operators.where(condition, x, y)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Array:
    """For each element the first choice whose condition holds, or else `default`.

    `condlist` and `choicelist` are equally long, and all their arrays broadcast together.
    """
    if len(condlist) != len(choicelist) or not len(condlist):
        problem = f"select got {len(condlist)} conditions and {len(choicelist)} choices."
        raise ValueError(located(problem, "Give as many of one as of the other, and at least one."))
    if isinstance(condlist, Array) and isinstance(choicelist, Array):
        start, rows = operators.promote(default, choicelist)
        shape = broadcast_shapes(start.shape, condlist.shape[1:], rows.shape[1:])
        step = lambda result, condition, choice: operators.where(condition, choice, result)
        start = broadcast_to(
            operators.cast(start, rows.dtype, start.weak_type and rows.weak_type), shape
        )
        return fold(step, start, condlist[::-1], rows[::-1])
    result, *choices = operators.promote(default, *choicelist)
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = operators.where(condition, choice, result)
    return result


def _within_type(bound: Any, x: Array) -> Any:
    """A Python integer beyond the type of `x` stands for its limit: it must not wrap round."""
    if type(bound) is not int or x.dtype not in dtypes.INTEGER | dtypes.NARROW_INTEGERS:
        return bound
    least, greatest = dtypes.limits(x.dtype)
    return min(max(bound, least), greatest)


def clip(arr: Any, /, min: Any = None, max: Any = None) -> Array:
    """`arr` limited to the interval from `min` to `max`. Either bound may be None.

    The bounds broadcast against `arr`; where they cross, `max` wins. A Python integer beyond an
    integer array's type stands for the type's limit, as in NumPy, whereas in JAX it wraps round.

    >>> jnp.clip(jnp.array([-5, 2, 9]), 0, 4)
    Array([0, 2, 4], dtype=int32)
    """
    x = as_array(arr, "`arr`")
    x = x if min is None else maximum(_within_type(min, x), x)
    x = x if max is None else minimum(_within_type(max, x), x)
    if x.dtype in dtypes.COMPLEX:
        raise ValueError(located("clip needs real values.", "Clip the two parts separately."))
    return x


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    """Where `|a - b| <= atol + rtol * |b|`. An infinity is close only to itself.

    The test is not symmetric: `b` is the reference. `equal_nan` makes two NaNs close.

    >>> jnp.isclose(jnp.array([100.5, 102.0]), 100.0, rtol=0.01)
    Array([ True, False], dtype=bool)
    """
    if as_array(a, "`a`").dtype in dtypes.KEYS:
        return a == b
    a, b = operators.promote(a, b, to=lambda own: own if own in dtypes.INEXACT else dtypes.float64)
    close = (absolute(a - b) <= atol + rtol * absolute(b)) & isfinite(a) & isfinite(b) | (a == b)
    return close | isnan(a) & isnan(b) if equal_nan else close


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Array:
    """Whether `|a - b| <= atol + rtol * |b|` everywhere. With `equal_nan`, NaN matches NaN."""
    return _reductions.all(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Array:
    """Whether two arrays have the same shape and elements. With `equal_nan`, NaN matches NaN."""
    a, b = asarray(a1), asarray(a2)
    if a.shape != b.shape:
        return asarray(False)
    return _reductions.all((a == b) | isnan(a) & isnan(b) if equal_nan else a == b)


def array_equiv(a1: Any, a2: Any) -> Array:
    """Whether two arrays broadcast together and then have the same elements."""
    a, b = asarray(a1), asarray(a2)
    try:
        return _reductions.all(a == b)
    except ShapeError:
        return asarray(False)

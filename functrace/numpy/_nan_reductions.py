"""Reductions that leave NaNs out. They are replaced first, so that no gradient meets one."""

import math
from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.numpy import _reductions as plain
from functrace.numpy._arguments import named
from functrace.primitives.pointwise import like, select

__all__ = [
    "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod",
    "nanstd", "nansum", "nanvar",
]  # fmt: skip


def _without_nan(a: ArrayLike, stand_in: float) -> Array:
    x = as_array(a, "`a`")
    return select(x != x, like(x, stand_in), x) if x.dtype in dtypes.INEXACT else x


def _counted(a: ArrayLike, where: Any) -> Array:
    """Which elements take part."""
    x = as_array(a, "`a`")
    return x == x if where is None else (x == x) & plain.as_mask(where)


def _describe(function: Callable[..., Array], name: str) -> Callable[..., Array]:
    return named(function, f"nan{name}", f"As `{name}`, with the NaNs left out.")


def _total(name: str, stand_in: int) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        x = _without_nan(a, stand_in)
        return getattr(plain, name)(x, axis, dtype, out, keepdims, initial, where)

    return _describe(function, name)


def _running_total(name: str, stand_in: int) -> Callable[..., Array]:
    def function(a: ArrayLike, axis: Any = None, dtype: Any = None, out: None = None) -> Array:
        return getattr(plain, name)(_without_nan(a, stand_in), axis, dtype, out)

    return _describe(function, name)


def _extremum(name: str, stand_in: float) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        best = getattr(plain, name)(_without_nan(a, stand_in), axis, out, keepdims, initial, where)
        if initial is not None or best.dtype not in dtypes.INEXACT:
            return best
        return select(_counted(a, where).any(axis, keepdims=keepdims), best, like(best, math.nan))

    return _describe(function, name)


def _extreme_position(name: str, stand_in: float) -> Callable[..., Array]:
    def function(
        a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
    ) -> Array:
        x, counted = _without_nan(a, stand_in), _counted(a, None)
        # A true infinity must win against the NaNs that it stands in for.
        winners = counted & (x == getattr(plain, name)(x, axis, keepdims=True))
        first = plain.argmax(winners, axis, out, keepdims)
        return select(counted.any(axis, keepdims=bool(keepdims)), first, like(first, -1))

    return _describe(function, f"arg{name}")


def _spread(name: str) -> Callable[..., Array]:
    def function(
        a: ArrayLike,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        ddof: int = 0,
        keepdims: bool = False,
        where: Any = None,
        mean: Any = None,
    ) -> Array:
        x, counted = _without_nan(a, 0), _counted(a, where)
        return getattr(plain, name)(x, axis, dtype, out, ddof, keepdims, where=counted, mean=mean)

    return _describe(function, name)


def nanmean(
    a: ArrayLike,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    where: Any = None,
) -> Array:
    """As `mean`, with the NaNs left out."""
    return plain.mean(_without_nan(a, 0), axis, dtype, out, keepdims, where=_counted(a, where))


nansum, nanprod = _total("sum", 0), _total("prod", 1)
nancumsum, nancumprod = _running_total("cumsum", 0), _running_total("cumprod", 1)
nanmax, nanmin = _extremum("max", -math.inf), _extremum("min", math.inf)
nanargmax, nanargmin = _extreme_position("max", -math.inf), _extreme_position("min", math.inf)
nanvar, nanstd = _spread("var"), _spread("std")

"""Statistics of a sample."""

import math
from typing import NamedTuple

import functrace.numpy as jnp
from functrace import lax
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._arguments import require_choice
from functrace.numpy._elementwise import inexact
from functrace.primitives.movement import positions

__all__ = ["mode", "rankdata", "sem"]


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _along_last(x: Array, axis: int | None) -> Array:
    return x.ravel() if axis is None else jnp.moveaxis(x, axis, -1)


def _runs(ordered: Array) -> tuple[Array, Array]:
    """For each element of sorted rows, the first and the last place of its run of equals."""
    last_axis, length = ordered.ndim - 1, ordered.shape[-1]
    place = positions(ordered.shape, last_axis)
    starts = jnp.where(ordered != jnp.roll(ordered, 1, -1), place, 0)
    ends = jnp.where(ordered != jnp.roll(ordered, -1, -1), place, length - 1)
    return lax.cummax(starts, last_axis), lax.cummin(ends, last_axis, reverse=True)


def rankdata(
    a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate"
) -> Array:
    """Ranks from 1, as floats. `method` says what tied elements get; a NaN spoils its whole row.

    It is "average", "min", "max", "dense" or "ordinal". With no `axis` the array is flattened. The
    only `nan_policy` is "propagate".
    """
    require_choice(method, "method", "average", "min", "max", "dense", "ordinal")
    require_choice(nan_policy, "nan_policy", "propagate")
    x = _along_last(jnp.asarray(a), axis)
    order = jnp.argsort(x, axis=-1)
    first, last = _runs(jnp.take_along_axis(x, order, -1))
    place = positions(x.shape, x.ndim - 1)
    if method == "dense":
        ranks = jnp.cumsum(first == place, -1).astype(float)
    else:
        low, high = {"min": (first, first), "max": (last, last), "ordinal": (place, place)}.get(
            method, (first, last)
        )
        ranks = (low + high).astype(float) / 2 + 1
    ranks = jnp.take_along_axis(ranks, jnp.argsort(order, axis=-1), -1)
    ranks = jnp.where(jnp.isnan(x).any(-1, keepdims=True), math.nan, ranks)
    return ranks if axis is None else jnp.moveaxis(ranks, -1, axis)


def mode(
    a: ArrayLike, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False
) -> ModeResult:
    """The commonest value along an axis, the least if several tie, and how often it occurs.

    The only `nan_policy` is "propagate".
    """
    require_choice(nan_policy, "nan_policy", "propagate")
    x = jnp.atleast_1d(jnp.asarray(a))
    ordered = jnp.sort(_along_last(x, axis), axis=-1)
    if ordered.shape[-1]:
        first, last = _runs(ordered)
        nan = jnp.isnan(ordered)
        counts = jnp.where(nan, nan.sum(-1, keepdims=True), last - first + 1).astype(int)
        value = jnp.take_along_axis(ordered, counts.argmax(-1, keepdims=True), -1)[..., 0]
        result = [value, counts.max(-1)]
    else:
        result = [jnp.full(ordered.shape[:-1], math.nan), jnp.zeros(ordered.shape[:-1], int)]
    if keepdims:
        result = [
            jnp.expand_dims(y, tuple(range(x.ndim)) if axis is None else axis) for y in result
        ]
    return ModeResult(*result)


def sem(
    a: ArrayLike,
    axis: int | None = 0,
    ddof: int = 1,
    nan_policy: str = "propagate",
    *,
    keepdims: bool = False,
) -> Array:
    """The standard error of the mean.

    It is the standard deviation along `axis`, with divisor n - `ddof`, over sqrt(n). `nan_policy`
    is "propagate", or "omit" to leave NaNs out.
    """
    require_choice(nan_policy, "nan_policy", "propagate", "omit")
    (x,) = inexact(a)
    kept = ~jnp.isnan(x) if nan_policy == "omit" else jnp.ones(x.shape, bool)
    deviation = jnp.std(jnp.where(kept, x, 0), axis, ddof=ddof, keepdims=keepdims, where=kept)
    count = kept.sum(axis, jnp.promote_types(deviation.dtype, jnp.float32), keepdims=keepdims)
    return deviation / jnp.sqrt(count).astype(deviation.dtype)

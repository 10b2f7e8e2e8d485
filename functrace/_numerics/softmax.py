"""Sums of exponentials: logsumexp and softmax, for `nn` and `scipy.special`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, overload

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.narrow_floats import finfo
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import Axis, normalize_axes
from functrace.numpy._elementwise import inexact
from functrace.primitives import operators, special
from functrace.primitives.elementary import exp, log, widened
from functrace.primitives.matrices import real_part
from functrace.primitives.movement import broadcast_to, reshaped
from functrace.primitives.pointwise import converted, stop_gradient
from functrace.primitives.reductions import reduced_keepdims
from functrace.transforms.autodiff.custom_rules import custom_jvp


def _rounded(result: Array, x: Array) -> Array:
    return converted(result, x.dtype) if x.dtype in dtypes.HALF else result


def _peak(x: Array, axes: Sequence[int]) -> Array:
    """The shift that prevents overflow. It cancels, so it needs no derivative."""
    return reduced_keepdims(stop_gradient(real_part(x)), "max", axes)


def _masked(x: Array, mask: ArrayLike | None, fill: float) -> Array:
    return x if mask is None else operators.where(mask, x, fill)


@custom_jvp
def _finite(x: Array) -> Array:
    """x, with the greatest float for +inf. That keeps its slope."""
    most = float(finfo(x.dtype).max)
    return operators.where(x > most, most, x)


_finite.defjvps(lambda t, *_: t)


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
    where: ArrayLike | None = None,
) -> Array: ...
@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any: ...
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """log(sum(b * exp(a))) over the elements in `where`, without overflow.

    `axis` is one axis, a tuple, or None for all; `keepdims` leaves those axes with length 1. The
    weights `b` broadcast against `a`. A negative sum gives NaN, unless `return_sign` asks for a
    pair: the logarithm of the sum's size, and its sign.

    >>> print(f"{ft.nn.logsumexp(jnp.array([1000.0, 1000.0])):.2f}")
    1000.69
    """
    a, *weights = inexact(a) if b is None else inexact(a, b)
    x = _masked(widened(a), where, -math.inf)
    counts = weights[0] != 0 if weights else None
    counted = _masked(x, counts, -math.inf)
    axes = sorted(normalize_axes(axis, counted.ndim))
    peak = _peak(counted, axes)
    if counts is not None:
        # A term of weight 0 is kept for its slope in the weight, unless it would overflow.
        room = math.floor(math.log(finfo(x.dtype).max))
        x = _masked(x, counts | (x - peak < room), -math.inf)
    plain = not return_sign and not weights and x.dtype not in dtypes.COMPLEX
    shift = operators.where(peak > -math.inf if plain else abs(peak) < math.inf, peak, 0)
    terms = exp(_finite(x) - _finite(shift) if plain else x - shift)
    weighted = terms * _masked(weights[0], where, 0) if weights else terms
    total = reduced_keepdims(weighted, "add", axes)
    shape = [n for i, n in enumerate(total.shape) if keepdims or i not in axes]
    finish = lambda result: reshaped(_rounded(result, a), shape)
    if plain:
        # The total is 0 or at least 1, so this changes only the 0, whose slope would be 0 / 0.
        return finish(log(total + float(finfo(total.dtype).eps) / 4) + peak)
    if not return_sign:
        return finish(special.log_of_total(log, total) + shift)
    size = abs(total)
    unit = total / operators.where(size == 0, 1, size)
    sign = operators.where(total == math.inf, 1, operators.where(total == -math.inf, -1, unit))
    return finish(special.log_of_total(log, size) + shift), finish(sign)


# With a rule of its own, the backward pass keeps only the result.
@functools.partial(custom_jvp, nondiff_argnums=(0,))
def _softmax(axes: Sequence[int], x: Array, mask: ArrayLike | None) -> Array:
    wide = _masked(widened(x), mask, -math.inf)
    terms = exp(wide - _peak(wide, axes))
    return _rounded(_masked(terms / reduced_keepdims(terms, "add", axes), mask, 0), x)


@_softmax.defjvp
def _softmax_jvp(axes: Sequence[int], primals: Any, tangents: Any) -> tuple[Array, Array]:
    result = _softmax(axes, *primals)
    y, t = widened(result), _masked(widened(tangents[0]), primals[1], 0)
    return result, _rounded(y * (t - reduced_keepdims(y * t, "add", axes)), result)


def _logits(x: ArrayLike, mask: ArrayLike | None) -> Array:
    (x,) = inexact(x)
    return broadcast_to(x, broadcast_shapes(x.shape, getattr(mask, "shape", ())))


def masked_softmax(x: ArrayLike, axis: Axis, mask: ArrayLike | None) -> Array:
    x = _logits(x, mask)
    return _softmax(sorted(normalize_axes(axis, x.ndim)), x, mask)


def masked_log_softmax(x: ArrayLike, axis: Axis, mask: ArrayLike | None) -> Array:
    x = _logits(x, mask)
    wide, axes = _masked(widened(x), mask, -math.inf), sorted(normalize_axes(axis, x.ndim))
    shifted = wide - _peak(wide, axes)
    total = reduced_keepdims(exp(shifted), "add", axes)
    return _rounded(_masked(shifted - log(total), mask, -math.inf), x)

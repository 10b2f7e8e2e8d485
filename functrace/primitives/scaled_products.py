"""Products and running products of floats that are right whenever the result is in range.

A partial product may overflow or vanish when the whole does not, in one order of multiplication
or another. So mantissas are multiplied and exponents added.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX, INEXACT, DType
from functrace.core.eager import ByType, specialized
from functrace.core.primitive import Primitive, tangent_rule
from functrace.core.types import ArrayType, ceil_div
from functrace.primitives import pointwise as ops
from functrace.primitives.composites import impl_from
from functrace.primitives.elementary import log2
from functrace.primitives.exponents import magnitude, scaled, split_exponent
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    flip,
    full,
    move_axis,
    permuted,
    reshaped,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import COMBINERS, cumulative, reduce, reduced, sum_over

_BLOCK = 64  # mantissas, whose product is a normal float32
_MAX_WIDENED = 6  # float32 factors, whose every partial product is a normal float64
_MAX_DRIFT = 400  # binary orders of magnitude by which a balanced running product may stray from 1

# Every private function works along the last axis.


def _wide(dtype: DType) -> DType:
    return dtypes.complex128 if dtype in COMPLEX else dtypes.float64


def _part(x: Array, start: int, stop: int) -> Array:
    return slice_axis(x, x.ndim - 1, start, stop)


def _delayed(x: Array, first: int) -> Array:
    start = full((*x.shape[:-1], 1), first, x.dtype)
    return concatenated([start, _part(x, 0, x.shape[-1] - 1)], x.ndim - 1)


def _in_blocks(x: Array) -> Array:
    count = ceil_div(x.shape[-1], _BLOCK)
    if missing := count * _BLOCK - x.shape[-1]:
        x = concatenated([x, full((*x.shape[:-1], missing), 1, x.dtype)], x.ndim - 1)
    return reshaped(x, (*x.shape[:-1], count, _BLOCK))


def _running(x: Array, op: str) -> Array:
    return cumulative(x, op=op, axis=x.ndim - 1, reverse=False)


def _split(x: Array) -> tuple[Array, Array]:
    """With exponents of a type in which their sum cannot wrap round."""
    mantissa, exponent = split_exponent(x)
    return mantissa, exponent if x.shape[-1] < 1 << 20 else converted(exponent, dtypes.int64)


def split_product(x: Array) -> tuple[Array, Array]:
    """The product along the last axis, as a normal number and the exponent that it lacks."""
    (mantissa, exponent), last = _split(x), x.ndim - 1
    total = sum_over(exponent, [last])
    if x.shape[-1] <= _BLOCK:
        return reduced(mantissa, "mul", [last]), total
    mantissa, more = split_product(reduced(_in_blocks(mantissa), "mul", [last + 1]))
    return mantissa, total + converted(more, total.dtype)


def _split_running_product(x: Array) -> tuple[Array, Array]:
    mantissa, exponent = _split(x)
    if x.shape[-1] <= _BLOCK:
        return _running(mantissa, "mul"), _running(exponent, "add")
    within = _running(_in_blocks(mantissa), "mul")
    totals = reshaped(_part(within, _BLOCK - 1, _BLOCK), within.shape[:-1])
    earlier, more = _split_running_product(_delayed(totals, 1))
    earlier, renewed = split_exponent(earlier)
    more = with_unit_axes(more + converted(renewed, more.dtype), [x.ndim])
    joined = lambda y: _part(reshaped(y, (*x.shape[:-1], math.prod(y.shape[-2:]))), 0, x.shape[-1])
    more = converted(joined(more + full(within.shape, 0, more.dtype)), exponent.dtype)
    return joined(with_unit_axes(earlier, [x.ndim]) * within), _running(exponent, "add") + more


def _is_safe_when_widened(x: Array) -> bool:
    return x.dtype != _wide(x.dtype) and x.shape[-1] <= _MAX_WIDENED


def _in_range(x: Array, *, running: bool) -> Array:
    if _is_safe_when_widened(x):
        wide = converted(x, _wide(x.dtype))
        result = _running(wide, "mul") if running else reduced(wide, "mul", [x.ndim - 1])
    else:
        split = _split_running_product if running else split_product
        mantissa, exponent = split(converted(x, dtypes.widened(x.dtype)))
        mantissa, more = split_exponent(mantissa)
        result = scaled(mantissa, exponent + converted(more, exponent.dtype))
    return converted(result, x.dtype, x.weak_type)


def _plain(x: Array | ArrayType, running: bool) -> tuple[Primitive, dict[str, Any]]:
    if running:
        return cumulative, {"op": "mul", "axis": x.ndim - 1, "reverse": False}
    return reduce, {"op": "mul", "axes": (x.ndim - 1,)}


def _evaluator(xp: Any, x: ArrayType, *, running: bool) -> Callable[[Any], Any]:
    careful = functools.partial(impl_from(_in_range), xp, running=running)
    primitive, params = _plain(x, running)
    plain = specialized(primitive.impl, np, [x], params)

    def attempt(buffer: Any) -> Any:
        try:
            with np.errstate(over="raise", under="raise"):
                return plain(buffer)
        except FloatingPointError:
            return careful(buffer)

    return attempt


def _jvp(tangents: list[Array], out: Array, x: Array, *, running: bool) -> Array:
    """The plain rules multiply runs of neighbours. In float64, with the factors rescaled so that
    the running product stays near 1, every such run is in range."""
    (primitive, params), is_safe = _plain(x, running), _is_safe_when_widened(x)
    t, x = (converted(y, _wide(x.dtype)) for y in (tangents[0], x))
    if is_safe:
        return converted(tangent_rule(primitive)([t], out, x, **params), out.dtype, out.weak_type)
    size = magnitude(ops.stop_gradient(x))
    orders = _running(select((size > 0) & (size < math.inf), log2(size), like(size, 0)), "add")
    kept = ops.minimum(ops.maximum(orders, like(orders, -_MAX_DRIFT)), like(orders, _MAX_DRIFT))
    removed = ops.round_(orders - kept)
    steps = _delayed(removed, 0) - removed
    slope = tangent_rule(primitive)([scaled(t, steps)], out, scaled(x, steps), **params)
    if not running:
        removed = reshaped(_part(removed, x.shape[-1] - 1, x.shape[-1]), out.shape)
    return converted(scaled(slope, removed), out.dtype, out.weak_type)


# The product, or the running product, of three or more inexact numbers along the last axis.
scaled_product: Primitive = Primitive(
    "scaled_product",
    infer=lambda x, *, running: x if running else x.with_shape(x.shape[:-1]),
    impl=ByType(_evaluator),
    jvp=_jvp,
    batch=lambda batched, x, *, running: scaled_product(x, running=running),
    decompose=_in_range,
)


def _needs_scaling(x: Array, op: str, count: int) -> bool:
    return op == "mul" and x.dtype in INEXACT and x.size != 0 and count not in (0, 1, 2)


def reduced_in_range(x: Array, op: str, axes: Sequence[int], start: Array | None = None) -> Array:
    """`reduced`, for the user's data. A scalar `start` counts as one more element."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not _needs_scaling(x, op, count + (start is not None)):
        total = reduced(x, op, axes)
        return total if start is None else COMBINERS[op](start, total)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = reshaped(permuted(x, (*kept, *sorted(axes))), (*(x.shape[a] for a in kept), count))
    if start is not None:
        rows = concatenated([broadcast_to(start, (*rows.shape[:-1], 1)), rows], len(kept))
    return scaled_product(rows, running=False)


def cumulative_in_range(x: Array, op: str, axis: int, reverse: bool = False) -> Array:
    """`cumulative`, for the user's data."""
    if not _needs_scaling(x, op, x.shape[axis]):
        return cumulative(x, op=op, axis=axis, reverse=reverse)
    turn = (lambda y: flip(y, axes=(axis,))) if reverse else (lambda y: y)
    return turn(move_axis(scaled_product(move_axis(turn(x), axis, -1), running=True), -1, axis))

"""Means, mean squares and Euclidean norms, which are right whenever the result is in range.

The sum inside one may overflow, and under a root it may vanish, when the result does neither.
Every form here reads its operand once, so it fuses as a plain sum does.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import COMPLEX
from functrace.core.eager import ByType, specialized
from functrace.core.errors import NotLinearError, located
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType
from functrace.primitives import pointwise as ops
from functrace.primitives.composites import impl_from
from functrace.primitives.elementary import sqrt
from functrace.primitives.exponents import magnitude
from functrace.primitives.movement import (
    Axes,
    align_batched,
    batch_all,
    broadcast_to,
    shifted,
    with_unit_axes,
)
from functrace.primitives.operators import cast, where
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduce, reduced_keepdims, sum_over

# Times this or over it, the square of any float64 that is too small or too great comes into range.
_RESCALING = 2.0**600


def _total(terms: Sequence[Array], axes: Axes, power: int = 1) -> Array:
    return functools.reduce(ops.add, [sum_over(x if power == 1 else x * x, axes) for x in terms])


def _least_exact_sum(dtype: dtypes.DType) -> float:
    """Beside a sum this great, what the squares lose by underflow is lost in rounding."""
    return float(np.finfo(dtype).smallest_normal / np.finfo(dtype).eps)


def _root_in_range(divisor: Array, parts: Sequence[Array], axes: Axes) -> Array:
    if divisor.dtype == dtypes.float32:
        total = _total([converted(x, dtypes.float64) for x in parts], axes, 2)
        return converted(sqrt(total / converted(divisor, dtypes.float64)), divisor.dtype)
    # Three accumulators (Blue, 1978). The floor keeps slow subnormal numbers out of the last.
    plain, raised = _total(parts, axes, 2), _total([x * _RESCALING for x in parts], axes, 2)
    lowered = _total([ops.maximum(abs(x), like(x, 2.0**100)) / _RESCALING for x in parts], axes, 2)
    small, great = plain < _least_exact_sum(plain.dtype), plain == math.inf
    root = sqrt(select(small, raised, select(great, lowered, plain)) / divisor)
    return select(small, root / _RESCALING, select(great, root * _RESCALING, root))


def _in_range(divisor: Array, *parts: Array, axes: Axes, power: int, root: bool) -> Array:
    if root:
        return _root_in_range(divisor, parts, axes)
    count = sum(math.prod(x.shape[axis] for axis in axes) for x in parts)
    scale = 0.5 ** math.ceil(count.bit_length() / power)
    plain, lowered = _total(parts, axes, power), _total([x * scale for x in parts], axes, power)
    fits = abs(plain) < math.inf
    return select(fits, plain, lowered) / select(fits, divisor, divisor * scale**power)


def _moment_impl(
    xp: Any, divisor: ArrayType, *parts: ArrayType, axes: Axes, power: int, root: bool
) -> Callable[..., Any]:
    careful = functools.partial(impl_from(_in_range), xp, axes=axes, power=power, root=root)
    dtype, summed = divisor.dtype, {"op": "add", "axes": axes}
    sums = [specialized(reduce.impl, xp, [ArrayType(x.shape, dtype)], summed) for x in parts]
    least = _least_exact_sum(dtype) if root else 0

    def attempt(divisor: Any, *parts: Any) -> Any:
        terms = parts if power == 1 else [xp.multiply(x, x, dtype=dtype) for x in parts]
        total = functools.reduce(xp.add, [over(x) for over, x in zip(sums, terms)])
        if total.size:
            size = abs(total)
            low, high = (size.min(), size.max()) if size.ndim else (size, size)
            if not least <= low <= high < math.inf:
                return careful(divisor, *parts)
        return xp.sqrt(total / divisor) if root else total / divisor

    return attempt


def _moment_type(divisor: ArrayType, x: ArrayType, *_: ArrayType, axes: Axes, **__: Any) -> Any:
    return ArrayType(reduce.infer(x, op="add", axes=axes).shape, x.dtype)


def _moment_jvp(
    tangents: list[Any], out: Array, divisor: Array, *parts: Array, axes: Axes, **form: Any
) -> Array:
    moving = [(t, x) for t, x in zip(tangents[1:], parts) if t is not None]
    terms = []
    if moving and form["power"] == 1:
        terms.append(moment(divisor, *(t for t, _ in moving), axes=axes, **form))
    elif moving and form["root"]:
        # A root that overflows still has a direction, which a smaller multiple of it gives.
        count = sum(math.prod(x.shape[axis] for axis in axes) for x in parts)
        excess = select(out == math.inf, like(out, 2.0 ** count.bit_length()), like(out, 1))
        size = with_unit_axes(moment(divisor * excess * excess, *parts, axes=axes, **form), axes)
        terms.append(_total([t * (x / size) for t, x in moving], axes) / (divisor * excess))
    elif moving:
        terms.append(_total([t * x for t, x in moving], axes) / (0.5 * divisor))
    if tangents[0] is not None:
        terms.append(tangents[0] * (out / ((-2 if form["root"] else -1) * divisor)))
    return functools.reduce(ops.add, terms)


def _moment_transpose(
    t: Array, divisor: Any, *parts: Any, axes: Axes, power: int, root: bool
) -> list[Array | None]:
    if power != 1 or isinstance(divisor, Linear):
        raise NotLinearError(located("Cannot transpose a function that is not linear: see moment."))
    share = with_unit_axes(t / divisor, axes)
    return [None, *(broadcast_to(share, x.type.shape) for x in parts)]


def _moment_batch(batched: Sequence[bool], *operands: Array, axes: Axes, **form: Any) -> Array:
    divisor, *parts = batch_all(batched, operands)
    divisor = align_batched(divisor, parts[0].ndim - len(axes) - 1) if batched[0] else operands[0]
    return moment(divisor, *parts, axes=shifted(axes), **form)


# The sum over `axes` of all the parts to the `power` 1 or 2, over a divisor that broadcasts to it;
# with `root`, the square root of that. The operands are float32 or float64.
moment: Primitive = Primitive(
    "moment",
    infer=_moment_type,
    impl=ByType(_moment_impl),
    jvp=_moment_jvp,
    transpose=_moment_transpose,
    batch=_moment_batch,
    decompose=_in_range,
)


def _moment_of(
    arrays: Sequence[Array], axes: Sequence[int], divisor: Any, power: int, root: bool = False
) -> Array:
    parts = [y for x in arrays for y in ((ops.real(x), ops.imag(x)) if x.dtype in COMPLEX else [x])]
    dtype = dtypes.promote(*{(x.dtype, False) for x in parts})[0]
    wide = dtypes.widened(dtype)
    parts = [x if x.dtype == wide else converted(x, wide) for x in parts]
    result = moment(cast(divisor, wide), *parts, axes=tuple(sorted(axes)), power=power, root=root)
    return converted(result, dtype)


def divided_sum(x: Array, axes: Sequence[int], divisor: Any) -> Array:
    """sum(x) / divisor, for an inexact `x` and a real divisor."""
    if x.dtype in COMPLEX:
        return ops.complex_(*(divided_sum(part(x), axes, divisor) for part in (ops.real, ops.imag)))
    return _moment_of([x], axes, divisor, 1)


def mean_square(x: Array, axes: Sequence[int], divisor: Any) -> Array:
    """sum(|x|**2) / divisor."""
    return _moment_of([x], axes, divisor, 2)


def euclidean_norm(arrays: Sequence[Array], axes: Sequence[int], divisor: Any = 1) -> Array:
    """sqrt(sum(|x|**2) / divisor), over `axes` of all the arrays, whose other axes agree."""
    return _moment_of(arrays, axes, divisor, 2, root=True)


def binary_scale(x: Array, axes: Sequence[int]) -> Array:
    """A power of two near the greatest size along `axes`, which stay with length 1.

    Dividing by it is exact. It has no derivative, and both it and its reciprocal are normal.
    """
    info, x = np.finfo(x.dtype), ops.stop_gradient(x)
    size = reduced_keepdims(magnitude(x), "max", axes)
    least = float(info.smallest_normal)
    size = where(size > least, where(size < 1 / least, size, 1 / least), least)
    bits = ops.bitcast(size, dtype=dtypes.signed_like(size.dtype))
    return ops.bitcast(bits >> info.nmant << info.nmant, dtype=size.dtype)

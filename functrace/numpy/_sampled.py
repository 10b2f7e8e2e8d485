"""Calculus on sampled functions: differences, derivatives, integrals and interpolation."""

import math
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.numpy._arguments import normalize_axes, normalize_axis
from functrace.numpy._dtypes import result_type
from functrace.numpy._searching import searchsorted
from functrace.numpy._shapes import ravel
from functrace.numpy._sorting import sorting_order
from functrace.primitives.indexed import gather
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    move_axis,
    pad_axis,
    replaced,
    require_shapes,
    slice_axis,
    with_unit_axes,
)
from functrace.primitives.operators import cast, promote, where
from functrace.primitives.pointwise import like, select

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def _neighbours(x: Array, axis: int) -> tuple[Array, Array]:
    """All but the last, and all but the first."""
    length = x.shape[axis]
    return slice_axis(x, axis, 0, length - 1), slice_axis(x, axis, min(1, length), length)


def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> Array:
    """Differences of neighbours along `axis`, taken `n` times. For booleans, where they differ.

    Each is the later element less the earlier, so the axis gets shorter by `n`. `prepend` and
    `append` are scalars or arrays that are joined to its ends first.

    >>> jnp.diff(jnp.array([1, 4, 9]), prepend=0)
    Array([1, 3, 5], dtype=int32)
    """
    x = as_array(a, "`a`")
    if n < 0:
        raise ValueError(located(f"diff's order `n` cannot be negative, but is {n}."))
    if n == 0:
        return x
    axis = normalize_axis(axis, x.ndim)
    parts = promote(*(part for part in (prepend, x, append) if part is not None))
    border = replaced(x.shape, axis, 1)
    x = concatenated([part if part.ndim else broadcast_to(part, border) for part in parts], axis)
    for _ in range(n):
        earlier, later = _neighbours(x, axis)
        x = later != earlier if x.dtype in dtypes.BOOL else later - earlier
    return x


def ediff1d(
    ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None
) -> Array:
    """The differences of the flattened array, between the elements `to_begin` and `to_end`."""
    steps = diff(ravel(ary))
    parts = [
        ravel(cast(part, steps.dtype)) for part in (to_begin, steps, to_end) if part is not None
    ]
    return concatenated(parts, 0)


def _derivative(f: Array, spacing: Array, axis: int) -> Array:
    length = f.shape[axis]
    require_shapes(length >= 2, f"gradient needs two samples along axis {axis} of {f.shape}.")
    problem = f"gradient's spacing of shape {spacing.shape} does not suit {length} samples."
    require_shapes(spacing.shape in ((), (length,)), problem)
    f = move_axis(f, axis, -1)
    step = diff(spacing) if spacing.ndim else spacing
    slope = diff(f) / step
    if spacing.ndim:  # the slope over the nearer neighbour counts for more
        left, right = _neighbours(step, 0)
        middle = (slope[..., :-1] * right + slope[..., 1:] * left) / (left + right)
    else:
        middle = (f[..., 2:] - f[..., :-2]) / (2 * step)
    return move_axis(concatenated([slope[..., :1], middle, slope[..., -1:]], f.ndim - 1), -1, axis)


def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: Any = None, edge_order: int | None = None
) -> Any:
    """Central differences along each axis, one-sided at the ends. Several axes give a list.

    `varargs` is one spacing for all axes, or for each a spacing or the samples' coordinates.
    NumPy's `edge_order=2` is refused.
    """
    if edge_order not in (None, 1):
        raise NotImplementedError(located(f"gradient's edge_order={edge_order} is not supported."))
    x, *spacings = promote(f, *(varargs or [1]), to=dtypes.to_inexact)
    axes = normalize_axes(axis, x.ndim)
    spacings = spacings * len(axes) if len(spacings) == 1 else spacings
    if len(spacings) != len(axes):
        raise TypeError(located(f"gradient got {len(spacings)} spacings for {len(axes)} axes."))
    results = [_derivative(x, spacing, along) for spacing, along in zip(spacings, axes)]
    return results[0] if len(results) == 1 else results


def trapezoid(
    y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1
) -> Array:
    """The integral by the trapezoid rule, of samples at the points `x` or else `dx` apart."""
    spacing = dx if x is None else x
    dtype = dtypes.to_inexact(result_type(y, spacing))
    y, step = promote(y, spacing, to=lambda _: dtypes.widened(dtype))
    if x is not None:
        step = diff(step, axis=axis if step.ndim > 1 else 0)
    axis = normalize_axis(axis, y.ndim) - y.ndim
    if x is not None and step.ndim == 1:
        step = with_unit_axes(step, range(1, -axis))
    earlier, later = _neighbours(0.5 * y, y.ndim + axis)
    area = (step * (earlier + later)).sum(axis)
    return cast(area, dtype, area.weak_type)


def _one_period(x: Array, xp: Array, fp: Array, period: Any) -> tuple[Array, Array, Array]:
    """The same problem with `x` in the first period, and a sample beyond each end of that."""
    period = abs(cast(period, x.dtype))
    require_shapes(not period.ndim, f"interp's period must be a scalar, not {period.type}.")
    order = sorting_order([xp % period], 0)
    xp, fp = gather(xp % period, order), gather(fp, order)
    xp = concatenated([xp[-1:] - period, xp, xp[:1] + period], 0)
    return x % period, xp, concatenated([fp[-1:], fp, fp[:1]], 0)


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: Any = None,
    right: Any = None,
    period: ArrayLike | None = None,
) -> Array:
    """Linear interpolation at `x` of the values `fp` at the ascending points `xp`.

    Beyond the ends it gives `left` or `right`: a number, "extrapolate", or by default the end's own
    value. With a `period` the points wrap around, and need not be sorted.
    """
    (x, xp), (fp,) = promote(x, xp, to=dtypes.to_inexact), promote(fp, to=dtypes.to_inexact)
    problem = f"interp needs `xp` and `fp` of one nonempty axis, not {xp.shape} and {fp.shape}."
    require_shapes(xp.ndim == 1 and xp.shape == fp.shape and xp.size > 0, problem)
    if x.dtype in dtypes.COMPLEX:
        raise ValueError(located("interp needs real `x` and `xp`."))
    if any(isinstance(end, str) and end != "extrapolate" for end in (left, right)):
        raise ValueError(located("interp's `left` and `right` take no string but 'extrapolate'."))
    if period is not None:
        (x, xp, fp), left, right = _one_period(x, xp, fp, period), "extrapolate", "extrapolate"
    upper = searchsorted(xp, x, "right").clip(1, xp.size - 1)
    lower = (upper - 1).clip(0)
    x0, f0, f1 = gather(xp, lower), gather(fp, lower), gather(fp, upper)
    # Differences of halves cannot overflow.
    width, rise = 0.5 * gather(xp, upper) - 0.5 * x0, 0.5 * f1 - 0.5 * f0
    fraction = (0.5 * x - 0.5 * x0) / select(width == 0, like(width, 1), width)
    late = fraction > 0.5  # starting from the nearer sample gives back each sample exactly
    between = select(late, f1, f0) + 2 * select(late, fraction - 1, fraction) * rise
    result = where(width == 0, f0, between)
    for end, beyond, own in ((left, x < xp[0], fp[0]), (right, x > xp[-1], fp[-1])):
        if not isinstance(end, str):
            result = where(beyond, own if end is None else end, result)
    return result


def unwrap(
    p: ArrayLike, discont: ArrayLike | None = None, axis: int = -1, period: ArrayLike = 2 * math.pi
) -> Array:
    """Add multiples of `period` to remove the jumps of more than `discont`, or half a period."""
    x = as_array(p, "`p`")
    if x.dtype in dtypes.INTEGER and as_array(period).dtype in dtypes.INTEGER:
        exact = unwrap(cast(x, dtypes.float64), discont, axis, period)
        return cast(cast(exact, dtypes.int64), x.dtype)
    (x,) = promote(x, to=dtypes.to_inexact)
    if x.dtype in dtypes.COMPLEX:
        raise ValueError(located("unwrap needs real numbers."))
    axis, period = normalize_axis(axis, x.ndim), cast(period, x.dtype, x.weak_type)
    if not x.size:
        return x
    step, half = diff(x, axis=axis), period / 2
    shortest = (step + half) % period - half
    shortest = select((shortest == -half) & (step > 0), half, shortest)
    correction = where(abs(step) < (half if discont is None else discont), 0, shortest - step)
    return x + pad_axis(correction.cumsum(axis), axis, 1, 0)

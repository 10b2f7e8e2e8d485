"""Order statistics: medians, quantiles and percentiles, with or without the NaNs."""

import math
from collections.abc import Callable
from typing import Any, Protocol

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, is_python_scalar
from functrace.core.errors import located
from functrace.numpy._arguments import Named, named, normalize_axes, refuse_out
from functrace.numpy._sorting import sorting_order
from functrace.numpy._statistics import weights_along
from functrace.primitives.indexed import take_along
from functrace.primitives.movement import (
    full,
    move_axis,
    permuted,
    positions,
    reshaped,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import ceil, converted, floor, like, select
from functrace.primitives.reductions import cumulative

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]


def _linear(low: Array, high: Array, fraction: Array) -> Array:
    """Weights cannot overflow, but only the difference gives back a repeated value exactly."""
    gap = high - low
    return select(gap == 0, low + gap * fraction, low * (1 - fraction) + high * fraction)


# Each method's result, from the elements on either side and the fraction of the way between them.
_BLENDS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "linear": _linear,
    "lower": lambda low, high, fraction: low,
    "higher": lambda low, high, fraction: high,
    "nearest": lambda low, high, fraction: select(fraction <= 0.5, low, high),
    "midpoint": lambda low, high, fraction: low * 0.5 + high * 0.5,
    "inverted_cdf": lambda low, high, fraction: high,
}


def _as_rows(x: Array, axes: tuple[int, ...]) -> Array:
    """`x` with `axes` merged into one last axis."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return reshaped(permuted(x, (*kept, *axes)), (*(x.shape[axis] for axis in kept), length))


def _weighted_rank(weights: Array, q: Array) -> Array:
    """The first position by which a fraction `q` of each row's weight has been reached."""
    running = cumulative(weights, op="add", axis=weights.ndim - 1, reverse=False)[..., None, :]
    short = (running < q[:, None] * running[..., -1:]) | (running == 0)
    return converted(short.sum(-1), q.dtype)


def _quantiles(
    a: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool, weights: Any, skip_nan: bool
) -> Array:
    (x,) = promote(a, to=dtypes.to_inexact)
    if x.dtype in dtypes.COMPLEX:
        raise ValueError(located("Complex numbers have no quantiles."))
    if method not in _BLENDS or weights is not None and method != "inverted_cdf":
        problem = f"The quantile method {method!r} is unknown, or does not take weights."
        raise ValueError(located(problem, f"Use {', '.join(_BLENDS)}; only the last is weighted."))
    if is_python_scalar(q) and not 0 <= q <= whole:
        raise ValueError(located(f"`q` must be between 0 and {whole}, not {q}."))
    axes = normalize_axes(axis, x.ndim)
    rows = _as_rows(x, axes)
    last, length = rows.ndim - 1, rows.shape[-1]
    # Positions are computed in floating point, which must tell neighbours and their middle apart.
    wide = x.dtype == dtypes.float64 or length > 2**22
    dtype = dtypes.float64 if wide else dtypes.float32
    q = cast(q, dtype)
    q_shape, q = q.shape, reshaped(q, (q.size,))
    order = sorting_order([rows], last)
    # Unless NaNs are skipped, any of them spoils the result, so the positions are constants.
    count = full((*rows.shape[:-1], 1), length, dtype)
    if skip_nan:
        count = converted((rows == rows).sum(-1, keepdims=True), dtype)
    if weights is not None:
        w = _as_rows(weights_along(cast(weights, dtype), x.shape, axes), axes)
        w = take_along(w, order, last)
        rank = _weighted_rank(select(positions(w.shape, last) < count, w, like(w, 0)), q / whole)
    else:  # dividing last keeps a whole-numbered position exact
        rank = q * count / whole - 1 if method == "inverted_cdf" else q * (count - 1) / whole

    def element(position: Array) -> Array:
        index = converted(position.clip(0, count - 1), dtypes.default_int())
        return converted(take_along(rows, take_along(order, index, last), last), dtype)

    low, fraction = element(floor(rank)), rank - floor(rank)
    result = select(fraction == 0, low, _BLENDS[method](low, element(ceil(rank)), fraction))
    undefined = count == 0 if skip_nan or not length else (rows != rows).any(-1, keepdims=True)
    result = converted(select(undefined, like(result, math.nan), result), x.dtype)
    kept = [1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes]
    return reshaped(move_axis(result, last, 0), (*q_shape, *kept))


class _Quantile(Named, Protocol):
    def __call__(
        self,
        a: ArrayLike,
        q: ArrayLike,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike | None = None,
    ) -> Array: ...


def _quantile_function(name: str, whole: int, skip_nan: bool) -> _Quantile:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Any = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike | None = None,
    ) -> Array:
        refuse_out(out, name)
        return _quantiles(a, q, whole, axis, method, keepdims, weights, skip_nan)

    doc = f"""The values below which `q` parts in {whole} of the elements lie.

    {"NaNs are left out." if skip_nan else "A NaN among the elements gives NaN."}
    `q` may be an array, whose axes come first in the result. `axis` and `keepdims` are as in `sum`.
    Between two elements, `method` is "linear", "lower", "higher", "nearest" or "midpoint".
    "inverted_cdf" takes the first element by which that share is reached, and alone accepts
    `weights`. NumPy's other methods are refused, and `overwrite_input` has no effect.
    """
    return named(function, name, doc)


quantile = _quantile_function("quantile", 1, skip_nan=False)
nanquantile = _quantile_function("nanquantile", 1, skip_nan=True)
percentile = _quantile_function("percentile", 100, skip_nan=False)
nanpercentile = _quantile_function("nanpercentile", 100, skip_nan=True)


def median(
    a: ArrayLike,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element, or the mean of the middle two.

    It is taken along `axis`, or over all elements. Any NaN gives NaN.
    `overwrite_input` has no effect.
    """
    return quantile(a, 0.5, axis, out, method="midpoint", keepdims=keepdims)


def nanmedian(
    a: ArrayLike,
    axis: Any = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The median of the elements that are not NaN.

    It is taken along `axis`, or over all elements. It is NaN where all of them are NaN.
    """
    return nanquantile(a, 0.5, axis, out, method="midpoint", keepdims=keepdims)

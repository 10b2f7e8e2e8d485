"""Weighted means, covariances and histograms."""

import math
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array, is_python_scalar
from functrace.core.errors import located
from functrace.numpy._arguments import normalize_axes, static_int
from functrace.numpy._conversion import asarray
from functrace.numpy._creation import linspace
from functrace.numpy._searching import searchsorted, tally
from functrace.numpy._shapes import ravel
from functrace.primitives.elementary import sqrt, widening_halves
from functrace.primitives.moments import binary_scale, divided_sum
from functrace.primitives.movement import (
    broadcast_to,
    concatenated,
    full,
    permuted,
    require_shapes,
    reshaped,
    stacked,
    with_unit_axes,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import complex_, conj, converted, imag, like, real, select
from functrace.primitives.reductions import sum_over

__all__ = [
    "average", "corrcoef", "cov", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd",
]  # fmt: skip


def weights_along(weights: Array, shape: Sequence[int], axes: Sequence[int]) -> Array:
    """Weights for a whole array, or for just its `axes` in that order, broadcast to its shape."""
    if weights.shape == tuple(shape):
        return weights
    problem = f"`weights` of shape {weights.shape} do not suit shape {shape} and axes {axes}."
    require_shapes(weights.shape == tuple(shape[axis] for axis in axes), problem)
    ordered = permuted(weights, sorted(range(len(axes)), key=axes.__getitem__))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    return broadcast_to(with_unit_axes(ordered, others), shape)


@widening_halves
def _weighted_mean(x: Array, w: Array, *, axes: Sequence[int]) -> Array:
    w = w / converted(binary_scale(w, axes), w.dtype) / 4  # below 1, so no product overflows
    if w.dtype in dtypes.COMPLEX:
        return sum_over(x * w, axes) / sum_over(w, axes)
    return divided_sum(x * w, axes, sum_over(w, axes))


@overload
def average(
    a: ArrayLike,
    axis: Any = None,
    weights: ArrayLike | None = None,
    returned: Literal[False] = False,
    keepdims: bool = False,
) -> Array: ...
@overload
def average(
    a: ArrayLike,
    axis: Any = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Any: ...
def average(
    a: ArrayLike,
    axis: Any = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and if `returned` also the sum of the weights.

    `weights` has the shape of `a`, or that of the axes in `axis`. They are divided by their sum.
    """
    x = as_array(a, "`a`")
    axes = normalize_axes(axis, x.ndim)
    if weights is None:
        mean = x.mean(axis, keepdims=keepdims)
        total = full(mean.shape, math.prod(x.shape[i] for i in axes), mean.dtype)
    else:
        x, w = promote(x, weights, to=dtypes.to_inexact)
        w = weights_along(w, x.shape, axes)
        mean, total = _weighted_mean(x, w, axes=axes), w.sum(axis, keepdims=keepdims)
        mean = reshaped(mean, total.shape)
    return (mean, total) if returned else mean


def _variables_as_rows(x: Array, rowvar: bool) -> Array:
    require_shapes(x.ndim <= 2, f"A covariance needs data of at most two axes, not {x.shape}.")
    return reshaped(x, (1, x.size)) if x.ndim < 2 else x if rowvar else x.T


def _scaled_covariance(
    arrays: Sequence[Any], rowvar: bool, ddof: int, fweights: Any, aweights: Any, dtype: Any
) -> tuple[Array, Array, dtypes.DType]:
    """The covariance of the variables, each in a unit that keeps its squares in range; a column of
    those units; and the type that a result should have."""
    arrays = promote(*arrays, to=dtypes.to_inexact)
    x = concatenated([_variables_as_rows(array, rowvar) for array in arrays], 0)
    if dtype is not None:
        if dtypes.resolve(dtype) not in dtypes.INEXACT:
            raise ValueError(located(f"A covariance's dtype must be inexact, not {dtype}."))
        x = converted(x, dtypes.resolve(dtype))
    if fweights is not None and as_array(fweights, "`fweights`").dtype not in dtypes.INTEGER:
        raise TypeError(located("`fweights` must be integers.", "Use `aweights` for others."))
    count, wide = x.shape[1], dtypes.float32 if x.dtype in dtypes.HALF else dtypes.to_real(x.dtype)
    frequency, importance = (
        full((count,), 1, wide) if w is None else abs(weights_along(cast(w, wide), (count,), (0,)))
        for w in (fweights, aweights)
    )
    importance = importance / binary_scale(importance, [0])
    w, dtype = frequency * importance, x.dtype
    freedom = (w.sum() - ddof * ((w * importance).sum() / w.sum())).clip(0)
    x = converted(x, wide) if dtype in dtypes.HALF else x
    units = converted(binary_scale(x, [1]), x.dtype)
    centered = x / units - (x / units * w).sum(1, keepdims=True) / w.sum()
    return (centered * w) @ conj(centered).T / freedom, units, dtype


def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    dtype: Any = None,
) -> Array:
    """The covariance matrix of the variables in the rows (or else the columns) of `m` and `y`.

    `rowvar=False` takes each column as a variable and each row as an observation. The divisor is n
    - `ddof`, where `ddof` defaults to 1, or to 0 with `bias`. `fweights` says how often each
    observation was made, and `aweights` how much it matters.
    """
    ddof = (0 if bias else 1) if ddof is None else ddof
    arrays = [m] if y is None else [m, y]
    scaled, units, dtype = _scaled_covariance(arrays, rowvar, ddof, fweights, aweights, dtype)
    return converted(scaled * units * units.T, dtype).squeeze()


def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: Any = None
) -> Array:
    """Pearson's correlation coefficients of the variables, which are laid out as for `cov`.

    Each row of `x` and of `y` is a variable, or each column if `rowvar` is False.
    """
    arrays = [x] if y is None else [x, y]
    covariance, _, dtype = _scaled_covariance(arrays, rowvar, 1, None, None, dtype)
    return converted(_correlations(covariance.squeeze()), dtype)


def _correlations(covariance: Array) -> Array:
    if not covariance.ndim:
        return covariance / covariance
    deviation = sqrt(covariance.diagonal().real)
    scaled = covariance / deviation[:, None] / deviation
    if scaled.dtype in dtypes.COMPLEX:
        return complex_(real(scaled).clip(-1, 1), imag(scaled).clip(-1, 1))
    return scaled.clip(-1, 1)


def histogram_bin_edges(
    a: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None
) -> Array:
    """The edges of `bins` equal bins that span `range`, or else the data. Edges pass through.

    NumPy's rules for choosing bins, such as "auto", are refused. `weights` has no effect.
    """
    if isinstance(bins, str):
        problem = f"Choosing bins by a rule ({bins!r}) is not supported."
        raise NotImplementedError(located(problem, "Give their number or their edges."))
    (x,) = promote(a, to=dtypes.to_inexact)
    if isinstance(bins, (list, tuple)) or np.ndim(bins):
        return asarray(bins, x.dtype)
    if (count := static_int(bins, "bins")) < 1:
        raise ValueError(located(f"The number of `bins` must be positive, not {bins}."))
    if range is None:
        range = (x.min(), x.max()) if x.size else (0, 1)
    require_shapes(len(range) == 2, f"`range` must be a (low, high) pair, not {range}.")
    if all(map(is_python_scalar, range)) and not -math.inf < range[0] <= range[1] < math.inf:
        raise ValueError(located(f"`range` must be finite and ascend, but is {range}."))
    low, high = (cast(bound, x.dtype) for bound in range)
    margin = converted(low == high, x.dtype) * 0.5
    return linspace(low - margin, high + margin, count + 1, dtype=x.dtype)


def _bin_index(x: Array, edges: Array) -> Array:
    """Bins hold their lower edge, and the last its upper one too. Outliers get an index outside."""
    index = searchsorted(edges, x, "right") - 1
    return select(x == edges[-1], like(index, edges.size - 2), index)


def _histogram(
    columns: Sequence[Array], bins: Any, ranges: Any, weights: Any, density: bool | None
) -> tuple[Array, list[Array]]:
    problem = f"`bins` and `range` need one item for each of the {len(columns)} coordinates."
    require_shapes(len(bins) == len(ranges) == len(columns), problem)
    edges = list(map(histogram_bin_edges, columns, bins, ranges))
    counts = tally([e.size - 1 for e in edges], list(map(_bin_index, columns, edges)), weights)
    if density:
        counts = converted(
            counts, dtypes.promote((counts.dtype, False), (edges[0].dtype, False))[0]
        )
        counts = counts / counts.sum()
        for axis, e in enumerate(edges, 1):
            counts = counts / reshaped(e[1:] - e[:-1], (e.size - 1, *[1] * (len(edges) - axis)))
    return counts, edges


def histogram(
    a: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array]:
    """The count, total weight or `density` of the elements in each bin, and the bins' edges.

    `bins` is a count of equal bins that span `range` (by default that of the data), or their edges;
    NumPy's named rules are refused. A bin includes its lower edge, and the last also its upper one.
    Elements outside are left out. With `density` the histogram integrates to 1. Unlike in NumPy,
    the counts are floats.

    >>> jnp.histogram(jnp.array([0, 1, 1, 4]), bins=jnp.array([0, 2, 4]))[0]
    Array([3., 1.], dtype=float32)
    """
    x, *w = promote(*([a] if weights is None else [a, weights]), to=dtypes.to_inexact)
    counts, (edges,) = _histogram([x], [bins], [range], w[0] if w else None, density)
    return converted(counts, x.dtype), edges


def histogramdd(
    sample: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, list[Array]]:
    """The histogram of points that are the rows of `sample`, and the edges for each coordinate.

    `bins` is one count for all coordinates, or a count or edges for each. `range` has a (low, high)
    pair for each. `weights` and `density` are as in `histogram`.
    """
    (points,) = promote(sample, to=dtypes.to_inexact)
    require_shapes(points.ndim == 2, f"histogramdd needs `sample` of two axes: {points.shape}.")
    rank = points.shape[1]
    if weights is not None:
        points, weights = promote(points, weights)
    bins = bins if isinstance(bins, (list, tuple)) or np.ndim(bins) else [bins] * rank
    return _histogram(
        list(points.T), bins, [None] * rank if range is None else range, weights, density
    )


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array, Array]:
    """The histogram of the points (x, y), and the edges for each coordinate.

    The first axis of the counts follows `x`. The options are those of `histogramdd`, but `bins` may
    also be one vector of edges, more than two, for both coordinates.
    """
    if (isinstance(bins, (list, tuple)) or np.ndim(bins)) and len(bins) != 2:
        bins = [bins, bins]
    points = stacked([ravel(coordinate) for coordinate in promote(x, y)], 1)
    counts, (x_edges, y_edges) = histogramdd(points, bins, range, weights, density)
    return counts, x_edges, y_edges

"""Distances between points, and k-means.

Both compile themselves, since only fused code avoids the (points, centers, dimensions) array of
differences.
"""

import functools
import math
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import lax, random
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.nn._arguments import Axes, check_number, count, widened
from functrace.ops import segment_sum
from functrace.primitives.moments import binary_scale
from functrace.primitives.pointwise import converted
from functrace.transforms.control_flow.checkpoint import checkpoint
from functrace.transforms.jit.api import jit


class KMeansResult(NamedTuple):
    """`labels` holds each point's nearest center, and `inertia` sums the squared distances."""

    centers: Array
    labels: Array
    inertia: Array
    steps: Array
    converged: Array


@jit
@checkpoint
def _distances(x: Array, y: Array) -> Array:
    # The quicker-looking |x|^2 + |y|^2 - 2 x.y cancels for near points far from the origin.
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def pairwise_sq_distances(x: ArrayLike, y: ArrayLike) -> Array:
    """D[i, j] = sum((x[i] - y[j])**2), for `x` and `y` of shape (..., points, dimensions).

    It is never negative, and is exactly 0 for equal rows.
    """
    axes = Axes()
    operands, dtype = widened(
        "pairwise_sq_distances",
        axes.check(x, "x", "... rows dimensions"),
        axes.check(y, "y", "... columns dimensions"),
    )
    return converted(_distances(*operands), dtype)


def _unit(points: Array) -> Array:
    """A power of two, in which squared distances are in range. It is 1 unless they would not be."""
    size, info = binary_scale(points, [0, 1]).reshape(()), jnp.finfo(points.dtype)
    return jnp.where(abs(jnp.log2(size)) > info.maxexp // 4, size, 1)


@functools.partial(jit, static_argnames="clusters")
def _spread_out(key: Array, points: Array, clusters: int) -> Array:
    """Greedy k-means++ (Arthur and Vassilvitskii, 2007).

    A few candidates are drawn in proportion to their squared distance from the nearest center so
    far, and the one that lowers the inertia most is the next center.
    """
    fixed, trials = lax.stop_gradient(points) / _unit(points), 2 + int(math.log(clusters))

    def add(nearest: Array, key: Array) -> tuple[Array, Array]:
        weights = converted(jnp.where(jnp.isinf(nearest), 1, nearest), dtypes.float64)
        candidates = random.choice(key, len(points), (trials,), p=weights)
        options = jnp.minimum(_distances(fixed[candidates], fixed), nearest[None])
        best = options.sum(1).argmin()
        return options[best], candidates[best]

    nowhere = jnp.full(len(points), math.inf, points.dtype)
    return points[lax.scan(add, nowhere, random.split(key, clusters))[1]]


def _means(points: Array, labels: Array, centers: Array) -> Array:
    """The mean of each cluster, or its old center if it is empty."""
    # A scatter adds its terms one by one, which in float32 loses digits over many points.
    totals = segment_sum(converted(points, dtypes.float64), labels, len(centers))
    sizes = segment_sum(jnp.ones_like(labels), labels, len(centers))[:, None]
    return jnp.where(sizes > 0, converted(totals / jnp.maximum(sizes, 1), centers.dtype), centers)


@jit
def _lloyd(points: Array, start: Array, max_steps: Array, tol: Array) -> KMeansResult:
    unit = _unit(points)
    scaled = points / unit
    nearest = lambda centers: _distances(scaled, centers / unit).argmin(1)

    def step(carry: Any) -> Any:
        old, old_labels, steps, _ = carry
        centers = _means(points, old_labels, old)
        labels = nearest(centers)
        settled = (labels == old_labels).all() | (abs(centers - old) < tol).all()
        return centers, labels, steps + 1, settled

    going = lambda carry: (carry[2] < max_steps) & ~carry[3]
    first = start, nearest(start), jnp.zeros((), dtypes.int32), jnp.zeros((), bool)
    centers, labels, steps, settled = lax.while_loop(going, step, first)
    inertia = ((points - centers[labels]) ** 2).sum()
    return KMeansResult(centers, labels, inertia, steps, settled & ~jnp.isnan(inertia))


def kmeans(
    points: ArrayLike,
    clusters: int | ArrayLike,
    *,
    key: ArrayLike | None = None,
    max_steps: ArrayLike = 300,
    tol: ArrayLike = 0.0,
) -> KMeansResult:
    """Cluster the rows of `points` by Lloyd's algorithm.

    `clusters` is their number, with a `key` for a k-means++ start, or an array of starting centers.
    A step moves each center to the mean of its points, and then gives each point to the nearest
    center, the first on a tie. An empty cluster keeps its center. The run has `converged` once no
    label changes, or no coordinate of a center moves by `tol` or more.
    """
    axes = Axes()
    data = axes.check(points, "points", "points dimensions")
    check_number(max_steps, "max_steps", lambda n: n >= 0, "at least 0")
    check_number(tol, "tol", lambda t: t >= 0, "at least 0")
    counted = not isinstance(clusters, (list, tuple)) and not getattr(clusters, "ndim", 0)
    start = None if counted else axes.check(clusters, "clusters", "clusters dimensions")
    number = count(clusters if start is None else len(start), "clusters")
    (data, start), dtype = widened("kmeans", data, start)
    if counted and number > len(data):
        raise ValueError(located(f"`clusters` is {number}, but there are {len(data)} `points`."))
    if counted == (key is None):
        problem = "kmeans needs a `key` if `clusters` is a number, and only then."
        raise ValueError(located(problem, "Pass key=random.key(0), or the starting centers."))
    result = _lloyd(data, _spread_out(key, data, number) if counted else start, max_steps, tol)
    return result._replace(centers=converted(result.centers, dtype))

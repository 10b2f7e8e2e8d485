"""Reading values between the points of a grid."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import functrace.numpy as jnp
from functrace import lax, tree_util
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike
from functrace.numpy._arguments import require_choice
from functrace.primitives.movement import require_shapes
from functrace.primitives.operators import promote

_Taps = list[tuple[Array, Any]]  # the indices along one axis, and their weights


def _blend(read: Callable[[tuple[Array, ...]], Array], axes: Sequence[_Taps]) -> Array:
    """The weighted sum of `read(indices)` over every choice of one tap from each axis."""
    corners = (zip(*corner) for corner in itertools.product(*axes))
    terms = (functools.reduce(operator.mul, weights, read(at)) for at, weights in corners)
    return functools.reduce(operator.add, terms)


def _folded(index: Array, period: int, turn: int) -> Array:
    index = index % max(period, 1)
    return jnp.minimum(index, turn - index)


_EDGES: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda index, length: index,
    "nearest": lambda index, length: index.clip(0, length - 1),
    "wrap": operator.mod,
    "mirror": lambda index, length: _folded(index, 2 * length - 2, 2 * length - 2),
    "reflect": lambda index, length: _folded(index, 2 * length, 2 * length - 1),
}


def _rounded(x: Array) -> Array:
    """To the nearest integer, with halves going away from zero."""
    return x if x.dtype in dtypes.INTEGER else lax.round(x)


def map_coordinates(
    input: ArrayLike,
    coordinates: Any,
    order: int,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
) -> Array:
    """`input` at fractional indices, one array of them for each axis. `order` is 0 or 1.

    Beyond the edges, `mode` says what lies there: "constant" (`cval`), "nearest", "wrap", "mirror"
    or "reflect". The first and third are what SciPy calls "grid-constant" and "grid-wrap".
    """
    require_choice(order, "order", 0, 1)
    require_choice(mode, "mode", *_EDGES)
    values, places = jnp.asarray(input), list(map(jnp.asarray, coordinates))
    problem = f"`coordinates` has {len(places)} arrays, but `input` has {values.ndim} axes."
    require_shapes(len(places) == values.ndim, problem)

    def taps(place: Array, length: int) -> _Taps:
        below = jnp.floor(place) if order else _rounded(place)
        weights = [1 - (place - below), place - below] if order else [1]
        index = below.astype(dtypes.int32)
        return [(_EDGES[mode](index + step, length), w) for step, w in enumerate(weights)]

    def read(at: tuple[Array, ...]) -> Array:
        if mode != "constant":
            return values[at]
        inside = ((index >= 0) & (index < length) for index, length in zip(at, values.shape))
        return jnp.where(functools.reduce(operator.and_, inside), values[at], cval)

    result = _blend(read, list(map(taps, places, values.shape)))
    return (result if values.dtype in dtypes.INEXACT else _rounded(result)).astype(values.dtype)


def _cell(line: Array, x: Array) -> tuple[Array, Array, Array]:
    """The indices of the points below and above x, and how far it is from the one to the other."""
    last, falls = line.size - 1, line[-1] < line[0]
    above = jnp.searchsorted(jnp.where(falls, line[::-1], line), x).clip(min(last, 1), last)
    low, high = (jnp.where(falls, last - k, k) for k in (jnp.maximum(above - 1, 0), above))
    return low, high, (x - line[low]) / (line[high] - line[low]) if last else 0 * x


@tree_util.register_pytree_node_class
class RegularGridInterpolator:
    """A function through `values`, which lie on the grid of the monotonic vectors in `points`.

    `method` is "linear" or "nearest". Outside the grid it is `fill_value`; None extrapolates.
    """

    def __init__(
        self,
        points: Sequence[Any],
        values: Any,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: Any = jnp.nan,
    ) -> None:
        require_choice(method, "method", "linear", "nearest")
        require_choice(bounds_error, "bounds_error", False)
        self.grid, self.values = tuple(map(jnp.asarray, points)), jnp.asarray(values) * 1.0
        self.method, self.fill_value = method, fill_value
        shapes = [line.shape for line in self.grid]
        problem = f"`points` of shapes {shapes} do not fit `values` of shape {self.values.shape}."
        require_shapes(shapes == [(n,) for n in self.values.shape[: len(shapes)]], problem)

    def __call__(self, xi: Any, method: str | None = None) -> Array:
        """The values at `xi`: points along its last axis, or a tuple of their coordinates."""
        method = method or self.method
        require_choice(method, "method", "linear", "nearest")
        rank, extra = len(self.grid), self.values.ndim - len(self.grid)
        xi = jnp.stack(jnp.broadcast_arrays(*xi), -1) if isinstance(xi, tuple) else jnp.asarray(xi)
        xi = xi.reshape(-1, rank) if xi.ndim == 1 else xi
        require_shapes(xi.shape[-1:] == (rank,), f"`xi` is {xi.type}, not points of {rank} axes.")
        widened = lambda x: x.reshape(*x.shape, *[1] * extra)
        axes, outside = [], False
        for line, x in zip(self.grid, jnp.unstack(xi, axis=-1)):
            line, x = promote(line, x, to=dtypes.to_inexact)
            low, high, part = _cell(line, x)
            linear = [(low, widened(1 - part)), (high, widened(part))]
            nearest = [(jnp.where(part > 0.5, high, low), widened(jnp.where(x == x, 1, jnp.nan)))]
            axes.append(linear if method == "linear" else nearest)
            outside |= (x < line.min()) | (x > line.max())  # type: ignore[assignment]
        result = _blend(self.values.__getitem__, axes)  # type: ignore[arg-type]
        if self.fill_value is None:
            return result
        return jnp.where(widened(outside), self.fill_value, result)

    def tree_flatten(self) -> tuple[Any, str]:
        return (self.grid, self.values, self.fill_value), self.method

    @classmethod
    def tree_unflatten(cls, method: str, children: Any) -> "RegularGridInterpolator":
        self = object.__new__(cls)
        (self.grid, self.values, self.fill_value), self.method = children, method
        return self

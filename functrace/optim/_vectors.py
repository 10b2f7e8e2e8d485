"""L-BFGS and CMA-ES work on one vector. This turns parameters and their bounds into such."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrace import numpy as jnp
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import ShapeError, located
from functrace.core.tracing import Tracer
from functrace.flatten_util import ravel_pytree


class Box(NamedTuple):
    """Bounds on each element of a vector. A side that is open is infinite."""

    lower: Array
    upper: Array


def projected(x: Array, box: Box | None) -> Array:
    return x if box is None else jnp.clip(x, box.lower, box.upper)


def inner(a: Array, b: Array) -> Array:
    """A sum of products, which fuses with its neighbours as a matrix product would not."""
    return (a * b).sum(-1)


def largest(x: Array) -> Array:
    return jnp.abs(x).max()


def chosen(flag: Any, first: Any, second: Any) -> Any:
    """`where` for two pytrees and one flag."""
    return trees.map_leaves(lambda a, b: jnp.where(flag, a, b), first, second)


def floating(params: Any, name: str) -> Any:
    """`params` with float32 or float64 leaves. Integers become floats of the default width."""

    def convert(leaf: Any) -> Array:
        x = as_array(leaf, f"A leaf of {name}")
        if x.dtype in dtypes.INEXACT and x.dtype not in (dtypes.float32, dtypes.float64):
            remedy = "Use a wider type, or optimize real and imaginary parts as separate leaves."
            raise TypeError(located(f"{name} must be float32 or float64, not {x.dtype}.", remedy))
        return x.astype(x.dtype if x.dtype in dtypes.INEXACT else float)

    params = trees.map_leaves(convert, params)
    if not any(x.size for x in trees.leaves(params)):
        raise ValueError(located(f"{name} has no elements, so there is nothing to optimize."))
    return params


def as_vector(params: Any, name: str = "params") -> tuple[Array, Callable[[Array], Any]]:
    """All the elements of `params`, and the function that restores their structure."""
    return ravel_pytree(floating(params, name))


def per_leaf(value: Any, params: Any, name: str, missing: float) -> list[Any]:
    """Broadcast a prefix of `params` to each of its leaves, with `missing` in place of None.

    Values that are known come back as NumPy arrays, so that they can be checked even under jit.
    """
    leaves, tree = trees.flatten(params)
    try:
        entries = [value] if tree.is_leaf() else trees.expand_prefix(value, tree)
    except ValueError as error:
        problem = f"{name} must be a scalar or have the structure of the parameters, {tree}."
        raise ValueError(located(problem, str(error))) from None

    def spread(entry: Any, leaf: Array, path: str) -> Any:
        xp: Any = jnp if any(isinstance(x, Tracer) for x in trees.leaves(entry)) else np
        array = xp.asarray(missing if entry is None else entry, leaf.dtype)
        try:
            return xp.broadcast_to(array, leaf.shape)
        except (ValueError, TypeError):
            problem = f"{name}{path} has shape {array.shape}, which does not fit {leaf.shape}."
            raise ShapeError(located(problem)) from None

    return list(map(spread, entries, leaves, trees.leaf_paths(tree)))


def joined(leaves: list[Any], dtype: dtypes.DType) -> Array:
    """What `per_leaf` gave, as one vector."""
    return jnp.concatenate([jnp.asarray(x, x.dtype).astype(dtype).ravel() for x in leaves])


def box_for(bounds: Any, params: Any) -> Box | None:
    """Check `(lower, upper)` against floating `params`. Traced bounds cannot be compared here."""
    if bounds is None:
        return None
    pairs = isinstance(bounds, list) and all(isinstance(item, tuple) for item in bounds)
    if pairs or not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        problem = "bounds must be a tuple (lower, upper), each a scalar or like the parameters."
        raise TypeError(located(problem, "From a list of (low, high) pairs, use tuple(zip(*...))."))
    lower = per_leaf(bounds[0], params, "bounds[0]", -np.inf)
    upper = per_leaf(bounds[1], params, "bounds[1]", np.inf)
    leaves, tree = trees.flatten(params)
    for low, high, path in zip(lower, upper, trees.leaf_paths(tree)):
        known = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
        if known and (empty := ~(low <= high) | (low == np.inf) | (high == -np.inf)).any():
            found = f"the lower is {low[empty][0]:g} and the upper {high[empty][0]:g}"
            where = f" for the leaf {path}" if path else ""
            raise ValueError(located(f"bounds are crossed or empty{where}: {found}."))
    dtype = max((x.dtype for x in leaves), key=lambda dtype: dtype.itemsize)
    return Box(joined(lower, dtype), joined(upper, dtype))


def require_count(value: Any, name: str, least: int) -> None:
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(located(f"{name} must be an integer of {least} or more, not {value!r}."))

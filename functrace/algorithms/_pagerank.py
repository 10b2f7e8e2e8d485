"""PageRank on a list of edges.

It works in double precision: a hub sums its edges one by one, and may have a million of them.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import functrace.numpy as jnp
from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import ArrayLike
from functrace.core.errors import located
from functrace.lax._arguments import integer_array
from functrace.nn._arguments import Axes, check_number, count, widened
from functrace.ops import segment_sum
from functrace.primitives.indexed import gather
from functrace.primitives.pointwise import converted
from functrace.transforms.jit.api import jit

Map = Callable[[Array], Array]


def _iterate(
    matvec: Map, b: Array, *, norm: Map, damping: Array, tol: Array, limit: Array
) -> Array:
    """Solve matvec(x) = b, where x - matvec(x) shrinks x by the factor `damping` in this norm.

    The error is then at most damping / (1 - damping) times the last change.
    """

    def step(carry: Any) -> Any:
        x, _, steps = carry
        change = b - matvec(x)
        return x + change, damping * norm(change) > tol * norm(b), steps + 1

    first = b / (1 - damping), jnp.ones((), bool), jnp.zeros((), dtypes.int32)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < limit), step, first)[0]


def _usable(amounts: Array) -> Array:
    return ((amounts >= 0) & (amounts < math.inf)).all()


@jit
def _ranks(
    edges: Array, weights: Array | None, teleport: Array, damping: Array, tol: Array, limit: Array
) -> tuple[Array, list[Array]]:
    """The ranks, and whether the edges, the weights and the teleport distribution were valid."""
    nodes, (sources, targets) = len(teleport), edges.T
    weights = jnp.ones(len(edges), teleport.dtype) if weights is None else weights
    valid = [
        gather(jnp.ones(nodes, bool), edges).all(),
        _usable(weights),
        _usable(teleport) & (teleport.sum() > 0),
    ]
    wide = functools.partial(converted, dtype=dtypes.float64)
    teleport = wide(teleport) / wide(teleport).sum()
    outflow = segment_sum(wide(weights), sources, nodes)
    dangling = outflow == 0

    def matvec(ranks: Array) -> Array:
        shares = ranks / jnp.where(dangling, 1, outflow)
        followed = segment_sum(gather(shares, sources) * wide(weights), targets, nodes)
        return ranks - damping * (followed + jnp.where(dangling, ranks, 0).sum() * teleport)

    # As a linear system, so that derivatives converge too, however soon the ranks themselves do.
    iterate = functools.partial(_iterate, damping=damping, tol=tol, limit=limit)
    ranks = lax.custom_linear_solve(
        matvec,
        (1 - damping) * teleport,
        solve=functools.partial(iterate, norm=lambda x: abs(x).sum()),
        transpose_solve=functools.partial(iterate, norm=lambda x: abs(x).max()),
    )
    return jnp.where(jnp.stack(valid).all(), jnp.where(ranks < 0, 0, ranks), math.nan), valid


def pagerank(
    edges: ArrayLike,
    num_nodes: int,
    *,
    weights: ArrayLike | None = None,
    damping: ArrayLike = 0.85,
    personalization: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    max_steps: int | None = None,
) -> Array:
    """The share of its time that a random walk spends at each node.

    `edges` has a row (source, target) for each edge, and repeated edges add up. With probability
    `damping` the walk follows an edge, chosen in proportion to `weights`. Otherwise, or from a node
    with no way out, it jumps to a node chosen in proportion to `personalization`.

    The errors sum to at most `tol`, unless `max_steps` ends the iteration first. It defaults to
    1e-7, or to 1e-13 in float64. Values that are out of range raise, or give NaN when traced.
    """
    axes = Axes(nodes=count(num_nodes, "num_nodes"), ends=2)
    pairs = integer_array(axes.check(edges, "edges", "edges ends"), "`edges`")
    check_number(damping, "damping", lambda d: 0 <= d < 1, "at least 0 and below 1")
    (strengths, teleport, _), dtype = widened(
        "pagerank",
        axes.optional(weights, "weights", "edges"),
        axes.optional(personalization, "personalization", "nodes"),
        jnp.asarray(damping),
    )
    if tol is None:
        tol = 1e-13 if dtype == dtypes.float64 else 1e-7
    check_number(tol, "tol", lambda t: t > 0, "positive")
    factor, goal = (jnp.asarray(x, dtypes.float64) for x in (damping, tol))
    # The error starts below 2, so this many steps suffice even if rounding hides the convergence.
    enough = lax.stop_gradient(jnp.log(goal / 2) / jnp.log(factor)) + 1
    limit = enough if max_steps is None else count(max_steps, "max_steps", 0)
    teleport = jnp.ones(axes["nodes"], dtype) if teleport is None else teleport
    ranks, valid = _ranks(pairs, strengths, teleport, factor, goal, limit)
    problems = (
        f"`edges` must hold nodes from 0 to {axes['nodes'] - 1}, as `num_nodes` says.",
        "`weights` must be finite and not negative.",
        "`personalization` must be finite, not negative, and not all zero.",
    )
    for flag, problem in zip(valid, problems):
        if isinstance(flag, ConcreteArray) and not flag:
            raise ValueError(located(problem))
    return converted(ranks, dtype)

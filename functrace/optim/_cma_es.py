"""Active CMA-ES (Hansen, "The CMA Evolution Strategy: A Tutorial"), as `init`, `ask` and `tell`.

Samples come from a Cholesky factor of the covariance, which also stands in for its square root in
the step-size path (Krause, Arbonès and Igel, 2016). That is cheaper than eigenvectors, and is
indifferent to the scales of the coordinates.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrace import lax, random
from functrace import numpy as jnp
from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.optim._base import first_count, next_count
from functrace.optim._vectors import (
    Box,
    as_vector,
    box_for,
    chosen,
    floating,
    inner,
    joined,
    per_leaf,
    projected,
    require_count,
)
from functrace.transforms.batching.api import vmap
from functrace.transforms.jit.api import jit

__all__ = ["CMAESState", "EvolutionStrategy", "cma_es"]


class Folding(NamedTuple):
    """A smooth map of the whole space onto a box, so that the search itself needs no bounds.

    It is the identity except within `margin` of a bound. There a parabola takes over, which touches
    the bound at `margin` outside it, and beyond that everything repeats in mirror image.
    """

    limits: Box
    margin: Array

    def fold(self, x: Array) -> Array:
        (lower, upper), margin = self
        first, last = lower - margin, upper + margin
        period = 2 * (last - first)
        far = (jnp.abs(x - first) > period) & (period > 0)
        x = jnp.where(far, first + (x - first) % period, x)
        x = jnp.where(x < first, 2 * first - x, x)
        x = jnp.where(x > last, 2 * last - x, x)
        bend = lambda distance: distance * (distance / jnp.where(margin > 0, 4 * margin, 1))
        near_upper = jnp.where(x > upper - margin, upper - bend(last - x), x)
        x = jnp.where(x < lower + margin, lower + bend(x - first), near_upper)
        return projected(x, self.limits)

    def unfold(self, x: Array) -> Array:
        """The point nearest to the box that folds to `x`."""
        (lower, upper), margin = self
        straighten = lambda gap: 2 * jnp.sqrt(margin) * jnp.sqrt(gap) - margin
        near_upper = jnp.where(x > upper - margin, upper - straighten(upper - x), x)
        return jnp.where(x < lower + margin, lower + straighten(x - lower), near_upper)


class CMAESState(NamedTuple):
    """Candidates are `centre + sigma * factor @ noise[i]`, folded into the bounds if there are any.

    The largest variance in `covariance` is 1, so `sigma` is the widest spread of a coordinate.
    """

    count: Array  # type: ignore[assignment]
    best_params: Any
    best_value: Array
    centre: Array
    sigma: Array
    covariance: Array
    factor: Array
    sigma_path: Array
    covariance_path: Array
    noise: Array
    key: Array
    folding: Folding | None

    @property
    def mean(self) -> Any:
        """The centre, as parameters. For a noisy objective it is better than `best_params`."""
        return as_vector(self.best_params)[1](_folded(self, self.centre))


class EvolutionStrategy(NamedTuple):
    """Three pure functions: `init(params, key)` gives a state, `ask(state)` gives candidates, and
    `tell(state, values)` takes their values and gives the next state."""

    init: Callable[[Any, Any], CMAESState]
    ask: Callable[[CMAESState], Any]
    tell: Callable[[CMAESState, Any], CMAESState]


class _Rates(NamedTuple):
    weights: np.ndarray  # by rank: the positive ones sum to 1
    parents: float  # their effective number
    sigma_path: float
    damping: float
    covariance_path: float
    rank_one: float
    rank_many: float


def default_population(size: int) -> int:
    return 4 + int(3 * math.log(size))


def _rates(size: int, population: int) -> _Rates:
    raw = np.log((population + 1) / 2) - np.log(np.arange(1, population + 1))
    good, bad = np.maximum(raw, 0), np.minimum(raw, 0)
    parents, bad_parents = (float(w.sum() ** 2 / (w * w).sum()) for w in (good, bad))
    one = 2 / ((size + 1.3) ** 2 + parents)
    many = min(1 - one, 2 * (0.25 + parents - 2 + 1 / parents) / ((size + 2) ** 2 + parents))
    # The last of these limits on the negative weights keeps the covariance positive definite.
    push = min(1 + one / many, 1 + 2 * bad_parents / (parents + 2), (1 - one - many) / size / many)
    sigma_path = (parents + 2) / (size + parents + 3)
    damping = 1 + sigma_path + 2 * max(0, math.sqrt((parents - 1) / (size + 1)) - 1)
    covariance_path = (4 + parents / size) / (size + 4 + 2 * parents / size)
    weights = good / good.sum() - push * bad / bad.sum()
    return _Rates(weights, parents, sigma_path, damping, covariance_path, one, many)


def _folded(state: CMAESState, x: Array) -> Array:
    return x if state.folding is None else state.folding.fold(x)


def _unfolded(folding: Folding | None, x: Array) -> Array:
    return x if folding is None else folding.unfold(x)


def _widest_spread(box: Box) -> Array:
    """Wider samples would wrap round the box, and say nothing of where to go."""
    return jnp.where(box.upper > box.lower, (box.upper - box.lower) / 3, jnp.inf)


def spreads_for(sigma: Any, params: Any) -> Array:
    """The first standard deviation of each element of floating `params`."""
    leaves = per_leaf(sigma, params, "sigma", np.nan)
    for leaf in leaves:
        if isinstance(leaf, np.ndarray) and not ((leaf > 0) & (leaf < np.inf)).all():
            raise ValueError(located(f"sigma must be positive and finite, not {sigma}."))
    return joined(leaves, jnp.result_type(*trees.leaves(params)))


def first_state(
    params: Any, key: Any, spreads: Array, box: Box | None, population: int
) -> CMAESState:
    x, unravel = as_vector(params)
    x, folding, zeros = projected(x, box), None, jnp.zeros_like(x)
    # Candidates that round to the start would show nothing.
    spreads = jnp.maximum(spreads, 100 * float(jnp.finfo(x.dtype).eps) * jnp.abs(x))
    if box is not None:
        spreads = jnp.minimum(spreads, _widest_spread(box))
        folding = Folding(box, jnp.where(box.upper > box.lower, spreads / 4, 0))
    sigma, (key, draw) = spreads.max(), random.split(key)
    return CMAESState(
        count=first_count(),
        best_params=unravel(x),
        best_value=jnp.full((), jnp.inf, x.dtype),
        centre=_unfolded(folding, x),
        sigma=sigma,
        covariance=jnp.diag((spreads / sigma) ** 2),
        factor=jnp.diag(spreads / sigma),
        sigma_path=zeros,
        covariance_path=zeros,
        noise=random.normal(draw, (population, x.size), x.dtype),
        key=key,
        folding=folding,
    )


def candidates(state: CMAESState) -> Array:
    """One candidate a row."""
    return _folded(state, state.centre + state.sigma * (state.noise @ state.factor.T))


def _ranks(values: Array) -> Array:
    """Each value's place in ascending order, with NaN last and ties in order of position."""
    mine, theirs, position = values[:, None], values[None, :], jnp.arange(len(values))
    before = lambda a, b: (a < b) | jnp.isnan(b) & ~jnp.isnan(a)
    ahead = jnp.where(position < position[:, None], ~before(mine, theirs), before(theirs, mine))
    return ahead.sum(1)


def _adapted(state: CMAESState, ranks: Array) -> CMAESState:
    """The update proper: of the centre, the two paths, the covariance and the step size."""
    population, size = state.noise.shape
    rates, noise, dtype = _rates(size, population), state.noise, state.noise.dtype
    weights, steps = jnp.asarray(rates.weights, dtype)[ranks], noise @ state.factor.T
    mean_of = lambda rows: inner(rows.T, jnp.maximum(weights, 0))

    def followed(path: Array, rate: float, step: Array) -> Array:
        return (1 - rate) * path + math.sqrt(rate * (2 - rate) * rates.parents) * step

    sigma_path = followed(state.sigma_path, rates.sigma_path, mean_of(noise))
    expected_length = math.sqrt(size) * (1 - 1 / (4 * size) + 1 / (21 * size**2))
    length = jnp.sqrt(inner(sigma_path, sigma_path)) / expected_length
    filled = 1 - (1 - rates.sigma_path) ** (2 * (state.count.astype(dtype) + 1))
    # While sigma is far too small, the long path would stretch the covariance in its place.
    steady = (length < (1.4 + 2 / (size + 1)) * jnp.sqrt(filled)).astype(dtype)
    path = followed(state.covariance_path, rates.covariance_path, steady * mean_of(steps))

    lost = (1 - steady) * rates.covariance_path * (2 - rates.covariance_path)
    kept = 1 - rates.rank_one * (1 - lost) - rates.rank_many * float(rates.weights.sum())
    active = jnp.where(weights < 0, weights * size / inner(noise, noise), weights)
    scatter = (steps.T * active) @ steps
    learned = rates.rank_one * jnp.outer(path, path) + rates.rank_many / 2 * (scatter + scatter.T)
    growth = jnp.exp(jnp.minimum(1, rates.sigma_path / rates.damping * (length - 1)))
    return state._replace(
        centre=state.centre + state.sigma * mean_of(steps),
        sigma=state.sigma * growth,
        covariance=kept * state.covariance + learned,
        sigma_path=sigma_path,
        covariance_path=path,
    )


def _rescaled(state: CMAESState) -> CMAESState:
    """Keep every spread within the box and the floating-point range, and the top variance at 1."""
    limits, deviations = jnp.finfo(state.sigma.dtype), jnp.sqrt(jnp.diagonal(state.covariance))
    spreads = state.sigma * deviations
    if state.folding is not None:
        spreads = jnp.minimum(spreads, _widest_spread(state.folding.limits))
    # Far enough from underflow that the products of a factorization are normal numbers.
    least = float(limits.tiny / limits.eps)
    spreads = jnp.clip(spreads, least, float(limits.max) ** 0.75)
    scales = jnp.maximum(spreads / spreads.max(), least**0.5) / deviations
    return state._replace(
        sigma=spreads.max(),
        covariance=state.covariance * jnp.outer(scales, scales),
        covariance_path=state.covariance_path * scales,
    )


def _factored(state: CMAESState) -> CMAESState:
    """Factor the covariance, first adding to its diagonal if rounding has left it too thin."""
    variances = jnp.diagonal(state.covariance)
    least = float(jnp.finfo(variances.dtype).eps) * max(len(variances), 4)
    cholesky = lambda matrix: lax.linalg.cholesky(matrix, symmetrize_input=False)

    def too_thin(attempt: tuple[Array, Array, Array]) -> Array:
        _, factor, share = attempt
        return ~(jnp.diagonal(factor) ** 2 >= least * variances).all() & (share < 1)

    def thicken(attempt: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        covariance = state.covariance + jnp.diag(attempt[2] * variances)
        return covariance, cholesky(covariance), 4 * attempt[2]

    first = state.covariance, cholesky(state.covariance), jnp.asarray(least, variances.dtype)
    covariance, factor, _ = lax.while_loop(too_thin, thicken, first)
    return state._replace(covariance=covariance, factor=factor)


def next_state(state: CMAESState, values: Array) -> CMAESState:
    ranks, (best, unravel) = _ranks(values), as_vector(state.best_params)
    winner = jnp.argmin(ranks)
    improved = values[winner] < state.best_value
    best = jnp.where(improved, candidates(state)[winner], best)
    best_value = jnp.where(improved, values[winner], state.best_value)

    # Equal values give no order to learn from. If they are all invalid and a valid point is known,
    # look closer to that. If there has never been an order, look further.
    invalid = ~(values < jnp.inf).any()
    retreat = invalid & (best_value < jnp.inf)
    unordered = state._replace(
        centre=jnp.where(retreat, _unfolded(state.folding, best), state.centre),
        sigma=jnp.where(retreat, 0.5, jnp.where(state.sigma_path.any(), 1, 1.5)) * state.sigma,
    )
    level = invalid | (values == values[0]).all()
    bare = lambda state: state._replace(key=None, noise=None, factor=None, folding=None)
    new = chosen(level, bare(unordered), bare(_adapted(state, ranks)))
    key, draw = random.split(state.key)
    new = new._replace(
        count=next_count(state.count),
        best_params=unravel(best),
        best_value=best_value,
        noise=random.normal(draw, state.noise.shape, state.noise.dtype),
        key=key,
        folding=state.folding,
    )
    return _factored(_rescaled(new))


@jit
def _ask(state: CMAESState) -> Any:
    return vmap(as_vector(state.best_params)[1])(candidates(state))


_compiled_next_state = jit(next_state)


def _tell(state: CMAESState, values: Any) -> CMAESState:
    values = jnp.asarray(values, state.sigma.dtype)
    if values.shape != state.noise.shape[:1]:
        problem = f"values must have the shape {state.noise.shape[:1]}, one for each candidate"
        raise ShapeError(located(f"{problem}, not {values.shape}."))
    return _compiled_next_state(state, values)


def cma_es(
    sigma: Any = 1.0, population_size: int | None = None, *, bounds: Any = None
) -> EvolutionStrategy:
    """A minimizer that needs only the order of an objective's values, in which NaN comes last.

    `sigma` is the first standard deviation: a scalar or a prefix of the parameters, about a third
    of the distance to the minimum. `bounds` is as in `lbfgs`. `ask` gives a pytree like the
    parameters, with a leading axis of `population_size`: by default 4 + ⌊3 ln n⌋ for n elements.

    >>> strategy = cma_es(sigma=0.5)
    >>> state = strategy.init(jnp.zeros(2), random.key(0))
    >>> for _ in range(60):
    ...     state = strategy.tell(state, [abs(x - 1).sum() for x in strategy.ask(state)])
    >>> print(state.best_params.round(2))
    [1. 1.]
    """
    if population_size is not None:
        require_count(population_size, "population_size", 2)

    def init(params: Any, key: Any) -> CMAESState:
        params = floating(params, "params")
        spreads = spreads_for(sigma, params)
        population = population_size or default_population(spreads.size)
        return first_state(params, key, spreads, box_for(bounds, params), population)

    return EvolutionStrategy(init, _ask, _tell)

"""The tests that end an evolution, and a CMA-ES solve as one loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._cma_es import CMAESState, candidates, next_state
from functrace.optim._progress import Observer, Progress
from functrace.optim._status import RUNNING, Goal, Status, first_reason
from functrace.optim._vectors import largest


class Trend(NamedTuple):
    """What the tests need to know of earlier generations."""

    reference: Array  # a value that all those of the last `calm` generations were close to
    calm: Array
    idle: Array  # generations since the best value fell

    @classmethod
    def starting_at(cls, value: Array) -> "Trend":
        zero = jnp.zeros((), jnp.int32)
        return cls(jnp.where(jnp.isinf(value), 0, value), zero, zero)

    def after(self, values: Array, improved: Array, tol: Any) -> "Trend":
        valid, eps = jnp.isfinite(values), float(jnp.finfo(values.dtype).eps)
        tolerance = 8 * eps * jnp.abs(self.reference) if tol is None else tol
        close = valid.any() & (~valid | (jnp.abs(values - self.reference) <= tolerance)).all()
        lowest = jnp.where(valid, values, jnp.inf).min()
        return Trend(
            jnp.where(close | ~valid.any(), self.reference, lowest),
            jnp.where(close, self.calm + 1, 0),
            jnp.where(improved, 0, self.idle + 1),
        )


def default_generations(population: int, size: int) -> int:
    return min(1000 + int(150 * (size + 3) ** 2 / math.sqrt(population)), 10**7)


def spreads_of(state: CMAESState) -> Array:
    return state.sigma * jnp.sqrt(jnp.diagonal(state.covariance))


def status_of(state: CMAESState, trend: Trend, first_spreads: Array, goal: Goal) -> Array:
    """RUNNING, until the values or the candidates agree or the `goal` says to stop."""
    population, size = state.noise.shape
    patience, eps = 10 + 30 * size // population, float(jnp.finfo(state.sigma.dtype).eps)
    # Near zero, floats never run out of resolution. What was asked for gets more time.
    asked = goal.tol is not None or goal.target is not None
    negligible = first_spreads * (eps**2 if asked else eps**0.75 / 10)
    fixed = False if state.folding is None else jnp.equal(*state.folding.limits)
    level = goal.at_limit_of_precision() if goal.tol is None else Status.CONVERGED
    # In a narrow valley, rounding hides the slope long before the widest spread has no effect.
    blur = jnp.where(trend.idle >= 4 * patience, eps**0.5 * largest(state.centre), 0)
    collapsed = fixed | (spreads_of(state) <= negligible + blur + eps * jnp.abs(state.centre))
    runaway = state.sigma >= float(jnp.finfo(state.sigma.dtype).max) ** 0.7
    stopped = runaway | collapsed.all() | (state.count >= goal.max_steps)
    valid = state.best_value < jnp.inf
    return first_reason(
        ((state.best_value == -jnp.inf) | stopped & ~valid, Status.NOT_FINITE),
        (goal.is_reached(state.best_value), Status.REACHED_TARGET),
        (runaway, Status.NO_PROGRESS),
        (trend.calm >= patience, level),
        (collapsed.all(), goal.at_limit_of_precision()),
        (stopped, Status.MAX_STEPS),
    )


class Evolution(NamedTuple):
    state: CMAESState
    status: Array
    trend: Trend
    log: Any  # an observer's

    @property
    def progress(self) -> Progress:
        state = self.state
        evaluations = 1 + len(state.noise) * state.count
        return Progress(state.best_params, state.best_value, state.count, evaluations)


def evolve(
    evaluate: Callable[[Array], Array], state: CMAESState, goal: Goal, observer: Observer | None
) -> Evolution:
    """Evolve a vector until it should stop. `evaluate` gets the start, then rows of candidates."""
    first_spreads = spreads_of(state)

    def generation(old: Evolution) -> Evolution:
        values = evaluate(candidates(old.state))
        state = next_state(old.state, values)
        trend = old.trend.after(values, state.best_value < old.state.best_value, goal.tol)
        new = Evolution(state, status_of(state, trend, first_spreads, goal), trend, None)
        if observer is None:
            return new
        log, status = observer.step(old.log, new.progress, new.status)
        return new._replace(log=log, status=status)

    first = evaluate(state.best_params)
    state = state._replace(best_value=jnp.where(jnp.isnan(first), jnp.inf, first))
    trend = Trend.starting_at(first)
    start = Evolution(state, status_of(state, trend, first_spreads, goal), trend, None)
    if observer is not None:
        start = start._replace(log=observer.start(start.progress))
    return lax.while_loop(lambda now: now.status == RUNNING, generation, start)

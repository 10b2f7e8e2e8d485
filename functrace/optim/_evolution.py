"""A CMA-ES solve as one loop."""

from collections.abc import Callable
from typing import NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._cma_es import CMAESState, candidates, next_state
from functrace.optim._status import RUNNING, Goal, Status, first_reason
from functrace.optim._vectors import largest
from functrace.transforms.batching.api import vmap


class Evolution(NamedTuple):
    state: CMAESState
    status: Array
    reference: Array  # a value that all those of the last `calm` generations were close to
    calm: Array
    idle: Array  # generations since the best value fell


def evolve(evaluate: Callable[[Array], Array], state: CMAESState, goal: Goal) -> Evolution:
    """Evolve a vector until the values or the candidates agree. The start is evaluated too."""
    population, size = state.noise.shape
    patience, eps = 10 + 30 * size // population, float(jnp.finfo(state.sigma.dtype).eps)
    spreads = lambda state: state.sigma * jnp.sqrt(jnp.diagonal(state.covariance))
    # Near zero, floats never run out of resolution. What was asked for gets more time.
    asked = goal.tol is not None or goal.target is not None
    negligible = spreads(state) * (eps**2 if asked else eps**0.75 / 10)
    fixed = False if state.folding is None else jnp.equal(*state.folding.limits)
    level = goal.at_limit_of_precision() if goal.tol is None else Status.CONVERGED

    def status_of(state: CMAESState, calm: Array, idle: Array) -> Array:
        # In a narrow valley, rounding hides the slope long before the widest spread has no effect.
        blur = jnp.where(idle >= 4 * patience, eps**0.5 * largest(state.centre), 0)
        collapsed = fixed | (spreads(state) <= negligible + blur + eps * jnp.abs(state.centre))
        runaway = state.sigma >= float(jnp.finfo(state.sigma.dtype).max) ** 0.7
        stopped = runaway | collapsed.all() | (state.count >= goal.max_steps)
        valid = state.best_value < jnp.inf
        return first_reason(
            ((state.best_value == -jnp.inf) | stopped & ~valid, Status.NOT_FINITE),
            (goal.is_reached(state.best_value), Status.REACHED_TARGET),
            (runaway, Status.NO_PROGRESS),
            (calm >= patience, level),
            (collapsed.all(), goal.at_limit_of_precision()),
            (stopped, Status.MAX_STEPS),
        )

    def generation(old: Evolution) -> Evolution:
        values = vmap(evaluate)(candidates(old.state))
        state, valid = next_state(old.state, values), jnp.isfinite(values)
        tolerance = 8 * eps * jnp.abs(old.reference) if goal.tol is None else goal.tol
        close = valid.any() & (~valid | (jnp.abs(values - old.reference) <= tolerance)).all()
        calm = jnp.where(close, old.calm + 1, 0)
        lowest = jnp.where(valid, values, jnp.inf).min()
        reference = jnp.where(close | ~valid.any(), old.reference, lowest)
        idle = jnp.where(state.best_value < old.state.best_value, 0, old.idle + 1)
        return Evolution(state, status_of(state, calm, idle), reference, calm, idle)

    first, zero = evaluate(state.best_params), jnp.zeros((), jnp.int32)
    state = state._replace(best_value=jnp.where(jnp.isnan(first), jnp.inf, first))
    reference = jnp.where(jnp.isinf(first), 0, first)
    start = Evolution(state, status_of(state, zero, zero), reference, zero, zero)
    return lax.while_loop(lambda now: now.status == RUNNING, generation, start)

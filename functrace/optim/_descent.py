"""A quasi-Newton solve as one loop: choose a direction, search along it, learn from the step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._curvature import DenseInverse, RecentPairs, free_gradient, unit_scale
from functrace.optim._line_search import Point, Wolfe, line_search
from functrace.optim._progress import Progress, with_pair
from functrace.optim._status import RUNNING, Goal, Status, first_reason
from functrace.optim._vectors import Box, inner, largest, projected

_PATIENCE = 20  # iterations in a row that lower neither the value nor the gradient
_NOISE_IN_ULPS = 16


class Descent(NamedTuple):
    point: Point
    curvature: Any
    iterations: Array
    evaluations: Array
    status: Array
    lowest: tuple[Array, Array]  # value, and size of the gradient
    idle: Array
    settled: Array  # whether the last quasi-Newton step promised next to nothing
    stuck: Array
    softness: Array  # the greatest reciprocal of the curvature along recent steps
    log: Any = None  # an observer's

    @property
    def progress(self) -> Progress:
        return Progress(self.point.x, self.point.value, self.iterations, self.evaluations)


def _tolerance(goal: Goal, first_size: Array) -> Any:
    if goal.tol is not None or goal.target is not None:
        return 0 if goal.tol is None else goal.tol
    # A gradient that is small from the start says nothing about the distance to the minimum.
    return (1e-8 if first_size.dtype == jnp.float64 else 1e-5) * jnp.minimum(1, first_size / 100)


def _is_negligible(direction: Array, point: Point, first_value: Array) -> Array:
    """Whether rounding errors could explain a failure to descend along `direction`."""
    eps = float(jnp.finfo(point.x.dtype).eps)
    gain = jnp.abs(inner(point.gradient, direction))
    unseen = gain <= eps**0.5 * jnp.abs(point.value) + eps * (first_value - point.value)
    return unseen | (jnp.abs(direction) <= eps**0.5 * largest(point.x)).all()


def descend(
    evaluate: Callable[[Array], Point],
    x: Array,
    box: Box | None,
    curvature: RecentPairs | DenseInverse,
    goal: Goal,
    rules: Wolfe,
    size_of: Callable[[Array], Array] = largest,
    exhaustive: bool = False,
    observer: Any = None,
) -> Descent:
    """Minimize from `x`, until `size_of` the gradient is within the tolerance or nothing helps.

    An `exhaustive` descent has next to no tolerance.
    """
    start = evaluate(projected(x, box))
    steepness = lambda point: size_of(free_gradient(point.x, point.gradient, box))
    eps = float(jnp.finfo(x.dtype).eps)
    tolerance = _tolerance(goal, steepness(start)) * (eps**2 if exhaustive else 1)
    noise = _NOISE_IN_ULPS * eps
    level = goal.at_limit_of_precision() if goal.tol is None else Status.CONVERGED

    def status_at(point: Point, iterations: Array, stuck: Any, settled: Any) -> Array:
        return first_reason(
            (~point.is_finite(), Status.NOT_FINITE),
            (goal.is_reached(point.value), Status.REACHED_TARGET),
            (steepness(point) <= tolerance, level),
            (stuck & settled, goal.at_limit_of_precision()),
            (stuck, Status.NO_PROGRESS),
            (iterations >= goal.max_steps, Status.MAX_STEPS),
        )

    def iterate(state: Descent) -> Descent:
        old, informed = state.point, state.curvature.scale > 0
        blind_scale = unit_scale(free_gradient(old.x, old.gradient, box))
        scale = jnp.where(informed, state.curvature.scale, blind_scale)
        direction = state.curvature.direction(old.x, old.gradient, scale, box)
        # Rises that pass for rounding errors must not add up.
        low = old.value - state.lowest[0] <= noise * jnp.abs(old.value)
        allowed = jnp.where(low, jnp.asarray(noise, x.dtype), 0)
        search = line_search(evaluate, old, direction, box, rules._replace(noise=allowed))
        new, step = search.point, search.point.x - old.x
        now, iterations = (new.value, steepness(new)), state.iterations + 1
        idle = jnp.where((now[0] < state.lowest[0]) | (now[1] < state.lowest[1]), 0, state.idle + 1)
        # After one failure the estimate is cleared, so a second was along the plain gradient.
        stuck = ~informed & (largest(step) == 0) | (idle >= _PATIENCE)
        settled = jnp.where(informed, _is_negligible(direction, old, start.value), state.settled)
        # A start that is already as good as rounding allows gives no estimate, only a bracket.
        nearby = _is_negligible(search.other.step * direction, old, start.value)
        settled |= ~informed & (search.other.slope > 0) & nearby
        change = new.gradient - old.gradient
        if box is not None:  # what rests on a bound is no part of the curvature
            change = jnp.where(
                (step == 0) & ((new.x <= box.lower) | (new.x >= box.upper)), 0, change
            )
        softness = largest(step) / largest(change)
        softness = jnp.maximum(jnp.where(jnp.isfinite(softness), softness, 0), 0.9 * state.softness)
        state = Descent(
            new,
            state.curvature.after(step, change),
            iterations,
            state.evaluations + search.evaluations,
            status_at(new, iterations, stuck, settled),
            (jnp.minimum(now[0], state.lowest[0]), jnp.minimum(now[1], state.lowest[1])),
            idle,
            settled,
            stuck,
            softness,
            state.log,
        )
        if observer is None:
            return state
        log = with_pair(state.log, new.x, step, change)
        log, status = observer.step(log, state.progress, state.status)
        return state._replace(log=log, status=status)

    zero, no = jnp.zeros((), jnp.int32), jnp.asarray(False)
    status, lowest = status_at(start, zero, no, no), (start.value, steepness(start))
    state = Descent(
        start, curvature, zero, zero + 1, status, lowest, zero, no, no, jnp.zeros((), x.dtype)
    )
    if observer is not None:
        state = state._replace(log=observer.start(state.progress))
    return lax.while_loop(lambda state: state.status == RUNNING, iterate, state)

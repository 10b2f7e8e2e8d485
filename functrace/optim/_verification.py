"""Checking the point where L-BFGS stopped, and going on from it if it may not be a minimum.

A kink, or a condition number beyond the precision, stops L-BFGS just as rounding at a minimum does.
Nearby gradients tell them apart. BFGS with a whole matrix and a weak Wolfe search then gets past
both (Lewis and Overton, 2013). It succeeds only if a run from a nearby point returns to its value.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._curvature import DenseInverse, free_gradient, unit_scale
from functrace.optim._descent import Descent, descend
from functrace.optim._line_search import Point, Wolfe
from functrace.optim._progress import Log, Observer, Progress
from functrace.optim._status import Goal, Status
from functrace.optim._vectors import Box, chosen, largest, projected

MAX_DENSE = 1000  # elements
_TRIES = 4  # runs in a row that end on a kink and gain nothing
_PROBES = 8  # at two distances, in two directions, and to both sides


class Surroundings(NamedTuple):
    is_smooth: Array
    is_level: Array  # whether each element's slope is one that rounding explains
    goes_down: Array  # whether slopes too gentle to matter nearby led lower, far away
    curvatures: Array
    evaluations: Array


def _near(x: Array, distance: Array, number: Array, box: Box | None) -> Array:
    """A point in one of a series of irregular directions, which no symmetry of a problem shares."""
    places = jnp.arange(1, 1 + x.size, dtype=jnp.int32)
    scrambled = places * (places + number) * 0x61C88647  # it wraps, as in Fibonacci hashing
    return projected(x + distance * (scrambled.astype(x.dtype) * 2.0**-31), box)


def _surroundings(
    evaluate: Callable[[Array], Point], point: Point, size: Array, box: Box | None, wanted: Any
) -> Surroundings:
    """From gradients at two distances. Two directions keep an element's change from cancelling.

    `size` is that of the problem's elements, or of each. One in other units may have far to go on a
    slope that seems like nothing, so a last step follows those that have not changed.
    """
    x, eps = point.x, float(jnp.finfo(point.x.dtype).eps)
    reach, gradient = eps**0.5 * size, free_gradient(x, point.gradient, box)
    slopes, promised = abs(gradient), 1024 * eps * abs(point.value)
    is_gentle = slopes * size <= eps * abs(point.value)
    steady = lambda far: jnp.where(4 * far < eps**0.5 * slopes, gradient, 0)

    def measure(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, changes, _ = state
        distance = jnp.where(k < 4, reach, 16 * reach) * (1 - 2 * (k & 1))
        scale = unit_scale(uphill := steady(changes[1]))
        away = projected(x - (scale * uphill) * (scale * promised), box)
        probe = evaluate(jnp.where(k < _PROBES, _near(x, distance, k >> 1 & 1, box), away))
        change = abs(probe.gradient - point.gradient)
        changes = changes.at[k >> 2].max(jnp.where(jnp.isfinite(change), change, 0), mode="drop")
        return k + 1, changes, (k == _PROBES) & (probe.value < point.value - promised / 4)

    going = lambda state: wanted & (state[0] < _PROBES + steady(state[1][1]).any())
    start = jnp.zeros((), jnp.int32), jnp.zeros((2, x.size), x.dtype), jnp.asarray(False)
    count, changes, goes_down = lax.while_loop(going, measure, start)
    curvatures = changes[1] / (16 * reach) + slopes / size
    near, far, slopes = changes[0] * size, changes[1] * size, slopes * size
    # A smooth gradient changes in proportion to the distance, and at a kink it jumps.
    jumps = ((4 * near > far) | (64 * largest(near) < far)) & (
        4 * slopes > eps**0.25 * largest(far)
    )
    is_level = ((slopes <= far) | is_gentle).all() & ~goes_down
    return Surroundings(~jumps.any(), is_level, goes_down, curvatures, count)


def _overall_size(x: Array, x0: Array) -> Array:
    size = jnp.maximum(largest(x), largest(x0))
    return jnp.where(size > 0, size, 1)


def checked(
    evaluate: Callable[[Array], Point], x0: Array, end: Descent, box: Box | None, goal: Goal
) -> tuple[Descent, Array, Array]:
    """`end`, the start, and whether it should be `continued`.

    If it is in doubt but too large for that, its status no longer claims convergence.
    """
    x, x0, eps = end.point.x, projected(x0, box), float(jnp.finfo(x0.dtype).eps)
    size, claimed = _overall_size(x, x0), end.status == goal.at_limit_of_precision()
    slopes = free_gradient(x, end.point.gradient, box)
    wanted = slopes.any() & (claimed | (end.status == Status.NO_PROGRESS))
    around = _surroundings(evaluate, end.point, size, box, wanted)
    end = end._replace(evaluations=end.evaluations + around.evaluations)
    condition = largest(around.curvatures) * end.softness
    if x.size <= MAX_DENSE:
        easy = claimed & (condition < eps**-0.75) & (end.iterations < 100 + 20 * x.size)
        # Rounding along stiff directions may hide a slope along soft ones, if it matters at all.
        easy &= ~end.stuck | (largest(slopes) * size <= eps ** (1 / 3) * abs(end.point.value))
        return end, x0, wanted & ~(around.is_smooth & around.is_level & easy)
    status = jnp.where(around.is_level & (condition < 1 / eps), end.status, Status.PRECISION_LIMIT)
    status = jnp.where(around.is_smooth, status, Status.NO_PROGRESS)
    status = jnp.where(wanted & claimed & (end.stuck | around.goes_down), status, end.status)
    return end._replace(status=status), x0, jnp.asarray(False)


class _Restarts(NamedTuple):
    best: Descent
    runs: Array
    tries: Array  # how many more may gain nothing
    agreements: Array  # how many more runs have reached the best value
    confirmed: Array
    slopes_down: Array  # whether the best point is on a smooth slope


class _Resumed(NamedTuple):
    """An observer of a restart, which shows it as more iterations from the `best` so far."""

    observer: Observer
    best: Descent

    def start(self, progress: Progress) -> Log:
        return self.best.log

    def step(self, log: Log, now: Progress, status: Array) -> tuple[Log, Any]:
        old = self.best.progress
        x, value = chosen(now.fun <= old.fun, now[:2], old[:2])
        whole = Progress(x, value, old.nit + now.nit, old.nfev + now.nfev)
        return self.observer.step(log, whole, status)


def continued(
    evaluate: Callable[[Array], Point],
    end: Descent,
    x0: Array,
    doubtful: Array,
    box: Box | None,
    goal: Goal,
    observer: Observer | None,
) -> Descent:
    """Run BFGS from near the best point, again and again until that gains nothing."""
    eps, settled = float(jnp.finfo(x0.dtype).eps), goal.at_limit_of_precision()

    def restart(state: _Restarts) -> _Restarts:
        best, left = state.best, goal.max_steps - state.best.iterations
        x = best.point.x
        # Elements may be in different units, which only a start other than zero can show.
        size = jnp.where(x0 == 0, _overall_size(x, x0), jnp.maximum(abs(x), abs(x0)))
        around = _surroundings(evaluate, best.point, size, box, True)
        best = best._replace(evaluations=best.evaluations + around.evaluations)
        curvatures = around.curvatures.astype(jnp.float64)
        # BFGS soon shortens steps that are too long, but learns nothing from those that round away.
        diagonal = eps**-0.75 / jnp.where(curvatures > 0, curvatures, largest(curvatures))
        estimate = DenseInverse(jnp.diag(diagonal), diagonal.min().astype(x.dtype))
        # What rounding x may do to the value: in a smooth valley, and at a kink.
        stiffness = largest(around.curvatures * size * size)
        floor = stiffness * eps * jnp.where(around.is_smooth, eps, eps**0.5)

        # On a kink itself, the gradient need not lead down.
        start = _near(x, 16 * eps**0.5 * size, state.runs, box)
        rest = goal._replace(max_steps=jnp.minimum(left, 200 + 40 * x.size))
        weak, resumed = Wolfe(strong=False), observer and _Resumed(observer, best)
        more = descend(
            evaluate, start, box, estimate, rest, weak, exhaustive=True, observer=resumed
        )
        point, cut_short = more.point, more.status == Status.MAX_STEPS
        gain = jnp.where(point.is_finite(), best.point.value - point.value, jnp.nan)
        value = jnp.minimum(abs(point.value), abs(best.point.value))
        noise = 64 * eps * value + eps * abs(end.point.value - point.value)
        agrees = abs(gain) <= eps**0.5 * value + 256 * floor
        slope = largest(free_gradient(point.x, point.gradient, box) * size)
        level = ~more.stuck & ~cut_short | more.stuck & (slope < 64 * eps * stiffness)
        status = jnp.where((gain >= 0) | (more.iterations >= left), more.status, best.status)
        fruitful = (gain > noise) & (more.status != Status.NO_PROGRESS)
        # Runs that creep along a kink may end at one value by chance, but not several in a row.
        earlier = jnp.where(around.is_smooth & ~(gain > 0), state.agreements, 0)
        agreements = jnp.where(agrees, state.agreements + 1, earlier)
        confirmed = agreements >= jnp.where(around.is_smooth, 1, 3)
        done = confirmed & ~fruitful & (cut_short | level)
        best = best._replace(
            point=chosen(gain >= 0, point, best.point),
            iterations=best.iterations + more.iterations,
            evaluations=best.evaluations + more.evaluations,
            status=jnp.where(cut_short & done, settled, status),
            log=more.log,
        )
        tries = jnp.where(done, 0, jnp.where(fruitful, _TRIES, state.tries - 1))
        tries = jnp.where(
            (more.status != Status.REACHED_TARGET) & (more.iterations < left), tries, 0
        )
        if observer is not None:
            stopped = more.status == Status.STOPPED
            best = best._replace(status=jnp.where(stopped, Status.STOPPED, best.status))
            tries = jnp.where(stopped, 0, tries)
        return _Restarts(
            best, state.runs + 1, tries, agreements, confirmed, around.is_smooth & ~around.is_level
        )

    tries = jnp.where(doubtful, jnp.int32(_TRIES), 0)
    first = _Restarts(end, jnp.int32(0), tries, jnp.int32(0), ~doubtful, jnp.asarray(False))
    best, *_, confirmed, slopes_down = lax.while_loop(lambda state: state.tries > 0, restart, first)
    claimed = best.status == Status.CONVERGED
    gave_up = (best.status == Status.MAX_STEPS) & (best.iterations < goal.max_steps)
    status = jnp.where(claimed & ~confirmed | gave_up, Status.PRECISION_LIMIT, best.status)
    return best._replace(status=jnp.where(claimed & slopes_down, Status.NO_PROGRESS, status))

"""Checking the point where L-BFGS stopped, and going on from it if it may not be a minimum.

A kink, or a condition number beyond the precision, stops L-BFGS just as rounding at a minimum does.
Nearby gradients tell them apart. BFGS with a whole matrix and a weak Wolfe search then gets past
both (Lewis and Overton, 2013).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._curvature import DenseInverse, free_gradient
from functrace.optim._descent import Descent, descend
from functrace.optim._line_search import Point, Wolfe
from functrace.optim._progress import Log, Observer, Progress
from functrace.optim._status import Goal, Status
from functrace.optim._vectors import Box, chosen, largest, projected

MAX_DENSE = 1000  # elements
_TRIES = 4  # runs in a row that end on a kink and gain nothing
_PROBES = 8  # at two distances, in two directions, and to both sides


class Surroundings(NamedTuple):
    size: Array  # of the problem's elements
    is_smooth: Array
    is_level: Array  # whether each element's slope is one that rounding explains
    curvatures: Array


def _near(x: Array, distance: Array, number: Array, box: Box | None) -> Array:
    """A point in one of a series of irregular directions, which no symmetry of a problem shares."""
    places = jnp.arange(1, 1 + x.size, dtype=jnp.int32)
    scrambled = places * (places + number) * 0x61C88647  # it wraps, as in Fibonacci hashing
    return projected(x + distance * (scrambled.astype(x.dtype) * 2.0**-31), box)


def _surroundings(
    evaluate: Callable[[Array], Point], point: Point, size: Array, box: Box | None, wanted: Array
) -> Surroundings:
    """From gradients at two distances. Two directions keep an element's change from cancelling."""
    x, eps = point.x, float(jnp.finfo(point.x.dtype).eps)
    reach = eps**0.5 * size

    def measure(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, changes = state
        distance = jnp.where(k < 4, reach, 16 * reach) * (1 - 2 * (k & 1))
        change = abs(evaluate(_near(x, distance, k >> 1 & 1, box)).gradient - point.gradient)
        return k + 1, changes.at[k >> 2].max(jnp.where(jnp.isfinite(change), change, 0))

    start = jnp.zeros((), jnp.int32), jnp.zeros((2, x.size), x.dtype)
    near, far = lax.while_loop(lambda state: wanted & (state[0] < _PROBES), measure, start)[1]
    slopes = abs(free_gradient(x, point.gradient, box))
    # A smooth gradient changes in proportion to the distance, and at a kink it jumps.
    jumps = ((4 * near > far) | (64 * largest(near) < far)) & (
        4 * slopes > eps**0.25 * largest(far)
    )
    is_level = (slopes <= far) | (slopes * size <= eps * abs(point.value))
    curvatures = far / (16 * reach) + slopes / size
    return Surroundings(size, ~jumps.any(), is_level.all(), curvatures)


def checked(
    evaluate: Callable[[Array], Point], x0: Array, end: Descent, box: Box | None, goal: Goal
) -> tuple[Descent, Surroundings, Array]:
    """`end`, its surroundings, and whether it should be `continued`.

    If it is in doubt but too large for that, its status no longer claims convergence.
    """
    x, eps = end.point.x, float(jnp.finfo(x0.dtype).eps)
    size = jnp.maximum(largest(x), largest(projected(x0, box)))
    claimed = end.status == goal.at_limit_of_precision()
    slopes = free_gradient(x, end.point.gradient, box)
    wanted = slopes.any() & (claimed | (end.status == Status.NO_PROGRESS))
    around = _surroundings(evaluate, end.point, jnp.where(size > 0, size, 1), box, wanted)
    end = end._replace(evaluations=end.evaluations + jnp.where(wanted, _PROBES, 0))
    condition = largest(around.curvatures) * end.softness
    if x.size <= MAX_DENSE:
        easy = claimed & (condition < eps**-0.75) & (end.iterations < 100 + 20 * x.size)
        # Rounding along stiff directions may hide a slope along soft ones, if it matters at all.
        easy &= ~end.stuck | (largest(slopes) * size <= eps ** (1 / 3) * abs(end.point.value))
        return end, around, wanted & ~(around.is_smooth & around.is_level & easy)
    status = jnp.where(around.is_level & (condition < 1 / eps), end.status, Status.PRECISION_LIMIT)
    status = jnp.where(around.is_smooth, status, Status.NO_PROGRESS)
    status = jnp.where(wanted & claimed & end.stuck, status, end.status)
    return end._replace(status=status), around, jnp.asarray(False)


class _Restarts(NamedTuple):
    best: Descent
    runs: Array
    tries: Array  # how many more may gain nothing
    lost: Array  # whether the last showed that rounding hides some directions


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
    around: Surroundings,
    doubtful: Array,
    box: Box | None,
    goal: Goal,
    observer: Observer | None,
) -> Descent:
    """Run BFGS from near the best point, again and again until that gains nothing."""
    x, curvatures = end.point.x, around.curvatures.astype(jnp.float64)
    eps, settled = float(jnp.finfo(x.dtype).eps), goal.at_limit_of_precision()
    # BFGS soon shortens steps that are too long, but learns nothing from those that round away.
    diagonal = eps**-0.75 / jnp.where(curvatures > 0, curvatures, largest(curvatures))
    estimate = DenseInverse(jnp.diag(diagonal), diagonal.min().astype(x.dtype))
    # What rounding x may do to the gradient, and to the value.
    blur = largest(around.curvatures) * eps * around.size
    floor = blur * eps * around.size

    def restart(state: _Restarts) -> _Restarts:
        best, left = state.best, goal.max_steps - state.best.iterations
        # On a kink itself, the gradient need not lead down.
        start = _near(best.point.x, 16 * eps**0.5 * around.size, state.runs, box)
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
        level = more.stuck & (largest(free_gradient(point.x, point.gradient, box)) < 64 * blur)
        status = jnp.where((gain >= 0) | (more.iterations >= left), more.status, best.status)
        fruitful = (gain > noise) & (more.status != Status.NO_PROGRESS)
        confirmed = cut_short & agrees & ~fruitful
        best = best._replace(
            point=chosen(gain >= 0, point, best.point),
            iterations=best.iterations + more.iterations,
            evaluations=best.evaluations + more.evaluations,
            status=jnp.where(confirmed, settled, status),
            log=more.log,
        )
        tries = jnp.where(fruitful, _TRIES, jnp.where(level | confirmed, 0, state.tries - 1))
        tries = jnp.where((more.stuck | cut_short) & (more.iterations < left), tries, 0)
        if observer is not None:
            stopped = more.status == Status.STOPPED
            best = best._replace(status=jnp.where(stopped, Status.STOPPED, best.status))
            tries = jnp.where(stopped, 0, tries)
        return _Restarts(best, state.runs + 1, tries, level & ~agrees & (value > floor))

    tries = jnp.where(doubtful, jnp.int32(_TRIES), 0)
    first = _Restarts(end, jnp.int32(0), tries, jnp.asarray(False))
    best, _, _, lost = lax.while_loop(lambda state: state.tries > 0, restart, first)
    unconfirmed = lost & (best.status == Status.CONVERGED)
    unconfirmed |= (best.status == Status.MAX_STEPS) & (best.iterations < goal.max_steps)
    return best._replace(status=jnp.where(unconfirmed, Status.PRECISION_LIMIT, best.status))

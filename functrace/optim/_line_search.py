"""A search for a step that meets the strong Wolfe conditions, along a line bent by a box.

It brackets and then zooms (Nocedal and Wright, algorithms 3.5 and 3.6), in one loop with one call
of the objective. Every test is a ratio, so the scale of the problem does not matter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._vectors import Box, chosen, inner, projected


class Point(NamedTuple):
    x: Array
    value: Array
    gradient: Array

    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()


class Wolfe(NamedTuple):
    """What a search accepts, and how long it tries."""

    evaluations: Any = 40
    decrease: Any = 1e-4
    curvature: Any = 0.9
    # Values this close, relative to their size, are level, and slopes alone decide between them
    # (Hager and Zhang's approximate conditions).
    noise: Any = 0.0
    longest: Any = float("inf")
    growth: Any = 4.0
    narrowest: Any = 1e-5  # bracket, relative to its far end
    strong: bool = True  # or else any upward slope is flat enough


class _Trial(NamedTuple):
    step: Array
    value: Array
    slope: Array


class Search(NamedTuple):
    """`point` is the best so far, at `best.step`. A minimum lies between `best` and `other`."""

    point: Point
    best: _Trial
    other: _Trial
    next_step: Array
    evaluations: Array
    finished: Array


def _interpolated(best: _Trial, other: _Trial) -> Array:
    """The next step inside a bracket, from a cubic and a parabola through its ends."""
    width = other.step - best.step
    # In these units the cubic is -t + square t² + cube t³. Its root must not cancel or overflow.
    unit = -best.slope * width
    rise, end_slope = (other.value - best.value) / unit, other.slope * width / unit
    square, cube = 3 * rise + 2 - end_slope, end_slope - 1 - 2 * rise
    size = jnp.maximum(jnp.abs(square), 1)
    root = size * jnp.sqrt((square / size) ** 2 + 3 * (cube / size) / size)
    cubic = jnp.where(square >= 0, 1 / (square + root), (root - square) / (3 * cube))
    parabola = 0.5 / (1 + rise)
    # After a steep rise the cubic stays too far out, so Moré and Thuente average the two.
    fraction = jnp.where((rise > 0) & (parabola < cubic), (cubic + parabola) / 2, cubic)
    blind = jnp.where(best.step == 0, 0.2, 0.5)
    fraction = jnp.where(fraction > 0, jnp.clip(fraction, 0.01, 0.9), blind)
    return best.step + fraction * width


def _extrapolated(earlier: _Trial, later: _Trial, most: Array) -> Array:
    """Where the slope would reach zero, but at least twice and at most `most` times as far."""
    flattening = later.slope - earlier.slope
    root = later.step - (later.step - earlier.step) * (later.slope / flattening)
    root = jnp.where(flattening > 0, root, jnp.inf)
    return jnp.minimum(jnp.maximum(root, 2 * later.step), most * later.step)


def _inward(direction: Array, x: Array, box: Box | None) -> Array:
    """`direction`, less what leads straight out of the box from `x`."""
    if box is None:
        return direction
    return jnp.where(jnp.where(direction > 0, x >= box.upper, x <= box.lower), 0, direction)


def line_search(
    evaluate: Callable[[Array], Point],
    start: Point,
    direction: Array,
    box: Box | None,
    rules: Wolfe,
    first_step: Any = 1.0,
) -> Search:
    """Search from `start`. NaN and infinity count as too far, and `evaluate` sees only the box.

    If no step meets the conditions, the result is the lowest that decreased enough, or `start`.
    """
    number = lambda value: jnp.asarray(value, start.x.dtype)
    direction = _inward(direction, start.x, box)
    origin = _Trial(number(0), start.value, inner(start.gradient, direction))

    def attempt(search: Search) -> Search:
        step, best = search.next_step, search.best
        aim = start.x + step * direction
        point = evaluate(projected(aim, box))
        slope = inner(point.gradient, _inward(direction, aim, box))
        finite = point.is_finite() & jnp.isfinite(point.x).all()
        trial = _Trial(step, jnp.where(finite, point.value, jnp.nan), slope)

        promised = jnp.minimum(inner(start.gradient, point.x - start.x), 0)
        lower = trial.value <= jnp.minimum(start.value + rules.decrease * promised, best.value)
        level = jnp.abs(trial.value - start.value) <= rules.noise * jnp.abs(start.value)
        better = lower | level & (slope <= (2 * rules.decrease - 1) * origin.slope)
        flat = (jnp.abs(slope) if rules.strong else -slope) <= -rules.curvature * origin.slope
        if box is not None:  # the minimum may be at a bend, where the slope jumps over zero
            flat |= (slope >= 0) & (projected(aim, box) != aim).any()
        accepted = better & (flat | (slope < 0) & (step >= rules.longest))

        passed = (slope >= 0) == (search.other.step > step)
        other = chosen(better, chosen(passed, best, search.other), trial)
        new_best, bracketed = chosen(better, trial, best), other.step < jnp.inf
        further = _extrapolated(best, trial, rules.growth * number(search.evaluations + 1))
        next_step = jnp.where(bracketed, _interpolated(new_best, other), further)
        narrow = jnp.abs(other.step - new_best.step) <= rules.narrowest * other.step
        exhausted = bracketed & (narrow | (point.x == search.point.x).all())
        return Search(
            chosen(better, point, search.point),
            new_best,
            other,
            jnp.minimum(next_step, rules.longest),
            search.evaluations + 1,
            accepted | exhausted,
        )

    unknown = _Trial(number(jnp.inf), number(jnp.nan), number(jnp.nan))
    first_step = jnp.minimum(number(first_step), rules.longest)
    hopeless = ~((origin.slope < 0) & jnp.isfinite(origin.slope))
    search = Search(start, origin, unknown, first_step, jnp.zeros((), jnp.int32), hopeless)
    going = lambda search: ~search.finished & (search.evaluations < rules.evaluations)
    return lax.while_loop(going, attempt, search)

"""Schedules: functions from the number of steps taken so far to a value."""

import math
from collections.abc import Sequence
from typing import Any

from functrace import numpy as jnp
from functrace.core.errors import located
from functrace.optim._base import Schedule


def constant_schedule(value: Any) -> Schedule:
    """The same value at every step."""
    return lambda count: value


def polynomial_schedule(
    init_value: Any, end_value: Any, power: Any, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """end + (init - end) * (1 - p) ** power, as p goes from 0 to 1 over the transition.

    With no `transition_steps`, the value stays at `init_value`.
    """
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        done = jnp.clip(count - max(transition_begin, 0), 0, transition_steps) / transition_steps
        return (init_value - end_value) * (1 - done) ** power + end_value

    return schedule


def linear_schedule(
    init_value: Any, end_value: Any, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, level before and after."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def cosine_decay_schedule(
    init_value: Any, decay_steps: int, alpha: Any = 0.0, exponent: Any = 1.0
) -> Schedule:
    """init * (alpha + (1 - alpha) * ((1 + cos(pi * p)) / 2) ** exponent), as p goes from 0 to 1."""
    if decay_steps <= 0:
        raise ValueError(located(f"A cosine decay needs at least one step, not {decay_steps}."))

    def schedule(count: Any) -> Any:
        wave = 0.5 * (1 + jnp.cos(math.pi * jnp.minimum(count, float(decay_steps)) / decay_steps))
        return init_value * ((1 - alpha) * wave**exponent + alpha)

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Change to the next schedule at each boundary. Each counts its steps from its own start."""

    def schedule(count: Any) -> Any:
        value = schedules[0](count)
        for boundary, later in zip(boundaries, schedules[1:]):
            value = jnp.where(count < boundary, value, later(count - boundary))
        return value

    return schedule


def warmup_constant_schedule(init_value: Any, peak_value: Any, warmup_steps: int) -> Schedule:
    """Rise in a straight line to `peak_value`, and stay there."""
    return linear_schedule(init_value, peak_value, warmup_steps)


def warmup_cosine_decay_schedule(
    init_value: Any,
    peak_value: Any,
    warmup_steps: int,
    decay_steps: int,
    end_value: Any = 0.0,
    exponent: Any = 1.0,
) -> Schedule:
    """Rise in a straight line to `peak_value`, then fall along a cosine to `end_value`.

    `decay_steps` is the whole length, with the warm-up.
    """
    fall = cosine_decay_schedule(peak_value - end_value, decay_steps - warmup_steps, 0.0, exponent)
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([rise, lambda count: end_value + fall(count)], [warmup_steps])

"""Schedules: functions from the number of steps taken so far to a value."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from functrace import numpy as jnp
from functrace.core.errors import located
from functrace.optim._base import Schedule

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "join_schedules",
    "linear_schedule",
    "piecewise_constant_schedule",
    "polynomial_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
]


def constant_schedule(value: Any) -> Schedule:
    """The same value at every step."""
    return lambda count: value


def polynomial_schedule(
    init_value: Any, end_value: Any, power: Any, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """end + (init - end) * (1 - p) ** power, as p goes from 0 to 1 over the transition.

    With no `transition_steps`, the value stays at `init_value`. The transition starts at the step
    `transition_begin`, and ends at `end_value`.
    """
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        done = jnp.clip(count - max(transition_begin, 0), 0, transition_steps) / transition_steps
        share = (1 - done) ** power
        return init_value * share + end_value * (1 - share)

    return schedule


def linear_schedule(
    init_value: Any, end_value: Any, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line from `init_value` to `end_value`, level before and after.

    It starts at the step `transition_begin`, and takes `transition_steps`.
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def cosine_decay_schedule(
    init_value: Any, decay_steps: int, alpha: Any = 0.0, exponent: Any = 1.0
) -> Schedule:
    """A schedule that falls along half a cosine from `init_value`, over `decay_steps` steps.

    It is init_value * (alpha + (1 - alpha) * ((1 + cos(pi * p)) / 2) ** exponent), as p goes from 0
    to 1. After that it stays level.
    """
    if decay_steps <= 0:
        raise ValueError(located(f"A cosine decay needs at least one step, not {decay_steps}."))

    def schedule(count: Any) -> Any:
        wave = 0.5 * (1 + jnp.cos(math.pi * jnp.minimum(count, float(decay_steps)) / decay_steps))
        return init_value * ((1 - alpha) * wave**exponent + alpha)

    return schedule


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Change to the next schedule at each boundary. Each counts its steps from its own start."""
    if len(boundaries) < len(schedules) - 1:
        problem = f"{len(schedules)} schedules need {len(schedules) - 1} boundaries"
        raise ValueError(located(f"{problem}, not {len(boundaries)}."))

    def schedule(count: Any) -> Any:
        value = schedules[0](count)
        for boundary, later in zip(boundaries, schedules[1:]):
            value = jnp.where(count < boundary, value, later(count - boundary))
        return value

    return schedule


def warmup_constant_schedule(init_value: Any, peak_value: Any, warmup_steps: int) -> Schedule:
    """Rise linearly from `init_value` to `peak_value` in `warmup_steps`, and stay there."""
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

    `decay_steps` is the whole length, with the warm-up. The rise starts at `init_value` and takes
    `warmup_steps`. `exponent` is as in `cosine_decay_schedule`.
    """
    fall = cosine_decay_schedule(peak_value - end_value, decay_steps - warmup_steps, 0.0, exponent)
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([rise, lambda count: end_value + fall(count)], [warmup_steps])


def exponential_decay(
    init_value: Any,
    transition_steps: int,
    decay_rate: Any,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Any = None,
) -> Schedule:
    """init * decay_rate ** p, where p rises by 1 in `transition_steps`: in jumps, if `staircase`.

    The value goes no further than `end_value`. With no steps or a rate of zero, it is constant. It
    stays at `init_value` until the step `transition_begin`.
    """
    if transition_steps <= 0 or isinstance(decay_rate, (int, float)) and decay_rate == 0:
        return constant_schedule(init_value)

    def schedule(count: Any) -> Any:
        done = jnp.maximum(count - max(transition_begin, 0), 0) / transition_steps
        value = init_value * decay_rate ** (jnp.floor(done) if staircase else done)
        if end_value is None:
            return value
        return jnp.where((value < end_value) == (decay_rate < 1), end_value, value)

    return schedule


def warmup_exponential_decay_schedule(
    init_value: Any,
    peak_value: Any,
    warmup_steps: int,
    transition_steps: int,
    decay_rate: Any,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: Any = None,
) -> Schedule:
    """Rise in a straight line to `peak_value`, then follow `exponential_decay`.

    The rise starts at `init_value` and takes `warmup_steps`. The other arguments are those of
    `exponential_decay`, whose steps count from the peak.
    """
    fall = exponential_decay(
        peak_value, transition_steps, decay_rate, transition_begin, staircase, end_value
    )
    rise = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([rise, fall], [warmup_steps])


def piecewise_constant_schedule(
    init_value: Any, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """`init_value`, times the scale of each boundary that has been reached.

    `boundaries_and_scales` maps a step to its scale, as in {1000: 0.1, 2000: 0.1}.
    """
    scales = sorted((boundaries_and_scales or {}).items())
    if any(scale < 0 for _, scale in scales):
        raise ValueError(located(f"boundaries_and_scales has a negative scale: {dict(scales)}."))

    def schedule(count: Any) -> Any:
        value = init_value
        for boundary, scale in scales:
            value = jnp.where(count < boundary, value, value * scale)
        return value

    return schedule


def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: Any,
    pct_start: float = 0.3,
    div_factor: Any = 25.0,
    final_div_factor: Any = 1e4,
) -> Schedule:
    """A schedule that rises along a cosine to `peak_value`, and falls along another.

    It starts at peak_value / div_factor, and ends at that over `final_div_factor`. The whole takes
    `transition_steps`, and the rise takes the fraction `pct_start` of them.
    """
    if transition_steps <= 0:
        raise ValueError(located(f"transition_steps must be positive, not {transition_steps}."))
    top, start = int(pct_start * transition_steps), peak_value / div_factor
    rise = cosine_decay_schedule(start, max(top, 1), alpha=div_factor)
    last_share = 1 / (div_factor * final_div_factor)
    fall = cosine_decay_schedule(peak_value, max(transition_steps - top, 1), alpha=last_share)
    return join_schedules([rise, fall], [top])

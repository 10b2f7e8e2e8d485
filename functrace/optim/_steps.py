"""The steps that first-order optimizers are chained from."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.optim._base import (
    GradientTransformation,
    ScalarOrSchedule,
    Schedule,
    accumulating,
    first_count,
    identity,
    incremental_update,
    map_present,
    masked,
    next_count,
    require_params,
    stateless,
)
from functrace.optim._norms import root, root_mean_square, weighted_square
from functrace.optim._precision import accumulators, narrowed, widened
from functrace.optim.tree import norm, zeros_like
from functrace.tree_util import tree_leaves, tree_map

__all__ = [
    "ScaleByAdamState",
    "ScaleByScheduleState",
    "TraceState",
    "add_decayed_weights",
    "clip",
    "clip_by_global_norm",
    "ema",
    "global_norm",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_schedule",
    "set_to_zero",
    "trace",
    "zero_nans",
]


def stored_as(tree: Any, dtype: Any) -> Any:
    return tree if dtype is None else tree_map(lambda x: x.astype(dtype), tree)


def require_rates(**rates: Any) -> None:
    """A running average with a decay of 1 never moves, and correcting its bias divides by zero."""
    for name, rate in rates.items():
        if isinstance(rate, (int, float)) and not 0 <= rate < 1:
            raise ValueError(located(f"{name} must be at least 0 and less than 1, not {rate}."))


def global_norm(updates: Any) -> Array:
    """The Euclidean norm of all the leaves together."""
    return norm(updates)


def clip_by_global_norm(max_norm: float | Array) -> GradientTransformation:
    """Shrink the updates by a common factor, so that their `global_norm` is at most `max_norm`."""
    if isinstance(max_norm, (int, float)) and not max_norm >= 0:
        raise ValueError(located(f"max_norm must be zero or more, not {max_norm}."))

    def clip(updates: Any, params: Any) -> Any:
        size, to_norm = root_mean_square(updates)
        within = size * to_norm <= max_norm
        # The factor may vanish when its root does not.
        above, below = jnp.where(within, 1, max_norm / to_norm), jnp.where(within, 1, size)
        half = jnp.sqrt(above) / jnp.sqrt(below)
        return tree_map(lambda x: (x * half * half).astype(jnp.result_type(x)), updates)

    return stateless(clip)


def clip(max_delta: float | Array) -> GradientTransformation:
    """Limit each element to the range from `-max_delta` to `max_delta`."""
    limit = lambda x: jnp.clip(x, -max_delta, max_delta)
    return stateless(lambda updates, params: tree_map(limit, updates))


def scale(step_size: float | Array) -> GradientTransformation:
    """Multiply the updates by a constant."""
    times = lambda x: narrowed(step_size * widened(x), x, step_size)
    return stateless(lambda updates, params: tree_map(times, updates))


class ScaleByScheduleState(NamedTuple):
    """The number of steps so far, which the schedule is given."""

    count: Array  # type: ignore[assignment]


class WeightDecaySchedule(NamedTuple):
    count: Array  # type: ignore[assignment]


def _scheduled(
    state_class: Any, schedule: Schedule, apply: Callable[[Any, Any, Any], Any]
) -> GradientTransformation:
    """Replace the updates by `apply(schedule(steps so far), updates, params)`."""

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return apply(schedule(state.count), updates, params), state_class(next_count(state.count))

    return GradientTransformation(lambda params: state_class(first_count()), update)


def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by `step_size_fn(steps so far)`."""

    def apply(factor: Any, updates: Any, params: Any) -> Any:
        times = lambda x: jnp.asarray(factor, jnp.result_type(x)) * x
        return tree_map(lambda x: narrowed(times(widened(x)), x), updates)

    return _scheduled(ScaleByScheduleState, step_size_fn, apply)


def scale_by_learning_rate(
    learning_rate: ScalarOrSchedule | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply by minus the learning rate, so that adding the updates descends.

    `learning_rate` is a number, a schedule, or None for no change. Without `flip_sign` it is not
    negated.
    """
    if learning_rate is None:
        return identity()
    sign = -1 if flip_sign else 1
    if callable(learning_rate):
        return scale_by_schedule(lambda count: sign * learning_rate(count))
    return scale(sign * learning_rate)


def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0, mask: Any = None
) -> GradientTransformation:
    """Add `weight_decay * params` to the updates, wherever `mask` (see `masked`) is true."""

    def apply(rate: Any, updates: Any, params: Any) -> Any:
        require_params(params, "Weight decay")
        return map_present(lambda update, param: update + rate * param, updates, params)

    if callable(weight_decay):
        decay = _scheduled(WeightDecaySchedule, weight_decay, apply)
    else:
        decay = stateless(lambda updates, params: apply(weight_decay, updates, params))
    return decay if mask is None else masked(decay, mask)


class TraceState(NamedTuple):
    """The state of `trace`: the momentum of each leaf."""

    trace: Any


def trace(
    decay: float | Array, nesterov: bool = False, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Momentum: t = g + decay * t. The update is t, or with `nesterov`, g + decay * t.

    `accumulator_dtype` is the type in which t is kept.
    """

    def update(updates: Any, state: TraceState) -> tuple[Any, TraceState]:
        advance = lambda old: map_present(lambda g, t: g + decay * t, updates, old)
        new = advance(state.trace)
        return advance(new) if nesterov else new, TraceState(stored_as(new, accumulator_dtype))

    init = lambda params: TraceState(accumulators(params, accumulator_dtype))
    return accumulating(init, update, accumulator_dtype)


class ScaleByAdamState(NamedTuple):
    """The number of steps, and the running means of the gradient (`mu`) and its square (`nu`)."""

    count: Array  # type: ignore[assignment]
    mu: Any
    nu: Any


def total_weight(decay: Any, count: Array, average: Any) -> Array:
    """1 - decay**count: the share of a running average that is not the zero it started from."""
    double = jnp.result_type(0, *tree_leaves(average)) in (dtypes.float64, dtypes.complex128)
    steps = count.astype(dtypes.float64 if double else dtypes.float32)
    if isinstance(decay, float) and decay > 0:  # rounding it would spoil its distance from 1
        return -jnp.expm1(steps * math.log(decay))
    return 1 - decay**steps


def unbiased(average: Any, decay: Any, count: Array) -> Any:
    """Undo the pull of a running average towards the zero that it started from."""
    weight = total_weight(decay, count, average)
    return tree_map(lambda x: x / weight.astype(jnp.result_type(x)), average)


def unbiased_root(mean_square: Any, weight: Array, eps: Any = 0) -> Any:
    """sqrt(v / weight + eps) for each leaf v, though the quotient may overflow."""
    scalars = functools.cache(lambda dtype: [x.astype(dtype) for x in (eps * weight, weight**-0.5)])
    return tree_map(lambda v: root(v + scalars(v.dtype)[0]) * scalars(v.dtype)[1], mean_square)


def scale_by_adam(
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-8,
    eps_root: float | Array = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Replace g by m / (sqrt(v + eps_root) + eps), for unbiased running means of g and g².

    `b1` and `b2` are their decay rates. The other options are those of `adam`.
    """
    require_rates(b1=b1, b2=b2)

    def update(updates: Any, state: ScaleByAdamState) -> tuple[Any, Any]:
        count = next_count(state.count)
        blend = lambda new, old: (1 - b1) * new + b1 * old
        mu = map_present(blend, updates, state.mu)
        nu = map_present(lambda g, v: weighted_square(1 - b2, g) + b2 * v, updates, state.nu)
        if nesterov:
            ahead = unbiased(mu, b1, next_count(count))
            mean = tree_map(blend, unbiased(updates, b1, count), ahead)
        else:
            mean = unbiased(mu, b1, count)
        roots = unbiased_root(nu, total_weight(b2, count, nu), eps_root)
        new_state = ScaleByAdamState(count, stored_as(mu, mu_dtype), nu)
        return tree_map(lambda m, r: m / (r + eps), mean, roots), new_state

    init = lambda params: ScaleByAdamState(
        first_count(), accumulators(params, mu_dtype), accumulators(params)
    )
    return accumulating(init, update, mu_dtype)


def set_to_zero() -> GradientTransformation:
    """Replace the updates by zeros, which freezes the parameters."""
    return stateless(lambda updates, params: zeros_like(updates))


class ZeroNansState(NamedTuple):
    found_nan: Any


def zero_nans() -> GradientTransformation:
    """Replace NaN by zero. The state says which leaves had any at the last step."""

    def update(updates: Any, state: ZeroNansState, params: Any = None) -> tuple[Any, Any]:
        found = tree_map(lambda x: jnp.isnan(x).any(), updates)
        return tree_map(lambda x: jnp.where(jnp.isnan(x), 0, x), updates), ZeroNansState(found)

    init = lambda params: ZeroNansState(tree_map(lambda _: jnp.asarray(False), params))
    return GradientTransformation(init, update)


class EmaState(NamedTuple):
    count: Array  # type: ignore[assignment]
    ema: Any


def ema(
    decay: float | Array, debias: bool = True, accumulator_dtype: Any = None
) -> GradientTransformation:
    """Replace the updates by their running mean, m = decay * m + (1 - decay) * g.

    `debias` divides by 1 - decay ** steps, to make up for starting at zero. `accumulator_dtype` is
    the type in which m is kept.
    """

    def update(updates: Any, state: EmaState) -> tuple[Any, EmaState]:
        mean, count = incremental_update(updates, state.ema, 1 - decay), next_count(state.count)
        new_state = EmaState(count, stored_as(mean, accumulator_dtype))
        return unbiased(mean, decay, count) if debias else mean, new_state

    init = lambda params: EmaState(first_count(), accumulators(params, accumulator_dtype))
    return accumulating(init, update, accumulator_dtype)

"""Steps that scale the gradient by its own history, other than Adam's."""

from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._base import (
    GradientTransformation,
    first_count,
    incremental_update,
    map_present,
    next_count,
    require_params,
    stateless,
)
from functrace.optim._norms import narrowed, squared_magnitude, total_square
from functrace.optim._steps import ScaleByAdamState, require_rates, stored_as, unbiased
from functrace.optim.tree import zeros_like
from functrace.tree_util import tree_map


def _filled(params: Any, value: Any) -> Any:
    return tree_map(lambda x: jnp.full(jnp.shape(x), value, jnp.result_type(x)), params)


class ScaleByRmsState(NamedTuple):
    """`count` is there only to correct bias, and `mu` only to centre."""

    count: Array | None  # type: ignore[assignment]
    mu: Any
    nu: Any


def _by_running_spread(
    centered: bool, decay: Any, eps: Any, initial_scale: Any, eps_in_sqrt: bool, corrects: bool
) -> GradientTransformation:
    def init(params: Any) -> ScaleByRmsState:
        mu = zeros_like(params) if centered else None
        count = first_count() if corrects else None
        return ScaleByRmsState(count, mu, _filled(params, initial_scale))

    def update(updates: Any, state: ScaleByRmsState, params: Any = None) -> tuple[Any, Any]:
        count = None if state.count is None else next_count(state.count)
        corrected = lambda mean: mean if count is None else unbiased(mean, decay, count)
        nu = incremental_update(tree_map(squared_magnitude, updates), state.nu, 1 - decay)
        mu, spread = None, corrected(nu)
        if centered:
            mu = incremental_update(updates, state.mu, 1 - decay)
            spread = tree_map(lambda v, m: v - squared_magnitude(m), spread, corrected(mu))
        root = lambda v: jnp.sqrt(v + eps) if eps_in_sqrt else jnp.sqrt(v) + eps
        return tree_map(lambda g, v: g / root(v), updates, spread), ScaleByRmsState(count, mu, nu)

    return GradientTransformation(init, update)


def scale_by_rms(
    decay: float | Array = 0.9,
    eps: float | Array = 1e-8,
    initial_scale: float | Array = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divide g by sqrt(v + eps), or sqrt(v) + eps, for a running mean v of g²."""
    return _by_running_spread(False, decay, eps, initial_scale, eps_in_sqrt, bias_correction)


def scale_by_stddev(
    decay: float | Array = 0.9,
    eps: float | Array = 1e-8,
    initial_scale: float | Array = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """`scale_by_rms`, with the square of the running mean of g taken from v."""
    return _by_running_spread(True, decay, eps, initial_scale, eps_in_sqrt, bias_correction)


class ScaleByRssState(NamedTuple):
    sum_of_squares: Any


def scale_by_rss(
    initial_accumulator_value: float | Array = 0.1, eps: float | Array = 1e-7
) -> GradientTransformation:
    """Divide g by sqrt(s + eps), for the sum s of all g² so far."""

    def update(updates: Any, state: ScaleByRssState, params: Any = None) -> tuple[Any, Any]:
        sums = map_present(lambda g, s: squared_magnitude(g) + s, updates, state.sum_of_squares)
        scaled = tree_map(lambda g, s: g / jnp.sqrt(jnp.where(s > 0, s + eps, 1)), updates, sums)
        return scaled, ScaleByRssState(sums)

    init = lambda params: ScaleByRssState(_filled(params, initial_accumulator_value))
    return GradientTransformation(init, update)


def scale_by_adamax(
    b1: float | Array = 0.9, b2: float | Array = 0.999, eps: float | Array = 1e-8
) -> GradientTransformation:
    """Replace g by m / u, for its unbiased running mean m, and u = max(|g| + eps, b2 * u)."""
    require_rates(b1=b1)

    def update(updates: Any, state: ScaleByAdamState, params: Any = None) -> tuple[Any, Any]:
        count, mu = next_count(state.count), incremental_update(updates, state.mu, 1 - b1)
        nu = map_present(lambda g, u: jnp.maximum(jnp.abs(g) + eps, b2 * u), updates, state.nu)
        return tree_map(jnp.divide, unbiased(mu, b1, count), nu), ScaleByAdamState(count, mu, nu)

    init = lambda params: ScaleByAdamState(first_count(), zeros_like(params), zeros_like(params))
    return GradientTransformation(init, update)


class ScaleByLionState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Any


def scale_by_lion(
    b1: float | Array = 0.9, b2: float | Array = 0.99, mu_dtype: Any = None
) -> GradientTransformation:
    """Replace g by the sign of b1 * m + (1 - b1) * g, for a running mean m that decays by `b2`."""

    def update(updates: Any, state: ScaleByLionState, params: Any = None) -> tuple[Any, Any]:
        signs = tree_map(jnp.sign, incremental_update(updates, state.mu, 1 - b1))
        mu = stored_as(incremental_update(updates, state.mu, 1 - b2), mu_dtype)
        return signs, ScaleByLionState(next_count(state.count), mu)

    init = lambda params: ScaleByLionState(first_count(), zeros_like(params, mu_dtype))
    return GradientTransformation(init, update)


def scale_by_trust_ratio(
    min_norm: float | Array = 0.0, trust_coefficient: float | Array = 1.0, eps: float | Array = 0.0
) -> GradientTransformation:
    """Multiply each leaf by trust_coefficient * |params| / (|updates| + eps), if neither is 0."""

    def trusted(update: Any, param: Any) -> Array:
        squares = [jnp.maximum(total_square(x), min_norm**2) for x in (param, update)]
        usable = (squares[0] != 0) & (squares[1] != 0)
        size, length = (jnp.sqrt(jnp.where(usable, square, 1)) for square in squares)
        ratio = jnp.where(usable, trust_coefficient * size / (length + eps), 1)
        return narrowed(update * ratio, (update, param))

    return stateless(
        lambda updates, params: map_present(trusted, updates, require_params(params, "LAMB"))
    )

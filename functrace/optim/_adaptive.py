"""Steps that scale the gradient by its own history, other than Adam's."""

import functools
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.optim._base import (
    GradientTransformation,
    accumulating,
    first_count,
    incremental_update,
    map_present,
    next_count,
    require_params,
    stateless,
)
from functrace.optim._norms import root_mean_square, weighted_square
from functrace.optim._precision import accumulators, narrowed
from functrace.optim._steps import (
    ScaleByAdamState,
    require_rates,
    stored_as,
    total_weight,
    unbiased,
    unbiased_root,
)
from functrace.tree_util import tree_map

__all__ = [
    "scale_by_adamax",
    "scale_by_lion",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_stddev",
    "scale_by_trust_ratio",
]


class ScaleByRmsState(NamedTuple):
    """`count` is there only to correct bias, and `mu` only to centre.

    An element of `nu` is a running mean square, or if it is negative, minus a running variance.
    """

    count: Array | None  # type: ignore[assignment]
    mu: Any
    nu: Any


def _next_variance(g: Array, mu: Array, nu: Array, decay: Any, weight: Array) -> Array:
    """West's update (1979), of averages whose total `weight` so far may be less than 1.

    A mean square less a squared mean would cancel once the gradient is steady.
    """
    weight = weight.astype(nu.real.dtype)
    mean = mu / jnp.where(weight > 0, weight, 1)
    variance = jnp.where(nu.real > 0, nu.real - weighted_square(weight, mean), -nu.real)
    share = (1 - decay) * decay * weight / (decay * weight + (1 - decay))
    return (decay * jnp.where(variance < 0, 0, variance) + weighted_square(share, g - mean)).astype(
        nu.dtype
    )


def _by_running_spread(
    centered: bool, decay: Any, eps: Any, initial_scale: Any, eps_in_sqrt: bool, corrects: bool
) -> GradientTransformation:
    def init(params: Any) -> ScaleByRmsState:
        mu = accumulators(params) if centered else None
        count = first_count() if corrects else None
        return ScaleByRmsState(count, mu, accumulators(params, value=initial_scale))

    def update(updates: Any, state: ScaleByRmsState) -> tuple[Any, Any]:
        count = None if state.count is None else next_count(state.count)
        weight = lambda n: jnp.asarray(1.0) if n is None else total_weight(decay, n, state.nu)
        if centered:
            advance = functools.partial(_next_variance, decay=decay, weight=weight(state.count))
            spread = map_present(advance, updates, state.mu, state.nu)
            mu, nu = (
                incremental_update(updates, state.mu, 1 - decay),
                tree_map(jnp.negative, spread),
            )
        else:
            square = lambda g, v: weighted_square(1 - decay, g) + decay * v
            spread = map_present(square, updates, state.nu)
            mu, nu = None, spread
        inside, outside = (eps, 0) if eps_in_sqrt else (0, eps)
        roots = unbiased_root(spread, weight(count), inside)
        return tree_map(lambda g, r: g / (r + outside), updates, roots), ScaleByRmsState(
            count, mu, nu
        )

    return accumulating(init, update)


def scale_by_rms(
    decay: float | Array = 0.9,
    eps: float | Array = 1e-8,
    initial_scale: float | Array = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divide g by sqrt(v + eps), for a running mean v of g² that decays at the rate `decay`.

    v starts at `initial_scale`, and `bias_correction` divides it by 1 - decay ** steps. Without
    `eps_in_sqrt`, the divisor is sqrt(v) + eps.
    """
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
    """Divide g by sqrt(s + eps), for the sum s of all g² so far.

    s starts at `initial_accumulator_value`.
    """

    def update(updates: Any, state: ScaleByRssState) -> tuple[Any, Any]:
        sums = map_present(lambda g, s: weighted_square(1, g) + s, updates, state.sum_of_squares)
        scaled = tree_map(lambda g, s: g / jnp.sqrt(jnp.where(s > 0, s + eps, 1)), updates, sums)
        return scaled, ScaleByRssState(sums)

    init = lambda params: ScaleByRssState(accumulators(params, value=initial_accumulator_value))
    return accumulating(init, update)


def scale_by_adamax(
    b1: float | Array = 0.9, b2: float | Array = 0.999, eps: float | Array = 1e-8
) -> GradientTransformation:
    """Replace g by m / u, for its unbiased running mean m, and u = max(|g| + eps, b2 * u)."""
    require_rates(b1=b1)

    def update(updates: Any, state: ScaleByAdamState) -> tuple[Any, Any]:
        count, mu = next_count(state.count), incremental_update(updates, state.mu, 1 - b1)
        nu = map_present(lambda g, u: jnp.maximum(jnp.abs(g) + eps, b2 * u), updates, state.nu)
        return tree_map(jnp.divide, unbiased(mu, b1, count), nu), ScaleByAdamState(count, mu, nu)

    init = lambda params: ScaleByAdamState(
        first_count(), accumulators(params), accumulators(params)
    )
    return accumulating(init, update)


class ScaleByLionState(NamedTuple):
    count: Array  # type: ignore[assignment]
    mu: Any


def scale_by_lion(
    b1: float | Array = 0.9, b2: float | Array = 0.99, mu_dtype: Any = None
) -> GradientTransformation:
    """Replace g by the sign of b1 * m + (1 - b1) * g, for a running mean m that decays by `b2`.

    `mu_dtype` is the type in which m is kept.
    """

    def update(updates: Any, state: ScaleByLionState) -> tuple[Any, Any]:
        signs = tree_map(jnp.sign, incremental_update(updates, state.mu, 1 - b1))
        mu = stored_as(incremental_update(updates, state.mu, 1 - b2), mu_dtype)
        return signs, ScaleByLionState(next_count(state.count), mu)

    init = lambda params: ScaleByLionState(first_count(), accumulators(params, mu_dtype))
    return accumulating(init, update, mu_dtype)


def scale_by_trust_ratio(
    min_norm: float | Array = 0.0, trust_coefficient: float | Array = 1.0, eps: float | Array = 0.0
) -> GradientTransformation:
    """Multiply each leaf by trust_coefficient * |params| / (|updates| + eps), if neither is 0.

    Each of the two norms counts as at least `min_norm`.
    """

    def trusted(update: Any, param: Any) -> Array:
        (size, to_norm), (step, _) = map(root_mean_square, (param, update))
        size, step = (jnp.maximum(x, min_norm / to_norm) for x in (size, step))
        usable = (size != 0) & (step != 0)
        above = jnp.where(usable, trust_coefficient * size, 1)
        return narrowed(update / jnp.where(usable, step + eps / to_norm, 1) * above, update, param)

    return stateless(
        lambda updates, params: map_present(trusted, updates, require_params(params, "LAMB"))
    )

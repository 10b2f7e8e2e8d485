"""Optimizers as triples: `init(params)`, `update(step, grads, state)` and `get_params(state)`.

The state holds the parameters, and the caller counts the steps. A step size is a number, or a
function of that count.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import functrace.numpy as jnp
from functrace import tree, tree_util
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.optim import EmptyState, clip_by_global_norm
from functrace.optim import global_norm as l2_norm
from functrace.optim._precision import accumulators, dithered, narrowed, widened
from functrace.optim._steps import total_weight, unbiased, unbiased_root

__all__ = [
    "JoinPoint", "Optimizer", "OptimizerState", "adagrad", "adam", "adamax", "clip_grads",
    "constant", "exponential_decay", "inverse_time_decay", "l2_norm", "make_schedule", "momentum",
    "nesterov", "optimizer", "pack_optimizer_state", "piecewise_constant", "polynomial_decay",
    "rmsprop", "rmsprop_momentum", "sgd", "sm3", "unpack_optimizer_state",
]  # fmt: skip

Schedule = Callable[[Any], Any]


class Optimizer(NamedTuple):
    """Three functions: `init(params)`, `update(step, grads, state)` and `get_params(state)`."""

    init_fn: Callable[..., Any]
    update_fn: Callable[..., Any]
    params_fn: Callable[..., Any]


@tree_util.register_dataclass
@dataclass(frozen=True)
class OptimizerState:
    """The state of each leaf of the parameters, and their structure."""

    packed_state: list[Any]
    tree_def: Any = field(metadata={"static": True})


@dataclass
class JoinPoint:
    """The state of one parameter, as a single leaf."""

    subtree: Any


def unpack_optimizer_state(opt_state: OptimizerState) -> Any:
    """The state in the structure of the parameters, with a `JoinPoint` for each: fit to pickle."""
    return opt_state.tree_def.unflatten(list(map(JoinPoint, opt_state.packed_state)))


def pack_optimizer_state(marked_pytree: Any) -> OptimizerState:
    """The inverse of `unpack_optimizer_state`."""
    points, structure = tree.flatten(marked_pytree)
    return OptimizerState([point.subtree for point in points], structure)


def optimizer(opt_maker: Callable[..., Any]) -> Callable[..., Optimizer]:
    """Decorates a function that returns the triple for one array, to make it work on pytrees."""

    @functools.wraps(opt_maker)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        init_leaf, update_leaf, leaf_params = opt_maker(*args, **kwargs)

        def init(params: Any) -> OptimizerState:
            leaves, structure = tree.flatten(params)
            return OptimizerState(list(map(init_leaf, leaves)), structure)

        def update(step: Any, grads: Any, state: OptimizerState) -> OptimizerState:
            pairs = zip(state.tree_def.flatten_up_to(grads), state.packed_state)
            return OptimizerState([update_leaf(step, *pair) for pair in pairs], state.tree_def)

        def get_params(state: OptimizerState) -> Any:
            return state.tree_def.unflatten(list(map(leaf_params, state.packed_state)))

        return Optimizer(init, update, get_params)

    return make


@optimizer
def _descent(step_size: Any, slots: int, direction: Callable[..., Sequence[Any]]) -> Any:
    """`direction(count, gradient, *slots)` gives where to move against, then the new slots."""
    rate = make_schedule(step_size)

    def update(count: Any, gradient: Array, state: Sequence[Array]) -> tuple[Array, ...]:
        x, *old = widened(state)
        move, *kept = direction(count, widened(gradient), *old)
        size = rate(count)
        kept = [dithered(*pair, count) for pair in zip(kept, state[1:])]
        return narrowed(x - size * move, state[0], gradient, size), *kept

    return lambda x: (x, *accumulators([x] * slots)), update, lambda state: state[0]


def sgd(step_size: Any) -> Optimizer:
    """Gradient descent. `step_size` is a number, or a function of the step's number."""
    return _descent(step_size, 0, lambda _, g: [g])


def momentum(step_size: Any, mass: float) -> Optimizer:
    """Descent along a velocity, of which the fraction `mass` outlasts each step."""
    return _descent(step_size, 1, lambda _, g, velocity: [mass * velocity + g] * 2)


def nesterov(step_size: Any, mass: float) -> Optimizer:
    """`momentum`, looking one step ahead. The velocity decays at the rate `mass`."""

    def direction(_: Any, g: Array, velocity: Array) -> Any:
        velocity = mass * velocity + g
        return mass * velocity + g, velocity

    return _descent(step_size, 1, direction)


def adagrad(step_size: Any, momentum: float = 0.9) -> Optimizer:
    """A running mean of the gradient over the root of its summed squares.

    The mean decays at the rate `momentum`.
    """

    def direction(_: Any, g: Array, squares: Array, mean: Array) -> Any:
        squares += g * g
        mean = momentum * mean + (1 - momentum) * g / jnp.sqrt(jnp.where(squares > 0, squares, 1))
        return mean, squares, mean

    return _descent(step_size, 2, direction)


def rmsprop(step_size: Any, gamma: float = 0.9, eps: float = 1e-8) -> Optimizer:
    """The gradient over the root of its running mean square.

    The mean square decays at the rate `gamma`, and `eps` is added to it.
    """

    def direction(_: Any, g: Array, square: Array) -> Any:
        square = gamma * square + (1 - gamma) * g * g
        return g / jnp.sqrt(square + eps), square

    return _descent(step_size, 1, direction)


def rmsprop_momentum(
    step_size: Any, gamma: float = 0.9, eps: float = 1e-8, momentum: float = 0.9
) -> Optimizer:
    """`rmsprop`, whose steps add to a velocity.

    The velocity decays at the rate `momentum`.
    """
    rate = make_schedule(step_size)

    def direction(count: Any, g: Array, square: Array, velocity: Array) -> Any:
        square = gamma * square + (1 - gamma) * g * g
        velocity = momentum * velocity + rate(count) * g / jnp.sqrt(square + eps)
        return velocity, square, velocity

    return _descent(1, 2, direction)


def _unbiased(mean: Array, decay: float, count: Any) -> Array:
    return unbiased(mean, decay, jnp.asarray(count + 1))


def adam(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """The running mean of the gradient over the root of its running mean square.

    The two decay at the rates `b1` and `b2`, and `eps` is added to the root.
    """

    def direction(count: Any, g: Array, mean: Array, square: Array) -> Any:
        mean, square = b1 * mean + (1 - b1) * g, b2 * square + (1 - b2) * g * g
        scale = unbiased_root(square, total_weight(b2, jnp.asarray(count + 1), square)) + eps
        return _unbiased(mean, b1, count) / scale, mean, square

    return _descent(step_size, 2, direction)


def adamax(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """`adam` with a decaying maximum in place of the root mean square.

    The mean decays at the rate `b1` and the maximum at `b2`. `eps` is added to the maximum.
    """

    def direction(count: Any, g: Array, mean: Array, largest: Array) -> Any:
        mean, largest = b1 * mean + (1 - b1) * g, jnp.maximum(b2 * largest, abs(g))
        return _unbiased(mean, b1, count) / (largest + eps), mean, largest

    return _descent(step_size, 2, direction)


@optimizer
def sm3(step_size: Any, momentum: float = 0.9) -> Any:
    """`adagrad` that keeps only the greatest summed square of each slice (Anil et al., 2019)."""
    rate = make_schedule(step_size)

    def init(x: Array) -> tuple[Any, ...]:
        bounds = [jnp.zeros(length, x.dtype) for length in x.shape or (1,)]
        return x, *accumulators([x, bounds])

    def update(count: Any, gradient: Array, state: Sequence[Any]) -> tuple[Any, ...]:
        (x, mean, bounds), g = widened(state), jnp.atleast_1d(widened(gradient))
        others = [tuple(j for j in range(g.ndim) if j != axis) for axis in range(g.ndim)]
        squares = functools.reduce(jnp.minimum, map(jnp.expand_dims, bounds, others)) + g * g
        scaled = jnp.where(squares > 0, g / jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
        mean, size = momentum * mean + (1 - momentum) * scaled.reshape(x.shape), rate(count)
        bounds = [squares.max(axes).astype(old.dtype) for axes, old in zip(others, state[2])]
        moved = narrowed(x - size * mean, state[0], gradient, size)
        return moved, dithered(mean, state[1], count), bounds

    return init, update, lambda state: state[0]


def constant(step_size: Any) -> Schedule:
    """The same step size throughout."""
    return lambda count: step_size


def make_schedule(scalar_or_schedule: Any) -> Schedule:
    """A schedule as it is, or a number as a constant one."""
    return scalar_or_schedule if callable(scalar_or_schedule) else constant(scalar_or_schedule)


def exponential_decay(step_size: Any, decay_steps: Any, decay_rate: Any) -> Schedule:
    """A schedule from `step_size` that shrinks by `decay_rate` in every `decay_steps` steps."""
    return lambda count: step_size * decay_rate ** (count / decay_steps)


def inverse_time_decay(
    step_size: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False
) -> Schedule:
    """`step_size / (1 + decay_rate * periods)`, in whole periods if `staircase`.

    A period has `decay_steps` steps.
    """
    periods = lambda count: count // decay_steps if staircase else count / decay_steps
    return lambda count: step_size / (1 + decay_rate * periods(count))


def polynomial_decay(
    step_size: Any, decay_steps: Any, final_step_size: Any, power: float = 1.0
) -> Schedule:
    """A schedule that falls from `step_size` to `final_step_size` in `decay_steps` steps.

    The part still to fall is the `power` of the part of the steps that remains.
    """
    remaining = lambda count: 1 - jnp.minimum(count, decay_steps) / decay_steps
    return lambda count: final_step_size + (step_size - final_step_size) * remaining(count) ** power


def piecewise_constant(boundaries: Any, values: Any) -> Schedule:
    """`values[k]`, once the count has passed k of the `boundaries`."""
    boundaries, values = jnp.asarray(boundaries), jnp.asarray(values)
    if boundaries.ndim != 1 or values.shape != (boundaries.size + 1,):
        problem = f"`boundaries` is {boundaries.type} and `values` is {values.type}."
        raise ShapeError(located(problem, "Their shapes must be (n,) and (n + 1,)."))
    return lambda count: values[jnp.sum(count > boundaries)]


def clip_grads(grad_tree: Any, max_norm: Any) -> Any:
    """The gradients, scaled down if their joint norm exceeds `max_norm`."""
    return clip_by_global_norm(max_norm).update(grad_tree, EmptyState())[0]

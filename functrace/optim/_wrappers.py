"""Optimizers made from others: by parameter group, over several batches, guarded, or tunable."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import is_array_like
from functrace.core.errors import located
from functrace.optim._base import (
    GradientTransformation,
    first_count,
    labels_for,
    map_present,
    masked,
    next_count,
    with_extra_args_support,
)
from functrace.optim._vectors import require_count
from functrace.optim.tree import zeros_like
from functrace.primitives.operators import cast
from functrace.tree_util import tree_leaves, tree_map

__all__ = [
    "MultiSteps",
    "MultiStepsState",
    "apply_if_finite",
    "inject_hyperparams",
    "multi_transform",
    "partition",
]


class PartitionState(NamedTuple):
    inner_states: dict[Hashable, Any]


def partition(
    transforms: Mapping[Hashable, GradientTransformation], param_labels: Any
) -> GradientTransformation:
    """Give each parameter to the transformation with its label. Also named `multi_transform`.

    `param_labels` is a prefix of the parameters, or a function that makes one from them.
    """

    def groups(tree: Any) -> dict[Hashable, GradientTransformation]:
        labels = labels_for(param_labels, tree)
        if unknown := set(tree_leaves(labels)) - transforms.keys():
            problem = f"param_labels has {unknown}, but transforms has only {list(transforms)}."
            raise ValueError(located(problem))
        mask = lambda group: tree_map(lambda label: label == group, labels)
        return {group: masked(inner, mask(group)) for group, inner in transforms.items()}

    def update(updates: Any, state: PartitionState, params: Any = None, **extra: Any) -> Any:
        states = {}
        for group, part in groups(updates).items():
            updates, states[group] = part.update(
                updates, state.inner_states[group], params, **extra
            )
        return updates, PartitionState(states)

    def init(params: Any) -> PartitionState:
        return PartitionState({group: part.init(params) for group, part in groups(params).items()})

    return GradientTransformation(init, update)


multi_transform = partition


def _update_if(
    flag: Array, inner: GradientTransformation, updates: Any, state: Any, params: Any, extra: Any
) -> tuple[Any, Any]:
    """The inner update in the types that it was given, or else zeros and the same state."""

    def run() -> tuple[Any, Any]:
        results = with_extra_args_support(inner).update(updates, state, params, **extra)
        return tree_map(lambda new, old: jnp.asarray(new, jnp.result_type(old)), results, skipped)

    skipped = zeros_like(updates), state
    return lax.cond(flag, run, lambda: skipped)


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Array
    last_finite: Array
    total_notfinite: Array
    inner_state: Any


def apply_if_finite(
    inner: GradientTransformation, max_consecutive_errors: int
) -> GradientTransformation:
    """Skip a step whose gradient has NaN or infinity, up to `max_consecutive_errors` in a row."""

    def update(updates: Any, state: ApplyIfFiniteState, params: Any = None, **extra: Any) -> Any:
        finite = jnp.array([jnp.isfinite(x).all() for x in tree_leaves(updates)]).all()
        in_a_row = jnp.where(finite, 0, next_count(state.notfinite_count))
        total = jnp.where(finite, state.total_notfinite, next_count(state.total_notfinite))
        applies = finite | (in_a_row > max_consecutive_errors)
        updates, inner_state = _update_if(applies, inner, updates, state.inner_state, params, extra)
        return updates, ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    def init(params: Any) -> ApplyIfFiniteState:
        zeros = first_count(), first_count()
        return ApplyIfFiniteState(zeros[0], jnp.asarray(True), zeros[1], inner.init(params))

    return GradientTransformation(init, update)


class MultiStepsState(NamedTuple):
    """The state of `MultiSteps`: its two counters, the inner state, and the gradients so far."""

    mini_step: Array
    gradient_step: Array
    inner_opt_state: Any
    acc_grads: Any


class MultiSteps:
    """Gradient accumulation: `opt` sees the mean (or sum) of every k gradients.

    The updates are zero in between. k is a number, or a function of the steps `opt` has taken.
    """

    def __init__(
        self,
        opt: GradientTransformation,
        every_k_schedule: int | Callable[[Array], Any],
        use_grad_mean: bool = True,
    ) -> None:
        if not callable(every_k_schedule):
            require_count(every_k_schedule, "every_k_schedule", 1)
        self.inner_opt, self._every, self._averages = opt, every_k_schedule, use_grad_mean

    def init(self, params: Any) -> MultiStepsState:
        """The first state, with no gradient accumulated."""
        wide = lambda x: jnp.zeros_like(x, jnp.result_type(x, jnp.float32))
        sums = tree_map(wide, params)
        return MultiStepsState(first_count(), first_count(), self.inner_opt.init(params), sums)

    def update(self, updates: Any, state: MultiStepsState, params: Any = None, **extra: Any) -> Any:
        """Add one gradient, and return the updates and the next state."""
        every = self._every(state.gradient_step) if callable(self._every) else self._every
        seen = next_count(state.mini_step)
        add = lambda g, old: old + ((g - old) / seen if self._averages else g)
        gathered, due = map_present(add, updates, state.acc_grads), seen >= every
        gradient = tree_map(lambda total, g: total.astype(jnp.result_type(g)), gathered, updates)
        updates, inner_state = _update_if(
            due, self.inner_opt, gradient, state.inner_opt_state, params, extra
        )
        steps = jnp.where(due, next_count(state.gradient_step), state.gradient_step)
        kept = tree_map(lambda total: jnp.where(due, 0, total), gathered)
        return updates, MultiStepsState(jnp.where(due, 0, seen), steps, inner_state, kept)

    def has_updated(self, state: MultiStepsState) -> Array:
        """Whether the last call of `update` completed a step."""
        return (state.mini_step == 0) & (state.gradient_step > 0)

    def gradient_transformation(self) -> GradientTransformation:
        """Its two functions as a pair, for use in a chain."""
        return GradientTransformation(self.init, self.update)


class InjectHyperparamsState(NamedTuple):
    count: Array  # type: ignore[assignment]
    hyperparams: dict[str, Array]
    inner_state: Any


def inject_hyperparams(
    inner_factory: Callable[..., GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: Any = None,
) -> Callable[..., GradientTransformation]:
    """`inner_factory`, with its numbers in `state.hyperparams`, to be read or changed there.

    Any function among its arguments is a schedule, unless `static_args` names it, as for a mask.
    Unless `hyperparam_dtype` says otherwise, the numbers leave the types of the updates alone.
    """
    signature = inspect.signature(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    if unknown := static - signature.parameters.keys():
        raise ValueError(located(f"static_args has {unknown}, which the optimizer does not take."))

    def stored(value: Any) -> Array:
        array = jnp.asarray(value)
        floating = jnp.issubdtype(array.dtype, jnp.floating)
        return array.astype(hyperparam_dtype if floating and hyperparam_dtype else array.dtype)

    def passed(value: Array) -> Array:
        """Weakly typed, like the Python float that it stands for."""
        weak = hyperparam_dtype is None and value.dtype in dtypes.FLOATING
        return cast(value, value.dtype, weak)

    @functools.wraps(inner_factory)
    def factory(*args: Any, **kwargs: Any) -> GradientTransformation:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        free = {k: v for k, v in bound.arguments.items() if k not in static}
        numbers = {k: v for k, v in free.items() if is_array_like(v) and not isinstance(v, bool)}
        schedules = {k: v for k, v in free.items() if callable(v) and not isinstance(v, type)}

        def at(count: Array, values: Mapping[str, Any]) -> tuple[GradientTransformation, Any]:
            values = {**values, **{name: schedule(count) for name, schedule in schedules.items()}}
            values = {name: stored(value) for name, value in values.items()}
            given = bound.arguments | {name: passed(value) for name, value in values.items()}
            return with_extra_args_support(inner_factory(**given)), values

        def init(params: Any) -> InjectHyperparamsState:
            inner, values = at(first_count(), numbers)
            return InjectHyperparamsState(first_count(), values, inner.init(params))

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            inner, values = at(state.count, state.hyperparams)
            updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
            return updates, InjectHyperparamsState(next_count(state.count), values, inner_state)

        return GradientTransformation(init, update)

    return factory

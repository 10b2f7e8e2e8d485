"""The interface of an optimizer, and the ways to combine several."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.optim._precision import dithered, is_half, narrowed, widened
from functrace.tree_util import tree_leaves, tree_map

__all__ = [
    "EmptyState",
    "GradientTransformation",
    "MaskedNode",
    "MaskedState",
    "OptState",
    "Params",
    "ScalarOrSchedule",
    "Schedule",
    "Updates",
    "apply_updates",
    "chain",
    "identity",
    "incremental_update",
    "masked",
    "with_extra_args_support",
]

Params = Updates = OptState = Any  # pytrees of arrays
Schedule = Callable[[Any], Any]
ScalarOrSchedule = float | Array | Schedule


class GradientTransformation(NamedTuple):
    """Two pure functions: `init(params)` gives a state, and `update(updates, state, params=None)`
    gives the new updates and the new state."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


class EmptyState(NamedTuple):
    """The state of a transformation that remembers nothing."""


def map_present(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Map over leaves. A None in `tree`, as for a frozen parameter, stays None."""
    apply = lambda leaf, *rest: None if leaf is None else function(leaf, *rest)
    leaves, structure = trees.flatten(tree, lambda node: node is None)
    try:
        rows = list(zip(leaves, *map(structure.flatten_up_to, others)))
    except ValueError as error:
        problem = "grads (or updates), params and the optimizer's state differ in structure."
        remedy = "Make the state by init(params), and take the gradient of the same params."
        raise ValueError(located(problem, str(error), remedy)) from None
    return structure.unflatten([apply(*row) for row in rows])


def first_count() -> Array:
    return jnp.zeros((), jnp.int32)


def next_count(count: Array) -> Array:
    """One more, stopping at the greatest integer rather than wrapping."""
    return jnp.where(count < jnp.iinfo(count.dtype).max, count + 1, count)


def require_params(params: Any, who: str) -> Any:
    if params is None:
        problem = f"{who} needs the parameters."
        raise ValueError(located(problem, "Call update(grads, state, params)."))
    return params


def stateless(function: Callable[[Any, Any], Any]) -> GradientTransformation:
    """The transformation that replaces the updates by `function(updates, params)`."""
    update = lambda updates, state, params=None: (function(updates, params), state)
    return GradientTransformation(lambda params: EmptyState(), update)


def accumulating(
    init: Callable[[Any], Any], update: Callable[[Any, Any], tuple[Any, Any]], dtype: Any = None
) -> GradientTransformation:
    """The transformation of an `update(updates, state)` that sees no 16-bit floats.

    Those of the state are given back as they came, so that any state can be the carry of a loop.
    Updates take the common type of the gradient, the parameter and a `dtype` that the user named.
    """

    def in_given_types(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not any(map(is_half, tree_leaves((updates, state)))):
            return update(updates, state)
        results, new_state = update(widened(updates), widened(state))
        named = None if dtype is None else jnp.zeros((), dtype)
        others = [updates] if params is None else [updates, params]
        results = map_present(lambda *leaves: narrowed(*leaves, named), results, *others)
        count = new_state.count if isinstance(new_state.count, Array) else 0
        # A type that the user named is rounded as optax rounds it.
        kept = narrowed if dtype is not None else lambda new, old: dithered(new, old, count)
        return results, map_present(kept, new_state, state)

    return GradientTransformation(init, in_given_types)


def identity() -> GradientTransformation:
    """Leave the updates as they are."""
    return stateless(lambda updates, params: updates)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)


def with_extra_args_support(tx: GradientTransformation) -> GradientTransformation:
    """`tx`, with an `update` that accepts further keywords, and drops them if it has no use."""
    if takes_any_keyword(tx.update):
        return tx
    update = lambda updates, state, params=None, **extra: tx.update(updates, state, params)
    return GradientTransformation(tx.init, update)


def chain(*transformations: GradientTransformation) -> GradientTransformation:
    """Apply transformations in turn. The state is the tuple of theirs.

    Further keyword arguments of `update` go to those whose `update` takes `**kwargs`.
    """
    steps = list(map(with_extra_args_support, transformations))

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if len(state) != len(transformations):
            problem = f"A chain of {len(transformations)} got a state of {len(state)} parts."
            raise ValueError(located(problem, "Pass the state from this optimizer's own init."))
        states = []
        for step, own in zip(steps, state):
            updates, own = step.update(updates, own, params, **extra)
            states.append(own)
        return updates, tuple(states)

    init = lambda params: tuple(step.init(params) for step in transformations)
    return GradientTransformation(init, update)


class MaskedNode(NamedTuple):
    """Takes the place of a subtree that a mask leaves out."""


class MaskedState(NamedTuple):
    """The state of `masked`: that of the inner transformation, for the chosen leaves."""

    inner_state: Any


def labels_for(labels: Any, tree: Any) -> Any:
    """`labels`, or what it gives for `tree` if it is a function."""
    # A pytree of labels may be callable too, if it has the class of a model.
    return labels(tree) if all(map(callable, tree_leaves(labels))) and callable(labels) else labels


def masked(inner: GradientTransformation, mask: Any) -> GradientTransformation:
    """Apply `inner` where `mask` is true, and pass the other updates through.

    `mask` is a prefix of the parameters with Python booleans as leaves, or a function that makes
    one from the parameters or the updates.
    """

    inner, flags_for = with_extra_args_support(inner), lambda tree: labels_for(mask, tree)

    def chosen(flags: Any, tree: Any) -> Any:
        return tree_map(lambda flag, subtree: subtree if flag else MaskedNode(), flags, tree)

    def update(updates: Any, state: MaskedState, params: Any = None, **extra: Any) -> Any:
        flags = flags_for(updates)
        params = None if params is None else chosen(flags, params)
        changed, inner_state = inner.update(
            chosen(flags, updates), state.inner_state, params, **extra
        )
        merged = tree_map(lambda flag, new, old: new if flag else old, flags, changed, updates)
        return merged, MaskedState(inner_state)

    init = lambda params: MaskedState(inner.init(chosen(flags_for(params), params)))
    return GradientTransformation(init, update)


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, leaf by leaf, in the types of the parameters."""
    add = lambda param, update: jnp.asarray(param + update).astype(jnp.asarray(param).dtype)
    return map_present(add, params, updates)


def incremental_update(new_tensors: Any, old_tensors: Any, step_size: Any) -> Any:
    """step_size * new + (1 - step_size) * old, as for the target network of a Q-learner.

    The result is as wide as the wider of the two, so `old_tensors` chooses the average's precision.
    """

    def blend(new: Any, old: Any) -> Any:
        mean = step_size * widened(new) + (1 - step_size) * widened(old)
        return narrowed(mean, new, old, step_size)

    return map_present(blend, new_tensors, old_tensors)

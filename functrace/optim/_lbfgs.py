"""L-BFGS and its line search as gradient transformations, in optax's calling form."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import lax
from functrace import numpy as jnp
from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.settings import config
from functrace.optim import tree
from functrace.optim._base import (
    EmptyState,
    GradientTransformation,
    ScalarOrSchedule,
    chain,
    first_count,
    next_count,
    require_params,
    takes_any_keyword,
)
from functrace.optim._curvature import RecentPairs, free_gradient, unit_scale
from functrace.optim._line_search import Point, Wolfe, line_search
from functrace.optim._steps import scale_by_learning_rate
from functrace.optim._vectors import (
    Box,
    as_vector,
    box_for,
    floating,
    projected,
    require_count,
)
from functrace.transforms.autodiff.api import value_and_grad

__all__ = [
    "ScaleByLBFGSState",
    "ScaleByZoomLinesearchState",
    "ZoomLinesearchInfo",
    "lbfgs",
    "scale_by_lbfgs",
    "scale_by_zoom_linesearch",
    "value_and_grad_from_state",
]

# The estimate and the search mark what is unknown, or too far, by NaN.
_using_nan = config.override("debug_floats", False)


class ScaleByLBFGSState(NamedTuple):
    """The number of steps, the last parameters and gradient, recent steps, and the bounds."""

    count: Array  # type: ignore[assignment]
    params: Any  # those of the last update
    updates: Any  # the gradient there
    memory: RecentPairs
    box: Box | None


class ZoomLinesearchInfo(NamedTuple):
    """How many evaluations the last line search took."""

    num_linesearch_steps: Array


class ScaleByZoomLinesearchState(NamedTuple):
    """The last search's step, and the value and gradient where it ended."""

    learning_rate: Array
    value: Array  # at the updated parameters, or infinity if that is not known
    grad: Any
    info: ZoomLinesearchInfo


def _vector_like(values: Any, params: Any, name: str) -> Array:
    found, expected = trees.map_leaves(jnp.shape, values), trees.map_leaves(jnp.shape, params)
    if trees.flatten(found) != trees.flatten(expected):
        raise ValueError(located(f"{name} has the shapes {found}, but params has {expected}."))
    return as_vector(values, name)[0].astype(as_vector(params)[0].dtype)


def scale_by_lbfgs(
    memory_size: int = 10, scale_init_precond: bool = True, *, bounds: Any = None
) -> GradientTransformation:
    """Multiply the gradient by an estimate of the inverse Hessian from the last few steps.

    The estimate starts from (sᵀy / yᵀy) I, or from I without `scale_init_precond`, and skips a pair
    with sᵀy ≤ 0. While it has no pair, it shortens the gradient to a length of at most 1.
    `memory_size` is the number of steps that it keeps. `bounds` is (lower, upper), as in
    `minimize`.
    """
    require_count(memory_size, "memory_size", 1)

    def init(params: Any) -> ScaleByLBFGSState:
        params = floating(params, "params")
        x, unravel = as_vector(params)
        zeros, memory = unravel(jnp.zeros_like(x)), RecentPairs.empty(x, memory_size)
        return ScaleByLBFGSState(first_count(), zeros, zeros, memory, box_for(bounds, params))

    @_using_nan
    def update(updates: Any, state: ScaleByLBFGSState, params: Any = None) -> tuple[Any, Any]:
        x, unravel = as_vector(require_params(params, "L-BFGS"))
        x, gradient = projected(x, state.box), _vector_like(updates, params, "grads")
        step = jnp.where(state.count > 0, x - _vector_like(state.params, params, "state"), 0)
        memory = state.memory.after(step, gradient - as_vector(state.updates)[0])
        blind_scale = jnp.minimum(1, unit_scale(free_gradient(x, gradient, state.box)))
        scale = jnp.where(memory.scale > 0, memory.scale, blind_scale)
        scale = scale if scale_init_precond else jnp.ones_like(scale)
        direction = memory.direction(x, gradient, scale, state.box)
        count = next_count(state.count)
        new_state = ScaleByLBFGSState(count, unravel(x), unravel(gradient), memory, state.box)
        return unravel(-direction), new_state

    return GradientTransformation(init, update)


def _updates_towards(aim: Array, params: Any, box: Box | None) -> Any:
    """What to add to `params` to reach `aim`, such that the rounded sum is not outside the box."""
    unravel = as_vector(params)[1]
    if box is None:
        return trees.map_leaves(jnp.subtract, unravel(aim), params)

    def towards(aim: Array, x: Array, lower: Array, upper: Array) -> Array:
        update = jnp.clip(aim, lower, upper) - x
        nudge = jnp.abs(update) * jnp.finfo(update.dtype).eps
        inward = jnp.where(x + update < lower, nudge, jnp.where(x + update > upper, -nudge, 0))
        return update + inward

    return trees.map_leaves(towards, unravel(aim), params, *map(unravel, box))


def _accepted_by(function: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """In a chain, some keywords may be meant for other transformations."""
    if not keywords or takes_any_keyword(function):
        return keywords
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def scale_by_zoom_linesearch(
    max_linesearch_steps: int,
    max_learning_rate: float | None = None,
    *,
    increase_factor: float = 2.0,
    slope_rtol: float = 1e-4,
    curv_rtol: float = 0.9,
    approx_dec_rtol: float | None = 1e-6,
    stepsize_precision: float = 1e-5,
    initial_guess_strategy: str = "keep",
) -> GradientTransformation:
    """Scale the updates u by a step t that meets the strong Wolfe conditions:

    f(x + tu) ≤ f(x) + slope_rtol t uᵀ∇f(x), and |uᵀ∇f(x + tu)| ≤ curv_rtol |uᵀ∇f(x)|.

    Call `update(u, state, x, value=f(x), grad=∇f(x), value_fn=f, **keywords_of_f)`. The first trial
    is the last step taken ("keep") or 1 ("one"), and the k-th is at most k * `increase_factor`
    times longer than the one before. Values within `approx_dec_rtol` of f(x) are judged by slope.
    It makes at most `max_linesearch_steps` trials, of steps up to `max_learning_rate`, and stops
    once its bracket's relative width is `stepsize_precision`.
    """
    require_count(max_linesearch_steps, "max_linesearch_steps", 1)
    if initial_guess_strategy not in ("keep", "one"):
        problem = f'initial_guess_strategy is "keep" or "one", not {initial_guess_strategy!r}.'
        raise ValueError(located(problem))
    rules = Wolfe(
        evaluations=max_linesearch_steps,
        decrease=slope_rtol,
        curvature=curv_rtol,
        noise=0.0 if approx_dec_rtol is None else approx_dec_rtol,
        longest=jnp.inf if max_learning_rate is None else max_learning_rate,
        growth=increase_factor,
        narrowest=stepsize_precision,
    )
    return _searching(rules, keeps_step=initial_guess_strategy == "keep")


def _searching(rules: Wolfe, keeps_step: bool) -> GradientTransformation:
    def init(params: Any) -> ScaleByZoomLinesearchState:
        x, unravel = as_vector(params)
        one, zeros = jnp.ones((), x.dtype), unravel(jnp.zeros_like(x))
        unknown = jnp.full((), jnp.inf, x.dtype)
        return ScaleByZoomLinesearchState(one, unknown, zeros, ZoomLinesearchInfo(first_count()))

    @_using_nan
    def update(
        updates: Any,
        state: ScaleByZoomLinesearchState,
        params: Any = None,
        *,
        value: Any,
        grad: Any,
        value_fn: Callable[..., Any],
        box: Box | None = None,
        **keywords: Any,
    ) -> tuple[Any, ScaleByZoomLinesearchState]:
        params = floating(require_params(params, "A line search"), "params")
        (x, unravel), keywords = as_vector(params), _accepted_by(value_fn, keywords)
        both = value_and_grad(lambda x: value_fn(unravel(x), **keywords))
        moved = lambda updates: as_vector(tree.add(params, updates))[0]

        def evaluate(aim: Array) -> Point:
            # Exactly where the caller will arrive, so that the state's value is the value there.
            value, gradient = both(projected(moved(_updates_towards(aim, params, box)), box))
            return Point(aim, value.astype(x.dtype), gradient)

        start = Point(x, jnp.asarray(value, x.dtype), _vector_like(grad, params, "grad"))
        # From outside the box, the whole step is to enter it.
        inside = (projected(x, box) == x).all()
        direction = jnp.where(inside, _vector_like(updates, params, "updates"), 0)
        last = state.learning_rate
        first_step = jnp.where(last > 0, last, 1) if keeps_step else 1
        search = line_search(evaluate, start, direction, box, rules, first_step)
        end, info = search.point, ZoomLinesearchInfo(search.evaluations)
        value = jnp.where(inside, end.value, jnp.inf)
        new_state = ScaleByZoomLinesearchState(search.best.step, value, unravel(end.gradient), info)
        return _updates_towards(end.x, params, box), new_state

    return GradientTransformation(init, update)


def _confined(updates: Any, state: Any, params: Any, *, box: Box | None, **_: Any) -> Any:
    """What stands in for a line search: the whole step, as far as the box allows."""
    if box is None:
        return updates, state
    return _updates_towards(as_vector(tree.add(params, updates))[0], params, box), state


_STRONG_WOLFE = _searching(Wolfe(), keeps_step=False)


def lbfgs(
    learning_rate: ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: GradientTransformation | None = _STRONG_WOLFE,
    *,
    bounds: Any = None,
) -> GradientTransformation:
    """Limited-memory BFGS (Liu and Nocedal, 1989). With its line search, the value never rises.

    `bounds` is `(lower, upper)`, each None, a scalar or a prefix of the parameters. The search
    evaluates nothing outside them, and from a start outside the first update only enters them.

    >>> from functrace.optim import apply_updates
    >>> f, x, optimizer = lambda x: (x - 3) ** 2, 0.0, lbfgs(bounds=(None, 2.0))
    >>> state = optimizer.init(x)
    >>> for _ in range(2):
    ...     value, grad = value_and_grad_from_state(f)(x, state=state)
    ...     updates, state = optimizer.update(grad, state, x, value=value, grad=grad, value_fn=f)
    ...     x = apply_updates(x, updates)
    >>> print(x)
    2.0
    """
    steps = chain(
        scale_by_lbfgs(memory_size, scale_init_precond, bounds=bounds),
        scale_by_learning_rate(1.0 if learning_rate is None else learning_rate),
        linesearch or GradientTransformation(lambda params: EmptyState(), _confined),
    )

    def update(updates: Any, state: Any, params: Any = None, **keywords: Any) -> tuple[Any, Any]:
        return steps.update(updates, state, params, box=state[0].box, **keywords)

    return GradientTransformation(steps.init, update)


def _part_with(state: Any, *fields: str) -> Any:
    """The outermost named tuple with these fields, or None. Parameters may have such names too."""
    fits = lambda node: set(fields) <= set(getattr(node, "_fields", ()))
    found = list(filter(fits, trees.flatten(state, fits)[0]))
    if len(found) > 1:
        raise ValueError(located(f"state has {len(found)} parts with {fields}, and needs one."))
    return found[0] if found else None


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[Array, Any]]:
    """`value_and_grad(value_fn)`, with a keyword `state` from which it takes both if it can.

    A line search leaves there what it found at the new parameters. That is only right while the
    function and its other arguments stay the same: with minibatches, use `value_and_grad`.
    """

    def both(params: Any, *args: Any, state: Any, **kwargs: Any) -> tuple[Array, Any]:
        search, estimate = _part_with(state, "value", "grad"), _part_with(state, "memory", "box")
        if search is None:
            problem = "state holds no value and gradient, as that of a line search would."
            raise ValueError(located(problem, "Use functrace.value_and_grad."))

        def compute() -> tuple[Array, Any]:
            x, unravel = as_vector(params)
            inside = unravel(projected(x, None if estimate is None else estimate.box))
            fresh, gradient = value_and_grad(value_fn)(inside, *args, **kwargs)
            return fresh.astype(search.value.dtype), gradient

        return lax.cond(jnp.isfinite(search.value), lambda: (search.value, search.grad), compute)

    return both

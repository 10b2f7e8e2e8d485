"""`minimize`: a whole solve as one compiled loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace import numpy as jnp
from functrace import random
from functrace._numerics.krylov import cg
from functrace.core import trees
from functrace.core.array import Array
from functrace.core.dtypes import float0
from functrace.core.errors import located
from functrace.core.tracing import Tracer
from functrace.optim._cma_es import default_population, first_state, spreads_for
from functrace.optim._curvature import RecentPairs
from functrace.optim._descent import Descent, descend
from functrace.optim._evolution import evolve
from functrace.optim._line_search import Point, Wolfe
from functrace.optim._objective import Objective, compiled, trace_objective
from functrace.optim._status import Goal, MinimizeResult, Status
from functrace.optim._vectors import Box, as_vector, box_for, floating, require_count
from functrace.optim._verification import MAX_DENSE, checked, continued
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.batching.api import vmap

__all__ = ["minimize"]

_MEMORY_SIZE = 10
_MAX_LBFGS_STEPS = 15_000


def _result(x: Array, value: Array, counts: Any, status: Array, box: Box | None) -> MinimizeResult:
    if box is not None:
        status = jnp.where((box.lower <= box.upper).all(), status, Status.CROSSED_BOUNDS)
    success = (status == Status.CONVERGED) | (status == Status.REACHED_TARGET)
    return MinimizeResult(x, value, counts[0], counts[1], success, Status(status))


def _ended(end: Descent, box: Box | None) -> MinimizeResult:
    return _result(end.point.x, end.point.value, (end.iterations, end.evaluations), end.status, box)


def _evaluator(objective: Objective, data: Any) -> Callable[[Array], Point]:
    return lambda x: Point(x, *objective.value_and_gradient(data, x))


def _first_stage(objective: Objective, data: Any, box: Box | None, x: Array, goal: Goal) -> Any:
    """The result so far, and what a second stage would need, if there can be one."""
    evaluate = _evaluator(objective, data)
    end = descend(evaluate, x, box, RecentPairs.empty(x, _MEMORY_SIZE), goal, Wolfe())
    if goal.tol is not None:
        return _ended(end, box), None
    end, *findings = checked(evaluate, x, end._replace(curvature=None), box, goal)
    return _ended(end, box), (end, *findings) if x.size <= MAX_DENSE else None


def _second_stage(objective: Objective, data: Any, box: Box | None, rest: Any, goal: Goal) -> Any:
    return _ended(continued(_evaluator(objective, data), *rest, box, goal), box)  # type: ignore


def _by_lbfgs(objective: Objective, data: Any, box: Box | None, x: Array, goal: Goal) -> Any:
    """Most solves need no second stage, and outside a trace they do not compile one."""
    result, rest = compiled(_first_stage, objective)(data, box, x, goal)
    if rest is None or not isinstance(doubtful := rest[-1], Tracer) and not doubtful:
        return result
    return compiled(_second_stage, objective)(data, box, rest, goal)


def _by_cma_es(
    objective: Objective, population: int, data: Any, box: Box | None, x: Array, *rest: Any
) -> MinimizeResult:
    goal, key, spreads = rest
    start = first_state(x, key, spreads, box, population)
    state, status, *_ = evolve(lambda x: objective.value(data, x), start, goal)
    counts = state.count, 1 + population * state.count
    return _result(state.best_params, state.best_value, counts, status, box)


def _with_implicit_derivative(solve: Callable[..., Any], objective: Objective, lands: bool) -> Any:
    """Differentiate the minimum, not the path to it: the free gradient stays zero as data move.

    A solver that `lands` ends exactly on the bounds that hold it. CMA-ES only comes close.
    """
    differentiable = custom_jvp(lambda *inputs: solve(*inputs))
    both = objective.value_and_gradient

    @differentiable.defjvp
    def rule(inputs: Any, tangents: Any) -> tuple[MinimizeResult, MinimizeResult]:
        result, (data, box), (data_dot, box_dot) = differentiable(*inputs), inputs[:2], tangents[:2]
        x, held, x_dot = result.x, False, jnp.zeros_like(result.x)
        hessian_times = lambda v: jvp(lambda x: both(data, x)[1], (x,), (v,))[1]
        if box is not None:
            gradient = both(data, x)[1]
            room = jnp.where(gradient > 0, x - box.lower, box.upper - x)
            held = room <= 0
            if not lands:  # held if Newton's step along that element alone would cross its bound
                curvature = jnp.diagonal(vmap(hessian_times)(jnp.eye(x.size, dtype=x.dtype)))
                held |= jnp.abs(gradient) > jnp.abs(curvature) * room
            x_dot = jnp.where(held, jnp.where(gradient > 0, *box_dot), 0)
        value_dot, gradient_dot = jvp(both, (data, x), (data_dot, x_dot))[1]
        free = lambda vector: jnp.where(held, 0, vector)
        tolerance = float(jnp.finfo(x.dtype).eps) ** 0.75
        x_dot -= free(
            cg(lambda v: free(hessian_times(free(v))), free(gradient_dot), tol=tolerance)[0]
        )
        constant = trees.map_leaves(lambda leaf: np.zeros(leaf.shape, float0), result)
        return result, constant._replace(x=x_dot, fun=value_dot)

    return differentiable


def _checked_goal(tol: Any, target: Any, max_steps: Any) -> Goal:
    for name, value in ("tol", tol), ("max_steps", max_steps):
        if value is not None and not isinstance(value, Tracer) and not value >= 0:
            raise ValueError(located(f"{name} must be zero or more, not {value}."))
    return Goal(tol, target, max_steps)


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    method: str = "lbfgs",
    *,
    args: Any = (),
    bounds: Any = None,
    tol: Any = None,
    max_steps: Any = None,
    target: Any = None,
    key: Any = None,
    sigma: Any = None,
    population_size: int | None = None,
) -> MinimizeResult:
    """Minimize `fun(x, *args)` over a pytree `x`, from `x0`, by "lbfgs" or "cma_es".

    `bounds` is `(lower, upper)`, each None, a scalar or a prefix of `x0`; nothing is evaluated
    outside them. `tol` limits the largest element of the gradient for L-BFGS, and the range of
    recent values for CMA-ES. By default both go on until little more could be gained in the type of
    `x0`, at any scale. `target` stops at a value, and `max_steps` counts iterations or generations.
    `key`, `sigma` and `population_size` are for `cma_es`; the first two default to key(0) and 1.

    The derivative of the result, in `args`, `bounds` or what `fun` closes over, is that of the
    exact minimum, by the implicit function theorem. It means nothing if the solve did not converge.

    >>> result = minimize(lambda x: (x[0] - 3) ** 2 + x[1] ** 2, jnp.ones(2), bounds=(0.5, 2.0))
    >>> print(result.x, result.status)
    [2.  0.5] converged
    """
    if method not in ("lbfgs", "cma_es"):
        raise ValueError(located(f'method must be "lbfgs" or "cma_es", not {method!r}.'))
    solve: Callable[..., Any]
    params = floating(x0, "x0")
    (x, unravel), box = as_vector(params), box_for(bounds, params)
    objective, data = trace_objective(fun, args, x, unravel, gradient=method == "lbfgs")
    if method == "lbfgs":
        for name, value in ("key", key), ("sigma", sigma), ("population_size", population_size):
            if value is not None:
                raise ValueError(located(f'{name} is for method="cma_es", not for "lbfgs".'))
        solve, most_steps, options = functools.partial(_by_lbfgs, objective), _MAX_LBFGS_STEPS, []
    else:
        population = default_population(x.size) if population_size is None else population_size
        require_count(population, "population_size", 2)
        most_steps = min(1000 + int(150 * (x.size + 3) ** 2 / math.sqrt(population)), 10**7)
        spreads = spreads_for(1.0 if sigma is None else sigma, params)
        options = [random.key(0) if key is None else key, spreads]
        solve = compiled(_by_cma_es, objective, population)
    goal = _checked_goal(tol, target, most_steps if max_steps is None else max_steps)
    inputs: Any = data, box, x, goal, *options
    if any(isinstance(leaf, Tracer) for leaf in trees.leaves(inputs)):
        solve = _with_implicit_derivative(solve, objective, lands=method == "lbfgs")
    result = solve(*inputs)
    return result._replace(x=unravel(result.x))

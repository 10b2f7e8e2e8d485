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
from functrace.core.errors import TracedValueError, located
from functrace.core.primitive import state
from functrace.core.tracing import Tracer
from functrace.optim._cma_es import default_population, first_state, spreads_for
from functrace.optim._curvature import RecentPairs
from functrace.optim._descent import Descent, descend
from functrace.optim._evolution import Evolution, default_generations, evolve
from functrace.optim._host import black_box_objective, reporter, stand_ins
from functrace.optim._inverse_hessian import InverseHessian
from functrace.optim._line_search import Point, Wolfe
from functrace.optim._objective import BlackBox, Objective, compiled, trace_objective
from functrace.optim._progress import Observer, Progress, padded
from functrace.optim._status import Goal, MinimizeResult, Status, checked_goal, detailed
from functrace.optim._vectors import Box, as_vector, box_for, floating, require_count
from functrace.optim._verification import MAX_DENSE, checked, continued
from functrace.transforms.autodiff.api import jvp
from functrace.transforms.autodiff.custom_rules import custom_jvp
from functrace.transforms.batching.api import vmap

__all__ = ["minimize"]

_MEMORY_SIZE = 10
_MAX_LBFGS_STEPS = 15_000


def _ended(end: Descent | Evolution, box: Box | None) -> MinimizeResult:
    status = end.status
    details: dict[str, Any] = {}
    if box is not None:
        status = jnp.where((box.lower <= box.upper).all(), status, Status.CROSSED_BOUNDS)
    success = (status == Status.CONVERGED) | (status == Status.REACHED_TARGET)
    if end.log is not None and end.log.history is not None:
        details["history"] = padded(end.log.history, end.progress.nit)
    if end.log is not None and end.log.pairs is not None:
        details["hess_inv"] = InverseHessian(end.log.pairs)
    return detailed(MinimizeResult(*end.progress, success, Status(status)), details)


def _evaluator(objective: Objective, data: Any) -> Callable[[Array], Point]:
    return lambda x: Point(x, *objective.value_and_gradient(data, x))


def _first_stage(
    objective: Objective, observer: Any, data: Any, box: Box | None, x: Array, goal: Goal
) -> Any:
    """The result so far, and what a second stage would need, if there can be one."""
    evaluate, memory = _evaluator(objective, data), RecentPairs.empty(x, _MEMORY_SIZE)
    end = descend(evaluate, x, box, memory, goal, Wolfe(), observer=observer)
    if goal.tol is not None:
        return _ended(end, box), None
    end, *findings = checked(evaluate, x, end._replace(curvature=None), box, goal)
    return _ended(end, box), (end, *findings) if x.size <= MAX_DENSE else None


def _second_stage(
    objective: Objective, observer: Any, data: Any, box: Box | None, rest: Any, goal: Goal
) -> Any:
    end, x0, doubtful = rest
    evaluate = _evaluator(objective, data)
    return _ended(continued(evaluate, end, x0, doubtful, box, goal, observer), box)


def _by_lbfgs(
    objective: Objective, observer: Any, data: Any, box: Box | None, x: Array, goal: Goal
) -> Any:
    """Most solves need no second stage, and outside a trace they do not compile one."""
    result, rest = compiled(_first_stage, objective, observer)(data, box, x, goal)
    if rest is None or not isinstance(doubtful := rest[-1], Tracer) and not doubtful:
        return result
    return compiled(_second_stage, objective, observer)(data, box, rest, goal)


def _by_cma_es(
    objective: Objective | BlackBox, observer: Any, population: int, *inputs: Any
) -> MinimizeResult:
    data, box, x, goal, key, spreads = inputs
    start = first_state(x, key, spreads, box, population)
    return _ended(evolve(lambda x: objective.values(data, x), start, goal, observer), box)


def _with_implicit_derivative(solve: Callable[..., Any], objective: Objective, lands: bool) -> Any:
    """Differentiate the minimum, not the path to it: the free gradient stays zero as data move.

    A solver that `lands` ends exactly on the bounds that hold it. CMA-ES only comes close.
    """
    differentiable = custom_jvp(lambda *inputs: solve(*inputs))
    both = objective.value_and_gradient

    @differentiable.defjvp
    def rule(inputs: Any, tangents: Any) -> tuple[MinimizeResult, MinimizeResult]:
        result, (data, box), (data_dot, box_dot) = differentiable(*inputs), inputs[:2], tangents[:2]
        x, x_dot = result.x, jnp.zeros_like(result.x)
        held: Any = False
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


def _without_derivative(solve: Callable[..., Any]) -> Any:
    def refuse(inputs: Any, tangents: Any) -> Any:
        problem = "The minimum of a black-box function has no derivative."
        raise NotImplementedError(located(problem, "Write `fun` with functrace.numpy."))

    guarded = custom_jvp(lambda *inputs: solve(*inputs))
    guarded.defjvp(refuse)
    return guarded


def _history_rows(max_steps: Any) -> int:
    if max_steps is None or isinstance(max_steps, Tracer) or max_steps == math.inf:
        problem = "In a transformed function, a history needs a known max_steps for its length."
        raise ValueError(located(problem, "Pass an integer, such as max_steps=200."))
    return math.ceil(max_steps) + 1


def _as_parameters(result: Any, rows: list[Any] | None, unravel: Any) -> MinimizeResult:
    """`result`, with pytrees in place of vectors, and the history that Python kept in `rows`."""
    details = dict(getattr(result, "details", {}))
    if rows is not None:
        details["history"] = Progress._make(jnp.asarray(np.stack(field)) for field in zip(*rows))
    if "history" in details:
        details["history"] = details["history"]._replace(x=vmap(unravel)(details["history"].x))
    return detailed(result._replace(x=unravel(result.x)), details)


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
    black_box: bool | None = None,
    callback: Callable[..., Any] | None = None,
    history: bool = False,
    hess_inv: bool = False,
) -> MinimizeResult:
    """Minimize `fun(x, *args)` over a pytree `x`, from `x0`, by "lbfgs" or "cma_es".

    `bounds` is `(lower, upper)`, each None, a scalar or a prefix of `x0`; nothing is evaluated
    outside them. `tol` limits the largest element of the gradient for L-BFGS, and the range of
    recent values for CMA-ES. By default both go on until little more could be gained in the type of
    `x0`, at any scale. `target` stops at a value, and `max_steps` counts iterations or generations.
    `key`, `sigma` and `population_size` are for `cma_es`; the first two default to key(0) and 1.

    With `black_box`, CMA-ES calls `fun` as plain Python, on NumPy arrays, once for each candidate.
    By default it does so if `fun` cannot be traced. Pass True if `fun` has effects or noise.

    After each iteration, `callback(x)` gets the best parameters, or a `Progress` if its argument is
    named `intermediate_result`. It stops the solve by raising StopIteration or returning True.
    `history` adds the `Progress` of every iteration to the result, and `hess_inv` adds L-BFGS's
    `InverseHessian`. Both are attributes that unpacking leaves out, and constants to a derivative.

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
    options: list[Any] = []
    if method == "lbfgs":
        others = {"key": key, "sigma": sigma, "population_size": population_size}
        for name, value in (*others.items(), ("black_box", black_box or None)):
            if value is not None:
                raise ValueError(located(f'{name} is for method="cma_es", not for "lbfgs".'))
        most_steps = _MAX_LBFGS_STEPS
    else:
        if hess_inv:
            raise ValueError(located('hess_inv is for method="lbfgs", not for "cma_es".'))
        population = default_population(x.size) if population_size is None else population_size
        require_count(population, "population_size", 2)
        most_steps = default_generations(population, x.size)
        spreads = spreads_for(1.0 if sigma is None else sigma, params)
        options = [random.key(0) if key is None else key, spreads]
    goal = checked_goal(tol, target, most_steps if max_steps is None else max_steps)

    objective: Any
    evaluate, untraceable = None, None
    try:
        if not black_box:
            objective, data = trace_objective(fun, args, x, unravel, gradient=method == "lbfgs")
    except Exception as error:
        # Foreign code refuses a tracer in many ways, and a real mistake raises again at the first
        # evaluation. In a trace that would come too late to be understood.
        may_try = state.trace is None or isinstance(error, TracedValueError)
        if method == "lbfgs" or black_box is not None or not may_try:
            raise
        black_box, untraceable = True, f"{type(error).__name__}: {error}"
    if black_box:
        evaluate, data = black_box_objective(fun, args, params)

    # Outside a trace Python keeps the history, which then needs no length in advance.
    rows: list[Any] | None = [] if history and state.trace is None else None
    length = _history_rows(max_steps) if history and rows is None else 0
    report = None if callback is None and rows is None else reporter(callback, rows, params)
    with stand_ins(report, evaluate) as (report, evaluate):
        observer = None
        if report or length or hess_inv:
            observer = Observer(report, length, _MEMORY_SIZE if hess_inv else 0)
        if method == "lbfgs":
            solve = functools.partial(_by_lbfgs, objective, observer)
        else:
            objective = BlackBox(evaluate) if black_box else objective
            solve = compiled(_by_cma_es, objective, observer, population)
        inputs: Any = data, box, x, goal, *options
        is_traced = any(isinstance(leaf, Tracer) for leaf in trees.leaves(inputs))
        if is_traced and black_box:
            solve = _without_derivative(solve)
        elif is_traced:
            solve = _with_implicit_derivative(solve, objective, lands=method == "lbfgs")
        try:
            result = solve(*inputs)
        except Exception as error:
            if untraceable:
                error.add_note(
                    f"`fun` was taken as a black box, since tracing it raised {untraceable}"
                )
            raise
    return _as_parameters(result, rows, unravel)

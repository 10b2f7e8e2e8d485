"""BFGS, on the descent loop of `functrace.optim`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import ShapeError, located
from functrace.optim._curvature import DenseInverse, RecentPairs
from functrace.optim._descent import descend
from functrace.optim._line_search import Point, Wolfe
from functrace.optim._objective import Objective, compiled, trace_objective
from functrace.optim._status import Goal, Status, first_reason
from functrace.optim._vectors import as_vector, require_count
from functrace.transforms.autodiff.custom_rules import custom_jvp

_LIMITED = "l-bfgs-experimental-do-not-rely-on-this"  # JAX's name for it


class OptimizeResults(NamedTuple):
    """`status` is 0 for success, 1 at `maxiter`, 3 if no step helped, and -1 for NaN or infinity.

    `jac` is the last gradient, and `hess_inv` is BFGS's estimate of the inverse Hessian.
    """

    x: Array
    success: Array
    status: Array
    fun: Array
    jac: Array
    hess_inv: Array | None
    nfev: Array
    njev: Array
    nit: Array


def _solve(
    objective: Objective, memory: int | None, norm: Any, data: Any, x: Array, goal: Goal, tries: Any
) -> OptimizeResults:
    end = descend(
        lambda x: Point(x, *objective.value_and_gradient(data, x)),
        x,
        None,
        DenseInverse.empty(x) if memory is None else RecentPairs.empty(x, memory),
        goal,
        Wolfe(evaluations=tries),
        lambda gradient: jnp.linalg.norm(gradient, norm),
    )
    status = first_reason(
        (end.status == Status.CONVERGED, 0),
        (end.status == Status.MAX_STEPS, 1),
        (end.status == Status.NOT_FINITE, -1),
        (True, 3),
    )
    (x, value, gradient), calls = end.point, end.evaluations
    inverse = end.curvature.matrix if memory is None else None
    return OptimizeResults(
        x, status == 0, status, value, gradient, inverse, calls, calls, end.iterations
    )


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Minimize `fun(x, *args)` over a vector by `method="BFGS"`, until the gradient is small.

    The options are `gtol` (by default `tol`, or 1e-5), `norm` (infinity), `maxiter` (200 for each
    element) and `line_search_maxiter`. JAX's experimental L-BFGS is there under JAX's name, with
    `maxcor` and `maxls`. The result has no derivative, unlike that of `optim.minimize`.
    """
    if method.lower() not in ("bfgs", _LIMITED):
        remedy = "functrace.optim.minimize has L-BFGS with bounds, and CMA-ES."
        raise ValueError(located(f'method must be "BFGS", not {method!r}.', remedy))
    if not isinstance(args, tuple):
        raise TypeError(located(f"args must be a tuple, not a {type(args).__name__}."))
    if (x0 := jnp.asarray(x0)).ndim != 1:
        raise ShapeError(located(f"x0 must be a vector, not {x0.type}."))
    (x, unravel), left, limited = as_vector(x0, "x0"), dict(options or {}), method.lower() != "bfgs"
    gtol, maxiter = left.pop("gtol", 1e-5 if tol is None else tol), left.pop("maxiter", None)
    memory, norm = left.pop("maxcor", 10) if limited else None, left.pop("norm", jnp.inf)
    tries = left.pop("maxls" if limited else "line_search_maxiter", Wolfe().evaluations)
    if limited:
        require_count(memory, "maxcor", 1)
    if left:
        raise TypeError(located(f"options has {sorted(left)}, which {method} does not take."))
    goal = Goal(gtol, None, 200 * x.size if maxiter is None else maxiter)
    objective, data = trace_objective(fun, args, x, unravel, gradient=True)
    solve = custom_jvp(compiled(_solve, objective, memory, norm))
    solve.defjvp(_refuse_derivative)
    return solve(data, x, goal, tries)


def _refuse_derivative(inputs: Any, tangents: Any) -> Any:
    problem = "scipy.optimize.minimize has no derivative."
    raise NotImplementedError(located(problem, "functrace.optim.minimize has one."))

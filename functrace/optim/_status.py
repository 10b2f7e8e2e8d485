"""Why a solver stopped, and what it found."""

from typing import Any, NamedTuple

import numpy as np

from functrace import numpy as jnp
from functrace.core.array import Array, ConcreteArray
from functrace.core.errors import located
from functrace.core.tracing import Tracer
from functrace.tree_util import register_pytree_node_class

__all__ = ["MinimizeResult", "Status"]

RUNNING = -1


@register_pytree_node_class
class Status:
    """An integer array, `code`, that prints as reasons. Compare it with the constants here."""

    CONVERGED = 0
    REACHED_TARGET = 1
    MAX_STEPS = 2
    PRECISION_LIMIT = 3
    ABOVE_TARGET = 4
    NO_PROGRESS = 5
    NOT_FINITE = 6
    CROSSED_BOUNDS = 7
    STOPPED = 8
    RUNNING = RUNNING

    _REASONS = {
        CONVERGED: "converged",
        REACHED_TARGET: "reached the target",
        MAX_STEPS: "stopped at max_steps",
        PRECISION_LIMIT: "rounding errors stopped progress before the minimum was confirmed",
        ABOVE_TARGET: "converged to a value above the target",
        NO_PROGRESS: "no progress: the objective is unbounded or not smooth, or its gradient wrong",
        NOT_FINITE: "the objective or its gradient is not finite",
        CROSSED_BOUNDS: "the bounds are crossed",
        STOPPED: "stopped by the callback",
        RUNNING: "running",
    }

    def __init__(self, code: Any) -> None:
        self.code = code

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.code,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Status":
        return cls(*children)

    def __str__(self) -> str:
        if not isinstance(self.code, (ConcreteArray, np.ndarray, np.generic)):
            return str(self.code)
        reason = lambda code: self._REASONS.get(code, code)
        return str(np.vectorize(reason, [object])(np.asarray(self.code)).tolist())

    def __repr__(self) -> str:
        return f"Status({self})"

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __eq__(self, other: Any) -> Any:
        return self.code == (other.code if isinstance(other, Status) else other)

    def __ne__(self, other: Any) -> Any:
        return self.code != (other.code if isinstance(other, Status) else other)

    def __int__(self) -> int:
        return int(self.code)

    def __getitem__(self, index: Any) -> "Status":
        return Status(self.code[index])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.code, dtype, copy=copy)


def first_reason(*reasons: tuple[Any, Any]) -> Array:
    """The code of the first `(holds, code)` that holds, or RUNNING."""
    status = jnp.asarray(RUNNING, jnp.int32)
    for holds, code in reversed(reasons):
        status = jnp.where(holds, jnp.asarray(code, jnp.int32), status)
    return status


class Goal(NamedTuple):
    """When to stop. What is None was not asked for."""

    tol: Any
    target: Any
    max_steps: Any

    def is_reached(self, value: Array) -> Any:
        return False if self.target is None else value <= self.target

    def at_limit_of_precision(self) -> int:
        """The status of a solver that can do no better in this floating-point type."""
        if self.tol is not None:
            return Status.PRECISION_LIMIT
        return Status.CONVERGED if self.target is None else Status.ABOVE_TARGET


def checked_goal(tol: Any, target: Any, max_steps: Any) -> Goal:
    for name, value in ("tol", tol), ("max_steps", max_steps):
        if value is not None and not isinstance(value, Tracer) and not value >= 0:
            raise ValueError(located(f"{name} must be zero or more, not {value}."))
    return Goal(tol, target, max_steps)


class MinimizeResult(NamedTuple):
    """The best parameters `x`, the value `fun` there, and the iterations and evaluations spent."""

    x: Any
    fun: Array
    nit: Array
    nfev: Array
    success: Array
    status: Status

    @property
    def history(self) -> Any:
        """The `Progress` at the start and after each iteration, if it was asked for."""
        return self._detail("history")

    @property
    def hess_inv(self) -> Any:
        """L-BFGS's `InverseHessian` at `x`, if it was asked for."""
        return self._detail("hess_inv")

    def _detail(self, name: str) -> Any:
        if name not in (details := getattr(self, "details", {})):
            raise AttributeError(f"This result has no {name}. Pass {name}=True to minimize.")
        return details[name]


@register_pytree_node_class
class DetailedResult(MinimizeResult):
    """A result that unpacks as any other, with `details` that are further leaves of its pytree."""

    details: dict[str, Any]

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.details), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "DetailedResult":
        result = cls(*children[:-1])
        result.details = children[-1]
        return result

    def _replace(self, **fields: Any) -> Any:  # type: ignore[misc]
        return detailed(MinimizeResult(*self)._replace(**fields), self.details)


def detailed(result: MinimizeResult, details: dict[str, Any]) -> MinimizeResult:
    return DetailedResult.tree_unflatten(None, (*result, details)) if details else result

"""Stopping tests for CMA-ES in its ask-and-tell form. They are those of `minimize`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.optim._cma_es import CMAESState, EvolutionStrategy
from functrace.optim._evolution import Trend, default_generations, spreads_of, status_of
from functrace.optim._status import RUNNING, Goal, Status, checked_goal
from functrace.transforms.jit.api import jit

__all__ = ["StoppingState", "StoppingStrategy", "with_stopping"]


class StoppingState(NamedTuple):
    """A `CMAESState`, `search`, whose fields it shares, and what the tests keep of its past."""

    search: CMAESState
    trend: Trend
    first_spreads: Array

    @property
    def count(self) -> Array:  # type: ignore[override]
        """The number of generations so far."""
        return self.search.count

    def __getattr__(self, name: str) -> Any:
        if name not in (*CMAESState._fields, "mean"):
            raise AttributeError(f"A StoppingState has no attribute {name!r}.")
        return getattr(self.search, name)


class StoppingStrategy(NamedTuple):
    """An `EvolutionStrategy` with three more pure functions: `stop(state)` says whether to stop,
    `status(state)` says why, and `resume(state)` takes over a state of the plain strategy."""

    init: Callable[[Any, Any], StoppingState]
    ask: Callable[[StoppingState], Any]
    tell: Callable[[StoppingState, Any], StoppingState]
    stop: Callable[[StoppingState], Array]
    status: Callable[[StoppingState], Status]
    resume: Callable[[CMAESState | StoppingState], StoppingState]


def _resume(state: CMAESState | StoppingState) -> StoppingState:
    if isinstance(state, StoppingState):
        return state
    return StoppingState(state, Trend.starting_at(state.best_value), spreads_of(state))


def _checked(state: StoppingState) -> StoppingState:
    if not isinstance(state, StoppingState):
        problem = (
            f"A strategy with stopping tests needs its own state, not a {type(state).__name__}."
        )
        raise TypeError(located(problem, "Convert a CMAESState with strategy.resume(state)."))
    return state


@jit
def _followed(trend: Trend, values: Array, old_best: Array, best: Array, tol: Any) -> Trend:
    return trend.after(values, best < old_best, tol)


@jit
def _verdict(state: StoppingState, goal: Goal) -> tuple[Array, Status]:
    if goal.max_steps is None:
        goal = goal._replace(max_steps=default_generations(*state.search.noise.shape))
    code = status_of(*state, goal)
    return code != RUNNING, Status(code)


def with_stopping(
    strategy: EvolutionStrategy, *, tol: Any = None, target: Any = None, max_steps: Any = None
) -> StoppingStrategy:
    """Add stopping tests to a strategy from `cma_es`. They do not change its candidates.

    It stops when recent values lie within `tol`, at a value of `target` or below, after `max_steps`
    generations, and when the search has shrunk to a point or run off to infinity. The defaults and
    the statuses are those of `minimize`.

    >>> from functrace.optim import cma_es
    >>> strategy = with_stopping(cma_es(sigma=0.5), target=1e-3)
    >>> state = strategy.init(jnp.zeros(2), ft.random.key(0))
    >>> while not strategy.stop(state):
    ...     state = strategy.tell(state, abs(strategy.ask(state) - 1).sum(1))
    >>> print(strategy.status(state))
    reached the target
    """
    if not isinstance(strategy, EvolutionStrategy):
        problem = f"strategy must come from cma_es(...), and is a {type(strategy).__name__}."
        raise TypeError(located(problem))
    goal = checked_goal(tol, target, max_steps)

    def tell(state: StoppingState, values: Any) -> StoppingState:
        old = _checked(state).search
        values = jnp.asarray(values, old.sigma.dtype)
        new = strategy.tell(old, values)
        trend = _followed(state.trend, values, old.best_value, new.best_value, tol)
        return state._replace(search=new, trend=trend)

    return StoppingStrategy(
        init=lambda params, key: _resume(strategy.init(params, key)),
        ask=lambda state: strategy.ask(_checked(state).search),
        tell=tell,
        stop=lambda state: _verdict(_checked(state), goal)[0],
        status=lambda state: _verdict(_checked(state), goal)[1],
        resume=_resume,
    )

"""What a solve reports and records as it goes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from functrace import numpy as jnp
from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.types import ArrayType
from functrace.optim._curvature import RecentPairs
from functrace.optim._status import Status
from functrace.optim._vectors import largest
from functrace.transforms.control_flow.callbacks import io_callback

__all__ = ["Progress"]


class Progress(NamedTuple):
    """The best parameters `x` and their value `fun`, after `nit` iterations and `nfev` evaluations.

    In a history, each leaf has a first axis with one row for each iteration.
    """

    x: Any
    fun: Any
    nit: Any
    nfev: Any


class Log(NamedTuple):
    """What an `Observer` carries through a loop. A part that was not asked for is None."""

    history: Any
    pairs: Any


class Observer(NamedTuple):
    """`report(progress)` runs in Python, and says whether to stop. A history has `rows` rows."""

    report: Callable[[Progress], bool] | None
    rows: int
    memory_size: int

    def start(self, progress: Progress) -> Log:
        blank = lambda x: jnp.zeros((self.rows, *x.shape), x.dtype)
        history = trees.map_leaves(blank, progress) if self.rows else None
        pairs = RecentPairs.empty(progress.x, self.memory_size) if self.memory_size else None
        return self.step(Log(history, pairs), progress, Status.RUNNING)[0]

    def step(self, log: Log, progress: Progress, status: Any) -> tuple[Log, Any]:
        """The log after an iteration, and `status`, unless the callback stops the solve."""
        if self.rows:
            put = lambda rows, row: rows.at[progress.nit].set(row)
            log = log._replace(history=trees.map_leaves(put, log.history, progress))
        if self.report is not None:
            stop = io_callback(self.report, ArrayType((), dtypes.bool_), progress)
            status = jnp.where(stop, Status.STOPPED, status)
        return log, status


def with_pair(log: Log, x: Array, step: Array, change: Array) -> Log:
    """Learn from a step to `x`, unless it is so short that the change of gradient is mostly noise.

    The solver's own estimate will not do: it is cleared whenever rounding stops a line search.
    """
    if log.pairs is None:
        return log
    telling = largest(step) > float(jnp.finfo(x.dtype).eps) ** 0.5 * largest(x)
    # A pair with no curvature is skipped.
    pair = jnp.where(telling, step, 1), jnp.where(telling, change, -1)
    return log._replace(pairs=log.pairs.after(*pair))


def padded(history: Progress, nit: Array) -> Progress:
    """`history`, in which the row of the last iteration fills those that were not reached."""
    rows = jnp.minimum(jnp.arange(len(history.nit), dtype=nit.dtype), nit)
    return trees.map_leaves(lambda field: field[rows], history)

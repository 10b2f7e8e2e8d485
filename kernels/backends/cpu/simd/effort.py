"""Spends LLVM's time on the functions in which a plan will spend its own.

A function's share of the time is counted within the whole plan, and apart within each while loop
and each case of a branch, since nothing tells how often those run.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from functrace.core.settings import config
from functrace.kernels.backends.cpu.llvm.builder import Effort, Function
from functrace.kernels.ir import plan as ir
from functrace.kernels.ir.parts import parts_of

_HOT_SHARE = 0.1  # of the time, from which a function gets high effort
_HASTY_SHARE = 0.005  # of the time, at most, in all the functions that get no effort
_MOST_LANES = 16
_STEP_WORK = 10  # instructions that start a step


class Timing(NamedTuple):
    """What one run of a step takes."""

    function: Function
    work: int
    threads: int


Estimate = Callable[[ir.Step], Timing | None]  # None for a step that is no call, or has no bound


def guessed_timing(step: ir.Step) -> Timing | None:
    """For a step that is not written yet. It errs on the short side, in favour of the others."""
    if isinstance(step, ir.Matmul):
        work = math.prod(step.batch) * step.m * step.n * step.k // (2 * _MOST_LANES)
    elif isinstance(step, ir.Launch):
        work = step.kernel.work // _MOST_LANES
    else:
        return None
    return Timing(Function("unwritten", []), work, config.num_threads)


def _regions(steps: Sequence[ir.Step]) -> Iterator[list[tuple[ir.Step, int]]]:
    """Sets of steps that run in a known ratio, with the number of runs of each."""
    region, pending = [], [(step, 1) for step in steps]
    while pending:
        step, runs = pending.pop()
        region.append((step, runs))
        if parts := parts_of(step):
            pending += [(inner, runs * parts.count) for inner in parts.plan.steps]
        elif isinstance(step, ir.Repeat):
            pending += [(inner, runs * step.count) for inner in step.body]
        elif isinstance(step, (ir.While, ir.Branch)):
            for body in step.cases if isinstance(step, ir.Branch) else [step.body]:
                yield from _regions(body)
    yield region


def choose_efforts(steps: Sequence[ir.Step], estimate: Estimate, main: Sequence[Function]) -> None:
    """Set the effort of each step's function, and of those in `main`, which start the steps."""
    shares: dict[Function, float] = collections.defaultdict(float)
    own_shares: dict[Sequence[Function], float] = collections.defaultdict(float)
    for region in _regions(steps):
        timings = [(timing, runs) for step, runs in region if (timing := estimate(step))]
        starting = _STEP_WORK * sum(runs for _, runs in region)
        total = max(starting + sum(x.work * runs / x.threads for x, runs in timings), 1)
        if main:
            own_shares[tuple(main)] += starting / total
        for (function, work, threads), runs in timings:
            shares[function] += work * runs / threads / total
            if function.own_work is not None:
                own_shares[function,] += function.own_work * runs / threads / total
    for function, share in shares.items():
        function.effort = Effort.HIGH if share >= _HOT_SHARE else Effort.MODERATE
    spent = 0.0
    for group in sorted(own_shares, key=lambda x: own_shares[x] / sum(len(f.lines) for f in x)):
        if spent + own_shares[group] <= _HASTY_SHARE:
            spent += own_shares[group]
            for function in group:
                function.effort = Effort.NONE

"""Choosing a schedule: a few typical ones, each improved one choice at a time by the cost model."""

import dataclasses
import functools
import math
import weakref
from collections.abc import Hashable
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.cost_model import RATES, estimate, register_limit
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Digit, Schedule
from functrace.kernels.backends.gpu.space import Choices, Placement, SearchSpace
from functrace.kernels.backends.gpu.summary import Summary
from functrace.kernels.ir.loop import Kernel, Loop, Store, stores_in
from functrace.kernels.ir.scalar import LoopVar, stride
from functrace.kernels.schedule.cost_model import Estimate

_MIN_GAIN = 0.99  # a change must bring the time down to this share
_SECONDS_PER_INSTRUCTION = 2e-9  # of code: its compilation, spread over a typical number of calls
_SLACK, _MIN_GAIN_SECONDS = 1.1, 0.5e-6  # beyond the time of memory, and of the launch
_MAX_SLOWDOWN = 1.5  # that a simpler schedule may be expected to bring
_BRIEF_SECONDS = 4e-6  # a kernel so brief has little to gain from a wider search


class Candidate(NamedTuple):
    choices: Choices
    schedule: Schedule
    estimate: Estimate

    @property
    def rank(self) -> tuple[float, float]:
        return self.estimate.rank(_SECONDS_PER_INSTRUCTION)


class Search:
    def __init__(self, kernel: Kernel, limits: Limits, placement: Placement | None = None) -> None:
        self.limits, depths = limits, [len(kernel.grid)]
        # A loop in an outer level would run again for every inner point, unless those are loops.
        for depth in range(len(kernel.grid) - 1, 0, -1) if not kernel.chunks else ():
            is_placed = not placement or placement.variable not in kernel.grid[depth:]
            if is_placed and any(isinstance(s, Loop) for s in kernel.levels[depth]):
                depths.append(depth)
                break
        self.spaces = {depth: SearchSpace(kernel, limits, depth, placement) for depth in depths}
        memory = self.spaces[len(kernel.grid)].summary.bytes / limits.bandwidth
        # A rank that leaves too little to gain. Steps with a placement have no launch to hide in.
        self._enough = 1, RATES.launch + _SLACK * memory + (0 if placement else _MIN_GAIN_SECONDS)
        self.seen: dict[Choices, Candidate | None] = {}
        self._estimates: dict[Hashable, Estimate] = {}

    def candidate(self, choices: Choices) -> Candidate | None:
        if choices not in self.seen:
            space, self.seen[choices] = self.spaces[choices.depth], None
            if schedule := space.schedule(choices):
                if (key := schedule.key) not in self._estimates:  # many choices change nothing
                    self._estimates[key] = estimate(space.summary, schedule, self.limits)
                cost = self._estimates[key]
                self.seen[choices] = Candidate(choices, self._in_one_wave(schedule, cost), cost)
        return self.seen[choices]

    def _in_one_wave(self, schedule: Schedule, cost: Estimate) -> Schedule:
        """A compiler takes registers that it can do without, and one too many halves a wave."""
        blocks = ceil_div(schedule.blocks, self.limits.processors)
        room = self.limits.registers / (blocks * schedule.block)
        is_safe = blocks > 1 and room >= max(cost.registers, self.limits.max_registers / 2)
        return dataclasses.replace(schedule, min_blocks=blocks) if is_safe else schedule

    def _improved(self, best: Candidate) -> Candidate:
        while best.rank > self._enough:
            before = best
            for changes in self.spaces[best.choices.depth].changes(best.choices):
                for change in changes:
                    other = self.candidate(best.choices._replace(**change))  # type: ignore[arg-type]
                    if other and other.rank < (best.rank[0], best.rank[1] * _MIN_GAIN):
                        best = other
                        break
            if best is before:
                break
        return best

    def best(self) -> Candidate:
        choices = [c for space in self.spaces.values() for c in space.starts()]
        first, *others = sorted(filter(None, map(self.candidate, choices)), key=lambda x: x.rank)
        best = self._improved(first)
        for start in others:
            is_promising = start.estimate.seconds < 3 * best.estimate.seconds - _BRIEF_SECONDS
            if best.rank > self._enough and (is_promising or best.estimate.excess > 1):
                best = min(best, self._improved(start), key=lambda x: x.rank)
        return best

    def ranking(self) -> list[Candidate]:
        """The best, and then the other distinct schedules that a search to the end meets."""
        best, self._enough = self.best(), (0, 0.0)
        self.best()
        ranked = [best, *sorted(filter(None, self.seen.values()), key=lambda x: x.rank)]
        distinct: dict[Hashable, Candidate] = {}
        for candidate in ranked:
            distinct.setdefault(candidate.schedule.key, candidate)
        return list(distinct.values())


def in_order(kernel: Kernel, limits: Limits) -> Schedule:
    """A schedule under which conflicting stores come from one thread, in grid order."""

    def separates(variable: LoopVar, store: Store) -> bool:
        affine = store.index.affine
        others = [affine.constant, *(k for x, k in affine.terms if x is not variable)]
        return stride(store.index, variable) == 1 and math.gcd(*others) % variable.extent == 0

    body, stores = kernel.statements, stores_in(kernel.statements)
    columns = [v for v in kernel.grid[-1:] if all(separates(v, store) for store in stores)]
    for variable in reversed(kernel.grid[: len(kernel.grid) - len(columns)]):
        body = [Loop(variable, body, sequential=True)]
    digits, block = [Digit(v, v.extent) for v in columns], max(limits.subgroup, 32)
    blocks = ceil_div(math.prod(v.extent for v in columns), block)
    return Schedule(body, digits, block, blocks, in_order=True)


@functools.lru_cache(maxsize=512)
def _memo(*problem: Hashable) -> list[Choices]:
    return []


def searched(kernel: Kernel, limits: Limits, placement: Placement | None = None) -> Candidate:
    """The best candidate. Kernels with the same text share one search."""
    search, owned = Search(kernel, limits, placement), placement and placement.variable
    geometry = placement and placement._replace(variable=None)
    memo = _memo(kernel.text, limits, geometry, *(x is owned for x in kernel.grid))
    best = memo and search.candidate(memo[0]) or search.best()
    memo[:] = [best.choices]
    return best


_chosen: weakref.WeakKeyDictionary[Kernel, tuple[Limits, Candidate]] = weakref.WeakKeyDictionary()


def best_candidate(kernel: Kernel, limits: Limits) -> Candidate:
    """Fusion, the choice of persistent kernels and code generation all ask this."""
    if kernel not in _chosen or _chosen[kernel][0] != limits:
        _chosen[kernel] = limits, searched(kernel, limits)
    return _chosen[kernel][1]


def simpler_schedule(kernel: Kernel, limits: Limits) -> Schedule:
    """For a kernel whose best schedule the compiler could not fit: one that needs few registers."""
    ranked = Search(kernel, limits).ranking()
    close = [x for x in ranked if x.rank <= (ranked[0].rank[0], _MAX_SLOWDOWN * ranked[0].rank[1])]
    return min(
        close, key=lambda x: x.estimate.registers / register_limit(x.schedule, limits)
    ).schedule


def describe(kernel: Kernel, schedule: Schedule, limits: Limits) -> str:
    if schedule.in_order:
        return f"Schedule: {schedule}."
    depth = len({digit.variable for digit in schedule.digits})
    time, registers, shared, code, _ = estimate(Summary(kernel, depth), schedule, limits)
    return (
        f"Schedule: {schedule}. Estimate: {time * 1e6:,.1f} µs, {registers} registers, "
        f"{shared:,} bytes of shared memory, {code:,} instructions."
    )


def kernel_seconds(kernel: Kernel, limits: Limits) -> float:
    cost = best_candidate(kernel, limits).estimate
    return cost.seconds if cost.excess <= 1 else math.inf


def best_schedule(kernel: Kernel, limits: Limits, deterministic: bool = False) -> Schedule:
    if kernel.has_write_conflicts and deterministic:
        return in_order(kernel, limits)
    return best_candidate(kernel, limits).schedule

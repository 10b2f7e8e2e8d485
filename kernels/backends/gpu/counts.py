"""Counting what a thread, a warp and a block do under a schedule, without lowering the kernel."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.accesses import cover, widest_vector
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Schedule, Split
from functrace.kernels.backends.gpu.summary import LINE, RANDOM, Access, Site, Summary, Variables
from functrace.kernels.ir.scalar import LoopVar

WARP, L1_BYTES = 32, 128 << 10
_SECTOR = 32  # bytes that caches move at once
_SHARED_ATOMIC = 8  # as long as so many lines of plain accesses


@dataclass
class Counts:
    """For one thread, over its whole life, unless they say otherwise."""

    instructions: float = 0
    serial: float = 0  # instructions, over the parallelism among the thread's elements
    code: float = 0
    kept: float = 0  # values that must stay in registers
    in_flight: float = 0  # the most values that it loads at once
    passing: float = 0  # the same, less those that it keeps
    waits: float = 0  # for loads
    misses: float = 0  # those of them that go beyond the first-level cache
    queued: float = 0  # the values that those bring
    shuffles: float = 0
    barriers: float = 0
    lines: float = 0  # that its warp's requests touch
    # Sectors of a block: that it reads if the first-level cache keeps all or nothing; and so on.
    read: float = 0
    read_again: float = 0
    written: float = 0
    atomic: float = 0
    unmerged: float = 0
    gathered: float = 0
    working_set: float = 0  # bytes, of one iteration of a block
    runs: float = 0  # of adjacent bytes, in all blocks
    # Bytes of arrays too large for any cache: that blocks read again after others have, that a
    # block reads again itself, and that one block reads between the two.
    reread: float = 0
    repassed: float = 0
    pass_bytes: float = 0
    longest_sum: int = 0


@functools.lru_cache(4096)
def _requests(
    offsets: tuple[int, ...], own: tuple[tuple[int, int], ...], widest: int
) -> tuple[int, int]:
    """How many vectors cover a thread's elements, which are (count, stride) apart; and how wide."""
    places = set(offsets)
    for count, step in own:
        places = {place + k * step for place in places for k in range(count)}
    vectors = cover(places, widest)
    return len(vectors), max(width for _, width in vectors)


def _footprint(
    axes: Iterable[tuple[float, float]], run: float, granule: int
) -> tuple[float, float]:
    """The runs of nearby bytes that (stride in bytes, count) axes reach: how many, and how long."""
    runs = 1.0
    for step, count in sorted(axes):
        if step <= run or step <= granule:
            run += step * (count - 1)
        else:
            runs *= count
    return runs, run


def _spanned(run: float, granule: int, alignment: int) -> float:
    """How many granules a run of bytes touches, on average."""
    return max((run + granule - min(alignment, granule, run)) / granule, 1)


def _granules(axes: list[tuple[float, float]], run: float, granule: int, alignment: int) -> float:
    runs, run = _footprint(axes, run, granule)
    return runs * _spanned(run, granule, alignment)


class _Counter:
    def __init__(self, summary: Summary, schedule: Schedule, limits: Limits) -> None:
        self.summary, self.schedule, self.limits, self.counts = summary, schedule, limits, Counts()
        s, self.grid = schedule, frozenset(summary.grid)
        # By variable: the adjacent values of a thread, how many such runs it has at once, the
        # threads of a warp along it, and the values of a block in one iteration and in all.
        self.width = {v: s.tile.get(v, 1) for v in summary.grid}
        self.unroll = dict.fromkeys(summary.grid, 1)
        per_warp = min(s.lanes, WARP) * max(WARP // (s.lanes * s.group_size), 1)
        self.warp = self._spans(per_warp)
        span = s.groups_per_block * s.unroll
        self.block = {v: n * self.width[v] for v, n in self._spans(span).items()}
        self.whole = dict(self.block)
        self.rounds = float(s.rounds)
        self.threads: dict[LoopVar, int] = {}
        self.passed: set[int] = set()  # the large slots that a loop has gone through
        self.rolled: dict[LoopVar, float] = {}  # the iterations of the enclosing loops that remain

    def _spans(self, groups: float) -> dict[LoopVar, float]:
        """How many tiles of each grid variable this many consecutive groups cover."""
        spans: dict[LoopVar, float] = dict.fromkeys(self.summary.grid, 1)
        for variable, extent, _ in self.schedule.digits:
            spans[variable] *= min(extent, groups)
            groups = max(groups / extent, 1)
        return spans

    def _elements(self, free: Variables) -> int:
        count = 1 if free.isdisjoint(self.grid) else self.schedule.unroll
        for variable in free:
            count *= self.width.get(variable, 1) * self.unroll.get(variable, 1)
        return count

    def _times(self, free: Collection[LoopVar]) -> float:
        """How often a value is computed, once it is hoisted out of the loops that it can be."""
        times, pending = 1.0, self.rounds
        if not self.grid.isdisjoint(free):
            times, pending = pending, 1
        for variable, iterations in self.rolled.items():
            pending *= iterations
            if variable in free:
                times, pending = times * pending, 1
        return times

    def visit(self, site: Site, repeats: bool, copies: int) -> float:
        """Count a site, whose passes each do all their work if it `repeats`, and whose code has
        that many `copies`. Returns the registers that it holds while it runs."""
        c, kept, reused = self.counts, 0.0, 0
        everything = self.grid.union(site.path)
        parallel = min(self._elements(everything), 4)
        for free, count in (site.total if repeats else site.distinct).items():
            code = count * self._elements(free)
            c.code += code * copies
            c.instructions += (work := code * self._times(free))
            c.serial += work / parallel
        for (free, users), count in site.invariant.items():
            deeper = any(v not in site.path and v not in self.grid for v in users)
            if deeper or self._times(users) > self._times(free):
                kept += count * self._elements(free)
        if not repeats:
            held = (sum(n * self._elements(free) for free, n in x.items()) for x in site.reused)
            kept += (reused := max(held))
        if site.accumulators:
            self._accumulators(site)
        waits = misses = loaded = 0.0
        for access, slots in site.alike:
            passes = access.passes if repeats or access.store else 1
            values, times, miss = self._access(access, slots, passes, copies)
            if not access.store:
                loaded += values * slots
                waits = max(waits, times * passes * (1 + access.chain))
                misses = max(misses, times * passes * (1 + access.chain) * miss)
        c.waits += waits
        c.misses += misses
        c.queued += misses * loaded
        c.in_flight = max(c.in_flight, loaded)
        c.passing = max(c.passing, loaded - reused)
        inner = [self._loop(child, repeats, copies) for child in site.children]
        return kept + max(inner, default=0)

    def _accumulators(self, site: Site) -> None:
        c, s, count = self.counts, self.schedule, site.accumulators
        for k, variable in enumerate(site.path, 1):
            split = s.splits.get(site.path[:k], Split())
            count *= split.trips(variable.extent) * split.width
        c.kept += count
        c.longest_sum = max(c.longest_sum, s.rounds * self._elements(self.grid))
        everything = self.grid.union(site.path)
        c.instructions += site.accumulators * self._elements(everything) * self._times(everything)
        self._all_reduce(count, 1, 1, s.lanes, 1)
        self._all_reduce(count, 1, s.lanes * s.group_size, s.groups_per_block // s.lanes, 1)

    def _all_reduce(self, values: float, times: float, step: int, count: int, stages: int) -> None:
        near = max(min(count, self.limits.subgroup // step), 1)
        shuffles, parts = near.bit_length() - 1, count // near
        code = 2.0 * shuffles
        if parts > 1:
            readers = 1 if parts <= 4 else min(near, parts)
            shuffles += readers.bit_length() - 1
            code = 2 * shuffles + 2 * parts / readers + 2
            self.counts.barriers += 2 * times * stages
        self.counts.shuffles += shuffles * times * stages
        self.counts.code += code * values
        self.counts.instructions += code * values * times
        self.counts.serial += code * values * times / 4
        self.counts.lines += code * values * times / 2

    def _loop(self, site: Site, repeats: bool, copies: int) -> float:
        assert site.loop
        c, loop, variable = self.counts, site.loop, site.loop.variable
        split = self.schedule.splits.get(site.path, Split())
        outer = self.grid.union(site.path[:-1])
        totals = sum(count * self._elements(free) for free, count in site.reductions.items())
        kept: float = totals + site.carries * self._elements(outer)
        if split.threads > 1 and totals:
            self._all_reduce(
                totals, self._times(outer), split.step, split.threads, site.reducing_passes
            )
        extent = loop.estimated_trips
        trips = split.trips(extent)
        if site.sums_floats:
            c.longest_sum = max(c.longest_sum, trips * split.width)
        unroll = min(split.unroll, trips)
        self.width[variable], self.unroll[variable] = split.width, unroll
        self.threads[variable] = split.threads
        self.warp[variable] = min(max(WARP // split.step, 1), split.threads, extent / split.width)
        self.block[variable] = min(split.threads * split.width * unroll, extent)
        self.whole[variable] = extent
        if trips > unroll or loop.sequential:
            self.rolled[variable] = trips / unroll
            c.instructions += 3 * site.passes * self._times(frozenset([variable]))
            repeats, copies = True, copies * (1 + bool(trips % unroll))
        kept += self.visit(site, repeats, copies)
        del self.width[variable], self.unroll[variable]
        self.rolled.pop(variable, None)
        return kept

    def _vectors(self, a: Access, is_atomic: bool) -> tuple[int, int, int]:
        """A thread's vectors at each of its addresses, their width, and the number of addresses."""
        s, own, steps = self.schedule, [], [a.alignment]
        addresses = 1 if self.grid.isdisjoint(a.strides) else s.unroll
        for v, step in a.strides.items():
            width, unroll = self.width.get(v, 1), self.unroll.get(v, 1)
            if not isinstance(step, int):
                addresses *= width * unroll
                continue
            threads = self.threads.get(v, 1)
            own += [x for x in [(width, step), (unroll, step * width * threads)] if x[0] > 1]
            if v in self.grid or threads > 1 or v in self.rolled:
                steps.append(step * width * (unroll if threads == 1 else 1))
        has_vector_atomics = self.limits.has_vector_atomics and a.itemsize == 4 and not s.private
        widest = widest_vector(steps, a.itemsize, self.limits.vector_bytes)
        widest = 1 if is_atomic and not has_vector_atomics else widest
        return *_requests(a.offsets, tuple(own), widest), addresses

    def _axes(self, a: Access, spans: Mapping[LoopVar, float]) -> list[tuple[float, float]]:
        axes = [(step, spans.get(v, 1)) for v, step in a.byte_strides]
        if more := len(a.offsets) - 1:
            axes.append(((a.offsets[-1] - a.offsets[0]) / more * a.itemsize, more + 1))
        return axes

    def _stored(
        self, a: Access, slots: int, is_atomic: bool, requests: float, sectors: float
    ) -> None:
        assert a.store
        c, s = self.counts, self.schedule
        if not is_atomic:
            c.written += sectors * (2 if a.store.combine else 1)
        elif s.private:
            c.lines += _SHARED_ATOMIC * requests
            c.atomic += slots * a.size * a.itemsize / _SECTOR
        else:
            merged = math.prod(self.width.get(v, 1) for v, x in a.strides.items() if x >= RANDOM)
            c.atomic += sectors
            c.unmerged += sectors / min(merged * (4 if s.merge_distance else 1), 8)

    def _block_sectors(self, a: Access, slots: int, passes: int, alignment: int) -> float:
        """Those that a block touches in all. For a large array, it notes the traffic of memory."""
        c, s, nbytes = self.counts, self.schedule, a.elements * a.itemsize
        runs, run = _footprint(self._axes(a, self.whole), a.itemsize, _SECTOR)
        rounds = 1 if self.grid.isdisjoint(a.strides) else s.rounds
        each_round = runs * _spanned(run, _SECTOR, alignment)
        if 4 * a.size * a.itemsize > self.limits.cache_bytes:
            c.runs += slots * runs * rounds * s.blocks * min(run / 64, 1)
            c.reread += slots * max(each_round * rounds * s.blocks * _SECTOR - nbytes, 0)
            if not a.store:
                c.repassed += slots * (passes - (a.slot not in self.passed)) * nbytes
            if a.path:
                self.passed.add(a.slot)
                c.pass_bytes += slots * each_round * _SECTOR
        return each_round * rounds

    def _miss_rate(
        self, a: Access, slots: int, passes: int, times: float, sectors: float, alignment: int
    ) -> float:
        """Count a load's traffic from the last-level cache. Returns the share that waits for it."""
        c, s, nbytes = self.counts, self.schedule, a.size * a.itemsize
        requests = times * ceil_div(s.block, WARP)
        if 2 * nbytes <= L1_BYTES:  # each processor reads it once
            sectors = min(sectors, nbytes / _SECTOR * min(self.limits.processors / s.blocks, 1) + 1)
            c.read += slots * sectors
            return min(sectors / requests, 1)
        if a.is_gathered:
            c.gathered += slots * sectors
            return 1
        axes = self._axes(a, self.block)
        each = _granules(axes, a.itemsize, _SECTOR, alignment)
        c.read += slots * sectors
        c.read_again += slots * max(each * times * passes - sectors, 0)
        c.working_set += slots * LINE * _granules(axes, a.itemsize, LINE, alignment)
        return min(8 * sectors / requests, 1)

    def _access(
        self, a: Access, slots: int, passes: int, copies: int
    ) -> tuple[float, float, float]:
        """Count it for that many slots. Returns the registers that one fills, how often it runs,
        and the share that misses L1."""
        c, size, warps = self.counts, a.itemsize, ceil_div(self.schedule.block, WARP)
        is_atomic = bool(a.store and a.store.combine and self.summary.kernel.has_write_conflicts)
        vectors, width, addresses = self._vectors(a, is_atomic)
        times = self._times(self.grid.union(a.path) if a.store else a.strides)
        requests = slots * vectors * addresses * times * passes
        code = slots * (vectors + 2) * addresses * passes
        c.code += code * copies
        c.instructions += code * times
        c.serial += code * times / 2
        alignment = a.line_alignment
        warp = [(x * self.width.get(v, 1), self.warp.get(v, 1)) for v, x in a.byte_strides]
        c.lines += requests * _granules(warp, width * size, LINE, alignment)
        sectors = self._block_sectors(a, slots, passes, alignment)
        if a.store:
            each = _granules(warp, width * size, _SECTOR, alignment)
            self._stored(a, slots, is_atomic, requests, requests * each * warps)
            return 0, times, 0
        registers = vectors * addresses * max(width * size / 4, 1)
        return registers, times, self._miss_rate(a, slots, passes, times, sectors, alignment)


def count(summary: Summary, schedule: Schedule, limits: Limits) -> Counts:
    counter = _Counter(summary, schedule, limits)
    c = counter.counts
    kept = counter.visit(summary.root, False, 1)
    c.kept += kept
    indexing = schedule.unroll * (4 * len(schedule.digits) + 2)
    c.code += indexing
    c.instructions += indexing * schedule.rounds + 10 + 3 * len(summary.kernel.slots)
    return c

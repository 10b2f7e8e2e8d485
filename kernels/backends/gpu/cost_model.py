"""The GPU cost model: the time, registers, shared memory and code size of a scheduled kernel.

`count` follows the lowering without doing it, and counts what a thread, a subgroup and a block
do. `seconds` turns the counts into the time of each resource that may limit the kernel, and takes
a smooth maximum. Its rates were fitted to measured kernels: see benchmarks/schedules.py.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.accesses import cover, widest_vector
from functrace.kernels.backends.gpu.builder import EXCHANGE_BYTES
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Schedule, Split
from functrace.kernels.backends.gpu.summary import RANDOM, Access, Site, Summary, Variables
from functrace.kernels.ir.scalar import LoopVar

MAX_SERIAL_SUM = 4096  # a float32 sum in one thread loses accuracy as it grows
MAX_CODE = 6000  # instructions of an unrolled kernel
_WARP, _SECTOR, _LINE, _L1_BYTES = 32, 32, 128, 128 << 10
_BASE_REGISTERS, _MAX_RESIDENT_BLOCKS = 18, 32


class Rates(NamedTuple):
    """Cycles of one processor, unless they say otherwise."""

    launch: float = 1.08e-06  # seconds
    sharpness: float = 1.87  # the norm that stands for a maximum
    memory_efficiency: float = 1.08  # of the stated bandwidth
    warm: float = 0.59  # the share of the last-level cache that a kernel finds its data in
    short_run: float = 0.183  # more memory time for each 64 bytes that begin a run
    reread: float = 0.0669  # the share of a large array's reads by other blocks that reach memory
    reach: float = 1.24  # the share of the last-level cache that serves a block's second pass
    tail: float = 0.0625  # of one wave of blocks, during which the device is part idle
    instruction: float = 0.222  # for a warp
    line: float = 0.794  # that one request touches in the first-level cache
    sector_read: float = 0.502  # from the last level to the first
    sector_written: float = 1.06
    sector_atomic: float = 5.15
    contention: float = 0.513  # of atomics that no thread has merged, for each that one has
    scattered: float = 0.323  # the share of gathered reads that need a sector of their own
    lone_sector: float = 0.411  # for a processor that has the last level to itself
    block: float = 65.4  # to start one
    dependent: float = 2.93  # the latency of an instruction that waits for the one before
    fetch: float = 0.915  # of an instruction, when it first runs
    l1_latency: float = 76.9
    l2_latency: float = 152.0
    memory_latency: float = 604.0
    queue: float = 8.24  # for each more value that a thread loads at once
    shuffle: float = 16.2
    barrier: float = 46.7
    working_set: float = 0.222  # as a share of the first-level cache, that loses half its reuse
    appetite: float = 0.892  # for registers, relative to `registers`
    crowding: float = 0.935  # the slowdown of a kernel that needs all its registers
    bulk: float = 0.0566  # the slowdown for each thousand instructions of code
    grain: float = 0.0176  # and for each thousand threads that a block keeps to its end


RATES = Rates()


@dataclass
class Counts:
    """For one thread, over its whole life, unless they say otherwise."""

    instructions: float = 0
    serial: float = 0  # instructions, over the parallelism among the thread's elements
    code: float = 0
    kept: float = 0  # values that must stay in registers
    in_flight: float = 0  # the most values that it loads at once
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


class Estimate(NamedTuple):
    seconds: float
    registers: int
    shared_bytes: int
    code: int
    excess: float  # how far it goes over the tightest budget; at most 1 if it keeps to them all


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


def _granules(axes: list[tuple[float, float]], run: float, granule: int, alignment: int) -> float:
    runs, run = _footprint(axes, run, granule)
    return runs * max((run + granule - min(alignment, granule, run)) / granule, 1)


class _Counter:
    def __init__(self, summary: Summary, schedule: Schedule, limits: Limits) -> None:
        self.summary, self.schedule, self.limits, self.counts = summary, schedule, limits, Counts()
        s, self.grid = schedule, frozenset(summary.grid)
        # By variable: the adjacent values of a thread, how many such runs it has at once, the
        # threads of a warp along it, and the values of a block in one iteration and in all.
        self.width = {v: s.tile.get(v, 1) for v in summary.grid}
        self.unroll = dict.fromkeys(summary.grid, 1)
        per_warp = min(s.lanes, _WARP) * max(_WARP // (s.lanes * s.group_size), 1)
        self.warp = self._spans(per_warp)
        span = s.groups_per_block * s.unroll
        self.block = {v: n * self.width[v] for v, n in self._spans(span).items()}
        self.whole = dict(self.block)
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

    def _times(self, free: Variables) -> float:
        """How often a value is computed, once it is hoisted out of the loops that it can be."""
        times, pending = 1.0, self.schedule.rounds
        if not free.isdisjoint(self.grid):
            times, pending = pending, 1
        for variable, iterations in self.rolled.items():
            pending *= iterations  # type: ignore[assignment]
            if variable in free:
                times, pending = times * pending, 1
        return times

    def visit(self, site: Site, repeats: bool, copies: int) -> float:
        """Count a site, whose passes each do all their work if it `repeats`, and whose code has
        that many `copies`. Returns the registers that it holds while it runs."""
        c, kept = self.counts, 0.0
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
            kept += max(sum(n * self._elements(free) for free, n in x.items()) for x in site.reused)
        if site.accumulators:
            self._accumulators(site)
        waits = misses = loaded = 0.0
        for access in site.accesses:
            if not (access.store and access.store.partial):
                passes = access.passes if repeats or access.store else 1
                values, times, miss = self._access(access, passes, copies)
                if not access.store:
                    loaded += values
                    waits = max(waits, times * passes * (1 + access.chain))
                    misses = max(misses, times * passes * (1 + access.chain) * miss)
        c.waits, c.misses, c.in_flight = (
            c.waits + waits,
            c.misses + misses,
            max(c.in_flight, loaded),
        )
        c.queued += misses * loaded
        return kept + max(
            (self._loop(child, repeats, copies) for child in site.children), default=0
        )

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
        kept = totals + site.carries * self._elements(outer)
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
        self.warp[variable] = min(max(_WARP // split.step, 1), split.threads, extent / split.width)
        self.block[variable] = min(split.threads * split.width * unroll, extent)
        self.whole[variable] = extent
        if trips > unroll or loop.sequential:
            self.rolled[variable] = trips / unroll
            c.instructions += 3 * site.passes * self._times(frozenset([variable]))
            repeats, copies = True, copies * (1 + bool(trips % unroll))
        kept += self.visit(site, repeats, copies)
        for table in self.width, self.unroll, self.rolled:
            table.pop(variable, None)  # type: ignore[attr-defined]
        return kept

    def _access(self, a: Access, passes: int, copies: int) -> tuple[float, float, float]:
        """Returns the registers that it fills, how often it runs, and the share that misses L1."""
        c, s, size, free = self.counts, self.schedule, a.itemsize, frozenset(a.strides)
        own, steps, separate = [], [a.alignment], 1 if free.isdisjoint(self.grid) else s.unroll
        warp, block, whole = [], [], []
        for v, step in a.strides.items():
            width, unroll = self.width.get(v, 1), self.unroll.get(v, 1)
            if isinstance(step, int):
                threads = self.threads.get(v, 1)
                own += [(width, step)] * (width > 1) + [(unroll, step * width * threads)] * (
                    unroll > 1
                )
                if v in self.grid or threads > 1 or v in self.rolled:
                    steps.append(step * width * (unroll if threads == 1 else 1))
            else:
                separate *= width * unroll
            if self.warp.get(v, 1) > 1:
                warp.append((step * width * size, self.warp[v]))
            block.append((step * size, self.block.get(v, 1)))
            whole.append((step * size, self.whole.get(v, 1)))
        is_atomic = bool(a.store and a.store.combine and self.summary.kernel.has_write_conflicts)
        has_vectors = (
            not is_atomic or self.limits.has_vector_atomics and size == 4 and not s.private
        )
        widest = widest_vector(steps, size, self.limits.vector_bytes) if has_vectors else 1
        vectors, width = _requests(a.offsets, tuple(own), widest)
        times = self._times(self.grid.union(a.path) if a.store else free)
        requests = vectors * separate * times * passes
        c.code += (code := (vectors + 2) * separate * passes) * copies
        c.instructions += code * times
        c.serial += code * times / 2
        far = (int(step) for step, _ in whole if step >= _LINE or step % size)
        alignment = math.gcd(a.alignment * size, a.offsets[0] * size, _LINE, *far)
        lines = _granules(warp, width * size, _LINE, alignment)
        c.lines += requests * lines
        warps = ceil_div(s.block, _WARP)
        if a.store:
            sectors = requests * warps * _granules(warp, width * size, _SECTOR, alignment)
            if not is_atomic:
                c.written += sectors * (2 if a.store.combine else 1)
            elif s.private:
                c.lines += 8 * requests
                c.atomic += a.size * size / _SECTOR
            else:
                c.atomic += sectors
                merged = math.prod(
                    self.width.get(v, 1) for v, x in a.strides.items() if x >= RANDOM
                )
                c.unmerged += sectors / min(merged * (4 if s.merge_distance else 1), 8)
        if len(a.offsets) > 1:
            step = (a.offsets[-1] - a.offsets[0]) / (len(a.offsets) - 1) * size
            block.append((step, len(a.offsets)))
            whole.append((step, len(a.offsets)))
        runs, run = _footprint(whole, size, _SECTOR)
        rounds = 1 if free.isdisjoint(self.grid) else s.rounds
        once = runs * max((run + _SECTOR - min(alignment, run, _SECTOR)) / _SECTOR, 1) * rounds
        nbytes = a.size * size
        if 4 * nbytes > self.limits.cache_bytes:
            c.runs += runs * rounds * s.blocks * min(run / 64, 1)
            c.reread += max(once * s.blocks * _SECTOR - a.elements * size, 0)
            if not a.store and (passes > 1 or a.slot in self.passed):
                c.repassed += (passes - (a.slot not in self.passed)) * a.elements * size
            if a.path:
                self.passed.add(a.slot)
                c.pass_bytes += once / rounds * _SECTOR
        if a.store:
            return 0, times, 0
        if 2 * nbytes > _L1_BYTES and RANDOM in a.strides.values():
            c.gathered += once
            return vectors * separate * max(width * size / 4, 1), times, 1
        if 2 * nbytes <= _L1_BYTES:  # each processor reads it once
            once = min(once, nbytes / _SECTOR * min(self.limits.processors / s.blocks, 1) + 1)
        else:
            each = _granules(block, size, _SECTOR, alignment)
            c.read_again += max(each * times * passes - once, 0)
            c.working_set += _LINE * _granules(block, size, _LINE, alignment)
        c.read += once
        miss = min(once / (times * warps) * (1 if 2 * nbytes <= _L1_BYTES else 8), 1)
        return vectors * separate * max(width * size / 4, 1), times, miss


def count(summary: Summary, schedule: Schedule, limits: Limits) -> Counts:
    counter = _Counter(summary, schedule, limits)
    c = counter.counts
    kept = counter.visit(summary.root, False, 1)
    c.kept += kept
    indexing = schedule.unroll * (4 * len(schedule.digits) + 2)
    c.code += indexing
    c.instructions += indexing * schedule.rounds + 10 + 3 * len(summary.kernel.slots)
    return c


def register_limit(schedule: Schedule, limits: Limits) -> int:
    return min(limits.max_registers, limits.registers // (schedule.block * schedule.min_blocks))


def registers(c: Counts) -> float:
    """What a compiler takes if it may. It can hold fewer, by loading less at once."""
    return 20 + 0.62 * c.kept + 1.8 * math.sqrt(c.in_flight) + 0.55 * math.sqrt(c.code)


def seconds(
    c: Counts, schedule: Schedule, nbytes: int, shared: int, limits: Limits, rates: Rates = RATES
) -> float:
    s, r, wanted, most = schedule, rates, registers(c), register_limit(schedule, limits)
    # A compiler takes more or fewer than that, so on average half a block's room is lost.
    fitting = limits.registers / (min(wanted * r.appetite, most) * s.block) - 0.5
    fitting = min(fitting, limits.max_threads // s.block, 4 * limits.shared_bytes // (shared + 1))
    fitting = max(min(fitting, _MAX_RESIDENT_BLOCKS), s.min_blocks)
    blocks = ceil_div(s.blocks, limits.processors)  # of the busiest processor
    resident, warps = min(blocks, fitting), blocks * ceil_div(s.block, _WARP)
    waves = blocks / resident + 0.5 * min(blocks / resident - 1, 1)

    lost = _overflow(c.working_set * resident / (_L1_BYTES * r.working_set))
    read = c.read + c.read_again * lost + c.gathered * r.scattered
    atomic = c.atomic * r.sector_atomic + c.unmerged * r.contention
    sectors = read * r.sector_read + c.written * r.sector_written + atomic
    cold = _overflow(nbytes / (limits.cache_bytes * r.warm))
    at_once = min(resident * limits.processors, s.blocks)
    lost = _overflow(c.pass_bytes * at_once / (limits.cache_bytes * r.reach))
    moved = cold * (nbytes + c.runs * 64 * r.short_run + c.reread * r.reread + c.repassed * lost)

    # Other kernels may have evicted what would fit, so a large array's loads are taken to be slow.
    latency = r.l2_latency + max(cold, min(nbytes / limits.cache_bytes, 0.5)) * (
        r.memory_latency - r.l2_latency
    )
    chain = (
        c.serial * r.dependent + c.waits * r.l1_latency + c.misses * latency + c.queued * r.queue
    )
    chain += c.shuffles * r.shuffle + c.barriers * r.barrier
    cycles = (
        moved / (limits.bandwidth * r.memory_efficiency) * limits.hertz,
        sectors * s.blocks / limits.processors,
        (read + c.written + c.atomic) * blocks * r.lone_sector,
        c.lines * warps * r.line,
        c.instructions * max(warps, 4) * r.instruction,
        chain * waves + c.code * r.fetch,
        blocks * r.block,
    )
    slowdown = 1 + r.crowding * max(wanted / most - 0.5, 0) ** 2 + r.bulk * c.code / 1000
    slowdown += (r.tail / waves + r.grain * s.block / 1000) * (blocks > resident)
    bound = sum(x**r.sharpness for x in cycles) ** (1 / r.sharpness)
    return r.launch + slowdown * bound / limits.hertz


def _overflow(ratio: float) -> float:
    """The share of reuse that a cache loses, for a working set of that many times its size."""
    return ratio**4 / (1 + ratio**4)


def shared_bytes(summary: Summary, schedule: Schedule, c: Counts) -> int:
    private: Mapping = schedule.private
    copies = sum(summary.kernel.slots[k].size * dtype.itemsize for k, (_, dtype) in private.items())
    return copies + EXCHANGE_BYTES * bool(c.barriers)


def estimate(summary: Summary, schedule: Schedule, limits: Limits) -> Estimate:
    c = count(summary, schedule, limits)
    shared, most = shared_bytes(summary, schedule, c), register_limit(schedule, limits)
    excess = max(
        (_BASE_REGISTERS + max(c.kept, (c.kept + c.in_flight) * schedule.is_jammed / 2)) / most,
        shared / limits.shared_bytes,
        c.code / MAX_CODE,
        c.longest_sum / MAX_SERIAL_SUM,
    )
    time = seconds(c, schedule, summary.bytes, shared, limits)
    return Estimate(time, int(registers(c)), shared, int(c.code), excess)

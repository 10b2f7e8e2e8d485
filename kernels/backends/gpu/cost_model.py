"""A GPU's side of the cost model: a scheduled kernel's time, registers, shared memory and code.

`seconds` turns a schedule's `Counts` into the time of each resource that may limit the kernel, and
takes a smooth maximum. Its rates were fitted to kernels timed on an H200, by
benchmarks/schedules.py; the device's `Limits` carry them over to others.
"""

import math
from typing import NamedTuple

from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.builder import EXCHANGE_BYTES
from functrace.kernels.backends.gpu.counts import L1_BYTES, WARP, Counts, count
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Schedule
from functrace.kernels.backends.gpu.summary import Summary
from functrace.kernels.schedule.cost_model import Estimate, bottleneck

MAX_SERIAL_SUM = 4096  # a float32 sum in one thread loses accuracy as it grows
MAX_CODE = 6000  # instructions of an unrolled kernel
_BASE_REGISTERS, _MAX_RESIDENT_BLOCKS = 18, 32


class Rates(NamedTuple):
    """Cycles of one processor, unless they say otherwise."""

    launch: float = 1.08e-06  # seconds
    sharpness: float = 1.91  # the norm that stands for a maximum
    memory_efficiency: float = 1.07  # of the stated bandwidth
    warm: float = 0.581  # the share of the last-level cache that a kernel finds its data in
    short_run: float = 0.18  # more memory time for each 64 bytes that begin a run
    reread: float = 0.0591  # the share of a large array's reads by other blocks that reach memory
    reach: float = 1.21  # the share of the last-level cache that serves a block's second pass
    tail: float = 0.0722  # of one wave of blocks, during which the device is part idle
    instruction: float = 0.221  # for a warp
    line: float = 0.819  # that one request touches in the first-level cache
    sector_read: float = 0.442  # from the last level to the first
    sector_written: float = 1.09
    sector_atomic: float = 4.89
    contention: float = 0.454  # of atomics that no thread has merged, for each that one has
    scattered: float = 0.314  # the share of gathered reads that need a sector of their own
    lone_sector: float = 0.477  # for a processor that has the last level to itself
    block: float = 76.8  # to start one
    dependent: float = 3.79  # the latency of an instruction that waits for the one before
    fetch: float = 0.841  # of an instruction, when it first runs
    l1_latency: float = 79.6
    l2_latency: float = 103.0
    memory_latency: float = 602.0
    queue: float = 8.04  # for each more value that a thread loads at once
    shuffle: float = 15.9
    barrier: float = 42.1
    working_set: float = 0.217  # as a share of the first-level cache, that loses half its reuse
    appetite: float = 0.841  # for registers, relative to `registers`
    crowding: float = 0.794  # the slowdown of a kernel that needs all its registers
    bulk: float = 0.0517  # the slowdown for each thousand instructions of code
    grain: float = 0.0138  # and for each thousand threads that a block keeps to its end


RATES = Rates()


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
    resident, warps = min(blocks, fitting), blocks * ceil_div(s.block, WARP)
    waves = blocks / resident + 0.5 * min(blocks / resident - 1, 1)

    lost = _overflow(c.working_set * resident / (L1_BYTES * r.working_set))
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
    return r.launch + slowdown * bottleneck(cycles, r.sharpness) / limits.hertz


def _overflow(ratio: float) -> float:
    """The share of reuse that a cache loses, for a working set of that many times its size."""
    return ratio**4 / (1 + ratio**4)


def shared_bytes(summary: Summary, schedule: Schedule, c: Counts) -> int:
    private = schedule.private
    copies = sum(summary.kernel.slots[k].size * dtype.itemsize for k, (_, dtype) in private.items())
    return copies + EXCHANGE_BYTES * bool(c.barriers)


def estimate(summary: Summary, schedule: Schedule, limits: Limits) -> Estimate:
    c = count(summary, schedule, limits)
    shared, most = shared_bytes(summary, schedule, c), register_limit(schedule, limits)
    excess = max(
        (_BASE_REGISTERS + c.kept + 0.7 * c.passing * schedule.is_jammed) / most,
        shared / limits.shared_bytes,
        c.code / MAX_CODE,
        c.longest_sum / MAX_SERIAL_SUM,
    )
    time = seconds(c, schedule, summary.bytes, shared, limits)
    return Estimate(time, int(registers(c)), shared, int(c.code), excess)

"""The GPU schedule: which thread runs which part of a kernel.

A thread group, most often of one thread, runs each grid point, and the iterations of the point's
long loops are distributed over its threads. A thread may also hold several elements, for several
values of one variable, in registers; it reads and writes those by vectorized accesses of up to 16
bytes. The aims throughout are coalescing, and enough threads for full occupancy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from functrace.core.dtypes import DType, float32, float64
from functrace.core.types import ceil_div
from functrace.kernels.backends.cuda.driver import Limits
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, stores_in, walk, work_of
from functrace.kernels.ir.scalar import Const, Load, LoopVar, Node, Op, stride

WARP = 32
BLOCK = 256
MAX_GROUP = 1024
_VECTOR_BYTES = 16
_MAX_ELEMENTS = 32  # of one value, in a thread's registers
_MAX_CAPPED_STATEMENTS = 100  # a longer kernel has too many live values to guess its registers
_INDEX_REGISTERS = 8  # for addresses and counters
_MAX_UNROLLED_WORK = 4096
_MAX_UNDISTRIBUTED = 4  # no loop this short is worth distributing
_MAX_SERIAL_SUM = 4096  # a float32 sum in one thread loses accuracy as it grows
_MAX_PRIVATE_BYTES = 40 << 10  # every GPU gives a block 48 KiB, and reductions need some
_UPDATES_PER_COPY = 4  # a privatized copy pays off if each element gets this many updates
_MIN_COPIES = 16  # privatized copies, one in each block


class Digit(NamedTuple):
    """A mixed-radix digit of a thread group's index. It adds `digit * stride` to `variable`."""

    variable: LoopVar
    extent: int
    stride: int


class Distribution(NamedTuple):
    """A block-cyclic distribution of a loop over `threads`, `width` iterations at a time. If it is
    `resident`, a thread keeps all its iterations' values in registers, for later loops to reuse."""

    threads: int
    width: int
    trips: int
    resident: bool

    @property
    def elements(self) -> int:
        return self.width * self.trips if self.resident else self.width


@dataclass
class Mapping:
    statements: Sequence[Statement]  # what a thread group runs
    digits: Sequence[Digit]  # the least significant first
    width: int = 1  # the vector width along the first digit's variable
    group_size: int = 1
    interleaved: bool = False  # consecutive threads belong to consecutive groups
    block: int = BLOCK
    blocks: int = 1
    min_blocks: int = 1  # that one multiprocessor must hold at once, which caps the registers
    distributions: dict[LoopVar, Distribution] = field(default_factory=dict)  # by loop variable
    persistent: bool = False  # the blocks cover the grid by a grid-stride loop
    in_order: bool = False  # conflicting stores come from one thread, so none need be atomic
    # The slots that are privatized in shared memory: how stores combine there, and in what type.
    private: dict[int, tuple[Op, DType]] = field(default_factory=dict)

    @property
    def groups(self) -> int:
        return math.prod(digit.extent for digit in self.digits)

    @property
    def groups_per_block(self) -> int:
        return self.block // self.group_size


class Access(NamedTuple):
    """A load or store, with the variables of the loops around it."""

    index: Node  # type: ignore[assignment]
    itemsize: int
    size: int
    loops: tuple[LoopVar, ...]
    store: Store | None
    slot: int

    @property
    def traffic(self) -> int:
        return self.itemsize * math.prod(variable.extent for variable in self.index.free)

    def is_contiguous(self, variable: LoopVar) -> bool:
        return stride(self.index, variable) in (1, -1)

    def is_scattered(self, variable: LoopVar) -> bool:
        return stride(self.index, variable) not in (0, 1, -1)


def _ceil_pow2(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def _is_aligned(index: Node, variable: LoopVar, width: int) -> bool:
    """Whether each `width` values of `variable` index one aligned, contiguous run."""
    offsets = [index.affine.constant, *(k for x, k in index.affine.terms if x is not variable)]
    return stride(index, variable) == 1 and math.gcd(*offsets) % width == 0


def is_vectorized(index: Node, size: int, variable: LoopVar, width: int) -> bool:
    """Whether `width` values of `variable` address one aligned vector within `size` elements."""
    is_inside = size % width == 0 or index.high < size
    return width > 1 and is_inside and _is_aligned(index, variable, width)


def _accesses(
    kernel: Kernel, statements: Sequence[Statement], loops: tuple[LoopVar, ...] = ()
) -> Iterator[Access]:
    for s in statements:
        if isinstance(s, Loop):
            yield from _accesses(kernel, s.body, (*loops, s.variable))
        elif isinstance(s, Store):
            slot = kernel.slots[s.slot]
            yield Access(s.index, slot.dtype.itemsize, slot.size, loops, s, s.slot)
        elif isinstance(s, Load):
            yield Access(s.index, s.dtype.itemsize, kernel.slots[s.slot].size, loops, None, s.slot)


def _loops(statements: Sequence[Statement]) -> list[Loop]:
    return [s for s in statements if isinstance(s, Loop)]


def _vector_width(accesses: Sequence[Access], variable: LoopVar) -> int:
    """The widest vector that suits the accesses that move most of the data along `variable`."""
    moving = [a for a in accesses if variable in a.index.free and not (a.store and a.store.partial)]
    heavy = [a for a in moving if 8 * a.traffic >= max(b.traffic for b in moving)]
    for width in (8, 4, 2):
        vectorized = [a for a in heavy if is_vectorized(a.index, a.size, variable, width)]
        fits = all(width * a.itemsize <= _VECTOR_BYTES for a in vectorized)
        if vectorized and fits and variable.extent % width == 0:
            return width
    return 1


def _split_grid(kernel: Kernel) -> tuple[list[LoopVar], list[Statement]]:
    """The variables that number the thread groups, and what each group runs.

    A long loop in an outer level must not run again for every inner point, so there the inner
    variables become loops.
    """
    outer = [k for k, level in enumerate(kernel.levels[:-1]) if _max_extent(level) > WARP]
    if not outer or kernel.chunks or not max(outer):
        return list(kernel.grid), kernel.statements
    depth, inner = max(outer), list(kernel.levels[-1])
    for k in reversed(range(depth, len(kernel.grid))):
        inner = [*kernel.levels[k], Loop(kernel.grid[k], inner)]
    return list(kernel.grid[:depth]), [s for level in kernel.levels[:depth] for s in level] + inner


def _max_extent(statements: Sequence[Statement]) -> int:
    return max((s.variable.extent for s in walk(statements) if isinstance(s, Loop)), default=0)


class _Scheduler:
    def __init__(self, kernel: Kernel, limits: Limits, grid: list[LoopVar], body: list[Statement]):
        self.kernel, self.limits, self.body = kernel, limits, body
        self.accesses = list(_accesses(kernel, body))
        self.points = math.prod(variable.extent for variable in grid)
        # Enough threads to hide the latency of memory.
        self.min_threads = limits.processors * 1024
        # The most contiguous variable goes to neighbouring threads; among equals, the last.
        self.grid = sorted(grid[::-1], key=lambda variable: -self.contiguous_traffic(variable))
        self.minor = self.grid[0] if grid else None  # the fastest-varying grid variable

    def contiguous_traffic(self, variable: LoopVar) -> int:
        return sum(a.traffic for a in self.accesses if a.is_contiguous(variable))

    def streamed(self, variable: LoopVar) -> list[Access]:
        """The accesses in a loop with no reuse across iterations or neighbouring grid points."""
        return [
            a
            for a in self.accesses
            if variable in a.loops
            and a.index.free.issuperset(a.loops)
            and (self.minor is None or self.minor in a.index.free)
        ]

    def coalescing_gain(self, variable: LoopVar) -> int:
        """How much more traffic coalesces with threads along a loop than along the grid."""
        return sum(
            a.traffic * (bool(self.minor and a.is_scattered(self.minor)) - a.is_scattered(variable))
            for a in self.streamed(variable)
        )

    def is_broadcast(self, variable: LoopVar) -> bool:
        """Whether a loop's iterations read far apart, and every grid point reads the same."""
        inside = [a for a in self.accesses if variable in a.index.free]
        far = any(a.is_scattered(variable) for a in inside)
        return far and self.points >= WARP and not any(self.minor in a.index.free for a in inside)

    def distributable(self, statements: Sequence[Statement]) -> Iterator[Loop]:
        """In each nest, the loop to distribute over a thread group."""
        for loop in _loops(statements):
            inner = list(self.distributable(loop.body))
            if any(self.prefers(other.variable, loop.variable) for other in inner):
                yield from inner
            elif loop.variable.extent > _MAX_UNDISTRIBUTED:
                yield loop

    def prefers(self, inner: LoopVar, outer: LoopVar) -> bool:
        if inner.extent > outer.extent < WARP:
            return True
        # Coalescing counts for less than occupancy.
        starves = self.points * inner.extent < self.min_threads and outer.extent >= 4 * inner.extent
        is_closer = self.coalescing_gain(inner) > max(self.coalescing_gain(outer), 0)
        return inner.extent >= WARP // 2 and is_closer and not starves

    def choose(self) -> Mapping:
        mapping = Mapping(self.body, [])
        sequential = any(isinstance(s, Loop) and s.sequential for s in walk(self.body))
        distributed = [] if sequential else list(self.distributable(self.body))
        if distributed:
            self.choose_group_size(mapping, distributed)
        along_loops = mapping.group_size > 1 and not mapping.interleaved
        if self.minor and not (sequential or along_loops):
            width = _vector_width(self.accesses, self.minor)
            # What is loaded ahead of a loop stays in registers, once for each element.
            held = sum(
                self.minor in a.index.free and not (a.loops or a.store) for a in self.accesses
            )
            while width > 1 and _loops(self.body) and width * held > 2 * _MAX_ELEMENTS:
                width //= 2
            is_atomic = self.kernel.has_write_conflicts
            may_vectorize = not is_atomic or self.has_vector_atomics(self.minor, width)
            if may_vectorize and self.points * mapping.group_size >= width * self.min_threads // 4:
                mapping.width = width
        mapping.digits = self.digits(mapping)
        self.choose_blocks(mapping)
        for variable in [loop.variable for loop in distributed] if mapping.group_size > 1 else []:
            mapping.distributions[variable] = self.distribute(mapping, variable, mapping.group_size)
        for loop in walk(self.body):
            if isinstance(loop, Loop) and not sequential and not _loops(loop.body):
                alone = self.distribute(mapping, loop.variable, 1)
                if alone.width > 1:
                    mapping.distributions.setdefault(loop.variable, alone)
        if self.kernel.chunks and sum(1 for _ in walk(self.body)) <= _MAX_CAPPED_STATEMENTS:
            self.keep_to_one_wave(mapping)
        return mapping

    def keep_to_one_wave(self, mapping: Mapping) -> None:
        """Chunks are few and long, so a few registers too many, which leave some for a second
        wave, double the time. Cap the registers where what must stay in them fits."""
        splits = mapping.distributions

        def elements(a: Access) -> int:
            if a.store and not a.store.partial:
                return 0
            own = [splits.get(variable) for variable in a.loops]
            # An accumulator, or a load that NVRTC hoists out of the loop over the grid.
            if a.store or a.index.free.isdisjoint(self.grid):
                return math.prod(s.trips * s.width if s else v.extent for s, v in zip(own, a.loops))
            return math.prod(s.elements if s and s.resident else 0 for s in own)

        distinct = {(a.slot, a.index): a for a in self.accesses}.values()
        held = sum(elements(a) * max(a.itemsize // 4, 1) for a in distinct)
        intermediates = 2 * max((split.elements for split in splits.values()), default=1)
        needed = (held + intermediates) * mapping.width + _INDEX_REGISTERS
        blocks = ceil_div(mapping.blocks, self.limits.processors)
        if needed * mapping.block * blocks <= self.limits.registers:
            mapping.min_blocks = blocks

    def has_vector_atomics(self, variable: LoopVar, width: int) -> bool:
        """Whether one atomic instruction can do each store for a whole vector. Small outputs do
        better with privatization."""
        return (
            self.limits.architecture >= 90
            and width == 4
            and all(
                (a.store.combine, a.store.value.dtype) == (Op.ADD, float32)
                and is_vectorized(a.index, a.size, variable, width)
                and a.size * a.itemsize > _MAX_PRIVATE_BYTES
                for a in self.accesses
                if a.store
            )
        )

    def choose_group_size(self, mapping: Mapping, distributed: list[Loop]) -> None:
        main = max(distributed, key=lambda loop: work_of([loop])).variable
        gain = sum(map(self.coalescing_gain, {loop.variable for loop in distributed}))
        summed = [a.loops for a in self.accesses if a.store and a.store.partial]
        widest_sum = max((v.extent for loops in summed for v in loops), default=0)
        concurrent = min(self.points, self.kernel.chunks * BLOCK or self.points)
        wanted = max(self.min_threads / concurrent, main.extent / _MAX_SERIAL_SUM)
        if (gain < 0 or self.is_broadcast(main)) and widest_sum <= WARP:
            mapping.interleaved = True
            min_groups = min(8, _ceil_pow2(self.points))
            most = min(MAX_GROUP // min_groups, _ceil_pow2(main.extent / 4))
        else:
            vectors = main.extent // self.loop_width(main)
            most = min(MAX_GROUP, _ceil_pow2(vectors))
            if gain > 0 or widest_sum > WARP // 2:
                # A few vectors for each thread keep several loads in flight. A row that one warp
                # can hold needs no barrier.
                size = max(vectors / 4, min(vectors, 8), widest_sum / 8)
                wanted = max(wanted / 2, min(size, MAX_GROUP))
        mapping.group_size = min(most, _ceil_pow2(wanted), BLOCK if self.points > 512 else most)
        if not mapping.interleaved and main.extent > BLOCK * _MAX_ELEMENTS // 2:
            mapping.group_size = min(most, _ceil_pow2(wanted))

    def loop_width(self, variable: LoopVar) -> int:
        inside = [a for a in self.accesses if variable in a.loops]
        conflicts = self.kernel.has_write_conflicts and any(a.store for a in inside)
        return 1 if conflicts else _vector_width(inside, variable)

    def distribute(self, mapping: Mapping, variable: LoopVar, threads: int) -> Distribution:
        width = 1 if mapping.width > 1 or mapping.interleaved else self.loop_width(variable)
        trips = ceil_div(variable.extent, threads * width)
        loops = [s for s in walk(self.body) if isinstance(s, Loop) and s.variable is variable]
        work = sum(work_of(loop.body) for loop in loops)
        loaded = {s for loop in loops for s in loop.body if isinstance(s, Load)}
        registers = min(self.limits.registers // mapping.block, 192)
        elements = trips * width
        resident = (
            mapping.width == 1
            and elements <= _MAX_ELEMENTS
            and elements * work <= _MAX_UNROLLED_WORK
            and elements * sum(max(x.dtype.itemsize // 4, 1) for x in loaded) <= registers // 2
        )
        return Distribution(threads, width, trips, resident)

    def digits(self, mapping: Mapping) -> list[Digit]:
        if self.minor is None:
            return []
        first, *rest = self.grid
        whole = [Digit(v, v.extent, 1) for v in rest]
        across = lambda v: sum(
            a.traffic for a in self.accesses if a.is_contiguous(v) and a.is_scattered(first)
        )
        other = max(rest, key=across, default=None)
        if (
            other is None
            or mapping.group_size > 1
            or 8 * across(other) < self.contiguous_traffic(first)
            or not across(other)
            or min(first.extent, other.extent) < WARP // 2
        ):
            return [Digit(first, first.extent // mapping.width, mapping.width), *whole]
        # A tiled transpose: a warp takes a tile of whole 32-byte sectors along both variables,
        # and a block a tile of whole cache lines.
        width = mapping.width
        near, far = (4, 2) if width > 1 else (4, 8)  # threads, then warps, along `first`
        tall = BLOCK // (near * far * 8)  # warps along `other`
        return [
            Digit(first, near, width),
            Digit(other, 8, 1),
            Digit(first, far, near * width),
            Digit(other, tall, 8),
            Digit(first, ceil_div(first.extent, near * far * width), near * far * width),
            Digit(other, ceil_div(other.extent, 8 * tall), 8 * tall),
            *(digit for digit in whole if digit.variable is not other),
        ]

    def choose_blocks(self, mapping: Mapping) -> None:
        threads, chunks = mapping.groups * mapping.group_size, self.kernel.chunks
        # Small blocks let a small grid reach more of the multiprocessors.
        block = min(BLOCK, _ceil_pow2(threads / (chunks or 2 * self.limits.processors)))
        min_groups = min(8, _ceil_pow2(mapping.groups)) if mapping.interleaved else 1
        mapping.block = max(block, WARP, mapping.group_size * min_groups)
        mapping.blocks = chunks or ceil_div(mapping.groups, mapping.groups_per_block)
        mapping.persistent = bool(chunks)
        is_large, is_tiled = threads >= 8 * self.min_threads, len(mapping.digits) != len(self.grid)
        if self.kernel.has_write_conflicts:
            self.privatize(mapping)
        elif is_large and mapping.width == 1 and not (is_tiled or chunks or _loops(self.body)):
            # With scalar accesses, a thread needs several points for enough bytes in flight.
            mapping.blocks, mapping.persistent = ceil_div(mapping.blocks, 4), True

    def privatize(self, mapping: Mapping) -> None:
        """Atomics on one element serialize, so each block gets its own copy of a small output."""
        stores = [a for a in self.accesses if a.store]
        ops = sorted({(s.slot, s.combine) for a in stores if (s := a.store) and s.combine})
        slots = [self.kernel.slots[slot] for slot, _ in ops]
        updates = self.points * sum(math.prod(v.extent for v in a.loops) for a in stores)
        max_copies = updates // (_UPDATES_PER_COPY * max(sum(slot.size for slot in slots), BLOCK))
        blocks = min(mapping.blocks, 4 * self.limits.processors, max_copies)
        # A float64 sum of float32 terms may be float32 within a block that adds few of them.
        in_float32 = all(a.store and _adds_widened_float32(a.store) for a in stores)
        needed = ceil_div(sum(map(self.max_conflicts, stores)), _MAX_SERIAL_SUM)
        in_float32 &= needed <= min(mapping.blocks, max_copies)
        blocks = max(blocks, needed) if in_float32 else blocks
        types = [float32 if in_float32 else slot.dtype for slot in slots]
        size = sum(slot.size * dtype.itemsize for slot, dtype in zip(slots, types))
        possible = len(dict(ops)) == len(ops) and all(a.store and a.store.combine for a in stores)
        whole_words = all(slot.dtype.itemsize >= 4 for slot in slots)
        if possible and whole_words and size <= _MAX_PRIVATE_BYTES and blocks >= _MIN_COPIES:
            mapping.blocks, mapping.persistent = blocks, True
            mapping.private = {slot: (op, dtype) for (slot, op), dtype in zip(ops, types)}

    def max_conflicts(self, store: Access) -> int:
        """How many of a store's executions can conflict at one element."""
        return math.prod(v.extent for v in (*self.grid, *store.loops) if not stride(store.index, v))


def _adds_widened_float32(store: Store) -> bool:
    value = store.value
    is_widened = value.op == Op.CONVERT and value.operands[0].dtype == float32
    is_exact = isinstance(value, Const) and float(float32.type(value.value)) == value.value
    return store.combine == Op.ADD and value.dtype == float64 and (is_widened or is_exact)


def unroll_factor(loop: Loop, trips: int, elements: int) -> int:
    """Enough to overlap loads. Accumulators stay in registers only if fully unrolled."""
    work, accumulates = work_of(loop.body) * elements, any(s.partial for s in stores_in(loop.body))
    if trips * work <= 256 or trips <= 4 and work <= 256 or accumulates and trips <= WARP:
        return trips
    return min(trips, 8 if work <= 32 else 4 if work <= 256 else 1)


def map_kernel(kernel: Kernel, limits: Limits) -> Mapping:
    return _Scheduler(kernel, limits, *_split_grid(kernel)).choose()


def map_in_order(kernel: Kernel) -> Mapping:
    """A mapping under which conflicting stores come from one thread, in grid order."""
    stores = stores_in(kernel.statements)
    separates = lambda v: all(_is_aligned(s.index, v, v.extent) for s in stores)
    columns = list(filter(separates, kernel.grid[-1:]))
    body = kernel.statements
    for variable in reversed(kernel.grid[: len(kernel.grid) - len(columns)]):
        body = [Loop(variable, body, sequential=True)]
    mapping = Mapping(body, [Digit(v, v.extent, 1) for v in columns], block=WARP, in_order=True)
    mapping.blocks = ceil_div(mapping.groups, WARP)
    return mapping

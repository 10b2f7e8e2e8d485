"""Which thread runs which part of a kernel.

A team of threads runs each grid point, and its members share out the passes of the point's long
loops. Most often a team is one thread. A thread may also hold several values of one variable, its
lanes, which it reads and writes in packs of up to 16 bytes. The aim throughout is that neighbouring
threads touch neighbouring memory, and that there are enough threads to fill the device.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from functrace.core.dtypes import DType, float32, float64
from functrace.core.types import ceil_div
from functrace.kernels.backends.cuda.driver import Limits
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk, work_of
from functrace.kernels.ir.scalar import Const, Load, LoopVar, Node, Op, stride

WARP = 32
BLOCK = 256
MAX_TEAM = 1024
_PACK_BYTES = 16
_MAX_LANES = 32
_MAX_UNROLLED_WORK = 4096
_TINY_LOOP = 4  # no loop this short is worth sharing
_MAX_SERIAL_SUM = 4096  # a float32 sum in one thread loses accuracy as it grows
_MAX_PRIVATE_BYTES = 40 << 10  # every GPU gives a block 48 KiB, and reductions need some
_UPDATES_PER_COPY = 4  # of each element
_MIN_COPIES = 16


class Digit(NamedTuple):
    """One digit of a team's number: it takes `count` values, each worth `weight` in `variable`."""

    variable: LoopVar
    count: int  # type: ignore[assignment]
    weight: int


class Spread(NamedTuple):
    """A loop whose passes `members` threads take in turns, `width` adjacent ones at a time. If it
    is `resident`, all of a thread's passes are lanes, whose values later loops can reuse."""

    members: int
    width: int
    trips: int
    resident: bool

    @property
    def lanes(self) -> int:
        return self.width * self.trips if self.resident else self.width


@dataclass
class Mapping:
    statements: Sequence[Statement]  # what a team runs
    digits: Sequence[Digit]  # the fastest first
    width: int = 1  # the lanes of the first digit's variable
    team: int = 1
    interleaved: bool = False  # neighbouring threads belong to neighbouring teams, not to one
    block: int = BLOCK
    blocks: int = 1
    spreads: dict[LoopVar, Spread] = field(default_factory=dict)  # by loop variable
    persistent: bool = False  # each block takes several turns, until the grid is covered
    in_order: bool = False  # stores that meet come from one thread, so none need be atomic
    # The slots of which each block has its own copy: how stores combine there, and in what type.
    private: dict[int, tuple[Op, DType]] = field(default_factory=dict)

    @property
    def teams(self) -> int:
        return math.prod(digit.count for digit in self.digits)

    @property
    def teams_per_block(self) -> int:
        return self.block // self.team


class Access(NamedTuple):
    """A load or store, with the variables of the loops around it."""

    index: Node  # type: ignore[assignment]
    itemsize: int
    size: int
    loops: tuple[LoopVar, ...]
    store: Store | None

    @property
    def traffic(self) -> int:
        return self.itemsize * math.prod(variable.extent for variable in self.index.free)

    def is_contiguous(self, variable: LoopVar) -> bool:
        return stride(self.index, variable) in (1, -1)

    def is_scattered(self, variable: LoopVar) -> bool:
        return stride(self.index, variable) not in (0, 1, -1)


def _power_of_two(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


def _is_aligned(index: Node, variable: LoopVar, width: int) -> bool:
    """Whether each `width` values of `variable` give adjacent indices from a multiple of it."""
    offsets = [index.affine.constant, *(k for x, k in index.affine.terms if x is not variable)]
    return stride(index, variable) == 1 and math.gcd(*offsets) % width == 0


def is_packed(index: Node, size: int, variable: LoopVar, width: int) -> bool:
    """Whether `width` lanes of `variable` address one aligned pack of a slot of `size` elements."""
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
            yield Access(s.index, slot.dtype.itemsize, slot.size, loops, s)
        elif isinstance(s, Load):
            yield Access(s.index, s.dtype.itemsize, kernel.slots[s.slot].size, loops, None)


def _loops(statements: Sequence[Statement]) -> list[Loop]:
    return [s for s in statements if isinstance(s, Loop)]


def _pack_width(accesses: Sequence[Access], variable: LoopVar) -> int:
    """The most lanes that suit the accesses that move most of the data along `variable`."""
    moving = [a for a in accesses if variable in a.index.free and not (a.store and a.store.partial)]
    heavy = [a for a in moving if 8 * a.traffic >= max(b.traffic for b in moving)]
    for width in (8, 4, 2):
        packed = [a for a in heavy if is_packed(a.index, a.size, variable, width)]
        fits = all(width * a.itemsize <= _PACK_BYTES for a in packed)
        if packed and fits and variable.extent % width == 0:
            return width
    return 1


def _split_grid(kernel: Kernel) -> tuple[list[LoopVar], list[Statement]]:
    """The variables that number the teams, and what each team runs.

    A long loop in an outer level must not run again for every inner point, so there the inner
    variables become loops.
    """
    outer = [k for k, level in enumerate(kernel.levels[:-1]) if _longest(level) > WARP]
    if not outer or kernel.chunks or not max(outer):
        return list(kernel.grid), kernel.statements
    depth, inner = max(outer), list(kernel.levels[-1])
    for k in reversed(range(depth, len(kernel.grid))):
        inner = [*kernel.levels[k], Loop(kernel.grid[k], inner)]
    return list(kernel.grid[:depth]), [s for level in kernel.levels[:depth] for s in level] + inner


def _longest(statements: Sequence[Statement]) -> int:
    return max((s.variable.extent for s in walk(statements) if isinstance(s, Loop)), default=0)


def _is_sequential(statement: Statement) -> bool:
    return isinstance(statement, Loop) and bool(statement.sequential or statement.carries)


class _Chooser:
    def __init__(self, kernel: Kernel, limits: Limits, grid: list[LoopVar], body: list[Statement]):
        self.kernel, self.limits, self.body = kernel, limits, body
        self.accesses = list(_accesses(kernel, body))
        self.points = math.prod(variable.extent for variable in grid)
        # Enough threads to hide the latency of memory.
        self.enough = limits.processors * 1024
        # The most contiguous variable goes to neighbouring threads; among equals, the last.
        self.grid = sorted(grid[::-1], key=lambda variable: -self.contiguous_traffic(variable))
        self.fast = self.grid[0] if grid else None

    def contiguous_traffic(self, variable: LoopVar) -> int:
        return sum(a.traffic for a in self.accesses if a.is_contiguous(variable))

    def streamed(self, variable: LoopVar) -> list[Access]:
        """The accesses that find new data on every pass of a loop and at every grid point."""
        return [
            a
            for a in self.accesses
            if variable in a.loops
            and a.index.free.issuperset(a.loops)
            and (self.fast is None or self.fast in a.index.free)
        ]

    def gain_along(self, variable: LoopVar) -> int:
        """How much better neighbouring threads do on a loop's passes than on the grid's points."""
        return sum(
            a.traffic * (bool(self.fast and a.is_scattered(self.fast)) - a.is_scattered(variable))
            for a in self.streamed(variable)
        )

    def is_broadcast(self, variable: LoopVar) -> bool:
        """Whether a loop's passes read far apart, and every grid point reads the same."""
        inside = [a for a in self.accesses if variable in a.index.free]
        far = any(a.is_scattered(variable) for a in inside)
        return far and self.points >= WARP and not any(self.fast in a.index.free for a in inside)

    def shareable(self, statements: Sequence[Statement]) -> Iterator[Loop]:
        """In each nest, the loop that a team would share."""
        for loop in _loops(statements):
            inner = list(self.shareable(loop.body))
            if any(self.prefers(other.variable, loop.variable) for other in inner):
                yield from inner
            elif loop.variable.extent > _TINY_LOOP:
                yield loop

    def prefers(self, inner: LoopVar, outer: LoopVar) -> bool:
        if inner.extent > outer.extent < WARP:
            return True
        # Neighbours in memory count for less than having threads enough.
        starves = self.points * inner.extent < self.enough and outer.extent >= 4 * inner.extent
        is_closer = self.gain_along(inner) > max(self.gain_along(outer), 0)
        return inner.extent >= WARP // 2 and is_closer and not starves

    def choose(self) -> Mapping:
        mapping = Mapping(self.body, [])
        sequential = any(map(_is_sequential, walk(self.body)))
        shared = [] if sequential else list(self.shareable(self.body))
        if shared:
            self.choose_team(mapping, shared)
        along_loops = mapping.team > 1 and not mapping.interleaved
        if self.fast and not (sequential or along_loops):
            width = _pack_width(self.accesses, self.fast)
            # What is loaded ahead of a loop stays in registers, once for each lane.
            held = sum(
                self.fast in a.index.free and not (a.loops or a.store) for a in self.accesses
            )
            while width > 1 and _loops(self.body) and width * held > 2 * _MAX_LANES:
                width //= 2
            may_pack = not self.kernel.has_write_conflicts or self.adds_packs(self.fast, width)
            if may_pack and self.points * mapping.team >= width * self.enough // 4:
                mapping.width = width
        mapping.digits = self.digits(mapping)
        self.choose_blocks(mapping)
        for variable in [loop.variable for loop in shared] if mapping.team > 1 else []:
            mapping.spreads[variable] = self.spread(mapping, variable, mapping.team)
        for loop in walk(self.body):
            if isinstance(loop, Loop) and not sequential and not _loops(loop.body):
                alone = self.spread(mapping, loop.variable, 1)
                if alone.width > 1:
                    mapping.spreads.setdefault(loop.variable, alone)
        return mapping

    def adds_packs(self, variable: LoopVar, width: int) -> bool:
        """Whether one atomic instruction can do each store for all the lanes. Small targets do
        better with private copies."""
        return (
            self.limits.architecture >= 90
            and width == 4
            and all(
                (a.store.combine, a.store.value.dtype) == ("add", float32)
                and is_packed(a.index, a.size, variable, width)
                and a.size * a.itemsize > _MAX_PRIVATE_BYTES
                for a in self.accesses
                if a.store
            )
        )

    def choose_team(self, mapping: Mapping, shared: list[Loop]) -> None:
        main = max(shared, key=lambda loop: work_of([loop])).variable
        gain = sum(map(self.gain_along, {loop.variable for loop in shared}))
        summed = [a.loops for a in self.accesses if a.store and a.store.partial]
        widest_sum = max((v.extent for loops in summed for v in loops), default=0)
        running = min(self.points, self.kernel.chunks * BLOCK or self.points)
        wanted = max(self.enough / running, main.extent / _MAX_SERIAL_SUM)
        if (gain < 0 or self.is_broadcast(main)) and widest_sum <= WARP:
            mapping.interleaved = True
            side_by_side = min(8, _power_of_two(self.points))
            most = min(MAX_TEAM // side_by_side, _power_of_two(main.extent / 4))
        else:
            packs = main.extent // self.loop_width(main)
            most = min(MAX_TEAM, _power_of_two(packs))
            if gain > 0 or widest_sum > WARP // 2:
                # A few packs for each thread keep several loads in flight. A row that one warp
                # can hold needs no barrier.
                team = max(packs / 4, min(packs, 8), widest_sum / 8)
                wanted = max(wanted / 2, min(team, MAX_TEAM))
        mapping.team = min(most, _power_of_two(wanted), BLOCK if self.points > 512 else most)
        if not mapping.interleaved and main.extent > BLOCK * _MAX_LANES // 2:
            mapping.team = min(most, _power_of_two(wanted))

    def loop_width(self, variable: LoopVar) -> int:
        inside = [a for a in self.accesses if variable in a.loops]
        colliding = self.kernel.has_write_conflicts and any(a.store for a in inside)
        return 1 if colliding else _pack_width(inside, variable)

    def spread(self, mapping: Mapping, variable: LoopVar, members: int) -> Spread:
        width = 1 if mapping.width > 1 or mapping.interleaved else self.loop_width(variable)
        trips = ceil_div(variable.extent, members * width)
        loops = [s for s in walk(self.body) if isinstance(s, Loop) and s.variable is variable]
        work = sum(work_of(loop.body) for loop in loops)
        loaded = {s for loop in loops for s in loop.body if isinstance(s, Load)}
        registers = min(self.limits.registers // mapping.block, 192)
        lanes = trips * width
        resident = (
            mapping.width == 1
            and lanes <= _MAX_LANES
            and lanes * work <= _MAX_UNROLLED_WORK
            and lanes * sum(max(x.dtype.itemsize // 4, 1) for x in loaded) <= registers // 2
        )
        return Spread(members, width, trips, resident)

    def digits(self, mapping: Mapping) -> list[Digit]:
        if self.fast is None:
            return []
        first, *rest = self.grid
        whole = [Digit(v, v.extent, 1) for v in rest]
        across = lambda v: sum(
            a.traffic for a in self.accesses if a.is_contiguous(v) and a.is_scattered(first)
        )
        other = max(rest, key=across, default=None)
        if (
            other is None
            or mapping.team > 1
            or 8 * across(other) < self.contiguous_traffic(first)
            or not across(other)
            or min(first.extent, other.extent) < WARP // 2
        ):
            return [Digit(first, first.extent // mapping.width, mapping.width), *whole]
        # A transpose: a warp takes a tile that is whole 32-byte sectors along both variables, and
        # a block a tile of whole cache lines.
        width = mapping.width
        near, far = (4, 2) if width > 1 else (4, 8)
        tall = BLOCK // (near * far * 8)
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
        threads, chunks = mapping.teams * mapping.team, self.kernel.chunks
        # Small blocks let a small grid reach more of the processors.
        block = min(BLOCK, _power_of_two(threads / (chunks or 2 * self.limits.processors)))
        side_by_side = min(8, _power_of_two(mapping.teams)) if mapping.interleaved else 1
        mapping.block = max(block, WARP, mapping.team * side_by_side)
        mapping.blocks = chunks or ceil_div(mapping.teams, mapping.teams_per_block)
        mapping.persistent = bool(chunks)
        is_large = threads >= 8 * self.enough and len(mapping.digits) == len(self.grid)  # untiled
        if self.kernel.has_write_conflicts:
            self.choose_private_copies(mapping)
        elif is_large and mapping.width == 1 and not (chunks or _loops(self.body)):
            # Without packs, a thread needs several points to keep enough bytes in flight.
            mapping.blocks, mapping.persistent = ceil_div(mapping.blocks, 4), True

    def choose_private_copies(self, mapping: Mapping) -> None:
        """Atomic updates of one element wait for each other, so a small target gets copies."""
        stores = [a for a in self.accesses if a.store]
        ways = sorted({(s.slot, s.combine) for a in stores if (s := a.store) and s.combine})
        slots = [self.kernel.slots[slot] for slot, _ in ways]
        updates = self.points * sum(math.prod(v.extent for v in a.loops) for a in stores)
        repaid = updates // (_UPDATES_PER_COPY * max(sum(slot.size for slot in slots), BLOCK))
        blocks = min(mapping.blocks, 4 * self.limits.processors, repaid)
        # A float64 sum of float32 terms needs its width only across blocks, if each adds few.
        narrow = all(a.store and _adds_widened_float32(a.store) for a in stores)
        needed = ceil_div(sum(map(self.max_conflicts, stores)), _MAX_SERIAL_SUM)
        narrow &= needed <= min(mapping.blocks, repaid)
        blocks = max(blocks, needed) if narrow else blocks
        types = [float32 if narrow else slot.dtype for slot in slots]
        size = sum(slot.size * dtype.itemsize for slot, dtype in zip(slots, types))
        possible = len(dict(ways)) == len(ways) and all(a.store and a.store.combine for a in stores)
        whole_words = all(slot.dtype.itemsize >= 4 for slot in slots)
        if possible and whole_words and size <= _MAX_PRIVATE_BYTES and blocks >= _MIN_COPIES:
            mapping.blocks, mapping.persistent = blocks, True
            mapping.private = {slot: (op, dtype) for (slot, op), dtype in zip(ways, types)}

    def max_conflicts(self, store: Access) -> int:
        """How many of a store's executions can meet at one element."""
        return math.prod(v.extent for v in (*self.grid, *store.loops) if not stride(store.index, v))


def _adds_widened_float32(store: Store) -> bool:
    value = store.value
    is_widened = value.op == Op.CONVERT and value.operands[0].dtype == float32
    is_exact = isinstance(value, Const) and float(float32.type(value.value)) == value.value
    return store.combine == Op.ADD and value.dtype == float64 and (is_widened or is_exact)


def map_kernel(kernel: Kernel, limits: Limits) -> Mapping:
    return _Chooser(kernel, limits, *_split_grid(kernel)).choose()


def map_in_order(kernel: Kernel) -> Mapping:
    """A mapping under which stores that meet at an element come from one thread, in grid order."""
    stores = [s for s in walk(kernel.statements) if isinstance(s, Store)]
    columns = [
        v for v in kernel.grid[-1:] if all(_is_aligned(s.index, v, v.extent) for s in stores)
    ]
    body = kernel.statements
    for variable in reversed(kernel.grid[: len(kernel.grid) - len(columns)]):
        body = [Loop(variable, body, sequential=True)]
    mapping = Mapping(body, [Digit(v, v.extent, 1) for v in columns], block=WARP, in_order=True)
    mapping.blocks = ceil_div(mapping.teams, WARP)
    return mapping

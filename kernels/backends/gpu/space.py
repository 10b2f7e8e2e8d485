"""The schedules that a kernel may have: each follows from a few numbers."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from functrace.core.dtypes import DType, float32, float64
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.builder import exchange_bytes
from functrace.kernels.backends.gpu.cost_model import MAX_SERIAL_SUM
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Digit, Path, Schedule, Split
from functrace.kernels.backends.gpu.summary import Site, Summary
from functrace.kernels.ir.loop import Kernel, Store, work_of
from functrace.kernels.ir.scalar import Const, LoopVar, Op, stride

_UPDATES_PER_COPY = 4  # a privatized copy pays off if each element gets this many updates
_MAX_LOADS = 64  # for which a loop's trips are run together
_MIN_COPIES = 16  # privatized copies, one in each block


class Choices(NamedTuple):
    """The few numbers from which a schedule follows."""

    depth: int  # the grid variables that number the groups
    minor: int = 0  # which of them, by contiguity, varies fastest
    width: int = 1  # the tile along that variable
    second: int = 1  # which of them varies next
    height: int = 1  # and the tile along that one
    lanes_across: int = 0  # if not 0, a warp spans both, with this many threads along the first
    unroll: int = 1
    block: int = 256
    is_capped: bool = False  # registers, so that all of a few blocks are resident at once
    group_size: int = 1
    lanes: int = 1
    inner_threads: int = 1024  # the most that the contiguous loop of a nest takes
    loop_width: int = 16
    resident: int = 8  # the most elements to which loops are unrolled fully
    loop_unroll: int = 4  # of the others


class Placement(NamedTuple):
    """The geometry of a persistent kernel, which each of its steps must take. Each block gets that
    many consecutive `rows` of `variable`, if there is one."""

    block: int
    blocks: int
    variable: LoopVar | None = None
    rows: int = 0


def ceil_pow2(at_least: float) -> int:
    return 1 << max(math.ceil(at_least) - 1, 0).bit_length()


class SearchSpace:
    """The schedules of one kernel at one depth."""

    def __init__(
        self, kernel: Kernel, limits: Limits, depth: int, placement: Placement | None
    ) -> None:
        self.kernel, self.limits, self.summary = kernel, limits, Summary(kernel, depth)
        self.placement = placement
        root = self.summary.root
        self.contiguous = functools.cache(self.summary.contiguous_bytes)
        self.natural_width = functools.cache(self._natural_width)
        # Among equals, the last.
        self.grid = sorted(self.summary.grid[::-1], key=lambda v: -self.contiguous(v, root))
        self.points = math.prod(variable.extent for variable in self.grid)
        self.is_serial = all(loop.sequential for loop in self.summary.loops)
        self.has_while = any(loop.is_while for loop in self.summary.loops)
        self.most_threads = self._most_threads(root)
        may_privatize = kernel.has_write_conflicts and not placement
        self.private, self.copies = self._privatization() if may_privatize else ({}, 0)

    def _most_threads(self, site: Site) -> int:
        own = lambda x: 1 if x.loop.sequential else ceil_pow2(x.path[-1].extent)
        inner = (own(x) * self._most_threads(x) for x in site.children)
        return min(max(inner, default=1), self.limits.max_block)

    def _natural_width(self, variable: LoopVar, site: Site) -> int:
        """The fewest adjacent values of a variable with which all accesses have full vectors."""
        accesses = [a for inner in site.nest for a in inner.accesses if variable in a.strides]
        most = max((a.elements * a.itemsize for a in accesses), default=0)
        widths = (
            a.widest(variable, self.limits.vector_bytes)
            for a in accesses
            if 8 * a.elements * a.itemsize >= most and not (a.store and a.store.partial)
        )
        return min(max(widths, default=1), ceil_pow2(variable.extent))

    def _privatization(self) -> tuple[Mapping[int, tuple[Op, DType]], int]:
        """Atomics on one element serialize, so each block gets its own copy of a small output.
        Returns the copies' types, and their number."""
        stores = [(a.store, a.path, len(a.offsets)) for a in self.summary.accesses if a.store]
        ops = sorted({(s.slot, s.combine) for s, _, _ in stores if s.combine})
        slots = [self.kernel.slots[slot] for slot, _ in ops]
        updates = self.points * sum(n * math.prod(v.extent for v in path) for _, path, n in stores)
        most = updates // (_UPDATES_PER_COPY * max(sum(slot.size for slot in slots), 256))
        copies = min(4 * self.limits.processors, most)
        # A float64 sum of float32 terms may be float32 within a block that adds few of them.
        conflicts = sum(
            math.prod(v.extent for v in (*self.grid, *path) if not stride(s.index, v))
            for s, path, _ in stores
        )
        needed = ceil_div(conflicts, MAX_SERIAL_SUM)
        in_float32 = all(_adds_widened_float32(s) for s, _, _ in stores) and needed <= most
        copies = max(copies, needed) if in_float32 else copies
        types = [float32 if in_float32 else slot.dtype for slot in slots]
        size = sum(ceil_div(x.size * dtype.itemsize, 16) * 16 for x, dtype in zip(slots, types))
        size += exchange_bytes([self.kernel], self.limits.max_block)
        possible = len(dict(ops)) == len(ops) and all(s.combine for s, _, _ in stores)
        fits = size <= self.limits.shared_bytes
        if (
            possible
            and fits
            and copies >= _MIN_COPIES
            and all(x.dtype.itemsize >= 4 for x in slots)
        ):
            return {slot: (op, dtype) for (slot, op), dtype in zip(ops, types)}, copies
        return {}, 0

    def _split(
        self, site: Site, c: Choices, step: int, threads: int, room: int, splits: dict[Path, Split]
    ) -> int:
        """Give a nest `threads` that lie `step` apart. Returns the elements that it unrolls, of
        which it has `room` for so many; or 0 if a loop remains."""
        assert site.loop
        variable = site.path[-1]
        if site.loop.sequential:
            work = work_of(site.loop.body) * c.width * c.height
            hint = (
                1
                if site.loop.is_while or work > 256
                else min(variable.extent, 8 if work <= 32 else 4)
            )
            splits[site.path] = Split(unroll=hint)
            for child in site.children:
                self._split(child, c, step, threads, room, splits)
            return 0
        width = min(c.loop_width, self.natural_width(variable, site))
        wanted = ceil_pow2(variable.extent / width)
        inner = max(site.nest[1:], key=lambda x: self.contiguous(x.path[-1], x), default=None)
        if inner and self.contiguous(inner.path[-1], inner) > self.contiguous(variable, site):
            inner_width = min(c.loop_width, self.natural_width(inner.path[-1], inner))
            below = min(threads, c.inner_threads, ceil_pow2(inner.path[-1].extent / inner_width))
            own = min(threads // below, wanted)
            own_step, inner_step = step * threads // own, step
        else:
            own = min(threads, wanted, c.inner_threads if inner else threads)
            own_step, inner_step = step, step * own
        splits[site.path] = split = Split(own, own_step, width)
        trips = split.trips(variable.extent)
        # Accumulators stay in registers only if their loops are unrolled fully.
        forced = site.accumulates and trips * width <= self.limits.max_registers
        inside = [
            self._split(
                x, c, inner_step, threads // own, room // (width * (trips if forced else 1)), splits
            )
            for x in site.children
        ]
        elements = trips * width * max(inside, default=1) * all(inside)
        if forced or trips == 1 or 0 < elements <= room:
            splits[site.path] = split._replace(unroll=trips)
            return elements
        loads = width * sum(len(a.offsets) for a in site.accesses if not a.store)
        unroll = min(c.loop_unroll, trips // 2, max(_MAX_LOADS // max(loads, 1), 1))
        splits[site.path] = split._replace(unroll=1 if site.children else unroll)
        return 0

    def _digits(self, c: Choices) -> tuple[list[Digit], dict[LoopVar, int]]:
        order = list(self.grid)
        if order:
            order.insert(0, order.pop(c.minor))
        if len(order) > 1:
            order.insert(1, order.pop(c.second))
        order[2:] = [v for v in reversed(self.summary.grid) if v in order[2:]]
        tile = {v: n for v, n in reversed([*zip(order, (c.width, c.height))]) if n > 1}
        counts = [ceil_div(v.extent, tile.get(v, 1)) for v in order]
        digits = list(map(Digit, order, counts))
        if c.lanes_across and len(order) > 1:
            # A warp takes whole sectors along both variables, and a block whole cache lines.
            near, tall = c.lanes_across, 32 // c.lanes_across
            far = min(max(c.block // 32, 1), max(32 // (near * c.width), 1))
            high = max(c.block // (32 * far), 1)
            digits[:2] = [
                Digit(order[0], near),
                Digit(order[1], tall),
                Digit(order[0], far, near),
                Digit(order[1], high, tall),
                Digit(order[0], ceil_div(counts[0], near * far), near * far),
                Digit(order[1], ceil_div(counts[1], tall * high), tall * high),
            ]
        owned = self.placement and self.placement.variable
        return sorted(digits, key=lambda digit: digit.variable is owned), tile

    def schedule(self, c: Choices) -> Schedule | None:
        if not self._is_valid(c):
            return None
        kernel, limits = self.kernel, self.limits
        digits, tile = self._digits(c)
        lanes = c.lanes if c.group_size > 1 else 1
        block = max(c.block, c.group_size * lanes)
        splits: dict[Path, Split] = {}
        for site in self.summary.root.children:
            self._split(site, c, lanes, c.group_size, c.resident, splits)
        groups = math.prod(digit.extent for digit in digits)
        blocks = ceil_div(groups, block // c.group_size * c.unroll)
        private = self.private
        if (
            private
            and blocks < self.copies
            and any(kernel.slots[k].dtype != x for k, (_, x) in private.items())
        ):
            private = {}  # so few blocks would each add too many terms in float32
        blocks = kernel.chunks or (min(blocks, self.copies) if private else blocks)
        share = 0
        if self.placement:
            _, blocks, owned, rows = self.placement
            if block != self.placement.block or c.lanes_across or c.is_capped:
                return None
            if owned:
                if rows % tile.get(owned, 1):
                    return None
                share = groups // digits[-1].extent * (rows // tile.get(owned, 1))
        # Threads that differ only in what decides a loaded index may hit one element.
        distance = 1
        stores = [a for a in self.summary.accesses if a.store and a.store.combine]
        for digit in digits:
            if not any(isinstance(a.strides.get(digit.variable), int) for a in stores):
                break
            distance *= digit.extent
        distance *= c.group_size
        merges = kernel.has_write_conflicts and stores and lanes == 1 and not private
        merges = merges and distance < limits.subgroup and distance == ceil_pow2(distance)
        return Schedule(
            self.summary.statements,
            digits,
            block,
            blocks,
            tile=tile,
            unroll=c.unroll,
            group_size=c.group_size,
            lanes=lanes,
            splits=splits,
            share=share,
            min_blocks=ceil_div(blocks, limits.processors) if c.is_capped else 1,
            merge_distance=distance if merges else 0,
            private=private,
        )

    def _is_valid(self, c: Choices) -> bool:
        limits, extents = self.limits, [v.extent for v in self.grid] + [1, 1]
        first = extents.pop(c.minor)
        second, block = extents[c.second - 1], max(c.block, c.group_size * c.lanes)
        resident = block * ceil_div(self.kernel.chunks, limits.processors)
        is_tiled = c.group_size == 1 and 2 <= c.lanes_across <= 16 and second > 2
        # Threads that exchange values must leave a while loop together.
        is_uniform = c.lanes == 1 and c.group_size in (1, limits.subgroup, block)
        return (
            c.width <= min(ceil_pow2(first), 16)
            and c.height <= min(second, 8)
            and c.unroll <= min(self.points, 8)
            and (is_tiled or not c.lanes_across)
            and max(limits.subgroup, 32) <= c.block <= block <= limits.max_block
            and c.group_size <= self.most_threads
            and c.lanes <= (min(ceil_pow2(self.points), 64) if c.group_size > 1 else 1)
            and max(c.resident // 16, c.loop_unroll) <= 16
            and (not c.is_capped or 0 < resident <= limits.max_threads)
            and (not self.has_while or is_uniform and c.width * c.height * c.unroll == 1)
        )

    def starts(self) -> Iterator[Choices]:
        """Threads along the grid, along the loops, and along both."""
        limits, root, placement = self.limits, self.summary.root, self.placement
        threads = placement.block * placement.blocks if placement else limits.processors * 512
        largest = placement.block if placement else limits.max_block
        block = max(ceil_pow2(self.points / limits.processors), limits.subgroup, 32)
        plain = Choices(len(self.grid), block=largest if placement else min(block, 256))
        width = self.natural_width(self.grid[0], root) if self.grid and not self.has_while else 1
        yield plain
        if self.points >= threads:
            yield plain._replace(width=width)
        first, second, *_ = [*(self.contiguous(v, root) for v in self.grid[:2]), 0, 0]
        if 8 * second > first:
            height = self.natural_width(self.grid[1], root)
            yield plain._replace(width=width, lanes_across=8, height=height, block=256)
        if self.most_threads > 1:
            plain = plain if placement else plain._replace(block=128)
            serial = {loop.variable for loop in self.summary.loops if loop.sequential}
            longest = max(math.prod(v.extent for v in {*site.path} - serial) for site in root.nest)
            size = ceil_pow2(max(longest / 16, min(longest / 2, 8), threads / self.points / 4))
            size = limits.subgroup if self.has_while else size
            yield plain._replace(group_size=min(size, self.most_threads, largest), resident=32)
            lanes = min(ceil_pow2(self.points), 32 // min(width, 4), largest // 2)
            size = max(ceil_pow2(threads * width / self.points), 2)
            size = min(size, self.most_threads, largest // lanes)
            yield plain._replace(width=width, group_size=size, lanes=lanes)
            yield plain._replace(group_size=min(size, 32), lanes=8)  # with room for more registers

    def changes(self, c: Choices) -> Iterator[Sequence[Mapping[str, int]]]:
        """For each choice that matters here, the other values to try."""
        root, rank = self.summary.root, len(self.grid)
        names = ["group_size", "lanes"] * (self.most_threads > 1) + ["width", "block", "unroll"]
        names += ["height"] * (rank > 1) + ["lanes_across"] * bool(c.lanes_across)
        names += ["loop_unroll"] * bool(root.children and not self.is_serial)
        for name in names:
            yield [{name: x} for x in (getattr(c, name) * 2, getattr(c, name) // 2) if x]
        if root.children and not self.is_serial:
            yield [{"resident": x} for x in (c.resident * 4, c.resident // 4) if x]
            yield [{"loop_width": x} for x in (1, 4, 16)]
        if any(site.children for site in root.children):
            yield [{"inner_threads": x} for x in (1, 4, 8, 32, 1024)]
        for k in range(1, rank):
            yield [{"second": k, "height": max(c.height, 4)}, {"second": k}]
            if self.contiguous(self.grid[k], root):
                yield [{"minor": k if c.minor != k else 0, "width": 1}]
        yield [{"is_capped": not c.is_capped}]


def _adds_widened_float32(store: Store) -> bool:
    value = store.value
    is_widened = value.op == Op.CONVERT and value.operands[0].dtype == float32
    is_exact = isinstance(value, Const) and float(float32.type(value.value)) == value.value
    return store.combine == Op.ADD and value.dtype == float64 and (is_widened or is_exact)

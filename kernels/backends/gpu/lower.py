"""Lowering a scheduled kernel to the GPU IR: the groups of each thread, and what a block does
before and after them."""

import functools
import itertools
from collections.abc import Callable, Sequence

from functrace.core.dtypes import FLOATING
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.builder import ANY_SIZE, Builder
from functrace.kernels.backends.gpu.ir import Barrier, Memory, Space
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.backends.gpu.schedule import Digit, Path, Schedule
from functrace.kernels.backends.gpu.statements import Binding, Lowering, Point, Scope, tile_of
from functrace.kernels.ir.affine import ZERO, combine, index_of
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store
from functrace.kernels.ir.scalar import INDEX, Index, LoopVar, Node, Op, reachable
from functrace.primitives.reductions import identity


def _run_groups(lowering: Lowering, groups: Sequence[tuple[Index, Node]]) -> None:
    """Run the statements for the groups with these numbers, given whether each is live."""
    builder, s, points = lowering.builder, lowering.schedule, []
    for number, live in groups:
        tiles: dict[LoopVar, Index] = dict.fromkeys(s.tile, ZERO)
        below = 1
        for variable, extent, stride in s.digits:
            digit = builder.digit(number, below, extent)
            tiles[variable] = combine([(tiles.get(variable, ZERO), 1), (digit, stride)])
            below *= extent
        choices = [tile_of(builder, x, v.extent, s.tile.get(v, 1)) for v, x in tiles.items()]
        for point in itertools.product(*choices):
            exists = functools.reduce(Node.__and__, (inside for _, inside in point), live)
            points.append(Point(dict(zip(tiles, (x for x, _ in point))), builder.true, exists))
    lowering.run(s.statements, Scope(points, {}, (), s.rank_bits))


def _run_grid(lowering: Lowering) -> None:
    builder, graph, s = lowering.builder, lowering.graph, lowering.schedule
    per_block, far = s.groups_per_block, s.lanes * s.group_size
    local = combine([(builder.rank(1, s.lanes), 1), (builder.rank(far, s.block // far), s.lanes)])
    span = per_block * s.unroll
    start = combine([(index_of(builder.block), s.share or span)])
    stride = span if s.share else span * s.blocks
    # Threads that exchange nothing may leave early, and others by whole subgroups or blocks.
    together, leader = 1, local
    if s.group_size > 1 or s.merge_distance:
        together = builder.limits.subgroup if far <= builder.limits.subgroup else s.block
        leader = combine([(builder.rank(together, s.block // together), together // s.group_size)])
    left = s.groups - graph.as_node(start)
    left = left.at_most(s.share) if s.share else left

    def run(round: Index, _: object = ()) -> list[Node]:
        groups = []
        for k in range(s.unroll):
            offset = combine([(round, stride), (local, 1)], k * per_block)
            number, live = combine([(start, 1), (offset, 1)]), builder.true
            if number.high >= s.groups or s.share and offset.high >= s.share:
                if k or together > 1:
                    live = graph.as_node(offset) < left
                number = graph.as_index(graph.as_node(number).at_most(s.groups - 1))
            groups.append((number, live))
        _run_groups(lowering, groups)
        return []

    mine = left - graph.as_node(leader)
    if s.rounds > 1:
        count = graph.apply(Op.QUOT, (mine + (stride - 1)).at_least(0), graph.const(stride, INDEX))
        builder.loop(count.at_most(s.rounds), [], run)
    else:
        with builder.only_if(mine > 0):
            run(ZERO)


def _for_each(builder: Builder, size: int, act: Callable[[Node, Node], None]) -> None:
    """Share out `range(size)` among the block's threads: `act(index, whether it exists)`."""

    def step(trip: Index, _: object) -> list[Node]:
        number = combine([(trip, builder.thread.extent), (index_of(builder.thread), 1)])
        ((index, exists),) = tile_of(builder, number, size, 1)
        act(builder.graph.as_node(index), exists)
        return []

    builder.loop(ceil_div(size, builder.thread.extent), [], step)


def _privatize(lowering: Lowering, slot: int) -> Callable[[], None]:
    """A block's conflicting stores combine in shared memory. The result adds that to the slot."""
    builder, output = lowering.builder, lowering.bindings[slot].memory
    op, dtype = lowering.schedule.private[slot]
    copy = builder.allocate(Space.SHARED, dtype, output.size)
    lowering.bindings[slot] = Binding(copy)
    start = -0.0 if op == Op.ADD and dtype in FLOATING else identity(op, dtype)
    starts = [builder.graph.const(start, dtype)]
    _for_each(builder, copy.size, lambda index, exists: builder.write(copy, index, starts, exists))
    builder.add(Barrier.BLOCK)

    def add(index: Node, exists: Node) -> None:
        builder.write(output, index, [builder.read(copy, index)[0].to(output.dtype)], exists, op)

    return lambda: _for_each(builder, copy.size, add)


def _start_accumulators(
    lowering: Lowering, statements: Sequence[Statement], path: Path, count: int
) -> None:
    builder = lowering.builder
    for s in statements:
        if isinstance(s, Loop):
            split = lowering.split((*path, s.variable))
            own = split.trips(s.variable.extent) * split.width
            _start_accumulators(lowering, s.body, (*path, s.variable), count * own)
        elif isinstance(s, Store) and s.partial and s.combine:
            dtype = s.value.dtype
            memory = lowering.accumulators[s, path] = builder.allocate(Space.PRIVATE, dtype, count)
            start = builder.graph.const(identity(s.combine, dtype), dtype)
            for k in range(count):
                builder.write(memory, builder.graph.const(k, INDEX), [start])


def _finish_accumulators(lowering: Lowering) -> None:
    lowering.is_finishing, lowering.has_hazards = True, False
    point = Point({}, lowering.builder.true, lowering.builder.true)
    for store, path in lowering.accumulators:
        needed = reachable([store.index])
        body: list[Statement] = [*(x for x in needed if x.op not in (Op.CONST, Op.VARIABLE)), store]
        for variable in reversed(path):
            body = [Loop(variable, body)]
        lowering.run(body, Scope([point], {}, (), lowering.schedule.rank_bits))


def run_kernel(lowering: Lowering) -> None:
    """Add all of a kernel to its builder's current scope."""
    _start_accumulators(lowering, lowering.schedule.statements, (), 1)
    endings = [_privatize(lowering, slot) for slot in lowering.schedule.private]
    _run_grid(lowering)
    for ending in endings:
        lowering.builder.add(Barrier.BLOCK)
        ending()
    _finish_accumulators(lowering)


def _own_slots(kernel: Kernel) -> dict[int, Binding]:
    return {k: Binding(Memory(Space.GLOBAL, k, *slot[:2])) for k, slot in enumerate(kernel.slots)}


def lower(kernel: Kernel, schedule: Schedule, limits: Limits, overwrites: bool) -> ir.GpuKernel:
    """`overwrites` says whether a launch may give a stored slot the memory of a loaded one."""
    builder = Builder(limits, schedule.blocks, schedule.block)
    builder.clamps = any(slot.size == ANY_SIZE for slot in kernel.slots)
    run_kernel(Lowering(builder, kernel, schedule, _own_slots(kernel), overwrites, {}))
    return builder.finish(kernel.slots, schedule.min_blocks)


def lower_epilogue(
    kernel: Kernel, limits: Limits, given: int, width: int
) -> tuple[Sequence[ir.Statement], Node, Sequence[Node]]:
    """What a pointwise kernel does at `width` adjacent points, with its loads from the slot `given`
    replaced. Returns the statements, the number of that tile, and the replacements."""
    builder, last = Builder(limits, 1, 1), kernel.grid[-1]
    digits = [Digit(v, v.extent // (width if v is last else 1)) for v in reversed(kernel.grid)]
    schedule = Schedule(kernel.statements, digits, 1, 1, {last: width})
    number = builder.given(INDEX)
    number.low, number.high = 0, schedule.groups - 1
    values = [builder.given(kernel.slots[given].dtype) for _ in range(width)]
    lowering = Lowering(builder, kernel, schedule, _own_slots(kernel), False, {given: values})
    _run_groups(lowering, [(index_of(number), builder.true)])
    return builder.finish(kernel.slots).body, number, values

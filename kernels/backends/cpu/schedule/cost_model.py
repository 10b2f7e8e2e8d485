"""The CPU's side of the cost model: its limits, and what a loop body asks of a core.

A core overlaps only as many instructions as its scheduler holds. So a long chain of dependent ones
leaves it idle, unless a vector of several registers interleaves that many chains.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from functrace.kernels.ir.loop import Loop, Statement, Store
from functrace.kernels.ir.scalar import INDEX, Const, Load, LoopVar, Node, Op, stride
from functrace.kernels.schedule.cost_model import Prices, bottleneck, price

MAX_SHUFFLED_STRIDE = 4  # up to this, a strided access is whole vectors and a shuffle


class Limits(NamedTuple):
    """The rates are those of a Zen 3 core. Costs are in instructions, unless they say otherwise."""

    vector_bytes: int
    max_registers: int = 4  # in one vector
    max_code: int = 1600  # of a loop whose vectors have several
    max_per_lane: int = 256  # iterations; beyond this, the data of all lanes would leave the cache
    enough_tasks: int = 4  # for the thread pool
    hertz: float = 3e9
    instruction: float = 0.4  # cycles
    window: int = 85  # instructions that wait in the scheduler
    sharpness: float = 3
    bulk: float = 0.03  # the slowdown for each more register in a vector, from spills and the like
    compilation: float = 2e-8  # seconds for an instruction, spread over a typical number of calls
    iteration: float = 4  # counting and branching
    index_arithmetic: float = 0.5  # on scalars, which have units of their own
    mask: float = 4  # of a load, outside the interior of a loop
    transfer: float = 1.5  # cycles, for a register from or to the second-level cache
    gather: float = 1.5  # for each lane
    ordered_store: float = 5  # for each lane
    horizontal: float = 14  # reducing one vector to a scalar
    lane: float = 4  # starting a loop for one lane, and its share of each reduction
    load_latency: float = 7  # cycles, if it must wait for its index
    prices: Prices = Prices(
        {Op.DIV: 5, Op.SQRT: 7, Op.QUOT: 5, Op.REM: 7, Op.BITCAST: 0, Op.PATCH: 2}, {}, 20, 20
    )
    latencies: Prices = Prices(
        {Op.DIV: 11, Op.SQRT: 15, Op.QUOT: 6, Op.REM: 10, Op.BITCAST: 0, Op.FMA: 4, Op.PATCH: 1}
        | dict.fromkeys([Op.ADD, Op.SUB, Op.MUL, Op.CONVERT, Op.FLOOR, Op.CEIL, Op.ROUND], 3),
        {},
        40,
        20,
    )


class Lanes(NamedTuple):
    """Which variable has the lanes, if any, and what stores along it cost."""

    variable: LoopVar | None
    native: int  # lanes in a register
    conflicting_store: float | None = None  # in a kernel with write conflicts
    sums_in_lanes: bool = False  # whether partial stores have an accumulator for each lane


class Counts(NamedTuple):
    """Of one iteration of a loop, without those of the loops inside it."""

    vector: float  # instructions for each register
    scalar: float  # for all of them together
    chain: float  # cycles, of the longest chain of dependent instructions
    streams: int  # arrays that the lanes move along
    carried: float  # cycles by which each iteration must follow the one before

    def cycles(self, registers: int, limits: Limits) -> float:
        issuing = (registers * self.vector + self.scalar + limits.iteration) * limits.instruction
        overlapped = registers + limits.window / (self.vector + self.scalar + 1)
        waiting = registers * self.chain / overlapped
        moving = registers * self.streams * limits.transfer
        bound = bottleneck((issuing, waiting, moving, self.carried), limits.sharpness)
        return bound * (1 + limits.bulk * (registers - 1))


class Body:
    """What the cost model needs to know of a loop's own statements, whatever has the lanes."""

    def __init__(self, loop: Loop, limits: Limits) -> None:
        self.limits, self.loop = limits, loop
        self.loops = [s for s in loop.body if isinstance(s, Loop)]
        self.accesses: list[Load | Store] = []
        # By their free variables: instructions on scalars, on vectors, and calls for each lane.
        self.kinds: Counter[tuple[frozenset[LoopVar], bool, bool]] = Counter()
        ready: dict[Node, float] = {}
        for s in loop.body:
            if isinstance(s, Loop):
                continue
            if isinstance(s, (Load, Store)):
                self.accesses.append(s)
            if isinstance(s, Store):
                continue
            start = max([ready.get(x, 0) for x in s.operands])
            if isinstance(s, Load):
                ready[s] = start + limits.load_latency * bool(start)
                continue
            is_index = s.dtype == INDEX and _is_affine(s)
            ready[s] = start + (0 if is_index else _latency(s, limits))
            self.kinds[s.free, is_index, s.op == Op.CALL] += price(s, limits.prices)
        for node in loop.reductions:
            self.kinds[node.free | {loop.variable}, False, False] += 1
        self.masks = sum(isinstance(s, Load) and len(s.operands) > 1 for s in self.accesses)
        self.chain = max(ready.values(), default=0)
        self.carried = self.chain if loop.carries else 4.0 * bool(loop.reductions)

    def counts(self, lanes: Lanes) -> Counts:
        variable, limits, vector, scalar = lanes.variable, self.limits, 0.0, 0.0
        for (free, is_index, is_call), count in self.kinds.items():
            if variable in free and not is_index:
                vector += count * (lanes.native if is_call else 1)
            else:
                scalar += count * (limits.index_arithmetic if is_index else 1)
        streams = set()
        for access in self.accesses:
            if (step := stride(access.index, variable) if variable else 0) != 0:
                streams.add(access.slot)
            if isinstance(access, Store):
                vector += self._store(access, step, lanes)
            elif step == 0:
                scalar += 1
            else:
                vector += self._access(step, lanes)
        return Counts(vector, scalar, self.chain, len(streams), self.carried)

    def _access(self, step: int | None, lanes: Lanes) -> float:
        if step is not None and -1 <= step <= MAX_SHUFFLED_STRIDE:
            return 1 + 2 * (abs(step) - 1) if step else 1
        return self.limits.gather * lanes.native

    def _store(self, store: Store, step: int | None, lanes: Lanes) -> float:
        if lanes.variable and lanes.conflicting_store is not None and step != 1:
            return lanes.conflicting_store
        is_sum = bool(lanes.variable) and store.partial and step == 0
        in_lanes = lanes.sums_in_lanes or isinstance(store.index, Const)
        if is_sum and not in_lanes:
            return self.limits.horizontal / 2 + 2  # nothing waits for it
        return (2 + bool(store.combine)) * self._access(step, lanes)


def _is_affine(node: Node) -> bool:
    """Such a value stays a scalar in any vector loop, unless it is made of vectors itself."""
    terms = node.affine.terms
    return len(terms) != 1 or terms[0][0] is not node


def _latency(node: Node, limits: Limits) -> float:
    is_plain_integer = node.dtype.kind != "f" and node.op in (Op.ADD, Op.SUB)
    return 1 if is_plain_integer else price(node, limits.latencies)


def siblings(statements: Sequence[Statement]) -> list[list[Loop]]:
    """The loops, by variable. Each set is vectorized alike, to share cached rows and rounding."""
    found: dict[LoopVar, list[Loop]] = {}
    for s in statements:
        if isinstance(s, Loop):
            found.setdefault(s.variable, []).append(s)
    return list(found.values())

"""Which matmuls run in `sources/matmul.cu`, and with what tiles: a model of it, and one of cuBLAS.

Times are in cycles. The constants were fitted to measurements on an H200.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.backend import Product
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.driver import WARP
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.ir.plan import Layout, Matmul
from functrace.kernels.lowering.expressions import SHORT_AXIS

_MAX_SHARED_BYTES = 48 << 10
_MIN_SPLIT_K = 1024
_LAUNCH = 2400


class _Costs(NamedTuple):
    line: float = 0.71  # for a warp's load to touch one line of the L1 cache
    multiply: float = 0.45  # for a warp to multiply 8 rows by 8 columns by a step, on tensor cores
    from_l2: float = 0.027  # to bring a byte to an SM
    reduce: float = 0.11  # to pass a partial sum through shared memory
    finish: float = 0.025  # for one operation of the epilogue, on one element
    block: float = 590  # the latency of a block's start and end
    load: float = 490  # the latency of a load
    serial: float = 9  # the latency of each load's and each multiplication's own instruction
    lockstep: float = 0.55  # the warps of one block wait and work at much the same times


_COSTS = _Costs()


class _Cublas(NamedTuple):
    start: int  # beyond a launch
    rate: int  # multiplications, on each SM
    term: float  # one block takes this long for each term
    unaligned: float  # how many times as long it takes on unaligned rows


_CUBLAS = {
    "half": _Cublas(3200, 1400, 3, 4.5),
    "tensorfloat32": _Cublas(7000, 650, 19, 1.8),
    "float32": _Cublas(10_000, 85, 40, 1),
}


class Side(NamedTuple):
    """How an operand lies in memory."""

    along: bool  # whether the terms of a sum are adjacent
    vector: int  # how many adjacent elements are aligned, up to 16 bytes


class Problem(NamedTuple):
    """All of a matmul that its time depends on."""

    dtype: DType
    precision: str
    batches: int
    m: int
    n: int
    k: int
    sides: tuple[Side, Side]
    limits: driver.Limits
    parts: Any = 1  # or an array, with an element for each candidate tiling

    @classmethod
    def of(cls, step: Matmul) -> "Problem":
        def side(layout: Layout, along: bool, length: int) -> Side:
            apart = max(layout.row_stride, layout.column_stride)
            starts = layout.offset, apart, cublas.batch_stride(step.batch, layout) or 0
            return Side(
                along, math.gcd(*starts, step.k if along else length, 16 // step.dtype.itemsize)
            )

        a, b = step.a_layout, step.b_layout
        sides = side(a, a.column_stride == 1, step.m), side(b, b.row_stride == 1, step.n)
        lengths = math.prod(step.batch), step.m, step.n, step.k
        return cls(step.dtype, step.precision, *lengths, sides, driver.limits(), step.parts)

    @classmethod
    def likely(cls, product: Product) -> "Problem":
        """Before layouts are known. A deep product is most often a gradient, a.T @ b."""
        lengths = product.m if product.m > 16 else product.k, product.n
        a, b = (math.gcd(length, 16 // product.dtype.itemsize) for length in lengths)
        return cls(*product, (Side(product.m <= 16, a), Side(False, b)), driver.limits())

    @property
    def arithmetic(self) -> str:
        if not self.limits.has_tensor_cores:
            return "float32"
        return "half" if self.dtype in dtypes.HALF else self.precision

    @property
    def step(self) -> int:
        """The terms that a warp takes at once."""
        return 32 if self.arithmetic == "half" else 16

    @property
    def may_stage(self) -> bool:
        return (self.parts == 1) & (self.step // 2 < self.k <= 2 * self.step)

    def traffic(self, least: int = 1) -> int:
        """In bytes, if m and n were at least `least`."""
        m, n = max(self.m, least), max(self.n, least)
        return self.batches * ((m + n) * self.k + m * n) * self.dtype.itemsize


class Tiling(NamedTuple):
    """See matmul.cu. In a search, each field is an array, with an element for each candidate."""

    rows: Any
    columns: Any
    row_warps: Any
    column_warps: Any
    depth_warps: Any
    ahead: Any

    @property
    def height(self) -> Any:
        return 8 * self.rows * self.row_warps

    @property
    def breadth(self) -> Any:
        return 8 * self.columns * self.column_warps

    @property
    def warps(self) -> Any:
        return self.row_warps * self.column_warps * self.depth_warps

    def blocks(self, problem: Problem) -> Any:
        tiles = ceil_div(problem.m, self.height) * ceil_div(problem.n, self.breadth)
        return problem.parts * problem.batches * tiles

    def resident(self, problem: Problem) -> Any:
        """How many blocks an SM holds at once; 0 if one is too large."""
        shared = 4 * self.depth_warps * self.height * (self.breadth + 4)
        if any(side.along and side.vector == 1 for side in problem.sides):
            shared += 4 * (self.height + self.breadth) * 36 * problem.may_stage
        loaded = self.rows + self.columns * (4 if problem.arithmetic == "float32" else 1)
        sums = 2 * np.maximum(self.rows, 2) * self.columns
        registers = np.maximum(24 + sums + 4 * loaded * self.ahead, 64)
        by_registers = problem.limits.registers // (WARP * self.warps * registers)
        fits = (shared <= _MAX_SHARED_BYTES) & (registers <= 240)
        return fits * np.minimum(by_registers, problem.limits.shared_bytes // (shared + 1024))

    def where(self, chosen: Any) -> "Tiling":
        return Tiling(*(field[chosen] for field in self))


@functools.cache
def _all_tilings() -> Tiling:
    counts = 1, 2, 4, 8
    ways = itertools.product(counts, counts, counts[:3], counts[:3], (*counts, 16), counts[:3])
    every = Tiling(*np.array(list(ways)).T)
    return every.where(
        (every.warps >= 4) & (every.warps <= 16) & (every.rows * every.columns <= 32)
    )


def _tilings(problem: Problem) -> Tiling:
    """Those that fit, and leave less than half of their threads idle."""
    every, steps = _all_tilings(), ceil_div(problem.k, problem.step * problem.parts)
    return every.where(
        (every.height <= 2 * max(problem.m, 16))
        & (every.breadth <= 2 * max(problem.n, 16))
        & (every.depth_warps * every.ahead // 2 < steps)
        & ((every.rows > 1) | (problem.m <= 16))
        & ((every.ahead == 1) | (problem.arithmetic != "float32"))
        & (every.resident(problem) > 0)
    )


def _memory_cycles(problem: Problem, size: float) -> float:
    return size * problem.limits.scheduling.hertz / (0.9 * problem.limits.scheduling.bandwidth)


def _cycles(problem: Problem, finishing: int, tiling: Tiling) -> Any:
    """Beyond the launch. Each element needs `finishing` operations."""
    size, is_plain = problem.dtype.itemsize, problem.arithmetic == "float32"
    loads = lines = brought = 0.0
    extents = np.minimum(tiling.height, problem.m), np.minimum(tiling.breadth, problem.n)
    for side, count, extent in zip(problem.sides, (tiling.rows, tiling.columns), extents):
        vector = side.vector if side.along else np.minimum(side.vector, count)
        own = count * problem.step / 4 / vector
        loads = loads + own
        lines = lines + own * (8 if side.along else np.maximum(4, count * size / 4))
        brought = brought + np.maximum(extent * size, 0 if side.along else 48)
    products = tiling.rows * tiling.columns * (8 if is_plain else 1 + (tiling.rows == 1))
    loads, lines = (6 * loads, 3 * lines) if is_plain else (loads, lines)
    rounds = ceil_div(problem.k, problem.step * tiling.depth_warps * problem.parts * tiling.ahead)
    steps, area = rounds * tiling.ahead, tiling.height * tiling.breadth

    costs, blocks = _COSTS, ceil_div(tiling.blocks(problem), problem.limits.processors)
    multiplying = tiling.warps * steps * (costs.line * lines + costs.multiply * products)
    fetching = costs.from_l2 * brought * problem.k / problem.parts
    ending = area * (costs.reduce * tiling.depth_warps + costs.finish * finishing)
    busy, resident = blocks * (np.hypot(multiplying, fetching) + ending), tiling.resident(problem)
    chain = steps * (loads + products) + finishing * area / (WARP * tiling.warps)
    latency = costs.block + costs.load * rounds + costs.serial * chain
    waiting, memory = (
        ceil_div(blocks, resident) * latency,
        _memory_cycles(problem, problem.traffic()),
    )
    unhidden = np.minimum(np.maximum(busy, memory), waiting) / np.minimum(blocks, resident)
    return np.sqrt(busy**2 + waiting**2 + memory**2) + costs.lockstep * unhidden


@functools.lru_cache(maxsize=1024)
def _best(problem: Problem, finishing: int) -> tuple[float, Tiling]:
    cycles = _cycles(problem, finishing, tilings := _tilings(problem))
    return float(cycles.min()), Tiling(*map(int, tilings.where(cycles.argmin())))


def best_tiling(problem: Problem, finishing: int) -> Tiling:
    return _best(problem, finishing)[1]


def _cublas_cycles(problem: Problem, is_aligned: bool | None = None) -> float:
    """Its tiles are wide, and it splits K only for a single matrix."""
    costs, work = _CUBLAS[problem.arithmetic], problem.batches * problem.m * problem.n * problem.k
    vector = 16 // problem.dtype.itemsize
    if is_aligned is None:
        is_aligned = problem.n % vector == 0 and all(
            side.vector == vector for side in problem.sides
        )
    busy = math.hypot(
        1.2 * _memory_cycles(problem, problem.traffic(32)),
        work / costs.rate / problem.limits.processors,
    )
    depth = problem.k if problem.batches > 1 else min(problem.k, 6000 / costs.term)
    return costs.start + max(busy * (1 if is_aligned else costs.unaligned), depth * costs.term)


def _may_win(problem: Problem) -> bool:
    """A quick test, which spares most large products the search."""
    if problem.dtype == dtypes.float64 or problem.batches * problem.m * problem.n >= 1 << 29:
        return False
    work = problem.batches * problem.m * problem.n * problem.k
    least = 3 * work / _CUBLAS[problem.arithmetic].rate / problem.limits.processors
    return problem.k < 1 << 30 and least < _cublas_cycles(problem) + 2 * _LAUNCH


def beats_cublas(problem: Problem, finishing: int | None) -> bool:
    """With an epilogue of `finishing` operations, cuBLAS needs a launch and a pass more."""
    if not _may_win(problem):
        return False
    results = problem.batches * problem.m * problem.n * problem.dtype.itemsize
    apart = 0 if finishing is None else 1.5 * _LAUNCH + _memory_cycles(problem, 2 * results)
    return _best(problem, finishing or 0)[0] < _cublas_cycles(problem) + apart


def _adding_cycles(problem: Problem) -> Any:
    """To add up the parts. The kernel that reads a few of them does so itself."""
    partial = 4 * problem.parts * problem.batches * problem.m * problem.n
    return _memory_cycles(problem, 2 * partial) + np.where(
        problem.parts <= SHORT_AXIS, _LAUNCH // 3, 2 * _LAUNCH
    )


def split_k(product: Product) -> int:
    if (
        not all(type(length) is int for length in product[2:])
        or product.k < _MIN_SPLIT_K
        or product.dtype == dtypes.float64
    ):
        return 1
    whole = Problem.likely(product)
    return _best_parts(whole, _cublas_cycles(whole)) if _may_win(whole) else 1


def own_split_k(product: Product) -> int:
    """For a matmul that cuBLAS cannot run."""
    return _best_parts(Problem.likely(product), math.inf)


@functools.lru_cache(maxsize=1024)
def _best_parts(whole: Problem, otherwise: float) -> int:
    """1, unless a split takes fewer cycles than `otherwise`."""
    best, processors = (min(_best(whole, 0)[0], otherwise), 1), whole.limits.processors
    tilings = _tilings(whole)
    by_depth = whole.k // (whole.step * tilings.depth_warps * tilings.ahead)
    for blocks in processors, processors * tilings.resident(whole):  # one wave
        most = np.minimum(blocks // tilings.blocks(whole), by_depth)
        for parts in most, np.minimum(most, SHORT_AXIS):
            if (is_split := parts > 1).any():
                split = whole._replace(parts=parts[is_split])
                cycles = _cycles(split, 0, tilings.where(is_split)) + _adding_cycles(split)
                best = min(best, (cycles.min(), int(split.parts[cycles.argmin()])))
    return best[1]


def misalignment_cost(product: Product) -> int:
    """Our own kernel hardly minds, so there is little to gain where it can serve."""
    aligned = Problem.likely(product)
    if aligned.arithmetic == "float32" or product.dtype == dtypes.float64:
        return 0
    vector = 16 // product.dtype.itemsize
    sides = Side(True, math.gcd(product.k, vector)), Side(False, math.gcd(product.n, vector))
    problem, quick = aligned._replace(sides=sides), _cublas_cycles(aligned, is_aligned=True)
    slow = _cublas_cycles(problem, is_aligned=False)
    if (split := aligned._replace(parts=split_k(product))).parts > 1:
        slow = min(slow, _best(split, 0)[0] + _adding_cycles(split))
    elif _may_win(problem):
        slow = min(slow, _best(problem, 0)[0])
    return max(int((slow - quick - _LAUNCH) / _memory_cycles(problem, 1)), 0)

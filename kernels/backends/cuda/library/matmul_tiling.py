"""Which matmuls run in `sources/matmul.cu`, and with what tiles."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.dtypes import DType
from functrace.core.types import ceil_div
from functrace.kernels.backend import Product
from functrace.kernels.backends.cuda import driver
from functrace.kernels.ir.plan import Matmul

_WARP = 32
_MAX_SHARED_BYTES = 48 << 10
# The most multiplications that one SM may get, by the kind of arithmetic.
_MAX_WORK = {"tensorfloat32": 1 << 20, "float32": 300_000, "half": 1 << 19}
_THIN = 64  # if two lengths are this short, tensor cores wait for memory at any size
_MAX_K = 2048  # beyond it, cuBLAS does better by split-K over blocks


class Problem(NamedTuple):
    """All of a matmul that its time depends on."""

    dtype: DType
    precision: str
    batches: int
    m: int
    n: int
    k: int
    parts: int = 1

    @classmethod
    def of(cls, step: Matmul) -> "Problem":
        lengths = math.prod(step.batch), step.m, step.n, step.k
        return cls(step.dtype, step.precision, *lengths, step.parts)

    @property
    def arithmetic(self) -> str:
        if not driver.limits().has_tensor_cores:
            return "float32"
        return "half" if self.dtype in dtypes.HALF else self.precision

    @property
    def step(self) -> int:
        """The terms that a warp takes at once."""
        return 32 if self.arithmetic == "half" else 16

    @property
    def may_stage(self) -> bool:
        return self.parts == 1 and self.step // 2 < self.k <= 2 * self.step


class Tiling(NamedTuple):
    """See matmul.cu."""

    rows: int
    columns: int
    row_warps: int
    column_warps: int
    depth_warps: int
    ahead: int = 1

    @property
    def height(self) -> int:
        return 8 * self.rows * self.row_warps

    @property
    def breadth(self) -> int:
        return 8 * self.columns * self.column_warps

    @property
    def warps(self) -> int:
        return self.row_warps * self.column_warps * self.depth_warps

    def blocks(self, problem: Problem) -> int:
        tiles = ceil_div(problem.m, self.height) * ceil_div(problem.n, self.breadth)
        return problem.parts * problem.batches * tiles

    def fits(self, problem: Problem) -> bool:
        shared = 4 * self.depth_warps * self.height * (self.breadth + 4)
        if problem.may_stage:
            shared += 4 * (self.height + self.breadth) * 36
        depth = self.depth_warps * self.ahead * problem.parts
        idle = depth // 2 * problem.step >= problem.k
        return 4 <= self.warps <= 16 and shared <= _MAX_SHARED_BYTES and not idle


def beats_cublas(problem: Problem) -> bool:
    arithmetic, lengths = problem.arithmetic, (problem.m, problem.n, problem.k)
    is_thin = arithmetic == "tensorfloat32" and sorted(lengths)[1] <= _THIN
    work = problem.batches * math.prod(lengths)
    return (
        problem.dtype != dtypes.float64
        and problem.k <= _MAX_K
        and (is_thin or work <= _MAX_WORK[arithmetic] * driver.limits().processors)
        and problem.batches * problem.m * problem.n < 1 << 29
    )


def misalignment_cost(product: Product) -> int:
    problem = Problem(*product)
    if problem.arithmetic == "float32" or product.dtype == dtypes.float64:
        return 0
    batches, m, n, k = product[2:]
    traffic, work = batches * (m * k + k * n + m * n) * product.dtype.itemsize, batches * m * n * k
    return traffic + work // 20 if problem.arithmetic == "half" else traffic // 4 + work // 32


def tilings(problem: Problem) -> Iterator[Tiling]:
    shapes = itertools.product((2, 4), (1, 2, 4), (1, 2, 4), (1, 2), (1, 2, 4, 8, 16))
    return (tiling for tiling in itertools.starmap(Tiling, shapes) if tiling.fits(problem))


def _cycles(problem: Problem, finishing: int, tiling: Tiling) -> float:
    """A rough model of one SM's time, where each element needs `finishing` operations."""
    blocks, area = (
        ceil_div(tiling.blocks(problem), driver.limits().processors),
        tiling.height * tiling.breadth,
    )
    iterations = ceil_div(problem.k, problem.step * tiling.depth_warps)
    from_l2 = (min(tiling.height, problem.m) + min(tiling.breadth, problem.n)) * problem.k / 12
    loading, latency = 8 * (tiling.rows + tiling.columns), 250
    if problem.arithmetic == "float32":
        loading, latency = 16 * (tiling.rows + 2 * tiling.columns), 1000
    busy = max(from_l2, tiling.warps * iterations * loading) + tiling.depth_warps * area / 8
    waiting = 600 + latency * iterations + 4 * finishing * area / (_WARP * tiling.warps)
    registers = 32 + 4 * tiling.rows * tiling.columns + 4 * (tiling.rows + tiling.columns)
    at_once = max(driver.limits().registers // (_WARP * tiling.warps * registers), 1)
    return blocks * busy + ceil_div(blocks, at_once) * waiting


def best_tiling(problem: Problem, finishing: int) -> Tiling:
    return min(tilings(problem), key=functools.partial(_cycles, problem, finishing))

"""A matmul as launches of the loop IR, which can be steps of a persistent kernel."""

import math
from collections.abc import Sequence

from functrace.core import dtypes
from functrace.core.types import ceil_div
from functrace.kernels.ir.affine import IndexGraph, combine, index_of
from functrace.kernels.ir.loop import Kernel, Slot, Store
from functrace.kernels.ir.plan import Buffer, Launch, Layout, Matmul
from functrace.kernels.ir.scalar import Contractible, Index, LoopVar, Node, Op
from functrace.kernels.lowering.loop_nest import NestedStore, build_kernel

_MAX_PARTIAL_SUMS = 4096  # that a block holds in its registers
_MIN_CHUNK = 4  # terms
_MAX_SMALL_WORK, _MAX_SMALL_DEPTH = 1 << 24, 2048  # a matmul's multiplications, and a sum's terms


class _Product:
    """The layouts have no panels and no nested axes."""

    def __init__(self, step: Matmul) -> None:
        self.step, self.graph = step, IndexGraph()
        self.wide = dtypes.float32 if step.dtype in dtypes.HALF else step.dtype
        types = step.dtype, step.dtype, self.wide if step.parts > 1 else step.dtype
        sizes = (buffer.size // dtype.itemsize for dtype, buffer in zip(types, step.buffers))
        self.slots = list(map(Slot, types, sizes, (False, False, True)))

    def axes(self, level: int, shape: Sequence[int]) -> tuple[list[LoopVar], list[Index], Node]:
        """Loops over a shape: their variables, their point, and its row-major position."""
        variables = [self.graph.variable(level, (k,), extent) for k, extent in enumerate(shape)]
        point = list(map(index_of, variables))
        position = self.graph.as_node(self.graph.flatten(point, shape))
        return [v for v in variables if v.extent > 1], point, position

    def term(self, point: Sequence[Index], k: Index) -> Node:
        graph, step, (*batch, row, column) = self.graph, self.step, point

        def element(slot: int, layout: Layout, *at: Index) -> Node:
            index = combine(zip((*batch, *at), layout.strides, strict=True), layout.offset)
            value = graph.load(slot, step.dtype, self.slots[slot].size, graph.as_node(index))
            return (graph.as_node(k) < step.k).choose(value.to(self.wide), 0)

        factors = element(0, step.a_layout, row, k), element(1, step.b_layout, k, column)
        return graph.node(Contractible, Op.MUL, self.wide, factors)


def is_small(step: Matmul) -> bool:
    """Whether an untiled kernel takes little more than its launch, and so beats a library's."""
    is_nested = any(x.outer_rows or x.outer_columns for x in (step.a_layout, step.b_layout))
    work = math.prod(step.batch) * step.m * step.n * step.k
    return work <= _MAX_SMALL_WORK and step.k <= _MAX_SMALL_DEPTH * step.parts and not is_nested


def matmul_kernel(step: Matmul) -> Kernel:
    product, depth = _Product(step), ceil_div(step.k, step.parts)
    grid, (part, *point), position = product.axes(0, (step.parts, *step.batch, step.m, step.n))
    variable = product.graph.variable(1, (), depth)
    total = product.term(point, combine([(part, depth), (index_of(variable), 1)]))
    total = total if depth == 1 else product.graph.reduce(Op.ADD, variable, total)
    store = Store(2, position, total.to(product.slots[2].dtype))
    return build_kernel(product.slots, grid, [NestedStore(store)])


def _in_two_stages(step: Matmul, chunks: int) -> list[Launch]:
    """Split-K, with the terms as the grid: they are often the instances of a batch."""
    product, size = _Product(step), math.prod(step.batch) * step.m * step.n
    variable = product.graph.variable(0, (), step.k)
    loops, point, position = product.axes(1, (*step.batch, step.m, step.n))
    store = Store(2, position, product.term(point, index_of(variable)), Op.ADD, partial=True)
    slots = [*product.slots[:2], rows := Slot(product.wide, chunks * size, True)]
    first = build_kernel(slots, [variable], [NestedStore(store, tuple(loops))], chunks=chunks)

    graph, result = IndexGraph(), product.slots[2]
    place, chunk = graph.variable(0, (), size), graph.variable(1, (), chunks)
    total = graph.reduce(Op.ADD, chunk, graph.load(0, *rows[:2], chunk * size + place))
    part = graph.variable(1, (0,), step.parts)  # the first has it all
    value = graph.as_node(index_of(part)).equals(0).choose(total.to(result.dtype), 0)
    store = Store(1, graph.as_node(combine([(index_of(part), size), (index_of(place), 1)])), value)
    stores = [NestedStore(store, (part,) * (step.parts > 1))]
    second = build_kernel([rows._replace(written=False), result], [place], stores)
    (a, b, out), between = step.buffers, Buffer(rows.size * rows.dtype.itemsize)
    return [Launch(first, [a, b, between]), Launch(second, [between, out])]


def matmul_launches(step: Matmul, processors: int) -> list[Launch]:
    """With two launches, the buffer between them is new, and has no place in scratch yet."""
    size = math.prod(step.batch) * step.m * step.n
    if size <= min(_MAX_PARTIAL_SUMS, step.k) and step.k >= _MIN_CHUNK * processors:
        return _in_two_stages(step, processors)
    return [Launch(matmul_kernel(step), step.buffers)]

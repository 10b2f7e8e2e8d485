"""Building GPU IR: placing nodes, nesting scopes, and the exchanges between a block's threads."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from functrace.core import dtypes
from functrace.core.dtypes import HALF, INTEGER, DType
from functrace.kernels.backends.gpu import ir
from functrace.kernels.backends.gpu.ir import Barrier, Memory, Space
from functrace.kernels.backends.gpu.limits import Limits
from functrace.kernels.ir.affine import ZERO, IndexGraph, combine, index_of
from functrace.kernels.ir.loop import Carry, Kernel, Loop, Slot, Store, walk
from functrace.kernels.ir.scalar import INDEX, Const, Index, LoopVar, Node, Op, reachable


class AnySize(int):
    """Of a slot that may be shorter, and whose accesses are all within it. The class tells it from
    an array that really has so many elements."""


ANY_SIZE = AnySize(1 << 30)
EXCHANGE_BYTES = 4096  # of shared memory, for each type that threads reduce
_MAX_SERIAL_PARTS = 16  # that one thread combines in one stage of a reduction


def _exchange_size(dtype: DType, threads: int) -> int:
    return max(EXCHANGE_BYTES // dtype.itemsize, threads)


def exchange_bytes(kernels: Iterable[Kernel], threads: int) -> int:
    """The most shared memory that a block takes for the reductions of these kernels."""
    statements = [s for kernel in kernels for s in walk(kernel.statements)]
    types = {node.dtype for s in statements if isinstance(s, Loop) for node in s.reductions}
    types |= {s.value.dtype for s in statements if isinstance(s, Store) and s.partial}
    return sum(_exchange_size(dtype, threads) * dtype.itemsize for dtype in types)


class _Scope(NamedTuple):
    variable: LoopVar | None  # with none, nothing is hoisted out of it
    body: list[ir.Statement]
    defined: list[Node]


class Builder:
    def __init__(self, limits: Limits, blocks: int, threads: int) -> None:
        self.limits, self.graph, self.numbers = limits, IndexGraph(), itertools.count()
        self.block = self.graph.variable(0, (0,), blocks)
        self.thread = self.graph.variable(0, (1,), threads)
        self.true = self.graph.const(True, dtypes.bool_)
        self.scopes, self.defined = [_Scope(None, [], [])], set[Node]([self.block, self.thread])
        self.memories: list[Memory] = []
        # Whether a tile must stay within its loop, since some slot's size cannot mask its loads.
        self.clamps = False
        self._exchanges: dict[DType, Memory] = {}

    def finish(self, slots: Sequence[Slot], min_blocks: int = 1) -> ir.GpuKernel:
        body = self.scopes[0].body
        return ir.GpuKernel(slots, self.memories, self.block, self.thread, body, min_blocks)

    def depth(self, node: Node) -> int:
        """The outermost scope in which a node can be computed: loop-invariant code motion."""
        depth = len(self.scopes) - 1
        while (variable := self.scopes[depth].variable) and variable not in node.free:
            depth -= 1
        return depth

    def emit(self, roots: Iterable[Node]) -> None:
        """Compute these nodes now, unless they are known. Others wait until they are needed."""
        for node in reachable(roots, self.defined):
            if not isinstance(node, Const):
                scope = self.scopes[self.depth(node)]
                scope.body.append(node)
                scope.defined.append(node)
                self.defined.add(node)

    def add(self, statement: ir.Statement) -> None:
        self.scopes[-1].body.append(statement)

    def given(self, dtype: DType, op: Op = Op.UNKNOWN) -> Node:
        """A new value, which the caller defines in the current scope by other means."""
        node = self.graph.node(Node, op, dtype, (), next(self.numbers))
        node.free = frozenset(scope.variable for scope in self.scopes if scope.variable)
        self.scopes[-1].defined.append(node)
        self.defined.add(node)
        return node

    @contextlib.contextmanager
    def scope(self, variable: LoopVar | None = None) -> Iterator[list[ir.Statement]]:
        self.scopes.append(scope := _Scope(variable, [], [variable] if variable else []))
        self.defined.update(scope.defined)
        yield scope.body
        self.defined.difference_update(self.scopes.pop().defined)

    @contextlib.contextmanager
    def only_if(self, condition: Node) -> Iterator[None]:
        self.emit([condition])
        with self.scope() as body:
            yield
        self.add(ir.If(condition, body))

    def loop(
        self,
        count: Node | int | None,
        initial: Sequence[Node],
        step: Callable[[Index, Sequence[Node]], Sequence[Node]],
        unroll: int = 1,
    ) -> list[Node]:
        """The last states of `states = step(iteration, states)`. See `ir.For`."""
        count = self.graph.const(count, INDEX) if isinstance(count, int) else count
        self.emit([*initial, *filter(None, [count])])
        extent = max(count.high, 2) if count else 1 << 62
        variable = self.graph.variable(len(self.scopes), (next(self.numbers),), extent)
        with self.scope(variable) as body:
            states = [self.given(x.dtype, Op.STATE) for x in initial]
            following = step(index_of(variable), states)
            for node in following:
                self.emit([node])
        results = [self.given(x.dtype, Op.RESULT) for x in initial]
        carries = list(map(Carry._make, zip(states, initial, following, results, strict=True)))
        self.add(ir.For(variable, count, body, carries, unroll))
        return results

    def allocate(self, space: Space, dtype: DType, size: int) -> Memory:
        self.memories.append(Memory(space, len(self.memories), dtype, size))
        return self.memories[-1]

    def read(
        self,
        memory: Memory,
        index: Node,
        width: int = 1,
        mask: Node | None = None,
        key: object = None,
    ) -> list[Node]:
        """Reads with equal keys are of the same contents. With no key, it reads them as of now."""
        operands = (index,) if mask in (None, self.true) else (index, mask or index)
        identity = memory, width, key or next(self.numbers)
        node = self.graph.node(ir.Read, Op.UNKNOWN, memory.dtype, operands, identity)
        node.memory, node.width = memory, width
        if not key:
            node.free |= {scope.variable for scope in self.scopes if scope.variable}
        self.emit([node])
        return self.elements(node, width) if width > 1 else [node]

    def elements(self, vector: Node, count: int) -> list[Node]:
        nodes = [
            self.graph.node(ir.Element, Op.UNKNOWN, vector.dtype, (vector,), k)
            for k in range(count)
        ]
        for position, node in enumerate(nodes):
            node.position = position
        return list(nodes)

    def write(
        self,
        memory: Memory,
        index: Node,
        values: Sequence[Node],
        mask: Node | None = None,
        atomically: Op | None = None,
    ) -> None:
        mask = None if mask is self.true else mask
        if not (mask and mask.is_const(False)):
            for node in filter(None, [*values, index, mask]):
                self.emit([node])
            self.add(ir.Write(memory, index, values, mask, atomically))

    def combined(self, op: Op, a: Node, b: Node) -> Node:
        if a.dtype in HALF:
            return self.graph.apply(op, a.to(dtypes.float32), b.to(dtypes.float32)).to(a.dtype)
        return self.graph.apply(op, a, b)

    def digit(self, x: Index, step: int, count: int) -> Index:
        """`x // step % count`."""
        if count == 1:
            return ZERO
        return self.graph.remainder(self.graph.quotient(x, step) if step > 1 else x, count)

    def rank(self, step: int, count: int) -> Index:
        return self.digit(index_of(self.thread), step, count)

    def is_first(self, bits: int) -> Node:
        """Whether these bits of the thread's index are all 0."""
        return (self.thread & bits).equals(0)

    def shuffle(self, value: Node, distance: int) -> Node:
        node = self.graph.node(ir.Shuffle, Op.UNKNOWN, value.dtype, (value,), distance)
        node.distance = distance
        if value.dtype in INTEGER:
            node.low, node.high = value.low, value.high
        return node

    def _butterfly(self, op: Op, value: Node, step: int, count: int) -> Node:
        while count > 1:
            value = self.combined(op, value, self.shuffle(value, step))
            step, count = 2 * step, count // 2
        return value

    def all_reduce(self, op: Op, values: Sequence[Node], step: int, count: int) -> list[Node]:
        """Combine each value over `count` threads that lie `step` apart. All get the results."""
        near = max(min(count, self.limits.subgroup // step), 1)  # of them, in one subgroup
        if count > near * near * _MAX_SERIAL_PARTS:
            first = near * near * _MAX_SERIAL_PARTS
            values = self.all_reduce(op, values, step, first)
            return self.all_reduce(op, values, step * first, count // first)
        values = [self._butterfly(op, value, step, near) for value in values]
        if count == near or not values:
            return values
        dtype, parts, places = values[0].dtype, count // near, self.thread.extent // near
        if dtype not in self._exchanges:
            size = _exchange_size(dtype, self.thread.extent)
            self._exchanges[dtype] = self.allocate(Space.SHARED, dtype, size)
        memory, as_node = self._exchanges[dtype], self.graph.as_node
        # A place is a thread's index without the digit that the shuffles have reduced.
        beyond = self.rank(step * count, self.thread.extent // (step * count))
        start = combine([(self.rank(1, step), 1), (beyond, step * parts)])
        own = combine([(start, 1), (self.rank(step * near, parts), step)])
        # The threads of a subgroup divide many parts among them, and then shuffle once more.
        readers = 1 if parts <= 4 else min(near, parts)
        start = combine([(start, 1), (self.rank(step, readers), step)])
        results, batch = [], memory.size // places
        for offset in range(0, len(values), batch):
            some = values[offset : offset + batch]
            self.emit(some)
            self.add(Barrier.BLOCK)
            for k, value in enumerate(some):
                index = as_node(own.shifted(k * places))
                self.write(memory, index, [value], self.is_first((near - 1) * step))
            self.add(Barrier.BLOCK)
            for k in range(len(some)):
                total = None
                for part in range(0, parts, readers):
                    (x,) = self.read(memory, as_node(start.shifted(k * places + part * step)))
                    total = self.combined(op, total, x) if total else x
                assert total
                results.append(self._butterfly(op, total, step, readers))
        return results

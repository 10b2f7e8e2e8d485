"""The LLVM values of a kernel's nodes: scalars, or vectors along the one vectorized loop.

The emitter has four layers, each a subclass that calls only those before it: values (here), loads
and stores (`memory.py`), loops (`loops.py`), and the grid (`kernel.py`).
"""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.dtypes import BOOL, INTEGER, DType, int32, uint32
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant, constants
from functrace.kernels.backends.cpu.llvm.instructions import arithmetic, compute, literal
from functrace.kernels.ir.scalar import COMPARISONS, INDEX, Const, Index, LoopVar, Node, Op, stride
from functrace.kernels.ir.sizes import varies
from functrace.primitives.reductions import identity

_NARROW_OPS = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX])


class VectorLoop(NamedTuple):
    """The vectorized loop being emitted. Its first `active` lanes are in range."""

    variable: LoopVar
    lanes: int
    active: int


def fits_32(node: Node) -> bool:
    return node.dtype == INDEX and node.low >= -(2**31) and node.high < 2**31


class ValueEmitter:
    def __init__(self, f: Function) -> None:
        self.f = f
        # An integer that is affine in the lane number is held as the value of lane 0.
        self.values: dict[Node, Value] = {}
        self.vectors: VectorLoop | None = None
        # Conditions that hold, or fail, in every lane of the code being written.
        self.decided: dict[Node, bool] = {}
        self._narrowed: dict[Value, Value] = {}  # for vectors of int64 that were made as int32

    def _step(self, node: Node) -> int | None:
        """A node's stride from lane to lane: 0 if it is uniform, None if it is a full vector."""
        if self.vectors is None or self.vectors.variable not in node.free:
            return 0
        step = stride(node, self.vectors.variable)
        return 0 if step is None and not self.values[node].lanes else step

    def value(self, node: Node, lanes: int = 0) -> Value:
        """A node's value, broadcast to `lanes` if it is uniform."""
        if isinstance(node, Const):
            return literal(node.value, node.dtype, lanes)
        value = self.values[node]
        if self.vectors and not value.lanes and (step := self._step(node)):
            return self._ramp(value, step)
        return self.f.splat(value, lanes)

    def _ramp(self, first: Value, step: int) -> Value:
        assert self.vectors
        f, lanes, modulus = self.f, self.vectors.lanes, 1 << int(first.element[1:])
        if varies(step):
            offsets = f.binary("mul", constants(range(lanes), first.element), step)
        else:
            offsets = constants((k * step % modulus for k in range(lanes)), first.element)
        return f.binary("add", f.splat(first, lanes), offsets)

    def _is_vector(self, node: Node) -> bool:
        return self.values[node].lanes > 0

    def _first_lane(self, node: Node) -> Value:
        return literal(node.value, node.dtype) if isinstance(node, Const) else self.values[node]

    def _narrow(self, node: Node, lanes: int) -> Value:
        """An integer whose bounds allow it, as a vector of int32: half the registers."""
        if isinstance(node, Const):
            return constant(node.value, "i32", lanes)
        value, step = self._narrowed.get(self.values[node], self.values[node]), self._step(node)
        if value.element != "i32":
            how = (
                "trunc" if value.element == "i64" else "sext" if node.dtype.kind == "i" else "zext"
            )
            value = self.f.cast(how, value, "i32")
        return self._ramp(value, step) if step else self.f.splat(value, lanes)

    def _lanes_of(self, nodes: Sequence[Node]) -> int:
        if self.vectors:
            for node in nodes:
                if self._step(node) != 0:
                    return self.vectors.lanes
        return 0

    def _in_range(self, mask: Value | None = None) -> Value | None:
        """`mask`, less the lanes past the end of the loop."""
        active = self.vectors and self.f.first_lanes(self.vectors.active, self.vectors.lanes)
        return self.f.binary("and", mask, active) if mask and active else mask or active

    def _affine(self, index: Index) -> Value:
        terms = ((self.values[variable], k) for variable, k in index.terms)
        return self.f.affine(*terms, offset=index.constant)

    def _from_decided(self, node: Node) -> Value | None:
        """The node's value, if the decided conditions settle it."""
        known = [self.decided.get(x) for x in node.operands]
        if node.op == Op.SELECT and known[0] is not None and node.dtype not in BOOL:
            chosen = node.operands[1 if known[0] else 2]
            return self.value(chosen, self._lanes_of([chosen]))
        if node.op == Op.NOT and known[0] is not None:
            self.decided[node] = not known[0]
        elif node.op in (Op.AND, Op.OR) and ((node.op == Op.OR) in known or None not in known):
            self.decided[node] = any(known) if node.op == Op.OR else False not in known
        return constant(self.decided[node], "i1") if node in self.decided else None

    def _compute(self, node: Node) -> Value:
        if self.decided and (settled := self._from_decided(node)):
            return settled
        lanes = self._lanes_of(node.operands)
        if not lanes or self.vectors and stride(node, self.vectors.variable) is not None:
            return compute(self.f, node, list(map(self._first_lane, node.operands)))
        if node.op in COMPARISONS and all(map(fits_32, node.operands)):
            return compute(self.f, node, [self._narrow(x, lanes) for x in node.operands])
        if fits_32(node) and (narrow := self._compute_narrow(node, lanes)):
            wide = self.f.cast("sext", narrow, "i64")
            self._narrowed[wide] = narrow
            return wide
        operands = [self.value(x, lanes) for x in node.operands]
        may_trap = node.op in (Op.QUOT, Op.REM) and not isinstance(node.operands[1], Const)
        if may_trap and (active := self._in_range()):
            operands[1] = self.f.select(active, operands[1], literal(1, node.dtype, lanes))
        return compute(self.f, node, operands)

    def _compute_narrow(self, node: Node, lanes: int) -> Value | None:
        """Index arithmetic in 32 bits, if its operands allow that."""
        op, (first, *_) = node.op, node.operands
        if op == Op.CONVERT:
            return self._narrow(first, lanes) if first.dtype in INTEGER else None
        divides = op in (Op.QUOT, Op.REM) and isinstance(node.operands[1], Const) and first.low >= 0
        if not (divides or op in _NARROW_OPS) or not all(map(fits_32, node.operands)):
            return None
        a, b = (self._narrow(x, lanes) for x in node.operands)
        return arithmetic(
            self.f, op, uint32 if divides and node.operands[1].low > 0 else int32, a, b
        )

    def _or_identity(self, op: Op, node: Node) -> Value:
        assert self.vectors
        value, active = self.value(node, self.vectors.lanes), self._in_range()
        neutral = literal(identity(op, node.dtype), node.dtype, value.lanes)
        return self.f.select(active, value, neutral) if active else value

    def _folded(self, op: Op, dtype: DType, vector: Value, lanes: int) -> Value:
        while vector.lanes > lanes:
            half = vector.lanes // 2
            parts = (self.f.shuffle(vector, range(start, start + half)) for start in (0, half))
            vector = arithmetic(self.f, op, dtype, *parts)
        return vector

    def _horizontal(self, op: Op, dtype: DType, vector: Value) -> Value:
        return self.f.extract(self._folded(op, dtype, vector, 1), 0)

    def each_horizontal(self, op: Op, dtype: DType, vectors: Sequence[Value]) -> Value:
        """Reduce each vector to a lane of the result, which may not be longer than any of them."""
        vectors, bit = [self._folded(op, dtype, x, len(vectors)) for x in vectors], 1
        while len(vectors) > 1:
            pairs = (self.f.exchanged(a, b, bit) for a, b in zip(vectors[::2], vectors[1::2]))
            vectors, bit = [arithmetic(self.f, op, dtype, *pair) for pair in pairs], 2 * bit
        return vectors[0]

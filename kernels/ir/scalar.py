"""Scalar expressions: a graph of pure operations in which equal expressions are one node.

Each node knows the loop variables that it depends on, which decides where it is computed, and
each integer node knows bounds on its value, which decide the guards that it needs.

The operations, none of which can trap:

    const, variable, state, result       see `Graph` and `loops.Loop`
    load(index[, mask])                  element of the slot `param`; zero where `mask` is false
    add sub mul neg                      integers wrap
    div fma sqrt abs floor ceil round    floats only; round takes ties to even
    quot rem                             integers, rounding to zero; the divisor is never 0 or -1
    min max                              a NaN in either operand gives NaN
    and or xor not                       integers and booleans
    shl shr                              the count is below the width; shr keeps a signed sign
    eq ne lt le select(condition, a, b)
    convert                              never to bool; from float to integer only when in range
    bitcast
    call                                 the C maths function `param`, such as "exp" or "atan2"
    reduce(value)                        `param` is (op, variable): op over the variable's values
    reduce(a, b)                         the sum of a * b, by an FMA for each term

float16 and bfloat16 nodes are only loaded, stored, selected, bitcast, and converted to or from
float32. Booleans take only the logical operations, eq, ne, select and convert.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, HALF, INTEGER, DType

INDEX = dtypes.int64
CONTRACTIBLE = "contractible"  # the `param` of a "mul" that may become part of an FMA
_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_COMMUTATIVE = frozenset(["add", "mul", "and", "or", "xor", "eq", "ne"])
_EXACT: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
    **{"shl": operator.lshift, "shr": operator.rshift, "min": min, "max": max},
    **_COMPARISONS,
}
_NOTHING: frozenset["Node"] = frozenset()


def _binary(op: str, *, reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    def apply(node: "Node", other: Any) -> "Node":
        other = other if isinstance(other, Node) else node.graph.const(other, node.dtype)
        return node.graph.apply(op, *((other, node) if reflected else (node, other)))

    return apply


class Node:
    """One scalar value. `number` counts up in order of creation, so operands have lower ones."""

    __slots__ = ("dtype", "free", "graph", "high", "low", "number", "op", "operands", "param")
    graph: "Graph"
    op: str
    dtype: DType
    operands: tuple["Node", ...]
    param: Any
    number: int
    free: frozenset["Node"]  # the loop variables that it depends on
    low: Any  # for integers, the least and the greatest value that it can have
    high: Any

    __add__, __radd__ = _binary("add"), _binary("add", reflected=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __gt__ = _binary("lt"), _binary("lt", reflected=True)
    __le__, __ge__ = _binary("le"), _binary("le", reflected=True)
    equals, differs = _binary("eq"), _binary("ne")
    at_least, at_most = _binary("max"), _binary("min")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __invert__(self) -> "Node":
        return self.graph.apply("not", self)

    def unary(self, op: str) -> "Node":
        return self.graph.apply(op, self)

    def to(self, dtype: DType) -> "Node":
        return self.graph.convert(self, dtype)

    def bits_as(self, dtype: DType) -> "Node":
        source = self.operands[0] if self.op == "bitcast" else self
        return source if source.dtype == dtype else self.graph.node("bitcast", dtype, (source,))

    def choose(self, a: Any, b: Any) -> "Node":
        """`a` where this condition holds, else `b`. One of the two may be a Python number."""
        dtype = a.dtype if isinstance(a, Node) else b.dtype
        a, b = (x if isinstance(x, Node) else self.graph.const(x, dtype) for x in (a, b))
        if self.op == "const" or a is b:
            return b if self.op == "const" and not self.param else a
        return self.graph.node("select", dtype, (self, a, b))

    @property
    def extent(self) -> int:
        """How many values a loop variable takes."""
        return self.high + 1

    def is_const(self, value: Any) -> bool:
        return self.op == "const" and self.param == value

    def __repr__(self) -> str:
        return f"<{self.op} {self.number}>"


class Graph:
    """The nodes of one kernel. Its constructors simplify only where the result is the same bits."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}

    def node(
        self,
        op: str,
        dtype: DType,
        operands: tuple[Node, ...] = (),
        param: Any = None,
        key: Any = None,
    ) -> Node:
        identity = (op, dtype, operands, param if key is None else key)
        node = self.nodes.get(identity)
        if node is None:
            node = self.nodes[identity] = Node()
            node.graph, node.op, node.dtype, node.operands = self, op, dtype, operands
            node.param, node.number, node.free = param, len(self.nodes), free_variables(operands)
            node.low, node.high = _bounds(node) if dtype in INTEGER else (None, None)
        return node

    def const(self, value: Any, dtype: DType) -> Node:
        """`param` is a Python number that `dtype` holds exactly."""
        if dtype in INTEGER:
            least, greatest = dtypes.limits(dtype)
            return self.node(
                "const", dtype, (), (int(value) - least) % (greatest - least + 1) + least
            )
        if dtype in BOOL:
            return self.node("const", dtype, (), bool(value))
        with np.errstate(all="ignore"):
            rounded = np.array(float(value), dtype)
        return self.node("const", dtype, (), float(rounded), key=rounded.tobytes())

    def variable(self, level: int, position: Any, extent: int) -> Node:
        """A loop counter. Loops with equal arguments share it, and so share their expressions."""
        variable = self.node("variable", INDEX, (), (level, position, extent))
        variable.free, variable.low, variable.high = frozenset([variable]), 0, extent - 1
        return variable

    def load(self, slot: int, dtype: DType, size: int, index: Node) -> Node:
        """An element of a slot. It is guarded unless its index is known to be inside."""
        inside = (index >= 0) & (index < size)
        if inside.op == "const":
            return (
                self.node("load", dtype, (index,), slot) if inside.param else self.const(0, dtype)
            )
        return self.node("load", dtype, (index, inside), slot)

    def reduce(self, op: str, variable: Node, value: Node) -> Node:
        node = self.node("reduce", value.dtype, (value,), (op, variable))
        node.free = value.free - {variable}
        return node

    def call(self, name: str, *operands: Node) -> Node:
        return self.node("call", operands[0].dtype, operands, name)

    def convert(self, x: Node, dtype: DType) -> Node:
        if (
            x.op == "convert"
            and _keeps_value(x.operands[0], x.dtype)
            and (x.operands[0].dtype == dtype or x.dtype in INTEGER and dtype in INTEGER)
        ):
            x = x.operands[0]
        if x.dtype == dtype:
            return x
        if x.op == "const" and (
            x.dtype in BOOL or dtype.kind == x.dtype.kind or abs(x.param) < 2**24
        ):
            return self.const(x.param, dtype)
        return self.node("convert", dtype, (x,))

    def apply(self, op: str, *operands: Node) -> Node:
        dtype = dtypes.bool_ if op in _COMPARISONS else operands[0].dtype
        if op in _COMMUTATIVE and _rank(operands[0]) > _rank(operands[1]):
            operands = operands[::-1]
        simpler = self._fold(op, dtype, *operands) if len(operands) <= 2 else None
        return simpler or self.node(op, dtype, operands)

    def _fold(self, op: str, dtype: DType, a: Node, b: Node | None = None) -> Node | None:
        exact = a.dtype.kind in "iub"
        if a.op == "const" and (b is None or b.op == "const"):
            if op in _EXACT and (exact or op in _COMPARISONS or op == "neg"):
                return self.const(_EXACT[op](*(x.param for x in (a, b) if x)), dtype)
            if op == "not":
                return self.const(not a.param if dtype in BOOL else ~a.param, dtype)
        if b is None:
            return a.operands[0] if op in ("neg", "not") and a.op == op else None
        if b.is_const(1) and op in ("mul", "div", "quot"):
            return a
        if not exact:
            return None
        if b.is_const(0) and op in ("add", "sub", "or", "xor", "shl", "shr", "mul", "and"):
            return b if op in ("mul", "and") else a
        if dtype in BOOL and b.is_const(True) and op in ("and", "or"):
            return a if op == "and" else b
        return self._decided_by_bounds(op, a, b) if a.dtype in INTEGER else None

    def _decided_by_bounds(self, op: str, a: Node, b: Node) -> Node | None:
        if op in ("min", "max") and (a.high <= b.low or b.high <= a.low):
            return a if (a.high <= b.low) == (op == "min") else b
        if op in ("lt", "le"):
            outcomes = {_COMPARISONS[op](a.low, b.high), _COMPARISONS[op](a.high, b.low)}
            return self.const(outcomes.pop(), dtypes.bool_) if len(outcomes) == 1 else None
        if op in ("eq", "ne") and (a is b or a.high < b.low or b.high < a.low):
            return self.const((a is b) == (op == "eq"), dtypes.bool_)
        return None


def _rank(node: Node) -> float:
    return math.inf if node.op == "const" else node.number


def free_variables(nodes: Iterable[Node]) -> frozenset[Node]:
    free = _NOTHING
    for node in nodes:
        if not node.free <= free:
            free = node.free if free <= node.free else free | node.free
    return free


def _keeps_value(x: Node, dtype: DType) -> bool:
    """Whether converting `x` to `dtype` is exact."""
    if x.dtype in INTEGER and dtype in INTEGER:
        least, greatest = dtypes.limits(dtype)
        return least <= x.low and x.high <= greatest
    return x.dtype in HALF and dtype == dtypes.float32


def unwrapped_bounds(node: Node) -> tuple[int, int] | None:
    """Bounds on an integer node's exact value, if it certainly does not wrap."""
    op, (least, greatest) = node.op, dtypes.limits(node.dtype)
    a, b = node.operands[-2:] if len(node.operands) > 1 else (*node.operands, None, None)[:2]
    if op == "const":
        ends = [node.param]
    elif a is None or op == "load" or a.dtype not in INTEGER:
        ends = [0, 1] if op == "convert" and a and a.dtype in BOOL else []
    elif b is None:
        ends = {"convert": [a.low, a.high], "neg": [-a.low, -a.high]}.get(op, [])
    elif op in ("add", "sub", "mul", "min", "max") or op == "shr" and b.low >= 0:
        ends = [_EXACT[op](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    elif op == "select":
        ends = [a.low, a.high, b.low, b.high]
    elif op in ("quot", "rem") and a.low >= 0 and b.low > 0:
        ends = [a.low // b.high, a.high // b.low] if op == "quot" else [0, min(a.high, b.high - 1)]
    else:
        ends = [0, b.high] if op == "and" and b.low >= 0 else []
    return (min(ends), max(ends)) if ends and least <= min(ends) and max(ends) <= greatest else None


def _bounds(node: Node) -> tuple[int, int]:
    return unwrapped_bounds(node) or dtypes.limits(node.dtype)


def reachable(roots: Iterable[Node], known: Any = ()) -> list[Node]:
    """The roots and all that they depend on, in order of creation, stopping at `known` nodes."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in seen and node not in known:
            seen.add(node)
            pending.extend(node.operands)
    return sorted(seen, key=operator.attrgetter("number"))


def stride(index: Node, variable: Node) -> int | None:
    """How much an integer node grows when `variable` grows by one, or None if that varies."""
    if variable not in index.free or index is variable:
        return int(index is variable)
    if index.op not in ("add", "sub", "mul", "convert") or index.dtype not in INTEGER:
        return None
    if unwrapped_bounds(index) is None:
        return None
    first = stride(index.operands[0], variable) if index.operands[0].dtype in INTEGER else None
    if first is None or index.op == "convert":
        return first
    other = index.operands[1]
    if index.op == "mul":
        return first * other.param if other.op == "const" else None
    second = stride(other, variable)
    return None if second is None else _EXACT[index.op](first, second)

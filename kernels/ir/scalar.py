"""Scalar expressions: a hash-consed DAG of pure operations, so equal expressions are one node.

Each node knows the loop variables that it depends on, which decide the loop that computes it. An
integer node also knows its range, which decides the guards that it needs, and its affine form,
from which schedules read the stride and the alignment of a load or store.
"""

import enum
import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, HALF, INTEGER, DType
from functrace.kernels.ir.sizes import Size, key_of

INDEX = dtypes.int64
_MAX_TERMS = 64  # of a node's affine form; a longer sum is an atom


class Op(enum.StrEnum):
    """What a node computes. No operation can trap.

    float16 and bfloat16 nodes are only loaded, stored, selected, bitcast, and converted to or from
    float32. Booleans take only the logical operations, EQ, NE, SELECT and CONVERT.
    """

    ADD, SUB, MUL, NEG = "add", "sub", "mul", "neg"  # integers wrap
    DIV, FMA, SQRT, ABS = "div", "fma", "sqrt", "abs"  # floats only
    FLOOR, CEIL, ROUND = "floor", "ceil", "round"  # floats only; ROUND takes ties to even
    QUOT, REM = "quot", "rem"  # integers, rounding to zero; the divisor is never 0 or -1
    MIN, MAX = "min", "max"  # a NaN in either operand gives NaN
    AND, OR, XOR, NOT = "and", "or", "xor", "not"  # integers and booleans
    SHL, SHR = "shl", "shr"  # the count is below the width; SHR keeps a signed operand's sign
    EQ, NE, LT, LE, SELECT = "eq", "ne", "lt", "le", "select"
    CONVERT, BITCAST = "convert", "bitcast"  # never to bool; float to integer only when in range
    STATE, RESULT = "state", "result"  # a loop-carried value in and after its loop: `loop.Carry`
    UNKNOWN = "unknown"  # a value that the graph does not define, only for analyses
    # Each of these has a subclass of `Node`, with its attributes.
    CONST, VARIABLE, LOAD, REDUCE = "const", "variable", "load", "reduce"
    CALL, PATCH, FOLD = "call", "patch", "fold"


COMPARISONS = {Op.EQ: operator.eq, Op.NE: operator.ne, Op.LT: operator.lt, Op.LE: operator.le}
_COMMUTATIVE = frozenset([Op.ADD, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.EQ, Op.NE])
_EXACT: dict[Op, Callable[..., Any]] = {
    **{Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul},
    **{Op.AND: operator.and_, Op.OR: operator.or_, Op.XOR: operator.xor},
    **{Op.SHL: operator.lshift, Op.SHR: operator.rshift, Op.MIN: min, Op.MAX: max},
    **COMPARISONS,
    Op.NEG: operator.neg,
}
_RIGHT_IDENTITY_ONE = frozenset([Op.MUL, Op.DIV, Op.QUOT])
_RIGHT_IDENTITY_ZERO = frozenset([Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR])
_MONOTONIC = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX])  # in each operand
_BY_BOUNDS = frozenset([Op.MIN, Op.MAX, *COMPARISONS])
_AFFINE = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.CONVERT])
_FOLDS_WITH_FLOATS = _RIGHT_IDENTITY_ONE | COMPARISONS.keys()
_NOTHING: frozenset["LoopVar"] = frozenset()


class Index(NamedTuple):
    """The affine expression `constant + sum(coefficient * atom)`. An atom is an integer node: a
    loop variable, or anything that is not affine, such as a quotient or a loaded value."""

    constant: int = 0
    terms: tuple[tuple["Node", int], ...] = ()

    @property
    def low(self) -> int:
        total = self.constant
        for atom, k in self.terms:
            total += k * (atom.low if k > 0 else atom.high)
        return total

    @property
    def high(self) -> int:
        total = self.constant
        for atom, k in self.terms:
            total += k * (atom.high if k > 0 else atom.low)
        return total

    def coefficient(self, atom: "Node") -> int:
        return dict(self.terms).get(atom, 0)

    def shifted(self, amount: int) -> "Index":
        return new_index((self.constant + amount, self.terms))

    def plus(self, other: "Index", times: int = 1) -> "Index":
        """`self + times * other`. A term that cancels stays, as a node still computes its atom."""
        terms = dict(self.terms)
        for atom, k in other.terms:
            terms[atom] = terms.get(atom, 0) + times * k
        return new_index((self.constant + times * other.constant, tuple(terms.items())))


# Takes (constant, terms). A named tuple's own constructor is a Python function, and twice as slow.
new_index: Callable[[tuple[Any, Any]], Index] = functools.partial(tuple.__new__, Index)  # type: ignore[arg-type]


class _AffineForm:
    """Finds `Node.affine` on first use, which most integers never have. It does not recurse, as a
    sum may be long."""

    def __get__(self, node: "Node", owner: Any = None) -> Index:
        pending = [node]
        while pending:
            last = pending[-1]
            is_affine = not last.may_wrap and last.op in _AFFINE
            parts = last.operands if is_affine and last.operands[0].dtype in INTEGER else ()
            if waiting := [x for x in parts if not x.has_affine]:
                pending += waiting
                continue
            own = new_index((last.low, ()) if type(last) is Const else (0, ((last, 1),)))
            last.affine, last.has_affine = parts and _affine_form(last) or own, True  # type: ignore[misc]
            pending.pop()
        return node.affine


def _binary(op: Op, *, reflected: bool = False) -> Callable[["Node", Any], "Node"]:
    def apply(node: "Node", other: Any) -> "Node":
        graph = node.graph
        other = other if isinstance(other, Node) else graph.const(other, node.dtype)
        return graph.apply(op, other, node) if reflected else graph.apply(op, node, other)

    return apply


class Node:
    """One scalar value. `number` counts up in order of creation, so operands have lower ones."""

    graph: "Graph"
    op: Op
    dtype: DType
    operands: tuple["Node", ...]
    number: int
    free: frozenset["LoopVar"]  # the loop variables that it depends on
    low: Any = None  # an integer's least and greatest possible values
    high: Any = None
    may_wrap = False  # whether an integer's exact value may lie outside its type
    affine = _AffineForm()  # an integer's value, looking through arithmetic that cannot wrap
    has_affine = False

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, reflected=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, reflected=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, reflected=True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, reflected=True)
    __and__, __or__, __xor__ = _binary(Op.AND), _binary(Op.OR), _binary(Op.XOR)
    __lshift__, __rshift__ = _binary(Op.SHL), _binary(Op.SHR)
    __lt__, __gt__ = _binary(Op.LT), _binary(Op.LT, reflected=True)
    __le__, __ge__ = _binary(Op.LE), _binary(Op.LE, reflected=True)
    equals, differs = _binary(Op.EQ), _binary(Op.NE)
    at_least, at_most = _binary(Op.MAX), _binary(Op.MIN)

    def __neg__(self) -> "Node":
        return self.graph.apply(Op.NEG, self)

    def __invert__(self) -> "Node":
        return self.graph.apply(Op.NOT, self)

    def __abs__(self) -> "Node":
        return self.graph.apply(Op.ABS, self)

    def unary(self, op: Op) -> "Node":
        return self.graph.apply(op, self)

    def to(self, dtype: DType) -> "Node":
        return self.graph.convert(self, dtype)

    def bits_as(self, dtype: DType) -> "Node":
        source = self.operands[0] if self.op == Op.BITCAST else self
        if source.dtype == dtype:
            return source
        return self.graph.node(Node, Op.BITCAST, dtype, (source,))

    def choose(self, a: Any, b: Any) -> "Node":
        """`a` where this condition holds, else `b`. One of the two may be a Python number."""
        a = a if isinstance(a, Node) else self.graph.const(a, b.dtype)
        b = b if isinstance(b, Node) else self.graph.const(b, a.dtype)
        if type(self) is Const or a is b:
            return b if self.is_const(False) else a
        return self.graph.node(Node, Op.SELECT, a.dtype, (self, a, b))

    def is_const(self, value: Any) -> bool:
        return type(self) is Const and self.value == value

    def __repr__(self) -> str:
        return f"<{self.op} {self.number}>"


class Const(Node):
    value: Any  # a Python number that the dtype holds exactly


class LoopVar(Node):
    """An induction variable, from 0 to `extent - 1`. Loops with equal attributes share it, and so
    share their expressions."""

    level: int  # how deeply it nests: 0 for the grid
    position: tuple[int, ...]  # tells apart the loops of one level
    extent: int


class Load(Node):
    """`slot[index]`, or zero where the mask is false. Its operands are (index[, mask])."""

    slot: int
    index: Node


class Reduce(Node):
    """Its operand, combined over all values of `variable`. With two operands, their dot product,
    by an FMA for each term."""

    combine: Op
    variable: LoopVar


class Call(Node):
    """A function of C's maths library. As a PATCH, with the operands (condition, value,
    *arguments), it is called only where the condition holds, and is `value` elsewhere."""

    name: str


class Contractible(Node):
    """A MUL that may become part of an FMA."""


N = TypeVar("N", bound=Node)


class Graph:
    """The nodes of one kernel. Its constructors simplify only where the result is the same bits."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Any] = {}
        self._constants: dict[tuple[int | float, DType], Node] = {}  # by what was asked for
        # The results of a target's expansions of maths functions, with the name and the arguments.
        self.expansions: dict[Node, tuple[str, Sequence[Node]]] = {}

    def node(
        self, kind: type[N], op: Op, dtype: DType, operands: tuple[Node, ...] = (), key: Any = None
    ) -> N:
        """The one node with these arguments. `key` stands for the attributes of its `kind`."""
        identity = (op, dtype, operands, key)
        node = self.nodes.get(identity)
        if node is None:
            node = self.nodes[identity] = kind()
            node.graph, node.op, node.dtype = self, op, dtype
            node.operands, node.number, free = operands, len(self.nodes), _NOTHING
            for x in operands:  # `free_variables`, without a call for each node
                if (own := x.free) is not free and not own <= free:
                    free = own if free <= own else free | own
            node.free = free
            if kind is not Const and dtype in INTEGER:
                _find_range(node)
        return node

    def const(self, value: Any, dtype: DType) -> Node:
        """A float that is a `Size` must be one that `dtype` holds exactly."""
        if type(value) is int or type(value) is float and value:  # the zeros of floats are equal
            node = self._constants.get(asked := (value, dtype))
            return node or self._constants.setdefault(asked, self._const(value, dtype))
        return self._const(value, dtype)

    def _const(self, value: Any, dtype: DType) -> Node:
        key: Any
        is_integer = dtype in INTEGER
        if type(value) is Size and type(value.example) is (int if is_integer else float):
            least, greatest = dtypes.limits(dtype) if is_integer else (0, 0)
            if is_integer and not least <= value <= greatest:
                value = (value - least) % (greatest - least + 1) + least
            key = key_of(value)
        elif is_integer:
            least, greatest = dtypes.limits(dtype)
            key = value = (int(value) - least) % (greatest - least + 1) + least
        elif dtype in BOOL:
            key = value = bool(value)
        else:
            key, value = _rounded(struct.pack("d", float(value)), dtype)
        node = self.node(Const, Op.CONST, dtype, (), key)
        node.value = value
        if is_integer and node.low is None:
            node.low = node.high = value
        return node

    def variable(self, level: int, position: tuple[int, ...], extent: int) -> LoopVar:
        node = self.node(LoopVar, Op.VARIABLE, INDEX, (), (level, position, key_of(extent)))
        if not node.free:
            node.level, node.position, node.extent = level, position, extent
            node.free, node.low, node.high = frozenset([node]), 0, extent - 1
        return node

    def load(self, slot: int, dtype: DType, size: int, index: Node) -> Node:
        """An element of a slot. It is masked unless its index is known to be in bounds."""
        is_inside = index.low >= 0 and index.high < size
        operands = (index,) if is_inside else (index, (index >= 0) & (index < size))
        if not is_inside and operands[-1].is_const(False):
            return self.const(0, dtype)
        node = self.node(Load, Op.LOAD, dtype, operands, slot)
        node.slot, node.index = slot, index
        return node

    def reduce(self, op: Op, variable: LoopVar, *factors: Node) -> Reduce:
        node = self.node(Reduce, Op.REDUCE, factors[0].dtype, factors, (op, variable))
        node.combine, node.variable, node.free = op, variable, free_variables(factors) - {variable}
        return node

    def call(self, name: str, *operands: Node, op: Op = Op.CALL) -> Call:
        node = self.node(Call, op, operands[-1].dtype, operands, name)
        node.name = name
        return node

    def convert(self, x: Node, dtype: DType) -> Node:
        if (
            x.op == Op.CONVERT
            and _keeps_value(x.operands[0], x.dtype)
            and (x.operands[0].dtype == dtype or x.dtype in INTEGER and dtype in INTEGER)
        ):
            x = x.operands[0]
        if x.dtype == dtype:
            return x
        if isinstance(x, Const) and (
            x.dtype in BOOL or dtype.kind == x.dtype.kind or abs(x.value) < 2**24
        ):
            return self.const(x.value, dtype)
        return self.node(Node, Op.CONVERT, dtype, (x,))

    def apply(self, op: Op, *operands: Node) -> Node:
        a, b = operands[0], operands[-1]
        dtype = dtypes.bool_ if op in COMPARISONS else a.dtype
        # Constants go last, and the rest by age.
        if (
            op in _COMMUTATIVE
            and type(b) is not Const
            and (type(a) is Const or a.number > b.number)
        ):
            operands = a, b = b, a
        # Only a constant, the range of an integer or a double negation can simplify it.
        if len(operands) != 2:
            may_fold = len(operands) == 1
        elif a.dtype.kind in "iub":
            may_fold = type(b) is Const or op in _BY_BOUNDS
        else:
            may_fold = type(b) is Const and op in _FOLDS_WITH_FLOATS
        return may_fold and self._fold(op, dtype, *operands) or self.node(Node, op, dtype, operands)

    def _fold(self, op: Op, dtype: DType, a: Node, b: Node | None = None) -> Node | None:
        exact = a.dtype.kind in "iub"
        if type(a) is Const and (b is None or type(b) is Const):
            if op in _EXACT and (exact or op in COMPARISONS or op == Op.NEG):
                return self.const(_EXACT[op](*(x.value for x in (a, b) if x)), dtype)
            if op == Op.NOT:
                return self.const(not a.value if dtype in BOOL else ~a.value, dtype)
        if b is None:
            return a.operands[0] if a.op == op and op in (Op.NEG, Op.NOT) else None
        if op in _RIGHT_IDENTITY_ONE and b.is_const(1):
            return a
        if not exact:
            return None
        if b.is_const(0) and (op in _RIGHT_IDENTITY_ZERO or op in (Op.MUL, Op.AND)):
            return a if op in _RIGHT_IDENTITY_ZERO else b
        if dtype in BOOL and b.is_const(True) and op in (Op.AND, Op.OR):
            return a if op == Op.AND else b
        return (
            self._decided_by_bounds(op, a, b) if op in _BY_BOUNDS and a.dtype in INTEGER else None
        )

    def _decided_by_bounds(self, op: Op, a: Node, b: Node) -> Node | None:
        if op in (Op.MIN, Op.MAX) and (a.high <= b.low or b.high <= a.low):
            return a if (a.high <= b.low) == (op == Op.MIN) else b
        if op in (Op.LT, Op.LE):
            outcomes = {COMPARISONS[op](a.low, b.high), COMPARISONS[op](a.high, b.low)}
            return self.const(outcomes.pop(), dtypes.bool_) if len(outcomes) == 1 else None
        if op in (Op.EQ, Op.NE) and (a is b or a.high < b.low or b.high < a.low):
            return self.const((a is b) == (op == Op.EQ), dtypes.bool_)
        return None


@functools.lru_cache(1024)
def _rounded(double: bytes, dtype: DType) -> tuple[bytes, float]:
    """A float's bits and value in `dtype`. It comes as bytes, which tell -0.0 from 0.0."""
    with np.errstate(all="ignore"):
        rounded = np.array(struct.unpack("d", double)[0], dtype)
    return rounded.tobytes(), float(rounded)


def free_variables(nodes: Iterable[Node]) -> frozenset[LoopVar]:
    free = _NOTHING
    for node in nodes:
        if (own := node.free) is not free and not own <= free:
            free = own if free <= own else free | own
    return free


def _keeps_value(x: Node, dtype: DType) -> bool:
    """Whether converting `x` to `dtype` is exact."""
    if x.dtype in INTEGER and dtype in INTEGER:
        least, greatest = dtypes.limits(dtype)
        return least <= x.low and x.high <= greatest
    return x.dtype in HALF and dtype == dtypes.float32


def _extremes(node: Node) -> Sequence[int]:
    """Numbers whose range holds an integer node's exact value; none if nothing is known."""
    op, operands = node.op, node.operands
    if len(operands) < 2:
        if not operands or op not in (Op.CONVERT, Op.NEG):
            return ()
        if (a := operands[0]).dtype not in INTEGER:
            return (0, 1) if a.dtype in BOOL else ()
        return (a.low, a.high) if op == Op.CONVERT else (-a.low, -a.high)
    a, b = operands[-2:]
    if type(node) is Load or a.dtype not in INTEGER:
        return ()
    if op == Op.ADD:
        return a.low + b.low, a.high + b.high
    if op in _MONOTONIC or op == Op.SHR and b.low >= 0:
        exact = _EXACT[op]
        if type(b) is Const:
            return exact(a.low, b.low), exact(a.high, b.low)
        return [exact(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
    if op == Op.SELECT:
        return a.low, a.high, b.low, b.high
    if op in (Op.QUOT, Op.REM) and a.low >= 0 and b.low > 0:
        return (a.low // b.high, a.high // b.low) if op == Op.QUOT else (0, min(a.high, b.high - 1))
    return (0, b.high) if op == Op.AND and b.low >= 0 else ()


def _affine_form(node: Node) -> Index | None:
    """Of a node that does not wrap, from those of its operands."""
    op, a, b = node.op, node.operands[0], node.operands[-1]
    if op == Op.MUL:
        return Index().plus(a.affine, b.value) if isinstance(b, Const) else None
    if op == Op.CONVERT:
        return a.affine
    is_short = len(a.affine.terms) < _MAX_TERMS
    return a.affine.plus(b.affine, 1 if op == Op.ADD else -1) if is_short else None


def _find_range(node: Node) -> None:
    ends, (least, greatest) = sorted(_extremes(node)), dtypes.limits(node.dtype)
    node.may_wrap = not ends or ends[0] < least or ends[-1] > greatest
    node.low, node.high = (least, greatest) if node.may_wrap else (ends[0], ends[-1])


def reachable(roots: Iterable[Node], known: Any = ()) -> list[Node]:
    """The roots and all that they depend on, in order of creation, stopping at `known` nodes."""
    seen: set[Node] = set()
    pending = list(roots)
    for node in pending:
        if node not in seen and node not in known:
            seen.add(node)
            pending += node.operands
    return sorted(seen, key=operator.attrgetter("number"))


def stride(index: Node, variable: LoopVar) -> int | None:
    """How much a node grows when `variable` grows by one, or None if it is not affine in that."""
    if variable not in index.free:
        return 0
    if index.dtype not in INTEGER:
        return None
    step = None
    for atom, k in index.affine.terms:
        if atom is variable:
            step = k
        elif variable in atom.free:
            return None
    return step

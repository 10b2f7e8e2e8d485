"""The loop IR, from which every back end generates code. It has no threads and no vectors.

A statement is a `Node` (compute it here; its operands were computed before), a `Store` or a
`Loop`. Constants and loop variables are never statements. A node that two sibling loops need is a
statement in both. `verify.py` checks the rules that the classes here state.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functrace.core.dtypes import DType
from functrace.kernels.ir.scalar import Call, Const, Load, LoopVar, Node, Op, Reduce

WHILE_TRIPS = 100  # what estimates assume of a while loop


class Slot(NamedTuple):
    """A kernel's parameter: a flat array that it reads or writes. A bool takes a byte."""

    dtype: DType
    size: int
    written: bool


class Store(NamedTuple):
    """`slot[index] = value` where `mask` holds; or with `combine`, `op(slot[index], value)`.

    A `partial` store is the first stage of a reduction over the grid. Its slot has `Kernel.chunks`
    rows of accumulators, and `index` is within a row. The emitter sets each row to the identity of
    `combine`, and deterministically assigns each grid point to one row. At one grid point, the
    partial stores to a slot touch each index once, and their indices depend on no grid variable.
    """

    slot: int
    index: Node  # type: ignore[assignment]
    value: Node
    combine: Op | None = None
    mask: Node | None = None
    partial: bool = False

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.index, self.value, self.mask) if self.mask else (self.index, self.value)


class Carry(NamedTuple):
    """A loop-carried value: `state` starts as `initial` and becomes `next` after each iteration
    (all carries at once). After the loop, `result` has its last value."""

    state: Node
    initial: Node
    next: Node
    result: Node


class Loop(NamedTuple):
    """`body`, for `variable` from 0 to `variable.extent - 1`.

    The iterations are independent, except for `reductions`, whose operands are computed in or
    before the body, and whose values are defined after the loop.

    A `sequential` loop runs in order, and may have carries. If `is_while` is set too, it
    ignores the extent, and runs while its first carry, a bool, is true.
    The loops inside it hold no stores, and are sequential too unless the target has a cost model.
    """

    variable: LoopVar
    body: Sequence["Statement"]
    reductions: Sequence[Reduce] = ()
    carries: Sequence[Carry] = ()
    sequential: bool = False
    is_while: bool = False

    @property
    def estimated_trips(self) -> int:
        return WHILE_TRIPS if self.is_while else self.variable.extent


Statement = Node | Store | Loop


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in program order, each loop before its body."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from walk(statement.body)


def stores_in(statements: Sequence[Statement]) -> list[Store]:
    return [s for s in walk(statements) if isinstance(s, Store)]


def work_of(statements: Sequence[Statement]) -> int:
    """Roughly how many scalar operations these statements run."""
    in_loops = sum(s.estimated_trips * work_of(s.body) for s in statements if isinstance(s, Loop))
    plain = (s for s in statements if not isinstance(s, Loop))
    return in_loops + sum(20 if isinstance(s, Call) and s.op == Op.CALL else 1 for s in plain)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Statements to run at every point of a grid (a nest of parallel loops), in any order.

    `levels[k]` needs only the first k grid variables, so it may be hoisted out of the other loops.
    All stores are in the last level. No slot is both loaded and stored; but a launch may give a
    stored slot the memory of a loaded one, where each element is loaded, by the grid point that
    stores it, before it is stored. Several points may store to one element if the value is equal.

    If it `has_write_conflicts`, stores that combine may hit one element, so they must be atomic or
    run in order. (On targets with `ordered_scatter`, so may plain stores: the last wins.)
    """

    slots: Sequence[Slot]
    grid: Sequence[LoopVar]
    levels: Sequence[Sequence[Statement]]
    chunks: int = 0  # the rows of accumulators, if it has partial stores
    has_write_conflicts: bool = False

    @property
    def statements(self) -> list[Statement]:
        """All levels in order: what one grid point runs if nothing is hoisted."""
        return [statement for level in self.levels for statement in level]

    @functools.cached_property
    def has_while(self) -> bool:
        return any(type(s) is Loop and s.is_while for s in walk(self.statements))

    @functools.cached_property
    def work(self) -> int:
        total = 0
        for level, variable in zip(self.levels[:0:-1], self.grid[::-1]):
            total = (total + work_of(level)) * variable.extent
        return total + work_of(self.levels[0])

    @functools.cached_property
    def text(self) -> str:
        """The IR as text. Kernels with equal texts are interchangeable."""
        listing = _Listing()
        slots = [f"{'out ' * s.written}s{i}: {s.dtype}[{s.size}]" for i, s in enumerate(self.slots)]
        flags = f" chunks={self.chunks}" * bool(self.chunks)
        flags += " write_conflicts" * self.has_write_conflicts
        listing.lines.append(f"kernel({', '.join(slots)}){flags}")
        for depth, level in enumerate(self.levels):
            listing.add(level, depth + 1)
            for variable in self.grid[depth : depth + 1]:
                listing.line(depth + 1, f"grid {listing.name(variable)} < {variable.extent}")
        return "\n".join(listing.lines)


_type_name = functools.cache(str)  # NumPy takes microseconds to name a type


class _Listing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def name(self, node: Node) -> str:
        if isinstance(node, Const):
            sign = "-" if node.value != node.value and math.copysign(1, node.value) < 0 else ""
            return f"{sign}{node.value}:{_type_name(node.dtype)}"
        if node not in self.names:
            self.names[node] = f"{'i' if isinstance(node, LoopVar) else 'v'}{len(self.names)}"
        return self.names[node]

    def line(self, depth: int, text: str) -> None:
        self.lines.append("  " * depth + text)

    def add(self, statements: Sequence[Statement], depth: int) -> None:
        name = self.name
        for s in statements:
            if isinstance(s, Node):
                op = f"load s{s.slot}" if isinstance(s, Load) else s.op
                op = "patch " * (s.op == Op.PATCH) + s.name if isinstance(s, Call) else op
                operands = ", ".join(map(name, s.operands))
                self.line(depth, f"{name(s)}: {_type_name(s.dtype)} = {op}({operands})")
            elif isinstance(s, Store):
                how = "partial " * s.partial + (s.combine or "")
                mask = f" if {name(s.mask)}" if s.mask else ""
                self.line(depth, f"s{s.slot}[{name(s.index)}] {how}= {name(s.value)}{mask}")
            else:
                kind = "while" if s.is_while else "sequential for" if s.sequential else "for"
                self.line(depth, f"{kind} {name(s.variable)} < {s.variable.extent}")
                self.add(s.body, depth + 1)
                for node in s.reductions:
                    term = " * ".join(map(name, node.operands))
                    self.line(depth + 1, f"{name(node)} {node.combine}= {term}")
                for carry in s.carries:
                    self.line(depth + 1, "carry {} from {} by {} to {}".format(*map(name, carry)))

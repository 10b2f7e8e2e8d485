"""Lines of CUDA C, and the names of the values that they compute.

A value that differs between a thread's elements is an array of registers, and consecutive
statements on such values share one unrolled loop, whose index is `l`.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from functrace.kernels.backends.cuda.codegen.expressions import c_type, held_as, literal
from functrace.kernels.ir.scalar import Const, LoopVar, Node


class Value(NamedTuple):
    text: str
    varies: bool = False  # between a thread's elements; the text then mentions `l`


class Elements(NamedTuple):
    """A thread holds `count` values of `variable`, in runs of `width` adjacent ones."""

    variable: LoopVar
    count: int  # type: ignore[assignment]
    width: int


class Scope(NamedTuple):
    """Where statements are being printed."""

    elements: Elements | None = None
    distributed: bool = False  # inside a loop that is distributed over the thread group
    live: tuple[str, ...] = ()  # this thread does not merely repeat the last grid point
    inside: tuple[str, ...] = ()  # nor the last iteration of the distributed loop
    loops: tuple[LoopVar, ...] = ()
    trips: tuple[tuple[str, int], ...] = ()  # for each loop, this thread's iteration and trip count

    @property
    def per_thread(self) -> int:
        return self.elements.count if self.elements else 1


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[Node, Value] = {}
        self.scope = Scope()
        self.numbers = itertools.count()
        # The open loop over elements, and the nodes that it computes.
        self.unrolled: list[str] = []
        self.pending: set[Node] = set()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def line(self, text: str) -> None:
        """Add a line ahead of the open loop over elements."""
        self.lines.append("  " * self.depth + text)

    def each_element(self, text: str) -> None:
        (self.unrolled.append if self.scope.elements else self.line)(text)

    def flush(self) -> None:
        if self.unrolled:
            header = f"EACH_ELEMENT({self.scope.per_thread})"
            body = [f"{header} {{", *(f"  {text}" for text in self.unrolled), "}"]
            for text in body if len(self.unrolled) > 1 else [f"{header} {self.unrolled[0]}"]:
                self.line(text)
        self.unrolled, self.pending = [], set()

    @contextlib.contextmanager
    def within(self, scope: Scope, header: str = "", unroll: int = 0) -> Iterator[None]:
        """Print in another scope. Under a `header` it is a C block, whose names end with it."""
        self.flush()
        outer, self.scope, values = self.scope, scope, self.values
        if header:
            if unroll:
                self.line(f"#pragma unroll {unroll}")
            self.line(f"{header} {{")
            self.depth, self.values = self.depth + 1, dict(values)
        yield
        self.flush()
        self.scope = outer
        if header:
            self.depth, self.values = self.depth - 1, values
            self.line("}")

    def value(self, node: Node) -> Value:
        if isinstance(node, Const):
            return Value(literal(node.value, held_as(node)))
        return self.values[node]

    def text(self, node: Node) -> str:
        return self.value(node).text

    def declare(self, prefix: str, type: str, text: str, varies: bool, const: str = "") -> Value:
        name = self.fresh(prefix)
        if not varies:
            self.line(f"{const}{type} {name} = {text};")
            return Value(name)
        self.line(f"{type} {name}[{self.scope.per_thread}];")
        self.unrolled.append(f"{name}[l] = {text};")
        return Value(f"{name}[l]", True)

    def define(self, node: Node, text: str, varies: bool) -> None:
        prefix = "i" if isinstance(node, LoopVar) else "v"
        self.values[node] = self.declare(prefix, c_type(held_as(node)), text, varies, "const ")
        if varies:
            self.pending.add(node)

    def bind(self, variable: LoopVar, first: str) -> None:
        """Start a loop variable at `first`, forgetting what was known of its other values."""
        for node in [node for node in self.values if variable in node.free]:
            del self.values[node]
        elements = self.scope.elements
        if elements and elements.variable is variable:
            self.define(variable, first, True)
            self.flush()
        elif first.isidentifier():
            self.values[variable] = Value(first)
        else:
            self.define(variable, first, False)

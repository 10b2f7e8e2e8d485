"""Lines of CUDA C, and the names of the values that they compute.

A value that differs between a thread's lanes is an array, and consecutive statements on such values
share one unrolled loop.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from functrace.kernels.backends.cuda.codegen.expressions import c_type, held_as, literal
from functrace.kernels.ir.scalar import Const, LoopVar, Node


class Value(NamedTuple):
    text: str
    varies: bool = False  # between lanes; the text then mentions the lane `l`


class Lanes(NamedTuple):
    variable: LoopVar
    count: int  # type: ignore[assignment]
    width: int


class Scope(NamedTuple):
    """Where statements are being printed."""

    lanes: Lanes | None = None
    shared: bool = False  # inside a loop that the team shares
    live: tuple[str, ...] = ()  # this thread does not merely repeat the last grid point
    inside: tuple[str, ...] = ()  # nor the last pass of the shared loop
    loops: tuple[LoopVar, ...] = ()
    passes: tuple[tuple[str, int], ...] = ()  # for each loop, this thread's pass and their count


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.values: dict[Node, Value] = {}
        self.scope = Scope()
        self.numbers = itertools.count()
        # The open loop over lanes, and the nodes that it computes.
        self.run: list[str] = []
        self.pending: set[Node] = set()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self.numbers)}"

    def line(self, text: str) -> None:
        """Add a line ahead of the open loop over lanes."""
        self.lines.append("  " * self.depth + text)

    def each_lane(self, text: str) -> None:
        (self.run.append if self.scope.lanes else self.line)(text)

    def close_run(self) -> None:
        if self.run:
            assert self.scope.lanes
            header = f"LANES({self.scope.lanes.count})"
            body = [f"{header} {{", *(f"  {text}" for text in self.run), "}"]
            for text in body if len(self.run) > 1 else [f"{header} {self.run[0]}"]:
                self.line(text)
        self.run, self.pending = [], set()

    @contextlib.contextmanager
    def within(self, scope: Scope, header: str = "", unroll: int = 0) -> Iterator[None]:
        """Print in another scope. Under a `header` it is a C block, whose names end with it."""
        self.close_run()
        outer, self.scope, values = self.scope, scope, self.values
        if header:
            if unroll:
                self.line(f"#pragma unroll {unroll}")
            self.line(f"{header} {{")
            self.depth, self.values = self.depth + 1, dict(values)
        yield
        self.close_run()
        self.scope = outer
        if header:
            self.depth, self.values = self.depth - 1, values
            self.line("}")

    def value(self, node: Node) -> Value:
        return (
            Value(literal(node.value, held_as(node)))
            if isinstance(node, Const)
            else self.values[node]
        )

    def text(self, node: Node) -> str:
        return self.value(node).text

    def declare(self, prefix: str, type: str, text: str, varies: bool, const: str = "") -> Value:
        name = self.fresh(prefix)
        if not varies:
            self.line(f"{const}{type} {name} = {text};")
            return Value(name)
        assert self.scope.lanes
        self.line(f"{type} {name}[{self.scope.lanes.count}];")
        self.run.append(f"{name}[l] = {text};")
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
        lanes = self.scope.lanes
        if lanes and lanes.variable is variable:
            self.define(variable, first, True)
            self.close_run()
        elif first.isidentifier():
            self.values[variable] = Value(first)
        else:
            self.define(variable, first, False)

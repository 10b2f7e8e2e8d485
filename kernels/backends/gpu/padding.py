"""A kernel whose sizes vary, as an ordinary kernel that loads them from one more slot.

Each loop runs to a fixed capacity, so any schedule suits it. Iterations past the true end repeat
the last one, which keeps their loads in bounds, and their results are discarded. A sequential loop
becomes a while loop. Guards hold each size to its capacity, and limit the work that is wasted.
"""

import collections
import dataclasses
import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.types import ceil_div
from functrace.kernels.backends.gpu.builder import ANY_SIZE
from functrace.kernels.backends.gpu.schedule import statements_of
from functrace.kernels.ir.affine import IndexGraph
from functrace.kernels.ir.loop import (
    Carry,
    Kernel,
    Loop,
    Slot,
    Statement,
    Store,
    stores_in,
    walk,
    work_of,
)
from functrace.kernels.ir.scalar import INDEX, Call, Const, Load, LoopVar, Node, Op, reachable
from functrace.kernels.ir.sizes import example_of, require, varies
from functrace.primitives.reductions import identity

_MAX_NUMBER = 1 << 26
# How the numbers of each type are passed, as formats of `struct`. Those of others are pinned.
_FORMATS = {
    dtypes.int32: "i",
    dtypes.uint32: "i",
    INDEX: "i",
    dtypes.float32: "f",
    dtypes.float64: "d",
}
# Padding may add this share of a kernel's work, and so many operations: about a microsecond's.
_WASTED_SHARE, _WASTED_WORK = 0.3, 1 << 25
_MAX_PADDING = 8  # times the size, since a schedule suits its capacity
# The choices, from the roomiest: how much to allow for growth, and the capacities in each octave.
_CAPACITIES = (1.5, 1), (1, 1), (1, 4), (1, 16), (1, _MAX_NUMBER)
_MIN_FACTOR, _MAX_FACTOR = 4, 32  # a smaller one may be chance, and a larger one gains nothing


def padded(kernel: Kernel) -> tuple[tuple[Kernel, struct.Struct], list[Any]]:
    """The new kernel, the layout of its last slot, and the numbers for that. With no numbers there
    is no such slot."""
    loops = [
        s.variable for s in walk(kernel.statements) if isinstance(s, Loop) and not s.sequential
    ]
    for store in stores_in(kernel.statements):
        if store.partial:  # the kernel that reads the rows relies on their layout
            _pin(kernel.slots[store.slot].size, *(v.extent for v in store.index.free))
    extents = {v: example_of(v.extent) for v in (*kernel.grid, *loops) if _is_open(v.extent)}
    limit = (1 + _WASTED_SHARE) * kernel.work + _WASTED_WORK
    for room, steps in _CAPACITIES:
        capacities = {v: rounded_up(int(room * n), steps) for v, n in extents.items()}
        work = _work(statements_of(kernel, 0), capacities)
        if example_of(work) <= example_of(limit):
            break
    require(work <= limit)
    padding = _Padding(kernel, capacities)
    return (padding.build(), struct.Struct(padding.format)), padding.numbers


def _work(statements: Sequence[Statement], capacities: dict[LoopVar, int]) -> int:
    loops = [s for s in statements if isinstance(s, Loop)]
    inner = (
        capacities.get(s.variable, s.estimated_trips) * _work(s.body, capacities) for s in loops
    )
    return sum(inner) + work_of([s for s in statements if not isinstance(s, Loop)])


def _pin(*numbers: Any) -> list[Any]:
    return [x.pinned() if varies(x) else example_of(x) for x in numbers]


def _is_open(number: Any) -> bool:
    """Whether it varies, and is small enough to pass. If it is not, it is pinned."""
    if varies(number) and isinstance(number.example, int) and abs(number.example) > _MAX_NUMBER:
        _pin(number)
    return varies(number)


def rounded_up(extent: int, steps: int) -> int:
    """To one of so many capacities in each octave."""
    power = 1 << (extent - 1).bit_length()
    step = power if steps == 1 else max(power // (2 * steps), 1)
    return ceil_div(extent, step) * step


def _factor(size: Any, capacity: int = 0) -> int:
    """A power of two that the code takes to divide the size, so that it can use vectors."""
    factor = math.gcd(size.factor, size.example, capacity, _MAX_FACTOR)
    return factor if factor >= _MIN_FACTOR and size % factor == 0 else 1


class _Padding:
    def __init__(self, kernel: Kernel, capacities: dict[LoopVar, int]) -> None:
        self.kernel, self.capacities, self.graph = kernel, capacities, IndexGraph()
        self.numbers: list[Any] = []
        self.format = "="
        self.offsets: dict[tuple[int, int, str], int] = {}  # by a size's place, factor and format
        self.first: list[Statement] = []  # the statements that load the numbers
        self.scopes: list[dict[Node, None]] = [{}]  # the nodes that each open one defines
        self.values: dict[Node, Node] = {}
        accesses = (s for s in walk(kernel.statements) if isinstance(s, (Load, Store)))
        self.addresses = {s.index for s in accesses}
        self.slots = [self._slot(slot) for slot in kernel.slots]

    def _slot(self, slot: Slot) -> Slot:
        if _is_open(slot.size):
            require(slot.size <= _MAX_PADDING * _MAX_NUMBER)
        return slot._replace(size=ANY_SIZE if varies(slot.size) else example_of(slot.size))

    def build(self) -> Kernel:
        kernel, inside = self.kernel, self.graph.const(True, dtypes.bool_)
        grid: list[LoopVar] = []
        levels = [self._statements(kernel.levels[0], inside)]
        for variable, level in zip(kernel.grid, kernel.levels[1:]):
            # A last axis that is a multiple of something gets a fixed inner one, for its vectors.
            is_split = variable is kernel.grid[-1] and variable in self.capacities
            width = _factor(variable.extent, self.capacities[variable]) if is_split else 1
            outer, exists = self._variable(variable, width)
            grid.append(outer)
            inside &= exists
            if width > 1:
                levels.append(self._undefined([self.values[variable], inside]))
                grid.append(self.graph.variable(0, (-1,), width))
                self.values[variable] = self.values[variable] * width + grid[-1]
            levels.append(self._undefined([self.values[variable], inside]))
            levels[-1] += self._statements(level, inside)
        levels[0] = self.first + levels[0]
        slots = self.slots + [Slot(dtypes.int32, struct.calcsize(self.format) // 4, False)] * bool(
            self.numbers
        )
        (chunks,) = _pin(kernel.chunks)
        return dataclasses.replace(kernel, slots=slots, grid=grid, levels=levels, chunks=chunks)

    def _number(self, size: Any, factor: int = 1, most: int = 0, format: str = "i") -> Node:
        """`size // factor`. Its range is generous, but mostly keeps indices within 32 bits."""
        graph, number = self.graph, size // factor if factor > 1 else size
        if (key := (size.place, factor, format)) not in self.offsets:
            self.offsets[key] = struct.calcsize(self.format) // 4
            self.format += format
            self.numbers.append(number)
        places = (graph.const(self.offsets[key] + k, INDEX) for k in itertools.count())
        words = (graph.load(len(self.slots), dtypes.int32, ANY_SIZE, place) for place in places)
        if format == "f":
            node = next(words).bits_as(dtypes.float32)
        elif format == "d":
            low, high = (next(words).bits_as(dtypes.uint32).to(dtypes.uint64) for _ in range(2))
            node = (high << 32 | low).bits_as(dtypes.float64)
        else:
            most = most or _MAX_PADDING << abs(example_of(number)).bit_length()
            least = 1 if size.example > 0 else -most
            require(least <= number <= most)
            node = next(words).at_least(least).at_most(most).to(INDEX)
        new = [x for x in reachable([node], self.scopes[0]) if not isinstance(x, Const)]
        self.first += new
        self.scopes[0].update(dict.fromkeys(new))
        return node

    def _variable(self, old: LoopVar, width: int = 1) -> tuple[LoopVar, Node]:
        """The variable that counts runs of `width` iterations, and whether its run exists."""
        graph, capacity = self.graph, self.capacities.get(old)
        extent = capacity // width if capacity else _pin(old.extent)[0]
        variable = self.values[old] = graph.variable(old.level, (old.number,), extent)
        if not capacity:
            return variable, graph.const(True, dtypes.bool_)
        require(_MAX_PADDING * old.extent > capacity)
        count = self._number(old.extent, width, extent)
        self.values[old] = variable.at_most(count - 1)
        return variable, variable < count

    def _undefined(self, roots: Iterable[Node]) -> list[Statement]:
        """The statements that these nodes still need, which the innermost scope then defines."""
        known = collections.ChainMap(*self.scopes)
        new = [x for x in reachable(roots, known) if not isinstance(x, (Const, LoopVar))]
        self.scopes[-1].update(dict.fromkeys(new))
        return list(new)

    def _value(self, node: Node, is_offset: bool = False) -> Node:
        if not isinstance(node, Const):
            return self.values[node]
        if node.dtype not in _FORMATS or not _is_open(node.value):
            return self.graph.const(_pin(node.value)[0], node.dtype)
        if node.dtype in dtypes.FLOATING:
            return self._number(node.value, format=_FORMATS[node.dtype])
        factor = _factor(node.value) if is_offset else 1
        return (self._number(node.value, factor) * factor).to(node.dtype)

    def _node(self, node: Node) -> Node:
        graph, last = self.graph, node.operands[-1]
        if isinstance(node, Load):
            index, size = self._value(node.index), self.kernel.slots[node.slot].size
            load = lambda at: graph.load(node.slot, node.dtype, self.slots[node.slot].size, at)
            if len(node.operands) == 1 or self.slots[node.slot].size != ANY_SIZE:
                return load(index)
            end = self._number(size) if varies(size) else graph.const(example_of(size), INDEX)
            return self._value(last).choose(load(index.at_least(0).at_most(end - 1)), 0)
        is_product = node.op == Op.MUL and node.dtype == INDEX
        if is_product and isinstance(last, Const) and _is_open(last.value):
            factor = _factor(last.value)  # it comes last, to show in the affine form
            return self._value(node.operands[0]) * self._number(last.value, factor) * factor
        # A few sizes often share a factor by chance. Only one that helps an address is worth that.
        is_offset = node.op == Op.ADD and node in self.addresses
        operands = tuple(self._value(x, is_offset) for x in node.operands)
        if isinstance(node, Call):
            return graph.call(node.name, *operands, op=node.op)
        return graph.node(Node, node.op, node.dtype, operands)

    def _statements(self, statements: Sequence[Statement], inside: Node) -> list[Statement]:
        """`inside` says whether the iterations of all the enclosing loops exist."""
        made: list[Statement] = []
        for s in statements:
            if isinstance(s, Loop):
                made += self._sequential(s, inside) if s.sequential else [self._loop(s, inside)]
            elif isinstance(s, Store):
                index, value = self._value(s.index), self._value(s.value)
                mask: Node | None = inside
                if s.partial and s.combine:
                    value, mask = inside.choose(value, identity(s.combine, value.dtype)), None
                elif s.mask:
                    mask = inside & self._value(s.mask)
                mask = None if mask is None or mask.is_const(True) else mask
                store = s._replace(slot=int(s.slot), index=index, value=value, mask=mask)
                made += [*self._undefined(store.operands), store]
            else:
                self.values[s] = self._node(s)
                made += self._undefined([self.values[s]])
        return made

    def _loop(self, loop: Loop, inside: Node) -> Loop:
        variable, exists = self._variable(loop.variable)
        self.scopes.append({})
        body, reductions = self._statements(loop.body, inside & exists), []
        for old in loop.reductions:
            neutral = identity(old.combine, old.dtype)
            terms = tuple(exists.choose(self._value(x), neutral) for x in old.operands)
            body += self._undefined(terms)
            node = self.values[old] = self.graph.reduce(old.combine, variable, *terms)
            reductions.append(node)
        self.scopes.pop()
        self.scopes[-1].update(dict.fromkeys(reductions))
        return Loop(variable, body, list(dict.fromkeys(reductions)))

    def _sequential(self, loop: Loop, inside: Node) -> list[Statement]:
        graph, old = self.graph, loop.variable
        count = self._number(old.extent) if not loop.is_while and _is_open(old.extent) else None
        extent = count.high if count else _pin(old.extent)[0]
        variable = self.values[old] = graph.variable(old.level, (old.number,), extent)
        initial = [self._value(carry.initial) for carry in loop.carries]
        before = self._undefined(initial)
        self.scopes.append({})
        own = self._counting(old, variable, count) if count else []
        states = [self._given(carry.state) for carry in loop.carries]
        body = self._statements(loop.body, inside)
        following = [self._value(carry.next) for carry in loop.carries]
        body += self._undefined([*following, *(carry.next for carry in own)])
        self.scopes.pop()
        results = [self._given(carry.result) for carry in loop.carries]
        carries = [*own, *map(Carry, states, initial, following, results)]
        return [*before, Loop(variable, body, (), carries, True, loop.is_while or bool(own))]

    def _counting(self, old: LoopVar, variable: LoopVar, count: Node) -> list[Carry]:
        """The flag and the counter of a while loop that runs `count` times."""

        def carried(dtype: dtypes.DType, op: Op) -> Node:
            node = self.graph.node(Node, op, dtype, (), (old.number,))
            node.free = frozenset([variable] if op == Op.STATE else [])
            self.scopes[-1][node] = None
            return node

        flag, counter = (carried(dtype, Op.STATE) for dtype in (dtypes.bool_, dtypes.int32))
        time = self.values[old] = counter.at_least(0).at_most(count.high - 1).to(INDEX)
        steps = (flag, True, time + 1 < count), (counter, 0, counter + 1)
        return [
            Carry(x, self.graph.const(first, x.dtype), following, carried(x.dtype, Op.RESULT))
            for x, first, following in steps
        ]

    def _given(self, old: Node) -> Node:
        """The state or the result of a carry."""
        node = self.values[old] = self.graph.node(Node, old.op, old.dtype, (), old.number)
        node.free = frozenset().union(*(self.values[v].free for v in old.free))
        self.scopes[-1][node] = None
        return node

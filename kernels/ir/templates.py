"""A step of a plan, taken apart into its structure and its numbers, and put together again.

Steps that differ only in their sizes have equal structures. A step is rebuilt from those two parts
alone, so code that is generated from it depends on nothing else.
"""

import dataclasses
import math
import operator
import struct
from collections.abc import Hashable, Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from functrace.core import dtypes
from functrace.core.types import ArrayType
from functrace.kernels.ir.affine import IndexGraph
from functrace.kernels.ir.loop import Kernel
from functrace.kernels.ir.scalar import Const, Load, LoopVar, Node, Op

_LIMIT = 1 << 62  # of a number, so that every back end can pass one
_WIDE_FLOATS = frozenset([dtypes.float32, dtypes.float64])
# What every node has, or what the graph works out again.
_COMMON = frozenset([*Node.__annotations__, "may_wrap", "affine", "has_affine"])
_NUMBER = (int,)
_DOUBLE = struct.Struct("d")
_creation_order = operator.attrgetter("number")


class Template(NamedTuple):
    structure: Hashable
    numbers: list[int | float]

    def filled(self, numbers: Iterable[Any]) -> Any:
        """The value with other numbers, which may be `Size`s."""
        return _Builder(numbers).build(*self.structure)  # type: ignore[misc]


def template_of(value: Any) -> Template:
    """`value` is made of nodes, types, sequences, records and hashable leaves."""
    describer = _Describer()
    whole, places, expansions = describer.describe(value), describer.places, []
    for node in list(places)[:1]:
        for result, (name, arguments) in node.graph.expansions.items():
            if result in places and all(x in places for x in arguments):
                expansions.append((places[result], name, *(places[x] for x in arguments)))
    structure = tuple(describer.nodes), whole, tuple(expansions)
    return Template(structure, describer.node_numbers + describer.numbers)


class _Describer:
    """An integer in a description is the place of a node, and a tuple starts with a class."""

    def __init__(self) -> None:
        self.places: dict[Node, int] = {}
        self.nodes: list[Any] = []
        self.node_numbers: list[int | float] = []
        self.numbers: list[int | float] = []

    def describe(self, x: Any) -> Any:
        kind = type(x)
        if isinstance(x, Node):
            return self._constant(x, self.numbers) if kind is Const else self._place(x)
        if x is None or kind is bool:
            return object, x
        if kind is int and -_LIMIT < x < _LIMIT:
            self.numbers.append(x)
            return _NUMBER
        if isinstance(x, (tuple, list)):
            places, describe = self.places, self.describe  # most items are statements
            return kind, *[
                places.get(y) or self._place(y) if type(y) is Node else describe(y) for y in x
            ]
        if kind is ArrayType:
            return kind, self.describe(x.shape), x.dtype, x.weak_type
        if isinstance(x, (np.dtype, str)):
            return object, x, kind
        has_identity = kind.__hash__ is object.__hash__ and kind is not Kernel
        if dataclasses.is_dataclass(kind) and not has_identity or isinstance(x, SimpleNamespace):
            is_open = isinstance(x, SimpleNamespace)
            names = list(vars(x)) if is_open else [field.name for field in dataclasses.fields(x)]
            return kind, *((name, self.describe(getattr(x, name))) for name in names)
        return object, x, kind, kind is float and x.hex()

    def _constant(self, node: Any, numbers: list[int | float]) -> Hashable:
        """Each use has a number of its own, since two sizes may be equal by chance."""
        value, dtype = node.value, node.dtype
        if type(value) is int:
            is_number = -_LIMIT < value < _LIMIT
        else:  # zeros and NaNs do not compare by their bits
            is_number = dtype in _WIDE_FLOATS and value and math.isfinite(value)
        if not is_number:
            return Const, dtype, _DOUBLE.pack(value) if type(value) is float else value
        numbers.append(value)
        return Const, dtype

    def _place(self, node: Any) -> int:
        places = self.places
        if (place := places.get(node)) is not None:
            return place
        operands: list[Hashable] = []
        has_constants = False
        for x in node.operands:
            if type(x) is Const:
                has_constants = True
                operands.append(x)
            else:
                operands.append(places[x] if x in places else self._place(x))
        kind, numbers = type(node), self.node_numbers
        own: Any = None
        if kind is Load:
            own = node.slot
        elif kind is LoopVar:
            own = node.level
            numbers.append(node.extent)
        elif kind is not Node or not node.operands:
            # A fold's attributes are all in the statement of its loop.
            names = [] if node.op == Op.FOLD else [x for x in vars(node) if x not in _COMMON]
            attributes = tuple((name, self._attribute(getattr(node, name))) for name in names)
            own = attributes, *map(self._place, sorted(node.free, key=_creation_order))
        if has_constants:  # after the operands' numbers and its own, as the builder takes them
            operands = [self._constant(x, numbers) if type(x) is Const else x for x in operands]
        place = places[node] = len(self.nodes)
        self.nodes.append((kind, node.op, node.dtype, own, *operands))
        return place

    def _attribute(self, x: Any) -> Hashable:
        return self._place(x) if isinstance(x, Node) else (object, x)


class _Builder:
    def __init__(self, numbers: Iterable[Any]) -> None:
        self.numbers, self.graph = iter(numbers), IndexGraph()
        self.nodes: list[Node] = []

    def build(self, nodes: Any, whole: Hashable, expansions: Any) -> Any:
        for description in nodes:
            self.nodes.append(self._node(*description))
        for result, name, *arguments in expansions:
            self.graph.expansions[self.nodes[result]] = name, [self.nodes[x] for x in arguments]
        return self._value(whole)

    def _node(self, kind: Any, op: Op, dtype: Any, own: Any, *described: Hashable) -> Node:
        place = len(self.nodes)
        if kind is LoopVar:
            return self.graph.variable(own, (place,), next(self.numbers))
        operands = tuple(map(self._value, described))
        node = self.graph.node(kind, op, dtype, operands, (Template, place))
        if kind is Load:
            node.slot, node.index = own, operands[0]
        elif own is not None:
            vars(node).update((name, self._value(x)) for name, x in own[0])
            node.free = frozenset(self.nodes[x] for x in own[1:])
        return node

    def _value(self, description: Any) -> Any:
        if type(description) is int:
            return self.nodes[description]
        kind, *parts = description
        if kind is int:
            return next(self.numbers)
        if kind is object:
            return parts[0]
        if kind is Const:
            value = parts[1] if parts[1:] else next(self.numbers)
            value = _DOUBLE.unpack(value)[0] if type(value) is bytes else value
            return self.graph.const(value, parts[0])
        if kind is ArrayType:  # not interned, as hashing its shape would pin that
            made = object.__new__(ArrayType)
            made.shape, made.dtype, made.weak_type = self._value(parts[0]), parts[1], parts[2]
            made.ndim, made.size = len(made.shape), math.prod(made.shape)
            return made
        if issubclass(kind, (tuple, list)):
            return getattr(kind, "_make", kind)(list(map(self._value, parts)))
        record = kind.__new__(kind)
        vars(record).update((name, self._value(x)) for name, x in parts)
        return record

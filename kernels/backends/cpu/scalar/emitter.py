"""A kernel as plain, scalar Numba source.

Numba widens narrow integers and float32 as it computes, so every result is cast back.
"""

import math
from collections.abc import Sequence

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, FLOATING, HALF, DType
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, stores_in, work_of
from functrace.kernels.ir.scalar import Call, Const, Load, LoopVar, Node, Op, Reduce
from functrace.primitives.reductions import identity

_OPERATORS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_OPERATORS |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_OPERATORS |= {Op.SHL: "<<", Op.SHR: ">>", Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="}
_C_NAMES = {
    Op.FMA: "fma",
    Op.SQRT: "sqrt",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.ROUND: "nearbyint",
}
_TEMPLATES = {
    Op.NEG: "-{0}",
    Op.ABS: "abs({0})",
    Op.QUOT: "truncated_quotient({0}, {1})",
    Op.REM: "{0} - truncated_quotient({0}, {1}) * {1}",
    Op.MIN: "{0} if {0} < {1} or {0} != {0} else {1}",
    Op.MAX: "{0} if {0} > {1} or {0} != {0} else {1}",
    Op.SELECT: "{1} if {0} else {2}",
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _OPERATORS.items()},
}
_WORK_BETWEEN_POLLS = 1 << 22


def scalar_type(dtype: DType) -> str:
    return "uint16" if dtype in HALF else "bool_" if dtype in BOOL else dtype.name


def stored_type(dtype: DType) -> str:
    """Numba's pointers cannot load or store a bool, so in memory it is a byte."""
    return "uint8" if dtype in BOOL else scalar_type(dtype)


def _loaded(place: str, dtype: DType) -> str:
    return f"({place} != 0)" if dtype in BOOL else place


def _literal(number: float, dtype: DType) -> str:
    if dtype in BOOL:
        return str(bool(number))
    if dtype in HALF:
        return f"uint16({np.array(number, dtype).view(np.uint16)})"
    if dtype in FLOATING and number != number:
        return f"{dtype.name}({'-' * (math.copysign(1, number) < 0)}nan)"
    return f"{dtype.name}({float(number) if dtype in FLOATING else number})"


def _apply(op: Op, dtype: DType, *operands: str) -> str:
    expression = _TEMPLATES[op].format(*operands)
    return expression if dtype in BOOL else f"{scalar_type(dtype)}({expression})"


def _total_type(reduction: Reduce) -> DType:
    """With one accumulator in place of a vector of them, a float32 sum needs a wider one."""
    is_sum = reduction.dtype in FLOATING and reduction.combine == Op.ADD
    return dtypes.float64 if is_sum else reduction.dtype


class Source:
    """Lines of Python, with the loop check that lets Ctrl-C through."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def line(self, depth: int, text: str) -> None:
        self.lines.append("    " * depth + text)

    def poll(self, depth: int, count: str, work: int) -> None:
        period = max(_WORK_BETWEEN_POLLS // max(work, 1), 1)
        self.line(depth, f"if {count} % {period} == {period - 1} and interrupted():")
        self.line(depth + 1, "return True")


class KernelSource(Source):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel
        self.names: dict[Node, str] = {}

    def name(self, node: Node) -> str:
        if isinstance(node, Const):
            return _literal(node.value, node.dtype)
        prefix = "i" if isinstance(node, LoopVar) else "v"
        return self.names.setdefault(node, f"{prefix}{len(self.names)}")

    def write(self, name: str) -> list[str]:
        """A function of a pointer for each slot. It gives True if stopped."""
        kernel, slots = self.kernel, [f"s{n}" for n in range(len(self.kernel.slots))]
        self.lines += ["@njit_inner", f"def {name}({', '.join(slots)}):"]
        partials = {s.slot: s for s in stores_in(kernel.statements) if s.partial}
        for slot, store in partials.items():
            self.line(1, f"for i in range({kernel.slots[slot].size}):")
            neutral = identity(store.combine or "", store.value.dtype)
            self.line(2, f"s{slot}[i] = {_literal(neutral, store.value.dtype)}")
        if partials:
            self.line(1, "point = 0")
        for depth, level in enumerate(kernel.levels, 1):
            self.run(depth, level)
            for variable in kernel.grid[depth - 1 : depth]:
                self.line(depth, f"for {self.name(variable)} in range({variable.extent}):")
                if depth == 1 and kernel.work > _WORK_BETWEEN_POLLS:
                    self.poll(2, self.name(variable), kernel.work // variable.extent)
        if partials:
            self.line(len(kernel.levels), "point += 1")
        return [*self.lines, "    return False"]

    def run(self, depth: int, statements: Sequence[Statement]) -> None:
        for s in statements:
            if isinstance(s, Node):
                self.line(depth, f"{self.name(s)} = {self.expression(s)}")
            elif isinstance(s, Store):
                self.store(depth, s)
            else:
                (self.sequential_loop if s.sequential else self.loop)(depth, s)

    def expression(self, node: Node) -> str:
        op, dtype, operands = node.op, node.dtype, list(map(self.name, node.operands))
        if isinstance(node, Load):
            guard = f" if {operands[1]} else {_literal(0, dtype)}" if operands[1:] else ""
            return _loaded(f"s{node.slot}[{operands[0]}]", dtype) + guard
        if op == Op.CONVERT:
            source = node.operands[0].dtype
            name = f"from_{source}" if source in HALF else f"to_{dtype}" if dtype in HALF else dtype
            return f"{name}({operands[0]})"
        if op == Op.BITCAST:
            return f"bitcast({operands[0]}, {scalar_type(dtype)})"
        if op == Op.NOT:
            return f"not {operands[0]}" if dtype in BOOL else f"{dtype}(~{operands[0]})"
        if isinstance(node, Call) or op in _C_NAMES:
            name = node.name if isinstance(node, Call) else _C_NAMES[op]
            return f'c_function("{name}", ({", ".join(operands)},))'
        return _apply(op, dtype, *operands)

    def store(self, depth: int, store: Store) -> None:
        index, value = self.name(store.index), self.name(store.value)
        if store.partial:
            chunks, size = self.kernel.chunks, self.kernel.slots[store.slot].size
            index = f"point % {chunks} * {size // chunks} + {index}"
        place = f"s{store.slot}[{index}]"
        if store.mask:
            self.line(depth, f"if {self.name(store.mask)}:")
        if store.combine:
            dtype = store.value.dtype
            value = _apply(store.combine, dtype, _loaded(place, dtype), value)
        self.line(depth + bool(store.mask), f"{place} = {value}")

    def loop(self, depth: int, loop: Loop) -> None:
        totals = [(node, f"total_{self.name(node)}", node.combine) for node in loop.reductions]
        for node, total, op in totals:
            self.line(depth, f"{total} = {_literal(identity(op, node.dtype), _total_type(node))}")
        self.line(depth, f"for {self.name(loop.variable)} in range({loop.variable.extent}):")
        self.run(depth + 1, loop.body)
        for node, total, op in totals:
            term = " * ".join(map(self.name, node.operands))
            self.line(depth + 1, f"{total} = {_apply(op, _total_type(node), total, term)}")
        for node, total, _ in totals:
            self.line(depth, f"{self.name(node)} = {scalar_type(node.dtype)}({total})")

    def assign(self, depth: int, targets: Sequence[Node], values: Sequence[Node]) -> None:
        if targets:
            self.line(depth, " = ".join(", ".join(map(self.name, x)) for x in (targets, values)))

    def sequential_loop(self, depth: int, loop: Loop) -> None:
        states, initial, following, results = zip(*loop.carries) if loop.carries else [()] * 4
        count = self.name(loop.variable)
        self.assign(depth, states, initial)
        self.line(depth, f"{count} = 0")
        going = self.name(states[0]) if loop.is_while else f"{count} < {loop.variable.extent}"
        self.line(depth, f"while {going}:")
        self.poll(depth + 1, count, work_of(loop.body))
        self.run(depth + 1, loop.body)
        self.assign(depth + 1, states, following)
        self.line(depth + 1, f"{count} += 1")
        self.assign(depth, results, states)

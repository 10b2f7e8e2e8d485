"""How each scalar operation is spelled in WGSL.

Types of fewer than 32 bits are held in 32: integers extended, and half precision as its bits.
Drivers treat floats as real numbers, and would cancel, reassociate and contract. So an operation
is a function, and gets its operands through `shield`: see `sources/hiding.wgsl`.
"""

import math
from collections.abc import Sequence

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, HALF, INTEGER, DType, float32, float64
from functrace.kernels.backends.gpu.ir import Element, Read
from functrace.kernels.ir.scalar import COMPARISONS, INDEX, Call, Const, Node, Op

_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.QUOT: "/", Op.REM: "%"}
_INFIX |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_INFIX |= {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="}
_FLOAT_FUNCTIONS = {Op.DIV: "divide_{}", Op.SQRT: "root_{}", Op.MIN: "min_{}", Op.MAX: "max_{}"}
_FLOAT_FUNCTIONS |= {op: str(op) for op in (Op.FMA, Op.ABS, Op.FLOOR, Op.CEIL)}
_FLOAT_FUNCTIONS |= {Op.ADD: "add_{}", Op.SUB: "subtract_{}", Op.MUL: "multiply_{}"}
_FLOAT_FUNCTIONS[Op.ROUND] = "round_{}"
_BOUNDS = {Op.MIN: "at_most", Op.MAX: "at_least"}
_MAY_OVERFLOW = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL, Op.NOT])
_ALGEBRAIC = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.FMA, Op.SQRT, Op.CONVERT, *COMPARISONS])
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f32": "f", "f64": "lf"}
FLOATS = frozenset([float32, float64])


def type_of(dtype: DType) -> str:
    """The WGSL type that holds an element."""
    if dtype in BOOL:
        return "bool"
    return "u32" if dtype in HALF else f"{dtype.kind}{max(8 * dtype.itemsize, 32)}"


def held_as(node: Node) -> str:
    """A GPU needs several instructions for a 64-bit operation, and some have none."""
    is_narrow = node.dtype == INDEX and node.low > -(2**31) and node.high < 2**31
    return "i32" if is_narrow else type_of(node.dtype)


def cast(text: str, source: str, type: str) -> str:
    return text if source == type else f"{type}({text})"


def _integer(value: int, type: str) -> str:
    if type[0] == "u":  # the index of a masked access may be negative
        value %= 1 << int(type[1:])
    if value in (-(2**31), -(2**63)):  # a minus sign is no part of a literal
        return f"({value + 1}{_SUFFIXES[type]} - 1)"
    return f"({value}{_SUFFIXES[type]})" if value < 0 else f"{value}{_SUFFIXES[type]}"


def literal(value: float, dtype: DType, type: str = "") -> str:
    """A zero is hidden, so that a product with it stays. What is not finite has no spelling."""
    if dtype in BOOL:
        return "true" if value else "false"
    type = type or type_of(dtype)
    if dtype in INTEGER:
        return _integer(int(value), type)
    bits = int(np.array(value, dtype).view(dtypes.unsigned_like(dtype)))
    if dtype in HALF:
        return f"{bits:#x}u"
    if not math.isfinite(value) or abs(value) < np.finfo(dtype).tiny:
        return f"from_bits_{type}({bits:#x}{'lu' if dtype == float64 else 'u'})"
    text = f"{np.float32(value)!s}f" if dtype == float32 else f"{float(value)!r}lf"
    return f"({text})" if value < 0 else text


def as_type(node: Node, text: str, type: str) -> str:
    """A node's value in another type. wgpu cannot convert a constant of 64 bits."""
    if isinstance(node, Const) and node.dtype in INTEGER and "zero" not in text:
        return literal(node.value, node.dtype, type)
    return cast(text, held_as(node), type)


def wrapped(text: str, dtype: DType) -> str:
    """An integer of 32 bits, cut to `dtype`."""
    unused = 32 - 8 * dtype.itemsize
    if unused <= 0 or dtype in BOOL:
        return text
    if dtype.kind == "i":
        return f"((({text}) << {unused}) >> {unused})"
    return f"(({text}) & {(1 << 32 - unused) - 1:#x})"


def from_bits(bits: str, dtype: DType) -> str:
    """The element whose bits a u32 has, and no others; or a u64."""
    type = type_of(dtype)
    if dtype in BOOL:
        return f"({bits} != 0)"
    return bits if type[0] == "u" else wrapped(f"bitcast<{type}>({bits})", dtype)


def to_bits(value: str, dtype: DType) -> str:
    type = type_of(dtype)
    if dtype in BOOL:
        return f"u32({value})"
    unsigned = dtypes.unsigned_like(dtype)
    return value if type[0] == "u" else wrapped(f"bitcast<u{type[1:]}>({value})", unsigned)


def _operation(op: Op, dtype: DType, type: str, operands: Sequence[str]) -> str:
    """`op` on operands of `dtype`, which are held in `type`."""
    if dtype in FLOATS and op in _FLOAT_FUNCTIONS:
        return f"{_FLOAT_FUNCTIONS[op].format(type)}({', '.join(operands)})"
    if op in (Op.MIN, Op.MAX):
        return f"{op}({', '.join(operands)})"
    a, b = operands[0], operands[-1]
    if op == Op.NOT:
        return f"!{a}" if dtype in BOOL else f"~{a}"
    if op == Op.NEG:
        return f"0 - {a}" if type[0] == "u" else f"-{a}"
    if op == Op.NE and dtype in FLOATS:  # the built-in one is false for a NaN
        return f"!({a} == {b})"
    if op == Op.REM and type[0] == "i":  # Vulkan leaves it undefined for negative operands
        return f"{a} - {a} / {b} * {b}"
    return f"{a} {_INFIX[Op.NE if op == Op.XOR and dtype in BOOL else op]} {b}"


def combined(op: Op, dtype: DType, a: str, b: str) -> str:
    """What a store that combines makes of two elements."""
    if dtype in HALF:
        wide = [f"from_{dtype.name}({x})" for x in (a, b)]
        return f"to_{dtype.name}({_operation(op, float32, 'f32', wide)})"
    return wrapped(_operation(op, dtype, type_of(dtype), (a, b)), dtype)


def _memory_of(node: Node) -> object:
    read = node.operands[0] if isinstance(node, Element) else node
    return read.memory if isinstance(read, Read) else None


def _is_unknown(node: Node) -> bool:
    """Whether no driver can find out that it is zero, as it might of a converted integer."""
    if node.op == Op.NEG:
        return _is_unknown(node.operands[0])
    return node.op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA) or bool(_memory_of(node))


def guarded(node: Node, text: str) -> str:
    """A float as an operand of arithmetic."""
    if isinstance(node, Const) or _memory_of(node):
        return text
    return f"{'shield' if _is_unknown(node) else 'hide'}_{type_of(node.dtype)}({text})"


def _shielded(node: Node, position: int, text: str) -> str:
    """A float operand, hidden unless no rewrite across it could change a value."""
    x, op, type = node.operands[position], node.op, type_of(node.operands[position].dtype)
    if isinstance(x, Const):
        return text
    if op in (Op.SQRT, Op.CONVERT):
        return text if _memory_of(x) else f"hide_{type}({text})"
    if op in COMPARISONS:  # or a choice by it would become a maximum, which drops NaN
        return f"{'disguise' if position else 'hide'}_{type}({text})"
    if position == 1 and op == Op.SUB:  # it may equal the first
        is_apart = _memory_of(x) not in (None, _memory_of(node.operands[0]))
        return (
            text
            if is_apart
            else f"{'shield_other' if _is_unknown(x) else 'disguise'}_{type}({text})"
        )
    if op == Op.FMA and position == 2:
        factors = [*node.operands[:2], *x.operands[:2]]  # a common one might be taken out
        are_apart = {*factors[:2]}.isdisjoint(factors[2:]) and all(
            y.op != Op.CONST for y in factors
        )
        is_safe = x.op == Op.STATE or x.op == Op.FMA and are_apart
    else:
        is_plain_sum = x.op in (Op.ADD, Op.SUB) and not any(
            isinstance(y, Const) for y in x.operands
        )
        is_safe = op == Op.FMA and x.op == Op.FMA or op in (Op.MUL, Op.FMA) and is_plain_sum
    return text if is_safe else guarded(x, text)


def _converted(node: Node, text: str) -> str:
    (x,), dtype, type = node.operands, node.dtype, held_as(node)
    if x.dtype in HALF:
        return f"from_{x.dtype.name}({text})"
    if dtype in HALF:
        return f"to_{dtype.name}({text})"
    source = held_as(x)
    if x.dtype in BOOL:
        return f"select({type}(0), {type}(1), {text})"
    if dtype in INTEGER and x.dtype in INTEGER:
        if source[1:] != type[1:]:  # so that the source's own sign is extended
            text, source = f"{source[0]}{type[1:]}({text})", source[0] + type[1:]
        text = text if source == type else f"bitcast<{type}>({text})"
        return wrapped(text, dtype) if node.may_wrap else text
    return f"{type}({text})"


def expression(node: Node, operands: Sequence[str]) -> str:
    """The value of a pure node other than a patch, as it is held."""
    op, first, types = node.op, node.operands[0], list(map(held_as, node.operands))
    if first.dtype in FLOATS and op in (Op.EQ, Op.NE) and first is node.operands[1]:
        return f"{'!' * (op == Op.EQ)}is_nan_{types[0]}({operands[0]})"
    if first.dtype in FLOATS and op in _ALGEBRAIC:
        operands = [_shielded(node, position, x) for position, x in enumerate(operands)]
    if all(isinstance(x, Const) for x in node.operands) and first.dtype not in BOOL:
        # wgpu would fold it, and refuses an overflow and much that has 64 bits.
        own = f"hide_{types[0]}({{}})" if first.dtype in FLOATS else f"({{}} ^ {types[0]}(zero))"
        operands = [own.format(operands[0]), *operands[1:]]
    if isinstance(node, Call):
        return f"{node.name}_{type_of(node.dtype)}({', '.join(operands)})"
    last = node.operands[-1]
    is_number = isinstance(last, Const) and not math.isnan(last.value)
    if op in _BOUNDS and first.dtype in FLOATS and is_number:
        return f"{_BOUNDS[op]}_{types[0]}({', '.join(operands)})"
    if op == Op.SELECT:
        a, b = (as_type(x, text, held_as(node)) for x, text in zip(node.operands[1:], operands[1:]))
        return f"select({b}, {a}, {operands[0]})"
    if op == Op.BITCAST:
        whole = cast(operands[0], types[0], type_of(first.dtype))
        return from_bits(to_bits(whole, first.dtype), node.dtype)
    if op == Op.CONVERT:
        return _converted(node, operands[0])
    type = max(types if op in COMPARISONS else [*types, held_as(node)], key=lambda name: name[1:])
    if op in (Op.SHL, Op.SHR) and node.operands[1].high >= 32:
        type = type_of(node.dtype)  # narrow registers do not allow so long a shift
    if op in (Op.QUOT, Op.REM) and all(x.low >= 0 for x in node.operands):
        type = f"u{type[1:]}"  # which needs no corrections for signs
    wanted = [type, "u32" if op in (Op.SHL, Op.SHR) else type, type]
    operands = list(map(as_type, node.operands, operands, wanted))
    text = _operation(op, first.dtype, type, operands)
    if op in COMPARISONS or node.dtype not in INTEGER:
        return text
    text = cast(text, type, held_as(node))
    return wrapped(text, node.dtype) if node.may_wrap and op in _MAY_OVERFLOW else text

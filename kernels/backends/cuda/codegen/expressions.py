"""How each scalar operation is spelled in CUDA C."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, HALF, INTEGER, DType
from functrace.kernels.ir.scalar import INDEX, Call, Node, Op

_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.QUOT: "/", Op.REM: "%"}
_INFIX |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"}
_INFIX |= {Op.EQ: "==", Op.NE: "!=", Op.LT: "<", Op.LE: "<="}
_MATHS = {Op.FMA: "fma", Op.SQRT: "sqrt", Op.ABS: "fabs", Op.FLOOR: "floor", Op.CEIL: "ceil"}
_MATHS |= {Op.ROUND: "rint"}
_WRAPPING = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SHL)
_NATIVE_ATOMICS = {Op.ADD: "atomicAdd", Op.MIN: "atomicMin", Op.MAX: "atomicMax"}


@functools.cache
def c_type(dtype: DType) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)


def held_as(node: Node) -> DType:
    """The type of the register: a GPU needs several instructions for a 64-bit operation."""
    narrow = node.dtype == INDEX and node.low > -(2**31) and node.high < 2**31
    return dtypes.int32 if narrow else node.dtype


def literal(value: float, dtype: DType) -> str:
    if dtype in BOOL:
        return "true" if value else "false"
    if dtype in INTEGER:
        if value == -(2**63):
            return f"({value + 1}ll - 1)"
        suffix = {"uint32": "u", "int64": "ll", "uint64": "ull"}.get(dtype.name, "")
        plain = suffix or dtype == dtypes.int32 and value > -(2**31)
        text = f"{value}{suffix}" if plain else f"({c_type(dtype)}){value}"
    elif dtype in HALF or not math.isfinite(value):
        unsigned = dtypes.unsigned_like(dtype)
        bits = np.array(value, dtype).view(unsigned)
        return f"bitcast<{c_type(dtype)}>(({unsigned.name}){int(bits):#x})"
    else:
        text = f"{np.float32(value)!s}f" if dtype == dtypes.float32 else repr(float(value))
    return f"({text})" if text.startswith("-") else text


def cast(text: str, source: DType, dtype: DType) -> str:
    return text if source == dtype else f"({c_type(dtype)}){text}"


def _operation(op: Op, dtype: DType, operands: Sequence[str], *, may_wrap: bool = True) -> str:
    """`op` on operands that all have type `dtype`."""
    if op in (Op.MIN, Op.MAX):
        return f"{op}imum<{c_type(dtype)}>({', '.join(operands)})"
    if op == Op.NOT:
        return f"!{operands[0]}" if dtype in BOOL else f"~{operands[0]}"
    if dtype in INTEGER and op in _WRAPPING and may_wrap:
        # C leaves signed overflow undefined, and widens short unsigned types to signed ones.
        unsigned = dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32
        operands = [cast(x, dtype, unsigned) for x in operands]
    return f"-{operands[0]}" if op == Op.NEG else f" {_INFIX[op]} ".join(operands)


def expression(node: Node, operands: Sequence[str]) -> str:
    """The value of any node but a load or a reduction, once assigned to its type."""
    op, types = node.op, [held_as(x) for x in node.operands]
    if isinstance(node, Call) or op in _MATHS:
        name = node.name if isinstance(node, Call) else _MATHS[op]
        return f"{name}{'f' * (node.dtype == dtypes.float32)}({', '.join(operands)})"
    if op == Op.SELECT:
        return "{} ? {} : {}".format(*operands)
    if op == Op.BITCAST:
        source = cast(operands[0], types[0], node.operands[0].dtype)
        return f"bitcast<{c_type(node.dtype)}>({source})"
    if op == Op.CONVERT:
        if types[0] in HALF:
            return f"from_{types[0].name}({operands[0]})"
        if node.dtype in HALF:
            return f"to_{node.dtype.name}({operands[0]})"
        return cast(operands[0], types[0], held_as(node))
    dtype = max([*types, held_as(node)], key=lambda dtype: dtype.itemsize)
    if op in (Op.SHL, Op.SHR) and node.operands[1].high >= 32:
        dtype = node.dtype  # narrow registers do not allow so long a shift
    if op in (Op.QUOT, Op.REM) and all(x.low >= 0 for x in node.operands):
        dtype = dtypes.unsigned_like(dtype)  # which needs no correction for the sign
    operands = [cast(x, source, dtype) for x, source in zip(operands, types)]
    return _operation(op, dtype, operands, may_wrap=node.may_wrap)


def combined(op: Op, dtype: DType, a: str, b: str) -> str:
    """One step of a reduction or of a store that combines."""
    if dtype in HALF:
        wide = [f"from_{dtype.name}({x})" for x in (a, b)]
        return f"to_{dtype.name}({_operation(op, dtypes.float32, wide)})"
    return _operation(op, dtype, (a, b))


def combiner(op: Op, dtype: DType) -> str:
    return "[]({0} a, {0} b) -> {0} {{ return {1}; }}".format(
        c_type(dtype), combined(op, dtype, "a", "b")
    )


def atomic_update(op: Op, dtype: DType, place: str, value: str, shared: bool = False) -> str:
    """A statement that combines `value` into `*place`, whatever other threads do there. The place
    is in global memory, or else `shared`."""
    if op == Op.ADD and dtype == dtypes.int64:
        place, dtype = f"(uint64*)({place})", dtypes.uint64
    value = f"({c_type(dtype)}){value}"
    if op == Op.ADD and dtype == dtypes.float32 and not shared:
        return f"add_atomically({place}, {value});"
    if op in _NATIVE_ATOMICS and dtype.itemsize >= 4 and (op == Op.ADD or dtype in INTEGER):
        return f"{_NATIVE_ATOMICS[op]}({place}, {value});"
    word = "uint64" if dtype.itemsize == 8 else "uint32"
    return f"atomic_update<{word}>({place}, {value}, {combiner(op, dtype)});"

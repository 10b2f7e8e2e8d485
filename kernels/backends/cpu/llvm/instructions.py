"""The LLVM instructions for each scalar operation, on scalars or on vectors alike."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, FLOATING, HALF, DType
from functrace.core.narrow_floats import is_bfloat16
from functrace.kernels.backends.cpu.llvm.builder import Function, Value, constant
from functrace.kernels.backends.cpu.machine import maths_symbol
from functrace.kernels.ir.scalar import Call, Const, Graph, Node, Op, reachable

_FLOAT = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
_FLOAT |= {Op.EQ: "fcmp oeq", Op.NE: "fcmp une", Op.LT: "fcmp olt", Op.LE: "fcmp ole"}
_INTEGER = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.AND: "and", Op.OR: "or", Op.XOR: "xor"}
_INTEGER |= {Op.SHL: "shl", Op.EQ: "icmp eq", Op.NE: "icmp ne"}
_SIGNED = {Op.QUOT: "sdiv", Op.REM: "srem", Op.SHR: "ashr", Op.LT: "icmp slt", Op.LE: "icmp sle"}
_UNSIGNED = {Op.QUOT: "udiv", Op.REM: "urem", Op.SHR: "lshr", Op.LT: "icmp ult", Op.LE: "icmp ule"}
_INTRINSICS = {Op.FMA: "fma", Op.SQRT: "sqrt", Op.ABS: "fabs", Op.FLOOR: "floor", Op.CEIL: "ceil"}
_INTRINSICS |= {Op.ROUND: "nearbyint"}
_FLOAT_TYPES = {dtypes.float32: "float", dtypes.float64: "double"}
_NAN = re.compile("0x[7f]ff(?!0{13})")  # as `constant` spells one, with any payload


def element_of(dtype: DType) -> str:
    """The type in a register. Half precision is held as its bits."""
    if dtype in BOOL:
        return "i1"
    return _FLOAT_TYPES.get(dtype) or f"i{8 * dtype.itemsize}"


def stored_element_of(dtype: DType) -> str:
    return "i8" if dtype in BOOL else element_of(dtype)


def literal(number: float, dtype: DType, lanes: int = 0) -> Value:
    number = np.array(number, dtype).view(np.uint16).item() if dtype in HALF else number
    return constant(number, element_of(dtype), lanes)


def arithmetic(f: Function, op: Op, dtype: DType, a: Value, b: Value) -> Value:
    if op in (Op.MIN, Op.MAX):
        if dtype not in FLOATING:
            return f.intrinsic(("s" if dtype.kind == "i" else "u") + op, a, b)
        a, b = (b, a) if a.name.startswith("%") else (a, b)
        # One instruction, which keeps a NaN in b. Unless a is a constant, a NaN there needs more.
        winner = f.select(f.binary("fcmp olt" if op == Op.MIN else "fcmp ogt", a, b), a, b)
        surely_number = not a.name.startswith("%") and not _NAN.search(a.name)
        return winner if surely_number else f.select(f.binary("fcmp uno", a, a), a, winner)
    if dtype in FLOATING:
        return f.binary(_FLOAT[op], a, b)
    return f.binary(_INTEGER.get(op) or (_SIGNED if dtype.kind == "i" else _UNSIGNED)[op], a, b)


def _to_bfloat16(f: Function, x: Value) -> Value:
    """Round to nearest, ties to even. A NaN stays one, which rounding its bits might not."""
    bits = f.cast("bitcast", x, "i32")
    high = f.binary("lshr", bits, 16)
    rounded = f.binary("add", f.binary("add", bits, 0x7FFF), f.binary("and", high, 1))
    chosen = f.select(
        f.binary("fcmp uno", x, x), f.binary("or", high, 0x40), f.binary("lshr", rounded, 16)
    )
    return f.cast("trunc", chosen, "i16")


def _convert(f: Function, x: Value, source: Node, dtype: DType) -> Value:
    old, element = source.dtype, element_of(dtype)
    if is_bfloat16(old):
        return f.cast("bitcast", f.binary("shl", f.cast("zext", x, "i32"), 16), "float")
    if old == dtypes.float16:
        return f.cast("fpext", f.cast("bitcast", x, "half"), "float")
    if is_bfloat16(dtype):
        return _to_bfloat16(f, x)
    if dtype == dtypes.float16:
        return f.cast("bitcast", f.cast("fptrunc", x, "half"), "i16")
    if old in FLOATING:
        if dtype in FLOATING:
            return f.cast("fpext" if dtype.itemsize > old.itemsize else "fptrunc", x, element)
        return f.cast("fptosi" if dtype.kind == "i" else "fptoui", x, element)
    if dtype in FLOATING:
        if old in BOOL:
            return f.select(x, literal(1, dtype, x.lanes), literal(0, dtype, x.lanes))
        if source.low >= -(2**31) and source.high < 2**31 and old.itemsize >= 4:
            return f.cast("sitofp", x if x.element == "i32" else f.cast("trunc", x, "i32"), element)
        return f.cast("sitofp" if old.kind == "i" else "uitofp", x, element)
    if x.element == element:
        return x
    grows = old in BOOL or dtype.itemsize > old.itemsize
    return f.cast(("sext" if old.kind == "i" else "zext") if grows else "trunc", x, element)


def _library_call(
    f: Function, name: str, arguments: Sequence[Value], into: Value, only: Value | None
) -> Value:
    """`into`, with each lane (among those flagged in `only`) replaced by a C function's result."""
    symbol, element = maths_symbol(name + "f" * (into.element == "float")), into.element
    spilled = [f.allocate(element, max(into.lanes, 1)) for _ in range(len(arguments) + 1)]
    f.store(spilled[0], into)

    def one_lane(lane: Value) -> None:
        place, *sources = (f.at(array, element, lane) for array in spilled)
        result = f.call(symbol, *(f.load(x, element) for x in sources), returns=Value("", element))
        if only and only.lanes:
            result = f.select(f.extract(only, lane), result, f.load(place, element))
        f.store(place, result)

    with f.when(f.any_lane(only) if only else constant(1, "i1")):
        for array, argument in zip(spilled[1:], arguments):
            f.store(array, argument)
        f.loop(0, max(into.lanes, 1), 1, one_lane)
    return f.load(spilled[0], element, into.lanes)


def compute(f: Function, node: Node, operands: Sequence[Value]) -> Value:
    """Any node but a load or a reduction. The operands have one length."""
    op, first = node.op, operands[0]
    if op in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[op], *operands)
    if op == Op.SELECT:
        return f.select(*operands)
    if op == Op.CONVERT:
        return _convert(f, first, node.operands[0], node.dtype)
    if op == Op.BITCAST:
        element = element_of(node.dtype)
        return first if first.element == element else f.cast("bitcast", first, element)
    if op == Op.NEG and node.dtype in FLOATING:
        return f.emit(f"fneg {first}", first.element, first.lanes)
    if op == Op.NOT:
        return f.binary("xor", first, -1)
    if op == Op.NEG:
        return f.binary("sub", constant(0, first.element, first.lanes), first)
    if isinstance(node, Call):
        if op == Op.PATCH:
            return _library_call(f, node.name, operands[2:], operands[1], first)
        return _library_call(f, node.name, operands, first, None)
    dtype = node.operands[0].dtype
    if op in (Op.QUOT, Op.REM) and node.operands[0].low >= 0 and node.operands[1].low > 0:
        # Small unsigned division is far quicker, above all in vectors.
        small = dtype.itemsize == 8 and max(x.high for x in node.operands) < 2**32
        a, b = (f.cast("trunc", x, "i32") if small else x for x in operands)
        result = f.binary(_UNSIGNED[op], a, b)
        return f.cast("zext", result, "i64") if small else result
    return arithmetic(f, op, dtype, *operands)


def expanded(f: Function, expansion: Callable[[Node], Node], dtype: DType, x: Value) -> Value:
    """A maths function, from its expansion into nodes."""
    argument = Graph().node(Node, Op.UNKNOWN, dtype)
    values, result = {argument: x}, expansion(argument)
    for node in reachable([result], values):
        if isinstance(node, Const):
            values[node] = literal(node.value, node.dtype, x.lanes)
        else:
            values[node] = compute(f, node, [values[operand] for operand in node.operands])
    return values[result]

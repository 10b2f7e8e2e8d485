"""Each pointwise primitive as scalar nodes, with the guards that keep those from trapping."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.dtypes import BOOL, FLOATING, HALF, INTEGER, DType
from functrace.kernels.ir.scalar import Const, Contractible, Node, Op
from functrace.primitives.pointwise import threefry_rounds

Functions = Mapping[tuple[str, DType], Callable[..., Node]]

_SAME_NAME = {name: Op(name) for name in ("add", "sub", "mul", "neg", "and", "or", "xor", "not")}
_SAME_NAME |= {name: Op(name) for name in ("eq", "ne", "sqrt", "floor", "ceil", "round")}
C_FUNCTIONS = {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "cbrt", "rsqrt"}
C_FUNCTIONS |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "erf", "erfc", "lgamma"}
C_FUNCTIONS |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh"}
_MOVES_BITS = {"select", "convert", "bitcast", "copy"}


def _rounded_to_odd(x: Node) -> Node:
    """A float64 as a float32 whose last bit says if it is inexact, so it can be rounded again."""
    nearest = x.to(dtypes.float32)
    back, bits = nearest.to(x.dtype), nearest.bits_as(dtypes.uint32)
    truncated = (abs(back) > abs(x)).choose(bits - 1, bits)
    return back.differs(x).choose(truncated | 1, bits).bits_as(dtypes.float32)


def convert(x: Node, dtype: DType) -> Node:
    if x.dtype == dtype:
        return x
    if x.dtype in HALF:
        x = x.to(dtypes.float32)
    if dtype in BOOL:
        return x.differs(0)
    if dtype in HALF:
        rounds_twice = x.dtype == dtypes.float64 and dtype == dtypes.float16
        return (_rounded_to_odd(x) if rounds_twice else x.to(dtypes.float32)).to(dtype)
    if x.dtype not in FLOATING or dtype not in INTEGER:
        return x.to(dtype)
    least, greatest = dtypes.limits(dtype)
    too_great = x >= float(greatest + 1)
    inside = (too_great | x.differs(x)).choose(0, (x < float(least)).choose(float(least), x))
    return too_great.choose(greatest, inside.to(dtype))


def _integer_division(op: Op, x: Node, y: Node) -> Node:
    """x / 0 has all bits set, and x % 0 is x. Dividing the least integer by -1 wraps."""
    by_zero = y.equals(0)
    by_minus_one = y.equals(-1) if y.dtype.kind == "i" else y.graph.const(False, dtypes.bool_)
    result = x.graph.apply(op, x, (by_zero | by_minus_one).choose(1, y))
    if op == Op.REM:
        return by_zero.choose(x, result)
    return by_zero.choose(-1, by_minus_one.choose(-x, result))


def _shift(x: Node, count: Node, *, left: bool) -> Node:
    last = 8 * x.dtype.itemsize - 1
    inside = (count >= 0) & (count <= last)
    moved = x << inside.choose(count, last) if left else x >> inside.choose(count, last)
    return moved if not left and x.dtype.kind == "i" else inside.choose(moved, 0)


def _sign(x: Node) -> Node:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def _words(x: Node) -> tuple[Node, Node]:
    if x.op == Op.OR and (shifted := next((o for o in x.operands if o.op == Op.SHL), None)):
        low = x.operands[x.operands[0] is shifted]
        if shifted.operands[1].is_const(32) and low.high < 1 << 32:  # as `_threefry` joins them
            return shifted.operands[0].to(dtypes.uint32), low.to(dtypes.uint32)
    high = x.graph.const(0, x.dtype) if x.high < 1 << 32 else x >> 32
    return high.to(dtypes.uint32), x.to(dtypes.uint32)


def _threefry(key: Node, counter: Node) -> Node:
    high, low = threefry_rounds(_words(key), _words(counter))
    return high.to(dtypes.uint64) << 32 | low.to(dtypes.uint64)


def _divide(x: Node, y: Node) -> Node:
    if x.dtype in INTEGER:
        return _integer_division(Op.QUOT, x, y)
    if isinstance(y, Const) and abs(math.frexp(y.value)[0]) == 0.5:  # the reciprocal is exact
        smallest = float(np.finfo(x.dtype).tiny)
        return x * (1 / y.value) if smallest <= abs(y.value) <= 1 / smallest else x / y
    return x / y


def reduction_op(name: str, dtype: DType) -> Op:
    return Op({"max": "or", "min": "and"}.get(name, name) if dtype in BOOL else name)


_DECOMPOSITIONS: dict[str, Callable[..., Node]] = {
    "accumulate": lambda x, y: x + y,
    "contractible_mul": lambda x, y: x.graph.node(Contractible, Op.MUL, x.dtype, (x, y), True),
    "copy": lambda x: x,
    "select": Node.choose,
    "convert": lambda x, *, dtype, weak: convert(x, dtypes.element_type(dtype)),
    "bitcast": lambda x, *, dtype: x.bits_as(dtypes.element_type(dtype)),
    "max": lambda x, y: x | y if x.dtype in BOOL else x.at_least(y),
    "min": lambda x, y: x & y if x.dtype in BOOL else x.at_most(y),
    "lt": lambda x, y: ~x & y if x.dtype in BOOL else x < y,
    "le": lambda x, y: ~x | y if x.dtype in BOOL else x <= y,
    "abs": lambda x: (x < 0).choose(-x, x) if x.dtype in INTEGER else abs(x),
    "sign": _sign,
    "div": _divide,
    "rem": lambda x, y: _integer_division(Op.REM, x, y),
    "shift_left": lambda x, y: _shift(x, y, left=True),
    "shift_right": lambda x, y: _shift(x, y, left=False),
    "threefry": _threefry,
}
_EXPANDED = {"unit_log1p"}  # made only by a target that has an expansion for it
POINTWISE = frozenset(_SAME_NAME.keys() | C_FUNCTIONS | _EXPANDED | _DECOMPOSITIONS.keys())


def lower_pointwise(
    name: str, operands: Sequence[Node], params: Mapping[str, Any], functions: Functions
) -> Node:
    """`functions` holds the target's own expansions of C's maths functions."""
    graph, dtype = operands[0].graph, operands[0].dtype
    if dtype.itemsize < 4 and dtype in HALF and name not in _MOVES_BITS:
        wide = lower_pointwise(name, [x.to(dtypes.float32) for x in operands], params, functions)
        return wide if wide.dtype in BOOL else wide.to(dtype)
    if name in _SAME_NAME:
        return graph.apply(_SAME_NAME[name], *operands)
    if name == "rem" and dtype in FLOATING:
        name = "fmod"
    elif name in _DECOMPOSITIONS:
        return _DECOMPOSITIONS[name](*operands, **params)
    expansion = functions.get((name, dtype))
    if expansion is None:
        return graph.call(name, *operands)
    result = expansion(*operands)
    graph.expansions[result] = name, operands
    return result

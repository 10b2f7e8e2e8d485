"""`log1p` of a number in [0, 1], as in `softplus` and `logaddexp`, is one polynomial."""

import math

from functrace.core.array import Array
from functrace.core.dtypes import float32
from functrace.core.rewriting import is_same, produced_by
from functrace.kernels.ir.scalar import Node
from functrace.kernels.lowering.math import fma, polynomial
from functrace.primitives import pointwise as ops
from functrace.primitives.elementary import exp
from functrace.primitives.matching import is_filled_with

# A minimax fit of (log1p(x) - x) / x**2, with which the result is within 1.2 ULP.
_FIT = [-0.4999993, 0.33330476, -0.24958247, 0.19693746, -0.1535085, 0.10673169, -0.057594087]
_FIT += [0.020168265, -0.003310628]

_unit_log1p = ops.pointwise("unit_log1p", frozenset([float32]), lambda xp, x: xp.log1p(x), cost=8)


def _expanded(x: Node) -> Node:
    return fma(polynomial(x, _FIT) * x, x, x)


def _ordered(condition: Array, low: Array, high: Array) -> bool:
    """Whether the condition is `low < high`."""
    made = produced_by(condition, ops.lt)
    return made is not None and all(map(is_same, made.operands, (low, high)))


def _negates(x: Array, y: Array) -> bool:
    made = produced_by(x, ops.neg)
    return made is not None and is_same(made.operands[0], y)


def _is_never_positive(x: Array, depth: int = 3) -> bool:
    if made := produced_by(x, ops.neg):
        return produced_by(made.operands[0], ops.abs_) is not None
    if made := produced_by(x, ops.sub):  # the lesser of two numbers, less the greater
        low, high = (produced_by(y, ops.select) for y in made.operands)
        if not low or not high:
            return False
        condition, a, b = low.operands
        return all(map(is_same, (condition, b, a), high.operands)) and _ordered(condition, a, b)
    if depth and (made := produced_by(x, ops.select)):
        condition, a, b = made.operands
        test = produced_by(condition, ops.lt)
        if test and is_same(test.operands[1], b) and (_negates(a, b) or _negates(b, a)):
            return is_filled_with(test.operands[0], 0)
        return all(_is_never_positive(y, depth - 1) for y in (a, b))
    return is_filled_with(x, 0) or is_filled_with(x, -math.inf)


def lower_log1p(x: Array) -> Array | None:
    made = produced_by(x, exp)
    applies = made and x.dtype == float32 and _is_never_positive(made.operands[0])
    return _unit_log1p(x) if applies else None


FUNCTIONS = {(_unit_log1p.name, float32): _expanded}

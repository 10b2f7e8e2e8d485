"""Rewrites a program so that types of 8 bits or fewer from ml_dtypes are only ever moved.

Back ends see such an element as the byte that holds it. A conversion becomes arithmetic on that
byte, and any other computation runs in a wider type and converts its result.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import silently
from functrace.core.dtypes import NARROW, NARROW_FLOATS, DType, float32, uint8, uint32
from functrace.core.narrow_floats import finfo, iinfo, is_loaded
from functrace.core.primitive import Primitive
from functrace.core.program import Program, map_bodies
from functrace.core.rewriting import Rewriter, RuleSet
from functrace.core.tracing import Trace, constant
from functrace.primitives import indexed, movement
from functrace.primitives import pointwise as ops
from functrace.primitives.barrier import barrier
from functrace.primitives.control import cond, scan, while_
from functrace.primitives.operators import where
from functrace.primitives.pointwise import bitcast, converted, like

_MOVES = (ops.select, bitcast, indexed.gather, barrier, constant, movement.pad, movement.concat)
_FRACTION_BITS, _BIAS = 23, 127  # of float32


def _code(value: float, dtype: DType) -> int:
    """The byte that ml_dtypes makes of a value, which settles each format's special cases."""
    return int(silently().run(np.array(value, float32).astype, dtype).view(uint8))


def _exponent_offset(dtype: DType) -> int:
    """How much more a normal number's leading bits are in float32 than in `dtype`."""
    return (_BIAS << finfo(dtype).nmant) - _code(1, dtype)


def _encoded_float(x: Array, dtype: DType) -> Array:
    info, size = finfo(dtype), abs(x)
    dropped, bits = _FRACTION_BITS - info.nmant, bitcast(size, dtype=uint32)
    if not info.nmant:  # only positive powers of two, where ties go up
        code = where(size > 1.5 * float(info.tiny), bits + (1 << dropped - 1) >> dropped, 0)
        return where(x > 0, code, _code(np.nan, dtype))
    nearest_even = bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1) >> dropped
    steps = ops.round_(size * (1 / float(info.smallest_subnormal)))
    is_subnormal = size < float(info.tiny)
    code = where(is_subnormal, converted(steps, uint32), nearest_even - _exponent_offset(dtype))
    is_negative = bitcast(x, dtype=dtypes.int32) < 0

    def signed(value: float) -> Array:
        return where(is_negative, like(code, _code(-value, dtype)), _code(value, dtype))

    result = where(is_negative, code | 1 << info.bits - 1, code)
    result = where(code > _code(float(info.max), dtype), signed(np.inf), result)
    return where(x != x, signed(np.nan), where(code == 0, signed(0.0), result))


def _decoded_float(code: Array, dtype: DType) -> Array:
    info, code = finfo(dtype), converted(code, uint32)
    size = code & (1 << info.nexp + info.nmant) - 1
    x = bitcast(size + _exponent_offset(dtype) << _FRACTION_BITS - info.nmant, dtype=float32)
    if not info.nmant:
        return where(code == _code(np.nan, dtype), np.nan, where(code == 0, float(info.tiny), x))
    x = where(size >> info.nmant == 0, converted(size, float32) * float(info.smallest_subnormal), x)
    greatest, infinity = _code(float(info.max), dtype), _code(np.inf, dtype)
    has_infinity = np.isinf(np.array(infinity, uint8).view(dtype))
    x = where(
        size > greatest, where(size == infinity, np.inf if has_infinity else np.nan, np.nan), x
    )
    x = where(code == size, x, -x)
    # Where there is one zero, the other's code is NaN.
    return x if _code(-0.0, dtype) else where(code == _code(np.nan, dtype), np.nan, x)


def _widened(x: Array) -> Array:
    if x.dtype not in NARROW:
        return x
    code = bitcast(x, dtype=uint8)
    if x.dtype in NARROW_FLOATS:
        return _decoded_float(code, x.dtype)
    unused = 8 - (info := iinfo(x.dtype)).bits
    return converted(
        converted(code << unused, dtypes.int8 if info.min else uint8) >> unused, dtypes.int8
    )


def _wider(dtype: DType) -> DType:
    return float32 if dtype in NARROW_FLOATS else dtypes.int8


def _narrowed(x: Array, dtype: DType) -> Array:
    if dtype not in NARROW:
        return converted(x, dtype)
    if dtype in NARROW_FLOATS:
        code = _encoded_float(converted(x, float32), dtype)
    else:
        info = iinfo(dtype)
        if x.dtype in dtypes.INEXACT:
            x = converted(x, dtypes.int8)
            x = ops.minimum(ops.maximum(x, like(x, info.min)), like(x, info.max))
        code = converted(x, uint8) & (1 << info.bits) - 1
    return bitcast(converted(code, uint8), dtype=dtype)


def _only_moves(primitive: Primitive, params: Mapping[str, Any]) -> bool:
    """A host call with effects, such as a callback, also takes the types as they are."""
    if primitive is indexed.scatter:
        return params["combine"] == "set"
    is_opaque = primitive.has_effects or primitive.runs_programs or not primitive.is_plain
    return primitive in _MOVES or primitive.is_view or is_opaque and not primitive.composite


class _Widener(Rewriter):
    def rewritten(
        self, primitive: Primitive, operands: Sequence[Array], params: Mapping[str, Any]
    ) -> Any:
        if primitive in (cond, scan, while_):
            return Trace.record(self, primitive, operands, map_bodies(without_narrow, params))
        types = primitive.result_types([x.type for x in operands], params)
        is_narrow = any(x.dtype in NARROW for x in [*(x.type for x in operands), *types])
        if not is_narrow or _only_moves(primitive, params):
            return None
        wide = list(map(_widened, operands))
        if primitive is not ops.convert:
            wider = {
                k: _wider(x) for k, x in params.items() if isinstance(x, np.dtype) and x in NARROW
            }
            wide = primitive.apply(wide, {**params, **wider})
        return primitive.unlisted([_narrowed(x, type.dtype) for x, type in zip(wide, types)])


def without_narrow(program: Program) -> Program:
    """`program` with no computation in a narrow type; the same object if it had no such value."""
    if not is_loaded() or not any(dtype in NARROW for dtype in program.dtypes):
        return program
    return _Widener(RuleSet()).apply(program)

"""What generated Numba source imports: typed memory, and the operations that Python lacks.

Half-precision values travel as their bits, in a uint16.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, extending, njit, types

from functrace.kernels.backends.cpu.machine import maths_symbol

# A function that only compiled code calls.
_WITHOUT_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
njit_inner: Any = njit(error_model="numpy", **_WITHOUT_WRAPPERS)
# Compiled code calls an intrinsic without its first parameter, which no annotation can say.
intrinsic: Any = extending.intrinsic


@intrinsic
def pointer(context: Any, address: Any, scalar_type: Any) -> Any:
    result = types.CPointer(scalar_type.instance_type)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, scalar_type), generate


@intrinsic
def bitcast(context: Any, x: Any, scalar_type: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return scalar_type.instance_type(x, scalar_type), generate


@intrinsic
def truncated_quotient(context: Any, x: Any, y: Any) -> Any:
    return x(x, x), lambda _, builder, __, xy: (builder.sdiv if x.signed else builder.udiv)(*xy)


@intrinsic
def call_back(context: Any, closure: Any, number: Any, addresses: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        type = ir.FunctionType(word, [word] * 3).as_pointer()
        function = builder.load(builder.inttoptr(arguments[0], word.as_pointer()))
        return builder.call(builder.inttoptr(function, type), arguments)

    return types.int64(*[types.int64] * 3), generate


# Runs Python's signal handlers. An exception stays set until the compiled call returns.
interrupted = types.ExternalFunction("PyErr_CheckSignals", types.int32())


def _c_call(builder: Any, name: str, arguments: Any) -> Any:
    type = arguments[0].type
    symbol = maths_symbol(name + "f" * isinstance(type, ir.FloatType))
    signature = ir.FunctionType(type, [type] * len(arguments))
    function = builder.module.globals.get(symbol) or ir.Function(builder.module, signature, symbol)
    return builder.call(function, arguments)


@intrinsic(prefer_literal=True)
def c_function(context: Any, name: Any, arguments: Any) -> Any:
    """A function of C's maths library, in the precision of its tuple of arguments."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        return _c_call(builder, name.literal_value, operands)

    return (
        (arguments[0](name, arguments), generate) if isinstance(name, types.StringLiteral) else None
    )


@njit_inner
def from_bfloat16(bits: int) -> float:
    return bitcast(np.uint32(np.int64(bits) << 16), np.float32)


@njit_inner
def to_bfloat16(x: float) -> Any:
    bits = np.int64(bitcast(x, np.uint32))
    return np.uint16(bits >> 16 | 0x40 if x != x else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@njit_inner
def from_float16(bits: int) -> Any:
    whole: Any = np.int64(bits)
    exponent, fraction = whole >> 10 & 31, whole & 1023
    if exponent == 31:
        size = math.nan if fraction else math.inf
    else:
        size = math.ldexp(float(fraction + 1024 * (exponent > 0)), max(exponent, 1) - 25)
    return np.float32(-size if bits >> 15 else size)


@njit_inner
def to_float16(x: float) -> Any:
    bits: Any = np.int64(bitcast(x, np.uint32))
    sign, exponent = bits >> 16 & 0x8000, max((bits >> 23 & 255) - 127, -14)
    if not abs(x) < 65520:
        return np.uint16(sign | (0x7E00 if x != x else 0x7C00))
    steps = np.int64(np.rint(math.ldexp(np.float64(abs(x)), 10 - exponent)))
    return np.uint16(sign | ((exponent + 14) << 10) + steps)


@njit_inner
def matrix(start: Any, offset: int, rows: int, columns: int, row: int, column: int) -> Any:
    """A row-major copy of a strided matrix, as BLAS wants it."""
    flat = carray(start, offset + (rows - 1) * row + (columns - 1) * column + 1)
    copy = np.empty((rows, columns), flat.dtype)
    for i in range(rows):
        for j in range(columns):
            copy[i, j] = flat[offset + i * row + j * column]
    return copy

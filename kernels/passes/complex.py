"""Rewrites a program so that no value in it is complex.

Assumes that calls are inlined and `decompose` rules applied. A complex input, output or operand
of a body becomes a real array with a trailing axis of 2, which has the same bytes. In between, a
value is a pair of real arrays. A random key of two words is split into those in the same way. The
result has dead code, so it should be simplified again.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, ConcreteArray, Constant, to_device
from functrace.core.conversion import scalar
from functrace.core.devices import CPU, device_of
from functrace.core.dtypes import COMPLEX, DType
from functrace.core.eager import specialized
from functrace.core.primitive import Primitive
from functrace.core.program import Equation, Program
from functrace.core.tracing import Embedded, constant, interpret, trace_closed
from functrace.core.types import ArrayType
from functrace.kernels.ir.collectives import collective_call
from functrace.kernels.ir.primitives import library_call
from functrace.kernels.passes.complex_math import POINTWISE, Parts, multiply
from functrace.primitives import control, indexed, movement, reductions, wide_keys, windows
from functrace.primitives import pointwise as ops
from functrace.primitives.barrier import barrier
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import broadcast_to, concatenated, reshaped, slice_axis

Value = Array | Parts
_PAIRED = COMPLEX | dtypes.WIDE_KEYS


def _part(dtype: DType) -> DType:
    return dtypes.uint64 if dtype in dtypes.WIDE_KEYS else dtypes.to_real(dtype)


def packed_type(type: ArrayType) -> ArrayType:
    """The real type with the same bytes."""
    if type.dtype not in _PAIRED:
        return type
    return ArrayType((*type.shape, 2), _part(type.dtype))


def without_complex(program: Program) -> Program:
    """`program` on real arrays alone; the same object if it had no complex value."""
    if _PAIRED.isdisjoint(program.dtypes):
        return program

    def rewritten(*arguments: Array) -> list[Array]:
        values = list(map(_unpack, arguments, program.input_types))
        return list(map(_pack, interpret(program, values, _step, _literal)))

    types = list(map(packed_type, program.input_types))
    return program.derive("without complex", lambda: trace_closed(rewritten, types))


def _touches_complex(equation: Equation) -> bool:
    return any(x.type.dtype in _PAIRED for x in (*equation.operands, *equation.results))


def _pack(x: Value) -> Array:
    if not isinstance(x, Parts):
        return x
    return movement.stacked([x.re, x.im], x.re.ndim) if x.packed is None else x.packed


def _unpack(x: Array, type: ArrayType) -> Value:
    """The value of this type that `x` holds."""
    if type.dtype not in _PAIRED:
        return x
    re, im = (reshaped(slice_axis(x, type.ndim, i, i + 1), type.shape) for i in range(2))
    return Parts(re, im, x)


def _literal(x: Constant) -> Value:
    if x.dtype not in _PAIRED:
        return x
    re, im = _packed_buffer(np, x.buffer, x.type).tolist()
    return Parts(scalar(re, _part(x.dtype)), scalar(im, _part(x.dtype)))


def _step(equation: Equation, operands: list[Value]) -> Sequence[Value]:
    primitive, params = equation.primitive, equation.params
    types = [var.type for var in equation.results]

    def on_packed(primitive: Primitive, params: Any) -> list[Value]:
        return list(map(_unpack, primitive.apply(list(map(_pack, operands)), params), types))

    if primitive in (control.cond, control.while_, control.scan):
        return on_packed(primitive, equation.map_bodies(without_complex))
    if not _touches_complex(equation) or primitive is barrier:
        return on_packed(primitive, params)
    if primitive is constant:
        return on_packed(constant, {"value": Embedded(_packed_array(params["value"].array))})
    if primitive in (library_call, collective_call):
        return on_packed(primitive, {**params, "types": tuple(map(packed_type, types))})
    if primitive is indexed.scatter and params["combine"] != "mul":
        return on_packed(primitive, params)  # so that a loop can update its carry in place
    result = _RULES[primitive](*operands, **params) if primitive in _RULES else None
    if result is not None:
        return [_conformed(result, types[0])]
    signature = tuple(x.type for x in equation.operands), tuple(types)
    return on_packed(_on_parts(primitive), {**params, "complex_signature": signature})


def _conformed(x: Value, type: ArrayType) -> Value:
    """Parts have the full shape, and are never weak: a Python scalar must not widen them."""
    if not isinstance(x, Parts):
        return ops.converted(broadcast_to(x, type.shape), type.dtype, type.weak_type)
    dtype = _part(type.dtype)
    re, im = (ops.converted(broadcast_to(part, type.shape), dtype) for part in (x.re, x.im))
    return Parts(re, im, x.packed)


def _on_each_part(primitive: Primitive) -> Callable[..., Parts]:
    def apply(*operands: Value, **params: Any) -> Parts:
        re = primitive(*(x.re if isinstance(x, Parts) else x for x in operands), **params)
        im = primitive(*(x.im if isinstance(x, Parts) else x for x in operands), **params)
        return Parts(re, im)

    return apply


def _convert(x: Value, *, dtype: DType, weak: bool) -> Value:
    if dtype == dtypes.bool_:
        assert isinstance(x, Parts)
        return (x.re != 0) | (x.im != 0)
    convert = lambda part: ops.converted(part, dtypes.to_real(dtype))
    if not isinstance(x, Parts):
        return Parts(convert(x), scalar(0, dtypes.to_real(dtype)))
    return x.map(convert) if dtype in COMPLEX else convert(x.re)


def _slice(z: Parts, axis: int, start: int, stop: int) -> Parts:
    return z.map(lambda x: slice_axis(x, axis, start, stop))


def _join(z: Parts, w: Parts, axis: int) -> Parts:
    return Parts(concatenated([z.re, w.re], axis), concatenated([z.im, w.im], axis))


def _reduce(z: Parts, *, op: str, axes: tuple[int, ...]) -> Parts:
    if op == "add":
        return z.map(lambda x: reductions.sum_over(x, axes))
    shape = z.re.shape
    count = math.prod(shape[axis] for axis in axes)
    if not count:
        return Parts(ops.like(z.re, 1), ops.like(z.re, 0))
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    kept_shape = [shape[axis] for axis in kept]
    z = z.map(lambda x: reshaped(movement.permuted(x, (*axes, *kept)), (count, *kept_shape)))
    while count > 1:
        half = count // 2
        product = multiply(_slice(z, 0, 0, half), _slice(z, 0, half, 2 * half))
        z = _join(product, _slice(z, 0, 2 * half, count), 0) if count % 2 else product
        count -= half
    return z.map(lambda x: reshaped(x, kept_shape))


def _cumulative(z: Parts, *, op: str, axis: int, reverse: bool) -> Parts:
    if op == "add":
        return _on_each_part(reductions.cumulative)(z, op=op, axis=axis, reverse=reverse)
    flipped = (lambda x: movement.flip(x, axes=(axis,))) if reverse else (lambda x: x)
    z, length, distance = z.map(flipped), z.re.shape[axis], 1
    while distance < length:
        product = multiply(_slice(z, axis, 0, length - distance), _slice(z, axis, distance, length))
        z = _join(_slice(z, axis, 0, distance), product, axis)
        distance *= 2
    return z.map(flipped)


def _scatter_product(
    z: Parts, updates: Parts, *indices: Array, combine: str, unique: bool
) -> Value | None:
    if not unique:  # repeated factors must be applied serially, which a host call does
        return None
    products = multiply(z.map(lambda x: indexed.gather(x, *indices)), updates)
    return _on_each_part(indexed.scatter)(z, products, *indices, combine="set", unique=True)


_MOVES = [movement.broadcast, movement.reshape, movement.transpose, movement.flip, movement.slice_]
_MOVES += [movement.pad, movement.concat, indexed.gather, windows.unfold, windows.fold]

# A rule that returns None leaves its primitive to a host call.
_RULES: dict[object, Callable[..., Value | None]] = {
    **POINTWISE,
    **{primitive: _on_each_part(primitive) for primitive in _MOVES},
    ops.complex_: Parts,
    wide_keys.join_words: lambda first, second, *, dtype: Parts(first, second),
    wide_keys.key_word: lambda key, *, index: key[index],
    ops.convert: _convert,
    movement.iota: lambda *, size, dtype: _convert(
        movement.positions((size,), 0), dtype=dtype, weak=False
    ),
    reductions.reduce: _reduce,
    reductions.cumulative: _cumulative,
    indexed.scatter: _scatter_product,
    matmul: lambda a, b, **params: multiply(a, b, functools.partial(matmul, **params)),
}


def _packed_buffer(xp: Any, buffer: Any, type: ArrayType) -> Any:
    if type.dtype not in _PAIRED:
        return buffer
    line = xp.ascontiguousarray(xp.asarray(buffer, dtypes.storage(type.dtype))).reshape(-1)
    return line.view(_part(type.dtype)).reshape(*type.shape, 2)


def _complex_buffer(xp: Any, buffer: Any) -> Any:
    line = xp.ascontiguousarray(buffer).reshape(-1)
    return line.view(dtypes.to_complex(buffer.dtype)).reshape(buffer.shape[:-1])


def _packed_array(x: ConcreteArray) -> ConcreteArray:
    x = x if x.device.xp else to_device(x, CPU)
    buffer = x.device.entered(_packed_buffer)(x.device.xp, x.buffer, x.type)
    return type(x)(buffer, packed_type(x.type), x.device)


def _complex_array(x: ConcreteArray, type: ArrayType) -> ConcreteArray:
    buffer = x.device.entered(_complex_buffer)(x.device.xp, x.buffer)
    return ConcreteArray(buffer, type, x.device)


@functools.cache
def _on_parts(primitive: Primitive) -> Primitive:
    """A library primitive that takes and gives the packed form of each complex array."""

    def on_buffers(xp: Any, /, *buffers: Any, complex_signature: Any, **params: Any) -> list[Any]:
        takes, gives = complex_signature
        pairs = zip(buffers, takes)
        operands = [_complex_buffer(xp, x) if t.dtype in _PAIRED else x for x, t in pairs]
        impl = device_of(xp).eager_impl(primitive)
        results = primitive.listed(specialized(impl, xp, takes, params)(*operands))
        return [_packed_buffer(xp, x, type) for x, type in zip(results, gives)]

    def on_arrays(*arrays: Any, complex_signature: Any, **params: Any) -> Any:
        pairs = zip(arrays, complex_signature[0])
        operands = [_complex_array(x, t) if t.dtype in _PAIRED else x for x, t in pairs]
        return [_packed_array(x) for x in primitive.impl(*operands, **params)]

    return Primitive(
        f"{primitive.name}_on_parts",
        infer=lambda *types, complex_signature, **_: list(map(packed_type, complex_signature[1])),
        impl=on_arrays if primitive.runs_programs else on_buffers,
        multiple_results=True,
        runs_programs=primitive.runs_programs,
        has_effects=primitive.has_effects,
    )

"""Primitives that only the compiler makes. They have types, but no implementation and no rules."""

import math
from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.primitive import Primitive
from functrace.core.program import Program
from functrace.core.types import ArrayType, broadcast_shapes


def _internal(name: str, infer: Callable[..., Any], **flags: Any) -> Primitive:
    def impl(*operands: Any, **params: Any) -> Any:
        raise AssertionError(f"{name} exists only in compiled code")

    return Primitive(name, infer, impl, **flags)


# Its operand, materialized in row-major order.
copy = _internal("copy", lambda x: x, pointwise=True, role="passes")

# A copy for one scatter to update. CSE leaves these, as filling is cheaper than copying.
own_copy = _internal("copy", lambda x: x, pointwise=True, mergeable=False)

# The same, for a scatter whose updates are known to conflict seldom enough for a float32 sum.
uncrowded_copy = _internal("copy", lambda x: x, pointwise=True, mergeable=False)

# a * b, which the sum that reads it may add without rounding it first.
contractible_mul = _internal(
    "contractible_mul",
    lambda a, b: a.with_shape(broadcast_shapes(a.shape, b.shape)),
    pointwise=True,
    role="product",
)

# Memory whose every element is written before it is read.
uninitialized = _internal("uninitialized", lambda *, type: type, mergeable=False)

# The first stage of a reduction over the first `leading` axes: `chunks` partial results.
partial_reduce = _internal(
    "partial_reduce",
    lambda x, *, op, leading, chunks: x.with_shape((chunks, math.prod(x.shape[leading:]))),
)

# a[*batch, m, k] times the first n columns of b[*batch, panels, k, panel width].
panel_matmul = _internal("panel_matmul", lambda a, b, *, n: a.with_shape((*a.shape[:-1], n)))


def _parts_type(a: ArrayType, b: ArrayType, *, parts: int, precision: str) -> ArrayType:
    dtype = dtypes.float32 if a.dtype in dtypes.HALF else a.dtype
    return ArrayType((parts, *a.shape[:-1], b.shape[-1]), dtype, a.weak_type)


# Split-K: terms whose sum over the first axis is a[*batch, m, k] @ b[*batch, k, n].
split_k_matmul = _internal("split_k_matmul", _parts_type)


def _loop_type(*types: ArrayType, body: Program, **params: Any) -> list[ArrayType]:
    return body.output_types


# `body` maps (loop invariants, carries, the int64 iteration number) to new carries, `count` times.
repeat = _internal("repeat", _loop_type, multiple_results=True)

# `body` maps (loop invariants, carries) to new carries while the first carry, a bool, is true.
repeat_while = _internal("repeat_while", _loop_type, multiple_results=True)

# A whole loop as one finished kernel, whose slots are the operands and results at `places`.
kernel_call = _internal(
    "kernel_call", lambda *operands, kernel, places, types: types, multiple_results=True
)

# A back end's own `plan.LibraryKernel`. Its working memory is a result that nothing reads.
library_call = _internal(
    "library_call", lambda *operands, kernel, types: types, multiple_results=True, native=True
)

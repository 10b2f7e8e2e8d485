"""The batched matmul, and general contractions built from it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.eager import ByType
from functrace.core.errors import ShapeError, located
from functrace.core.locks import native
from functrace.core.primitive import Linear, Primitive
from functrace.core.settings import config, parse_precision
from functrace.core.types import ArrayType
from functrace.primitives.host_products import half_product, integer_product, long_product
from functrace.primitives.movement import batch_all, move_axis, permuted, reshaped, swap_last
from functrace.primitives.pointwise import add, converted, require_known

# Under vmap, right-hand sides narrower than this are laid side by side to make one matmul.
_NARROW = 16

_MIN_THREADED = 1 << 11  # multiplications; BLAS does fewer on the caller's thread
_MAX_NAIVE = 1 << 12  # terms of a sum in NumPy's own loop


def _matmul_type(a: ArrayType, b: ArrayType, *, precision: str) -> ArrayType:
    if min(a.ndim, b.ndim) < 2 or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ShapeError(located(f"matmul cannot multiply shapes {a.shape} and {b.shape}."))
    if a.dtype != b.dtype or a.dtype not in dtypes.NUMBER:
        raise TypeError(located(f"matmul does not accept {a.dtype} and {b.dtype}."))
    return ArrayType((*a.shape[:-1], b.shape[-1]), a.dtype, a.weak_type and b.weak_type)


def _repays_conversion(a: ArrayType, b: ArrayType) -> bool:
    return min(*a.shape[-2:], b.shape[-1]) >= 4 and a.size * b.shape[-1] >= 16 * _MIN_THREADED


def _multiplier(xp: Any, a: ArrayType, b: ArrayType, *, precision: str) -> Callable[..., Any]:
    def product(a: Any, b: Any) -> Any:
        # BLAS cannot read a broadcast matrix, and NumPy's own loop is slow and sums naively.
        a = xp.ascontiguousarray(a) if 0 in a.strides[-2:] else a
        return a @ (xp.ascontiguousarray(b) if 0 in b.strides[-2:] else b)

    if not a.size or not b.size:
        return lambda a, b: xp.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
    if xp is np and a.shape[-1] > _MAX_NAIVE and a.dtype in dtypes.INEXACT:
        product = long_product
    if xp is np and a.dtype in dtypes.INTEGER and _repays_conversion(a, b):
        product = integer_product
    multiply = native(product) if a.size * b.shape[-1] >= _MIN_THREADED else product
    if xp is np and a.dtype in dtypes.HALF:
        return functools.partial(half_product, multiply)
    if a.dtype in dtypes.HALF:
        return lambda a, b: multiply(a.astype(np.float32), b.astype(np.float32))
    return multiply


def _matmul_jvp(tangents: list[Any], out: Array, a: Array, b: Array, **params: Any) -> Array:
    if tangents[0] is None:
        return matmul(a, tangents[1], **params)
    left = matmul(tangents[0], b, **params)
    return left if tangents[1] is None else add(left, matmul(a, tangents[1], **params))


def _matmul_transpose(cotangent: Array, a: Any, b: Any, **params: Any) -> list[Array | None]:
    if isinstance(a, Linear):
        require_known("matmul", b)
        return [matmul(cotangent, swap_last(b), **params), None]
    return [None, matmul(swap_last(a), cotangent, **params)]


def matmul_shared_rhs(a: Array, b: Array, axis: int, **params: Any) -> Array:
    """`a @ b`, where `b` lacks the batch `axis` of `a`, which is folded into the rows."""
    rows = move_axis(a, axis, -3)
    *batch, size, height, depth = rows.shape
    result = matmul(reshaped(rows, (*batch, size * height, depth)), b, **params)
    return move_axis(reshaped(result, (*batch, size, height, b.shape[-1])), -3, axis)


def summed_matmul(a: Array, b: Array, axes: Sequence[int], **params: Any) -> Array:
    """The sum of `a @ b` over some batch axes, which are folded into the contracted axis."""
    rows, columns = a.ndim - 2, a.ndim - 1
    kept = [axis for axis in range(rows) if axis not in axes]
    batch, depth = [a.shape[i] for i in kept], math.prod(a.shape[i] for i in (*axes, columns))
    a = reshaped(permuted(a, (*kept, rows, *axes, columns)), (*batch, a.shape[rows], depth))
    b = reshaped(permuted(b, (*kept, *axes, rows, columns)), (*batch, depth, b.shape[columns]))
    return matmul(a, b, **params)


def _matmul_batch(batched: Sequence[bool], a: Array, b: Array, **params: Any) -> Array:
    if not batched[1]:
        return matmul_shared_rhs(a, b, 0, **params)
    if not batched[0] and b.shape[-1] < _NARROW:
        return swap_last(_matmul_batch((True, False), swap_last(b), swap_last(a), **params))
    return matmul(*batch_all(batched, (a, b)), **params)


# (*batch, m, k) times (*batch, k, n). `precision` is "float32" or "tensorfloat32".
matmul: Primitive = Primitive(
    "matmul",
    infer=_matmul_type,
    impl=ByType(_multiplier),
    jvp=_matmul_jvp,
    transpose=_matmul_transpose,
    batch=_matmul_batch,
    native=True,
)


def resolve_precision(precision: Any = None) -> str:
    """The `precision` parameter for a user's argument: a name, an enum member, a pair or None."""
    choices = precision if isinstance(precision, (tuple, list)) else [precision]
    default = config.default_matmul_precision or "float32"
    return min(parse_precision(choice) or default for choice in choices)


def contract(
    a: Array,
    b: Array,
    summed: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
    precision: Any = None,
) -> Array:
    """Sum products over pairs of axes. The result has the batch axes, then a's rest, then b's."""
    for kind, (a_axes, b_axes) in {"summed": summed, "batch": batch}.items():
        a_lengths, b_lengths = [a.shape[i] for i in a_axes], [b.shape[i] for i in b_axes]
        if a_lengths != b_lengths:
            raise ShapeError(
                located(
                    f"Cannot multiply arrays of shapes {a.shape} and {b.shape}.",
                    f"The {kind} axes {tuple(a_axes)} and {tuple(b_axes)} have lengths "
                    f"{a_lengths} and {b_lengths}, which must be equal.",
                    "Transpose or reshape an operand.",
                )
            )
    if a.dtype == dtypes.bool_:
        counts = (converted(x, dtypes.int32) for x in (a, b))
        return contract(*counts, summed, batch) != 0  # type: ignore[call-arg,arg-type]
    a_rest = [i for i in range(a.ndim) if i not in (*summed[0], *batch[0])]
    b_rest = [i for i in range(b.ndim) if i not in (*summed[1], *batch[1])]
    leading, rows = [a.shape[i] for i in batch[0]], [a.shape[i] for i in a_rest]
    columns, depth = [b.shape[i] for i in b_rest], math.prod(a.shape[i] for i in summed[0])
    a = reshaped(permuted(a, (*batch[0], *a_rest, *summed[0])), (*leading, math.prod(rows), depth))
    b = reshaped(
        permuted(b, (*batch[1], *summed[1], *b_rest)), (*leading, depth, math.prod(columns))
    )
    product = matmul(a, b, precision=resolve_precision(precision))
    return reshaped(product, (*leading, *rows, *columns))

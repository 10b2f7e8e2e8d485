"""Matmuls that read 8-bit or 16-bit operands as they are, and those of integers.

The microkernel reads its left operand in place, an element or a word at a time. So a large matrix
that few rows use goes on the left, and then passes through the cache once, with no copy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.narrow_floats import is_bfloat16
from functrace.core.rewriting import produced_by
from functrace.core.types import ArrayType
from functrace.kernels.backends.cpu.library import gemm
from functrace.kernels.backends.cpu.library.terms import Terms
from functrace.kernels.backends.cpu.machine import processor
from functrace.kernels.backends.cpu.threads.pool import TaskFunction
from functrace.kernels.ir.plan import Layout, Matmul
from functrace.kernels.ir.primitives import copy, library_call
from functrace.primitives import movement
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import pad_axis, reshaped, slice_axis, swap_last
from functrace.primitives.pointwise import bitcast, convert, converted
from functrace.primitives.reductions import reduced_keepdims

_MIN_DEPTH, _MIN_WORK = 16, 1 << 16  # terms of a sum, and multiplications
_LARGE = 1 << 16  # elements of a matrix
_FEW_ROWS = 32  # with more, converting a matrix first costs little beside the product
_VIEWS = (movement.transpose, movement.reshape, movement.broadcast, movement.slice_)
_SHORT_INTEGERS = (dtypes.int8, dtypes.uint8, dtypes.int16)


@dataclass(frozen=True)
class _Product:
    """`depth` counts the words of the right operand."""

    terms: Terms
    result: ArrayType
    depth: int
    summary = "matmul"

    @property
    def operations(self) -> int:
        return 2 * self.result.size * self.depth * self.terms.per_word

    def reads_layout(self, position: int, layout: Layout) -> bool:
        is_by_element = position == 0 and self.terms.per_word == 1
        return layout.column_stride == 1 or is_by_element and layout.row_stride == 1

    def emit(self, name: str, layouts: Sequence[Layout | None]) -> TaskFunction:
        (*batch, m, n), (a, b) = self.result.shape, layouts
        assert a and b
        a = a._replace(column_stride=a.column_stride * self.terms.per_word)
        step = Matmul(self.result.dtype, "float32", tuple(batch), m, n, self.depth, a, b, ())
        return gemm.emit_matmul(step, name, terms=self.terms)


def _unconverted(x: Array) -> Array:
    """The same values in the type from which they were widened, or else `x`."""
    if made := produced_by(x, convert):
        (source,) = made.operands
        widens = source.dtype in dtypes.HALF and x.dtype == dtypes.float32
        return (
            source if widens or source.dtype in _SHORT_INTEGERS and x.dtype == dtypes.int32 else x
        )
    for view in _VIEWS:
        if made := produced_by(x, view):
            source = _unconverted(made.operands[0])
            return x if source.dtype == x.dtype else view(source, **made.params)
    return x


def _widened(x: Array) -> Array:
    """Converted before it is transposed, since the matmul can read that layout."""
    made = produced_by(x, movement.transpose)
    wide = converted(made.operands[0] if made else x, dtypes.float32)
    return movement.transpose(wide, **made.params) if made else wide


def _words(b: Array, count: int) -> Array:
    """Each run of `count` rows as one row of words."""
    *batch, depth, width = b.shape
    bits = converted(bitcast(b, dtype=dtypes.unsigned_like(b.dtype)), dtypes.uint32)
    runs, axis = reshaped(bits, (*batch, depth // count, count, width)), b.ndim - 1
    words = slice_axis(runs, axis, 0, 1)
    for k in range(1, count):
        words = words | slice_axis(runs, axis, k, k + 1) << 32 // count * k
    return reshaped(words, (*batch, depth // count, width))


def _multiplied(terms: Terms, a: Array, b: Array) -> Array:
    dtype = dtypes.int32 if a.dtype in dtypes.INTEGER else dtypes.widened(a.dtype)
    if terms.per_word > 1:
        missing = -a.shape[-1] % terms.per_word
        a, b = pad_axis(a, a.ndim - 1, 0, missing), pad_axis(b, b.ndim - 2, 0, missing)
        b = bitcast(_words(b, terms.per_word), dtype=dtype)
    result = ArrayType((*a.shape[:-1], b.shape[-1]), dtype)
    kernel = _Product(terms, result, b.shape[-2])
    # As a copy, the packed operand moves out of a loop that does not change it.
    return library_call(a, copy(converted(b, dtype)), kernel=kernel, types=(result,))[0]


def _of_integers(a: Array, b: Array) -> Array:
    if a.dtype == dtypes.int8 and b.itemsize == 1 and Terms.INT8_QUADS.is_available:
        if b.dtype == dtypes.uint8:
            return _multiplied(Terms.INT8_QUADS, a, b)
        shifted = _multiplied(Terms.INT8_QUADS, a, bitcast(b, dtype=dtypes.uint8) ^ 128)
        return shifted - 128 * reduced_keepdims(converted(a, dtypes.int32), "add", [a.ndim - 1])
    return _multiplied(Terms.INT16_PAIRS, converted(a, dtypes.int16), converted(b, dtypes.int16))


def _of_floats(a: Array, b: Array) -> Array | None:
    """`a` is the operand to read in place."""
    is_thin = b.shape[-1] <= _FEW_ROWS and math.prod(a.shape[-2:]) >= _LARGE
    has_pairs = is_bfloat16(a.dtype) and a.dtype == b.dtype and Terms.BFLOAT16_PAIRS.is_available
    # On processors with matrix tiles, the dot instruction only saves loads: FMAs are as quick.
    pays = not produced_by(a, movement.transpose) if is_thin else not processor().has("amx-bf16")
    if has_pairs and pays:
        return _multiplied(Terms.BFLOAT16_PAIRS, a, b)
    if is_thin and a.dtype in dtypes.HALF:
        return _multiplied(Terms.BFLOAT16 if is_bfloat16(a.dtype) else Terms.FLOAT16, a, b)
    return None


def lower(a: Array, b: Array) -> Array | None:
    (m, k), n = a.shape[-2:], b.shape[-1]
    if min(m, n) == 1 or k < _MIN_DEPTH or m * n * k < _MIN_WORK:
        return None
    left, right = _unconverted(a), _unconverted(b)
    if a.dtype == dtypes.int32 and max(left.itemsize, right.itemsize) == 4:
        return _multiplied(Terms.PLAIN, a, b)
    if min(left.itemsize, right.itemsize) > 2:
        return None
    are_integers = left.dtype in _SHORT_INTEGERS and right.dtype in _SHORT_INTEGERS
    if swaps := m <= _FEW_ROWS and m < n and k * n >= _LARGE:
        made = produced_by(right, movement.transpose)
        is_undone = made and made.params["axes"] == (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
        left, right = made.operands[0] if made and is_undone else swap_last(right), swap_last(left)
    has_integers = are_integers and Terms.INT16_PAIRS.is_available
    product = _of_integers(left, right) if has_integers else _of_floats(left, right)
    if product is None:
        if a.dtype not in dtypes.HALF:
            return None
        return converted(matmul(_widened(a), _widened(b), precision="float32"), a.dtype)
    return converted(swap_last(product) if swaps else product, a.dtype, a.weak_type and b.weak_type)

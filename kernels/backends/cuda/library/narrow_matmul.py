"""Matmuls of operands that were widened for them, which read the narrow values instead.

Both cases are common: 16-bit or 8-bit operands with a wider result, and quantized weights. Their
products are exact in the type of the sums, so only the order of those changes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.rewriting import produced_by
from functrace.core.types import ArrayType
from functrace.kernels.backend import Product
from functrace.kernels.backends.cuda import driver
from functrace.kernels.backends.cuda.library.matmul import SmallMatmul
from functrace.kernels.backends.cuda.library.matmul_tiling import own_split_k
from functrace.kernels.backends.cuda.library.tensor_cores import is_vectorizable
from functrace.kernels.backends.cuda.parts import Capture, CudaKernel, Part, Queue
from functrace.kernels.backends.cuda.vendor import cublas
from functrace.kernels.backends.cuda.vendor.loader import VendorKernel
from functrace.kernels.ir.plan import Buffer, Layout, Matmul
from functrace.kernels.ir.primitives import copy, library_call
from functrace.primitives import movement
from functrace.primitives.movement import padded, slice_axis, swap_last
from functrace.primitives.pointwise import convert, converted
from functrace.primitives.reductions import sum_over

_BYTES = dtypes.int8, dtypes.uint8
_VIEWS = movement.transpose, movement.reshape, movement.broadcast, movement.slice_, movement.pad
_FEW_ROWS, _MIN_STREAMED = 16, 1 << 18  # and the elements of the matrix that they multiply
_MIN_WORK, _MIN_INTEGER_WORK = 1 << 28, 1 << 24  # multiplications


def _unconverted(x: Array) -> Array:
    """The same values in the type from which they were widened, or else `x`."""
    if made := produced_by(x, convert):
        (source,) = made.operands
        is_byte = source.dtype in _BYTES and (x.dtype == dtypes.int32 or x.dtype in dtypes.FLOATING)
        return source if is_byte or source.dtype in dtypes.HALF and x.dtype == dtypes.float32 else x
    for view in _VIEWS:
        if made := produced_by(x, view):
            source = _unconverted(made.operands[0])
            return x if source.dtype == x.dtype else view(source, **made.params)
    return x


@dataclass(frozen=True)
class _Product:
    a: ArrayType
    b: ArrayType
    result: DType
    summary = "matmul"

    def reads_layout(self, position: int, layout: Layout) -> bool:
        shape = (self.a, self.b)[position].shape
        return cublas.reads_layout(shape[:-2], shape[-2], shape[-1], layout)

    def step(
        self, dtype: DType, precision: str, layouts: Sequence[Layout | None], parts: int
    ) -> Matmul:
        (*batch, m, k), n, (left, right) = self.a.shape, self.b.shape[-1], layouts
        assert left and right
        # Only their sizes matter: those of the strided views, and of the result.
        ends = (
            x.offset + sum(stride * length for stride, length in zip(x.strides, type.shape))
            for x, type in ((left, self.a), (right, self.b))
        )
        buffers = [*map(Buffer, ends), Buffer(4 * parts * math.prod(batch) * m * n)]
        return Matmul(dtype, precision, tuple(batch), m, n, k, left, right, buffers, parts)


@dataclass(frozen=True)
class _Streamed(_Product, CudaKernel):
    """Our own kernel, which widens each element as it multiplies it."""

    precision: str
    split_k: int

    def parts(self, layouts: Sequence[Layout | None]) -> Sequence[Part]:
        step = self.step(self.result, self.precision, layouts, self.split_k)
        return SmallMatmul(step, 3, 2, stored=(self.a.dtype, self.b.dtype)).parts(layouts)


@dataclass(frozen=True)
class _Gemm(_Product, VendorKernel):
    """cuBLAS's, with a result that is wider than the operands. Integers need terms adjacent."""

    def reads_layout(self, position: int, layout: Layout) -> bool:
        type, rows, columns = (self.a, self.b)[position], layout.row_stride, layout.column_stride
        turned = layout._replace(row_stride=columns, column_stride=rows)
        ways = [layout, turned] if type.dtype in dtypes.HALF else [turned if position else layout]
        return super().reads_layout(position, layout) and any(
            is_vectorizable(type, x) for x in ways
        )

    def parts(self, layouts: Sequence[Layout | None]) -> list[Capture]:
        step = self.step(self.a.dtype, "float32", layouts, 1)

        def prepare() -> Queue:
            cublas.prepare(0)
            return functools.partial(_multiply, step, self.result)

        return [Capture(prepare)]


def _multiply(step: Matmul, result: DType, addresses: Sequence[int], stream: int) -> None:
    cublas.multiply(step, list(addresses), 0, stream, result)


def _by_cublas(a: Array, b: Array, result: DType) -> Array:
    """Padded to rows of 16 bytes, in whichever direction they lie."""

    def whole(x: Array, *wanted: bool) -> Array:
        made = produced_by(x, movement.transpose)
        if made and made.params["axes"] == (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2):
            return swap_last(whole(made.operands[0], *wanted[::-1]))
        widths = [
            -length % (16 // x.dtype.itemsize) * pads for length, pads in zip(x.shape[-2:], wanted)
        ]
        return padded(x, [(0, width, 0) for width in [0] * (x.ndim - 2) + widths])

    m, n = a.shape[-2], b.shape[-1]
    a, b = whole(a, produced_by(a, movement.transpose) is not None, True), whole(b, True, True)
    if result == dtypes.int32:
        b = swap_last(copy(swap_last(b)))
    type = ArrayType((*a.shape[:-1], b.shape[-1]), result)
    (y,) = library_call(a, b, kernel=_Gemm(a.type, b.type, result), types=(type,))
    return slice_axis(slice_axis(y, y.ndim - 2, 0, m), y.ndim - 1, 0, n)


def _streamed(a: Array, left: Array, right: Array, product: Product) -> Array:
    """`left` and `right` are the narrow forms of the operands. TF32 holds any narrow value."""
    precision = product.precision if left.dtype == dtypes.float32 else "tensorfloat32"
    left = left if right.dtype in (left.dtype, *_BYTES) else a  # one kind of 16-bit type at most
    parts = own_split_k(product._replace(dtype=dtypes.float32, precision=precision))
    kernel = _Streamed(left.type, right.type, dtypes.float32, precision, parts)
    type = ArrayType((parts, *a.shape[:-1], product.n), dtypes.float32)
    (partial,) = library_call(left, right, kernel=kernel, types=(type,))
    return converted(sum_over(partial, [0]), a.dtype)


def lower(a: Array, b: Array, precision: str) -> Array | None:
    dtype, _, batches, m, n, k = product = Product.of(a.type, b.type, precision)
    fits = min(m, n) > 1 and batches * max(m * k, k * n, m * n) < 1 << 29
    if not fits or dtype == dtypes.float64 or not driver.limits().has_tensor_cores:
        return None
    left, right, work = _unconverted(a), _unconverted(b), batches * m * n * k
    if dtype == dtypes.int32:
        pays = left.dtype == right.dtype == dtypes.int8 and work >= _MIN_INTEGER_WORK
    elif right.dtype == dtype or not work:
        pays = False
    elif m <= _FEW_ROWS and k * n >= _MIN_STREAMED:
        return _streamed(a, left, right, product)
    else:
        pays = left.dtype == right.dtype in dtypes.HALF and work >= _MIN_WORK
    return _by_cublas(left, right, dtype) if pays else None

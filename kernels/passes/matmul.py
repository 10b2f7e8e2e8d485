"""Lowering a matmul: as a fusable reduction, on a packed operand, split-K, or as it is."""

from collections.abc import Callable

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.rewriting import produced_by
from functrace.core.types import ceil_div
from functrace.kernels.backend import Product, Target
from functrace.kernels.ir.primitives import contractible_mul, copy, panel_matmul, split_k_matmul
from functrace.kernels.lowering.contraction import FMA_TYPES
from functrace.kernels.lowering.expressions import SHORT_AXIS
from functrace.primitives import movement
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import (
    broadcast_to,
    move_axis,
    pad_axis,
    reshaped,
    swap_last,
    with_unit_axes,
)
from functrace.primitives.pointwise import convert, converted, mul
from functrace.primitives.reductions import sum_over

_TINY_MATMUL = 512  # multiplications in one matrix of the batch


def _as_sum(a: Array, b: Array) -> Array:
    """A matmul as a reduction, which fuses. The loop order follows the larger operand's layout."""
    rank, larger = a.ndim, a if a.size >= b.size else b
    widened = produced_by(larger, convert)
    transposed = (
        produced_by(widened.operands[0] if widened else larger, movement.transpose) is not None
    )
    # As in BLAS. A few terms are all rounded, so that a vector is orthogonal to its normal.
    fuses = a.shape[-1] > SHORT_AXIS and a.dtype in FMA_TYPES
    times = contractible_mul if fuses else mul
    if a.shape[-1] > SHORT_AXIS and transposed and larger is a:  # (k, m, n)
        terms = times(with_unit_axes(swap_last(a), [rank]), with_unit_axes(b, [rank - 1]))
        return sum_over(terms, [rank - 2])
    if a.shape[-1] > SHORT_AXIS and (transposed or larger is a):  # (m, n, k)
        terms = times(with_unit_axes(a, [rank - 1]), with_unit_axes(swap_last(b), [rank - 2]))
        return sum_over(terms, [rank])
    return sum_over(times(with_unit_axes(a, [rank]), with_unit_axes(b, [rank - 2])), [rank - 1])


def _panels(b: Array, width: int) -> Array:
    """`b` packed into contiguous panels of `width` columns. The result is an ordinary array, so
    CSE shares it between matmuls and LICM hoists it."""
    made = produced_by(b, movement.broadcast)
    source = made.operands[0] if made and made.operands[0].shape[-2:] == b.shape[-2:] else b
    count = ceil_div(b.shape[-1], width)
    whole = pad_axis(source, source.ndim - 1, 0, count * width - b.shape[-1])
    panels = move_axis(reshaped(whole, (*source.shape[:-1], count, width)), -2, -3)
    return broadcast_to(copy(panels), (*b.shape[:-2], *panels.shape[-3:]))


def _is_sum(product: Product) -> bool:
    m, n, k = product.m, product.n, product.k
    return min(m, n) == 1 or k <= SHORT_AXIS or m * n * k <= _TINY_MATMUL


def is_matmul_step(target: Target, product: Product) -> bool:
    """Whether it will be a step of the plan, rather than fuse."""
    return product.dtype in target.matmul_types and not _is_sum(product)


def lower_matmul(
    target: Target, is_invariant: Callable[[Array], bool], a: Array, b: Array, *, precision: str
) -> Array | None:
    """`is_invariant` says whether an array is invariant in an enclosing loop."""
    product, n = Product.of(a.type, b.type, precision), b.shape[-1]
    fuses = not is_matmul_step(target, product)
    if fuses and a.dtype in dtypes.HALF:
        wide = matmul(
            converted(a, dtypes.float32), converted(b, dtypes.float32), precision=precision
        )
        return converted(wide, a.dtype)
    if fuses:
        # Every row reads all of `b` again, and across its rows if it is transposed.
        is_reread = product.k <= SHORT_AXIS < n and product.m * n >= 64 * target.launch_cost
        is_across = is_reread and product.m >= n and produced_by(b, movement.transpose)
        return _as_sum(a, copy(b) if is_across else b)
    if is_invariant(b) and (width := target.panel_width(product)):
        return panel_matmul(a, _panels(b, width), n=n)
    if (parts := target.split_k(product)) == 1:
        return None
    total = sum_over(split_k_matmul(a, b, parts=parts, precision=precision), [0])
    return converted(total, a.dtype, total.weak_type)

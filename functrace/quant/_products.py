"""Matrix products with quantized weights."""

import functools
import math
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.lax._sparse_products import as_stack, multiply_in_tiles, paired_indices
from functrace.numpy import matmul
from functrace.primitives.indexed import gather
from functrace.primitives.matmul import resolve_precision
from functrace.primitives.movement import require_shapes, reshaped, swap_last
from functrace.primitives.pointwise import converted
from functrace.quant._formats import Format, dequantize, quantize
from functrace.quant._packed_matmul import packed_matmul
from functrace.transforms.autodiff.custom_rules import custom_jvp


def gather_qmm(
    x: ArrayLike,
    w: ArrayLike,
    scales: ArrayLike,
    biases: ArrayLike | None = None,
    lhs_indices: ArrayLike | None = None,
    rhs_indices: ArrayLike | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    *,
    sorted_indices: bool = False,
) -> Array:
    """`lax.gather_mm` with a stack of quantized matrices, each transposed if `transpose`.

    `lhs_indices` picks matrices of `x`, and `rhs_indices` those of `w`. The quantized matrices and
    their format are given as to `dequantize`.
    """
    x, format = as_array(x, "x"), Format.named(mode, group_size, bits)
    stored = format.stored(w, scales, biases)
    if x.dtype not in dtypes.FLOATING:
        raise TypeError(located(f"x must hold floats, not {x.dtype}."))
    if mode == "affine":
        x = converted(x, dtypes.promote((x.dtype, x.weak_type), (stored[1].dtype, False))[0])
    *batch, rows, _ = stored[0].shape
    length = format.length(stored[0])
    depth, width = (length, rows) if transpose else (rows, length)
    require_shapes(
        x.ndim >= 2 and x.shape[-1] == depth,
        f"Cannot multiply x of shape {x.shape} by {rows} x {length} weights, with {transpose=}.",
    )
    params = {"format": format, "transpose": bool(transpose), "precision": resolve_precision()}

    def multiply(stack: Array, lhs: Array, rhs: Array) -> Array:
        return packed_matmul(gather(stack, lhs), rhs, *map(as_stack, stored), **params)

    lhs, rhs, outer = paired_indices(lhs_indices, x.shape[:-2], rhs_indices, tuple(batch))
    products = multiply_in_tiles(multiply, as_stack(x), lhs, rhs, (math.prod(batch), depth, width))
    return reshaped(products, (*outer, x.shape[-2], width))


def quantized_matmul(
    x: ArrayLike,
    w: ArrayLike,
    scales: ArrayLike,
    biases: ArrayLike | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
) -> Array:
    """x @ W.T, or x @ W without `transpose`, where W is `dequantize(w, scales, biases)`.

    W is never held whole. Differentiable in `x`, and in affine scales and biases. `group_size`,
    `bits` and `mode` must be those that `quantize` was given.
    """
    x, w = as_array(x, "x"), as_array(w, "w")
    as_rows = x.ndim == 1 or x.ndim > 2 == w.ndim
    rows = reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])) if as_rows else x
    out = gather_qmm(rows, w, scales, biases, None, None, transpose, group_size, bits, mode)
    return reshaped(out, (*w.shape[:-2], *x.shape[:-1], out.shape[-1])) if as_rows else out


@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, mode: str) -> Array:
    codes, scales = quantize(reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])), mode=mode)
    return reshaped(dequantize(codes, scales, mode=mode, dtype=x.dtype), x.shape)


@_rounded.defjvp
def _straight_through(mode: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _rounded(primals[0], mode), tangents[0]


@functools.partial(custom_jvp, nondiff_argnums=(2,))
def _times_rounded(x: Array, w: Array, mode: str) -> Array:
    codes, scales = quantize(w, mode=mode)
    return quantized_matmul(x, codes, scales, mode=mode)


@_times_rounded.defjvp
def _times_straight_through(mode: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (x, w), (x_dot, w_dot) = primals, tangents
    from_weights = matmul(x, swap_last(converted(w_dot, x.dtype)))
    return _times_rounded(x, w, mode), _times_rounded(x_dot, w, mode) + from_weights


def qqmm(
    x: ArrayLike,
    w: ArrayLike,
    scales: ArrayLike | None = None,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "nvfp4",
) -> Array:
    """R(x) @ R(w).T, where R quantizes and dequantizes in a float mode.

    `w` is packed, with its `scales`, or holds floats. Derivatives treat R as the identity.
    `group_size`, `bits` and `mode` are as in `quantize`.
    """
    x, w = as_array(x, "x"), as_array(w, "w")
    if Format.named(mode, group_size, bits).mode == "affine":
        raise ValueError(located("qqmm has no affine mode.", "Use nvfp4, mxfp4 or mxfp8."))
    if (scales is None) != (w.dtype in dtypes.FLOATING):
        raise ValueError(located("qqmm needs scales with packed weights, and only with those."))
    require_shapes(x.ndim > 0, "qqmm cannot multiply a scalar.")
    if scales is None:
        return _times_rounded(_rounded(x, mode), w, mode)
    return quantized_matmul(_rounded(x, mode), w, scales, mode=mode)

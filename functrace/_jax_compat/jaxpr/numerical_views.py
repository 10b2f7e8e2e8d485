"""View rules for reductions, products, sorting, Fourier transforms and factorizations."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from functrace import lax
from functrace._jax_compat.jaxpr.call_views import shown_as
from functrace._jax_compat.jaxpr.elementwise_views import call, is_literal
from functrace._jax_compat.jaxpr.view import Call, maker, views
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.types import ArrayType, Shape
from functrace.primitives import linalg, movement, reductions, spectral
from functrace.primitives.convolution import conv, conv_kernel_gradient
from functrace.primitives.elementary import sqrt
from functrace.primitives.fft import fft
from functrace.primitives.matmul import matmul, resolve_precision
from functrace.primitives.moments import moment
from functrace.primitives.movement import Axes, inverse_permutation, permuted, reshaped
from functrace.primitives.pointwise import add, div, mul
from functrace.primitives.scaled_products import scaled_product

_REDUCTIONS = {"add": "sum", "mul": "prod"}


@views(reductions.reduce)
def _reduce(x: Array, *, op: str, axes: Axes) -> Call:
    placement = {"out_sharding": None} if op == "add" else {}
    return call(f"reduce_{_REDUCTIONS.get(op, op)}", x, axes=axes, **placement)


@views(reductions.cumulative)
def _cumulative(x: Array, *, op: str, axis: int, reverse: bool) -> Call | None:
    if op not in ("add", "mul", "max", "min"):
        return None
    return call(f"cum{_REDUCTIONS.get(op, op)}", x, axis=axis, reverse=reverse)


@views(reductions.arg_reduce)
def _arg_reduce(x: Array, *, op: str, axis: int, dtype: Any) -> Call:
    return call(f"arg{op}", x, axes=(axis,), index_dtype=dtype)


@views(scaled_product)
def _scaled_product(x: Array, *, running: bool) -> Call:
    if running:
        return call("cumprod", x, axis=x.ndim - 1, reverse=False)
    return call("reduce_prod", x, axes=(x.ndim - 1,))


@views(moment)
def _moment(divisor: Array, *parts: Array, axes: Axes, power: int, root: bool) -> Array:
    sums = [reductions.sum_over(x if power == 1 else mul(x, x), axes) for x in parts]
    total = functools.reduce(add, sums)
    mean = total if is_literal(divisor, 1) else div(total, divisor)
    return sqrt(mean) if root else mean


@views(reductions.argsort)
def _argsort(x: Array, *, axis: int, dtype: Any) -> Array:
    places = movement.positions(x.shape, axis, dtype)
    params = {"dimension": axis, "is_stable": True, "num_keys": 1}
    return call("sort", x, places, **params).emit(x.type, places.type)[1]


@views(reductions.arg_least)
def _arg_least(x: Array, *, axis: int, count: int) -> Array:
    falling = ~reductions.ordered_bits(x)
    values = falling.type.with_shape(movement.replaced(x.shape, axis, count))
    indices = ArrayType(values.shape, dtypes.int32)
    return call("top_k", falling, k=count, axis=axis).emit(values, indices)[1]


def _precision(name: str) -> Any:
    member = lax.Precision(name)
    return None if name == resolve_precision() else (member, member)


def _untransposed(x: Array) -> tuple[Array, Axes]:
    """The array that `x` is a transposition of, and which of its axes each one of `x` is."""
    made = maker(x, movement.transpose)
    return (made.operands[0], made.params["axes"]) if made else (x, tuple(range(x.ndim)))


def _as_matrices(x: Array) -> Iterator[tuple[Array, int]]:
    """Arrays that `x` is a reshaping of, each with the first of the axes that make its columns."""
    batch, sources = x.shape[:-2], [x]
    while x.size and (made := maker(sources[-1], movement.reshape)):
        sources.append(made.operands[0])
    for source in [*sources[1:], x]:
        cuts = range(len(batch), source.ndim + 1) if source.shape[: len(batch)] == batch else ()
        for cut in cuts:
            lengths = math.prod(source.shape[len(batch) : cut]), math.prod(source.shape[cut:])
            if lengths == x.shape[-2:]:
                yield source, cut


@views(matmul)
def _matmul(a: Array, b: Array, *, precision: str) -> Array:
    """The core transposes and reshapes the operands of a contraction, and this undoes that."""
    result, batch = matmul.infer(a.type, b.type, precision=precision), a.ndim - 2
    (a, i), (b, j) = next(
        ((a, i), (b, j))
        for (a, i), (b, j) in itertools.product(_as_matrices(a), _as_matrices(b))
        if a.shape[i:] == b.shape[batch:j]
    )
    shape = a.shape[:i] + b.shape[j:]
    left, of_left = _untransposed(a)
    if list(of_left[batch:i]) != sorted(of_left[batch:i]):
        left, of_left = a, tuple(range(a.ndim))
    right, of_right = _untransposed(b)
    if list(of_right[j:]) != sorted(of_right[j:]):
        right, of_right = b, tuple(range(b.ndim))
    numbers = (of_left[i:], of_right[batch:j]), (of_left[:batch], of_right[:batch])
    params = {"precision": _precision(precision), "preferred_element_type": result.dtype}
    product = call(
        "dot_general", left, right, dimension_numbers=numbers, **params, out_sharding=None
    )
    return reshaped(product.emit(result.with_shape(shape)), result.shape)


def _convolution(x: Array, w: Array, specs: Any, precision: str, **given: Any) -> Call:
    params = {"lhs_dilation": (1,) * (x.ndim - 2), "feature_group_count": 1, "batch_group_count": 1}
    params |= {"dimension_numbers": lax.ConvDimensionNumbers(*specs), **given}
    rest = {
        "precision": _precision(precision),
        "preferred_element_type": None,
        "out_sharding": None,
    }
    return call("conv_general_dilated", x, w, **params, **rest)


@views(conv)
def _conv(
    x: Array, w: Array, *, strides: Axes, dilations: Axes, groups: int, precision: str
) -> Call:
    rank = len(strides)
    padding = ((0, 0, 0),) * (rank + 2)
    if (made := maker(x, movement.pad)) and not any(sum(made.params["padding"][:: rank + 1], ())):
        (x,), padding = made.operands, made.params["padding"]
    (x, of_x), (w, of_w) = _untransposed(x), _untransposed(w)
    channels_last = 0, rank + 1, *range(1, rank + 1)
    specs = tuple(of_x[i] for i in channels_last), (of_w[-1], of_w[-2], *of_w[:-2]), channels_last
    return _convolution(
        *(x, w, specs, precision),
        window_strides=strides,
        padding=tuple(widths[:2] for widths in padding[1:-1]),
        lhs_dilation=tuple(widths[2] + 1 for widths in padding[1:-1]),
        rhs_dilation=dilations,
        feature_group_count=groups,
    )


@views(conv_kernel_gradient)
def _kernel_gradient(*operands: Array, **params: Any) -> Call | None:
    """It is a convolution over the batch, of the input with the cotangent as its kernel."""
    window: Shape = params["window"]
    strides, dilations, rank = params["strides"], params["dilations"], len(window)

    def convolved(x: Array, y: Array) -> Array:
        swapped = rank + 1, 0, *range(1, rank + 1)
        sides = zip(x.shape[1:], y.shape[1:], window, strides, dilations)
        unread = [n - 1 - (places - 1) * s - (taps - 1) * d for n, places, taps, s, d in sides]
        return _convolution(
            *(x, y, (swapped, swapped, (rank, rank + 1, *range(rank))), params["precision"]),
            window_strides=dilations,
            padding=tuple((0, -count) for count in unread),
            rhs_dilation=strides,
            batch_group_count=params["groups"],
        ).emit(conv_kernel_gradient.infer(x.type, y.type, **params))

    return shown_as(Call(conv_kernel_gradient, *operands, **params), convolved)


@views(fft)
def _fft(x: Array, *, kind: str, axes: Axes, length: int, norm: str) -> Array:
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    lengths = (*(x.shape[axis] for axis in axes[:-1]), length)
    type = fft.infer(x.type, kind=kind, axes=axes, length=length, norm=norm)
    params = {"fft_type": lax.FftType[kind.upper()], "fft_lengths": lengths}
    moved = type.with_shape([type.shape[axis] for axis in order])
    y = permuted(call("fft", permuted(x, order), **params).emit(moved), inverse_permutation(order))
    power = {"ortho": 0.5, "forward": 1}.get(norm, 0) * (1 if kind[0] == "i" else -1)
    return y * float(math.prod(lengths)) ** power if power and y.size else y


views(linalg.cholesky)(lambda a: call("cholesky", a))
views(linalg.lu)(lambda a: call("lu", a))
views(linalg.qr)(
    lambda a, *, full: call("qr", a, pivoting=False, full_matrices=full, use_magma=None)
)
views(spectral.schur)(
    lambda a: call(
        "schur", a, compute_schur_vectors=True, sort_eig_vals=False, select_callable=None
    )
)
_WHOLE_SPECTRUM = {"subset_by_index": None, "algorithm": None}


@views(linalg.triangular_solve)
def _triangular_solve(a: Array, b: Array, *, transposed: bool, **triangle: bool) -> Call:
    params = {"left_side": True, "transpose_a": transposed, "conjugate_a": False}
    return call("triangular_solve", a, b, **params, **triangle)


@views(spectral.svd)
def _svd(a: Array, *, vectors: bool, full: bool) -> Call:
    return call("svd", a, full_matrices=full, compute_uv=vectors, **_WHOLE_SPECTRUM)


@views(spectral.eig)
def _eig(a: Array, *, left: bool, right: bool) -> Call:
    sides = {"compute_left_eigenvectors": left, "compute_right_eigenvectors": right}
    return call("eig", a, **sides, enable_eigvec_derivs=False, implementation=None)


@views(spectral.eigh)
def _eigh(a: Array, *, vectors: bool) -> Any:
    if not vectors:  # JAX's always finds them
        return shown_as(
            Call(spectral.eigh, a, vectors=False), lambda a: spectral.eigh(a, vectors=True)[:1]
        )
    types = spectral.eigh.infer(a.type, vectors=True)[::-1]
    return call("eigh", a, lower=True, sort_eigenvalues=True, **_WHOLE_SPECTRUM).emit(*types)[::-1]

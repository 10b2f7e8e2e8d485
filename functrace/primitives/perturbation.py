"""The division by the gaps between eigenvalues, on which the derivatives of eigenvectors rest.

Where two values tie, their vectors can turn into each other at any rate. A function that cannot
tell still has a derivative, to which that pair adds nothing. For any other function the first-order
changes of the values and vectors do not hold the answer, so the pair gives NaN or infinity.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from functrace.core.array import Array
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType
from functrace.primitives import pointwise as ops
from functrace.primitives.composites import impl_from
from functrace.primitives.matrices import adjoint, as_column, as_row, grid, masked
from functrace.primitives.movement import batch_all, or_zeros
from functrace.primitives.operators import where
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import reduced_keepdims

_ROUNDINGS = 32  # the error of a factorization, or of a product with its vectors


def _gaps(values: Array, like: Array) -> Array:
    return converted(as_row(values) - as_column(values), like.dtype)


def _noise(x: Array) -> Array:
    axes = [x.ndim - 2, x.ndim - 1]
    largest = reduced_keepdims(abs(x), "max", axes)
    return largest * (_ROUNDINGS * float(np.finfo(x.dtype).eps))


def _over_gaps(
    values: Array, rates: Array, x: Array, *, hermitian: bool, transposed: bool
) -> list[Array]:
    gaps = _gaps(values, x)
    if transposed:  # the function reads neither value, and is the same when the pair turns
        unread = (as_row(rates) == 0) & (as_column(rates) == 0)
        idle = unread & (abs(x - adjoint(x) if hermitian else x) <= _noise(x))
    else:
        idle = x == 0
    skipped = ops.eq(*grid(x.shape)) | idle & (abs(gaps) <= _noise(as_row(values)))
    return [rates, masked(~skipped, x / where(skipped, 1, gaps))]


def _jvp(
    tangents: list[Any], results: list[Array], values: Array, rates: Array, x: Array, **form: bool
) -> list[Array]:
    change = tangents[2]
    if tangents[0] is not None:
        drift = results[1] * -_gaps(tangents[0], x)
        change = drift if change is None else change + drift
    return over_gaps(values, or_zeros(tangents[1], rates.type), or_zeros(change, x.type), **form)


def _transpose(
    cotangents: list[Any], values: Array, *linear: Any, hermitian: bool, transposed: bool
) -> list[Array | None]:
    if cotangents[1] is not None:
        rates = or_zeros(cotangents[0], linear[0].type)
        form = {"hermitian": hermitian, "transposed": not transposed}
        cotangents = over_gaps(values, rates, cotangents[1], **form)
    return [None, *(t if isinstance(x, Linear) else None for t, x in zip(cotangents, linear))]


def _batch(batched: Sequence[bool], *operands: Array, **form: bool) -> list[Array]:
    return over_gaps(*batch_all(batched, operands), **form)


# Gives `rates`, the tangent of the values, unchanged; and x[i, j] / (values[j] - values[i]) with a
# diagonal of zeros. The rates pass through so that the transposed form sees their cotangent.
over_gaps: Primitive = Primitive(
    "over_gaps",
    infer=lambda values, *linear, **form: [ArrayType(x.shape, x.dtype) for x in linear],
    impl=impl_from(_over_gaps),
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    decompose=_over_gaps,
    multiple_results=True,
)

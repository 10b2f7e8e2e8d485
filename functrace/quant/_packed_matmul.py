"""The primitive behind the quantized products.

    out[t] = x[t] @ W[owners[t]], or the same with W transposed

W is a stack of matrices, stored as codes, scales and perhaps biases. It is decoded element by
element inside a fused sum, or one band of rows at a time, and never whole. An owner out of range
gives zeros. The transpose in `x` is the same primitive, so the backward pass is as frugal.
"""

from collections.abc import Callable, Sequence
from typing import Any

from functrace import lax
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType, ceil_div
from functrace.lax._sparse_products import FEW_ROWS
from functrace.primitives.barrier import barrier
from functrace.primitives.block_products import batch_indices, merge_batch
from functrace.primitives.composites import impl_from
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import contract
from functrace.primitives.movement import (
    batch_all,
    batch_size,
    broadcast_to,
    full,
    move_axis,
    or_zeros,
    pad_axis,
    positions,
    reshaped,
    slice_axis,
    stacked,
    swap_last,
    zeros,
)
from functrace.primitives.platforms import runs_on
from functrace.primitives.pointwise import converted, require_known
from functrace.primitives.reductions import sum_over
from functrace.quant._formats import Format

_MAX_BAND = 2**20  # elements
_MIN_BANDS = 8
_MIN_ROWS_IN_BAND = 32


def _packed_type(
    x: ArrayType, owners: ArrayType, *stored: ArrayType, format: Format, transpose: bool, **_: Any
) -> ArrayType:
    width = stored[0].shape[1] if transpose else format.length(stored[0])
    return ArrayType((*x.shape[:2], width), x.dtype)


class _Bands:
    """The rows of one matrix of the stack, cut into equal bands. The last may overhang."""

    def __init__(self, codes: Array, format: Format) -> None:
        self.rows, self.length = codes.shape[1], format.length(codes)
        most = min(_MAX_BAND // self.length, ceil_div(self.rows, _MIN_BANDS))
        self.height = min(max(most, _MIN_ROWS_IN_BAND), self.rows)
        self.count = ceil_div(self.rows, self.height)
        self.numbers = positions((self.count,), 0)

    def read(self, stack: Array, owner: Array, band: Array) -> Array:
        rows = band * self.height + positions((self.height,), 0)
        return gather(stack, broadcast_to(owner, rows.shape), rows)

    def split(self, x: Array) -> Array:
        """[m, rows] becomes [bands, m, height]."""
        x = pad_axis(x, 1, 0, self.count * self.height - self.rows)
        return move_axis(reshaped(x, (len(x), self.count, self.height)), 1, 0)

    def join(self, parts: Array) -> Array:
        """Undo `split`."""
        joined = reshaped(move_axis(parts, 0, 1), (parts.shape[1], self.count * self.height))
        return slice_axis(joined, 1, 0, self.rows)


def _for_each_owner(
    function: Callable[..., Array], result: ArrayType, choices: int, owners: Array, *stacks: Array
) -> Array:
    def one(operands: Sequence[Array]) -> Array:
        exists = (operands[0] >= 0) & (operands[0] < choices)
        return lax.cond(exists, function, lambda *_: zeros(result), *operands)

    return lax.map(one, (owners, *stacks))


def _product_by_bands(
    x: Array, owners: Array, *stored: Array, format: Format, transpose: bool, precision: str
) -> Array:
    result = _packed_type(
        x.type, owners.type, *(a.type for a in stored), format=format, transpose=transpose
    )
    if not (x.size and result.size):
        return zeros(result)
    bands, dtype = _Bands(stored[0], format), dtypes.widened(x.dtype)
    item = ArrayType(result.shape[1:], dtype)

    def product(owner: Array, rows: Array) -> Array:
        def times_band(left: Array, band: Array) -> Array:
            values = format.values([bands.read(stack, owner, band) for stack in stored], dtype)
            weights = reshaped(values, (bands.height, bands.length))
            return contract(left, weights, ([1], [int(transpose)]), precision=precision)

        if transpose:
            return bands.join(lax.map(lambda band: times_band(rows, band), bands.numbers))
        step = lambda total, pair: (total + times_band(*pair), None)
        return lax.scan(step, zeros(item), (bands.split(rows), bands.numbers))[0]

    products = _for_each_owner(product, item, len(stored[0]), owners, converted(x, dtype))
    return converted(products, x.dtype)


def _compiled_product(
    x: Array, owners: Array, *stored: Array, format: Format, transpose: bool, precision: str
) -> Array:
    count, height, _ = x.shape
    if height > FEW_ROWS:
        params: dict[str, Any] = {"format": format, "transpose": transpose, "precision": precision}
        return _product_by_bands(x, owners, *stored, **params)
    dtype = dtypes.widened(x.dtype)

    def decoded() -> Array:
        # Each row decodes the weights for itself: shared ones would have to be stored.
        each = broadcast_to(reshaped(owners, (count, 1)), (count, height))
        return format.values([gather(stack, each) for stack in stored], dtype)

    def by_groups(rows: Array) -> Array:
        weights = decoded()
        return sum_over(reshaped(rows, (count, height, 1, *weights.shape[3:])) * weights, [3, 4, 5])

    def by_words(rows: Array) -> Array:
        """With a SIMD lane for each word of a group, and the rows stored in that order."""
        weights = swap_last(decoded())
        rows = reshaped(rows, (count, height, 1, weights.shape[3], *weights.shape[:3:-1]))
        (rows,) = barrier(swap_last(rows))
        return sum_over(sum_over(sum_over(rows * weights, [4]), [3]), [3])

    if transpose:
        sums = lax.cond(runs_on(name="cpu"), by_words, by_groups, converted(x, dtype))
    else:
        sums = sum_over(reshaped(converted(x, dtype), (*x.shape, 1, 1, 1)) * decoded(), [2])
        sums = reshaped(sums, (count, height, format.length(stored[0])))
    return converted(sums, x.dtype)


def _packed_jvp(
    tangents: list[Any], out: Array, x: Array, owners: Array, *stored: Array, **params: Any
) -> Array:
    x_dot, _, _, *factor_dots = tangents
    terms = [] if x_dot is None else [packed_matmul(x_dot, owners, *stored, **params)]
    if any(dot is not None for dot in factor_dots):  # W is linear in affine scales and biases
        dots = [or_zeros(dot, factor.type) for dot, factor in zip(factor_dots, stored[1:])]
        terms.append(packed_matmul(x, owners, stored[0], *dots, **params))
    return sum(terms[1:], terms[0])


def _factor_cotangents(
    left: Array, right: Array, owners: Array, codes: Array, format: Format, precision: str
) -> Array:
    """[matrices, scale or bias, groups, rows], where the cotangent of W is left.T @ right."""
    dtype, groups = dtypes.widened(left.dtype), format.length(codes) // format.group_size
    item = ArrayType((2 * groups, codes.shape[1]), dtype)
    totals = full((len(codes), *item.shape), 0, dtype)
    if left.size and right.size:
        bands = _Bands(codes, format)

        def for_owner(owner: Array, left: Array, right: Array) -> Array:
            def for_band(pair: tuple[Array, Array]) -> Array:
                levels = converted(format.levels(bands.read(codes, owner, pair[1])), dtype)
                pull = reshaped(
                    contract(pair[0], right, ([0], [0]), precision=precision), levels.shape
                )
                sums = stacked([sum_over(terms, [2, 3]) for terms in (pull * levels, pull)])
                return merge_batch(move_axis(sums, 1, 2))

            return bands.join(lax.map(for_band, (bands.split(left), bands.numbers)))

        wide = converted(left, dtype), converted(right, dtype)
        shares = _for_each_owner(for_owner, item, len(codes), owners, *wide)
        totals = scatter(totals, shares, owners, combine="add", unique=False)
    return reshaped(totals, (len(codes), 2, groups, codes.shape[1]))


def _packed_transpose(
    t: Array, x: Any, owners: Array, codes: Array, *factors: Any, transpose: bool, **params: Any
) -> list[Array | None]:
    if isinstance(x, Linear):
        require_known("quantized_matmul", *factors)
        pulled = packed_matmul(t, owners, codes, *factors, transpose=not transpose, **params)
        return [pulled, None, None, *[None] * len(factors)]
    left, right = (t, x) if transpose else (x, t)
    both = lax.unstack(move_axis(_factor_cotangents(left, right, owners, codes, **params), 2, 3), 1)
    pulls = [
        converted(a, f.type.dtype) if isinstance(f, Linear) else None for a, f in zip(both, factors)
    ]
    return [None, None, None, *pulls]


def _packed_batch(
    batched: Sequence[bool], x: Array, owners: Array, *stored: Array, **params: Any
) -> Array:
    size, (count, height, depth) = batch_size(batched, (x, owners, *stored)), x.shape[-3:]
    if not any(batched[1:]):  # more rows for the same weights
        rows = reshaped(move_axis(x, 0, 1), (count, size * height, depth))
        out = packed_matmul(rows, owners, *stored, **params)
        return move_axis(reshaped(out, (count, size, height, out.shape[2])), 1, 0)
    owners = batch_indices(owners, size, stored[0].shape[-3], merged=any(batched[2:]))
    if any(batched[2:]):
        stored = tuple(map(merge_batch, batch_all(batched[2:], stored)))
    rows = merge_batch(broadcast_to(x, (size, count, height, depth)))
    out = packed_matmul(rows, owners, *stored, **params)
    return reshaped(out, (size, count, *out.shape[1:]))


# packed_matmul(x, owners, codes, scales[, biases], format=, transpose=, precision=)
packed_matmul: Primitive = Primitive(
    "packed_matmul",
    infer=_packed_type,
    impl=impl_from(_product_by_bands),
    jvp=_packed_jvp,
    transpose=_packed_transpose,
    batch=_packed_batch,
    decompose=_compiled_product,
)

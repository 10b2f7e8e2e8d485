"""Masked, gathered and segmented matrix products. Each skips the work that it does not need."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import located
from functrace.core.types import Shape, broadcast_shapes, ceil_div
from functrace.lax._arguments import integer_array
from functrace.lax._products import PrecisionLike, in_preferred_type
from functrace.lax._slicing import clamped
from functrace.numpy._indexing import signed_index
from functrace.primitives.block_products import block_products
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import contract, resolve_precision
from functrace.primitives.movement import (
    broadcast_to,
    full,
    move_axis,
    padded,
    positions,
    require_shapes,
    reshaped,
    slice_axis,
    stacked,
    swap_last,
    with_unit_axes,
)
from functrace.primitives.operators import cast, promote
from functrace.primitives.pointwise import converted, like, maximum, minimum, select
from functrace.primitives.reductions import cumulative, sum_over

__all__ = ["block_masked_mm", "gather_mm", "ragged_dot", "segmented_mm"]

# Products with up to this many rows are bound by memory, and run as a fused multiply-and-sum.
FEW_ROWS = 4
_TALLEST_TILE = 256
_MIN_SHARED_MATRIX = 1024


def _matrices(name: str, a: ArrayLike, b: ArrayLike) -> tuple[Array, Array]:
    a, b = promote(a, b)
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == b.shape[-2]
    require_shapes(fits, f"lax.{name} cannot multiply shapes {a.shape} and {b.shape}.")
    return a, b


def as_stack(x: Array) -> Array:
    """`x` with all its axes but the last two merged into one."""
    return reshaped(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def _numbered(shape: Shape) -> Array:
    return reshaped(positions((math.prod(shape),), 0), shape)


def _flat(x: Array, shape: Shape) -> Array:
    return reshaped(broadcast_to(x, shape), (math.prod(shape),))


def _blocks(x: Array, size: int) -> Array:
    """[..., rows, columns] becomes [..., block row, block column, size, size], padded with 0."""
    *batch, rows, columns = x.shape
    x = padded(x, [(0, 0, 0)] * len(batch) + [(0, -rows % size, 0), (0, -columns % size, 0)])
    x = reshaped(x, (*batch, x.shape[-2] // size, size, x.shape[-1] // size, size))
    return move_axis(x, -2, -3)


def _block_mask(mask: ArrayLike | None, name: str, grid: Shape, dtype: Any) -> tuple[Array, Any]:
    """Which blocks are needed, and the factors on them if the mask is not boolean."""
    mask = full(grid, True, dtypes.bool_) if mask is None else as_array(mask, name)
    problem = f"{name} has shape {mask.shape}, but needs one entry for each of {grid} blocks."
    require_shapes(mask.shape[-2:] == grid, problem)
    if mask.dtype == dtypes.bool_:
        return mask, None
    # A zero factor still has a derivative, so its block cannot be skipped.
    return full(mask.shape, True, dtypes.bool_), reshaped(cast(mask, dtype), (*mask.shape, 1, 1))


def block_masked_mm(
    a: ArrayLike,
    b: ArrayLike,
    block_size: int = 64,
    mask_out: ArrayLike | None = None,
    mask_lhs: ArrayLike | None = None,
    mask_rhs: ArrayLike | None = None,
) -> Array:
    """mask_out * ((mask_lhs * a) @ (mask_rhs * b)), where a mask entry covers a square block.

    A float mask scales its blocks. No product is computed with, or for, a block marked False. A
    block has `block_size` rows and columns.
    """
    a, b = _matrices("block_masked_mm", a, b)
    if block_size < 1:
        raise ValueError(located(f"block_size must be at least 1, not {block_size}."))
    height, width, operands, needs = a.shape[-2], b.shape[-1], [], []
    for x, mask, name in ((a, mask_lhs, "mask_lhs"), (b, mask_rhs, "mask_rhs")):
        blocks = _blocks(x, block_size)
        needed, factors = _block_mask(mask, name, blocks.shape[-4:-2], x.dtype)
        operands.append(blocks if factors is None else blocks * factors)
        needs.append(needed)
    (rows, depth), columns = operands[0].shape[-4:-2], operands[1].shape[-3]
    wanted, factors = _block_mask(mask_out, "mask_out", (rows, columns), a.dtype)
    batches = (x.shape[:-2] for x in (a, b, wanted, *needs))
    batch = broadcast_shapes(*batches, name="block_masked_mm")
    # One task for each (*batch, row, inner, column): each array lacks one of the last three axes.
    numbers = [_numbered(x.shape[:-2]) for x in operands] + [_numbered((*batch, rows, columns))]
    indices = []
    for number, needed, lacking in zip(numbers, (*needs, wanted), (0, 2, 1)):
        index = select(needed, number, like(number, -1))
        index = with_unit_axes(index, [index.ndim - lacking])
        indices.append(_flat(index, (*batch, rows, depth, columns)))
    params = {"count": numbers[2].size, "precision": resolve_precision()}
    out = block_products(*map(as_stack, operands), *indices, **params)
    out = reshaped(out, (*batch, rows, columns, block_size, block_size))
    out = move_axis(out if factors is None else out * factors, -2, -3)
    out = reshaped(out, (*batch, rows * block_size, columns * block_size))
    return slice_axis(slice_axis(out, out.ndim - 2, 0, height), out.ndim - 1, 0, width)


def _chosen(indices: ArrayLike | None, batch: Shape, name: str) -> Array:
    """Positions in a stack. As in indexing, negative ones wrap round and the rest are clamped."""
    if indices is None:
        return _numbered(batch)
    count = math.prod(batch)
    index = signed_index(integer_array(indices, name), count)
    return converted(clamped(select(index < 0, index + count, index), count - 1), dtypes.int32)


def paired_indices(
    lhs_indices: ArrayLike | None, a_batch: Shape, rhs_indices: ArrayLike | None, b_batch: Shape
) -> tuple[Array, Array, Shape]:
    """The two index vectors of a gathered product, and the batch shape that they came from."""
    lhs, rhs = (
        _chosen(lhs_indices, a_batch, "lhs_indices"),
        _chosen(rhs_indices, b_batch, "rhs_indices"),
    )
    batch = broadcast_shapes(lhs.shape, rhs.shape, name="A gathered product")
    return _flat(lhs, batch), _flat(rhs, batch), batch


def multiply_in_tiles(
    multiply: Callable[[Array, Array, Array], Array],
    a: Array,
    lhs: Array,
    rhs: Array,
    b_shape: Sequence[int],
) -> Array:
    """`multiply(a, lhs, rhs)`, which is the stack of a[lhs[t]] @ b[rhs[t]].

    Short matrices that meet the same one of `b` are first piled into tiles, so that it is read
    once for a tile. Tiles that are left over get an index of `b` that is out of range.
    """
    (_, height, depth), (choices, _, width) = a.shape, b_shape
    if not (a.size and choices) or depth * width < max(choices, _MIN_SHARED_MATRIX):
        return multiply(a, lhs, rhs)
    # Tiles of half the mean share leave a quarter of the rows idle, on average.
    size = min(ceil_div(rhs.size, 2 * choices), _TALLEST_TILE // height)
    if size * height <= FEW_ROWS or size <= 1:
        return multiply(a, lhs, rhs)
    tiles = rhs.size // size + choices
    picks = converted(rhs == positions((choices, 1), 0), dtypes.int32)
    tile_counts = (sum_over(picks, [1]) + (size - 1)) // size
    ends = cumulative(tile_counts, op="add", axis=0, reverse=False)
    firsts = reshaped((ends - tile_counts) * size, (choices, 1))
    slots = sum_over(picks * (firsts + cumulative(picks, op="add", axis=1, reverse=False)), [0]) - 1
    owners = sum_over(converted(positions((tiles, 1), 0) >= ends, dtypes.int32), [1])
    sources = scatter(
        full((tiles * size,), -1, dtypes.int32), lhs, slots, combine="set", unique=True
    )
    piles = reshaped(gather(a, sources), (tiles, size * height, depth))
    products = multiply(piles, positions((tiles,), 0), owners)
    return gather(reshaped(products, (tiles * size, height, width)), slots)


def _gathered(a: Array, b: Array, lhs: Array, rhs: Array, precision: PrecisionLike) -> Array:
    def multiply(a: Array, lhs: Array, rhs: Array) -> Array:
        if a.shape[1] > FEW_ROWS:
            params = {"count": rhs.size, "precision": resolve_precision(precision)}
            return block_products(a, b, lhs, rhs, positions(rhs.shape, 0), **params)
        dtype = dtypes.widened(a.dtype)
        rows, matrices = with_unit_axes(gather(a, lhs), [3]), with_unit_axes(gather(b, rhs), [1])
        return converted(
            sum_over(converted(rows, dtype) * converted(matrices, dtype), [2]), a.dtype
        )

    return multiply_in_tiles(multiply, a, lhs, rhs, b.shape)


def gather_mm(
    a: ArrayLike,
    b: ArrayLike,
    lhs_indices: ArrayLike | None = None,
    rhs_indices: ArrayLike | None = None,
    *,
    sorted_indices: bool = False,
) -> Array:
    """a.reshape(-1, M, K)[lhs_indices] @ b.reshape(-1, K, N)[rhs_indices].

    The indices broadcast, and give the batch shape. A missing one counts through its operand's
    batch. `sorted_indices` is a hint that is not needed: any order is as fast.
    """
    a, b = _matrices("gather_mm", a, b)
    lhs, rhs, batch = paired_indices(lhs_indices, a.shape[:-2], rhs_indices, b.shape[:-2])
    products = _gathered(as_stack(a), as_stack(b), lhs, rhs, None)
    return reshaped(products, (*batch, a.shape[-2], b.shape[-1]))


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: Any = None,
) -> Array:
    """The next `group_sizes[i]` rows of `lhs` times `rhs[i]`, for each i. Other rows give zero."""
    sizes = converted(integer_array(group_sizes, "group_sizes"), dtypes.int32)

    def product(a: Array, b: Array) -> Array:
        require_shapes(
            a.ndim == 2 and b.ndim == 3 and b.shape[:2] == (*sizes.shape, a.shape[1]),
            f"ragged_dot needs shapes (m, k), (g, k, n) and (g,), not {a.shape}, {b.shape} and "
            f"{sizes.shape}.",
        )
        rows, ends = positions((len(a),), 0), cumulative(sizes, op="add", axis=0, reverse=False)
        owners = sum_over(converted(with_unit_axes(rows, [1]) >= ends, dtypes.int32), [1])
        rows = select(owners < len(b), rows, like(rows, -1))
        products = _gathered(with_unit_axes(a, [1]), b, rows, owners, precision)
        return reshaped(products, (len(a), b.shape[2]))

    return in_preferred_type(product, lhs, rhs, preferred_element_type)


def segmented_mm(a: ArrayLike, b: ArrayLike, segments: ArrayLike) -> Array:
    """a[:, i:j] @ b[i:j] for each pair [i, j] along the last axis of `segments`.

    Ranges may overlap, and are clipped to the operands. An empty one gives zeros.
    """
    (a, b), pairs = _matrices("segmented_mm", a, b), integer_array(segments, "segments")
    require_shapes(
        a.ndim == b.ndim == 2 and pairs.shape[-1:] == (2,),
        f"segmented_mm needs shapes (m, k), (k, n) and (..., 2), not {a.shape}, {b.shape} and "
        f"{pairs.shape}.",
    )
    (height, depth), width, count = a.shape, b.shape[1], pairs.size // 2
    bounds = converted(clamped(signed_index(pairs, depth), depth), dtypes.int32)
    start, stop = (slice_axis(reshaped(bounds, (count, 2)), 1, i, i + 1) for i in (0, 1))
    # A range is some whole blocks, which need no mask, and less than a block at either end.
    size = min(max(depth // (4 * max(count, 1)), 8), _TALLEST_TILE)
    blocks, first, last = depth // size, (start + (size - 1)) // size, stop // size
    block = positions((count, blocks), 1)
    index = _flat(select((first <= block) & (block < last), block, like(block, -1)), block.shape)
    dtype = dtypes.widened(a.dtype)
    columns, rows = converted(swap_last(a), dtype), converted(b, dtype)
    left, right = (
        reshaped(slice_axis(x, 0, 0, blocks * size), (blocks, size, x.shape[1]))
        for x in (columns, rows)
    )
    out, precision = _flat(positions(block.shape, 0), block.shape), resolve_precision()
    middle = block_products(
        swap_last(left), right, index, index, out, count=count, precision=precision
    )
    offsets, head_end = positions((size,), 0), minimum(first * size, stop)
    ends = ((start + offsets, head_end), (maximum(last * size, head_end) + offsets, stop))
    edges = stacked([select(place < end, place, like(place, -1)) for place, end in ends], 1)
    rims = contract(gather(columns, edges), gather(rows, edges), ([1, 2], [1, 2]), ([0], [0]))
    return reshaped(converted(middle + rims, a.dtype), (*pairs.shape[:-1], height, width))

"""Reductions over segments: groups of rows that share an integer label."""

import operator
from collections.abc import Callable

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.constraints import taking_out_sharding
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.dimensions import as_dimension
from functrace.core.errors import located
from functrace.core.types import ceil_div
from functrace.lax._arguments import integer_array
from functrace.lax._indexed import GatherScatterMode, Mode
from functrace.lax._slicing import clamped
from functrace.numpy._docstrings import extend_doc
from functrace.numpy._indexing import signed_index
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast_to, full, positions, require_shapes
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import identity
from functrace.primitives.scaled_products import reduced_in_range

__all__ = ["segment_max", "segment_min", "segment_prod", "segment_sum"]


def _segment_count(ids: Array, num_segments: int | None) -> int:
    if num_segments is None:
        labels = ids.host_value("A segment reduction without num_segments")
        return int(labels.max()) + 1 if labels.size and labels.max() >= 0 else 0
    if as_dimension(num_segments) < 0:
        raise ValueError(located(f"num_segments must not be negative, but is {num_segments}."))
    return as_dimension(num_segments)


def _combine(
    op: str, rows: Array, ids: Array, count: int, unique: bool, bucket_size: int | None
) -> Array:
    if rows.dtype == dtypes.bool_:
        votes, op = converted(rows, dtypes.uint32), "max" if op in ("add", "max") else "min"
        return _combine(op, votes, ids, count, unique, bucket_size) != 0
    shape, indices = (count, *rows.shape[ids.ndim :]), [ids]
    if bucket_size is not None:
        shape = (ceil_div(len(ids), bucket_size), *shape)
        indices.insert(0, positions(ids.shape, 0) // bucket_size)
    blank = full(shape, identity(op, rows.dtype), rows.dtype)
    totals = scatter(blank, rows, *indices, combine=op, unique=unique)
    return totals if bucket_size is None else reduced_in_range(totals, op, [0])


def _segment_reduction(name: str, op: str, meaning: str, empty: str) -> Callable[..., Array]:
    def apply(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Mode = None,
    ) -> Array:
        rows, ids = as_array(data, "data"), integer_array(segment_ids, "segment_ids")
        require_shapes(
            rows.shape[:1] in ((), (1,), ids.shape[-1:]),
            f"{name} got segment_ids of shape {ids.shape} for data of shape {rows.shape}.",
            "Give one label for each row.",
        )
        if bucket_size is not None and operator.index(bucket_size) < 1:
            raise ValueError(located(f"bucket_size must be positive, but is {bucket_size}."))
        count, unique = _segment_count(ids, num_segments), bool(unique_indices)
        if GatherScatterMode.from_any(mode) is GatherScatterMode.CLIP:
            ids, unique = clamped(signed_index(ids, count), count - 1), False
        rows = broadcast_to(rows, ids.shape + rows.shape[1:])
        return _combine(op, rows, ids, count, unique, bucket_size)

    apply.__name__ = apply.__qualname__ = name
    apply.__doc__ = f"""Row i of the result is the {meaning} of the rows of `data` labelled i.

    An empty segment gives {empty}. Labels out of range are dropped, unless `mode` is "clip".
    `num_segments` must be static under jit. `bucket_size` combines that many rows at a time.
    """
    return taking_out_sharding(apply)


segment_sum = _segment_reduction("segment_sum", "add", "sum", "0")
segment_prod = _segment_reduction("segment_prod", "mul", "product", "1")
segment_max = _segment_reduction("segment_max", "max", "maximum", "the type's least value")
segment_min = _segment_reduction("segment_min", "min", "minimum", "the type's greatest value")
extend_doc(
    segment_sum,
    """>>> ft.ops.segment_sum(jnp.array([1, 2, 4]), jnp.array([2, 0, 2]), num_segments=3)
    Array([2, 0, 5], dtype=int32)
    """,
)

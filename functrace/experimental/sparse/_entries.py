"""Reading, writing and matching the entries of BCOO arrays.

A coordinate is an array of shape (*batch, nse): each entry's position along one axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import functrace.numpy as jnp
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dtypes import DType
from functrace.core.errors import TracedValueError, located
from functrace.core.types import Shape
from functrace.experimental.sparse._arrays import BCOO, JAXSparse
from functrace.numpy._indexing import in_range, signed_index
from functrace.primitives.indexed import gather, in_bounds, scatter
from functrace.primitives.movement import broadcast_to, full, positions, reshaped
from functrace.primitives.pointwise import converted, like, select

Function = TypeVar("Function", bound=Callable[..., Any])


def require_bcoo(*arrays: Any) -> None:
    for x in arrays:
        if not isinstance(x, BCOO):
            raise TypeError(located(f"Expected a BCOO array, not {type(x).__name__}."))


def with_device_arrays(x: Any) -> Any:
    """A sparse array, or a list of them, whose parts may be NumPy's, as after `device_get`."""
    if isinstance(x, list) or type(x) is tuple:
        return type(x)(map(with_device_arrays, x))
    if not isinstance(x, JAXSparse):
        return x
    arrays, static = x.tree_flatten()
    return x.tree_unflatten(static, [y if isinstance(y, Array) else jnp.asarray(y) for y in arrays])


def takes_sparse(function: Function) -> Function:
    """Applies `with_device_arrays` to a public function's arguments."""

    @functools.wraps(function)
    def apply(*args: Any, **kwargs: Any) -> Any:
        named = {name: with_device_arrays(x) for name, x in kwargs.items()}
        return function(*with_device_arrays(args), **named)

    return apply  # type: ignore[return-value]


def index_type(largest: int, least: DType = dtypes.int32) -> DType:
    """The type `least`, or a wider one if that cannot hold `largest`."""
    for dtype in least, dtypes.int32, dtypes.int64:
        if not isinstance(largest, int) or largest <= dtypes.limits(dtype)[1]:
            return dtype
    raise OverflowError(located(f"{largest} positions are too many to number in 64 bits."))


def coordinates(mat: BCOO) -> tuple[list[Array], Array]:
    """The sparse coordinates, and which entries are not padding.

    Negative positions have been counted from the end. Padding is out of range in every coordinate.
    """
    require_bcoo(mat)
    found = [
        in_range(signed_index(mat.indices[..., axis], length), length, wrap=True, clip=False)
        for axis, length in enumerate(mat.sparse_shape)
    ]
    if not found:
        return [], full(mat.indices.shape[:-1], True, dtypes.bool_)
    valid = in_bounds(found, mat.sparse_shape)
    return [select(valid, x, like(x, -1)) for x in found], valid


def batch_coordinates(entries: Shape) -> list[Array]:
    return [positions(entries, axis) for axis in range(len(entries) - 1)]


def masked(values: Array, keep: Array) -> Array:
    """Zeros in place of the entries that are not to be kept."""
    keep = reshaped(keep, (*keep.shape, *[1] * (values.ndim - keep.ndim)))
    return select(keep, values, like(values, 0))


def assembled(
    data: Array,
    places: Sequence[Array],
    valid: Array,
    lengths: Sequence[int],
    index_dtype: Any,
    *,
    is_sorted: bool = False,
    unique: bool = False,
) -> BCOO:
    """The array with these sparse coordinates and lengths. Entries not `valid` become padding."""
    dtype = dtypes.resolve(index_dtype)
    for length in lengths:
        dtype = index_type(length, dtype)
    columns = [
        jnp.where(valid, converted(x, dtype), jnp.asarray(length, dtype))
        for x, length in zip(places, lengths, strict=True)
    ]
    indices = jnp.stack(columns, -1) if columns else jnp.zeros((*valid.shape, 0), dtype)
    shape = (*valid.shape[:-1], *lengths, *data.shape[valid.ndim :])
    unique = unique and (bool(columns) or valid.shape[-1] <= 1)  # there, padding has a position
    arrays = masked(data, valid), indices
    return BCOO(arrays, shape=shape, indices_sorted=is_sorted, unique_indices=unique)


def read(x: Array, places: Sequence[Array], entries: Shape) -> Array:
    """`x[places]`, with zeros for what is out of range. There may be no places at all."""
    return gather(x, *places) if places else broadcast_to(x, (*entries, *x.shape))


def taken(values: Array, numbers: Array) -> Array:
    """Within each batch element, the entries with these numbers."""
    return gather(values, *batch_coordinates(numbers.shape), numbers)


def accumulated(values: Array, places: Sequence[Array], lengths: Sequence[int]) -> Array:
    """The dense array in which `values` have been added up at `places`."""
    if values.dtype == dtypes.bool_:
        return accumulated(converted(values, dtypes.int32), places, lengths) != 0
    blank = full((*lengths, *values.shape[places[0].ndim :]), 0, values.dtype)
    return scatter(blank, values, *places, combine="add", unique=False)


def keys(places: Sequence[Array], valid: Array, lengths: Sequence[int]) -> Array:
    """Each entry's position in row-major order. Padding comes after all others."""
    total = math.prod(lengths)
    key = full(valid.shape, 0, index_type(total))
    for x, length in zip(places, lengths, strict=True):
        key = key * length + converted(x, key.dtype)
    return jnp.where(valid, key, jnp.asarray(total, key.dtype))


def unraveled(key: Array, lengths: Sequence[int]) -> list[Array]:
    """The coordinates of positions in row-major order."""
    found = []
    for length in reversed(lengths[1:]):
        key, last = key // length, key % length
        found.append(last)
    return [key, *found[::-1]] if lengths else []


def known(count: Array) -> int | None:
    """The value of an integer, unless it depends on what is traced without values."""
    try:
        return int(count)
    except TracedValueError:
        return None


def required_nse(flags: Array, nse: int | None) -> int:
    """`nse`, or else the most entries that are flagged in any batch element."""
    if nse is None:
        nse = known(jnp.max(flags.sum(-1), initial=0))
    if nse is None:
        problem = "The number of entries depends on traced values, but must be static."
        raise TracedValueError(located(problem, "Give an upper bound for it, as nse=..."))
    if nse < 0:
        raise ValueError(located(f"nse must not be negative, but is {nse}."))
    return int(nse)


def matching_ranges(sorted_keys: Array, wanted: Array, valid: Array) -> tuple[Array, Array]:
    """For each wanted key, where its equals start and how many there are. None unless `valid`."""
    start, stop = (jnp.searchsorted(sorted_keys, wanted, side) for side in ("left", "right"))
    return start, masked(stop - start, valid)

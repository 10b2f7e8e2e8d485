"""Gather and scatter.

Their k index arrays share a shape S and address the first k axes of `x`; the elements read or
written have shape S + x.shape[k:]. An index out of range (negative ones included) reads zero and
writes nothing, which makes gather and scatter-add exact transposes.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.dimensions import is_surely_below
from functrace.core.dtypes import DType
from functrace.core.eager import ByType
from functrace.core.errors import NotLinearError, located
from functrace.core.primitive import Linear, Primitive, tangent_rule
from functrace.core.types import ArrayType
from functrace.primitives.movement import (
    batch_all,
    broadcast_to,
    full,
    iota,
    move_axis,
    or_zeros,
    positions,
    require_shapes,
    reshaped,
    zeros,
)
from functrace.primitives.pointwise import (
    converted,
    like,
    maximum,
    minimum,
    mul,
    require_known,
    select,
)
from functrace.primitives.reductions import UFUNCS, argsort, reduced

_FEW_INDICES = 32  # Python checks so many sooner than NumPy starts to


def _gather_type(x: ArrayType, *indices: ArrayType) -> ArrayType:
    if any(index.dtype not in dtypes.INTEGER for index in indices):
        raise TypeError(located(f"Indices must be integers, not {list(indices)}."))
    if not 0 < len(indices) <= x.ndim or len({index.shape for index in indices}) != 1:
        require_shapes(False, f"The indices {list(indices)} do not suit a {x} array.")
    return x.with_shape(indices[0].shape + x.shape[len(indices) :])


def in_bounds(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """Where every index is in range. Works on arrays and on buffers."""
    inside = None
    for index, length in zip(indices, shape):
        valid = index >= 0
        if length <= dtypes.limits(index.dtype)[1]:
            valid = valid & (index < length)
        inside = valid if inside is None else inside & valid
    return inside


def _numpy_places(indices: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...] | None:
    """Host indices as NumPy wants them, if all are in range. Broadcast ones are not expanded."""
    places = []
    for index, length in zip(indices, shape):
        compact = index[(*[slice(None if stride else 1) for stride in index.strides], ...)]
        compact = compact.astype(np.intp, copy=False)
        if not compact.size or compact.view(np.uintp).max() >= length:  # negatives become huge
            return None
        places.append(
            compact if compact.size == index.size else np.broadcast_to(compact, index.shape)
        )
    return tuple(places)


def _gather_impl(xp: Any, x: Any, *indices: Any) -> Any:
    if not x.size:
        return xp.zeros(indices[0].shape + x.shape[len(indices) :], x.dtype)
    if xp is np and (places := _numpy_places(indices, x.shape)):
        return x[places]
    inside = in_bounds(indices, x.shape)
    found = x[tuple(xp.where(inside, index.astype(np.intp), 0) for index in indices)]
    inside = inside.reshape(inside.shape + (1,) * (x.ndim - len(indices)))
    return xp.where(inside, found, xp.zeros((), x.dtype))


def _gatherer(xp: Any, x: ArrayType, *indices: ArrayType) -> Callable[..., Any]:
    general = functools.partial(_gather_impl, xp)
    if xp is not np or len(indices) > 1 or not x.size or not 0 < indices[0].size <= _FEW_INDICES:
        return general

    def few(x: np.ndarray, index: np.ndarray) -> np.ndarray:
        places = index.ravel().tolist()
        is_plain = x.flags.c_contiguous and min(places) >= 0 and max(places) < len(x)
        return x.take(index.astype(np.intp), 0) if is_plain else general(x, index)

    return few


def _gather_transpose(cotangent: Array, x: Linear, *indices: Array) -> list[Array | None]:
    require_known("gather", *indices)
    spread = scatter(zeros(x.type), cotangent, *indices, combine="add", unique=False)
    return [spread, *[None] * len(indices)]


def _gather_batch(batched: Sequence[bool], x: Array, *indices: Array) -> Array:
    if not any(batched[1:]):
        found = gather(move_axis(x, 0, len(indices)), *indices)
        return move_axis(found, indices[0].ndim, 0)
    spread = batch_all(batched[1:], indices)
    return gather(x, positions(spread[0].shape, 0), *spread) if batched[0] else gather(x, *spread)


gather: Primitive = Primitive(
    "gather",
    infer=_gather_type,
    impl=ByType(_gatherer),
    linear=True,
    transpose=_gather_transpose,
    batch=_gather_batch,
)


def _scatter_type(
    x: ArrayType, updates: ArrayType, *indices: ArrayType, combine: str, unique: bool
) -> ArrayType:
    expected = _gather_type(x, *indices)
    if not updates.matches(expected):
        require_shapes(False, f"scatter needs updates of type {expected}, not {updates}.")
    if combine != "set" and x.dtype not in (
        dtypes.NUMBER if combine in ("add", "mul") else dtypes.REAL
    ):
        raise TypeError(located(f"scatter by {combine} does not accept {x.dtype}."))
    return ArrayType(x.shape, x.dtype, x.weak_type and updates.weak_type)


MAX_FLOAT32_TERMS = 4096  # that one accumulator may add in turn


def _max_terms(dtype: DType) -> int:
    """For a result in half precision, as many as keep the sum's error below its last rounding."""
    return {"float16": 1 << 13, "bfloat16": 1 << 16}.get(dtype.name, MAX_FLOAT32_TERMS)


def scatter_accumulator(dtype: DType, combine: str, conflicts: int) -> DType:
    """The type in which to combine up to `conflicts` conflicting writes to one element.

    One float32 total stops growing by small terms, and a partial product may leave its range.
    """
    if dtype not in dtypes.INEXACT or combine == "set":
        return dtype
    if conflicts > {"add": _max_terms(dtype), "mul": 1}.get(combine, math.inf):
        return dtypes.complex128 if dtype in dtypes.COMPLEX else dtypes.float64
    return dtypes.widened(dtype)


def _scatter_impl(xp: Any, x: Any, updates: Any, *indices: Any, combine: str, unique: bool) -> Any:
    result = x.astype(scatter_accumulator(x.dtype, combine, 1 if unique else indices[0].size), "C")
    places, values = _numpy_places(indices, x.shape), updates
    if places is None or combine == "set" and not unique:  # flat, the last writer is well defined
        inside = np.asarray(in_bounds(indices, x.shape))
        places, values = tuple(index[inside].astype(np.intp) for index in indices), updates[inside]
    if combine == "set":
        result[places] = values
    elif unique:
        result[places] = getattr(np, UFUNCS[combine])(result[places], values)
    elif values.size:  # ufunc.at is several times faster on vectors
        rows, width = (
            np.ravel_multi_index(places, x.shape[: len(places)]),
            values.size // places[0].size,
        )
        flat, values = (
            np.add.outer(rows * width, np.arange(width)),
            np.asarray(values, result.dtype),
        )
        getattr(np, UFUNCS[combine]).at(result.reshape(-1), flat.ravel(), values.ravel())
    return result


def _are_few(shape: Sequence[int], indices: Sequence[Array]) -> bool:
    """Whether comparing all pairs of them is less work than a pass over the array."""
    return indices[0].size ** 2 <= math.prod(shape[: len(indices)])


def _rivals(shape: Sequence[int], indices: Sequence[Array]) -> tuple[Array, Array]:
    """The number of each index, and that of the last one with the same place."""
    count = indices[0].size
    dtype = dtypes.int32 if count < 2**31 else dtypes.int64
    numbers = iota(size=count, dtype=dtype)
    order = reshaped(numbers, indices[0].shape)
    if _are_few(shape, indices):
        equal = (reshaped(x, (*x.shape, 1)) == reshaped(x, (count,)) for x in indices)
        same = select(functools.reduce(operator.and_, equal), numbers, like(numbers, -1))
        return order, reduced(same, "max", [order.ndim])
    nobody = full(shape[: len(indices)], -1, dtype)
    return order, gather(scatter(nobody, order, *indices, combine="max", unique=False), *indices)


def last_writers(shape: Sequence[int], indices: Sequence[Array]) -> list[Array]:
    """`indices`, with each one that a later one repeats moved out of range."""
    order, last = _rivals(shape, indices)
    first = indices[0] if indices[0].dtype.kind == "i" else converted(indices[0], dtypes.int64)
    return [select(last == order, first, like(first, -1)), *indices[1:]]


def _scatter_jvp(
    tangents: list[Any],
    out: Array,
    x: Array,
    updates: Array,
    *indices: Array,
    combine: str,
    unique: bool,
) -> Array:
    x_dot, updates_dot = or_zeros(tangents[0], x.type), or_zeros(tangents[1], updates.type)

    def add_into(base: Array, values: Array) -> Array:
        return scatter(base, values, *indices, combine="add", unique=False)

    if combine in ("add", "set"):
        return scatter(x_dot, updates_dot, *indices, combine=combine, unique=unique)
    if unique or indices[0].size == 1:  # touch only those places, as a loop's step must
        op = {"mul": mul, "min": minimum, "max": maximum}[combine]
        old, old_dot = gather(x, *indices), None if tangents[0] is None else gather(x_dot, *indices)
        new_dot = tangent_rule(op)([old_dot, tangents[1]], op(old, updates), old, updates)
        return scatter(x_dot, new_dot, *indices, combine="set", unique=True)
    if indices[0].size and _are_few(x.shape, indices):  # likewise, on a copy of those places
        rows, (_, last) = (indices[0].size, *x.shape[len(indices) :]), _rivals(x.shape, indices)
        old, old_dot = (reshaped(gather(whole, *indices), rows) for whole in (x, x_dot))
        params: Any = {"combine": combine, "unique": False}
        new = scatter(old, updates, last, **params)
        new_dot = _scatter_jvp([old_dot, tangents[1]], new, old, updates, last, **params)
        places = last_writers(x.shape, indices)
        return scatter(x_dot, reshaped(new_dot, updates.shape), *places, combine="set", unique=True)
    if combine == "mul":  # in the forward pass's type, as a partial product may leave the range
        wide = scatter_accumulator(x.dtype, combine, indices[0].size)
        x, x_dot, updates, updates_dot = (
            converted(y, wide) for y in (x, x_dot, updates, updates_dot)
        )
        factors = scatter(full(x.shape, 1, x.dtype), updates, *indices, combine="mul", unique=False)
        slope = x_dot * factors
        if tangents[1] is not None:
            others = gather(x, *indices) * _product_of_other_writers(x.shape, updates, indices)
            slope = add_into(slope, updates_dot * others)
        return converted(slope, out.dtype, out.weak_type)
    kept, won = x == out, updates == gather(out, *indices)  # ties share the tangent evenly
    ties = add_into(converted(kept, x.dtype), converted(won, x.dtype))
    return add_into(select(kept, x_dot, like(x, 0)), select(won, updates_dot, like(x, 0))) / ties


def _product_of_other_writers(
    shape: Sequence[int], updates: Array, indices: Sequence[Array]
) -> Array:
    """For each update, the product of the others at its place. Division would fail at zeros.

    Sorted by place, it is the running product from the left times the one from the right.
    """
    count, trailing = indices[0].size, updates.shape[indices[0].ndim :]
    place = full((count,), 0, dtypes.int64)
    for index, length in zip(indices, shape):
        place = place * length + converted(reshaped(index, (count,)), dtypes.int64)
    place = select(reshaped(in_bounds(indices, shape), (count,)), place, like(place, -1))
    order = argsort(place, axis=0, dtype=dtypes.int64)
    place, values = gather(place, order), gather(reshaped(updates, (count, *trailing)), order)
    position, one = iota(size=count, dtype=dtypes.int64), like(updates, 1)

    def neighbour(products: Array, offset: int) -> Array:
        source = position + offset
        same = (gather(place, source) == place) & (source >= 0) & (source < count)
        return select(reshaped(same, (count, *[1] * len(trailing))), gather(products, source), one)

    others = one
    for direction in (-1, 1):
        running = neighbour(values, direction)
        for doubling in range(max(count - 1, 0).bit_length()):
            running = running * neighbour(running, direction << doubling)
        others = others * running
    unsorted = scatter(zeros(values.type), others, order, combine="set", unique=True)
    return reshaped(unsorted, updates.shape)


def _scatter_transpose(
    cotangent: Array, x: Any, updates: Any, *indices: Array, combine: str, unique: bool
) -> list[Array | None]:
    require_known("scatter", *indices)
    if combine not in ("add", "set"):
        raise NotLinearError(located(f"Cannot transpose a scatter by {combine}: it is not linear."))
    results: list[Array | None] = [None] * (2 + len(indices))
    if isinstance(x, Linear):
        blank = zeros(updates.type)
        erased = lambda: scatter(cotangent, blank, *indices, combine="set", unique=unique)
        results[0] = cotangent if combine == "add" else erased()
    if isinstance(updates, Linear):
        repeats = combine == "set" and not unique and indices[0].size > 1
        results[1] = gather(
            cotangent, *(last_writers(cotangent.shape, indices) if repeats else indices)
        )
    return results


def _are_many(shape: Sequence[int], indices: Sequence[Array]) -> bool:
    """Whether they address single elements, and outnumber those of the array."""
    return len(shape) == len(indices) and is_surely_below(math.prod(shape), indices[0].size)


def _scatter_batch(batched: Sequence[bool], *operands: Array, **params: Any) -> Array:
    x, updates, *indices = operands
    if not any(batched[2:]) and not params["unique"] and _are_many(x.shape[batched[0] :], indices):
        # Each index then moves a whole row of the batch, which repays the transposes.
        x, updates = (move_axis(y, 0, -1) for y in batch_all(batched[:2], operands[:2]))
        return move_axis(scatter(x, updates, *indices, **params), -1, 0)
    x, updates, *indices = batch_all(batched, operands)
    return scatter(x, updates, positions(indices[0].shape, 0), *indices, **params)


# `combine` is "set", "add", "mul", "min" or "max". Among repeated indices the last "set" wins.
# `unique` promises that no index in range is repeated.
scatter: Primitive = Primitive(
    "scatter",
    infer=_scatter_type,
    impl=_scatter_impl,
    jvp=_scatter_jvp,
    transpose=_scatter_transpose,
    batch=_scatter_batch,
    native=True,
)


def take_along(x: Array, indices: Array, axis: int) -> Array:
    """out[..., j, ...] = x[..., indices[..., j, ...], ...]. Both agree on their other axes."""
    along = [indices if i == axis else positions(indices.shape, i) for i in range(x.ndim)]
    return gather(x, *along)


def put_row(x: Array, row: Array, index: Array) -> Array:
    """`x` with `x[index]` replaced by `row`, for a scalar index."""
    return scatter(x, broadcast_to(row, x.shape[1:]), index, combine="set", unique=True)

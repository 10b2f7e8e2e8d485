"""Functions that read or write elements by index."""

import math
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array, is_array_like
from functrace.core.errors import ShapeError, located
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import (
    normalize_axis,
    refuse_out,
    require_choice,
    static_int,
)
from functrace.numpy._conversion import asarray
from functrace.numpy._indexing import gather_leading, in_range, index_array, parse_mode
from functrace.numpy._joining import resize, stack
from functrace.numpy._searching import filled_beyond, ranks, true_positions
from functrace.numpy._shapes import broadcast_arrays, moveaxis, ravel
from functrace.primitives.index_checks import check_index
from functrace.primitives.indexed import gather
from functrace.primitives.movement import (
    align_batched,
    broadcast_to,
    move_axis,
    positions,
    replaced,
    require_shapes,
    reshaped,
)
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import select

__all__ = [
    "choose", "compress", "extract", "fill_diagonal", "place", "put", "put_along_axis", "take",
    "take_along_axis",
]  # fmt: skip


def _integer_indices(indices: Any) -> Array:
    index = index_array(indices)
    return cast(index, dtypes.int32) if index.dtype in dtypes.BOOL else index


def _cyclic(index: Array, length: int) -> Array:
    return in_range(index, length, wrap=False, clip=False) % length


def _refuse_inplace(inplace: bool, name: str) -> None:
    if inplace:
        problem = f"{name} cannot work in place, since arrays are immutable."
        raise ValueError(located(problem, "Pass inplace=False, and use the array it returns."))


def take(
    a: Any,
    indices: Any,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
) -> Array:
    """The slices of `a` at `indices` along `axis`.

    The axes of `indices` take the place of `axis`; with `axis=None`, `a` is flattened first. Where
    NumPy raises for an index out of range, `mode` "fill" (the default) gives `fill_value`, which
    for floats defaults to NaN. "wrap" goes round, and "clip" clamps, negative indices included.
    `unique_indices` and `indices_are_sorted` have no effect.

    >>> jnp.take(jnp.array([10.0, 20.0, 30.0]), jnp.array([0, -1, 5]))
    Array([10., 30., nan], dtype=float32)
    """
    refuse_out(out, "take")
    if mode == "raise":  # numpy.take passes it on, and on a TypeError does the work itself
        raise TypeError(located("take cannot raise for an index out of range.", 'Use "fill".'))
    require_choice(mode, "mode", None, "fill", "wrap", "clip")
    x, index = ravel(a) if axis is None else as_array(a, "`a`"), _integer_indices(indices)
    axis = normalize_axis(axis or 0, x.ndim)
    if index.size and not x.shape[axis]:
        raise IndexError(located(f"Nothing can be taken along axis {axis} of {x.type}."))
    if mode == "wrap":
        index = _cyclic(index, x.shape[axis])
    filling = mode in (None, "fill")
    check_index(index, x.shape, axis, wrap=filling)
    found = gather_leading(
        move_axis(x, axis, 0), [index], "fill" if filling else "clip", fill_value, wrap=filling
    )
    return moveaxis(found, range(index.ndim), range(axis, axis + index.ndim))


def _along_axis(arr: Any, indices: Any, axis: int | None) -> tuple[Array, Array, int]:
    x, index = ravel(arr) if axis is None else as_array(arr, "`arr`"), index_array(indices)
    axis = normalize_axis(axis or 0, x.ndim)
    pairs = zip(replaced(x.shape, axis), replaced(index.shape, axis))
    if index.ndim != x.ndim or any(m != n and 1 not in (m, n) for m, n in pairs):
        problem = f"`indices` of shape {index.shape} do not suit axis {axis} of shape {x.shape}."
        raise ShapeError(located(problem, "They need as many axes, and the others must broadcast."))
    if index.dtype not in dtypes.INTEGER:
        raise TypeError(located(f"`indices` must be integers, not {index.dtype}."))
    return x, index, axis


def take_along_axis(
    arr: Any,
    indices: Any,
    axis: int | None = -1,
    mode: Any = None,
    fill_value: Any = None,
    *,
    wrap_negative_indices: bool | None = None,
) -> Array:
    """`result[..., j, ...] = arr[..., indices[..., j, ...], ...]`. `mode` defaults to "fill".

    `indices` has as many axes as `arr`, and the other axes broadcast. It suits the results of
    `argsort`, or picking one element from each row. `mode` and `fill_value` are as in
    `x.at[i].get`.

    >>> x = jnp.array([[1, 2], [3, 4]])
    >>> jnp.take_along_axis(x, jnp.array([[1], [0]]), axis=1).tolist()
    [[2], [3]]
    """
    x, index, axis = _along_axis(arr, indices, axis)
    if fill_value is None and str(getattr(mode, "name", mode)).lower() == "one_hot":
        fill_value = 0
    wrap = wrap_negative_indices is None or bool(wrap_negative_indices)
    check_index(index, x.shape, axis, wrap=wrap)
    shape = broadcast_shapes(replaced(x.shape, axis, 1), index.shape)
    # Trailing axes along which the index is constant are moved as whole rows.
    used = max([axis + 1] + [i + 1 for i in range(x.ndim) if index.shape[i] != 1])
    x = broadcast_to(x, replaced(shape, axis, x.shape[axis]))
    indices = replaced([None] * used, axis, reshaped(index, index.shape[:used]))
    return gather_leading(x, indices, parse_mode(mode or "fill"), fill_value, wrap)


def put_along_axis(
    arr: Any, indices: Any, values: Any, axis: int | None, inplace: bool = True, *, mode: Any = None
) -> Array:
    """A copy of `arr` with `values` written where `take_along_axis` would read.

    NumPy's changes `arr`, so `inplace=False` is required to acknowledge the difference. `mode` is
    as in `x.at[i].set`.
    """
    _refuse_inplace(inplace, "put_along_axis")
    x, index, axis = _along_axis(arr, indices, axis)
    lines = [positions((n, *[1] * (x.ndim - i - 1)), 0) for i, n in enumerate(x.shape)]
    return reshaped(x.at[replaced(lines, axis, index)].set(values, mode=mode), np.shape(arr))


def put(a: Any, ind: Any, v: Any, mode: str | None = None, *, inplace: bool = True) -> Array:
    """A copy of `a` with the values `v`, repeated if too few, at the flat indices `ind`.

    NumPy's changes `a`, so `inplace=False` is required to acknowledge the difference. An index out
    of range is dropped, unless `mode` is "wrap" or "clip", as in `take`.
    """
    _refuse_inplace(inplace, "put")
    require_choice(mode, "mode", None, "wrap", "clip")
    x, index, values = as_array(a, "`a`"), ravel(_integer_indices(ind)), asarray(v)
    if not (x.size and values.size):
        return x
    if mode is not None:
        index = (
            _cyclic(index, x.size)
            if mode == "wrap"
            else in_range(index, x.size, wrap=False, clip=True)
        )
    return reshaped(ravel(x).at[index].set(resize(values, index.size)), x.shape)


def place(arr: Any, mask: Any, vals: Any, *, inplace: bool = True) -> Array:
    """A copy of `arr` with the values `vals`, in a cycle, at the places where `mask` holds.

    NumPy's changes `arr`, so `inplace=False` is required to acknowledge the difference.
    """
    _refuse_inplace(inplace, "place")
    x = as_array(arr, "`arr`")
    chosen, values = ravel(cast(mask, dtypes.bool_)), ravel(asarray(vals, x.dtype))
    require_shapes(chosen.size == x.size, f"`mask` has {chosen.size} elements, but `arr` {x.size}.")
    if not values.size:
        raise ValueError(located("`vals` must not be empty."))
    return reshaped(select(chosen, gather(values, ranks(chosen) % values.size), ravel(x)), x.shape)


def choose(a: Any, choices: Any, out: None = None, mode: str = "raise") -> Array:
    """`result[i] = choices[a[i]][i]`. Under jit, `mode` must be "wrap" or "clip"."""
    refuse_out(out, "choose")
    require_choice(mode, "mode", "raise", "wrap", "clip")
    options = choices if is_array_like(choices) else stack(broadcast_arrays(*choices))
    options, index = as_array(options), _integer_indices(a)
    shape = broadcast_shapes(index.shape, options.shape[1:])
    options, index = align_batched(options, len(shape)), broadcast_to(index, shape)
    if mode == "raise":
        values = index.host_value('choose with mode="raise"', discrete=True)
        if ((values < 0) | (values >= len(options))).any():
            raise ValueError(located(f"`a` has an entry outside the {len(options)} choices."))
    index = _cyclic(index, len(options)) if mode == "wrap" else index
    return take_along_axis(options, index[None], 0, "clip", wrap_negative_indices=False)[0]


def compress(
    condition: Any,
    a: Any,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: Any = 0,
    out: None = None,
) -> Array:
    """The slices along `axis` at which `condition` holds. Under jit, `size` is needed.

    `size` fixes their number: any beyond it are dropped, and spare ones hold `fill_value`.
    """
    refuse_out(out, "compress")
    x, chosen = ravel(a) if axis is None else as_array(a, "`a`"), asarray(condition, bool)
    axis = normalize_axis(axis or 0, x.ndim)
    require_shapes(chosen.ndim == 1, f"`condition` must be a vector, not {chosen.type}.")
    if size is None:
        found = np.flatnonzero(
            chosen.host_value("compress or extract without `size`", discrete=True)
        )
        if found.size and found[-1] >= x.shape[axis]:
            raise ValueError(located("`condition` has true entries beyond the end of the axis."))
        return take(x, found, axis)
    size, length = static_int(size, "size"), x.shape[axis]
    if not 0 <= size <= length:
        raise ValueError(located(f"`size` must be between 0 and {length}, not {size}."))
    chosen = chosen[:length]
    sources = filled_beyond(true_positions(chosen, size), chosen, length)
    return take(x, sources, axis, fill_value=fill_value)


def extract(condition: Any, arr: Any, *, size: int | None = None, fill_value: Any = 0) -> Array:
    """The elements at which `condition` holds, in order. Under jit, `size` is needed.

    `size` fixes their number: any beyond it are dropped, and spare places hold `fill_value`.
    """
    return compress(ravel(asarray(condition)), arr, size=size, fill_value=fill_value)


def fill_diagonal(a: Any, val: Any, wrap: bool = False, *, inplace: bool = True) -> Array:
    """A copy of `a` with `val` on its main diagonal, which may `wrap` round a tall matrix.

    NumPy's changes `a`, so `inplace=False` is required to acknowledge the difference.
    """
    _refuse_inplace(inplace, "fill_diagonal")
    x = as_array(a, "`a`")
    valid = x.ndim == 2 or x.ndim > 2 and len(set(x.shape)) == 1
    require_shapes(valid, f"`a` must be a matrix, or have equal axes, but has shape {x.shape}.")
    step = sum(math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim))
    stop = x.size if wrap else min(x.size, step * min(x.shape))
    values = resize(asarray(val, x.dtype), len(range(0, stop, step)))
    return reshaped(ravel(x).at[:stop:step].set(values), x.shape)

"""`x.at[index]`: updated copies of an array, and reads with a mode.

An update is one scatter into the array as it is laid out, so that compiled code can do it in
place. It addresses the axes up to the last one that is indexed, and moves whole rows of the rest.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.constraints import constrain_tree
from functrace.core.conversion import dtype_and_weakness
from functrace.core.dimensions import RANGES, length_of, sliced_range
from functrace.core.errors import ShapeError, TracedValueError, located
from functrace.core.primitive import state
from functrace.core.tracing import trace_closed
from functrace.core.types import Shape
from functrace.numpy._arguments import named
from functrace.numpy._conversion import asarray
from functrace.numpy._elementwise import maximum, minimum
from functrace.numpy._folds import MAX_UNROLLED
from functrace.numpy._indexing import (
    Selection,
    check_picks,
    in_range,
    index_items,
    is_mask,
    parse_mode,
    read,
    resolve,
)
from functrace.primitives import control, operators
from functrace.primitives.indexed import scatter
from functrace.primitives.movement import broadcast_to, full, positions, reshaped
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduced
from functrace.primitives.replicas import varying_like
from functrace.transforms.staging import stage

_POINTWISE: dict[str, Callable[[Array, Array], Array]] = {
    "set": lambda old, new: new,
    "add": operators.add,
    "mul": operators.multiply,
    "min": minimum,
    "max": maximum,
}
_ON_BYTES = {"add": "max", "mul": "min"}  # booleans are combined as bytes


def _fitted(values: Array, shape: Shape) -> Array:
    """`values` broadcast to `shape`. As in NumPy, it may have extra leading axes of length 1."""
    extra = max(values.ndim - len(shape), 0)
    lengths = values.shape[extra:]
    fits = all(n in (1, wanted) for n, wanted in zip(lengths[::-1], shape[::-1]))
    if not fits or math.prod(values.shape[:extra]) != 1:
        problem = (
            f"Values of shape {values.shape} cannot be broadcast to the selected shape {shape}."
        )
        raise ShapeError(located(problem))
    return broadcast_to(reshaped(values, lengths), shape)


def _addresses(selection: Selection, mode: str | None, wrap: bool) -> list[Array]:
    """The index arrays of a scatter whose updates are in the order of the selection."""
    picks, block, block_at = list(selection.picks), selection.block, selection.block_at
    while (
        picks
        and isinstance(picks[-1], RANGES)
        and picks[-1] == sliced_range(selection.source[len(picks) - 1])
    ):
        picks.pop()
    lengths = [length_of(pick) for pick in picks if isinstance(pick, RANGES)]
    shape = (*lengths[:block_at], *block, *lengths[block_at:])
    range_axes = iter([*range(block_at), *range(block_at + len(block), len(shape))])
    addresses = []
    for pick, length in zip(picks, selection.source):
        dtype = dtypes.int32 if length < 2**31 else dtypes.int64
        if isinstance(pick, int):
            index = full((), pick, dtype)
        elif isinstance(pick, RANGES):
            count = length_of(pick)
            index = positions((count, *[1] * (len(shape) - next(range_axes) - 1)), 0, dtype)
            index = index * pick.step if pick.step != 1 and count != 1 else index
            index = index + pick.start if pick.start else index
        else:
            index = in_range(pick, length, wrap=wrap, clip=mode == "clip")
            if index.ndim:
                index = reshaped(index, index.shape + (1,) * (len(lengths) - block_at))
        addresses.append(broadcast_to(index, shape))
    return addresses


def _scatter(combine: str, x: Array, updates: Array, indices: list[Array], unique: bool) -> Array:
    """The scatter primitive, extended to booleans."""
    if x.dtype in dtypes.BOOL and combine != "set":
        x, updates = converted(x, dtypes.uint8), converted(updates, dtypes.uint8)
        combine = _ON_BYTES.get(combine, combine)
        return scatter(x, updates, *indices, combine=combine, unique=unique) != 0
    return scatter(x, updates, *indices, combine=combine, unique=unique)


def write(
    combine: str,
    x: Array,
    selection: Selection,
    values: Array,
    mode: str | None = None,
    unique: bool = False,
    wrap: bool = True,
) -> Array:
    """`x` with `values`, which have its type, combined into the selected elements."""
    values = _fitted(values, selection.shape)
    if not values.size or not x.size:
        return x
    check_picks(selection, wrap)
    source, indices = reshaped(x, selection.source), _addresses(selection, mode, wrap)
    if not indices:
        return varying_like(_POINTWISE[combine](x, reshaped(values, x.shape)), x)
    updates = reshaped(values, indices[0].shape + source.shape[len(indices) :])
    unique = selection.unique or unique and mode != "clip"  # clamping can make indices collide
    return reshaped(_scatter(combine, source, updates, indices, unique), x.shape)


def _as_window_and_mask(shape: Shape, items: list[Any]) -> tuple[list[Any], Array] | None:
    """If a mask is the only index array: the index without it, and the mask fitted to that."""
    places = [
        i
        for i, item in enumerate(items)
        if isinstance(item, Array) and (item.ndim or is_mask(item))
    ]
    if len(places) != 1 or not is_mask(mask := items[places[0]]):
        return None
    before, after = items[: places[0]], items[places[0] + 1 :]
    window = [*before, *[slice(None)] * mask.ndim, *after]
    selected = resolve(shape, window, "fill").shape
    kept = lambda part: sum(item is None or isinstance(item, slice) for item in part)
    start = (
        len(selected) - kept(after) - mask.ndim if any(x is ... for x in before) else kept(before)
    )
    if selected[start : start + mask.ndim] != mask.shape:
        return None  # `resolve` words the error
    return window, reshaped(mask, mask.shape + (1,) * (len(selected) - start - mask.ndim))


def update(
    combine: str, x: Array, index: Any, values: Array, mode: Any, unique: bool, wrap: bool
) -> Array:
    """`x` with `values`, which have its type, combined into `x[index]`."""
    items = index_items(index)
    masked = _as_window_and_mask(x.shape, items) if any(map(is_mask, items)) else None
    if masked and (values.size == 1 or len(items) == 1 and values.ndim <= x.ndim - items[0].ndim):
        # The values do not depend on how many elements are selected, so the mask may be traced.
        window, mask = resolve(x.shape, masked[0], mode, wrap), masked[1]
        old = read(x, window, None, None, wrap)
        values = reshaped(values, ()) if values.size == 1 else _fitted(values, old.shape)
        if combine == "mul":  # an infinite factor must not reach the gradient of the rest
            values = select(mask, values, like(x, 1))
        new = select(mask, _POINTWISE[combine](old, values), old)
        return write("set", x, window, new, parse_mode(mode), True, wrap)
    return write(
        combine, x, resolve(x.shape, items, mode, wrap), values, parse_mode(mode), unique, wrap
    )


def _update_with(combine: str, x: Array, index: Any, values: Any, *options: Any) -> Array:
    """As `update`, for values of any type. The result keeps the type of `x`."""
    dtype, weak = dtype_and_weakness(values)
    common = dtypes.promote((x.dtype, x.weak_type), (dtype, weak))[0]
    if any(common in kind and x.dtype not in kind for kind in (dtypes.INEXACT, dtypes.COMPLEX)):
        problem = f"Values of type {dtype} lose information in a {x.type} array."
        warnings.warn(located(problem, "Convert one of them with .astype(...)."), FutureWarning, 3)
        if combine != "set":  # round the result, not the operand
            wide = dtypes.promote((common, False), (dtypes.float64, False))[0]
            result = update(combine, cast(x, wide), index, cast(values, wide), *options)
            return converted(result, x.dtype, x.weak_type)
    return update(combine, x, index, cast(values, x.dtype, x.weak_type), *options)


def _combining(combine: str) -> Callable[..., Array]:
    return lambda *arguments: _update_with(combine, *arguments)


def _subtract(x: Array, index: Any, values: Any, *options: Any) -> Array:
    common = dtypes.promote((x.dtype, x.weak_type), dtype_and_weakness(values))
    return _update_with("add", x, index, -cast(values, *common), *options)


def _through_product(operator: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    """Dividing by, or raising to, several values in turn is doing so once with their product."""

    def apply(x: Array, index: Any, values: Any, *options: Any) -> Array:
        dtype, weak = dtypes.promote((x.dtype, x.weak_type), dtype_and_weakness(values))
        items, (mode, _, wrap) = index_items(index), options
        if dtype == x.dtype and dtype in dtypes.INEXACT and not any(map(is_mask, items)):
            selection = resolve(x.shape, items, mode, wrap)
            if selection.unique:  # touch only those places, as a loop's step must
                old = read(x, selection, None, None, wrap)
                new = operator(old, _fitted(cast(values, dtype, weak), old.shape))
                return write("set", x, selection, new, parse_mode(mode), True, wrap)
        return operator(
            x, _update_with("mul", full(x.shape, 1, dtype, weak), index, values, *options)
        )

    return apply


def _repeated(step: Callable[[Any, Array], Array], turns: Array, x: Array) -> Array:
    """`x = step(turn, x)` for each turn: unrolled if they are known to be few, else in a loop."""
    try:
        known = int(turns)
    except TracedValueError:
        known = None
    if known is None or state.trace is not None and known > MAX_UNROLLED:
        types = [turns.type, turns.type, x.type]
        advance = lambda end, turn, x: [turn + 1, step(turn, x)]
        body, captures, _ = stage(advance, types, ".at[...].apply")
        test = trace_closed(lambda *xs: [xs[-2] < xs[-3]], [y.type for y in captures] + types)
        operands = [*captures, turns, like(turns, 0), x]
        return control.while_(*operands, test=test, body=body, fixed=len(captures) + 1)[1]
    for turn in range(known):
        x = step(turn, x)
    return x


def _apply(
    x: Array, index: Any, function: Callable[[Array], Any], mode: Any, unique: bool, wrap: bool
) -> Array:
    """Apply `function` to each selected element, once for each time that it is selected."""
    selection = resolve(x.shape, index_items(index), mode, wrap)
    parsed = parse_mode(mode)

    def step(x: Array, active: Any = None) -> Array:
        old = read(x, selection, None, None, wrap)
        new = cast(function(old), x.dtype, x.weak_type)
        new = new if active is None else select(active, new, old)
        return write("set", x, selection, new, parsed, unique, wrap)

    if selection.unique or unique and parsed != "clip":
        return step(x)
    zero, one = full(x.shape, 0, dtypes.int32), full((), 1, dtypes.int32)
    counts = read(
        write("add", zero, selection, one, parsed, False, wrap), selection, None, None, wrap
    )
    turns = reduced(counts, "max", range(counts.ndim))
    return _repeated(lambda turn, x: step(x, turn < counts), turns, x)


def _method(name: str, function: Callable[..., Array], doc: str) -> Callable[..., Array]:
    def method(
        self: "IndexedArray",
        values: Any,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        wrap_negative_indices: bool = True,
        out_sharding: Any = None,
    ) -> Array:
        values = asarray(values) if isinstance(values, (list, tuple)) else values
        x = function(self.array, self.index, values, mode, unique_indices, wrap_negative_indices)
        return x if out_sharding is None else constrain_tree(x, out_sharding, "out_sharding")

    return named(method, name, doc)


class IndexedArray:
    """`x.at[index]`. Each method but `get` returns an updated copy of `x`.

    An index that occurs several times is applied each time; for `set`, the last one wins.
    `mode` says what an index out of range does: "clip" clamps it, and "fill" or "drop" reads
    `fill_value` and writes nothing. With no mode a Python integer out of range raises IndexError,
    while an index array clamps when read and is dropped when written. `unique_indices` promises
    that no element is selected twice, which can be faster.
    """

    __slots__ = ("array", "index")

    def __init__(self, array: Array, index: Any) -> None:
        self.array, self.index = array, index

    def get(
        self,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        fill_value: Any = None,
        wrap_negative_indices: bool = True,
        out_sharding: Any = None,
    ) -> Array:
        """`x[index]`. The default `fill_value` is NaN, True, or the integer farthest from zero."""
        x, wrap = self.array, wrap_negative_indices
        selection = resolve(x.shape, index_items(self.index), mode, wrap)
        x = read(x, selection, parse_mode(mode), fill_value, wrap)
        return x if out_sharding is None else constrain_tree(x, out_sharding, "out_sharding")

    set = _method(
        "set",
        _combining("set"),
        """`x[index] = values`.

        It returns a new array, and leaves `x` as it was. `values` is broadcast to the shape of
        `x[index]`. `help(x.at[0])` explains the options and indices out of range.

        >>> jnp.zeros(3, int).at[1:].set(7)
        Array([0, 7, 7], dtype=int32)
        """,
    )
    add = _method(
        "add",
        _combining("add"),
        """`x[index] += values`.

        It returns a new array. Unlike NumPy's `+=`, an index that occurs several times adds each
        time. `help(x.at[0])` explains the options and indices out of range.

        >>> jnp.zeros(3, int).at[jnp.array([0, 0, 2])].add(1)
        Array([2, 0, 1], dtype=int32)
        """,
    )
    subtract = _method("subtract", _subtract, "`x[index] -= values`.")
    multiply = mul = _method("multiply", _combining("mul"), "`x[index] *= values`.")
    divide = _method("divide", _through_product(operators.true_divide), "`x[index] /= values`.")
    power = _method("power", _through_product(operators.power), "`x[index] **= values`.")
    min = _method("min", _combining("min"), "`x[index] = minimum(x[index], values)`.")
    max = _method("max", _combining("max"), "`x[index] = maximum(x[index], values)`.")

    def apply(
        self,
        func: Callable[[Array], Any],
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        """`x[index] = func(x[index])`, for an elementwise function."""
        return _apply(self.array, self.index, func, mode, unique_indices, wrap_negative_indices)

    def __repr__(self) -> str:
        return f"{self.array!r}.at[{self.index!r}]"


class At:
    """`x.at`, which waits for an index."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> IndexedArray:
        return IndexedArray(self.array, index)

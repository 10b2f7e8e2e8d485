"""View rules for the primitives that move elements, within an array or along a named axis."""

from collections.abc import Sequence
from typing import Any

from functrace import lax
from functrace._jax_compat.jaxpr.array_primitives import PRIMITIVES, row_numbers
from functrace._jax_compat.jaxpr.call_views import shown_as
from functrace._jax_compat.jaxpr.elementwise_views import call
from functrace._jax_compat.jaxpr.view import Call, closed_view, maker, views
from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import NamedAxis, Pattern
from functrace.core.conversion import scalar
from functrace.core.meshes import as_names
from functrace.core.tracing import trace_closed
from functrace.core.types import Shape
from functrace.primitives import collectives, movement
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.movement import Axes, positions, reshape, stacked
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import COMBINERS
from functrace.primitives.windows import unfold, window_count

views(movement.flip)(lambda x, *, axes: call("rev", x, dimensions=axes))
views(movement.concat)(lambda *parts, axis: call("concatenate", *parts, dimension=axis))
views(movement.split)(lambda x, *, axis, sizes: call("split", x, sizes=sizes, axis=axis))
views(movement.iota)(
    lambda *, size, dtype: call("iota", dtype=dtype, shape=(size,), dimension=0, sharding=None)
)


def _places(short: Shape, long: Shape) -> Axes | None:
    """Where the axes of `short` lie in `long`, if all the others there have length 1."""
    found: list[int] = []
    for axis in reversed(range(len(long))):
        if len(found) < len(short) and long[axis] == short[-1 - len(found)]:
            found.append(axis)
        elif long[axis] != 1:
            return None
    return tuple(found[::-1]) if len(found) == len(short) else None


def _broadcast_in_dim(x: Array, shape: Shape, places: Sequence[int]) -> Call:
    return call(
        "broadcast_in_dim", x, shape=shape, broadcast_dimensions=tuple(places), sharding=None
    )


@views(reshape)
def _reshape(x: Array, *, shape: Shape) -> Call | Array:
    if product := maker(x, matmul) and maker(x, reshape):  # it was made a matrix just now
        (x,) = product.operands
    if x.shape == shape:
        return x
    if (places := _places(x.shape, shape)) is not None:
        return _broadcast_in_dim(x, shape, places)
    if (kept := _places(shape, x.shape)) is not None:
        return call("squeeze", x, dimensions=tuple(i for i in range(x.ndim) if i not in kept))
    return call("reshape", x, new_sizes=shape, dimensions=None, sharding=None)


@views(movement.broadcast)
def _broadcast(x: Array, *, shape: Shape) -> Call:
    places: Sequence[int] = range(len(shape) - x.ndim, len(shape))
    if before := maker(x, PRIMITIVES["broadcast_in_dim_p"]):
        (x,), places = before.operands, [places[i] for i in before.params["broadcast_dimensions"]]
    return _broadcast_in_dim(x, shape, places)


@views(movement.transpose)
def _transpose(x: Array, *, axes: Axes) -> Call:
    if conv := maker(x, PRIMITIVES["conv_general_dilated_p"], unshared=True):
        numbers = conv.params["dimension_numbers"]
        numbers = numbers._replace(out_spec=tuple(map(axes.index, numbers.out_spec)))
        return Call(conv.primitive, *conv.operands, **conv.params | {"dimension_numbers": numbers})
    return call("transpose", x, permutation=axes)


@views(movement.slice_)
def _slice(x: Array, *, starts: Axes, steps: Axes, shape: Shape) -> Call:
    starts = tuple(start if count else 0 for start, count in zip(starts, shape))
    steps = tuple(step if count else 1 for step, count in zip(steps, shape))
    limits = tuple(a + (count - 1) * step + 1 for a, step, count in zip(starts, steps, shape))
    strides = steps if any(step != 1 for step in steps) else None
    return call("slice", x, start_indices=starts, limit_indices=limits, strides=strides)


@views(movement.pad)
def _pad(x: Array, *, padding: movement.Padding) -> Call:
    return call("pad", x, scalar(0, x.dtype, x.weak_type), padding_config=padding)


def _index_vectors(indices: Sequence[Array]) -> Array:
    same = len({index.dtype for index in indices}) == 1
    return stacked([x if same else converted(x, dtypes.int64) for x in indices], indices[0].ndim)


_FILLING = {"indices_are_sorted": False, "mode": lax.GatherScatterMode.FILL_OR_DROP}


@views(gather)
def _gather(x: Array, *indices: Array) -> Call:
    vectors = _index_vectors(indices)
    numbers = lax.GatherDimensionNumbers(*row_numbers(vectors.shape, x.shape))
    sizes = tuple(min(n, 1) if axis < len(indices) else n for axis, n in enumerate(x.shape))
    params = {"dimension_numbers": numbers, "slice_sizes": sizes, "unique_indices": False}
    return call("gather", x, vectors, **params, **_FILLING, fill_value=0)


@views(scatter)
def _scatter(x: Array, updates: Array, *indices: Array, combine: str, unique: bool) -> Call:
    vectors, name, update = _index_vectors(indices), "scatter", None
    if combine != "set":
        body = trace_closed(lambda a, b: [COMBINERS[combine](a, b)], [x.type.with_shape(())] * 2)
        name, update = f"scatter_{combine}", closed_view(body).jaxpr
    numbers = lax.ScatterDimensionNumbers(*row_numbers(vectors.shape, x.shape))
    params = {"update_jaxpr": update, "update_consts": (), "dimension_numbers": numbers}
    return call(name, x, vectors, updates, **params, unique_indices=unique, **_FILLING)


@views(unfold)
def _unfold(x: Array, **params: int) -> Call | None:
    axis, size, stride, dilation = (params[k] for k in ("axis", "size", "stride", "dilation"))

    def gathered(x: Array) -> Array:
        grid = window_count(x.shape[axis], size, stride, dilation), size
        places = positions(grid, 0) * stride + positions(grid, 1) * dilation
        rows = gather(movement.move_axis(x, axis, 0), places)
        return movement.permuted(rows, [*range(2, axis + 2), 0, 1, *range(axis + 2, rows.ndim)])

    return shown_as(Call(unfold, x, **params), gathered)


views(collectives.slice_index, collectives.device_index)(
    lambda *, axis: call("axis_index", axis_name=axis.name)
)


@views(collectives.over_slices, collectives.over_processes, collectives.over_devices)
def _collective(*operands: Array, axis: NamedAxis, pattern: Pattern, place: int) -> Any:
    if axis.world:  # one message holds them all, and it runs in order
        return None
    names = as_names(axis.name) if axis.of_devices else (axis.name,)
    groups = {"axis_index_groups": pattern.groups}
    members = {
        "axis_name": names,
        "axis_size": collectives.group_size(axis, pattern),
        "tiled": False,
    }
    params: dict[str, Any]
    if pattern.op in collectives.REDUCTIONS:
        name, params = f"p{pattern.op}", {"axes": names, **groups}
    elif pattern.op == "gather":
        name, params = "all_gather", {"all_gather_dimension": place, **members, **groups}
    elif pattern.op == "scatter":
        name, params = "reduce_scatter", {"scatter_dimension": place, **members, **groups}
    elif pattern.op == "swap":
        places = {"split_axis": place, "concat_axis": place, "tiled": False}
        name, params = "all_to_all", {"axis_name": names, **places, **groups}
    else:
        name, params = "ppermute", {"axis_name": axis.name, "perm": pattern.pairs}
    exchange = {"axis": axis, "pattern": pattern, "place": place}
    types = collectives.over_slices.result_types([x.type for x in operands], exchange)
    return [call(name, x, **params).emit(type) for x, type in zip(operands, types)]

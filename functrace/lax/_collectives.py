"""Operations among the members of a named axis: devices, processes, or the slices of a vmap.

`axis_name` is a name or a tuple of them, the first varying slowest. `axis_index_groups` divides the
members into groups of one size, each of which acts by itself. For `psum`, `pmean`, `pmax` and
`pmin`, an integer that names no axis is a position among the operand's own axes.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.axes import Groups, NamedAxis, Pattern, axis_named, bindings, joint_axis
from functrace.core.conversion import as_array, is_python_scalar, scalar
from functrace.core.errors import ShapeError, located
from functrace.core.meshes import current_mesh
from functrace.primitives.collectives import REDUCTIONS, collective, member_index
from functrace.primitives.elementary import widened
from functrace.primitives.movement import move_axis, replaced, reshaped
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import reduced

__all__ = [
    "all_gather",
    "all_to_all",
    "axis_index",
    "axis_size",
    "pbroadcast",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "pshuffle",
    "psum",
    "psum_scatter",
    "pswapaxes",
]

IndexGroups = Sequence[Sequence[int]] | None


def _names(axis_name: Any) -> Sequence[Any]:
    names = axis_name if isinstance(axis_name, (tuple, list)) else [axis_name]
    if len(set(names)) < len(names):
        raise ValueError(located(f"axis_name={axis_name!r} repeats a name."))
    return names


def _axes(axis_name: Any) -> list[NamedAxis]:
    """Neighbouring axes of a mesh act as one, which takes one exchange."""
    runs = itertools.groupby(map(axis_named, _names(axis_name)), lambda axis: axis.of_devices)
    return [x for is_mesh, run in runs for x in ([joint_axis(list(run))] if is_mesh else run)]


def _names_and_positions(axis_name: Any) -> tuple[list[Any], list[int]]:
    given, bound = _names(axis_name), {axis.name for axis in bindings.mapped}
    positions = [name for name in given if isinstance(name, int) and name not in bound]
    return [name for name in given if name not in positions], positions


def _only_axis(what: str, axis_name: Any) -> NamedAxis:
    if len(axes := _axes(axis_name)) != 1:
        raise NotImplementedError(located(f"{what} needs one axis name, not {axis_name!r}."))
    return axes[0]


def _groups(axis_name: Any, given: IndexGroups) -> Groups | None:
    if given is None:
        return None
    size = _only_axis("axis_index_groups", axis_name).size
    groups = tuple(tuple(map(operator.index, group)) for group in given)
    if sorted(sum(groups, ())) != list(range(size)) or len(set(map(len, groups))) != 1:
        problem = f"axis_index_groups={given} must divide range({size}) into groups of one size."
        raise ValueError(located(problem))
    return groups


def _sizes(axis_name: Any, groups: Groups | None) -> list[int]:
    return [len(groups[0])] if groups else [axis.size for axis in _axes(axis_name)]


def _on_leaves(what: str, x: Any, function: Callable[[list[Array]], Sequence[Array]]) -> Any:
    leaves, tree = trees.flatten(x)
    return tree.unflatten(function([as_array(leaf, f"An operand of {what}") for leaf in leaves]))


def _position(what: str, axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ShapeError(located(f"{what}={axis} is out of range for {rank} axes."))
    return axis % rank


def _own_axes(x: Array, positions: Sequence[int]) -> list[int]:
    return sorted({_position("axis_name", position, x.ndim) for position in positions})


def _numeric(what: str, x: Array) -> Array:
    is_sum = what.startswith("psum")
    if x.dtype in dtypes.KEYS or x.dtype in dtypes.COMPLEX and not is_sum:
        raise TypeError(located(f"{what} does not accept {x.type}."))
    return converted(x, dtypes.int32) if is_sum and x.dtype == dtypes.bool_ else x


def _reduce(op: str, x: Any, axis_name: Any, groups: IndexGroups) -> Any:
    def combine(arrays: list[Array]) -> list[Array]:
        arrays, pattern = [_numeric(f"p{op}", x) for x in arrays], Pattern(op, checked)
        if positions:
            arrays = [reduced(x, REDUCTIONS[op], _own_axes(x, positions)) for x in arrays]
        # Slices combine first, which leaves less to send.
        for axis in sorted(_axes(names), key=lambda axis: axis.of_devices or bool(axis.world)):
            arrays = collective(arrays, axis, pattern)
        return arrays

    (names, positions), checked = _names_and_positions(axis_name), _groups(axis_name, groups)
    return _on_leaves(f"p{op}", x, combine)


def psum(x: Any, axis_name: Any, *, axis_index_groups: IndexGroups = None) -> Any:
    """The sum of the pytree `x` over the members. Booleans count as int32.

    Its transpose is itself: in reverse mode, each member's `x` gets the sum of all cotangents.
    """
    names, positions = _names_and_positions(axis_name)
    is_mapped = not positions and not any(axis.world for axis in _axes(names))
    if is_mapped and all(map(is_python_scalar, trees.leaves(x))):  # as in psum(1, name)
        count = math.prod(_sizes(axis_name, _groups(axis_name, axis_index_groups)))
        return trees.map_leaves(lambda leaf: leaf * count, x)
    return _reduce("sum", x, axis_name, axis_index_groups)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: IndexGroups = None) -> Any:
    """The mean of the pytree `x` over the members."""
    names, positions = _names_and_positions(axis_name)
    members = math.prod(_sizes(names, _groups(axis_name, axis_index_groups)))

    def count(x: Array) -> int:
        return members * math.prod(x.shape[axis] for axis in _own_axes(x, positions))

    def mean(arrays: list[Array]) -> list[Array]:
        # The sum of half-precision values can overflow although their mean does not.
        wide = list(map(widened, arrays))
        totals = _reduce("sum", wide, axis_name, axis_index_groups)
        means = [total / count(x) for x, total in zip(arrays, totals)]
        pairs = zip(arrays, means)
        return [converted(y, x.dtype) if x.dtype in dtypes.HALF else y for x, y in pairs]

    return _on_leaves("pmean", x, mean)


def pmax(x: Any, axis_name: Any, *, axis_index_groups: IndexGroups = None) -> Any:
    """The elementwise maximum of the pytree `x` over the members: NaN if any has one."""
    return _reduce("max", x, axis_name, axis_index_groups)


def pmin(x: Any, axis_name: Any, *, axis_index_groups: IndexGroups = None) -> Any:
    """The elementwise minimum of the pytree `x` over the members: NaN if any has one."""
    return _reduce("min", x, axis_name, axis_index_groups)


def _members_placed(what: str, x: Array, axis: int, tiled: bool) -> Array:
    """Move the leading axis, which runs over the members, to `axis`; or merge it into that axis."""
    axis = _position(what, axis, x.ndim - tiled)
    x = move_axis(x, 0, axis)
    if not tiled:
        return x
    return reshaped(x, (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))


def _members_first(what: str, x: Array, axis: int, tiled: bool, count: int) -> Array:
    """The inverse of `_members_placed`."""
    axis = _position(what, axis, x.ndim)
    if x.shape[axis] % count if tiled else x.shape[axis] != count:
        wanted = f"a multiple of {count}" if tiled else f"{count}, or a multiple with tiled=True"
        problem = f"{what}={axis} of {x.type} is shared among {count} members."
        raise ShapeError(located(problem, f"Its length must be {wanted}."))
    if tiled:
        x = reshaped(x, replaced(x.shape, axis, count, x.shape[axis] // count))
    return move_axis(x, axis, 0)


def all_gather(
    x: Any,
    axis_name: Any,
    *,
    axis_index_groups: IndexGroups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Any:
    """Every member's `x`, stacked along a new `axis`, or concatenated along it if `tiled`.

    With `to="invarying"`, shard_map's `check_vma` counts the result as the same on all devices.
    """
    if to not in (kinds := ("varying", "invarying", "reduced")):
        raise ValueError(located(f"all_gather's `to` must be one of {kinds}, not {to!r}."))
    role = "replicas" if to == "invarying" else "values"
    groups, axes = _groups(axis_name, axis_index_groups), _axes(axis_name)
    count = math.prod(_sizes(axis_name, groups))

    def gathered(arrays: list[Array]) -> list[Array]:
        for named in reversed(axes):
            arrays = collective(arrays, named, Pattern("gather", groups, role=role))
        flat = (reshaped(y, (count, *y.shape[len(axes) :])) for y in arrays)
        return [_members_placed("all_gather's axis", y, axis, tiled) for y in flat]

    return _on_leaves("all_gather", x, gathered) if axes else x


def psum_scatter(
    x: Any,
    axis_name: Any,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: IndexGroups = None,
    tiled: bool = False,
) -> Any:
    """Of `psum(x)`, member i gets slice i along `scatter_dimension`, or block i if `tiled`."""
    groups = _groups(axis_name, axis_index_groups)
    sizes, what = _sizes(axis_name, groups), "psum_scatter's scatter_dimension"

    def scattered(arrays: list[Array]) -> list[Array]:
        arrays = [_numeric("psum_scatter", y) for y in arrays]
        arrays = [
            _members_first(what, y, scatter_dimension, tiled, math.prod(sizes)) for y in arrays
        ]
        arrays = [reshaped(y, replaced(y.shape, 0, *sizes)) for y in arrays]
        for named in _axes(axis_name):
            arrays = collective(arrays, named, Pattern("scatter", groups))
        return arrays

    return _on_leaves("psum_scatter", x, scattered) if sizes else x


def all_to_all(
    x: Any,
    axis_name: Any,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: IndexGroups = None,
    tiled: bool = False,
) -> Any:
    """Member i gets slice i along `split_axis` of every member, stacked along `concat_axis`.

    If `tiled`, it gets block i of each, concatenated.
    """
    groups = _groups(axis_name, axis_index_groups)
    count = math.prod(sizes := _sizes(axis_name, groups))

    def swapped(arrays: list[Array]) -> list[Array]:
        sent = [_members_first("split_axis", y, split_axis, tiled, count) for y in arrays]
        arrays = [reshaped(y, replaced(y.shape, 0, *sizes)) for y in sent]
        for place, named in enumerate(_axes(axis_name)):
            arrays = collective(arrays, named, Pattern("swap", groups), place)
        received = (reshaped(y, like.shape) for y, like in zip(arrays, sent))
        return [_members_placed("concat_axis", y, concat_axis, tiled) for y in received]

    return _on_leaves("all_to_all", x, swapped)


def pswapaxes(x: Any, axis_name: Any, axis: int, *, axis_index_groups: IndexGroups = None) -> Any:
    """Exchange the axis of the members with the axis `axis` of `x`, which has the same length."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Any, perm: Sequence[tuple[int, int]]) -> Any:
    """Send `x` along each (source, destination) in `perm`. Who is sent nothing gets zeros.

    Over several axes of a mesh, devices are numbered in the mesh's order, whatever the tuple's.
    """
    names, order = _names(axis_name), current_mesh().axis_names
    names = sorted(names, key=order.index) if {*names} <= {*order} else names
    axis, pairs = _only_axis("ppermute", tuple(names)), list(perm)
    wrapped = sorted((int(a) % axis.size, int(b) % axis.size) for a, b in pairs)
    if any(len(set(ends)) < len(pairs) for ends in zip(*wrapped)):
        problem = f"ppermute's perm={pairs} repeats a source or a destination."
        raise ValueError(located(problem, f"The axis {axis} has {axis.size} members."))
    pattern = Pattern("permute", pairs=tuple(wrapped))
    return _on_leaves("ppermute", x, lambda arrays: collective(arrays, axis, pattern))


def pbroadcast(x: Any, axis_name: Any, source: int) -> Any:
    """Every member gets the `x` of member `source`. It sends as much as `all_gather`."""
    if not 0 <= source < (count := axis_size(axis_name)):
        raise ValueError(located(f"pbroadcast's source={source} is not one of {count} members."))
    return trees.map_leaves(lambda every: every[source], all_gather(x, axis_name))


def pshuffle(x: Any, axis_name: Any, perm: Sequence[int]) -> Any:
    """Member i gets the `x` of member `perm[i]`."""
    if sorted(perm) != list(range(axis_size(axis_name))):
        raise ValueError(located(f"pshuffle's perm={perm} is not a permutation of the members."))
    return ppermute(x, axis_name, [(source, place) for place, source in enumerate(perm)])


def axis_index(axis_name: Any) -> Array:
    """This member's number, an int32 scalar."""
    index: Array = scalar(0, dtypes.int32)
    for axis in _axes(axis_name):
        index = index * axis.size + member_index(axis)
    return index


def axis_size(axis_name: Any) -> int:
    """The number of members, as a Python integer."""
    return math.prod(_sizes(axis_name, None))

"""Collectives: operations among the members of a named axis.

Over an axis of vmap they become array operations when that vmap is applied. Over processes they
are exchanges, and so effects. Over the axes of a mesh they are pure, since all devices run the same
program, and become exchanges just before it is compiled.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array, Constant
from functrace.core.axes import NamedAxis, Pattern, Route
from functrace.core.errors import NotLinearError, TracedValueError, located
from functrace.core.primitive import Linear, Primitive
from functrace.core.types import ArrayType
from functrace.primitives.indexed import gather
from functrace.primitives.messages import REDUCTIONS, exchange, exchanged_types
from functrace.primitives.movement import broadcast_to, move_axis, reshaped
from functrace.primitives.pointwise import converted, like, select
from functrace.primitives.reductions import reduced

_TRANSPOSES = {"gather": "scatter", "scatter": "gather"}


def group_size(axis: NamedAxis, pattern: Pattern) -> int:
    return pattern.group_size(axis.size)


def _infer(*types: ArrayType, axis: NamedAxis, pattern: Pattern, place: int) -> Any:
    return exchanged_types(types, pattern, place, axis.size)


def collective(
    operands: Sequence[Array], axis: NamedAxis, pattern: Pattern, place: int = 0
) -> list[Array]:
    """`place` is the position of the array axis that runs over the members, where there is one."""
    if not operands:
        return []
    if axis.is_alone:
        alone = (as_array_operation(x, False, axis, pattern, place) for x in operands)
        return [reshaped(x, x.shape[1:]) if differs else x for x, differs in alone]
    primitive = over_devices if axis.of_devices else over_processes if axis.world else over_slices
    return primitive(*operands, axis=axis, pattern=pattern, place=place)


def _on_present(values: Sequence[Array | None], **params: Any) -> list[Array | None]:
    results = iter(collective([x for x in values if x is not None], **params))
    return [None if x is None else next(results) for x in values]


def _jvp(
    tangents: Sequence[Array | None],
    results: Sequence[Array],
    *operands: Array,
    pattern: Pattern,
    **params: Any,
) -> list[Array | None]:
    if pattern.op not in ("max", "min"):
        return _on_present(
            tangents, pattern=dataclasses.replace(pattern, role="tangents"), **params
        )
    # As along an array's axis, members that tie share the derivative equally.
    total = Pattern("sum", pattern.groups, role="tangents")
    wins = [None if t is None else x == y for t, x, y in zip(tangents, operands, results)]
    pairs = [(win, t) for win, t in zip(wins, tangents) if win is not None and t is not None]
    counts = collective([converted(win, dtypes.int32) for win, _ in pairs], pattern=total, **params)
    sums = collective([select(win, t, like(t, 0)) for win, t in pairs], pattern=total, **params)
    means = (x / converted(count, x.dtype) for x, count in zip(sums, counts))
    return [None if t is None else next(means) for t in tangents]


def _transpose(
    cotangents: Sequence[Array | None], *operands: Any, pattern: Pattern, **params: Any
) -> list[Array | None]:
    if pattern.op in ("max", "min"):
        raise NotLinearError(located(f"Cannot transpose p{pattern.op}, which is not linear."))
    op, pairs = _TRANSPOSES.get(pattern.op, pattern.op), tuple(x[::-1] for x in pattern.pairs)
    wanted = [t if isinstance(x, Linear) else None for t, x in zip(cotangents, operands)]
    return _on_present(wanted, pattern=Pattern(op, pattern.groups, pairs, "cotangents"), **params)


def _numbers(values: Any) -> Array:
    data = np.array(values, np.int32)
    return Constant(data, ArrayType(data.shape, data.dtype))


def as_array_operation(
    x: Array, differs: bool, axis: NamedAxis, pattern: Pattern, place: int
) -> tuple[Array, bool]:
    """The result, and whether it `differs` between members and so has a leading axis over them."""
    x = x if differs else broadcast_to(x, (axis.size, *x.shape))
    if pattern.groups:
        # The groups become one more axis of the operand.
        table, whole = np.transpose(pattern.groups), NamedAxis(axis.name, len(pattern.groups[0]))
        x, differs = as_array_operation(
            gather(x, _numbers(table)), True, whole, Pattern(pattern.op), place + 1
        )
        member, group = map(_numbers, np.unravel_index(np.argsort(table, axis=None), table.shape))
        return gather(x, member, group) if differs else gather(x, group), True
    if pattern.op in REDUCTIONS:
        return reduced(x, REDUCTIONS[pattern.op], [0]), False
    if pattern.op == "gather":
        return move_axis(x, 0, place), False
    if pattern.op == "scatter":
        return move_axis(reduced(x, "add", [0]), place, 0), True
    if pattern.op == "swap":
        return move_axis(move_axis(x, place + 1, 0), 1, place + 1), True
    sources = {destination: source for source, destination in pattern.pairs}
    # A read beyond the end gives zeros.
    return gather(x, _numbers([sources.get(k, axis.size) for k in range(axis.size)])), True


def _unresolved(*operands: Any, axis: NamedAxis, **params: Any) -> NoReturn:
    raise TracedValueError(
        located(
            f"A collective over the axis {axis} has no value for one member by itself.",
            "It cannot decide a Python `if`, or be in a custom_vmap function, or in a branch or "
            "loop that differs between slices and has effects. Compute it outside of those.",
        )
    )


def _as_exchange(*operands: Array, axis: NamedAxis, pattern: Pattern, place: int) -> list[Array]:
    assert axis.world
    route = Route(axis.size, axis.world.link, of_processes=True)
    return exchange(*operands, route=route, pattern=pattern, place=place)


over_slices = Primitive("collective", _infer, _unresolved, _jvp, _transpose, multiple_results=True)
over_processes = Primitive(
    "collective",
    _infer,
    _as_exchange,
    _jvp,
    _transpose,
    decompose=_as_exchange,
    multiple_results=True,
    runs_programs=True,
    has_effects=True,
)
over_devices = Primitive("collective", _infer, _unresolved, _jvp, _transpose, multiple_results=True)
slice_index = Primitive("axis_index", lambda *, axis: ArrayType((), dtypes.int32), _unresolved)
device_index = Primitive("axis_index", slice_index.infer, _unresolved)


def member_index(axis: NamedAxis) -> Array:
    if axis.is_alone:
        return _numbers(0)
    if axis.of_devices:
        return device_index(axis=axis)
    # A process's number is data, not a literal, so that all processes compile the same code.
    return reshaped(_numbers([axis.world.rank]), ()) if axis.world else slice_index(axis=axis)

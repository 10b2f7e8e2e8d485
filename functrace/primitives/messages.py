"""Exchanges: collectives among the devices or processes that run a program, known by number.

A back end lowers an exchange to its own link, such as NCCL. Any other becomes a few messages
through the host, each of which holds many operands. Exchanges are effects: every member makes them
in program order, whether or not it uses their results.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.axes import Pattern, Route
from functrace.core.devices import device_of
from functrace.core.primitive import Primitive
from functrace.core.types import ArrayType
from functrace.primitives import movement
from functrace.primitives.movement import move_axis, replaced, reshaped
from functrace.primitives.pointwise import converted
from functrace.primitives.reductions import reduced

_MAX_MESSAGE = 1 << 26  # in bytes, unless one operand is larger
REDUCTIONS = {"sum": "add", "max": "max", "min": "min"}


def exchanged_types(
    types: Sequence[ArrayType], pattern: Pattern, place: int, members: int
) -> list[ArrayType]:
    """`place` is the position of the array axis that runs over a group, where there is one."""

    def shape(x: ArrayType) -> tuple[int, ...]:
        if pattern.op == "gather":
            return (*x.shape[:place], pattern.group_size(members), *x.shape[place:])
        return replaced(x.shape, place) if pattern.op == "scatter" else x.shape

    return [x.with_shape(shape(x)) for x in types]


def _infer(*types: ArrayType, route: Route, pattern: Pattern, place: int = 0, **_: Any) -> Any:
    return exchanged_types(types, pattern, place, route.size)


def _receive(xp: Any, results: Any, x: Any, *, route: Route, pattern: Pattern, what: str) -> None:
    world = route.world()
    device_of(xp).through_host(x, results[0], lambda *pair: world.exchange(pattern, what, *pair))


def _send(xp: Any, x: Any, **params: Any) -> Any:
    (type,) = _infer(ArrayType(x.shape, x.dtype), **params)
    _receive(xp, results := [xp.empty(type.shape, x.dtype)], xp.ascontiguousarray(x), **params)
    return results


# `what` describes the contents, for members to compare.
_message = Primitive("message", _infer, _send, multiple_results=True, has_effects=True)
_message.fill = _receive  # the pages of a new array would cost as much as the message


def _bundles(operands: Sequence[Array]) -> Iterator[list[int]]:
    """The positions of the operands in each message."""
    for dtype in dict.fromkeys(x.dtype for x in operands):
        bundle: list[int] = []
        size = 0
        for position, x in enumerate(operands):
            if x.dtype != dtype:
                continue
            if bundle and size + x.nbytes > _MAX_MESSAGE:
                yield bundle
                bundle, size = [], 0
            bundle.append(position)
            size += x.nbytes
        yield bundle


def described(operands: Sequence[Array], place: int) -> str:
    return ", ".join(str(x.type) for x in operands) + (f" along axis {place}" if place else "")


def _as_messages(*operands: Array, route: Route, pattern: Pattern, place: int) -> list[Array]:
    """A message is flat, but for a leading axis over the members where the pattern has one."""
    types = exchanged_types([x.type for x in operands], pattern, place, route.size)
    count, what = pattern.group_size(route.size), described(operands, place)
    is_sliced = pattern.op in ("scatter", "swap")

    def packed(x: Array) -> Array:
        # Half precision is summed in float32, as along an array's axis.
        widens = x.dtype in dtypes.HALF and pattern.op in (*REDUCTIONS, "scatter")
        x = converted(x, dtypes.float32 if widens else x.dtype)
        if is_sliced:
            return reshaped(move_axis(x, place, 0), (count, x.size // count))
        return reshaped(x, (x.size,))

    def unpacked(x: Array, type: ArrayType) -> Array:
        if x.ndim == 2:
            x = move_axis(reshaped(x, (count, *replaced(type.shape, place))), 0, place)
        return converted(reshaped(x, type.shape), type.dtype, type.weak_type)

    parts = list(map(packed, operands))
    results: dict[int, Array] = {}
    for bundle in _bundles(parts):
        sent = movement.concatenated([parts[k] for k in bundle], int(is_sliced))
        (received,) = _message(sent, route=route, pattern=pattern, what=what)
        sizes = tuple(parts[k].shape[-1] for k in bundle)
        results.update(zip(bundle, movement.split(received, axis=received.ndim - 1, sizes=sizes)))
    return [unpacked(results[k], type) for k, type in enumerate(types)]


exchange = Primitive(
    "exchange",
    _infer,
    _as_messages,
    decompose=_as_messages,
    composite=True,
    multiple_results=True,
    runs_programs=True,
    has_effects=True,
)

# send(operands, pattern, place, the results' types) -> results
Sender = Callable[[list[Array], Pattern, int, list[ArrayType]], Sequence[Array]]


def over_link(
    send: Sender,
    operands: Sequence[Array],
    route: Route,
    pattern: Pattern,
    place: int,
    reads_in_place: Callable[[Array], bool],
) -> list[Array]:
    """An exchange, for a link that moves any bytes but sums only elements of 4 bytes or more.

    No call of `send` has an empty operand, or sums two element types. Its `place` is 0, unless each
    operand passes `reads_in_place`.
    """
    types = exchanged_types([x.type for x in operands], pattern, place, route.size)
    if pattern.op in ("max", "min"):  # links disagree with us about NaN and the two zeros
        gather = Pattern("gather", pattern.groups, role=pattern.role)
        every = over_link(send, operands, route, gather, 0, reads_in_place)
        return [reduced(x, pattern.op, [0]) for x in every]
    sums, is_sliced = pattern.op in ("sum", "scatter"), pattern.op in ("scatter", "swap")
    own = place if all(map(reads_in_place, operands)) else 0
    calls: dict[Any, dict[int, Array]] = {}
    for position, x in enumerate(operands):
        if sums and x.itemsize < 4:
            x = converted(x, dtypes.float32 if x.dtype in dtypes.INEXACT else np.dtype("i4"))
        if x.size:
            x = move_axis(x, place, own) if is_sliced else x
            calls.setdefault(x.dtype if sums else None, {})[position] = x
    results = [None if type.size else movement.zeros(type) for type in types]
    for sent in calls.values():
        made = exchanged_types([x.type for x in sent.values()], pattern, own, route.size)
        for position, x in zip(sent, send(list(sent.values()), pattern, own, made)):
            x = move_axis(x, own, place) if pattern.op in ("gather", "swap") else x
            results[position] = converted(x, types[position].dtype, types[position].weak_type)
    return results  # type: ignore[return-value]

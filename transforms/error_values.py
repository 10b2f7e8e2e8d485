"""Errors as values: which check failed first, and the arrays that its message needs."""

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import CheckError, Source
from functrace.core.tree_nodes import Rule, register
from functrace.core.types import ArrayType
from functrace.primitives.callback import check
from functrace.primitives.index_checks import first_false
from functrace.primitives.indexed import gather
from functrace.primitives.movement import reshaped, zeros
from functrace.primitives.pointwise import converted, like, select, stop_gradient

# Where an array of a payload is kept. Only one failure is reported, so they all share the slots.
Slot = tuple[ArrayType, int]


class Failure(NamedTuple):
    """A way to fail. `function` takes the arrays in the `slots`, and raises."""

    function: Callable[..., Any]
    slots: tuple[Slot, ...]
    source: Source


@dataclass(frozen=True)
class Layout:
    """The static part of an error. Called with the other part, it raises that error."""

    failures: tuple[Failure, ...] = ()
    slots: tuple[Slot, ...] = ()

    @property
    def types(self) -> list[ArrayType]:
        """Those of an error's `arrays`."""
        return [ArrayType((), dtypes.int32), *(type for type, _ in self.slots)] * bool(
            self.failures
        )

    def __add__(self, other: "Layout") -> "Layout":
        return Layout(self.failures + other.failures, (*dict.fromkeys(self.slots + other.slots),))

    def __repr__(self) -> str:
        return f"{len(self.failures)} checks"

    def __call__(self, code: Any, *payload: Any) -> NoReturn:
        failure, held = self.failures[int(code) - 1], dict(zip(self.slots, payload))
        try:
            failure.function(*(held[slot] for slot in failure.slots))
        except (CheckError, IndexError) as cause:
            error = CheckError(str(cause))
            error.__notes__ = getattr(cause, "__notes__", [f"  at {failure.source}"])
        raise error


class Error:
    """The first check that failed in a function under `checkify`, if any did.

    It is a pytree, so it can leave `jit`, loops and `vmap`. Mapped, it has one for each slice.
    """

    def __init__(self, layout: Layout, arrays: Sequence[Any]) -> None:
        # The first array is a code: 0, or the number of a failure from 1. The rest fill the slots.
        # There are none if nothing can fail.
        self.layout, self.arrays = layout, list(arrays)

    def get_exception(self) -> Exception | None:
        """The exception that describes the error, or None if there was none."""
        if not self.arrays:
            return None
        codes, messages = np.asarray(self.arrays[0]), []
        for place in map(tuple, np.argwhere(codes).tolist()):
            try:
                self.layout(*(x[place] for x in self.arrays))
            except CheckError as error:
                if not place:
                    return error
                messages.append(f"at mapped index {', '.join(map(str, place))}: {error}")
        return CheckError("\n".join(messages)) if messages else None

    def get(self) -> str | None:
        """The error's message, or None if there was none."""
        exception = self.get_exception()
        return None if exception is None else str(exception)

    def throw(self) -> None:
        """Raise `errors.CheckError` if there was an error. Under `checkify`, pass it on."""
        if not self.arrays or not np.prod(np.shape(self.arrays[0])):
            return
        if not isinstance(self.arrays[0], Array) and not np.any(self.arrays[0]):
            return
        code, *payload = map(as_array, self.arrays)
        if rank := code.ndim:
            rows = [reshaped(x, (code.size, *x.shape[rank:])) for x in (code, *payload)]
            first = first_false(rows[0] == 0)
            code, *payload = (gather(x, first) for x in rows)  # past the end, it reads zero
        check(code == 0, code, *payload, function=self.layout, kind="error")

    def __repr__(self) -> str:
        return f"Error({self.layout})"

    def __str__(self) -> str:
        return f"Error({self.get()})"


register(Error, Rule(lambda error: (error.arrays, error.layout), Error))
NO_ERROR = Error(Layout(), [])


def error_unless(
    holds: Array, function: Callable[..., Any], payload: Sequence[Array], source: Source
) -> Error:
    """The value of one check."""
    payload = [converted(x, x.dtype) for x in payload]
    payload = [stop_gradient(x) if x.dtype in dtypes.INEXACT else x for x in payload]
    if isinstance(function, Layout):
        return Error(function, payload)
    seen: collections.Counter[ArrayType] = collections.Counter()
    slots = []
    for x in payload:
        slots.append((x.type, seen[x.type]))
        seen[x.type] += 1
    layout = Layout((Failure(function, tuple(slots), source),), tuple(slots))
    return Error(layout, [converted(~holds, dtypes.int32), *payload])


def blank(layout: Layout) -> Error:
    """No error, with room for any of the layout's."""
    return Error(layout, [zeros(type) for type in layout.types])


def _renumbered(code: Array, offset: int) -> Array:
    return select(code == 0, code, code + like(code, offset)) if offset else code


def laid_out(error: Error, layout: Layout, offset: int) -> Error:
    """`error` in a larger layout, in which `offset` failures come before its own."""
    if not error.arrays:
        return blank(layout)
    held = dict(zip(error.layout.slots, error.arrays[1:]))
    payload = [held[slot] if slot in held else zeros(slot[0]) for slot in layout.slots]
    return Error(layout, [_renumbered(error.arrays[0], offset), *payload])


def first_of(earlier: Error, later: Error, offset: int | None = None) -> Error:
    """`earlier` if it holds an error, and otherwise `later`.

    With an `offset`, the layout of `earlier` already has the failures of `later` from there on.
    """
    if not earlier.arrays or not later.arrays:
        return earlier if earlier.arrays else later
    layout = earlier.layout + later.layout if offset is None else earlier.layout
    offset = len(earlier.layout.failures) if offset is None else offset
    code = _renumbered(later.arrays[0], offset)
    failed, held = earlier.arrays[0] != 0, dict(zip(earlier.layout.slots, earlier.arrays[1:]))
    for slot, x in zip(later.layout.slots, later.arrays[1:]):
        held[slot] = select(failed, held[slot], x) if slot in held else x
    return Error(layout, [select(failed, earlier.arrays[0], code), *map(held.get, layout.slots)])

"""Warning of a key that is used twice while one function is traced.

Making the same draw again is no mistake if it serves to pick, as when the arrays of a batch are
shuffled, cropped or flipped alike. Nor is making the same split again, for another of its keys.
"""

import math
import numbers
import sys
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.errors import KeyReuseWarning, Source, is_installed, user_source, warn
from functrace.core.primitive import state
from functrace.core.program import Atom, Equation, Var
from functrace.core.settings import config
from functrace.core.tracing import Trace, Tracer
from functrace.primitives import movement
from functrace.primitives.control import cond
from functrace.primitives.indexed import gather
from functrace.primitives.pointwise import select, threefry

_INDEXING = (movement.slice_, movement.reshape)


class _Use(NamedTuple):
    source: Source
    draw: Hashable  # the samplers, and how much they asked for
    start: int  # the equations before it


class _Uses:
    """The keys that one trace has spent."""

    def __init__(self) -> None:
        self.first: dict[Hashable, _Use] = {}
        self.splits: dict[Hashable, Var] = {}
        self.picking: set[Hashable] = set()
        self.warned = False
        self.derived: dict[Atom, Hashable] = {}
        self._kept: list[Any] = []  # what is known by its id must stay alive
        self._equations_seen = 0

    def identity(self, trace: Trace, key: Any) -> Hashable:
        """Equal for the same array, the same static index into it, and the same `fold_in`."""
        if not isinstance(key, Tracer):
            self._kept.append(key)
            return id(key)
        for equation in trace.equations[self._equations_seen :]:
            if equation.primitive in _INDEXING:
                whole = self.derived.get(equation.operands[0], equation.operands[0])
                self.derived[equation.results[0]] = whole, *equation.params.values()
        self._equations_seen = len(trace.equations)
        return self.derived.get(key.variable, key.variable)


_uses: "weakref.WeakKeyDictionary[Trace, _Uses]" = weakref.WeakKeyDictionary()
_reported: set[Source] = set()


def note_fold(result: Array, key: Any, data: Any) -> None:
    """Note that `result` is `fold_in(key, data)`."""
    trace = state.trace
    if trace is None or not config.warn_key_reuse or not isinstance(result, Tracer):
        return
    if isinstance(key, Array) and isinstance(data, (Array, numbers.Integral)):  # these never change
        uses = _uses.get(trace) or _uses.setdefault(trace, _Uses())
        step = uses.identity(trace, data) if isinstance(data, Array) else str(data)
        uses.derived[result.variable] = "fold_in", uses.identity(trace, key), step


def note_split(result: Array, key: Any, shape: tuple[int, ...]) -> None:
    """Note that `result` is `split(key, shape)`."""
    trace = state.trace
    if trace is not None and config.warn_key_reuse and isinstance(result, Tracer):
        uses = _uses[trace]
        uses.splits.setdefault(identity := uses.identity(trace, key), result.variable)
        uses.identity(trace, result)  # which would otherwise overwrite the next entry later
        uses.derived[result.variable] = "split", identity, shape


def _samplers() -> tuple[str, ...]:
    """The functions of this package that the present call came through."""
    names, frame = [], sys._getframe(2)
    while frame.f_globals.get("__package__") == __package__ and frame.f_back:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return tuple(names)


def _picks(equations: Sequence[Equation], hashes: int) -> bool:
    """Whether what is made from the first `hashes` hashes is an index, or chooses whole parts."""
    drawn: set[Atom] = set()
    for equation in equations:
        primitive, operands = equation.primitive, equation.operands
        if primitive is threefry and hashes:
            hashes -= 1
        elif drawn.isdisjoint(operands):
            continue
        elif primitive is gather and not drawn.isdisjoint(operands[1:]):
            return True
        elif primitive in (select, cond) and operands[0] in drawn:
            if operands[0].type.size < sum(x.type.size for x in equation.results):
                return True
        elif any(x in drawn and x.type.dtype in dtypes.SIGNED for x in operands) and any(
            body.uses(gather) for body in equation.bodies()
        ):
            return True
        drawn.update(equation.results)
    return False


def _has_keys_left(equations: Sequence[Equation], keys: Var) -> bool:
    readers = [equation.primitive for equation in equations if keys in equation.operands]
    return set(readers) <= {movement.slice_} and len(readers) < math.prod(keys.type.shape[:1])


def spend(key: Any, amount: int | tuple[int, ...]) -> None:
    """Note that `key` is being used for a number of subkeys, or for hashes of some shape."""
    trace = state.trace
    if trace is None or not config.warn_key_reuse:
        return
    uses = _uses.setdefault(trace, _Uses())
    identity, here = uses.identity(trace, key), user_source()
    use = _Use(here, (_samplers(), amount), len(trace.equations))
    first = uses.first.setdefault(identity, use)
    if first is use or uses.warned or is_installed(here.filename):
        return
    if first.draw == use.draw:
        since = trace.equations[first.start :]
        if identity in uses.splits:
            if _has_keys_left(since, uses.splits[identity]):
                return
        elif identity in uses.picking or _picks(since, amount if isinstance(amount, int) else 1):
            uses.picking.add(identity)
            return
    quiet, uses.warned = here in _reported, True
    if not quiet:
        _reported.add(here)
        warn(
            KeyReuseWarning,
            "A random key is used a second time, so the two draws are not independent.",
            f"Its first use is at {first.source}",
            "Give each use its own key from random.split, or mark this one with random.clone(key).",
            'To silence this: config.update("warn_key_reuse", False).',
        )

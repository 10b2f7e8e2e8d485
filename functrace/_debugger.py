"""pdb on the frames of a function that was traced, with the values that it has when it runs."""

import bdb
import pdb
import sys
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.errors import is_ours
from functrace.core.primitive import state
from functrace.core.tracing import Tracer
from functrace.transforms.control_flow.callbacks import call_for_effect


class _SavedFrame(NamedTuple):
    """A frame at the time of tracing. The variables that held tracers are apart, as pytrees."""

    code: CodeType
    line: int
    globals: dict[str, Any]
    plain: dict[str, Any]
    traced: dict[str, tuple[trees.Tree, list[Any]]]  # a leaf is None in the place of a tracer

    def revived(self, values: list[Array]) -> FrameType:
        """A real frame at the same line. It takes its arrays from the start of `values`."""
        variables = dict(self.plain)
        for name, (tree, leaves) in self.traced.items():
            variables[name] = tree.unflatten([values.pop(0) if x is None else x for x in leaves])
        first = min(self.code.co_firstlineno, self.line)
        text = "\n" * (self.line - first) + "__import__('sys')._getframe()"
        code = compile(text, self.code.co_filename, "eval")
        code = code.replace(co_name=self.code.co_name, co_firstlineno=first)
        return eval(code, self.globals, variables)


def _is_live(x: Any) -> bool:
    return isinstance(x, Tracer) and (x.owner.active or x.variable in state.substitutes)


def _saved(frame: FrameType, tracers: list[Array]) -> _SavedFrame:
    """Its tracers are appended to `tracers`."""
    plain, traced = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals), {}
    for name, value in list(plain.items()) if state.trace is not None else ():
        try:
            leaves, tree = trees.flatten(value)
        except Exception:  # any object may be here, such as a node that is half built
            continue
        if live := list(filter(_is_live, leaves)):
            tracers += live
            traced[name] = tree, [None if _is_live(x) else x for x in leaves]
            del plain[name]
    return _SavedFrame(frame.f_code, frame.f_lineno, frame.f_globals, plain, traced)


def _interact(frames: Sequence[FrameType], streams: dict[str, Any]) -> None:
    class Debugger(pdb.Pdb):  # made here, as a notebook puts its own class in that place
        def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
            return [(frame, frame.f_lineno) for frame in reversed(frames)], len(frames) - 1

        def set_continue(self) -> None:
            """Nothing is being stepped through, and another debugger's hook must stay."""

    debugger = Debugger(nosigint=True, **streams)
    debugger.reset()
    debugger.interaction(frames[0], None)
    if debugger.quitting:
        raise bdb.BdbQuit


def stop_at(
    frame: FrameType | None, count: int | None, only_users: bool, streams: dict[str, Any]
) -> None:
    """When the program runs, open pdb on `count` frames from this one outwards."""
    saved: list[_SavedFrame] = []
    tracers: list[Array] = []
    while frame is not None and len(saved) < (count or sys.maxsize):
        if not saved or not (only_users and is_ours(frame)):
            saved.append(_saved(frame, tracers))
        frame = frame.f_back

    def breakpoint(*arrays: Array) -> None:
        values = list(arrays)
        _interact([frame.revived(values) for frame in saved], streams)

    call_for_effect(breakpoint, tracers, {})

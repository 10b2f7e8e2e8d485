"""Tells the caller's operands from the library's own, for the strict modes of promotion.

The stack is read only when a promotion is about to be refused, so no other call pays for it.
"""

import inspect
import sys
from types import FrameType
from typing import Any

from functrace.core import trees
from functrace.core.errors import is_ours, origin

_OPERATORS = "functrace.primitives.operators"
# An operator that these call directly is the user's function, as in jit(operator.add).
_PLUMBING = (_OPERATORS, "functrace.core", "functrace.transforms", "functrace.tree")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_operator(frame: FrameType) -> bool:
    return _module(frame) == _OPERATORS and "attach_operator" in frame.f_code.co_qualname


def callers_arguments() -> list[Any]:
    """The leaves of the arguments with which the user's code entered the library.

    There are none within an operator that the library wrote, which mixes masks, counts and shapes
    on purpose.
    """
    origin.messages += 1  # the outcome depends on the caller, so the call must not be replayed
    frame = sys._getframe(1)
    while (outer := frame.f_back) is not None and is_ours(outer):
        if _is_operator(frame) and not _module(outer).startswith(_PLUMBING):
            return []
        frame = outer
    named, rest, keywords, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in (*named, rest or "", keywords or "")]
    # Other nodes stay whole: an optimizer's state is the library's, and `self` may be half built.
    return trees.leaves(given, lambda x: type(x) not in (tuple, list, dict))

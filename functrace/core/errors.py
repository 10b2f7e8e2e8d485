"""Error classes, and finding the line of the user's code that an operation came from."""

import linecache
import os
import sys
import threading
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# An editable install maps these two packages to folders beside the main one.
_SIBLINGS = [os.path.dirname(_PACKAGE[:-1]) + os.sep + name for name in ("kernels", "transforms")]
_OUR_FOLDERS = (_PACKAGE, *(folder + os.sep for folder in _SIBLINGS))


class Source(NamedTuple):
    """A line of the user's code."""

    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        return f"{self.filename}:{self.line}" + (f": {text}" if text else "")


class _Origin(threading.local):
    # While an equation is replayed or rewritten, its line stands in for the Python stack.
    source: Source | None = None


origin = _Origin()


def user_source() -> Source:
    """The innermost line outside functrace that led to the current operation."""
    if origin.source is not None:
        return origin.source
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_OUR_FOLDERS) and not filename.endswith("contextlib.py"):
            return Source(filename, frame.f_lineno)
        frame = frame.f_back
    return Source("<unknown>", 0)


def located(problem: str, *advice: str) -> str:
    """An error message: what went wrong, the user's line, then why and what to do."""
    return "\n  ".join([problem, f"at {user_source()}", *advice])


class ShapeError(TypeError, ValueError):
    """The shapes of an operation's operands do not fit together."""


class TracedValueError(TypeError):
    """Python needed the value of an array that is being traced without one."""


class LeakedTracerError(RuntimeError):
    """A traced array was used after the transform that made it had returned."""


class DeviceError(RuntimeError):
    """A device is unusable, or the operands of one operation are on different devices."""


class NotLinearError(TypeError):
    """A function that had to be linear, in order to be transposed, is not."""

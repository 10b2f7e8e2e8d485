"""Error classes, and finding the line of the user's code that an operation came from."""

import contextlib
import functools
import glob
import linecache
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any, NamedTuple, TypeVar

from functrace.core.settings import config

Function = TypeVar("Function", bound=Callable[..., Any])

_CORE = os.path.dirname(__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# An editable install maps these two packages to folders beside the main one.
_SIBLINGS = [os.path.dirname(_PACKAGE[:-1]) + os.sep + name for name in ("kernels", "transforms")]
_OUR_FOLDERS = (_PACKAGE, *(folder + os.sep for folder in _SIBLINGS))
_JIT = tuple(os.path.join(top, "jit", "") for top in (_PACKAGE + "transforms", _SIBLINGS[1]))
# Frames of these libraries lie between ours, or below them.
_OUR_HELPERS = ("contextlib", "cupy", "llvmlite", "numba", "numpy", "opt_einsum", "scipy")
_AT = "\n  at "


def cell_name(filename: str) -> str | None:
    """Such as "In[3]", if a notebook made up this file's name for one of its cells."""
    ipython = sys.modules.get("IPython")
    compiler = getattr(ipython and ipython.get_ipython(), "compile", None)
    described = getattr(compiler, "format_code_name", lambda _: None)(filename)
    return described[1] if described else None


class Source(NamedTuple):
    """A line of the user's code, and which part of its derivative is meant, if any."""

    filename: str
    line: int
    derivative_of: str = ""  # the name of a primitive
    backward: bool = False
    scopes: tuple[str, ...] = ()  # the names around the operation, within its program
    mapped: tuple[int, ...] = ()  # for debug_nans: the lengths of the leading axes that vmap added
    caller: "Source | None" = None  # if this line is an installed library's, the user's own

    def derivative(self, name: str) -> "Source":
        return self if self.derivative_of else _source_at(*self[:2], name, *self[3:])

    def transposed(self) -> "Source":
        return _source_at(*self[:3], True, *self[4:])

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        place = f"{cell_name(self.filename) or self.filename}:{self.line}" + (
            f": {text}" if text else ""
        )
        return f"{place}\n  called from {self.caller}" if self.caller else place


class _Origin(threading.local):
    # While an equation is replayed or rewritten, its line stands in for the Python stack.
    source: Source | None = None
    scopes: tuple[str, ...] = ()  # the names that have been opened within the innermost trace
    messages = 0  # how many errors and warnings have been worded


origin = _Origin()


@functools.lru_cache(maxsize=1024)
def _is_users(filename: str) -> bool:
    is_plumbing = filename.endswith("contextlib.py") or filename.startswith("<frozen importlib")
    return not filename.startswith(_OUR_FOLDERS) and not is_plumbing


_source_at = functools.lru_cache(maxsize=4096)(Source)  # quicker than making one for each equation


def user_source() -> Source:
    """The innermost line outside functrace that led to the current operation."""
    if origin.source is not None:
        return origin.source
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _is_users(frame.f_code.co_filename):
            source = _source_at(frame.f_code.co_filename, frame.f_lineno)
            if (config.record_callers or config.debug_nans) and is_installed(source.filename):
                return source._replace(caller=_own_line(frame))
            return source
        frame = frame.f_back
    return Source("<unknown>", 0)


def _own_line(frame: FrameType | None) -> Source | None:
    """The innermost line outside any library. A jit's trace serves many callers, so stop there."""
    while frame is not None and not (filename := frame.f_code.co_filename).startswith(_JIT):
        if is_outside_libraries(filename):
            return _source_at(filename, frame.f_lineno)
        frame = frame.f_back
    return None


def is_outside_libraries(filename: str) -> bool:
    return _is_users(filename) and not is_installed(filename) and not _is_standard(filename)


def _is_standard(filename: str) -> bool:
    """Whether it is a file of Python's own library, or code that one generated."""
    return filename.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen", "<string"))


@functools.lru_cache(maxsize=1024)
def is_installed(filename: str) -> bool:
    """Whether this file is an installed library's, about which advice would not help the user."""
    folders = (folder for folder in sys.path if filename.startswith(os.path.join(folder, "")))
    return f"-packages{os.sep}" in filename or any(
        os.path.dirname(filename) != folder and glob.glob("*.dist-info", root_dir=folder)
        for folder in filter(None, folders)
    )


@contextlib.contextmanager
def within_scopes(scopes: tuple[str, ...]) -> Iterator[None]:
    """Record equations with these names around them."""
    outer, origin.scopes = origin.scopes, scopes
    try:
        yield
    finally:
        origin.scopes = outer


def module_called_by_user() -> str | None:
    """The module by which the user's line entered functrace. None for an installed library's."""
    module, frame = None, sys._getframe(1)
    while not _is_users(filename := frame.f_code.co_filename) and frame.f_back:
        if not filename.startswith(_CORE):  # the core has only wrappers
            module = frame.f_globals.get("__name__")
        frame = frame.f_back
    return None if is_installed(filename) else module


def located(problem: str, *advice: str, at: Source | None = None) -> str:
    """An error message: what went wrong, the user's line, then why and what to do."""
    origin.messages += 1
    return "\n  ".join([f"{problem}{_AT}{at or user_source()}", *advice])


def warn(category: type[Warning], problem: str, *advice: str) -> None:
    """Issue a warning as from the user's line."""
    origin.messages += 1
    source = user_source()
    warnings.warn_explicit("\n  ".join([problem, *advice]), category, source.filename, source.line)


def is_ours(frame: FrameType) -> bool:
    """Whether this is a frame of functrace, or of a library that it calls."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in _OUR_HELPERS or frame.f_code.co_filename.startswith(_OUR_FOLDERS)


def hide_our_frames(error: Exception) -> None:
    """Shorten the traceback to the user's frames.

    An error of ours that does not name the user's line may be a bug, and keeps the frames that
    led to it from the user's last. A lack of memory is no bug, and is given that line here.
    """
    if config.traceback_filtering == "off":
        return
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    keeping = not any(isinstance(text, str) and _AT in text for text in error.args)
    if keeping and isinstance(error, MemoryError):
        keeping = False
        if type(error) is MemoryError and all(is_ours(entry.tb_frame) for entry in entries):
            error.args = (located(str(error) or "There is not enough memory."),)
    shortened = None
    for entry in reversed(entries):
        ours = is_ours(entry.tb_frame)
        keeping &= ours
        if keeping or not ours:
            shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = shortened


def entry_point(function: Function) -> Function:
    """For a function that runs the user's code: errors leave it without our frames."""

    @functools.wraps(function)
    def entered(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return entered  # type: ignore[return-value]


class ShapeError(TypeError, ValueError):
    """The shapes of an operation's operands do not fit together."""


class TracedValueError(TypeError):
    """Python needed the value of an array that is being traced without one."""


class TracedIndexError(TracedValueError, IndexError):
    """The shape that an index selects depends on a value that is being traced."""


class LeakedTracerError(RuntimeError):
    """A traced array was used after the transform that made it had returned."""


class DeviceError(RuntimeError):
    """A device is unusable, or the operands of one operation are on different devices."""


class NotLinearError(TypeError, NotImplementedError):
    """A function that had to be linear, in order to be transposed, is not."""


class CheckError(AssertionError, ValueError):
    """The condition of a `debug.check` was false, or `checkify` found an error."""


class RecompilationWarning(UserWarning):
    """A function keeps being compiled, for new arguments or for new numbers that it closes over."""


class KeyReuseWarning(UserWarning):
    """One random key was used twice, or at every step of a loop."""

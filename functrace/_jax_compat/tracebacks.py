"""The files whose frames a library wants left out of the tracebacks that it shows."""

import functools
import os
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from functrace.core.errors import entry_point, is_ours
from functrace.core.settings import config

excluded_paths: list[str] = []


def register_exclusion(path: str) -> None:
    """Leave out the frames of a file, or of every file in a folder."""
    excluded_paths.append(path)


def _is_excluded(frame: FrameType) -> bool:
    name = frame.f_code.co_filename
    return any(name == path or name.startswith(os.path.join(path, "")) for path in excluded_paths)


def include_frame(frame: FrameType) -> bool:
    """Whether a frame is the user's."""
    return not is_ours(frame) and not _is_excluded(frame)


def _without_excluded(entry: TracebackType | None) -> TracebackType | None:
    kept, shortened = [], None
    while entry is not None:
        if not _is_excluded(entry.tb_frame):
            kept.append(entry)
        entry = entry.tb_next
    for entry in reversed(kept):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return shortened


def api_boundary(fun: Callable[..., Any], *, repro_api_name: str | None = None) -> Any:
    """`fun`, whose errors leave it without our frames or the excluded ones."""

    @entry_point
    @functools.wraps(fun)
    def filtered(*args: Any, **kwargs: Any) -> Any:
        try:
            return fun(*args, **kwargs)
        except Exception as error:
            if config.traceback_filtering != "off":
                error.__traceback__ = _without_excluded(error.__traceback__)
            raise

    return filtered

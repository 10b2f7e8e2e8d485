"""Locks that a fork waits for. A child would never see them released by another thread."""

import contextlib
import os
import threading
from typing import Any

# Compiling takes many locks, Python's and Numba's among them, and all inside this one.
COMPILING = threading.RLock()

_locks: list[Any] = [COMPILING]
_held = threading.local()


def hold_during_fork(lock: Any) -> None:
    """Add a lock, which nothing may hold while it takes those that were added earlier."""
    _locks.append(lock)


def _take_all() -> None:
    _held.stack = contextlib.ExitStack()
    for lock in _locks:
        _held.stack.enter_context(lock)


def _release_all() -> None:
    _held.stack.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)

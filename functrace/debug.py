"""Looking at values from inside transformed and compiled code.

Each call takes effect once, in program order, when the program runs. Under `vmap` it takes effect
once for each slice if any of its arguments is mapped. Derivatives do not repeat it.
"""

import builtins
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.transforms.callbacks import call_for_effect

__all__ = ["callback", "print"]


def callback(
    callback: Callable[..., Any],
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    **kwargs: Any,
) -> None:
    """Call `callback(*args, **kwargs)` with the values that the arguments have at run time.

    Calls are always in order, whatever `ordered` says. An exception reaches the program's caller.
    """
    if not callable(callback):
        kind = type(callback).__name__
        raise TypeError(located(f"debug.callback needs a function, but got a {kind}."))
    call_for_effect(callback, args, kwargs)


def print(
    fmt: str, *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> None:
    """Print `fmt.format(*args, **kwargs)` with the values that the arguments have at run time."""
    _check_fields(fmt, args, kwargs)

    def printable(leaf: Any) -> Any:
        return (
            np.asarray(leaf) if isinstance(leaf, Array) and leaf.dtype is not dtypes.KEY else leaf
        )

    def show(args: Any, kwargs: Any) -> None:
        args, kwargs = trees.map_leaves(printable, (args, kwargs))
        builtins.print(fmt.format(*args, **kwargs))

    call_for_effect(show, (args, kwargs), {})


class _FieldChecker(string.Formatter):
    """Finds a missing or unused argument while tracing, when the user's line is still known."""

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def check_unused_args(self, used_args: Any, args: Any, kwargs: Any) -> None:
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args]:
            problem = f"The format of debug.print has no field for the arguments {unused}."
            raise ValueError(located(problem, 'Write debug.print("x = {}", x), not an f-string.'))


def _check_fields(fmt: str, args: Any, kwargs: Any) -> None:
    if not isinstance(fmt, str):
        problem = f"debug.print takes a format string first, not a {type(fmt).__name__}."
        raise TypeError(located(problem, 'Write debug.print("{}", x).'))
    _FieldChecker().vformat(fmt, args, kwargs)

"""Looking at values from inside transformed and compiled code.

Each call takes effect once, in program order, when the program runs. Under `vmap` it takes effect
once for each slice if any of its arguments is mapped. Derivatives do not repeat it.
"""

import builtins
import functools
import string
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array, ConcreteArray
from functrace.core.conversion import as_array
from functrace.core.devices import load
from functrace.core.errors import CheckError, entry_point, located
from functrace.core.shardings import Sharding
from functrace.primitives.callback import effect
from functrace.primitives.sharding import Inspection
from functrace.transforms.control_flow.callbacks import call_for_effect, call_unless

__all__ = [
    "breakpoint",
    "callback",
    "check",
    "inspect_array_sharding",
    "print",
    "visualize_array_sharding",
    "visualize_sharding",
]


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
    """Print `fmt.format(*args, **kwargs)` with the values that the arguments have at run time.

    Under `jit`, Python's `print` and f-strings run only while tracing; this prints on every call.
    Output is always in program order, so `ordered` has no effect, and nor has `partitioned`.

    >>> ft.debug.print("x = {}, total = {total}", jnp.arange(3), total=jnp.arange(3).sum())
    x = [0 1 2], total = 3
    """
    _check_fields("debug.print", fmt, args, kwargs)

    def show(args: Any, kwargs: Any) -> None:
        builtins.print(_formatted(fmt, args, kwargs))

    call_for_effect(show, (args, kwargs), {})


def breakpoint(
    *,
    backend: str | None = None,
    filter_frames: bool = True,
    num_frames: int | None = None,
    ordered: bool = False,
    token: Any = None,
    **kwargs: Any,
) -> Any:
    """Open pdb here each time that the program runs, with the values that the variables have then.

    You can evaluate expressions and go `up` and `down`, but not step or change the program's
    values. `continue` resumes it, and `quit` raises `bdb.BdbQuit` from it.

    `num_frames` limits how many frames are kept, from this one outwards, and `filter_frames` leaves
    out functrace's own. Other keywords, such as `stdin` and `stdout`, go to `pdb.Pdb`. It returns
    `token`, and always stops in program order, whether or not that is used.
    """
    if backend not in (None, "pdb", "cli"):
        raise ValueError(located(f"debug.breakpoint has no backend {backend!r}.", "Leave it out."))
    if num_frames is not None and num_frames < 1:
        raise ValueError(located(f"num_frames must be at least 1, not {num_frames}."))
    load("functrace._debugger:stop_at")(sys._getframe(1), num_frames, filter_frames, kwargs)
    return token


@entry_point
def check(condition: Any, message: str = "A check failed.", /, *args: Any, **kwargs: Any) -> None:
    """Raise `errors.CheckError` unless every element of `condition` is true at run time.

    If there are more arguments, their run-time values fill `message.format(*args, **kwargs)`.
    Compiled code tests the condition itself, and calls Python only if it fails.

    >>> check(1 < 2, "expected {} to be the smaller", 1)
    """
    holds = as_array(condition, "The condition of debug.check")
    if holds.dtype != dtypes.bool_:
        problem = f"The condition of debug.check must be boolean, not {holds.type}."
        raise TypeError(located(problem, "Compare it with something, as in `x != 0`."))
    if args or kwargs or not isinstance(message, str):
        _check_fields("debug.check", message, args, kwargs)

    def fail(args: Any, kwargs: Any) -> None:
        raise CheckError(located(_formatted(message, args, kwargs) if args or kwargs else message))

    call_unless(holds.all(), fail, (args, kwargs), {})


def _formatted(fmt: str, args: Any, kwargs: Any) -> str:
    def printable(leaf: Any) -> Any:
        is_data = isinstance(leaf, Array) and leaf.dtype not in dtypes.KEYS
        return np.asarray(leaf) if is_data else leaf

    args, kwargs = trees.map_leaves(printable, (args, kwargs))
    return fmt.format(*args, **kwargs)


class _FieldChecker(string.Formatter):
    """Finds a missing or unused argument while tracing, when the user's line is still known."""

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def check_unused_args(self, used_args: Any, args: Any, kwargs: Any) -> None:
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args]:
            problem = f"The format has no field for the arguments {unused}."
            raise ValueError(located(problem, 'Write "x = {}", x and not an f-string.'))


def _check_fields(name: str, fmt: str, args: Any, kwargs: Any) -> None:
    if not isinstance(fmt, str):
        problem = f"{name} takes a format string before the values, not a {type(fmt).__name__}."
        raise TypeError(located(problem, 'Write "{}", x.'))
    _FieldChecker().vformat(fmt, args, kwargs)


def visualize_sharding(shape: Sequence[int], sharding: Sharding, **style: Any) -> None:
    """Print which device holds which part of an array. It is plain text, in any `style`."""
    for device, index in sharding.devices_indices_map(shape).items():
        ranges = ("{}:{}".format(*part.indices(length)) for part, length in zip(index, shape))
        builtins.print(f"{device} holds [{', '.join(ranges)}]")


def inspect_array_sharding(value: Any, *, callback: Callable[[Sharding], Any]) -> None:
    """Call `callback` with the sharding of each array of the pytree `value`.

    For a traced array that is when its program is partitioned, or on one device when it runs.
    """
    for x in map(as_array, trees.leaves(value)):
        if isinstance(x, ConcreteArray):
            callback(x.sharding)
        else:
            effect(x, function=Inspection(callback), takes=(x.type,))


def visualize_array_sharding(arr: Array, **style: Any) -> None:
    """`visualize_sharding` for each array of a pytree, when `inspect_array_sharding` would tell."""
    for x in map(as_array, trees.leaves(arr)):
        inspect_array_sharding(x, callback=functools.partial(visualize_sharding, x.shape, **style))

"""Run-time checks whose failures are values, which pass through every transform.

Compiled code under `checkify` never calls Python or waits for the device on account of a check.
"""

import contextlib
import enum
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.errors import CheckError, entry_point, located
from functrace.core.settings import config
from functrace.transforms.checkify import Policy, evaluate_checked
from functrace.transforms.control_flow.callbacks import call_unless
from functrace.transforms.error_values import NO_ERROR, Error
from functrace.transforms.staging import name_of, stage

__all__ = [
    "Error",
    "ErrorCategory",
    "JaxRuntimeError",
    "all_checks",
    "automatic_checks",
    "check",
    "check_error",
    "checkify",
    "debug_check",
    "div_checks",
    "float_checks",
    "index_checks",
    "init_error",
    "nan_checks",
    "user_checks",
]


class ErrorCategory(enum.Enum):
    """A kind of error that `checkify` can look for. Sets such as `float_checks` hold these."""

    USER = "user"
    NAN = "nan"
    DIVISION = "division"
    INDEX = "index"


user_checks = frozenset([ErrorCategory.USER])
nan_checks = frozenset([ErrorCategory.NAN])
div_checks = frozenset([ErrorCategory.DIVISION])
index_checks = frozenset([ErrorCategory.INDEX])
float_checks = nan_checks | div_checks
automatic_checks = float_checks | index_checks
all_checks = automatic_checks | user_checks
init_error = NO_ERROR
JaxRuntimeError = CheckError


def checkify(
    f: Callable[..., Any], errors: Iterable[ErrorCategory] = user_checks
) -> Callable[..., tuple[Error, Any]]:
    """A function that returns `(error, f(...))`, where `error` holds the first check that failed.

    `errors` is a union of `user_checks` (`check`, `debug_check` and `debug.check`), `nan_checks`
    (arithmetic gave a NaN), `div_checks` (a divisor was zero) and `index_checks` (an index array
    was out of range).

    >>> def positive(x):
    ...     check(x > 0, "{} is not positive", x)
    ...     return x
    >>> checkify(positive)(-1)[0].get()
    '-1 is not positive (`check` failed)'
    """
    kinds = {ErrorCategory(category).value for category in errors} | {"error"}
    if "user" in kinds:
        kinds |= {"dormant", "assertion"}
    policy = Policy(frozenset(kinds), frozenset({"user", "dormant"} - kinds))

    @entry_point
    def checked(*args: Any, **kwargs: Any) -> tuple[Error, Any]:
        # An index is clamped before any primitive sees it, so its check is made while tracing.
        marking = config.override("check_indices", True)
        with marking if "index" in kinds else contextlib.nullcontext():
            call = lambda: f(*args, **kwargs)
            program, captures, tree = stage(call, [], f"checkify of `{name_of(f)}`")
        outputs, error = evaluate_checked(program, policy, captures)
        return error, tree.unflatten(outputs)

    return checked


def _check(name: str, kind: str, pred: Any, msg: str, args: Any, kwargs: Any) -> None:
    is_flag = isinstance(pred, (bool, np.bool_, np.ndarray, Array))
    if not is_flag or np.shape(pred) or as_array(pred).dtype != dtypes.bool_:
        problem = f"{name} takes a scalar pred of type bool, not {pred!r}."
        raise TypeError(located(problem, "Reduce an array with .all()."))
    for leaf in trees.leaves((args, kwargs)):
        if not isinstance(leaf, (Array, np.ndarray, np.generic, int, float, complex)):
            problem = f"Formatting arguments of {name} must be pytrees of arrays, not {leaf!r}."
            raise TypeError(located(problem, "Put other values into the message itself."))

    def fail(args: Any, kwargs: Any) -> NoReturn:
        raise CheckError(f"{msg.format(*args, **kwargs)} (`check` failed)")

    call_unless(as_array(pred), fail, (args, kwargs), {}, kind)


@entry_point
def check(pred: Any, msg: str, *fmt_args: Any, debug: bool = False, **fmt_kwargs: Any) -> None:
    """Fail unless the scalar `pred` is true, with the message `msg.format(...)` of run-time values.

    Under `checkify` the failure is a value. Elsewhere it raises `errors.CheckError`, from compiled
    code too. With `debug`, it is `debug_check`.
    """
    _check("check", "dormant" if debug else "user", pred, msg, fmt_args, fmt_kwargs)


@entry_point
def debug_check(pred: Any, msg: str, *fmt_args: Any, **fmt_kwargs: Any) -> None:
    """As `check`, but it does nothing, and costs nothing, unless it is under `checkify`."""
    _check("debug_check", "dormant", pred, msg, fmt_args, fmt_kwargs)


@entry_point
def check_error(error: Error) -> None:
    """Raise what `error` holds, if anything. Under `checkify`, that becomes a value again."""
    if not isinstance(error, Error):
        raise TypeError(located(f"check_error takes an Error, not a {type(error).__name__}."))
    error.throw()

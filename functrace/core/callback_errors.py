"""How an exception in a callback reaches the caller of the program.

Code written for JAX catches a `JaxRuntimeError`, and looks in its text for the name of the original
class. Other code catches the original class. One exception serves both.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any


class CallbackError(RuntimeError):
    """A callback raised `original`. The error is also an instance of that exception's class."""

    original: Exception

    def __str__(self) -> str:
        return f"{type(self.original).__name__}: {self.original}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapped, (self.original,)


@functools.lru_cache(maxsize=128)
def _joint_class(kind: type) -> Any:
    if issubclass(CallbackError, kind):
        return CallbackError
    own = {name: vars(CallbackError)[name] for name in ("__str__", "__reduce__", "__module__")}
    return type(CallbackError.__name__, (kind, CallbackError), own)


def _wrapped(error: Any) -> Exception:
    try:
        joint = _joint_class(error.__class__)
        wrapped = joint.__new__(joint, *error.args)
    except TypeError:  # a class that cannot be extended is better left as it is
        return error
    vars(wrapped).update(vars(error), original=error)
    for kind in type(error).__mro__:  # fields that are not in the dictionary, such as `errno`
        for name, field in vars(kind).items():
            is_field = isinstance(field, (types.MemberDescriptorType, types.GetSetDescriptorType))
            if is_field and name not in ("__class__", "__dict__"):
                with contextlib.suppress(AttributeError):
                    field.__set__(wrapped, field.__get__(error))
    return wrapped


def run_callback(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, but an exception from it is a `CallbackError` too."""
    try:
        return function(*args, **kwargs)
    except CallbackError:
        raise
    except Exception as error:
        wrapped = _wrapped(error)
    raise wrapped  # outside the handler, so that the traceback is shown once

"""Names that libraries import, subclass or annotate with, for features that functrace lacks.

Each is a class that has no instances, so `isinstance` is truthfully false. That is safe only where
functrace never makes the thing that JAX would call an instance: a tracer class, say, needs a real
counterpart.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from functrace.core.errors import located


class Absent(type):
    """The type of such names. Calling one, or a subclass of one, raises."""

    jax_name: str
    advice: tuple[str, ...]

    def refuse(cls, *args: Any, **kwargs: Any) -> NoReturn:
        problem = f"functrace has no counterpart of {cls.jax_name}."
        raise NotImplementedError(located(problem, *cls.advice))

    __call__ = __getitem__ = __iter__ = __contains__ = refuse


def absent(jax_name: str, *advice: str) -> Any:
    """The stand-in for a function or class, such as "jax.experimental.hijax.HiPrimitive"."""
    module, _, name = jax_name.rpartition(".")
    return Absent(name, (), {"jax_name": jax_name, "advice": advice, "__module__": module})


def absent_decorator(jax_name: str, *advice: str) -> Callable[..., Any]:
    """For a name that libraries call while they are imported. What it returns raises when used."""
    result = absent(jax_name, *advice)
    return lambda *args, **kwargs: result


def absent_base(jax_name: str, *advice: str) -> Any:
    """For a class whose subclasses libraries instantiate while they are imported.

    An instance raises when it is asked for anything that the subclass does not define.
    """
    missing = absent(jax_name, *advice)

    def look_up(self: Any, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise missing.refuse()

    members = {"__init__": lambda *args, **kwargs: None, "__getattr__": look_up}
    return type(missing.__name__, (), members)

"""What transforms return: callable objects that bind as methods do, and that can be pickled."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from functrace.core.errors import Function, entry_point, located
from functrace.transforms.staging import name_nan_arguments


class Wrapper:
    """It has the name, docstring and signature of the function that it wraps.

    `pickle` must store a decorated function by name, since the name no longer leads to the function
    inside. cloudpickle must store it by value if a worker cannot import it, as from `__main__`.
    Picklers make that choice only for plain functions, so two of those stand for a wrapper.
    """

    # Slots stay out of pickles, and out of the copy that `functools.wraps` makes.
    __slots__ = ("__dict__", "__weakref__", "_proxies")
    _proxies: dict[str, Any]
    __qualname__: str

    def __init__(self, fun: Callable[..., Any]) -> None:
        if not callable(fun):
            raise TypeError(located(f"Expected a function, but got {type(fun).__name__}."))
        functools.update_wrapper(self, fun, updated=())
        self._proxies = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def _proxy(self, attribute: str) -> Any:
        def proxy() -> None:
            pass

        proxy.__module__, proxy.__qualname__ = self.__module__, f"{self.__qualname__}.{attribute}"
        return self._proxies.setdefault(attribute, proxy)

    _name_proxy = property(lambda self: self._proxy("_name_proxy"))
    _state_proxy = property(lambda self: self._proxy("_state_proxy"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        left_out = "__annotations__", "__type_params__"
        state = {name: value for name, value in vars(self).items() if name not in left_out}
        if _named(self.__module__, state.get("__qualname__", "")) is not self:
            return _found_or_blank, (type(self), None), state
        if protocol < 4:  # which has no dotted names
            return self.__qualname__
        # The state comes apart, after the object exists, as a rule may refer to its own function.
        self._state_proxy.state = state
        return _found_or_blank, (type(self), self._name_proxy), self._state_proxy

    def __setstate__(self, state: Any) -> None:
        self._proxies = getattr(self, "_proxies", {})
        if state is not self._proxies.get("_state_proxy"):
            vars(self).update(state if isinstance(state, dict) else state.state)


def _named(module: str, name: str) -> Any:
    step = lambda owner, part: getattr(owner, part, None)
    return functools.reduce(step, name.split("."), sys.modules.get(module))


def _found_or_blank(kind: type, proxy: Any) -> Any:
    if proxy and _named(proxy.__module__, proxy.__qualname__) is proxy:
        return _named(proxy.__module__, proxy.__qualname__.rpartition(".")[0])
    return object.__new__(kind)


class Customized(Wrapper):
    """A function with a rule of the user's. Stacked, these share their `def...` methods."""

    def __getattr__(self, name: str) -> Any:
        inner = vars(self).get("__wrapped__")
        if name.startswith("def") and isinstance(inner, Customized):
            return getattr(inner, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class Transformed(Wrapper):
    """A closure, which a pickle holds as the call that made it."""

    __slots__ = ("_closure",)
    _recipe: functools.partial[Any]

    def __init__(self, fun: Any, closure: Callable[..., Any]) -> None:
        super().__init__(fun)
        self._closure = closure

    def __repr__(self) -> str:
        return f"{self._recipe.func.__name__}({self.__wrapped__!r})"

    def __getattr__(self, name: str) -> Any:
        # Not while unpickling, when the function may still be incomplete.
        if name == "_closure":
            self._closure = self._recipe()._closure
            return self._closure
        fun: Any = self
        while isinstance(fun, Wrapper) and not name.startswith("_"):
            fun = vars(fun).get("__wrapped__")
            if name in getattr(fun, "__dict__", ()):  # such as the fields of a model
                return getattr(fun, name)
        raise AttributeError(f"A transformed function has no attribute {name!r}.")

    @entry_point
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._closure(*args, **kwargs)
        except FloatingPointError as error:
            name_nan_arguments(error, self, args, kwargs)
            raise


def transform(make: Function) -> Function:
    """Decorates `make(fun, ...)`, which returns a closure that stands for `fun`."""

    @functools.wraps(make)
    def apply(*args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        if isinstance(made, Transformed):
            made._recipe = functools.partial(apply, *args, **kwargs)
        return made

    return apply  # type: ignore[return-value]


def transform_of(fun: Any) -> Callable[[Any], Any]:
    """Decorates the closure that a `transform` returns for `fun`."""
    return functools.partial(Transformed, fun)

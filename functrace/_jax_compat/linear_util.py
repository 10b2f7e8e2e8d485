"""Functions under a stack of wrappers, as JAX passes them between its transforms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from functrace.core.settings import config
from functrace.transforms.staging import name_of


class DebugInfo(NamedTuple):
    """Which transform traced which function, and the names of its flat arguments and results."""

    traced_for: str
    func_src_info: str
    arg_names: tuple[str, ...] | None
    result_paths: Any

    @property
    def func_name(self) -> str:
        return self.func_src_info.partition(" ")[0]

    def with_unknown_names(self) -> "DebugInfo":
        return self._replace(arg_names=None, result_paths=None)


class StoreException(Exception):
    """A second result was read before the call that gives it, or was given twice."""


class Store:
    """Holds the second result of a wrapper."""

    def __init__(self, repeatable: bool = False) -> None:
        self._held: list[Any] = []
        self._repeatable = repeatable

    def store(self, val: Any) -> None:
        if self._held and not (self._repeatable and self._held[0] == val):
            raise StoreException("The store is occupied.")
        self._held = [val]

    def reset(self) -> None:
        self._held = []

    @property
    def val(self) -> Any:
        if not self._held:
            raise StoreException("The store is empty.")
        return self._held[0]

    def __bool__(self) -> bool:
        return bool(self._held)


class WrappedFun(NamedTuple):
    """`f` within the `transforms`, the outermost first. `call_wrapped` runs them all."""

    f: Callable[..., Any]
    call_wrapped: Callable[..., Any]
    transforms: tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]
    stores: tuple[Store | None, ...]
    params: tuple[tuple[str, Any], ...]
    debug_info: DebugInfo | None

    def wrap(self, gen: Any, gen_static_args: tuple[Any, ...], out_store: Store | None) -> Any:
        given = () if out_store is None else (out_store,)
        return self._replace(
            call_wrapped=functools.partial(gen, self.call_wrapped, *given, *gen_static_args),
            transforms=((gen, gen_static_args), *self.transforms),
            stores=(out_store, *self.stores),
        )

    def __getattr__(self, name: str) -> str:
        if name != "__name__":
            raise AttributeError(name)
        return name_of(self.f)


def wrap_init(
    f: Callable[..., Any], params: Mapping[str, Any] | None = None, *, debug_info: Any = None
) -> WrappedFun:
    """`f` with no wrappers yet. It will be called with the keywords in `params`."""
    fixed = tuple(sorted((params or {}).items()))
    return WrappedFun(f, functools.partial(f, **dict(fixed)), (), (), fixed, debug_info)


def transformation2(gen: Callable[..., Any]) -> Callable[..., WrappedFun]:
    """Decorates `gen(f, *static, *args, **kwargs)`, giving `wrap(fun, *static)`."""

    @functools.wraps(gen)
    def wrap(fun: WrappedFun, *static: Any) -> WrappedFun:
        return fun.wrap(gen, static, None)

    return wrap


def transformation_with_aux2(gen: Callable[..., Any]) -> Callable[..., tuple[WrappedFun, Any]]:
    """The same for `gen(f, store, ...)`. Wrapping also gives a function that reads the store."""

    @functools.wraps(gen)
    def wrap(fun: WrappedFun, *static: Any, use_eq_store: bool = False) -> tuple[WrappedFun, Any]:
        store = Store(use_eq_store)
        return fun.wrap(gen, static, store), lambda: store.val

    return wrap


def _driven(gen: Callable[..., Any], f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    steps = gen(*args, **kwargs)
    try:
        args, kwargs = next(steps)
        return steps.send(f(*args, **kwargs))
    finally:
        steps.close()  # it may be waiting inside a `with`


def transformation(gen: Callable[..., Any]) -> Callable[..., WrappedFun]:
    """Decorates a generator that yields (args, kwargs), is sent the result, and yields its own."""
    return transformation2(functools.wraps(gen)(functools.partial(_driven, gen)))


def transformation_with_aux(gen: Callable[..., Any]) -> Callable[..., tuple[WrappedFun, Any]]:
    """The same for a generator whose second yield is (result, what to store)."""

    @functools.wraps(gen)
    def storing(f: Callable[..., Any], store: Store, /, *args: Any, **kwargs: Any) -> Any:
        result, aux = _driven(gen, f, *args, **kwargs)
        store.store(aux)
        return result

    return transformation_with_aux2(storing)


def cache(call: Callable[..., Any]) -> Callable[..., Any]:
    """Memoize `call(fun, *args)`. A repeat fills the stores of `fun` as the first call did."""
    known: dict[Any, tuple[Any, tuple[Store | None, ...]]] = {}

    @functools.wraps(call)
    def memoized(fun: WrappedFun, *args: Any) -> Any:
        key = fun.f, fun.transforms, fun.params, args, config.shared_key, config.thread_key
        if key not in known:
            known[key] = call(fun, *args), fun.stores
        else:
            for store, first in zip(fun.stores, known[key][1]):
                if store is not None and first:
                    store.store(first.val)
        return known[key][0]

    memoized.cache_clear = known.clear  # type: ignore[attr-defined]
    return memoized


def merge_linear_aux(aux1: Callable[[], Any], aux2: Callable[[], Any]) -> tuple[bool, Any]:
    """Of two stores of which just one is filled: whether that is the first, and its value."""
    found = []
    for is_first, read in (True, aux1), (False, aux2):
        try:
            found.append((is_first, read()))
        except StoreException:
            continue
    if len(found) != 1:
        raise StoreException(f"One of the two stores must be filled, but {len(found)} are.")
    return found[0]

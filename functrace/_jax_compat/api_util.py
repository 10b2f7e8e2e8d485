"""Adapting functions on pytrees to flat lists of arguments."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from functrace._jax_compat.linear_util import (
    DebugInfo,
    Store,
    WrappedFun,
    transformation2,
    transformation_with_aux2,
)
from functrace.core import trees
from functrace.core.errors import located
from functrace.transforms import staging
from functrace.tree_util import PyTreeDef, tree_flatten


def safe_map(f: Callable[..., Any], *args: Iterable[Any]) -> list[Any]:
    """`list(map(f, *args))`, for arguments of one length."""
    return [f(*items) for items in list(zip(*args, strict=True))]


def fun_signature(fun: Callable[..., Any]) -> inspect.Signature | None:
    """The signature of `fun`, if it has one."""
    try:
        return inspect.signature(fun)
    except (TypeError, ValueError):
        return None


def debug_info(
    traced_for: str,
    fun: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    static_argnums: Sequence[int] = (),
    static_argnames: Sequence[str] = (),
    result_paths_thunk: Any = None,
    sourceinfo: str | None = None,
    signature: inspect.Signature | None = None,
) -> DebugInfo:
    """The names of `fun` and of the leaves of its arguments that are not static."""
    static = {*static_argnames, *(number % len(args) for number in static_argnums if args)}
    given = {k: x for k, x in staging.by_position(args, kwargs).items() if k not in static}
    code = getattr(fun, "__code__", None)
    place = f" at {code.co_filename}:{code.co_firstlineno}" if code else ""
    names = tuple(staging.leaf_names(fun, given))
    return DebugInfo(traced_for, sourceinfo or f"{staging.name_of(fun)}{place}", names, None)


def _stored_flat(store: Store, result: Any) -> list[Any]:
    leaves, tree = tree_flatten(result)
    store.store(tree)
    return leaves


@transformation_with_aux2
def flatten_fun(f: Any, store: Store, in_tree: PyTreeDef, *flat: Any) -> list[Any]:
    """From the leaves of (args, kwargs) to those of the result, whose structure is stored."""
    args, kwargs = in_tree.unflatten(flat)
    return _stored_flat(store, f(*args, **kwargs))


@transformation_with_aux2
def flatten_fun_nokwargs(f: Any, store: Store, in_tree: PyTreeDef, *flat: Any) -> list[Any]:
    """From the leaves of `args` to those of the result, whose structure is stored."""
    return _stored_flat(store, f(*in_tree.unflatten(flat)))


def flatten_axes(
    name: str, treedef: PyTreeDef, axis_tree: Any, *, kws: bool = False, tupled_args: bool = False
) -> list[Any]:
    """The axis of each leaf of `treedef`, given a prefix of it whose leaves are axes or None."""
    try:
        return trees.expand_prefix(axis_tree, treedef)
    except ValueError:
        problem = f"{name} specification must be a tree prefix of the corresponding value"
        raise ValueError(located(f"{problem}: got {axis_tree} for {treedef}.")) from None


@transformation2
def _with_fixed(f: Any, places: Any, fixed: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(fixed) | dict(zip(places, args, strict=True))
    return f(*(given[place] for place in range(len(given))), **kwargs)


def argnums_partial(
    f: WrappedFun,
    dyn_argnums: int | Sequence[int],
    args: Sequence[Any],
    require_static_args_hashable: bool = True,
) -> tuple[WrappedFun, tuple[Any, ...]]:
    """`f` as a function of the chosen arguments alone, and those arguments."""
    numbers = [dyn_argnums] if isinstance(dyn_argnums, int) else list(dyn_argnums)
    chosen = staging.static_arguments("argnums", numbers, args)
    places = tuple(number % len(args) for number in numbers)
    fixed = tuple((place, x) for place, x in enumerate(args) if place not in chosen)
    if require_static_args_hashable:
        try:
            hash(fixed)
        except TypeError as error:
            raise ValueError(located(f"A static argument has no hash: {error}.")) from None
    return _with_fixed(f, places, fixed), tuple(args[place] for place in places)


def donation_vector(
    donate_argnums: Sequence[int], donate_argnames: Sequence[str], in_tree: Any, kws: bool = True
) -> tuple[bool, ...]:
    """For each leaf of (args, kwargs), or without `kws` of `args`, whether it is donated."""
    filled = in_tree.unflatten([object()] * in_tree.num_leaves)
    given = staging.by_position(*filled) if kws else dict(enumerate(filled))
    donated = {*donate_argnums, *donate_argnames}
    return tuple(key in donated for key, x in given.items() for _ in trees.leaves(x))

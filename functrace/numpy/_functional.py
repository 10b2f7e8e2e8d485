"""Applying a function to the rows, slices or pieces of arrays, by way of `vmap`."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from functrace.core import dtypes
from functrace.core.array import Array
from functrace.core.conversion import ArrayLike, as_array
from functrace.core.errors import ShapeError, located
from functrace.core.types import broadcast_shapes
from functrace.numpy._arguments import normalize_axis, static_ints
from functrace.numpy._conversion import asarray
from functrace.primitives.movement import broadcast_to, require_shapes, reshaped, with_unit_axes
from functrace.primitives.operators import cast
from functrace.primitives.pointwise import select, stop_gradient
from functrace.transforms.batching.api import vmap

__all__ = ["apply_along_axis", "apply_over_axes", "piecewise", "vectorize"]

CoreAxes = tuple[str, ...]

_GROUP = r"\((?:\w+(?:,\w+)*)?\)"
_GROUPS = rf"{_GROUP}(?:,{_GROUP})*"


def _parse_signature(signature: str) -> list[list[CoreAxes]]:
    """The names of the core axes of each input, and of each output."""
    compact = "".join(signature.split())
    if not re.fullmatch(f"{_GROUPS}->{_GROUPS}", compact):
        problem = f"vectorize's signature {signature!r} is malformed."
        raise ValueError(located(problem, "Write it like '(m,n),(n)->(m)'."))
    return [
        [tuple(re.findall(r"\w+", group)) for group in re.findall(_GROUP, side)]
        for side in compact.split("->")
    ]


def _record_lengths(what: str, core: Sequence[int], names: CoreAxes, known: dict[str, int]) -> None:
    fits = len(core) == len(names)
    if not fits or any(known.setdefault(name, n) != n for name, n in zip(names, core)):
        problem = f"vectorize got {what} of core shape {tuple(core)} for the axes {names}."
        raise ShapeError(located(problem, f"The lengths so far are {known}."))


def _check_results(results: Any, outputs: list[CoreAxes], known: dict[str, int]) -> None:
    items = results if isinstance(results, tuple) and len(outputs) > 1 else (results,)
    if len(items) != len(outputs):
        problem = f"vectorize's signature needs a tuple of {len(outputs)} results."
        raise TypeError(located(problem))
    for item, names in zip(items, outputs):
        _record_lengths("a result", as_array(item, "A result").shape, names, known)


def _map_over_loop_axes(
    function: Callable[..., Any], arrays: list[Array], cores: list[CoreAxes]
) -> Any:
    """Call `function` on each item of the arrays. The axes before the core axes broadcast."""
    loops = [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, cores)]
    shape = broadcast_shapes(*loops, name="vectorize")
    # An array is left unmapped along the axes that it would be repeated along.
    padded = [(None,) * (len(shape) - len(loop)) + loop for loop in loops]
    mapped = [[own == length for own, length in zip(loop, shape)] for loop in padded]
    for axis in reversed(range(len(shape))):
        function = vmap(function, tuple(0 if flags[axis] else None for flags in mapped))
    squeezed = [
        reshaped(x, (*(n for n, flag in zip(shape, flags) if flag), *x.shape[len(loop) :]))
        for x, flags, loop in zip(arrays, mapped, loops)
    ]
    return function(*squeezed)


def vectorize(
    pyfunc: Callable[..., Any],
    *,
    excluded: Collection[int | str] = frozenset(),
    signature: str | None = None,
) -> Callable[..., Any]:
    """Make a function of scalars broadcast over arrays.

    With a `signature` such as "(m,n),(n)->(m)" it is a function of the arguments' last axes.
    Arguments that are None, or whose position or keyword is `excluded`, are passed as they are.

    Unlike NumPy's, it is `vmap` and not a Python loop, so `pyfunc` must be traceable.

    >>> inner = jnp.vectorize(jnp.dot, signature="(n),(n)->()")
    >>> inner(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10]))
    Array([21, 43], dtype=int32)
    """
    if any(not isinstance(key, (int, str)) or isinstance(key, int) and key < 0 for key in excluded):
        problem = f"vectorize's `excluded` must hold positions and keywords, not {excluded}."
        raise TypeError(located(problem))
    inputs, outputs = (None, None) if signature is None else _parse_signature(signature)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        if unexpected := kwargs.keys() - set(excluded):
            problem = f"A vectorized function got the keywords {sorted(unexpected)}."
            raise TypeError(located(problem, "Pass them by position, or list them in `excluded`."))
        places = [i for i in range(len(args)) if i not in excluded]
        if inputs is not None and len(inputs) != len(places):
            problem = f"The signature {signature!r} takes {len(inputs)} arrays, not {len(places)}."
            raise TypeError(located(problem))
        cores = dict(zip(places, inputs or [()] * len(places)))
        cores = {i: names for i, names in cores.items() if names or args[i] is not None}
        arrays = [asarray(args[i]) for i in cores]
        lengths: dict[str, int] = {}
        for x, (i, names) in zip(arrays, cores.items()):
            _record_lengths(f"argument {i}", x.shape[max(x.ndim - len(names), 0) :], names, lengths)

        def on_items(*items: Array) -> Any:
            given = dict(zip(cores, items))
            results = pyfunc(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if outputs is not None:
                _check_results(results, outputs, lengths)
            return results

        return _map_over_loop_axes(on_items, arrays, list(cores.values()))

    return vectorized


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Array:
    """Call `func1d(row, *args, **kwargs)` on the rows along `axis`. Results take their place.

    Unlike NumPy's, it is `vmap` and not a Python loop, so `func1d` must be traceable.
    """
    x = as_array(arr, "`arr`")
    axis = normalize_axis(axis, x.ndim)
    function: Callable[[Array], Array] = lambda row: func1d(row, *args, **kwargs)
    for _ in range(axis + 1, x.ndim):
        function = vmap(function, -1, -1)
    for _ in range(axis):
        function = vmap(function)
    return function(x)


def apply_over_axes(func: Callable[..., Any], a: ArrayLike, axes: Any) -> Array:
    """Apply the reduction `func(a, axis)` along each of `axes` in turn, and keep them all."""
    x = as_array(a, "`a`")
    for axis in [normalize_axis(one, x.ndim) for one in static_ints(axes, "axes")]:
        result = as_array(func(x, axis), "The result of `func`")
        problem = f"apply_over_axes's `func` turned shape {x.shape} into {result.shape}."
        require_shapes(x.ndim - result.ndim in (0, 1), problem)
        x = result if result.ndim == x.ndim else with_unit_axes(result, [axis])
    return x


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """Each element mapped by the function, or constant, of the last condition that it meets.

    `condlist` holds masks that broadcast to `x`, and `funclist` an item for each. One extra item
    serves the elements that meet none, which otherwise become 0. Unlike in NumPy, a function is
    traced on a scalar, followed by `args` and `kw`. The result has the type of `x`.
    """
    x = as_array(x, "`x`")
    listed = isinstance(condlist, (list, tuple)) or as_array(condlist).ndim > x.ndim
    conditions = [
        cast(condition, dtypes.bool_) for condition in (condlist if listed else [condlist])
    ]
    if len(funclist) - len(conditions) not in (0, 1):
        problem = f"piecewise got {len(conditions)} conditions and {len(funclist)} functions."
        raise ValueError(located(problem, "Give a function for each, and at most one more."))
    otherwise = funclist[-1] if len(funclist) > len(conditions) else 0
    result, free = None, as_array(True)
    for condition, piece in [
        *zip(conditions[::-1], funclist[: len(conditions)][::-1]),
        (free, otherwise),
    ]:
        chosen, free = condition & free, free & ~condition
        if callable(piece):
            # A piece that is undefined outside its own region must not spoil the gradient there.
            guarded = select(chosen, x, stop_gradient(x))
            piece = vectorize(lambda element, f=piece: f(element, *args, **kw))(guarded)
        value = broadcast_to(cast(piece, x.dtype), x.shape)
        result = value if result is None else select(chosen, value, result)
    assert result is not None
    return result

"""Calling Python from traced code: for a value with `pure_callback`, or for its effect."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.callback_errors import run_callback
from functrace.core.conversion import as_array, is_array_like, is_python_scalar, unmasked
from functrace.core.errors import Source, entry_point, located, user_source
from functrace.core.primitive import BATCH_RULES
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.callback import callback, check, effect
from functrace.primitives.index_checks import first_false
from functrace.primitives.indexed import gather
from functrace.primitives.movement import batch_all, reshaped
from functrace.transforms.abstract import leaf_type
from functrace.transforms.batching.interpreter import Axis
from functrace.transforms.control_flow.masked import sequential_map
from functrace.transforms.flags import Flags
from functrace.transforms.staging import flatten_result, name_of

_VMAP_METHODS = (
    "sequential",
    "sequential_unrolled",
    "expand_dims",
    "broadcast_all",
    "legacy_vectorized",
)


def _names_differ(one: Tree, other: Tree) -> bool:
    """A list may stand for a tuple, but other keys would put results in the wrong places."""
    if one == other:
        return False
    names = [[k for path in t.paths() for k in path if isinstance(k, str)] for t in (one, other)]
    return all(names) and names[0] != names[1]


@dataclass(frozen=True, eq=False)
class _TypedCall:
    """The user's function on flat arrays, with its results checked against `gives`."""

    function: Callable[..., Any]
    in_tree: Tree
    out_tree: Tree
    gives: tuple[ArrayType, ...]
    source: Source

    def __repr__(self) -> str:
        return name_of(self.function)

    def __call__(self, *arrays: Array) -> list[np.ndarray]:
        return run_callback(self._call, arrays)

    def _call(self, arrays: Sequence[Array]) -> list[np.ndarray]:
        args, kwargs = self.in_tree.unflatten(arrays)
        leaves, tree = trees.flatten(self.function(*args, **kwargs))
        if len(leaves) != len(self.gives) or _names_differ(tree, self.out_tree):
            raise self._mismatch(str(tree), f"has the structure {self.out_tree}")
        return list(map(self._checked, leaves, self.gives, trees.leaf_paths(self.out_tree)))

    def _checked(self, leaf: Any, type: ArrayType, path: str) -> np.ndarray:
        value = unmasked(leaf)
        # As everywhere, 64-bit NumPy data narrows, and a Python scalar takes any width.
        fits = type.dtype in (value.dtype, dtypes.canonicalize(value.dtype))
        fits |= is_python_scalar(leaf) and value.dtype.kind == type.dtype.kind
        if not fits or value.shape != type.shape:
            found = ArrayType(value.shape, value.dtype)
            raise self._mismatch(f"{found} for result{path}", f"promised {type}")
        return value.astype(type.dtype)

    def _mismatch(self, found: str, expected: str) -> ValueError:
        problem = f"The callback `{self}` returned {found}, but result_shape_dtypes {expected}."
        return ValueError(located(problem, at=self.source))


def _types(operands: Sequence[Array]) -> tuple[ArrayType, ...]:
    return tuple(x.type for x in operands)


def _bind(function: _TypedCall, operands: Sequence[Array], vmap_method: str | None) -> list[Array]:
    types = {"takes": _types(operands), "gives": function.gives}
    return callback(*operands, function=function, vmap_method=vmap_method, **types)


@entry_point
def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)`, run by Python on the host, from inside any transform.

    `result_shape_dtypes` is a pytree whose leaves give each result's shape and type. The callback
    must be pure, since it may be skipped or repeated. To differentiate it, add a custom rule.

    Under `vmap`, `vmap_method` decides: "sequential" calls it once for each slice; "expand_dims"
    calls it once, with a leading axis of length 1 on arguments that are not mapped; and
    "broadcast_all" calls it once, with the full leading axis on every argument.
    """
    if vmap_method is not None and vmap_method not in _VMAP_METHODS:
        raise ValueError(located(f"vmap_method={vmap_method!r} is not one of {_VMAP_METHODS}."))
    operands, function = _typed_call(callback, result_shape_dtypes, (args, kwargs))
    return function.out_tree.unflatten(_bind(function, operands, vmap_method))


@entry_point
def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """As `pure_callback`, for a function with effects: it runs once, in program order.

    Under `vmap` it runs once for each slice, if any of its arguments is mapped.
    """
    operands, function = _typed_call(callback, result_shape_dtypes, (args, kwargs))
    results = effect(*operands, function=function, takes=_types(operands), gives=function.gives)
    return function.out_tree.unflatten(results)


def _typed_call(function: Any, results: Any, arguments: Any) -> tuple[list[Array], _TypedCall]:
    operands, in_tree = flatten_result(arguments, "the arguments of a callback")
    shapes, out_tree = trees.flatten(results)
    gives = tuple(map(leaf_type, shapes))
    return operands, _TypedCall(function, in_tree, out_tree, gives, user_source())


def _batch_callback(
    axis: Axis,
    batched: Flags,
    *operands: Array,
    function: _TypedCall,
    vmap_method: str | None,
    **_: Any,
) -> tuple[list[Array], Flags]:
    everything = (True,) * len(function.gives)
    if vmap_method is None:
        problem = f"vmap needs to be told how to map the callback `{function}`."
        raise NotImplementedError(located(problem, f"Give it a vmap_method: {_VMAP_METHODS}."))
    if vmap_method.startswith("sequential"):
        one_element = lambda *inputs: _bind(function, inputs, vmap_method)
        return sequential_map(one_element, axis, operands, batched), everything
    inputs = list(operands)
    if vmap_method == "broadcast_all":
        inputs = batch_all(batched, operands)
    elif vmap_method == "expand_dims":
        inputs = [x if flag else reshaped(x, (1, *x.shape)) for x, flag in zip(operands, batched)]
    mapped = dataclasses.replace(function, gives=tuple(map(axis.added_to, function.gives)))
    return _bind(mapped, inputs, vmap_method), everything


@dataclass(frozen=True, eq=False)
class _EffectCall:
    """The user's function on flat arrays. `leaves` has None for each of those, among the rest."""

    function: Callable[..., Any]
    tree: Tree
    leaves: tuple[Any, ...]

    def __repr__(self) -> str:
        return name_of(self.function)

    def __call__(self, *arrays: Array) -> list[np.ndarray]:
        remaining = iter(arrays)
        args, kwargs = self.tree.unflatten(
            [next(remaining) if x is None else x for x in self.leaves]
        )
        self.function(*args, **kwargs)
        return []


def _effect_call(
    function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[list[Array], _EffectCall]:
    leaves, tree = trees.flatten((args, kwargs))
    operands = [as_array(leaf) for leaf in leaves if is_array_like(leaf)]
    others = tuple(None if is_array_like(leaf) else leaf for leaf in leaves)
    return operands, _EffectCall(function, tree, others)


def call_for_effect(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Have `function(*args, **kwargs)` called when the program runs. Leaves that are not arrays or
    numbers, such as strings, are passed as they are."""

    def guarded(*args: Any, **kwargs: Any) -> None:
        run_callback(function, *args, **kwargs)

    guarded.__name__ = name_of(function)
    operands, call = _effect_call(guarded, args, kwargs)
    effect(*operands, function=call, takes=_types(operands))


def _batch_effect(
    axis: Axis, batched: Flags, *operands: Array, **params: Any
) -> tuple[list[Array], Flags]:
    results = sequential_map(lambda *inputs: effect(*inputs, **params), axis, operands, batched)
    return results, (True,) * len(results)


def _batch_check(
    axis: Axis, batched: Flags, holds: Array, *operands: Array, **params: Any
) -> tuple[list[Array], Flags]:
    """One check for the whole batch, with the operands of the first that fails."""
    if not axis.size:
        return [], ()
    first = first_false(holds if batched[0] else axis.repeat(holds))
    chosen = [gather(x, first) if flag else x for x, flag in zip(operands, batched[1:])]
    return check(first == axis.size, *chosen, **params), ()


def call_unless(
    holds: Array, function: Callable[..., Any], args: Any, kwargs: Any, kind: str = "assertion"
) -> None:
    """As `call_for_effect` with a function that raises, if the scalar `holds` is false. Under vmap
    it is called once."""
    operands, call = _effect_call(function, args, kwargs)
    check(holds, *operands, function=call, kind=kind)


BATCH_RULES[check] = _batch_check
BATCH_RULES[callback], BATCH_RULES[effect] = _batch_callback, _batch_effect

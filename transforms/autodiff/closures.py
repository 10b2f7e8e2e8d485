"""Turning what a function closes over into arguments: closure_convert and custom_gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.errors import located
from functrace.core.float0 import is_float0
from functrace.core.tracing import Tracer, interpret
from functrace.core.types import ArrayType
from functrace.primitives.movement import zeros
from functrace.primitives.operators import cast
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.custom_rules import custom_vjp
from functrace.transforms.flags import flagged, spread
from functrace.transforms.staging import name_of, stage


def closure_convert(fun: Callable[..., Any], *example_args: Any) -> tuple[Any, list[Array]]:
    """`(converted, values)`, where `converted(*args, *values)` equals `fun(*args)`.

    `values` are the traced floating arrays that `fun` closes over: as arguments, they can be
    given cotangents by a custom rule. `args` must have the types of `example_args`.
    """
    leaves, in_tree = trees.flatten(example_args)
    types, name = list(map(leaf_type, leaves)), f"closure_convert of `{name_of(fun)}`"
    program, captures, out_tree = stage(lambda *xs: fun(*in_tree.unflatten(xs)), types, name)
    hoisted = [isinstance(x, Tracer) and x.dtype in dtypes.INEXACT for x in captures]
    kept = [None if flag else x for x, flag in zip(captures, hoisted)]

    def converted(*args: Any) -> Any:
        given, tree = trees.flatten(args[: len(example_args)])
        values = args[len(example_args) :]
        shapes = [leaf_type(leaf).shape for leaf in given]
        if tree != in_tree or len(values) != sum(hoisted) or shapes != [t.shape for t in types]:
            expected = f"{in_tree.unflatten(types)}, then {sum(hoisted)} closed-over values"
            raise TypeError(located(f"The {name} must be called with {expected}."))
        closed = [new if old is None else old for old, new in zip(kept, spread(values, hoisted))]
        pairs = zip([*closed, *given], program.input_types)
        results = interpret(program, [cast(x, type.dtype, type.weak_type) for x, type in pairs])
        return out_tree.unflatten(results)

    return converted, flagged(captures, hoisted)


def _as_pytree(pull_back: Callable[[Any], Any], result: Any) -> trees.Partial:
    """`pull_back`, with the arrays that it closes over as leaves."""
    leaves, tree = trees.flatten(result)
    types: list[ArrayType] = list(map(leaf_type, leaves))
    flat = lambda *cotangents: pull_back(tree.unflatten(cotangents))
    program, captures, out_tree = stage(flat, types, "the rule of a custom_gradient")

    def run(captures: Sequence[Array], cotangent: Any) -> Any:
        pairs = zip(trees.leaves(cotangent), types)
        given = [zeros(type) if is_float0(x) else x for x, type in pairs]
        return out_tree.unflatten(interpret(program, [*captures, *given]))

    return trees.Partial(run, captures)


def custom_gradient(fun: Callable[..., Any]) -> Callable[..., Any]:
    """A `custom_vjp` from one function, which returns its result and a function from the
    cotangent of that result to those of the arguments.

    >>> @custom_gradient
    ... def square(x):
    ...     return x * x, lambda cotangent: 2 * x * cotangent
    """

    def forward(*args: Any) -> tuple[Any, Any]:
        result, pull_back = fun(*args)
        return result, _as_pytree(pull_back, result)

    def backward(pull_back: Any, cotangent: Any) -> Any:
        cotangents = pull_back(cotangent)
        return cotangents if isinstance(cotangents, (tuple, list)) else (cotangents,)

    function = custom_vjp(functools.wraps(fun, updated=())(lambda *args: fun(*args)[0]))
    function.defvjp(forward, backward)
    return function

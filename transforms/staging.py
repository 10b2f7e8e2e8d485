"""The boundary between the user's functions on pytrees and programs on flat lists of arrays."""

import contextlib
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes, nans, timeline, trees
from functrace.core.array import Array
from functrace.core.constraints import restoring_shardings
from functrace.core.conversion import as_array, is_array_like, is_python_scalar, scalar
from functrace.core.errors import located
from functrace.core.float0 import flatten_values
from functrace.core.program import Program
from functrace.core.refs import RefUses
from functrace.core.settings import config
from functrace.core.tracing import Input, Trace, Tracer
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.operators import narrowed
from functrace.transforms.leaks import LeakCheckingTrace

_NO_REFS = contextlib.nullcontext()


def name_of(function: Any) -> str:
    """What messages call it. A private function of ours goes by the public name that has it."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    module = getattr(function, "__module__", None)
    if type(module) is str and module.startswith("functrace."):
        return _public_name(module, getattr(function, "__qualname__", name), name)
    return name


@functools.lru_cache(maxsize=1024)
def _public_name(module: str, qualified: str, name: str) -> str:
    if not name.startswith("_") and not qualified.endswith(f"<locals>.{name}"):
        return name
    public, outermost = module.partition("._")[0], qualified.partition(".")[0]
    is_exported = outermost[0] != "_" and outermost in vars(sys.modules[public])
    return outermost if is_exported else public


def positional_names(function: Any, follow_wrapped: bool = True) -> list[str]:
    try:
        parameters = inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def require_arguments(transform: str, fun: Any, chosen: Iterable[int | str]) -> None:
    """Refuse the positions and names that no call of `fun` can have."""
    if type(fun) is not types.FunctionType:
        return
    code = fun.__code__
    count = math.inf if code.co_flags & inspect.CO_VARARGS else code.co_argcount
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    any_name = code.co_flags & inspect.CO_VARKEYWORDS or count == math.inf  # as in a wrapper
    unknown = [
        item
        for item in chosen
        if not (-count <= item < count if isinstance(item, int) else any_name or item in names)
    ]
    if unknown:
        problem = f"{transform}'s argnums or argnames have {unknown}, but `{name_of(fun)}` has"
        hint = "Positions count from 0, and include `self`."
        raise ValueError(located(f"{problem} no such one.", hint))


def argument_name(names: Sequence[str], position: int | str) -> str:
    """`names` are the function's `positional_names`."""
    if isinstance(position, str):
        return position
    return names[position] if position < len(names) else f"args[{position}]"


def leaf_names(function: Any, arguments: dict[Any, Any]) -> list[str]:
    """The name of each leaf, such as `batch['x']`, of arguments keyed by position or keyword."""
    names = positional_names(function)
    return [
        argument_name(names, key) + path
        for key, value in arguments.items()
        for path in trees.leaf_paths(trees.flatten(value)[1])
    ]


def leaf_name(function: Any, arguments: dict[Any, Any], leaf: int) -> str:
    return leaf_names(function, arguments)[leaf]


def by_position(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """The arguments keyed by position or keyword, in the order that `(args, kwargs)` flattens."""
    return dict(enumerate(args)) | dict(sorted(kwargs.items()))


def name_nan_arguments(
    error: FloatingPointError, function: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """For `debug_nans`: add to `error` which arguments of this call have the NaN that it means."""

    def leaves() -> Iterator[tuple[str, Any]]:
        arguments = by_position(args, kwargs)
        yield from zip(leaf_names(function, arguments), trees.leaves(list(arguments.values())))

    nans.name_arguments(error, leaves())


def static_arguments(option: str, positions: Sequence[int], args: Sequence[Any]) -> dict[int, Any]:
    """The arguments at `positions`, which may count from the end, in order and by position."""
    if not all(-len(args) <= position < len(args) for position in positions):
        problem = f"{option}={tuple(positions)}, but there are {len(args)} positional arguments."
        raise ValueError(located(problem, "Pass static arguments by position."))
    return {place: args[place] for place in sorted(position % len(args) for position in positions)}


def argument_array(leaf: Any, describe: Callable[[], str]) -> Array:
    """A leaf of an argument, as an array. Python floats stay in double precision.

    A function traced by `stage` sees such an input through `narrowed`.
    """
    if isinstance(leaf, Array):
        return leaf.wide if isinstance(leaf, Tracer) and leaf.wide is not None else leaf
    if is_python_scalar(leaf) and isinstance(leaf, (float, complex)):
        return scalar(leaf, dtypes.float64 if isinstance(leaf, float) else dtypes.complex128, True)
    if not is_array_like(leaf):
        raise TypeError(
            located(
                f"The argument {describe()} is a {type(leaf).__name__}, not an array or a scalar.",
                "Mark it with jit's static_argnums, close over it, or register it as a pytree.",
            )
        )
    return as_array(leaf)


def argument_arrays(leaves: Sequence[Any], describe: Callable[[int], str]) -> list[Array]:
    return [argument_array(leaf, functools.partial(describe, i)) for i, leaf in enumerate(leaves)]


class Staged(NamedTuple):
    """A traced function. `program` takes `captures`, then the inputs; its outputs fill `tree`."""

    program: Program
    captures: list[Array]
    tree: Tree


def flatten_result(result: Any, name: str) -> tuple[list[Array], Tree]:
    leaves, tree = flatten_values(result)
    for position, leaf in enumerate(leaves):
        if not is_array_like(leaf):
            where = f"result{trees.leaf_paths(tree)[position]}"
            problem = f"In {name}, {where} is a {type(leaf).__name__}, not an array or a scalar."
            raise TypeError(located(problem, "Return only arrays, and pytrees of them."))
    return [as_array(leaf) for leaf in leaves], tree


def stage(
    function: Callable[..., Any],
    inputs: Sequence[ArrayType | Input],
    name: str,
    describe: Callable[[int], str] = "number {}".format,
    keep_shardings: bool = False,
    refs: RefUses | None = None,
    captures_scalars: bool = False,
) -> Staged:
    """Trace a function of flat arrays that returns a pytree.

    For errors, `name` is like "jit of `step`", and `describe` names an input by its position.
    With `keep_shardings`, the tree gives the results the shardings that the function gave them.

    Only with `refs` may it use refs from outside. Their contents are then the last of its captures,
    and those that it writes follow its outputs.
    """
    found: list[Tree] = []

    def flat(*arguments: Array) -> list[Array]:
        leaves, tree = flatten_result(function(*map(narrowed, arguments)), name)
        found.append(restoring_shardings(tree, leaves) if keep_shardings else tree)
        return leaves + refs.final() if refs else leaves

    named = lambda place: describe(place) if place < len(inputs) else "of type Ref"
    recorder = (LeakCheckingTrace if config.check_tracer_leaks else Trace)(name, named)
    recorder.captures_scalars = captures_scalars
    with timeline.span("trace", f"trace {name}"), refs.within(recorder) if refs else _NO_REFS:
        program, captures = recorder.run(flat, inputs)
    if refs and refs.initial:
        start, end = len(captures), len(captures) + len(inputs)
        reordered = program.inputs[:start] + program.inputs[end:] + program.inputs[start:end]
        program = Program(reordered, program.equations, program.outputs)
        captures += refs.initial.values()
    return Staged(program, captures, found[0])

"""Checkpoints, and names by which their policies can pick values to save."""

from collections.abc import Callable
from typing import Any

from functrace import checkpoint_policies
from functrace.core import trees
from functrace.core.conversion import as_array
from functrace.core.program import Atom, Literal, Program
from functrace.core.types import ArrayType
from functrace.primitives.barrier import labelled
from functrace.primitives.calls import CALLS
from functrace.transforms import staging
from functrace.transforms.abstract import leaf_type
from functrace.transforms.autodiff.api import vjp
from functrace.transforms.control_flow.checkpoint import checkpoint

__all__ = [
    "checkpoint",
    "checkpoint_name",
    "checkpoint_policies",
    "print_saved_residuals",
    "remat",
    "saved_residuals",
]

remat = checkpoint


def checkpoint_name(x: Any, name: str) -> Any:
    """`x`, with a name that `checkpoint_policies.save_only_these_names` can refer to."""
    return trees.map_leaves(lambda leaf: labelled(as_array(leaf), label=name), x)


def _origin(program: Program, atom: Atom, inputs: list[Any]) -> Any:
    """The equation that computes `atom`, within any calls; or its entry of `inputs`; or None."""
    if isinstance(atom, Literal):
        return None
    if (equation := program.derive("producers", program.producers).get(atom)) is None:
        return inputs[program.inputs.index(atom)]
    if equation.primitive not in CALLS:
        return equation
    body, operands = equation.params["body"], equation.operands
    found = _origin(body, body.outputs[equation.results.index(atom)], [*range(len(operands))])
    return _origin(program, operands[found], inputs) if isinstance(found, int) else found


def saved_residuals(
    f: Callable[..., Any], *args: Any, **kwargs: Any
) -> list[tuple[ArrayType, str]]:
    """The type and the origin of each array that reverse mode keeps for the backward pass of `f`.

    Nothing is computed, so arguments may be `ShapeDtypeStruct`s. Compilation may save fewer.

    >>> f = ft.checkpoint(lambda x: jnp.sin(jnp.sin(x)))
    >>> ft.ad_checkpoint.saved_residuals(f, jnp.ones(3))
    [(float32[3], 'from the argument x')]
    """
    leaves, tree = trees.flatten((args, kwargs))

    def flat(*inputs: Any) -> Any:
        given, named = tree.unflatten(inputs)
        return f(*given, **named)

    saved = lambda *inputs: trees.leaves(vjp(flat, *inputs)[1])
    name = f"saved_residuals of `{staging.name_of(f)}`"
    program, captures, _ = staging.stage(saved, list(map(leaf_type, leaves)), name)
    inputs = [None] * len(captures) + staging.leaf_names(f, staging.by_position(args, kwargs))

    def describe(atom: Atom) -> str:
        found = _origin(program, atom, inputs)
        if found is None or isinstance(found, str):
            return f"from the argument {found}" if found else "from a constant"
        if found.primitive is labelled:
            return f"named {found.params['label']!r} from {found.source}"
        return f"output of {found.primitive.name} from {found.source}"

    return [(atom.type, describe(atom)) for atom in dict.fromkeys(program.outputs)]


def print_saved_residuals(f: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Print `saved_residuals`, one to a line. It shows what a `checkpoint` and its policy save."""
    for type, origin in saved_residuals(f, *args, **kwargs):
        print(type, origin)

"""Tracing the functions given to loops and branches, and checking that their types agree."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functrace.core import dtypes, trees
from functrace.core.array import Array
from functrace.core.conversion import as_array, dtype_and_weakness, is_array_like
from functrace.core.errors import TracedValueError, located
from functrace.core.program import Program
from functrace.core.refs import RefUses, flatten_arguments
from functrace.core.settings import config
from functrace.core.tracing import Input
from functrace.core.trees import Tree
from functrace.core.types import ArrayType
from functrace.primitives.operators import cast
from functrace.transforms.control_flow.bodies import inline_jit_calls, rewired
from functrace.transforms.control_flow.predication import predicating_selects
from functrace.transforms.flags import Flags, flagged, negated
from functrace.transforms.staging import Staged, name_of, stage


def require_functions(construct: str, *functions: Any) -> None:
    for function in functions:
        if not callable(function):
            kind = type(function).__name__
            raise TypeError(located(f"{construct} needs a function, but got a {kind}."))


def leaf_names(name: str, tree: Tree) -> list[str]:
    return [name + path for path in trees.leaf_paths(tree)]


def leaf_arrays(construct: str, name: str, leaves: Sequence[Any], tree: Tree) -> list[Array]:
    for position, leaf in enumerate(leaves):
        if not is_array_like(leaf):
            where, kind = leaf_names(name, tree)[position], type(leaf).__name__
            problem = f"In {construct}, {where} is a {kind}, not an array or a scalar."
            raise TypeError(located(problem, "Close over it, or register it as a pytree."))
    return list(map(as_array, leaves))


def value_without_jit(scalar: Array) -> int | None:
    """Under `disable_jit`, the value that decides a branch, if it has one. Otherwise None."""
    if not config.disable_jit:
        return None
    try:
        return int(scalar)
    except TracedValueError:  # it is mapped, so only the primitive can express the choice
        return None


def widened_like(leaf: Any, type: ArrayType) -> Any:
    """A Python scalar returned in place of a 64-bit array takes that width."""
    if is_array_like(leaf) and dtype_and_weakness(leaf) == (dtypes.canonicalize(type.dtype), True):
        return cast(leaf, type.dtype, weak=type.dtype == dtypes.canonicalize(type.dtype))
    return leaf


def require_same_types(
    problem: str,
    name: str,
    tree: Tree,
    first: tuple[str, Sequence[ArrayType]],
    second: tuple[str, Sequence[ArrayType]],
) -> None:
    """Raise, with the path and both types of every leaf that differs between two places."""
    if all(map(ArrayType.matches, first[1], second[1])):
        return
    differences = [
        f"{leaf} is {a} {first[0]}, but {b} {second[0]}."
        for leaf, a, b in zip(leaf_names(name, tree), first[1], second[1])
        if not a.matches(b)
    ]
    remedy = "Make them agree, with .astype(...) or numpy.broadcast_to(...)."
    raise TypeError(located(problem, *differences, remedy))


class LoopBody(NamedTuple):
    """A traced step. `program` takes `captures`, the carries and the slices, and returns the
    carries and then the leaves of `emitted`. The refs that it writes are its last carries."""

    program: Program
    captures: list[Array]
    initial: list[Array]
    carry: Tree
    emitted: Tree
    refs: RefUses

    @property
    def changing(self) -> Flags:
        """Which carries the step does not simply pass on."""
        inputs = self.program.inputs[len(self.captures) :][: len(self.initial)]
        return tuple(old is not new for old, new in zip(inputs, self.program.outputs))

    def sorted_carries(self, items: Sequence[Any], start: int) -> list[Any]:
        """Of the carries, which begin at `start`, put those that never change first.

        They then count as fixed operands, which are neither copied nor saved at each step.
        """
        changing, end = self.changing, start + len(self.initial)
        still, moving = (flagged(items[start:end], f) for f in (negated(changing), changing))
        return [*items[:start], *still, *moving, *items[end:]]

    def step(self) -> Program:
        """`program`, with the carries that never change as its last fixed operands."""
        inputs = self.sorted_carries(self.program.inputs, len(self.captures))
        outputs = self.sorted_carries(self.program.outputs, 0)[self.changing.count(False) :]
        return rewired(self.program, inputs, outputs)

    def final(self, changed: Sequence[Array]) -> Any:
        """The carry after the loop, given its leaves that change."""
        remaining = iter(changed)
        pairs = zip(self.initial, self.changing)
        return self.restored([next(remaining) if flag else x for x, flag in pairs])

    def restored(self, carries: Sequence[Array]) -> Any:
        """The user's carry, with the refs given their contents of that time."""
        return self.carry.unflatten(self.refs.commit(carries))


def _carrying_refs(staged: Staged, refs: RefUses, count: int) -> tuple[Staged, list[Array]]:
    """A step whose written refs follow its `count` carries, and their first contents."""
    program, captures, tree = staged
    places = dict(zip(refs.initial, itertools.count(len(captures) - len(refs.initial))))
    moved, end = [places[ref] for ref in refs.written], len(captures) + count
    kept = [place for place in range(end) if place not in moved]
    inputs = (*(program.inputs[place] for place in kept + moved), *program.inputs[end:])
    own, contents = program.outputs[: tree.num_leaves], program.outputs[tree.num_leaves :]
    program = Program(inputs, program.equations, own[:count] + contents + own[count:])
    fixed = [x for place, x in enumerate(captures) if place not in moved]
    return Staged(program, fixed, tree), [captures[place] for place in moved]


def stage_loop_body(
    construct: str,
    function: Any,
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    slices: Sequence[Input],
    slice_tree: Tree,
) -> LoopBody:
    """Trace `step(carry, x) -> (carry, y)`, which wraps the user's `function`.

    A weakly typed carry takes the type that the step gives it, and the step is traced again.
    """
    leaves, tree = flatten_arguments(init)
    initial, count = leaf_arrays(construct, "carry", leaves, tree), len(leaves)
    name = f"{construct} of `{name_of(function)}`"
    describe = lambda i: [*leaf_names("carry", tree), *leaf_names("x", slice_tree)][i]

    def flat(*inputs: Array) -> tuple[list[Any], Any]:
        carry, y = step(tree.unflatten(inputs[:count]), slice_tree.unflatten(inputs[count:]))
        new, new_tree = flatten_arguments(carry)
        if new_tree != tree:
            problem = f"In {name}, the carry changes its structure."
            raise TypeError(located(problem, f"It is {tree} on entry, but {new_tree} on exit."))
        return [widened_like(leaf, x.type) for leaf, x in zip(new, initial)], y

    def promoted(leaf: Any, x: Array, new: ArrayType) -> Array:
        if not x.weak_type or x.dtype == new.dtype or new.dtype in dtypes.KEYS:
            return x
        dtype, _ = dtypes.promote((x.dtype, True), (new.dtype, new.weak_type))
        return x if dtype == x.dtype else cast(leaf, dtype)  # `leaf` has all its digits

    while True:
        carries = [Input(x.type, like=x) for x in initial]
        staged = stage(flat, [*carries, *slices], name, describe, refs=(refs := RefUses()))
        types, final = [x.type for x in initial], staged.program.output_types[:count]
        initial = list(map(promoted, leaves, initial, final))
        if types == [x.type for x in initial]:
            break
    problem = f"In {name}, the carry changes its type."
    require_same_types(problem, "carry", tree, ("on entry", types), ("on exit", final))
    if refs.written:
        staged, contents = _carrying_refs(staged, refs, count)
        initial += contents
    program = predicating_selects(inline_jit_calls(staged.program))
    return LoopBody(program, staged.captures, initial, tree, staged.tree.child(1), refs)

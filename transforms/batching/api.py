"""vmap: map a function over an axis of its arguments."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.axes import mapping_over
from functrace.core.devices import load
from functrace.core.errors import ShapeError, located
from functrace.core.float0 import flatten_values
from functrace.core.meshes import NO_MESH, as_names, mesh_context
from functrace.core.refs import Ref, RefUses, sliced, with_ref_arguments, write
from functrace.core.tracing import slice_input
from functrace.core.trees import Tree
from functrace.primitives.movement import move_axis
from functrace.transforms.batching.interpreter import Axis, evaluate_batched
from functrace.transforms.signatures import LikeFunction, P, R
from functrace.transforms.staging import argument_array, by_position, leaf_name, name_of, stage
from functrace.transforms.wrappers import transform, transform_of

_TYPEOF = "functrace.transforms.sharding.explicit_axes:typeof"


def _axis_of_each_leaf(what: str, axes: Any, tree: Tree) -> list[int | None]:
    try:
        return trees.expand_prefix(axes, tree)
    except ValueError:
        raise ValueError(
            located(
                f"vmap's {what}={axes!r} does not match the structure {tree}.",
                *trees.prefix_problems(what, axes, tree),
                "Give one integer or None, or a tuple that has one for each entry.",
            )
        ) from None


def _common_size(
    mapped: dict[int, Array], axis_size: int | None, describe: Callable[[int], str]
) -> int:
    sizes = {x.shape[0] for x in mapped.values()} | (
        {axis_size} if axis_size is not None else set()
    )
    if not sizes:
        raise ValueError(located("vmap has no mapped argument.", "Map one, or pass axis_size."))
    if len(sizes) > 1:
        examples = {x.shape[0]: position for position, x in reversed(mapped.items())}
        found = [f"{describe(position)} has {size}" for size, position in sorted(examples.items())]
        found += [f"axis_size is {axis_size}"] if axis_size is not None else []
        listed = ", and ".join(found)
        problem = f"vmap got inconsistent sizes for array axes to be mapped: {listed}."
        raise ShapeError(located(problem, "Give in_axes=None for an argument that is not mapped."))
    return sizes.pop()


def _check_axis(what: str, axis: int, rank: int, name: Callable[[], str]) -> None:
    if not -rank <= axis < rank:
        problem = f"vmap's {what} asks for axis {axis} of {name()}, which has {rank} axes."
        raise ShapeError(located(problem, f"Use {what}=None for a value that is not mapped."))


def check_axes(name: str, **options: Any) -> None:
    for what, axes in options.items():
        if not all(
            isinstance(a, (int, np.integer)) and type(a) is not bool for a in trees.leaves(axes)
        ):
            raise TypeError(located(f"{name}'s {what} must hold integers and None, not {axes!r}."))


@transform
def vmap(
    fun: Callable[P, R],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable = None,
) -> LikeFunction[P, R]:
    """A function that applies `fun` to every slice along an axis, in one pass.

    `in_axes` gives the mapped axis of each positional argument, or None for one that is shared; it
    may be a prefix of their pytree. Keyword arguments are mapped along axis 0. `out_axes` says
    where the mapped axis goes in each result. Collectives such as `lax.psum` find the axis by
    its `axis_name`. `spmd_axis_name` is the mesh axis that splits it in sharding constraints.

    The mapped axes must have one length, which `axis_size` gives if no argument is mapped.

    >>> rows, weights = jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10])
    >>> ft.vmap(jnp.dot, in_axes=(0, None))(rows, weights)
    Array([21, 43], dtype=int32)
    """
    check_axes("vmap", in_axes=in_axes, out_axes=out_axes)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    def over_refs(leaves: list[Any], tree: Tree, axes: list[Any], places: list[int]) -> Any:
        def flat(*inputs: Any) -> Any:
            args, kwargs = tree.unflatten(inputs)
            return fun(*args, **kwargs)

        options = tuple(axes), (out_axes, 0), axis_name, axis_size, spmd_axis_name
        with sliced(leaves, places) as contents:
            result, written = vmap(with_ref_arguments(flat, places), *options)(*contents)
        for place, x in written.items():
            write(leaves[place], move_axis(x, 0, axes[place]))
        return result

    @transform_of(fun)
    def mapped_function(*args: Any, **kwargs: Any) -> Any:
        leaves, in_tree = flatten_values((args, kwargs))
        axes = _axis_of_each_leaf("in_axes", in_axes, in_tree.child(0))
        axes += [0] * (len(leaves) - len(axes))
        if places := [k for k, x in enumerate(leaves) if type(x) is Ref and axes[k] is not None]:
            return over_refs(leaves, in_tree, axes, places)
        describe = functools.partial(leaf_name, fun, by_position(args, kwargs))
        mapped = {}
        for position, (leaf, place) in enumerate(zip(leaves, axes)):
            if place is not None:
                name = functools.partial(describe, position)
                x = argument_array(leaf, name)
                _check_axis("in_axes", place, x.ndim, name)
                mapped[position] = move_axis(x, place, 0)
        names = as_names(spmd_axis_name)
        if not names and mapped and mesh_context() is not NO_MESH:  # an explicit axis may split it
            names = as_names(load(_TYPEOF)(next(iter(mapped.values()))).sharding.spec[0])
        axis = Axis(_common_size(mapped, axis_size, describe), axis_name, names)

        def one_slice(*slices: Array) -> Any:
            given = dict(zip(mapped, slices))
            args, kwargs = in_tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
            with mapping_over(axis.name, axis.size):
                return fun(*args, **kwargs)

        inputs = [slice_input(x, mapped=True) for x in mapped.values()]
        name_input = lambda number: describe(list(mapped)[number])
        refs = RefUses(has_values=True)
        program, captures, out_tree = stage(
            one_slice, inputs, f"vmap of `{name_of(fun)}`", name_input, refs=refs
        )
        flags = [False] * len(captures) + [True] * len(mapped)
        outputs, batched = evaluate_batched(program, axis, [*captures, *mapped.values()], flags)
        if any(batched[out_tree.num_leaves :]):
            problem = "Under vmap, the slices write different values to one Ref."
            raise ValueError(located(problem, "Return the values, and write them afterwards."))
        refs.commit(outputs)

        def placed(position: int, place: int | None) -> Array:
            x, name = outputs[position], lambda: f"result{trees.leaf_paths(out_tree)[position]}"
            if place is None and batched[position]:
                problem = f"vmap's out_axes is None for {name()}, which differs between slices."
                raise ValueError(located(problem))
            if place is None:
                return x
            x = x if batched[position] else axis.repeat(x)
            _check_axis("out_axes", place, x.ndim, name)
            return move_axis(x, 0, place)

        wanted = _axis_of_each_leaf("out_axes", out_axes, out_tree)
        return out_tree.unflatten([placed(*pair) for pair in enumerate(wanted)])

    return mapped_function

"""shard_map: run a function on each device's shard of its arguments."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

from functrace.core import trees
from functrace.core.array import Array
from functrace.core.axes import bindings, checked_axes, mapping_over
from functrace.core.constraints import constrained, spelled, with_devices
from functrace.core.errors import TracedValueError, located
from functrace.core.meshes import AbstractMesh, AxisType, Mesh, current_mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import state
from functrace.core.program import Program
from functrace.core.sharded_array import shards_of
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import Input, suspended
from functrace.core.trees import Tree
from functrace.primitives import sharding as primitives
from functrace.sharding._meshes import get_abstract_mesh, use_abstract_mesh
from functrace.sharding._terms import stacked, stacked_spec
from functrace.transforms import staging
from functrace.transforms.sharding.explicit_axes import explicit_spec
from functrace.transforms.sharding.traced_variance import variance_of
from functrace.transforms.sharding.variance import (
    named_by,
    of_outputs,
    unreduced_names,
    without_unreduced,
)
from functrace.transforms.wrappers import transform, transform_of

Grid = Mesh | AbstractMesh


@contextlib.contextmanager
def _manual(mesh: AbstractMesh, names: Sequence[Hashable], checked: bool) -> Iterator[None]:
    """Bind the axes `names` for collectives."""
    outer = [name for name in get_abstract_mesh().manual_axes if name in mesh.axis_names]
    inner = mesh.update_axis_types(dict.fromkeys([*outer, *names], AxisType.Manual))
    with use_abstract_mesh(inner), contextlib.ExitStack() as bound:
        for name in names:
            bound.enter_context(mapping_over(name, mesh.shape[name], True, checked))
        yield


def _specs(what: str, specs: Any, tree: Tree, mesh: Grid, names: Sequence[Hashable]) -> list[Any]:
    """A spec or None for each leaf of `tree`."""
    for spec in trees.leaves(specs):
        if not isinstance(spec, PartitionSpec):
            raise TypeError(located(f"shard_map's {what} must be PartitionSpecs, not {spec!r}."))
        is_copied = spec.reduced and what == "in_specs"
        NamedSharding(mesh, stacked_spec(spec, mesh) if is_copied else spec)
        if (
            not named_by(spec) | spec.unreduced | spec.reduced <= {*names}
            or PartitionSpec.UNCONSTRAINED in spec
        ):
            raise ValueError(located(f"shard_map's {what} has {spec}, but it maps only {names}."))
    try:
        return trees.expand_prefix(specs, tree)
    except ValueError:
        problem = f"shard_map's {what} must be a tree prefix of {tree}, but it is {specs!r}."
        raise ValueError(located(problem)) from None


def _split_among(names: Collection[Hashable], params: dict[str, Any]) -> list[Hashable]:
    """Those that are mapped and have several devices. Along the rest, nothing can differ."""
    return [name for name in params["axes"] if name in names and params["mesh"].shape[name] > 1]


def _require_replicas(
    body: Program, params: dict[str, Any], specs: Sequence[PartitionSpec], tree: Tree
) -> None:
    shown = lambda place: f"shard_map's out_specs{trees.leaf_paths(tree)[place]} is {specs[place]}"
    found = of_outputs(body, list(map(named_by, params["in_specs"])))
    for place, (differing, spec) in enumerate(zip(found, specs)):
        free = named_by(spec) | spec.unreduced
        if names := _split_among(spec.unreduced - differing, params):
            problem = f"{shown(place)}, but the devices along {names} share"
            remedy = "Use lax.pcast, or name the reduced and unreduced axes in in_specs."
            raise ValueError(located(f"{problem} that result, and have no terms of it.", remedy))
        if names := _split_among(differing - free, params):
            problem = f"{shown(place)}, which requires replication along"
            problem += f" {names}, but that result may differ between those devices."
            remedy = "Name the axes in the spec, apply lax.psum or pmean, or pass check_vma=False."
            raise ValueError(located(problem, remedy))


def _shared_value(part: Program, operands: list[Array], params: Any, purpose: str) -> Array:
    """The result of the start of a body, for Python code in the rest. It runs once for all."""
    (differing,) = of_outputs(part, list(map(named_by, params["in_specs"])))
    if names := _split_among(differing, params):
        problem = f"{purpose} needs one value, but this {part.output_types[0]} array may differ"
        remedy = "Branch with lax.cond(...), or combine the values with lax.psum or pmax."
        raise TracedValueError(located(f"{problem} between the devices along {names}.", remedy))
    inner, bindings.mapped = bindings.mapped, ()
    try:
        (result,) = primitives.shard_map(*operands, body=part, **params)
        return shards_of(constrained(result, NamedSharding(params["mesh"], PartitionSpec())))[0]
    finally:
        bindings.mapped = inner


def _inferred_spec(x: Any, mesh: Grid, names: Sequence[Hashable]) -> PartitionSpec | None:
    if not isinstance(x, Array):
        return None
    split = [name for name in names if mesh.shape[name] > 1]
    spec = explicit_spec(x, mesh.abstract_mesh) if split else PartitionSpec()
    if spec is None or not {*split} <= {*mesh.explicit_axes}:
        problem = f"shard_map cannot tell how a {x.type} argument is split along {split}."
        raise TypeError(located(problem, "Pass in_specs."))
    free = {*names} - named_by(spec)
    return PartitionSpec(
        *([y for y in own if y in names] for own in spec.names_by_axis()),
        unreduced=free.intersection(unreduced_names(variance_of(x))),
    )


def _shard_input(x: Array, mesh: Grid, spec: PartitionSpec) -> Input:
    outer = without_unreduced(variance_of(x)) if checked_axes() else frozenset()
    own = {name for name in named_by(spec) if mesh.shape[name] > 1}
    return Input(primitives.shard_type(x.type, mesh, spec), variance=outer | own)


def map_over_shards(
    f: Callable[..., Any],
    args: Sequence[Any],
    mesh: Grid,
    names: Sequence[Hashable],
    in_specs: Any,
    out_specs: Callable[[], Any],
    checked: bool,
    name: str,
) -> Any:
    """`out_specs` is asked once `f` has run. An argument whose spec is None reaches `f` whole."""
    leaves, tree = trees.flatten(tuple(args))
    specs: list[Any]
    if in_specs is ...:
        specs = [_inferred_spec(x, mesh, names) for x in leaves]
    else:
        specs = _specs("in_specs", in_specs, tree, mesh, names)
    describe = functools.partial(staging.leaf_name, f, dict(enumerate(args)))
    mapped = [place for place, spec in enumerate(specs) if spec is not None]
    arrays = [staging.argument_array(leaves[k], functools.partial(describe, k)) for k in mapped]
    is_alone = math.prod(mesh.shape[name] for name in names) == 1  # each shard is the whole array
    stacks = [
        j for j, k in enumerate(mapped) if specs[k].unreduced | specs[k].reduced and not is_alone
    ]
    for j in stacks:
        spec = specs[mapped[j]]
        arrays[j], specs[mapped[j]] = stacked(arrays[j], spec, mesh), stacked_spec(spec, mesh)
    specs = [spec.update(reduced=()) if spec is not None else None for spec in specs]
    inputs = [_shard_input(x, mesh, specs[k]) for x, k in zip(arrays, mapped)]

    def parameters(captures: int, out_specs: Sequence[PartitionSpec]) -> dict[str, Any]:
        placed: Any = with_devices(NamedSharding(mesh, PartitionSpec()))
        return {
            "mesh": placed.mesh if placed else mesh,
            "axes": tuple(names),
            "in_specs": (*[PartitionSpec()] * captures, *(specs[k] for k in mapped)),
            "out_specs": tuple(out_specs),
        }

    def evaluate(part: Program, captures: list[Array], value_of: Any, purpose: str) -> Any:
        operands = list(map(value_of, [*captures, *arrays]))
        with use_abstract_mesh(outside), suspended():
            return _shared_value(
                part, operands, parameters(len(captures), [PartitionSpec()]), purpose
            )

    def traced(*shards: Any) -> Any:
        if state.trace is not None and not bindings.mapped:
            state.trace.evaluate = evaluate
        result = on_shards(*(x[0] if j in stacks else x for j, x in enumerate(shards)))
        results, tree = staging.flatten_result(result, name)
        pairs = zip(results, wanted(tree))
        out_trees.append(tree)
        return [x[None] if spec.unreduced else x for x, spec in pairs]

    def on_shards(*shards: Any) -> Any:
        given = dict(zip(mapped, shards))
        with _manual(mesh.abstract_mesh, names, checked):
            return f(*tree.unflatten([given.get(place, x) for place, x in enumerate(leaves)]))

    def wanted(tree: Tree) -> list[PartitionSpec]:
        found = _specs("out_specs", out_specs(), tree, mesh, names)
        return [PartitionSpec() if spec is None else spec for spec in found]

    if is_alone:
        is_whole = mesh.size == 1
        place = lambda x, spec: constrained(x, NamedSharding(mesh, spec)) if is_whole else x
        results, out_tree = trees.flatten(on_shards(*(place(leaves[k], specs[k]) for k in mapped)))
        return out_tree.unflatten(list(map(place, results, wanted(out_tree))))
    outside, out_trees = get_abstract_mesh(), list[Tree]()
    body, captures, _ = staging.stage(traced, inputs, name, lambda k: describe(mapped[k]))
    stated = wanted(out_tree := out_trees[0])
    plain = [stacked_spec(x, mesh) if x.unreduced else x for x in stated]
    params = parameters(len(captures), plain)
    for type, spec in zip(body.output_types, params["out_specs"]):
        if len(spec) > type.ndim:
            NamedSharding(mesh, spec).shard_shape(type.shape)  # which raises
    if checked:
        _require_replicas(body, params, stated, out_tree)
    results = primitives.shard_map(*captures, *arrays, body=body, **params)
    results = [x.sum(0, x.dtype) if spec.unreduced else x for x, spec in zip(results, stated)]
    if len(names) == len(mesh.axis_names):
        results = [
            (constrained if spec.unreduced else spelled)(x, NamedSharding(params["mesh"], spec))
            for x, spec in zip(results, stated)
        ]
    return out_tree.unflatten(results)


@transform
def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = ...,
    mesh: Grid | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Any:
    """A function that applies `f` to each device's shard of the arguments. Also a decorator.

    `in_specs` and `out_specs` are prefixes of the arguments and the result, with `PartitionSpec`s
    of `mesh` or of the current one. Collectives in `f` may name its `axis_names`, by default all.
    Along explicit axes, `in_specs` may be left to the arguments' types.

    With `check_vma`, a result must be the same along the axes that its spec leaves out, and a
    gradient taken inside `f` with respect to a value that devices share is summed over them.
    """
    if f is None:
        options: dict[str, Any] = {"mesh": mesh, "axis_names": axis_names, "check_vma": check_vma}
        return functools.partial(shard_map, out_specs=out_specs, in_specs=in_specs, **options)
    if not isinstance(mesh, Mesh | AbstractMesh | None):
        raise TypeError(located(f"shard_map needs a Mesh or an AbstractMesh, not {mesh!r}."))
    in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs

    @transform_of(f)
    def mapped(*args: Any) -> Any:
        if (grid := current_mesh() if mesh is None else mesh).empty:
            raise ValueError(located("shard_map has no mesh.", "Pass one, or call set_mesh first."))
        taken = {axis.name for axis in bindings.mapped if axis.of_devices}
        free = [name for name in grid.axis_names if name not in taken]
        names = [name for name in free if not axis_names or name in axis_names]
        if unknown := {*axis_names} - {*names}:
            problem = f"shard_map's axis_names has {unknown}, but {grid} has only {free} to map."
            raise ValueError(located(problem))
        name = f"shard_map of `{staging.name_of(f)}`"
        return map_over_shards(f, args, grid, names, in_specs, lambda: out_specs, check_vma, name)

    return mapped


def smap(
    f: Callable[..., Any] | None = None,
    /,
    *,
    in_axes: Any = ...,
    out_axes: Any,
    axis_name: Hashable,
) -> Any:
    """`shard_map` over one axis of the current mesh, with positions for specs, as in `vmap`.

    A mapped axis keeps its place, and is split among the devices. None means a shared value.
    """

    def spec(axis: int | None) -> PartitionSpec:
        if axis is not None and axis < 0:
            raise ValueError(located(f"smap's axes must not be negative, but one is {axis}."))
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, axis_name)

    def specs(axes: Any) -> Any:
        leaves, tree = trees.flatten(axes, lambda node: node is None)
        return tree.unflatten(list(map(spec, leaves)))

    in_specs = in_axes if in_axes is ... else specs(in_axes)
    return shard_map(f, in_specs=in_specs, out_specs=specs(out_axes), axis_names={axis_name})

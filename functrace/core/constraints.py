"""Giving arrays shardings.

On one device all shardings of an array are equivalent. So such a sharding is checked, and decides
the device, but it is no part of the program: the array object only remembers it. A sharding over
several devices moves a concrete array at once, and is an equation in a trace.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from functrace.core import trees
from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.axes import bindings
from functrace.core.conversion import as_array
from functrace.core.devices import MEMORY_KINDS, Device, load
from functrace.core.errors import located
from functrace.core.layouts import Format
from functrace.core.meshes import Mesh, current_mesh, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import Primitive, require_concrete, state
from functrace.core.sharded_array import Placement, ShardedArray, distributed, placement_of
from functrace.core.shardings import NamedSharding, Sharding, SingleDeviceSharding
from functrace.core.tracing import Tracer
from functrace.core.tree_def import Node
from functrace.core.tree_nodes import Rule, register
from functrace.core.trees import Tree

_RESHARDED = "functrace.transforms.jit.sharded:resharded"


def as_sharding(given: Any, what: str, error: type[Exception] = ValueError) -> Sharding | None:
    """A sharding, given as itself, a `Format`, or a `PartitionSpec` of the current mesh."""
    if isinstance(given, Format):
        return given.sharding
    if isinstance(given, PartitionSpec):
        if (mesh := current_mesh()).empty:
            problem = f"{what} requires a non-empty mesh in context, as it got {given}."
            raise error(located(problem, "Call set_mesh(mesh) first, or pass a NamedSharding."))
        return NamedSharding(mesh, given)
    if given is None or isinstance(given, Sharding):
        return given
    raise TypeError(located(f"{what} needs a Sharding or a PartitionSpec, not {given!r}."))


def with_devices(sharding: Sharding) -> Sharding | None:
    """`sharding`, with the current mesh for an abstract one. None if its devices are unknown."""
    if not isinstance(sharding, NamedSharding) or isinstance(sharding.mesh, Mesh):
        return sharding
    mesh = mesh_context().concrete
    is_current = not mesh.empty and mesh.abstract_mesh == sharding.mesh
    return sharding.update(mesh=mesh) if is_current else None


def first_device(sharding: Sharding) -> Device:
    """One of this process's devices that can hold arrays with this sharding."""
    device = (sharding._addressable_device_assignment or sharding._device_assignment)[0].local
    if sharding.memory_kind != MEMORY_KINDS[0] and not device.is_host:
        problem = f"Arrays of {device} cannot be kept in {sharding.memory_kind} memory."
        raise NotImplementedError(located(problem, "Move them with device_put(x, 'cpu')."))
    return device


def assigned(x: Any) -> Sharding | None:
    """The sharding that `x` was given, if any."""
    return getattr(x, "assigned_sharding", None) if isinstance(x, Array) else None


def relocated(x: ConcreteArray, placement: Placement) -> ShardedArray:
    """`x` with another placement, or itself. Among processes, all must make the same call."""
    if type(x) is ShardedArray:
        if (own := x.placement) is placement:
            return x
        if own.is_like(placement, x.shape):
            return ShardedArray(x.type, placement, list(map(copy.copy, x.shards)))
        # Where the host cannot serve, or would be a detour, collectives move the elements.
        if own.mesh == placement.mesh and not (x.is_at_hand and own.devices[0].is_host):
            return load(_RESHARDED)(x, placement.spec)
    return ShardedArray(x.type, placement, distributed(at_hand(x), placement))


def at_hand(x: ConcreteArray) -> ConcreteArray:
    """`x`, gathered if other processes hold parts of it. They must make the same call."""
    is_spread = type(x) is ShardedArray and not x.is_at_hand
    return load(_RESHARDED)(x, PartitionSpec()) if is_spread else x


def _moved(x: ConcreteArray, *, sharding: NamedSharding) -> list[Array]:
    if (placed := with_devices(sharding)) is None:
        if type(x) is not ShardedArray or x.placement.mesh.shape != sharding.mesh.shape:
            return [x]
        placed = sharding.update(mesh=x.placement.mesh)
    assert isinstance(placed, NamedSharding) and isinstance(placed.mesh, Mesh)
    first_device(placed)
    result = relocated(x, placement_of(placed.mesh, placed.spec))
    if PartitionSpec.UNCONSTRAINED in placed.spec or result.assigned_sharding == placed:
        return [result]
    return [result.spelled(placed)]


def refuse_cotangent_of_terms() -> NoReturn:
    """It would be `reduced`, which no array can be."""
    problem = "Reverse mode cannot differentiate an `unreduced` value."
    raise NotImplementedError(located(problem, "Leave `unreduced` out of that value's spec."))


def _transpose(cotangent: Array, x: Any, *, sharding: NamedSharding) -> list[Array]:
    if sharding.spec.unreduced:
        refuse_cotangent_of_terms()
    return [sharding_constraint(cotangent, sharding=sharding)]


# The identity. Its result, and its derivatives, lie on a mesh of several devices as it says.
sharding_constraint: Primitive = Primitive(
    "sharding_constraint",
    lambda x, *, sharding: x,
    _moved,
    transpose=_transpose,
    linear=True,
    runs_programs=True,
)


def _on_mesh(x: Array, sharding: NamedSharding) -> Array:
    if state.trace is None:
        return _moved(require_concrete(x), sharding=sharding)[0]
    manual = {axis.name for axis in bindings.mapped if axis.of_devices}
    if fixed := manual.intersection(sum(sharding.spec.names_by_axis(), ())):
        raise ValueError(located(f"{sharding.spec} names {fixed}, which shard_map has mapped."))
    free = [size for name, size in sharding.mesh.shape_tuple if name not in manual]
    if manual and (math.prod(free) == 1 or len(free) == len(sharding.mesh.axis_names)):
        return x  # it is one device's own
    placed: Any = with_devices(sharding) or sharding
    result = sharding_constraint(x, sharding=placed)
    return result if PartitionSpec.UNCONSTRAINED in sharding.spec else spelled(result, placed)


def spelled(x: Array, sharding: NamedSharding) -> Array:
    """The new array `x`, which lies as `sharding` says, made to report just that."""
    if isinstance(x, ConcreteArray):
        return constrained(x, sharding)
    if not any(axis.of_devices for axis in bindings.mapped):
        x.assigned_sharding = in_full(sharding, x.ndim)
    return x


def in_full(sharding: NamedSharding, rank: int) -> NamedSharding:
    """As JAX reports a result's: on a mesh with explicit axes, it has an entry for every axis."""
    missing = rank - len(sharding.spec) if sharding.mesh.explicit_axes else 0
    return sharding.update(spec=sharding.spec + [None] * missing) if missing else sharding


def constrained(x: Any, sharding: Sharding | None) -> Any:
    """The array `x` with a sharding. One device's sharding does not move a traced array."""
    if sharding is None:
        return x
    x = as_array(x, "What is given a sharding")
    sharding.shard_shape(x.shape)
    if isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
        return _on_mesh(x, sharding)
    if (sharding := with_devices(sharding)) is None:
        return x
    device = first_device(sharding)
    if isinstance(x, Tracer):
        result: Any = Tracer(x.owner, x.variable)
        result.wide = x.wide
    elif state.trace and type(x) is ShardedArray:
        return x
    else:
        result = to_device(x, device) if state.trace is None else x
        if result is x:
            if (assigned(x) or SingleDeviceSharding(device)) == sharding:
                return x
            result = copy.copy(x)
    result.assigned_sharding = sharding
    return result


def hinted(x: Any, sharding: Sharding | None) -> Any:
    """As `constrained`; but in a trace, an axis that does not divide is left to the partitioner."""
    if isinstance(x, Tracer) and isinstance(sharding, NamedSharding):
        entries = zip(sharding.spec, x.shape, sharding._pieces(x.ndim))
        kept = [PartitionSpec.UNCONSTRAINED if n % count else entry for entry, n, count in entries]
        sharding = sharding.update(spec=sharding.spec.update(partitions=kept))
    return constrained(x, sharding)


def constrain_tree(
    tree: Any,
    shardings: Any,
    what: str,
    error: type[Exception] = ValueError,
    place: Callable[[Any, Sharding | None], Any] = constrained,
) -> Any:
    """`shardings` is a prefix of `tree`. None leaves a part as it is."""
    leaves, structure = trees.flatten(tree)
    try:
        listed = trees.expand_prefix(shardings, structure)
    except ValueError:
        problem = f"{what} must be a tree prefix of {structure}, but it is {shardings!r}."
        raise ValueError(located(problem)) from None
    pairs = zip(leaves, listed)
    return structure.unflatten([place(x, as_sharding(y, what, error)) for x, y in pairs])


class _Sharded:
    """A node of pytrees that has no instances: putting it together gives its leaf a sharding."""


def _join(sharding: Sharding, children: Sequence[Any]) -> Any:
    (x,) = children
    if type(x) is ShardedArray and x.assigned_sharding == sharding:
        return x
    # At each call of a jitted function, whose trace checked the rest.
    if type(x) is ConcreteArray and sharding.num_devices == 1:
        x = ConcreteArray(x.known_buffer, x.type, x.device, x.known_handle, x.memory)
        x.assigned_sharding = sharding
        return x
    if isinstance(x, Array):
        return constrained(x, sharding)
    return x.update(sharding=sharding) if hasattr(x, "sharding") else x  # a ShapeDtypeStruct


register(_Sharded, Rule(lambda node: ((), None), _join))


def restoring_shardings(tree: Tree, leaves: Sequence[Any]) -> Tree:
    """`tree`, but its `unflatten` gives each array the sharding that is assigned in `leaves`."""
    shardings = iter(map(assigned, leaves))
    nodes: list[Node] = []
    for node in tree.nodes:
        nodes.append(node)
        if node is None and (sharding := next(shardings)):
            nodes.append((_Sharded, sharding, 1))
    return Tree(nodes, tree.num_leaves)


def taking_out_sharding(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with one more keyword, `out_sharding`, which its result is given."""

    @functools.wraps(function)
    def call(*args: Any, out_sharding: Any = None, **kwargs: Any) -> Any:
        if out_sharding is None:
            return function(*args, **kwargs)
        return constrain_tree(function(*args, **kwargs), out_sharding, "out_sharding")

    return call


def add_out_sharding(namespace: dict[str, Any], names: str) -> None:
    """Apply `taking_out_sharding` to the functions of a module that `names` lists."""
    for name in names.split():
        namespace[name] = function = taking_out_sharding(namespace[name])
        function.__module__, function.__qualname__ = namespace["__name__"], name  # for pickle

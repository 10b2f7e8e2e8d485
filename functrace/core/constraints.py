"""Giving arrays shardings.

On one device all shardings of an array are equivalent. So a sharding is checked, and decides the
device, but it is no part of the program: the array object only remembers it.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from functrace.core import trees
from functrace.core.array import Array, ConcreteArray, to_device
from functrace.core.conversion import as_array
from functrace.core.devices import MEMORY_KINDS, Device
from functrace.core.errors import located
from functrace.core.layouts import Format
from functrace.core.meshes import Mesh, current_mesh, mesh_context
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import state
from functrace.core.shardings import NamedSharding, Sharding, SingleDeviceSharding
from functrace.core.tracing import Tracer
from functrace.core.tree_def import Node
from functrace.core.tree_nodes import Rule, register
from functrace.core.trees import Tree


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


def only_device(sharding: Sharding) -> Device:
    (device,) = sharding.device_set
    if sharding.memory_kind != MEMORY_KINDS[0] and not device.is_host:
        problem = f"Arrays of {device} cannot be kept in {sharding.memory_kind} memory."
        raise NotImplementedError(located(problem, "Move them with device_put(x, 'cpu')."))
    return device


def assigned(x: Any) -> Sharding | None:
    """The sharding that `x` was given, if any."""
    return getattr(x, "assigned_sharding", None) if isinstance(x, Array) else None


def constrained(x: Any, sharding: Sharding | None) -> Any:
    """The array `x` with a sharding. A traced one does not move, as a program has one device."""
    if sharding is None:
        return x
    x = as_array(x, "What is given a sharding")
    sharding.shard_shape(x.shape)
    if (sharding := with_devices(sharding)) is None:
        return x
    device = only_device(sharding)
    if isinstance(x, Tracer):
        result: Any = Tracer(x.owner, x.variable)
        result.wide = x.wide
    else:
        result = to_device(x, device) if state.trace is None else x
        if result is x:
            if (assigned(x) or SingleDeviceSharding(device)) == sharding:
                return x
            result = copy.copy(x)
    result.assigned_sharding = sharding
    return result


def constrain_tree(
    tree: Any, shardings: Any, what: str, error: type[Exception] = ValueError
) -> Any:
    """`shardings` is a prefix of `tree`. None leaves a part as it is."""
    leaves, structure = trees.flatten(tree)
    try:
        listed = trees.expand_prefix(shardings, structure)
    except ValueError:
        problem = f"{what} must be a tree prefix of {structure}, but it is {shardings!r}."
        raise ValueError(located(problem)) from None
    pairs = zip(leaves, listed)
    return structure.unflatten([constrained(x, as_sharding(y, what, error)) for x, y in pairs])


class _Sharded:
    """A node of pytrees that has no instances: putting it together gives its leaf a sharding."""


def _join(sharding: Sharding, children: Sequence[Any]) -> Any:
    (x,) = children
    if type(x) is ConcreteArray:  # at each call of a jitted function, whose trace checked the rest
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

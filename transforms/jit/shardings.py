"""jit's `in_shardings` and `out_shardings`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from functrace.core import trees
from functrace.core.constraints import as_sharding, constrain_tree, first_device, with_devices
from functrace.core.devices import Device
from functrace.core.errors import DeviceError, located
from functrace.core.partition_spec import PartitionSpec
from functrace.core.trees import Tree


class Shardings(NamedTuple):
    """The pair of both options, flattened so that it has a hash."""

    leaves: tuple[Any, ...]
    tree: Tree

    def device(self) -> Device | None:
        """The single one that they name. A `PartitionSpec` names none until the call."""
        given = (as_sharding(x, "jit") for x in self.leaves if not isinstance(x, PartitionSpec))
        placed = (with_devices(sharding) for sharding in given if sharding)
        found = {
            first_device(sharding) for sharding in placed if sharding and sharding.num_devices == 1
        }
        if len(found) > 1:
            raise DeviceError(located(f"jit's shardings are on different devices: {found}."))
        return next(iter(found), None)

    def call(
        self, fun: Callable[..., Any], args: Sequence[Any], kwargs: Any, static: Collection[Any]
    ) -> Any:
        """`in_shardings` has entries only for the positional arguments that are not `static`."""
        inputs, outputs = self.tree.unflatten(self.leaves)
        dynamic = tuple(arg for position, arg in enumerate(args) if position not in static)
        given = iter(constrain_tree(dynamic, inputs, "jit's in_shardings", RuntimeError))
        args = [arg if position in static else next(given) for position, arg in enumerate(args)]
        return constrain_tree(fun(*args, **kwargs), outputs, "jit's out_shardings", RuntimeError)


def shardings_of(in_shardings: Any, out_shardings: Any) -> Shardings | None:
    inputs = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
    leaves, tree = trees.flatten((inputs, out_shardings))
    return Shardings(tuple(leaves), tree) if leaves else None

"""Exchanging host values among the processes of a job. Each function works for one process too."""

import zlib
from typing import Any

import numpy as np

from functrace.core import trees
from functrace.core.axes import PROCESSES, process_count, process_index
from functrace.core.constraints import at_hand, constrained
from functrace.core.errors import located
from functrace.core.meshes import Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.sharded_array import ShardedArray
from functrace.core.shardings import NamedSharding
from functrace.lax import all_gather
from functrace.sharding._arrays import from_local_parts, to_local_part

__all__ = [
    "assert_equal",
    "broadcast_one_to_all",
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "process_allgather",
    "reached_preemption_sync_point",
    "sync_global_devices",
]


def _gathered(leaf: Any) -> np.ndarray:
    x = np.asarray(leaf)
    if process_count() == 1:
        return x[None]
    # As bytes, which 64-bit values survive.
    parts = all_gather(np.frombuffer(x.tobytes(), np.uint8), PROCESSES)
    return np.frombuffer(np.asarray(parts).tobytes(), x.dtype).reshape(len(parts), *x.shape)


def process_allgather(in_tree: Any, tiled: bool = False) -> Any:
    """Each leaf of every process, as a NumPy array: stacked, or concatenated if `tiled`.

    An array whose mesh spans processes is gathered whole, and needs `tiled`.
    """

    def gather(leaf: Any) -> np.ndarray:
        if type(leaf) is ShardedArray and not leaf.is_fully_addressable:
            if not tiled:
                raise ValueError(located("An array that spans processes needs tiled=True."))
            return np.asarray(at_hand(leaf))
        parts = _gathered(leaf)
        if not tiled or parts.ndim == 1 and len(parts) > 1:
            return parts
        return np.asarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)

    return trees.map_leaves(gather, in_tree)


def broadcast_one_to_all(in_tree: Any, is_source: bool | None = None) -> Any:
    """The leaves of the process that `is_source`, by default the first, as NumPy arrays."""
    sources = _gathered(process_index() == 0 if is_source is None else bool(is_source))
    if len(sources) > 1 and sources.sum() != 1:
        raise ValueError(located(f"One process must be the source, but {sources.sum()} are."))
    return trees.map_leaves(lambda x: np.asarray(_gathered(x)[sources.argmax()]), in_tree)


def assert_equal(in_tree: Any, fail_message: str = "") -> None:
    """Raise AssertionError unless all processes have the same values."""
    for parts in map(_gathered, trees.leaves(in_tree)):
        if not (parts == parts[0]).all():
            raise AssertionError(f"{fail_message} The processes have different values: {parts}.")


def sync_global_devices(name: str) -> None:
    """Wait until every process has come to a barrier, which must have the same `name` in all."""
    assert_equal(np.uint32(zlib.crc32(name.encode())), f"Not all are at the barrier {name!r}.")


def reached_preemption_sync_point(step_id: int) -> bool:
    """False, as functrace gets no notice that a job will be preempted."""
    return False


def _with_specs(function: Any, tree: Any, mesh: Mesh, specs: Any) -> Any:
    leaves, structure = trees.flatten(tree)
    listed = [PartitionSpec() if x is None else x for x in trees.expand_prefix(specs, structure)]
    return structure.unflatten(
        [function(x, NamedSharding(mesh, s)) for x, s in zip(leaves, listed)]
    )


def host_local_array_to_global_array(local_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """Arrays sharded by `pspecs`, given this process's part of each."""

    def joined(x: Any, sharding: NamedSharding) -> Any:
        is_global = sharding.is_fully_addressable or not getattr(x, "is_fully_addressable", True)
        return constrained(x, sharding) if is_global else from_local_parts(x, sharding)

    return _with_specs(joined, local_inputs, global_mesh, pspecs)


def global_array_to_host_local_array(global_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """The inverse of `host_local_array_to_global_array`."""

    def own_part(x: Any, sharding: NamedSharding) -> Any:
        x = constrained(x, sharding)
        return x if sharding.is_fully_addressable else to_local_part(x)

    return _with_specs(own_part, global_inputs, global_mesh, pspecs)

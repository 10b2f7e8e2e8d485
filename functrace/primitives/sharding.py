"""The primitives of a program over several devices. The partitioner removes them both."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from functrace.core.constraints import sharding_constraint
from functrace.core.meshes import AbstractMesh, Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.primitive import Primitive
from functrace.core.program import Program
from functrace.core.shardings import NamedSharding
from functrace.core.types import ArrayType
from functrace.primitives.calls import check_arguments

__all__ = ["Inspection", "shard_map", "shard_type", "sharding_constraint", "whole_type"]

Specs = tuple[PartitionSpec, ...]


@dataclass(frozen=True, eq=False)
class Inspection:
    """The function of an effect that reports a sharding. On a mesh, the partitioner answers."""

    report: Callable[[Any], Any]

    def __call__(self, x: Any) -> list[Any]:
        self.report(x.sharding)
        return []


def shard_type(type: ArrayType, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> ArrayType:
    """What one device holds of an array."""
    return type.with_shape(NamedSharding(mesh, spec).shard_shape(type.shape))


def whole_type(type: ArrayType, mesh: Mesh | AbstractMesh, spec: PartitionSpec) -> ArrayType:
    """The inverse of `shard_type`."""
    pieces = [math.prod(mesh.shape[name] for name in names) for names in spec.names_by_axis()]
    return type.with_shape([*map(math.prod, zip(type.shape, pieces)), *type.shape[len(pieces) :]])


def _infer_map(
    *types: ArrayType,
    body: Program,
    mesh: Mesh | AbstractMesh,
    axes: Sequence[Hashable],
    in_specs: Specs,
    out_specs: Specs,
) -> list[ArrayType]:
    pairs = zip(types, in_specs, strict=True)
    check_arguments("shard_map", body, [shard_type(type, mesh, spec) for type, spec in pairs])
    pairs = zip(body.output_types, out_specs, strict=True)
    return [whole_type(type, mesh, spec) for type, spec in pairs]


# Runs `body` on each device's shards along the mesh's `axes`, which its collectives may name.
shard_map = Primitive("shard_map", _infer_map, multiple_results=True, runs_programs=True)

"""Specs of shard_map with `unreduced` or `reduced` axes, in terms of plain ones.

An array holds its whole sum. It crosses into or out of the body with one more leading axis, along
which each device has its term or its copy. The sums over that axis then lie outside the body, where
the partitioner can put them off.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from functrace.core.array import Array
from functrace.core.conversion import as_array
from functrace.core.partition_spec import PartitionSpec
from functrace.primitives.movement import broadcast_to
from functrace.primitives.pointwise import like, select


def _ordered(names: frozenset[Hashable], mesh: Any) -> list[Hashable]:
    return [name for name in mesh.axis_names if name in names]


def stacked_spec(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    return PartitionSpec(_ordered(spec.unreduced | spec.reduced, mesh), *spec)


def stacked(x: Array, spec: PartitionSpec, mesh: Any) -> Array:
    """The first device along the unreduced axes gets all of `x` as its term, and the rest zeros."""
    names = _ordered(spec.unreduced | spec.reduced, mesh)
    copies = broadcast_to(x, (math.prod(sizes := [mesh.shape[name] for name in names]), *x.shape))
    if not spec.unreduced:
        return copies
    places = [k for k, name in zip(np.indices(sizes), names) if name in spec.unreduced]
    is_first = as_array(np.reshape(sum(places) == 0, (-1, *[1] * x.ndim)))
    return select(is_first, copies, like(x, 0))

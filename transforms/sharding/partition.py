"""The partitioner: from a program on whole arrays to the program of each device of a mesh.

    simplify -> graph -> propagate -> place -> trace one device's program -> buckets

Whatever layouts are chosen, the result is right: each operand is brought into the layout that its
reader's choice asks for. The choices decide only how much is sent.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.core.meshes import AbstractMesh, Mesh
from functrace.core.partition_spec import PartitionSpec
from functrace.core.program import Program
from functrace.core.shardings import NamedSharding
from functrace.core.tracing import suspended
from functrace.core.types import Shape
from functrace.primitives.sharding import shard_map, sharding_constraint
from functrace.transforms.sharding.buckets import with_buckets
from functrace.transforms.sharding.graph import Graph
from functrace.transforms.sharding.layouts import Grid, Layout
from functrace.transforms.sharding.per_device import program_of
from functrace.transforms.sharding.placement import place, planned_bytes
from functrace.transforms.sharding.propagation import propagate
from functrace.transforms.sharding.traffic import Transfer, transfers
from functrace.transforms.simplify.driver import simplify

Specs = Sequence[PartitionSpec | None]


class Partitioned(NamedTuple):
    """`program` takes and gives the shards that the specs describe, and sends the `transfers`."""

    program: Program
    inputs: tuple[PartitionSpec, ...]
    outputs: tuple[PartitionSpec, ...]
    transfers: tuple[Transfer, ...]


def _best_graph(program: Program, grid: Grid, inputs: Specs, outputs: Specs) -> Graph:
    graphs: dict[Any, Graph] = {}  # by the layouts that were proposed
    memo: dict[Any, Any] = {}
    for favourite in None, 0, 1:
        graph = Graph(program, grid, inputs, outputs, memo)
        has_conflicts = propagate(graph, favourite)
        if graphs.setdefault(tuple(x.layout for x in graph.values), graph) is graph:
            place(graph)
        if not has_conflicts:
            return graph
    return min(graphs.values(), key=planned_bytes)


def _spec_for(grid: Grid, layout: Layout, shape: Shape, known: Specs) -> PartitionSpec:
    """One of the user's own if it means the same, as it may also name axes of size 1."""
    for spec in known:
        if spec is None or spec.unreduced or PartitionSpec.UNCONSTRAINED in spec.partitions:
            continue
        counts = (math.prod(grid.sizes[a] for a in axes) for axes in grid.axes_by_dim(spec))
        if grid.layout_of(spec, shape) == layout and not any(map(operator.mod, shape, counts)):
            return spec
    return grid.spec_of(layout)


def _stated_specs(program: Program) -> dict[Any, PartitionSpec]:
    """Those that constraints and shard_maps give their results."""
    found = {}
    for equation in program.equations:
        if equation.primitive is sharding_constraint:
            found[equation.results[0]] = equation.params["sharding"].spec
        elif equation.primitive is shard_map:
            found.update(zip(equation.results, equation.params["out_specs"]))
    return found


def partition(
    program: Program, mesh: Mesh | AbstractMesh, inputs: Specs, outputs: Specs | None = None
) -> Partitioned:
    """The same program for every device of `mesh`, with collectives between them.

    The pass chooses the spec of an input or output that has None. Axes that are manual in `mesh`
    are left alone.
    """
    free = [(name, n) for name, n in mesh.shape_tuple if n > 1 and name not in mesh.manual_axes]
    grid = Grid(tuple(name for name, _ in free), tuple(size for _, size in free))
    outputs = [None] * len(program.outputs) if outputs is None else outputs
    with suspended():
        program = simplify(program)
        graph = _best_graph(program, grid, inputs, outputs)
        for x, spec in zip(graph.main.inputs, inputs):
            if spec is None and len(wanted := {use.layout for use in x.readers}) == 1:
                layout = wanted.pop()
                x.made = layout if layout == grid.in_blocks(layout, x.type.shape) else x.made
        local = program_of(grid, graph.main)

    for inspection, x in graph.inspections:
        inspection.report(NamedSharding(mesh, grid.spec_of(grid.in_blocks(x.layout, x.type.shape))))
    taken, given, stated = [], [], _stated_specs(program)
    like: dict[Any, PartitionSpec] = {}
    for x, spec in zip(graph.main.inputs, inputs):
        taken.append(_spec_for(grid, x.made, x.type.shape, [spec]))
        like.setdefault((x.type.shape, x.made), taken[-1])
    for use, atom, spec in zip(graph.main.outputs, program.outputs, outputs):
        known = spec, stated.get(atom), like.get((atom.type.shape, use.layout))
        given.append(_spec_for(grid, use.layout, atom.type.shape, known))
    merged = with_buckets(local)
    return Partitioned(merged, tuple(taken), tuple(given), transfers(merged, local))

"""Proposing a layout for every value, one mesh axis at a time.

Splits spread both ways from the inputs, constraints and outputs that have them. They first cross
the nodes that keep an array's size, where there is nothing to decide. The others follow in the
order of the program, so a batch's split reaches a layer before those of its weights are weighed.
"""

import heapq
import math
from typing import Any

from functrace.transforms.sharding.delayed_sums import times_summed
from functrace.transforms.sharding.graph import Graph, Node, Value
from functrace.transforms.sharding.layouts import SUM, Grid, Partial, Placement, Split, placed
from functrace.transforms.sharding.resharding import bytes_sent


def _spans(value: Value, node: Node) -> bool:
    """Whether the node does no more work than the value has elements."""
    sizes = math.prod(node.nest.extents), *(x.type.size for x in node.values)
    return not node.equation or max(sizes) <= value.type.size


class _Propagation:
    """Each split remembers the *seed* that it spread from."""

    def __init__(self, graph: Graph, axis: int, favourite: int | None) -> None:
        self.graph, self.axis, self.size = graph, axis, graph.grid.sizes[axis]
        self.line = Grid((graph.grid.names[axis],), (self.size,))
        self.favourite, self.rivals = favourite, list[Any]()
        self.seeds: dict[Value, Any] = {}
        self.decided: set[Node] = set()
        self.queue: list[tuple[int, int]] = []

    def run(self) -> None:
        for x in self.graph.values:
            if x.layout[self.axis]:
                self.announce(x, x)
        for node in self.graph.nodes:
            if self.axis in node.forced:
                self.decide(node, node.forced[self.axis], node)
        while self.queue:
            if (node := self.graph.nodes[heapq.heappop(self.queue)[1]]) not in self.decided:
                self.visit(node)

    def announce(self, value: Value, seed: Any) -> None:
        self.seeds[value] = seed
        for node in value.producer, *(use.node for use in value.readers):
            if node and node not in self.decided:
                heapq.heappush(self.queue, (not _spans(value, node), node.position))

    def propose(self, value: Value, split: Placement, seed: Any) -> None:
        is_open = not (value.layout[self.axis] or value.is_pinned or value.everywhere)
        # An array no longer than the stride would lie on one device.
        if is_open and type(split) is Split and value.type.shape[split.dim] > split.stride:
            layout = placed(value.layout, [self.axis], [split])
            if self.graph.grid.is_consistent(layout):
                value.layout = layout
                self.announce(value, seed)

    def decide(self, node: Node, choice: Split | None, seed: Any, first: int = 0) -> None:
        """Propose what the choice implies, for the ports from `first` on."""
        self.decided.add(node)
        placements = node.nest.placements(choice, self.size) if choice else None
        for value, split in list(zip(node.values, placements or ()))[first:]:
            self.propose(value, split, seed)

    def visit(self, node: Node) -> None:
        options: dict[Split, Any] = {}
        for number, x in enumerate(node.values):
            choice = node.nest.choice_for(number, x.layout[self.axis], self.size)
            if choice and node.allows(choice):
                options.setdefault(choice, self.seeds[x])
        if not options:
            return self.pass_over(node)
        ranked = list(options)
        if len(options) > 1:
            if not self.rivals and len({*options.values()}) > 1:
                self.rivals = list(options.values())
            favoured = [] if self.favourite is None else self.rivals[self.favourite :][:1]
            ranked.sort(key=lambda x: (options[x] not in favoured, self.cost(node, x)))
        self.decide(node, ranked[0], options[ranked[0]])
        for choice in ranked[1:]:  # a partial sum is scattered, for half the bytes of an all-reduce
            self.decide(node, choice, options[choice], len(node.operands))

    def pass_over(self, node: Node) -> None:
        """Data must move, as in a sort along a split axis. What follows is split all the same."""
        for number, use in enumerate(node.operands):
            if type(split := use.value.layout[self.axis]) is Split:
                for port, dim in node.nest.counterparts(number, split.dim):
                    stride, rest = divmod(node.values[port].type.shape[dim], self.size)
                    if stride and not rest:
                        self.propose(node.values[port], Split(dim, stride), self.seeds[use.value])

    def cost(self, node: Node, choice: Split) -> float:
        """A value that has no split yet takes any for nothing."""
        total, placements = 0.0, node.nest.placements(choice, self.size) or ()
        for number, (x, wanted) in enumerate(zip(node.values, placements)):
            own, is_result = x.layout[self.axis], number >= len(node.operands)
            if own or is_result and (type(wanted) is Partial or x.is_pinned):
                ends = ((own,), (wanted,))[:: -1 if is_result else 1]
                others = self.graph.grid.pieces(placed(x.layout, [self.axis], [None]))
                times = min(y.times for y in (x, *(view.values[0] for view in x.sources())))
                times = times_summed(x, self.axis) if is_result and wanted == SUM else times
                total += bytes_sent(self.line, x.type, *ends) * times / others
        return total


def propagate(graph: Graph, favourite: int | None) -> bool:
    """Set each value's `layout`, and tell whether splits from different seeds met in conflict.

    The cheaper wins each conflict, which may be short-sighted. With a `favourite` of 0 or 1, that
    side of the first conflict wins all of its own.
    """
    passes = [_Propagation(graph, axis, favourite) for axis in range(len(graph.grid.sizes))]
    for one in passes:
        one.run()
    return any(one.rivals for one in passes)

"""Proposing a layout for every value, one mesh axis at a time.

Splits spread both ways from the inputs, constraints and outputs that have them. They first cross
the nodes that keep an array's size, where there is nothing to decide. The others follow in the
order of the program, so a batch's split reaches a layer before those of its weights are weighed.
"""

import heapq
from typing import Any

from functrace.transforms.sharding.delayed_sums import times_summed
from functrace.transforms.sharding.graph import Graph, Node, Value
from functrace.transforms.sharding.layouts import SUM, Grid, Partial, Placement, Split, placed
from functrace.transforms.sharding.resharding import bytes_sent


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
                is_plain = (
                    not node.equation or len(node.nest.extents) == value.type.ndim or node.is_view
                )
                is_largest = all(x.type.size <= value.type.size for x in node.values)
                is_plain = not node.equation or is_plain and is_largest and not node.nest.is_costly
                heapq.heappush(self.queue, (not is_plain, node.position))

    def propose(self, value: Value, split: Placement, seed: Any) -> None:
        if (
            type(split) is not Split
            or value.layout[self.axis]
            or value.is_pinned
            or value.everywhere
        ):
            return
        layout = placed(value.layout, [self.axis], [split])
        is_short = value.type.shape[split.dim] <= split.stride  # it would lie on one device
        if not is_short and self.graph.grid.is_consistent(layout):
            value.layout = layout
            self.announce(value, seed)

    def decide(self, node: Node, choice: Split | None, seed: Any) -> None:
        self.decided.add(node)
        placements = node.nest.placements(choice, self.size) if choice else None
        for value, split in zip(node.values, placements or ()):
            self.propose(value, split, seed)

    def visit(self, node: Node) -> None:
        options: dict[Split, Any] = {}
        stuck = []
        for number, x in enumerate(node.values):
            if choice := node.nest.choice_for(number, x.layout[self.axis], self.size):
                options.setdefault(choice, self.seeds[x])
            elif x.layout[self.axis] and number < len(node.operands):
                stuck.append((number, x))
        options = {choice: seed for choice, seed in options.items() if node.allows(choice)}
        if len(options) > 1 and not self.rivals and len({*options.values()}) > 1:
            self.rivals = list(options.values())
        if options:
            best = min(
                options, key=lambda x: (not self.is_favoured(options[x]), self.cost(node, x))
            )
            self.decide(node, best, options[best])
            return
        # Data must move here, as in a sort along a split axis. What follows is split all the same.
        for number, x in stuck:
            for port, dim in node.nest.counterparts(number, x.layout[self.axis].dim):  # type: ignore[union-attr]
                result = node.values[port]
                stride, rest = divmod(result.type.shape[dim], self.size)
                self.propose(
                    result, None if rest or not stride else Split(dim, stride), self.seeds[x]
                )

    def is_favoured(self, seed: Any) -> bool:
        return (
            self.favourite is not None and seed in self.rivals[self.favourite : self.favourite + 1]
        )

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

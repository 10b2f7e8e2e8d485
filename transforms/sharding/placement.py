"""Choosing the loops that each node splits, so that few bytes are sent.

The proposed layouts are the start. Each node in turn then takes the choices that are cheapest,
given how its operands are made and how its results are read. A copy that another reader already
asks for is free, so a weight that is gathered for the forward pass serves the backward one too.
"""

import itertools
from collections.abc import Iterator, Sequence

from functrace.transforms.sharding.delayed_sums import delay_sums, times_summed
from functrace.transforms.sharding.graph import Graph, Node, Use, Value
from functrace.transforms.sharding.layouts import SUM, Grid, Layout, Placement, Split, placed
from functrace.transforms.sharding.resharding import bytes_to_serve


def _choices_for(grid: Grid, node: Node, wanted: Layout) -> tuple[Layout, list[Layout]]:
    """Those that give the node's results in this layout, as far as that takes no halo."""
    choices, layouts = grid.whole, [grid.whole] * len(node.nest.ports)
    for axis, (split, size) in enumerate(zip(wanted, grid.sizes)):
        choice = node.nest.choice_for(len(node.operands), split, size)
        if split and not choice and node.is_view and node.operands:
            choice = node.nest.choice_for(0, node.operands[0].value.layout[axis], size)
        tried = placed(choices, [axis], [choice])
        if choice and not node.nest.has_halo(choice) and (found := node.nest.layouts(grid, tried)):
            choices, layouts = tried, found
    return choices, layouts


def _set(node: Node, choices: Layout, layouts: Sequence[Layout]) -> None:
    node.choices = choices
    for use, layout in zip(node.operands, layouts):
        use.layout = layout
    for x, layout in zip(node.results, layouts[len(node.operands) :]):
        x.made = layout


class _Search:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.grid = graph, graph.grid
        self.sources: dict[tuple[Value, Layout], tuple[Value, Layout]] = {}

    def source(self, value: Value, layout: Layout) -> tuple[Value, Layout]:
        """The array behind any views, and the layout of it that gives theirs."""
        key = value, layout
        if key not in self.sources:
            for node in value.sources():
                pairs = zip(_choices_for(self.grid, node, layout)[1][0], layout)
                value = node.operands[0].value
                layout = tuple(SUM if wanted == SUM else own for own, wanted in pairs)
            self.sources[key] = value, layout
        return self.sources[key]

    def demand(self, use: Use, change: int) -> None:
        value, layout = self.source(use.value, use.layout)
        value.demands[layout] += change
        if not value.demands[layout]:
            del value.demands[layout]

    def cost(self, node: Node, layouts: Sequence[Layout]) -> float:
        """Of the values around a node whose own demands are withdrawn."""
        made = dict(zip(node.results, layouts[len(node.operands) :]))
        wanted = {x: list(x.demands) for x in node.results}
        for use, layout in zip(node.operands, layouts):
            x, layout = self.source(use.value, layout)
            if not x.everywhere:
                wanted.setdefault(x, list(x.demands)).append(layout)
        total = 0.0
        for x, asked in wanted.items():
            layout = made.get(x, x.made)
            times = [times_summed(x, axis) for axis, own in enumerate(layout) if own == SUM]
            total += bytes_to_serve(self.grid, x.type, layout, asked) * max(times, default=x.times)
        return total

    def options(self, node: Node, axis: int) -> list[Placement]:
        """What the readers want comes first, so that a tie moves a conversion towards the inputs,
        where it may meet a smaller array."""
        if axis in node.forced:
            return [node.forced[axis]]
        count, size = len(node.operands), self.grid.sizes[axis]
        seen = [(k, y[axis]) for k, x in enumerate(node.results, count) for y in x.demands]
        seen += [(k, y[axis]) for k, x in enumerate(node.values) for y in (x.layout, x.made)]
        splits = [(k, split) for k, split in dict.fromkeys(seen) if type(split) is Split]
        found = [node.nest.choice_for(k, split, size) for k, split in splits]
        if None in found:  # an all-to-all may be cheaper than a gather
            found += node.nest.block_choices(size)
        return [*dict.fromkeys(x for x in found if x and node.allows(x)), None]

    def candidates(self, node: Node) -> Iterator[tuple[Layout, list[Layout]]]:
        options = [self.options(node, axis) for axis in range(len(self.grid.sizes))]
        for choices in itertools.product(*options):
            if (layouts := node.nest.layouts(self.grid, choices)) is not None:
                yield choices, layouts

    def improve(self, node: Node) -> None:
        def rank(candidate: tuple[Layout, list[Layout]]) -> tuple[float, ...]:
            choices, layouts = candidate
            work = -self.grid.pieces(choices)
            halos = sum(type(x) is Split and x.ragged for x in choices)
            return work * node.nest.is_costly, self.cost(node, layouts), work, halos

        for use in node.operands:
            self.demand(use, -1)
        candidates = self.candidates(node)
        best = next(candidates)
        if not self.is_unbeatable(node, *best):
            best = min([best, *candidates], key=rank)
        _set(node, *best)
        for use in node.operands:
            self.demand(use, 1)

    def is_unbeatable(self, node: Node, choices: Layout, layouts: Sequence[Layout]) -> bool:
        """As most nodes are: it takes and gives every value as proposed, and has no halo."""
        if any(type(x) is Split and x.ragged for x in choices):
            return False
        as_proposed = all(x.everywhere or x.layout == y for x, y in zip(node.values, layouts))
        return as_proposed and not self.cost(node, layouts)

    def is_settled(self, node: Node) -> bool:
        """Whether nothing around it is sent, and all is made as it is read."""
        around = (self.source(use.value, use.layout)[0] for use in node.operands)
        return all(x.everywhere or [*x.demands] == [x.made] for x in (*around, *node.results))

    def run(self) -> None:
        graph, grid = self.graph, self.grid
        for x in graph.values:
            x.made = x.layout
            for use in x.readers:
                use.layout = x.layout
        for use in graph.main.outputs:
            use.layout = grid.in_blocks(use.layout, use.value.type.shape)
        for x in graph.values:
            for use in x.readers:
                if not (use.node and use.node.is_view):
                    self.demand(use, 1)
        free = [node for node in graph.nodes if not node.follows_readers]
        for node in free:
            self.improve(node)
        for node in [*reversed(free), *free]:
            if not self.is_settled(node):
                self.improve(node)


def _follow_readers(graph: Graph) -> None:
    """As far as they agree. A loop's invariant is then sent once, before the loop."""
    for node in reversed(graph.nodes):
        if node.follows_readers and all(SUM not in x.made for x in node.results):
            wanted = {use.layout for x in node.results for use in x.readers}
            common = tuple(x[0] if len({*x}) == 1 else None for x in zip(*wanted))
            _set(node, *_choices_for(graph.grid, node, common or graph.grid.whole))


def place(graph: Graph) -> None:
    """Set the `choices` of each node, and with them how each value is made and used."""
    _Search(graph).run()
    _follow_readers(graph)
    if delay_sums(graph):
        _follow_readers(graph)


def planned_bytes(graph: Graph) -> float:
    """What each device would send in a call, halos aside."""
    return sum(
        bytes_to_serve(graph.grid, x.type, x.made, [use.layout for use in x.readers]) * x.times
        for x in graph.values
    )

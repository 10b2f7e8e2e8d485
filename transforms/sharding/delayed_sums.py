"""Adding up partial sums on each device before the devices add up theirs.

Three products that are each summed over a mesh axis, and then added, take one all-reduce. So does
a gradient that a loop accumulates, however many passes it makes.
"""

from functrace.primitives import movement, pointwise
from functrace.primitives.reductions import reduce
from functrace.transforms.sharding.graph import Graph, Node, Use, Value
from functrace.transforms.sharding.layouts import SUM, placed

_LINEAR = pointwise.add, pointwise.accumulate, pointwise.sub, pointwise.neg
_LINEAR += movement.reshape, movement.transpose  # type: ignore[assignment]
_MAX_LOOKAHEAD = 6  # nodes
_MAX_STACKED = 1 << 20  # bytes; a larger sum of one pass is sent while the next is computed


def _can_pass(node: Node, axis: int) -> bool:
    """A link that splits a large value saves memory, which a partial sum would not."""
    if axis in node.passes_sums:
        return not (node.choices[axis] or node.forced.get(axis))
    if node.equation is None:
        if node.nest.is_costly and node.choices[axis]:
            return False
        is_small = node.operands[0].value.type.nbytes <= _MAX_STACKED
        return node.role in ("carry", "merge") or node.role == "stack" and is_small
    if node.equation.primitive is reduce:
        return node.equation.params["op"] == "add"
    same_size = len({x.type.size for x in node.values}) == 1
    return node.equation.primitive in _LINEAR and same_size


def times_summed(x: Value, axis: int) -> int:
    """How many more reductions a call would likely take if `x` were a partial sum."""
    times = x.times
    for _ in range(_MAX_LOOKAHEAD):
        node = x.readers[0].node if len(x.readers) == 1 else None
        if not node or not _can_pass(node, axis):
            break
        if node.role == "carry":
            return node.results[-1].times
        for other in (use.value for use in node.operands if use.value is not x):
            other = [other, *(view.values[0] for view in other.sources())][-1]
            if other.made[axis] == SUM and len(other.readers) == 1:
                return 0
            if not other.producer or other.producer.role != "carry":
                return times
        x = node.results[0]
    return times


def _delay(graph: Graph, axis: int) -> int:
    # Those that a partial sum may reach, less those that would not get only such sums.
    passing: set[Node] = set()
    reached = [x for x in graph.values if x.made[axis] == SUM]
    while reached:
        for use in reached.pop().readers:
            if use.node and use.node not in passing and _can_pass(use.node, axis):
                passing.add(use.node)
                reached += use.node.results

    def is_term(use: Use) -> bool:
        x = use.value
        return len(x.readers) == 1 and (x.made[axis] == SUM or x.producer in passing)

    def holds(node: Node) -> bool:
        if node.role == "carry":
            inside = [use for x in node.results[:-1] for use in x.readers]
            accepts = all(use.node in passing or use.layout[axis] == SUM for use in inside)
            return accepts and is_term(node.operands[1])
        if node.role == "merge":  # a branch may give zeros
            terms = [use for use in node.operands if not use.value.everywhere or is_term(use)]
            return bool(terms) and all(map(is_term, terms))
        return all(map(is_term, node.operands))

    pending = list(passing)
    while pending:
        if (node := pending.pop()) in passing and not holds(node):
            passing.remove(node)
            pending += [use.node for x in node.results for use in x.readers if use.node]
            pending += [use.value.producer for use in node.operands if use.value.producer]
    for node in passing:
        node.choices = placed(node.choices, [axis], [None])
        for use in node.operands:
            use.layout = placed(use.layout, [axis], [SUM])
        for x in node.results:
            x.made = placed(x.made, [axis], [SUM])
    return len(passing)


def delay_sums(graph: Graph) -> int:
    """Returns the number of nodes that now take and give partial sums."""
    return sum(_delay(graph, axis) for axis in range(len(graph.grid.sizes)))

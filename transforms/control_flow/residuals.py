"""Choosing by a minimum cut which residuals a partial evaluation saves, and which it recomputes."""

import math
from collections import deque
from collections.abc import Collection

from functrace.core.program import Atom, Equation, Program, Var
from functrace.primitives.calls import custom_call
from functrace.primitives.indexed import gather, scatter
from functrace.primitives.matmul import matmul
from functrace.primitives.pointwise import threefry
from functrace.primitives.reductions import cumulative, reduce
from functrace.transforms.autodiff.partial_eval import PartialEval
from functrace.transforms.control_flow.bodies import repeats_an_effect, rewired
from functrace.transforms.control_flow.updates import reads_few

# On this few elements, these run in registers too.
_CHEAP_WHEN_TINY, _TINY = frozenset([reduce, cumulative, matmul, scatter]), 64


def is_cheap(equation: Equation) -> bool:
    """Whether running it again costs about as little as reading its result from memory."""
    primitive = equation.primitive
    if primitive is custom_call:
        return all(map(is_cheap, equation.params["body"].equations))
    if primitive in _CHEAP_WHEN_TINY:
        return all(x.type.size <= _TINY for x in (*equation.operands, *equation.results))
    moves_data = not primitive.cost or primitive.index_map is not None or primitive is gather
    return moves_data or primitive.pointwise and primitive is not threefry


# In the flow network each variable is an edge, from its (variable, False) node to its True one.
_Node = tuple[Var, bool]


def smallest_to_save(halves: PartialEval, free: Collection[Atom], steps: int = 1) -> set[Var]:
    """The fewest bytes from which cheap equations rebuild the residuals, given the `free` values.

    This is a minimum cut between the residuals and whatever cannot be recomputed. Among equal
    cuts it is the one nearest to the residuals, which recomputes least. A few elements that the
    body reads from a large array, over all its `steps`, are never read again: the array may be free
    here, but an enclosing loop that updates it would have to keep each version.
    """
    sources = {
        result: [x for x in equation.operands if isinstance(x, Var) and x not in free]
        for equation in halves.known.equations
        if is_cheap(equation) and not reads_few(equation, steps)
        for result in equation.results
    }
    starts = [(var, False) for var in halves.residuals if var not in free]
    room: dict[_Node, dict[_Node, float]] = {}
    pending = [var for var, _ in starts]
    expanded: set[Var] = set()
    while pending:
        var = pending.pop()
        if var not in expanded:
            expanded.add(var)
            # One byte more for each array settles ties in favour of fewer arrays.
            room.setdefault((var, False), {})[var, True] = var.type.nbytes + 1
            room[var, True] = {(x, False): math.inf for x in sources.get(var, ())}
            pending.extend(sources.get(var, ()))

    reached: set[_Node] = set()  # nodes from which no further flow can get through

    def push_flow(start: _Node) -> bool:
        came_from, queue = {start: start}, deque([start])
        while queue:
            node = queue.popleft()
            if node[1] and node[0] not in sources:
                path = []
                while node != start:
                    path.append((came_from[node], node))
                    node = came_from[node]
                amount = min(room[a][b] for a, b in path)
                for a, b in path:
                    room[a][b] -= amount
                    room[b][a] = room[b].get(a, 0) + amount
                return True
            for other, capacity in room[node].items():
                if capacity and other not in came_from and other not in reached:
                    came_from[other] = node
                    queue.append(other)
        reached.update(came_from)
        return False

    for start in starts:
        while start not in reached and push_flow(start):
            pass
    return {var for var, past in reached if not past and (var, True) not in reached}


def saving_only(halves: PartialEval, saved: Collection[Atom]) -> PartialEval:
    """The same split, with residuals from among `saved`, the known inputs and what effects gave."""
    wanted, replayed = dict.fromkeys(halves.residuals), []
    for equation in reversed(halves.known.equations):
        missing = any(var in wanted and var not in saved for var in equation.results)
        if missing and not repeats_an_effect(equation):
            replayed.append(equation)
            for var in equation.results:
                wanted.pop(var, None)
            wanted.update(dict.fromkeys(x for x in equation.operands if isinstance(x, Var)))
    unknown = Program(
        (*wanted, *halves.unknown_inputs),
        (*(equation.without_effects() for equation in replayed[::-1]), *halves.unknown.equations),
        halves.unknown.outputs,
    )
    known = rewired(halves.known, outputs=(*halves.known_outputs, *wanted))
    return PartialEval(known, unknown, halves.unknown_outputs, tuple(wanted))

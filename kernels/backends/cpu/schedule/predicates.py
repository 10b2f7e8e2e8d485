"""The conditions under which a kernel needs its values, as those of a pad or a concat select them.

A value that is not needed can be skipped. And a load that is needed lies inside its array, since
an index map reads outside only where a select rejects the result; so it needs no mask.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk
from functrace.kernels.ir.scalar import COMPARISONS, INDEX, Load, Node, Op, reachable

Predicate = frozenset[tuple[Node, bool]]  # conditions, each with the value that it must have
ALWAYS: Predicate = frozenset()

# The work that repays a branch which depends on positions alone, and one that depends on data.
_MIN_SKIPPED, _MIN_SKIPPED_BY_DATA = 6, 48


def _conjuncts(condition: Node, value: bool) -> Iterator[tuple[Node, bool]]:
    pending = [condition]
    while pending:
        if (node := pending.pop()).op == (Op.AND if value else Op.OR):
            pending += node.operands
        else:
            yield node, value


def _propagated(
    nodes: Sequence[Node],
    seeds: Iterable[tuple[Node, Predicate]],
    counts: Callable[[Node], bool],
    merge: Callable[[Predicate, Predicate], Predicate],
) -> dict[Node, Predicate]:
    """From users to operands, adding on the way each condition of a select that `counts`."""
    found: dict[Node, Predicate] = {}

    def need(node: Node, predicate: Predicate) -> None:
        old = found.setdefault(node, predicate)
        if old and old is not predicate:
            found[node] = merge(old, predicate)

    for seed in seeds:
        need(*seed)
    for node in reversed(nodes):
        if (predicate := found.get(node)) is None:
            continue
        for position, operand in enumerate(node.operands):
            if node.op == Op.SELECT and position:
                more = [x for x in _conjuncts(node.operands[0], position == 1) if counts(x[0])]
                need(operand, predicate.union(more) if more else predicate)
            else:
                need(operand, predicate)
    return found


def _may_be_bound(condition: Node) -> bool:
    is_data = condition.op in COMPARISONS and condition.operands[0].dtype != INDEX
    return not is_data and not isinstance(condition, Load)


def inside_when(kernel: Kernel) -> dict[Node, Predicate]:
    """For masked loads: conditions that are enough for the index to be in bounds."""
    statements = list(walk(kernel.statements))
    masked = [s for s in statements if isinstance(s, Load) and len(s.operands) > 1]
    if not masked or any(isinstance(s, Loop) and s.sequential for s in statements):
        return {}
    roots = [x for s in statements if isinstance(s, Store) for x in s.operands]
    seeds = [(x, ALWAYS) for x in roots]
    found = _propagated(reachable(roots), seeds, _may_be_bound, lambda a, b: min(a, b, key=len))
    return {load: found[load] for load in masked if load in found}


def _weight(node: Node) -> int:
    if isinstance(node, Load):
        return 2 + 4 * (len(node.operands) > 1 or len(node.index.affine.terms) > 3)
    return 20 if node.op == Op.CALL else 4 if node.op in (Op.DIV, Op.QUOT, Op.REM) else 1


def needed_when(
    body: Sequence[Statement], wanted: Iterable[Node], is_uniform: Callable[[Node], bool]
) -> dict[Node, Predicate]:
    """For a body with no loops, which also computes `wanted`: conditions without which a node is
    not needed, of those that come from outside, are the same in all lanes, and repay a branch."""
    nodes = [s for s in body if isinstance(s, Node)]
    own, seeds = set(nodes), [(x, ALWAYS) for x in wanted]
    counts = lambda condition: condition not in own and is_uniform(condition)
    for store in (s for s in body if isinstance(s, Store)):
        seeds += [(x, ALWAYS) for x in store.operands]
    found = _propagated(nodes, seeds, counts, frozenset.intersection)
    saved: collections.Counter[tuple[Node, bool]] = collections.Counter()
    for node in nodes:
        for term in found.get(node, ()):
            saved[term] += _weight(node)

    def repays(condition: Node, work: int) -> bool:
        if not _MIN_SKIPPED <= work < _MIN_SKIPPED_BY_DATA:
            return work >= _MIN_SKIPPED
        return not any(isinstance(x, Load) for x in reachable([condition]))

    chosen = {term for term, work in saved.items() if repays(term[0], work)}
    return {x: kept for x in nodes if (kept := found.get(x, ALWAYS) & chosen)} if chosen else {}

"""Keep on the stack the costly values that sibling loops over one variable would each compute.

Softmax, for one, then takes each exponential once.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk
from functrace.kernels.ir.scalar import Node, Op, reachable

_MAX_BYTES = 64 << 10
_WORTH_KEEPING = 10  # operations


class Rows(NamedTuple):
    """The values that a loop `leaves` for later loops, and those that it `finds` ready."""

    leaves: list[Node]
    finds: list[Node]


def _defined(body: Sequence[Statement]) -> set[Node]:
    nodes = {s for s in body if isinstance(s, Node)}
    return nodes.union(*(s.reductions for s in body if isinstance(s, Loop)))


def reads_of(statements: Iterable[Statement]) -> list[Node]:
    """All that these statements read, at any depth."""
    inner = (s.reductions if isinstance(s, Loop) else [s] for s in walk(list(statements)))
    return [x for parts in inner for part in parts for x in part.operands]


def _pruned(loop: Loop, found: Sequence[Node]) -> Loop:
    """The loop less what only served to compute the values that it finds."""
    needed, kept = {x for node in loop.reductions for x in node.operands}, []
    for s in reversed(loop.body):
        if isinstance(s, Loop):
            s = s._replace(reductions=[x for x in s.reductions if x in needed and x not in found])
            is_needed = s.reductions or any(isinstance(inner, Store) for inner in walk(s.body))
        else:
            is_needed = isinstance(s, Store) or s in needed and s not in found
        if is_needed:
            kept.append(s)
            needed.update(reads_of([s]))
    return loop._replace(body=kept[::-1])


def _is_costly(node: Node, shared: set[Node]) -> bool:
    work = [x for x in reachable([node]) if x in shared and x.dtype.itemsize >= 4]
    weights = (
        _WORTH_KEEPING if x.op in (Op.CALL, Op.REDUCE) else x.dtype.kind != "i" for x in work
    )
    return node.dtype.kind == "f" and sum(weights) >= _WORTH_KEEPING


class _Keeper:
    def __init__(self) -> None:
        self.rows: dict[int, Rows] = {}
        self.used = 0

    def rewritten(self, statements: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        first_in: dict[tuple[Node, Node], Rows] = {}  # by variable and value
        for s in statements:
            if isinstance(s, Loop) and not s.sequential:
                shared = {x for x in _defined(s.body) if (s.variable, x) in first_in}
                rows = Rows([], self._choose(s, shared, first_in))
                s = _pruned(s, rows.finds) if rows.finds else s
                s = s._replace(body=self.rewritten(s.body))
                self.rows[id(s)] = rows
                for x in _defined(s.body):
                    first_in.setdefault((s.variable, x), rows)
            result.append(s)
        return result

    def _choose(
        self, loop: Loop, shared: set[Node], first_in: dict[tuple[Node, Node], Rows]
    ) -> list[Node]:
        own = [s for s in loop.body if not _defined([s]) or not _defined([s]) <= shared]
        read, chosen = [*reads_of(own), *(x for node in loop.reductions for x in node.operands)], []
        for x in dict.fromkeys(x for x in read if x in shared):
            leaves = first_in[loop.variable, x].leaves
            size = 0 if x in leaves else loop.variable.extent * x.dtype.itemsize
            if self.used + size <= _MAX_BYTES and _is_costly(x, shared):
                self.used += size
                leaves += [x] * bool(size)
                chosen.append(x)
        return chosen


def with_kept_rows(kernel: Kernel) -> tuple[Kernel, dict[int, Rows], int]:
    """The kernel less its repeated work, the rows of each loop by its identity, and their bytes."""
    keeper = _Keeper()
    levels = list(map(keeper.rewritten, kernel.levels))
    if not keeper.used:
        return kernel, {}, 0
    return dataclasses.replace(kernel, levels=levels), keeper.rows, keeper.used

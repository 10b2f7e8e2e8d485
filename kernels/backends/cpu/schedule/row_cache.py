"""Cache on the stack the costly values that sibling loops over one variable would each compute.

Softmax, for one, then takes each exponential once.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, stores_in, walk
from functrace.kernels.ir.scalar import Node, Op, reachable

_MAX_BYTES = 64 << 10
_MIN_CACHED_WORK = 10  # operations


class CachedRows(NamedTuple):
    """The values that a loop `writes` to the cache for later loops, and those that it `reads`."""

    writes: list[Node]
    reads: list[Node]


def _defined(body: Sequence[Statement]) -> set[Node]:
    nodes = {s for s in body if isinstance(s, Node)}
    return nodes.union(*(s.reductions for s in body if isinstance(s, Loop)))


def reads_of(statements: Iterable[Statement]) -> list[Node]:
    """All that these statements read, at any depth."""
    inner = (s.reductions if isinstance(s, Loop) else [s] for s in walk(list(statements)))
    return [x for parts in inner for part in parts for x in part.operands]


def _pruned(loop: Loop, found: Sequence[Node]) -> Loop:
    """DCE: the loop less what only served to compute the values that it reads from the cache."""
    needed, kept = {x for node in loop.reductions for x in node.operands}, []
    for s in reversed(loop.body):
        if isinstance(s, Loop):
            s = s._replace(reductions=[x for x in s.reductions if x in needed and x not in found])
            is_needed = bool(s.reductions or stores_in(s.body))
        else:
            is_needed = isinstance(s, Store) or s in needed and s not in found
        if is_needed:
            kept.append(s)
            needed.update(reads_of([s]))
    return loop._replace(body=kept[::-1])


def _is_costly(node: Node, shared: set[Node]) -> bool:
    work = [x for x in reachable([node]) if x in shared and x.dtype.itemsize >= 4]
    weights = (
        _MIN_CACHED_WORK if x.op in (Op.CALL, Op.REDUCE) else x.dtype.kind != "i" for x in work
    )
    return node.dtype.kind == "f" and sum(weights) >= _MIN_CACHED_WORK


class _Cacher:
    def __init__(self) -> None:
        self.rows: dict[int, CachedRows] = {}
        self.used = 0

    def rewritten(self, statements: Sequence[Statement]) -> list[Statement]:
        result: list[Statement] = []
        first_in: dict[tuple[Node, Node], CachedRows] = {}  # by variable and value
        for s in statements:
            if isinstance(s, Loop) and not s.sequential:
                shared = {x for x in _defined(s.body) if (s.variable, x) in first_in}
                rows = CachedRows([], self._choose(s, shared, first_in))
                s = _pruned(s, rows.reads) if rows.reads else s
                s = s._replace(body=self.rewritten(s.body))
                self.rows[id(s)] = rows
                for x in _defined(s.body):
                    first_in.setdefault((s.variable, x), rows)
            result.append(s)
        return result

    def _choose(
        self, loop: Loop, shared: set[Node], first_in: dict[tuple[Node, Node], CachedRows]
    ) -> list[Node]:
        own = [s for s in loop.body if not _defined([s]) or not _defined([s]) <= shared]
        read, chosen = [*reads_of(own), *(x for node in loop.reductions for x in node.operands)], []
        for x in dict.fromkeys(x for x in read if x in shared):
            writes = first_in[loop.variable, x].writes
            size = 0 if x in writes else loop.variable.extent * x.dtype.itemsize
            if self.used + size <= _MAX_BYTES and _is_costly(x, shared):
                self.used += size
                writes += [x] * bool(size)
                chosen.append(x)
        return chosen


def with_cached_rows(kernel: Kernel) -> tuple[Kernel, dict[int, CachedRows], int]:
    """The kernel less its repeated work, the rows of each loop by its identity, and their bytes."""
    cacher = _Cacher()
    levels = list(map(cacher.rewritten, kernel.levels))
    if not cacher.used:
        return kernel, {}, 0
    return dataclasses.replace(kernel, levels=levels), cacher.rows, cacher.used

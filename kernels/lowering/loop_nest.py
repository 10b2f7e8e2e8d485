"""Builds a kernel's loop nest from stores of scalar expressions.

Each node goes in the outermost loop that binds all its free variables, which is LICM. Reductions
and stores over the same variable are fused into one loop, unless one needs the other's result.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from functrace.kernels.ir.loop import Carry, Kernel, Loop, Slot, Statement, Store
from functrace.kernels.ir.scalar import LoopVar, Node, Op, Reduce, reachable
from functrace.kernels.lowering.contraction import contract


class NestedStore(NamedTuple):
    """A store, and the loops within a grid point that it runs in, outermost first."""

    store: Store
    variables: tuple[LoopVar, ...] = ()


class Fold(Node):
    """A sequential loop as a DAG node, not yet in a nest. Its operands are all that it uses."""

    variable: LoopVar
    is_while: bool
    carries: list[Carry]
    stores: list[Store]


_NOT_STATEMENTS = frozenset([Op.CONST, Op.VARIABLE, Op.STATE, Op.RESULT])


class _NestBuilder:
    def __init__(self) -> None:
        self.computed: set[Node] = set()

    def scope(
        self, wanted: Sequence[Node], stores: Sequence[NestedStore], bound: frozenset[Node]
    ) -> tuple[list[Statement], list[Node]]:
        """The statements that compute `wanted` and run `stores`, and the nodes that they define."""
        roots = [*wanted, *(node for nested in stores for node in nested.store.operands)]
        # A node's phase counts the loops of this scope that must end, in turn, before it is known.
        ready: dict[Node, int] = {}  # unless that is 0
        plain: dict[int, list[Node]] = collections.defaultdict(list)
        loops: dict[int, dict[LoopVar | Fold, tuple[list[Any], list[NestedStore]]]] = {}
        for node in reachable(roots, self.computed):
            phase = 0
            for x in node.operands if ready else ():
                if x in ready and ready[x] > phase:
                    phase = ready[x]
            if phase:
                ready[node] = phase
            if not node.free <= bound or node.op in _NOT_STATEMENTS:
                continue
            if type(node) is Reduce or type(node) is Fold:
                key: Any = node.variable if type(node) is Reduce else node
                loops.setdefault(phase, {}).setdefault(key, ([], []))[0].append(node)
                ready[node] = phase + 1
            else:
                plain[phase].append(node)

        last = max(ready.values(), default=0)
        for variable in dict.fromkeys(s.variables[0] for s in stores if s.variables):
            mine = [s for s in stores if s.variables and s.variables[0] is variable]
            earliest = max(ready.get(x, 0) for s in mine for x in s.store.operands)
            phase = max((p for p in loops if p >= earliest and variable in loops[p]), default=last)
            inner = [NestedStore(s.store, s.variables[1:]) for s in mine]
            loops.setdefault(phase, {}).setdefault(variable, ([], []))[1].extend(inner)

        statements: list[Statement] = []
        defined: list[Node] = []
        for phase in range(last + 1):
            statements += plain[phase]
            self._define(defined, plain[phase])
            for key, (nodes, inner) in loops.get(phase, {}).items():
                if isinstance(key, Fold):
                    statements.append(self._fold(key, bound))
                else:
                    values = [x for node in nodes for x in node.operands]
                    statements.append(Loop(key, self._body(values, inner, bound | {key}), nodes))
                self._define(defined, nodes)
        return statements + [s.store for s in stores if not s.variables], defined

    def _define(self, defined: list[Node], nodes: Sequence[Node]) -> None:
        defined += nodes
        self.computed.update(nodes)

    def _body(
        self, wanted: Sequence[Node], stores: Sequence[NestedStore], bound: frozenset[Node]
    ) -> list[Statement]:
        statements, defined = self.scope(wanted, stores, bound)
        self.computed.difference_update(defined)
        return statements

    def _fold(self, fold: Fold, bound: frozenset[Node]) -> Loop:
        nexts, stores = [carry.next for carry in fold.carries], list(map(NestedStore, fold.stores))
        body = self._body(nexts, stores, bound | {fold.variable})
        return Loop(fold.variable, body, (), fold.carries, True, fold.is_while)


def build_kernel(
    slots: Sequence[Slot],
    grid: Sequence[LoopVar],
    stores: Sequence[NestedStore],
    folds: Sequence[Fold] = (),
    *,
    chunks: int = 0,
    has_write_conflicts: bool = False,
) -> Kernel:
    """A kernel that runs `stores` and `folds` at each point of `grid`."""
    builder, levels = _NestBuilder(), []
    roots = [*folds, *(node for nested in stores for node in nested.store.operands)]
    stored = [s.store for s in stores] + [s for fold in folds for s in fold.stores]
    nodes = reachable(roots)
    contract(nodes, (store.value for store in stored))
    dependences = {node.free for node in nodes if node.op not in _NOT_STATEMENTS}
    for depth in range(len(grid)):
        bound = frozenset(grid[:depth])
        is_used = any(map(bound.issuperset, dependences))
        levels.append(builder.scope(roots, [], bound)[0] if is_used else [])
    levels.append(builder.scope(folds, stores, frozenset(grid))[0])
    return Kernel(tuple(slots), tuple(grid), levels, chunks, has_write_conflicts)

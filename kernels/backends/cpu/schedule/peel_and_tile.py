"""Patterns in a kernel's loops for which the vector emitter has a faster form."""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.dtypes import BOOL, INTEGER
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk
from functrace.kernels.ir.scalar import Index, Load, LoopVar, Node, Op, reachable, stride


def _in_loop_variables(node: Node) -> Index | None:
    """A node's affine form, if that depends on loop variables alone and is far from overflow."""
    if node.dtype not in INTEGER or max(-node.low, node.high) >= 2**60:
        return None
    return node.affine if all(isinstance(x, LoopVar) for x, _ in node.affine.terms) else None


class Edge(NamedTuple):
    """A comparison, as from a pad or a roll, that is `usual` wherever `margin` is not negative."""

    condition: Node
    usual: bool
    margin: Index


def _as_edge(condition: Node) -> Edge | None:
    if condition.op not in (Op.LT, Op.LE):
        return None
    a, b = map(_in_loop_variables, condition.operands)
    if a is None or b is None:
        return None
    margin = Index(-(condition.op == Op.LT)).plus(b).plus(a, -1)
    at = lambda part: margin.constant + sum(k * int(v.high * part) for v, k in margin.terms)
    outcomes = {at(part) >= 0 for part in (0.2, 0.5, 0.8)}  # with every loop that far along
    if len(outcomes) > 1:
        return None
    opposite = Index(-1).plus(margin, -1)
    return Edge(condition, True, margin) if True in outcomes else Edge(condition, False, opposite)


def edges_of(body: Sequence[Statement], variable: LoopVar) -> list[Edge]:
    """The conditions that a loop can take for granted away from its ends, if they are many."""
    if any(isinstance(s, Loop) for s in body):
        return []
    conditions = [x for s in body for x in s.operands if x.dtype in BOOL]  # type: ignore[union-attr]
    edges = [edge for x in reachable(conditions) if x.dtype in BOOL and (edge := _as_edge(x))]
    moving = sum(variable in edge.condition.free for edge in edges)
    return edges if 20 * moving >= len(body) else []


class Turn(NamedTuple):
    """Loads that step by one element along the grid variable at `depth`, but not along the last."""

    depth: int
    loads: dict[Load, Index]


def turned_loads(kernel: Kernel, lanes: int, itemsize: int, widest_stride: int) -> Turn | None:
    """What is best read in square tiles and transposed in registers. `lanes` elements of
    `itemsize` fill one."""
    if len(kernel.grid) < 2 or kernel.has_write_conflicts:
        return None
    last, statements = kernel.grid[-1], list(walk(kernel.statements))
    if any(isinstance(s, Loop) for s in statements) or last.extent < lanes:
        return None
    if any(
        isinstance(s, Store) and not s.partial and stride(s.index, last) != 1 for s in statements
    ):
        return None
    loads = [s for s in kernel.levels[-1] if isinstance(s, Load)]
    indices = {
        x: _in_loop_variables(x.index) for x in loads if x.dtype.itemsize >= max(4, itemsize)
    }
    far = {x: i for x, i in indices.items() if i and i.coefficient(last) > widest_stride}
    for depth, variable in enumerate(kernel.grid[:-1]):
        found = {x: index for x, index in far.items() if index.coefficient(variable) == 1}
        if found and variable.extent >= lanes and len(found) <= 16:
            return Turn(depth, found)
    return None

"""Finds what the SIMD emitter can peel from a loop (boundary conditions) or tile (transposes)."""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.dtypes import BOOL, INTEGER
from functrace.kernels.ir.loop import Kernel, Loop, Statement, stores_in, walk
from functrace.kernels.ir.scalar import Index, Load, LoopVar, Node, Op, reachable, stride
from functrace.kernels.ir.sizes import example_of


def _in_loop_variables(node: Node) -> Index | None:
    """A node's affine form, if that depends on loop variables alone and is far from overflow."""
    if node.dtype not in INTEGER or max(-node.low, node.high) >= 2**60:
        return None
    return node.affine if all(isinstance(x, LoopVar) for x, _ in node.affine.terms) else None


class Boundary(NamedTuple):
    """A comparison, as from a pad or a roll, whose value is `interior` wherever `margin >= 0`."""

    condition: Node
    interior: bool
    margin: Index


def _as_boundary(condition: Node) -> Boundary | None:
    if condition.op not in (Op.LT, Op.LE):
        return None
    a, b = map(_in_loop_variables, condition.operands)
    if a is None or b is None:
        return None
    margin = Index(-(condition.op == Op.LT)).plus(b).plus(a, -1)
    at = lambda part: margin.constant + sum(k * (v.high * part // 10) for v, k in margin.terms)
    outcomes = {example_of(at(part)) >= 0 for part in (2, 5, 8)}  # so many tenths along each loop
    if len(outcomes) > 1:
        return None
    interior = outcomes.pop()
    return Boundary(condition, interior, margin if interior else Index(-1).plus(margin, -1))


def boundaries_of(body: Sequence[Statement], variable: LoopVar) -> list[Boundary]:
    """The conditions that are constant in a loop's interior, if enough to repay peeling."""
    if any(isinstance(s, Loop) for s in body):
        return []
    conditions = [x for s in body for x in s.operands if x.dtype in BOOL]  # type: ignore[union-attr]
    boundaries = [
        boundary for x in reachable(conditions) if x.dtype in BOOL and (boundary := _as_boundary(x))
    ]
    moving = sum(variable in boundary.condition.free for boundary in boundaries)
    return boundaries if 60 * moving >= len(body) else []


class TiledTranspose(NamedTuple):
    """Loads that are contiguous along the grid variable at `depth`, but not along the last."""

    depth: int
    loads: list[Load]


def tiled_transpose(
    kernel: Kernel, lanes: int, itemsize: int, max_stride: int
) -> TiledTranspose | None:
    """The loads to read in square tiles and transpose in registers of `lanes` elements."""
    if len(kernel.grid) < 2 or kernel.has_write_conflicts:
        return None
    last, statements = kernel.grid[-1], list(walk(kernel.statements))
    if any(isinstance(s, Loop) for s in statements) or last.extent < lanes:
        return None
    if any(not s.partial and stride(s.index, last) != 1 for s in stores_in(kernel.statements)):
        return None
    loads = [s for s in kernel.levels[-1] if isinstance(s, Load)]
    indices = {
        x: _in_loop_variables(x.index) for x in loads if max(x.dtype.itemsize, 4) >= itemsize
    }
    far = {x: i for x, i in indices.items() if i and i.coefficient(last) > max_stride}
    for depth, variable in enumerate(kernel.grid[:-1]):
        found = [x for x, index in far.items() if index.coefficient(variable) == 1]
        if found and variable.extent >= lanes and len(found) <= 16:
            return TiledTranspose(depth, found)
    return None

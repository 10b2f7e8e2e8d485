"""Patterns in a kernel's loops for which the vector emitter has a faster form."""

from collections.abc import Sequence
from typing import NamedTuple

from functrace.core.dtypes import BOOL, INTEGER
from functrace.kernels.ir.loop import Kernel, Loop, Statement, Store, walk
from functrace.kernels.ir.scalar import Node, reachable, stride, unwrapped_bounds


class Affine(NamedTuple):
    """`constant + sum(factor * variable)`."""

    constant: int
    factors: dict[Node, int]

    def plus(self, other: "Affine", times: int) -> "Affine":
        factors = {v: self.factors.get(v, 0) + times * k for v, k in other.factors.items()}
        return Affine(self.constant + times * other.constant, self.factors | factors)

    def at(self, fraction: float) -> int:
        """Its value when every loop is that far along."""
        return self.constant + sum(k * int(v.high * fraction) for v, k in self.factors.items())


def as_affine(node: Node, depth: int = 24) -> Affine | None:
    """An integer node in terms of loop variables, if it depends on nothing else."""
    if node.dtype not in INTEGER or not depth or max(-node.low, node.high) >= 2**60:
        return None
    if node.op in ("const", "variable"):
        return Affine(node.param, {}) if node.op == "const" else Affine(0, {node: 1})
    if node.op not in ("add", "sub", "mul", "convert") or not unwrapped_bounds(node):
        return None
    a = as_affine(node.operands[0], depth - 1)
    if a is None or node.op == "convert":
        return a
    if (b := as_affine(node.operands[1], depth // 2)) is None:
        return None
    if node.op == "mul":
        return None if b.factors else Affine(0, {}).plus(a, b.constant)
    return a.plus(b, 1 if node.op == "add" else -1)


class Edge(NamedTuple):
    """A comparison, as from a pad or a roll, that is `usual` wherever `margin` is not negative."""

    condition: Node
    usual: bool
    margin: Affine


def _as_edge(condition: Node) -> Edge | None:
    if condition.op not in ("lt", "le"):
        return None
    a, b = map(as_affine, condition.operands)
    if a is None or b is None:
        return None
    margin = Affine(-(condition.op == "lt"), {}).plus(b, 1).plus(a, -1)
    outcomes = {margin.at(fraction) >= 0 for fraction in (0.2, 0.5, 0.8)}
    if len(outcomes) > 1:
        return None
    opposite = Affine(-1, {}).plus(margin, -1)
    return Edge(condition, True, margin) if True in outcomes else Edge(condition, False, opposite)


def edges_of(body: Sequence[Statement], variable: Node) -> list[Edge]:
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
    loads: dict[Node, Affine]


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
    loads = [s for s in kernel.levels[-1] if isinstance(s, Node) and s.op == "load"]
    indices = {x: as_affine(x.operands[0]) for x in loads if x.dtype.itemsize >= max(4, itemsize)}
    far = {x: i for x, i in indices.items() if i and i.factors.get(last, 0) > widest_stride}
    for depth, variable in enumerate(kernel.grid[:-1]):
        found = {x: index for x, index in far.items() if index.factors.get(variable) == 1}
        if found and variable.extent >= lanes and len(found) <= 16:
            return Turn(depth, found)
    return None

"""Dependence analysis for persistent kernels: which of a batch of instances touches each element.

A loop under `vmap` is a batch of instances that do not read each other's data. If a kernel's
accesses to an array show that, and the next kernel's show the same layout, then a block that runs
both for the same instances need not wait for any other block between them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from functrace.kernels.ir.loop import Kernel, Loop, Store, walk
from functrace.kernels.ir.scalar import INDEX, Index, Load, LoopVar, Node, Op

Guards = frozenset[tuple[Node, bool]]  # conditions, and the value that each is known to have


class Reach(NamedTuple):
    """An access, with the ranges that its atoms have whenever its value matters."""

    slot: int
    index: Index  # type: ignore[assignment]
    ranges: dict[Node, tuple[int, int]]


def _implied(condition: Node, holds: bool) -> Iterator[tuple[Node, bool]]:
    if condition.op == Op.NOT:
        yield from _implied(condition.operands[0], not holds)
    elif condition.op == (Op.AND if holds else Op.OR):
        for operand in condition.operands:
            yield from _implied(operand, holds)
    elif condition.op in (Op.LT, Op.LE) and condition.operands[0].dtype == INDEX:
        yield condition, holds


def _ranges(guards: Guards) -> dict[Node, tuple[int, int]]:
    """What the guards that compare one atom with a constant say of it."""
    ranges: dict[Node, tuple[int, int]] = {}
    for condition, holds in guards:
        small, large = condition.operands if holds else condition.operands[::-1]
        slack = large.affine.plus(small.affine, -1).shifted(-((condition.op == Op.LT) == holds))
        if len(slack.terms) == 1 and (k := slack.terms[0][1]):  # k * atom + constant >= 0
            atom, bound = slack.terms[0][0], slack.constant // abs(k)
            low, high = ranges.get(atom, (atom.low, atom.high))
            ranges[atom] = (max(low, -bound), high) if k > 0 else (low, min(high, bound))
    return ranges


def reaches(kernel: Kernel) -> list[Reach]:
    """A padded or concatenated array is read beyond its rows, but a select discards that."""
    statements = list(walk(kernel.statements))
    guards: dict[Node, Guards] = {}

    def use(node: Node, under: Guards = frozenset()) -> None:
        guards[node] = guards.get(node, under) & under

    for s in statements:
        if isinstance(s, Store):
            roots = list(s.operands)
        elif isinstance(s, Loop):
            roots = [x for node in s.reductions for x in node.operands]
            roots += [x for carry in s.carries for x in (carry.initial, carry.next)]
        for node in roots if isinstance(s, (Store, Loop)) else ():
            use(node)
    nodes = sorted({s for s in statements if isinstance(s, Node)}, key=lambda node: -node.number)
    for node in nodes:
        under = guards.setdefault(node, frozenset())
        for position, operand in enumerate(node.operands):
            chosen = node.op == Op.SELECT and position
            use(
                operand, under.union(_implied(node.operands[0], position == 1)) if chosen else under
            )
    loads = [
        Reach(x.slot, x.index.affine, _ranges(guards[x])) for x in nodes if isinstance(x, Load)
    ]
    return loads + [Reach(s.slot, s.index.affine, {}) for s in statements if isinstance(s, Store)]


def instance_stride(reach: Reach, variable: LoopVar, instances: int) -> int:
    """A length such that instance k touches only elements e with `e // length % instances == k`; or
    0 if none is known. The instances have equal, consecutive parts of the variable's range."""
    step = reach.index.coefficient(variable)
    if step <= 0:
        return 0
    period = step * variable.extent
    low = high = reach.index.constant
    for atom, k in reach.index.terms:
        if atom is not variable and k % period:
            ends = [k * end for end in reach.ranges.get(atom, (atom.low, atom.high))]
            low, high = low + min(ends), high + max(ends)
    return period // instances if low % period + high - low < step else 0

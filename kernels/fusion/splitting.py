"""Undoing fusion where the target's cost model finds two kernels quicker than one, or where one
would have more arrays than the device can bind.

Fusion counts work and traffic, but knows no schedule. Its group may need more registers or code
than a thread has, leave too few rows to fill the device, or compute a costly value many times.
"""

import graphlib
import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from functrace.core.program import Atom, Var
from functrace.kernels.backend import Target
from functrace.kernels.fusion.group import Group, Lowered, Write, lowered
from functrace.kernels.fusion.producer_consumer import is_long_reduction
from functrace.kernels.fusion.sibling import Task
from functrace.kernels.ir.primitives import partial_reduce
from functrace.primitives.indexed import scatter
from functrace.primitives.reductions import reduce

_MAX_TRIALS = 3  # values to materialize, for one group
_MAX_SHARE = 0.8  # of the time that the parts may take: estimates are rough
_MIN_EXCESS = 1.5  # of a kernel's time over the least that its parts could take
_MIN_COST = 8  # of an operation worth materializing
_REDUCTION_COST = 32  # for each term
_SMALL_WORK = 1 << 14  # operations of a kernel that cannot take much longer than its launch


def _part(group: Group, writes: Sequence[Write], stored: Set[Var] = frozenset()) -> Group:
    """The part of a group that some writes need, if the `stored` members are loaded."""
    pending = [w.source for w in writes]
    pending += [
        x for w in writes if w.equation and w.is_for(scatter) for x in w.equation.operands[2:]
    ]
    needed: set[Var] = set()
    while pending:
        if isinstance(var := pending.pop(), Var) and var not in needed:
            needed.add(var)
            pending += (
                group.members[var].operands if var in group.members and var not in stored else ()
            )
    members = {var: e for var, e in group.members.items() if var in needed and var not in stored}
    reduced = [var.type.size for var, e in members.items() if is_long_reduction(e)]
    rows = math.gcd(*reduced, *(w.source.type.size for w in writes))
    is_partial = any(w.is_for(partial_reduce) for w in writes)
    return replace(
        group,
        writes=list(writes),
        rows=group.rows if is_partial and group.rows_are_fixed else rows,
        members=members,
        loads=needed - members.keys(),
        chunks=group.chunks * is_partial,
    )


def _cuts(group: Group) -> Iterator[list[Group]]:
    """Pairs of groups that do the same: with more values materialized, or half the writes."""
    costs: dict[Var, int] = {}
    for var, equation in group.members.items():
        # A reduction stands for the work before it, and is the smaller thing to store.
        if equation.primitive is reduce:
            costs[var] = _REDUCTION_COST * equation.operands[0].type.size
        elif equation.primitive.cost >= _MIN_COST:
            costs[var] = equation.primitive.cost * var.type.size
    reason = "one kernel would be slower, by the cost model"
    ranked = sorted(costs, key=lambda var: -costs[var])
    # Sibling reductions keep a group's rows few until the last of them has gone.
    alike = [
        var
        for var in ranked
        if (costs[var], var.type.size) == (costs[ranked[0]], ranked[0].type.size)
    ]
    for cut in [alike] * (len(alike) > 1) + [[var] for var in ranked[:_MAX_TRIALS]]:
        own = {var: Write(var, var, reason=reason) for var in cut}
        own |= {w.target: w for w in group.writes if w.target in own}
        if others := [w for w in group.writes if w.target not in own]:
            yield [_part(group, list(own.values())), _part(group, others, own.keys())]
    if half := len(group.writes) // 2:
        yield [_part(group, group.writes[:half]), _part(group, group.writes[half:])]


def _slots(group: Group) -> int:
    return len(group.loads | {w.target for w in group.writes})


def _with_fewer_slots(group: Group, most: int) -> list[Group] | None:
    """Two groups: with half the writes each, or the first for a value that reads many arrays."""
    if half := len(group.writes) // 2:
        halves = [_part(group, group.writes[:half]), _part(group, group.writes[half:])]
        if max(map(_slots, halves)) < _slots(group) and len(group.loads) < most:
            return halves
    written = {w.target for w in group.writes}
    largest = max(var.type.size for var in group.loads | written)
    reads: dict[Atom, frozenset[Var]] = {var: frozenset([var]) for var in group.loads}
    for var in _operands_first(group):
        reads[var] = frozenset().union(*(reads.get(x, ()) for x in group.members[var].operands))
    storable = [
        var
        for var, equation in group.members.items()
        if 1 < len(reads[var]) < most and var.type.size <= largest
        if not equation.primitive.is_view and var not in written
    ]
    for var in sorted(storable, key=lambda var: -len(reads[var]))[:_MAX_TRIALS]:
        own = Write(var, var, reason="one kernel would have more arrays than the device can bind")
        if _slots(rest := _part(group, group.writes, {var})) < _slots(group):
            return [_part(group, [own]), rest]
    return halves if half else None


def _operands_first(group: Group) -> list[Var]:
    members = group.members
    operands = {var: [x for x in e.operands if x in members] for var, e in members.items()}
    return list(graphlib.TopologicalSorter(operands).static_order())  # type: ignore[arg-type]


def _split(group: Group, target: Target, kernels: Lowered) -> list[Group]:
    is_crowded = group.rows and _slots(group) > target.max_slots
    if is_crowded and (pair := _with_fewer_slots(group, target.max_slots)):
        return [smaller for part in pair for smaller in _split(part, target, kernels)]
    if not (seconds_of := target.kernel_seconds) or not group.rows:
        return [group]
    kernel, variables = lowered(group, target, kernels)
    launches, share = (1, 1.0) if group.rows < target.enough_rows else (2, _MAX_SHARE)
    least = (
        launches * target.launch_seconds + sum(x.type.nbytes for x in variables) / target.bandwidth
    )
    # A search that is not needed here is better made later, while other kernels compile.
    if kernel.work <= _SMALL_WORK or not any(_cuts(group)):
        return [group]
    if (seconds := seconds_of(kernel)) < _MIN_EXCESS * least:
        return [group]
    total = lambda parts: sum(seconds_of(lowered(part, target, kernels)[0]) for part in parts)
    best = min(_cuts(group), key=total, default=None)
    if not best or total(best) >= seconds * share:
        return [group]
    return [smaller for part in best for smaller in _split(part, target, kernels)]


def split_slow_groups(tasks: Sequence[Task], target: Target, kernels: Lowered) -> list[Task]:
    parts = (_split(x, target, kernels) if isinstance(x, Group) else [x] for x in tasks)
    return [task for some in parts for task in some]

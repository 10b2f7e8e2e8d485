"""Sibling fusion: merge groups that can share a parallel outer loop, so data is loaded once.

This joins a reduction to the work that uses its result (softmax becomes one kernel), siblings that
read the same array (row and column sums in one sweep), and small groups, to save launches.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from functrace.core.program import Atom, Program, Var
from functrace.kernels.backend import Target
from functrace.kernels.fusion.group import Group, Write
from functrace.kernels.fusion.producer_consumer import MAX_MEMBERS, UnfusedOp, rows_suffice
from functrace.kernels.passes.in_place import aliases_of, in_place_operands

Task = Group | UnfusedOp  # what becomes one step of the plan

_MAX_ARRAYS = 48  # that a merged kernel loads and writes
_MAX_UNRELATED_ARRAYS = 16  # the same, where merging only saves a launch


def inputs_of(task: Task) -> Iterable[Atom]:
    return [*task.loads, *task.bases] if isinstance(task, Group) else task.loads


def outputs_of(task: Task) -> Iterable[Var]:
    return [w.target for w in task.writes] if isinstance(task, Group) else task.equation.results


def _updated_by(task: Task) -> Iterable[Atom]:
    return task.bases if isinstance(task, Group) else in_place_operands(task.equation)


class _Merger:
    def __init__(
        self, tasks: Sequence[Task], memory_of: Callable[[Atom], Atom], target: Target
    ) -> None:
        self.target, self.memory_of = target, memory_of
        self.writers: dict[Atom, list[Task]] = {}
        self.readers: dict[Atom, list[Task]] = {}
        self.merged_into: dict[Group, Group] = {}
        self.latest: dict[object, Group] = {}  # by a large array read, and by (rows, work)
        for task in tasks:
            for var in outputs_of(task):
                self.writers.setdefault(var, []).append(task)
            for atom in inputs_of(task):
                self.readers.setdefault(memory_of(atom), []).append(task)

    def representative(self, task: Task) -> Task:
        while type(task) is Group and task in self.merged_into:
            task = self.merged_into[task]
        return task

    def _other_tasks(
        self, table: dict[Atom, list[Task]], atoms: Iterable[Atom], *pair: Group
    ) -> Iterator[Task]:
        for atom in atoms:
            for task in map(self.representative, table.get(self.memory_of(atom), ())):
                if task is not pair[0] and task is not pair[1]:
                    yield task

    def visit(self, group: Group) -> None:
        """Try its producers, then readers of the same arrays, then a small group of its size."""
        shared = [
            var
            for var, in_order in group.in_order.items()
            if in_order and (var in group.loads or 4 * var.type.size >= group.work)
        ]
        shared.sort(key=lambda var: -var.type.nbytes)
        # The parts of a concat, however many, can never share a kernel with its reader.
        writers = (self.writers.get(var, ()) for var in shared if var in group.loads)
        producers = [tasks[0] for tasks in writers if len(tasks) == 1]
        large = [var for var in shared if 4 * var.type.size >= group.work]
        refused = None  # many arrays may lead to one neighbour
        for other in map(
            self.representative, [*producers, *filter(None, map(self.latest.get, large))]
        ):
            if other is not refused:
                merged = self._merge(other, group, _MAX_ARRAYS)
                group, refused = (merged, None) if merged else (group, other)
        extents = (group.rows, group.work)
        if group.work <= self.target.launch_cost and extents in self.latest:
            other = self.representative(self.latest[extents])
            group = self._merge(other, group, _MAX_UNRELATED_ARRAYS) or group
        self.latest.update(dict.fromkeys([*large, extents], group))

    def _merge(self, one: Task, other: Group, max_arrays: int) -> Group | None:
        if not isinstance(one, Group) or one is other:
            return None
        early, late = (one, other) if one.position <= other.position else (other, one)
        obstacle = self._obstacle(early, late, max_arrays)
        position = None if obstacle else self._common_position(early, late)
        if position is None:
            between = late.loads.intersection(outputs_of(early))
            early.refusals |= dict.fromkeys(between, obstacle or "another step runs between them")
            return None
        rows = math.gcd(early.rows, late.rows)
        early.refusals |= late.refusals
        early.position, early.rows, early.work = position, rows, max(early.work, late.work)
        early.rows_are_fixed |= late.rows_are_fixed
        early.chunks = early.chunks or late.chunks
        early.loads |= late.loads - set(outputs_of(early))
        early.writes += late.writes
        early.members |= late.members
        for var, in_order in late.in_order.items():
            early.in_order[var] = in_order and early.in_order.get(var, True)
        self.merged_into[late] = early
        return early

    def _obstacle(self, early: Group, late: Group, max_arrays: int) -> str:
        """Why the two cannot or should not share a kernel, or "" if they may."""
        if early.has_write_conflicts or late.has_write_conflicts:
            return "one is a scatter whose indices may repeat"
        if len(early.loads | late.loads) + len(early.writes) + len(late.writes) > max_arrays:
            return "together they would use too many arrays"
        if len(early.members) + len(late.members) > MAX_MEMBERS:
            return "together they would be too large"
        if early.chunks and late.chunks and early.chunks != late.chunks:
            return "they split their sums differently"
        for reader, writer in (early, late), (late, early):
            updated = set(map(self.memory_of, writer.bases))
            if updated and not updated.isdisjoint(map(self.memory_of, inputs_of(reader))):
                return "one updates in place an array that the other reads"
        written: dict[Atom, Write] = {write.target: write for write in early.writes}
        for atom in inputs_of(late):
            write = written.get(self.memory_of(atom))
            plain = write and write.target is atom and write.equation is None
            if write and not (plain and atom not in late.bases and late.in_order[write.target]):
                return "the reader does not take its elements in the order they are made"
        rows = math.gcd(early.rows, late.rows)
        if not all(rows_suffice(rows, group, self.target) for group in (early, late)):
            return "one kernel would have too few independent rows to fill the machine"
        return ""

    def _common_position(self, early: Group, late: Group) -> int | None:
        """The position of one of the two at which both can run, if dependencies allow either."""
        writers = self._other_tasks(self.writers, inputs_of(late), early, late)
        base_readers = self._other_tasks(self.readers, late.bases, early, late)
        if all(task.position < early.position for task in itertools.chain(writers, base_readers)):
            return early.position
        readers = self._other_tasks(self.readers, outputs_of(early), early, late)
        loaded = set(map(self.memory_of, early.loads))
        updaters = (
            task
            for task in self._other_tasks(self.readers, early.loads, early, late)
            if not loaded.isdisjoint(map(self.memory_of, _updated_by(task)))
        )
        dependents = (task for tasks in (readers, updaters) for task in tasks)
        return late.position if all(task.position > late.position for task in dependents) else None


def merge(
    groups: Sequence[Group], operations: Sequence[UnfusedOp], program: Program, target: Target
) -> list[Task]:
    """All of the program's tasks, in the order in which they run."""
    aliases = aliases_of(program)
    memory_of: Callable[[Atom], Atom] = lambda atom: aliases.get(atom, atom)
    merger = _Merger([*groups, *operations], memory_of, target)
    for group in groups:
        merger.visit(group)
    remaining = [group for group in groups if group not in merger.merged_into]
    tasks: list[Task] = sorted([*remaining, *operations], key=lambda task: task.position)
    wanted = {memory_of(atom) for task in tasks for atom in inputs_of(task)}
    wanted.update(map(memory_of, program.outputs))
    for group in remaining:
        group.writes = [write for write in group.writes if write.target in wanted]
    return [task for task in tasks if not isinstance(task, Group) or task.writes]

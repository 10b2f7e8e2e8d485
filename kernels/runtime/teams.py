"""Teams: the devices of a mesh, running one program at the same time.

In a process with several of them, each has a thread. Members are numbered by process, and then by
their place in it. Messages that no link carries pass through the host: by queues within a process,
and by the job's `World` between processes.
"""

import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from functrace.core.axes import Pattern, Route, World, bindings
from functrace.core.devices import Device
from functrace.core.errors import DeviceError, located
from functrace.core.settings import config

Result = TypeVar("Result")
_PATIENCE = 0.02  # seconds between looks at whether the sender has left
_COMBINE = {"sum": np.add, "scatter": np.add, "max": np.maximum, "min": np.minimum}


class AbandonedError(DeviceError):
    """A device waited in a collective for one that failed, ended, or went to another."""

    def __init__(self) -> None:
        problem = "The devices of a mesh did not all come to the same collective."
        remedy = "A branch or a loop that holds one must go the same way on all that take part."
        super().__init__(located(problem, remedy))


class Member:
    """One device's view of its team, as a `World`."""

    def __init__(self, crew: "_Crew", position: int) -> None:
        self._crew, self._position, self.link = crew, position, crew.route.link
        first = crew.processes.rank * len(crew.devices) if crew.processes else 0
        self.rank, self.size, self._first = first + position, crew.route.size, first
        self.inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in crew.devices]
        self.has_left = False

    def _post(self, position: int, message: Any) -> None:
        self._crew.members[position].inboxes[self._position].put(message)

    def _take(self, position: int, subject: Any) -> np.ndarray:
        while True:
            had_left = self._crew.members[position].has_left
            try:
                found, values = self.inboxes[position].get(timeout=_PATIENCE)
            except queue.Empty:
                if had_left:
                    raise AbandonedError from None
                continue
            if found != subject:
                raise AbandonedError
            return values

    def _from_group(self, pattern: Pattern, what: str, sent: np.ndarray) -> list[np.ndarray]:
        group, subject = pattern.group_of(self.rank, self.size), (pattern, what)
        processes, local = self._crew.processes, range(len(self.inboxes))
        message = subject, sent.copy()  # its memory may be reused before another has read it
        if not processes:
            for position in group:
                self._post(position, message)
            return [self._take(position, subject) for position in group]
        self._post(0, message)
        if not self._position:  # MPI is called from one thread
            ours = np.stack([self._take(position, subject) for position in local]).reshape(-1)
            every = np.empty((processes.size, ours.size), ours.dtype)
            processes.exchange(Pattern("gather"), f"{what}, for a {pattern}", ours, every)
            for position in local:
                self._post(position, (subject, every.reshape(self.size, *sent.shape)))
        every = self._take(0, subject)
        return [every[member] for member in group]

    def exchange(self, pattern: Pattern, what: str, sent: np.ndarray, received: np.ndarray) -> None:
        if self._crew.is_dismissed:
            raise AbandonedError
        group = pattern.group_of(self.rank, self.size)
        parts = self._from_group(pattern, what, sent)
        if pattern.op in ("scatter", "swap"):
            parts = [part[group.index(self.rank)] for part in parts]
        if pattern.op == "permute":
            source = pattern.source_of(self.rank)
            received[...] = (
                np.zeros((), sent.dtype) if source is None else parts[group.index(source)]
            )
        elif combine := _COMBINE.get(pattern.op):
            received[...] = functools.reduce(combine, parts)
        else:
            np.stack(parts, out=received)

    def among(self, ranks: tuple[int, ...]) -> World:
        raise AssertionError("a team is not divided further")

    def require_agreement(self, pattern: Pattern | None, what: str) -> None:
        self.exchange(Pattern("gather"), f"{pattern} {what}", np.zeros(1), np.zeros((self.size, 1)))


class _Crew:
    """The members in this process, with their threads and all that a failed run may spoil."""

    def __init__(self, team: "Team") -> None:
        self.devices, self.processes, self.route = team.devices, team.processes, team.route
        self.owner, self.is_dismissed = os.getpid(), False
        self.members = [Member(self, position) for position in range(len(self.devices))]
        self._seats = self.devices[0].seats(len(self.devices))
        self._orders: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in self.devices]
        self._reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for position, device in enumerate(self.devices):
            name = f"functrace {device}"
            threading.Thread(target=self._serve, args=[position], daemon=True, name=name).start()

    def _serve(self, position: int) -> None:
        bindings.member = self.members[position]
        if self._seats:
            self._seats.take(position)
        while self._obey(position):
            pass

    def _obey(self, position: int) -> bool:
        if (order := self._orders[position].get()) is None:
            return False
        job, overrides = order
        report: tuple[int, Any, BaseException | None]
        try:
            before = overrides and config.swap(overrides)
            report = position, job(position), None
            if before:
                config.swap(before)
        except BaseException as error:
            report = position, None, error
        self.members[position].has_left = True
        if self._seats and self._seats.leave(position):
            report = position, None, AbandonedError()
        del job, order  # they hold the arguments, whose memory the caller may want back at once
        self._reports.put(report)
        return True

    def run(self, job: Callable[[int], Result]) -> list[Result]:
        if self._seats:
            self._seats.reset()
        for member in self.members:
            member.has_left = False
        overrides = {k: x for k, x in vars(config).items() if k != "thread_key"}
        for orders in self._orders:
            orders.put((job, overrides))
        _, results, errors = zip(*sorted([self._reports.get() for _ in self.devices]))
        if any(errors):
            raise min(filter(None, errors), key=lambda error: isinstance(error, AbandonedError))
        return list(results)

    def dismiss(self) -> None:
        self.is_dismissed = True
        if self._seats:
            self._seats.stop()
        for orders in self._orders:
            orders.put(None)


class Team:
    """`devices` are its members in this process, and `ranks` the processes that have some."""

    def __init__(self, devices: Sequence[Device], ranks: tuple[int, ...]) -> None:
        self.devices, job = devices, bindings.world
        self.processes = job.among(ranks) if job and len(ranks) > 1 else None
        link = devices[0].link_among(devices, self.processes)
        self.route = Route(len(devices) * len(ranks), link)
        self._crew: _Crew | None = None
        self._busy = threading.Lock()

    def run(self, job: Callable[[int], Result]) -> list[Result]:
        """`job(position)` for each of `devices`, all at once. It raises the first cause, if any."""
        if bindings.member:
            raise NotImplementedError(located("A callback on a mesh cannot use a mesh itself."))
        with self._busy:
            if len(self.devices) == 1:
                return [self._run_here(job)]
            if self._crew is None or self._crew.owner != os.getpid():
                self._crew = _Crew(self)
            try:
                return self._crew.run(job)
            except BaseException:  # after Ctrl-C, its threads may still be running
                self._crew.dismiss()
                self._crew = None
                raise

    def _run_here(self, job: Callable[[int], Result]) -> Result:
        bindings.member = self.processes
        try:
            return job(0)
        finally:
            bindings.member = None


_teams: dict[Any, Team] = {}


def in_team_order(devices: Sequence[Device]) -> list[Device]:
    return sorted(devices, key=lambda device: (device.process_index, device.index))


def team_of(devices: Sequence[Device]) -> Team:
    """The team of a mesh's devices, those of other processes included."""
    ordered = tuple(in_team_order(devices))
    local = [device for device in ordered if device.local is device]
    ranks = [device.process_index for device in ordered]
    if any(ranks.count(rank) != len(local) for rank in set(ranks)):
        problem = f"This process has {len(local)} of the devices {list(ordered)}."
        raise DeviceError(located(problem, "Each process that uses a mesh must have as many."))
    if (key := (ordered, bindings.world)) not in _teams:
        _teams[key] = Team(local, tuple(dict.fromkeys(ranks)))
    return _teams[key]
